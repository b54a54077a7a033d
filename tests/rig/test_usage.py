"""What an operator is told: why a hit ended, what other sizes would give, and who uses it."""

import pytest

from kvtier.kv_connector._vllm.request import options_of
from kvtier.tiering._ledger.origins import tenant_of
from kvtier.tiering._scheduler.command_client import CommandClient
from kvtier.tiering._usage.reasons import REASONS

from .jobs import Job
from .moves import DISK, HIT, job, only_on_disk, pace, push_out, served
from .purges import purge
from .shapes import SHAPES
from .test_choice import BLOCK_SECONDS, long, warm

ASK = {"report": True}
FULL = SHAPES["full"]
TEXT = job(0, 700).prompt


def report(rig, prompt, **options):
    """Serve a prompt, and hold its report against vLLM's own count and against the counters."""
    each = Job(list(prompt), retention=ASK | options.pop("retention", {}), **options)
    moved = served(rig, each)
    rig.world.pass_time(0.2)
    found = each.transfer_params["kvtier"]
    assert sum(found["tokens"].values()) == each.cached == len(prompt) - found["computed"]
    assert found["tokens"] == {t: n for t in found["tokens"] if (n := moved[f"hit_tokens:{t}"])}
    return found


def reason(rig, prompt, **options):
    return report(rig, prompt, **options)["reason"]


def computed(rig):
    rig.world.pass_time(0.2)
    return {name: n for name in REASONS if (n := rig.totals[f"computed_tokens:{name}"])}


@pytest.mark.every_release
def test_a_conversation_is_new_then_continued_and_diverges_when_it_is_trimmed(start):
    rig = start(FULL)
    first = report(rig, TEXT[:100])
    assert first | {"waited_ms": 0} == {
        "tokens": {},
        "computed": 100,
        "waited_ms": 0,
        "reason": "new",
    }
    assert report(rig, TEXT[:150]) == {
        "tokens": {"gpu": 96},
        "computed": 54,
        "waited_ms": 0,
        "reason": "continued",
    }
    assert reason(rig, TEXT[:200]) == "continued"
    assert reason(rig, TEXT[:100] + TEXT[150:250]) == "diverged"
    assert reason(rig, [7, *TEXT[1:200]]) == "new"
    assert computed(rig) == {"new": 300, "continued": 54 + 56, "diverged": 104}


@pytest.mark.parametrize("shape", ["full", "window and full", "recurrent and full"])
def test_a_prompt_that_a_larger_cache_would_have_had_is_evicted(start, shape):
    rig = start(SHAPES[shape].but(policy="lru"))
    assert reason(rig, TEXT[:135]) == "new"
    assert reason(rig, TEXT[:135]) == "continued"
    push_out(rig, "gpu", "cpu")
    assert reason(rig, TEXT[:135]) == "evicted"
    assert computed(rig)["evicted"] == 135


def test_new_text_after_an_evicted_prefix_does_not_count_as_evicted(start):
    rig = start(FULL.but(policy="lru"))
    served(rig, Job(TEXT[:135], outputs=1))
    push_out(rig, "gpu", "cpu")
    assert reason(rig, TEXT[:250]) == "evicted"
    assert (computed(rig)["evicted"], computed(rig)["continued"]) == (HIT, 250 - HIT)


def test_a_load_is_reported_by_tier_with_its_wait_also_after_a_restart(start):
    rig = only_on_disk(start(DISK), Job(TEXT[:135], outputs=1))
    pace(rig, read=0.01)
    found = report(rig, TEXT[:200])
    assert (found["tokens"], found["reason"]) == ({"disk": HIT}, "continued")
    assert found["waited_ms"] >= 10
    rig = only_on_disk(rig)
    assert reason(rig, TEXT[:70] + TEXT[300:400]) == "diverged"


def test_a_failed_load_is_the_reason(start):
    rig = only_on_disk(start(DISK), job())
    rig.drive.fail("broken")
    assert reason(rig, job().prompt) == "load_failed"


def test_a_slow_drive_is_the_reason(start):
    rig = warm(start, long(0), long(1))
    rig.drive.read_seconds = 10 * BLOCK_SECONDS
    given_up, refused = (report(rig, long(number).prompt) for number in (0, 1))
    assert given_up["reason"] == refused["reason"] == "too_slow"
    assert given_up["waited_ms"] > 250 and not refused["tokens"]


def test_a_bucket_that_does_not_answer_is_late(start):
    rig = start(FULL.but(remote_blocks=2000, span=32, longest=700, device_blocks=100))
    served(rig, job())
    rig.bucket.fault = "frozen"
    found = report(rig, job(5, 600).prompt)
    assert found["reason"] == "late" and found["waited_ms"] > 0


def test_only_a_request_that_asks_gets_a_report(start):
    rig = start(FULL)
    served(rig, each := job())
    assert each.transfer_params is None and computed(rig) == {"new": len(each.prompt)}


def test_a_report_that_a_proxy_passes_on_is_not_taken_for_options(start):
    class Forwarded:
        sampling_params = None

    Forwarded.kv_transfer_params = {"kvtier": report(start(FULL), TEXT[:100])}
    assert options_of(Forwarded) is None


def test_prompts_are_remembered_by_tenant_and_not_after_a_purge_or_without_storing(start):
    rig = start(FULL.but(policy="lru"))
    for salt in "ab":
        assert reason(rig, TEXT[:135], salt=salt) == "new"
    report(rig, TEXT[:135], salt="c", retention={"store": False})
    push_out(rig, "gpu", "cpu")
    usage = rig.cache.manager.usage
    assert tenant_of("a") in usage._past._tenants and tenant_of("c") not in usage._past._tenants
    purge(rig, "a")
    assert tenant_of("a") not in (*usage._past._tenants.flat, *usage._sizes._entries["tenant"])
    assert tenant_of("a") not in by_tenant(rig)
    assert [reason(rig, TEXT[:135], salt=salt) for salt in "abc"] == ["new", "evicted", "new"]


def test_an_expired_prompt_is_new_again(start):
    rig = start(FULL.but(settings={"max_age_s": 30}))
    report(rig, TEXT[:135])
    rig.world.pass_time(40)
    assert reason(rig, TEXT[:135]) == "new"


def by_tenant(rig):
    reply = CommandClient(rig.cache.manager).tenants()
    assert rig.world.wait(reply.done, 5)
    return {use.tenant: use for use in reply.result()}


def test_tenants_figures_add_up_to_the_metrics(start):
    rig = start(DISK.but(disk_blocks=100))
    rig.wait_for_disk()
    for number in (0, 0, *range(1, 30), 29):
        served(rig, job(number, salt="noisy" if number else "quiet"))
    served(rig, job(0))
    uses = by_tenant(rig)
    quiet, noisy = uses[tenant_of("quiet")], uses[tenant_of("noisy")]
    assert (quiet.requests, quiet.hit_tokens) == (2, {"gpu": HIT})
    assert (noisy.requests, uses[0].requests) == (30, 1)
    levels = rig.cache.manager.report().levels
    for tier in ("cpu", "disk"):
        held = sum(use.held_bytes.get(tier, 0) for use in uses.values())
        evicted = sum(use.evicted_blocks.get(tier, 0) for use in uses.values())
        assert held == levels[f"held_bytes:{tier}"] > 0
        assert evicted == rig.totals[f"evicted_blocks:{tier}"] > 0


def loop_over(rig, prompts):
    for number in list(range(prompts)) * 4:
        served(rig, job(number, outputs=1))
    rig.world.pass_time(0.2)
    return sum(rig.totals[f"hit_tokens:{tier}"] for tier in ("gpu", "cpu"))


def test_the_estimate_for_a_larger_host_is_what_that_host_gets(start):
    setup = FULL.but(device_blocks=40, host_blocks=64, policy="lru")
    small = start(setup)
    assert loop_over(small, 26) == 0
    estimates = [small.totals[f"estimated_hit_tokens:{n}"] for n in ("present", "cpu_2x", "cpu_4x")]
    assert estimates == [0, 0, loop_over(start(setup.but(host_blocks=256)), 26)]
    assert estimates[-1] == 3 * 26 * HIT


def test_aborted_requests_leave_nothing_claimed(start):
    rig = start(FULL.but(most_requests=1))
    served(rig, job())
    jobs = [job(number % 2, outputs=50) for number in range(6)]
    for each in jobs:
        rig.submit(each)
    for _ in range(5):
        rig.step()
    rig.world.pass_time(0.2)
    usage = rig.cache.manager.usage
    entries = usage._sizes._entries
    assert entries["waiting"].any() and entries["running"].any()
    for each in jobs:
        rig.abort(each)
    rig.run()
    rig.world.pass_time(0.2)
    assert not (entries["waiting"].any() or entries["running"].any() or usage._followed)


def test_a_preemption_does_not_change_the_report(start):
    rig = start(FULL.but(device_blocks=30))
    jobs = [job(number, outputs=90, retention=ASK) for number in range(3)]
    moved = served(rig, *jobs)
    assert moved["hit_tokens:cpu"], "no request was preempted and loaded again"
    for each in jobs:
        found = each.transfer_params["kvtier"]
        assert (found["tokens"], found["computed"], found["reason"]) == ({}, 135, "new")


def test_a_miss_is_reported_at_once_and_the_gauges_once_a_second(start):
    rig = start(FULL)
    reporter = rig.scheduler.connector._reporter
    after_step = reporter.after_step
    reporter.after_step = lambda: None  # Otherwise vLLM would take the reports.
    rig.world.pass_time(1)
    first = after_step()
    assert after_step() is None
    rig.world.steady = True
    rig.world.paces["compute", 0] = 0.001
    rig.run(job(0, 40, outputs=1))
    urgent = after_step()
    [(counts, _, levels)] = urgent.data["reports"]
    assert counts["misses:not_cached"] == 1 and not levels
    for_the_log = {f"kvtier {tier} MiB": 0 for tier in ("cpu", "disk", "remote")}
    assert first.aggregate(urgent).reduce() == for_the_log
    rig.world.pass_time(1)
    [(counts, _, levels)] = after_step().data["reports"]
    assert "misses:not_cached" not in counts and levels["held_bytes:gpu"] > 0
