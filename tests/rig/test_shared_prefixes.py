"""With room enough, kvtier gives no fewer cached tokens than an unbounded device would."""

import random

import pytest

from .jobs import CAT, Job
from .moves import job, only_on_disk, push_out, served
from .shapes import SHAPES, SMALL_SHAPES
from .traffic import Traffic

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
    return [each.cached for each in jobs]


def evict(rig):
    push_out(rig, "gpu")


def units_of(setup):
    """vLLM takes a finer unit only with several groups, and no window beside recurrent state."""
    has_state = any("recurrent" in kind for kind in setup.groups)
    has_window = any("window" in kind for kind in setup.groups)
    if has_state and not has_window:
        return (2, 8) if setup.match_unit else (None, 2, 8)
    return (None, 8) if setup == SHAPES["window and full"] else (None,)


UNITS = [(name, unit) for name in SMALL_SHAPES for unit in units_of(SHAPES[name])]


@pytest.mark.parametrize("shape", ["window and full", "recurrent and full", "two block sizes"])
@pytest.mark.parametrize("tier", ["cpu", "disk"])
def test_a_document_with_different_questions_hits_from_the_third(start, shape, tier):
    rig = start(SHAPES[shape].but(host_blocks=256, disk_blocks=400 * (tier == "disk")))
    cached = one_by_one(rig, questions(), evict if tier == "cpu" else only_on_disk)
    assert cached == [0, 0, 128, 128, 128]
    assert (rig.counts + rig.totals)[f"hit_tokens:{tier}"] == 3 * 128


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "unit"), UNITS)
def test_eviction_costs_no_hit(start, shape, unit):
    seed = UNITS.index((shape, unit))
    setup = SHAPES[shape].but(asynchronous=bool(seed % 2), match_unit=unit)
    unbounded = start(setup.but(device_blocks=600, host_blocks=0), audit_every=0)
    expected = one_by_one(unbounded, branches(seed), lambda _: None)
    rig = start(setup.but(host_blocks=600), audit_every=1000)
    cached = one_by_one(rig, branches(seed), evict)
    assert any(expected) and all(map(int.__ge__, cached, expected)), (cached, expected)
    assert rig.totals["hit_tokens:cpu"] == sum(cached)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "unit"), UNITS)
def test_the_disk_alone_gives_no_less(start, shape, unit):
    chance = random.Random(f"{shape} {unit}")
    setup = SHAPES[shape].but(
        match_unit=unit, asynchronous=chance.random() < 0.5, step_tokens=chance.choice((64, 256))
    )
    traffic = Traffic(chance, 200)
    history = [traffic.job() for _ in range(20)]
    # An image that its client has named never reaches the disk.
    lasting = [j for j in history if not j.image or j.image.identifier == CAT]

    def jobs():
        return [Job(j.prompt, j.outputs, j.sampling, salt=j.salt, image=j.image) for j in lasting]

    def empty_memory(rig):
        assert rig.reset()
        rig.cache.forget()

    unbounded = start(setup.but(device_blocks=2000, host_blocks=0), audit_every=0)
    expected = one_by_one(unbounded, jobs(), lambda _: None)
    rig = start(setup.but(disk_blocks=2000, host_blocks=64), audit_every=20)
    rig.wait_for_disk()
    cached = one_by_one(rig, jobs(), empty_memory)
    assert any(expected) and all(map(int.__ge__, cached, expected)), (cached, expected)
    assert rig.totals["hit_tokens:disk"] == sum(cached)
