"""Reads a file of JSON records piece by piece, however it was saved."""

import gzip
import io
import json
import math
import re
import reprlib
import sys
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from .._terminal import progress_bar

Fields = dict[str, Any]
STDIN = Path("-")

# Records may be lines, indented objects or an array's items, among comments and code fences.
_BETWEEN_RECORDS = re.compile(r"(?:[\s\ufeff\x1a,\[\]]+|(?:#|//|```).*)*")
_DECODER = json.JSONDecoder()
_PIECE_CHARACTERS = 1 << 18
_QUOTED_CHARACTERS = 200  # The most of a bad record that is looked at for the error message.
_MOST_CHARACTERS = 64 << 20  # In one record.
_GZIP_MAGIC = b"\x1f\x8b"
_MOST_TOKENS = 1 << 31


class BadRecord(NamedTuple):
    """Text that is not JSON. The reading goes on at the next line."""

    problem: str


def name_of(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def read_records(path: Path) -> Generator[tuple[int, object], None, None]:
    """Each record with the line on which it starts. Raises ValueError."""
    try:
        is_stdin = path == STDIN
        size = None if is_stdin else path.stat().st_size
        done = 0
        with (
            open(sys.stdin.fileno() if is_stdin else path, "rb", closefd=not is_stdin) as file,
            progress_bar("Reading", size, in_bytes=True) as advance,
        ):
            is_gzipped = file.peek().startswith(_GZIP_MAGIC)
            data = gzip.GzipFile(fileobj=file) if is_gzipped else file
            encoding = json.detect_encoding(data.peek(4)[:4])
            # Ids in a legacy encoding stay distinct. Prompts in one are refused when tokenized.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            with io.TextIOWrapper(data, encoding, errors) as text:
                for record in _split(text, name_of(path)):
                    yield record
                    if file.seekable():
                        advance(file.tell() - done)
                        done = file.tell()
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {name_of(path)}: {reason}") from None


def _split(file: TextIO, name: str) -> Iterator[tuple[int, object]]:
    """Decode one JSON value after another, and give each with the line on which it starts."""
    text = ""  # The part of the file that is in memory.
    end = 0  # Where the last record ended in `text`.
    line = 1  # The line of `text[end]`.
    has_more = True
    # The pattern also matches nothing, so only a `return` or an error ends this loop.
    while gap := _BETWEEN_RECORDS.match(text, end):
        start = gap.end()
        record_line = line + text.count("\n", end, start)
        try:
            record, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too large or deep")
            # No JSON token spans lines, so an error on the last line may be only the piece's end.
            if has_more and text.find("\n", getattr(error, "pos", start)) < 0:
                if len(text) - end >= _MOST_CHARACTERS:
                    limit = f"{_MOST_CHARACTERS >> 20} MiB"
                    raise ValueError(f"{name}, line {record_line}: it is over {limit}") from None
                piece = file.read(max(_PIECE_CHARACTERS, len(text) - end))
                text = text[end:] + piece
                end = 0
                has_more = bool(piece)
                continue
            if start == len(text):
                return
        else:
            yield record_line, record
            line = record_line + text.count("\n", start, end)
            continue
        line_end = text.find("\n", start)
        end = len(text) if line_end < 0 else line_end
        line = record_line
        found = reprlib.repr(text[start : min(end, start + _QUOTED_CHARACTERS)])
        yield record_line, BadRecord(f"{found} is not valid JSON ({reason})")


def fields_of(record: object) -> Fields:
    """A record's fields that have a value, with their names stripped and in lower case."""
    if not isinstance(record, dict):
        raise ValueError(f"expected an object, not {reprlib.repr(record)}")
    return {name.strip().lower(): value for name, value in record.items() if value is not None}


def required(fields: Fields, name: str) -> Any:
    if name not in fields:
        raise ValueError(f"{name} is missing; the record has {reprlib.repr(list(fields))}")
    return fields[name]


def token_count(fields: Fields, name: str) -> int:
    """A field that counts tokens, written as a number or as text. Raises `ValueError`."""
    given = required(fields, name)
    number = _number(given)
    if not (0 <= number <= _MOST_TOKENS and number.is_integer()):
        raise ValueError(f"{name} must be a count of tokens, not {reprlib.repr(given)}")
    return int(number)


def duration_of(fields: Fields) -> float | None:
    """The seconds for which a record's request ran, if it says. Raises `ValueError`."""
    if "duration_ms" not in fields:
        return None
    milliseconds = _number(fields["duration_ms"])
    if not 0 <= milliseconds < math.inf:
        given = reprlib.repr(fields["duration_ms"])
        raise ValueError(f"duration_ms must be a number of milliseconds, not {given}")
    return milliseconds / 1000


def finish_reason_of(fields: Fields) -> str | None:
    """Why a record's answer ended, if it says. Raises `ValueError`."""
    reason = fields.get("finish_reason")
    if reason is not None and not isinstance(reason, str):
        raise ValueError(f"finish_reason must be text, not {reprlib.repr(reason)}")
    return reason and sys.intern(reason.strip().lower())


def _number(given: object) -> float:
    """A number that may be written as text. It is -1 if it is none."""
    try:
        return float(str(given))
    except ValueError:
        return -1.0
