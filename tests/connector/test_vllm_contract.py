"""What kv_connector/_vllm relies on in vLLM, and no public interface promises."""

import inspect
import re
import time
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import vllm
from vllm.config import DeviceConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.lora import worker_manager
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import default_loader, runai_streamer_loader
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id, maybe_convert_block_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.worker.gpu_worker import Worker

from kvtier.kv_connector import KVTierConnector, _plugin
from kvtier.kv_connector._vllm import block_pool as pool
from kvtier.kv_connector._vllm import loading, worker_hooks
from kvtier.kv_connector._vllm.cache_groups import read_shape
from kvtier.tiering import SetupError
from kvtier.tiering._keys import make_key
from kvtier.tiering._ledger.table import Contents
from tests.rig import releases, shapes

pytestmark = pytest.mark.every_release


@pytest.fixture
def watched():
    blocks, resets = BlockPool(5, True, 16), []
    caches, _ = shapes.cache_config(shapes.Setup(), shapes.engine_config(shapes.Setup(), 0), 0)
    manager = SimpleNamespace(block_pool=blocks, kv_cache_config=caches)
    watch = pool.BlockPoolHooks(manager, lambda: None, lambda: resets.append(1))
    request = SimpleNamespace(block_hashes=[bytes([n]) * 32 for n in range(4)], request_id="r")
    request.num_computed_tokens, request.is_finished, request.cache_salt = 0, lambda: False, None
    taken = blocks.get_new_blocks(4)
    blocks.cache_full_blocks(request, taken, 0, 4, 16, 0)
    blocks.free_blocks(reversed(taken))
    return blocks, watch, resets


@pytest.mark.parametrize("name", pool._HOOKED)
def test_each_hook_takes_what_its_method_takes(watched, name):
    hook, method = vars(watched[0])[name], getattr(BlockPool, name)
    assert [*inspect.signature(hook).parameters] == [*inspect.signature(method).parameters][1:]


def test_an_eviction_is_told_from_other_losses_of_a_hash(watched):
    blocks, watch, resets = watched
    assert watch.next_to_go(2) == [4, 3]
    blocks.evict_blocks({1})
    taken = blocks.get_new_blocks(1) + blocks.get_new_blocks(2)
    assert (watch.reused, watch.lost) == ([4, 3, 2], [1])
    assert not blocks.reset_prefix_cache() and not resets
    blocks.free_blocks(taken)
    assert blocks.reset_prefix_cache() and resets and watch.is_empty()


def test_no_other_method_of_the_pool_gives_or_takes_a_hash():
    def callers(pattern):
        methods = inspect.getmembers(BlockPool, inspect.isfunction)
        return {name for name, method in methods if re.search(pattern, inspect.getsource(method))}

    assert callers(r"\.reset_hash\(") == {"_remove_cached_block_hashes", "reset_prefix_cache"}
    givers = {"cache_full_blocks", "cache_partial_block", "move_block_hashes"}
    assert callers(r"self\._insert_block_hash\(") == givers <= {*pool._HOOKED}


def test_keys_and_event_hashes_are_vllms():
    digest, contents = bytes(range(32)), Contents(1, 1)
    contents.keys[:] = key = make_key(digest, 3)
    assert key == make_block_hash_with_group_id(digest, 3)
    assert contents.short_hashes([0]) == [maybe_convert_block_hash(digest)]


def test_the_scheduler_calls_in_the_order_that_kvtier_counts_on():
    assert inspect.getsource(Scheduler).count("self.connector.take_events()") == 1
    update, start = map(inspect.getsource, (Scheduler.update_from_output, Scheduler.__init__))
    assert update.index("_update_from_kv_xfer_finished") < update.index("connector.take_events")
    assert start.index("create_connector") < start.index(".kv_load_failure_policy")


def test_an_engine_says_when_it_goes_idle_and_steps_while_a_connector_has_work():
    waiting = inspect.getsource(EngineCoreProc._process_input_queue)
    order = "self.has_work()", "self._notify_idle_state_callbacks()", "self.input_queue.get("
    assert sorted(order, key=waiting.index) == list(order)
    assert "self.connector.has_pending_push_work()" in inspect.getsource(Scheduler.has_requests)


def test_every_way_to_change_weights_is_known():
    harmless = {
        "compute_weight_checksums",
        "supports_draft_weight_updates",
        "init_weight_transfer_engine",
        "shutdown_weight_transfer_engine",
        "has_incomplete_weight_update",
        "update_weights",  # Only between a start and a finish.
    }
    methods = {name for name in vars(Worker) if "weight" in name and not name.startswith("_")}
    assert methods - harmless == set(worker_hooks._WEIGHT_UPDATES)


def test_an_instance_is_named_by_when_it_was_configured():
    before = time.time()
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    after = time.time()
    assert before <= loading.started_at(config) <= after


@pytest.mark.parametrize(
    ("section", "field", "value", "name"),
    [
        ("parallel_config", "decode_context_parallel_size", 2, "decode context parallelism"),
        ("parallel_config", "prefill_context_parallel_size", 2, "prefill context parallelism"),
        ("cache_config", "use_replayssm", True, "ReplaySSM"),
        ("caches", "hisparse_host_num_blocks", 8, "HiSparse"),
        ("group", "enable_kv_transfer", False, "keeps from connectors"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(section, field, value, name):
    config = shapes.engine_config(setup := shapes.Setup(), 0)
    caches, _ = shapes.cache_config(setup, config, 0)
    assert read_shape(config, caches).alignment == 16
    parts = {"caches": caches, "group": caches.kv_cache_groups[0]}
    setattr(parts.get(section) or getattr(config, section), field, value)
    with pytest.raises(SetupError, match=name):
        read_shape(config, caches)


def test_a_manager_with_its_own_rule_for_hits_is_refused_by_name():
    config = shapes.engine_config(setup := shapes.Setup(("reference window",)), 0)
    with pytest.raises(SetupError, match="RSWAManager"):
        read_shape(config, shapes.cache_config(setup, config, 0)[0])


def test_a_drafter_always_has_lookahead_hashes():
    config = shapes.engine_config(setup := shapes.Setup(eagle=True), 0)
    caches, _ = shapes.cache_config(setup, config, 0)
    assert KVTierConnector.supports_lookahead_block_hashes(None)
    assert read_shape(config, caches).lookahead == 1
    if releases.IS_0_34:  # There, a setting or another connector can turn them off.
        config.num_hash_lookahead_tokens = 0
        with pytest.raises(SetupError, match=r"without lookahead block hashes on vLLM 0\.34"):
            read_shape(config, caches)


def test_a_model_that_reads_weights_unseen_on_0_34_is_refused_there():
    config = shapes.engine_config(setup := shapes.Setup(), 0)
    caches, _ = shapes.cache_config(setup, config, 0)
    refusal = pytest.raises(SetupError, match=r"Jina Embeddings 5 on vLLM 0\.34")
    with pytest.MonkeyPatch.context() as patch, refusal if releases.IS_0_34 else nullcontext():
        patch.setattr(type(config.model_config), "architectures", ["JinaEmbeddingsV5Model"])
        read_shape(config, caches)


def test_recurrent_state_is_refused_with_speculation_only_on_several_stages():
    for stages in (1, 2):
        setup = shapes.Setup(("full", "recurrent"), pp=stages, eagle=True)
        caches, _ = shapes.cache_config(setup, config := shapes.engine_config(setup, 0), 0)
        with pytest.raises(SetupError, match="recurrent") if stages > 1 else nullcontext():
            assert read_shape(config, caches).sparse


def test_every_reader_of_weight_files_is_watched():
    for module in (default_loader, runai_streamer_loader):
        source = inspect.getsource(module)
        assert not re.search(r"load_file\(|safe_open\(|torch\.load\(", source)
        for name in set(re.findall(r"(?<![.\w])([a-z]\w*_weights_iterator)\(", source)):
            assert "hf_weights_files" in inspect.signature(vars(module)[name]).parameters


def models_with(pattern):
    root, parts = Path(vllm.__file__).parent, ("model_executor/models", "models")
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
    known |= {"jina.py"} if releases.IS_0_34 else set()  # It is refused.
    assert models_with(readers) == known | {"flint/model.py", "flint/gguf_nvfp4.py"}
    assert models_with(r"weights_iterator\(self\.gguf_path,") == {"flint/model.py"}


def test_models_that_write_the_longest_length_into_their_config_are_known():
    writes = r"(?<!model_)(?<!scheduler_)(?<!cache_)config\.\w+ = [^\n]*max_model_len"
    assert models_with(writes) == {"minimax_m2.py"}


def test_every_adapter_is_read_by_the_method_that_is_hooked():
    source = inspect.getsource(worker_manager)
    assert source.count("def _load_adapter(") == 1
    hooked = inspect.getsource(worker_manager.WorkerLoRAManager._load_adapter)
    assert not re.search(r"from_local_checkpoint|from_lora_tensors", source.replace(hooked, ""))
    assert ("_lora_tensors" in hooked) == ("from_lora_tensors" in hooked)
    assert not hasattr(LoRARequest("a", 1, "b"), "_lora_tensors")


def test_another_vllm_is_refused_by_name(monkeypatch):
    _plugin.register()
    monkeypatch.setattr(metadata, "version", lambda _: "99.1.0")
    with pytest.raises(SetupError, match=r"0\.34 or 0\.35 is needed, but 99\.1\.0 is installed"):
        KVConnectorFactory.get_connector_class_by_name("KVTierConnector")
