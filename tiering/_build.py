"""Puts a cache together from its settings: a worker's half, or the manager and its tiers."""

import importlib.util
from collections.abc import Sequence

from ._config.budget import Staging
from ._config.settings import SetupError
from ._contract.settings import Settings
from ._contract.spec import Assembly, RayUse
from ._ledger.shape import Shape
from ._ray.launcher import RayLauncher, cluster_address, require_cluster
from ._ray.supervisor import Supervisor
from ._registry import TIERS, metric_series, parse_settings, tier_switches
from ._runtime.rpc import Handlers
from ._runtime.runtime import Runtime
from ._runtime.stats import log
from ._scheduler.command_client import CommandClient
from ._scheduler.engine import Engine
from ._scheduler.manager import CacheManager, TierSet
from ._scheduler.summary import room_in_words
from ._scheduler.tier import Tier
from ._worker.streams import Device
from ._worker.worker import CacheWorker

__all__ = [
    "CacheWorker",
    "Settings",
    "metric_series",
    "parse_settings",
    "ray_uses",
    "staging_for",
    "start_manager",
    "start_worker",
    "tier_switches",
]

# A small store is ready for the first request. A large one opens while the engine serves.
_OPEN_SECONDS = 0.5
_JOIN_SECONDS = 3.0


def staging_for(settings: Settings, shape: Shape) -> dict[str, Staging]:
    """What each tier asks of host memory for its loads."""
    wanted = {spec.name: spec.staging(shape) for spec in settings.tiers}
    return {name: staging for name, staging in wanted.items() if staging}


def ray_uses(settings: Settings) -> list[RayUse]:
    return [spec.ray_use for spec in settings.tiers if spec.ray_use]


def start_worker(
    runtime: Runtime, device: Device, block_bytes: int, host: str | None = None
) -> CacheWorker:
    return CacheWorker(runtime, device, block_bytes, [kind.attach for kind in TIERS], host)


def start_manager(
    runtime: Runtime, settings: Settings, engine: Engine, handlers: Handlers | None = None
) -> CacheManager:
    """Build the tiers and start the manager. Raises `SetupError`.

    `handlers` has any further calls from the workers that the caller wants to answer itself.
    """
    handlers = handlers or Handlers()
    engine = engine._replace(member=runtime.name)
    tiers = _build_tiers(settings, engine.shape)
    tier_set = TierSet(
        tiers, staging_for(settings, engine.shape), settings.lasting, metric_series()
    )
    try:
        manager = CacheManager(runtime, settings.common, engine, tier_set, handlers)
    except SetupError:
        runtime.close()
        raise
    CommandClient(manager).listen(runtime, handlers)
    manager.join_boards(_JOIN_SECONDS)
    if all(tier.opens_quickly for tier in tiers):
        manager.wait_until_open(_OPEN_SECONDS)
    # Only a script's `TieredStore` has no device blocks. The start-up line is for an engine's log.
    if engine.device_blocks:
        log.info("kvtier: %s", _summary(settings, manager))
    return manager


def _build_tiers(settings: Settings, shape: Shape) -> list[Tier]:
    supervisor = _supervisor(settings.common.ray_address, ray_uses(settings))
    services = [supervisor] if supervisor else []
    tiers: list[Tier] = []
    for spec in settings.tiers:
        # A tier may depend on what was built before it: the disk uses the supervisor's flushers,
        # and the peer tier serves blocks from the disk.
        tier = spec.build(Assembly(settings.common, shape, [*services, *tiers]))
        # None means that the tier needs Ray, which is not installed. The cache runs without it.
        if tier is None:
            continue
        if getattr(tier, "name", None) != spec.name:
            raise TypeError(f"{type(tier).__name__} must have its spec's name, {spec.name!r}")
        tiers.append(tier)
    return tiers


def _supervisor(ray_address: str | None, uses: Sequence[RayUse]) -> Supervisor | None:
    if not uses:
        return None
    require_cluster(ray_address, uses)
    if not importlib.util.find_spec("ray"):
        log.warning("kvtier: Ray is not installed, so threads will flush: pip install ray")
        return None
    launcher = RayLauncher(cluster_address(ray_address))
    return Supervisor(launcher, flushes=any(use.flushes for use in uses))


def _summary(settings: Settings, manager: CacheManager) -> str:
    """The line that an engine logs when it starts."""
    engine = manager.parts.engine
    workers = manager.parts.workers
    tiers = {tier.name: tier.summary() for tier in manager.tiers}
    host = room_in_words(engine.shape, settings.common.host_size, workers.host.slots)
    parts = [
        f"fingerprint {engine.identity.fingerprint}",
        f"host {host}",
        *(f"{spec.name} {tiers.get(spec.name, 'off')}" for spec in settings.specs),
        f"copy path {', '.join(sorted(workers.copy_paths)) or 'none'}",
        f"events {manager.events.address or 'off'}",
    ]
    return "; ".join(parts)
