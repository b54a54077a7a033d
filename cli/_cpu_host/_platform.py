"""The platform: vLLM's CPU platform, with the scheduling defaults of a GPU."""

from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

_KV_CACHE_DTYPES = (None, "auto", "float16", "bfloat16")


class CpuHostPlatform(CpuPlatform):
    """The platform that `KVTIER_CPU_HOST=1` selects."""

    # vLLM's Ray executor places workers by accelerator. Ray's GPUs are only a count, so a head
    # started with `--num-gpus` will do.
    ray_device_key = "GPU"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # This only steers `--dtype auto`. Most CPUs emulate the 16-bit types, slowly.
        return [torch.float32]

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing, because the wheel has no CPU kernels."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Override nothing. The base class shrinks tiles, but the interpreter likes them large."""

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        if vllm_config.model_config is not None:
            vllm_config.model_config.enforce_eager = True
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        # The base class's method is not called. It gives up async scheduling, the single-process
        # executor and MLA's prefix caching for the sake of native kernels that are absent here.
        model = vllm_config.model_config
        if model is not None and model.is_hybrid and vllm_config.speculative_config is not None:
            raise ValueError("kvtier's CPU host cannot speculate on a model with recurrent state")
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}._worker.CpuHostWorker"
        parallel.disable_custom_all_reduce = True

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        # This skips the rule that is tuned for native CPU kernels, and takes the one for GPUs.
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum",
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        if attn_selector_config.use_sparse:
            raise ValueError("kvtier's CPU host cannot run a model with sparse attention")
        if attn_selector_config.kv_cache_dtype not in _KV_CACHE_DTYPES:
            raise ValueError(
                f"kvtier's CPU host cannot run --kv-cache-dtype "
                f"{attn_selector_config.kv_cache_dtype}; use auto"
            )
        if attn_selector_config.use_mla:
            return f"{__package__}._mla.LatentAttentionBackend"
        return f"{__package__}._attention.TorchAttentionBackend"
