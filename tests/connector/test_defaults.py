"""Real engines that share a store: nobody takes another's cache, or gets KV that is not theirs."""

import os
import time

import pytest

from kvtier.kv_connector import wait_until_stored
from tests import models
from tests.connector.test_shapes import tiers
from tests.inside import Inside
from tests.offline import Offline
from tests.stores import du

pytestmark = pytest.mark.slow
SIZES = {"max_model_len": 600, "num_gpu_blocks_override": 100}


def serve(model, folder, settings, seeds, salt, priority=None, variables=None):
    """Each prompt's first token, and the tokens that the disk and the bucket gave in all."""
    os.environ.update(variables or {})
    engine = Offline(model, tiers(folder, **settings), **SIZES)
    answers, params = [], {"priority": priority} if priority else None
    for seed in seeds:
        answer, _ = engine.ask(models.prompt(270, seed), max_tokens=1, salt=salt, params=params)
        answers.append(answer[0][0])
        wait_until_stored(engine.llm)  # A full tier refuses some.
    totals = Inside.of(engine.llm).stats.totals
    return answers, totals["hit_tokens:disk"], totals["hit_tokens:remote"]


@pytest.mark.soak
def test_a_client_that_has_left_does_not_keep_the_disk(forked, tmp_path):
    terms = models.llama(tmp_path / "model"), tmp_path, {"disk_size": "2MiB"}
    forked(serve, *terms, list(range(10, 19)), "flood", 100)
    computed, _, _ = forked(serve, *terms, [0, 1], "other")
    assert forked(serve, *terms, [0, 1], "other") == [computed, 512, 0]
    simulated = {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}
    assert forked(serve, *terms, [0], "other", None, simulated)[1:] == [0, 0]


def test_a_tenant_keeps_its_share_of_a_full_disk_until_its_blocks_are_too_old(forked, tmp_path):
    settings = {"disk_size": "2MiB", "tenant_share": 0.5, "priority_share": 1}
    terms = models.llama(tmp_path / "model"), tmp_path
    forked(serve, *terms, settings, list(range(10, 19)), "flood", 100)
    computed, _, _ = forked(serve, *terms, settings, [0, 1], "other")
    stored_at = time.time()
    assert forked(serve, *terms, settings, [0, 1], "other") == [computed, 512, 0]
    assert 1 << 20 < du(tmp_path / "kv") <= 2 << 20
    aged = settings | {"max_age_s": max(time.time() - stored_at - 1, 1)}
    assert forked(serve, *terms, aged, [0, 1], "other") == [computed, 0, 0]


@pytest.mark.soak
def test_another_models_small_size_leaves_the_bucket_alone(forked, tmp_path):
    model, other = (models.llama(tmp_path / str(seed), seed) for seed in range(2))
    (tmp_path / "bucket").mkdir()
    bucket = {"remote_url": f"file://{tmp_path}/bucket", "allow_unencrypted": ["remote"]}
    bucket |= {"disk_path": None, "disk_size": None}
    large, small = (bucket | {"remote_size": size} for size in ("64MiB", "1MiB"))
    seeds = list(range(6))
    computed, _, _ = forked(serve, model, tmp_path, large, seeds, None)
    forked(serve, other, tmp_path, small, [9], None)
    assert forked(serve, model, tmp_path, large, seeds, None) == [computed, 0, 6 * 256]
