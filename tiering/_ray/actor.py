"""The flusher actor. It checksums and writes outside the engine's interpreter lock.

In a pool it is also the rank's transport.
"""

import os
import threading
from typing import Any

from .._peer.transport import PeerTransport
from .._runtime.messages import Write
from .._runtime.rpc import Address
from .._worker.sharing import Shared, join_as_flusher, receive

_FILES_SECONDS = 2.0


class Flusher:
    def __init__(self, address: list[Any]) -> None:
        self._connection = join_as_flusher(Address(*address))
        self._offers = receive(self._connection)
        self._shared: Shared = next(self._offers)
        self._renewed = threading.Condition()
        self._transport: PeerTransport | None = None
        threading.Thread(target=self._follow_worker, daemon=True).start()

    def pid(self) -> int:
        return os.getpid()

    def write(self, fields: list[Any]) -> str | None:
        """The disk's errors are results, to tell them from the death of the actor."""
        job = Write(*fields)
        with self._renewed:
            # A job can overtake the files that it is for.
            self._renewed.wait_for(lambda: self._generation() >= job.generation, _FILES_SECONDS)
            arena, store = self._shared
        if store is None:
            return "the disk store is closed"
        try:
            store.write(arena.buffers, job)
        except OSError as error:
            return str(error)
        return None

    def open_transport(self, realm: str) -> Address:
        self._transport = self._transport or PeerTransport(lambda: self._shared, realm)
        return self._transport.address

    def send(self, keys: list[bytes]) -> list[Any] | None:
        return self._transport.send(keys) if self._transport else None

    def _generation(self) -> int:
        return self._shared.store.generation if self._shared.store else 0

    def _follow_worker(self) -> None:
        try:
            for shared in self._offers:
                with self._renewed:
                    self._shared = shared
                    self._renewed.notify_all()
        finally:
            os._exit(0)  # The worker has gone, and its arena must not outlive it.
