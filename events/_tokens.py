"""Token lists, which are nearly all of a stream's bytes, and a quick way through msgpack for them.

msgpack handles one integer at a time. Written as 32-bit integers whatever their size, tokens are
still a plain array to any reader, and numpy can write and read them all at once.

Arrays are found by searching for their key and first bytes. Those bytes are neither UTF-8 nor a
run of numbers, so no name or token can imitate them.
"""

from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, overload

WORTH_IT = 128  # Tokens. For fewer, msgpack is quicker.
PLACEHOLDER = b""

_KEY = b"\xa9token_ids"
_GAP = _KEY + b"\xc4\x00"  # The placeholder, packed.
_UINT32, _ARRAY32, _BIN32 = b"\xce", b"\xdd", b"\xc6"
_ITEM = 5


class Tokens(Sequence[int]):
    """Indexes, slices and compares as a list does, without an object for each token."""

    __slots__ = ("_array",)

    def __init__(self, value: object) -> None:
        """Takes a list or a shielded array, or raises TypeError or OverflowError."""
        if type(value) is bytes and len(value) >= _ITEM:
            self._array = array("I", _view(value).astype("=u4").tobytes())
        elif type(value) is list:
            self._array = array("I", value)
        else:
            raise TypeError("not a list of tokens")

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[int]:
        return iter(self._array)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        return self._array[index].tolist() if isinstance(index, slice) else self._array[index]

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Sequence) else NotImplemented

    def __repr__(self) -> str:
        return repr(list(self))


@cache
def _ndarray() -> Any:
    import numpy  # Late, as it takes longer to import than the rest of this package.

    return numpy.ndarray


def _view(items: bytes | bytearray) -> Any:
    return _ndarray()(len(items) // _ITEM, ">u4", items, 1, _ITEM)


def fill(payload: bytes, token_lists: Sequence[Sequence[int]]) -> bytes:
    """Put these lists where the payload has placeholders."""
    first, *rest = payload.split(_GAP)
    parts: list[bytes | bytearray] = [first]
    for tokens, after in zip(token_lists, rest, strict=True):
        items = bytearray(_UINT32) * (_ITEM * len(tokens))
        _view(items)[:] = array("I", tokens) if isinstance(tokens, list) else tokens
        parts += _KEY + _ARRAY32 + len(tokens).to_bytes(4, "big"), items, after
    return b"".join(parts)


def shield(payload: bytes) -> bytes | bytearray:
    """Relabel such arrays as binary strings, which msgpack passes through whole."""
    label = _KEY + _ARRAY32 + b"\0"
    at = payload.find(label)
    if at < 0:
        return payload
    shielded = bytearray(payload)
    while at >= 0:
        at += len(_KEY)
        start, count = at + 5, int.from_bytes(payload[at + 1 : at + 5], "big")
        end = start + _ITEM * count
        if not start < end <= len(payload) or payload[start:end:_ITEM] != _UINT32 * count:
            break  # Another writer's array. msgpack reads it, and those after it.
        shielded[at:start] = _BIN32 + (end - start).to_bytes(4, "big")
        at = payload.find(label, end)
    return shielded
