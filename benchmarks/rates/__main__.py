"""kvtier at an H100's rates: vLLM's real scheduler, the real connector and threads, no model."""

import argparse
import tempfile
from pathlib import Path

from . import background, loads, sharing, thread

PARTS = {
    part.__name__: part
    for part in (
        *(thread.waiting, thread.steady, thread.million),
        *(loads.fairness, loads.long_load, loads.read_ahead, loads.slow_drive),
        *(background.large_store, background.overload, background.flushers),
        sharing.neighbours,
    )
}


def main():
    listing = "\n".join(f"{name:12} {part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.rates",
        description=__doc__,
        epilog=listing,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="all, if none is named")
    parser.add_argument("--block", type=int, choices=(16, 64), default=16, help="tokens a block")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the sizes")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}: choose from {', '.join(PARTS)}")
    for name in options.parts or PARTS:
        print(f"{name}: {PARTS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory(prefix="kvtier-rates-") as folder:
            for result in PARTS[name](options.block, Path(folder), options.scale):
                print(f"  {result if isinstance(result, str) else _line(*result)}", flush=True)


def _line(work, who, unit, median, least, most, ratio):
    return f"{work}, {who}: {median:.4g} {unit} ({least:.4g} to {most:.4g}), ratio {ratio:.2f}"


if __name__ == "__main__":
    main()
