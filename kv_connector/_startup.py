"""Describes an engine to the manager, from vLLM's config and the workers' handshakes."""

from collections.abc import Mapping

from vllm.config import ParallelConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from ..tiering._ledger import Shape
from ..tiering._scheduler import Engine, identify
from ._vllm.facts import engine_facts, weights_fact
from ._vllm.legacy_store import store_name
from ._worker import Handshake


def describe_engine(
    config: VllmConfig,
    caches: KVCacheConfig,
    shape: Shape,
    handshakes: Mapping[tuple[int, int], Handshake],
) -> Engine:
    ranks = sorted(handshakes.items())
    limits = config.scheduler_config
    weights = [h.weights for _, h in ranks]
    facts = engine_facts(config) | {"weights": weights_fact([each.name for each in weights])}
    stages = {str(pp): h.facts for (pp, tp), h in ranks if not tp}
    facts["stages"] = stages
    # A rank on another machine can have other variables, or another GPU, than its stage's first.
    unlike_first = {
        f"{pp} {tp}": h.facts["unusual"]
        for (pp, tp), h in ranks
        if h.facts["unusual"] != stages[str(pp)]["unusual"]
    }
    if unlike_first:
        facts["ranks"] = unlike_first
    identity = identify(str(config.model_config.served_model_name), facts)
    assert config.kv_transfer_config is not None
    return Engine(
        identity._replace(store=store_name(config, identity, weights, ranks[0][1].stores)),
        shape,
        [h.info._replace(copy_of=f"{pp} {tp // h.replicas}") for (pp, tp), h in ranks],
        name=str(config.kv_transfer_config.engine_id),
        hash_block_size=config.cache_config.hash_block_size or shape.alignment,
        dp_rank=config.parallel_config.data_parallel_index,
        device_blocks=(config.cache_config.num_gpu_blocks or 1) - 1,  # vLLM keeps one as a blank.
        step_tokens=limits.max_num_batched_tokens,
        most_loads=limits.max_num_inflight_kv_loads or limits.max_num_seqs,
        reserves_prompts=limits.scheduler_reserve_full_isl,
        local_engines=_local_engines(config.parallel_config),
        checks_weights=True,
        keeps_prefix=len(caches.kv_cache_groups) == 1 and not shape.sparse,
    )


def _local_engines(parallel: ParallelConfig) -> int:
    """How many data-parallel engines this machine has, as far as this one can tell.

    For a dense model, vLLM tells each engine that it is alone. But each keeps its local rank, so
    the last one can still count them all.
    """
    return max(parallel.data_parallel_size_local, (parallel.data_parallel_rank_local or 0) + 1)
