"""The same tokens under another adapter, image, embedding, salt or model hit only themselves."""

import os

import pytest

from kvtier.events import Media

from .jobs import CAT, DOG
from .moves import DISK, HIT, hits, job, only_on_disk, push_out, served, step_until
from .shapes import Setup

# Two identities, and the tokens that come before their first difference.
PAIRS = {
    "adapter": ("red", "blue", 0),
    "salt": ("pepper", "sea", 0),
    "embedded": (1, 2, 0),
    "image": (Media(CAT, 40, 24), Media(DOG, 40, 24), 32),
}


@pytest.mark.parametrize("tier", ["cpu", "disk"])
@pytest.mark.parametrize("field", PAIRS)
def test_each_identity_hits_only_itself(start, field, tier):
    own, other, common = PAIRS[field]
    rig = start(DISK if tier == "disk" else Setup())
    served(rig, job(**{field: own}))
    only_on_disk(rig) if tier == "disk" else push_out(rig, "gpu")
    for stranger in (other, None):
        assert rig.run(job(**{field: stranger})) == [common]
    assert hits(rig, job(**{field: own}))[tier] == HIT - common


def test_an_adapter_with_new_files_starts_cold(start):
    rig = only_on_disk(start(DISK), job(adapter="red"), job(adapter="blue"))
    rig.write_adapter("red")
    rig.restart()
    rig.wait_for_disk()
    assert rig.audit.predict(job(adapter="red")).tokens == 0
    assert hits(rig, job(adapter="red")) == {}
    assert hits(rig, job(adapter="blue")) == {"disk": HIT}


def test_an_adapter_that_changes_under_a_live_engine_is_not_cached(start):
    rig = only_on_disk(start(DISK), job(adapter="red"))
    rig.write_adapter("red")
    assert rig.run(job(adapter="red")) == [0]
    rig.world.pass_time(1)
    assert (rig.totals["faults:adapter"], rig.totals["flushed_blocks:thread"]) == (1, 0)


def test_another_model_starts_cold_and_leaves_the_first_warm(start):
    rig = only_on_disk(start(DISK), job())
    for rig.checkpoint, expected in ((1, {}), (0, {"disk": HIT})):
        rig.restart()
        rig.wait_for_disk()
        assert hits(rig, job()) == expected


def test_the_scheduler_touches_no_adapter_file(start, monkeypatch):
    rig, stat = only_on_disk(start(DISK), job(adapter="red")), os.stat

    def stat_off_the_scheduler(path, **options):
        assert rig.world.running or "adapters" not in str(path), "on the scheduler's thread"
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", stat_off_the_scheduler)
    rig.world.paces["adapters", None], rig.world.steady = 1.0, True
    waiting, other = rig.submit(job(adapter="red")), rig.submit(job(1))
    step_until(rig, lambda: other.done)
    assert waiting.cached is None
    rig.drain()
    assert waiting.cached == rig.totals["hit_tokens:disk"] == HIT
    began = rig.world.now
    assert rig.run(job(2, adapter="red")) == [0] and rig.world.now - began < 1, "a miss waited"
    assert hits(only_on_disk(rig), job(2, adapter="red")) == {"disk": HIT}


def test_an_adapter_that_cannot_be_read_in_time_holds_up_nothing_for_long(start):
    rig = start(DISK)
    rig.world.paces["adapters", None], rig.world.steady, began = 600.0, True, rig.world.now
    assert rig.run(job(adapter="red")) == [0] and rig.world.now - began < 6
    assert rig.totals["faults:adapter"] == rig.totals["misses:not_cacheable"] == 1
