"""`kvtier drain`: wait until running engines have written all that they hold."""

import typer

from ._terminal import Timeout, exit_on_error, printable, warn


def drain(timeout: Timeout = 600.0) -> None:
    """Wait until your engines on this machine have written all their blocks to their stores.

    Exit with 1 if any could not, if one cannot be reached, or if there is none.
    """
    from ..tiering._runtime.control import reach_engines
    from ..tiering._runtime.receipts import problems_in
    from ._engines import collect_receipts, describe_all

    with exit_on_error("drain", 1), reach_engines() as reached:
        engines = describe_all(reached)
        answers = collect_receipts(engines, timeout, "drain")
    if not engines:
        warn("drain", "no engine is running here: run this in the engine's container or pod")
    has_failed = not engines
    for engine, receipts in zip(engines, answers, strict=True):
        for advice in filter(None, (receipt.advice for receipt in receipts)):
            warn("drain", f"{engine.name}: {advice}")
        problem = problems_in(receipts)
        if problem is not None:
            has_failed = True
            warn("drain", f"{engine.name}: {problem}")
        elif engine.has_sinks:
            typer.echo(printable(f"{engine.name}: all is written"))
        else:
            typer.echo(printable(f"{engine.name}: no tier to write to"))
    raise typer.Exit(1 if has_failed else 0)
