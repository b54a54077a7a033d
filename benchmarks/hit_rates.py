"""Hit rates of the default policy beside LRU, in `kvtier simulate`, where requests take no time.

    python -m benchmarks.hit_rates TRACE [sizes] [halves] [engines] [workloads]

TRACE is in Mooncake's format. With no part named, all of them run.
"""

import argparse
from pathlib import Path

import numpy as np

from kvtier.cli._simulate.engine import Sizes
from kvtier.cli._simulate.reader import read_trace
from kvtier.cli._simulate.replay import ROUTINGS, Setup, replay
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


def sizes(trace):
    """One tier, with no device in front."""
    header("Blocks", *POLICIES)
    for blocks in (3000, 10_000):
        row(f"{blocks:,}", *both(trace, Sizes(host=blocks)))


def halves(trace):
    """One tier of 1,500 blocks, for the conversations that traits were chosen on, and the rest."""
    firsts = {request.hashes[0] for request in trace.requests if len(request.hashes)}
    depth = 1 if len(firsts) < 10 else 0  # A common system prompt does not tell them apart.
    header("Conversations", *POLICIES)
    for half, name in enumerate(("Tuned on", "Held out")):
        requests = [
            request
            for number, request in enumerate(trace.requests)
            if (int(request.hashes[depth]) if len(request.hashes) > depth else number) % 2 == half
        ]
        row(name, *both(trace._replace(requests=requests), Sizes(host=1500)))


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
    runs = (sizes, halves, engines, workloads)
    parts = {run.__name__: run for run in runs}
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
    for name in options.parts or parts:
        print(f"\n{name}: {parts[name].__doc__}\n")
        parts[name](trace)


if __name__ == "__main__":
    main()
