"""Puts a cache together. It lists the tiers: docs/architecture.md says how to add one."""

import importlib.util
from collections.abc import Sequence

from ._config.budget import Staging
from ._config.settings import Settings, SetupError
from ._config.sizes import format_size
from ._disk.folders import stored_slots
from ._disk.tier import DiskTier, disk_staging
from ._disk.worker import DiskWorker
from ._ledger.shape import Shape
from ._peer.reader import PeerReader
from ._peer.tier import PeerTier
from ._ray.launcher import RayLauncher, cluster_address, require_cluster
from ._ray.supervisor import Supervisor
from ._remote.tier import RemoteTier, remote_staging
from ._remote.worker import RemoteWorker
from ._runtime.rpc import Handlers
from ._runtime.runtime import Runtime
from ._runtime.stats import log
from ._scheduler.core import Engine, Tier
from ._scheduler.manager import CacheManager, Overview
from ._worker.streams import Device
from ._worker.worker import CacheWorker, WorkerTier

WORKER_TIERS: Sequence[WorkerTier] = (DiskWorker, PeerReader, RemoteWorker)
# A small store is ready for the first request. A large one opens while the engine serves.
_SMALL_STORE = 20_000
_OPEN_SECONDS = 0.5


def tiers_for(settings: Settings, shape: Shape) -> list[Tier]:
    """The tiers below host memory, the fastest first."""
    require_cluster(settings)
    actors = _supervisor(settings)
    disk = DiskTier(settings, actors) if settings.disk_path else None
    peers = PeerTier(actors, disk) if settings.pool and actors else None
    remote = RemoteTier(settings, shape) if settings.remote_url else None
    return [tier for tier in (disk, peers, remote) if tier]


def staging_for(settings: Settings, shape: Shape) -> dict[str, Staging]:
    """What `tiers_for` would ask of host memory, for those who start no engine."""
    wanted = {"disk": disk_staging(settings), "peer": PeerTier.staging if settings.pool else None}
    wanted["remote"] = remote_staging(settings, shape)
    return {name: staging for name, staging in wanted.items() if staging}


def start_worker(
    runtime: Runtime, device: Device, block_bytes: int, host: str | None = None
) -> CacheWorker:
    return CacheWorker(runtime, device, block_bytes, WORKER_TIERS, host)


def start_manager(
    runtime: Runtime, settings: Settings, engine: Engine, handlers: Handlers | None = None
) -> CacheManager:
    """`handlers` are the caller's own, for calls from its workers. Raises `SetupError`."""
    tiers = tiers_for(settings, engine.shape)
    try:
        manager = CacheManager(runtime, settings, engine, tiers, handlers or Handlers())
    except SetupError:
        runtime.close()
        raise
    if stored_slots(settings.disk_path, engine.identity.store) <= _SMALL_STORE:
        manager.wait_until_open(_OPEN_SECONDS)
    if engine.device_blocks:
        log.info("kvtier: %s", _summary(settings, engine, tiers, manager.overview()))
    return manager


def _supervisor(settings: Settings) -> Supervisor | None:
    flushes = settings.writes_disk and settings.flush == "ray"
    if not flushes and not settings.pool:
        return None
    if not importlib.util.find_spec("ray"):
        log.warning("kvtier: Ray is not installed, so threads will flush: pip install ray")
        return None
    return Supervisor(RayLauncher(cluster_address(settings.ray_address)), flushes)


def _summary(settings: Settings, engine: Engine, tiers: Sequence[Tier], overview: Overview) -> str:
    def room(size: int, slots: int) -> str:
        tokens = int(slots / sum((1 + c.leaves) / c.group.block_size for c in engine.shape.chains))
        least = "at least " if engine.shape.sparse else ""
        return f"{format_size(size)} ({slots:,} blocks, {least}{tokens:,} tokens)"

    disk = "off"
    flush = "none"
    remote = f"{settings.remote_mode}, {settings.remote_url!a}" if settings.remote_url else "off"
    for tier in tiers:
        if isinstance(tier, DiskTier):
            size = room(settings.disk_size or 0, tier.capacity) if tier.sink else "any size"
            roots = ", ".join(ascii(str(path)) for path in settings.disk_path)
            disk = f"{settings.disk_mode}, {size} in {roots}, {tier.files.summary}"
    if settings.writes_disk:
        flush = (
            "Ray actors, and threads until they are up" if settings.flush == "ray" else "threads"
        )
    return (
        f"fingerprint {engine.identity.fingerprint};"
        f" host {room(settings.host_size, overview.host_slots)}; disk {disk};"
        f" copy path {', '.join(overview.copy_paths) or 'none'}; flush {flush};"
        f" events {overview.events_address or 'off'};"
        f" pool {ascii(settings.pool) if settings.pool else 'off'};"
        f" remote {remote}"
    )
