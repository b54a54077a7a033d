"""Ray's flushers and a pool of engines, with actors that freeze and die at any moment."""

import random
from types import FunctionType

import pytest

from kvtier.tiering._runtime.messages import WorkerInfo
from kvtier.tiering._runtime.rpc import RemoteError
from tests.plants import wrap

from .cluster import _Driver
from .moves import DISK, HIT, hits, job, served
from .shapes import SHAPES
from .test_bursts import queued_behind_a_long_answer
from .traffic import Traffic
from .world import SimulatedRuntime

FLUSHED = DISK.but(ray=True)
LONG = 208  # Peers are asked only for long prompts.
QUICK = (0.00002, 0.0003, 0.002)  # Paces at which the directory answers in time.
POOLED = ["full", "tensor parallel", "mla on two ranks", "window and full", "recurrent and full"]


def with_actors(start, setup=FLUSHED):
    rig = start(setup)
    rig.wait_for_disk()
    assert rig.world.wait(lambda: rig.cache.manager.report().levels["flushers:ray"], 5)
    return rig


def from_disk(rig, *jobs):
    rig.wait_until_stored()  # The smallest tiers here lose some blocks of other prompts.
    rig.restart()
    rig.wait_for_disk()
    return hits(rig, *jobs)


def test_a_driver_whose_actors_never_start_is_replaced(start, monkeypatch):
    stopped = []
    start_actor = _Driver._start_actor

    def refuse(driver, rank, info: WorkerInfo, name):
        if not stopped:
            raise RemoteError("the actor never ran")
        return start_actor(driver, rank, info, name)

    monkeypatch.setattr(_Driver, "_start_actor", refuse)
    monkeypatch.setattr(_Driver, "stop_driver", lambda driver: stopped.append(driver))
    rig = start(FLUSHED)
    assert rig.world.wait(lambda: rig.cache.manager.report().levels["flushers:ray"], 60)
    assert rig.totals["faults:flusher"] == 3 and len(stopped) == 1


def test_actors_write_the_disk_tier(start):
    rig = with_actors(start)
    moved = served(rig, job())
    assert (moved["flushed_blocks:ray"], moved["flushed_blocks:thread"]) == (HIT // 16, 0)
    assert from_disk(rig, job()) == {"disk": HIT}


@pytest.mark.parametrize("reachable", [True, False])
def test_batches_go_through_ray_only_to_an_actor_on_another_machine(start, monkeypatch, reachable):
    def connect(real, self, address, handlers):
        if not reachable and isinstance(self.world.listeners[address.host][1], FunctionType):
            raise ConnectionRefusedError  # Only the actor's socket has a plain function there.
        return real(self, address, handlers)

    wrap(monkeypatch, SimulatedRuntime, "connect", connect)
    rig = with_actors(start)
    assert served(rig, job())["flushed_blocks:ray"] == HIT // 16
    assert bool(rig.cluster.relayed_writes) != reachable
    assert from_disk(rig, job()) == {"disk": HIT}


def test_a_thread_finishes_the_write_of_an_actor_that_died(start):
    rig = with_actors(start)
    [actor] = rig.cluster.alive
    actor.frozen = True
    rig.run(job())
    rig.world.pass_time(1)
    actor.kill()
    rig.settle()
    assert rig.totals["faults:flusher"] and rig.totals["flushed_blocks:thread"]
    assert from_disk(rig, job()) == {"disk": HIT}


def test_a_frozen_actor_cannot_write_when_it_thaws(start):
    rig = with_actors(start, FLUSHED.but(host_blocks=16, device_blocks=16))
    rig.cluster.alive[0].frozen = True
    served(rig, job())
    assert rig.totals["faults:flusher"]
    # Its writes name arena buffers that now hold other blocks.
    served(rig, *(job(number, 240) for number in range(1, 4)))
    rig.cluster.thaw()
    rig.world.pass_time(1)
    assert from_disk(rig, job()) == {"disk": HIT}


def pool(start, shape="full", seed=0, **changes):
    setup = SHAPES[shape].but(ray=True, settings={"pool": "p"}, **changes)
    first = start(setup, seed, paces=QUICK)
    second = start(setup, seed, beside=first)
    meet(first, second)
    return first, second


def meet(*rigs):
    def have_met():
        return all(rig.cache.tiers["peer"].membership.peers for rig in rigs)

    assert rigs[0].world.wait(have_met, 200)


def announced(rig, *jobs):
    served(rig, *jobs)
    rig.world.pass_time(1)


@pytest.mark.parametrize("shape", POOLED)
def test_a_peer_serves_exact_hits(start, shape):
    first, second = pool(start, shape)
    announced(first, job(0, LONG + 1))
    moved = served(second, again := job(0, LONG + 1))
    assert again.cached == moved["hit_tokens:peer"] == LONG
    assert first.totals["lent_blocks:"]
    first.settle()


@pytest.mark.parametrize("shape", POOLED)
def test_a_peers_hit_is_read_ahead_and_keeps_its_age(start, shape):
    first, second = pool(start, shape, most_requests=1, host_blocks=2000)
    announced(first, job(0, LONG + 1))
    computed_at = first.world.now
    first.world.pass_time(5)
    queued_behind_a_long_answer(second, waiting := job(0, LONG + 1))
    ledger = second.cache.ledger
    pinned = ledger.host.pinned()
    assert pinned and all(ledger.origins.born(row) <= computed_at + 1 for row in pinned)
    second.settle()
    assert waiting.cached == second.totals["hit_tokens:peer"] == LONG
    assert not second.totals["transfer_bytes:peer_to_device"]


def test_a_peer_serves_from_its_disk(start):
    first, second = pool(start, disk_blocks=300, host_blocks=32, device_blocks=16)
    announced(first, job(0, LONG + 1))
    announced(first, *(job(number, 240) for number in range(1, 5)))
    before = first.drive.bytes_read
    assert served(second, job(0, LONG + 1))["hit_tokens:peer"] == LONG
    assert first.drive.bytes_read > before


@pytest.mark.parametrize("shape", POOLED)
def test_a_read_only_engine_lends_from_every_shard(start, shape):
    setup = SHAPES[shape].but(disk_blocks=600, host_blocks=64)
    writer = start(setup, paces=QUICK)
    for number, rig in enumerate((writer, start(setup, sharing=writer))):
        rig.wait_for_disk()
        served(rig, job(number, LONG + 1), job(number + 2, LONG + 1))
        assert rig.wait_until_stored()
    pooled = setup.but(ray=True, settings={"pool": "p"})
    reader = start(pooled.but(disk_mode="read-only"), sharing=writer)
    meet(reader, other := start(pooled.but(disk_blocks=0), beside=reader))
    other.world.pass_time(5)
    for number in range(2):
        assert served(other, job(number, LONG + 1))["hit_tokens:peer"] == LONG
    for folder in writer.shard_folders():  # The reader has not heard of it.
        (folder / "data").write_bytes(b"")
    moved = served(other, job(2, LONG + 1))
    assert moved["misses:load_failed"] == 1 and not moved["faults:peer"]


def test_bytes_that_change_on_the_way_are_not_loaded(start):
    first, second = pool(start)
    announced(first, job(0, LONG + 1))
    first.cluster.in_transit = lambda parcel: parcel[-1, :64].fill(7)
    moved = served(second, again := job(0, LONG + 1))
    assert again.cached == 0 and moved["faults:peer"] and moved["misses:load_failed"]


@pytest.mark.parametrize("frozen", [0, 1], ids=["the lender's", "the borrower's"])
def test_a_frozen_actor_costs_only_the_hit(start, frozen):
    first, second = pool(start)
    announced(first, job(0, LONG + 1))
    first.cluster.alive[frozen].frozen = True
    assert second.run(job(0, LONG + 1)) == [0] and second.totals["faults:peer"]
    first.cluster.thaw()
    first.world.pass_time(30)
    meet(first, second)
    announced(first, job(1, LONG + 1))
    assert served(second, job(1, LONG + 1))["hit_tokens:peer"] == LONG
    first.settle()


def test_a_silent_directory_holds_a_request_only_briefly(start):
    first, second = pool(start)
    announced(first, job(0, LONG + 1))
    first.cluster.directory_is_frozen = True
    began = first.world.now
    assert second.run(job(0, LONG + 1)) == [0]
    assert second.totals["late_lookups:"] == 1 and first.world.now - began < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "shape"), list(enumerate(POOLED * 2)))
def test_a_seeded_pool(start, seed, shape):
    chance = random.Random(seed)
    rigs = pool(
        start, shape, seed, disk_blocks=chance.choice((0, 300)), asynchronous=bool(seed % 2)
    )
    traffic = Traffic(chance, 200)
    cluster = rigs[0].cluster
    recent = []
    for turn in range(60):
        for rig in rigs:
            number = chance.choice(recent[-6:]) if recent and chance.random() < 0.6 else turn
            recent.append(number)
            rig.submit(job(number, LONG + 1) if chance.random() < 0.7 else traffic.job())
        trouble = chance.choice((None,) * 9 + ("kill", "freeze", "abort"))
        for _ in range(chance.randrange(6)):
            chance.choice(rigs).step()
        if trouble == "abort" and rigs[0].jobs:
            rigs[0].abort(next(iter(rigs[0].jobs.values())))
        elif trouble and (actors := cluster.alive):
            actor = chance.choice(actors)
            if trouble == "kill":
                actor.kill()
            else:
                actor.frozen = True
        while any(rig.busy for rig in rigs):
            chance.choice(rigs).step()
        cluster.thaw()
        rigs[0].world.pass_time(chance.choice((0.1, 0.1, 5)))
    for rig in rigs:
        rig.settle()
    assert sum(rig.totals["hit_tokens:peer"] for rig in rigs)
