"""Purges, limits on age and drains in a fleet, in the cases that take simulated time."""

import json
import logging
import shutil
from concurrent.futures import Future

import msgspec
import pytest

from kvtier.tiering._board.following import Follower
from kvtier.tiering._board.notes import BoardKey, Purge
from kvtier.tiering._board.roll_call import DOWN_SECONDS
from kvtier.tiering._disk.folders import MARKER
from kvtier.tiering._ledger.origins import tenant_of
from kvtier.tiering._ledger.table import SHARED
from kvtier.tiering._remote.late_writes import LANDING_SECONDS
from kvtier.tiering._remote.place import BucketPlace
from kvtier.tiering._runtime.receipts import Receipt
from kvtier.tiering._runtime.rpc import RemoteError
from tests.plants import wrap

from .moves import DISK, HIT, hits, job, only_on_disk, served
from .purges import (
    assert_no_traces,
    command,
    problem_in,
    purge,
    receipts_in,
    start_purge,
    traces,
)
from .test_remote import PLAIN, remote_hit

SALT = "a tenant's salt"
MAX_AGE = 64
AGED = PLAIN.but(settings={"max_age_s": MAX_AGE})


def with_disk(rig, number, **changes):
    """The setup of an engine that shares the rig's bucket, and has a disk of its own."""
    settings = {"disk_path": str(rig.folder / f"drive{number}")}
    return PLAIN.but(disk_blocks=300, settings=settings, **changes)


def finished(reply, rig):
    assert rig.world.wait(reply.done, 200)
    return reply


def stored(rig, each):
    served(rig, each)
    assert rig.wait_until_stored()
    return each


class NoRoute:
    def call(self, *_):
        reply = Future()
        reply.set_exception(RemoteError("no route"))
        return reply


def overdue(rig):
    return rig.cache.manager.report().levels["erasure_overdue_seconds:"]


# Purges.


@pytest.mark.parametrize("mode", ["read-write", "read-only"])
def test_every_engine_obeys_within_ten_seconds_and_logs_one_line(start, caplog, mode):
    caller = start(PLAIN)
    theirs = stored(caller, job(salt=SALT))
    other = start(with_disk(caller, 1, remote_mode=mode), sharing=caller)
    assert remote_hit(other, job(salt=SALT)) == HIT
    stored(other, job(salt=SALT))
    with caplog.at_level(logging.INFO, "kvtier"):
        reply = start_purge(caller, SALT)
        caller.world.pass_time(10)
    assert problem_in(reply) is None
    assert_no_traces(caller, [theirs], [other])
    assert other.run(job(salt=SALT)) == [0]
    lines = [line for line in caplog.messages if "purge" in line]
    assert len(lines) == 2 and SALT not in caplog.text
    assert "8 blocks from 'the device'" in lines[0]


def test_an_idle_engine_forgets_what_it_read_from_one_that_heard_of_a_purge_late(start):
    idle = start(DISK.but(vllm_events=True))
    late = start(DISK, sharing=idle)
    purges = late.cache.manager.erasures.purges
    unheard = []
    hear = purges.hear
    purges.hear = lambda *news: unheard.append(news)
    reply = start_purge(idle, SALT)
    idle.world.pass_time(2)
    theirs = stored(late, job(salt=SALT))
    idle.world.pass_time(5)
    assert idle.cache.ledger.where.all_in(SHARED)
    served(idle, job(1))  # vLLM's stream hears of the blocks in a step, and not again.
    purges.hear = hear
    for news in unheard:
        hear(*news)
    assert problem_in(finished(reply, idle)) is None
    idle.world.pass_time(20)
    late.settle()
    assert_no_traces(idle, [theirs], [late])


@pytest.mark.parametrize("on_one_machine", [True, False])
def test_a_purge_empties_the_ranks_that_are_left_of_a_removed_shard(start, on_one_machine):
    rig = start(DISK.but(tp=2))
    theirs = stored(rig, job(salt=SALT))
    rig.crash()
    first, second = rig.shard_folders()
    shutil.rmtree(first)
    if not on_one_machine:
        marker = json.loads((second / MARKER).read_text())
        del marker["beside_first_rank"]
        (second / MARKER).write_text(json.dumps(marker))
    rig.checkpoint = 1
    rig.start()
    problem = problem_in(finished(start_purge(rig, SALT), rig))
    if on_one_machine:
        rig.model.weights = 0, 0  # Its KV is what to look for.
        assert problem is None
        assert_no_traces(rig, [theirs])
    else:
        assert "its first rank is on another machine" in problem


def test_a_purge_spreads_from_a_folder_through_a_bucket_to_another_folder(start):
    caller = start(DISK)
    bridge = start(with_disk(caller, 0), sharing=caller)
    far = start(with_disk(caller, 1), sharing=caller)
    farthest = start(far.setup.but(remote_blocks=0), sharing=caller)
    theirs = [stored(rig, job(n, salt=SALT)) for n, rig in enumerate((bridge, far, farthest))]
    assert len({each.member for each in purge(caller, SALT)}) == 4
    caller.world.pass_time(20)
    assert_no_traces(caller, theirs, [bridge, far, farthest])


def test_an_engine_that_was_down_obeys_at_its_start_and_only_then(start):
    caller = start(PLAIN)
    down = start(with_disk(caller, 1), sharing=caller)
    theirs = stored(down, job(salt=SALT))
    down.crash()
    purge(caller, SALT)
    caller.world.pass_time(3 * DOWN_SECONDS)
    assert traces(caller, [theirs])
    down.start()
    assert down.run(job(salt=SALT, retention={"store": False})) == [0]
    assert not [place for place in traces(down, [theirs]) if "/drive" in place]
    stored(down, job(1, salt=SALT))
    down.restart()
    down.wait_for_disk()
    assert hits(down, job(1, salt=SALT)) == {"disk": HIT}


def test_a_new_replica_hits_what_a_tenant_has_stored_since_its_purge(start):
    first = start(PLAIN)
    stored(first, job(salt=SALT))
    purge(first, SALT)
    stored(first, job(1, salt=SALT))
    new = start(with_disk(first, 1), sharing=first)
    assert remote_hit(new, job(1, salt=SALT)) == HIT
    first.world.pass_time(10)
    assert hits(first, job(1, salt=SALT)) == {"gpu": HIT}


def test_an_engine_that_does_not_confirm_is_named_until_it_counts_as_down(start):
    caller = start(PLAIN)
    frozen = start(PLAIN, sharing=caller)
    theirs = stored(frozen, job(salt=SALT))
    frozen.runtimes[-1].is_frozen = True
    (failed,) = [r for r in receipts_in(finished(start_purge(caller, SALT), caller)) if r.problem]
    assert failed.place.startswith("engine ") and "has not confirmed" in failed.problem
    assert not caller.bucket.objects(caller.folder)
    caller.world.pass_time(DOWN_SECONDS)
    (silent,) = [each for each in purge(caller, SALT) if each.advice]
    assert "obeys when it is back" in silent.advice
    frozen.runtimes[-1].is_frozen = False
    caller.world.pass_time(10)
    assert_no_traces(frozen, [theirs])


@pytest.mark.parametrize("how", ["stopped", "killed here", "killed elsewhere"])
def test_an_engine_that_is_known_to_have_ended_is_not_waited_for(start, how):
    caller = start(PLAIN)
    gone = start(PLAIN, sharing=caller)
    if how != "killed here":
        gone.machine = "another machine"
        gone.restart()
    if how == "stopped":
        gone.half.cache.stop(5)
    gone.crash()
    problem = problem_in(finished(start_purge(caller, SALT), caller))
    assert ("no sign of life" in problem) if how == "killed elsewhere" else problem is None


def test_a_write_that_lands_after_its_timeout_fails_a_purge_and_is_erased_later(start):
    rig = start(PLAIN)
    rig.world.pass_time(1)
    rig.bucket.fault = "late"
    rig.run(theirs := job(salt=SALT))
    rig.world.pass_time(1)
    rig.bucket.fault = None
    assert "may still land" in problem_in(finished(start_purge(rig, SALT), rig))
    assert problem_in(finished(start_purge(rig, "another"), rig)) is None
    assert rig.world.wait(lambda: not rig.bucket.is_landing, 60)
    assert overdue(rig)
    reader = start(PLAIN.but(remote_mode="read-only"), sharing=rig)
    assert reader.run(job(salt=SALT, retention={"store": False})) == [0]
    rig.world.pass_time(2 * LANDING_SECONDS)
    assert not overdue(rig)
    assert_no_traces(rig, [theirs])


def test_a_purge_that_could_not_reach_the_bucket_is_finished_when_it_is_back(start):
    rig = start(PLAIN)
    theirs = stored(rig, job(salt=SALT))
    rig.bucket.fault = "gone"
    assert "could not be told" in problem_in(finished(start_purge(rig, SALT), rig))
    rig.world.pass_time(100)
    assert overdue(rig) > 90
    rig.bucket.fault = None
    rig.world.pass_time(200)
    assert not overdue(rig)
    assert_no_traces(rig, [theirs])


def test_a_new_replica_finishes_one_purge_without_repeating_the_others(start, monkeypatch):
    first = start(PLAIN)
    stored(first, job(salt=SALT))
    purge(first, SALT)
    first.world.pass_time(2)
    stored(first, job(1, salt=SALT))
    with monkeypatch.context() as patch:
        patch.setattr(BucketPlace, "erase", lambda *_: [Receipt("bucket", 0, "object", "it fails")])
        theirs = stored(first, job(2, salt="another"))
        assert problem_in(finished(start_purge(first, "another"), first))
        first.crash()
    new = start(with_disk(first, 1), sharing=first)
    new.world.pass_time(10)
    assert_no_traces(new, [theirs])
    assert remote_hit(new, job(1, salt=SALT)) == HIT


def test_a_retry_spares_what_the_engine_has_cached_since(start):
    rig = start(PLAIN)
    stored(rig, job(salt=SALT))
    rig.bucket.fault = "gone"
    assert problem_in(finished(start_purge(rig, SALT), rig))
    rig.bucket.fault = None
    served(rig, job(1, salt=SALT))
    rig.world.pass_time(100)
    assert not overdue(rig) and hits(rig, job(1, salt=SALT)) == {"gpu": HIT}


def test_an_engine_whose_clock_is_behind_is_waited_for(start, monkeypatch):
    def behind(real, follower):
        member = real(follower)
        return msgspec.structs.replace(member, beat=member.beat - 2 * DOWN_SECONDS)

    wrap(monkeypatch, Follower, "_as_member", behind)
    caller = start(PLAIN)
    other = start(PLAIN, sharing=caller)
    stored(other, job(salt=SALT))
    receipts = purge(caller, SALT)
    assert len({each.member for each in receipts}) == 2
    assert not any(each.advice for each in receipts)


def test_an_engine_that_was_cut_off_erases_what_it_uploaded_after_the_purge(start):
    caller = start(PLAIN)
    cut_off = start(PLAIN, sharing=caller)
    (follower,) = cut_off.cache.manager.erasures.followers
    board = follower.board
    follower.board = board._replace(connection=NoRoute())
    caller.world.pass_time(DOWN_SECONDS + 1)
    assert any(each.advice for each in purge(caller, SALT))
    theirs = stored(cut_off, job(salt=SALT))
    follower.board = board
    caller.world.pass_time(20)
    assert_no_traces(cut_off, [theirs])


def test_an_engine_finishes_a_purge_whose_command_was_stopped(start):
    rig = start(PLAIN)
    theirs = stored(rig, job(salt=SALT))
    (follower,) = rig.cache.manager.erasures.followers
    posting = follower.board.post([Purge.new(tenant_of(SALT), rig.world.now)], rig.world.now, 10)
    finished(rig.cache.manager.parts.tasks.submit(posting), rig).result()
    rig.world.pass_time(20)
    assert rig.bucket.objects(rig.folder)
    rig.world.pass_time(600)
    assert_no_traces(rig, [theirs])


@pytest.mark.parametrize("board_pace", [0.0001, 0.5], ids=["board first", "shard first"])
def test_a_reader_refuses_a_purged_tenant_that_nobody_could_erase(start, board_pace):
    writer = only_on_disk(start(DISK), job(salt=SALT), job(1))
    writer.crash()
    name = BoardKey().name_of(Purge.new(tenant_of(SALT), writer.world.now + 2), writer.world.now)
    (board := writer.folder / "drive0/kvtier-board").joinpath("purges").mkdir(exist_ok=True)
    (board / "purges" / name).touch()
    (board / "latest").write_text("news")
    writer.world.pass_time(3)
    writer.world.paces["board", 0] = board_pace
    reader = start(DISK.but(disk_mode="read-only"), sharing=writer)
    reader.wait_for_disk()
    reader.world.pass_time(10)
    assert reader.run(job(salt=SALT)) == [0] and hits(reader, job(1)) == {"disk": HIT}


def test_a_damaged_note_fails_only_one_purge(start):
    rig = start(PLAIN)
    rig.world.pass_time(1)
    (note,) = rig.folder.glob("bucket/*/kvtier-board/members/*")
    note.with_name(f"plain-{'0' * 16}").write_text("damaged")
    assert "cannot be read" in problem_in(finished(start_purge(rig, SALT), rig))
    rig.world.pass_time(40)
    assert not overdue(rig)


# Ages.


def full(rig):
    rig.bucket.refuses = lambda name, path: name == "write"


def a_lost_report(rig):
    rig.bucket.refuses = lambda name, path: name == "write" and path.startswith("claims/")


def a_kill(rig):
    rig.restart()


def a_reset(rig):
    assert rig.reset(connector=True)


def new_weights(rig):
    rig.checkpoint = 1
    rig.restart(settings={})


def a_slow_listing(rig):
    rig.bucket.list_seconds = 8


@pytest.mark.parametrize(
    "trouble", [full, a_lost_report, a_kill, a_reset, new_weights, a_slow_listing]
)
def test_a_chain_goes_at_its_age_although_its_end_was_uploaded_later(start, trouble):
    rig = start(AGED)
    born = rig.world.now
    served(rig, job(length=70, salt=SALT))
    rig.world.pass_time(MAX_AGE / 2)
    rig.run(longer := job(length=200, salt=SALT))
    assert rig.world.wait(lambda: len(rig.bucket.objects(rig.folder)) == 6, 5)
    trouble(rig)
    rig.world.pass_time(born + MAX_AGE + 1 - rig.world.now)
    assert not rig.bucket.objects(rig.folder)
    assert trouble is new_weights or not traces(rig, [longer])


@pytest.mark.parametrize("skew", [-90, 90])
def test_the_buckets_clock_does_not_matter(start, skew):
    rig = start(AGED)
    rig.bucket.skew = skew
    stored(rig, job())
    rig.world.pass_time(MAX_AGE * 0.8)
    assert len(rig.bucket.objects(rig.folder)) == 4
    rig.world.pass_time(MAX_AGE * 0.2 + 1)
    assert not rig.bucket.objects(rig.folder)


def test_a_newcomer_erases_an_old_chain_that_another_uploads_later(start):
    old = start(AGED)
    served(old, job(length=20))
    assert not old.wait_until_stored()  # It is too short, so the bucket stays empty.
    old.world.pass_time(MAX_AGE / 2)
    new = start(AGED, sharing=old)
    new.world.pass_time(5)
    stored(old, job())
    old.crash()
    new.world.pass_time(MAX_AGE / 2 - 4)
    assert not new.bucket.objects(new.folder)


def test_headers_are_read_once(start):
    rig = start(AGED)
    served(rig, job())  # Its report comes only after a minute.
    read = []
    rig.bucket.refuses = lambda name, path: name == "read" and "-span-" in path and read.append(1)
    rig.world.pass_time(MAX_AGE / 2)
    assert len(read) == 4


def test_erasure_is_never_overdue_while_a_healthy_sweep_is_under_way(start):
    rig = start(DISK.but(settings={"max_age_s": MAX_AGE}), paces=(0.002,))
    stored(rig, job())
    rig.world.pass_time(MAX_AGE)
    for _ in range(1000):
        rig.world.pass_time(0.01)
        assert not overdue(rig)


def test_the_gauge_shows_how_long_erasure_is_overdue(start):
    rig = start(AGED)
    stored(rig, job())
    rig.world.pass_time(20)
    assert overdue(rig) == 0
    rig.bucket.fault = "throttled"
    rig.world.pass_time(100)
    assert 100 - 3 * MAX_AGE / 16 <= overdue(rig) <= 100  # The last sweep erased that far ahead.
    assert rig.totals["faults:erasure"]
    rig.bucket.fault = None
    rig.world.pass_time(10)
    assert overdue(rig) == 0 and not rig.bucket.objects(rig.folder)


def test_a_limit_ends_once_no_engine_has_the_setting(start):
    rig = start(AGED)
    rig.restart(settings={})
    rig.world.pass_time(200)
    stored(rig, job())
    rig.world.pass_time(3 * MAX_AGE)
    assert len(rig.bucket.objects(rig.folder)) == 4
    assert hits(rig, job()) == {"gpu": HIT}


# Drains.


@pytest.mark.parametrize("drains_after", [0, 60])
def test_blocks_that_an_outage_has_cost_are_uploaded(start, drains_after):
    rig = start(PLAIN)
    rig.world.pass_time(1)
    rig.bucket.fault = "gone"
    rig.run(job())
    rig.world.pass_time(6)
    rig.bucket.fault = None
    rig.world.pass_time(drains_after)
    assert rig.wait_until_stored()
    rig.restart()
    assert remote_hit(rig, job()) == HIT


@pytest.mark.parametrize("setup", [PLAIN, DISK.but(host_blocks=200)], ids=["bucket", "disk"])
def test_a_drain_waits_only_for_what_was_there_when_it_began(start, setup):
    rig = start(setup.but(disk_blocks=3000 * bool(setup.disk_blocks)))
    rig.wait_for_disk()
    rig.world.steady = True
    rig.world.paces |= {("upload", 0): 0.3, ("write", 0): 0.3}
    rig.run(job())
    reply = command(rig, "drain", 20.0)
    for number in range(1, 25):  # A write is under way at every moment.
        rig.run(job(number, 40))
        rig.world.pass_time(0.1)
    assert reply.done() and problem_in(reply) is None
    rig.restart()
    rig.wait_for_disk()
    assert rig.run(job()) == [HIT]


def test_a_drain_fails_once_the_disk_path_is_deleted(start):
    rig = start(DISK)
    rig.wait_for_disk()
    stored(rig, job())
    shutil.rmtree(rig.folder / "drive0")
    assert "may be lost" in problem_in(finished(command(rig, "drain", 20.0), rig))


def test_a_prompt_that_is_too_short_for_the_bucket_fails_a_flush(start, caplog):
    rig = start(PLAIN)
    served(rig, job(length=20, outputs=1))
    assert not rig.wait_until_stored()
    assert "1 blocks were of prompts under 32 tokens" in caplog.text
    assert rig.wait_until_stored()
