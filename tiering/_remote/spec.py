"""All that the remote tier declares."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...events._key_file import MAKE_KEY
from .._config.budget import Staging
from .._config.settings import CommonSettings
from .._contract.spec import Assembly, Finding, TierSpec
from .._ledger.shape import Shape
from .._scheduler.metrics import Series, TierMetrics, state_series
from .._worker.worker import WorkerParts
from .collection.sizes import KEPT_SHARE
from .layout import ObjectLayout
from .opening import try_bucket
from .settings import RemoteSettings
from .stored import StoredObjects
from .tier import RemoteTier, require_room
from .worker import STAGING, RemoteWorker

_REQUEST_KINDS = ("lookup", "write")
_METRICS = TierMetrics(
    series={
        "remote_requests": Series("counter", "Requests to the bucket.", "kind", _REQUEST_KINDS),
        "remote_collections": Series("counter", "Times that the engine has trimmed the bucket."),
        "remote_pauses": Series("counter", "Times that uploads have had to wait for room."),
        "remote_paused": Series("gauge", "1 while uploads wait for room in the bucket."),
        "remote_collector": Series("gauge", "1 while the engine runs the bucket's collector."),
        "remote_state": state_series("the remote tier"),
    },
    labels={
        "hit_tokens": ("remote",),
        "stored_blocks": ("remote",),
        "transfer_bytes": ("remote_to_device", "remote_to_host", "host_to_remote"),
        "held_bytes": ("remote",),
        "budget_bytes": ("remote",),
        "evicted_blocks": ("remote",),
        "dropped_blocks": ("not_uploaded",),
        "queued_blocks": ("to_upload",),
        "faults": ("remote", "remote_aside"),
    },
)


class RemoteSpec(RemoteSettings, TierSpec):
    """Objects in a bucket, which all engines with its URL and key share."""

    name = "remote"
    title = "the bucket"
    switch = "remote_url"
    metrics = _METRICS
    is_encrypted = True

    @property
    def is_lasting(self) -> bool:
        return True

    @property
    def feeds_other_machines(self) -> bool:
        return self.writes_remote

    def conflict(self, common: CommonSettings) -> str | None:
        if not self.remote_url:
            return self._setting_without_url()
        if self.writes_remote and not self.remote_size:
            return "remote_url needs remote_size: add the most it may hold, such as 1TiB"
        if not common.host_size:
            return "host_size=0 leaves no memory for remote blocks on their way: raise it"
        if not self.remote_key_file and self.name not in common.allow_unencrypted:
            return (
                f"remote_url={self.remote_url!r} needs remote_key_file, or users' KV lies there in"
                f" the clear: give it the key of the bucket's other engines, or make the first with"
                f' `{MAKE_KEY}`. For a bucket without a key, add "allow_unencrypted": ["remote"]'
            )
        return None

    def staging(self, shape: Shape) -> Staging | None:
        if not self.reads_remote:
            return None
        # A lane's requests follow one another, so it gets no more than one object's blocks.
        return STAGING._replace(lane_blocks=ObjectLayout(shape).piece_blocks)

    def capacity(
        self, shape: Shape, slot_sizes: Sequence[int], common: CommonSettings, host_slots: int
    ) -> int | None:
        if not self.writes_remote:
            return None
        require_room(self, common.host_size, ObjectLayout(shape), sum(slot_sizes), host_slots)
        return int(KEPT_SHARE * (self.remote_size or 0)) // sum(slot_sizes)

    def check_machine(self, engines: int) -> Iterator[Finding]:
        opened = try_bucket(self)
        if opened.outage:
            yield Finding("warning", f"{opened.outage}, so it would be set aside and tried again")
        elif self.writes_remote:
            yield Finding("ok", f"{self.remote_url} can be read and written")
        else:
            yield Finding("ok", f"{self.remote_url} can be read")
        for warning in opened.warnings:
            yield Finding("warning", warning)

    def build(self, assembly: Assembly) -> RemoteTier:
        return RemoteTier(self, assembly.settings)

    @staticmethod
    def attach(worker: WorkerParts) -> RemoteWorker:
        return RemoteWorker(worker)

    @staticmethod
    def stored_at(addresses: Sequence[str], key_files: Sequence[Path]) -> StoredObjects | None:
        urls = [address for address in addresses if "://" in address]
        return StoredObjects(urls, key_files) if urls else None

    @staticmethod
    def trial_settings(folder: Path, size: int) -> dict[str, Any]:
        url = f"file://{folder}"
        return {"remote_url": url, "remote_size": size, "allow_unencrypted": ["remote"]}

    def _setting_without_url(self) -> str | None:
        for key in ("remote_size", "remote_mode", "remote_key_file"):
            if getattr(self, key) != RemoteSettings.model_fields[key].default:
                return f"{key} needs remote_url: add one, such as s3://bucket/prefix"
        return None
