"""Tiny random-weight models, written in milliseconds and without importing torch.

Each function fills a folder and returns it. Every model has four layers, gets blocks of 16 tokens
and needs no server arguments. The other shapes take these:

- Two ranks: `--tensor-parallel-size 2`, `--pipeline-parallel-size 2` or `--data-parallel-size 2`.
- Speculation, without recurrent state: `--speculative-config` with `NGRAM`.
- Sleep: `--enable-sleep-mode`.
- vLLM's Ray executor: see `engines.ray_head`.
- A pool of N blocks: `--num-gpu-blocks-override N`, with a `--max-model-len` that fits in it.

Compare log-probabilities, not only tokens: a random model's greedy tokens can survive wrong KV.
"""

import json
import random
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

VOCAB_SIZE = 512
MAX_LENGTH = 1024
WINDOW = 32
# One token of context is enough for a draft, so random prompts get many, mostly rejected.
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 3,
    "prompt_lookup_min": 1,
}

_LAYERS = 4
_HIDDEN = 64
_MLP = 128
_HEADS = 4
_KV_HEADS = 2
_HEAD = 16
# Ten times the usual spread, so that attention is sharp and wrong KV shows in the output.
_SPREAD = 0.2

_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": MAX_LENGTH,
    "num_hidden_layers": _LAYERS,
    "hidden_size": _HIDDEN,
    "intermediate_size": _MLP,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KV_HEADS,
    "initializer_range": _SPREAD,
    "dtype": "float32",
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_ATTENTION = {
    "self_attn.q_proj.weight": (_HEADS * _HEAD, _HIDDEN),
    "self_attn.k_proj.weight": (_KV_HEADS * _HEAD, _HIDDEN),
    "self_attn.v_proj.weight": (_KV_HEADS * _HEAD, _HIDDEN),
    "self_attn.o_proj.weight": (_HIDDEN, _HEADS * _HEAD),
}
_NORMS = {"input_layernorm.weight": (_HIDDEN,), "post_attention_layernorm.weight": (_HIDDEN,)}
_FEED_FORWARD = {
    "mlp.gate_proj.weight": (_MLP, _HIDDEN),
    "mlp.up_proj.weight": (_MLP, _HIDDEN),
    "mlp.down_proj.weight": (_HIDDEN, _MLP),
}
_LLAMA_LAYER = _ATTENTION | _NORMS | _FEED_FORWARD


def prompt(length, seed=0):
    """Random token ids. With one seed, a shorter prompt is a prefix of a longer one."""
    rng = random.Random(seed)
    return [rng.randrange(VOCAB_SIZE) for _ in range(length)]


def llama(path, seed=0):
    """Full attention only. A block of 16 tokens is 16 KiB over all layers."""
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    return _write_model(path, seed, config, [_LLAMA_LAYER] * _LAYERS)


def wide_llama(path, layers, kv_heads, head_size):
    """Few weights, with heads that a GPU's kernels take, and as much KV a token as is asked for."""
    hidden, heads = 2 * _MLP, max(kv_heads, _HEADS)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": 4096,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        # Any wider, and the rounding of 16-bit numbers would grow from layer to layer.
        "initializer_range": hidden**-0.5,
    }
    layer = dict.fromkeys(_NORMS, (hidden,)) | {
        "self_attn.q_proj.weight": (heads * head_size, hidden),
        "self_attn.k_proj.weight": (kv_heads * head_size, hidden),
        "self_attn.v_proj.weight": (kv_heads * head_size, hidden),
        "self_attn.o_proj.weight": (hidden, heads * head_size),
        "mlp.gate_proj.weight": (_MLP, hidden),
        "mlp.up_proj.weight": (_MLP, hidden),
        "mlp.down_proj.weight": (hidden, _MLP),
    }
    return _write_model(path, 0, config, [layer] * layers)


def llama_8b(path):
    """The shape of Llama 3 8B, with no weights. Serve it with `--load-format dummy`."""
    config = _CONFIG | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128_256,
        "max_position_embeddings": 16_384,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
    }
    (path := Path(path)).mkdir(parents=True)
    (path / "config.json").write_text(json.dumps(config))
    _write_tokenizer(path)
    return path


def sliding_window(path, seed=0):
    """Every layer sees the last `WINDOW` tokens."""
    config = {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "sliding_window": WINDOW,
    }
    return _write_model(path, seed, config, [_LLAMA_LAYER] * _LAYERS)


def gemma3(path, seed=0):
    """Layers with a window of `WINDOW` tokens alternate with full ones."""
    config = {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "head_dim": _HEAD,
        "query_pre_attn_scalar": _HEAD,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    layer = _LLAMA_LAYER | {
        "self_attn.q_norm.weight": (_HEAD,),
        "self_attn.k_norm.weight": (_HEAD,),
        "pre_feedforward_layernorm.weight": (_HIDDEN,),
        "post_feedforward_layernorm.weight": (_HIDDEN,),
    }
    return _write_model(path, seed, config, [layer] * _LAYERS)


def lfm2(path, seed=0):
    """Short convolutions, whose state is recurrent, alternate with full attention."""
    config = {
        "architectures": ["Lfm2ForCausalLM"],
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"] * 2,
        "conv_L_cache": 3,
        "conv_dim": _HIDDEN,
        "block_dim": _HIDDEN,
        "block_ff_dim": _MLP,
        "block_auto_adjust_ff_dim": False,
    }
    common = {
        "operator_norm.weight": (_HIDDEN,),
        "ffn_norm.weight": (_HIDDEN,),
        "feed_forward.w1.weight": (_MLP, _HIDDEN),
        "feed_forward.w2.weight": (_HIDDEN, _MLP),
        "feed_forward.w3.weight": (_MLP, _HIDDEN),
    }
    conv = common | {
        "conv.conv.weight": (_HIDDEN, 1, 3),
        "conv.in_proj.weight": (3 * _HIDDEN, _HIDDEN),
        "conv.out_proj.weight": (_HIDDEN, _HIDDEN),
    }
    attention = common | {
        **{name.replace("o_proj", "out_proj"): shape for name, shape in _ATTENTION.items()},
        "self_attn.q_layernorm.weight": (_HEAD,),
        "self_attn.k_layernorm.weight": (_HEAD,),
    }
    return _write_model(path, seed, config, [conv, attention] * 2, final_norm="embedding_norm")


def mamba2(path, seed=0):
    """A Granite hybrid: Mamba-2 layers alternate with full attention."""
    heads, groups, state, kernel = 4, 2, 8, 4
    conv = _HIDDEN + 2 * groups * state
    config = {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"] * 2,
        "position_embedding_type": "rope",
        "attention_multiplier": _HEAD**-0.5,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": _MLP,
        "mamba_expand": 1,
        "mamba_n_heads": heads,
        "mamba_d_head": _HIDDEN // heads,
        "mamba_n_groups": groups,
        "mamba_d_state": state,
        "mamba_d_conv": kernel,
        "mamba_chunk_size": 16,
    }
    common = _NORMS | {
        "shared_mlp.input_linear.weight": (2 * _MLP, _HIDDEN),
        "shared_mlp.output_linear.weight": (_HIDDEN, _MLP),
    }
    mamba = common | {
        "mamba.in_proj.weight": (_HIDDEN + conv + heads, _HIDDEN),
        "mamba.conv1d.weight": (conv, 1, kernel),
        "mamba.conv1d.bias": (conv,),
        "mamba.dt_bias": (heads,),
        "mamba.A_log": (heads,),
        "mamba.D": (heads,),
        "mamba.norm.weight": (_HIDDEN,),
        "mamba.out_proj.weight": (_HIDDEN, _HIDDEN),
    }
    return _write_model(path, seed, config, [mamba, common | _ATTENTION] * 2)


def mla(path, seed=0):
    """A dense DeepSeek-V2: each token has one latent, the same on every tensor-parallel rank."""
    latent, rope = 32, 8
    config = {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "num_key_value_heads": _HEADS,
        "first_k_dense_replace": _LAYERS,
        "q_lora_rank": None,
        "kv_lora_rank": latent,
        "qk_nope_head_dim": _HEAD,
        "qk_rope_head_dim": rope,
        "v_head_dim": _HEAD,
        "tie_word_embeddings": False,
    }
    attention = {
        "self_attn.q_proj.weight": (_HEADS * (_HEAD + rope), _HIDDEN),
        "self_attn.kv_a_proj_with_mqa.weight": (latent + rope, _HIDDEN),
        "self_attn.kv_a_layernorm.weight": (latent,),
        "self_attn.kv_b_proj.weight": (_HEADS * 2 * _HEAD, latent),
        "self_attn.o_proj.weight": (_HIDDEN, _HEADS * _HEAD),
    }
    return _write_model(path, seed, config, [attention | _NORMS | _FEED_FORWARD] * _LAYERS)


def lora(path, base, seed=0):
    """An adapter on the attention of a `llama` at `base`.

    Serve with `--enable-lora --lora-modules NAME=PATH`, and ask with `model="NAME"`.
    """
    rank = 8
    shapes = {}
    for index in range(_LAYERS):
        for name, (rows, columns) in _ATTENTION.items():
            module = f"base_model.model.model.layers.{index}.{name.removesuffix('.weight')}"
            shapes[f"{module}.lora_A.weight"] = (rank, columns)
            shapes[f"{module}.lora_B.weight"] = (rows, rank)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": str(base),
        "r": rank,
        "lora_alpha": rank,
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    }
    path = Path(path)
    _write_weights(path / "adapter_model.safetensors", shapes, seed)
    (path / "adapter_config.json").write_text(json.dumps(config))
    return path


def in_subfolder(path):
    """Moves a model's weights to `tensors/`, where only its index names them."""
    (path / "tensors").mkdir()
    shard = (path / "model.safetensors").rename(path / "tensors" / "model.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), "tensors/model.safetensors")}
    (path / "model.safetensors.index.json").write_text(json.dumps(index, sort_keys=True))
    return path


def in_hub_cache(path, cache, commit):
    """Copies a model to where the hub would put `some/model`, as its `main`. Gives the snapshot."""
    repository = cache / "models--some--model"
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (repository / folder).mkdir(parents=True, exist_ok=True)
    for file in path.iterdir():
        (repository / (blob := f"blobs/{commit}-{file.name}")).write_bytes(file.read_bytes())
        (repository / "snapshots" / commit / file.name).symlink_to(f"../../{blob}")
    (repository / "refs" / "main").write_text(commit)
    return repository / "snapshots" / commit


def _write_model(path, seed, config, layers, final_norm="norm"):
    path, config = Path(path), _CONFIG | config
    hidden = config["hidden_size"]
    shapes = {
        "model.embed_tokens.weight": (VOCAB_SIZE, hidden),
        f"model.{final_norm}.weight": (hidden,),
    }
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCAB_SIZE, hidden)
    for index, layer in enumerate(layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    _write_weights(path / "model.safetensors", shapes, seed, config["initializer_range"])
    (path / "config.json").write_text(json.dumps(config))
    _write_tokenizer(path)
    return path


def _write_weights(file, shapes, seed, spread=_SPREAD):
    rng = np.random.default_rng(seed)
    weights = {
        name: rng.normal(_mean(name), spread, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, file, metadata={"format": "pt"})


def _mean(name):
    if name.endswith("norm.weight"):
        return 1.0
    # A slow decay, so that a Mamba state still matters many tokens after it was restored.
    return -3.0 if name.endswith("A_log") else 0.0


def _write_tokenizer(path):
    """Text becomes one token a byte. The ids above 255 are only for prompts given as ids."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocab |= {f"<{token}>": token for token in range(256, VOCAB_SIZE)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
        "decoder": {"type": "ByteFallback"},
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
    }
    (path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (path / "tokenizer_config.json").write_text(json.dumps(config))
