"""The peers' half in a rank's actor: it sends blocks to peers, and fetches theirs into staging."""

import functools
import mmap
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from .._disk.files import Buffers, DiskStore
from .._disk.mirrors import runs_by_shard
from .._interfaces import Missing
from .._runtime.rpc import Connection, Handlers, RemoteError
from .._runtime.runtime import Runtime
from .._runtime.waiting import Deadline
from .._worker.arena import Arena
from .reader import STAGING
from .server import GRANT_SECONDS, ON_DISK, Grant

NAMESPACE = "kvtier"
LENDING = "lending"
"""The actor's threads for serving peers. They are separate, so peers cannot delay disk writes."""
_FETCH_THREADS = 2 * STAGING.lanes
_SCHEDULER_SECONDS = 2 * GRANT_SECONDS
_MOST_HANDLES = 4096


class RankStorage(NamedTuple):
    """Where a rank keeps its blocks, as its worker shares that with the actor."""

    arena: Arena
    store: DiskStore | None  # None while there is no open disk store.


class _Gathered(NamedTuple):
    buffers: list[Buffers]  # One for each block.
    damaged: list[bytes]  # The keys of those that the rank's own shard does not have intact.


class PeerTransport:
    """Moves blocks between engines, in a rank's Ray actor. Ray's threads send; its own fetch.

    Blocks travel through Ray's object store in *parcels*. A parcel is a plain pair of lists: the
    blocks' buffers, and their checksums.
    """

    def __init__(
        self,
        runtime: Runtime,
        storage: Callable[[], RankStorage],
        other_shard: Callable[[int], DiskStore | None],
        pool_id: str,
    ) -> None:
        """`pool_id` is equal for just those ranks, of any engine, that may exchange bytes."""
        self._runtime = runtime
        self._storage = storage
        self._other_shard = other_shard
        self._seed = xxh3_64_intdigest(pool_id.encode())
        self._worker: Connection | None = None
        handlers = Handlers()
        handlers.add(runtime.thread_pool("fetch", _FETCH_THREADS).submit, fetch=self._fetch)
        self.address = runtime.listen(handlers, self._welcome_worker)

    def send(self, keys: list[bytes]) -> list[Any] | None:
        """Ray's references to parcels with these blocks, or None if a block is not here."""
        parcels = []
        while keys:
            answer = self._ask_scheduler("lend", keys)
            if not answer:
                return None
            grant = msgspec.convert(answer, Grant)
            count = len(grant.buffers)
            parcel = self._make_parcel(grant, keys[:count])
            if parcel is None:
                return None
            parcels.append(parcel)
            keys = keys[count:]
        return parcels

    def _welcome_worker(self, worker: Connection) -> None:
        self._worker = worker

    def _make_parcel(self, grant: Grant, keys: list[bytes]) -> Any | None:
        """Put a grant's blocks in the object store, and give the grant back.

        The result is the parcel's reference, or None if its bytes cannot be trusted.
        """
        damaged = list[bytes]()
        try:
            buffers, damaged = self._gather(grant, keys)
            checksums = list(map(self._checksum, keys, buffers))
            parcel = _ray().put((buffers, checksums))
        except Missing:
            return None
        finally:
            was_in_time = self._ask_scheduler("give_back", grant.number, damaged)
        if damaged or not was_in_time:
            return None
        return parcel

    def _gather(self, grant: Grant, keys: list[bytes]) -> _Gathered:
        """The bytes of a grant's blocks, from the arena or from disk."""
        arena = self._storage().arena
        if not grant.places:
            return _Gathered([arena.buffers[at] for at in grant.buffers], [])
        # The memory is a mapping, because direct I/O needs whole pages.
        memory = mmap.mmap(-1, len(grant.places) * arena.buffer_bytes)
        from_disk = np.frombuffer(memory, np.uint8).reshape(-1, arena.buffer_bytes)
        disk_keys = [key for key, at in zip(keys, grant.buffers, strict=True) if at == ON_DISK]
        damaged = self._read_disk(grant, disk_keys, from_disk)
        unused = iter(from_disk)
        buffers = [next(unused) if at == ON_DISK else arena.buffers[at] for at in grant.buffers]
        return _Gathered(buffers, damaged)

    def _read_disk(self, grant: Grant, keys: list[bytes], buffers: Buffers) -> list[bytes]:
        """Fill the buffers, and give the keys that are damaged in the rank's own shard.

        It raises `Missing` for what another engine's shard does not have intact, since that engine
        may simply have reused the slot.
        """
        damaged = list[bytes]()
        for shard, slots, run in runs_by_shard(grant.places):
            run_keys = keys[run]
            if shard is None:
                store = self._storage().store
                if store is None or store.generation != grant.generation:
                    raise OSError("the disk store is closed")
                damaged += [run_keys[at] for at in store.read(buffers[run], slots, run_keys)]
            else:
                store = self._other_shard(shard)
                if store is None or store.read(buffers[run], slots, run_keys):
                    raise Missing(run_keys)
        return damaged

    def _fetch(self, owner: str, keys: list[bytes], first: int, seconds: float) -> None:
        """Fetch blocks from the actor named `owner` into the staging buffers from `first` on.

        The worker keeps those buffers for this call until it returns.
        """
        arrived = []
        for buffers, checksums in _get_parcels(owner, keys, seconds):
            arrived += list(zip(buffers, checksums, strict=True))
        staging = self._storage().arena.buffers[first : first + len(keys)]
        for key, target, (buffer, checksum) in zip(keys, staging, arrived, strict=True):
            target[:] = buffer
            if self._checksum(key, target) != checksum:
                raise RemoteError("a block did not match its key and checksum")

    def _checksum(self, key: bytes, buffer: Buffers) -> int:
        """A checksum of a block's bytes that also covers its key, rank, pool and fingerprint."""
        return xxh3_64_intdigest(buffer.data, xxh3_64_intdigest(key, self._seed))

    def _ask_scheduler(self, method: str, *args: Any) -> Any:
        """Call the `PeerServer`. Whichever worker connected last passes the call on."""
        assert self._worker is not None
        return self._runtime.result(self._worker.call(method, *args), _SCHEDULER_SECONDS)


def _get_parcels(owner: str, keys: list[bytes], seconds: float) -> Any:
    """The parcels in which a peer's actor sends these blocks. Raises `RemoteError`."""
    ray = _ray()
    deadline = Deadline.after(time.monotonic, seconds)
    try:
        sent = _actor(owner).send.options(concurrency_group=LENDING).remote(keys)
        # The peer gets its whole time, however long Ray has taken to find it by its name.
        references = ray.get(sent, timeout=seconds)
        if references is None:
            raise RemoteError("the peer no longer has these blocks", "missing")
        return ray.get(references, timeout=deadline.seconds_left)
    except ray.exceptions.RayError as error:
        raise RemoteError(f"{type(error).__name__} from its actor") from None


@functools.lru_cache(maxsize=_MOST_HANDLES)
def _actor(name: str) -> Any:
    return _ray().get_actor(name, NAMESPACE)


def _ray() -> Any:
    # The driver loads this module before it has prepared Ray's surroundings, so the import is late.
    import ray

    return ray
