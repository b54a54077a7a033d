"""Short sequences that the directed tests share."""

import random

from kvtier.tiering._ledger.table import DISK as DISK_BIT
from kvtier.tiering._ledger.table import GPU, HOST

from .jobs import Job
from .shapes import Setup

HIT = 128  # What a repeat of the usual prompt finds, in every shape.
DISK = Setup(disk_blocks=300, host_blocks=48)
FORWARD = 0.05
_BITS = {"gpu": GPU, "cpu": HOST, "disk": DISK_BIT}


def pace(rig, read=0.002):
    """A step is two operations on the model's stream. All else is quick."""
    rig.world.steady = True
    rig.world.paces |= {("compute", 0): FORWARD / 2, ("read", 0): read, ("copy", 0): 0.0002}
    rig.world.paces["worker", 0] = 0.0002


def job(number=0, length=HIT + 7, **options):
    return Job(list(random.Random(number).randbytes(length)), **options)


def served(rig, *jobs):
    """Run the jobs. Gives the counters that they moved."""
    before = rig.totals.copy()
    rig.run(*jobs)
    rig.settle()
    return rig.totals - before


def hits(rig, *jobs):
    """Run the jobs. Gives their cached tokens by tier, on which vLLM and the counters agree."""
    moved = served(rig, *jobs)
    found = {tier: n for tier in ("gpu", "cpu", "disk") if (n := moved[f"hit_tokens:{tier}"])}
    assert sum(found.values()) == sum(each.cached for each in jobs)
    return found


def push_out(rig, *tiers, length=200):
    """Serve other prompts until these tiers have lost all that they hold now."""
    rig.settle()
    ledger, bits = rig.cache.ledger, sum(_BITS[tier] for tier in tiers)
    keys = list(map(ledger.blocks.contents.key, ledger.blocks.where(ledger.states.tiers, bits)))
    retention = None if "cpu" in tiers else {"store": False}
    for _ in range(100):
        if not any(ledger.states.tiers[ledger.blocks.find(key)] & bits for key in keys):
            return
        served(rig, job(1000 + rig.counts["steps"], length, retention=retention))
    raise AssertionError(f"the blocks never left {tiers}")


def only_on_disk(rig, *jobs):
    rig.wait_for_disk()
    for each in jobs:  # One at a time, so that the drive keeps up.
        served(rig, each)
    rig.settle()
    assert rig.wait_until_stored()
    rig.restart()
    rig.wait_for_disk()
    return rig


def step_until(rig, condition):
    for _ in range(2000):
        if condition():
            return
        assert rig.busy, "the engine went idle first"
        rig.step()
    raise AssertionError("it never happened")


def start_load(rig, each, slow="read"):
    """Leaves the job waiting for a load that its workers have begun."""
    for rank in range(len(rig.workers) if slow else 0):
        rig.world.paces[slow, rank] = 0.3
    rig.submit(each)
    step_until(rig, lambda: all(w.loader._active for w in rig.workers))
    assert each.name in rig.cache.admission.loading
    return each
