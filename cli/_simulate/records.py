"""Reads a file of JSON records piece by piece, however it was saved."""

import gzip
import io
import json
import re
import reprlib
import zlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, TextIO

from .._terminal import progress_bar

Fields = dict[str, Any]

# Records may be lines, indented objects or an array's items, among comments and code fences.
_BETWEEN_RECORDS = re.compile(r"(?:[\s\ufeff\x1a,\[\]]+|(?:#|//|```).*)*")
_DECODER = json.JSONDecoder()
_PIECE_CHARACTERS = 1 << 18


def read_records(path: Path) -> Generator[tuple[int, object], None, None]:
    """Each record with the line on which it starts. Raises ValueError."""
    try:
        size = path.stat().st_size
        done = 0
        with path.open("rb") as file, progress_bar("Reading", size, in_bytes=True) as advance:
            data = gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
            encoding = json.detect_encoding(data.peek(4)[:4])
            # Ids in a legacy encoding stay distinct. Prompts in one are refused when tokenized.
            errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
            with io.TextIOWrapper(data, encoding, errors) as text:
                for record in _split(text, path):
                    yield record
                    if file.seekable():
                        advance(file.tell() - done)
                        done = file.tell()
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {path}: {reason}") from None


def _split(file: TextIO, path: Path) -> Iterator[tuple[int, object]]:
    # `line` is the line of `text[end]`.
    text = ""
    end = 0
    line = 1
    more = True
    while gap := _BETWEEN_RECORDS.match(text, end):
        start = gap.end()
        first = line + text.count("\n", end, start)
        try:
            record, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # No JSON token spans lines, so an error on the last line may be only the piece's end.
            if more and text.find("\n", error.pos) < 0:
                piece = file.read(max(_PIECE_CHARACTERS, len(text) - end))
                text = text[end:] + piece
                end = 0
                more = bool(piece)
                continue
            if start == len(text):
                return
            reason = error.msg
        except (ValueError, RecursionError):
            reason = "too large or deep"
        else:
            yield first, record
            line = first + text.count("\n", start, end)
            continue
        found = reprlib.repr(text[start : start + 200].partition("\n")[0])
        raise ValueError(f"{path}, line {first}: {found} is not valid JSON ({reason})")


def fields_of(record: object) -> Fields:
    """A record's fields that have a value, under tidy names."""
    if not isinstance(record, dict):
        raise ValueError(f"expected an object, not {reprlib.repr(record)}")
    return {name.strip().lower(): value for name, value in record.items() if value is not None}


def required(fields: Fields, name: str) -> Any:
    if name not in fields:
        raise ValueError(f"{name} is missing; the record has {reprlib.repr(list(fields))}")
    return fields[name]


def token_count(fields: Fields, name: str) -> int:
    given = required(fields, name)
    try:
        number = float(str(given))
    except ValueError:
        number = -1.0
    if not (0 <= number <= 1 << 31 and number.is_integer()):
        raise ValueError(f"{name} must be a count of tokens, not {reprlib.repr(given)}")
    return int(number)
