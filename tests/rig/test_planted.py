"""The tests can fail: each bug planted here is caught by one that passes without it."""

import contextlib
import dataclasses
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
from vllm.v1.request import Request

from kvtier.kv_connector import KVTierConnector
from kvtier.kv_connector._vllm.block_pool import BlockPoolHooks
from kvtier.kv_connector._weights import adapters
from kvtier.kv_connector._weights.watch import WeightWatch
from kvtier.tiering._disk.files import DiskStore
from kvtier.tiering._disk.format import Format
from kvtier.tiering._disk.sink import DiskSink
from kvtier.tiering._disk.source import DiskSource
from kvtier.tiering._ledger.changes import ChangeTracker
from kvtier.tiering._ledger.slots import Slots
from kvtier.tiering._peer.parcels import ParcelCipher
from kvtier.tiering._ray.supervisor import Supervisor
from kvtier.tiering._runtime.rpc import RemoteError
from kvtier.tiering._scheduler.admission import Admission
from kvtier.tiering._scheduler.deferred import DeferredWork
from kvtier.tiering._scheduler.engine_client import EngineClient
from kvtier.tiering._scheduler.load_planner import LoadPlanner
from kvtier.tiering._scheduler.loads import Loading
from kvtier.tiering._scheduler.offload import Offloader
from kvtier.tiering._scheduler.read_ahead import ReadAhead
from kvtier.tiering._scheduler.weight_checks import WeightChecks
from kvtier.tiering._worker.loader import Loader
from kvtier.tiering._worker.worker import CacheWorker
from tests.plants import FENCES, remove_fence, wrap

from . import drive, test_fences
from . import test_choice as choice
from . import test_cluster as cluster
from . import test_faults as faults
from . import test_groups as groups
from . import test_identity as identity
from . import test_life as life
from . import test_loads as loads
from . import test_queues as queues
from . import test_races as races
from . import test_shapes as shapes
from . import test_vouching as vouching
from .shapes import Setup

two_ranks = partial(races.test_prompts_that_evict_each_other, shape="tensor parallel")
new_weights = partial(life.test_no_older_kv_is_served_after_new_weights, connector=False)
changed_weights = partial(
    vouching.test_nothing_stale_is_served_after_a_reset, setup=Setup(), order="change first"
)
damage = partial(faults.test_damaged_records_are_counted_misses, tp=1)
ON_THE_RIG = {
    "compute after store": two_ranks,
    "store after compute": two_ranks,
    "reuse buffers after load": races.test_a_load_through_few_staging_rows,
    "release after load": life.test_a_reset_stops_loads_before_their_blocks_are_reused,
}
WRONG, UNTRUE = "request and slot", "announced in"
EITHER = f"{WRONG}|{UNTRUE}"
BUGS = []


def bug(owner, name, test, complaint):
    """The function takes that one's place, and is handed it. The test must then say this."""
    return lambda plant: BUGS.append(
        pytest.param(owner, name, plant, test, complaint, id=plant.__name__)
    )


@bug(Offloader, "_open", two_ranks, UNTRUE)
def host_blocks_are_announced_before_their_copy(real, self, rows, block_of):
    copy = real(self, rows, block_of)
    self._ledger.host.commit(rows)
    return copy


@bug(DiskSink, "write", two_ranks, UNTRUE)
def disk_blocks_are_announced_before_their_write(real, self, rows, buffers):
    self._ledger.disk.commit(rows)
    return real(self, rows, buffers)


@bug(Offloader, "stored", two_ranks, UNTRUE)
def one_ranks_word_is_taken_for_all(real, self, number, *outcome):
    self._ledger.host.commit(self._copies[number].rows)
    real(self, number, *outcome)


@bug(Format, "checksum", partial(damage, how=drive.flip_all), WRONG)
def the_checksum_is_skipped(*_):
    return 0


@bug(DiskStore, "read", partial(damage, how=drive.swap), WRONG)
def the_key_is_not_checked(real, self, buffers, slots, keys):
    return real(self, buffers, slots, [mock.ANY] * len(keys))


@bug(
    BlockPoolHooks,
    "step_dispatched",
    life.test_a_block_that_was_hashed_but_never_written_is_not_stored,
    EITHER,
)
def a_hashed_block_is_taken_for_written(real, self, scheduled):
    return real(self, {fill.request.request_id: 1 for fill in self._fresh})


@bug(
    KVTierConnector,
    "handle_preemptions",
    partial(races.test_prompts_that_evict_each_other, shape="recurrent and full"),
    EITHER,
)
def blocks_are_caught_only_after_vllm_has_zeroed_them(real, self, plan):
    self.bind_connector_metadata = partial(real, self)


@bug(Offloader, "plan_step", two_ranks, EITHER)
def a_step_does_not_wait_for_a_store_that_is_still_in_the_channel(real, *args):
    step = real(*args)
    return step._replace(overtaken=[])


@bug(
    Loader,
    "_queue_pieces",
    partial(faults.test_a_read_that_hangs_is_given_up_and_cannot_write_later, tp=1),
    EITHER,
)
def a_late_read_still_writes_to_the_device(real, self, loading, *args):
    real(
        self, loading._replace(progress=dataclasses.replace(loading.progress, outcome=None)), *args
    )


@bug(
    DiskSink,
    "_await_stuck_write",
    partial(faults.test_a_write_that_hangs_keeps_its_slots, tp=1),
    EITHER,
)
def a_deadline_frees_a_stuck_writes_slots(*_):
    return ()


@bug(
    DiskSource,
    "release",
    partial(life.test_an_abort_leaks_nothing, state="loading", asynchronous=False),
    "leaked",
)
def a_load_never_unpins(*_):
    pass


@bug(adapters, "digest_folder", identity.test_an_adapter_with_new_files_starts_cold, UNTRUE)
def an_adapters_files_are_not_looked_at(*_):
    return bytes(16)


@bug(WeightWatch, "_first_change", changed_weights, f"{EITHER}|128 != 0")
def new_weights_go_unnoticed(*_):
    return ""


@bug(WeightChecks, "doubt", changed_weights, "128 != 0")
def a_reset_asks_for_no_check(*_):
    pass


@bug(EngineClient, "reset_device", new_weights, "vLLM has")
def a_reset_leaves_the_devices_blocks_in_the_ledger(*_):
    pass


@bug(
    CacheWorker,
    "begin_step",
    shapes.test_a_rank_that_shares_an_arena_never_writes_to_it,
    "it stored",
)
def both_ranks_of_an_arena_store(real, self, step, block_host):
    self._parts = self._parts._replace(plan=self._parts.plan._replace(leader=None))
    real(self, step, block_host)


@bug(
    Admission,
    "end_pass",
    partial(faults.test_a_failed_load_does_not_stop_the_queue, requests=1),
    "no token",
)
def a_load_that_can_never_fit_is_offered_for_ever(real, self, computing):
    return real(self, computing=True)


@bug(
    EngineClient,
    "complete_loads",
    life.test_a_reset_works_just_after_a_load_has_failed,
    r"reset\(\)",
)
def a_failed_loads_blocks_stand_in_a_resets_way(real, self, results, over):
    kept = real(self, results, over)
    for request in filter(None, over.values()):
        if request.attempts.failed_loads:
            self.withdraw(request)
    return kept


@bug(
    ChangeTracker,
    "_with_ancestors",
    life.test_parents_are_announced_first_though_they_arrive_last,
    "before its parent",
)
def a_child_is_announced_before_its_parent(real, self, row, state):
    return real(self, row, lambda _: 0)


@bug(
    BlockPoolHooks,
    "step_dispatched",
    shapes.test_an_abort_keeps_the_recurrent_state_that_it_leaves,
    "vLLM has",
)
def an_aborts_last_state_is_not_tracked(real, *args):
    with mock.patch.object(Request, "is_finished", lambda _: False):
        return real(*args)


@bug(
    Loader,
    "_copy",
    loads.test_a_disk_load_keeps_its_rate_while_every_step_starts_another_load,
    "of its lone rate",
)
def a_load_that_starts_holds_up_those_under_way(real, self, *args):
    [*self._active.values()][-1].fences.wait_for_compute()
    real(self, *args)


@bug(
    BlockPoolHooks,
    "tables_to_load",
    partial(
        groups.test_a_drafters_window_is_loaded_only_as_far_as_it_is_read,
        checkpoint_every=0,
        more=8,
    ),
    r"assert 0 == \(\(\(128 // 16\) \+ 2\) \* 4096\)",  # The load is refused, so no byte moves.
)
def a_drafters_blocks_are_allocated_and_left_unfilled(real, self, request, shape):
    no_drafts = SimpleNamespace(groups=[SimpleNamespace(draft=False)] * len(shape.groups))
    return real(self, request, no_drafts)


@bug(
    ChangeTracker,
    "_with_leaves",
    partial(
        groups.test_small_windows_come_back_from_each_tier, asynchronous=True, checkpoint_every=0
    ),
    f"{UNTRUE}|add up|disagrees",
)
def a_link_is_announced_without_its_leaves(real, self, row, common):
    return common if row in self._ledger.blocks.leaves else real(self, row, common)


@bug(ReadAhead, "void", queues.test_a_reset_discards_what_is_being_read_ahead, EITHER)
def what_was_read_ahead_outlives_a_reset(*_):
    pass


@bug(
    DeferredWork,
    "finish_for",
    queues.test_bookkeeping_is_caught_up_before_a_block_is_reused,
    EITHER,
)
def a_block_is_reused_before_the_ledger_has_heard_of_it(*_):
    pass


@bug(LoadPlanner, "void", queues.test_a_reset_ends_a_standing_offer, EITHER)
def an_offer_outlives_a_reset(real, self):
    self.read_ahead.void()


@bug(
    Loading,
    "_first_gap",
    partial(choice.test_a_load_that_breaks_off_keeps_its_prefix, fault="broken", tp=1),
    EITHER,
)
def blocks_that_never_arrived_are_kept(real, self, result):
    return self.hit.end - 16


@bug(Supervisor, "_end_actors", cluster.test_a_frozen_actor_cannot_write_when_it_thaws, EITHER)
def an_actor_that_does_not_answer_is_taken_for_dead(*_):
    return ()


@bug(ParcelCipher, "open", cluster.test_bytes_that_change_on_the_way_are_not_loaded, EITHER)
def a_peers_bytes_are_not_checked(real, *args):
    with contextlib.suppress(RemoteError):
        real(*args)


@bug(
    Slots, "start_over", faults.test_a_wiped_disk_is_sound_while_it_reopens, "slots past the limit"
)
def a_wiped_disk_keeps_its_free_slots(real, self, taken=None):
    if taken is not None:
        real(self, taken)


@pytest.mark.parametrize("fence", FENCES)
def test_each_fence_is_needed(fence, start, monkeypatch):
    remove_fence(monkeypatch, fence)
    directed = getattr(test_fences, f"test_{fence.replace(' ', '_')}", None)
    assert directed or fence in ON_THE_RIG, "this fence has no test"
    if directed:
        with pytest.raises(AssertionError):
            directed()
    if fence in ON_THE_RIG:
        with pytest.raises(AssertionError, match=EITHER):
            ON_THE_RIG[fence](start)


@pytest.mark.parametrize(("owner", "name", "plant", "test", "complaint"), BUGS)
def test_the_rig_catches(owner, name, plant, test, complaint, start, monkeypatch):
    wrap(monkeypatch, owner, name, plant)
    with pytest.raises(AssertionError, match=complaint):
        test(start)
