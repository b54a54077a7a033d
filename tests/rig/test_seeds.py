"""A slice of the soak, and tests of the oracle that it relies on."""

import functools
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from kvtier.events import PrefixIndex
from kvtier.tiering._disk.tier import DiskSource
from kvtier.tiering._ledger.table import HOST
from kvtier.tiering._remote.format import Codec
from kvtier.tiering._scheduler.load_planner import LoadPlanner
from kvtier.tiering._scheduler.offload import Offloader
from tests.plants import wrap

from . import scenario, soak
from .jobs import Job
from .moves import DISK, HIT, job, only_on_disk, served
from .oracle import Damage, Oracle
from .shapes import SHAPES, Setup
from .test_remote import PLAIN, only_in_the_bucket

FLEET_SEEDS = (2, 4, 6, 7, 8)
POOL_SEEDS = (0,)
LEAST_REQUESTS = 10
ON_EVERY_RELEASE = {
    *("full", "window and full", "chunked and full", "recurrent and full", "mla on two ranks"),
    *("a stage without a group", "eagle with a window", "a window that is replayed"),
    *("inner checkpoints, finer hashes", "recurrent, decode context parallel"),
}


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    """Gives a seed's counts. A seed is played once, whichever test asks for it first."""
    folder = tmp_path_factory.mktemp("seeds")

    @functools.cache
    def play(seed, steps, **options):
        return scenario.run(seed, steps, folder=folder, **options).counts

    return play


def life(play, seed, shape):
    return play(seed, 400, shape=shape, fleet=False, pool=False)


def fleet(play, seed):
    return play(seed, 500, audit_every=5, fleet=True)


def pool(play, seed):
    return play(seed, 300, audit_every=5, pool=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "shape"),
    [
        pytest.param(seed, shape, marks=[pytest.mark.every_release] * (shape in ON_EVERY_RELEASE))
        for seed, shape in enumerate(SHAPES)
    ],
)
def test_a_seeded_life(play, seed, shape):
    assert life(play, seed, shape)["requests"] >= LEAST_REQUESTS


@pytest.mark.slow
@pytest.mark.parametrize("seed", FLEET_SEEDS)
def test_a_seeded_fleet(play, seed):
    assert fleet(play, seed)["requests"] >= LEAST_REQUESTS


@pytest.mark.slow
@pytest.mark.parametrize("seed", POOL_SEEDS)
def test_a_seeded_pool(play, seed):
    assert pool(play, seed)["requests"] >= LEAST_REQUESTS


@pytest.mark.slow
def test_the_seeds_together_reach_every_tier(play):
    counts = Counter()
    for seed, shape in enumerate(SHAPES):
        counts += life(play, seed, shape)
    for seed in FLEET_SEEDS:
        counts += fleet(play, seed)
    for seed in POOL_SEEDS:
        counts += pool(play, seed)
    assert scenario.unreached(counts) == []


def test_a_seed_replays_exactly(tmp_path):
    traces = [scenario.run(seed, 250, folder=tmp_path).trace.digest() for seed in (3, 3, 4)]
    assert traces[0] == traces[1] != traces[2]


@pytest.mark.slow
def test_a_pools_seed_replays_exactly_though_its_members_draw_random_ids(tmp_path):
    runs = [scenario.run(88, 1000, audit_every=50, folder=tmp_path, pool=True) for _ in range(3)]
    assert len({rig.trace.digest() for rig in runs}) == 1


@pytest.mark.slow
def test_a_device_hit_can_use_a_block_that_the_ledger_has_as_another_links_leaf(play):
    assert play(10, 1000, audit_every=50)["requests"] >= LEAST_REQUESTS


def test_a_seed_that_finishes_no_request_fails(monkeypatch):
    monkeypatch.setattr(scenario.Life, "play", lambda *_: None)
    with pytest.raises(AssertionError, match="only 0 requests finished"):
        scenario.run(0, 400, fleet=False, pool=False)


@pytest.mark.slow
def test_a_soak_in_two_processes_fails_if_it_does_not_reach_a_tier():
    command = [sys.executable, "-m", "tests.rig.soak", "--seeds", "2", "--steps", "20"]
    repository = Path(__file__).parents[2]
    done = subprocess.run(
        [*command, "--processes", "2"], cwd=repository, capture_output=True, text=True, timeout=300
    )
    assert "2 seeds and " in done.stdout, done.stderr
    assert "No seed failed." in done.stdout
    assert "a hit on a peer" in done.stdout.partition("No seed reached:")[2]
    assert done.returncode == 1


def test_the_soak_names_a_seed_that_fails(monkeypatch, capsys):
    assert soak.main(["--seed", "7", "--steps", "20"]) == 0
    monkeypatch.setattr(scenario.Life, "heal", lambda _: 1 / 0)
    assert soak.main(["--seeds", "2", "--steps", "20", "--no-fleet", "--processes", "1"]) == 1
    report = capsys.readouterr().out
    assert "Failed seeds: [0, 1]" in report
    assert "python -m tests.rig.soak --seed 1 --steps 20 --no-fleet" in report


# Each case arranges one cause for which the oracle allows. It returns a function that asks the
# oracle, and checks that the hit differs from the prediction by as much as that cause explains.


def keep_in_host(rig, each):
    """Afterwards, host memory has this prompt, and the device has nothing."""
    served(rig, each)
    rig.cache.copy_device_to_host()
    rig.settle()
    assert rig.reset()


def asking(rig, each, predicted, cached, damage=None):
    def ask():
        assert Oracle(rig, damage).check(each).tokens == predicted
        assert each.cached == cached

    return ask


def a_slow_disk(start):
    rig = start(DISK.but(blocking=True, patience=0.001, piece_blocks=1), paces=(0.0001,))
    only_on_disk(rig, job(0), job(1))
    keep_in_host(rig, job(0, 65))
    served(rig, job(2, retention={"store": False}))  # So that it has timed a prefill.
    rig.drive.read_seconds = 0.03
    served(rig, job(1))  # So that it has timed the drive.
    assert rig.reset()
    return asking(rig, job(0), predicted=HIT, cached=64)


def a_quick_disk(start):
    rig = only_on_disk(start(DISK.but(patience=0.25)), job())
    return asking(rig, job(), predicted=HIT, cached=HIT)


def damage_the_fifth_record(rig):
    def spoil(folder, slot_bytes, _):
        with open(folder / "data", "r+b") as data:
            data.seek(4 * slot_bytes)
            data.write(b"damage")

    damage = Damage()
    damage.to_shard(rig, rig.shard_folders()[0], spoil, None)
    return damage


def a_damaged_record(start):
    rig = only_on_disk(start(DISK), job())
    return asking(rig, job(), predicted=HIT, cached=64, damage=damage_the_fifth_record(rig))


def damage_to_another_prompt(start):
    rig = only_on_disk(start(DISK), job(0), job(1))
    return asking(rig, job(1), predicted=HIT, cached=HIT, damage=damage_the_fifth_record(rig))


def a_sound_bucket(start):
    rig = only_in_the_bucket(start(PLAIN), job())
    keep_in_host(rig, job(0, 33))
    return asking(rig, job(), predicted=32, cached=HIT)


def a_damaged_object(start):
    def spoil_the_end(path, *_):
        path.write_bytes(path.read_bytes()[:-6] + b"damage")

    rig = only_in_the_bucket(start(PLAIN), job())
    keep_in_host(rig, job(0, 33))
    damage = Damage()
    [last] = [path for path in rig.bucket.objects(rig.folder) if path.match(f"{HIT}-span-*")]
    damage.to_object(last, spoil_the_end, [], None)
    return asking(rig, job(), predicted=32, cached=32, damage=damage)


def device_blocks_past_its_hit(start, setup):
    """The device has all of a prompt except the first block, which host memory has."""
    rig = start(setup)
    keep_in_host(rig, job(0, 17))
    rig.run(job())
    pool = rig.scheduler.kv_cache_manager.block_pool
    pool.evict_blocks({each.block_id for each in pool.blocks if each.block_hash_num_tokens == 16})
    served(rig, Job([1]))  # An idle engine hears of it in its next step.
    assert len(rig.cache.ledger.where.all_in(HOST)) == len(setup.groups)
    return rig


def a_host_tier_with_room(start):
    rig = device_blocks_past_its_hit(start, SHAPES["window and full"])
    return asking(rig, job(), predicted=HIT, cached=HIT)


def a_full_host_tier(start):
    rig = device_blocks_past_its_hit(start, Setup(host_blocks=4))
    return asking(rig, job(), predicted=HIT, cached=64)


def writes_that_a_limit_holds_back(start):
    """One of them is made while the request runs, as its answer takes minutes."""
    rig = start(DISK.but(settings={"disk_write_limit": "2MiB"}))
    rig.wait_for_disk()
    served(rig, job(1), job(2), job(3))
    keep_in_host(rig, job())
    assert len(rig.cache.writer.backlog) > 0
    rig.world.steady = True
    rig.world.paces["compute", 0] = 1.0
    return asking(rig, job(outputs=110), predicted=HIT, cached=HIT)


def a_tail(start):
    setup = SHAPES["recurrent, finer hashes"].but(disk_blocks=100)
    rig = only_on_disk(start(setup), job(length=42))
    return asking(rig, job(length=42), predicted=32, cached=40)


def whole_blocks_where_tails_could_be(start):
    setup = SHAPES["recurrent, finer hashes"].but(disk_blocks=100)
    rig = only_on_disk(start(setup), job())
    return asking(rig, job(), predicted=HIT, cached=HIT)


BUGS = []


def bug(owner, name, case, complaint):
    """The function takes that one's place once the case is arranged. The oracle must say this."""
    return lambda plant: BUGS.append(
        pytest.param(owner, name, plant, case, complaint, id=plant.__name__)
    )


def offer_nothing(planner, request):
    planner.withdraw(request)
    return 0


@bug(LoadPlanner, "lookup", a_quick_disk, "1 too_slow misses, not 0")
def a_refusal_is_counted_and_changes_nothing(real, self, request, *args):
    tokens = real(self, request, *args)
    request.answer.miss = "too_slow"
    return tokens


@bug(LoadPlanner, "lookup", a_slow_disk, "offered 0 tokens, not 64")
def a_refusal_of_the_disk_costs_the_host_hit_too(real, self, request, *args):
    tokens = real(self, request, *args)
    return offer_nothing(self, request) if request.answer.miss == "too_slow" else tokens


@bug(DiskSource, "load_failed", a_damaged_record, "lost 7 blocks, and evicted 0")
def one_damaged_record_costs_all_of_the_load(real, self, segment, failure):
    real(self, segment, failure._replace(keys=segment.keys))


@bug(DiskSource, "prepare_load", damage_to_another_prompt, "records that were not damaged")
def the_disk_is_asked_for_the_wrong_keys(real, *args):
    segment = real(*args)
    segment.keys.reverse()
    return segment


@bug(Codec, "open", a_sound_bucket, "records that were not damaged")
def a_sound_record_of_the_bucket_does_not_open(real, self, number, *args):
    is_header = number < 0
    return real(self, number, *args) if is_header else None


@bug(LoadPlanner, "lookup", a_damaged_object, "offered 0 tokens, not 32")
def a_damaged_object_costs_the_host_hit_too(real, self, request, *args):
    tokens = real(self, request, *args)
    return offer_nothing(self, request) if request.attempts.failed_loads else tokens


@bug(PrefixIndex, "match", a_sound_bucket, "the ledger has 32 tokens")
def events_miss_a_block_beside_a_bucket(real, *args, **named):
    return {name: match._replace(cpu=16) for name, match in real(*args, **named).items()}


@bug(Offloader, "copy_to_host", a_host_tier_with_room, "offered 16 tokens, not 128")
def device_blocks_are_dropped_as_if_the_host_were_full(real, self, rows, *args, **named):
    self._stats.dropped("host_refused", len(rows))
    return []


@bug(LoadPlanner, "lookup", a_full_host_tier, "offered 0 tokens, not 64")
def blocks_that_are_not_ready_cost_the_others_too(real, self, request, *args):
    if real(self, request, *args) is None:
        return None
    request.answer.miss = "not_ready"
    return offer_nothing(self, request)


@bug(LoadPlanner, "lookup", writes_that_a_limit_holds_back, "offered 0 tokens, not 128")
def a_hit_is_dropped_as_if_a_write_had_taken_its_slots(real, self, request, *args):
    real(self, request, *args)
    request.answer.miss = "not_ready"
    return offer_nothing(self, request)


@bug(PrefixIndex, "match", whole_blocks_where_tails_could_be, "the ledger has 128 tokens")
def events_miss_whole_blocks_of_a_model_with_tails(real, *args, **named):
    return {name: match._replace(disk=0) for name, match in real(*args, **named).items()}


@pytest.mark.parametrize(
    "case",
    [
        a_slow_disk,
        a_quick_disk,
        a_damaged_record,
        damage_to_another_prompt,
        a_sound_bucket,
        a_damaged_object,
        a_host_tier_with_room,
        a_full_host_tier,
        writes_that_a_limit_holds_back,
        a_tail,
        whole_blocks_where_tails_could_be,
    ],
)
def test_the_oracle_allows_for(case, start):
    ask = case(start)
    ask()


@pytest.mark.parametrize(("owner", "name", "plant", "case", "complaint"), BUGS)
def test_the_oracle_catches(owner, name, plant, case, complaint, start, monkeypatch):
    ask = case(start)
    wrap(monkeypatch, owner, name, plant)
    with pytest.raises(AssertionError, match=complaint):
        ask()
