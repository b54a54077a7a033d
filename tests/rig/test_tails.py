"""Hits that end inside a block, with a match unit smaller than a hybrid model's blocks."""

import pytest

from kvtier.tiering._ledger.table import GPU

from .jobs import Job, hint
from .moves import hits, job, only_on_disk, push_out, served, step_until
from .purges import purge, traces
from .releases import SINCE_0_36
from .shapes import Setup

FINE = Setup(
    ("full", "recurrent"),
    block_size=64,
    match_unit=16,
    longest=512,
    step_tokens=512,
    device_blocks=24,
    policy="lru",
)
INNER = FINE.but(groups=("full", "recurrent within a step"))
both_kinds = pytest.mark.parametrize("setup", [FINE, INNER], ids=["split", "inner"])
LENGTHS = {40: 32, 200: 192, 215: 208, 250: 240, 256: 240, 370: 368}


@pytest.mark.every_release
@both_kinds
@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("outputs", [1, 80])
def test_each_tier_hits_as_far_as_the_device(start, setup, asynchronous, outputs):
    rig = start(setup.but(asynchronous=asynchronous))
    for length, hit in LENGTHS.items():
        served(rig, job(length, length, outputs=outputs))
        assert hits(rig, job(length, length)) == {"gpu": hit}
        push_out(rig, "gpu")
        assert hits(rig, job(length, length, outputs=80)) == {"cpu": hit}
    rig = start(setup.but(asynchronous=asynchronous, disk_blocks=200))
    only_on_disk(rig, *(job(length, length, outputs=outputs) for length in LENGTHS))
    for length, hit in LENGTHS.items():
        assert hits(rig, job(length, length, outputs=80)) == {"disk": hit}


@both_kinds
def test_a_tail_stays_on_the_device_when_its_block_fills(start, setup):
    rig = start(setup)
    talk, ledger = rig.submit(job(length=215, outputs=80)), rig.cache.ledger
    step_until(rig, lambda: len(talk.answer) > 4)
    (row,) = (row for row in ledger.blocks.tails.lengths if not ledger.blocks.contents.group(row))
    while not talk.done:
        rig.step()
        assert ledger.states.tiers[row] & GPU


@both_kinds
def test_a_hit_on_the_device_moves_nothing(start, setup):
    rig = start(setup)
    served(rig, job(length=215))
    moved = served(rig, job(length=215))
    assert moved["hit_tokens:gpu"] == 208
    assert not any(name.startswith(("transfer", "misses")) for name in moved)


@both_kinds
def test_a_longer_tail_in_a_tier_replaces_the_devices_own(start, setup):
    short, long = job(length=215).prompt, job(length=215).prompt + job(1, 35).prompt
    rig = only_on_disk(start(setup.but(disk_blocks=100)), Job(short), Job(long))
    assert hits(rig, Job(short)) == {"disk": 208}
    assert hits(rig, Job(long)) == {"gpu": 192, "disk": 48}


@both_kinds
@pytest.mark.parametrize("exact_junctions", [False, True])
def test_the_bucket_gives_what_it_gives_with_the_default_unit(start, setup, exact_junctions):
    def through_the_bucket(setup):
        document, talk, cached = job(length=300).prompt, job(1, 140).prompt, []
        prompts = [job(n, n).prompt for n in (215, 250, 370) for _ in range(2)]
        prompts += [document + job(2 + n, 10 + 30 * n).prompt for n in range(4)]
        prompts += [talk + job(9, 270).prompt[: 90 * turn] for turn in range(4)]
        rig = start(setup.but(remote_blocks=2000, span=64, host_blocks=64))
        for prompt in prompts:
            cached += rig.run(Job(prompt))
            rig.settle()
            assert rig.wait_until_stored()
            rig.restart()
        assert rig.counts["hit_tokens:remote"] == sum(cached)
        return cached

    usual = through_the_bucket(setup.but(match_unit=None))
    fine = through_the_bucket(setup.but(exact_junctions=exact_junctions))
    assert usual[:6] == [0, 192, 0, 192, 0, 320]
    assert all(ours >= theirs for ours, theirs in zip(fine, usual, strict=True)), (fine, usual)


def test_an_engine_that_does_not_share_takes_no_extra_step(start):
    rig = start(INNER.but(disk_blocks=100))
    rig.run(job(length=215))
    assert rig.counts["forward passes"] == 1


@both_kinds
@pytest.mark.parametrize("length", [40, 215])
def test_a_purge_erases_tails(start, setup, length):
    rig = start(setup.but(disk_blocks=100))
    only_on_disk(rig, first := job(length=length, salt="sea"), job(length=length, salt="pepper"))
    assert traces(rig, [first])
    purge(rig, "sea")
    assert not traces(rig, [first])
    assert hits(rig, job(length=length, salt="pepper")) == {"disk": LENGTHS[length]}
    assert hits(rig, job(length=length, salt="sea")) == {}


@both_kinds
def test_a_conversation_is_as_old_as_its_first_tail(start, setup):
    rig = start(setup.but(disk_blocks=100, settings={"max_age_s": 64}))
    rig.wait_for_disk()
    talk = job(length=100).prompt
    served(rig, Job(talk[:20]))
    for length, hit in ((40, 16), (100, 32)):
        rig.world.pass_time(25)
        assert hits(rig, Job(talk[:length])) == {"gpu": hit}
    rig.world.pass_time(25)
    assert hits(rig, Job(talk)) == {}


@both_kinds
@pytest.mark.parametrize("first", ["private", "public"])
def test_a_tail_never_carries_the_kv_of_a_request_that_is_not_stored(start, setup, first):
    rig, shared = start(setup.but(disk_blocks=100)), job(length=208).prompt
    rig.wait_for_disk()
    private = Job([*shared, 1, 2], outputs=40, salt="sea", retention={"store": False})
    public = [Job([*shared, 3, *range(n)], salt="sea") for n in (1, 20)]
    for each in (private, *public) if first == "private" else (public[0], private, public[1]):
        served(rig, each)
    assert public[1].cached == 208 and rig.wait_until_stored()
    private.states, private.salt = private.states[208:], "no salt to look for"
    assert not traces(rig, [private])


@both_kinds
@pytest.mark.parametrize("how", ["priority", "lease"])
def test_a_tail_is_kept_with_its_prompt(start, setup, how):
    keep = {"retention": {"priority": 90}} if how == "priority" else {"hints": hint("retain", "a")}
    rig = start(setup.but(host_blocks=16))
    served(rig, job(length=215, **keep))
    for number in range(1, 12):
        served(rig, job(number, 215))
    push_out(rig, "gpu")
    assert hits(rig, job(length=215)) == {"cpu": 208}


@pytest.mark.skipif(not SINCE_0_36, reason="earlier releases have no such limit")
@pytest.mark.parametrize(("length", "hit"), [(129, 112), (130, 128)])
def test_a_hit_leaves_no_last_chunk_of_one_token_where_vllm_forbids_it(start, length, hit):
    setup = Setup(("full", "recurrent within a step"), chunk_alignment=16, checkpoint_every=None)
    rig = start(setup.but(step_tokens=32, disk_blocks=100))
    rig.wait_for_disk()
    for each in (job(length=114), job(length=140)):
        served(rig, each)
    assert hits(rig, job(length=length)) == {"gpu": hit}
    assert hits(only_on_disk(rig), job(length=length)) == {"disk": hit}
