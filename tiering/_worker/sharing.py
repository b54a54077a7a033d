"""Hands a worker's arena and disk files to another process on its machine, as descriptors."""

import contextlib
import io
import os
import signal
import socket
import struct
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

import msgpack

from .._disk.files import DiskStore, Volume
from .._disk.format import Format
from .._runtime.rpc import Address, Listener, dial
from .arena import Arena

_MESSAGE_BYTES, _MOST_DESCRIPTORS = 128, 253
_FLUSHER, _READER = b"F", b"R"


class Shared(NamedTuple):
    arena: Arena
    store: DiskStore | None


class _Guest(NamedTuple):
    connection: socket.socket
    pid: int
    gone: Future[None]


class Sharing:
    """The worker's end. A flusher stays connected for life, which shows when it is truly dead."""

    def __init__(self) -> None:
        self._shared: Shared | None = None
        self._flushers: list[_Guest] = []
        self._lock = threading.Lock()
        self._listener = Listener(self._welcome)
        self.address = self._listener.address

    def offer(self, shared: Shared) -> None:
        with self._lock:
            self._shared = shared
            for guest in self._flushers:
                with contextlib.suppress(OSError):
                    _send(guest.connection, shared)

    def flushers_gone(self) -> Future[None]:
        """Done when no process that was given the files can write any more."""
        with self._lock:
            guests = list(self._flushers)
        all_gone: Future[None] = Future()

        def wait() -> None:
            for guest in guests:
                guest.gone.result()
            all_gone.set_result(None)

        threading.Thread(target=wait, name="kvtier-flusher-watch", daemon=True).start()
        return all_gone

    def end_flushers(self) -> Future[None]:
        with self._lock:
            for guest in self._flushers:
                # It exits when told, unless it is frozen. In another container, its pid is 0.
                with contextlib.suppress(OSError):
                    guest.connection.shutdown(socket.SHUT_WR)
                    if guest.pid not in (0, os.getpid()):
                        os.kill(guest.pid, signal.SIGKILL)
        return self.flushers_gone()

    def close(self) -> None:
        self._listener.close()
        self.end_flushers()
        self._shared = None

    def _welcome(self, connection: socket.socket) -> None:
        role = connection.recv(1)
        with self._lock:
            if self._shared is None:
                raise ConnectionRefusedError
            _send(connection, self._shared)
            if role != _FLUSHER:
                connection.close()
                return
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            guest = _Guest(connection, struct.unpack("3i", credentials)[0], Future())
            self._flushers.append(guest)
        threading.Thread(
            target=self._watch, args=(guest,), name="kvtier-guest", daemon=True
        ).start()

    def _watch(self, guest: _Guest) -> None:
        # The socket closes only when the last thread of the process is out of the kernel.
        with contextlib.suppress(OSError):
            guest.connection.recv(1)
        with self._lock, guest.connection:
            self._flushers.remove(guest)
        guest.gone.set_result(None)


def fits(store: DiskStore | None) -> bool:
    """Whether one message can carry its files. A read-only store has some for every shard."""
    return store is not None and 3 * len(store.volumes) < _MOST_DESCRIPTORS


def borrow_arena(address: Address) -> Arena:
    with dial(address) as connection:
        connection.sendall(_READER)
        for shared in receive(connection):
            return shared.arena
    raise ConnectionRefusedError("the worker has no arena to share")


def join_as_flusher(address: Address) -> socket.socket:
    """The caller must keep the socket open until its process ends."""
    connection = dial(address)
    connection.sendall(_FLUSHER)
    return connection


def receive(connection: socket.socket) -> Iterator[Shared]:
    """What the worker shares, and again each time that it opens the disk anew."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(connection, _MESSAGE_BYTES, _MOST_DESCRIPTORS)
        if not message:
            return
        buffer_bytes, format, generation = next(msgpack.Unpacker(io.BytesIO(message)))
        arena, *files = descriptors
        volumes = [Volume(*files[i : i + 3]) for i in range(0, len(files), 3)]
        store = DiskStore(volumes, Format(*format), generation) if format else None
        yield Shared(Arena(arena, buffer_bytes), store)


def _send(connection: socket.socket, shared: Shared) -> None:
    arena, store = shared
    message = msgpack.packb(
        [arena.buffer_bytes, store and store.format, store and store.generation]
    )
    files = [descriptor for volume in store.volumes for descriptor in volume] if store else []
    padded = message.ljust(_MESSAGE_BYTES, b"\0")
    socket.send_fds(connection, [padded], [arena.descriptor, *files])
