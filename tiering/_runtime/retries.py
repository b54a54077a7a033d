"""How long to leave something alone after it has failed."""

from collections.abc import Callable


class Backoff:
    """A pause that doubles each time that it is taken, up to a limit."""

    def __init__(self, first: float, longest: float) -> None:
        self.seconds = first  # The length of the next pause.
        self._first = first
        self._longest = longest

    def take(self) -> float:
        seconds = self.seconds
        self.seconds = min(2 * seconds, self._longest)
        return seconds

    def reset(self) -> None:
        self.seconds = self._first


class Breaker:
    """Decides when a failing drive, server or peer is set aside, and for how long."""

    def __init__(
        self,
        now: Callable[[], float],
        backoff: Backoff,
        strikes: int = 1,
        failing_seconds: float = 0.0,
    ) -> None:
        """Make a breaker that *trips*, or begins a pause, after `strikes` failures in a row.

        The failures must also have gone on for at least `failing_seconds`.
        """
        self._now = now
        self._backoff = backoff
        self._most_strikes = strikes
        self._failing_seconds = failing_seconds
        self._strikes = 0
        self._failing_since = 0.0
        self._aside_until = 0.0

    @property
    def seconds_aside(self) -> float:
        """What is left of the pause since it last tripped."""
        return max(self._aside_until - self._now(), 0.0)

    def worked(self) -> None:
        self._strikes = 0
        self._backoff.reset()

    def failed(self) -> float | None:
        """Count a failure. Returns the length of the pause if the breaker trips, or else None."""
        now = self._now()
        if not self._strikes:
            self._failing_since = now
        self._strikes += 1
        if self._strikes < self._most_strikes or now < self._failing_since + self._failing_seconds:
            return None
        return self.trip()

    def trip(self) -> float:
        """Begin a pause at once, and give its length."""
        pause = self._backoff.take()
        self._strikes = 0
        self._aside_until = self._now() + pause
        return pause
