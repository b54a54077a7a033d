"""Hit rates of LRU and the default policy in three tiers, through vLLM's real scheduler.

    python -m benchmarks.three_tiers TRACE

TRACE is in Mooncake's format. It is replayed on the tests' rig: the real connector, block pool and
disk store, with 64-token blocks, simulated time and no model. To take minutes, it is scaled down:

- One conversation in `--sample` is kept, chosen by its second block, since many share the first.
  Prompts keep their lengths and times, so each tier stands for one `--sample` times its size.
- A prompt is cut short if it would not fit on the device.
- Answers stop at `--most-output` tokens. The policy then has less to go on.
"""

import argparse
import gc
import logging
import tempfile
from pathlib import Path

import numpy as np

from kvtier.cli._simulate.reader import read_trace
from kvtier.tiering._policy.registry import DEFAULT_POLICY
from tests.rig.engine import Rig
from tests.rig.jobs import Job
from tests.rig.shapes import Setup

TRACE_BLOCK = 512
BLOCK = 64
TIERS = ("gpu", "cpu", "disk")


def sampled(trace, one_in):
    for number, request in enumerate(trace.requests):
        conversation = int(request.hashes[:2][-1]) if len(request.hashes) > 1 else number
        if request.input_tokens and not conversation % one_in:
            yield number, request


def prompt(number, request):
    """Each of the trace's blocks is its own hash over and over. What is left over is unique."""
    tokens = request.hashes.view(np.uint16).reshape(-1, 1, 4).repeat(TRACE_BLOCK // 4, 1).ravel()
    return tokens.tolist() + [(1 << 16) + number] * (request.input_tokens - len(tokens))


def replay(requests, setup, most_output):
    with tempfile.TemporaryDirectory() as folder:
        with Rig(setup, folder, audit_every=0, paces=(0.0003,), blind=True) as rig:
            began = rig.world.now
            for number, request in requests:
                while rig.busy and rig.world.now < began + request.time:
                    rig.step()
                rig.world.pass_time(max(began + request.time - rig.world.now, 0))
                tokens = prompt(number, request)[: setup.longest - most_output]
                rig.submit(Job(tokens, min(max(request.output_tokens, 1), most_output)))
            rig.settle()
            slots = rig.cache.workers.host.slots, rig.cache.tiers["disk"].capacity
        return rig.counts, slots


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace", type=Path)
    parser.add_argument("--sample", type=int, default=16)
    parser.add_argument("--most-output", type=int, default=16)
    for tier, blocks in (("device", 512), ("host", 1024), ("disk", 3072)):
        parser.add_argument(f"--{tier}", type=int, default=blocks, help="in blocks, roughly")
    options = parser.parse_args(arguments)
    requests = list(sampled(read_trace(options.trace, TRACE_BLOCK), options.sample))
    setup = Setup(
        block_size=BLOCK,
        device_blocks=options.device,
        host_blocks=options.host,
        disk_blocks=options.disk,
        longest=options.device * BLOCK,
        step_tokens=min(8192, options.device * BLOCK),
        most_requests=64,
        vllm_events=False,
    )
    print("| Policy | Requests | Tokens | Blocks in each tier | GPU | Host | Disk | All |")
    print("|---|" + "---:|" * 7)
    for policy in ("lru", DEFAULT_POLICY):
        counts, slots = replay(requests, setup.but(policy=policy), options.most_output)
        tokens = counts["lookup_tokens:"]
        rates = [counts[f"hit_tokens:{tier}"] / tokens for tier in TIERS]
        cells = [policy, f"{counts['requests']:,}", f"{tokens:,}"]
        cells.append(" + ".join(f"{blocks:,}" for blocks in (options.device, *slots)))
        cells += (f"{rate:.4f}" for rate in (*rates, sum(rates)))
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    gc.freeze()
    main()
