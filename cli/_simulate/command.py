"""`kvtier simulate`: hit rates for a trace, to choose sizes by."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .._terminal import printable

_Size = Annotated[
    str | None, Option(metavar="SIZE", help="For each engine, such as 64GiB. Needs --model.")
]


def simulate(
    trace: Annotated[
        Path, typer.Argument(help="Requests in Mooncake's format: JSON lines, perhaps gzipped.")
    ],
    capacity_tokens: Annotated[
        int | None, Option(min=0, max=1 << 50, help="One tier of this many tokens for each engine.")
    ] = None,
    model: Annotated[
        str | None, Option(help="A config.json, its folder, or a name on the Hugging Face hub.")
    ] = None,
    kv_dtype: Annotated[str, Option(help="As vLLM's --kv-cache-dtype, such as fp8.")] = "auto",
    device_size: _Size = None,
    host_size: _Size = None,
    disk_size: _Size = None,
    policy: Annotated[str | None, Option(help="adaptive, the default, or lru.")] = None,
    engines: Annotated[int, Option(min=1, max=1024, help="Engines that share the trace.")] = 1,
    routing: Annotated[str, Option(help="round-robin, best-match or pool.")] = "round-robin",
    block_size: Annotated[
        int, Option(min=1, max=1 << 14, help="Tokens for each of the trace's hash_ids.")
    ] = 512,
    sweep: Annotated[
        bool, Option("--sweep", help="Try the slowest tier from an eighth to 8 times its size.")
    ] = False,
    plot: Annotated[
        Path | None, Option(metavar="FILE.svg", help="Sweep, and draw the result in this file.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Replay a trace through the ledger and policy, and print hit rates. With no size, sweep."""
    from .simulation import Capacity, Simulation

    tiers = {"device": device_size, "host": host_size, "disk": disk_size}
    try:
        if plot and plot.suffix.lower() != ".svg":
            raise ValueError(f"--plot draws SVG, so {plot} should end in .svg")
        if plot and not plot.parent.is_dir():
            raise ValueError(f"cannot write {plot}: {plot.parent} is not a folder")
        run = Simulation(trace, block_size, Capacity(capacity_tokens, tiers, model, kv_dtype))
        setup = run.setup(policy, engines, routing)
        if sweep or plot or not run.sizes:
            run.sweep(setup, as_json, plot)
        else:
            run.once(setup, as_json)
    except ValueError as error:
        typer.echo(f"kvtier simulate: {printable(str(error))}", err=True)
        raise typer.Exit(2) from None
