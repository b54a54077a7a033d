"""Every model shape gets exact hits from each tier. The model checks each byte that comes back."""

import pytest

from kvtier.tiering._ledger import ledger as _ledger

from .jobs import Job
from .model import Memory
from .moves import HIT, hits, job, only_on_disk, push_out, served
from .shapes import SHAPES, SMALL_SHAPES

every_shape = pytest.mark.parametrize("shape", SMALL_SHAPES)


@every_shape
def test_an_evicted_prompt_comes_back_from_the_host(start, shape):
    rig = start(SHAPES[shape].but(asynchronous=True))
    assert hits(rig, job()) == {}
    push_out(rig, "gpu")
    assert rig.audit.predict(job()) == (0, HIT, 0)
    assert hits(rig, job(outputs=20)) == {"cpu": HIT}


@every_shape
def test_it_comes_back_from_disk_and_again_after_a_crash(start, shape):
    rig = start(SHAPES[shape].but(host_blocks=24, disk_blocks=400, device_blocks=36, policy="lru"))
    rig.wait_for_disk()
    served(rig, job())
    push_out(rig, "gpu", "cpu")
    assert hits(rig, job(outputs=20)) == {"disk": HIT}
    rig.restart()
    rig.wait_for_disk()
    assert rig.audit.predict(job()) == (0, 0, HIT)
    assert hits(rig, job(outputs=20)) == {"disk": HIT}


@pytest.mark.parametrize(
    ("shape", "pages"),
    [
        ("full", 1),
        ("mla on two ranks", 1),
        ("tensor parallel", 2),
        ("pipeline parallel", 2),
        ("mla, decode context parallel", 2),
    ],
)
def test_ranks_that_hold_the_same_bytes_store_them_once(start, shape, pages):
    rig = only_on_disk(start(SHAPES[shape].but(disk_blocks=100)), job())
    assert len(rig.shard_folders()) == pages
    assert rig.cache.workers.slot_bytes == pages * 4096


def test_a_rank_that_shares_an_arena_never_writes_to_it(start):
    rig = start(SHAPES["mla on two ranks"].but(device_blocks=18))
    rig.workers[1].cache._stores._accept = lambda _: rig.surprises.append(
        AssertionError("it stored")
    )
    served(rig, job())
    push_out(rig, "gpu")
    assert hits(rig, job()) == {"cpu": HIT}


@pytest.mark.parametrize("disk_blocks", [0, 2000])
def test_a_ledger_that_is_short_of_rows_evicts_for_them(start, monkeypatch, disk_blocks):
    monkeypatch.setattr(_ledger, "_MAX_ROWS", 400)
    setup = SHAPES["window and full"].but(host_blocks=1000, disk_blocks=disk_blocks, policy="lru")
    rig = start(setup, audit_every=20)
    served(rig, job(retention={"priority": 90}))
    for number in range(1, 60):
        served(rig, job(number))
    push_out(rig, "gpu")
    assert not rig.totals["dropped_blocks:untracked"]
    assert [hits(rig, job(number)) for number in (0, 59, 1)] == [{"cpu": HIT}, {"cpu": HIT}, {}]


def test_an_extensible_cache_has_a_storage_for_each_layer(start):
    layers = start(SHAPES["a GPU's defaults"]).workers[0].memory.tensors.values()
    assert len({layer.untyped_storage().data_ptr() for layer in layers}) == len(layers) == 2


@pytest.mark.parametrize(("copy_path", "path"), [("auto", "cpu"), ("plain", "plain")])
def test_each_rank_takes_the_copy_path_that_is_set(start, copy_path, path):
    setup = SHAPES["tensor parallel"].but(disk_blocks=100, settings={"copy_path": copy_path})
    rig = only_on_disk(start(setup), job())
    assert hits(rig, job()) == {"disk": HIT}
    levels = rig.cache.manager.report().levels
    assert {k: n for k, n in levels.items() if "copy_paths" in k and n} == {f"copy_paths:{path}": 2}


def test_a_layer_that_shares_kv_takes_no_room(start):
    sizes = [start(SHAPES[s]).workers[0].device.block_bytes for s in ("full", "shared layers")]
    assert sizes == [2 * 512, 2 * 512]


def test_a_prompt_that_diverges_resumes_from_an_earlier_checkpoint(start):
    # With no interval, a state is kept at the end of each step, which has 64 tokens.
    setup = SHAPES["recurrent and full"].but(checkpoint_every=None, disk_blocks=100)
    rig = only_on_disk(start(setup), job())
    branch = Job(job().prompt[:100] + job(1).prompt[:30])
    assert hits(rig, branch) == {"disk": 64}


@pytest.mark.parametrize("asynchronous", [False, True])
def test_rejected_drafts_are_never_stored(start, asynchronous):
    setup = SHAPES["eagle"].but(disk_blocks=100, asynchronous=asynchronous)
    rig = only_on_disk(start(setup), first := job(length=20, outputs=100))
    assert hits(rig, Job(first.prompt + first.answer)) == {"disk": 112}


def test_an_abort_keeps_the_recurrent_state_that_it_leaves(start):
    rig = start(SHAPES["recurrent and full"].but(asynchronous=True, disk_blocks=100))
    first = rig.submit(job(length=28, outputs=40))
    while len(first.answer) < 8:
        rig.step()
    rig.abort(first)
    only_on_disk(rig)
    assert hits(rig, Job(first.prompt + first.answer)) == {"disk": 32}


@pytest.mark.every_release
@pytest.mark.parametrize("shape", ["recurrent and full", "fp8 beside fp16"])
def test_the_simulation_zeroes_blocks_that_are_still_to_be_stored(start, monkeypatch, shape):
    zeroed_while_stored = []

    def prepare(memory, output, work, prepare=Memory.prepare):
        step = output.kv_connector_metadata.step
        stored = {block for store in step.stores for block in store.moves.blocks}
        zeroed_while_stored.extend(stored.intersection(output.new_block_ids_to_zero or ()))
        prepare(memory, output, work)

    monkeypatch.setattr(Memory, "prepare", prepare)
    rig = start(SHAPES[shape].but(device_blocks=24))
    served(rig, *(job(number) for number in range(6)))
    push_out(rig, "gpu")
    assert zeroed_while_stored and hits(rig, job()) == {"cpu": HIT}
