"""Long token lists, which are nearly all of a stream's bytes.

Making a Python integer of each token would take most of the time of decoding. So a long list is
packed: every token is written as a msgpack uint32, which takes five bytes. The list is still a
plain msgpack array, but its items are evenly spaced, so numpy can read it.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from msgspec import Meta, Raw

MIN_PACKED = 128  # Shorter lists are quicker to write and read one token at a time.

# These are msgpack's type markers. Each is followed by a 32-bit number.
_UINT32 = b"\xce"
_ARRAY32 = b"\xdd"
_BIN32 = b"\xc6"
_NUMBER_BYTES = 4
_WIDTH = 1 + _NUMBER_BYTES  # The size of a packed token, and also of an array's header.

_FIELD_NAME = b"\xa9token_ids"
# A packed list starts with these bytes. They are neither valid UTF-8 nor a run of msgpack numbers,
# so no name or token can imitate them.
_START = _FIELD_NAME + _ARRAY32 + b"\0"

Token = Annotated[int, Meta(ge=0, lt=1 << 32)]
PackedTokens = Annotated[bytes, Meta(min_length=_WIDTH)]


class Tokens(Sequence[int]):
    """A read-only list of tokens, which stay packed until they are read. Any thread may read it."""

    __slots__ = ("_packed",)

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return len(self._packed) // _WIDTH

    def __iter__(self) -> Iterator[int]:
        tokens: list[int] = self[:]
        return iter(tokens)

    def __getitem__(self, index: int | slice) -> Any:
        return _numbers(self._packed)[index].tolist()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return list(self) == list(other)

    def __repr__(self) -> str:
        return repr(self[:])


def _numbers(packed: bytes | bytearray) -> Any:
    """A numpy view of packed tokens, which steps over their markers."""
    # Importing numpy takes longer than importing this package, so it waits until it is needed.
    import numpy

    count = len(packed) // _WIDTH
    return numpy.ndarray(count, ">u4", buffer=packed, offset=len(_UINT32), strides=_WIDTH)


def pack_tokens(lists: list[Sequence[int]]) -> Iterator[Raw]:
    """A packed msgpack array for each list of tokens."""
    # The lists are converted together, because each numpy call is slow.
    numbers = array("I")
    for tokens in lists:
        numbers.fromlist(tokens if isinstance(tokens, list) else list(tokens))
    packed = bytearray(_UINT32) * (_WIDTH * len(numbers))
    _numbers(packed)[:] = numbers

    start = 0
    for tokens in lists:
        end = start + _WIDTH * len(tokens)
        yield Raw(_ARRAY32 + len(tokens).to_bytes(_NUMBER_BYTES) + packed[start:end])
        start = end


def mark_packed(payload: bytes) -> bytes | bytearray:
    """Relabel a batch's packed arrays as binary strings, which the decoder leaves whole."""
    found = payload.find(_START)
    if found < 0:
        return payload
    marked = bytearray(payload)
    while found >= 0:
        header = found + len(_FIELD_NAME)
        start = header + _WIDTH
        count = int.from_bytes(payload[header + len(_ARRAY32) : start])
        end = start + _WIDTH * count
        if not start < end <= len(payload) or payload[start:end:_WIDTH] != _UINT32 * count:
            # This array is not packed. The decoder reads it and the later ones token by token.
            break
        marked[header:start] = _BIN32 + (end - start).to_bytes(_NUMBER_BYTES)
        found = payload.find(_START, end)
    return marked
