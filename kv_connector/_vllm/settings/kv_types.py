"""Which encodings of KV mean the same on every GPU, and what the others depend on."""

import json
from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform

# Each set has both the names of vLLM's flags and those of its `KVQuantMode`, in lower case.
_UNQUANTIZED = {"none", "auto", "float32", "float16", "bfloat16", "bf16"}
_PORTABLE = {
    # These are standard 8-bit floats, with the checkpoint's scales or with scales in the block.
    # The one variant, AMD's FNUZ, is the fact `fnuz`.
    "fp8",
    "fp8_e4m3",
    "fp8_e5m2",
    "fp8_per_tensor",
    "fp8_per_token_head",
    # This is FP8 in DeepSeek's record, whose variants differ in their specs or their backends.
    "fp8_ds_mla",
    # One Triton kernel writes these integers and their FP32 scales on every GPU.
    "int8_per_token_head",
}
# The scales of these types are laid out by GPU family, which is the fact `nvfp4`.
_BY_FAMILY = {"nvfp4", "nvfp4_4over6", "nvfp4_ds_mla"}
_IN_SPECS = ("kv_quant_mode", "cache_dtype_str")


def gpu_facts(config: VllmConfig, specs: object) -> dict[str, Any]:
    """The facts about the GPU that this engine's KV types depend on.

    `specs` are the specs of the engine's layers, as JSON.
    """
    types = {*_types_in(specs), *_configured_types(config)}
    unknown = types - _UNQUANTIZED - _PORTABLE
    facts: dict[str, Any] = {}
    if "nvfp4" in json.dumps(specs).lower() + config.cache_config.cache_dtype:
        capability = current_platform.get_device_capability()
        facts["nvfp4"] = capability.major if capability else "no GPU"
        unknown -= _BY_FAMILY
    if unknown:
        facts["gpu"] = _gpu()
    if any(name.startswith("turboquant") for name in types) and current_platform.is_rocm():
        facts["flydsl"] = _has_flydsl()
    return facts


def _types_in(specs: object) -> Iterator[str]:
    """The KV types in layers' specs. A model can choose one that no flag names."""
    if isinstance(specs, dict):
        yield from (str(specs[key]).lower() for key in _IN_SPECS if key in specs)
        specs = list(specs.values())
    if isinstance(specs, list):
        for each in specs:
            yield from _types_in(each)


def _configured_types(config: VllmConfig) -> set[str]:
    cache = config.cache_config
    types = (
        cache.cache_dtype,
        cache.mamba_cache_dtype,
        cache.mamba_ssm_cache_dtype,
        config.attention_config.indexer_kv_dtype,
        getattr(cache, "sliding_window_cache_dtype", None),
        getattr(config.speculative_config, "kv_cache_dtype", None),
    )
    return {str(name).lower() for name in types}


def _gpu() -> str:
    """The GPU's vendor and generation, for KV types that may depend on them.

    TurboQuant's keys, for one, have another exponent bias below capability 8.9.
    """
    vendor = current_platform.device_name
    if capability := current_platform.get_device_capability():
        return f"{vendor} {capability.major}.{capability.minor}"
    try:
        return f"{vendor} {current_platform.get_device_name()}"
    except NotImplementedError:
        return vendor


def _has_flydsl() -> bool:
    """Whether FlyDSL imports, which changes TurboQuant's order of a block's bytes on gfx950."""
    from vllm.v1.attention.ops.flydsl_turboquant_decode import is_flydsl_available

    return is_flydsl_available()
