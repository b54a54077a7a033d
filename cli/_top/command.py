"""`kvtier top`: a live view of engines' tiers."""

import contextlib
import json
import time
from typing import Annotated

import typer
from typer import Option

from .._terminal import exit_on_error


def top(
    servers: Annotated[
        list[str], typer.Argument(help="vLLM servers' addresses, such as http://127.0.0.1:8000.")
    ],
    interval: Annotated[float, Option(min=0.05, max=3600, help="Seconds between samples.")] = 1.0,
    once: Annotated[bool, Option("--once", help="Print one view, as in a pipe, and exit.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, and exit.")] = False,
) -> None:
    """Watch engines' hit rates, reasons for misses, tier fill, transfers and faults.

    Ctrl-C ends the live view. If only one view is printed, exit with 1 if a server gave no metrics.
    """
    from rich.console import Console
    from rich.live import Live

    from .metrics import Watch, total_of
    from .view import draw

    with exit_on_error("top"):
        watch = Watch(servers)
    console = Console()
    if console.is_terminal and not (once or as_json):
        live = Live(console=console, screen=True, auto_refresh=False)
        with contextlib.suppress(KeyboardInterrupt), live:
            while True:
                live.update(draw(watch.poll(), console.height), refresh=True)
                time.sleep(interval)
        return
    engines = watch.poll()
    if not all(engine["error"] for engine in engines):
        time.sleep(interval)  # A rate needs two samples.
        engines = watch.poll()
    if as_json:
        typer.echo(json.dumps({"engines": engines, "total": total_of(engines)}))
    else:
        console.print(draw(engines))
    if any(engine["error"] for engine in engines):
        raise typer.Exit(1)
