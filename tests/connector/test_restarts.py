"""Real engines on one disk tier, one after another: only the same weights hit."""

import contextlib
import json
import sys

import pytest

from kvtier.kv_connector import wait_until_stored
from tests import hub, models
from tests.connector.test_shapes import PROMPT, tiers
from tests.forked import Forker
from tests.offline import Offline, connector
from tests.releases import only_on_0_35
from tests.stores import shards_in

pytestmark = pytest.mark.slow

WARM = {"disk": 192}


def serve(model, folder, options, adapter=None):
    """For the model and any adapter: the sources of a first answer, that answer, and a repeat's."""
    from vllm.lora.request import LoRARequest

    engine = Offline(model, tiers(folder), enable_lora=bool(adapter), **options)
    results = []
    for lora in (None, LoRARequest("a", 1, adapter)) if adapter else (None,):
        first, served = engine.ask(PROMPT, lora=lora)
        results.append({"served": served, "first": first, "hit": engine.ask(PROMPT, lora=lora)[0]})
    assert wait_until_stored(engine.llm)
    return results


@pytest.fixture(scope="module")
def released_engine(released):
    with contextlib.closing(Forker.of_release(released)) as forker:
        yield forker


@pytest.mark.every_release
@only_on_0_35()
def test_a_released_store_stays_warm_and_is_recognised_once(forked, released_engine, tmp_path):
    model = models.llama(tmp_path / "model")
    (model / "optimizer.pt").write_text("Only the release reads it.")
    terms = model, tmp_path, {}, models.lora(tmp_path / "adapter", model)
    right, adapters = [each["hit"] for each in released_engine(serve, *terms)]
    assert "the weights are" not in released_engine.log
    folders = shards_in(tmp_path / "kv")
    for recognised in (True, False):
        plain, adapted = forked(serve, *terms)
        assert (plain["served"], plain["first"]) == (WARM, right)
        # That release could store an adapter's KV under another's name, so it is computed anew.
        assert (adapted["served"], adapted["hit"]) == ({} if recognised else WARM, adapters)
        assert ("written by an earlier release" in forked.log) == recognised
        assert shards_in(tmp_path / "kv") == folders
        (model / "optimizer.pt").write_text("It would make the released fingerprint another.")


LONG = models.prompt(530)


def serve_from(model, settings, adapter):
    """Each request's answer, and the tokens that kvtier's lasting tiers gave it."""
    from vllm.lora.request import LoRARequest

    transfer = connector(host_size="16MiB", **settings)
    options = {"max_model_len": 600, "num_gpu_blocks_override": 200, "enable_lora": bool(adapter)}
    engine = Offline(model, transfer, **options)
    # The last release runs this too, and tests.inside does not fit it.
    manager = engine.llm.llm_engine.engine_core.engine_core.scheduler.connector._scheduler.manager
    asks = [{}, {"salt": "tenant"}]
    if adapter:
        asks.append({"lora": LoRARequest("a", 1, adapter)})
    results = []
    for ask in asks:
        before = manager.totals()
        first, _ = engine.ask(LONG, **ask)
        moved = manager.totals() - before
        served = [moved["hit_tokens:disk"], moved["hit_tokens:remote"]]
        results.append({"served": served, "first": first, "hit": engine.ask(LONG, **ask)[0]})
    assert wait_until_stored(engine.llm)
    return results


@pytest.mark.every_release
@only_on_0_35()
@pytest.mark.parametrize(("build", "in_bucket"), [(models.llama, 512), (models.lfm2, 528)])
def test_all_that_the_last_release_stored_hits(forked, second_release, tmp_path, build, in_bucket):
    model = build(tmp_path / "model")
    adapter = str(models.lora(tmp_path / "adapter", model)) if build is models.llama else None
    (tmp_path / "bucket").mkdir()
    disk = {"disk_path": f"{tmp_path}/kv", "disk_size": "64MiB", "flush": "thread"}
    bucket = {"remote_url": f"file://{tmp_path}/bucket", "remote_size": "64MiB"}
    allowed = {"allow_unencrypted": ["remote"]}
    if build is models.lfm2:
        (tmp_path / "key").write_text("5a" * 32)
        bucket["remote_key_file"], allowed = f"{tmp_path}/key", {}
    with contextlib.closing(Forker.of_release(second_release)) as released_engine:
        written = released_engine(serve_from, model, disk | bucket, adapter)
        assert released_engine(where_is_kvtier).startswith(str(second_release))
    for settings, served in ((disk, [528, 0]), (bucket | allowed, [0, in_bucket])):
        for ours, theirs in zip(forked(serve_from, model, settings, adapter), written, strict=True):
            assert ours["served"] == served
            assert ours["first"] == theirs["hit"] or (served[1] == 512 and is_close(ours, theirs))


def where_is_kvtier():
    return sys.modules[wait_until_stored.__module__].__file__


def is_close(ours, theirs):
    """A shorter hit computes the rest in other batches, which changes the last bits."""
    flat = (
        [value for step in answer for value in step] for answer in (ours["first"], theirs["hit"])
    )
    return next(flat) == pytest.approx(next(flat), abs=1e-3)


@pytest.mark.every_release
@only_on_0_35()
def test_other_weights_in_a_subfolder_start_cold(forked, released_engine, tmp_path):
    first, other = (models.in_subfolder(models.llama(tmp_path / str(n), n)) for n in range(2))
    released_engine(serve, other, tmp_path, {})  # Its fingerprint was the same for both.
    ((one,), (two,)) = (forked(serve, model, tmp_path, {}) for model in (first, other))
    assert one["served"] == two["served"] == {} and one["first"] != two["first"]
    assert "other data there differs in 'weights'" in forked.log


@pytest.mark.soak
def test_a_hub_model_goes_by_the_commit_that_vllm_pinned(tmp_path):
    old, new = "a" * 40, "b" * 40
    commits = {commit: models.llama(tmp_path / commit, n) for n, commit in enumerate((old, new))}
    for model in commits.values():
        config = json.loads((model / "config.json").read_text())
        # As in FP8 checkpoints, which the CPU host cannot run.
        config["was_quantized"] = {"activation_scheme": "dynamic"}
        (model / "config.json").write_text(json.dumps(config))
    with hub.serving(commits) as remote:
        env = {"HF_ENDPOINT": remote.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        with contextlib.closing(Forker(**env, NO_PROXY="*", no_proxy="*")) as forked:

            def start(main, pushed=None, **options):
                remote.main, remote.pushed = main, pushed
                options["download_dir"] = tmp_path / "downloads"
                return forked(serve, "some/model", tmp_path, options)[0]

            first = start(old, pushed=new)
            assert remote.main == new and f"the weights are commit {old}" in forked.log
            moved = start(new)
            assert moved["served"] == {} and moved["first"] != first["first"]
            back = start(old, max_model_len=512)
            assert (back["served"], back["first"]) == (WARM, first["hit"])
