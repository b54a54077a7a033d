"""`kvtier demo`."""

import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer


def demo(
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Ask a real engine about a long text, cold and then from each tier."""
    from rich.console import Console
    from rich.table import Table

    from ...kv_connector._version import require_vllm
    from ...tiering._config.settings import SetupError
    from .server import MODEL, DemoError, has_gpu
    from .tour import tour

    out, err = Console(markup=False, highlight=False), Console(stderr=True, markup=False)
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the engine is stopped too.
        signal.signal(number, lambda *_: sys.exit(1))
    try:
        require_vllm()
        with tempfile.TemporaryDirectory(prefix="kvtier-demo-") as folder, err.status("Working"):
            gpu = has_gpu()
            stops, heard = tour(Path(folder), gpu, err.print)
    except (SetupError, DemoError, OSError) as error:
        err.print(f"The demo stopped: {error}", highlight=False)
        raise typer.Exit(1) from None

    same = len({stop.answer for stop in stops}) == 1
    if as_json:
        asked = [stop._asdict() for stop in stops]
        print(json.dumps({"gpu": gpu, "asked": asked, "answers_match": same, "events": heard}))
    else:
        where = "GPU" if gpu else "CPU"
        table = Table("Asked", "First token", "Cached tokens", "Same answer")
        table.title = f"{MODEL} on the {where}, {stops[0].prompt_tokens} tokens"
        for stop in stops:
            served = ", ".join(f"{tokens} {source}" for source, tokens in stop.served.items())
            match = "yes" if stop.answer == stops[0].answer else f"NO: {stop.answer!r}"
            table.add_row(stop.name, f"{stop.first_token_s:.2f} s", served or "none", match)
        out.print(table)
        out.print(f"Answer: {stops[0].answer!r}")
        engines, blocks = heard.pop("created", 0), heard.most_common()
        counts = ", ".join(f"{count} {kind}" for kind, count in blocks)
        out.print(f"Events heard: {engines} created; blocks: {counts}")
    raise typer.Exit(0 if same else 1)
