"""`kvtier bench`: how fast the disk, the copies and the ledger are on this machine."""

import importlib.util
import json
import os
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ...tiering._config.sizes import parse_size
from .._terminal import AsJson, exit_on_error, name_tiers
from .timing import Figure

_LEAST_ROUND_BYTES = 4 << 20


class Part(StrEnum):
    """A part of kvtier that can be measured alone."""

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
    peers: Annotated[bool, typer.Option(help="Also measure vLLM, if it is installed.")] = True,
    as_json: AsJson = False,
) -> None:
    """Measure kvtier against this machine's raw speed and vLLM's own offloading."""
    from rich.console import Console

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with_vllm = peers and bool(importlib.util.find_spec("vllm"))
    stderr = Console(stderr=True)

    def measure(part: Part, moved: int) -> Iterable[Figure]:
        from . import disk, ledger

        if part is Part.DISK:
            return disk.measure(disk_path, moved, rounds, with_vllm)
        if part is Part.LEDGER:
            return ledger.measure(ledger_blocks, rounds, with_vllm)
        if not importlib.util.find_spec("torch"):
            stderr.print("Copies are left out: they need torch.")
            return ()
        from . import copies

        return copies.measure(moved, rounds, with_vllm)

    figures: list[Figure] = []
    with exit_on_error("bench", status=1), stderr.status("Measuring") as status:
        moved = _parse_round_size(size)
        for part in parts or Part:
            for figure in measure(part, moved):
                status.update(f"Measured: {name_tiers(figure.work)}")
                figures.append(figure)

    if as_json:
        print(json.dumps([figure._asdict() for figure in figures]))
    else:
        _print_table(figures)


def _parse_round_size(text: str) -> int:
    from ...tiering._config.memory import free_memory

    size = parse_size(text)
    free, _ = free_memory()
    if not _LEAST_ROUND_BYTES <= size <= free // 4:
        raise ValueError("--size must be from 4MiB to a quarter of the free memory")
    return size


def _print_table(figures: list[Figure]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table("Work", "By", "Median", "Least to most", "Ratio", box=None)
    previous_work = ""
    for figure in figures:
        table.add_row(
            "" if figure.work == previous_work else name_tiers(figure.work),
            figure.who,
            f"{figure.median:.3g} {figure.unit}",
            f"{figure.least:.3g} to {figure.most:.3g}",
            f"{figure.ratio:.2f}",
        )
        previous_work = figure.work
    Console().print(table)
