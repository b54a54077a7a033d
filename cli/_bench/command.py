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
    peers: Annotated[bool, typer.Option(help="Also measure vLLM, if it is installed.")] = True,
    as_json: AsJson = False,
) -> None:
    """Measure kvtier against this machine's raw speed and vLLM's own offloading."""
    from rich.console import Console
    from rich.table import Table

    from ...tiering._config.memory import free_memory
    from . import disk, ledger

    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with_vllm = peers and bool(importlib.util.find_spec("vllm"))
    err = Console(stderr=True)

    def measure(part: Part, moved: int) -> Iterable[Figure]:
        if part is Part.DISK:
            return disk.measure(disk_path, moved, rounds, with_vllm)
        if part is Part.LEDGER:
            return ledger.measure(ledger_blocks, rounds, with_vllm)
        if not importlib.util.find_spec("torch"):
            err.print("Copies are left out: they need torch.")
            return ()
        from . import copies

        return copies.measure(moved, rounds, with_vllm)

    figures: list[Figure] = []
    with exit_on_error("bench", status=1), err.status("Measuring") as status:
        if not 4 << 20 <= (moved := parse_size(size)) <= free_memory()[0] // 4:
            raise ValueError("--size must be from 4MiB to a quarter of the free memory")
        for part in parts or Part:
            for figure in measure(part, moved):
                status.update(f"Measured: {name_tiers(figure.work)}")
                figures.append(figure)

    if as_json:
        print(json.dumps([figure._asdict() for figure in figures]))
        return
    table = Table("Work", "By", "Median", "Least to most", "Ratio", box=None)
    last = ""
    for work, who, unit, median, least, most, ratio in figures:
        cells = f"{median:.3g} {unit}", f"{least:.3g} to {most:.3g}", f"{ratio:.2f}"
        table.add_row("" if work == last else name_tiers(work), who, *cells)
        last = work
    Console().print(table)
