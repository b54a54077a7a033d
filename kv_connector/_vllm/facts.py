"""Collects the *facts*: all that changes KV bytes but is not in vLLM's block hashes.

The fingerprint is a hash of the facts. So adding or renaming a fact, or writing it differently,
makes every stored cache miss. The package `settings` decides which of vLLM's settings are facts.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.config.speculative import _rope_only_sizes_cache
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig
from xxhash import xxh3_64_hexdigest

from .._version import require_vllm
from .loading import models_of
from .releases import CacheGroup, release
from .settings import always_recorded, gpu_facts, plain, unusual_settings

# These position encodings depend on the longest sequence that the engine allows.
_BY_LENGTH = ("longrope", "su", "dynamic")
_LENGTHS = ("max_model_len", "max_position_embeddings")
_FP8 = re.compile(r'fp8|float8|e4m3|e5m2|modelopt|"type": "float"')


def engine_facts(config: VllmConfig) -> dict[str, Any]:
    """The facts that the scheduler can read from the config."""
    return {
        "vllm": require_vllm(),
        "model": _model_facts(config.model_config, config.load_config, drafts=False),
        "drafter": _drafter_facts(config),
        "hash": {
            "algorithm": config.cache_config.prefix_caching_hash_algo,
            "seed": os.getenv("PYTHONHASHSEED"),
        },
        "lookahead": config.num_hash_lookahead_tokens,
        "media": always_recorded(config.model_config.multimodal_config),
        "attention": always_recorded(config.attention_config),
        "adapters": always_recorded(config.lora_config),
        **always_recorded(config.cache_config),
        **always_recorded(config.parallel_config),
    }


def weights_fact(names: Sequence[str]) -> str | dict[str, str]:
    """The fact for the weights, from each rank's name for them.

    The names differ only if the ranks read different files.
    """
    if len(set(names)) == 1:
        return names[0]
    return {f"rank {rank}": name for rank, name in enumerate(names)}


def worker_facts(
    config: VllmConfig, caches: KVCacheConfig, tensors: Sequence[Sequence[torch.Tensor]]
) -> dict[str, Any]:
    """The facts that only a worker knows, once it has built the model and its cache tensors."""
    layers = config.compilation_config.static_forward_context
    groups = release.cache_groups(caches)
    names = [name for group in groups for name in group.layer_names if name in layers]
    backends = {layers[name].get_attn_backend().get_name() for name in names}
    # A model can change its config as it is built, and only its workers then have the result.
    settings = json.dumps(_hf_settings(config.model_config), sort_keys=True)
    return {
        "device": config.device_config.device_type,
        "layout": caches.kv_cache_layout,
        "state_layout": os.getenv("VLLM_SSM_CONV_STATE_LAYOUT"),
        "hash_block_size": caches.hash_block_size,
        "backends": sorted(backends),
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
    axes.sort(key=blocks.stride, reverse=True)
    sizes = [f"{axis}:{blocks.shape[axis]}" for axis in axes]
    return f"{blocks.dtype} {' '.join(sizes)}"


def _unusual(config: VllmConfig, groups: Sequence[CacheGroup]) -> dict[str, Any]:
    """Facts that most engines do not have, and that are left out where they are off."""
    specs = [plain(group.specs) for group in groups]
    facts = unusual_settings(config) | gpu_facts(config, specs)
    if replay := max(group.replay_tokens for group in groups):
        facts["replay"] = replay
    if current_platform.is_fp8_fnuz() and _has_fp8(config, json.dumps(specs).lower()):
        facts["fnuz"] = True
    # Llama 4 turns this tuning on or off by `max_model_len`.
    tuning = getattr(config.model_config.hf_text_config, "attn_temperature_tuning", None)
    if tuning is not None:
        facts["attn_temperature_tuning"] = str(tuning)
    return facts


def _has_fp8(config: VllmConfig, specs: str) -> bool:
    """Whether the cache, the weights or the media encoder may use 8-bit floats."""
    media = getattr(config.model_config.multimodal_config, "mm_encoder_attn_dtype", None)
    found: list[object] = [config.cache_config.cache_dtype, media]
    for model, _ in models_of(config):
        found.append(model.quantization)
        for part in (model, model.hf_config, model.hf_text_config):
            found.append(getattr(part, "quantization_config", None))
    # vLLM keeps FP8 caches as bytes, and ModelOpt's format can be in a file of its own.
    return "uint8" in specs or bool(_FP8.search(specs + json.dumps(plain(found)).lower()))


def _hf_settings(model: ModelConfig, drafts: bool = False) -> dict[str, Any]:
    """A model's Hugging Face config, less what vLLM sets from `max_model_len` to size a table."""
    settings: dict[str, Any] = plain(model.hf_config.to_dict())
    if "MiniMaxM2ForCausalLM" in (settings.get("architectures") or ()):
        settings["max_model_len"] = max(settings.get(name) or 0 for name in _LENGTHS)
    if drafts and _rope_only_sizes_cache(model.hf_config):
        settings.pop("max_position_embeddings", None)
    return settings


def _model_facts(model: ModelConfig, load: LoadConfig, drafts: bool) -> dict[str, Any]:
    settings = _hf_settings(model, drafts)
    facts = {"config": settings, **always_recorded(model)}
    if _depends_on_length(settings):
        facts["max_model_len"] = model.max_model_len
    if load.load_format == "dummy":
        facts["seed"] = model.seed
    return facts


def _drafter_facts(config: VllmConfig) -> dict[str, Any] | None:
    speculative = config.speculative_config
    drafters = models_of(config)[1:]
    if not speculative or not drafters:
        return None
    model, load = drafters[0]
    return _model_facts(model, load, drafts=True) | {"method": speculative.method}


def _depends_on_length(settings: Mapping[str, Any], in_rope: bool = False) -> bool:
    """Whether a config has one of the `_BY_LENGTH` encodings, in a section on RoPE at any depth."""
    if in_rope and any(settings.get(key) in _BY_LENGTH for key in ("rope_type", "type")):
        return True
    for key, value in settings.items():
        if isinstance(value, dict) and _depends_on_length(value, in_rope or "rope" in key):
            return True
    return False
