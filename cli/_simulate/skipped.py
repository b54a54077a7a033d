"""The records of a log that are not simulated, and whether there are too many of them."""

from dataclasses import dataclass

from .._terminal import plural, warn

_MOST_BROKEN = 0.1  # These are shares of all records.
_MOST_SKIPPED = 0.5


class NotARequestError(ValueError):
    """A record is sound, but is no request to generate text."""


@dataclass(slots=True)
class _Tally:
    description: str
    count: int = 0
    first: str = ""  # Where the first of them is, and what is wrong with it.

    def __str__(self) -> str:
        return f"{plural(self.count, 'record')} {self.description}, first at {self.first}"


class Skipped:
    """Counts the records that are left out, and keeps the first one's problem in `first`.

    Some are expected: a gateway's log also has health checks and failed requests, and its last line
    may be cut off.
    """

    def __init__(self) -> None:
        self.first: str | None = None
        self._broken = _Tally("that could not be read")
        self._others = _Tally("with no generation request")

    def add(self, place: str, error: ValueError) -> None:
        tally = self._others if isinstance(error, NotARequestError) else self._broken
        tally.count += 1
        tally.first = tally.first or f"{place}: {error}"
        self.first = self.first or tally.first

    def judge(self, accepted: int) -> int:
        """Say what was skipped, and give the count. Raises `ValueError` if that is too much."""
        tallies = [tally for tally in (self._broken, self._others) if tally.count]
        count = sum(tally.count for tally in tallies)
        records = count + accepted
        too_many_broken = self._broken.count > max(_MOST_BROKEN * records, 1)
        if too_many_broken or count > _MOST_SKIPPED * records:
            found = "; ".join(map(str, tallies))
            raise ValueError(f"too few of the {records:,} records can be used: there are {found}")
        for tally in tallies:
            warn("simulate", f"skipped {tally}")
        return count
