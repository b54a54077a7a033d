"""Turns a file's timestamps into seconds, and judges whether their pace can be right."""

import math
import reprlib
from datetime import UTC, datetime
from typing import NamedTuple

UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
SECONDS_A_DAY = 86_400

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_UNIX_SECONDS = 1.4e9, 4.1e9  # From 2014 to 2099, so a Unix time's size shows its unit.
_MAX_SECONDS = 1e10  # The ledger cannot represent much later times.

# A wrong unit is off by 1,000 times, so these need to be only roughly where real traffic ends.
_REQUESTS_A_SECOND = 50
_TOKENS_A_SECOND = 1e6
_SHORTEST_S = 1
_LONGEST_S = 30 * SECONDS_A_DAY
_BURST = 10  # Fewer requests can come at any pace.
_BENEFIT_OF_DOUBT = 100  # How much further the limits are when the unit is not an assumption.


class Timing(NamedTuple):
    unit: str  # One of UNITS, or "iso".
    assumed: bool  # Neither the user nor the timestamps said so.

    def is_plausible(self, seconds: float, requests: int, tokens: int) -> bool:
        slack = 1 if self.assumed else _BENEFIT_OF_DOUBT
        least = max(requests / _REQUESTS_A_SECOND, tokens / _TOKENS_A_SECOND, _SHORTEST_S)
        too_fast = requests >= _BURST and 0 < seconds * slack < least
        return not too_fast and seconds <= _LONGEST_S * slack


class Clock:
    """Reads the timestamps of one file, in order. The first decides how all are read."""

    def __init__(self, given_unit: str | None, usual_unit: str) -> None:
        self.timing: Timing | None = None
        self._given_unit = given_unit
        self._usual_unit = usual_unit
        self._start: float | None = None
        self._dated = False

    def read(self, stamp: object, position: int) -> float:
        """Seconds since the first record. With no timestamps, requests are a second apart."""
        if stamp is None:
            if self.timing:
                raise ValueError("timestamp is missing, and the first record has one")
            self._start = 0
            return position
        if self._start is not None and not self.timing:
            raise ValueError("it has a timestamp and the first record has none; give all one")
        number, date_unit = _parse(stamp)
        if self._start is None:
            self._dated = date_unit == "iso" or bool(date_unit and not self._given_unit)
        seconds = self._seconds(number, date_unit, stamp)
        if self._start is None:
            self._start = seconds
            unit = date_unit if self._dated else self._given_unit
            self.timing = Timing(unit or self._usual_unit, assumed=not unit)
        if abs(seconds - self._start) > _MAX_SECONDS:
            unit = UNITS[self._given_unit or self._usual_unit]
            raise ValueError(f"timestamp is centuries from the first, in {unit}; give --time-unit")
        return seconds - self._start

    def _seconds(self, number: float, date_unit: str | None, stamp: object) -> float:
        if self._dated and date_unit:  # Dates may be written in several ways in one file.
            return number / _PER_SECOND.get(date_unit, 1)
        if self._dated or date_unit == "iso":
            raise ValueError(f"timestamp {reprlib.repr(stamp)} is not of the first record's kind")
        return number / _PER_SECOND[self._given_unit or self._usual_unit]


def _parse(stamp: object) -> tuple[float, str | None]:
    """Its number, and its unit if it is a date."""
    text = str(stamp).strip()
    try:
        number = float(text)
    except ValueError:
        try:
            date = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
            return date.replace(tzinfo=date.tzinfo or UTC).timestamp(), "iso"
        except ValueError:
            number = math.nan
    if not 0 <= number < math.inf:
        forms = "a number from 0 up, or an ISO 8601 time such as 2026-01-31T09:30:00Z"
        raise ValueError(f"timestamp must be {forms}, not {reprlib.repr(stamp)}")
    low, high = _UNIX_SECONDS
    return number, next((u for u, n in _PER_SECOND.items() if low <= number / n < high), None)


def duration(seconds: float) -> str:
    for name, size in ("days", SECONDS_A_DAY), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {name}"
    return f"{seconds * 1000:.3g} ms" if 0 < seconds < 1 else f"{seconds:.3g} s"
