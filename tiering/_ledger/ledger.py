"""The ledger: every block's places, priority and pins. It decides, holds no bytes, and does no I/O.

It is not thread-safe. Whoever shares it between threads gives it one lock.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np
import numpy.typing as npt

from ...events._types import TIERS
from .._policy.base import Policy
from .awaited import Awaited
from .origins import Origins
from .priority_share import ShareGroup
from .prompts import FinePrompt, Prompt, PromptFinder
from .residency import Residency
from .shape import Shape
from .states import QUEUE_MASK, USUAL, BlockStates
from .table import DISK, GPU, HOST, IDLE, SHARED, Blocks, Rows, column
from .tracking import RequestTracker, TrackedRequest
from .valuation import Valuation
from .vouching import Vouching
from .whereabouts import Whereabouts

__all__ = ["FinePrompt", "Ledger", "Prompt", "TrackedRequest"]

# A block's ancestors need rows too. Window and recurrent groups keep few blocks of a chain, so they
# have many ancestors for each block.
_ROWS_PER_BLOCK = 3
_ROWS_PER_SPARSE_BLOCK = 32
_SPARE_ROWS = 1 << 20
_MAX_ROWS = (1 << 31) - 2
_SCANNED_AT_ONCE = 1 << 16


class Ledger:
    """Every block that a cache knows, in the scheduler's process. The manager's lock guards it.

    This class moves blocks on and off the device, and does what spans several tiers. Finding a
    prompt's rows, tracking requests and valuing rows are the work of its parts.
    """

    def __init__(
        self,
        shape: Shape,
        blocks: int,
        policy: Policy,
        clock: Callable[[], float],
        shared: int = 0,
        tenant_share: float = 1.0,
        priority_share: float = 0.5,
    ) -> None:
        """Size the table for `blocks` blocks in this engine's tiers, and `shared` in other shards.

        Each tier's `slots.limit` starts at 0.
        """
        each = _ROWS_PER_SPARSE_BLOCK if shape.sparse else _ROWS_PER_BLOCK
        rows = min(blocks * each + shared * max(each // 4, 2) + _SPARE_ROWS, _MAX_ROWS)
        has_leaves = any(chain.leaves for chain in shape.chains)
        self.shape = shape
        self.blocks = Blocks(rows, (blocks + shared // 8) * len(shape.groups), shape.width)
        self.states = BlockStates(self.blocks, policy, clock, has_leaves)
        self.origins = Origins(self.blocks)

        def tier(bit: int, group: ShareGroup) -> Residency:
            return Residency(bit, self.blocks, self.states, self.origins, tenant_share, group)

        # An engine's shard grows at the cost of the idle ones, so the two have one share.
        on_disk = ShareGroup(priority_share)
        self.host = tier(HOST, ShareGroup(priority_share))
        self.disk = tier(DISK, on_disk)
        self.idle = tier(IDLE, on_disk)
        self.where = Whereabouts(self.blocks, self.states.tiers, self.host.slot)
        self.storable = column(self.blocks.size, "B")  # Whether a tier may take the row in.
        self.vouching = Vouching(self.blocks.size)
        tiers = (self.host, self.disk, self.idle)
        self.valuation = Valuation(self.blocks, self.states, tiers)
        self.awaited = Awaited(self.blocks, self.states, tiers)
        self._finder = PromptFinder(shape, self.blocks, self.states.tiers)
        requests = RequestTracker(
            shape,
            self.blocks,
            self.states,
            self.origins,
            self.vouching,
            self.storable,
            self._finder,
            self.valuation,
            self.awaited,
            (self.host, self.disk),
        )
        # The parts' own methods are handed out, as a wrapper would cost the engine's thread a call.
        self.rows = self._finder.rows
        self.link_keys = self._finder.link_keys
        self.tails = self._finder.tails
        self.next_unknown_key = self._finder.next_unknown_key
        self.begin = requests.begin
        self.extend = requests.extend
        self.fill = requests.fill
        self.fill_tail = requests.fill_tail
        self.backdate = requests.backdate
        self.chains_of = requests.chains_of
        self.classify = requests.classify
        self.release = requests.release
        self.end = requests.end
        self.expire = self.valuation.expire

    @property
    def next_expiry(self) -> float:
        """When `expire` next has work to do."""
        return self.valuation.next_expiry

    def keys_of(self, rows: Iterable[int]) -> list[bytes]:
        return list(map(self.blocks.contents.key, rows))

    def enter_device(self, rows: Sequence[int]) -> None:
        """Record that the device has these rows. It holds each until `leave_device`."""
        tiers = self.states.tiers
        ref_count = self.blocks.ref_count
        for row in rows:
            tiers[row] |= GPU
            ref_count[row] += 1
        self.host.offer(rows)
        self.states.changed(rows)

    def leave_device(self, rows: Sequence[int], offload: Sequence[int] = ()) -> list[int]:
        """Record that the device has lost these rows, and reserve host slots for `offload`.

        `offload` is some of `rows`. The result has those that got a slot.
        """
        tiers = self.states.tiers
        for row in rows:
            tiers[row] &= ~GPU
        self.host.offer(rows)
        self.states.changed(rows)
        placed = self.host.reserve(offload) if offload else []
        self.blocks.release(rows)
        return placed

    def clear(self, tiers: int) -> None:
        """Empty these tiers. Readers hear of that once, and not for each block."""
        for feed in self.states.feeds:
            feed.cleared |= tiers
        if tiers & GPU:
            self.leave_device(self.where.all_in(GPU))
        for tier in (self.host, self.disk):
            if tiers & tier.bit:
                tier.drop(self.where.all_in(tier.bit))

    def note_computed(self, rows: Iterable[int], step: int) -> None:
        """Record that a step has computed these rows on the device.

        A row that already has a copy on the device or in host memory keeps the later of the two
        steps, since a check of the weights has to cover both copies.
        """
        computed_in = self.vouching.computed_in
        tiers = self.states.tiers
        host_slot = self.host.slot
        for row in rows:
            if step > computed_in[row] or not (tiers[row] & GPU or host_slot[row]):
                computed_in[row] = step

    def tell_computed_after(self, step: int, most: int) -> Iterator[None]:
        """Put the rows that were computed after this step in each reader's feed of changes.

        It yields after looking at each `most` rows, or fewer.
        """
        computed_in = self.vouching.computed_in
        for rows in self.blocks.where_in_pieces(computed_in, -1, most):
            self.states.changed(rows[np.asarray(computed_in)[rows] > step].tolist())
            yield

    def has_refused_blocks(self, prompt: Prompt) -> bool:
        """Whether memory holds any block of this prompt that cannot be vouched for."""
        by_group = [self.rows(prompt, group) for group in range(len(self.shape.groups))]
        rows = [row for each in by_group for row in each]
        rows += [tail.row for tail in self.tails(prompt, by_group)]
        refused = filter(self.vouching.is_refused, rows)
        return any(map(self.where.is_at_hand, refused))

    def introduce_stored(self, rows: Rows, eviction_keys: npt.NDArray[np.int64]) -> None:
        """Give first states to new rows whose blocks were found on disk.

        Only the time of last use is taken from the saved `eviction_keys`. The rows get the default
        priority, and no kind.
        """
        np.asarray(self.states.eviction_key)[rows] = eviction_keys & ~QUEUE_MASK | USUAL
        np.asarray(self.storable)[rows] = True
        for values in map(np.asarray, (self.valuation.expires, self.vouching.computed_in)):
            # A page that is only read takes no memory, so zeros are not written again.
            values[rows[values[rows] != 0]] = 0

    def set_shared(
        self, rows: Rows, is_shared: npt.NDArray[np.bool_], is_idle: npt.NDArray[np.bool_]
    ) -> None:
        """Record for each row whether another engine's shard has it, and whether an idle one has.

        No row may be named twice.
        """
        moved = rows[is_shared != self.where.are_in(rows, SHARED)]
        np.asarray(self.states.tiers)[moved] ^= SHARED
        self.states.changed(moved.tolist())
        was_idle = self.where.are_in(rows, IDLE)
        self.idle.drop(rows[was_idle & ~is_idle].tolist())
        newly_idle = rows[is_idle & ~was_idle]
        if len(newly_idle):
            # These slots only count the blocks. The bytes stay in the slots of their own shard.
            slots = np.array([self.idle.slots.take() for _ in newly_idle])
            self.idle.adopt(newly_idle, slots)

    def is_erasing(self, prompt: Prompt) -> bool:
        """Whether an erasure under way covers what the ledger has of this prompt."""
        if not self.origins.erasing:
            return False
        roots = np.array(self._finder.roots(prompt), np.int64)
        return bool(self.origins.are_erasing(roots).any())

    def erasing_in_pieces(self, most: int) -> Iterator[Rows]:
        """The rows that the erasure under way covers, for a caller that pauses between pieces."""
        blocks = self.blocks
        for live in blocks.where_in_pieces(blocks.ref_count, -1, _SCANNED_AT_ONCE):
            covered = live[self.origins.are_erasing(live)]
            for at in range(0, max(len(covered), 1), most):
                rows = covered[at : at + most]
                # A row may have been freed or reused during the caller's last pause.
                is_live = np.asarray(blocks.ref_count)[rows] > 0
                yield rows[is_live & self.origins.are_erasing(rows)]

    def tenants_in_pieces(self, most: int) -> Iterator[tuple[str, npt.NDArray[np.int64]]]:
        """Give pairs of a tier's name and the tenant of each of some blocks in that tier.

        Together the pairs cover the device, the host tier and the engine's own shard. Each has at
        most `most` blocks, so that the caller can pause between them.
        """
        for rows in self.blocks.where_in_pieces(self.states.tiers, GPU | HOST | DISK, most):
            tenants = self.origins.tenants_of(rows)
            held = [tenants[self.where.are_in(rows, bit)] for bit in (GPU, HOST, DISK)]
            yield from zip(TIERS, held, strict=True)

    def has_other_child(self, row: int, own_child: int = 0) -> bool:
        """Whether the host or the disk has a block that follows this one, besides `own_child`."""
        tiers = self.host, self.disk
        return row > 0 and any(t.children_of(row) > bool(t.slot[own_child]) for t in tiers)

    def held_only_by_readers(self, tenants: Collection[int]) -> Rows:
        """These tenants' rows that are in the table only because readers of events know them.

        If anything else holds a row, all the rows that have the same first block are left out.
        """
        blocks = self.blocks
        ref_count = np.asarray(blocks.ref_count)
        live = np.flatnonzero(ref_count[: blocks.top + 1] > 0)
        rows = live[np.isin(self.origins.tenants_of(live), list(tenants))]
        children = np.bincount(np.asarray(blocks.parent)[rows], minlength=blocks.top + 1)[rows]
        readers = sum(np.asarray(feed.known)[rows] > 0 for feed in self.states.feeds)
        roots = np.asarray(blocks.root)[rows]
        in_use = roots[ref_count[rows] > children + readers]
        return np.asarray(rows[~np.isin(roots, in_use)])

    def forbid_storing(self, rows: Sequence[int] | Rows) -> None:
        """Keep every tier from taking these rows in, until a request uses them again."""
        np.asarray(self.storable)[rows] = False

    def discard(self, rows: Rows) -> bool:
        """Drop these rows from the host tier and the engine's shard, and `forbid_storing` them.

        Returns whether any had a slot in either. A pinned row keeps its slot until it is unpinned.
        """
        self.forbid_storing(rows)
        had_slots = False
        for tier in (self.host, self.disk):
            had_slots |= bool(np.asarray(tier.slot)[rows].any())
            tier.drop(rows.tolist())
        return had_slots

    def those_in_transfer(self, rows: Rows) -> Rows:
        """The rows that have a slot which they are on their way into, or out of."""
        return np.union1d(self.host.unsettled(rows), self.disk.unsettled(rows))

    def those_storable(self, rows: Rows, are_storable: bool = True) -> Rows:
        """The rows that a tier may take in, or with False, those that it may not."""
        return np.asarray(rows[(np.asarray(self.storable)[rows] != 0) == are_storable])
