"""A torch device as the transfers see it: three streams, and the fastest proven way to copy."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ._arena import Arena
from ._copies import Copier, CpuCopier, TorchCopier
from ._cuda import CudaCopier
from ._jobs import Moves
from ._pages import block_bytes, find_runs
from ._stats import log
from ._transfers import Event, Inline, Stream


class _Recorded(NamedTuple):
    event: Any
    select_device: Callable[[], None]

    def synchronize(self) -> None:
        self.select_device()
        self.event.synchronize()


class _Queued:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._module = torch.get_device_module(stream.device)

    def record(self) -> Event:
        self._select_device()
        # A blocking event sleeps where the default one would spin on a core.
        cuda = self._stream.device.type == "cuda"
        event: Any = torch.cuda.Event(blocking=True) if cuda else self._module.Event()
        event.record(self._stream)
        return _Recorded(event, self._select_device)

    def wait(self, event: Event) -> None:
        assert isinstance(event, _Recorded)
        self._select_device()
        self._stream.wait_event(event.event)

    def current(self) -> contextlib.AbstractContextManager[Any]:
        self._select_device()
        return self._module.stream(self._stream)  # type: ignore[no-any-return]

    def _select_device(self) -> None:
        # A new thread starts on device 0, where any call would set up a context and take memory.
        self._module.set_device(self._stream.device)


class TorchDevice:
    def __init__(self, groups: Sequence[Sequence[torch.Tensor]]) -> None:
        """`groups` has each cache group's layers, with blocks as their first dimension."""
        self._runs = [find_runs(layers) for layers in groups]
        self.block_bytes = max(map(block_bytes, self._runs))
        devices = (layer.device for layers in groups for layer in layers)
        self._device = next(devices, torch.device("cpu"))
        self.stores, self.loads = self._new_stream(), self._new_stream()
        self._copier: Copier | None = None
        self._pinning = threading.Lock()

    def compute(self) -> Stream:
        if self._device.type == "cpu":
            return self.stores
        return _Queued(torch.get_device_module(self._device).current_stream(self._device))

    def attach(self, arena: Arena) -> str:
        self._copier = plain = TorchCopier(self._runs, arena)
        try:
            with self.loads.current(), contextlib.ExitStack() as cleanup:
                if fast := self._fast_copier(arena):
                    cleanup.callback(fast.close)
                    self._prove(fast, plain, arena)
            self._copier = fast or plain
        except Exception as error:  # Other bindings or drivers can fail in any way.
            log.warning("kvtier: the fast copy path failed its check (%r): using torch", error)
        return self._copier.name

    def pin(self, start: int, end: int) -> None:
        with self._pinning:
            if self._copier is None:
                raise RuntimeError("the device is closed")
            self._copier.pin(start, end)

    def store(self, moves: Moves) -> None:
        assert self._copier is not None
        with self.stores.current():
            self._copier.copy(moves, to_device=False)

    def load(self, moves: Moves) -> None:
        assert self._copier is not None
        with self.loads.current():
            self._copier.copy(moves, to_device=True)

    def close(self) -> None:
        with self._pinning:
            copier, self._copier = self._copier, None
            if copier:
                copier.close()

    def _new_stream(self) -> Inline | _Queued:
        if self._device.type == "cpu":
            return Inline()
        return _Queued(torch.get_device_module(self._device).Stream(self._device))

    def _fast_copier(self, arena: Arena) -> Copier | None:
        if self._device.type == "cpu":
            return CpuCopier(self._runs, arena)
        if self._device.type == "cuda" and not torch.version.hip:
            return CudaCopier(self._runs, arena, self._device)
        return None

    def _prove(self, fast: Copier, plain: Copier, arena: Arena) -> None:
        """Send a pattern each way by the fast path, and bring it back by the plain one."""
        fast.pin(0, 2)
        random = np.random.default_rng(0)
        for group, runs in enumerate(self._runs):
            if not runs:
                continue
            size, last = block_bytes(runs), len(runs[0].pages) - 1
            moves, rows = Moves([group] * 2, [last, last // 2], [0, 1]), arena.rows[:2, :size]
            self._copy_now(plain, moves, to_device=False)
            original = rows.copy()
            try:
                for there, back in ((fast, plain), (plain, fast)):
                    rows[:] = pattern = random.integers(0, 256, rows.shape, np.uint8)
                    self._copy_now(there, moves, to_device=True)
                    rows[:] = 0
                    self._copy_now(back, moves, to_device=False)
                    if not np.array_equal(rows, pattern):
                        raise RuntimeError("a pattern came back changed")
            finally:
                rows[:] = original
                self._copy_now(plain, moves, to_device=True)
                rows[:] = 0

    def _copy_now(self, copier: Copier, moves: Moves, to_device: bool) -> None:
        copier.copy(moves, to_device)
        self.loads.record().synchronize()
