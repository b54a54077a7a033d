"""One seed's whole life: the shape, the settings, the traffic, the operator and the faults."""

import dataclasses
import math
import random
import shutil
import tempfile

from kvtier.tiering._disk.idle_erasure import erase_idle_shards
from kvtier.tiering._ledger.origins import Erasure, tenant_of
from kvtier.tiering._policy.registry import POLICIES

from . import bucket, drive
from .engine import Rig
from .fleet import Fleet
from .purges import assert_erased, receipts_in, start_purge, traces
from .shapes import DRAFTS, SHAPES
from .traffic import SALTS, Traffic

_CAUSES = {
    "checksum": ["damage", "damage_bucket"],
    "remote": ["break_bucket"],
    "remote_aside": ["break_bucket"],
    "device_copy": ["break_copies"],
    "disk_error": ["damage", "break_drive"],
    "disk_full": ["break_drive"],
    "disk_stalled": ["break_drive"],
    "flusher": ["break_actor", "break_drive"],
}


def choose_setup(chance, shape=None):
    setup, pick = SHAPES[shape or chance.choice(list(SHAPES))], chance.choice
    longest = pick((96, 160, 256)) * (scale := setup.longest // 256)
    # The pool must hold one request, and is never far above that, so that it stays under pressure.
    least = (longest // setup.block_size + 2) * len(setup.groups)
    least += DRAFTS * (setup.eagle and "recurrent" in setup.groups)
    if scale > 1:  # Windows of small blocks hold whole steps, and two can be under way.
        least = 260
    disk = pick((0, 16, 60, 300, 300, 300))
    setup = setup.but(
        longest=longest,
        device_blocks=least + pick((0, 4, least // 2, least, 2 * least)),
        host_blocks=pick((16, 16, 32, 64, 160)) if disk or chance.random() < 0.95 else 0,
        disk_blocks=disk,
        drives=pick((1, 1, 2, 3)),
        disk_mode="write-only" if chance.random() < 0.05 else "read-write",
        policy=pick(sorted(POLICIES)),
        asynchronous=pick((False, True)),
        scheduling=pick(("fcfs", "priority")),
        step_tokens=pick((24, 64, 256)),
        prefill_chunk=pick((0, 0, 20, 48)),
        most_requests=pick((2, 4, 8)),
        whole_prompt_must_fit=pick((False, True)),
        checkpoint_every=pick((0, 0, None)),
        vllm_events=chance.random() < 0.7,
        most_loads=pick((None, None, 1, 2, 16)),
        most_loads_a_step=pick((None, None, None, 1, 2)),
        blocking=pick((False, True)),
        piece_blocks=pick((1, 3, 64)),
        settings={"disk_write_limit": "10MiB"} if disk and chance.random() < 0.05 else {},
        ray=bool(disk) and chance.random() < 0.3,
        busy_fills=pick((1, 4)),
        waste=pick((0.15, 10)),
        patience=pick((math.inf, 0.25, 0.01, 0.001, 0.001)),
        busy_requests=pick((1, 2, 32)),
    )
    limits = {
        "tenant_share": pick((1, 1, 1, 0.5, 0.2, 0)),
        "max_age_s": pick((None,) * 9 + (3, 40)),
    }
    # By a chance of its own, so that each seed draws all else as it would without it.
    apart = random.Random(f"priority share {chance.getstate()}")
    limits["priority_share"] = apart.choice((0.5, 0.5, 0.5, 0.1, 0, 1))
    return setup.but(settings=setup.settings | limits, is_checked=False)


def with_remote(setup, chance):
    pick, groups = chance.choice, len(setup.groups)
    return setup.but(
        host_blocks=max(setup.host_blocks, 16 * groups),
        remote_blocks=pick((60, 300, 2000, 2000)) * groups,
        remote_mode=pick(("read-write",) * 9 + ("write-only",)),
        encrypted=chance.random() < 0.3,
        span=pick((32, 48)),
    )


def run(seed, steps, shape=None, audit_every=1, folder=None, log=None, fleet=None, remote=None):
    """Gives the rig, stopped. An error says how to replay it."""
    chance = random.Random(seed)
    setup, life = choose_setup(chance, shape), Life
    if fleet or (fleet is None and chance.random() < 0.25):
        life = Fleet
        share = {key: setup.settings[key] for key in ("tenant_share", "priority_share")}
        host, disk = setup.host_blocks or 16, setup.disk_blocks or 60
        setup = setup.but(host_blocks=host, disk_blocks=disk, ray=False, settings=share)
    # By a chance of its own, so that the other seeds are as they would be without it.
    if remote or (remote is None and random.Random(f"remote {seed}").random() < 0.3):
        setup = with_remote(setup, chance)
    with tempfile.TemporaryDirectory(prefix="kvtier-rig-", dir=folder) as root:
        rig = Rig(setup, root, seed, audit_every)
        try:
            with rig:
                life(rig, chance, log or (lambda _: None)).play(steps)
        except Exception as error:
            replay = f"python -m tests.rig.soak --seed {seed} --steps {steps}"
            error.add_note(f"Seed {seed} failed in step {rig.counts['steps']} of {rig.setup}")
            replay += {True: " --fleet", False: " --no-fleet", None: ""}[fleet]
            replay += " --remote" * bool(remote)
            error.add_note(f"Replay it: {replay}" + (f" --shape {shape!r}" if shape else ""))
            raise
    return rig


def _can_beat_events(rig):
    """Events show neither tails, nor the blocks that a hit borrows from another prompt's link."""
    shape = rig.cache.engine.shape
    return shape.match_unit or any(chain.leaves for chain in shape.chains)


class Life:
    def __init__(self, rig, chance, log):
        self._rig, self._chance, self._log = rig, chance, log
        self._traffic = Traffic(chance, rig.setup.longest - 48, chance.choice((0, 0, 0.3)))
        self._queue = chance.choice((1, 3, 6, 12))
        self._heal_at = None
        rig.audit.lag = chance.choice((1, 1, 1, 7))
        # Each life has only some kinds of trouble, so that none is always hidden by another.
        operator = [self.reset, self.pause, self.sleep, self.restart, self.restart, self.purge]
        faults = [self.damage, self.break_drive, self.break_drive, self.break_copies]
        self._acts = [self.abort, self.abort, self.idle, self.probe, self.probe]
        self._acts += [act for act in operator + faults if chance.random() < 0.4]
        self._acts += [self.change_speed] * 2 * rig.setup.blocking
        self._acts += [self.break_actor] * 2 * rig.setup.ray
        if rig.setup.remote_blocks:
            self._bucket_faults = [
                act for act in (self.break_bucket, self.damage_bucket) if chance.random() < 0.5
            ]
            self._acts += [self.lose_disk, *[self.hand_over] * 3, *self._bucket_faults]
        # These cost all that the tiers hold, so they are rarer.
        self._acts += [act for act in (self.reload, self.swap_weights) if chance.random() < 0.15]

    def play(self, steps):
        rig, chance = self._rig, self._chance
        self.change_speed()
        while rig.counts["steps"] < steps:
            if chance.random() < 0.03:
                act = chance.choice(self._acts)
                self._log(f"step {rig.counts['steps']}, {rig.world.now:.3f} s: {act.__name__}")
                act()
                rig.counts[act.__name__] += 1
            self.serve(1)
        self.heal()
        rig.settle()
        rig.wait_for_disk()
        self.probe()
        counts = rig.counts + rig.totals
        for fault, causes in _CAUSES.items():
            explained = any(counts[cause] for cause in causes)
            assert explained or not counts[f"faults:{fault}"], f"a {fault} fault without a cause"

    def serve(self, steps, without=""):
        rig, chance = self._rig, self._chance
        for _ in range(steps):
            while len(rig.jobs) < self._queue and (not rig.jobs or chance.random() < 0.4):
                job = self._traffic.job()
                rig.submit(dataclasses.replace(job, salt=None) if job.salt == without else job)
            rig.step()
            if self._heal_at and rig.world.now >= self._heal_at:
                self.heal()

    def abort(self):
        rig = self._rig
        loading = [job for job in rig.jobs.values() if job.name in rig.cache.admission.parked]
        if jobs := loading or list(rig.jobs.values()):
            rig.abort(self._chance.choice(jobs))

    def idle(self):
        self._rig.drain()
        self._rig.world.pass_time(self._chance.choice((0.01, 1, 40)))

    def probe(self):
        """In a quiet engine, the events alone must tell exactly what a request will find."""
        rig, job = self._rig, self._traffic.job()
        self.heal()
        rig.settle()
        if job.embedded is not None or not rig.audit.every:
            return  # The index does not know embeddings.
        if rig.cache.settings.max_age_s:
            return  # Blocks can expire at any moment.
        if rig.cache.disk and rig.cache.disk.state == "aside":
            rig.wait_for_disk()
            rig.settle()
        predicted, before = rig.audit.predict(job), rig.totals.copy()
        was_held_back = rig.cache.writer and len(rig.cache.writer.backlog) > 0
        (cached,) = rig.run(job)
        change = rig.totals - before
        has_failed = change["misses:load_failed"] or change["faults:checksum"]  # Or a read ahead.
        if rig.setup.remote_blocks:  # Events do not tell of it.
            gave_up = has_failed or change["misses:too_slow"] or change["misses:not_ready"]
            assert cached >= predicted.tokens or gave_up
        elif has_failed:
            assert rig.audit.damaged, "a load failed for no reason"
        elif change["misses:too_slow"]:  # A load that was given up can be made good from the host.
            assert cached <= predicted.tokens or _can_beat_events(rig)
        elif change["misses:not_ready"] and was_held_back:
            assert change["stored_blocks:disk"], "no write took the host slot"
        elif cached < predicted.tokens and change["dropped_blocks:host_refused"]:
            assert rig.cache.engine.shape.sparse  # No room for blocks past the device's own hit.
        elif cached != predicted.tokens and not (
            cached > predicted.tokens and _can_beat_events(rig)
        ):
            raise AssertionError(f"{cached} tokens were cached, but not {predicted}: {change}")
        rig.counts["predictions"] += 1

    def reset(self):
        self._rig.reset(self._chance.random() < 0.7, connector=self._chance.random() < 0.2)

    def pause(self):
        self._rig.pause(self._chance.choice(("abort", "wait", "keep")))
        self._rig.world.pass_time(self._chance.choice((0, 0.01, 10)))
        self._rig.resume()

    def sleep(self):
        rig, pick = self._rig, self._chance.choice
        rig.sleep(pick(("abort", "wait", "keep")), connector=pick((False, True, True)))
        rig.world.pass_time(pick((0, 0.01, 10)))
        rig.wake_up()

    def reload(self):
        rig, pick = self._rig, self._chance.choice
        if reset_first := pick((False, True)):
            rig.pause("keep")
            rig.reset(running=True)
        rig.reload_weights()
        if not reset_first:
            self.serve(pick((0, 20)))
            rig.reset(running=True, connector=pick((False, True)))
        rig.model.mixed = False
        rig.resume()

    def swap_weights(self):
        """In a way that no hook sees. The next engine has the checkpoint's weights again."""
        rig, pick = self._rig, self._chance.choice
        rig.pause("keep")
        rig.world.pass_time(0.1)
        rig.reload_weights("set_weights")
        rig.resume()
        self.serve(pick((0, 20)))
        if pick((False, True)):  # The change is undone, perhaps before any check has seen it.
            rig.pause("keep")
            rig.world.pass_time(0.1)
            rig.reload_weights("set_weights", 0)
            rig.resume()
        assert rig.reset(running=True)
        rig.model.mixed = False

    def restart(self):
        rig, chance = self._rig, self._chance
        if chance.random() < 0.3 and rig.cache.writer:
            rig.wait_until_stored()
        rig.bucket.fault = None  # A refusal would stop the start.
        rig.finish_device_work()
        rig.crash()
        if chance.random() < 0.3:
            rig.write_adapter("red")
        if chance.random() < 0.15:
            rig.checkpoint = 1 - rig.checkpoint
        read_only = (
            chance.random() < 0.2 and len(list(rig.folder.glob("drive*"))) == rig.setup.drives
        )
        rig.setup = rig.setup.but(disk_mode="read-only" if read_only else "read-write")
        if rig.setup.disk_blocks >= 60 and chance.random() < 0.2:
            rig.setup = rig.setup.but(disk_blocks=rig.setup.disk_blocks // 3)
        rig.start()

    def purge(self):
        rig, salt = self._rig, self._chance.choice(SALTS)
        if rig.setup.disk_mode == "read-only" and rig.setup.disk_blocks:
            return
        reply = start_purge(rig, salt, 1000.0)
        for _ in range(40):
            self.serve(not reply.done(), without=salt)
        self.heal()
        rig.drain()
        assert rig.world.wait(reply.done, 1000)
        if problems := [r.problem for r in receipts_in(reply) if r.problem and not r.left_at]:
            # The drive or the bucket was failing.
            causes = "break_drive", "damage", "break_bucket"
            assert any(rig.counts[cause] for cause in causes), problems
            reply = start_purge(rig, salt, 1000.0)
            assert rig.world.wait(reply.done, 1000)
        assert_erased(reply)
        jobs = [job for job in self._traffic.past if job.salt == salt and job.name]
        # A swap puts the tenant's bytes in the slots of others, where nothing can know of them.
        found = traces(rig, jobs) if jobs and not rig.counts["swapped_records"] else []
        # Another checkpoint's shards are left to the command.
        if others := [place for place in found if "/kvtier-" in place]:
            assert not any(rig.cache.engine.identity.store in place for place in others), others
            finished = [part for receipt in receipts_in(reply) for part in receipt.finished]
            roots, erasure = rig.cache.disk_settings.disk_path, Erasure(tenant_of(salt))
            assert not any(each.problem for each in erase_idle_shards(roots, erasure, finished))
            found = traces(rig, jobs)
        assert not found, f"the purge left traces in {found}"
        rig.purges[salt] += 1

    def damage(self):
        if folders := self._rig.shard_folders():
            self._rig.audit.damaged = True
            harm = self._chance.choice(drive.DAMAGE)
            harm(self._chance.choice(folders), 4096, self._chance)
            self._rig.counts["swapped_records"] += harm is drive.swap

    def lose_disk(self):
        """As a replica on a new machine."""
        rig, rig.bucket.fault = self._rig, None
        rig.finish_device_work()
        rig.crash()
        for root in rig.folder.glob("drive*"):
            shutil.rmtree(root)
        rig.setup = rig.setup.but(disk_mode="read-write")
        rig.start()

    def hand_over(self):
        """The latest prompts come again, on a replica that can find them only in the bucket."""
        rig, chance = self._rig, self._chance
        self.heal()
        rig.settle()
        self.lose_disk()
        for job in self._traffic.past[-6:]:
            rig.submit(self._traffic.again(job))
        if self._bucket_faults:
            self.serve(chance.randrange(4))
            (fault := chance.choice(self._bucket_faults))()
            rig.counts[fault.__name__] += 1

    def damage_bucket(self):
        if objects := self._rig.bucket.objects(self._rig.folder):
            harm = self._chance.choice(bucket.DAMAGE)
            harm(self._chance.choice(objects), objects, self._chance)
            self._rig.counts["swapped_records"] += harm is bucket.swap

    def break_bucket(self):
        self._rig.bucket.fault = self._chance.choice(bucket.FAULTS)
        self._heal_at = self._rig.world.now + self._chance.choice((0.02, 0.2, 8, 50))

    def break_drive(self):
        rig, pick = self._rig, self._chance.choice
        rank = pick((None, *range(len(rig.workers))))
        rig.drive.fail(pick(("hung", *rig.drive.FAULTS)), rank, after=self._chance.randrange(6))
        self._heal_at = rig.world.now + pick((0.02, 0.2, 8, 50))

    def change_speed(self):
        drive, pick = self._rig.drive, self._chance.choice
        drive.read_seconds, drive.write_seconds = pick((0, 0.003, 0.03, 0.03)), pick((0, 0, 0.003))

    def break_copies(self):
        self._chance.choice(self._rig.workers).device.failing = True
        self._heal_at = self._rig.world.now + self._chance.choice((0.02, 0.2))

    def break_actor(self):
        rig, pick = self._rig, self._chance.choice
        if actors := rig.cluster.alive:
            actor = pick(actors)
            actor.kill() if pick((False, True)) else setattr(actor, "frozen", True)
            self._heal_at = rig.world.now + pick((0.02, 0.2, 8, 50))

    def heal(self):
        self._heal_at = None
        self._rig.cluster.thaw()
        self._rig.drive.heal()
        self._rig.bucket.fault = None
        for worker in self._rig.workers:
            worker.device.failing = False
