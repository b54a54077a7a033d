"""Real engines on one disk tier, one after another: only the same weights hit."""

import contextlib
import json
import os

import pytest

from kvtier.kv_connector import wait_until_stored
from tests import hub, models
from tests.connector.test_shapes import PROMPT, tiers
from tests.forked import Forker
from tests.offline import Offline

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
    with contextlib.closing(Forker(PYTHONPATH=str(released))) as forker:
        yield forker


def test_a_released_store_stays_warm_and_is_recognised_once(forked, released_engine, tmp_path):
    model = models.llama(tmp_path / "model")
    (model / "optimizer.pt").write_text("Only the release reads it.")
    terms = model, tmp_path, {}, models.lora(tmp_path / "adapter", model)
    right = [each["hit"] for each in released_engine(serve, *terms)]
    assert "the weights are" not in released_engine.log
    folders = os.listdir(tmp_path / "kv")
    for recognised in (True, False):
        results = forked(serve, *terms)
        assert [(each["served"], each["first"]) for each in results] == [(WARM, r) for r in right]
        assert ("written by an earlier release" in forked.log) == recognised
        assert os.listdir(tmp_path / "kv") == folders
        (model / "optimizer.pt").write_text("It would make the released fingerprint another.")


def test_other_weights_in_a_subfolder_start_cold(forked, released_engine, tmp_path):
    first, other = (models.in_subfolder(models.llama(tmp_path / str(n), n)) for n in range(2))
    released_engine(serve, other, tmp_path, {})  # Its fingerprint was the same for both.
    ((one,), (two,)) = (forked(serve, model, tmp_path, {}) for model in (first, other))
    assert one["served"] == two["served"] == {} and one["first"] != two["first"]
    assert "other data there differs in 'weights'" in forked.log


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
