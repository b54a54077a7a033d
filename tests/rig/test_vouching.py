"""KV leaves the engine only if kvtier can vouch for it. The model checks each byte it reads."""

import errno
from unittest.mock import Mock

import pytest

from kvtier.events import Media
from kvtier.kv_connector import _worker
from kvtier.kv_connector._scheduler import SchedulerHalf
from kvtier.kv_connector._weights.watch import WeightWatch
from kvtier.tiering._disk.folders import Folder
from kvtier.tiering._scheduler import weight_checks
from tests.plants import wrap

from .jobs import CAT, Job
from .moves import DISK, HIT, hits, job, only_on_disk, push_out, served, step_until
from .purges import command, problem_in
from .shapes import SHAPES, Setup
from .test_cluster import LONG, announced, pool

BOTH = DISK.but(remote_blocks=4000, host_blocks=200)
SLOW_CHECKS = 8.0


def check_rarely(monkeypatch):
    """As for a large model."""
    monkeypatch.setattr(weight_checks, "_SHORTEST_PAUSE", SLOW_CHECKS)


def change_unseen(rig, number=None):
    rig.reload_weights("set_weights", number)


def cached_after_a_restart(rig, *jobs):
    rig.wait_until_stored()
    rig.restart()
    rig.wait_for_disk()
    return [rig.run(each)[0] for each in jobs]


@pytest.mark.every_release
@pytest.mark.parametrize("order", ["change first", "reset first"])
@pytest.mark.parametrize("setup", [Setup(), BOTH], ids=["host", "lasting"])
def test_nothing_stale_is_served_after_a_reset(start, setup, order):
    rig = start(setup)
    rig.wait_for_disk()
    served(rig, job())
    push_out(rig, "gpu")
    if order == "reset first":
        assert rig.reset()
    change_unseen(rig)
    if order == "change first":
        assert rig.reset()
    rig.model.mixed = False
    assert rig.run(job()) == [0]
    push_out(rig, "gpu")
    assert hits(rig, job()) == {"cpu": HIT}


def test_weights_that_change_before_the_first_request_get_no_stored_kv(start):
    rig = only_on_disk(start(DISK.but(is_checked=False)), job())
    assert rig.audit.predict(job()).disk == HIT
    change_unseen(rig)
    assert rig.run(job()) == [0]


@pytest.mark.parametrize("between", ["a short request", "an aborted one"])
def test_an_empty_device_needs_no_second_reset(start, between):
    rig = only_on_disk(start(DISK), job())
    assert rig.reset()
    if between == "a short request":
        served(rig, job(1, length=5))
    else:
        waiting = rig.submit(job(1))
        rig.step()
        rig.abort(waiting)
        rig.settle()
    rig.world.pass_time(1)
    change_unseen(rig)
    assert not rig.model.mixed and rig.run(job()) == [0]


@pytest.mark.every_release
@pytest.mark.parametrize("mode", ["keep", "wait"])
def test_a_check_from_before_a_pause_does_not_count_after_it(start, mode):
    rig = only_on_disk(start(DISK), job())
    assert rig.reset()
    waiting = rig.submit(job())
    rig.step()
    rig.pause(mode)
    assert rig.world.wait(lambda: not rig.half.manager.weights.is_in_doubt, 10)
    change_unseen(rig)
    rig.resume()
    rig.drain()
    assert not rig.model.mixed and waiting.cached == 0


def test_nothing_is_read_ahead_for_a_request_that_waits_for_a_check(start):
    rig = only_on_disk(start(DISK.but(is_checked=False)), job())
    assert hits(rig, job()) == {"disk": HIT}
    assert not rig.totals["read_ahead_blocks:used"]


@pytest.mark.parametrize("rank", [0, 3])
def test_a_change_on_any_one_rank_counts(start, rank):
    rig = only_on_disk(start(DISK.but(tp=2, pp=2)), job())
    rig.workers[rank].set_weights(1)
    assert rig.reset() and rig.run(job()) == [0]


@pytest.mark.parametrize("is_undone", [False, True])
@pytest.mark.parametrize("tiers", [DISK, BOTH.but(disk_blocks=0)], ids=["disk", "bucket"])
def test_what_was_computed_before_a_change_was_noticed_is_not_stored(
    start, monkeypatch, tiers, is_undone
):
    check_rarely(monkeypatch)
    rig = start(tiers)
    rig.wait_for_disk()
    served(rig, job())
    assert rig.wait_until_stored()
    change_unseen(rig)
    rig.run(job(1))
    assert not rig.cache.ledger.vouching.is_over
    if is_undone:
        change_unseen(rig, 0)
    assert cached_after_a_restart(rig, job(), job(1)) == [HIT, 0]


def test_a_peer_gets_nothing_that_was_computed_with_changed_weights(start, monkeypatch):
    check_rarely(monkeypatch)
    first, second = pool(start)
    announced(first, job(0, LONG + 1))
    change_unseen(first)
    first.run(job(1, LONG + 1))
    first.world.pass_time(1)
    assert not first.cache.ledger.vouching.is_over
    assert [second.run(job(n, LONG + 1))[0] for n in (0, 1)] == [LONG, 0]


def test_a_block_that_is_computed_again_is_checked_again(start, monkeypatch):
    check_rarely(monkeypatch)
    rig = start(DISK.but(settings={"disk_write_limit": "1TiB"}))
    rig.wait_for_disk()
    served(rig, job(length=HIT, retention={"store": False}))
    change_unseen(rig)
    rig.run(job(length=HIT))  # The device hits all but the last block, which it now has twice.
    assert cached_after_a_restart(rig, job()) in ([0], [HIT - 16])


@pytest.mark.parametrize("how", ["sleep", "the same weights again"])
def test_every_tier_goes_on_if_the_weights_stay_the_same(start, monkeypatch, how):
    check_rarely(monkeypatch)
    rig = start(BOTH)
    rig.wait_for_disk()
    served(rig, job())
    rig.run(job(1))  # Its blocks are still waiting for a check.
    rig.sleep()
    rig.world.pass_time(100)
    if how == "the same weights again":
        rig.reload_weights(number=5)
        rig.world.pass_time(100)
        rig.reload_weights(number=0)
    rig.wake_up()
    assert hits(rig, job(), job(1)) == {"cpu": 2 * HIT}
    served(rig, job(2))
    for tier, setup in (("disk", DISK), ("remote", BOTH.but(disk_blocks=0))):
        rig.wait_until_stored()
        rig.restart(**{n: getattr(setup, n) for n in ("disk_blocks", "remote_blocks")})
        rig.wait_for_disk()
        assert served(rig, *map(job, range(3)))[f"hit_tokens:{tier}"] == 3 * HIT


@pytest.mark.parametrize("tiers", [DISK, BOTH.but(disk_blocks=0)], ids=["disk", "bucket"])
@pytest.mark.parametrize("delay", [0, 0.002, 0.01, 0.03])
def test_a_sleep_just_after_a_check_loses_no_block(start, monkeypatch, tiers, delay):
    check_rarely(monkeypatch)
    rig = start(tiers)
    rig.wait_for_disk()
    rig.run(job())
    vouching = rig.cache.ledger.vouching
    assert vouching.needs_check
    assert rig.world.wait(lambda: not vouching.needs_check, 2 * SLOW_CHECKS)
    rig.world.pass_time(delay)
    rig.sleep()
    rig.wake_up()
    assert rig.wait_until_stored()
    assert hits(rig, job()) == {"cpu": HIT}


def test_a_sleep_keeps_idle_shards_and_the_pool(start):
    writer = start(DISK)
    other = start(DISK, sharing=writer)
    for number, rig in enumerate((writer, other)):
        rig.wait_for_disk()
        served(rig, job(number))
    other.crash()
    writer.world.pass_time(20)
    writer.sleep()
    writer.wake_up()
    assert hits(writer, job(1)) == {"disk": HIT}

    first, second = pool(start)
    second.sleep()
    second.wake_up()
    announced(first, job(0, LONG + 1))
    assert served(second, job(0, LONG + 1))["hit_tokens:peer"] == LONG


def test_no_check_reads_weights_that_are_asleep(start, monkeypatch):
    rig, reads = start(DISK), []
    rig.wait_for_disk()
    rig.run(job())
    rig.call_workers("sleep")  # Without vLLM's reset, so that blocks are left to be checked.
    wrap(monkeypatch, type(rig.workers[0]), "get_model", lambda real, w: reads.append(1) or real(w))
    rig.world.pass_time(30)
    reply = command(rig, "drain", 1.0)
    assert rig.world.wait(reply.done, 10) and "could not be checked" in problem_in(reply)
    assert not reads


def test_a_check_that_fails_costs_hits_and_writes_until_one_passes(start, monkeypatch):
    rig = only_on_disk(start(DISK), job())
    with monkeypatch.context() as broken:
        broken.setattr(WeightWatch, "_read", Mock(side_effect=OSError("out of memory")))
        assert rig.reset()
        assert rig.run(job(), job(1)) == [0, 0]
        rig.world.pass_time(20)
        assert rig.totals["faults:weights_check"] and not rig.totals["stored_blocks:disk"]
    assert cached_after_a_restart(rig, job(), job(1)) == [HIT, HIT]


def test_a_busy_engine_is_checked_at_its_pace_and_sampled_only_after_a_lull(start, monkeypatch):
    check_rarely(monkeypatch)
    calls = []
    for name in ("check", "sample"):
        wrap(monkeypatch, WeightWatch, name, lambda real, w, n=name: calls.append(n) or real(w))
    rig = start(DISK.but(asynchronous=True))
    rig.wait_for_disk()
    rig.run(*(job(number, outputs=40) for number in range(12)))
    assert rig.counts["forward passes"] > 100
    assert calls.count("sample") == 1 and calls.count("check") <= 2


@pytest.mark.parametrize("shape", ["full", "window and full", "eagle", "recurrent, finer hashes"])
def test_media_that_a_client_named_stay_in_the_engine(start, shape):
    def ask(picture, name="uuid:photo"):
        return job(image=Media(name, 70, 24), picture=picture)

    rig = start(SHAPES[shape].but(disk_blocks=300, remote_blocks=4000, checkpoint_every=None))
    rig.wait_for_disk()
    served(rig, ask("cat"), ask(None, CAT))
    push_out(rig, "gpu")
    assert hits(rig, ask("cat")) == {"cpu": HIT}
    assert rig.wait_until_stored()
    assert cached_after_a_restart(rig, ask("dog"), ask(None, CAT)) == [64, HIT]


@pytest.mark.parametrize("tiers", [DISK, BOTH.but(disk_blocks=0)], ids=["disk", "bucket"])
def test_named_media_that_an_earlier_release_stored_are_not_served(start, monkeypatch, tiers):
    image = Media("uuid:photo", 70, 24)
    with monkeypatch.context() as released:
        released.setattr("kvtier.kv_connector._vllm.request.first_named_token", lambda _: None)
        rig = only_on_disk(start(tiers), job(image=image, picture="cat"))
    assert rig.audit.predict(job(image=image)).tokens <= 64
    assert rig.run(job(image=image, picture="dog")) == [64]


def test_a_failed_load_of_anothers_does_not_hide_what_is_foreign(start, monkeypatch):
    rig = start(DISK.but(asynchronous=True))
    rig.wait_for_disk()
    with monkeypatch.context() as foreign:
        foreign.setattr(rig.half._device_hits, "take_external", lambda _: range(HIT))
        rig.submit(job(outputs=5))
        step_until(rig, lambda: rig.half._pool._unconfirmed)
    rig.half.others_failed()
    rig.drain()
    longer = Job(job().prompt + job(1, 100).prompt)
    assert rig.run(longer) == [0]


@pytest.mark.parametrize("later", ["nothing new", "named media", "other options"])
def test_a_later_chunk_of_a_session_can_forbid_storing(start, monkeypatch, later):
    def as_a_session(real, self, request):
        request.resumable = True
        real(self, request)
        request.resumable = False  # The rig cannot send a chunk, so the test edits the request.

    wrap(monkeypatch, SchedulerHalf, "add_request", as_a_session)
    rig = start(DISK)
    rig.wait_for_disk()
    talk = rig.submit(job(length=35, outputs=100))
    step_until(rig, lambda: len(talk.answer) > 4)
    (request,) = rig.scheduler.requests.values()
    if later == "named media":
        monkeypatch.setattr("kvtier.kv_connector._vllm.request.first_named_token", lambda _: 40)
    elif later == "other options":
        request.sampling_params.extra_args = {"kv_transfer_params": {"kvtier": {"store": False}}}
    rig.drain()
    expected = 128 if later == "nothing new" else 32
    assert cached_after_a_restart(rig, Job(talk.tokens[:135])) == [expected]


@pytest.mark.parametrize("is_asleep", [False, True])
def test_a_reset_after_an_update_does_not_hold_up_the_engine(start, monkeypatch, is_asleep):
    check_rarely(monkeypatch)
    rig = start(DISK)
    rig.wait_for_disk()
    rig.run(job())
    assert rig.cache.ledger.vouching.needs_check
    rig.call_workers("sleep") if is_asleep else rig.reload_weights(number=0)
    began = rig.world.now
    assert rig.reset()
    assert rig.world.now - began < 1
    rig.model.mixed = False
    assert is_asleep or hits(rig, job()) == {"cpu": HIT}


@pytest.mark.parametrize("shape", ["full", "window and full", "recurrent and full"])
def test_what_rests_on_another_connectors_load_stays_in_the_engine(start, monkeypatch, shape):
    setup = SHAPES[shape].but(disk_blocks=300, remote_blocks=4000)
    rig = start(setup)
    rig.wait_for_disk()
    with monkeypatch.context() as foreign:
        foreign.setattr(rig.half._device_hits, "take_external", lambda _: range(HIT))
        served(rig, job())
    longer = job().prompt + job(1, 100).prompt
    assert hits(rig, Job(longer), job(2)) == {"gpu": HIT}
    push_out(rig, "gpu")
    assert hits(rig, Job(longer)) == {"cpu": 224}
    assert rig.wait_until_stored()
    assert rig.totals["stored_blocks:disk"] < 2 * HIT // 16
    assert cached_after_a_restart(rig, job(), Job(longer), job(2)) == [0, HIT, HIT]


@pytest.mark.parametrize(
    "options",
    [{"store": "false"}, {"store": 0}, {"Store": False}, {"store": None}, {"priority": 101}, "no"],
)
def test_a_request_whose_options_are_invalid_stores_nothing(start, options):
    rig = start(BOTH)
    rig.wait_for_disk()
    served(rig, job(retention=options))
    push_out(rig, "gpu")
    assert rig.totals["faults:retention"] == 1
    assert not any(rig.totals[f"stored_blocks:{tier}"] for tier in ("cpu", "disk", "remote"))
    assert not rig.cache.ledger.host.slots.used and rig.run(job()) == [0]


def test_a_reset_that_could_not_erase_the_files_says_so(start, monkeypatch):
    def refuse(folder):
        raise PermissionError(errno.EROFS, "Read-only file system")

    rig = only_on_disk(start(DISK), job())
    with monkeypatch.context() as broken:
        broken.setattr(Folder, "empty", refuse)
        assert not rig.reset(connector=True)
    rig.wait_for_disk()
    assert rig.reset(connector=True) and rig.run(job()) == [0]


def test_a_setting_on_any_one_rank_is_in_the_fingerprint(start, monkeypatch):
    def on_the_second_rank(real, config, *args):
        with monkeypatch.context() as rank:
            if config.parallel_config.rank:
                rank.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
            return real(config, *args)

    usual = start(Setup(tp=2)).cache.engine.identity
    wrap(monkeypatch, _worker, "worker_facts", on_the_second_rank)
    assert "ranks" not in usual.facts
    assert start(Setup(tp=2)).cache.engine.identity.fingerprint != usual.fingerprint
