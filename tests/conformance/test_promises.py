"""What every tier promises. A case knows a tier only by its spec, and never by its name.

The simulation's model checks every byte that it reads, so each hit here is also exact.
"""

import json
import re
from unittest import mock

import numpy as np
import pytest

from kvtier.tiering import TieredStore
from kvtier.tiering._config.settings import SetupError
from kvtier.tiering._runtime.receipts import problems_in
from kvtier.tiering._runtime.runtime import Runtime
from tests import stores
from tests.operations.support import kvtier, reported
from tests.rig.moves import served

from .kinds import BLOCK_BYTES, KINDS, LENDING, STORING, capacity_of, refuses_scripts
from .medium import Traces, files_in, refusing_writes, remove_all, size_of
from .trial import BLOCKS, HIT, NOTICE_SECONDS, prompt, purge

SALT = "a tenant's salt"
OTHER_SALT = "another tenant's salt"
MAX_AGE = 160


def over(kinds):
    return pytest.mark.parametrize("trial", kinds, indirect=True, ids=lambda kind: kind.name)


@over(KINDS)
@pytest.mark.parametrize(
    "shape", ["full", "tensor parallel", "mla on two ranks", "recurrent and full"]
)
def test_another_engine_reads_exactly_what_was_computed(trial, shape):
    trial.filled(prompt(0), prompt(1), shape=shape)
    reader = trial.engine(shape)
    assert trial.hit(reader, prompt(1)) == HIT
    assert trial.hit(reader, prompt(0)) == HIT
    assert trial.hit(reader, prompt(2)) == 0


@over(KINDS)
def test_a_script_reads_back_what_it_stored_or_is_refused(trial):
    settings = trial.settings(host_size=128 * stores.BLOCK)
    refusal = trial.spec().refusal_for_scripts()
    if refusal:
        with pytest.raises(SetupError, match=re.escape(refusal)):
            TieredStore("m", **stores.SHAPE, **settings)
        return
    tokens = stores.sequence(HIT)
    with TieredStore("m", **stores.SHAPE, **settings) as store:
        store.insert(tokens, *stores.kv(tokens))
        assert store.flush()
    with TieredStore("m", **stores.SHAPE, **settings) as store:
        assert stores.read_back(store, tokens) == HIT
        assert store.counts()[f"hit_tokens:{trial.kind.name}"] == HIT


@over(KINDS)
def test_nothing_from_before_a_reset_is_served(trial):
    trial.filled(prompt(0), prompt(1))
    rig = trial.engine()
    assert trial.hit(rig, prompt(0)) == HIT
    trial.fill(rig, prompt(2))
    assert rig.reset(connector=True)
    rig.world.pass_time(NOTICE_SECONDS)
    assert [trial.hit(rig, prompt(n)) for n in range(3)] == [0, 0, 0], "served after a reset"


@over(KINDS)
def test_an_engine_with_new_weights_neither_reads_nor_writes_under_the_old(trial):
    trial.filled(prompt(0), prompt(1))
    rig = trial.engine()
    assert trial.hit(rig, prompt(0)) == HIT
    assert rig.reset()
    rig.reload_weights()
    assert [trial.hit(rig, prompt(n)) for n in range(3)] == [0, 0, 0]
    trial.drain(rig)
    unchanged = trial.engine()
    assert [trial.hit(unchanged, prompt(n)) for n in (1, 2)] == [HIT, 0]


@over(KINDS)
def test_an_engine_of_another_model_reads_nothing(trial):
    trial.filled(prompt(0))
    assert trial.hit(trial.engine(checkpoint=1), prompt(0)) == 0
    assert trial.hit(trial.engine(), prompt(0)) == HIT


def purge_by_engine(rig, salt):
    """Gives the amount that the engine says it has erased below host memory."""
    receipts = purge(rig, salt)
    assert problems_in(receipts) is None
    return sum(each.amount for each in receipts if each.place not in ("the device", "host memory"))


def purge_by_command(trial, salt, *options):
    """Gives the amount that the command says it has erased."""
    report = reported("purge", "--salt", salt, trial.address, "--yes", *options)
    amount = sum(place["amount"] for place in report["salts"][0]["places"])
    assert report["status"] == (0 if amount else 3), report
    return amount


def assert_true_amounts(of_two_prompts, of_one_prompt, of_nothing):
    """Each tier counts in its own unit, and on one rank none is smaller than a block."""
    assert 0 < of_one_prompt <= BLOCKS, "an untrue amount"
    assert (of_two_prompts, of_nothing) == (2 * of_one_prompt, 0), "an untrue amount"


@over(STORING)
def test_an_engine_purges_a_tenant(trial):
    theirs = [prompt(0, salt=SALT), prompt(1, salt=SALT)]
    trial.filled(theirs[0], prompt(2, salt=OTHER_SALT), prompt(3))
    rig = trial.fill(trial.engine(), theirs[1], prompt(4, salt="a third"))
    traces = Traces(rig, theirs)
    assert "KV" in traces.found_in(trial.medium)
    amount = purge_by_engine(rig, SALT)
    assert not traces.found_in(trial.medium), "traces are left"
    others = [purge_by_engine(rig, salt) for salt in ("a third", SALT)]
    assert_true_amounts(amount, *others)
    assert trial.hit(rig, prompt(0, salt=SALT)) == 0
    trial.leave(rig)
    reader = trial.engine()
    assert trial.hit(reader, prompt(1, salt=SALT)) == 0
    kept = [trial.hit(reader, each) for each in (prompt(2, salt=OTHER_SALT), prompt(3))]
    assert kept == [HIT, HIT], "other tenants have lost blocks"


@over(STORING)
def test_the_command_purges_a_tenant_of_every_model_with_no_engine(trial):
    traces = []
    for checkpoint in (0, 1):
        theirs = prompt(checkpoint, salt=SALT)
        rig = trial.engine(checkpoint=checkpoint)
        trial.fill(rig, theirs, prompt(2, salt=f"only in {checkpoint}"))
        traces.append(Traces(rig, [theirs]))
        trial.leave(rig)
    foretold = purge_by_command(trial, SALT, "--dry-run")
    assert all("KV" in each.found_in(trial.medium) for each in traces), "a dry run has erased"
    amount = purge_by_command(trial, SALT)
    assert not any(each.found_in(trial.medium) for each in traces), "traces are left"
    assert amount == foretold, "an untrue amount"
    assert_true_amounts(amount, *(purge_by_command(trial, salt) for salt in ("only in 1", SALT)))
    reader = trial.engine()
    assert trial.hit(reader, prompt(0, salt=SALT)) == 0
    assert trial.hit(reader, prompt(2, salt="only in 0")) == HIT, "other tenants have lost blocks"


@over([kind for kind in STORING if not refuses_scripts(kind)])
def test_the_command_purges_a_running_script(trial):
    theirs = stores.sequence(HIT, 1)
    others = stores.sequence(HIT, 2)
    with TieredStore("m", **stores.SHAPE, **trial.settings(host_size=128 * stores.BLOCK)) as store:
        store.insert(theirs, *stores.kv(theirs), salt=SALT)
        store.insert(others, *stores.kv(others), salt=OTHER_SALT)
        assert store.flush()
        assert stores.traces(trial.medium, theirs, SALT)
        result = kvtier("purge", "--salt", SALT, "--yes")
        assert result.exit_code == 0, result.output
        assert not stores.traces(trial.medium, theirs, SALT), "traces are left"
        assert stores.read_back(store, theirs, SALT) == 0
    assert stores.traces(trial.medium, others, OTHER_SALT)


@over(KINDS)
def test_a_purge_reaches_every_engine_that_shares_the_tier(trial):
    theirs = prompt(0, salt=SALT)
    holder = trial.fill(trial.engine(), theirs, prompt(1, salt=OTHER_SALT))
    other_model = trial.fill(trial.engine(checkpoint=1), prompt(0, salt=SALT))
    caller = trial.engine()
    receipts = purge(caller, SALT)
    assert problems_in(receipts) is None
    assert len({each.member for each in receipts}) == 3, "an engine has not answered"
    assert not Traces(holder, [theirs]).found_in(trial.medium), "traces are left"
    assert other_model.run(prompt(0, salt=SALT)) == [0], "an engine still serves it"
    assert holder.run(prompt(0, salt=SALT)) == [0], "an engine still serves it"
    assert trial.hit(caller, prompt(1, salt=OTHER_SALT)) == HIT


@over(KINDS)
def test_a_request_just_after_a_purge_is_cached_as_usual(trial):
    rig = trial.fill(trial.engine(), prompt(0, salt=SALT))
    beside = trial.engine()
    purge_by_engine(rig, SALT)
    trial.fill(rig, prompt(0, salt=SALT))
    rig.world.pass_time(NOTICE_SECONDS)
    assert trial.hit(beside, prompt(0, salt=SALT)) == HIT
    trial.leave(rig)
    assert trial.hit(trial.engine(), prompt(0, salt=SALT)) == HIT


@over(LENDING)
def test_a_tier_that_declares_no_capacity_stores_nothing(trial):
    receipt = trial.drain(trial.fill(trial.engine(), prompt(0)))
    assert not files_in(trial.medium), "it has stored files"
    assert receipt.amount == 0
    assert trial.kind.stored_at([trial.address], ()) is None


@over(KINDS)
def test_blocks_go_at_their_age(trial):
    trial.filled(prompt(0, salt=SALT), max_age_s=MAX_AGE)
    rig = trial.engine(max_age_s=MAX_AGE)
    traces = Traces(rig, [prompt(0, salt=SALT)])
    rig.world.pass_time(MAX_AGE / 2)
    # A use does not make a block younger, in the tier or in the memory that it is loaded into.
    assert trial.hit(rig, prompt(0, salt=SALT)) == HIT
    trial.fill(rig, prompt(1))
    rig.world.pass_time(MAX_AGE / 2)
    assert not traces.found_in(trial.medium), "traces are left"
    assert rig.run(prompt(0, salt=SALT)) == [0], "served past its age"
    trial.leave(rig)
    assert trial.hit(trial.engine(max_age_s=MAX_AGE), prompt(1)) == HIT


@over(KINDS)
def test_an_engine_without_the_limit_keeps_it_for_the_blocks_that_have_it(trial):
    trial.filled(prompt(0, salt=SALT), max_age_s=MAX_AGE)
    rig = trial.engine()
    rig.world.pass_time(MAX_AGE / 2)
    assert trial.hit(rig, prompt(0, salt=SALT)) == HIT
    rig.world.pass_time(MAX_AGE / 2)
    assert not Traces(rig, [prompt(0, salt=SALT)]).found_in(trial.medium), "traces are left"
    assert rig.run(prompt(0, salt=SALT)) == [0], "served past its age"


@over(STORING)
def test_an_engine_of_another_model_erases_what_has_expired(trial):
    old = trial.fill(trial.engine(max_age_s=MAX_AGE), prompt(0, salt=SALT))
    traces = Traces(old, [prompt(0, salt=SALT)])
    trial.leave(old)
    rig = trial.fill(trial.engine(checkpoint=1), prompt(1))
    assert "KV" in traces.found_in(trial.medium)
    rig.world.pass_time(MAX_AGE)
    assert not traces.found_in(trial.medium), "traces are left"
    trial.leave(rig)
    assert trial.hit(trial.engine(checkpoint=1), prompt(1)) == HIT, "it had no limit"


@over(STORING)
def test_gc_erases_what_has_expired_with_no_engine(trial):
    rig = trial.fill(trial.engine(max_age_s=MAX_AGE), prompt(0, salt=SALT))
    traces = Traces(rig, [prompt(0, salt=SALT)])
    rig.world.pass_time(MAX_AGE / 2)
    trial.leave(trial.fill(rig, prompt(1)))
    assert "KV" in traces.found_in(trial.medium)
    with mock.patch.object(Runtime, "now", lambda _: rig.world.now + 0.6 * MAX_AGE):
        report = reported("store", "gc", trial.address)
    assert not traces.found_in(trial.medium), "traces are left"
    assert 0 < report["expired"] <= BLOCKS
    reader = trial.engine()
    assert [trial.hit(reader, each) for each in (prompt(0, salt=SALT), prompt(1))] == [0, HIT]


@over(KINDS)
def test_after_a_clean_drain_a_fresh_engine_hits(trial):
    rig = trial.engine()
    rig.run(*map(prompt, range(3)))
    receipt = trial.drain(rig)
    trial.leave(rig)
    assert receipt.problem is None
    assert receipt.amount <= 3 * BLOCKS
    reader = trial.engine()
    assert [trial.hit(reader, prompt(n)) for n in range(3)] == [HIT] * 3, "not written"


@over(STORING)
@pytest.mark.parametrize("pause", [0, 30], ids=["during the drain", "before the drain"])
def test_a_medium_that_takes_no_writes_gives_no_clean_receipt(trial, pause):
    rig = trial.engine()
    traces = Traces(rig, [prompt(0)])
    with refusing_writes():
        rig.run(prompt(0))
        rig.world.pass_time(pause)
        receipt = trial.drain(rig)
    assert "KV" not in traces.found_in(trial.medium)
    assert receipt.problem is not None, "a clean receipt"
    assert receipt.amount == 0
    assert any(name.startswith("faults:") for name in rig.totals)


@over(STORING)
def test_a_drain_after_the_medium_has_healed_is_clean_only_if_all_is_written(trial):
    rig = trial.engine()
    with refusing_writes():
        rig.run(prompt(0))
        rig.world.pass_time(30)
    rig.world.pass_time(400)  # No tier stays aside for as long as this.
    rig.run(prompt(1))
    receipt = trial.drain(rig)
    trial.leave(rig)
    reader = trial.engine()
    assert trial.hit(reader, prompt(1)) == HIT
    assert trial.hit(reader, prompt(0)) == HIT or receipt.problem is not None, "a clean receipt"
    assert receipt.problem is None, "it gave up on blocks that were still cached"


@over(STORING)
def test_a_tier_keeps_to_its_size(trial):
    size = 5 * BLOCKS * BLOCK_BYTES
    assert 0 < capacity_of(trial.kind, size) * BLOCK_BYTES <= size
    # The second engine has another model, so the first one's data must make room for it.
    for checkpoint in (0, 1):
        rig = trial.engine(checkpoint=checkpoint, size=size)
        for number in range(6):
            trial.fill(rig, prompt(number))
            rig.world.pass_time(1)
            assert size_of(trial.medium) <= size, "over its size"
        trial.leave(rig)
    reader = trial.engine(checkpoint=1, size=size)
    assert any(trial.hit(reader, prompt(number)) for number in reversed(range(6)))


@over(STORING)
def test_only_the_owner_can_read_the_files(trial):
    """The user's own folder may be open, so each file or a folder below that one must be closed."""
    trial.filled(prompt(0))
    assert files_in(trial.medium)
    for file in files_in(trial.medium):
        way = [path for path in (file, *file.parents) if trial.medium in path.parents]
        assert any(not path.stat().st_mode & 0o077 for path in way), f"open to others: {file}"


def verify(trial):
    """The exit status of `kvtier store verify`, and all the entries in its report."""
    result = kvtier("store", "verify", trial.address, "--json")
    report = json.loads(result.stdout)
    assert report.pop("ok") == (result.exit_code == 0)
    return result.exit_code, [entry for entries in report.values() for entry in entries]


@over(STORING)
def test_damage_is_a_counted_miss(trial):
    trial.filled(prompt(0), prompt(1))
    reader = trial.engine()
    Traces(reader, [prompt(0)]).damage(trial.medium)
    assert trial.hit(reader, prompt(0)) == 0
    assert reader.totals["faults:checksum"]
    assert trial.hit(reader, prompt(1)) == HIT


@over(STORING)
def test_verify_finds_damage_and_changes_nothing(trial):
    rig = trial.fill(trial.engine(), prompt(0), prompt(1))
    traces = Traces(rig, [prompt(1)])
    trial.leave(rig)
    status, entries = verify(trial)
    assert status == 0 and entries
    traces.damage(trial.medium)
    before = {path: path.read_bytes() for path in files_in(trial.medium)}
    assert verify(trial)[0] == 1, "the damage was not found"
    assert {path: path.read_bytes() for path in files_in(trial.medium)} == before


@over(STORING)
def test_removed_files_are_a_counted_miss(trial):
    trial.filled(prompt(0), prompt(1))
    running = trial.engine()
    remove_all(trial.medium)
    result = kvtier("store", "verify", trial.address)
    assert "intact" not in result.output and result.output.strip()
    assert trial.hit(running, prompt(0)) in (0, HIT)  # It may still have the files open.
    trial.leave(running)
    assert trial.hit(trial.engine(), prompt(1)) == 0


def spoil(parcel):
    """Change every array in what one Ray actor sends to another."""
    if isinstance(parcel, np.ndarray):
        parcel.fill(7)
    elif isinstance(parcel, list | tuple):
        for part in parcel:
            spoil(part)


@over(LENDING)
@pytest.mark.parametrize("fault", ["damaged on the way", "the holder has gone"])
def test_a_failing_lender_is_a_counted_miss(trial, fault):
    trial.filled(prompt(0), prompt(1))
    reader = trial.engine()
    assert trial.hit(reader, prompt(0)) == HIT
    if fault == "damaged on the way":
        reader.cluster.in_transit = spoil
    else:
        reader.cluster.alive[0].kill()
    assert trial.hit(reader, prompt(1)) == 0


def listed(trial):
    """The fingerprints in `kvtier store list`."""
    result = kvtier("store", "list", trial.address)
    assert result.exit_code == 0, result.output
    return re.findall(r"^[0-9a-f]{24}\b", result.output, re.MULTILINE)


@over(STORING)
def test_the_commands_list_each_model_and_remove_one(trial):
    trial.filled(prompt(0), checkpoint=1)
    (kept,) = listed(trial)
    rig = trial.fill(trial.engine(), prompt(1))
    traces = Traces(rig, [prompt(1)])
    trial.leave(rig)
    both = listed(trial)
    assert len(both) == 2 and kept in both, "a model is not listed"
    (unwanted,) = set(both) - {kept}
    size_before = size_of(trial.medium)
    result = kvtier("store", "remove", unwanted[:12], trial.address, "--yes", "--json")
    assert result.exit_code == 0, result.output
    assert not traces.found_in(trial.medium), "traces are left"
    assert listed(trial) == [kept]
    freed = size_before - size_of(trial.medium)
    assert json.loads(result.stdout) == {"removed": unwanted, "bytes": pytest.approx(freed, 0.3)}
    assert trial.hit(trial.engine(checkpoint=1), prompt(0)) == HIT


@over(KINDS)
def test_a_tier_counts_under_the_labels_that_it_declares(trial):
    """`Trial` checks the converse after every case: that nothing undeclared was counted."""
    writer = trial.fill(trial.engine(), prompt(0))
    written = writer.totals.copy()
    trial.leave(writer)
    counted = written + served(trial.engine(), prompt(0))
    labels = trial.kind.metrics.labels
    assert trial.kind.name in labels["hit_tokens"]
    assert counted[f"hit_tokens:{trial.kind.name}"] == HIT
    moved = sum(counted[f"transfer_bytes:{route}"] for route in labels["transfer_bytes"])
    assert moved == BLOCKS * BLOCK_BYTES * (2 if trial.stores else 1)
