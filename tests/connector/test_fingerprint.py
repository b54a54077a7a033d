"""Stored blocks are tied to all that makes their bytes, and to nothing else."""

import copy
from types import SimpleNamespace

import pytest
from vllm.config import SpeculativeConfig
from vllm.platforms import current_platform

from kvtier.kv_connector._vllm import worker_hooks
from kvtier.kv_connector._vllm.cache_groups import layers_by_group
from kvtier.kv_connector._vllm.facts import engine_facts, worker_facts
from tests.rig import shapes
from tests.rig.model import Memory

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def new_config(setup=None):
    config = shapes.engine_config(setup or shapes.Setup(), 0)
    model = config.model_config
    model.hf_config = model.hf_text_config = copy.deepcopy(model.hf_config)
    return config


def facts(config, setup=None):
    caches, _ = shapes.cache_config(setup := setup or shapes.Setup(), config, 0)
    tensors = layers_by_group(caches, Memory(setup, caches, 0).tensors)
    return engine_facts(config), worker_facts(config, caches, tensors)


@pytest.mark.parametrize(
    ("section", "field", "value"),
    [
        ("model_config", "quantization", "fp8"),
        ("model_config", "code_revision", "other"),
        ("model_config", "model_class_overrides", {"A": "b:C"}),
        ("model_config", "seed", 1),  # Of dummy weights.
        ("hf_config", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("cache_config", "cache_dtype", "fp8"),
        ("cache_config", "prefix_caching_hash_algo", "sha256_cbor"),
        ("attention_config", "use_non_causal", True),
        ("parallel_config", "tensor_parallel_size", 2),
        ("environment", "VLLM_BATCH_INVARIANT", "1"),
        ("environment", "VLLM_FP8_MOE_REQUANT", "mxfp4"),
        ("environment", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1"),
        ("environment", "VLLM_SSM_CONV_STATE_LAYOUT", "DS"),
    ],
)
def test_what_changes_the_bytes_changes_the_facts(monkeypatch, section, field, value):
    before = facts(config := new_config())
    assert before == facts(new_config())
    if section == "environment":
        monkeypatch.setenv(field, value)
    else:
        owner = config.model_config if section == "hf_config" else config
        setattr(getattr(owner, section), field, value)
    assert facts(config) != before


@pytest.mark.parametrize(
    ("field", "value", "matters"),
    [
        ("quantization_config", FP8, False),
        ("rope_parameters", {"rope_type": "yarn", "factor": 2.0}, False),
        ("rope_parameters", {"rope_type": "dynamic", "factor": 2.0}, True),
        ("rope_parameters", {"full_attention": {"rope_type": "longrope"}}, True),
        ("decoder", {"rope_scaling": {"type": "su"}}, True),
    ],
)
def test_the_longest_length_counts_only_for_position_encodings_that_use_it(field, value, matters):
    setattr((config := new_config()).model_config.hf_config, field, value)
    before = facts(config)
    config.model_config.max_model_len *= 2
    assert (facts(config) != before) == matters


def test_the_length_that_minimax_writes_counts_only_beyond_its_own():
    (config := new_config()).model_config.hf_config.architectures = ["MiniMaxM2ForCausalLM"]
    unwritten, settings = facts(config), config.model_config.hf_config
    for extra in (-100, 0, 1):
        settings.max_model_len = settings.max_position_embeddings + extra
        assert (facts(config) != unwritten) == (extra > 0)


def test_the_length_that_vllm_gives_a_drafter_does_not_count():
    config, draft = new_config(), new_config().model_config
    draft.model = "drafter"
    terms = {"draft_model_config": draft, "draft_load_config": None, "method": "eagle"}
    config.speculative_config = SimpleNamespace(**terms)
    before = engine_facts(config)
    SpeculativeConfig._maybe_override_draft_max_position_embeddings(draft.hf_config, 1 << 20)
    assert draft.hf_config.max_position_embeddings == 1 << 20 and engine_facts(config) == before


@pytest.mark.parametrize(("requantized", "matters"), [("mxfp4", True), ("none", False)])
def test_the_activations_of_requantized_experts_count(monkeypatch, requantized, matters):
    monkeypatch.setenv("VLLM_FP8_MOE_REQUANT", requantized)
    before = facts(new_config())
    monkeypatch.setenv("VLLM_FP8_MOE_REQUANT_ACT", "a4w4")
    assert (facts(new_config()) != before) == matters


@pytest.mark.parametrize(
    ("group", "cache_dtype", "quantization", "matters"),
    [
        ("full", "auto", None, False),
        ("mla", "auto", None, False),
        ("full", "auto", {"quant_method": "awq", "bits": 4}, False),
        ("full", "fp8", None, True),
        ("fp8", "auto", None, True),
        ("full", "auto", FP8, True),
        ("full", "auto", {"weights": {"type": "float", "num_bits": 8}}, True),
    ],
)
def test_the_kind_of_fp8_counts_only_with_fp8(
    monkeypatch, group, cache_dtype, quantization, matters
):
    config = new_config(setup := shapes.Setup((group,)))
    config.cache_config.cache_dtype = cache_dtype
    config.model_config.hf_config.quantization_config = quantization
    before = facts(config, setup)
    monkeypatch.setattr(current_platform, "is_fp8_fnuz", lambda: True)
    assert (facts(config, setup) != before) == matters


@pytest.mark.parametrize("field", ["attn_temperature_tuning", "anything"])
def test_what_a_model_writes_into_its_config_counts_on_the_workers(field):
    setattr((config := new_config()).model_config.hf_config, field, False)
    _, before = facts(config)
    setattr(config.model_config.hf_config, field, True)
    assert facts(config)[1] != before


def test_the_kernel_block_size_counts_and_the_pool_size_does_not():
    def stage(**options):
        setup = shapes.Setup(**options)
        return facts(new_config(setup), setup)[1]

    assert stage() != stage(kernel_block=4) != stage(kernel_block=8)
    for layout in shapes.LAYOUTS:
        assert stage(layout=layout) == stage(layout=layout, device_blocks=100)


@pytest.mark.parametrize(("dtype", "matters"), [("nvfp4", True), ("fp8", False)])
def test_the_gpu_family_counts_only_for_nvfp4(monkeypatch, dtype, matters):
    (config := new_config()).cache_config.cache_dtype, found = dtype, []
    for major in (10, 12):
        capability = SimpleNamespace(major=major)
        monkeypatch.setattr(current_platform, "get_device_capability", lambda c=capability: c)
        found.append(facts(config))
    assert (found[0] != found[1]) == matters


class Sleeper:
    def execute_model(self, scheduler_output):
        pass

    def sleep(self, level=1):
        pass


def test_a_sleep_that_discards_the_weights_counts_as_new_weights():
    notices, original = [], Sleeper.sleep
    config = SimpleNamespace(parallel_config=SimpleNamespace(worker_cls=f"{__name__}.Sleeper"))
    config.lora_config = None
    undo = worker_hooks.hook_worker(
        config, SimpleNamespace(before_new_weights=lambda: notices.append(1))
    )
    Sleeper().sleep()
    Sleeper().sleep(level=1)
    assert not notices
    Sleeper().sleep(2)
    undo()
    assert notices == [1] and Sleeper.sleep is original
