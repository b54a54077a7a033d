"""What a request asks of the host and disk tiers."""

import reprlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ...events._types import DEFAULT_PRIORITY

MAX_RANGES = 64
_Priority = Annotated[int, Field(ge=0, le=100)]
_Seconds = Annotated[float, Field(gt=0, le=365 * 86_400, allow_inf_nan=False)]


class _Range(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    start: Annotated[int, Field(ge=0)] = 0
    end: int | None = None
    priority: _Priority
    ttl_s: _Seconds | None = None

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise ValueError("end must be above start")
        return self


class Span(NamedTuple):
    """A priority for a stretch of a request's tokens."""

    start: int
    end: int | None  # With None, it also covers all that the request generates.
    priority: int
    ttl_s: float | None


class Retention(BaseModel):
    """The value of `kv_transfer_params["kvtier"]`."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    priority: _Priority | None = None
    ttl_s: _Seconds | None = None
    ranges: Annotated[list[_Range], Field(max_length=MAX_RANGES)] = []
    decode_priority: _Priority | None = None
    store: bool = True
    report: bool = False

    def spans(self, prompt_tokens: int) -> Iterator[Span]:
        """The priorities that the request asks for. Where spans overlap, the later one holds."""
        if self.priority is not None:
            yield Span(0, None, self.priority, self.ttl_s)
        for each in self.ranges:
            end = min(each.end or prompt_tokens, prompt_tokens)
            yield Span(each.start, end, each.priority, each.ttl_s or self.ttl_s)
        if self.decode_priority is not None:
            yield Span(prompt_tokens, None, self.decode_priority, self.ttl_s)


DEFAULT_RETENTION = Retention()
_NOT_STORED = Retention(store=False)


def parse_retention(given: Any) -> tuple[Retention, list[str]]:
    """What a request asked for, and a complaint about each part that is invalid.

    With any complaint, the request's blocks are not stored, since the invalid part may have been an
    attempt to say `"store": false`.
    """
    if not isinstance(given, dict):
        return _NOT_STORED, [f"kvtier={_shown(given)}: it must be an object"]
    if len(given) > MAX_RANGES:
        return _NOT_STORED, [f"kvtier has {len(given)} keys: it takes six"]
    kept = {}
    complaints = []
    for key, value in given.items():
        try:
            _check_order(Retention.model_validate({key: value}).ranges)
            kept[key] = value
        except ValidationError as error:
            complaints.append(f"{_shown(key)}={_shown(value)}: {error.errors()[0]['msg']}")
        except ValueError as error:
            complaints.append(f"{_shown(key)}={_shown(value)}: {error}")
    retention = Retention.model_validate(kept)
    if retention.ttl_s and not any(retention.spans(0)):
        complaints.append(f"ttl_s only ends a priority other than the usual {DEFAULT_PRIORITY}")
    if complaints:
        retention = retention.model_copy(update={"store": False})
    return retention, complaints


def _check_order(ranges: list[_Range]) -> None:
    for first, second in pairwise(sorted(ranges, key=lambda span: span.start)):
        if first.end is None or first.end > second.start:
            raise ValueError("ranges must not overlap")


def _shown(value: object) -> str:
    """Users' text, short and with no control characters, so that it cannot forge a log line."""
    return reprlib.repr(value)
