"""Plays many seeds on every core: `python -m tests.rig.soak`. With `--seed N` it replays one."""

import argparse
import contextlib
import gc
import itertools
import logging
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

from . import scenario
from .shapes import SHAPES


class _Outcome(NamedTuple):
    seed: int
    counts: Counter
    failure: str | None = None


def main(arguments=None):
    options = _parse(arguments)
    is_replay = options.seed is not None
    seeds = [options.seed] if is_replay else range(options.first, options.first + options.seeds)
    started = time.monotonic()
    logging.disable(logging.INFO if is_replay else logging.CRITICAL)
    try:
        totals, failed = _play_all(seeds, options, started + 60 * options.minutes)
    finally:
        logging.disable(logging.NOTSET)
    for name, count in sorted(totals.items()):
        print(f"{count:>15,}  {name.rstrip(':')}")
    seconds = time.monotonic() - started
    print(f"{totals['seeds']:,} seeds and {totals['steps']:,} steps in {seconds:.0f} s")
    print(f"Failed seeds: {failed}" if failed else "No seed failed.")
    missed = [] if is_replay else _missed_goals(totals, options)
    if missed:
        print(f"No seed reached: {', '.join(missed)}.")
    return 1 if failed or missed else 0


def _parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to play")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--steps", type=int, default=1000, help="engine steps for each seed")
    parser.add_argument("--seed", type=int, help="replay this seed, and say what happens in it")
    parser.add_argument("--minutes", type=float, default=math.inf, help="then start no more seeds")
    parser.add_argument("--shape", choices=SHAPES, help="use it instead of the seed's own")
    always_or_never = {"action": argparse.BooleanOptionalAction}
    parser.add_argument("--fleet", help="several engines in every seed", **always_or_never)
    parser.add_argument("--remote", help="a remote tier in every seed", **always_or_never)
    parser.add_argument("--pool", help="two peers in every seed", **always_or_never)
    parser.add_argument("--folder", help="where the disk tier's files go")
    parser.add_argument(
        "--processes",
        type=int,
        default=len(os.sched_getaffinity(0)),
        help="how many seeds to play at once; by default, one for each core",
    )
    parser.add_argument(
        "--audit-every",
        type=int,
        default=1,
        help="steps between checks of the whole ledger; bytes and events are checked regardless",
    )
    options = parser.parse_args(arguments)
    if min(options.seeds, options.processes, options.audit_every) < 1:
        parser.error("--seeds, --processes and --audit-every must be at least 1")
    if options.pool and (options.fleet or options.remote):
        parser.error("--pool cannot be used with --fleet or --remote")
    return options


def _missed_goals(totals, options):
    """The goals that were not reached, except those that the options rule out."""
    missed = scenario.unreached(totals)
    if options.pool:
        return [goal for goal in missed if goal == "a hit on a peer"]
    ruled_out = set()
    if options.pool is False or options.fleet or options.remote:
        ruled_out.add("a hit on a peer")
    if options.remote is False:
        ruled_out.add("a hit in the bucket")
    if options.fleet is False:
        ruled_out.add("a hit in another engine's shard")
    if options.fleet:
        ruled_out.add("a prediction")
    return [goal for goal in missed if goal not in ruled_out]


def _play_all(seeds, options, deadline):
    """Gives the sum of the seeds' counts, and the seeds that failed."""
    totals = Counter()
    failed = []
    with _mapping_in(min(options.processes, len(seeds))) as map_:
        for outcome in map_(partial(_play, options, deadline), seeds):
            if outcome is None:
                continue
            totals += outcome.counts
            totals["seeds"] += 1
            if outcome.failure:
                failed.append(outcome.seed)
                print(outcome.failure, flush=True)
            if totals["seeds"] % 100 == 0:
                progress = f"{totals['seeds']} seeds, {totals['steps']:,} steps"
                print(f"{progress}, {len(failed)} failed", flush=True)
    return totals, failed


@contextlib.contextmanager
def _mapping_in(processes):
    """Gives a `map` that makes its calls in so many processes.

    With more than one, this process must not have played a seed. A fork would lack the threads
    that libraries have started for it, and would wait for them for ever.
    """
    if processes == 1:
        yield map
        return
    # A forked process need not import vLLM again. It runs no exit handlers, so its temporary
    # files go into a folder that this one removes.
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory(prefix="kvtier-soak-") as scratch:
        cores = context.SimpleQueue()
        for core in itertools.islice(itertools.cycle(os.sched_getaffinity(0)), processes):
            cores.put(core)
        pool = ProcessPoolExecutor(processes, context, _settle_in, (scratch, cores))
        try:
            yield pool.map
        finally:
            pool.shutdown(cancel_futures=True)


def _settle_in(scratch, cores):
    """A seed's threads take turns, and handing over is much quicker within one core."""
    tempfile.tempdir = scratch
    os.sched_setaffinity(0, {cores.get()})


def _play(options, deadline, seed):
    """Gives None if the time was up before the seed began."""
    if time.monotonic() > deadline:
        return None
    is_replay = options.seed is not None
    try:
        rig = scenario.run(
            seed,
            options.steps,
            shape=options.shape,
            audit_every=options.audit_every,
            folder=options.folder,
            log=print if is_replay else None,
            fleet=options.fleet,
            remote=options.remote,
            pool=options.pool,
        )
    except Exception:
        return _Outcome(seed, Counter(), traceback.format_exc(limit=None if is_replay else -3))
    if is_replay:
        print(f"{rig.setup}\ntrace {rig.trace.hexdigest()}")
    return _Outcome(seed, rig.counts)


if __name__ == "__main__":
    gc.freeze()  # Or each full collection walks all of vLLM and torch.
    sys.exit(main())
