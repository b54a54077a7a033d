"""A subscriber's work, apart from the waiting: it gives engines turns and collects messages."""

import time
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple, get_args

from ._connection import Connection
from ._curve import Curve
from ._key_file import KeyFile
from ._messages import FaultReason, Message, RecoveryReason
from ._sockets import Sockets

Endpoints = str | Iterable[str] | Mapping[str, str]

_TICK_S = 0.1  # How late a timer may be, such as the one for silence.
_COUNTS = (*get_args(RecoveryReason), "silent", *get_args(FaultReason))


def endpoints_by_name(endpoints: Endpoints) -> dict[str, str]:
    """Each engine's endpoint, by its name. Without a mapping, an endpoint is its own name."""
    if isinstance(endpoints, str):
        endpoints = [endpoints]
    if not isinstance(endpoints, Mapping):
        endpoints = {endpoint: endpoint for endpoint in endpoints}
    if not endpoints:
        raise ValueError("give at least one events endpoint")
    return dict(endpoints)


class Wait(NamedTuple):
    """A read has no result yet. Try again after this long, or when a socket has a message."""

    seconds: float


class Reader:
    """The connections of one subscriber. Whoever holds the subscriber's lock owns them."""

    def __init__(
        self, by_name: Mapping[str, str], silent_after_s: float | None, key_file: KeyFile | None
    ) -> None:
        self.is_closing = False  # Any thread may set this, to end a read.
        self.unread: deque[Message] = deque()  # What iteration has fetched and not yet yielded.
        self._connections: dict[str, Connection] = {}
        self._unfinished: list[Connection] = []  # They had more to do after their last step.
        self._next_tick_at = 0.0
        self._silent_after_s = silent_after_s
        self.sockets = Sockets(len(by_name), Curve.read(key_file, "key_file"))
        # Left to the garbage collector, a monitor could close before its socket and block ZeroMQ.
        self._finalizer = weakref.finalize(self, _close, self.sockets, self._connections)
        self._finalizer.atexit = False
        try:
            for name, endpoint in by_name.items():
                self.add(name, endpoint)
        except BaseException:
            self.close()
            raise

    def add(self, name: str, endpoint: str) -> None:
        self._connections[name] = Connection(self.sockets, name, endpoint, self._silent_after_s)

    def remove(self, name: str) -> None:
        connection = self._connections.pop(name)
        if connection in self._unfinished:
            self._unfinished.remove(connection)
        connection.close()

    def read(self, deadline: float) -> list[Message] | Wait:
        """Give engines one step each. The list is empty at the deadline, or once closing."""
        if self.unread or self.is_closing:
            messages = list(self.unread)
            self.unread.clear()
            return messages
        now = time.monotonic()
        messages = self._step(now)
        if messages:
            return messages
        if self._unfinished:
            # Heartbeats yield nothing, so a read may overrun its deadline to get past them.
            return [] if now >= deadline + _TICK_S else Wait(0)
        if now >= deadline:
            return []
        return Wait(min(deadline, self._next_tick_at) - now)

    def counts(self) -> dict[str, int]:
        followers = [connection.follower for connection in self._connections.values()]
        return {name: sum(follower.counts[name] for follower in followers) for name in _COUNTS}

    def close(self) -> None:
        self._finalizer()

    def _step(self, now: float) -> list[Message]:
        connections = self._with_work(now)
        self._unfinished = []
        messages: list[Message] = []
        for connection in connections:
            if connection.step(now):
                self._unfinished.append(connection)
            messages += connection.follower.messages
            connection.follower.messages.clear()
        return messages

    def _with_work(self, now: float) -> Iterable[Connection]:
        """The connections that have something to do, each once. Quiet ones cost a read nothing."""
        due = []
        if now >= self._next_tick_at:
            self._next_tick_at = now + _TICK_S
            due = [each for each in self._connections.values() if each.due_at <= now]
            due.sort(key=lambda connection: connection.due_at)
        with_messages = [self._connections[name] for name in self.sockets.wait(0)]
        return dict.fromkeys(due + self._unfinished + with_messages)


def _close(sockets: Sockets, connections: Mapping[str, Connection]) -> None:
    # The selector closes before the connections do. A forked child shares it with its parent, and
    # must not take the parent's sockets out of it.
    sockets.close()
    for connection in connections.values():
        connection.close()
