"""Reads a file of either format as a trace. Only hashes are kept, so its text can be any size."""

import itertools
import reprlib
from contextlib import closing
from operator import attrgetter
from pathlib import Path

from .._terminal import plural, warn
from .clock import Clock, Timing
from .hash_format import HashFormat
from .openai_format import OpenAIFormat, find_request
from .records import Fields, fields_of, read_records
from .tokenizer import TokenizerError
from .trace import Request, Trace


def read_trace(
    path: Path,
    block_size: int | None = None,
    time_unit: str | None = None,
    tokenizer: str | None = None,
) -> Trace:
    """Read a log or a trace. Raises `ValueError`, which names the line if a record is at fault."""
    requests: list[Request] = []
    form: HashFormat | OpenAIFormat | None = None
    with closing(read_records(path)) as records:
        for line, record in records:
            try:
                fields = fields_of(record)
                if form is None:
                    form = _format_of(fields, block_size, tokenizer)
                    clock = Clock(time_unit, form.usual_unit)
                time = clock.read(form.timestamp(fields), len(requests))
                requests += form.requests(fields, time)
            except TokenizerError:
                raise
            except ValueError as error:
                raise ValueError(f"{path}, line {line}: {error}") from None
    if form is None or not any(request.input_tokens for request in requests):
        raise ValueError(f"{path} has no requests with any input")
    if isinstance(form, OpenAIFormat):
        _remark_on_log(form)
        # Logs are often written as requests end, or joined from several servers.
        requests.sort(key=attrgetter("time"))
        start = requests[0].time
        requests = [request._replace(time=request.time - start) for request in requests]
    else:
        _remark_on_hashes(requests, clock)
    return Trace(requests, form.block_size, clock.timing, form.tokenizer)


def _format_of(
    first: Fields, block_size: int | None, tokenizer: str | None
) -> HashFormat | OpenAIFormat:
    """The reader for a file, chosen by the fields of its first record."""
    if "hash_ids" not in first and find_request(first) is not None:
        return OpenAIFormat(tokenizer, block_size)
    if "hash_ids" in first or "input_length" in first:
        return HashFormat(first, block_size)
    found = reprlib.repr(list(first))
    raise ValueError(
        f"expected hash_ids, or a request's messages or prompt; the record has {found}"
    )


def _remark_on_log(log: OpenAIFormat) -> None:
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
