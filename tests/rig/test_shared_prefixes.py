"""With room enough, kvtier gives no fewer cached whole blocks than an unbounded device would."""

import random

import pytest

from .jobs import Job
from .moves import job, only_on_disk, push_out, served
from .shapes import SHAPES, SMALL_SHAPES

DOCUMENT = job(length=128).prompt


def questions():
    return [Job(DOCUMENT + job(number, 70).prompt) for number in range(1, 6)]


def branches(seed):
    """Each repeats, continues or leaves an earlier one."""
    chance, jobs = random.Random(seed), [job(seed, 150)]
    for _ in range(11):
        earlier = chance.choice(jobs)
        whole = earlier.tokens[: len(earlier.prompt) + earlier.outputs]
        kept = chance.choice((whole, earlier.prompt, whole[:70], whole[:140]))
        prompt = (kept + list(chance.randbytes(chance.choice((0, 9, 40)))))[:220]
        jobs.append(Job(prompt, outputs=chance.choice((1, 20))))
    return jobs


def one_by_one(rig, jobs, between):
    for each in jobs:
        served(rig, each)
        between(rig)
    alignment = rig.cache.engine.shape.alignment
    return [each.cached // alignment * alignment for each in jobs]


def evict(rig):
    push_out(rig, "gpu")


@pytest.mark.parametrize("shape", ["window and full", "recurrent and full", "two block sizes"])
@pytest.mark.parametrize("tier", ["cpu", "disk"])
def test_a_document_with_different_questions_hits_from_the_third(start, shape, tier):
    rig = start(SHAPES[shape].but(host_blocks=256, disk_blocks=400 * (tier == "disk")))
    cached = one_by_one(rig, questions(), evict if tier == "cpu" else only_on_disk)
    assert cached == [0, 0, 128, 128, 128]
    assert (rig.counts + rig.totals)[f"hit_tokens:{tier}"] == 3 * 128


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SMALL_SHAPES)))
def test_eviction_costs_no_hit(start, seed, shape):
    setup = SHAPES[shape].but(asynchronous=bool(seed % 2))
    unbounded = start(setup.but(device_blocks=600, host_blocks=0), audit_every=0)
    expected = one_by_one(unbounded, branches(seed), lambda _: None)
    rig = start(setup.but(host_blocks=600), audit_every=1000)
    cached = one_by_one(rig, branches(seed), evict)
    assert any(expected) and all(map(int.__ge__, cached, expected)), (cached, expected)
    assert rig.totals["hit_tokens:cpu"] == sum(cached)
