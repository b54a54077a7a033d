"""Turns a file's timestamps into seconds, and judges whether their pace can be right."""

import math
import reprlib
from datetime import UTC, datetime
from typing import NamedTuple

UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
SECONDS_A_DAY = 86_400

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# The Unix times of 2014 and 2099. They differ by far less than 1,000 times, so the size of a Unix
# time between them shows its unit.
_EARLIEST_UNIX_SECONDS = 1.4e9
_LATEST_UNIX_SECONDS = 4.1e9
_MAX_SECONDS = 1e10  # The ledger cannot represent much later times.

# The bounds of a plausible trace: its highest rates, and its shortest and longest length. A wrong
# unit is off by 1,000 times, so they need only be rough.
_REQUESTS_A_SECOND = 50
_TOKENS_A_SECOND = 1e6
_SHORTEST_S = 1
_LONGEST_S = 30 * SECONDS_A_DAY
_BURST = 10  # Fewer requests can come at any pace.
_BENEFIT_OF_DOUBT = 100  # The bounds are this many times wider if the unit was not assumed.


class Timing(NamedTuple):
    """How a file's timestamps were read."""

    unit: str  # One of UNITS, or "iso".
    assumed: bool  # Neither the user nor the timestamps gave the unit.

    def is_plausible(self, seconds: float, requests: int, tokens: int) -> bool:
        """Whether real traffic could have this many requests and tokens in this many seconds."""
        slack = 1 if self.assumed else _BENEFIT_OF_DOUBT
        least = max(requests / _REQUESTS_A_SECOND, tokens / _TOKENS_A_SECOND, _SHORTEST_S)
        too_fast = requests >= _BURST and 0 < seconds * slack < least
        return not too_fast and seconds <= _LONGEST_S * slack


class _Stamp(NamedTuple):
    number: float
    date_unit: str | None  # "iso", or the unit in which the number is a Unix time, if there is one.


class Clock:
    """Reads the timestamps of one file, in order. The first decides how all are read."""

    def __init__(self, given_unit: str | None, usual_unit: str) -> None:
        """`given_unit` is the user's. Without one, numbers that are not dates have `usual_unit`."""
        self.timing: Timing | None = None  # None unless the first record has a timestamp.
        self._given_unit = given_unit
        self._number_unit = given_unit or usual_unit
        self._start: float | None = None  # None until the first record has been read.
        self._has_dates = False

    def read(self, stamp: object, position: int) -> float:
        """Seconds since the first record. With no timestamps, requests are a second apart."""
        if stamp is None:
            if self.timing:
                raise ValueError("timestamp is missing, and the first record has one")
            self._start = 0
            return position
        if self._start is None:
            self._choose_timing(_parse(stamp))
            self._start = self._seconds(stamp)
        elif not self.timing:
            raise ValueError("it has a timestamp and the first record has none; give all one")
        elapsed = self._seconds(stamp) - self._start
        if abs(elapsed) > _MAX_SECONDS:
            unit = UNITS[self._number_unit]
            raise ValueError(f"timestamp is centuries from the first, in {unit}; give --time-unit")
        return elapsed

    def _choose_timing(self, first: _Stamp) -> None:
        # The user's unit overrules the guess that a number is a Unix time, but not an ISO date.
        if first.date_unit and (first.date_unit == "iso" or not self._given_unit):
            self._has_dates = True
            self.timing = Timing(first.date_unit, assumed=False)
        else:
            self.timing = Timing(self._number_unit, assumed=not self._given_unit)

    def _seconds(self, stamp: object) -> float:
        number, date_unit = _parse(stamp)
        if self._has_dates and date_unit:  # Dates may be written in several ways in one file.
            return number if date_unit == "iso" else number / _PER_SECOND[date_unit]
        if self._has_dates or date_unit == "iso":
            raise ValueError(f"timestamp {reprlib.repr(stamp)} is not of the first record's kind")
        return number / _PER_SECOND[self._number_unit]


def _parse(stamp: object) -> _Stamp:
    """Read a number or an ISO 8601 time. Raises `ValueError`."""
    text = str(stamp).strip()
    try:
        number = float(text)
    except ValueError:
        try:
            date = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
            return _Stamp(date.replace(tzinfo=date.tzinfo or UTC).timestamp(), "iso")
        except ValueError:
            number = math.nan
    if not 0 <= number < math.inf:
        forms = "a number from 0 up, or an ISO 8601 time such as 2026-01-31T09:30:00Z"
        raise ValueError(f"timestamp must be {forms}, not {reprlib.repr(stamp)}")
    for unit, per_second in _PER_SECOND.items():
        if _EARLIEST_UNIX_SECONDS <= number / per_second < _LATEST_UNIX_SECONDS:
            return _Stamp(number, unit)
    return _Stamp(number, None)


def duration(seconds: float) -> str:
    """A length of time as text, in a unit that suits it."""
    for name, size in (("days", SECONDS_A_DAY), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {name}"
    return f"{seconds * 1000:.3g} ms" if 0 < seconds < 1 else f"{seconds:.3g} s"
