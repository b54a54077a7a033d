"""How many bytes of KV a token takes, from a model's config alone."""

import json
import re
import reprlib
from pathlib import Path
from typing import Any, NamedTuple

Config = dict[str, Any]

# vLLM serves float32 checkpoints in 16 bits too, so `auto` does not depend on the config.
_BYTES = {"auto": 2, "float32": 4, "float": 4, "float16": 2, "half": 2, "bfloat16": 2}
_BYTES |= {"fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
_TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_RECURRENT = re.compile("linear|mamba|conv|recurrent|mlp|moe")


class ModelSize(NamedTuple):
    bytes_per_token: int
    kinds: frozenset[str]  # Of "full", "window", "chunked" and "recurrent".


def size_model(model: str, kv_dtype: str = "auto") -> ModelSize:
    """Raises ValueError with a message for the user."""
    size, config = bytes_per_token(model, kv_dtype), _read_config(model)
    for name in _TEXT_CONFIGS:
        if isinstance(config.get(name), dict):
            config = config[name]
    kinds = {"full"}
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        kinds.add("window")
    if _attention_layers(config) < _count(config, "num_hidden_layers", default=0):
        kinds.add("recurrent")
    return ModelSize(size, frozenset(kinds))


def bytes_per_token(model: str, kv_dtype: str = "auto") -> int:
    """The total over all ranks. `model` is a config.json, its folder, or a name on the hub.

    Layers with a sliding window count in full, and recurrent layers not at all: their state does
    not grow with the text. Raises ValueError with a message for the user.
    """
    if (value_bytes := _BYTES.get(kv_dtype.lower())) is None:
        raise ValueError(f"{kv_dtype!r} is not a known KV dtype; use one of {', '.join(_BYTES)}")
    config = _read_config(model)
    for name in _TEXT_CONFIGS:
        if isinstance(config.get(name), dict):
            config = config[name]
    try:
        return _attention_layers(config) * _values_per_layer(config) * value_bytes
    except ValueError as error:
        raise ValueError(f"cannot size the KV of {model}: {error}") from None


def _read_config(model: str) -> Config:
    path = Path(model).expanduser()
    try:
        if path.is_dir():
            path /= "config.json"
        elif not path.exists() and path.suffix != ".json" and not model.startswith(tuple("./~")):
            path = _from_hub(model)
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a model's config.json")
    return config


def _from_hub(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(
            f"{name} is not a file or folder; to look it up on the hub, install huggingface_hub"
        ) from None
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # The hub's and its HTTP library's errors share no base class.
        raise ValueError(
            f"{name} is not a file or folder, and the hub did not give its config"
            f" ({type(error).__name__}); check the name, or give the path of its config.json"
        ) from None


def _attention_layers(config: Config) -> int:
    if isinstance(kinds := config.get("layer_types") or config.get("layers_block_type"), list):
        layers = sum(not _RECURRENT.search(str(kind)) for kind in kinds)
    elif isinstance(pattern := config.get("hybrid_override_pattern"), str):
        layers = pattern.count("*")
    elif isinstance(indices := config.get("attn_layer_indices"), list):
        layers = len(indices)
    else:
        layers = _count(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
        layers //= _count(config, "full_attention_interval", "attn_layer_period", default=1)
    layers -= _count(config, "num_kv_shared_layers", default=0)
    if layers < 1:
        raise ValueError("it has no attention layers")
    return layers


def _values_per_layer(config: Config) -> int:
    if latent := _count(config, "kv_lora_rank", default=0):
        return latent + _count(config, "qk_rope_head_dim")  # MLA keeps one vector for K and V.
    heads = _count(config, "num_attention_heads", "n_head", "n_heads")
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    else:
        names = ("num_key_value_heads", "num_kv_heads", "multi_query_group_num")
        kv_heads = _count(config, *names, default=heads)
    head = _count(config, "head_dim", "attention_head_dim", "kv_channels", default=0)
    head = head or max(_count(config, "hidden_size", "n_embd", "d_model") // heads, 1)
    return kv_heads * (head + _count(config, "v_head_dim", default=head))


def _count(config: Config, *names: str, default: int | None = None) -> int:
    """The first of these fields that is set. Families of models name them differently."""
    for name in names:
        if value := config.get(name):
            if type(value) is not int or not 0 < value < 1 << 24:
                raise ValueError(f"{name} must be a positive integer, not {reprlib.repr(value)}")
            return value
    if default is None:
        raise ValueError(f"its config has no {names[0]}")
    return default
