"""All that the disk tier declares."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._config.budget import Staging
from .._config.settings import CommonSettings
from .._config.sizes import format_size
from .._config.words import plural
from .._contract.spec import Assembly, Finding, RayUse, TierSpec
from .._ledger.shape import Shape
from .._scheduler.metrics import Series, TierMetrics, state_series
from .._worker.worker import WorkerParts
from .budget import divide_disk, require_disk
from .filesystem import kind_of, try_calls
from .folders import folders, markers
from .settings import DiskSettings
from .sink import Flushers
from .stored import StoredFolders
from .tier import DiskTier
from .worker import DiskWorker

LANES_PER_DRIVE = 8
LANE_BYTES = 4 << 20
_MOST_LANES = 32
_STAGING_DIVISOR = 4
_POOR_FILESYSTEMS = {
    "tmpfs": "takes memory, on top of host_size",
    "overlay": "is deleted with the container: mount a volume there",
}
_FLUSHERS = ("ray", "thread")
_METRICS = TierMetrics(
    series={
        "flushed_blocks": Series("counter", "Blocks written, by rank.", "flusher", _FLUSHERS),
        "flushers": Series("gauge", "Ranks by who writes for them.", "flusher", _FLUSHERS),
        "shared_bytes": Series("gauge", "Bytes of the blocks in other engines' shards."),
        "disk_state": state_series("the disk tier"),
    },
    labels={
        "hit_tokens": ("disk",),
        "stored_blocks": ("disk",),
        "evicted_blocks": ("disk",),
        "held_bytes": ("disk",),
        "budget_bytes": ("disk",),
        "transfer_bytes": ("disk_to_device", "disk_to_host", "host_to_disk"),
        "dropped_blocks": ("disk_refused", "too_long", "not_restored"),
        "faults": ("disk_error", "disk_full", "disk_stalled"),
    },
)


class DiskSpec(DiskSettings, TierSpec):
    name = "disk"
    title = "the disk"
    switch = "disk_path"
    metrics = _METRICS
    vllm_source = "DISK"

    @property
    def is_lasting(self) -> bool:
        return True

    @property
    def ray_use(self) -> RayUse | None:
        if not self.writes_disk or self.flush != "ray":
            return None
        return RayUse(
            "flush='ray'",
            flushes=True,
            needs_cluster=False,
            without="threads would flush",
            instead="set flush to thread",
        )

    def conflict(self, common: CommonSettings) -> str | None:
        if not self.disk_path:
            return self._setting_without_folder()
        if self.writes_disk and not self.disk_size:
            return "disk_path needs disk_size: add the most it may hold, such as 100GiB"
        if self.disk_write_limit == 0:
            return "disk_write_limit=0 allows no writes: set disk_mode to read-only"
        if not common.host_size:
            return (
                "host_size=0 leaves no memory for blocks on their way to and from disk:"
                " give it some, such as 1GiB"
            )
        return None

    def staging(self, shape: Shape) -> Staging | None:
        if not self.reads_disk:
            return None
        lanes = min(LANES_PER_DRIVE * len(self.disk_path), _MOST_LANES)
        return Staging(lanes, LANE_BYTES, _STAGING_DIVISOR)

    def capacity(
        self, shape: Shape, slot_sizes: Sequence[int], common: CommonSettings, host_slots: int
    ) -> int | None:
        if not self.writes_disk:
            return None
        return divide_disk(self, slot_sizes, shape).slots * len(self.disk_path)

    def check_machine(self, engines: int) -> Iterator[Finding]:
        for root in self.disk_path:
            yield from self._check_folder(root, engines)

    def build(self, assembly: Assembly) -> DiskTier:
        flushers = next((each for each in assembly.built if isinstance(each, Flushers)), None)
        return DiskTier(self, flushers)

    @staticmethod
    def attach(worker: WorkerParts) -> DiskWorker:
        return DiskWorker(worker)

    @staticmethod
    def stored_at(addresses: Sequence[str], key_files: Sequence[Path]) -> StoredFolders:
        """The disk's data at those addresses that are folders, and not URLs.

        The result is never None, so that `--json` output always has the disk's keys.
        """
        return StoredFolders([address for address in addresses if "://" not in address])

    @staticmethod
    def trial_settings(folder: Path, size: int) -> dict[str, Any]:
        return {"disk_path": str(folder), "disk_size": size, "flush": "thread"}

    def markers(self) -> dict[str, list[dict[str, Any]]]:
        """The markers of the shards in its folders, by which an engine finds an older store."""
        return markers(self.disk_path)

    def _setting_without_folder(self) -> str | None:
        for key in ("disk_size", "disk_mode", "disk_write_limit"):
            value = getattr(self, key)
            if value != DiskSettings.model_fields[key].default:
                shown = format_size(value) if isinstance(value, int) else value
                return f"{key}={shown} needs disk_path: add a folder for the disk tier"
        return None

    def _check_folder(self, root: Path, engines: int) -> Iterator[Finding]:
        share = (self.disk_size or 0) // len(self.disk_path)
        for warning in require_disk(root, share if self.writes_disk else None, engines):
            yield Finding("warning", warning)
        stored = len({folder.fingerprint for folder in folders(root)})
        holds = f"; it holds data of {plural(stored, 'fingerprint')}" if stored else ""
        if not self.writes_disk:
            if stored:
                yield Finding("ok", f"{root} can be read{holds}")
            else:
                yield Finding("warning", f"{root} can be read; it is empty")
            return
        abilities = try_calls(root)
        with_io = ", with direct I/O" if abilities.direct_io else ""
        yield Finding("ok", f"{root} has room for {format_size(share * engines)}{with_io}{holds}")
        for lack in abilities.lacks():
            yield Finding("warning", f"{root} {lack}")
        kind = kind_of(root)
        if kind in _POOR_FILESYSTEMS:
            yield Finding("warning", f"{root} is on {kind}, which {_POOR_FILESYSTEMS[kind]}")
