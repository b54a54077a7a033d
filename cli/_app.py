"""The `kvtier` command. Each subcommand imports what is heavy only when it runs."""

import typer

from ._bench.command import bench
from ._check.command import check
from ._demo.command import demo
from ._events import events
from ._simulate.command import simulate
from ._store.command import store
from ._top.command import top

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _describe() -> None:
    """Host memory and disk tiers for vLLM's KV cache."""


app.command()(demo)
app.command()(check)
app.command()(top)
app.command()(events)
app.command()(simulate)
app.command()(bench)
app.add_typer(store, name="store")


def main() -> None:
    app()
