"""Sizes: those known without vLLM, against vLLM's cache specs, and those against a real engine."""

import json
import re

import pytest

from kvtier.cli._dry_run import ask
from kvtier.cli._known_models import KNOWN
from kvtier.cli._model_size import (
    bytes_per_token,
    dtype_flags,
    layout_from_vllm,
    size_model,
    size_without_vllm,
)
from kvtier.kv_connector import wait_until_stored
from tests import models
from tests.cli.dry_runs import ask_in, said
from tests.offline import Offline, connector
from tests.operations.support import flag, kvtier, reported

SMALL = {"num_hidden_layers": 3, "hidden_size": 1024, "num_attention_heads": 8}
GROUPED = SMALL | {"num_key_value_heads": 2}
LLAMA = GROUPED | {"model_type": "llama"}
LATENT = {"num_hidden_layers": 3, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
DEEPSEEK = LATENT | {"model_type": "deepseek_v3"}
SPARSE = LATENT | {"model_type": "deepseek_v32", "index_head_dim": 128, "index_topk": 2048}
WINDOWS = ["sliding_attention", "full_attention", "sliding_attention"]


def nemotron(groups, hidden_size, heads):
    """A layer's `groups` entry is its heads for each KV head, or None if it has no attention."""
    blocks = [
        {"attention": {"no_op": not size, "n_heads_in_group": size}, "ffn": {"no_op": True}}
        for size in groups
    ]
    shape = {"hidden_size": hidden_size, "num_attention_heads": heads}
    layers = {"num_hidden_layers": len(groups), "block_configs": blocks}
    return {"model_type": "nemotron-nas", "num_key_value_heads": None} | shape | layers


def gemma(layers):
    return {"model_type": "gemma3", "text_config": {"num_hidden_layers": layers}}


SAMPLES = [
    SMALL | {"model_type": "llama"},
    LLAMA | {"head_dim": 64, "dtype": "float32"},
    GROUPED | {"model_type": "mistral", "sliding_window": 4096},
    GROUPED | {"model_type": "mistral", "sliding_window": None},
    GROUPED | {"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False},
    GROUPED | {"model_type": "qwen3", "head_dim": 256},
    GROUPED | {"model_type": "qwen3_moe", "head_dim": 256},
    gemma(7),
    {"model_type": "gemma3_text", "num_hidden_layers": 2, "num_key_value_heads": 1},
    GROUPED | {"model_type": "gpt_oss", "head_dim": 64, "layer_types": WINDOWS},
    DEEPSEEK,
    SPARSE,
]
NEMOTRON = nemotron([4, None, 2], 1024, 8)
NEMOTRON_CODE = """
from transformers import LlamaConfig

class Fields(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return Fields(self[name]) if isinstance(self[name], dict) else self[name]

class Config(LlamaConfig):
    model_type = "nemotron-nas"

    def __init__(self, block_configs=(), **fields):
        super().__init__(**fields)
        self.block_configs = list(map(Fields, block_configs))
"""


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (path := tmp_path / "saved.json").write_text(json.dumps(config))
        return str(path)

    return save


@pytest.mark.parametrize(
    ("config", "size", "kinds"),
    [
        (nemotron([8] * 49 + [None] * 31, 8192, 64), 200_704, {"full"}),
        (SPARSE | {"num_hidden_layers": 61}, 78_324, {"full"}),
        (gemma(34), 139_264, {"full", "window"}),
    ],
    ids=["Nemotron Super", "DeepSeek-V3.2", "Gemma 3 4B"],
)
def test_published_models_need_no_vllm(saved, no_vllm, config, size, kinds):
    assert size_model(saved(config)) == (size, kinds)
    report = reported("check", {"host_size": "1GiB"}, "--model", saved(config))
    assert (report["ok"], report["bytes_per_token"]) == (True, size)
    assert bool(report["tokens"]) != bool(said(report, "not checked", "tokens"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GROUPED, "its model_type is None"),
        (LLAMA | {"model_type": "qwen3_next"}, "its model_type is 'qwen3_next'"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "its architectures"),
        (LLAMA | {"sliding_window": 128}, "full, causal attention"),
        (LLAMA | {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, "type of its KV"),
        (LLAMA | {"model_type": "qwen3"}, "no head_dim"),
        (SMALL | {"model_type": "qwen2"}, "no num_key_value_heads"),
        (SPARSE | {"index_topk_freq": 4}, "sparse attention"),
        (LLAMA | {"hidden_size": "wide"}, "hidden_size must be a positive integer"),
        (nemotron([None], 1024, 8), "no attention layers"),
    ],
)
def test_without_vllm_it_declines_what_it_does_not_know(saved, no_vllm, config, message):
    with pytest.raises(ValueError, match=message):
        bytes_per_token(saved(config))
    result = kvtier("check", "{}", "--model", saved(config))
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)


def test_it_declines_a_kv_type_in_a_file_beside_the_config(saved, no_vllm, tmp_path):
    assert bytes_per_token(saved(LLAMA), "fp8") == 3 * 2 * 2 * 128
    (tmp_path / "hf_quant_config.json").write_text(
        '{"quantization": {"kv_cache_quant_algo": "FP8"}}'
    )
    with pytest.raises(ValueError, match="type of its KV"):
        bytes_per_token(saved(LLAMA))


def test_every_known_architecture_has_a_sample():
    assert {sample["model_type"] for sample in (*SAMPLES, NEMOTRON)} == set(KNOWN)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "dtype"),
    [*((each, "auto") for each in SAMPLES), (LLAMA, "fp8"), (DEEPSEEK, "fp8")],
    ids=lambda value: value if isinstance(value, str) else value["model_type"],
)
def test_a_known_architecture_agrees_with_vllm(saved, warm_vllm, config, dtype):
    ours = size_without_vllm(saved(config), dtype)
    layout = layout_from_vllm(saved(config), dtype_flags(dtype), "the test asks")
    assert ours == (layout.bytes_per_token, {group.kind for group in layout.groups})


@pytest.mark.slow
def test_nemotron_agrees_with_vllm(warm_vllm, tmp_path):
    """Its config class is code in the checkpoint, which vLLM runs only if it is told to."""
    named = {"architectures": ["DeciLMForCausalLM"], "auto_map": {"AutoConfig": "nas.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(NEMOTRON | named))
    (tmp_path / "nas.py").write_text(NEMOTRON_CODE)
    command = f"{serve(tmp_path)} --trust-remote-code --skip-tokenizer-init"
    report = reported("check", command)
    assert report["bytes_per_token"] == size_without_vllm(str(tmp_path), "auto").bytes_per_token


def serve(model, **settings):
    return f"vllm serve {model} --kv-transfer-config '{json.dumps(flag(settings))}'"


@pytest.mark.slow
def test_vllm_sizes_the_other_architectures(saved, warm_vllm, tmp_path):
    chunked = GROUPED | {"num_hidden_layers": 4, "architectures": ["Llama4ForCausalLM"]}
    chunked |= {"model_type": "llama4_text", "max_position_embeddings": 16_384}
    assert size_model(saved(chunked)) == (4 * 2 * 2 * 128 * 2, {"full", "chunked"})
    # Two of its four layers have attention.
    assert size_model(str(models.lfm2(tmp_path / "lfm2"))) == (256, {"full", "recurrent"})
    # Each layer has 656 bytes in FlashMLA's own 8-bit format, and the indexer's 132.
    assert bytes_per_token(saved(SPARSE), "fp8") == 3 * (656 + 132)


@pytest.mark.slow
@pytest.mark.every_release
def test_budgets_are_divided_over_the_ranks(saved, warm_vllm):
    def sized(config, *ranks):
        report = reported("check", {"host_size": "48MiB"}, "--model", saved(config), *ranks)
        return report["bytes_per_token"], report["tokens"]["cpu"]

    assert sized(LLAMA) == sized(LLAMA, "--pipeline-parallel-size", 2) == (3072, 16_384)
    # With more ranks than KV heads, each head is stored twice. MLA's ranks share one copy.
    assert sized(LLAMA, "--tensor-parallel-size", 4) == (6144, 8192)
    assert sized(DEEPSEEK, "--tensor-parallel-size", 4) == sized(DEEPSEEK)


def _store_a_prompt(model, settings, options, tokens):
    engine = Offline(model, connector(**settings), **options)
    engine.ask(models.prompt(tokens), max_tokens=1)
    assert wait_until_stored(engine.llm)


@pytest.mark.parametrize(
    ("write_model", "options"),
    [
        pytest.param(models.gemma3, {}, marks=pytest.mark.slow),
        pytest.param(models.lfm2, {}, marks=pytest.mark.soak),
        pytest.param(models.mamba2, {}, marks=pytest.mark.soak),
        pytest.param(models.mla, {"tensor_parallel_size": 2}, marks=pytest.mark.soak),
        pytest.param(models.llama, {"tensor_parallel_size": 2}, marks=pytest.mark.soak),
        pytest.param(models.gemma3, {"pipeline_parallel_size": 2}, marks=pytest.mark.soak),
    ],
)
def test_it_foretells_what_an_engine_stores(forked, tmp_path, monkeypatch, write_model, options):
    model, disk = write_model(tmp_path / "model"), str(tmp_path / "kv")
    settings = {"host_size": "8MiB", "disk_path": disk, "disk_size": "16MiB", "flush": "thread"}
    forked(_store_a_prompt, model, settings, options, 200)
    rooms = re.findall(r"\(([\d,]+) blocks, (?:at least )?([\d,]+) tokens\)", forked.log)
    host, on_disk = ([int(n.replace(",", "")) for n in room] for room in rooms)
    (store,) = reported("store", "list", disk)["stores"]

    monkeypatch.setattr(ask, "_run", ask_in(forked))
    flags = "".join(f" --{name} {value}" for name, value in options.items())
    report = reported("check", serve(model, **settings) + flags, "--prompt-tokens", 200)
    assert report["tokens"] == {"cpu": host[1], "disk": on_disk[1]}, report
    assert report["prompts"]["disk"] == on_disk[0] // store["blocks"]
