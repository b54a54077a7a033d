"""All that the peer tier declares."""

import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._config.budget import Staging
from .._config.settings import CommonSettings
from .._config.values import Name
from .._contract.spec import Assembly, Finding, RayUse, TierSpec
from .._disk.tier import DiskTier
from .._ledger.shape import Shape
from .._scheduler.metrics import Series, TierMetrics
from .._worker.worker import WorkerParts
from .actors import Actors
from .reader import STAGING, PeerReader
from .tier import PeerTier

_METRICS = TierMetrics(
    series={
        "lent_blocks": Series("counter", "Blocks lent to peers, by rank."),
        "peers": Series("gauge", "Other engines in the pool."),
    },
    labels={
        "hit_tokens": ("peer",),
        "transfer_bytes": ("peer_to_device", "peer_to_host"),
        "faults": ("pool", "peer"),
    },
)


class PeerSpec(TierSpec):
    """The peers store nothing for this engine. They lend it what they hold for themselves."""

    name = "peer"
    title = "the pool"
    switch = "pool"
    metrics = _METRICS
    vllm_source = "P2P"

    pool: Name | None = None

    @property
    def is_lasting(self) -> bool:
        return True

    @property
    def feeds_other_machines(self) -> bool:
        return True

    @property
    def ray_use(self) -> RayUse:
        return RayUse(
            f"pool={self.pool!r}",
            flushes=False,
            needs_cluster=True,
            without="there would be no pool",
            instead=None,
        )

    def refusal_for_scripts(self) -> str:
        return f"pool={self.pool!r} is for engines: a store cannot join one"

    def conflict(self, common: CommonSettings) -> str | None:
        if not self.pool:
            return None
        if not common.host_size:
            return "host_size=0 leaves no memory for the pool's blocks: raise it"
        if not importlib.util.find_spec("cryptography"):
            return "a pool encrypts what it sends, and needs cryptography: add kvtier's extra `ray`"
        return None

    def staging(self, shape: Shape) -> Staging:
        return STAGING

    def capacity(
        self, shape: Shape, slot_sizes: Sequence[int], common: CommonSettings, host_slots: int
    ) -> None:
        return None

    def check_machine(self, engines: int) -> Iterator[Finding]:
        """A pool needs only Ray, which is checked for every tier that has a `ray_use`."""
        yield from ()

    def build(self, assembly: Assembly) -> PeerTier | None:
        actors = next((each for each in assembly.built if isinstance(each, Actors)), None)
        disk = next((each for each in assembly.built if isinstance(each, DiskTier)), None)
        return PeerTier(self.pool or "", actors, disk) if actors else None

    @staticmethod
    def attach(worker: WorkerParts) -> PeerReader:
        return PeerReader(worker)

    @staticmethod
    def stored_at(addresses: Sequence[str], key_files: Sequence[Path]) -> None:
        """Without its engines, a pool has no data."""
        return None

    @staticmethod
    def trial_settings(folder: Path, size: int) -> dict[str, Any]:
        return {"pool": "trial"}
