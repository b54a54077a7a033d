"""The suite can fail: each subclass of the example here breaks one promise, and is caught."""

import os
from dataclasses import replace
from functools import partial

import pytest

from examples.folder_tier.files import Block
from examples.folder_tier.place import FilesPlace
from examples.folder_tier.spec import FolderSpec
from examples.folder_tier.stored import StoredFiles
from examples.folder_tier.tier import FolderTier
from examples.folder_tier.worker import FolderWorker
from kvtier.tiering._runtime.receipts import Receipt

from . import test_promises as cases
from .trial import Trial


class KeepsItsFiles(FilesPlace):
    def erase(self, erasure, confirmed):
        yield Receipt("the folder", 0, "file", None)


class LeavesItToThePlace(FolderTier):
    def erase(self, job):
        yield from ()
        return []


class ErasesNothing(LeavesItToThePlace):
    def boards(self):
        return [KeepsItsFiles(self._url).board(self._runtime)]


class HasNoBoard(FolderTier):
    def boards(self):
        return []


class ErasesEveryone(FolderTier):
    def erase(self, job):
        receipts = yield from super().erase(job)
        yield from self._scan(lambda file: not file.block.tenant, job.deadline)
        return receipts


class InventsItsAmount(FolderTier):
    def erase(self, job):
        (receipt,) = yield from super().erase(job)
        return [receipt._replace(amount=1)]


class NeverExpires(ErasesNothing):
    pass


class LoadsAsNew(FolderTier):
    def open(self, parts):
        super().open(parts)
        prepare_load = self.source.prepare_load
        self.source.prepare_load = lambda *args: replace(prepare_load(*args), born=0)


class DrainsAtOnce(FolderTier):
    def drain(self, terms):
        yield from ()
        return Receipt("the folder", 0, "block", None)


class HidesFailedWrites(FolderTier):
    def drain(self, terms):
        receipt = yield from super().drain(terms)
        return receipt._replace(problem=None)


class ForgetsFailedWrites(FolderTier):
    def open(self, parts):
        super().open(parts)
        self._catalog.set_aside = partial(parts.stats.fault, "folder")

    def drain(self, terms):
        return super().drain(terms._replace(offers_again=False))


class IgnoresResets(FolderTier):
    def drop(self, erase):
        return [] if erase else super().drop(erase)


class IgnoresNewWeights(FolderTier):
    def drop(self, erase):
        return super().drop(erase) if erase else []


class HasOneFingerprint(FolderTier):
    def prepare(self, engine, workers):
        return super().prepare(_anonymous(engine), workers)

    def open(self, parts):
        super().open(parts._replace(engine=_anonymous(parts.engine)))


def _anonymous(engine):
    return engine._replace(identity=engine.identity._replace(fingerprint="0" * 24))


class HasNoBudget(FolderTier):
    def __init__(self, url, size):
        super().__init__(url, 1 << 40)


class CountsUndeclared(FolderTier):
    def totals(self):
        return {"faults:unheard_of": 1}


class ReportsUndeclared(FolderTier):
    def levels(self):
        return super().levels() | {"folder_depth:": 1}


class ChecksNothing(FolderWorker):
    def read_block(self, block):
        return memoryview(self.path_of(block).read_bytes())[-self._worker.arena.buffer_bytes :]


class ReadsTheFirstRank(FolderWorker):
    def read(self, piece, first):
        self._rank = 0
        return super().read(piece, first)


class LeavesFilesOpen(FolderWorker):
    def _write(self, blocks: list[Block], buffers: list[int]):
        super()._write(blocks, buffers)
        for path in (self._folder, *self._folder.iterdir()):
            os.chmod(path, 0o755)


class ErasesNothingStored(StoredFiles):
    def boards(self, runtime):
        return [KeepsItsFiles(url).board(runtime) for url in self._urls]


class ErasesWhatItCounts(FilesPlace):
    def count(self, erasure):
        return self.erase(erasure, ())


class HasAWetDryRun(StoredFiles):
    def boards(self, runtime):
        return [ErasesWhatItCounts(url).board(runtime) for url in self._urls]


class AlwaysIntact(StoredFiles):
    def verify(self, fingerprint, advance):
        for result in super().verify(fingerprint, advance):
            yield result._replace(is_intact=True)


class RemovesNothing(StoredFiles):
    def remove(self, fingerprint):
        pass


class ListsOnlyOne(StoredFiles):
    def listing(self):
        return super().listing()[:1]


class ClaimsToStoreNothing(FolderSpec):
    def capacity(self, shape, slot_sizes, common, host_slots):
        return None


def spec_with(broken):
    """The example's spec, with this class in place of the one that it derives from."""
    if issubclass(broken, FolderSpec):
        return broken

    def choose(usual):
        return broken if issubclass(broken, usual) else usual

    class Broken(FolderSpec):
        def build(self, assembly):
            return choose(FolderTier)(self.folder_url, self.folder_size)

        @staticmethod
        def attach(worker):
            return choose(FolderWorker)(worker)

        @staticmethod
        def stored_at(addresses, key_files):
            usual = FolderSpec.stored_at(addresses, key_files)
            return usual and choose(StoredFiles)(usual.addresses)

    return Broken


WRONG_BYTES = r"request and slot .* of group"
EXACT = cases.test_another_engine_reads_exactly_what_was_computed
NO_WRITES = cases.test_a_medium_that_takes_no_writes_gives_no_clean_receipt
PURGE_BY_COMMAND = cases.test_the_command_purges_a_tenant_of_every_model_with_no_engine
HEALED = cases.test_a_drain_after_the_medium_has_healed_is_clean_only_if_all_is_written
NEW_WEIGHTS = cases.test_an_engine_with_new_weights_neither_reads_nor_writes_under_the_old
AGE = cases.test_blocks_go_at_their_age
LABELS = cases.test_a_tier_counts_under_the_labels_that_it_declares

# What is broken, the case that must catch it, and what that case must say.
BREAKS = [
    (ReadsTheFirstRank, partial(EXACT, shape="tensor parallel"), WRONG_BYTES),
    (HasOneFingerprint, cases.test_an_engine_of_another_model_reads_nothing, WRONG_BYTES),
    (IgnoresResets, cases.test_nothing_from_before_a_reset_is_served, "served after a reset"),
    (IgnoresNewWeights, NEW_WEIGHTS, WRONG_BYTES),
    (ErasesNothing, cases.test_an_engine_purges_a_tenant, "traces are left"),
    (ErasesEveryone, cases.test_an_engine_purges_a_tenant, "other tenants have lost blocks"),
    (InventsItsAmount, cases.test_an_engine_purges_a_tenant, "an untrue amount"),
    (ErasesNothingStored, PURGE_BY_COMMAND, "traces are left"),
    (HasAWetDryRun, PURGE_BY_COMMAND, "a dry run has erased"),
    (HasNoBoard, cases.test_a_purge_reaches_every_engine_that_shares_the_tier, "not answered"),
    (HasNoBoard, cases.test_an_engine_of_another_model_erases_what_has_expired, "traces are left"),
    (NeverExpires, AGE, "traces are left"),
    (LoadsAsNew, AGE, "traces are left|served past its age"),
    (ErasesNothingStored, cases.test_gc_erases_what_has_expired_with_no_engine, "traces are left"),
    (DrainsAtOnce, cases.test_after_a_clean_drain_a_fresh_engine_hits, "not written"),
    (HidesFailedWrites, partial(NO_WRITES, pause=0), "a clean receipt"),
    (ForgetsFailedWrites, HEALED, "a clean receipt"),
    (HasNoBudget, cases.test_a_tier_keeps_to_its_size, "over its size"),
    (ChecksNothing, cases.test_damage_is_a_counted_miss, WRONG_BYTES),
    (AlwaysIntact, cases.test_verify_finds_damage_and_changes_nothing, "damage was not found"),
    (RemovesNothing, cases.test_the_commands_list_each_model_and_remove_one, "traces are left"),
    (ListsOnlyOne, cases.test_the_commands_list_each_model_and_remove_one, "not listed"),
    (LeavesFilesOpen, cases.test_only_the_owner_can_read_the_files, "open to others"),
    (CountsUndeclared, LABELS, "undeclared metrics.*unheard_of"),
    (ReportsUndeclared, LABELS, "undeclared metrics.*folder_depth"),
    (
        ClaimsToStoreNothing,
        cases.test_a_tier_that_declares_no_capacity_stores_nothing,
        "it has stored files",
    ),
]


@pytest.mark.parametrize(
    ("broken", "case", "complaint"), BREAKS, ids=[broken.__name__ for broken, _, _ in BREAKS]
)
def test_a_broken_promise_is_caught(tmp_path, broken, case, complaint):
    with (
        pytest.raises(AssertionError, match=complaint),
        Trial(spec_with(broken), tmp_path) as trial,
    ):
        case(trial)
