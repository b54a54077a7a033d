"""What the rig does differently on each release of vLLM."""

import dataclasses
from unittest import mock

from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

from tests.releases import is_at_least

IS_0_34 = not is_at_least("0.35")
SINCE_0_36 = is_at_least("0.36")
POLLS_FOR_LOADS = not IS_0_34

# In 0.34, the class of a layer's spec chooses its manager, and has that manager's parameters.
_SPECS_0_34 = {
    "FullAttentionManager": "FullAttentionSpec",
    "RSWAManager": "RSWASpec",
    "CircularBufferManager": "CircularBufferSpec",
    "SlidingWindowManager": "SlidingWindowSpec",
    "DFlashSlidingWindowManager": "SlidingWindowSpec",
    "ChunkedLocalAttentionManager": "ChunkedLocalAttentionSpec",
}


def cache_group(names, spec, manager, params):
    if not IS_0_34:
        config, specs = getattr(managers, manager).config(**params), dict.fromkeys(names, spec)
        whole = {} if SINCE_0_36 else {"unprojected_specs": (spec,)}
        return interface.KVCacheGroup(specs, config, spec.block_size, spec.dcp_sharded, **whole)
    kind = type(spec)
    if kind is interface.AttentionSpec:
        name = "SlidingWindowMLASpec" if "bounded_replay" in params else _SPECS_0_34[manager]
        kind = getattr(interface, name)
    given = vars(spec) | params | {"mamba_cache_mode": "align"}
    fields = (field.name for field in dataclasses.fields(kind) if field.init)
    return interface.KVCacheGroupSpec(names, kind(**{n: given[n] for n in fields if n in given}))


def lay_out(config, stages, stage, blocks):
    """One pipeline stage's plan. `stages` has each stage's cache groups."""
    if SINCE_0_36:
        return _plan(config, stages, blocks)[stage]
    if IS_0_34:
        config.cache_config.num_gpu_blocks_override = blocks
        config.cache_config.mamba_cache_mode = "align"
    caches = planning.get_kv_cache_config_from_groups(config, stages[stage], blocks)
    parallel = config.parallel_config
    caches.kv_cache_layout = config.cache_config.kv_cache_layout
    caches.kv_tp_replicas = planning.kv_cache_groups_tp_replicas(
        stages[stage], parallel.tensor_parallel_size, parallel.decode_context_parallel_size
    )
    return caches


def _plan(config, stages, blocks):
    """vLLM's planner also decides whether new blocks are zeroed."""
    whole = [
        dataclasses.replace(
            parts[0], kv_cache_specs={n: s for p in parts for n, s in p.kv_cache_specs.items()}
        )
        for parts in zip(*stages, strict=True)
    ]
    layers = [dict.fromkeys(n for group in groups for n in group.layer_names) for groups in stages]
    config.cache_config.num_gpu_blocks_override = blocks
    # The rig's pools are often too small for a request of the greatest length.
    with mock.patch.object(planning, "_fit_and_check_kv_cache_memory"):
        return planning.plan_kv_cache(config, layers, [0] * len(layers), whole)[1]


def runner_hooks(config, caches, tensors):
    if SINCE_0_36:
        return ActiveKVConnector(config, caches, tensors, None)
    return ActiveKVConnector(config, tensors)


def before_block_writes(hooks, output):
    if SINCE_0_36:
        hooks.handle_preemptions(output)


def inner_checkpoints(scheduler, output):
    """By request and group: where a step leaves a state on its way, and in which block."""
    found = {}
    if SINCE_0_36:
        for group, requests in (output.mamba_prefill_checkpoints or {}).items():
            for name, (offset, block) in requests.items():
                start = scheduler.requests[name].num_computed_tokens
                found[name, group] = start - output.num_scheduled_tokens[name] + offset, block
        return found
    for group, manager in enumerate(scheduler.kv_cache_manager.coordinator.single_type_managers):
        for name, (position, column) in getattr(manager, "_checkpoints", {}).items():
            if name in output.num_scheduled_tokens:
                found[name, group] = position, manager.req_to_blocks[name][column].block_id
    return found


def loads_a_step(most):
    return {} if IS_0_34 else {"max_async_kv_loads_per_step": most}


def should_schedule(scheduler):
    return scheduler.has_requests() if IS_0_34 else scheduler.should_schedule()
