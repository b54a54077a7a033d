"""Reads files of either format as a trace. Only hashes are kept, so text can be any size."""

import itertools
import reprlib
from collections.abc import Sequence
from contextlib import closing
from operator import attrgetter
from pathlib import Path

from .._terminal import plural, warn
from .clock import Clock, Timing
from .hash_format import HashFormat
from .log_format import LogFormat
from .log_record import LogRecord
from .records import BadRecord, Fields, fields_of, name_of, read_records
from .skipped import NotARequestError, Skipped
from .tokenizer import TokenizerError
from .trace import Request, Trace


def read_trace(
    paths: Path | Sequence[Path],
    block_size: int | None = None,
    time_unit: str | None = None,
    tokenizer: str | None = None,
) -> Trace:
    """Read logs or traces. Raises `ValueError`, which names the line if a record is at fault."""
    paths = [paths] if isinstance(paths, Path) else paths
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("a file is given twice, so all of its requests would seem to be repeated")
    reader = _Reader(block_size, time_unit, tokenizer)
    for path in paths:
        with closing(read_records(path)) as records:
            for line, record in records:
                reader.add(record, f"{name_of(path)}, line {line}")
    return reader.finish(list(map(name_of, paths)))


class _Reader:
    """Builds a trace from records. The first that is a request decides their format.

    In a log, a bad record is skipped and counted. In a trace with `hash_ids`, it is an error.
    """

    def __init__(
        self, block_size: int | None, time_unit: str | None, tokenizer: str | None
    ) -> None:
        self._block_size = block_size
        self._time_unit = time_unit
        self._tokenizer = tokenizer
        self._format: HashFormat | LogFormat | None = None
        self._clock = Clock(time_unit, LogFormat.usual_unit)
        self._requests: list[Request] = []
        self._records = 0
        self._last_place = ""  # Of the last record that was a request.
        self._skipped = Skipped()

    def add(self, record: object, place: str) -> None:
        if isinstance(record, BadRecord) and place == self._last_place:
            # The line has already given a request, so it may hold a whole array. Skipping the rest
            # of it could lose any number of requests, and would count as one bad record.
            raise ValueError(f"{place}: {record.problem}")
        try:
            if isinstance(record, BadRecord):
                raise ValueError(record.problem)
            self._read(fields_of(record))
            self._last_place = place
        except TokenizerError:
            raise
        except ValueError as error:
            self._skipped.add(place, error)
        if self._skipped.first and isinstance(self._format, HashFormat):
            raise ValueError(self._skipped.first)

    def finish(self, names: Sequence[str]) -> Trace:
        form = self._format
        requests = self._requests
        if not requests and self._skipped.first:
            raise ValueError(self._skipped.first)
        if form is None or not any(request.input_tokens for request in requests):
            raise ValueError(f"{', '.join(names)} has no requests with any input")
        skipped = self._skipped.judge(self._records)
        # Logs are often written as requests end, or joined from several servers.
        if isinstance(form, LogFormat) or len(names) > 1:
            requests.sort(key=attrgetter("time"))
            start = requests[0].time
            requests = [request._replace(time=request.time - start) for request in requests]
        if isinstance(form, LogFormat):
            _remark_on_log(form)
        else:
            _remark_on_hashes(requests, self._clock)
        return Trace(requests, form.block_size, self._clock.timing, form.tokenizer, skipped)

    def _read(self, fields: Fields) -> None:
        if self._format is None:
            self._format = self._format_of(fields)
            self._clock = Clock(self._time_unit, self._format.usual_unit)
        requests = self._format.requests(fields)
        time = self._clock.read(self._format.timestamp(fields), len(self._requests))
        self._requests += (request._replace(time=time) for request in requests)
        self._records += 1

    def _format_of(self, first: Fields) -> HashFormat | LogFormat:
        if "hash_ids" in first or ("input_length" in first and not LogRecord(first).has_prompt):
            return HashFormat(first, self._block_size)
        if not LogRecord(first).has_prompt:
            found = reprlib.repr(list(first))
            wanted = "hash_ids, or a request's messages or prompt"
            raise NotARequestError(f"expected {wanted}; the record has {found}")
        return LogFormat(self._tokenizer, self._block_size)


def _remark_on_log(log: LogFormat) -> None:
    if len(log.models) > 1:
        models = f"{len(log.models)} models, {reprlib.repr(log.models)}"
        warn("simulate", f"the log names {models}; they share the tiers, but no blocks")
    if log.media:
        parts = plural(log.media, "content part")
        warn("simulate", f"images and other media ({parts}) count as only a few tokens each")


def _remark_on_hashes(requests: list[Request], clock: Clock) -> None:
    if any(a.time > b.time for a, b in itertools.pairwise(requests)):
        warn("simulate", "timestamps go backwards; requests are replayed in the file's order")
    if clock.timing == Timing("s", assumed=True):
        unit = "timestamps are read as seconds, as in Bailian's traces, whose fields these are"
        warn("simulate", f"{unit}; --time-unit says otherwise")
