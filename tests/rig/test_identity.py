"""The same tokens under another adapter, image, embedding, salt or model hit only themselves."""

import pytest

from kvtier.events import Media

from .moves import DISK, HIT, hits, job, only_on_disk, push_out, served
from .shapes import Setup

# Two identities, and the tokens that come before their first difference.
PAIRS = {
    "adapter": ("red", "blue", 0),
    "salt": ("pepper", "sea", 0),
    "embedded": (1, 2, 0),
    "image": (Media("cat", 40, 24), Media("dog", 40, 24), 32),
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
