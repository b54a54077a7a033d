"""All that changes KV bytes but is not in vLLM's block hashes. The fingerprint is made of it.

A fact that is added, renamed or written differently makes every stored cache cold.
"""

import dataclasses
import enum
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm import envs
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.config.speculative import _rope_only_sizes_cache
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig
from xxhash import xxh3_64_hexdigest

from .._version import require_vllm
from .loading import models_of
from .releases import CacheGroup, release

_PROVENANCE = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
_CACHE = "cache_dtype kv_cache_dtype_skip_layers mamba_cache_dtype mamba_ssm_cache_dtype"
_MODEL = (
    "dtype quantization quantization_config model_impl model_class_overrides code_revision"
    " convert_type disable_sliding_window"
)
_ATTENTION = "disable_flashinfer_q_quantization use_prefill_query_quantization indexer_kv_dtype"
_MEDIA = (
    "mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method"
    " mm_encoder_attn_dtype mm_encoder_attn_backend mm_device_do_normalize mm_hasher_algorithm"
)
_ADAPTERS = "lora_dtype target_modules enable_embedding_modules enable_tower_connector_lora"
_PARALLEL = "tensor_parallel_size pipeline_parallel_size"
# These decide which of a block's tokens each rank holds.
_CONTEXT_PARALLEL = "decode_context_parallel_size cp_kv_cache_interleave_size"
# Each of these quantizes the weights, reorders a block or promises other arithmetic, when it is on.
_SWITCHES = (
    "VLLM_BATCH_INVARIANT VLLM_FP8_MOE_REQUANT VLLM_HUMMING_INPUT_QUANT_CONFIG"
    " VLLM_HUMMING_ONLINE_QUANT_CONFIG VLLM_ROCM_MUSE_MOE_ONLINE_QUANT"
    " VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT"
)
# These position encodings depend on the longest sequence that the engine allows.
_BY_LENGTH = ("longrope", "su", "dynamic")
_LENGTHS = ("max_model_len", "max_position_embeddings")
_FP8 = re.compile(r'fp8|float8|e4m3|e5m2|modelopt|"type": "float"')


def engine_facts(config: VllmConfig) -> dict[str, Any]:
    model, *drafter = (_model_facts(*each, n > 0) for n, each in enumerate(models_of(config)))
    speculative = config.speculative_config
    return {
        "vllm": require_vllm(),
        "model": model,
        "drafter": drafter[0] | {"method": speculative.method} if drafter and speculative else None,
        "hash": {
            "algorithm": config.cache_config.prefix_caching_hash_algo,
            "seed": os.getenv("PYTHONHASHSEED"),
        },
        "lookahead": config.num_hash_lookahead_tokens,
        "media": _fields(config.model_config.multimodal_config, _MEDIA),
        "attention": _fields(config.attention_config, _ATTENTION),
        "adapters": _fields(config.lora_config, _ADAPTERS),
        **_fields(config.cache_config, _CACHE),
        **_fields(config.parallel_config, _PARALLEL),
    }


def weights_fact(names: Sequence[str]) -> str | dict[str, str]:
    """From each rank's name for its weights. They differ only if ranks read different files."""
    return names[0] if len(set(names)) == 1 else {f"rank {n}": x for n, x in enumerate(names)}


def worker_facts(
    config: VllmConfig, caches: KVCacheConfig, tensors: Sequence[Sequence[torch.Tensor]]
) -> dict[str, Any]:
    layers, groups = config.compilation_config.static_forward_context, release.cache_groups(caches)
    names = [name for group in groups for name in group.layer_names]
    # A model can change its config as it is built, and only its workers then have the result.
    settings = json.dumps(_settings(config.model_config), sort_keys=True)
    return {
        "device": config.device_config.device_type,
        "layout": caches.kv_cache_layout,
        "state_layout": os.getenv("VLLM_SSM_CONV_STATE_LAYOUT"),
        "hash_block_size": caches.hash_block_size,
        "backends": sorted({layers[n].get_attn_backend().get_name() for n in names if n in layers}),
        "groups": {
            str(number): {
                "block_size": group.block_size,
                "manager": group.manager.__name__,
                "layers": group.layer_names,
                "specs": plain(group.specs),
            }
            for number, group in enumerate(groups)
        },
        "tensors": [list(dict.fromkeys(map(_byte_order, group))) for group in tensors],
        "config": xxh3_64_hexdigest(settings.encode()),
        "unusual": _unusual(config, groups),
    }


def _byte_order(blocks: torch.Tensor) -> str:
    """A block's axes, from the outermost in memory. Strides would depend on the pool's size."""
    axes = [axis for axis in range(1, blocks.dim()) if blocks.shape[axis] > 1]
    sizes = (f"{a}:{blocks.shape[a]}" for a in sorted(axes, key=blocks.stride, reverse=True))
    return f"{blocks.dtype} {' '.join(sizes)}"


def _unusual(config: VllmConfig, groups: Sequence[CacheGroup]) -> dict[str, Any]:
    """Facts that most engines do not have, and that are left out where they are off."""
    specs = json.dumps([plain(group.specs) for group in groups]).lower()
    facts = _fields(envs, _SWITCHES)
    if facts.get("VLLM_FP8_MOE_REQUANT", "none").lower() != "none":
        facts["VLLM_FP8_MOE_REQUANT_ACT"] = envs.VLLM_FP8_MOE_REQUANT_ACT.lower()
    facts |= _fields(config.lora_config, "enable_mixed_moe_lora_format enable_moe_shared_loras")
    facts |= _fields(config.attention_config, "use_non_causal")
    if config.parallel_config.decode_context_parallel_size > 1:
        facts |= _fields(config.parallel_config, _CONTEXT_PARALLEL)
    facts |= _fields(config.cache_config, "sliding_window_cache_dtype")
    facts["replay"] = max(group.replay_tokens for group in groups)
    facts["fnuz"] = current_platform.is_fp8_fnuz() and _has_fp8(config, specs)
    if "nvfp4" in specs + config.cache_config.cache_dtype:  # Its scales are laid out by GPU family.
        capability = current_platform.get_device_capability()
        facts["nvfp4"] = capability.major if capability else "no GPU"
    # Llama 4 sets it from `max_model_len`.
    tuning = getattr(config.model_config.hf_text_config, "attn_temperature_tuning", None)
    facts["attn_temperature_tuning"] = None if tuning is None else str(tuning)
    return {name: value for name, value in facts.items() if value and value != "none"}


def _has_fp8(config: VllmConfig, specs: str) -> bool:
    media = _fields(config.model_config.multimodal_config, "mm_encoder_attn_dtype")
    found: list[object] = [config.cache_config.cache_dtype, media]
    for model, _ in models_of(config):
        parts = (model, model.hf_config, model.hf_text_config)
        found += [model.quantization, *(getattr(p, "quantization_config", None) for p in parts)]
    # vLLM keeps FP8 caches as bytes, and ModelOpt's format can be in a file of its own.
    return "uint8" in specs or bool(_FP8.search(specs + json.dumps(plain(found)).lower()))


def _settings(model: ModelConfig, drafts: bool = False) -> dict[str, Any]:
    """Its config, less what vLLM copies there from `max_model_len` only to size a table."""
    settings: dict[str, Any] = plain(model.hf_config.to_dict())
    if "MiniMaxM2ForCausalLM" in (settings.get("architectures") or ()):
        settings["max_model_len"] = max(settings.get(name) or 0 for name in _LENGTHS)
    if drafts and _rope_only_sizes_cache(model.hf_config):
        settings.pop("max_position_embeddings", None)
    return settings


def _model_facts(model: ModelConfig, load: LoadConfig, drafts: bool) -> dict[str, Any]:
    settings = _settings(model, drafts)
    facts = {"config": settings, **_fields(model, _MODEL)}
    if _depends_on_length(settings):
        facts["max_model_len"] = model.max_model_len
    if load.load_format == "dummy":
        facts["seed"] = model.seed
    return facts


def _depends_on_length(settings: Mapping[str, Any], in_rope: bool = False) -> bool:
    if in_rope and any(settings.get(key) in _BY_LENGTH for key in ("rope_type", "type")):
        return True
    inner = ((key, value) for key, value in settings.items() if isinstance(value, dict))
    return any(_depends_on_length(value, in_rope or "rope" in key) for key, value in inner)


def _fields(section: object, names: str) -> dict[str, Any]:
    present = (name for name in names.split() if name not in release.ABSENT_SETTINGS)
    return {name: plain(getattr(section, name)) for name in present} if section else {}


def plain(value: Any) -> Any:
    """JSON that is the same in every process, with no paths and no addresses in it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items() if key not in _PROVENANCE}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value if isinstance(value, str | int | float | None) else str(value)
