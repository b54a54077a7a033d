"""The `kvtier` command. Each subcommand imports what is heavy only when it runs."""

import typer

from ._demo import demo
from ._events import events
from ._simulate import simulate

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _describe() -> None:
    """Host memory and disk tiers for vLLM's KV cache."""


app.command()(demo)
app.command()(events)
app.command()(simulate)


def main() -> None:
    app()
