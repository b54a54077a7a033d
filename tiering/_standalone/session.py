"""A manager and a worker in one process, for a caller that waits and has no steps."""

import hashlib
import itertools
import math
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import msgpack
import numpy as np

from ...events._groups import Group
from .._build import start_manager, start_worker
from .._contract.settings import Settings
from .._keys import make_key
from .._ledger.origins import named_tenant
from .._ledger.shape import Shape
from .._runtime.messages import Load, LoadResult, Moves, Step
from .._runtime.runtime import Runtime
from .._scheduler.engine import Engine, identify
from .._scheduler.lookup import Hit
from .._scheduler.request import RequestState
from .._worker.streams import Inline
from .arrays import Arrays, ArrayShape, Words
from .script_client import ScriptClient

_OPEN_SECONDS = 3600.0
_LEAVE_SECONDS = 2.0


class Tokens:
    """A growing token sequence, as the ledger reads it."""

    def __init__(self, block_size: int, tokens: Any = (), salt: str | None = None) -> None:
        if salt is not None:
            named_tenant(salt)
        self.salt = salt
        self._extras = msgpack.packb([["salt", salt]]) if salt else b""
        self._block_bytes = 4 * block_size
        self._raw = bytearray()
        self._keys: list[bytes] = []
        self.add(tokens)

    @property
    def prompt_tokens(self) -> int:
        return len(self._raw) // 4

    @staticmethod
    def parse(tokens: Any) -> Words:
        ids = np.asarray(tokens.tolist() if hasattr(tokens, "device") else tokens)
        whole = not ids.size or (ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < 1 << 31)
        if ids.ndim != 1 or not whole:
            raise ValueError("tokens must be a flat sequence of integers from 0 to 2**31 - 1")
        return ids.astype("<u4")

    def add(self, tokens: Any) -> None:
        self._raw += self.parse(tokens).tobytes()
        for block in self.tokens(0, len(self._keys), len(self._raw) // self._block_bytes):
            parent = self._keys[-1] if self._keys else self._origin()
            self._keys.append(make_key(hashlib.sha256(parent + block).digest(), 0))

    def keys(self, group: int) -> Sequence[bytes]:
        return self._keys

    def tokens(self, group: int, start: int, end: int) -> Iterable[bytes]:
        size = self._block_bytes
        return [bytes(self._raw[i * size : (i + 1) * size]) for i in range(start, end)]

    def extras(self, group: int, start: int, end: int) -> list[bytes] | None:
        return [self._extras] if self._extras and not start else None

    def _origin(self) -> bytes:
        """What the first block's hash starts from. It is shorter than any block's key."""
        return hashlib.sha256(self._extras).digest() if self._extras else b""


class Session:
    """An open `TieredStore`. Its methods block, and any thread may call them."""

    def __init__(self, model: str, layout: ArrayShape, settings: Settings) -> None:
        self.layout = layout
        self.runtime = runtime = Runtime()
        self._arrays = Arrays(layout)
        self._results: dict[str, LoadResult] = {}
        self._steps = itertools.count(1)
        self._stepping = threading.Lock()
        try:
            runtime.on_close(self._arrays.close)
            self._worker = start_worker(runtime, self._arrays, layout.block_bytes)
            identity = identify(model, {"store": model, **layout._asdict()})
            shape = Shape([Group("full", layout.block_size)], layout.block_size)
            engine = Engine(identity, shape, [self._worker.info()], model, layout.block_size)
            self.manager = start_manager(runtime, settings, engine)
            runtime.on_close(partial(self.manager.leave_boards, _LEAVE_SECONDS))
            self.cache = ScriptClient(self.manager)
            self.manager.wait_until_open(_OPEN_SECONDS, with_all_memory=True)
        except BaseException:
            runtime.close()
            raise

    def put(
        self, request: RequestState, first: int, arrays: list[Words], must_last: bool = True
    ) -> None:
        """Store the arrays' whole blocks as the request's blocks from number `first` on."""
        with self._arrays.numbered(arrays) as blocks:

            def copy(numbers: list[int], buffers: list[int]) -> None:
                sources = [blocks[number - first] for number in numbers]
                self._arrays.store(Moves([], sources, buffers), Inline())

            self.cache.insert(request, range(first, first + len(blocks)), copy, must_last)

    def load(self, hit: Hit, arrays: list[Words]) -> bool:
        with self._arrays.numbered(arrays) as blocks:
            return self.cache.read(str(blocks.start), hit, [blocks], self._run)

    def _run(self, load: Load) -> LoadResult:
        """Give the worker a step with only this load, and block until the load has ended."""
        with self._stepping:
            self._worker.begin_step(Step(next(self._steps), [], [], [], [], [load]))
        # The loader has deadlines of its own.
        self.runtime.wait(lambda: self._is_over(load.request), math.inf)
        return self._results.pop(load.request)

    def _is_over(self, request: str) -> bool:
        with self._stepping:
            self._results.update((each.request, each) for each in self._worker.finished_loads())
        return request in self._results
