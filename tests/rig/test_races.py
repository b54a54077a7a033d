"""Heavy traffic through small tiers, in many orders, with no faults that could hide a race."""

import random

import pytest

from .moves import HIT, hits, job, only_on_disk, push_out, served
from .shapes import SHAPES


@pytest.mark.parametrize("shape", ["tensor parallel", "recurrent and full"])
def test_prompts_that_evict_each_other(start, shape):
    seeds_with_hits = 0
    for seed in range(6):
        setup = SHAPES[shape].but(device_blocks=20, host_blocks=20, asynchronous=bool(seed % 2))
        rig = start(setup.but(disk_blocks=24 * (seed % 3)), seed, audit_every=20)
        chance = random.Random(seed)
        moved = served(rig, *(job(chance.randrange(8), 70, outputs=3) for _ in range(40)))
        seeds_with_hits += bool(moved["hit_tokens:cpu"])
    assert seeds_with_hits >= 4  # In some orders, the device has all that is not evicted for good.


def test_a_load_through_few_staging_rows(start):
    for seed in range(4):
        rig = only_on_disk(start(SHAPES["full"].but(host_blocks=6, disk_blocks=50), seed), job())
        assert hits(rig, job()) == {"disk": HIT}


def test_a_load_is_over_when_it_is_reported(start):
    for seed in range(4):
        rig = start(SHAPES["full"].but(device_blocks=16), seed)
        served(rig, job())
        push_out(rig, "gpu")
        assert hits(rig, job()) == {"cpu": HIT}
