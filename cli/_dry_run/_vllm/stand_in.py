"""vLLM's CUDA platform with no GPU behind it. It answers as an H100 would, and runs nothing."""

import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from vllm import platforms
from vllm.platforms.interface import DeviceCapability

from ..messages import STAND_IN

_DEVICE = SimpleNamespace(
    name=f"NVIDIA {STAND_IN}",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    is_integrated=False,
)
_DEVICE_COUNT = 1024
# These modules link to the driver. vLLM chooses attention backends by whether they import.
_KERNELS = (
    "_C_stable_libtorch",
    "_moe_C_stable_libtorch",
    "_flashmla_C",
    "_flashmla_extension_C",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)


def choose_platform(elsewhere: bool) -> bool:
    """Install the stand-in if `elsewhere` is set or there is no device. Returns whether it did.

    Call this before importing any more of vLLM.
    """
    if not elsewhere and not platforms.current_platform.is_unspecified():
        return False
    # vLLM drops Triton when it finds no driver, unless the devices are hidden on purpose.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _do_without_the_driver()
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class StandIn(NonNvmlCudaPlatform):
        @classmethod
        def device_count(cls) -> int:
            return _DEVICE_COUNT

        @classmethod
        def is_pin_memory_available(cls) -> bool:
            return False

        def is_cumem_allocator_available(self) -> bool:
            return True  # Sleep mode needs it, and every real CUDA device has it.

    platforms.current_platform = StandIn()
    return True


def _do_without_the_driver() -> None:
    """Fake the kernels, streams and device properties that layers look up as they are built."""
    sys.modules.update({f"vllm.{name}": ModuleType(name) for name in _KERNELS})
    for library in ("_C", "_moe_C"):
        setattr(torch.ops, library, MagicMock())
    replacements: dict[str, Any] = {
        "library.register_fake": lambda *_, **__: lambda function: function,
        "cuda.get_device_properties": lambda *_, **__: _DEVICE,
        "cuda.get_device_capability": lambda *_: DeviceCapability(_DEVICE.major, _DEVICE.minor),
        "cuda.get_device_name": lambda *_: _DEVICE.name,
        "cuda.current_device": lambda: 0,
        "accelerator.current_device_index": lambda: 0,
    }
    for name in ("cuda.Stream", "cuda.Event", "Stream", "Event"):
        replacements[name] = _Inert
    for name, replacement in replacements.items():
        patch(f"torch.{name}", replacement).start()


class _Inert:
    """A stream or an event that can be made, and does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass
