"""A finished request is freed without the garbage collector.

A request holds its tokens and media. In a reference cycle it would stay until a full collection,
which is rare, and which stops the engine's thread for as long as it takes to free them all.
"""

import gc
import weakref

import pytest

from .moves import DISK, HIT, job, only_on_disk
from .shapes import SHAPES
from .test_remote import PLAIN, only_in_the_bucket


@pytest.fixture(autouse=True)
def _no_collections():
    gc.disable()
    yield
    gc.enable()


def submit(rig, jobs):
    return [weakref.ref(rig.scheduler.requests[rig.submit(each).name]) for each in jobs]


def still_alive(rig, requests):
    """Later requests push these out of what vLLM and the rig keep of the last steps."""
    rig.drain()
    rig.run(*(job(number, 20) for number in range(90, 93)))
    rig.settle()
    rig.world.pass_time(1)
    return [request().request_id for request in requests if request()]


@pytest.mark.parametrize("shape", ["full", "window and full", "recurrent, finer hashes"])
def test_after_a_miss_or_a_preemption(start, shape):
    rig = start(SHAPES[shape].but(whole_prompt_must_fit=False, most_requests=8))
    requests = submit(rig, [job(number, 60, outputs=150) for number in range(12)])
    assert still_alive(rig, requests) == []
    assert rig.counts["preemptions"]


STORES = {"disk": (DISK, only_on_disk), "remote": (PLAIN, only_in_the_bucket)}


@pytest.mark.parametrize("tier", STORES)
def test_after_a_hit(start, tier):
    setup, store = STORES[tier]
    rig = store(start(setup), job())
    assert still_alive(rig, submit(rig, [job()])) == []
    assert rig.totals[f"hit_tokens:{tier}"] == HIT


@pytest.mark.parametrize("steps", range(4))
@pytest.mark.parametrize("tier", STORES)
def test_after_an_abort(start, tier, steps):
    setup, store = STORES[tier]
    rig = store(start(setup), job())
    each = job(outputs=50)
    requests = submit(rig, [each])
    for _ in range(steps):
        rig.step()
    rig.abort(each)
    assert still_alive(rig, requests) == []
