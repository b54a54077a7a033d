"""When the publisher's thread works, and when it leaves the interpreter to the engine."""

import socket
from contextlib import suppress

_LONGEST_GATHER_S = 0.02
_SHORTEST_GATHER_S = 0.001  # ZeroMQ's poll cannot wait for less.
# From this floor, it takes three turns of a single batch in a row to bring the pause back.
_GATHER_FLOOR_S = _SHORTEST_GATHER_S / 8
_CLIENT_SHARE = 0.1
_CLIENT_BURST_S = 0.02
_BELL_READ_BYTES = 4096


class Bell:
    """Lets any thread wake the publisher's. Only the first unanswered ring costs a system call."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._is_ringing = False

    def fileno(self) -> int:
        """A descriptor that is readable from a ring until its answer."""
        return self._reader.fileno()

    def ring(self) -> None:
        if not self._is_ringing:
            self._is_ringing = True
            with suppress(OSError):
                self._writer.send(b"\0")

    def answer(self) -> None:
        """Silence the bell. The caller must look for work afterwards."""
        # A ring between these two lines sends nothing, but the caller is about to find its work.
        self._reader.recv(_BELL_READ_BYTES)
        self._is_ringing = False

    def close(self) -> None:
        self._writer.close()
        self._reader.close()


class Gathering:
    """How long the publisher lets changes gather after it has sent some.

    A pause lets many small changes share a batch, and spares the engine's thread the cost of waking
    the publisher for each. Once a batch is full, a longer pause would only delay its events. So
    the pause adapts, to gather about one batch.
    """

    def __init__(self) -> None:
        self._seconds = _LONGEST_GATHER_S

    def pause_after(self, batches: int) -> float:
        """The seconds to pause after a turn that sent this many batches. Zero means no pause."""
        if batches == 0:
            return 0.0
        if batches == 1:
            self._seconds = min(2 * self._seconds, _LONGEST_GATHER_S)
        else:
            self._seconds = max(self._seconds / batches, _GATHER_FLOOR_S)
        return self._seconds if self._seconds >= _SHORTEST_GATHER_S else 0.0


class ClientBudget:
    """Keeps the work for subscribers' joins, replays and snapshots within a tenth of one core.

    That work holds the interpreter lock, which the engine needs. A short burst may take more. Until
    `next_turn_at`, subscribers' messages wait in ZeroMQ's bounded queues.
    """

    def __init__(self) -> None:
        self.next_turn_at = 0.0

    def spend(self, cpu_seconds: float, now: float) -> None:
        # Time that clients left unused is credited to them, up to the size of a burst.
        earliest = now - _CLIENT_BURST_S / _CLIENT_SHARE
        self.next_turn_at = max(self.next_turn_at, earliest) + cpu_seconds / _CLIENT_SHARE
