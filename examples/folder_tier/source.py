"""The folder as a `Source`: it says which of a prompt's blocks can be loaded."""

from kvtier.tiering._interfaces import Coverage, NoHit, Positions, Query, Segment
from kvtier.tiering._runtime.messages import Failure
from kvtier.tiering._scheduler.tier import TierParts

from .catalog import Catalog


class FolderSource:
    """It answers from the catalog, so a lookup never waits for the folder."""

    name = "folder"
    route = "folder_to_device"
    in_arena = False
    remote = False
    asks_early = False

    def __init__(self, parts: TierParts, catalog: Catalog) -> None:
        self._origins = parts.ledger.origins
        self._stats = parts.stats
        self._catalog = catalog

    def probe(self, query: Query) -> Coverage | NoHit:
        if self._catalog.state != "ready":
            return NoHit.MISS
        groups = range(len(query.shape.groups))
        return [bytes(map(self._can_serve, query.prompt.keys(group))) for group in groups]

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        """A worker needs each file's name, so `origin` is the tenant and `places` are the times."""
        keys = query.keys_of(blocks)
        stored = [self._catalog.blocks[key] for key in keys]
        times = [block.born for block in stored]
        # Without `born`, loaded blocks would count as new and could outlive `max_age_s`.
        return Segment(blocks, keys, places=times, origin=stored[0].tenant, born=min(times))

    def load_failed(self, segment: Segment, failure: Failure) -> None:
        if failure.kind == "unreadable":
            self._catalog.set_aside(f"the folder could not be read: {failure.detail}")
            return
        failed = set(failure.keys)
        if failure.kind == "damaged":
            message = f"{len(failed)} files in the folder are damaged, and will be computed again"
            self._stats.fault("checksum", message, len(failed))
        known = [key for key in failed if key in self._catalog.blocks]
        for key in known:
            del self._catalog.blocks[key]
        if known:
            # Their files must go too, or the next scan would bring the blocks back.
            self._catalog.in_turn(self._catalog.scan(lambda file: file.block.key in failed))

    def release(self, segment: Segment) -> None:
        """Nothing keeps a file from being evicted. A load that comes too late is a miss."""

    def _can_serve(self, key: bytes) -> bool:
        """An erasure takes effect here at once, although its files go only a little later."""
        block = self._catalog.blocks.get(key)
        return block is not None and block.born >= self._origins.oldest_allowed(block.tenant)
