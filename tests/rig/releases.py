"""What the rig does differently on each release of vLLM."""

import dataclasses

from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import single_type_kv_cache_manager as managers

from kvtier.kv_connector._version import vllm_release

IS_0_34 = vllm_release() == "0.34"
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
        return interface.KVCacheGroup(specs, config, spec.block_size, unprojected_specs=(spec,))
    kind = type(spec)
    if kind is interface.AttentionSpec:
        name = "SlidingWindowMLASpec" if "bounded_replay" in params else _SPECS_0_34[manager]
        kind = getattr(interface, name)
    given = vars(spec) | params | {"mamba_cache_mode": "align"}
    fields = (field.name for field in dataclasses.fields(kind) if field.init)
    return interface.KVCacheGroupSpec(names, kind(**{n: given[n] for n in fields if n in given}))


def lay_out(config, groups, blocks):
    if not IS_0_34:
        return planning.get_kv_cache_config_from_groups(config, groups, blocks)
    config.cache_config.num_gpu_blocks_override = blocks
    config.cache_config.mamba_cache_mode = "align"
    return planning.get_kv_cache_config_from_groups(config, groups, 0)


def loads_a_step(most):
    return {} if IS_0_34 else {"max_async_kv_loads_per_step": most}


def should_schedule(scheduler):
    return scheduler.has_requests() if IS_0_34 else scheduler.should_schedule()
