"""What a publisher needs from the cache that it speaks for. Only its own thread calls this."""

from typing import Protocol

from ._types import Created, Event


class Snapshot(Protocol):
    def piece(self, index: int) -> list[Event] | None:
        """Stored events of bounded size, parents first, or None past the last piece.

        A piece can be asked for again. `index` is at most one more than any asked for before.
        """

    def close(self) -> None:
        """Let the cache reuse the memory of blocks that have left it since the snapshot."""


class Source(Protocol):
    def created(self) -> Created: ...

    def take(self) -> list[Event] | None:
        """The next changes, merged and of bounded size, or None when there are no more for now."""

    def snapshot(self) -> Snapshot:
        """The state that all events taken so far add up to. Close one before opening the next."""
