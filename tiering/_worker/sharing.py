"""Hands a worker's arena and open files to another process on its machine, as descriptors."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from .._runtime.rpc import Address, Listener, dial, peer_of, start_thread
from .._runtime.runtime import all_done
from .arena import Arena

_MESSAGE_BYTES = 128
_MOST_DESCRIPTORS = 253  # Linux's limit for one message.
_SIZE_BYTES = 8  # A message has the size of the arena's buffers, and then the files' header.
_SHARD_BYTES = 4
# A caller's first byte says what it wants.
_FLUSHER = b"F"  # The arena and the shard's files, now and whenever they change.
_READER = b"R"  # The arena, once.
_BORROWER = b"B"  # The files of another engine's shard, whose number follows.


class SharedFiles(NamedTuple):
    descriptors: Sequence[int] = ()
    header: bytes = b""  # Up to 120 bytes that say how to read them.
    owner: object = None  # A reference to the object that keeps the descriptors open.

    @property
    def fit(self) -> bool:
        """Whether one message can carry all the descriptors, and the arena's too."""
        return len(self.descriptors) < _MOST_DESCRIPTORS


class Shared(NamedTuple):
    arena: Arena
    files: SharedFiles = SharedFiles()


class _Guest(NamedTuple):
    connection: socket.socket
    pid: int
    gone: Future[None]


class Sharing:
    """A worker's end of the hand-over. Any thread may call it.

    A flusher actor stays connected for life, and a thread here watches its socket. When the socket
    closes, that proves that the actor can write no more.
    """

    def __init__(self) -> None:
        self._lenders: list[Callable[[int], SharedFiles]] = []
        self._shared: Shared | None = None
        self._flushers: list[_Guest] = []
        self._lock = threading.Lock()
        self._listener = Listener(self._welcome)
        self.address = self._listener.address

    def add_lender(self, files_of: Callable[[int], SharedFiles]) -> None:
        """Answer `borrow_files` with this function too. It gets a shard's number, on any thread."""
        self._lenders.append(files_of)

    def offer(self, shared: Shared) -> None:
        """Send the arena and the files to the flushers, and to each caller from now on."""
        with self._lock:
            self._shared = shared
            for guest in self._flushers:
                with contextlib.suppress(OSError):
                    _send(guest.connection, shared)

    def flushers_gone(self) -> Future[None]:
        """A future for when no process that was given the files can write any more."""
        with self._lock:
            return all_done([guest.gone for guest in self._flushers])

    def end_flushers(self) -> Future[None]:
        """End the flushers' processes, and give `flushers_gone`."""
        with self._lock:
            for guest in self._flushers:
                # The shutdown tells the flusher to exit, and the signal ends one that is frozen.
                # A flusher in another container has the pid 0 here, and gets no signal.
                with contextlib.suppress(OSError):
                    guest.connection.shutdown(socket.SHUT_WR)
                    if guest.pid not in (0, os.getpid()):
                        os.kill(guest.pid, signal.SIGKILL)
        return self.flushers_gone()

    def close(self) -> None:
        self._listener.close()
        self.end_flushers()
        self._shared = None
        self._lenders = []

    def _welcome(self, connection: socket.socket) -> None:
        role = connection.recv(1)
        if role == _BORROWER:
            with connection:
                self._lend(connection)
            return
        with self._lock:
            if self._shared is None:
                raise ConnectionRefusedError
            _send(connection, self._shared)
            if role != _FLUSHER:
                connection.close()
                return
            guest = _Guest(connection, peer_of(connection)[0], Future())
            self._flushers.append(guest)
        start_thread("guest", self._watch, guest)

    def _lend(self, connection: socket.socket) -> None:
        shard = int.from_bytes(connection.recv(_SHARD_BYTES, socket.MSG_WAITALL))
        offers = (files_of(shard) for files_of in self._lenders)
        files = next((offer for offer in offers if offer.descriptors), SharedFiles())
        socket.send_fds(connection, [files.header or b"\0"], files.descriptors)

    def _watch(self, guest: _Guest) -> None:
        # The socket closes only when the last thread of the process is out of the kernel.
        with contextlib.suppress(OSError):
            guest.connection.recv(1)
        with self._lock, guest.connection:
            self._flushers.remove(guest)
        guest.gone.set_result(None)


def borrow_arena(address: Address) -> Arena:
    with dial(address) as connection:
        connection.sendall(_READER)
        for shared in receive(connection):
            return shared.arena
    raise ConnectionRefusedError("the worker has no arena to share")


def borrow_files(address: Address, shard: int) -> SharedFiles:
    """The files of another engine's shard, if the worker has it open. The caller closes them."""
    with dial(address) as connection:
        connection.sendall(_BORROWER + shard.to_bytes(_SHARD_BYTES))
        header, descriptors, _, _ = socket.recv_fds(connection, _MESSAGE_BYTES, _MOST_DESCRIPTORS)
    return SharedFiles(descriptors, header)


def join_as_flusher(address: Address) -> socket.socket:
    """A socket for `receive`. The caller must keep it open until its process ends."""
    connection = dial(address)
    connection.sendall(_FLUSHER)
    return connection


def receive(connection: socket.socket) -> Iterator[Shared]:
    """What the worker shares, and again each time that it opens the disk anew."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(connection, _MESSAGE_BYTES, _MOST_DESCRIPTORS)
        if not message:
            return
        arena = Arena(descriptors[0], int.from_bytes(message[:_SIZE_BYTES]))
        yield Shared(arena, SharedFiles(descriptors[1:], message[_SIZE_BYTES:]))


def _send(connection: socket.socket, shared: Shared) -> None:
    arena, files = shared
    message = (arena.buffer_bytes.to_bytes(_SIZE_BYTES) + files.header).ljust(_MESSAGE_BYTES, b"\0")
    socket.send_fds(connection, [message], [arena.descriptor, *files.descriptors])
