"""All that the folder tier declares. The rest of kvtier reaches the tier only through this."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from kvtier.tiering._config.budget import Staging
from kvtier.tiering._config.settings import CommonSettings
from kvtier.tiering._config.values import Size
from kvtier.tiering._contract.spec import Assembly, Finding, TierSpec
from kvtier.tiering._ledger.shape import Shape
from kvtier.tiering._scheduler.metrics import Series, TierMetrics, state_series
from kvtier.tiering._worker.worker import WorkerParts

from .files import SCHEME, root_of
from .stored import StoredFiles
from .tier import FolderTier, blocks_in
from .worker import FolderWorker

_DEFAULT_SIZE = 1 << 30
_METRICS = TierMetrics(
    series={
        "folder_scans": Series("counter", "Times that the engine has listed the folder."),
        "folder_state": state_series("the folder tier"),
    },
    labels={
        "hit_tokens": ("folder",),
        "stored_blocks": ("folder",),
        "evicted_blocks": ("folder",),
        "held_bytes": ("folder",),
        "budget_bytes": ("folder",),
        "transfer_bytes": ("folder_to_device", "host_to_folder"),
        "faults": ("folder",),
    },
)


def _well_formed(url: str) -> str:
    return f"{SCHEME}{root_of(url)}"


class FolderSpec(TierSpec):
    """Engines may share a folder, and see each other's blocks within a few seconds.

    Between two scans an engine counts only its own writes, so together they can pass `folder_size`
    for that long. A scan lists every file, which suits thousands of blocks and not millions.
    """

    name = "folder"
    title = "the folder"
    switch = "folder_url"
    metrics = _METRICS

    # The commands give plain paths to the disk tier, so this tier has a kind of URL of its own.
    folder_url: Annotated[str, AfterValidator(_well_formed)] | None = None
    folder_size: Size = _DEFAULT_SIZE  # The most bytes of files, of all fingerprints together.

    @property
    def is_lasting(self) -> bool:
        return True

    def conflict(self, common: CommonSettings) -> str | None:
        if not self.folder_url and self.folder_size != _DEFAULT_SIZE:
            return f"folder_size needs folder_url: add one, such as {SCHEME}/mnt/kv"
        if self.folder_url and not common.host_size:
            return "host_size=0 leaves no memory for the folder's blocks on their way: raise it"
        return None

    def staging(self, shape: Shape) -> Staging:
        return Staging(lanes=4, lane_bytes=4 << 20, divisor=8)

    def capacity(
        self, shape: Shape, slot_sizes: Sequence[int], common: CommonSettings, host_slots: int
    ) -> int:
        return blocks_in(self.folder_size, slot_sizes)

    def check_machine(self, engines: int) -> Iterator[Finding]:
        root = root_of(self._url)
        # An engine makes the folder if it is missing, but a check must leave nothing behind.
        existing = root if root.exists() else root.parent
        with tempfile.TemporaryFile(dir=existing):
            pass
        yield Finding("ok", f"{root} can be written")

    def build(self, assembly: Assembly) -> FolderTier:
        return FolderTier(self._url, self.folder_size)

    @staticmethod
    def attach(worker: WorkerParts) -> FolderWorker:
        return FolderWorker(worker)

    @staticmethod
    def stored_at(addresses: Sequence[str], key_files: Sequence[Path]) -> StoredFiles | None:
        urls = [address for address in addresses if address.startswith(SCHEME)]
        return StoredFiles(urls) if urls else None

    @staticmethod
    def trial_settings(folder: Path, size: int) -> dict[str, Any]:
        return {"folder_url": f"{SCHEME}{folder}", "folder_size": size}

    @property
    def _url(self) -> str:
        assert self.folder_url is not None, "only a tier that is on is checked or built"
        return self.folder_url
