"""The `cpu.*` actions in a request's `kv_hints`."""

import pytest

from .jobs import Job, hint
from .moves import DISK, HIT, hits, job, only_on_disk, push_out, served
from .releases import IS_0_34, SINCE_0_36
from .shapes import Setup

pytestmark = pytest.mark.skipif(IS_0_34, reason="vLLM 0.34 has no such actions")
since_0_36 = pytest.mark.skipif(not SINCE_0_36, reason="it is new in vLLM 0.36")


def invalidate(rig, lease):
    served(rig, job(99, 20, hints=hint("invalidate", lease, message="later")))


@pytest.mark.every_release
@pytest.mark.parametrize("end", ["release", "expiry", None])
def test_a_lease_keeps_blocks_until_it_ends(start, end):
    rig = start(Setup(host_blocks=24, device_blocks=18, policy="lru"))
    served(rig, job(hints=hint("retain", "session", 100)))
    push_out(rig, "gpu")
    if end == "release":
        served(rig, job(1, hints=hint("release", "session", message="later")))
    rig.world.pass_time(102 if end == "expiry" else 1)
    for number in range(2, 10):
        served(rig, job(number))
    assert hits(rig, job()) == ({} if end else {"cpu": HIT})


@pytest.mark.parametrize("end", ["release", "expiry"])
def test_a_block_gets_its_own_priority_back_after_a_lease(start, end):
    def priorities():
        rig.audit.predict(job())
        return {priority for _, priority in rig.audit.native.held.values()}

    served(rig := start(Setup()), job(retention={"priority": 70}))
    served(rig, job(hints=hint("retain", "session", 10)))
    assert priorities() == {80}
    if end == "release":
        served(rig, job(hints=hint("release", "session", message="later")))
    rig.world.pass_time(20 * (end == "expiry"))
    assert priorities() == {70}


def test_one_lease_for_many_prompts_keeps_track_of_only_the_latest(start):
    rig = start(Setup(host_blocks=400))
    for number in range(12):
        served(rig, job(number, hints=hint("retain", "all", 100, message=str(number))))
    assert len(rig.cache.leases.by_name["all"].last_rows) == 8
    assert {priority for _, priority in rig.audit.native.held.values()} == {80}


@pytest.mark.parametrize(
    ("ttl_s", "seconds"), [(None, 300), (-1, 0), ("long", 0), (10**9, 3600), (float("nan"), 0)]
)
def test_a_hint_gets_the_lease_that_vllm_would_give(start, ttl_s, seconds):
    rig = start(Setup())
    served(rig, job(hints=hint("retain", "session", ttl_s)))
    ours = {name: lease.until - rig.world.now for name, lease in rig.cache.leases.by_name.items()}
    assert ours == pytest.approx({"session": seconds} if seconds else {}, abs=2)


@since_0_36
def test_a_lease_without_a_name_is_the_sessions(start):
    rig = start(Setup())
    served(rig, job(hints=hint("retain", None), session="talk"))
    assert list(rig.cache.leases.by_name) == ["talk"]
    served(rig, job(1, hints=hint("release", None, message="later"), session="talk"))
    assert not rig.cache.leases.by_name


@since_0_36
def test_an_invalidated_lease_is_not_served_from_any_tier_or_after_a_restart(start):
    rig = start(DISK.but(policy="lru"))
    rig.wait_for_disk()
    served(rig, job(hints=hint("retain", "talk")), job(1))
    invalidate(rig, "talk")
    push_out(rig, "gpu")
    assert rig.audit.predict(job()).tokens == 0
    assert hits(rig, job(retention={"store": False})) == {}
    only_on_disk(rig)
    assert [hits(rig, job(number)) for number in (0, 1)] == [{}, {"disk": HIT}]


@since_0_36
def test_an_invalidation_spares_what_another_lease_covers(start):
    rig, system = start(Setup()), job(length=64).prompt
    talks = {name: system + job(number, 71).prompt for number, name in enumerate("ab", 1)}
    for name, prompt in talks.items():
        served(rig, Job(prompt, hints=hint("retain", name)))
    push_out(rig, "gpu")
    invalidate(rig, "a")
    assert [rig.audit.predict(Job(prompt)).tokens for prompt in talks.values()] == [64, HIT]
    assert hits(rig, Job(talks["a"])) == {"cpu": 64}


@since_0_36
def test_an_invalidation_catches_blocks_that_are_being_written(start):
    rig = start(DISK)
    rig.wait_for_disk()
    rig.world.paces["write", 0] = 0.5
    rig.run(job(hints=hint("retain", "talk")))
    assert rig.world.wait(lambda: rig.cache.writer.writing and rig.cache.leases.by_name, 1)
    invalidate(rig, "talk")
    assert hits(only_on_disk(rig), job()) == {}


@since_0_36
def test_a_request_that_invalidates_itself_leaves_only_what_was_there(start):
    rig = start(DISK)
    rig.wait_for_disk()
    served(rig, Job(job().prompt[:65]))
    served(rig, job(hints=hint("invalidate", None, scope="request")))
    assert hits(only_on_disk(rig), job()) == {"disk": 64}
