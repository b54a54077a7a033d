"""Stored blocks are tied to all that makes their bytes, and to nothing else."""

import copy
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import ResolvedRevision, constants

from kvtier.kv_connector._adapter import worker_hooks
from kvtier.kv_connector._adapter.facts import engine_facts
from kvtier.kv_connector._weights import Adapters, digest_weights, hub_commit
from kvtier.tiering import SetupError
from tests import models
from tests.rig import shapes


def config_for(folder):
    config = shapes.engine_config(shapes.Setup(), 0)
    config.load_config.load_format, config.model_config.model = "auto", str(folder)
    config.model_config.hf_config = copy.deepcopy(config.model_config.hf_config)
    config.instance_id = str(time.time_ns() + 10**9)
    return config


@pytest.mark.parametrize(
    ("section", "field", "value"),
    [
        ("model_config", "quantization", "fp8"),
        ("model_config", "code_revision", "other"),
        ("model_config", "model_class_overrides", {"A": "b:C"}),
        ("hf_config", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("cache_config", "cache_dtype", "fp8"),
        ("cache_config", "prefix_caching_hash_algo", "sha256_cbor"),
        ("load_config", "load_format", "pt"),
        ("parallel_config", "tensor_parallel_size", 2),
    ],
)
def test_what_changes_the_bytes_changes_the_facts(tmp_path, section, field, value):
    config = config_for(models.llama(tmp_path / "a"))
    before = engine_facts(config, lasting=True)
    assert before == engine_facts(config_for(models.llama(tmp_path / "b")), lasting=True)
    setattr(
        getattr(config.model_config if section == "hf_config" else config, section), field, value
    )
    assert engine_facts(config, lasting=True) != before


@pytest.mark.parametrize(
    ("section", "field", "value", "message"),
    [
        ("load_config", "load_format", "tensorizer", "--load-format tensorizer"),
        ("model_config", "model_weights", "s3://bucket/model", "neither a hub model nor a folder"),
        ("cache_config", "prefix_caching_hash_algo", "xxhash", "set PYTHONHASHSEED"),
        ("", "instance_id", str(10**18), "changed during start-up"),
    ],
)
def test_blocks_that_cannot_be_tied_do_not_last(
    tmp_path, monkeypatch, section, field, value, message
):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    config = config_for(models.llama(tmp_path))
    setattr(getattr(config, section, config), field, value)
    assert engine_facts(config, lasting=False)["model"]["weights"] == "not read"
    with pytest.raises(SetupError, match=message):
        engine_facts(config, lasting=True)


def weights_fact(config):
    return engine_facts(config, lasting=True)["model"]["weights"]


def test_shards_that_an_index_names_in_another_folder_count(tmp_path):
    folders = (models.in_subfolder(models.llama(tmp_path / str(n), seed=n % 2)) for n in range(3))
    first, other, copied = (weights_fact(config_for(folder)) for folder in folders)
    assert first == copied != other


def test_the_released_digest_of_a_flat_folder_stays(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "a.safetensors"}}')
    (tmp_path / "a.safetensors").write_text("weights")
    (tmp_path / "original").mkdir()
    (tmp_path / "original" / "consolidated.pth").write_text("not read")
    assert digest_weights(tmp_path).hex() == "e38b6e1c89889db30745bd76b3fbee85"


@pytest.mark.parametrize("download_dir", [False, True])
def test_a_hub_model_goes_by_the_commit_that_vllm_pinned(tmp_path, monkeypatch, download_dir):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default"))
    repository = tmp_path / ("chosen" if download_dir else "default") / "models--some--model"
    for commit in "ab":
        (snapshot := repository / "snapshots" / (commit * 40)).mkdir(parents=True)
        (repository / commit).write_text(commit)
        (snapshot / "model.safetensors").symlink_to(repository / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("b" * 40)  # It moved while the weights were loading.
    config = config_for("some/model")
    config.model_config.revision = ResolvedRevision("a" * 40)
    config.load_config.download_dir = str(repository.parent) if download_dir else None
    assert weights_fact(config) == f"commit {'a' * 40}"


@pytest.mark.parametrize(
    "how", ["another path", "the same path", "tensors", "an id that has other weights"]
)
def test_an_adapter_whose_weights_were_replaced_is_distrusted(tmp_path, how):
    first, second, bystander = (str(models.lora(tmp_path / n, "base", seed=1)) for n in "abc")
    adapters = Adapters(engine_started=time.time() + 1)
    adapters.loaded(1, first, True)
    adapters.loaded(2, bystander, True)
    assert adapters.computed_with(1, first) and adapters.digest(first)
    if how == "the same path":
        time.sleep(0.02)
        models.lora(first, "base", seed=2)
    if how == "an id that has other weights":
        assert not adapters.computed_with(2, first)
    else:
        adapters.loaded(1, second if how == "another path" else first, how != "tensors")
    assert not adapters.computed_with(1, first) and adapters.digest(first) is None
    assert adapters.computed_with(2, bystander) and adapters.digest(second)


def test_a_snapshot_goes_by_its_commit_only_if_it_is_as_downloaded(tmp_path):
    (snapshot := tmp_path / "snapshots" / ("a" * 40)).mkdir(parents=True)
    assert hub_commit(snapshot) is None
    (tmp_path / "blob").write_text("weights")
    (snapshot / "model.safetensors").symlink_to(tmp_path / "blob")
    assert hub_commit(snapshot) == "a" * 40
    (snapshot / "mine.safetensors").write_text("other weights")
    assert hub_commit(snapshot) is None


@pytest.mark.parametrize("swap", ["folder", "link"])
def test_an_adapter_swapped_after_the_start_is_not_named_by_its_files(tmp_path, swap):
    """The engine may have loaded what was there before."""
    for name in ("kept", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_model.safetensors").write_text(name)
    time.sleep(0.05)
    adapters = Adapters(engine_started=time.time())
    time.sleep(0.05)
    path = tmp_path / "swapped"
    (tmp_path / "new").rename(path) if swap == "folder" else path.symlink_to(tmp_path / "new")
    assert adapters.digest(str(tmp_path / "kept")) == digest_weights(tmp_path / "kept")
    assert adapters.digest(str(path)) not in (None, digest_weights(path))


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
