"""Finding the longest prefix that the tiers can serve, and keeping it until it has been loaded."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from ...events._groups import longest_hit
from .._disk.tier import DiskTier
from .._ledger.ledger import Ledger, Prompt
from .._ledger.table import DISK, GPU, HOST
from .._runtime.messages import Fetches, Load, LoadResult, Moves, Reads, refused_load
from .._runtime.tasks import TaskLoop
from .offload import Offloader
from .workers import Workers


class NoHit(Enum):
    MISS = "nothing more than the caller has"
    SOON = "a longer hit is on its way to the host tier"
    NOT_READY = "a hit was on its way, but the caller would not wait"


class Patience(Enum):
    NONE = "take what can be loaded now"
    WAIT = "wait for blocks that are on their way to the host tier"
    FETCH = "also send for blocks that only the device has"


class Place(NamedTuple):
    """Rows, each with its group and its number in the group's chain."""

    rows: list[int]
    groups: list[int]
    numbers: list[int]


class Borrowed(NamedTuple):
    """Blocks that a peer is thought to hold. They have no rows here."""

    member: int
    actors: list[str]
    keys: list[bytes]
    groups: list[int]
    numbers: list[int]


class Hit(NamedTuple):
    """Pinned until it is released."""

    start: int
    end: int
    host: Place
    disk: Place
    generation: int
    peer: Borrowed | None = None

    @property
    def blocks(self) -> list[int | bytes]:
        """A name for each block, which is the same in any other hit."""
        return [*self.host.rows, *self.disk.rows, *(self.peer.keys if self.peer else ())]

    @property
    def peer_tokens(self) -> int:
        return (self.end - self.start) * len(self.peer.keys) // len(self.blocks) if self.peer else 0

    @property
    def disk_tokens(self) -> int:
        """With several groups a token can come from both tiers, so this goes by blocks."""
        blocks = (
            len(self.host.rows) + len(self.disk.rows) + len(self.peer.keys if self.peer else ())
        )
        return -(-(self.end - self.start) * len(self.disk.rows) // max(blocks, 1))


class Lookups:
    def __init__(
        self,
        ledger: Ledger,
        tasks: TaskLoop,
        workers: Workers,
        offloader: Offloader,
        disk: DiskTier | None,
    ) -> None:
        """`disk` is None also where there is a disk tier that is not to be read."""
        self._ledger, self._tasks, self._workers = ledger, tasks, workers
        self._offloader, self._disk = offloader, disk
        self._loadable = HOST | DISK if disk else HOST

    def find(self, prompt: Prompt, start: int, limit: int, patience: Patience) -> Hit | NoHit:
        """The longest hit of at most `limit` tokens, for a caller that has the first `start`."""
        ledger, arriving = self._ledger, self._offloader.arriving
        for number, (group, *_) in enumerate(ledger.shape.chains):
            keys, first = ledger.links(prompt, number), start // group.block_size
            if not group.draft and (first >= len(keys) or not ledger.blocks.find(keys[first])):
                return NoHit.MISS
        chains = self._rows(prompt)
        tiers, loadable = ledger.states.tiers, self._loadable

        # vLLM takes no device block past the end of its own hit, so those go by way of the host.
        hoped = [self._held(rows, loadable | GPU) for rows in chains]
        end, needed = self._needed(prompt, chains, hoped, start, limit)
        late = [r for r in needed.rows if not tiers[r] & loadable or r in arriving]
        if late:
            if patience is Patience.FETCH:
                ledger.host.pin(ready := [row for row in needed.rows if ledger.host.slot[row]])
                self._offloader.stage(late)
                ledger.host.unpin(ready)
            if patience is not Patience.NONE and any(row in arriving for row in late):
                return NoHit.SOON
            held = [[tiers[row] & loadable for row in rows] for rows in chains]
            end, needed = self._needed(prompt, chains, held, start, limit)
        if end == start or not needed.rows:
            return NoHit.NOT_READY if late else NoHit.MISS

        hit = Hit(start, end, Place([], [], []), Place([], [], []), self._generation())
        for row, group_number, number in zip(*needed, strict=True):
            place = hit.host if tiers[row] & HOST else hit.disk
            place.rows.append(row)
            place.groups.append(group_number)
            place.numbers.append(number)
        ledger.host.pin(hit.host.rows)
        ledger.disk.pin(hit.disk.rows)
        return hit

    def junction(self, prompt: Prompt, start: int, limit: int) -> int:
        def held(group: int) -> list[int]:
            return self._held(self._ledger.rows(prompt, group), self._loadable | GPU)

        return self._ledger.shape.junction(held, limit, start)

    def would_load(self, prompt: Prompt, limit: int) -> bool:
        """Whether the tiers now reach further than the device alone. It pins nothing."""
        shape, chains = self._ledger.shape, self._rows(prompt)

        def reach(among: int) -> int:
            held = [self._held(rows, among) for rows in chains]
            return longest_hit(shape.groups, held, limit, shape.alignment, 0, prompt.prompt_tokens)

        return reach(self._loadable | GPU) > reach(GPU)

    def plan(self, request: str, hit: Hit, tokens: int, tables: Sequence[Sequence[int]]) -> Load:
        """Load `tokens` tokens into `tables`, each group's device blocks, where 0 is no block."""
        ledger, (host, disk) = self._ledger, (hit.host, hit.disk)
        # vLLM does not zero what it allocates for a load, so each of those blocks must be filled.
        allocated = {
            (g, n)
            for g, (group, table) in enumerate(zip(ledger.shape.groups, tables, strict=True))
            for n in range(hit.start // group.block_size, len(table))
            if table[n] and n * group.block_size < hit.end
        }
        filled = {*zip(host.groups + disk.groups, host.numbers + disk.numbers, strict=True)}
        if peer := hit.peer:
            filled.update(zip(peer.groups, peer.numbers, strict=True))
        if tokens != hit.end - hit.start or allocated != filled:
            return refused_load(request, "vLLM allocated other blocks than the hit fills")

        def targets(place: Place | Borrowed) -> list[int]:
            return [tables[g][n] for g, n in zip(place.groups, place.numbers, strict=True)]

        rows = self._workers.buffers(ledger.host, host.rows)
        return Load(
            request,
            Moves(host.groups, targets(host), rows),
            Reads(hit.generation, disk.groups, targets(disk), *self.records(hit)),
            peer=Fetches(peer.actors, peer.groups, targets(peer), peer.keys) if peer else None,
        )

    def records(self, hit: Hit) -> tuple[list[int], list[bytes]]:
        """The slots and keys of the part that is on disk."""
        slot, key = self._ledger.disk.slot, self._ledger.blocks.contents.key
        return [slot[row] for row in hit.disk.rows], [key(row) for row in hit.disk.rows]

    def release(self, hit: Hit) -> None:
        self._ledger.host.unpin(hit.host.rows)
        self._ledger.disk.unpin(hit.disk.rows)

    def learn(self, hit: Hit, result: LoadResult) -> None:
        """Take in how a worker's load went, so that the next lookup does not fail the same way."""
        stats, ledger = self._tasks.stats, self._ledger
        if result.other_error:
            stats.fault("device_copy", f"a load failed: {result.other_error}")
        if not self._disk or hit.generation != self._generation() or not hit.disk.rows:
            return
        if damaged := [row for key in result.damaged if (row := ledger.blocks.find(key))]:
            message = f"{len(damaged)} records on disk are damaged, and will be computed again"
            stats.fault("checksum", message, len(damaged))
            ledger.disk.drop(damaged)
        if result.disk_error:
            self._disk.set_aside("disk_error", result.disk_error)

    def _generation(self) -> int:
        return self._disk.generation if self._disk else 0

    def _rows(self, prompt: Prompt) -> list[list[int]]:
        return [self._ledger.rows(prompt, g) for g in range(len(self._ledger.shape.groups))]

    def _held(self, rows: list[int], among: int) -> list[int]:
        """Blocks on their way to the host count as there."""
        tiers, arriving = (
            self._ledger.states.tiers,
            self._offloader.arriving if among & HOST else {},
        )
        return [row and (tiers[row] & among or row in arriving) for row in rows]

    def _needed(
        self, prompt: Prompt, chains: list[list[int]], held: list[list[int]], start: int, limit: int
    ) -> tuple[int, Place]:
        shape, needed = self._ledger.shape, Place([], [], [])
        end = longest_hit(shape.groups, held, limit, shape.alignment, start, prompt.prompt_tokens)
        for number, (group, rows) in enumerate(zip(shape.groups, chains, strict=True)):
            first = max(group.first_needed(end, prompt.prompt_tokens), start // group.block_size)
            numbers = range(first, end // group.block_size)
            needed.rows.extend(rows[first : numbers.stop])
            needed.groups.extend([number] * len(numbers))
            needed.numbers.extend(numbers)
        return end, needed
