"""One tier's slots: which blocks have them, which are pinned, and which is evicted next."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np
import numpy.typing as npt

from .candidates import Candidates
from .origins import Origins
from .priority_share import PriorityShare, ShareGroup
from .raised import RaisedCounts
from .shares import Shares
from .slots import Slots
from .states import PRIORITY_MASK, BlockStates, Worth
from .table import GPU, HOST, Blocks, column
from .victims import Victims


class Residency:
    """Which blocks one tier holds, in which slots. The ledger owns it.

    `reserve` gives a block a slot and pins it, `commit` says that the bytes are there, and `unpin`
    ends the transfer. A block is *served*, which means that lookups find it here, from `commit`
    until it is dropped or evicted. A slot is reused only when no pin is left on it.

    Only the end of a chain is evicted, because a block is no use without those before it. The
    exception is a spare: a host copy of a block that the device is not about to evict.
    """

    def __init__(
        self,
        bit: int,
        blocks: Blocks,
        states: BlockStates,
        origins: Origins,
        tenant_share: float,
        share_group: ShareGroup,
    ) -> None:
        self.bit = bit
        self.slots = Slots()
        self.slot = column(blocks.size, "i")
        self.commits = 0
        self.evictions = 0
        self._eviction_listeners: list[Callable[[Sequence[int]], None]] = []
        self._vacate_listeners: list[Callable[[int], None]] = []
        self._blocks = blocks
        self._states = states
        self._pins = column(blocks.size, "i")
        self._children = column(blocks.size, "i")
        self._candidates = Candidates(states, self._is_end)
        self._spares: OrderedDict[int, None] = OrderedDict()
        self._leaving: set[int] = set()  # The rows that the device will evict next.
        self._shares: Shares | None = None
        if tenant_share < 1:
            self._shares = Shares(tenant_share, states, origins, self._is_end)
        counts = RaisedCounts(blocks, states, self.slot)
        self.raised = PriorityShare(share_group, counts, self.slots, states, self._candidates)
        self._victims = Victims(blocks, states, self._candidates, self.raised, self._shares)

    def listen_for_vacated(self, listener: Callable[[int], None]) -> None:
        """From now on, call the listener with each row that loses its slot, before it is freed."""
        self._vacate_listeners.append(listener)

    def listen_for_evicted(self, listener: Callable[[Sequence[int]], None]) -> None:
        """From now on, call the listener with the rows that are evicted, before they are freed."""
        self._eviction_listeners.append(listener)

    def children_of(self, row: int) -> int:
        """How many of the row's children have a slot here."""
        return self._children[row]

    def reserve(self, rows: Collection[int], force: bool = False) -> list[int]:
        """Place each row that has no slot, evicting only what is worth less, unless forced.

        Give the best rows first. Returns those placed.
        """
        slot = self.slot
        children = self._children
        pins = self._pins
        take = self.slots.take
        parents = self._blocks.parent
        ref_count = self._blocks.ref_count
        key_of = self._states.present_key
        # A share can change the choice of each victim, so its counts must then be updated after
        # each row. Otherwise worth alone decides, and the counts are updated once at the end.
        by_shares = self._shares is not None or self.raised.is_at_stake(rows)
        now = self._states.clock()
        placed = []
        evicted = list[int]()
        victim = 0  # The next block to go, if the last eviction has shown which that is.
        # The eviction keys of the last new row that was worth more than its victim, and of that
        # victim. Neighbouring rows often have equal keys, so the same pair need not be valued
        # again.
        won = (0, 0)
        for row in rows:
            if slot[row]:
                continue
            children[parents[row]] += 1  # This comes first, so that its parent is not evicted.
            free = take()
            if not free:
                if by_shares:
                    pair = (key_of(row), key_of(victim))
                    if not victim or children[victim] or pair != won:
                        self.offer((victim,))
                        victim = self._victim_for(row, now, force)
                        pair = (key_of(row), key_of(victim))
                        won = pair if self._can_repeat(*pair) else (0, 0)
                    wins = victim > 0
                else:
                    if not victim or children[victim]:
                        victim = self._worst(now)
                    pair = (key_of(row), key_of(victim))
                    wins = victim > 0 and (force or pair == won or self._beats(row, victim, now))
                    if wins and pair[0] != pair[1]:
                        won = pair
                if wins:
                    evicted.append(victim)
                    free, victim = self._evict(victim)
                else:
                    children[parents[row]] -= 1
                    self.offer((parents[row],))
                    continue
            slot[row] = free
            pins[row] = 1
            ref_count[row] += 1
            placed.append(row)
            if by_shares:
                if self._shares:
                    self._shares.add(row)
                self.recount((*evicted[-1:], row))
        if not by_shares and self.raised.counts.by_level:
            self.recount(evicted + placed)
        self.offer((victim,))
        self._finish_evictions(evicted)
        return placed

    def commit(self, rows: Sequence[int]) -> None:
        """Serve these reserved rows from now on, since their bytes have arrived."""
        tiers = self._states.tiers
        bit = self.bit
        for row in rows:
            tiers[row] |= bit
        self.commits += len(rows)
        self._states.changed(rows)

    def pin(self, rows: Iterable[int]) -> None:
        pins = self._pins
        for row in rows:
            pins[row] += 1

    def unpin(self, rows: Sequence[int]) -> None:
        """Take a pin off each row. One that is not served loses its slot with its last pin."""
        pins = self._pins
        tiers = self._states.tiers
        bit = self.bit
        for row in rows:
            pins[row] -= 1
            if not tiers[row] & bit and not pins[row]:
                self._vacate(row)
        self.offer(rows)

    def drop(self, rows: Iterable[int]) -> None:
        """Stop serving these rows from here, whatever their worth."""
        tiers = self._states.tiers
        held = [row for row in dict.fromkeys(rows) if tiers[row] & self.bit]
        for row in held:
            tiers[row] &= ~self.bit
            if not self._pins[row]:
                self._vacate(row)
        self._states.changed(held)

    def withdraw(self, rows: npt.NDArray[np.int64]) -> None:
        """Stop serving many rows quickly. They keep their slots until `finish_withdrawal`."""
        np.asarray(self._states.tiers)[rows] &= 0xFF ^ self.bit
        np.asarray(self._pins)[rows] += 1

    def finish_withdrawal(self, rows: Sequence[int]) -> None:
        """Tell the readers of these withdrawn rows, and free their slots."""
        self._states.changed(rows)
        self.unpin(rows)

    def adopt(self, rows: npt.NDArray[np.int64], slots: npt.NDArray[np.int64]) -> None:
        """Hold blocks that are already in slots which the allocator counts as taken."""
        np.asarray(self.slot)[rows] = slots
        np.add.at(np.asarray(self._children), np.asarray(self._blocks.parent)[rows], np.int32(1))
        np.asarray(self._blocks.ref_count)[rows] += 1
        np.asarray(self._states.tiers)[rows] |= self.bit
        if self._shares:
            for row in rows.tolist():
                self._shares.add(row)
        if self.raised.applies:
            self.raised.counts.recount_new(rows)
        self.offer_ends(rows)
        self._states.changed(rows.tolist())

    def recount(self, rows: Iterable[int]) -> None:
        """Update the count of raised blocks, as these rows' priorities may have changed."""
        if self.raised.applies:
            self.raised.counts.recount(rows)

    def evict(self, row: int) -> bool:
        """Drop a row, and count it as evicted. False if the row is 0."""
        if row:
            self._count_evicted((row,))
            self.drop((row,))
        return bool(row)

    def evict_for(self, row: int) -> bool:
        """Evict a block, if one has to give way to this row."""
        return self.evict(self._victim_for(row, self._states.clock()))

    def evict_up_to(self, priority: int) -> bool:
        """Evict the block that is next to go, unless it has a higher priority. False if none went.

        `priority` is still shifted as in an eviction key. A block beyond a share goes in any case.
        """
        victim, (its_priority, _, _) = self.next_to_go()
        return its_priority <= priority and self.evict(victim)

    def next_to_go(self, free: int = 0) -> tuple[int, Worth]:
        """The end of a chain that is to be evicted next, or 0, and its worth.

        A block that is beyond a share gets a worth below that of any priority. `free` is the number
        of empty slots that count as part of the tier.
        """
        return self._victims.next_to_go(self._states.clock(), free)

    def offer(self, rows: Iterable[int]) -> None:
        """Make those of these rows that can be evicted candidates for eviction, or spares.

        Call it whenever a row may have become evictable, or its worth may have changed.
        """
        tiers = self._states.tiers
        children = self._children
        bit = self.bit
        spare = GPU | HOST if bit == HOST else -1  # Only the host has spares. No row matches -1.
        for row in rows:
            if tiers[row] & spare == spare and row not in self._leaving:
                self._spares[row] = None
            elif not children[row] and tiers[row] & bit and not self._pins[row]:
                self._candidates.add(row)
                if self._shares:
                    self._shares.offer(row)

    def offer_ends(self, rows: npt.NDArray[np.int64]) -> None:
        """Do `offer` for a long chain whose worth has changed, in which few rows are ends."""
        if self.slots.top:
            ends = (np.asarray(self._children)[rows] == 0) & (np.asarray(self.slot)[rows] != 0)
            self.offer(rows[ends].tolist())

    def expect(self, leaving: set[int]) -> None:
        """Note that the device will evict these rows next, so their copies here are no spares."""
        moved = leaving ^ self._leaving
        self._leaving = leaving
        self.offer(sorted(moved))

    def pinned(self) -> list[int]:
        return self._blocks.where(self._pins)

    def unsettled(self, rows: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        """The rows that have a slot but are not served from it: on their way in, or out."""
        served = np.asarray(self._states.tiers)[rows] & self.bit
        return np.asarray(rows[(np.asarray(self.slot)[rows] != 0) & (served == 0)])

    def _is_end(self, row: int) -> bool:
        """Whether the row can be evicted: it is served, is not pinned, and has no child here."""
        held = bool(self._states.tiers[row] & self.bit)
        return held and not self._children[row] and not self._pins[row]

    def _is_spare(self, row: int) -> bool:
        both = self._states.tiers[row] & (GPU | self.bit) == GPU | HOST
        return both and row not in self._leaving

    def _worst(self, now: float) -> int:
        """The oldest spare, or else the end that is worth least, or 0."""
        while self._spares:
            row = next(iter(self._spares))
            if self._is_spare(row) and not self._pins[row]:
                return row
            del self._spares[row]
        return self._candidates.worst(now)

    def _victim_for(self, row: int, now: float, force: bool = False) -> int:
        """The block that gives way to this row, or 0. Shares outrank worth."""
        worst = self._worst(now)
        if not worst or self._is_spare(worst):
            return worst
        return self._victims.for_row(row, worst, now, force)

    def _can_repeat(self, key: int, victims_key: int) -> bool:
        """Whether a later row and victim with these eviction keys can reuse this decision.

        An exchange within one priority moves no share, unless tenants have shares too.
        """
        if self._shares or key == victims_key:
            return False
        return key & PRIORITY_MASK == victims_key & PRIORITY_MASK

    def _beats(self, row: int, victim: int, now: float) -> bool:
        return self._is_spare(victim) or self._victims.beats(row, victim, now)

    def _evict(self, row: int) -> tuple[int, int]:
        """Take a row's slot. Gives the slot, and the row's parent if that is surely next to go.

        `_finish_evictions` has to follow.
        """
        tiers = self._states.tiers
        keys = self._states.eviction_key
        urgency = self._states.urgency
        free = self.slot[row]
        self.slot[row] = 0
        tiers[row] &= ~self.bit
        if self._shares:
            self._shares.remove(row)
        parent = self._blocks.parent[row]
        self._children[parent] -= 1
        is_alike = keys[parent] == keys[row] and urgency[parent] == urgency[row]
        if is_alike and not tiers[row] & GPU and self._is_end(parent):
            return free, parent
        self.offer((parent,))
        return free, 0

    def _count_evicted(self, rows: Sequence[int]) -> None:
        self.evictions += len(rows)
        for listener in self._eviction_listeners:
            listener(rows)

    def _finish_evictions(self, evicted: list[int]) -> None:
        if not evicted:
            return
        self._count_evicted(evicted)
        self._states.changed(evicted)
        for listener in self._vacate_listeners:
            for row in evicted:
                listener(row)
        self._blocks.release(evicted)

    def _vacate(self, row: int) -> None:
        """Free the slot of a row that is neither served nor pinned."""
        self.slots.give(self.slot[row])
        self.slot[row] = 0
        if self._shares:
            self._shares.remove(row)
        if self.raised.counts.by_level:
            self.recount((row,))
        parent = self._blocks.parent[row]
        self._children[parent] -= 1
        self.offer((parent,))
        for listener in self._vacate_listeners:
            listener(row)
        self._blocks.release((row,))
