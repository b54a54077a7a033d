"""One seed's life of a fleet that is purged, aged and drained while things go wrong.

Whenever the fleet reports a success, the bytes that are really there are held against it.
"""

import contextlib
import random
from collections import Counter
from unittest import mock

import numpy as np

from kvtier.tiering._board.roll_call import DOWN_SECONDS
from kvtier.tiering._remote import late_writes
from kvtier.tiering._runtime.receipts import problems_in

from . import bucket
from .engine import Rig
from .moves import job
from .purges import command, kv_words, receipts_in, start_purge, traces
from .shapes import SHAPES

MAX_AGE = 48
OBEY_SECONDS = 10.0
_LENGTH = 199
_SPAN = 32
_PACES = (0.00002, 0.0003, 0.002)
_PLACES = ("folder", "bucket", "pool", "folder and bucket", "bucket and pool")
_ROUNDING_SECONDS = 2  # A chain's time is rounded up to a second, and by one more after a purge.


def play(seed, folder, rounds=30, places=None):
    """Gives how often each thing happened."""
    chance = random.Random(f"promises {seed}")
    with contextlib.ExitStack() as running:
        # The late writes here land sooner than this, and a seed would take minutes otherwise.
        running.enter_context(mock.patch.object(late_writes, "LANDING_SECONDS", 60.0))
        fleet = Fleet(chance, folder, places or _PLACES[seed % len(_PLACES)], seed, running)
        for _ in range(rounds):
            fleet.take_turn()
        fleet.finish()
    return fleet.counts


class Fleet:
    """Three engines. Unless they share a folder, each has a disk of its own."""

    def __init__(self, chance, folder, places, seed, running):
        self.counts = Counter()
        self._chance = chance
        self._folder = folder
        self._max_age = chance.choice((None, MAX_AGE))
        self._shares_folder = "folder" in places
        setup = SHAPES[chance.choice(("full", "full", "tensor parallel"))].but(
            device_blocks=64,
            host_blocks=64,
            disk_blocks=1500,
            remote_blocks=8000 * ("bucket" in places),
            span=_SPAN,
            ray="pool" in places,
        )
        self._rigs = []
        for number in range(3):
            settings = {"disk_path": str(self._drive(number)), "max_age_s": self._max_age}
            settings |= {"pool": "p"} if setup.ray else {}
            first = self._rigs[0] if self._rigs else None
            rig = Rig(setup.but(settings=settings), folder, seed, 0, _PACES, beside=first)
            rig.machine = f"machine {number}" if chance.random() < 0.5 else rig.machine
            self._rigs.append(running.enter_context(rig))
        self._first = self._rigs[0]
        self._world = self._first.world
        self._world.pass_time(OBEY_SECONDS)
        # No salt may be a part of another, or a search for it would find both.
        self._tenants = ["tenant 000", "tenant 001"]
        self._jobs = {}  # By number: the job, and when it was last computed from its start.
        self._finished = {rig: [] for rig in self._rigs}  # The numbers, since the engine's start.
        self._erased = []  # The jobs of the tenants whose purges have succeeded.
        self._last_problem = None
        self._acts = [self.serve] * 6 + [self.purge, self.drain, self.idle, self.heal] * 2
        self._acts += [self.check_ages] * 2 * bool(self._max_age)
        self._acts += [self.break_drive, self.freeze]
        self._acts += [self.break_bucket] * 2 * bool(setup.remote_blocks)
        self._acts += [self.break_ray] if setup.ray else [self.kill, self.start, self.start]

    def take_turn(self):
        act = self._chance.choice(self._acts)
        act()
        self.counts[act.__name__] += 1
        if act.__name__.startswith("break"):  # Or the fault would often be over before it mattered.
            self.serve()
            self._world.pass_time(1)
            if self._chance.random() < 0.5:
                self.heal()
            self._chance.choice((self.drain, self.purge, self.serve))()

    def finish(self):
        """Once all is well again, every promise must be kept, and none may have been broken."""
        self.heal()
        while len(self._live) < len(self._rigs):
            self.start()
        limit = self._world.now + 2 * DOWN_SECONDS
        while not self._keeps_every_promise():
            assert self._world.now < limit, f"a healthy fleet still fails: {self._last_problem}"
            self._world.pass_time(45)
        # By now, no write is still to land, and no engine knows of tokens in another's shard.
        self._world.wait(lambda: not self._first.bucket.is_landing, 60)
        self._world.pass_time(2 * OBEY_SECONDS)
        self._assert_gone(self._erased, "of a purged tenant")
        if self._max_age:
            self._world.pass_time(self._max_age - OBEY_SECONDS)
            assert self.check_ages(), "erasure is overdue in a healthy fleet"

    def _keeps_every_promise(self):
        self.serve()
        return self.drain() and self.purge() and (not self._max_age or self.check_ages())

    def serve(self):
        rig = self._chance.choice(self._awake)
        number = len(self._jobs)
        repeatable = [n for n, (each, _) in self._jobs.items() if each.salt in self._tenants]
        if repeatable and self._chance.random() < 0.4:
            number = self._chance.choice(repeatable[-4:])
        salt = self._jobs[number][0].salt if number in self._jobs else None
        each = job(number, _LENGTH, outputs=1, salt=salt or self._chance.choice(self._tenants))
        (cached,) = rig.run(each)
        if not cached or number not in self._jobs:
            self._jobs[number] = each, self._world.now
        self._finished[rig].append(number)

    def idle(self):
        self._pass(self._chance.choice((0.5, 8, 40)))

    def purge(self):
        """The tenant sends nothing more, so that whatever is found of it later is a leftover."""
        salt = self._tenants.pop(0)
        self._tenants.append(f"tenant {int(salt.split()[1]) + 2:03}")
        theirs = [each for each, _ in self._jobs.values() if each.salt == salt]
        reply = start_purge(self._chance.choice(self._awake), salt, 100.0)
        assert self._world.wait(reply.done, 200), "the purge has not ended"
        if problem := problems_in(receipts_in(reply)):
            self._last_problem = problem
            self.counts["purges that failed"] += 1
            self._thaw()
            return False
        self.counts["purges that succeeded"] += 1
        self._erased += theirs
        self._assert_gone(theirs, "of a purged tenant", with_tokens=False)
        return True

    def drain(self):
        rig = self._chance.choice(self._awake)
        reply = command(rig, "drain", 20.0)
        assert self._world.wait(reply.done, 100), "the drain has not ended"
        self._thaw()
        if problem := problems_in(receipts_in(reply)):
            self._last_problem = problem
            self.counts["drains that failed"] += 1
            return False
        self.counts["drains that succeeded"] += 1
        # The latest jobs are still in memory, unless they have been purged or may have expired.
        for number in self._finished[rig][-2:]:
            each, _ = self._jobs[number]
            is_young = not self._max_age or self._is_young(number)
            if each.salt in self._tenants and is_young:
                self._assert_written(rig, each)
        return True

    def check_ages(self):
        """False if an engine says that erasure is overdue, and so promises nothing."""
        self._thaw()
        gauges = (rig.cache.manager.report().levels for rig in self._live)
        if any(levels["erasure_overdue_seconds:"] for levels in gauges):
            self._last_problem = "erasure is overdue"
            self.counts["overdue"] += 1
            return False
        oldest = self._world.now - self._max_age - _ROUNDING_SECONDS
        expired = [each for each, computed_at in self._jobs.values() if computed_at < oldest]
        if expired and not self._first.bucket.is_landing:
            self.counts["ages that were kept"] += 1
            self._assert_gone(expired, "past its age", with_tokens=False)
        return True

    def kill(self):
        self.heal()
        # An engine that is killed takes with it what it knew of writes that may yet land.
        if len(self._live) > 1 and not self._first.bucket.is_landing:
            rig = self._chance.choice(self._live)
            if self._chance.random() < 0.5:
                rig.half.cache.stop(5)
            rig.finish_device_work()
            rig.crash()
            self._finished[rig] = []

    def start(self):
        """An engine that was down must obey the purges that it has missed."""
        self.heal()
        if down := [rig for rig in self._rigs if not rig.scheduler]:
            rig = self._chance.choice(down)
            rig.start()
            self._world.pass_time(OBEY_SECONDS)
            self._assert_gone(self._erased, "of a purge that an engine missed", with_tokens=False)

    def freeze(self):
        """As SIGSTOP does. The next purge, drain or long wait ends it."""
        if len(self._awake) > 1:
            self._chance.choice(self._awake).runtimes[-1].is_frozen = True

    def break_drive(self):
        self._first.drive.fail(self._chance.choice(("full", "broken")))

    def break_bucket(self):
        self._first.bucket.fault = self._chance.choice((*bucket.FAULTS, "late", "late"))

    def break_ray(self):
        self._first.cluster.head.is_down = True

    def heal(self):
        self._thaw()
        self._first.drive.heal()
        self._first.bucket.fault = None
        self._first.cluster.head.is_down = False

    @property
    def _live(self):
        return [rig for rig in self._rigs if rig.scheduler]

    @property
    def _awake(self):
        return [rig for rig in self._live if not rig.runtimes[-1].is_frozen]

    def _drive(self, number):
        return self._folder / f"drive{0 if self._shares_folder else number}"

    def _pass(self, seconds):
        """An engine that is silent for minutes counts as down, so no trouble lasts that long."""
        self._world.pass_time(seconds)
        if seconds > 10:
            self.heal()

    def _thaw(self):
        for rig in self._live:
            rig.runtimes[-1].is_frozen = False

    def _is_young(self, number):
        """A repeat may have loaded an older copy, so only a job that ran once has a known age."""
        runs = sum(finished.count(number) for finished in self._finished.values())
        each, computed_at = self._jobs[number]
        return runs == 1 and not each.cached and self._world.now - computed_at < self._max_age / 2

    def _assert_gone(self, jobs, what, with_tokens=True):
        """The disk of an engine that is down is left until that engine starts again."""
        if not jobs:
            return
        in_use = {self._drive(self._rigs.index(rig)) for rig in self._live}
        spared = [str(self._drive(n)) for n in range(3) if self._drive(n) not in in_use]
        found = traces(self._live[0], jobs, self._live[1:])
        found = [place for place in found if not place.startswith(tuple(spared))]
        if not with_tokens:  # Others may have read those from a shard just before it was erased.
            found = [place for place in found if place.endswith("KV") or "/" in place]
        if "age" in what:  # The tenant has younger blocks too.
            found = [place for place in found if not place.endswith("salt")]
        assert not found, f"traces {what} are left: {found}"

    def _assert_written(self, rig, each):
        stores = {"disk": self._drive(self._rigs.index(rig)).glob("*/data")}
        if rig.setup.remote_blocks:
            stores["bucket"] = rig.bucket.objects(self._folder)
        words = kv_words(rig, [each], tokens=_LENGTH // _SPAN * _SPAN)
        for name, files in stores.items():
            content = b"".join(file.read_bytes() for file in files)
            stored = np.frombuffer(content, np.uint64, len(content) // 8)
            assert np.isin(words, stored).all(), f"a clean drain has not written to the {name}"
