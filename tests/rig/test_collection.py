"""A fleet keeps its bucket in its limits, also if the collector dies, freezes or has a rival."""

import pytest

from kvtier.tiering._remote.collection import collector, survey
from kvtier.tiering._remote.collection.election import (
    LEASE_SECONDS,
    LOOK_SECONDS,
    Election,
    Role,
)
from kvtier.tiering._remote.errors import refusal
from kvtier.tiering._remote.folder_store import FolderStore
from tests.plants import wrap

from .moves import HIT, job, served
from .test_remote import PLAIN, remote_hit

TAKEOVER = LEASE_SECONDS + 2 * LOOK_SECONDS
FULL = 1.01  # A report can take a few bytes more than its claim had left.
QUICK = {"audit_every": 0, "paces": (0.00002, 0.0003)}


class Fleet:
    """Writers on machines of their own. A prompt makes four objects of two blocks each."""

    def __init__(self, start, writers, prompts, **changes):
        """The bucket has room for about so many prompts."""
        setup = PLAIN.but(remote_blocks=8 * prompts, **changes)
        self.rigs = [first := start(setup, **QUICK)]
        self.rigs += [start(setup, sharing=first, **QUICK) for _ in range(1, writers)]
        for number, rig in enumerate(self.rigs):
            rig.runtimes[-1].machine = f"machine {number}"
        self.world, self.bucket, self.folder = first.world, first.bucket, first.folder
        self.size = first.cache.remote_settings.remote_size
        self.peak = 0.0
        self.last = -1  # The number of the latest prompt.

    @property
    def live(self):
        return [rig for rig in self.rigs if rig.scheduler and not rig.runtimes[-1].is_frozen]

    @property
    def holders(self):
        return [rig for rig in self.live if levels(rig)["remote_collector:"]]

    @property
    def fill(self):
        return self.bucket.size(self.folder) / self.size

    def write(self, prompts, pause=0.5):
        """The writers take turns. All that they are given must reach the bucket."""
        for _ in range(prompts):
            self.last += 1
            self.live[self.last % len(self.live)].run(job(self.last))
            self.watch(pause)
        while any(rig.cache.tiers["remote"].request_sink.queued for rig in self.live):
            self.watch(0.5)
        assert not any(rig.totals["dropped_blocks:not_uploaded"] for rig in self.live)

    def watch(self, seconds):
        self.world.pass_time(seconds)
        self.peak = max(self.peak, self.fill)

    def hit(self, number):
        reader = self.live[0]
        reader.cache.forget()
        assert reader.reset()
        return remote_hit(reader, job(number, retention={"store": False}))


def levels(rig):
    return rig.cache.manager.report().levels


def test_one_engine_collects_and_the_longest_unused_go(start):
    fleet = Fleet(start, 3, 30)
    for _ in range(4):
        fleet.write(15)
        served(fleet.rigs[1], job(0))
        assert fleet.rigs[1].wait_until_stored()
    assert fleet.fill > 0.8 and fleet.peak <= FULL
    assert len(fleet.holders) == 1 and fleet.bucket.requests["whole listing"] == 1
    assert [fleet.hit(number) for number in (0, 1, fleet.last)] == [HIT, 0, HIT]


def test_every_engine_shows_the_buckets_size_and_evictions(start):
    fleet = Fleet(start, 2, 12)
    reader = start(PLAIN.but(remote_mode="read-only"), sharing=fleet.rigs[0], **QUICK)
    fleet.write(24)
    fleet.world.pass_time(100)
    evicted = 8 * 24 - 2 * len(fleet.bucket.objects(fleet.folder))
    for rig in (*fleet.rigs, reader):
        assert levels(rig)["budget_bytes:remote"] == fleet.size
        assert levels(rig)["held_bytes:remote"] / fleet.size == pytest.approx(fleet.fill, abs=0.01)
        assert rig.totals["evicted_blocks:remote"] == pytest.approx(evicted, rel=0.05)


def test_no_upload_waits_for_a_listing(start):
    fleet = Fleet(start, 2, 20)
    fleet.bucket.list_seconds = 60.0
    served(fleet.rigs[0], job(1000))
    assert len(fleet.bucket.objects(fleet.folder)) == 4
    fleet.world.pass_time(70)
    began = fleet.world.now
    fleet.write(30, pause=0.1)
    assert fleet.world.now - began < 60 and fleet.peak <= FULL
    assert fleet.bucket.requests["whole listing"] == 1


@pytest.mark.parametrize("writers", [12, pytest.param(48, marks=pytest.mark.soak)])
def test_idle_writers_that_wake_together_stay_within_the_size(start, writers):
    fleet = Fleet(start, writers, 12)
    fleet.write(12)
    fleet.world.pass_time(65)
    fleet.bucket.latency = 0.03
    fleet.write(writers, pause=0.0)
    # The board comes on top of the size, with a note for each writer.
    notes = fleet.folder.glob("bucket/*/kvtier-board/**/*")
    board = sum(path.stat().st_size for path in notes if path.is_file())
    assert board <= 100 * writers
    assert 0.85 < fleet.peak - board / fleet.size <= 1


def test_a_paused_writer_is_counted_and_visible(start, monkeypatch):
    fleet = Fleet(start, 1, 12)
    (rig,) = fleet.rigs
    fleet.write(12)
    rig.runtimes[-1].process.is_frozen = True
    pauses = rig.totals["remote_pauses:"]
    rig.run(*map(job, range(100, 104)))
    fleet.watch(10)
    assert levels(rig)["remote_paused:"] and rig.totals["remote_pauses:"] > pauses
    assert not rig.wait_until_stored() and fleet.peak <= FULL
    fleet.watch(300)  # Its turn has then timed out, and the engine has started another.
    assert rig.wait_until_stored() and not levels(rig)["remote_paused:"]


def its_engine_dies(holder):
    holder.crash()


def its_engine_freezes(holder):
    holder.runtimes[-1].is_frozen = True


def its_process_dies(holder):
    holder.runtimes[-1].process.close()


def its_process_cannot_start(holder):
    def refuse(*_):
        raise PermissionError("no")

    holder.runtimes[-1].start_process = refuse
    its_process_dies(holder)


@pytest.mark.parametrize(
    "trouble", [its_engine_dies, its_engine_freezes, its_process_dies, its_process_cannot_start]
)
def test_the_next_collector_goes_on_without_a_listing(start, trouble):
    fleet = Fleet(start, 3, 20)
    fleet.write(24)
    (holder,) = fleet.holders
    trouble(holder)
    began = fleet.world.now
    fleet.write(12)
    assert fleet.world.now - began < 2 * TAKEOVER
    for runtime in holder.runtimes:
        runtime.is_frozen = False
    fleet.write(12)
    assert len(fleet.holders) == 1 and fleet.bucket.requests["whole listing"] == 1
    assert fleet.fill > 0.75 and fleet.peak <= FULL
    assert (fleet.hit(20), fleet.hit(fleet.last)) == (0, HIT)


def test_rival_collectors_do_no_harm(start, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Election, "_is_anothers", lambda *_: False)
        fleet = Fleet(start, 3, 20)
        fleet.bucket.latency = 0.03
        fleet.write(45)
        assert len(fleet.holders) == 3
    assert fleet.fill > 0.75 and fleet.peak <= 1.1 and fleet.hit(fleet.last) == HIT
    fleet.watch(2 * LOOK_SECONDS)
    assert len(fleet.holders) == 1


def test_a_survey_goes_on_from_its_saved_position(start, monkeypatch):
    monkeypatch.setattr(survey, "SLICE_PARTS", 4)
    monkeypatch.setattr(collector, "_SAVE_SECONDS", 0.0)
    fleet = Fleet(start, 2, 100)
    fleet.write(15, pause=0.0)
    listed = []
    real = survey._as_object
    monkeypatch.setattr(survey, "_as_object", lambda *part: listed.append(part[0]) or real(*part))
    for rig in fleet.rigs:
        rig.crash()
    for folder in ("claims", "catalog"):  # So only a survey can find the objects.
        for path in fleet.folder.glob(f"bucket/*/{folder}/*"):
            path.unlink()
    for rig in fleet.rigs:
        rig.start()
    assert fleet.world.wait(lambda: len(listed) >= 32, 60)
    fleet.holders[0].crash()
    fleet.watch(2 * TAKEOVER)
    objects = [path for path in listed if "-span-" in path]
    assert len(set(objects)) == 60 and len(objects) <= 60 + 3 * survey.SLICE_PARTS
    held = levels(fleet.holders[0])["held_bytes:remote"]
    assert held / fleet.size == pytest.approx(fleet.fill, abs=0.005)


@pytest.mark.parametrize(
    "lost", ["catalog/*.head", "catalog/*.rows0", "catalog/*", "lease", "tally"]
)
@pytest.mark.parametrize("how", ["deleted", "damaged"])
def test_the_collectors_own_files_can_be_lost(start, lost, how):
    fleet = Fleet(start, 1, 10)
    fleet.write(10)
    paths = list(fleet.folder.glob(f"bucket/*/{lost}"))
    assert paths
    for path in paths:
        path.unlink() if how == "deleted" else path.write_bytes(path.read_bytes()[:-1])
    fleet.rigs[0].restart()
    fleet.write(10)
    assert fleet.fill > 0.6 and fleet.peak <= 1.1 and fleet.hit(fleet.last) == HIT


@pytest.mark.soak
def test_what_a_killed_writer_never_reported_is_found(start):
    fleet = Fleet(start, 2, 60)
    fleet.watch(10)
    (holder,) = fleet.holders
    (other,) = set(fleet.rigs) - {holder}
    served(other, job(1000))
    other.crash()
    fleet.watch(1300)
    assert not list(fleet.folder.glob("bucket/*/claims/*"))
    assert levels(holder)["held_bytes:remote"] == pytest.approx(fleet.fill * fleet.size, abs=1000)


@pytest.mark.parametrize("trouble", [None, its_engine_dies, its_engine_freezes])
def test_one_engine_sweeps_for_the_fleet(start, trouble):
    age = 160
    fleet = Fleet(start, 4, 100, settings={"max_age_s": age})
    born = fleet.world.now
    fleet.write(1)
    fleet.watch(born + age - 26 - fleet.world.now)
    assert len(fleet.bucket.objects(fleet.folder)) == 4
    sweeps = (age - 26) / (age / 16)
    assert fleet.bucket.requests["whole listing"] <= sweeps + 5
    if trouble:
        trouble(*fleet.holders)
    while fleet.world.now < born + age + 1:
        # The gauge also shows the moment that an engine's sweep of its own memory takes.
        assert all(levels(rig)["erasure_overdue_seconds:"] < 0.1 for rig in fleet.live)
        fleet.watch(1)
    assert not fleet.bucket.objects(fleet.folder)


def test_every_engine_sweeps_while_none_can_write_the_lease(start):
    fleet = Fleet(start, 2, 100, settings={"max_age_s": 64})
    fleet.write(1)
    fleet.bucket.refuses = lambda name, path: name == "write"
    fleet.holders[0].crash()
    fleet.watch(64)
    assert fleet.live[0].cache.tiers["remote"]._election.role is Role.UNLED
    assert not fleet.bucket.objects(fleet.folder)


def test_an_object_that_cannot_be_deleted_does_not_stop_eviction(start, monkeypatch):
    fleet = Fleet(start, 1, 10)
    fleet.write(1)
    locked = fleet.bucket.objects(fleet.folder)[0]
    fleet.watch(2)

    def refuse(real, store, paths):
        if any(path.endswith(locked.name) for path in paths):
            raise refusal("it is locked")
        real(store, paths)

    wrap(monkeypatch, FolderStore, "delete", refuse)
    fleet.write(16)
    assert locked.exists() and fleet.rigs[0].totals["faults:remote"] and fleet.peak <= FULL


def test_a_claim_whose_check_failed_is_withdrawn(start):
    fleet = Fleet(start, 1, 100)
    failures = iter([True] * 3)
    fleet.bucket.refuses = lambda name, path: path == "tally" and next(failures, False)
    fleet.write(1)
    assert fleet.rigs[0].totals["faults:remote"] == 3 and fleet.rigs[0].wait_until_stored()
    assert all(path.stat().st_size for path in fleet.folder.glob("bucket/*/claims/*"))


def test_a_sweep_that_reached_far_ahead_does_not_put_off_the_next(start):
    fleet = Fleet(start, 1, 100, settings={"max_age_s": 160})
    (rig,) = fleet.rigs
    born = fleet.world.now
    served(rig, job(length=20))
    fleet.bucket.list_seconds = 50.0
    fleet.watch(100)
    fleet.bucket.list_seconds = 0.0
    fleet.watch(45)
    served(rig, job())  # Its chain is as old as its first block.
    fleet.watch(born + 161 - fleet.world.now)
    assert not fleet.bucket.objects(fleet.folder)
