"""What a request asks of the host and disk tiers."""

import reprlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Self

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


class Retention(BaseModel):
    """The value of `kv_transfer_params["kvtier"]`."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    priority: _Priority | None = None
    ttl_s: _Seconds | None = None
    ranges: Annotated[list[_Range], Field(max_length=MAX_RANGES)] = []
    decode_priority: _Priority | None = None
    store: bool = True

    def spans(self, prompt_tokens: int) -> Iterator[tuple[int, int | None, int, float | None]]:
        """Start, end, priority and duration for each stretch of tokens. Later ones override."""
        if self.priority is not None:
            yield 0, None, self.priority, self.ttl_s
        for span in self.ranges:
            end = min(span.end or prompt_tokens, prompt_tokens)
            yield span.start, end, span.priority, span.ttl_s or self.ttl_s
        if self.decode_priority is not None:
            yield prompt_tokens, None, self.decode_priority, self.ttl_s


DEFAULT_RETENTION = Retention()
_NOT_STORED = Retention(store=False)


def parse_retention(given: Any) -> tuple[Retention, list[str]]:
    """What a request asked for, and a complaint about each part that is invalid.

    With any complaint, nothing is stored, since that may be what the client meant to ask for.
    """
    if not isinstance(given, dict):
        return _NOT_STORED, [f"kvtier={_shown(given)}: it must be an object"]
    if len(given) > MAX_RANGES:
        return _NOT_STORED, [f"kvtier has {len(given)} keys: it takes five"]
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
    return retention.model_copy(update={"store": False}) if complaints else retention, complaints


def _check_order(ranges: list[_Range]) -> None:
    for first, second in pairwise(sorted(ranges, key=lambda span: span.start)):
        if first.end is None or first.end > second.start:
            raise ValueError("ranges must not overlap")


def _shown(value: object) -> str:
    """Users' text, short and with no control characters, so that it cannot forge a log line."""
    return reprlib.repr(value)
