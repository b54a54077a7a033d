"""Starts an engine's cache from its workers' handshakes, and says what it started."""

from collections.abc import Mapping

from vllm.config import VllmConfig

from ..tiering._config.settings import Settings, SetupError
from ..tiering._config.sizes import format_size
from ..tiering._disk.folders import stored_slots
from ..tiering._ledger.shape import Shape
from ..tiering._runtime.runtime import Runtime
from ..tiering._runtime.stats import log
from ..tiering._scheduler.manager import Cache, Engine, identify
from ._vllm.facts import engine_facts, weights_fact
from ._vllm.released import store_name
from ._weights.adapters import Adapters
from ._worker import Handshake

# A small store is ready for the first request. A large one opens while the engine serves.
_SMALL_STORE, _DISK_SECONDS = 20_000, 0.5


def start_cache(
    runtime: Runtime,
    config: VllmConfig,
    settings: Settings,
    shape: Shape,
    handshakes: Mapping[tuple[int, int], Handshake],
    adapters: Adapters,
) -> Cache:
    ranks = sorted(handshakes.items())
    infos = [h.info._replace(copy_of=f"{pp} {tp // h.replicas}") for (pp, tp), h in ranks]
    weights = [h.weights for _, h in ranks]
    facts = engine_facts(config) | {"weights": weights_fact([each.name for each in weights])}
    facts["stages"] = {str(pp): h.facts for (pp, tp), h in ranks if not tp}
    identity = identify(str(config.model_config.served_model_name), facts)
    identity = identity._replace(store=store_name(config, identity, weights, ranks[0][1].stores))
    device_blocks = (config.cache_config.num_gpu_blocks or 1) - 1  # vLLM keeps one as a blank.
    cache = Cache(runtime, settings, Engine(identity, shape, device_blocks, infos, adapters.vet))
    try:
        rank = config.parallel_config.data_parallel_index
        assert config.kv_transfer_config is not None
        engine_id = str(config.kv_transfer_config.engine_id)
        cache.publish(engine_id, rank, config.cache_config.hash_block_size or shape.alignment)
    except SetupError:
        runtime.close()
        raise
    if stored_slots(settings.disk_path, identity.store) <= _SMALL_STORE:
        cache.wait_for_disk(_DISK_SECONDS)
    log.info("kvtier: %s", _summary(cache))
    return cache


def _summary(cache: Cache) -> str:
    settings, shape = cache.settings, cache.engine.shape

    def tier(size: int, slots: int) -> str:
        tokens = int(slots / sum((1 + c.leaves) / c.group.block_size for c in shape.chains))
        least = "at least " if shape.sparse else ""
        return f"{format_size(size)} ({slots:,} blocks, {least}{tokens:,} tokens)"

    disk, flush = "off", "none"
    if cache.disk:
        room = settings.writes_disk and tier(settings.disk_size or 0, cache.disk.capacity)
        roots = ", ".join(ascii(str(path)) for path in settings.disk_path)
        disk = f"{settings.disk_mode}, {room or 'any size'} in {roots}, {cache.disk.summary}"
    if cache.writer:
        flush = (
            "Ray actors, and threads until they are up" if settings.flush == "ray" else "threads"
        )
    paths = ", ".join(sorted(cache.workers.copy_paths))
    return (
        f"fingerprint {cache.engine.identity.fingerprint};"
        f" host {tier(settings.host_size, cache.workers.host.slots)}; disk {disk};"
        f" copy path {paths or 'none'}; flush {flush};"
        f" events {cache.publisher.address if cache.publisher else 'off'};"
        f" pool {ascii(settings.pool) if settings.pool else 'off'}"
    )
