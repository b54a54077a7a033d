"""The share of raised priorities under vLLM's scheduler: in host memory, and in every shard."""

import pytest

from .moves import job, only_on_disk, served
from .shapes import SHAPES, Setup
from .test_deployments import SMALL, join, known, outlast_grace, write

TOP = {"priority": 100}


def raised_part(rig, *names):
    """Of the blocks in these tiers, counted without the ledger's own counts."""
    ledger = rig.cache.ledger
    rows = [row for name in names for row in ledger.blocks.where(getattr(ledger, name).slot)]
    return sum(ledger.states.priority(row) == 100 for row in rows) / len(rows)


@pytest.mark.parametrize("share", [0.25, 0.5, 1])
def test_host_memory_is_shared(start, share):
    setup = Setup(device_blocks=18, host_blocks=100, disk_blocks=0, policy="lru")
    rig = start(setup.but(settings={"priority_share": share}))
    for number in range(20):
        served(rig, job(number, salt=f"{number}", retention=TOP))
    assert raised_part(rig, "host") == 1
    for number in range(100, 120):
        served(rig, job(number))
    assert raised_part(rig, "host") == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("shape", ["full", "window and full", "recurrent, finer hashes"])
def test_a_shard_is_shared_after_a_restart_and_under_a_flood(start, shape):
    rig = start(SHAPES[shape].but(disk_blocks=200, host_blocks=48, policy="lru"))
    only_on_disk(rig, *(job(number, retention=TOP) for number in range(30)))
    assert raised_part(rig, "disk") == 1
    write(rig, range(100, 120))
    assert raised_part(rig, "disk") == pytest.approx(0.5, abs=0.03)
    write(rig, range(200, 220), retention=TOP)
    assert raised_part(rig, "disk") == pytest.approx(0.5, abs=0.03)
    only_on_disk(rig)
    assert known(rig, [119, 219]) == [119, 219]


def test_a_shard_that_shrinks_keeps_both_kinds(start):
    write(rig := start(SMALL.but(disk_blocks=300)), range(20), retention=TOP)
    write(rig, range(100, 110))
    assert rig.wait_until_stored()
    rig.restart(disk_blocks=100)
    rig.wait_for_disk()
    assert raised_part(rig, "disk") == pytest.approx(0.5, abs=0.02)
    assert known(rig, [0, 19, 100, 109]) == [19, 109]


@pytest.mark.parametrize("retention", [None, {"priority": 90}])
def test_an_idle_shard_keeps_its_share_of_the_disk(start, retention):
    engine = start(SMALL)
    write(gone := join(start, engine), range(14), retention=TOP)
    assert gone.wait_until_stored()
    gone.crash()
    outlast_grace(engine)
    assert raised_part(engine, "disk", "idle") == 1
    write(engine, range(100, 130), retention=retention)
    assert raised_part(engine, "disk", "idle") == pytest.approx(0.5, abs=0.05)
