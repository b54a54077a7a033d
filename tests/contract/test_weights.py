"""The ways in which vLLM reads and changes weights and adapters."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

from tests.releases import is_at_least

from .support import WORKER, assert_same, methods_with, parameters, source_of

LOADERS = "vllm.model_executor.model_loader"


def test_every_way_to_change_weights_is_known():
    harmless = {
        "compute_weight_checksums",
        "supports_draft_weight_updates",
        "init_weight_transfer_engine",
        "shutdown_weight_transfer_engine",
        "has_incomplete_weight_update",
        "update_weights",  # Only between a start and a finish.
    }
    methods = {n for n in vars(resolve_name(WORKER)) if "weight" in n and not n.startswith("_")}
    hooked = resolve_name("kvtier.kv_connector._vllm.worker_hooks:_WEIGHT_UPDATES")
    assert_same(methods - harmless, hooked, "way to change weights Worker.{}")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (f"{WORKER}.sleep", ["level"]),
        (f"{WORKER}.get_kv_connector_handshake_metadata", []),
        (f"{WORKER}.get_draft_model", []),
        (
            "vllm.v1.engine.input_processor:InputProcessor._get_mm_identifier",
            ["mm_hash", "lora_request"],
        ),
        (f"{WORKER}.load_model", ["load_dummy_weights"]),
        (f"{LOADERS}:DefaultModelLoader.load_weights", ["model", "model_config"]),
        (f"{LOADERS}:RunaiModelStreamerLoader.load_weights", ["model", "model_config"]),
        (f"{LOADERS}:ShardedStateLoader.load_weights", ["model", "model_config"]),
        (f"{LOADERS}:ShardedStateLoader.iterate_over_files", ["paths"]),
        ("vllm.lora.worker_manager:WorkerLoRAManager._load_adapter", ["lora_request"]),
    ],
)
def test_each_hook_takes_what_its_method_takes(name, expected):
    method = name.partition(":")[2]
    assert_same(parameters(resolve_name(name)), expected, f"parameter {{}} of {method}")


@pytest.mark.parametrize("name", ["default_loader", "runai_streamer_loader"])
def test_every_reader_of_weight_files_is_watched(name):
    module = resolve_name(f"{LOADERS}.{name}")
    source = inspect.getsource(module)
    assert not re.search(r"load_file\(|safe_open\(|torch\.load\(", source)
    for reader in set(re.findall(r"(?<![.\w])([a-z]\w*_weights_iterator)\(", source)):
        assert "hf_weights_files" in parameters(vars(module)[reader]), f"{reader} hides its files"


def test_offloaded_parameters_are_where_the_check_looks_for_them():
    source = source_of("vllm.model_executor.offloader.prefetch")
    for text in (
        "self.module_offloaders",
        "self._param_offloaders",
        "self._cpu_storage",
        "_param(",
    ):
        assert text in source, f"the prefetch offloader no longer has {text}"


def test_rebalancing_moves_only_the_tensors_in_expert_weights():
    state = source_of("vllm.distributed.eplb.eplb_state")
    assert "model.expert_weights" in state, "rebalancing no longer reads model.expert_weights"


def test_media_uuids_pass_through_the_method_that_is_hooked():
    renderer = "vllm.renderers.base:BaseRenderer"
    assert "mm_uuids" in parameters(resolve_name(f"{renderer}._process_multimodal"))
    readers = methods_with(renderer, r"parse_mm_uuids\(")
    assert_same(readers, ["_process_multimodal"], "reader of UUIDs BaseRenderer.{}")


def models_with(pattern):
    root, parts = Path(resolve_name("vllm").__file__).parent, ("model_executor/models", "models")
    files = ((root / part, f) for part in parts for f in root.glob(f"{part}/**/*.py"))
    return {str(f.relative_to(top)) for top, f in files if re.search(pattern, f.read_text())}


def test_models_that_read_weights_without_the_loader_are_known():
    readers = (
        r"(load_file|safe_open|torch\.(load|from_file)|np\.(load|memmap|fromfile)|GGUFReader"
        r"|_weights_iterator|download_weights_from_hf|(hf_hub|snapshot)_download"
        r"|get_hf_file_bytes)\("
    )
    # The first reads pooling layers, which come after all KV. The next two read side files.
    known = {"adapters.py", "mimo_audio.py", "qwen3_dflash.py"}
    known |= {"flint/model.py", "flint/gguf_nvfp4.py"}
    if not is_at_least("0.35"):
        known.add("jina.py")  # It is refused.
    if is_at_least("0.36"):
        known.add("deepseek_v41/amd/expert_placement_plan.py")  # A tool, which no engine runs.
    assert_same(models_with(readers), known, "model that reads files itself, {}")
    assert models_with(r"weights_iterator\(self\.gguf_path,") == {"flint/model.py"}


def test_models_that_write_the_longest_length_into_their_config_are_known():
    writes = r"(?<!model_)(?<!scheduler_)(?<!cache_)config\.\w+ = [^\n]*max_model_len"
    assert_same(models_with(writes), {"minimax_m2.py"}, "model that copies max_model_len, {}")


def test_every_adapter_is_read_by_the_method_that_is_hooked():
    from vllm.lora.request import LoRARequest

    source = source_of("vllm.lora.worker_manager")
    assert source.count("def _load_adapter(") == 1
    hooked = source_of("vllm.lora.worker_manager:WorkerLoRAManager._load_adapter")
    assert not re.search(r"from_local_checkpoint|from_lora_tensors", source.replace(hooked, ""))
    assert ("_lora_tensors" in hooked) == ("from_lora_tensors" in hooked)
    assert not hasattr(LoRARequest("a", 1, "b"), "_lora_tensors")
