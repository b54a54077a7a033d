"""Has vLLM's engine core plan the KV cache of hollow workers, and reads the plan."""

import copy
from collections import Counter
from fractions import Fraction
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.worker_base import WorkerBase

from ....kv_connector._vllm.cache_groups import read_shape, served_groups
from ....kv_connector._vllm.releases import release
from ..messages import Layout
from .hollow import build_model

_AMPLE_BYTES = 1 << 40


def read_layout(config: VllmConfig) -> Layout:
    """Raises `SetupError` for a cache that kvtier cannot serve."""
    plans = _plan(config)
    parallel = config.parallel_config
    shape = read_shape(config, plans[0])
    width = parallel.tensor_parallel_size
    # Of the ranks on a machine that hold the same bytes, one stores them.
    holders = Counter(
        (rank // parallel.local_world_size, rank // width, rank % width // plan.kv_tp_replicas)
        for rank, plan in enumerate(plans)
    )
    stages = [_group_bytes(plan) for plan in plans[::width]]
    a_token = [
        Fraction(size, group.block_size)
        for _, stage, _ in holders
        for size, group in zip(stages[stage], shape.groups, strict=True)
        if group.kind != "recurrent"
    ]
    return Layout(
        list(shape.groups),
        shape.alignment,
        round(sum(a_token)),
        [max(stages[stage]) for _, stage, _ in holders],
        max(holders.values()),
        shape.lookahead,
    )


def _group_bytes(plan: KVCacheConfig) -> list[int]:
    """A block of each stored group, without the padding that the device gives it."""
    groups = (release.layer_specs(plan.kv_cache_groups[n]) for n in served_groups(plan))
    return [sum(cast(Any, spec).real_page_size_bytes for spec in specs) for specs in groups]


class _PlannedError(Exception):
    """Not a fault: it ends the start-up where memory would be allocated."""


def _plan(config: VllmConfig) -> list[KVCacheConfig]:
    """One for each rank."""
    core = SimpleNamespace(vllm_config=config, model_executor=_HollowExecutor(config))
    try:
        EngineCore._initialize_kv_caches(cast(EngineCore, core), config)
    except _PlannedError as planned:
        return list(planned.args)
    raise AssertionError("vLLM did not hand its workers a plan")


class _HollowWorker(WorkerBase):
    def __init__(self, config: VllmConfig, rank: int) -> None:
        self.vllm_config = copy.deepcopy(config)
        build_model(self.vllm_config, rank)
        layers = partial(getattr(attn_utils, release.LAYERS_CALL), self.vllm_config)
        setattr(self, release.LAYERS_CALL, layers)

    def extensible_kv_cache_unsupported_reason(self) -> None:
        return None

    def determine_available_memory(self) -> int:
        return self.vllm_config.cache_config.kv_cache_memory_bytes or _AMPLE_BYTES


class _HollowExecutor(Executor):
    """The ranks of a pipeline stage have equal specs, so the first answers for them all."""

    def _init_executor(self) -> None:
        parallel = self.parallel_config
        firsts = range(0, parallel.world_size, parallel.tensor_parallel_size)
        self._stages = [_HollowWorker(self.vllm_config, rank) for rank in firsts]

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
