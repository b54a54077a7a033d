"""What stores and loads need of a device: streams, events and copies. Nothing here needs torch."""

import contextlib
from typing import Protocol

from .._runtime.messages import CopyPath, Moves
from .arena import Arena


class Event(Protocol):
    def synchronize(self) -> None:
        """Block the caller until the work before the event is over."""


class Stream(Protocol):
    def record(self) -> Event:
        """An event that follows all the work queued on the stream so far."""

    def wait(self, event: Event) -> None:
        """Hold back the stream's later work, and not the caller."""

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Copies that this thread makes within the context go on this stream."""


class Inline:
    """A stream on the CPU: work is done when its call returns, so there is nothing to wait for."""

    def record(self) -> "Inline":
        return self

    def wait(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


class Device(Protocol):
    """A worker's cache tensors. Several threads can copy at once, each on any stream."""

    def compute(self) -> Stream:
        """The model's stream. Call it on the model's thread."""

    def new_stream(self) -> Stream: ...

    def attach(self, arena: Arena, copy_path: str, piece_blocks: int) -> CopyPath:
        """Choose how to copy, within the `copy_path` setting, and test that way with a pattern.

        No copy will have more than `piece_blocks` blocks. The test overwrites that many buffers.
        """

    def pin(self, buffers: int) -> None:
        """Give the arena's first `buffers` buffers their memory, pinned if copies need that.

        Raises `RuntimeError` or `OSError`.
        """

    def store(self, moves: Moves, stream: Stream) -> None:
        """Queue a copy to the arena."""

    def clear_rest(self, moves: Moves) -> None:
        """Zero each buffer past its block's end, where an older block's KV would remain."""

    def load(self, moves: Moves, stream: Stream) -> None:
        """Queue a copy from the arena, whose buffers must hold the blocks already."""
