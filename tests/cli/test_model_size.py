"""Sizes of models, by vLLM's dry run and against a real engine."""

import json
import re

import pytest

from kvtier.cli._dry_run import ask
from kvtier.cli._model_size import size_model
from kvtier.kv_connector import wait_until_stored
from tests import models
from tests.cli.dry_runs import ask_in
from tests.offline import Offline, connector
from tests.operations.support import flag, kvtier, reported


def config_of(model_type, architecture, **fields):
    named = {"model_type": model_type, "architectures": [f"{architecture}ForCausalLM"]}
    return named | {"num_hidden_layers": 3} | fields


GROUPED = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
LLAMA = config_of("llama", "Llama", **GROUPED)
DEEPSEEK = config_of("deepseek_v3", "DeepseekV3", **LATENT)
SPARSE = config_of("deepseek_v32", "DeepseekV32", **LATENT, index_head_dim=128, index_topk=2048)


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (path := tmp_path / "saved.json").write_text(json.dumps(config))
        return str(path)

    return save


def test_without_vllm_the_size_of_a_token_must_be_given(saved, no_vllm, tmp_path):
    trace = tmp_path / "trace.jsonl"
    record = {"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [1]}
    trace.write_text(json.dumps(record))
    check = "check", {"host_size": "8MiB"}
    simulate = "simulate", trace, "--host-size", "8MiB"
    for command in (check, simulate):
        result = kvtier(*command, "--model", saved(LLAMA))
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert "not installed" in result.stderr and "--bytes-per-token" in result.stderr
    assert reported(*check, "--bytes-per-token", 1024)["tokens"] == {"cpu": 8192}
    assert reported(*simulate, "--bytes-per-token", 1024)["capacity_tokens"]["host"] == 8192


def test_weights_in_place_of_a_config_are_not_read(tmp_path):
    with open(tmp_path / "model.safetensors", "wb") as weights:
        weights.truncate(3 << 30)
    result = kvtier("check", "{}", "--model", weights.name)
    assert result.exit_code == 2 and "too large to be a config.json" in result.stderr


def serve(model, **settings):
    return f"vllm serve {model} --kv-transfer-config '{json.dumps(flag(settings))}'"


@pytest.mark.slow
def test_vllm_sizes_each_kind_of_layer(saved, warm_vllm, tmp_path):
    assert size_model(saved(LLAMA), "fp8") == (3 * 2 * 2 * 128, {"full"})
    chunked = config_of("llama4_text", "Llama4", **GROUPED)
    chunked |= {"num_hidden_layers": 4, "max_position_embeddings": 16_384}
    assert size_model(saved(chunked)) == (4 * 2 * 2 * 128 * 2, {"full", "chunked"})
    # Two of its four layers have attention.
    assert size_model(str(models.lfm2(tmp_path / "lfm2"))) == (256, {"full", "recurrent"})
    # Each layer has 656 bytes in FlashMLA's own 8-bit format, and the indexer's 132.
    assert size_model(saved(SPARSE), "fp8").bytes_per_token == 3 * (656 + 132)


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
