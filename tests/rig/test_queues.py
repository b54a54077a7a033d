"""Requests that wait: what they cost the scheduler, and what is read ahead for them."""

from concurrent.futures import Future
from functools import partial
from unittest import mock

import pytest

from kvtier.tiering._scheduler import deferred, load_planner
from tests.plants import wrap

from .jobs import Job
from .moves import DISK, HIT, hits, job, only_on_disk, served, start_load, step_until
from .shapes import SHAPES, Setup

BLOCKS = HIT // 16
ONE_SEAT = DISK.but(most_requests=1, host_blocks=400, device_blocks=24)


@pytest.fixture
def searches(monkeypatch):
    calls = []
    wrap(monkeypatch, load_planner, "find", lambda real, *args: calls.append(0) or real(*args))
    return calls


def occupy(rig, outputs=200):
    running = rig.submit(job(99, 5, outputs=outputs, retention={"store": False}))
    step_until(rig, lambda: running.answer)
    return running


def in_host(rig):
    return rig.cache.read_ahead_blocks


@pytest.mark.parametrize("shape", ["full", "recurrent and full"])
def test_a_waiting_hit_is_not_searched_for_in_every_step_and_misses_pass(start, searches, shape):
    setup = SHAPES[shape].but(disk_blocks=900, device_blocks=64, most_requests=8)
    rig = only_on_disk(start(setup, audit_every=50), *map(job, range(40)))
    searches.clear()
    hits = [rig.submit(job(number)) for number in range(40)]
    miss = rig.submit(job(99, 20))
    step_until(rig, lambda: miss.answer)
    assert not hits[20].answer
    rig.settle()
    assert all(each.cached == HIT for each in hits) and len(searches) <= 4 * 40


def test_requests_that_share_a_loading_prefix_are_searched_for_twice(start, searches):
    rig = only_on_disk(start(DISK.but(most_requests=32, device_blocks=80)), job())
    rig.world.paces["read", 0] = 0.3
    searches.clear()
    moved = served(rig, *(job() for _ in range(30)))
    assert (moved["hit_tokens:disk"], moved["hit_tokens:gpu"]) == (HIT, 29 * HIT)
    assert len(searches) <= 2 * 30


def waits_for_room(start):
    rig = start(DISK.but(device_blocks=20, disk_blocks=0), paces=(0.0001,))
    served(rig, job())
    rig.cache.copy_device_to_host()
    rig.settle()
    assert rig.reset()
    running = rig.submit(job(1, 200, outputs=50, retention={"store": False}))
    step_until(rig, lambda: running.answer)
    waiting = rig.submit(job())
    step_until(rig, lambda: rig.cache.admission.offers)
    return rig, running, waiting


def test_an_offer_stands_while_vllm_has_no_room_for_it(start, searches):
    rig, running, waiting = waits_for_room(start)
    searches.clear()
    step_until(rig, lambda: len(running.answer) > 40)
    assert len(searches) <= 3 and not waiting.answer
    rig.settle()
    assert waiting.cached == HIT


def swap_weights(rig):
    assert rig.reset(running=True, connector=True)
    assert rig.world.wait(rig.cache.has_checked_weights, 1)
    rig.model.weights = "swapped"


def test_a_reset_ends_a_standing_offer(start):
    rig, running, waiting = waits_for_room(start)
    rig.abort(running)
    swap_weights(rig)
    rig.settle()
    assert waiting.cached == 0


@pytest.mark.parametrize("shape", ["full", "tensor parallel", "recurrent and full", "DeepSeek-V4"])
def test_a_waiting_requests_blocks_are_read_once_and_ahead(start, shape):
    setup = SHAPES[shape].but(disk_blocks=900, host_blocks=2000, most_requests=1)
    length = max(HIT, 2 * setup.block_size) + 7
    rig = only_on_disk(start(setup, paces=(0.0003,)), job(0, length), job(1, length))
    running = occupy(rig)
    waiting = [rig.submit(job(number, length)) for number in (0, 1)]
    step_until(rig, lambda: running.done)
    read, ahead = rig.drive.bytes_read, in_host(rig)
    rig.settle()
    assert rig.drive.bytes_read == read > 0 and not rig.totals["transfer_bytes:disk_to_device"]
    assert rig.totals["hit_tokens:disk"] == sum(each.cached for each in waiting) == 2 * (length - 7)
    assert rig.totals["read_ahead_blocks:used"] == ahead


@pytest.mark.parametrize("scheduling", ["fcfs", "priority"])
def test_reading_ahead_goes_in_queue_order_within_its_share(start, scheduling):
    setup = ONE_SEAT.but(scheduling=scheduling, host_blocks=200)
    rig = only_on_disk(start(setup, paces=(0.0003,)), *map(job, range(20)))
    ahead, running = rig.cache.loads.read_ahead, occupy(rig)
    ahead._credit = 1000
    waiting = [rig.submit(job(number, priority=30 - number)) for number in range(20)]
    step_until(rig, lambda: len(running.answer) > 150)
    assert in_host(rig) == rig.cache.workers.host.slots // 4
    order = waiting[:: -1 if scheduling == "priority" else 1]
    counts = [ahead._waiting[each.name].blocks.total() for each in order]
    assert counts == sorted(counts, reverse=True) and counts[0] == BLOCKS
    rig.settle()
    assert rig.totals["hit_tokens:disk"] == 20 * HIT


def test_clients_that_abort_cannot_make_it_read_much_in_vain(start):
    setup = ONE_SEAT.but(host_blocks=200, disk_blocks=1200)
    rig = only_on_disk(start(setup, audit_every=50, paces=(0.0003,)), *map(job, range(120)))
    for first in range(0, 120, 4):
        running = occupy(rig, outputs=40)
        waiting = [rig.submit(job(number)) for number in range(first, first + 4)]
        step_until(rig, lambda: len(running.answer) > 35)  # noqa: B023
        for each in waiting[:2]:
            rig.abort(each)
        rig.settle()
    assert rig.totals["hit_tokens:disk"] == 60 * HIT and rig.totals["read_ahead_blocks:wasted"]
    assert rig.drive.bytes_read <= 1.2 * 60 * BLOCKS * 4096


def test_a_reset_discards_what_is_being_read_ahead(start):
    rig = only_on_disk(start(ONE_SEAT, paces=(0.0003,)), job())
    running = occupy(rig)
    rig.world.paces["from", "0"] = 0.3  # So the read is over, but its answer is on the way.
    waiting = rig.submit(job())
    step_until(rig, lambda: rig.drive.bytes_read == BLOCKS * 4096)
    rig.abort(running)
    swap_weights(rig)
    rig.settle()
    assert waiting.cached == 0


@pytest.mark.parametrize("fault", ["broken", "hung"])
def test_a_drive_that_fails_under_a_read_ahead_costs_only_the_hit(start, fault):
    rig = only_on_disk(start(ONE_SEAT, paces=(0.0003,)), job())
    rig.drive.fail(fault)
    occupy(rig)
    rig.run(waiting := job())
    assert waiting.cached == 0 and rig.totals["faults:disk_error"] == 1
    rig.drive.heal()
    rig.settle()
    assert rig.totals["read_ahead_blocks:wasted"] == BLOCKS


def test_a_waiting_request_whose_adapter_is_gone_leaves_nothing_pinned(start):
    rig = only_on_disk(start(ONE_SEAT, paces=(0.0003,)), job(adapter="red"))
    occupy(rig)
    rig.submit(waiting := job(adapter="red"))
    step_until(rig, lambda: in_host(rig))
    (unreadable := Future()).set_result(None)
    entry = rig.half._entries[waiting.name]
    entry.check = entry.check._replace(digest=unreadable)
    rig.drain()
    assert waiting.cached == 0 and rig.totals["faults:adapter"] == 1
    assert not in_host(rig) and not rig.cache.loads.read_ahead._waiting


def test_generated_blocks_that_were_gathered_are_stored_before_they_are_reused(start):
    rig = start(DISK.but(busy_fills=1, device_blocks=18, whole_prompt_must_fit=False))
    jobs = [job(number, 20, outputs=150) for number in range(3)]
    rig.run(*jobs)
    assert rig.counts["preemptions"] and rig.totals["hit_tokens:cpu"]
    only_on_disk(rig)
    assert rig.run(Job(jobs[0].prompt + jobs[0].answer)) == [160]


def test_only_a_running_requests_generated_blocks_are_held_back(start):
    rig = start(DISK.but(busy_fills=1, asynchronous=True, step_tokens=32))
    rig.submit(each := job(0, 48, outputs=41))
    step_until(rig, lambda: len(each.answer) == 40)
    assert rig.cache.offloader.device_blocks == 3
    step_until(rig, lambda: each.done)
    assert rig.cache.offloader.device_blocks == 5


def test_a_busy_engine_leaves_its_bookkeeping_to_a_task(start):
    rig = start(DISK.but(busy_requests=1), paces=(0.0003,))
    rig.submit(job(0, outputs=4))
    step_until(rig, lambda: rig.cache.deferred.waiting)
    assert not rig.cache.offloader.device_blocks
    rig.drain()
    rig.world.pass_time(0.1)
    assert rig.cache.offloader.device_blocks == HIT // 16
    assert hits(only_on_disk(rig), job(0)) == {"disk": HIT}


def test_bookkeeping_is_caught_up_before_a_block_is_reused(start):
    with mock.patch.object(deferred, "_GATHER_SECONDS", 5.0):
        rig = start(DISK.but(busy_requests=1, device_blocks=18, host_blocks=160))
        rig.run(*(job(number, outputs=4) for number in range(4)))
        rig.settle()
    assert hits(rig, job(0)) == {"cpu": HIT}


def test_a_chore_that_fails_turns_kvtier_off(start):
    rig = start(DISK.but(busy_requests=1))
    rig.audit.must_be_alive, rig.audit.every = False, 0
    rig.submit(each := job(0, outputs=60))
    step_until(rig, lambda: each.answer)
    rig.cache.arrange(rig.cache.deferred.add, partial(int, "no number"))
    rig.world.pass_time(1)
    rig.drain()
    assert each.done and rig.scheduler.connector._switch.tripped


def test_parked_requests_cannot_block_each_other_where_vllm_reserves_no_room(start):
    """The first to load has most of its hit on the device. The second then comes before it."""
    rig = start(Setup(device_blocks=21, scheduling="priority", whole_prompt_must_fit=False))
    served(rig, job(0, 193), job(1, 97))
    rig.cache.copy_device_to_host()
    rig.settle()
    assert rig.reset()
    served(rig, job(0, 97))
    rig.world.steady = True
    rig.world.paces["load", 0] = 0.5
    first = start_load(rig, job(0, 208, priority=1), slow=None)
    second = rig.submit(job(1, 240, priority=0))
    rig.step()
    rig.world.pass_time(5)  # Both loads are reported in one step.
    rig.settle()
    assert (first.cached, second.cached) == (192, 96)
