"""Stored blocks are tied to all that makes their bytes, and to nothing else."""

import copy
import dataclasses
import json
import os
from types import SimpleNamespace

import pytest
from pydantic import Field
from vllm import envs
from vllm.config import (
    CacheConfig,
    KVTransferConfig,
    LoRAConfig,
    MultiModalConfig,
    SpeculativeConfig,
)
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum
from vllm.v1.kv_cache_interface import KVQuantMode

from kvtier.kv_connector._version import require_vllm, vllm_release
from kvtier.kv_connector._vllm import worker_hooks
from kvtier.kv_connector._vllm.cache_groups import layers_by_group
from kvtier.kv_connector._vllm.facts import engine_facts, worker_facts
from kvtier.kv_connector._vllm.settings.catalog import FIELDS
from kvtier.kv_connector._vllm.settings.entries import Recorded
from kvtier.kv_connector._vllm.settings.variables import VARIABLES
from tests.rig import shapes
from tests.rig.model import Memory

pytestmark = pytest.mark.every_release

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


def full_config():
    """An engine with every optional section that has a recorded field."""
    config = new_config()
    config.lora_config = LoRAConfig()
    config.model_config.multimodal_config = MultiModalConfig()
    config.kv_transfer_config = KVTransferConfig(kv_connector="MultiConnector", kv_role="kv_both")
    config.speculative_config = SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=2,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    return config


def change(monkeypatch, config, setting, value):
    if setting.startswith("VLLM_"):
        monkeypatch.setenv(setting, value)
        return
    kind, field = setting.split(".")
    sections = [config, config.model_config.multimodal_config, *vars(config).values()]
    section = next(each for each in sections if type(each).__name__ == kind)
    setattr(section, {"convert": "convert_type"}.get(field, field), value)


RECORDED = {
    f"{kind}.{entry.name}" if kind else entry.name: entry
    for kind, entries in {**FIELDS, "": VARIABLES}.items()
    for entry in entries
    if isinstance(entry, Recorded)
}
CHANGES = {
    "VllmConfig.additional_config": {"quantize_experts": True},
    "ModelConfig.dtype": "float64",
    "ModelConfig.quantization": "fp8",
    "ModelConfig.quantization_config": {"linear": "fp8"},
    "ModelConfig.model_impl": "transformers",
    "ModelConfig.model_class_overrides": {"A": "b:C"},
    "ModelConfig.code_revision": "other",
    "ModelConfig.convert": "embed",
    "ModelConfig.disable_sliding_window": True,
    "LoRAConfig.lora_dtype": "float32",
    "LoRAConfig.target_modules": ["o_proj"],
    "LoRAConfig.enable_embedding_modules": True,
    "LoRAConfig.enable_tower_connector_lora": True,
    "LoRAConfig.enable_mixed_moe_lora_format": True,
    "LoRAConfig.enable_moe_shared_loras": True,
    "MultiModalConfig.mm_processor_kwargs": {"num_crops": 4},
    "MultiModalConfig.media_io_kwargs": {"video": {"num_frames": 4}},
    "MultiModalConfig.video_pruning_rate": 0.5,
    "MultiModalConfig.video_pruning_method": "vidcom2",
    "MultiModalConfig.mm_encoder_attn_dtype": "fp8",
    "MultiModalConfig.mm_encoder_attn_backend": "FLASHINFER",
    "MultiModalConfig.mm_device_do_normalize": False,
    "MultiModalConfig.mm_hasher_algorithm": "sha512",
    "CacheConfig.cache_dtype": "fp8",
    "CacheConfig.kv_cache_dtype_skip_layers": ["0"],
    "CacheConfig.mamba_cache_dtype": "float32",
    "CacheConfig.mamba_ssm_cache_dtype": "float16",
    "CacheConfig.sliding_window_cache_dtype": "fp8",
    "AttentionConfig.disable_flashinfer_q_quantization": True,
    "AttentionConfig.use_prefill_query_quantization": True,
    "AttentionConfig.indexer_kv_dtype": "fp8",
    "AttentionConfig.use_non_causal": True,
    "AttentionConfig.backend_per_kind": {"sliding_window": "TRITON_ATTN"},
    "AttentionConfig.mla_prefill_backend": MLAPrefillBackendEnum.ROCM_AITER_FLYDSL_FP8,
    "ParallelConfig.tensor_parallel_size": 2,
    "ParallelConfig.pipeline_parallel_size": 2,
    "ParallelConfig.decode_context_parallel_size": 2,
    "ParallelConfig.cp_kv_cache_interleave_size": 4,
    "SpeculativeConfig.kv_cache_dtype": "fp8_e5m2",
    "SpeculativeConfig.attention_backend": "TRITON_ATTN",
    "SpeculativeConfig.draft_decode_context_parallel_size": 4,
    "SpeculativeConfig.speculator_options": {"layers": 2},
    "KVTransferConfig.kv_connector_extra_config": {
        "connectors": [{"kv_connector": "DecodeBenchConnector"}]
    },
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random",
    "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM": "1",
    "VLLM_VIDEO_LOADER_BACKEND": "opencv_dynamic",
    "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": "1",
    "VLLM_BATCH_INVARIANT": "1",
    "VLLM_FP8_MOE_REQUANT": "mxfp4",
    "VLLM_FP8_MOE_REQUANT_ACT": "a4w4",
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": '{"dtype": "int4"}',
    "VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "int8"}',
    "VLLM_HUMMING_USE_F16_ACCUM": "1",
    "VLLM_ROCM_MUSE_MOE_ONLINE_QUANT": "mxfp4",
    "VLLM_ROCM_MUSE_MOE_REDUCE_DTYPE": "bf16",
    "VLLM_ROCM_USE_AITER_FP8BMM": "1",
    "VLLM_ROCM_USE_AITER_FP4BMM": "1",
    "VLLM_ROCM_USE_AITER_MOE_SITUV2": "a16w4",
    "VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4": "1",
    "VLLM_ROCM_FP8_MFMA_PAGE_ATTN": "1",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "INT4",
    "VLLM_ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB": "64",
    "VLLM_ROCM_QUICK_REDUCE_MIN_SIZE_BYTES_MB": "1",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION_MIN_SIZE_KB": "64",
    "VLLM_USE_DEEP_GEMM_E8M0": "0",
    "VLLM_FLOAT32_MATMUL_PRECISION": "medium",
    "VLLM_B12X_MOE_FP4_FORCE_A16": "1",
    "VLLM_CPU_INT4_W4A8": "0",
    "VLLM_XPU_INC_WNA16_BACKEND": "w4a8",
    "VLLM_XPU_SUPPORT_FP8_QUERY": "0",
    "VLLM_DEEPEPLL_NVFP4_DISPATCH": "1",
    "VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE": "1",
}
# Each of these counts only once the other setting is changed.
NEEDS = {
    "ParallelConfig.cp_kv_cache_interleave_size": "ParallelConfig.decode_context_parallel_size",
    "SpeculativeConfig.draft_decode_context_parallel_size": (
        "ParallelConfig.decode_context_parallel_size"
    ),
    "VLLM_FP8_MOE_REQUANT_ACT": "VLLM_FP8_MOE_REQUANT",
    "VLLM_ROCM_QUICK_REDUCE_MAX_SIZE_BYTES_MB": "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION",
    "VLLM_ROCM_QUICK_REDUCE_MIN_SIZE_BYTES_MB": "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION",
    "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION_MIN_SIZE_KB": "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION",
}


def facts_reader(config):
    """Gives the facts over one cache, so that they can differ only by the settings themselves."""
    caches, _ = shapes.cache_config(shapes.Setup(), new_config(), 0)
    return lambda: (engine_facts(config), worker_facts(config, caches, []))


@pytest.mark.parametrize("setting", sorted({*RECORDED, *CHANGES}))
def test_each_recorded_setting_changes_the_facts(monkeypatch, setting):
    if not RECORDED[setting].is_in_release:
        pytest.skip("a later release has it")
    read = facts_reader(config := full_config())
    if other := NEEDS.get(setting):
        change(monkeypatch, config, other, CHANGES[other])
    before = read()
    change(monkeypatch, config, setting, CHANGES[setting])
    assert read() != before


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        *((setting, CHANGES[setting]) for setting in NEEDS),
        ("VllmConfig.additional_config", {"gdn_prefill_backend": "triton"}),
        ("AttentionConfig.mla_prefill_backend", MLAPrefillBackendEnum.FLASHINFER),
        ("SpeculativeConfig.kv_cache_dtype", "auto"),
        ("KVTransferConfig.kv_connector_extra_config", {"disk_path": "/cache"}),
        ("SchedulerConfig.max_num_seqs", 3),
        ("KernelConfig.moe_backend", "triton"),
        ("ParallelConfig.master_addr", "127.0.0.2"),
        ("VLLM_USE_DEEP_GEMM_E8M0", "1"),  # vLLM sets this itself for some checkpoints.
        ("VLLM_ROCM_QUICK_REDUCE_QUANTIZATION", "FP"),
        ("VLLM_LOGGING_PREFIX", "engine"),
        ("VLLM_SERVICE_HOST", "127.0.0.2"),  # Kubernetes sets this for a service named vllm.
    ],
)
def test_what_leaves_the_bytes_alone_leaves_the_facts_alone(monkeypatch, setting, value):
    read = facts_reader(config := full_config())
    before = read()
    change(monkeypatch, config, setting, value)
    assert read() == before


@pytest.mark.parametrize(
    "declared",
    [
        lambda: "off",
        lambda: dataclasses.field(default_factory=lambda: "off"),
        lambda: Field(default="off"),
        lambda: Field(default_factory=lambda: "off"),
    ],
    ids=["default", "factory", "pydantic default", "pydantic factory"],
)
def test_a_field_that_is_not_classed_counts_unless_it_has_its_default(declared):
    read = facts_reader(config := new_config())
    before = read()
    patched = dataclasses.make_dataclass(
        "Patched", [("new", str, declared())], bases=(CacheConfig,)
    )
    config.cache_config.__class__ = patched
    config.cache_config.new = "off"
    assert read() == before
    config.cache_config.new = "secret"
    changed = read()
    assert list(changed[1]["unusual"]) == ["cache_config.new"]
    assert "secret" not in json.dumps(changed)
    config.cache_config.new = "other"
    assert read() != changed


def test_a_variable_that_is_not_classed_counts_unless_it_has_its_default(monkeypatch):
    read = facts_reader(new_config())
    before = read()
    monkeypatch.setitem(
        envs.environment_variables, "VLLM_NEW", lambda: int(os.getenv("VLLM_NEW", "1"))
    )
    assert read() == before
    monkeypatch.setenv("VLLM_NEW", "1")
    assert read() == before
    assert os.environ["VLLM_NEW"] == "1"
    seen = [before]
    for text in ("0", "2", "secret"):
        monkeypatch.setenv("VLLM_NEW", text)
        assert read() not in seen
        seen.append(read())
    assert "secret" not in json.dumps(seen)


def test_an_ordinary_engine_has_the_facts_that_its_stores_were_written_with(monkeypatch):
    """A change here makes every stored cache cold."""
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    engine, stage = facts_reader(config := full_config())()
    assert engine["model"].pop("config")["model_type"] == "llama"
    embeddings = {} if vllm_release() == "0.34" else {"enable_embedding_modules": False}
    assert engine == {
        "vllm": require_vllm(),
        "model": {
            "dtype": str(config.model_config.dtype),
            "quantization": None,
            "quantization_config": None,
            "model_impl": "auto",
            "model_class_overrides": {},
            "code_revision": None,
            "convert_type": "none",
            "disable_sliding_window": False,
            "seed": 0,
        },
        "drafter": None,
        "hash": {"algorithm": "sha256", "seed": None},
        "lookahead": 0,
        "media": {
            "mm_processor_kwargs": None,
            "media_io_kwargs": {},
            "video_pruning_rate": None,
            "video_pruning_method": "evs",
            "mm_encoder_attn_dtype": None,
            "mm_encoder_attn_backend": None,
            "mm_device_do_normalize": True,
            "mm_hasher_algorithm": "blake3",
        },
        "attention": {
            "disable_flashinfer_q_quantization": False,
            "use_prefill_query_quantization": False,
            "indexer_kv_dtype": "auto",
        },
        "adapters": {
            "lora_dtype": "auto",
            "target_modules": None,
            "enable_tower_connector_lora": False,
            **embeddings,
        },
        "cache_dtype": "auto",
        "kv_cache_dtype_skip_layers": [],
        "mamba_cache_dtype": "auto",
        "mamba_ssm_cache_dtype": "auto",
        "tensor_parallel_size": 1,
        "pipeline_parallel_size": 1,
    }
    assert stage["unusual"] == {}
    assert " ".join(sorted(stage)) == (
        "backends config device groups hash_block_size layout state_layout tensors unusual"
    )


def test_the_switches_that_stores_were_written_with_keep_their_names(monkeypatch):
    read = facts_reader(config := full_config())
    expected = {
        "AttentionConfig.use_non_causal": True,
        "LoRAConfig.enable_mixed_moe_lora_format": True,
        "LoRAConfig.enable_moe_shared_loras": True,
        "VLLM_BATCH_INVARIANT": True,
        "VLLM_FP8_MOE_REQUANT": "mxfp4",
        "VLLM_FP8_MOE_REQUANT_ACT": "a4w4",
        "VLLM_HUMMING_INPUT_QUANT_CONFIG": {"dtype": "int8"},
        "VLLM_HUMMING_ONLINE_QUANT_CONFIG": {"dtype": "int4"},
        "VLLM_ROCM_MUSE_MOE_ONLINE_QUANT": "mxfp4",
        "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": True,
    }
    for setting in expected:
        change(monkeypatch, config, setting, CHANGES[setting])
    assert read()[1]["unusual"] == {name.split(".")[-1]: expected[name] for name in expected}


def kinds_of_facts(monkeypatch, read):
    """How many sets of facts five GPUs give, of which the last has another vendor."""
    found = set()
    for vendor, *numbers in (
        ("cuda", 8, 0),
        ("cuda", 8, 9),
        ("cuda", 9, 0),
        ("cuda", 10, 0),
        ("rocm", 9, 0),
    ):
        capability = DeviceCapability(*numbers)
        monkeypatch.setattr(current_platform, "device_name", vendor)
        monkeypatch.setattr(current_platform, "get_device_capability", lambda c=capability: c)
        found.add(json.dumps(read()))
    return len(found)


@pytest.mark.parametrize(
    ("setting", "dtype", "kinds"),
    [
        ("CacheConfig.cache_dtype", "auto", 1),
        ("CacheConfig.cache_dtype", "fp8", 1),
        ("CacheConfig.cache_dtype", "fp8_ds_mla", 1),
        ("CacheConfig.cache_dtype", "int8_per_token_head", 1),
        ("CacheConfig.cache_dtype", "nvfp4", 3),
        ("CacheConfig.cache_dtype", "turboquant_k8v4", 5),
        ("CacheConfig.cache_dtype", "turboquant_3bit_nc", 5),
        ("CacheConfig.cache_dtype", "fp8_of_the_future", 5),
        ("CacheConfig.cache_dtype", "nvfp4_of_the_future", 5),
        ("CacheConfig.sliding_window_cache_dtype", "fp8", 1),
        ("CacheConfig.sliding_window_cache_dtype", "turboquant_k8v4", 5),
        ("SpeculativeConfig.kv_cache_dtype", "turboquant_k8v4", 5),
        ("AttentionConfig.indexer_kv_dtype", "mxfp4", 5),
        ("AttentionConfig.indexer_kv_dtype", "nvfp4", 5),
    ],
)
def test_the_gpu_counts_unless_the_kv_type_is_portable(monkeypatch, setting, dtype, kinds):
    read = facts_reader(config := full_config())
    change(monkeypatch, config, setting, dtype)
    assert kinds_of_facts(monkeypatch, read) == kinds


@pytest.mark.parametrize(("mode", "kinds"), [("FP8_PER_TENSOR", 1), ("TURBOQUANT_K8V4", 5)])
def test_a_kv_type_that_only_the_specs_name_counts_too(monkeypatch, mode, kinds):
    monkeypatch.setattr(shapes, "KVQuantMode", SimpleNamespace(FP8_PER_TENSOR=KVQuantMode[mode]))
    config = new_config(setup := shapes.Setup(("fp8",)))
    caches, _ = shapes.cache_config(setup, config, 0)
    assert config.cache_config.cache_dtype == "auto"
    assert kinds_of_facts(monkeypatch, lambda: worker_facts(config, caches, [])) == kinds


@pytest.mark.parametrize(("dtype", "matters"), [("turboquant_4bit_nc", True), ("fp8", False)])
def test_flydsl_counts_for_turboquant_on_rocm(monkeypatch, dtype, matters):
    from vllm.v1.attention.ops import flydsl_turboquant_decode as launcher

    read = facts_reader(config := new_config())
    config.cache_config.cache_dtype = dtype
    monkeypatch.setattr(current_platform, "is_rocm", lambda: True)
    monkeypatch.setattr(launcher, "_FLYDSL_AVAILABLE", False)
    without = read()
    monkeypatch.setattr(launcher, "_FLYDSL_AVAILABLE", True)
    assert (read() != without) == matters


class Sleeper:
    def execute_model(self, scheduler_output):
        pass

    def get_kv_connector_handshake_metadata(self):
        pass

    def sleep(self, level=1):
        pass


def test_only_a_sleep_that_discards_the_weights_is_a_rewrite():
    notices, original = [], Sleeper.sleep
    config = SimpleNamespace(parallel_config=SimpleNamespace(worker_cls=f"{__name__}.Sleeper"))
    config.lora_config = None
    undo = worker_hooks.hook_worker(config, SimpleNamespace(before_weights_move=notices.append))
    Sleeper().sleep()
    Sleeper().sleep(level=1)
    Sleeper().sleep(2)
    undo()
    assert notices == [False, False, True] and Sleeper.sleep is original
