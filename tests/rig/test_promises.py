"""Purges, ages and drains in fleets with faults, and planted bugs that such a fleet must show."""

from collections import Counter

import pytest

from kvtier.tiering._board.roll_call import RollCall
from kvtier.tiering._remote.collection import collector
from kvtier.tiering._remote.late_writes import LateWrites
from kvtier.tiering._remote.uploads import Uploads
from kvtier.tiering._scheduler.purges import Purges
from tests.plants import wrap

from .promises import play

pytestmark = pytest.mark.slow

OUTCOMES = [
    *(f"{kind} that {end}" for kind in ("purges", "drains") for end in ("succeeded", "failed")),
    *("ages that were kept", "overdue"),
]


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 70), marks=pytest.mark.soak)])
def test_every_reported_success_is_true(tmp_path, seeds):
    counts = Counter()
    for seed in seeds:
        try:
            counts += play(seed, tmp_path / str(seed))
        except Exception as error:
            error.add_note(f"Replay it with tests.rig.promises.play({seed}, folder).")
            raise
    assert not [outcome for outcome in OUTCOMES if not counts[outcome]], counts


def no_engine_is_waited_for(real, self, deadline):
    yield from ()
    return False


def missed_purges_are_skipped(real, self):
    return []


def unanswered_writes_are_forgotten(real, self, tenant):
    pass


def failed_uploads_pass(real, self, awaited):
    return None


def nothing_expires_in_the_bucket(*_):
    return 0


# Where each bug goes, a seed that shows it, and what that seed must say.
BUGS = [
    (RollCall, "run", no_engine_is_waited_for, 0, "of a purged tenant"),
    (Purges, "_missed", missed_purges_are_skipped, 7, "of a purge that an engine missed"),
    (LateWrites, "add", unanswered_writes_are_forgotten, 5, "of a purge.*/bucket/"),
    (Uploads, "_obstacle", failed_uploads_pass, 4, "has not written to the bucket"),
    (collector, "remove_expired", nothing_expires_in_the_bucket, 3, "past its age.*/bucket/"),
]


@pytest.mark.parametrize(
    ("owner", "name", "plant", "seed", "complaint"), BUGS, ids=[bug[2].__name__ for bug in BUGS]
)
def test_a_planted_bug_is_caught(tmp_path, monkeypatch, owner, name, plant, seed, complaint):
    wrap(monkeypatch, owner, name, plant)
    with pytest.raises(AssertionError, match=complaint):
        # Any change to kvtier can alter a seed's story, and another seed must then show the bug.
        for number in dict.fromkeys([seed, *range(30)]):
            play(number, tmp_path / str(number), places="bucket")
