"""Reads traces in Mooncake's format, however they were saved."""

import gzip
import json
import math
import re
import reprlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_64_intdigest

from ...tiering._keys import KEY_BYTES

# Records may be lines, indented objects or an array's items, among comments and code fences.
_BETWEEN_RECORDS = re.compile(r"(?:[\s\ufeff\x1a,\[\]]+|(?:#|//|```).*)*")
_DECODER = json.JSONDecoder()
_MAX_TOKENS = 1 << 31
_MAX_SECONDS = 1e10  # The ledger cannot represent much later times.


class Request(NamedTuple):
    time: float  # Seconds since the first request.
    input_tokens: int
    output_tokens: int
    hashes: npt.NDArray[np.uint64]  # One for each full block, which also covers its prefix.

    def keys(self) -> list[bytes]:
        """The ledger's keys, made on demand because they take ten times the hashes' memory."""
        keys = np.zeros((len(self.hashes), KEY_BYTES), np.uint8)
        keys[:, 24:32] = self.hashes.view(np.uint8).reshape(-1, 8)
        made: list[bytes] = keys.view(f"V{KEY_BYTES}").ravel().tolist()
        return made


class Trace(NamedTuple):
    requests: list[Request]
    block_size: int

    @property
    def input_tokens(self) -> int:
        return sum(request.input_tokens for request in self.requests)

    @property
    def seconds(self) -> float:
        return max(request.time for request in self.requests)

    @property
    def blocks(self) -> int:
        return sum(len(request.hashes) for request in self.requests)

    def distinct_blocks(self) -> int:
        return len(np.unique(np.concatenate([request.hashes for request in self.requests])))


def chain(ids: Iterable[object]) -> npt.NDArray[np.uint64]:
    """Hash ids as an engine hashes blocks: an id after another prefix is another block."""
    digest = 0
    hashes = [digest := xxh3_64_intdigest(ascii(i).encode(), digest) for i in ids]
    return np.array(hashes, np.uint64)


def read_trace(path: Path, block_size: int) -> Trace:
    """Raises ValueError, with the line if a record is at fault."""
    text = _text(path)
    requests: list[Request] = []
    timed = False
    for offset, record in _records(text, path):
        try:
            fields = _fields(record)
            timed = timed if requests else "timestamp" in fields
            if not timed and "timestamp" in fields:
                raise ValueError("it has a timestamp and the first record has none; give all one")
            time = _number(fields, "timestamp") / 1000 if timed else len(requests)
            if requests and abs(time - requests[0].time) > _MAX_SECONDS:
                raise ValueError("timestamp is centuries from the first; it must be milliseconds")
            requests.append(_request(fields, time, block_size))
        except ValueError as error:
            raise ValueError(f"{path}, line {_line(text, offset)}: {error}") from None
    if not any(request.input_tokens for request in requests):
        raise ValueError(f"{path} has no requests with any input")
    start = requests[0].time
    return Trace([request._replace(time=request.time - start) for request in requests], block_size)


def _text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {path}: {reason}") from None
    # A legacy encoding can only garble fields that are not read, or ids, which stay distinct.
    encoding = json.detect_encoding(data)
    text = data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _records(text: str, path: Path) -> Iterator[tuple[int, object]]:
    end = 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and (start := gap.end()) < len(text):
        try:
            record, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = error.msg if isinstance(error, json.JSONDecodeError) else "too large or deep"
            found = reprlib.repr(text[start : start + 200].partition("\n")[0])
            where = f"{path}, line {_line(text, start)}"
            raise ValueError(f"{where}: {found} is not valid JSON ({reason})") from None
        yield start, record


def _line(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _fields(record: object) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"expected an object with hash_ids, not {reprlib.repr(record)}")
    return {name.strip().lower(): value for name, value in record.items() if value is not None}


def _request(fields: dict[str, Any], time: float, block_size: int) -> Request:
    tokens = _count(fields, "input_length")
    output = _count(fields, "output_length") if "output_length" in fields else 0
    ids = _required(fields, "hash_ids")
    if not isinstance(ids, list) or not all(type(i) in (int, str, float) for i in ids):
        raise ValueError(f"hash_ids must be a list of numbers or strings, not {reprlib.repr(ids)}")
    full = tokens // block_size
    if not full <= len(ids) <= -(-tokens // block_size):
        raise ValueError(
            f"{len(ids)} hash_ids do not cover an input_length of {tokens} in blocks of"
            f" {block_size}; if the trace has another block size, give it with --block-size"
        )
    return Request(time, tokens, output, chain(map(_id, ids[:full])))


def _id(given: int | float | str) -> str:
    """Exports write one id as 7, 7.0 or "7"."""
    return str(int(given) if isinstance(given, float) and given.is_integer() else given)


def _required(fields: dict[str, Any], name: str) -> object:
    if name not in fields:
        raise ValueError(f"{name} is missing; the record has {reprlib.repr(list(fields))}")
    return fields[name]


def _number(fields: dict[str, Any], name: str) -> float:
    given = _required(fields, name)
    with suppress(ValueError):
        if 0 <= (number := float(str(given))) < math.inf:
            return number
    raise ValueError(f"{name} must be a number from 0 up, not {reprlib.repr(given)}")


def _count(fields: dict[str, Any], name: str) -> int:
    if not (number := _number(fields, name)).is_integer() or number > _MAX_TOKENS:
        raise ValueError(f"{name} must be a count of tokens, not {reprlib.repr(fields[name])}")
    return int(number)
