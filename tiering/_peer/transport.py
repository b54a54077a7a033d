"""Runs in a rank's Ray actor, where it sends blocks to peers, and fetches theirs into staging."""

import functools
import mmap
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from .._disk.files import Buffers, DiskStore
from .._disk.mirrors import runs_by_shard
from .._interfaces import Missing
from .._runtime.rpc import Connection, Handlers, RemoteError
from .._runtime.runtime import Runtime
from .._runtime.waiting import Deadline
from .._worker.arena import Arena
from .parcels import ParcelCipher
from .reader import STAGING
from .server import GRANT_SECONDS, ON_DISK, Grant

NAMESPACE = "kvtier"
LENDING = "lending"
"""The actor's threads for serving peers. They are separate, so peers cannot delay disk writes."""
_FETCH_THREADS = 2 * STAGING.lanes
_SCHEDULER_SECONDS = 2 * GRANT_SECONDS
_MOST_HANDLES = 4096
# Ray would put a longer list of keys, like any argument over 100 KiB, into its object store.
_KEYS_A_CALL = 2048


class RankStorage(NamedTuple):
    """Where a rank keeps its blocks, as its worker shares that with the actor."""

    arena: Arena
    store: DiskStore | None  # None while there is no open disk store.


class _Sent(NamedTuple):
    """The answer to a peer. It goes as a plain list, which needs no class to be read."""

    secret: bytes  # The key of the parcels.
    born: int  # When the oldest of the blocks' chains was computed.
    parcels: list[Any]  # Ray's references to them.


class _Gathered(NamedTuple):
    buffers: list[Buffers]  # One for each block.
    damaged: list[bytes]  # The keys of those that the rank's own shard does not have intact.


class PeerTransport:
    """Moves blocks between engines, in a rank's Ray actor.

    `send` runs on Ray's threads, and `_fetch` on the transport's own. Blocks travel through Ray's
    object store in encrypted *parcels* (`parcels.py`).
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
        self._pool_id = pool_id
        self._worker: Connection | None = None
        handlers = Handlers()
        handlers.add(runtime.thread_pool("fetch", _FETCH_THREADS).submit, fetch=self._fetch)
        self.address = runtime.listen(handlers, self._welcome_worker)

    def send(self, keys: list[bytes]) -> list[Any] | None:
        """The fields of a `_Sent` with these blocks, or None if any cannot be served intact.

        Raises `OSError` if the disk store has been closed meanwhile.
        """
        cipher = ParcelCipher(self._pool_id)
        parcels = []
        borns = []
        while keys:
            answer = self._ask_scheduler("lend", keys)
            if not answer:
                return None
            grant = msgspec.convert(answer, Grant)
            count = len(grant.buffers)
            parcel = self._make_parcel(grant, keys[:count], cipher)
            if parcel is None:
                return None
            parcels.append(parcel)
            borns.append(grant.born)
            keys = keys[count:]
        return list(_Sent(cipher.key, min(borns), parcels))

    def _welcome_worker(self, worker: Connection) -> None:
        self._worker = worker

    def _make_parcel(self, grant: Grant, keys: list[bytes], cipher: ParcelCipher) -> Any | None:
        """Put a grant's blocks in the object store, and give the grant back.

        The result is the parcel's reference, or None if its bytes cannot be trusted.
        """
        damaged = list[bytes]()
        try:
            buffers, damaged = self._gather(grant, keys)
            parcel = cipher.seal(keys, buffers)
        except Missing:
            return None
        finally:
            was_in_time = self._ask_scheduler("give_back", grant.number, damaged)
        if damaged or not was_in_time:
            return None
        return _ray().put(parcel)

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

    def _fetch(self, owner: str, keys: list[bytes], first: int, seconds: float) -> int:
        """Fetch blocks from the actor named `owner` into the staging buffers from `first` on.

        Gives the time at which the oldest of their chains was computed. The worker keeps those
        buffers for this call until it returns.
        """
        staging = self._storage().arena.buffers[first : first + len(keys)]
        borns = []
        for start in range(0, len(keys), _KEYS_A_CALL):
            some = slice(start, start + _KEYS_A_CALL)
            sent = _get_parcels(owner, keys[some], seconds)
            cipher = ParcelCipher(self._pool_id, sent.secret)
            rows = [row for parcel in sent.parcels for row in parcel]
            for key, row, target in zip(keys[some], rows, staging[some], strict=True):
                cipher.open(key, row, target)
            borns.append(sent.born)
        return min(borns)

    def _ask_scheduler(self, method: str, *args: Any) -> Any:
        """Call the `PeerServer`. Whichever worker connected last passes the call on."""
        assert self._worker is not None
        return self._runtime.result(self._worker.call(method, *args), _SCHEDULER_SECONDS)


def _get_parcels(owner: str, keys: list[bytes], seconds: float) -> _Sent:
    """A peer's answer, with the parcels in place of their references. Raises `RemoteError`."""
    ray = _ray()
    try:
        actor = _actor(owner)
    except ValueError:
        raise RemoteError("Ray knows its actor no more") from None
    # The peer gets its whole time, however long Ray has taken to find it by its name.
    deadline = Deadline.after(time.monotonic, seconds)
    try:
        call = actor.send.options(concurrency_group=LENDING).remote(keys)
        answer = ray.get(call, timeout=seconds)
        if answer is None:
            raise RemoteError("the peer no longer has these blocks", "missing")
        sent = _Sent(*answer)
        return sent._replace(parcels=ray.get(sent.parcels, timeout=deadline.seconds_left))
    except ray.exceptions.RayError as error:
        raise RemoteError(f"{type(error).__name__} from its actor") from None


@functools.lru_cache(maxsize=_MOST_HANDLES)
def _actor(name: str) -> Any:
    return _ray().get_actor(name, NAMESPACE)


def _ray() -> Any:
    # The driver loads this module before it has set Ray's variables, so the import is late.
    import ray

    return ray
