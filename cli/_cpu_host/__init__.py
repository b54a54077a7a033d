"""Runs the official vLLM wheel on a CPU when `KVTIER_CPU_HOST=1`, for trials and tests.

vLLM's scheduler and GPU model runner are the production ones. The runner's Triton kernels go
through Triton's interpreter, and plain torch stands in for the native kernels that the wheel
lacks. It is far too slow for serving.
"""

import os

SWITCH = "KVTIER_CPU_HOST"


def platform_plugin() -> str | None:
    """Name the platform class if the switch is on. Every vLLM process calls this."""
    if os.environ.get(SWITCH) != "1":
        return None
    from ._interpreter import interpret_triton

    interpret_triton()
    # Workers would otherwise be pinned to cores of their own, which a small machine lacks.
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # Gloo would otherwise listen on whatever address the host name resolves to.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return f"{__name__}._platform.CpuHostPlatform"
