"""Plays many seeds in one process: `python -m tests.rig.soak`. With `--seed N` it replays one."""

import argparse
import gc
import logging
import math
import sys
import time
import traceback
from collections import Counter

from . import scenario
from .shapes import SHAPES


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to play")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--steps", type=int, default=1000, help="engine steps for each seed")
    parser.add_argument("--seed", type=int, help="replay this seed, and say what happens in it")
    parser.add_argument("--minutes", type=float, default=math.inf, help="then start no more seeds")
    parser.add_argument("--shape", choices=SHAPES, help="use it instead of the seed's own")
    always_or_never = {"action": argparse.BooleanOptionalAction}
    parser.add_argument("--fleet", help="several engines in every seed", **always_or_never)
    parser.add_argument("--remote", action="store_true", help="a remote tier in every seed")
    parser.add_argument("--folder", help="where the disk tier's files go")
    parser.add_argument(
        "--audit-every",
        type=int,
        default=1,
        help="steps between checks of the whole ledger; bytes and events are checked regardless",
    )
    options = parser.parse_args(arguments)
    if min(options.seeds, options.audit_every) < 1:
        parser.error("--seeds and --audit-every must be at least 1")
    replay = options.seed is not None
    seeds = [options.seed] if replay else range(options.first, options.first + options.seeds)
    logging.disable(logging.INFO if replay else logging.CRITICAL)
    totals, failed, started = Counter(), [], time.monotonic()
    for done, seed in enumerate(seeds, 1):
        try:
            rig = scenario.run(
                seed,
                options.steps,
                options.shape,
                options.audit_every,
                options.folder,
                print if replay else None,
                options.fleet,
                options.remote or None,
            )
        except Exception:
            failed.append(seed)
            traceback.print_exc(limit=None if replay else -3, file=sys.stdout)
        else:
            totals += rig.counts
            if replay:
                print(f"{rig.setup}\ntrace {rig.trace.hexdigest()}")
        if not done % 100:
            print(f"{done} seeds, {totals['steps']:,} steps, {len(failed)} failed", flush=True)
        if time.monotonic() - started > 60 * options.minutes:
            break
    logging.disable(logging.NOTSET)
    for name, count in sorted(totals.items()):
        print(f"{count:>15,}  {name.rstrip(':')}")
    seconds = time.monotonic() - started
    print(f"{done:,} seeds and {totals['steps']:,} steps in {seconds:.0f} s")
    print(f"Failed seeds: {failed}" if failed else "No seed failed.")
    return 1 if failed else 0


if __name__ == "__main__":
    gc.freeze()  # Or each full collection walks all of vLLM and torch.
    sys.exit(main())
