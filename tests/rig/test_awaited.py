"""A request keeps its hit while it waits in vLLM's queue."""

import json

import pytest

from benchmarks.busy_engine import __main__ as busy_engine
from kvtier.cli._simulate.engine import Sizes
from kvtier.tiering._ledger.awaited import Awaited

from .moves import DISK, HIT, job, only_on_disk, pace, served, step_until
from .shapes import SHAPES

ONE_AT_A_TIME = {"most_requests": 1, "policy": "lru", "step_tokens": 256}


def behind_misses(rig, waiting, misses, outputs=1):
    """Gives the counters that moved."""
    return served(rig, *(job(100 + number, outputs=outputs) for number in range(misses)), *waiting)


def in_host(rig, *jobs):
    served(rig, *jobs)
    rig.cache.copy_device_to_host()
    rig.settle()
    assert rig.reset()


@pytest.fixture(params=[True, False], ids=["kept", "with nothing kept"])
def is_kept(request, monkeypatch):
    """The second case shows that the test's traffic would have evicted the blocks."""
    if not request.param:
        monkeypatch.setattr(Awaited, "join", lambda *_: None)
    return request.param


@pytest.mark.every_release
def test_host_hits_wait_behind_many_misses(start, is_kept):
    rig = start(SHAPES["full"].but(host_blocks=100, **ONE_AT_A_TIME), audit_every=20)
    in_host(rig, *map(job, range(8)))
    moved = behind_misses(rig, [job(number) for number in range(8)], misses=60)
    assert moved["hit_tokens:cpu"] == 8 * HIT * is_kept


@pytest.mark.parametrize(
    ("shape", "length", "hit"),
    [
        ("full", 135, HIT),
        ("window and full", 135, HIT),
        ("window only", 135, HIT),
        ("recurrent and full", 135, HIT),
        ("recurrent, finer hashes", 139, 136),
        ("recurrent and a narrow window", 135, HIT),
    ],
)
def test_what_a_waiting_request_has_on_the_device_is_saved(start, is_kept, shape, length, hit):
    rig = start(SHAPES[shape].but(host_blocks=30, **ONE_AT_A_TIME), audit_every=10)
    served(rig, job(0, length))
    moved = behind_misses(rig, [job(0, length)], misses=30)
    assert moved["hit_tokens:cpu"] == hit * is_kept


def test_a_waiting_requests_blocks_stay_on_disk(start, is_kept):
    setup = DISK.but(disk_blocks=60, host_blocks=16, device_blocks=400, waste=0, **ONE_AT_A_TIME)
    rig = only_on_disk(start(setup, paces=(0.0001,), audit_every=20), *map(job, range(3)))
    pace(rig)  # So that the drive keeps up with the misses.
    moved = behind_misses(rig, [job(number) for number in range(3)], misses=30, outputs=10)
    assert rig.cache.ledger.disk.evictions
    assert moved["hit_tokens:disk"] == 3 * HIT * is_kept


def test_an_abort_lets_the_blocks_go(start):
    rig = start(SHAPES["full"].but(host_blocks=30, **ONE_AT_A_TIME), audit_every=10)
    in_host(rig, job(0), job(1))
    for number in range(20):
        rig.submit(job(100 + number))
    aborted, kept = rig.submit(job(0)), rig.submit(job(1))
    rig.abort(aborted)
    rig.settle()
    assert [kept.cached, *rig.run(job(0))] == [HIT, 0]


def test_a_preempted_request_keeps_its_blocks(start):
    rig = start(SHAPES["full"].but(device_blocks=20, most_requests=2))
    ledger = rig.cache.ledger
    rig.submit(job(0, outputs=100))
    rig.submit(job(1, outputs=100))
    step_until(rig, lambda: rig.counts["preemptions"])
    assert len(ledger.blocks.where(ledger.awaited.waiters)) >= HIT // 16
    rig.settle()


def test_the_benchmark_compares_the_connectors_on_a_queue(tmp_path, capsys, monkeypatch):
    """Three prompts come again behind a burst. The device has room for one request at a time."""
    prompts = [0, 1, 2, *range(10, 30), 0, 1, 2]
    records = (
        {
            "timestamp": min(number, 3) * 5000,
            "input_length": 2049,
            "output_length": 9,
            "hash_ids": [10 * prompt + block for block in range(4)],
            "duration_ms": 1000,
            "finish_reason": "stop",
        }
        for number, prompt in enumerate(prompts)
    )
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
    monkeypatch.setitem(busy_engine.SIZES, "agents", [Sizes(8, 20)])
    busy_engine.main(["--agents", str(trace), "--plot", str(tmp_path / "plot.svg")])
    cells = capsys.readouterr().out.splitlines()[-1].split(" | ")
    lru, _, ours, simulated, bound, lost = (cell.split()[0] for cell in cells[2:])
    assert (lru, lost) == ("0.0%", "0.00")
    assert ours == simulated == bound == f"{3 * 2048 / (26 * 2049):.1%}"
    assert (tmp_path / "plot.svg").read_text().count("<polyline") == 4
