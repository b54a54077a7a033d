"""The tests can fail: each bug planted here is caught by one that passes without it."""

from functools import partial

import pytest

from . import drive, test_fences
from . import test_faults as faults
from . import test_groups as groups
from . import test_identity as identity
from . import test_life as life
from . import test_loads as loads
from . import test_races as races
from . import test_shapes as shapes
from .plants import fences, plant

two_ranks = partial(races.test_prompts_that_evict_each_other, shape="tensor parallel")
ON_THE_RIG = {
    "compute after store": two_ranks,
    "store after compute": two_ranks,
    "reuse buffers after load": races.test_a_load_through_few_staging_rows,
    "release after load": life.test_a_reset_stops_loads_before_their_blocks_are_reused,
}
WRONG, UNTRUE = "request and slot", "announced in"

# The module, its text, the text with the bug, the test that catches it, and what that says.
BUGS = {
    "host blocks are announced before their copy": (
        "tiering._scheduler.offload",
        "self._copies[job.number] = copy",
        "self._copies[job.number] = copy; self._ledger.host.commit(rows)",
        two_ranks,
        UNTRUE,
    ),
    "disk blocks are announced before their write": (
        "tiering._scheduler.write_behind",
        "outcomes = self._flushers.write(job)",
        "outcomes = self._flushers.write(job); ledger.disk.commit(rows)",
        two_ranks,
        UNTRUE,
    ),
    "one rank's word is taken for all": (
        "tiering._scheduler.offload",
        "copy.replies_due -= 1",
        "copy.replies_due -= 1; self._ledger.host.commit(copy.rows)",
        two_ranks,
        UNTRUE,
    ),
    "the checksum is skipped": (
        "tiering._disk.files",
        "and entry.checksum == self.format.checksum(payloads[at])",
        "",
        partial(faults.test_damaged_records_are_counted_misses, how=drive.flip_all, tp=1),
        WRONG,
    ),
    "the key is not checked": (
        "tiering._disk.files",
        "and entry.key == keys[i]",
        "",
        partial(faults.test_damaged_records_are_counted_misses, how=drive.swap, tp=1),
        WRONG,
    ),
    "a hashed block is taken for written": (
        "kv_connector._vllm.block_pool",
        "if fill.request.request_id not in scheduled:",
        "if False:",
        life.test_a_block_that_was_hashed_but_never_written_is_not_stored,
        f"{WRONG}|{UNTRUE}",
    ),
    "blocks are caught only after vLLM has zeroed them": (
        "kv_connector._worker",
        "self._rank.begin_step(metadata.step, block_host=self._has_siblings)",
        "self.before_forward = lambda plan: self._rank.begin_step(plan.step)",
        partial(races.test_prompts_that_evict_each_other, shape="recurrent and full"),
        f"{WRONG}|{UNTRUE}",
    ),
    "a step does not wait for a store that is still in the channel": (
        "tiering._scheduler.offload",
        "step.overtaken.append(copy.job)",
        "pass",
        two_ranks,
        f"{WRONG}|{UNTRUE}",
    ),
    "a late read still writes to the device": (
        "tiering._worker.loader",
        "if not progress.outcome:\n                self._device.load(",
        "if True:\n                self._device.load(",
        partial(faults.test_a_read_that_hangs_is_given_up_and_cannot_write_later, tp=1),
        WRONG,
    ),
    "a deadline frees a stuck write's slots": (
        "tiering._scheduler.write_behind",
        "yield Wait(outcomes)\n",
        "pass\n",
        partial(faults.test_a_write_that_hangs_keeps_its_slots, tp=1),
        f"{WRONG}|{UNTRUE}",
    ),
    "a load never unpins": (
        "tiering._scheduler.admission",
        "cache.lookups.release(hit)\n        if cache.writer:",
        "if cache.writer:",
        partial(life.test_an_abort_leaks_nothing, state="loading", asynchronous=False),
        "leaked",
    ),
    "an adapter's files are not looked at": (
        "kv_connector._weights.adapters",
        "else digest_folder(path, self._digests)",
        "else bytes(16)",
        identity.test_an_adapter_with_new_files_starts_cold,
        UNTRUE,
    ),
    "new weights go unnoticed": (
        "kv_connector._worker",
        "if self._rank and not self._rank.weights_changed():",
        "if False:",
        partial(life.test_no_older_kv_is_served_after_new_weights, connector=False),
        f"{WRONG}|{UNTRUE}",
    ),
    "a reset leaves the device's blocks in the ledger": (
        "kv_connector._vllm.block_pool",
        "                on_reset()",
        "                pass",
        partial(life.test_no_older_kv_is_served_after_new_weights, connector=False),
        "vLLM has",
    ),
    "both ranks of an arena store": (
        "tiering._worker.worker",
        "if self._follows:",
        "if False:",
        shapes.test_a_rank_that_shares_an_arena_never_writes_to_it,
        "it stored",
    ),
    "a load that can never fit is offered for ever": (
        "kv_connector._scheduler",
        "if request.request_id in self.admission.hopeless:",
        "if False:",
        partial(faults.test_a_failed_load_does_not_stop_the_queue, requests=1),
        "no token",
    ),
    "a failed load's blocks stand in a reset's way": (
        "tiering._scheduler.admission",
        'stats.missed("load_failed")',
        'stats.missed("load_failed"); self.parked.pop(request)',
        life.test_a_reset_works_just_after_a_load_has_failed,
        r"reset\(\)",
    ),
    "a child is announced before its parent": (
        "tiering._ledger.changes",
        "(not known[row] or state(row))",
        "not known[row]",
        life.test_parents_are_announced_first_though_they_arrive_last,
        "before its parent",
    ),
    "an abort's last state is not tracked": (
        "kv_connector._vllm.block_pool",
        "late = fill.request.is_finished() and",
        "late = False and",
        shapes.test_an_abort_keeps_the_recurrent_state_that_it_leaves,
        "vLLM has",
    ),
    "a load that starts holds up those under way": (
        "tiering._worker.loader",
        "progress.fences.wait_for_compute()",
        "[*self._active.values()][-1].fences.wait_for_compute()",
        loads.test_a_disk_load_keeps_its_rate_while_every_step_starts_another_load,
        "of its lone rate",
    ),
    "a drafter's blocks are allocated and left unfilled": (
        "kv_connector._vllm.block_pool",
        "if group.draft:",
        "if False:",
        partial(
            groups.test_a_drafters_window_is_loaded_only_as_far_as_it_is_read,
            checkpoint_every=0,
            more=8,
        ),
        "assert",
    ),
    "a link is announced without its leaves": (
        "tiering._ledger.changes",
        "if not (held := tiers[leaf] & self._masks[0]):",
        "if not (held := common):",
        partial(
            groups.test_small_windows_come_back_from_each_tier,
            asynchronous=True,
            checkpoint_every=0,
        ),
        f"{UNTRUE}|add up|disagrees",
    ),
    "a wiped disk keeps its free slots": (
        "tiering._disk.tier",
        "slots.recount(())",
        "pass",
        faults.test_a_wiped_disk_is_sound_while_it_reopens,
        "^$",  # The ledger's own check.
    ),
}


@pytest.mark.parametrize("fence", fences())
def test_each_fence_is_needed(fence, start, monkeypatch):
    plant(monkeypatch, *fences()[fence])
    directed = getattr(test_fences, f"test_{fence.replace(' ', '_')}", None)
    assert directed or fence in ON_THE_RIG, "this fence has no test"
    if directed:
        with pytest.raises(AssertionError):
            directed()
    if fence in ON_THE_RIG:
        with pytest.raises(AssertionError, match=f"{WRONG}|{UNTRUE}"):
            ON_THE_RIG[fence](start)


@pytest.mark.parametrize("bug", BUGS)
def test_the_rig_catches(bug, start, monkeypatch):
    *change, test, complaint = BUGS[bug]
    plant(monkeypatch, *change)
    with pytest.raises(AssertionError, match=complaint):
        test(start)
