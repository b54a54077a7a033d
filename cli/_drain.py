"""`kvtier drain`: wait until running engines have written all that they hold."""

import typer

from ._terminal import Timeout, exit_on_error, printable, warn


def drain(timeout: Timeout = 600.0) -> None:
    """Wait until your engines on this machine have written all their blocks to their stores.

    Exit with 1 if any could not.
    """
    from ..tiering._runtime.control import reach_engines
    from ..tiering._runtime.receipts import problems_in
    from ._engines import collect_receipts, describe_all

    with exit_on_error("drain", 1), reach_engines() as reached:
        engines = describe_all(reached)
        answers = collect_receipts(engines, timeout, "drain")
    if not engines:
        typer.echo("No engine of this user is running here.")
    has_failed = False
    for engine, receipts in zip(engines, answers, strict=True):
        problem = problems_in(receipts)
        if problem is not None:
            has_failed = True
            warn("drain", f"{engine.name}: {problem}")
        elif engine.has_sinks:
            typer.echo(printable(f"{engine.name}: all is written"))
        else:
            typer.echo(printable(f"{engine.name}: no tier to write to"))
    raise typer.Exit(1 if has_failed else 0)
