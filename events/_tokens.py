"""Long token lists, which are nearly all of a stream's bytes.

Making a Python integer of each token would take most of the time of decoding. So a long list is
written with five bytes for every token. It is still a plain msgpack array, but numpy can read it.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from msgspec import Meta, Raw

MIN_PACKED = 128  # Shorter lists are quicker to write and read one token at a time.
WireTokens = list[Annotated[int, Meta(ge=0, lt=1 << 32)]] | Annotated[bytes, Meta(min_length=5)]
_UINT32 = b"\xce"
_ARRAY32 = b"\xdd"
_BIN32 = b"\xc6"
_WIDTH = 5  # Of a token, and of an array's header: a marker byte and a 32-bit number.
# These bytes are neither UTF-8 nor a run of numbers, so no name or token can imitate them.
_START = b"\xa9token_ids" + _ARRAY32 + b"\0"


class Tokens(Sequence[int]):
    """A read-only list of tokens, which stay packed until they are read. Any thread may read it."""

    __slots__ = ("_packed",)

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return len(self._packed) // _WIDTH

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])  # type: ignore[no-any-return]

    def __getitem__(self, index: int | slice) -> Any:
        return _numbers(self._packed)[index].tolist()

    def __eq__(self, other: object) -> bool:
        return self[:] == list(other) if isinstance(other, Sequence) else NotImplemented

    def __repr__(self) -> str:
        return repr(self[:])


def _numbers(packed: bytes | bytearray) -> Any:
    import numpy  # Late, as it takes longer to import than the rest of this package.

    return numpy.ndarray(len(packed) // _WIDTH, ">u4", packed, 1, _WIDTH)


def pack_tokens(lists: list[Sequence[int]]) -> Iterator[Raw]:
    """A msgpack array for each list. They are converted together, as each numpy call is slow."""
    numbers = array("I")
    for tokens in lists:
        numbers.fromlist(tokens if isinstance(tokens, list) else list(tokens))
    packed = bytearray(_UINT32) * (_WIDTH * len(numbers))
    end = 0
    _numbers(packed)[:] = numbers
    for tokens in lists:
        start = end
        end = end + _WIDTH * len(tokens)
        yield Raw(_ARRAY32 + len(tokens).to_bytes(4) + packed[start:end])


def mark_packed(payload: bytes) -> bytes | bytearray:
    """Relabel the arrays of `pack_tokens` as binary strings, which the decoder leaves whole."""
    if (found := payload.find(_START)) < 0:
        return payload
    marked = bytearray(payload)
    while found >= 0:
        header = found + len(_START) - 2
        start = header + _WIDTH
        count = int.from_bytes(payload[header + 1 : header + _WIDTH])
        end = start + _WIDTH * count
        if not start < end <= len(payload) or payload[start:end:_WIDTH] != _UINT32 * count:
            break  # Another writer's array. The decoder reads it, and those after it.
        marked[header:start] = _BIN32 + (end - start).to_bytes(4)
        found = payload.find(_START, end)
    return marked
