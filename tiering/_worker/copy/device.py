"""A torch device as stores and loads see it: streams, and the fastest proven way to copy.

A way to copy is *proven* once it has moved a test pattern correctly at start-up (`proof.py`).
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..._runtime.messages import CopyPath, Moves
from ..._runtime.stats import log
from ..arena import Arena
from ..streams import Event, Inline, Stream
from .copiers import Copier, CpuCopier, TorchCopier
from .cuda import CudaDriver
from .cuda_copier import CudaCopier, suits_kernel
from .pages import block_bytes, find_runs
from .proof import prove


class _Accelerator:
    """A GPU, or another device with streams. Create it on the model's thread.

    Other threads call `enter` before each use. A pool's threads come and go, so nothing else may be
    kept for a thread.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.module = torch.get_device_module(device)
        is_nvidia = device.type == "cuda" and not torch.version.hip
        self.driver = CudaDriver(device) if is_nvidia else None
        self._thread = threading.local()
        self._thread.entered = True

    def enter(self) -> None:
        """Prepare the calling thread to use the device, unless that has been done."""
        if not hasattr(self._thread, "entered"):
            # A new thread starts on device 0, where a call would set up a context and take memory.
            self.module.set_device(self.device)
            if self.driver:
                self.driver.adopt_thread()
            self._thread.entered = True

    def compute(self) -> Stream:
        return _DeviceStream(self, self.module.current_stream(self.device))

    def new_stream(self) -> Stream:
        self.enter()
        stream = self.driver.new_stream() if self.driver else self.module.Stream(self.device)
        return _DeviceStream(self, stream)


class _DeviceEvent(NamedTuple):
    accelerator: _Accelerator
    event: Any

    def synchronize(self) -> None:
        self.accelerator.enter()
        self.event.synchronize()


class _DeviceStream(NamedTuple):
    accelerator: _Accelerator
    stream: Any

    def record(self) -> Event:
        self.accelerator.enter()
        event: Any
        if self.accelerator.device.type == "cuda":
            # A blocking event sleeps where the default one would spin on a core.
            event = torch.cuda.Event(blocking=True)
        else:
            event = self.accelerator.module.Event()
        event.record(self.stream)
        return _DeviceEvent(self.accelerator, event)

    def wait(self, event: Event) -> None:
        assert isinstance(event, _DeviceEvent)
        self.accelerator.enter()
        self.stream.wait_event(event.event)

    def current(self) -> contextlib.AbstractContextManager[object]:
        self.accelerator.enter()
        return self.accelerator.module.stream(self.stream)  # type: ignore[no-any-return]


def streams_on(device: torch.device) -> tuple[Stream, Stream]:
    """The model's stream, and a new one. Call it on the model's thread."""
    if device.type == "cpu":
        return Inline(), Inline()
    accelerator = _Accelerator(device)
    return accelerator.compute(), accelerator.new_stream()


def _accelerator_of(groups: Sequence[Sequence[torch.Tensor]]) -> _Accelerator | None:
    """The device that holds the cache tensors, or None if they are all on the CPU."""
    for layers in groups:
        for layer in layers:
            if layer.device.type != "cpu":
                return _Accelerator(layer.device)
    return None


class TorchDevice:
    """A `Device` of torch tensors. The model's thread makes it, and other threads copy."""

    def __init__(self, groups: Sequence[Sequence[torch.Tensor]]) -> None:
        """`groups` has each cache group's layers, with blocks as their first dimension."""
        self._runs = [find_runs(layers) for layers in groups]
        self._sizes = list(map(block_bytes, self._runs))
        self.block_bytes = max(self._sizes)
        self._arena: Arena | None = None
        self._accelerator = _accelerator_of(groups)
        self._earlier_work = self._accelerator.compute().record() if self._accelerator else Inline()
        self._copier: Copier | None = None
        self._pinning = threading.Lock()

    def compute(self) -> Stream:
        return self._accelerator.compute() if self._accelerator else Inline()

    def new_stream(self) -> Stream:
        return self._accelerator.new_stream() if self._accelerator else Inline()

    def attach(self, arena: Arena, copy_path: str, piece_blocks: int) -> CopyPath:
        self._copier = TorchCopier(self._runs, arena)
        self._arena = arena
        if copy_path == "plain":
            return self._copier.path
        # Work that the model has queued could overwrite the pattern that the proof sends.
        self._earlier_work.synchronize()
        stream = self._accelerator.new_stream() if self._accelerator else Inline()
        for path, make in self._fast_copiers(arena, copy_path):
            try:
                fast = self._make_proven(make, arena, piece_blocks, stream)
            except Exception as error:  # Other bindings or drivers can fail in any way.
                log.warning("kvtier: the %s copy path failed its check: %r", path, error)
            else:
                self._copier = fast
                return fast.path
        log.warning(
            "kvtier: no fast copy path works on this device, so plain torch copies stand in. They"
            " are many times slower, and a step can have to wait for one"
        )
        return self._copier.path

    def pin(self, buffers: int) -> None:
        with self._pinning:
            self._copier_for_thread().pin(buffers)

    def store(self, moves: Moves, stream: Stream) -> None:
        with stream.current():
            self._copier_for_thread().copy(moves, to_device=False)

    def load(self, moves: Moves, stream: Stream) -> None:
        with stream.current():
            self._copier_for_thread().copy(moves, to_device=True)

    def clear_rest(self, moves: Moves) -> None:
        arena = self._arena
        if arena and min(self._sizes) < self.block_bytes:
            for group, buffer in zip(moves.groups, moves.buffers, strict=True):
                arena.buffers[buffer, self._sizes[group] : self.block_bytes] = 0

    def close(self) -> None:
        self._arena = None
        with self._pinning:
            if self._copier:
                copier = self._copier_for_thread()
                self._copier = None
                copier.close()

    def _copier_for_thread(self) -> Copier:
        """The copier, with the calling thread prepared to use it."""
        copier = self._copier
        if copier is None:
            raise RuntimeError("the device is closed")
        if self._accelerator:
            self._accelerator.enter()
        return copier

    def _make_proven(
        self, make: Callable[[], Copier], arena: Arena, piece_blocks: int, stream: Stream
    ) -> Copier:
        """Make a copier and prove it. If the proof raises, the copier is closed again."""

        def wait() -> None:
            stream.record().synchronize()

        with stream.current(), contextlib.ExitStack() as on_failure:
            copier = make()
            on_failure.callback(copier.close)
            prove(copier, self._runs, arena, piece_blocks, wait)
            on_failure.pop_all()
        return copier

    def _fast_copiers(
        self, arena: Arena, copy_path: str
    ) -> Iterator[tuple[CopyPath, Callable[[], Copier]]]:
        """The fast paths that may work on this device, best first, and what makes each copier."""
        if not self._accelerator:
            yield "cpu", partial(CpuCopier, self._runs, arena)
        elif driver := self._accelerator.driver:
            all_runs = (run for group in self._runs for run in group)
            if copy_path == "auto" and any(map(suits_kernel, all_runs)):
                yield "kernel", partial(CudaCopier, self._runs, arena, driver, with_kernel=True)
            yield "dma", partial(CudaCopier, self._runs, arena, driver, with_kernel=False)
