"""A rank's Ray actor. It writes to disk outside the engine's interpreter lock, and serves peers."""

import os
import threading
from collections.abc import Iterator
from typing import Any

from .._disk.files import DiskStore, Write, WriteError
from .._peer.transport import PeerTransport
from .._runtime.rpc import Address, Handlers
from .._runtime.runtime import Runtime
from .._worker.sharing import Shared, borrow_files, join_as_flusher, receive

_FILES_SECONDS = 2.0
WRITE_THREADS = 16


class Flusher:
    """The actor: a process that shares its worker's arena. It is called on several threads."""

    def __init__(self) -> None:
        self._renewed = threading.Condition()
        self._transport: PeerTransport | None = None

    def connect(self, worker: Address) -> int | None:
        """Its process id, or None if the worker's arena cannot be reached from this machine."""
        try:
            self._connection = join_as_flusher(worker)
        except ConnectionRefusedError:
            return None
        self._worker, offers = worker, receive(self._connection)
        self._take(next(offers))
        threading.Thread(target=self._follow_worker, args=(offers,), daemon=True).start()
        return os.getpid()

    def write(self, job: Write) -> WriteError | None:
        """The disk's errors are results, to tell them from the death of the actor."""
        with self._renewed:
            # A job can overtake the files that it is for.
            self._renewed.wait_for(lambda: self._generation() >= job.generation, _FILES_SECONDS)
            arena, store = self._shared
        if store is None:
            return WriteError("the disk store is closed")
        try:
            store.write(arena.buffers, job)
        except OSError as error:
            return WriteError.of(error)
        return None

    def open_writes(self) -> Address:
        """A socket for `write`, which costs the engine far less than a call through Ray."""
        runtime = Runtime()
        handlers = Handlers()
        handlers.add(runtime.thread_pool("write", WRITE_THREADS).submit, write=self.write)
        return runtime.listen(handlers, lambda _: None)

    def open_transport(self, pool_id: str) -> Address:
        if not self._transport:
            self._transport = PeerTransport(Runtime(), lambda: self._shared, self._other, pool_id)
        return self._transport.address

    def send(self, keys: list[bytes]) -> list[Any] | None:
        return self._transport.send(keys) if self._transport else None

    def _other(self, shard: int) -> DiskStore | None:
        return DiskStore.from_shared(borrow_files(self._worker, shard))

    def _generation(self) -> int:
        return store.generation if (store := self._shared[1]) else 0

    def _take(self, offer: Shared) -> None:
        with self._renewed:
            self._shared = offer.arena, DiskStore.from_shared(offer.files)
            self._renewed.notify_all()

    def _follow_worker(self, offers: Iterator[Shared]) -> None:
        try:
            for offer in offers:
                self._take(offer)
        finally:
            os._exit(0)  # The worker has gone, and its arena must not outlive it.
