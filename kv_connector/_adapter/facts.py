"""All that changes KV bytes but is not in vLLM's block hashes. The fingerprint is made of it.

A fact that is added, renamed or written differently makes every stored cache cold.
"""

import dataclasses
import enum
import json
import os
import time
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from ...tiering._settings import SetupError
from .._version import require_vllm
from .._weights import digest_weights, hub_commit, last_change, locate, weight_files

_PROVENANCE = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
_CACHE = "cache_dtype kv_cache_dtype_skip_layers mamba_cache_dtype mamba_ssm_cache_dtype"
_MODEL = (
    "dtype quantization quantization_config model_impl model_class_overrides code_revision"
    " convert_type disable_sliding_window"
)
_ATTENTION = "disable_flashinfer_q_quantization use_prefill_query_quantization indexer_kv_dtype"
# Which of the model's own files each loader reads. Other loaders take weights from elsewhere.
_LOADERS = {
    **dict.fromkeys(("auto", "hf", "safetensors", "fastsafetensors"), "usual"),
    **dict.fromkeys(("instanttensor", "runai_streamer"), "usual"),
    **dict.fromkeys(("sharded_state", "runai_streamer_sharded"), "sharded"),
    **{name: name for name in ("mistral", "pt", "npcache")},
}
_MEDIA = (
    "mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method"
    " mm_encoder_attn_dtype mm_encoder_attn_backend mm_device_do_normalize mm_hasher_algorithm"
)
_ADAPTERS = "lora_dtype target_modules enable_embedding_modules enable_tower_connector_lora"
_PARALLEL = "tensor_parallel_size pipeline_parallel_size"


def started_at(config: VllmConfig) -> float:
    """A time before the engine read any weights. vLLM names an instance by it, in nanoseconds."""
    digits = config.instance_id.split("_")[0]
    return int(digits) / 1e9 if digits.isdigit() and len(digits) > 18 else time.time()


def engine_facts(config: VllmConfig, lasting: bool) -> dict[str, Any]:
    """Weights are worth reading only if blocks are `lasting`: if they outlive the engine."""
    algorithm, seed = config.cache_config.prefix_caching_hash_algo, os.getenv("PYTHONHASHSEED")
    if lasting and algorithm.startswith("xxhash") and seed is None:
        raise SetupError(
            f"kvtier: with --prefix-caching-hash-algo {algorithm}, no other run could find the"
            " stored blocks: set PYTHONHASHSEED, or use sha256"
        )
    speculative, drafter = config.speculative_config, None
    # Methods such as n-gram have no model, and leave the KV as it is.
    if speculative and speculative.draft_model_config not in (None, config.model_config):
        drafter = _model_facts(config, speculative.draft_model_config, lasting)
        drafter["method"] = speculative.method
    return {
        "vllm": require_vllm(),
        "model": _model_facts(config, config.model_config, lasting),
        "drafter": drafter,
        "hash": {"algorithm": algorithm, "seed": seed},
        "lookahead": config.num_hash_lookahead_tokens,
        "media": _media_facts(config.model_config),
        "attention": _fields(config.attention_config, _ATTENTION),
        "adapters": _fields(config.lora_config, _ADAPTERS),
        **_fields(config.cache_config, _CACHE),
        **_fields(config.parallel_config, _PARALLEL),
    }


def worker_facts(config: VllmConfig, caches: KVCacheConfig) -> dict[str, Any]:
    layers = config.compilation_config.static_forward_context
    names = [name for group in caches.kv_cache_groups for name in group.layer_names]
    return {
        "device": config.device_config.device_type,
        "layout": caches.kv_cache_layout,
        "state_layout": os.getenv("VLLM_SSM_CONV_STATE_LAYOUT"),
        "hash_block_size": caches.hash_block_size,
        "backends": sorted({layers[n].get_attn_backend().get_name() for n in names if n in layers}),
        "groups": {
            str(number): {
                "block_size": group.block_size,
                "manager": group.manager_cls.__name__,
                "layers": group.layer_names,
                "specs": _plain(group.distinct_specs),
            }
            for number, group in enumerate(caches.kv_cache_groups)
        },
    }


def _model_facts(config: VllmConfig, model: ModelConfig, lasting: bool) -> dict[str, Any]:
    settings = _plain(model.hf_config.to_dict())
    facts = {"config": settings, **_fields(model, _MODEL)}
    # These kinds of position encoding depend on the longest sequence that the engine allows.
    if any(f'"{kind}"' in json.dumps(settings) for kind in ("longrope", "su", "dynamic")):
        facts["max_model_len"] = model.max_model_len
    loader = str(config.load_config.load_format)
    if loader == "dummy":
        return facts | {"weights": f"random, from seed {model.seed}"}
    if not lasting:
        return facts | {"weights": "not read"}
    if loader not in _LOADERS:
        raise SetupError(
            f"kvtier: stored blocks are tied to the weights, and with --load-format {loader} there"
            " is no telling which those are: use another format, or remove disk_path and pool"
        )
    files = {"read": _LOADERS[loader], "ignored": _plain(config.load_config.ignore_patterns)}
    return facts | {"weights": _weights(config, model), "files": files}


def _media_facts(model: ModelConfig) -> dict[str, Any]:
    facts = _fields(media := model.multimodal_config, _MEDIA)
    if media and media.mm_encoder_fp8_scale_path:
        facts["scales"] = digest_weights(Path(media.mm_encoder_fp8_scale_path)).hex()
    return facts


def _weights(config: VllmConfig, model: ModelConfig) -> str:
    name = model.model_weights or model.model
    path = locate(name, model.revision, config.load_config.download_dir)
    if path and (commit := hub_commit(path)):
        return f"commit {commit}"
    if path is None or not weight_files(path):
        raise SetupError(
            f"kvtier: stored blocks are tied to the weights, but {name!r} is neither a hub model"
            " nor a folder of weights: download it and serve the folder, or remove disk_path"
            " and pool"
        )
    digest = digest_weights(path)
    if last_change(path) >= started_at(config):
        raise SetupError(f"kvtier: the weights in {name!r} changed during start-up: start again")
    return f"content {digest.hex()}"


def _fields(section: object, names: str) -> dict[str, Any]:
    return {name: _plain(getattr(section, name)) for name in names.split()} if section else {}


def _plain(value: Any) -> Any:
    """JSON that is the same in every process, with no paths and no addresses in it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if key not in _PROVENANCE}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return value if isinstance(value, str | int | float | None) else str(value)
