"""What a result must be read with: the trace's length and pace, and what was not simulated."""

from collections.abc import Iterator
from typing import Any

from .._terminal import plural, printable
from .clock import UNITS, duration
from .engine import Sizes
from .log_format import DEFAULT_BLOCK_SIZE
from .replay import is_timed
from .trace import Trace

_LAYERS = {"window": "sliding-window", "chunked": "chunked-attention", "recurrent": "recurrent"}


class Caveats:
    """Describes a trace's pace, and what its simulation assumes or leaves out."""

    def __init__(self, trace: Trace, kinds: frozenset[str] | None, device_blocks: int) -> None:
        """`kinds` are the model's kinds of layer, or None if there is no model."""
        self._trace = trace
        self._device_blocks = device_blocks
        self._is_timed = is_timed(trace, Sizes(device_blocks))
        self._seconds = trace.seconds
        self._left_out = None if kinds is None else sorted(kinds - {"full"})
        self._rate: float | None = None  # Requests a second.
        self._plausible = True
        if trace.timing:
            count = len(trace.requests)
            self._plausible = trace.timing.is_plausible(self._seconds, count, trace.input_tokens)
            if self._seconds:
                self._rate = count / self._seconds

    @property
    def has_pace(self) -> bool:
        """Whether a figure for a day would mean anything."""
        return self._rate is not None and self._plausible and self._seconds >= 1

    def pace(self) -> str:
        """The trace's length and rate, as a phrase to follow its number of requests."""
        if self._trace.timing is None:
            return "with no timestamps"
        if self._rate is None:
            return "all at one time"
        rate = f"{self._rate:,.0f}" if self._rate >= 100 else f"{self._rate:.3g}"
        return f"in {duration(self._seconds)} ({rate} requests a second)"

    def objection(self) -> str | None:
        """A warning if the trace's pace is implausible, or else None."""
        timing = self._trace.timing
        if self._plausible or not timing:
            return None
        claim = f"{len(self._trace.requests):,} requests {self.pace()} is implausible"
        if timing.unit not in UNITS:
            return f"{claim}; check the timestamps"
        units = ", ".join(UNITS)
        return f"{claim}: timestamps were read as {UNITS[timing.unit]}; give --time-unit ({units})"

    def lines(self) -> Iterator[str]:
        """The caveats as lines to print."""
        yield from self._lines_on_timing()
        if tokenizer := self._trace.tokenizer:
            yield printable(f"Tokenized as {tokenizer}, in blocks of {self._trace.block_size}")
            if self._trace.block_size == DEFAULT_BLOCK_SIZE:
                yield "vLLM's default on a GPU is 64: give your engine's with --block-size"
            if self._left_out is None:
                yield "Every layer is simulated as full attention; give --model to check that"
        if self._left_out:
            layers = " and ".join(_LAYERS.get(kind, kind) for kind in self._left_out)
            yield f"Not simulated: this model's {layers} layers. They count as full"
            yield "  attention, so an engine's hit rate and disk writes can be higher or lower"

    def fields(self) -> dict[str, Any]:
        """The caveats as fields for `--json`."""
        trace = self._trace
        return {
            "seconds": self._seconds,
            "requests_per_second": self._rate,
            "time_unit": trace.timing.unit if trace.timing else None,
            "plausible_pace": self._plausible,
            "upper_estimate": not self._is_timed,
            "skipped_records": trace.skipped,
            "block_size": trace.block_size,
            "tokenizer": trace.tokenizer,
            "layers_not_simulated": self._left_out,
        }

    def _lines_on_timing(self) -> Iterator[str]:
        trace = self._trace
        if not self._is_timed:
            remedy = "give --device-size" if trace.has_durations else "the file has no duration_ms"
            yield f"This is an upper estimate, as running requests take no room here: {remedy}"
            return
        room = self._device_blocks * trace.block_size
        too_long = sum(each.input_tokens + each.output_tokens > room for each in trace.requests)
        if too_long:
            yield f"Too long for the device, and each run alone: {plural(too_long, 'request')}"
