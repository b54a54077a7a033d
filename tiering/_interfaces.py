"""What a tier implements: a `Source` to load from, a `Sink` to write to, or both.

Sources and sinks live in the scheduler's process and hold no bytes. They are called with the
manager's lock held, always for a batch of blocks, and must not block. A source's bytes are moved by
its `Reader`, in each worker. A `Tier` (`_scheduler/tier.py`) holds the first two, and a `TierSpec`
(`_contract/spec.py`) builds both halves.

A block's *row* is its entry in the ledger, and row 0 means that it has none. A *script* is a user
of `TieredStore`, which has no device.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple, Protocol, cast

from ..events._groups import longest_hit
from ._ledger.ledger import FinePrompt, Prompt, TrackedRequest
from ._ledger.shape import Shape
from ._ledger.tails import Tail
from ._runtime.messages import Failure, Read
from ._runtime.rpc import RemoteError
from ._runtime.waiting import Condition, Deadline, Task

Coverage = Sequence[bytes]
"""For each cache group, a byte for each of a prompt's blocks: non-zero if the block is held.
Blocks past the end are not held. After the groups it may have one more entry, with a byte for each
of `Query.tails`."""

SinkState = Literal["opening", "ready", "aside", "off"]


class NoHit(Enum):
    MISS = "nothing more than the caller has"
    PENDING = "wait, and ask again later"
    NOT_READY = "the blocks exist, but the request must go on without them"


class Patience(Enum):
    NONE = "take what can be loaded now"
    WAIT = "wait for blocks that are on their way"
    FETCH = "wait, and send for blocks that are not on their way yet"


@dataclass(slots=True)
class PlaceInQueue:
    """Where a request stands in vLLM's queue, for a source that makes it wait."""

    priority: int = 0
    # When vLLM first had room to start it. Until then, waiting for a source costs it nothing.
    could_start_at: float = -math.inf
    has_left: bool = False
    was_answered_late: bool = False  # A source has not answered its lookup in time.
    is_partly_read: bool = False  # Some of a remote hit has been read ahead for it.


@dataclass(slots=True)
class Query:
    """One lookup, for a hit of at most `limit` tokens by a caller that has the first `cached`."""

    shape: Shape
    prompt: Prompt
    cached: int
    limit: int
    patience: Patience
    rows: list[list[int]]  # Each block's row in the ledger, or 0, laid out like a `Coverage`.
    scratch: dict[str, Any]  # What each source keeps from one lookup of a request to the next.
    tails: Sequence[Tail] = ()  # Those of the prompt that the ledger knows.
    found: Coverage = ()  # What the faster sources hold, leaving out remote ones.
    # For a remote source: the token at which the hit ends without it, in whole blocks.
    reached: int = 0
    # How many tokens the prompt shares with earlier ones. A source raises this if it knows of more
    # shared tokens than it can serve.
    junction: int = 0
    # A source that answers `PENDING` may set this. The lookup is not repeated while it returns
    # True.
    is_pending: Callable[[], bool] = lambda: False
    place: PlaceInQueue = field(default_factory=PlaceInQueue)
    # The time to compute the tokens from one position to another, if that has been measured.
    prefill_seconds: Callable[[int, int], float | None] = lambda start, end: None

    @property
    def start(self) -> int:
        """Where a load starts. vLLM gives up the part of its own hit that is inside a block."""
        return self.shape.whole_blocks(self.cached)

    def reach(self, held: Coverage, start: int) -> int:
        """The token at which the longest hit ends, from `held` and the first `start` tokens."""
        shape = self.shape
        whole = held[: len(shape.groups)]
        length = self.prompt.prompt_tokens
        end = longest_hit(shape.groups, whole, self.limit, shape.alignment, start, length)
        return self._reach_inside(held, start, end, range(len(shape.groups)))

    def is_worth_asking(self, tokens: int, least: int) -> bool:
        """Whether a remote source, which skips hits under `least` tokens, should serve `tokens`.

        The minimum does not apply once part of a remote hit has been read ahead, since the rest of
        that hit may be only a few tokens.
        """
        return tokens >= (1 if self.place.is_partly_read else least)

    def shared(self, held: Coverage, start: int) -> int:
        """How many tokens the prompt shares with earlier ones, even if no hit can reach so far.

        It is `Shape.junction`, extended to an end inside a block.
        """
        end = self.shape.junction(held, self.limit, start)
        return self._reach_inside(held, start, end, self.shape.dense_groups)

    def ends_inside(self) -> list[int]:
        """Where a hit could end that is not a multiple of the alignment, from last to first."""
        shape = self.shape
        if not shape.match_unit:
            return []
        ends = {tail.end for tail in self.tails}
        for group, rows in zip(shape.groups, self.rows, strict=False):
            if group.kind == "recurrent" and group.block_size < shape.alignment:
                ends.update((n + 1) * group.block_size for n, row in enumerate(rows) if row)
        inside = [end for end in ends if end % shape.alignment and end <= self.limit]
        return sorted(inside, reverse=True)

    def needed(self, group: int, start: int, end: int) -> range:
        """The numbers of a group's blocks that a load of these tokens fills."""
        layers = self.shape.groups[group]
        first = layers.first_needed(end, self.prompt.prompt_tokens)
        return range(max(first, start // layers.block_size), -(-end // layers.block_size))

    def serving(self, held: Coverage, group: int, end: int) -> tuple[bytes, Tail | None]:
        """Which of a group's blocks can serve a hit that ends at token `end`.

        The second result is the tail that stands in for the last block, if one does.

        Attention can use a block that goes on past the hit's end. A recurrent state is good only
        for the very token at which it was taken.
        """
        layers = self.shape.groups[group]
        count = -(-end // layers.block_size)
        blocks = held[group][:count].ljust(count, b"\0")
        if not end % self.shape.alignment:
            return blocks, None
        furthest = count * layers.block_size if layers.kind == "full" else end
        if blocks[-1] and count * layers.block_size <= furthest:
            return blocks, None
        for tail in self._tails_in(held):
            if tail.group == group and end <= tail.end <= furthest:
                return blocks[:-1] + b"\1", tail
        return blocks[:-1] + b"\0", None

    def keys_of(self, blocks: "Positions") -> list[bytes]:
        keys = [self.prompt.keys(group) for group in range(len(self.shape.groups))]
        tails = blocks.tails
        return [
            self._key_of(tails[at]) if at in tails else keys[group][number]
            for at, (group, number) in enumerate(blocks.pairs())
        ]

    def rows_of(self, blocks: "Positions") -> list[int]:
        tails = blocks.tails
        return [
            tails[at].row if at in tails else self.rows[group][number]
            for at, (group, number) in enumerate(blocks.pairs())
        ]

    def _key_of(self, tail: Tail) -> bytes:
        return cast(bytes, cast(FinePrompt, self.prompt).key_at(tail.group, tail.end))

    def _tails_in(self, held: Coverage) -> Iterator[Tail]:
        """The tails that the coverage has. Its entry after the groups, if any, is for them."""
        return itertools.compress(self.tails, b"".join(held[len(self.shape.groups) :]))

    def _reach_inside(self, held: Coverage, start: int, least: int, groups: Sequence[int]) -> int:
        """The furthest token past `least` at which a hit on `groups` can end inside a block.

        If there is none, the result is `least`.
        """

        def is_held(group: int, end: int) -> bool:
            numbers = self.needed(group, start, end)
            return all(self.serving(held, group, end)[0][numbers.start : numbers.stop])

        for end in self.ends_inside():
            if end > least and all(is_held(group, end) for group in groups):
                return end
        return least


class Positions(NamedTuple):
    """Blocks of one prompt, each by its cache group and its number in that group."""

    groups: list[int]
    numbers: list[int]
    tails: Mapping[int, Tail] = {}  # By index in those lists: the blocks that are not whole.

    def pairs(self) -> Iterator[tuple[int, int]]:
        return zip(self.groups, self.numbers, strict=True)


@dataclass(slots=True)
class Segment:
    """The part of a hit that one source serves. Only the source and its reader interpret it."""

    blocks: Positions
    keys: list[bytes]
    places: list[int]  # Where each block is, such as a slot. It may be empty.
    origin: Any = None  # What the reader needs for the whole segment. Tuples may arrive as lists.
    rows: Sequence[int] = ()  # The blocks' rows, if the ledger has them.
    # When the blocks' chain was first computed, if the ledger does not know. A source that learns
    # that only from its reader sets it before the load ends.
    born: int = 0


class Source(Protocol):
    """Something that blocks are loaded from."""

    name: str  # The source's label in the metrics, and the name of its reader.
    route: str  # The label of its transfers.
    in_arena: bool  # Its `places` are arena buffers, so it needs no reader.
    remote: bool  # It asks another machine, so it is skipped where an answer is needed at once.
    asks_early: bool  # It is also probed when a request arrives, so that its answer is ready.

    def probe(self, query: Query) -> Coverage | NoHit:
        """Which of the query's blocks the source holds.

        A source that has to wait for its answer returns `PENDING`, until its own deadline.
        """

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        """Keep these blocks from eviction until `release`.

        If the result is `NOT_READY`, the lookup goes on without this source.
        """

    def load_failed(self, segment: Segment, failure: Failure) -> None:
        """A worker could not read the segment. Make sure that the next lookup does better."""

    def release(self, segment: Segment) -> None:
        """No worker reads the segment any more, whether or not it was loaded."""


class DrainTerms(NamedTuple):
    """How long a drain may take, and what it waits for."""

    deadline: Deadline
    offers_again: bool = False  # Whether to also write what the tier refused or evicted before.
    awaits_recovery: bool = True  # Whether to wait for a tier that is set aside.
    awaits_allowance: bool = True  # Whether to wait for a write limit to allow more.


class WriteLimit(NamedTuple):
    bytes_a_day: int
    setting: str  # The name of the setting that it comes from, for messages.


class Sink(Protocol):
    """Stores single blocks, by ledger row. `WriteBehind` queues them, and counts any it loses."""

    title: str  # As messages call it, such as "the disk tier".
    write_route: str  # The label of its transfers.
    writers: int  # How many batches to have under way.
    limit: WriteLimit | None

    @property
    def state(self) -> SinkState: ...

    @property
    def generation(self) -> int:
        """A number from 1 up, which the sink raises when it may have lost blocks.

        `WriteBehind` then offers it every cached block again.
        """

    @property
    def changed(self) -> Condition:
        """The sink notifies this when its state changes, or when it has more room."""

    def lacking(self, rows: Sequence[int]) -> list[int]:
        """The rows that are neither stored nor being stored."""

    def room(self, writing: int) -> int:
        """How many more blocks the sink can take now, with `writing` blocks under way."""

    def prepare_write(self, rows: list[int]) -> list[int]:
        """Reserve room, and return the rows that got some. Count the other rows as dropped."""

    def write(self, rows: list[int], buffers: list[int]) -> Task[bool]:
        """Have every worker write from these arena buffers.

        The task must not end while a worker may still read the buffers.
        """

    def complete_write(self, rows: list[int]) -> None:
        """End the reservation of rows that `prepare_write` took, whether written or not."""

    def sync(self, deadline: Deadline) -> Task[None]:
        """Make all that was written outlast a loss of power."""


class RequestSink(Protocol):
    """A sink that stores many blocks together. It queues for itself, and counts its losses."""

    span: int  # It stores a prompt in steps of this many tokens.
    pinned: int  # The host slots that it keeps for scripts.

    @property
    def queued(self) -> int:
        """How many blocks the sink may still have to write."""

    def add_running(self, request: TrackedRequest) -> None:
        """Begin to store what a request has computed so far. `add` follows when it finishes."""

    def add(self, request: TrackedRequest, junction: int = 0, pin_from: int | None = None) -> None:
        """Queue a finished request. `junction` is how far it shares its prompt with others.

        A script gives `pin_from`. Its blocks from that one on are in host memory alone, so the sink
        must keep them there.
        """


class Missing(RemoteError):
    """The source has evicted blocks that a reader was asked for. That is no fault."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        super().__init__("the blocks have been evicted", "missing")
        self.keys = keys


class Reader(Protocol):
    """A source's half in a worker. Several of the loader's threads call it at once."""

    stall_seconds: float  # A load fails when no read has returned for this long.

    def read(self, piece: Read, first: int) -> list[bytes]:
        """Put verified blocks in the arena's buffers from `first` on, and return the damaged keys.

        It raises `OSError` or `RemoteError`. It must not write to the buffers after it returns.
        """

    def end_of_piece(self, read: Read, span: slice) -> int:
        """The index at which to end a lane's next piece, given room for the blocks in `span`.

        A reader may end the piece early, but must leave at least one block in it.
        """
        return int(span.stop)


def merge(first: Coverage, second: Coverage) -> Coverage:
    """The blocks that either holds. `first` may be empty."""
    merged = []
    for one, other in itertools.zip_longest(first, second, fillvalue=b""):
        # As two large integers, all their bytes are combined in one operation.
        either = int.from_bytes(one, "little") | int.from_bytes(other, "little")
        merged.append(either.to_bytes(max(len(one), len(other)), "little"))
    return merged
