"""One seed's whole life: the shape, the settings, the traffic, the operator and the faults."""

import dataclasses
import math
import random
import secrets
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from kvtier.tiering._ledger.table import DISK, SHARED
from kvtier.tiering._policy.registry import POLICIES
from kvtier.tiering._scheduler.engine_client import EngineClient

from . import bucket, drive
from .engine import Rig
from .fleet import Fleet, Pool
from .oracle import Damage, Oracle, spy_on
from .purges import assert_erased, problems_left, receipts_in, start_purge, traces
from .shapes import DRAFTS, SHAPES, SMALL_SHAPES
from .traffic import SALTS, Traffic
from .world import PACES

# What a run of seeds has to show, and the counter that shows it.
GOALS = {
    "a hit on the device": "hit_tokens:gpu",
    "a hit in host memory": "hit_tokens:cpu",
    "a hit in the own shard": "blocks from the own shard",
    "a hit in another engine's shard": "blocks from other shards",
    "a hit on a peer": "hit_tokens:peer",
    "a hit in the bucket": "hit_tokens:remote",
    "a purge": "erased_blocks:purge",
    "an eviction from the device": "evicted_blocks:gpu",
    "an eviction from host memory": "evicted_blocks:cpu",
    "an eviction from the disk": "evicted_blocks:disk",
    "a block that was read ahead": "read_ahead_blocks:used",
    "a failed load": "misses:load_failed",
    "a prediction": "predictions",
}
_MOST_STEPS_A_REQUEST = 200  # The longest request, in the smallest chunks, takes about half.
_CAUSES = {
    "checksum": ["damage", "damage_bucket"],
    "remote": ["break_bucket"],
    "remote_aside": ["break_bucket"],
    "device_copy": ["break_copies"],
    "disk_error": ["damage", "break_drive"],
    "disk_full": ["break_drive"],
    "disk_stalled": ["break_drive"],
    "board": ["break_bucket", "break_drive", "damage"],
    "erasure": ["break_bucket", "break_drive", "damage"],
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


def pooled_setup(chance, shape=None):
    setup = SHAPES[shape or chance.choice(SMALL_SHAPES)]
    return setup.but(
        ray=True,
        settings={"pool": "p"},
        disk_blocks=chance.choice((0, 300)),
        asynchronous=chance.choice((False, True)),
    )


def _choose_life(seed, chance, shape, fleet, remote, pool):
    """Each of `fleet`, `remote` and `pool` is left to the seed if it is None."""
    # A pool and a bucket each have a chance of their own, so that they change no other seed.
    if pool is None:
        pool = not (fleet or remote) and random.Random(f"has a pool {seed}").random() < 0.05
    if pool:
        return Pool, pooled_setup(chance, shape)
    life = Life
    setup = choose_setup(chance, shape)
    if fleet is None:
        fleet = chance.random() < 0.25
    if fleet:
        life = Fleet
        setup = setup.but(
            host_blocks=setup.host_blocks or 16,
            disk_blocks=setup.disk_blocks or 60,
            ray=False,
            settings={key: setup.settings[key] for key in ("tenant_share", "priority_share")},
        )
    if remote is None:
        remote = random.Random(f"remote {seed}").random() < 0.3
    if remote:
        setup = with_remote(setup, chance)
    return life, setup


def run(
    seed,
    steps,
    shape=None,
    audit_every=1,
    folder=None,
    log=None,
    fleet=None,
    remote=None,
    pool=None,
):
    """Gives the rig, stopped. An error says how to replay it."""
    chance = random.Random(seed)
    life, setup = _choose_life(seed, chance, shape, fleet, remote, pool)
    with tempfile.TemporaryDirectory(prefix="kvtier-rig-", dir=folder) as root:
        rig = Rig(setup, root, seed, audit_every, Pool.PACES if life is Pool else PACES)
        try:
            with _seeded_secrets(seed), rig, _counting_shards(rig):
                life(rig, chance, log or (lambda _: None)).play(steps)
            requests = rig.counts["requests"]
            assert requests >= steps // _MOST_STEPS_A_REQUEST, f"only {requests} requests finished"
        except Exception as error:
            replay = f"python -m tests.rig.soak --seed {seed} --steps {steps}"
            for name, choice in (("fleet", fleet), ("remote", remote), ("pool", pool)):
                if choice is not None:
                    replay += f" --{name}" if choice else f" --no-{name}"
            if shape:
                replay += f" --shape {shape!r}"
            error.add_note(f"Seed {seed} failed in step {rig.counts['steps']} of {rig.setup}")
            error.add_note(f"Replay it: {replay}")
            raise
    return rig


def unreached(counts):
    """The goals that a run of seeds with these counts has missed."""
    return [goal for goal, counter in GOALS.items() if not counts[counter]]


def _seeded_secrets(seed):
    """Random names and ids decide which partition or peer comes first, so a replay needs them."""
    chance = random.Random(f"secrets {seed}")
    return mock.patch.multiple(secrets, token_bytes=chance.randbytes, randbits=chance.getrandbits)


def _counting_shards(rig):
    """Counts the blocks that loads bring from each kind of shard, which no metric tells apart."""

    def complete_loads(real, client, results, over):
        [cache] = [each for each in rig.world.caches if each.client is client]
        ending = [load for name, load in cache.admission.loading.items() if name in over]
        kept = real(client, results, over)
        for load in ending:
            for source, segment in load.hit.segments.items():
                if source.name == "disk" and not load.miss:
                    own = cache.ledger.where.those_in(segment.rows, DISK)
                    others = set(cache.ledger.where.those_in(segment.rows, SHARED)) - set(own)
                    rig.counts["blocks from the own shard"] += len(own)
                    rig.counts["blocks from other shards"] += len(others)
        return kept

    return spy_on(EngineClient, "complete_loads", complete_loads)


class Life:
    def __init__(self, rig, chance, log):
        self._rig, self._chance, self._log = rig, chance, log
        self._traffic = Traffic(chance, rig.setup.longest - 48, chance.choice((0, 0, 0.3)))
        self._queue = chance.choice((1, 3, 6, 12))
        self._heal_at = None
        self._damage = Damage()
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
        Oracle(rig, self._damage).check(job)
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
        if problems := problems_left(reply):
            # The drive or the bucket was failing.
            causes = "break_drive", "damage", "break_bucket"
            assert any(rig.counts[cause] for cause in causes), problems
            self._remove_broken_shards(reply)
            reply = start_purge(rig, salt, 1000.0)
            assert rig.world.wait(reply.done, 1000)
        assert_erased(reply)
        jobs = [job for job in self._traffic.past if job.salt == salt and job.name]
        # A swap puts the tenant's bytes in the slots of others, where nothing can know of them.
        found = traces(rig, jobs) if jobs and not rig.counts["swapped_records"] else []
        assert not found, f"traces are left: {found}"
        rig.purges[salt] += 1

    def _remove_broken_shards(self, reply):
        """A deleted folder looks like a drive that is not mounted, so an operator has to decide."""
        for receipt in receipts_in(reply):
            if self._rig.counts["deleted_folders"] and "it spans" in (receipt.problem or ""):
                for folder in self._rig.folder.glob(f"drive*/{Path(receipt.place).name}-rank*"):
                    shutil.rmtree(folder)

    def damage(self):
        if folders := self._rig.shard_folders():
            harm = self._chance.choice(drive.DAMAGE)
            folder = self._chance.choice(folders)
            self._damage.to_shard(self._rig, folder, harm, self._chance)
            self._rig.counts["swapped_records"] += harm is drive.swap
            self._rig.counts["deleted_folders"] += harm is drive.delete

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
            self._damage.to_object(self._chance.choice(objects), harm, objects, self._chance)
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
