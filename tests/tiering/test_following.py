"""A reader learns of each change to another shard, even if whoever made it was killed at once."""

import errno

import numpy as np
import pytest

from kvtier.tiering._disk import views
from kvtier.tiering._disk.files import DiskStore
from kvtier.tiering._disk.journal import Journal
from kvtier.tiering._disk.records import RECORD
from kvtier.tiering._disk.shard import Shard
from kvtier.tiering._ledger.origins import Erasure
from tests.stores import kv, open_store, sequence

BLOCKS = 6
SOME = np.array([2, 5], np.int32)


class Killed(Exception):
    pass


class Reader:
    """Follows shard 0 as the scheduler does, one call at a time."""

    def __init__(self, plan):
        self._views = views.Views(plan, Shard(plan))
        self.slots = set()

    def survey(self):
        [self._seen] = self._views.survey()

    def read(self):
        if self._seen.needs_scan:
            self.slots.clear()
            self._views.scan_other(0)
        fetch = self._views.restore_other if self._seen.needs_scan else self._views.news
        while batch := fetch(0):
            records = np.frombuffer(batch.records, RECORD)
            for record in records[records["slot"] > 0]:
                change = self.slots.add if record["digest"] else self.slots.discard
                change(int(record["slot"]))

    def catch_up(self):
        self.survey()
        self.read()


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """How to open an idle shard of `BLOCKS` blocks."""
    plans = []
    real = Shard.__init__
    with monkeypatch.context() as patch:
        patch.setattr(Shard, "__init__", lambda self, plan: plans.append(plan) or real(self, plan))
        with open_store(tmp_path) as store:
            tokens = sequence(16 * BLOCKS)
            store.insert(tokens, *kv(tokens))
            assert store.flush()
    return plans[0]


def slots_on_disk(plan):
    shard = Shard(plan)
    shard.view(0, 0)
    slots = {slot for slot, _ in shard.store.entries()}
    shard.release()
    return slots


def test_a_writer_that_comes_and_goes_between_two_surveys(plan):
    reader = Reader(plan)
    reader.survey()
    writer = Shard(plan)
    assert writer.claim(0, 1, wipe=False)
    reader.read()
    assert len(reader.slots) == BLOCKS
    writer.discard(SOME.tobytes(), b"")
    writer.release()
    reader.catch_up()
    assert reader.slots == slots_on_disk(plan) == {1, 3, 4, 6}


def claim_with_less_room(plan):
    writer = Shard(plan._replace(unmaps=False, budget=plan.budget._replace(slots=2)))
    try:
        writer.claim(0, 1, wipe=False)
    finally:
        writer.release()


def other(plan):
    return views.Views(plan, Shard(plan))


def cut_to_three_slots(plan):
    size = (plan.folders(0)[0].path / "data").stat().st_size
    other(plan).cut(0, size // plan.format.slot_bytes - 3)


CHANGES = {
    "trim": lambda plan: other(plan).trim(0, SOME.tobytes()),
    "trim at the end": lambda plan: other(plan._replace(unmaps=False)).trim(0, SOME.tobytes()),
    "cut": cut_to_three_slots,
    "erase": lambda plan: other(plan).keep_only(Erasure(), {0: views.Kept(b"", BLOCKS)}),
    "claim": claim_with_less_room,
}


@pytest.mark.parametrize("is_killed", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_an_idle_shard(plan, monkeypatch, change, is_killed):
    """The reader is in the middle of a read, and the kill follows the change immediately."""
    reader = Reader(plan)
    reader.catch_up()
    reader.survey()

    def interrupted(real):
        def call(*args):
            reader.read()
            real(*args)
            if is_killed:
                raise Killed

        return call

    for name in ("discard", "cut_before"):
        monkeypatch.setattr(DiskStore, name, interrupted(getattr(DiskStore, name)))
    if is_killed:
        with pytest.raises(Killed):
            CHANGES[change](plan)
    else:
        CHANGES[change](plan)
    reader.catch_up()
    assert reader.slots == slots_on_disk(plan) < set(range(1, BLOCKS + 1))


@pytest.mark.parametrize("change", CHANGES)
def test_a_drive_with_no_room_for_the_journal_stops_no_change(plan, monkeypatch, change):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Journal, "_open", refuse)
    CHANGES[change](plan)
    assert len(slots_on_disk(plan)) < BLOCKS


def test_freeing_empty_slots_is_no_news(plan):
    journal = plan.folders(0)[0].journal
    assert other(plan).trim(0, SOME.tobytes())
    after_first = journal.head()
    assert other(plan).trim(0, SOME.tobytes())
    assert other(plan).cut(0, 1)
    assert journal.head() == after_first
