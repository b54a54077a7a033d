"""The pool's part of a rank's actor: it sends blocks to peers, and fetches theirs into staging."""

import functools
import mmap
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from .._config.budget import FETCH_LANES
from .._disk.files import Buffers
from .._runtime.messages import STALE
from .._runtime.rpc import Channel, Listener, RemoteError
from .._runtime.runtime import Runtime
from .._worker.sharing import Shared
from .server import LEASE_SECONDS, Lease

NAMESPACE = "kvtier"
LENDING = "lending"
"""The actor's threads for peers. They are apart, so that peers cannot hold up its writing."""


class PeerTransport:
    def __init__(self, shared: Callable[[], Shared], realm: str) -> None:
        """`realm` is equal for just those ranks, of any engine, that may exchange bytes."""
        self._shared = shared
        self._seed = xxh3_64_intdigest(realm.encode())
        self._threads = Runtime().thread_pool("fetch", 2 * FETCH_LANES)
        self._worker: Channel | None = None
        self.address = Listener(self._welcome).address

    def send(self, keys: list[bytes]) -> list[Any] | None:
        """References to parcels of buffers and their checksums, or None if a block is not here."""
        parcels = []
        while keys:
            if not (terms := self._ask("lend", keys)):
                return None
            lease, damaged = Lease(*terms), list[bytes]()
            lent, keys = keys[: len(lease.buffers)], keys[len(lease.buffers) :]
            try:
                buffers, damaged = self._gather(lease, lent)
                parcels.append(_ray().put((buffers, list(map(self._checksum, lent, buffers)))))
            finally:
                in_time = self._ask("give_back", lease.number, damaged)
            if damaged or not in_time:
                return None
        return parcels

    def _gather(self, lease: Lease, keys: list[bytes]) -> tuple[list[Buffers], list[bytes]]:
        """The blocks' bytes, and the keys of those that are damaged."""
        arena, store = self._shared()
        if not lease.slots:
            return [arena.buffers[buffer] for buffer in lease.buffers], []
        if store is None or store.generation != lease.generation:
            raise OSError("the disk store is closed")
        memory = mmap.mmap(
            -1, len(lease.slots) * arena.buffer_bytes
        )  # Direct I/O needs whole pages.
        buffers = np.frombuffer(memory, np.uint8).reshape(-1, arena.buffer_bytes)
        stored = [key for key, buffer in zip(keys, lease.buffers, strict=True) if buffer < 0]
        damaged = [stored[i] for i in store.read(buffers, lease.slots, stored)]
        read = iter(buffers)
        return [
            next(read) if buffer < 0 else arena.buffers[buffer] for buffer in lease.buffers
        ], damaged

    def _fetch(self, owner: str, keys: list[bytes], first: int, seconds: float) -> None:
        """The worker keeps the staging buffers from `first` on for this call until it returns."""
        ray, deadline = _ray(), time.monotonic() + seconds
        try:
            sent = _actor(owner).send.options(concurrency_group=LENDING).remote(keys)
            if (parcels := ray.get(sent, timeout=seconds)) is None:
                raise RemoteError(STALE)
            parcels = ray.get(parcels, timeout=max(deadline - time.monotonic(), 0))
        except ray.exceptions.RayError as error:
            raise RemoteError(f"{type(error).__name__} from its actor") from None
        arrived = [pair for buffers, sums in parcels for pair in zip(buffers, sums, strict=True)]
        staging = self._shared().arena.buffers[first : first + len(keys)]
        for key, place, (buffer, checksum) in zip(keys, staging, arrived, strict=True):
            place[:] = buffer
            if self._checksum(key, place) != checksum:
                raise RemoteError("a block did not match its key and checksum")

    def _checksum(self, key: bytes, buffer: Buffers) -> int:
        return xxh3_64_intdigest(buffer.data, xxh3_64_intdigest(key, self._seed))

    def _ask(self, method: str, *args: Any) -> Any:
        """Any of the workers passes a call on to the ledger."""
        assert self._worker is not None
        return self._worker.call(method, *args).result(2 * LEASE_SECONDS)

    def _welcome(self, connection: socket.socket) -> None:
        def fetch(*args: Any) -> Future[None]:
            return self._threads.submit(functools.partial(self._fetch, *args))

        self._worker = Channel(connection, {"fetch": fetch})


@functools.lru_cache(maxsize=4096)
def _actor(name: str) -> Any:
    return _ray().get_actor(name, NAMESPACE)


def _ray() -> Any:
    import ray  # Not at the top: the helper loads this before it has prepared Ray's surroundings.

    return ray
