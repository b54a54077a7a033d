"""The architectures that can be sized from a config alone. A test compares each with vLLM."""

import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

Config = dict[str, Any]

_FULL = frozenset({"full"})
_WINDOW = frozenset({"window"})
_LAYER_KINDS = {"full_attention": "full", "sliding_attention": "window"}
# The published configs leave out what equals these defaults of transformers.
_GEMMA_3 = {"num_key_value_heads": 4, "head_dim": 256, "sliding_window_pattern": 6}
_INDEX_SCALE_BYTES = 4
_INDEX_SCALE_VALUES = 128


class ModelSize(NamedTuple):
    bytes_per_token: int
    kinds: frozenset[str]  # Of "full", "window", "chunked" and "recurrent".


class UnknownError(Exception):
    """Only vLLM can size this config. The message says why."""


def size_known(config: Config, value_bytes: int) -> ModelSize:
    """Raises `UnknownError`, or `ValueError` for a field that nothing could use."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in KNOWN:
        raise UnknownError(f"its model_type is {reprlib.repr(kind)}")
    architecture, size = KNOWN[kind]
    if (named := config.get("architectures")) not in (None, [architecture]):
        raise UnknownError(f"its architectures are {reprlib.repr(named)}")
    quantization = config.get("quantization_config")
    if isinstance(quantization, dict) and _quantizes_kv(quantization):
        raise UnknownError("its checkpoint chooses the type of its KV")
    return size(config, value_bytes)


def _quantizes_kv(settings: Config) -> bool:
    return any(
        (value and key.startswith("kv_")) or (isinstance(value, dict) and _quantizes_kv(value))
        for key, value in settings.items()
    )


def _plain(config: Config, value_bytes: int) -> ModelSize:
    _require_full(config)
    return ModelSize(_attention_values(config) * value_bytes, _FULL)


def _qwen3(config: Config, value_bytes: int) -> ModelSize:
    _count(config, "head_dim")  # Its default does not follow from the hidden size.
    return _plain(config, value_bytes)


def _mistral(config: Config, value_bytes: int) -> ModelSize:
    if config.get("layer_types") or "sliding_window" not in config:
        raise UnknownError("its windows are not plainly stated")
    kinds = _WINDOW if config["sliding_window"] else _FULL
    return ModelSize(_attention_values(config) * value_bytes, kinds)


def _mixed(config: Config, value_bytes: int) -> ModelSize:
    """Window layers and full ones, as `layer_types` lists them."""
    _count(config, "head_dim")
    types = config.get("layer_types")
    if not isinstance(types, list) or not types or not set(map(str, types)) <= set(_LAYER_KINDS):
        raise UnknownError(f"its layer_types are {reprlib.repr(types)}")
    kinds = frozenset(_LAYER_KINDS[each] for each in types)
    return ModelSize(_attention_values(config) * value_bytes, kinds)


def _gemma3_text(config: Config, value_bytes: int) -> ModelSize:
    config = _GEMMA_3 | config
    if config.get("use_bidirectional_attention"):
        raise UnknownError("its attention is not causal")
    if not config.get("layer_types"):
        has_full = _count(config, "num_hidden_layers") >= _count(config, "sliding_window_pattern")
        config["layer_types"] = ["sliding_attention"] + ["full_attention"] * has_full
    return _mixed(config, value_bytes)


def _gemma3(config: Config, value_bytes: int) -> ModelSize:
    if not isinstance(text := config.get("text_config"), dict):
        raise UnknownError("it has no text_config")
    return _gemma3_text(text, value_bytes)


def _latent(config: Config, value_bytes: int) -> ModelSize:
    """MLA keeps one vector for K and V. DeepSeek-V3.2 adds an 8-bit key for its indexer."""
    _require_full(config)
    layer = (_count(config, "kv_lora_rank") + _count(config, "qk_rope_head_dim")) * value_bytes
    indexer = {key for key in config if key.startswith("index")}
    if indexer or config["model_type"] == "deepseek_v32":
        usual = {"index_head_dim", "index_topk"} <= indexer
        if not usual or len(indexer - {"index_n_heads"}) > 2 or value_bytes != 2:
            raise UnknownError("vLLM packs this sparse attention in a way of its own")
        key = _count(config, "index_head_dim")
        layer += key + key // _INDEX_SCALE_VALUES * _INDEX_SCALE_BYTES
    return ModelSize(_count(config, "num_hidden_layers") * layer, _FULL)


def _nemotron_nas(config: Config, value_bytes: int) -> ModelSize:
    """Each layer has its own number of KV heads, or no attention at all."""
    _require_full(config)
    heads = _count(config, "num_attention_heads")
    try:
        layers = [block["attention"] for block in config["block_configs"]]
        layers = [layer for layer in layers if not layer.get("no_op")]
    except (KeyError, TypeError, AttributeError):
        raise UnknownError("its block_configs do not list its layers") from None
    if not layers:
        raise ValueError("it has no attention layers")
    kv_heads = sum(heads // _count(layer, "n_heads_in_group") for layer in layers)
    return ModelSize(2 * kv_heads * _head_size(config) * value_bytes, _FULL)


def _require_full(config: Config) -> None:
    window = config.get("sliding_window") and config.get("use_sliding_window") is not False
    types = config.get("layer_types") or []
    mixed = not isinstance(types, list) or any(each != "full_attention" for each in types)
    if window or mixed or config.get("attention_chunk_size") or config.get("is_causal") is False:
        raise UnknownError("not all of its layers have full, causal attention")


def _attention_values(config: Config) -> int:
    layers = _count(config, "num_hidden_layers")
    # Llama's default is a KV head for each head. Other families have fixed numbers.
    shares = config.get("num_key_value_heads") or config.get("model_type") != "llama"
    kv_heads = _count(config, "num_key_value_heads" if shares else "num_attention_heads")
    return layers * 2 * kv_heads * _head_size(config)


def _head_size(config: Config) -> int:
    if config.get("head_dim"):
        return _count(config, "head_dim")
    return max(_count(config, "hidden_size") // _count(config, "num_attention_heads"), 1)


def _count(config: Config, name: str) -> int:
    if (value := config.get(name)) is None:
        raise UnknownError(f"its config has no {name}")
    if type(value) is not int or not 0 < value < 1 << 24:
        raise ValueError(f"{name} must be a positive integer, not {reprlib.repr(value)}")
    return value


# By `model_type`: the architecture that goes with it, and its rule.
KNOWN: dict[str, tuple[str, Callable[[Config, int], ModelSize]]] = {
    "llama": ("LlamaForCausalLM", _plain),
    "mistral": ("MistralForCausalLM", _mistral),
    "qwen2": ("Qwen2ForCausalLM", _plain),
    "qwen3": ("Qwen3ForCausalLM", _qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _qwen3),
    "gemma3": ("Gemma3ForConditionalGeneration", _gemma3),
    "gemma3_text": ("Gemma3ForCausalLM", _gemma3_text),
    "gpt_oss": ("GptOssForCausalLM", _mixed),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _latent),
    "deepseek_v32": ("DeepseekV32ForCausalLM", _latent),
    "nemotron-nas": ("DeciLMForCausalLM", _nemotron_nas),
}
