"""A rank's Ray actor. It writes to disk outside the engine's interpreter lock, and serves peers."""

import os
import threading
from collections.abc import Iterator
from typing import Any

from .._disk.files import DiskStore, Write, WriteError
from .._peer.transport import PeerTransport, RankStorage
from .._runtime.rpc import Address, Handlers
from .._runtime.runtime import Runtime
from .._worker.sharing import Shared, borrow_files, join_as_flusher, receive

WRITE_THREADS = 16
_FILES_SECONDS = 2.0


class Flusher:
    """The actor: a process that shares its worker's arena. It is called on several threads."""

    def __init__(self) -> None:
        self._storage_changed = threading.Condition()
        self._transport: PeerTransport | None = None

    def connect(self, worker: Address) -> int | None:
        """Take the worker's arena and files, and give this process's id.

        The result is None if the worker cannot be reached from this machine.
        """
        try:
            # The socket stays open while this process lives. Its closing proves the actor dead.
            self._connection = join_as_flusher(worker)
        except ConnectionRefusedError:
            return None
        self._worker = worker
        offers = receive(self._connection)
        self._take(next(offers))
        threading.Thread(target=self._follow_worker, args=(offers,), daemon=True).start()
        return os.getpid()

    def write(self, job: Write) -> WriteError | None:
        """Write blocks to disk.

        A disk's error is returned and not raised, so that the caller can tell it from a failure of
        the actor.
        """
        with self._storage_changed:
            # A job can overtake the files that it is for, since the two come by different routes.
            self._storage_changed.wait_for(
                lambda: self._generation() >= job.generation, _FILES_SECONDS
            )
            arena, store = self._storage
        if store is None:
            return WriteError("the disk store is closed")
        try:
            store.write(arena.buffers, job)
        except OSError as error:
            return WriteError.of(error)
        return None

    def open_writes(self) -> Address:
        """Open a socket for `write`, which costs the engine far less than a call through Ray."""
        runtime = Runtime()
        handlers = Handlers()
        handlers.add(runtime.thread_pool("write", WRITE_THREADS).submit, write=self.write)
        return runtime.listen(handlers, lambda _: None)

    def open_transport(self, pool_id: str) -> Address:
        """The address at which workers reach the pool's transport. The first call starts that."""
        if not self._transport:
            self._transport = PeerTransport(
                Runtime(), lambda: self._storage, self._other_shard, pool_id
            )
        return self._transport.address

    def send(self, keys: list[bytes]) -> list[Any] | None:
        """Answer a peer's actor that asks for blocks. See `PeerTransport.send`."""
        return self._transport.send(keys) if self._transport else None

    def _other_shard(self, shard: int) -> DiskStore | None:
        """Another engine's shard, if this actor's worker has it open."""
        return DiskStore.from_shared(borrow_files(self._worker, shard))

    def _generation(self) -> int:
        store = self._storage.store
        return store.generation if store else 0

    def _take(self, offer: Shared) -> None:
        with self._storage_changed:
            self._storage = RankStorage(offer.arena, DiskStore.from_shared(offer.files))
            self._storage_changed.notify_all()

    def _follow_worker(self, offers: Iterator[Shared]) -> None:
        """Take the disk's files each time that the worker opens them anew."""
        try:
            for offer in offers:
                self._take(offer)
        finally:
            os._exit(0)  # The worker has gone, and its arena must not outlive it.
