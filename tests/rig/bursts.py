"""Two loads on a slow bucket, for the tests and, at full size, for the benchmark."""

from .jobs import Job
from .moves import job, served
from .shapes import Setup

LATENCY, STRAGGLING = 0.03, 0.2
STORED_SHARE = 0.9
TOKENS_A_SECOND = 20_000
QUICK = {"audit_every": 0, "paces": (0.00002,)}


def setup_for(length, block_size, step_tokens, device_prompts, **changes):
    """An engine whose device has room for so many prompts of this length."""
    blocks = -(-length // block_size) + 1
    setup = Setup(
        block_size=block_size,
        span=max(block_size, 32),
        step_tokens=step_tokens,
        longest=blocks * block_size,
        most_requests=64,
        device_blocks=device_prompts * blocks,
        remote_blocks=10_000_000,
        vllm_events=False,
        blocking=True,
    )
    return setup.but(**changes)


def pace(rig):
    """A step is two operations on the model's stream."""
    rig.world.steady = True
    rig.world.paces["compute", 0] = rig.setup.step_tokens / TOKENS_A_SECOND / 2


def share_loaded_in_a_burst(rig, arrivals, length):
    """A new replica gets all the prompts at once. The bucket has the start of each."""
    stored = int(STORED_SHARE * length) // rig.setup.span * rig.setup.span
    jobs = [job(number, length, outputs=1) for number in range(arrivals)]
    for each in jobs:
        served(rig, Job(each.prompt[: stored + 1], outputs=1))
    assert rig.wait_until_stored()
    rig.restart()
    pace(rig)
    rig.bucket.latency, rig.bucket.straggling = LATENCY, STRAGGLING
    loaded = sum(rig.run(*jobs))
    assert rig.totals["hit_tokens:remote"] == loaded
    return loaded / (arrivals * stored)


def share_uploaded_by_slow_puts(rig, prompts, length, put_seconds):
    """The prompts are computed one after another, far quicker than the bucket takes them."""
    rig.wait_for_disk()
    pace(rig)
    rig.world.paces["upload", 0] = put_seconds
    for number in range(prompts):
        rig.run(job(number, length + 1, outputs=1))
    assert rig.world.wait(rig.audit.is_quiet, 3600)
    rig.world.pass_time(60)
    return len(rig.bucket.objects(rig.folder)) / (prompts * (length // rig.setup.span))
