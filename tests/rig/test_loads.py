"""Loads on a busy device, where each wait takes simulated time."""

import pytest

from .moves import (
    DISK,
    HIT,
    hits,
    job,
    only_on_disk,
    pace,
    push_out,
    served,
    start_load,
    step_until,
)
from .shapes import Setup

LONG = 4096
BUSY = Setup(asynchronous=True, blocking=True, most_requests=64, step_tokens=256)


def test_a_disk_load_keeps_its_rate_while_every_step_starts_another_load(start):
    setup = BUSY.but(longest=LONG + 16, device_blocks=800, host_blocks=64, disk_blocks=400)
    rig = start(setup.but(checkpoint_every=None), audit_every=0, paces=(0.0001,))
    shorts = range(1, 41)
    only_on_disk(rig, job(0, LONG + 1), *(job(number, 17) for number in shorts))

    def seconds(busy):
        rig.restart()
        rig.wait_for_disk()
        served(rig, *(job(number, 17) for number in shorts))
        rig.cache.copy_device_to_host()  # So that the short prompts are host hits.
        rig.world.pass_time(1)
        assert rig.reset()
        pace(rig, read=0.05)
        decoding = rig.submit(job(99, 5, outputs=200))
        step_until(rig, lambda: decoding.answer)
        long, others = start_load(rig, job(0, LONG + 1), slow=None), iter(shorts)
        progress, before = rig.workers[0].loader._active[long.name].progress, rig.totals["hits:cpu"]
        steps = rig.counts["forward passes"]
        while not progress.outcome:
            if busy:
                rig.submit(job(next(others), 17))
            rig.step()
        ended = rig.world.now
        steps = rig.counts["forward passes"] - steps
        rig.abort(decoding)
        rig.settle()
        assert long.cached == LONG and steps > 10
        assert rig.totals["hits:cpu"] - before >= busy * steps
        return ended - progress.started

    share = seconds(busy=False) / seconds(busy=True)
    assert share >= 0.95, f"it kept {share:.2f} of its lone rate"


def test_a_load_that_ends_during_a_step_is_reported_with_that_step(start):
    def steps_to_load(polling):
        rig = start(BUSY.but(device_blocks=32), paces=(0.0001,))
        served(rig, job())
        push_out(rig, "gpu")
        pace(rig)
        rig.workers[0].hooks._polls &= polling
        decoding = rig.submit(job(99, 5, outputs=60))
        step_until(rig, lambda: decoding.answer)
        again, began = rig.submit(job()), rig.counts["steps"]
        step_until(rig, lambda: again.answer)
        assert again.cached == HIT
        return rig.counts["steps"] - began

    assert steps_to_load(polling=True) < steps_to_load(polling=False)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_hit_loads_while_the_batch_is_full_and_a_miss_does_not_hold_it_up(start, asynchronous):
    setup = DISK.but(most_requests=1, most_loads=2, device_blocks=80, asynchronous=asynchronous)
    rig = only_on_disk(start(setup), *(job(number) for number in range(3)))
    running = rig.submit(job(9, 5, outputs=240))
    step_until(rig, lambda: running.answer)
    miss, *waiting = (rig.submit(job(number)) for number in (8, 0, 1, 2))
    step_until(rig, lambda: running.done)
    assert rig.totals["hits:disk"] == 2
    rig.settle()
    assert [each.cached for each in (miss, *waiting)] == [0, HIT, HIT, HIT]


def test_only_a_request_that_would_load_waits_with_the_loads(start):
    rig = start(Setup(most_loads=2, device_blocks=24))
    served(rig, job())
    push_out(rig, "gpu")
    served(rig, job(1))
    on_host, *others = (rig.submit(job(number)) for number in (0, 1, 2))
    assert [request.request_id for request in rig.scheduler.async_kv_waiting] == [on_host.name]
    rig.settle()
    assert (on_host.cached, others[1].cached) == (HIT, 0)


def test_loads_start_no_faster_than_vllm_allows(start):
    setup = DISK.but(most_loads_a_step=1, device_blocks=80, most_requests=8)
    rig = only_on_disk(start(setup), *(job(number) for number in range(4)))
    waiting = [rig.submit(job(number)) for number in range(4)]
    rig.step()
    assert len(rig.cache.admission.loading) == 1
    assert len(rig.cache.ledger.disk.pinned()) == 2 * HIT // 16  # The next one's offer stands.
    rig.settle()
    assert [each.cached for each in waiting] == [HIT] * 4
    assert hits(rig, job(0)) == {"gpu": HIT}
