"""How much of a prompt each engine holds, worked out from events alone."""

from collections.abc import Iterable, Sequence

from ._chains import Chains, only, tier_mask
from ._groups import longest_hit
from ._messages import Message, Recovering, Silent, Synced
from ._prompt import Media, Prompt
from ._scoring import Match
from ._types import TIERS, Cleared, Created, Removed, Stored, Tier, Updated

_GPU = tier_mask(["gpu"])
_CPU = tier_mask(["cpu"])
_DISK = tier_mask(["disk"])


class _Cache:
    """One engine's cache, in one epoch. It belongs to the thread that uses the index."""

    def __init__(self, created: Created) -> None:
        self._created = created
        self.groups = [Chains() for _ in created.groups]

    def apply(self, event: Stored | Updated | Removed) -> int:
        """Apply an event to its group. Returns how many of its blocks were skipped."""
        if event.group >= len(self.groups):
            return len(event.block_hashes)
        chains = self.groups[event.group]
        if isinstance(event, Stored):
            return chains.store(event)
        return chains.update(event)

    def match(self, prompt: Prompt) -> Match:
        """How much of a prompt the engine would take from each tier."""
        created = self._created
        length = len(prompt.tokens)
        masks = [
            chains.walk(prompt.keys(group.block_size, created.lookahead))
            for group, chains in zip(created.groups, self.groups, strict=True)
        ]
        if not any(masks):
            return Match()

        def hit(mask: int, start: int, limit: int) -> int:
            held = [group_masks.translate(only(mask)) for group_masks in masks]
            return longest_hit(created.groups, held, limit, created.hit_alignment, start, length)

        # An engine takes the device's own hit, and then loads what follows it. It can load blocks
        # that are on the device past that hit, but only through a host tier.
        without_disk = _CPU
        if created.blocks_per_tier.get("cpu"):
            without_disk |= _GPU
        limit = length - 1  # The last token is always computed.
        gpu_end = hit(_GPU, 0, limit)
        disk_end = hit(without_disk | _DISK, gpu_end, limit)
        cpu_end = hit(without_disk, gpu_end, disk_end)
        return Match(gpu=gpu_end, cpu=cpu_end - gpu_end, disk=disk_end - cpu_end)


class PrefixIndex:
    """A mirror of engines' caches. Only one thread may use it at a time.

    `skipped` counts blocks that events named but that could not be placed. It stays 0 when the
    index is given all that a subscriber yields.
    """

    def __init__(self) -> None:
        self.skipped = 0
        self._caches: dict[str, _Cache] = {}
        self._silent: set[str] = set()

    def apply(self, message: Message) -> None:
        """Bring the index up to date with a subscriber's message."""
        engine = message.engine
        event = message.event
        cache = self._caches.get(engine)
        match event:
            case Stored() | Updated() | Removed():
                self.skipped += cache.apply(event) if cache else len(event.block_hashes)
            case Created():
                self._caches[engine] = _Cache(event)
            case Cleared(tiers) if cache:
                for chains in cache.groups:
                    chains.clear(tier_mask(tiers))
            case Silent():
                self._silent.add(engine)
            case Recovering("join" | "restart"):
                self.forget(engine)
            case Recovering() | Synced():
                self._silent.discard(engine)

    def match(
        self,
        tokens: Sequence[int],
        *,
        adapter: str | None = None,
        salt: str | None = None,
        media: Iterable[Media] = (),
    ) -> dict[str, Match]:
        """What each engine would take from its cache. Silent engines are left out.

        `adapter` is the LoRA's name, and `salt` the request's `cache_salt`.
        """
        prompt = Prompt(tokens, adapter, salt, media)
        return {
            engine: cache.match(prompt)
            for engine, cache in self._caches.items()
            if engine not in self._silent
        }

    def blocks(self, engine: str) -> dict[Tier, int]:
        """How many blocks an engine holds in each tier, over all its groups."""
        groups = self._caches[engine].groups if engine in self._caches else []
        return {tier: sum(chains.count(tier_mask([tier])) for chains in groups) for tier in TIERS}

    def forget(self, engine: str) -> None:
        """Drop all that is known about an engine."""
        self._caches.pop(engine, None)
        self._silent.discard(engine)
