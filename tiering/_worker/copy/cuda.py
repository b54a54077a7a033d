"""CUDA's driver API, for the few things that torch does not offer."""

from typing import Any

import torch


class CudaDriver:
    """The CUDA driver, in the cache tensors' context. Create it on the model's thread."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        self.api: Any = driver
        self.device = device
        (self._context,) = self.call("cuStreamGetCtx", self.current_stream())

    def call(self, name: str, *args: Any) -> list[Any]:
        """Call a function of the CUDA driver, and return its results. Raises `RuntimeError`."""
        status, *results = getattr(self.api, name)(*args)
        if status:
            raise RuntimeError(f"{name} failed with {status!r}")
        return list(results)

    def adopt_thread(self) -> None:
        """Prepare the calling thread for CUDA calls. Each of kvtier's threads does so once.

        While vLLM captures a CUDA graph, pinning or waiting on any other thread would break the
        capture, unless that thread has relaxed its capture mode.
        """
        self.call("cuCtxSetCurrent", self._context)
        relaxed = self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.call("cuThreadExchangeStreamCaptureMode", relaxed)

    def current_stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream)

    def new_stream(self) -> torch.cuda.Stream:
        """A stream of the highest priority, made by the CUDA driver.

        torch's own streams come from a pool of 32, so one of those could be the model's.
        """
        _, highest = self.call("cuCtxGetStreamPriorityRange")
        flags = self.api.CUstream_flags.CU_STREAM_NON_BLOCKING
        (handle,) = self.call("cuStreamCreateWithPriority", flags, highest)
        return torch.cuda.ExternalStream(int(handle), self.device)

    def kernels_reach_pinned_memory(self) -> bool:
        """Whether a kernel can address pinned memory by the addresses that the host has for it."""
        names = self.api.CUdevice_attribute
        attribute = names.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        (device,) = self.call("cuCtxGetDevice")
        (value,) = self.call("cuDeviceGetAttribute", attribute, device)
        return bool(value)
