"""Weights go by the files that vLLM's own loaders read. Here they read into no model."""

import logging
import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from vllm.config import KVTransferConfig, LoadConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import DefaultModelLoader, ShardedStateLoader
from vllm.models.flint.gguf_nvfp4 import find_gguf_file
from vllm.v1.worker.worker_base import WorkerBase

from kvtier.kv_connector import _plugin
from kvtier.kv_connector._vllm import loading
from kvtier.kv_connector._weights import digests
from kvtier.kv_connector._weights.digests import Digests, hub_name
from kvtier.tiering import SetupError
from kvtier.tiering._registry import parse_settings
from tests import models
from tests.connector.test_fingerprint import new_config
from tests.offline import connector

LASTING = parse_settings({"pool": "any"})


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "LEAST_REMEMBERED", 1000)
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", 0)


@pytest.fixture
def hashed(monkeypatch):
    names, read = [], digests._read
    monkeypatch.setattr(digests, "_read", lambda file: names.append(file.name) or read(file))
    return names


class Model(torch.nn.Linear):
    __module__ = "torch"  # Or this file would count as its source.
    loaded = None

    def __init__(self, **attributes):
        super().__init__(1, 1)
        vars(self).update(attributes)

    def load_weights(self, weights):
        self.loaded = dict(weights)


def worker_for(folder, load_format="auto", model=None, drafter=None):
    """`drafter` is a folder and a model."""
    config, model = new_config(), model or Model()
    config.load_config, config.model_config.model = LoadConfig(load_format), str(folder)

    def load_model(load_dummy_weights=False):
        loader = model_loader.get_model_loader(config.load_config)
        with set_current_vllm_config(config):
            for each in () if load_dummy_weights else parts:
                loader.load_weights(*each)
        worker.loaded = model.loaded

    parts = [(model, config.model_config)]
    if drafter:
        (draft := new_config().model_config).model = str(drafter[0])
        parts.append((drafter[1], draft))
        terms = {"draft_model_config": draft, "draft_load_config": None, "method": "eagle"}
        config.speculative_config = SimpleNamespace(**terms)

    worker = SimpleNamespace(vllm_config=config, load_model=load_model, get_model=lambda: model)
    worker.loaded, worker.parts, worker.get_draft_model = None, parts, lambda: drafter
    return worker


def load(worker, meanwhile=lambda: None, **options):
    loading.watch_loading(worker, LASTING)
    worker.load_model(**options)
    meanwhile()
    return loading.loaded_weights(worker.vllm_config, lasting=True).name


def name_of(*args, **options):
    return load(worker_for(*args, **options))


def test_shards_that_an_index_names_in_another_folder_count(tmp_path):
    folders = (models.in_subfolder(models.llama(tmp_path / str(n), seed=n % 2)) for n in range(3))
    first, other, copied = map(name_of, folders)
    assert first == copied != other


@pytest.mark.parametrize("where", ["subfolder", "another folder"])
def test_a_tower_that_the_model_loads_for_itself_counts(tmp_path, where):
    folder, model, names = models.llama(tmp_path / "model"), Model(), []
    tower = folder / "tower" if where == "subfolder" else tmp_path / "tower"
    terms = (str(folder), None, "tower") if where == "subfolder" else (str(tower), None)
    model.secondary_weights = [DefaultModelLoader.Source(*terms, prefix="tower.")]
    for seed in (1, 2, 1):
        models.llama(tower, seed)
        names.append(name_of(folder, model=model))
    assert names[0] == names[2] != names[1]


@pytest.mark.parametrize(
    ("file", "counts"),
    [
        ("hf_quant_config.json", True),
        ("preprocessor_config.json", True),
        ("modeling.py", True),
        ("mask_embedding.pt", True),
        ("audio_tokenizer/model.safetensors", True),
        ("optimizer.pt", False),
        ("pytorch_model.bin", False),
        ("README.md", False),
    ],
)
def test_only_what_vllm_reads_is_read(tmp_path, hashed, file, counts):
    before = name_of(folder := models.llama(tmp_path / "model"))
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text("{}")
    assert (name_of(folder) != before) == counts
    assert hashed == ["model.safetensors", *[os.path.basename(file)] * counts]


def test_the_source_of_a_model_from_outside_vllm_counts(tmp_path, monkeypatch):
    folder, source, names = models.llama(tmp_path / "model"), tmp_path / "plugin.py", []
    monkeypatch.setitem(sys.modules, "plugin", SimpleNamespace(__file__=str(source)))
    model = type("Model", (Model,), {"__module__": "plugin"})()
    for text in ("a = 1", "a = 2"):
        source.write_text(text)
        names.append(name_of(folder, model=model))
    assert names[0] != names[1]


def test_npcache_goes_by_the_arrays_that_it_prefers(tmp_path):
    names, worker = [], None
    for value in (1.0, 2.0):
        (folder := tmp_path / str(value)).mkdir()
        torch.save({"w": torch.tensor([value])}, folder / "model.bin")
        name_of(folder, "npcache")
        shutil.copy(tmp_path / "1.0" / "model.bin", tmp_path / "same.bin")
        shutil.copy(tmp_path / "same.bin", folder / "model.bin")
        names.append(load(worker := worker_for(folder, "npcache")))
    assert worker.loaded["w"].item() == 2.0 and names[0] != names[1]


def test_a_rank_of_a_sharded_checkpoint_reads_only_its_own_part(tmp_path, hashed, monkeypatch):
    weights = models.llama(tmp_path / "model") / "model.safetensors"
    for rank in range(2):
        shutil.copy(weights, tmp_path / f"rank-{rank}.safetensors")
    monkeypatch.setattr(ShardedStateLoader, "_render_default_pattern", lambda *_, **__: "rank-1*")
    worker = worker_for(tmp_path, "sharded_state")
    model = Model(state_dict=lambda: load_file(weights))
    loader = ShardedStateLoader(worker.vllm_config.load_config)
    worker.load_model = lambda: loader.load_weights(model, worker.vllm_config.model_config)
    load(worker)
    assert hashed == ["rank-1.safetensors"]


def test_hashing_overlaps_with_loading_and_is_logged(tmp_path, monkeypatch, caplog):
    worker, hashing = worker_for(models.llama(tmp_path / "model")), threading.Event()
    load_model, read = worker.load_model, digests._read
    monkeypatch.setattr(digests, "_read", lambda file: hashing.set() or read(file))
    worker.load_model = lambda: load_model() or hashing.wait(30) or pytest.fail("it had not begun")
    monkeypatch.setattr(loading.log, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, loading.log.name):
        name = load(worker)
    assert f"the weights are {name}: 1 files" in caplog.text and "and 0B before" in caplog.text


@pytest.mark.parametrize("change", ["overwritten", "link", "removed"])
def test_weights_that_change_during_start_up_stop_it(tmp_path, change):
    first, other = models.llama(tmp_path / "a"), models.llama(tmp_path / "b", seed=1)
    (link := tmp_path / "link").symlink_to(first)
    time.sleep(0.02)
    changes = {
        "overwritten": lambda: models.llama(first, seed=1),
        "link": lambda: link.unlink() or link.symlink_to(other),
        "removed": lambda: shutil.rmtree(first),
    }
    with pytest.raises(SetupError, match=r"model\.safetensors' changed during start-up"):
        load(worker_for(link), changes[change])


@pytest.mark.parametrize("when", ["before the load", "during it", "added", "removed"])
@pytest.mark.parametrize("name", ["mask_embedding.pt", "audio_tokenizer/a", "a.py", "../scales"])
def test_a_side_file_that_changes_during_start_up_stops_it(tmp_path, name, when):
    folder = models.llama(tmp_path / "model")
    (file := folder / name).parent.mkdir(exist_ok=True)
    if when != "added" or name == "../scales":
        file.write_text("old")
    worker = worker_for(folder)
    if name == "../scales":
        media = SimpleNamespace(mm_encoder_fp8_scale_path=str(file), mm_encoder_only=False)
        worker.vllm_config.model_config.multimodal_config = media
    change, load_model = (lambda: file.write_text("new")), worker.load_model
    time.sleep(0.02)
    if when == "before the load":
        change()
    else:
        worker.load_model = lambda: (file.unlink() if when == "removed" else change(), load_model())
    with pytest.raises(SetupError, match=f"{file.name}' changed during start-up"):
        load(worker)


def test_a_side_file_by_a_tower_is_watched_once_the_loader_shows_the_folder(tmp_path):
    (file := models.llama(tmp_path / "tower") / "mask_embedding.pt").write_text("old")
    model = Model(secondary_weights=[DefaultModelLoader.Source(str(file.parent), None)])
    model.load_weights = lambda weights: dict(weights) and file.write_text("newer") and None
    with pytest.raises(SetupError, match="changed during start-up"):
        name_of(models.llama(tmp_path / "model"), model=model)


def flint(folder, contents):
    """Like vLLM's, it never starts the loader's iterator."""
    folder.mkdir()
    (folder / "model.gguf").write_bytes(contents)
    return Model(gguf_path=find_gguf_file(str(folder)), load_weights=lambda _: None)


@pytest.mark.parametrize("drafts", [False, True])
def test_a_gguf_that_the_model_reads_for_itself_counts(tmp_path, drafts):
    drafter, names = (models.llama(tmp_path / "drafter"), Model()) if drafts else None, []
    for n in range(3):
        model = flint(tmp_path / str(n), bytes([n % 2]))
        names.append(name_of(tmp_path / str(n), model=model, drafter=drafter))
    assert names[0] == names[2] != names[1]


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("unseen_by", ["model", "worker"])
def test_one_models_files_do_not_stand_for_the_others(tmp_path, part, unseen_by):
    folders = [models.llama(tmp_path / name) for name in ("target", "drafter")]
    worker = worker_for(folders[0], drafter=(folders[1], Model()))
    if unseen_by == "model":
        worker.parts[part][0].load_weights = lambda _: None
    else:
        del worker.parts[part]
    with pytest.raises(SetupError, match=f"(?i)but (this )?{unseen_by} .* '{folders[part]}' "):
        load(worker)


def test_a_drafter_needs_no_files_if_it_has_no_weights_or_is_on_another_stage(tmp_path):
    folder, empty = models.llama(tmp_path / "model"), Model(load_weights=lambda _: None)
    empty.weight = empty.bias = None
    early = worker_for(folder, drafter=(tmp_path, Model()))
    early.get_draft_model, _ = lambda: None, early.parts.pop()
    assert name_of(folder, drafter=(tmp_path, empty)) == load(early) == name_of(folder)


class OwnLoader(DefaultModelLoader):
    pass


@pytest.mark.parametrize(
    ("section", "field", "value", "message"),
    [
        ("load_config", "load_format", "tensorizer", "--load-format tensorizer"),
        ("load_config", "load_format", "hf", "--load-format hf"),
        ("model_config", "model_weights", "s3://bucket/model", "'s3://bucket/model'"),
        ("cache_config", "prefix_caching_hash_algo", "xxhash", "set PYTHONHASHSEED"),
        ("cache_config", "use_replayssm", True, "ReplaySSM"),
        ("parallel_config", "prefill_context_parallel_size", 2, "prefill context parallelism"),
    ],
)
def test_a_refusal_comes_before_the_load(tmp_path, monkeypatch, section, field, value, message):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setitem(model_loader._LOAD_FORMAT_TO_MODEL_LOADER, "hf", OwnLoader)
    worker = worker_for(models.llama(tmp_path / "model"))
    setattr(getattr(worker.vllm_config, section), field, value)
    with pytest.raises(SetupError, match=message):
        load(worker)
    assert worker.loaded is None


def test_a_drafter_with_a_loader_of_its_own_is_refused_too(tmp_path):
    worker = worker_for(models.llama(tmp_path / "model"))
    worker.vllm_config.speculative_config = SimpleNamespace(
        draft_model_config=new_config().model_config, draft_load_config=LoadConfig("ipc_cache")
    )
    with pytest.raises(SetupError, match="--load-format ipc_cache"):
        load(worker)


def test_weights_that_were_loaded_unseen_are_refused(tmp_path, monkeypatch):
    model = models.llama(tmp_path / "model")
    (model / "modeling.py").touch()
    worker = worker_for(model)
    worker.load_model = lambda: None
    with pytest.raises(SetupError, match=r"this worker class loads .* unseen"):
        load(worker)
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    with pytest.raises(SetupError, match="add kvtier to VLLM_PLUGINS"):
        loading.require_plugin()


def test_a_lasting_tier_without_the_entry_point_is_refused_with_the_config(monkeypatch):
    monkeypatch.setattr(metadata, "entry_points", lambda **_: [])
    monkeypatch.setattr(loading, "_has_entry_point", loading._has_entry_point.__wrapped__)
    terms = {"kv_connector_module_path": "kvtier.kv_connector"}
    KVTransferConfig(**connector(), **terms).kv_cache_access()
    with pytest.raises(SetupError, match=r"entry point is not installed: install kvtier with pip"):
        KVTransferConfig(**connector(pool="any"), **terms).kv_cache_access()


def test_workers_are_hooked_once_though_another_registered_the_name(monkeypatch):
    monkeypatch.setitem(KVConnectorFactory._registry, _plugin.CONNECTOR_NAME, None)
    monkeypatch.setattr(_plugin, "_meet_workers", cache(_plugin._meet_workers.__wrapped__))
    monkeypatch.setattr(WorkerBase, "__init__", original := WorkerBase.__init__)
    _plugin.register()
    _plugin.register()
    assert WorkerBase.__init__.__wrapped__ is original


def test_weights_that_come_from_other_ranks_match_none(tmp_path):
    folder = models.llama(tmp_path / "model")
    assert len({load(worker_for(folder), load_dummy_weights=True) for _ in range(2)}) == 2


def test_a_host_tier_alone_hashes_nothing(tmp_path, hashed):
    loading.watch_loading(worker := worker_for(models.llama(tmp_path)), parse_settings({}))
    worker.load_model()
    assert worker.loaded and not hashed


def test_a_file_goes_by_its_commit_only_if_it_is_as_downloaded(tmp_path):
    snapshot = models.in_hub_cache(models.llama(tmp_path / "model"), tmp_path / "hub", "a" * 40)
    assert name_of(snapshot).startswith(f"commit {'a' * 40}")
    (file := snapshot / "model.safetensors").unlink()
    file.symlink_to(tmp_path / "model" / "model.safetensors")
    assert hub_name(file) is None and name_of(snapshot) == name_of(tmp_path / "model")


@pytest.mark.parametrize("how", ["cp", "cp -p", "cp, in a cache that was copied since"])
def test_a_blob_that_was_written_through_its_link_goes_by_its_content(tmp_path, monkeypatch, how):
    snapshot = models.in_hub_cache(models.llama(tmp_path / "model"), tmp_path / "hub", "a" * 40)
    other, file = models.llama(tmp_path / "other", seed=1), snapshot / "model.safetensors"
    os.utime(other / file.name, (1, 1))
    time.sleep(0.02)
    (shutil.copy2 if how == "cp -p" else shutil.copy)(other / file.name, file)
    if "copied" in how:
        link = file.lstat()
        os.utime(file, ns=(link.st_atime_ns, link.st_mtime_ns), follow_symlinks=False)
    assert file.is_symlink() and name_of(snapshot) == name_of(other)
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", 60)  # Not clearly later.
    assert hub_name(file)


def test_ranks_and_later_starts_read_a_file_once(tmp_path, hashed):
    (file := tmp_path / "weights").write_bytes(os.urandom(1 << 20))
    with ThreadPoolExecutor(8) as ranks:
        found = set(ranks.map(lambda n: Digests(tmp_path / "known", n).of(file).value, range(8)))
    assert len(found) == 1 and hashed == ["weights"]
    assert (tmp_path / "known").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("entry", [b"", b"[", b"null", b"\xff", b'[1, "00"]'])
def test_a_damaged_entry_is_worked_out_again(tmp_path, entry):
    (file := tmp_path / "weights").write_bytes(os.urandom(2000))
    right = (known := Digests(tmp_path / "known", 0)).of(file)
    next((tmp_path / "known").iterdir()).write_bytes(entry)
    assert known.of(file) == right and known.of(file) == (right.value, 0)
    assert Digests(file / "no folder", 0).of(file) == right


@pytest.mark.parametrize("times", ["restored", "made up", "within one tick"])
def test_other_contents_never_get_a_remembered_digest(tmp_path, monkeypatch, times):
    (file := tmp_path / "weights").write_bytes(os.urandom(2000))
    stat = file.stat()
    if times != "restored":
        monkeypatch.setattr(digests, "_SETTLED_SECONDS", 60)
        version = digests.Version(1, 2000, 0, 10**9 if times == "made up" else time.time_ns() | 1)
        monkeypatch.setattr(digests.Version, "of", lambda _: version)
    first = Digests(tmp_path / "known", started=1).of(file)
    time.sleep(0.02)
    file.write_bytes(os.urandom(2000))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert Digests(tmp_path / "known", started=2).of(file).value != first.value
