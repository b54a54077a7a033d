"""`kvtier bench`."""

import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ...tiering._config.sizes import parse_size
from .timing import Figure


class Part(StrEnum):
    DISK = "disk"
    COPIES = "copies"
    LEDGER = "ledger"


def bench(
    parts: Annotated[list[Part] | None, typer.Argument(help="All, if none is named.")] = None,
    disk_path: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="A folder on the drive to measure.")
    ] = Path(),
    size: Annotated[str, typer.Option(help="Bytes moved in each round.")] = "512MiB",
    ledger_blocks: Annotated[int, typer.Option(min=1000, max=10**8)] = 1_000_000,
    rounds: Annotated[int, typer.Option(min=1, max=100)] = 7,
    peers: Annotated[bool, typer.Option(help="Measure vLLM's own parts, if it is there.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Measure this machine's ceilings, kvtier, and vLLM's own offloading, in turns."""
    from rich.console import Console
    from rich.table import Table

    from ...tiering._config.preflight import free_memory

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with_vllm, err = peers and bool(importlib.util.find_spec("vllm")), Console(stderr=True)

    def measure(part: Part, moved: int) -> Iterator[Figure]:
        if part is Part.DISK:
            from . import disk as _bench_disk

            yield from _bench_disk.measure(disk_path, moved, rounds, with_vllm)
        elif part is Part.LEDGER:
            from . import ledger as _bench_ledger

            yield from _bench_ledger.measure(ledger_blocks, rounds, with_vllm)
        elif importlib.util.find_spec("torch"):
            from . import copies as _bench_copies

            yield from _bench_copies.measure(moved, rounds, with_vllm)
        else:
            err.print("Copies are left out: they need torch.")

    figures: list[Figure] = []
    try:
        if not 4 << 20 <= (moved := parse_size(size)) <= free_memory()[0] // 4:
            raise ValueError("--size must be from 4MiB to a quarter of the free memory")
        with err.status("Measuring") as status:
            for part in parts or Part:
                for figure in measure(part, moved):
                    status.update(f"Measured: {figure.work}")
                    figures.append(figure)
    except (ValueError, OSError) as error:
        print(f"kvtier bench: {error}", file=sys.stderr)
        raise typer.Exit(1) from None

    if as_json:
        print(json.dumps([figure._asdict() for figure in figures]))
        return
    table, last = Table("Work", "By", "Median", "Least to most", "Ratio", box=None), ""
    for work, who, unit, median, least, most, ratio in figures:
        cells = f"{median:.3g} {unit}", f"{least:.3g} to {most:.3g}", f"{ratio:.2f}"
        table.add_row("" if work == last else work, who, *cells)
        last = work
    Console().print(table)
