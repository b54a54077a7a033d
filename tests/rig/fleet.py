"""One seed's life of several engines: a fleet that shares a folder, or a pool of peers."""

import contextlib
import dataclasses
import itertools
from collections import defaultdict

from kvtier.tiering._disk.reclaim import GRACE_SECONDS
from kvtier.tiering._disk.tier import DiskTier
from kvtier.tiering._ledger.table import DISK, SHARED
from tests.stores import du

from .engine import Rig
from .moves import job as numbered_job
from .oracle import spy_on
from .purges import assert_erased, assert_no_traces, start_purge
from .traffic import SALTS, Traffic

NEWS_SECONDS = 10.0
_LONG = 209  # Peers are asked only for long prompts.


def disk_bytes(rig):
    return sum(du(root) - root.lstat().st_blocks * 512 for root in rig.folder.glob("drive*"))


def _links_with_borrowed_leaves(reader, writer):
    """The writer's links that the reader can serve, but with a leaf that it has on another link.

    Two links can need the same block, and engines may differ in which has it under its own key.
    Events do not show a borrowed leaf.
    """
    ours, theirs = reader.cache.ledger, writer.cache.ledger.blocks
    links = []
    for link, leaves in theirs.leaves.items():
        rows = [ours.blocks.find(theirs.contents.key(row)) for row in (link, *leaves)]
        is_served = ours.where.those_in(rows, DISK | SHARED) == rows
        if is_served and any(ours.blocks.parent[leaf] != rows[0] for leaf in rows[1:]):
            links.append(link)
    return set(writer.audit._names(links))


class Fleet:
    """Up to three engines on one folder, which are deployed, killed, resized and purged.

    The first rig stays in its `with` block throughout, though its engine comes and goes.
    """

    def __init__(self, first, chance, log):
        self._chance, self._log, self._world = chance, log, first.world
        self._first, self._setup = first, first.setup
        self._traffic = Traffic(chance, first.setup.longest - 48, salted=0.3)
        self._rigs = [first]
        self._acts = [self.add, self.add, self.stop, self.kill, self.kill, self.probe, self.probe]
        self._acts += [self.idle, self.outlast_grace, self.purge]
        self._invalidated = defaultdict(set)  # The names of blocks, by the engine's ledger.
        first.drive.has_fallocate = chance.random() < 0.9

    @property
    def _live(self):
        return [rig for rig in self._rigs if rig.scheduler]

    def play(self, steps):
        with contextlib.ExitStack() as others:
            others.enter_context(spy_on(DiskTier, "invalidate", self._note_invalidated))
            for _ in range(2):
                rig = Rig(self._setup, self._first.folder, audit_every=5, beside=self._first)
                self._rigs.append(others.enter_context(rig))
                rig.crash()
            for rig in self._rigs:
                rig.audit.is_alone = False
            self._first.restart()
            while (done := sum(rig.counts["steps"] for rig in self._rigs)) < steps:
                if self._chance.random() < 0.04:
                    act = self._chance.choice(self._acts)
                    self._log(f"step {done}, {self._world.now:.3f} s: {act.__name__}")
                    act()
                    self._first.counts[act.__name__] += 1
                self._serve()
            self.outlast_grace()
            self.probe()
        self._first.crash()
        for rig in self._rigs[1:]:
            self._first.counts += rig.counts
        faults = [name for name in +self._first.counts if name.startswith("faults")]
        assert set(faults) <= {"faults:retention"}, f"{faults} without a cause"

    def add(self):
        pick, blocks = self._chance.choice, self._setup.disk_blocks
        if stopped := [rig for rig in self._rigs if not rig.scheduler]:
            rig, modes = pick(stopped), ("read-write",) * 6 + ("write-only",)
            has_folders = len(list(rig.folder.glob("drive*"))) == rig.setup.drives
            rig.setup = self._setup.but(
                disk_mode=pick(modes + ("read-only",) * has_folders),
                disk_blocks=pick((blocks, blocks, blocks, max(blocks // 3, 16))),
            )
            rig.start()

    def stop(self):
        self._settle()
        (rig := self._chance.choice(self._live)).half.cache.stop(20)
        self.kill(rig)

    def kill(self, rig=None):
        (rig := rig or self._chance.choice(self._live)).finish_device_work()
        rig.crash()
        if not self._live or self._chance.random() < 0.5:
            self.add()

    def idle(self):
        self._settle()
        self._world.pass_time(self._chance.choice((0.5, 3, 30)))

    def outlast_grace(self):
        """The folder must then be within the live writers' budgets."""
        self._settle()
        self._world.pass_time(GRACE_SECONDS + 2 * NEWS_SECONDS)
        writers = [
            rig.cache.disk_settings for rig in self._live if rig.cache.disk_settings.writes_disk
        ]
        budget = sum(each.disk_size for each in writers)
        board = self._first.folder / "drive0" / "kvtier-board"  # It comes on top of the budget.
        used = disk_bytes(self._first) - du(board)
        files = {
            str(p)[-28:]: p.lstat().st_blocks // 8 for p in self._first.folder.glob("drive*/*/*")
        }
        assert not writers or used <= budget, f"{used} bytes on disk, of {budget}: {files}"

    def probe(self):
        """Once the news has spread, each reader announces each writer's blocks, and no others."""
        self._settle()
        before = {rig: rig.audit.on_disk(DISK) for rig in self._live}
        self._world.pass_time(NEWS_SECONDS)
        stored = set().union(*(own & rig.audit.on_disk(DISK) for rig, own in before.items()))
        for rig in (rig for rig in self._live if rig.cache.disk_settings.reads_disk):
            unknown = stored - rig.audit.on_disk() - self._invalidated[rig.cache.ledger]
            for writer in self._live:
                unknown -= _links_with_borrowed_leaves(rig, writer)
            assert not unknown, f"{len(unknown)} are unknown"
            if rig.audit.stale_places():  # A grace has just ended.
                self._world.pass_time(NEWS_SECONDS)
                assert not rig.audit.stale_places(), "it announces blocks that are gone"

    def purge(self):
        salt, live = self._chance.choice(SALTS), self._live
        writers = [rig for rig in live if rig.cache.disk_settings.writes_disk]
        if not writers:
            return
        # The others hear of it from the board. One that only reads is not waited for.
        reply = start_purge(self._chance.choice(writers), salt)
        for step in itertools.count():
            if reply.done():
                break
            self._serve(without=salt)
            self._world.pass_time(0.05 * (step > 20))  # Steps can be far quicker than drives.
        assert_erased(reply)
        self._settle()
        self._world.pass_time(2 * NEWS_SECONDS)
        if jobs := [job for job in self._traffic.past if job.salt == salt and job.name]:
            others = [rig for rig in self._rigs if rig is not live[0]]
            assert_no_traces(live[0], jobs, others)
        while any(job.salt == salt for rig in live for job in rig.jobs.values()):
            self._serve(without=salt)
        self._first.purges[salt] += 1

    def _note_invalidated(self, real, tier, rows):
        """An engine stops serving what a client invalidates there, though other shards keep it."""
        [rig] = [rig for rig in self._live if rig.cache.ledger is tier._ledger]
        self._invalidated[tier._ledger].update(rig.audit._names(rows))
        real(tier, rows)

    def _serve(self, without=""):
        rig = self._chance.choice(self._live)
        while len(rig.jobs) < 4 and (not rig.jobs or self._chance.random() < 0.4):
            job = self._traffic.job()
            rig.submit(dataclasses.replace(job, salt=None) if job.salt == without else job)
        rig.note_progress()
        rig.step()

    def _settle(self):
        while busy := [rig for rig in self._live if rig.busy]:
            (rig := self._chance.choice(busy)).note_progress()
            rig.step()
        for rig in self._live:
            rig.settle()


class Pool:
    """Two engines that lend each other blocks, through actors that freeze and die."""

    PACES = (0.00002, 0.0003, 0.002)  # At these, the directory answers in time.

    def __init__(self, first, chance, log):
        self._first = first
        self._chance = chance
        self._log = log
        self._traffic = Traffic(chance, 200)
        self._numbers = []  # Of the long prompts so far.

    def play(self, steps):
        first = self._first
        with Rig(first.setup, first.folder / "second", first.seed, 5, beside=first) as second:
            rigs = [first, second]

            def have_met():
                return all(rig.cache.tiers["peer"].membership.peers for rig in rigs)

            assert first.world.wait(have_met, 200), "the peers never met"
            while first.counts["steps"] + second.counts["steps"] < steps:
                self._turn(rigs)
            for rig in rigs:
                rig.settle()
        first.counts += second.counts

    def _turn(self, rigs):
        """Each engine serves one request, and something may go wrong meanwhile."""
        chance = self._chance
        for rig in rigs:
            rig.submit(self._job())
        for _ in range(chance.randrange(6)):
            self._step(rigs)
        if chance.random() < 0.25:
            act = chance.choice((self.abort, self.kill_actor, self.freeze_actor))
            self._log(f"{self._first.world.now:.3f} s: {act.__name__}")
            act()
            self._first.counts[act.__name__] += 1
        while any(rig.busy for rig in rigs):
            self._step(rigs)
        self._first.cluster.thaw()
        self._first.world.pass_time(chance.choice((0.1, 0.1, 5)))

    def abort(self):
        for job in list(self._first.jobs.values()):
            self._first.abort(job)

    def kill_actor(self):
        if actors := self._first.cluster.alive:
            self._chance.choice(actors).kill()

    def freeze_actor(self):
        if actors := self._first.cluster.alive:
            self._chance.choice(actors).frozen = True

    def _step(self, rigs):
        self._chance.choice(rigs).step()

    def _job(self):
        chance = self._chance
        if chance.random() < 0.3:
            return self._traffic.job()
        number = len(self._numbers)
        if self._numbers and chance.random() < 0.6:
            number = chance.choice(self._numbers[-6:])
        self._numbers.append(number)
        return numbered_job(number, _LONG)
