"""Has vLLM's engine core plan the KV cache without loading a model, and reads the plan.

The core plans for *hollow* workers, whose models have layers but no weights.
"""

import copy
from collections import Counter
from fractions import Fraction
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.worker_base import WorkerBase

from ....kv_connector._vllm.cache_groups import read_shape, served_groups
from ....kv_connector._vllm.releases import release
from ..messages import CacheGeometry
from .hollow import build_model

_AMPLE_BYTES = 1 << 40


class _Holder(NamedTuple):
    """Names a set of ranks on one machine whose KV is identical, so that only one stores it.

    Tensor-parallel ranks have identical KV when there are more ranks than KV heads, as with MLA.
    """

    machine: int
    stage: int
    part: int  # The tensor-parallel ranks of a stage divide its KV into parts.


def read_geometry(config: VllmConfig) -> CacheGeometry:
    """Plan the engine's cache. Raises `SetupError` for a cache that kvtier cannot serve."""
    plans = _plan(config)
    shape = read_shape(config, plans[0])
    ranks_by_holder = _count_holders(config, plans)
    # A pipeline stage's ranks have equal plans, so the first rank's plan stands for the stage.
    stage_plans = plans[:: config.parallel_config.tensor_parallel_size]
    bytes_per_token = Fraction()
    block_bytes = []
    for holder in ranks_by_holder:
        group_bytes = _group_bytes(stage_plans[holder.stage])
        # A slot can take a block of any cache group, so it has the size of the largest.
        block_bytes.append(max(group_bytes))
        for size, group in zip(group_bytes, shape.groups, strict=True):
            if group.kind != "recurrent":  # Recurrent state does not grow with the text.
                bytes_per_token += Fraction(size, group.block_size)
    return CacheGeometry(
        groups=list(shape.groups),
        alignment=shape.alignment,
        bytes_per_token=round(bytes_per_token),
        block_bytes=block_bytes,
        # Ranks with identical KV share one arena, and each needs its own staging in it. All arenas
        # are divided alike, so the one with the most ranks decides.
        sharers=max(ranks_by_holder.values()),
        lookahead=shape.lookahead,
    )


def _count_holders(config: VllmConfig, plans: list[KVCacheConfig]) -> Counter[_Holder]:
    parallel = config.parallel_config
    holders = Counter[_Holder]()
    for rank, plan in enumerate(plans):
        machine = rank // parallel.local_world_size
        stage, rank_in_stage = divmod(rank, parallel.tensor_parallel_size)
        holders[_Holder(machine, stage, rank_in_stage // plan.kv_tp_replicas)] += 1
    return holders


def _group_bytes(plan: KVCacheConfig) -> list[int]:
    """Return the bytes of a block in each stored group, without the device's padding."""
    sizes = []
    for index in served_groups(plan):
        specs = release.layer_specs(plan.kv_cache_groups[index])
        sizes.append(sum(cast(Any, spec).real_page_size_bytes for spec in specs))
    return sizes


class _PlannedError(Exception):
    """Ends the start-up where memory would be allocated, and carries each rank's plan."""


def _plan(config: VllmConfig) -> list[KVCacheConfig]:
    """Return vLLM's plan of the cache for each rank."""
    core = SimpleNamespace(vllm_config=config, model_executor=_HollowExecutor(config))
    try:
        EngineCore._initialize_kv_caches(cast(EngineCore, core), config)
    except _PlannedError as planned:
        return list(planned.args)
    raise AssertionError("vLLM did not hand its workers a plan")


class _HollowWorker(WorkerBase):
    """A worker whose model has no weights, and whose device has ample memory."""

    def __init__(self, config: VllmConfig, rank: int) -> None:
        self.vllm_config = copy.deepcopy(config)
        build_model(self.vllm_config, rank)
        # vLLM asks a worker for its layers' cache specs by a method whose name depends on the
        # release. A real worker asks its model runner. This one has none, so it calls the function
        # of the same name in `attn_utils`.
        layers = partial(getattr(attn_utils, release.LAYERS_CALL), self.vllm_config)
        setattr(self, release.LAYERS_CALL, layers)

    def extensible_kv_cache_unsupported_reason(self) -> None:
        return None

    def determine_available_memory(self) -> int:
        return self.vllm_config.cache_config.kv_cache_memory_bytes or _AMPLE_BYTES


class _HollowExecutor(Executor):
    """An executor that builds only one worker for each pipeline stage.

    All tensor-parallel ranks of a stage have the same cache specs, so `collective_rpc` repeats that
    worker's answer for each of them.
    """

    def _init_executor(self) -> None:
        parallel = self.parallel_config
        first_ranks = range(0, parallel.world_size, parallel.tensor_parallel_size)
        self._stages = [_HollowWorker(self.vllm_config, rank) for rank in first_ranks]

    def collective_rpc(self, method: Any, *_: Any, args: Any = (), **__: Any) -> Any:
        answers = []
        for stage in self._stages:
            with set_current_vllm_config(stage.vllm_config):
                answer = getattr(stage, method)(*args)
            answers += [copy.copy(answer) for _ in range(self.parallel_config.tensor_parallel_size)]
        return answers

    def initialize_from_config(self, kv_cache_configs: list[KVCacheConfig]) -> None:
        raise _PlannedError(*kv_cache_configs)

    def check_health(self) -> None:
        pass
