"""Which engine gets a store of the first release. The released code names the stores."""

import hashlib
import importlib
import logging
import os
import shutil
import sys
import time
from contextlib import ExitStack
from types import ModuleType

import pytest
from vllm.platforms import current_platform

from kvtier.kv_connector._vllm import loading
from kvtier.kv_connector._vllm.legacy_store import store_name
from kvtier.tiering._disk.budget import DiskBudget
from kvtier.tiering._disk.folders import markers
from kvtier.tiering._disk.shard import Shard, ShardPlan
from kvtier.tiering._scheduler.engine import identify
from tests import models
from tests.connector.test_fingerprint import facts
from tests.connector.test_weights import LASTING, _own_cache, flint, hashed, worker_for  # noqa: F401
from tests.operations.support import SLOT_BYTES, SLOTS, Writer
from tests.releases import only_on_0_35
from tests.rig import shapes

pytestmark = [pytest.mark.every_release, only_on_0_35()]


@pytest.fixture(scope="module")
def old(released):
    (package := ModuleType("released_kvtier")).__path__ = [str(released / "kvtier")]
    sys.modules[package.__name__] = package
    return importlib.import_module("released_kvtier.kv_connector._adapter.facts")


def stores_of(old, worker):
    """The markers that the release would leave."""
    caches, _ = shapes.cache_config(shapes.Setup(), config := worker.vllm_config, 0)
    stages = {"0": old.worker_facts(config, caches)}
    identity = identify("m", old.engine_facts(config, lasting=True) | {"stages": stages})
    return {identity.fingerprint: [identity._asdict()]}


def start(worker, stores, **options):
    """The engine's identity, with the name of its store."""
    loading.watch_loading(worker, LASTING)
    worker.load_model()
    weights = loading.loaded_weights(config := worker.vllm_config, lasting=True)
    engine, stage = facts(config, shapes.Setup(**options))
    identity = identify("m", engine | {"weights": weights.name, "stages": {"0": stage}})
    return identity._replace(store=store_name(config, identity, [weights], stores))


@pytest.mark.parametrize("kind", ["GGUF", "MiniMax", "bf16 on MI300"])
def test_a_store_whose_fingerprint_was_right_is_kept(old, tmp_path, monkeypatch, kind):
    model = flint(tmp_path / "m", b"a") if kind == "GGUF" else None
    worker = worker_for(tmp_path / "m" if model else models.llama(tmp_path / "m"), model=model)
    if kind == "MiniMax":
        settings = worker.vllm_config.model_config.hf_config
        settings.architectures, settings.max_model_len = ["MiniMaxM2ForCausalLM"], 100
    monkeypatch.setattr(current_platform, "is_fp8_fnuz", lambda: "MI300" in kind)
    assert start(worker, stores := stores_of(old, worker)).store in stores


def test_recognising_reads_each_file_once_and_says_so(old, tmp_path, monkeypatch, hashed, caplog):  # noqa: F811
    (file := models.llama(tmp_path / "m") / "optimizer.pt").write_bytes(bytes(2048))
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(file / "cannot be made"))
    monkeypatch.setattr(loading.log, "handlers", [caplog.handler])
    stores = stores_of(old, worker := worker_for(file.parent))
    with caplog.at_level(logging.INFO, loading.log.name):
        assert start(worker, stores).store in stores
    assert hashed == ["model.safetensors", "optimizer.pt"] and "hashing 2" in caplog.text


@pytest.mark.parametrize("since", ["nothing", "copied", "overwritten"])
def test_a_store_of_a_commit_is_kept_if_the_blobs_are_the_hubs(old, tmp_path, since):
    (model := models.llama(tmp_path / "m")).joinpath("code.py").write_text("a = 1")
    snapshot = models.in_hub_cache(model, tmp_path / "hub", "a" * 40)
    names = {
        "model.safetensors": hashlib.sha256((model / "model.safetensors").read_bytes()),
        "code.py": hashlib.sha1(b"blob 5\0a = 1"),
    }
    for name, digest in names.items():
        blob = (link := snapshot / name).resolve()
        blob = blob.rename(blob.with_name(digest.hexdigest()))
        link.unlink()
        link.symlink_to(os.path.relpath(blob, snapshot))
    stores = stores_of(old, worker_for(snapshot))
    time.sleep(0.02)
    if since == "overwritten":
        models.llama(model, seed=1)
    for name in () if since == "nothing" else names:
        shutil.copy(model / name, snapshot / name)
    identity = start(worker_for(snapshot), stores)
    assert identity.facts["weights"].startswith("commit") == (since == "nothing")
    assert (identity.store in stores) == (since != "overwritten")


@pytest.fixture
def rivals(old, tmp_path):
    """Two engines that the release could not tell apart, and its name for both."""
    folder = models.llama(tmp_path / "m")
    stores = stores_of(old, worker_for(folder))

    def restart(stores):
        return [start(worker_for(folder), stores, kernel_block=size) for size in (4, 8)]

    first, second = restart(stores)
    assert first.store == second.store in stores and first.fingerprint != second.fingerprint
    return first, second, restart


def shard_of(root, name, fingerprint, cleanup):
    notes = {"fingerprint": fingerprint, "facts": {}, "slot_bytes": SLOT_BYTES, "width": 16}
    budget = DiskBudget(1 << 30, SLOTS, SLOTS, SLOT_BYTES, 0)
    cleanup.callback((shard := Shard(ShardPlan([str(root)], name, 0, notes, budget))).release)
    return shard


def test_engines_that_adopted_a_store_together_each_keep_their_shard(rivals, tmp_path):
    *engines, restart = rivals
    for number, identity in enumerate(engines):
        with ExitStack() as cleanup:
            shard = shard_of(tmp_path / "kv", identity.store, identity.fingerprint, cleanup)
            assert next(n for n in range(2) if shard.claim(n, 0, False)) == number
    assert restart(markers([tmp_path / "kv"])) == engines


def test_a_shard_is_read_only_by_those_that_could_have_written_it(tmp_path):
    (released := Writer(tmp_path)).close()
    with ExitStack() as cleanup:
        one, other = (shard_of(tmp_path, released.fingerprint, n, cleanup) for n in ("1", "2"))

        def records(shard):
            shard.view(0, 0)
            return shard.scan().records

        assert records(other) == 10
        assert not one.claim(0, 0, False)  # The reader would see what it wrote.
        other.release()
        assert one.claim(0, 0, False)
        assert (records(one), records(other)) == (10, 0)
        one.release()
        assert not other.claim(0, 0, True) and records(one) == 10
