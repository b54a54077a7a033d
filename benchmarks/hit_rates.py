"""Hit rates of the default policy beside LRU, vLLM's own policies and the clairvoyant bound.

    python -m benchmarks.hit_rates TRACE [sizes] [tiers] [small-blocks] [engines] [workloads]

TRACE is Mooncake's conversation_trace.jsonl. With no part named, all of them run.
"""

import argparse
import os
from itertools import takewhile
from pathlib import Path

import numpy as np

from kvtier.cli._simulate.reader import read_trace
from kvtier.cli._simulate.replay import ROUTINGS, Setup, Sizes, clairvoyant_hit_rate, replay
from kvtier.cli._simulate.trace import Trace, chain
from tests.workloads import CAPACITIES, WORKLOADS, generate

BLOCK = 512
POLICIES = ("lru", "adaptive")


def header(*names):
    row(*names)
    print("|" + "---:|" * len(names))


def row(*cells):
    shown = (f"{cell:.4f}" if isinstance(cell, float) else cell for cell in cells)
    print("|", " | ".join(shown), "|", flush=True)


def both(trace, sizes, warm_up=0):
    return [replay(trace, Setup(sizes, policy), warm_up).hit_rate for policy in POLICIES]


def vllm_hit_rate(trace, blocks, policy):
    from vllm.v1.kv_offload.base import LookupResult, ReqContext, StoreTrigger
    from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager

    manager = CPUOffloadingManager(blocks, policy)
    hits = 0
    for number, request in enumerate(trace.requests):
        keys = request.keys()
        context = ReqContext(str(number))
        manager.on_new_request(context)
        answers = (manager.lookup(key, context) is LookupResult.HIT for key in keys)
        if found := keys[: sum(takewhile(bool, answers))]:
            manager.prepare_load(found, context)
            manager.complete_load(found, context)
        if store := manager.prepare_store(keys, context, trigger=StoreTrigger.ON_COMPUTE):
            manager.complete_store(store.keys_to_store, context, trigger=StoreTrigger.ON_COMPUTE)
        manager.on_request_finished(context)
        hits += len(found)
    return hits * trace.block_size / trace.input_tokens


def sizes(trace):
    """One tier."""
    header("Blocks", "vLLM LRU", "vLLM ARC", *POLICIES, "Over vLLM's best", "Clairvoyant")
    for blocks in (1000, 2000, 5000, 10_000, 20_000, 50_000):
        theirs = [vllm_hit_rate(trace, blocks, policy) for policy in ("lru", "arc")]
        lru, ours = both(trace, Sizes(host=blocks))
        gain = f"{ours / max(theirs):.2f}x"
        row(f"{blocks:,}", *theirs, lru, ours, gain, clairvoyant_hit_rate(trace, blocks))


def tiers(trace):
    """The device evicts by LRU whatever the policy."""
    header("Device", "Host", "Disk", *POLICIES)
    for blocks in (Sizes(500, 1500), Sizes(500, 1500, 5000), Sizes(500, 1500, 20_000)):
        row(*(f"{size:,}" for size in blocks), *both(trace, blocks))


def small_blocks(trace):
    """Each block of the trace cut into 32 blocks of 16 tokens."""
    parts = BLOCK // 16
    requests = [r._replace(hashes=chain(r.hashes.repeat(parts).tolist())) for r in trace.requests]
    header("Device", "Host", "Disk", *POLICIES)
    blocks = Sizes(500 * parts, 1500 * parts, 5000 * parts)
    row(*(f"{size:,}" for size in blocks), *both(Trace(requests, 16), blocks))


def engines(trace):
    """Each engine has a host tier of 1,000 blocks."""
    header("Engines", *ROUTINGS, "One tier of their total size")
    for count in (4, 16, 64):
        setups = [Setup(Sizes(host=1000), engines=count, routing=name) for name in ROUTINGS]
        setups.append(Setup(Sizes(host=1000 * count)))
        row(str(count), *(replay(trace, setup).hit_rate for setup in setups))


def workloads(_):
    """LRU, then adaptive, in percent; means of three seeds, after a quarter of the requests."""
    header("Workload", *(f"{tokens:,} tokens" for tokens in CAPACITIES))
    worst = 0.0
    for name in WORKLOADS:
        traces = [generate(name, 4000, 256, seed) for seed in (11, 12, 13)]
        cells = []
        for tokens in CAPACITIES:
            rates = [both(t, Sizes(host=tokens // 256), len(t.requests) // 4) for t in traces]
            worst = max(worst, *(lru - ours for lru, ours in rates))
            cells.append("{:.1f} → {:.1f}".format(*100 * np.mean(rates, axis=0)))
        row(name, *cells)
    print(f"\nThe most that one run fell below LRU: {100 * worst:.1f} points")


def main():
    runs = (sizes, tiers, small_blocks, engines, workloads)
    parts = {run.__name__.replace("_", "-"): run for run in runs}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    try:
        trace = read_trace(options.trace, BLOCK)
    except ValueError as error:
        parser.error(str(error))
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    for name in options.parts or parts:
        print(f"\n{name}: {parts[name].__doc__}\n")
        parts[name](trace)


if __name__ == "__main__":
    main()
