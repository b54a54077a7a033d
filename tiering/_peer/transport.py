"""The peers' half in a rank's actor: it sends blocks to peers, and fetches theirs into staging."""

import functools
import mmap
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from .._disk.files import Buffers, DiskStore
from .._disk.mirrors import runs_by_shard
from .._interfaces import Missing
from .._runtime.rpc import Connection, Handlers, RemoteError
from .._runtime.runtime import Runtime
from .._worker.arena import Arena
from .reader import STAGING
from .server import LEASE_SECONDS, Lease

NAMESPACE = "kvtier"
LENDING = "lending"
"""The actor's threads for peers. They are apart, so that peers cannot hold up its writing."""


class PeerTransport:
    """Moves blocks between engines, in a rank's Ray actor. Ray's threads send; its own fetch."""

    def __init__(
        self,
        runtime: Runtime,
        shared: Callable[[], tuple[Arena, DiskStore | None]],
        other_shard: Callable[[int], DiskStore | None],
        pool_id: str,
    ) -> None:
        """`pool_id` is equal for just those ranks, of any engine, that may exchange bytes."""
        self._runtime = runtime
        self._shared = shared
        self._other_shard = other_shard
        self._seed = xxh3_64_intdigest(pool_id.encode())
        self._worker: Connection | None = None
        handlers = Handlers()
        handlers.add(runtime.thread_pool("fetch", 2 * STAGING.lanes).submit, fetch=self._fetch)
        self.address = runtime.listen(handlers, partial(setattr, self, "_worker"))

    def send(self, keys: list[bytes]) -> list[Any] | None:
        """References to parcels of buffers and their checksums, or None if a block is not here."""
        parcels = []
        while keys:
            if not (terms := self._ask("lend", keys)):
                return None
            lease = msgspec.convert(terms, Lease)
            damaged = list[bytes]()
            lent = keys[: len(lease.buffers)]
            keys = keys[len(lease.buffers) :]
            try:
                buffers, damaged = self._gather(lease, lent)
                parcels.append(_ray().put((buffers, list(map(self._checksum, lent, buffers)))))
            except Missing:
                return None
            finally:
                in_time = self._ask("give_back", lease.number, damaged)
            if damaged or not in_time:
                return None
        return parcels

    def _gather(self, lease: Lease, keys: list[bytes]) -> tuple[list[Buffers], list[bytes]]:
        """The blocks' bytes, and the keys of those that are damaged."""
        arena, _ = self._shared()
        if not lease.places:
            return [arena.buffers[buffer] for buffer in lease.buffers], []
        # A mapping, because direct I/O needs whole pages.
        memory = mmap.mmap(-1, len(lease.places) * arena.buffer_bytes)
        buffers = np.frombuffer(memory, np.uint8).reshape(-1, arena.buffer_bytes)
        stored = [key for key, buffer in zip(keys, lease.buffers, strict=True) if buffer < 0]
        damaged = self._read(lease, stored, buffers)
        read = iter(buffers)
        return [next(read) if at < 0 else arena.buffers[at] for at in lease.buffers], damaged

    def _read(self, lease: Lease, keys: list[bytes], buffers: Buffers) -> list[bytes]:
        """Raises `Missing` for what another engine's shard does not have intact."""
        damaged = list[bytes]()
        for shard, slots, run in runs_by_shard(lease.places):
            if shard is None:
                store = self._shared()[1]
                if store is None or store.generation != lease.generation:
                    raise OSError("the disk store is closed")
                damaged += (keys[run][i] for i in store.read(buffers[run], slots, keys[run]))
            else:
                store = self._other_shard(shard)
                if store is None or store.read(buffers[run], slots, keys[run]):
                    raise Missing(keys[run])
        return damaged

    def _fetch(self, owner: str, keys: list[bytes], first: int, seconds: float) -> None:
        """The worker keeps the staging buffers from `first` on for this call until it returns."""
        ray = _ray()
        deadline = time.monotonic() + seconds
        try:
            sent = _actor(owner).send.options(concurrency_group=LENDING).remote(keys)
            if (parcels := ray.get(sent, timeout=seconds)) is None:
                raise RemoteError("the peer no longer has these blocks", "missing")
            parcels = ray.get(parcels, timeout=max(deadline - time.monotonic(), 0))
        except ray.exceptions.RayError as error:
            raise RemoteError(f"{type(error).__name__} from its actor") from None
        arrived = [pair for buffers, sums in parcels for pair in zip(buffers, sums, strict=True)]
        staging = self._shared()[0].buffers[first : first + len(keys)]
        for key, place, (buffer, checksum) in zip(keys, staging, arrived, strict=True):
            place[:] = buffer
            if self._checksum(key, place) != checksum:
                raise RemoteError("a block did not match its key and checksum")

    def _checksum(self, key: bytes, buffer: Buffers) -> int:
        return xxh3_64_intdigest(buffer.data, xxh3_64_intdigest(key, self._seed))

    def _ask(self, method: str, *args: Any) -> Any:
        """Any of the workers passes a call on to the scheduler."""
        assert self._worker is not None
        return self._runtime.result(self._worker.call(method, *args), 2 * LEASE_SECONDS)


@functools.lru_cache(maxsize=4096)
def _actor(name: str) -> Any:
    return _ray().get_actor(name, NAMESPACE)


def _ray() -> Any:
    import ray  # Not at the top: the driver loads this before it has prepared Ray's surroundings.

    return ray
