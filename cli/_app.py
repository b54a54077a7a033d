"""The `kvtier` command. To start quickly, subcommands import heavy modules only when they run."""

from typing import Annotated

import typer

from ._bench.command import bench
from ._check.command import check
from ._demo.command import demo
from ._drain import drain
from ._events import events
from ._key import key
from ._purge import purge
from ._record.command import record
from ._simulate.command import simulate
from ._store import store
from ._tenants import tenants
from ._top.command import top

app = typer.Typer(
    help="Host memory and disk tiers for vLLM's KV cache.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, check, key, top, tenants, events, record, simulate, bench, purge, drain):
    app.command()(command)
app.add_typer(store, name="store")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"kvtier {version('kvtier')}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Print the version, and exit.")


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    pass


def main() -> None:
    app()
