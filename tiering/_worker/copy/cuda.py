"""CUDA's driver API, for the few things that torch does not offer."""

from typing import Any

import torch


class Driver:
    """The driver, in the context that holds the cache tensors. Create it on the model's thread."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        self.api: Any = driver
        self.device = device
        (self._context,) = self.call("cuStreamGetCtx", self.current_stream())

    def call(self, name: str, *args: Any) -> list[Any]:
        status, *results = getattr(self.api, name)(*args)
        if status:
            raise RuntimeError(f"{name} failed with {status!r}")
        return list(results)

    def adopt_thread(self) -> None:
        """Call it once on each of kvtier's threads.

        While vLLM captures a CUDA graph, pinning or waiting on any other thread would break the
        capture, unless that thread has relaxed its capture mode.
        """
        self.call("cuCtxSetCurrent", self._context)
        relaxed = self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.call("cuThreadExchangeStreamCaptureMode", relaxed)

    def current_stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream)

    def new_stream(self) -> torch.cuda.Stream:
        """Not one of torch's, which come from a pool of 32 and so can be the model's own."""
        _, highest = self.call("cuCtxGetStreamPriorityRange")
        flags = self.api.CUstream_flags.CU_STREAM_NON_BLOCKING
        (handle,) = self.call("cuStreamCreateWithPriority", flags, highest)
        return torch.cuda.ExternalStream(int(handle), self.device)

    def kernels_reach_pinned_memory(self) -> bool:
        """Whether a kernel can use the host's own addresses for it."""
        names = self.api.CUdevice_attribute
        attribute = names.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        return bool(self.call("cuDeviceGetAttribute", attribute, *self.call("cuCtxGetDevice"))[0])
