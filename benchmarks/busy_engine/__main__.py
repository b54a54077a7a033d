"""Hit rate and time to first token of a busy engine: kvtier beside vLLM's own offloading.

    python -m benchmarks.busy_engine --agents TRACE --chat TRACE [--plot FILE.svg]

Each trace goes through vLLM's real scheduler, with a queue and a device in front of a host tier.
docs/benchmarks.md says where the traces come from, and what is assumed.
"""

import argparse
import gc
import logging
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kvtier.cli._simulate.engine import Sizes
from kvtier.cli._simulate.plot import Curve, svg_of_curves
from kvtier.cli._simulate.reader import read_trace
from kvtier.cli._simulate.replay import Setup, replay

from .connectors import Kvtier, Offloading
from .engine import Engine

BLOCK = 512
DECODED_TOKENS_A_SECOND = 50  # For a trace that has no durations.
SIZES = {
    "agents": [Sizes(2000, host) for host in (1000, 2000, 4000)],
    "chat": [Sizes(800, host) for host in (2500, 5000, 10_000)],
}
CONNECTORS = {
    "vLLM LRU": partial(Offloading, policy="lru"),
    "vLLM ARC": partial(Offloading, policy="arc"),
    "kvtier": Kvtier,
}


class Comparison(NamedTuple):
    sizes: Sizes
    figures: dict  # By connector.
    simulated: float  # What `kvtier simulate` gives for the trace as it is.
    bound: float


def with_durations(trace):
    if trace.has_durations:
        return trace
    requests = [
        request._replace(duration=request.output_tokens / DECODED_TOKENS_A_SECOND)
        for request in trace.requests
    ]
    return trace._replace(requests=requests)


def compare(trace, sizes):
    timed = with_durations(trace)
    figures = {}
    for name, connector in CONNECTORS.items():
        engine = Engine(trace.block_size, sizes.device, sizes.host, connector)
        figures[name] = engine.serve(timed.requests)
    simulated = replay(timed, Setup(sizes), with_bound=True)
    as_it_is = simulated if timed is trace else replay(trace, Setup(sizes))
    return Comparison(sizes, figures, as_it_is.hit_rate, simulated.bound)


def print_row(trace_name, comparison):
    cells = [trace_name, f"{comparison.sizes.host:,}"]
    for each in comparison.figures.values():
        times = f"{each.mean_first_token:.2f} s, {each.p99_first_token:.1f} s"
        cells.append(f"{each.hit_rate:.1%} ({times})")
    ours = comparison.figures["kvtier"]
    cells += [f"{comparison.simulated:.1%}", f"{comparison.bound:.1%}"]
    cells.append(f"{100 * ours.lost_in_queue:.2f} ({100 * ours.lost_though_it_fit:.2f})")
    print("|", " | ".join(cells), "|", flush=True)


def print_estimates(trace_name, comparisons):
    """What each engine expected of the other sizes, beside what those have got."""
    by_size = {each.sizes.host: each.figures["kvtier"] for each in comparisons}
    for host, figures in by_size.items():
        for factor, estimate in figures.estimated_gains.items():
            if other := by_size.get(host * factor):
                real = other.hit_rate - figures.hit_rate
                change = f"{trace_name}, {host:,} to {host * factor:,.0f} blocks"
                print(f"{change}: {100 * estimate:+.1f} points estimated, {100 * real:+.1f} real")


def draw(comparisons):
    def rates(name):
        return [each.figures[name].hit_rate for each in comparisons]

    curves = [
        Curve("vLLM's LRU", "#d1600a", "none", rates("vLLM LRU")),
        Curve("vLLM's ARC", "#8250df", "none", rates("vLLM ARC")),
        Curve("kvtier", "#0969da", "none", rates("kvtier")),
        Curve("Reachable bound", "#6e7781", "5 4", [each.bound for each in comparisons]),
    ]
    labels = [f"{each.sizes.host:,}" for each in comparisons]
    device = comparisons[0].sizes.device
    return svg_of_curves(curves, labels, f"Host blocks, behind a device of {device:,}")


def main(arguments=None):
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.busy_engine",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for name in SIZES:
        parser.add_argument(f"--{name}", type=Path, metavar="TRACE")
    parser.add_argument("--plot", type=Path, help="draw the first trace's hit rates here")
    options = parser.parse_args(arguments)
    paths = {name: vars(options)[name] for name in SIZES if vars(options)[name]}
    if not paths:
        parser.error("give --agents, --chat or both")
    try:
        traces = {name: read_trace(path, BLOCK) for name, path in paths.items()}
    except ValueError as error:
        parser.error(str(error))
    columns = ["Trace", "Host blocks", *CONNECTORS, "`simulate`", "Bound", "Lost (though it fit)"]
    print("|", " | ".join(columns), "|")
    print("|---|" + "---:|" * (len(columns) - 1))
    comparisons = {name: [] for name in traces}
    for name, trace in traces.items():
        for sizes in SIZES[name]:
            comparisons[name].append(compare(trace, sizes))
            print_row(name, comparisons[name][-1])
    for name, of_trace in comparisons.items():
        print_estimates(name, of_trace)
    if options.plot:
        options.plot.write_text(draw(next(iter(comparisons.values()))), "utf-8")


if __name__ == "__main__":
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    logging.disable(logging.WARNING)
    gc.freeze()  # Or each full collection walks all of vLLM and torch.
    main()
