"""A caller's K and V arrays, numpy's or torch's, in the place of a device."""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import numpy.typing as npt

from .._runtime.messages import CopyPath, Moves
from .._worker.arena import Arena
from .._worker.streams import Inline, Stream

Words = npt.NDArray[Any]

_BEYOND_NUMPY = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
_TICKET_SHIFT = 32


def dtype_name(dtype: object) -> str:
    """The one name for a numpy dtype, a torch dtype or a string."""
    name = str(dtype).removeprefix("torch.")
    if name in _BEYOND_NUMPY:
        return name
    with contextlib.suppress(TypeError):
        given: Any = name if str(dtype).startswith("torch.") else dtype
        known = np.dtype(given)
        if given and known.kind in "fiu" and known.itemsize <= 8:
            return str(known.name if known.isnative else known.str)
    raise ValueError(f"dtype {dtype!r} is not a number type such as float16 or bfloat16")


class ArrayShape(NamedTuple):
    """K and V are each shaped [layers, tokens, heads, head_size]."""

    layers: int
    heads: int
    head_size: int
    dtype: str
    block_size: int
    values: bool

    @property
    def word(self) -> np.dtype[Any]:
        """The integer type of an element's size. KV is moved as this, so no bit is interpreted."""
        return np.dtype(f"i{_BEYOND_NUMPY.get(self.dtype) or np.dtype(self.dtype).itemsize}")

    @property
    def block_shape(self) -> tuple[int, ...]:
        arrays = 2 if self.values else 1
        return arrays, self.layers, self.block_size, self.heads, self.head_size

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * self.word.itemsize

    def check(self, k: Any, v: Any, tokens: int, exactly: bool) -> list[Any]:
        """Validate and return the caller's arrays, which need `tokens` tokens or more.

        With `exactly`, more tokens are an error too.
        """
        if (v is not None) != self.values:
            raise ValueError(f"this store holds {'K and V' if self.values else 'K alone'}")
        arrays = [k, v] if self.values else [k]
        for name, array in zip("kv", arrays, strict=False):
            if not isinstance(array, np.ndarray) and not _is_tensor(array):
                raise TypeError(f"{name} is a {type(array).__name__}, not an array or a tensor")
            shape = tuple(array.shape)
            length = tokens if exactly or len(shape) != 4 else max(shape[1], tokens)
            if shape != (self.layers, length, self.heads, self.head_size):
                count = tokens if exactly else f"{tokens} or more"
                raise ValueError(
                    f"{name} has shape {shape}, but [layers, tokens, heads, head_size] must be"
                    f" ({self.layers}, {count}, {self.heads}, {self.head_size})"
                )
            if dtype_name(array.dtype) != self.dtype:
                raise ValueError(f"{name} has dtype {array.dtype}, but the store's is {self.dtype}")
        return arrays

    def words(self, array: Any) -> Words:
        """The array as integers. It is a view, unless the array is on an accelerator."""
        if _is_tensor(array):
            return cast(Words, _as_integers(array).cpu().numpy())
        return cast(Words, array.view(self.word))

    @contextlib.contextmanager
    def to_fill(self, arrays: Sequence[Any]) -> Iterator[list[Words]]:
        """Views to write into. Tensors on an accelerator get their contents at the end."""
        targets = [self.words(array) for array in arrays]
        if not all(target.flags.writeable for target in targets):
            raise ValueError("the buffers to read into are read-only")
        yield targets
        for array, target in zip(arrays, targets, strict=True):
            if _is_tensor(array) and array.device.type != "cpu":
                _as_integers(array).copy_(sys.modules["torch"].from_numpy(target))


def _is_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _as_integers(tensor: Any) -> Any:
    return tensor.detach().view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))


class Arrays:
    """A script's arrays as a `Device`, for any thread.

    A block's number has two parts. The high bits are a *ticket*, which `numbered` gives to one
    caller's arrays. The low bits are the block's index in those arrays.
    """

    def __init__(self, layout: ArrayShape) -> None:
        self._layout = layout
        self._blocks: Words = np.empty(0)
        self._open: dict[int, list[Words]] = {}
        self._tickets = itertools.count(1)

    def compute(self) -> Inline:
        return Inline()

    new_stream = compute

    def attach(self, arena: Arena, copy_path: str, piece_blocks: int) -> CopyPath:
        buffers = arena.buffers[:, : self._layout.block_bytes].view(self._layout.word)
        self._blocks = buffers.reshape(len(buffers), *self._layout.block_shape)
        return "cpu"

    def pin(self, buffers: int) -> None:
        """Do nothing. A script's arena is not pinned, so it takes memory only as it fills."""

    @contextlib.contextmanager
    def numbered(self, arrays: list[Words]) -> Iterator[range]:
        """Give these arrays' blocks numbers that no other thread's arrays have."""
        ticket = next(self._tickets)
        self._open[ticket] = arrays
        try:
            first = ticket << _TICKET_SHIFT
            yield range(first, first + arrays[0].shape[1] // self._layout.block_size)
        finally:
            del self._open[ticket]

    def store(self, moves: Moves, stream: Stream) -> None:
        for in_arena, in_array in self._pairs(moves):
            in_arena[...] = in_array

    def load(self, moves: Moves, stream: Stream) -> None:
        for in_arena, in_array in self._pairs(moves):
            in_array[...] = in_arena

    def clear_rest(self, moves: Moves) -> None:
        """There is nothing to clear, as each block fills its buffer."""

    def close(self) -> None:
        self._blocks = np.empty(0)

    def _pairs(self, moves: Moves) -> Iterator[tuple[Words, Words]]:
        """For K and V of each block: its place in the arena, and in the caller's array."""
        size = self._layout.block_size
        for block, buffer in zip(moves.blocks, moves.buffers, strict=True):
            ticket, number = divmod(block, 1 << _TICKET_SHIFT)
            for in_arena, array in zip(self._blocks[buffer], self._open[ticket], strict=True):
                yield in_arena, array[:, number * size : (number + 1) * size]
