"""`kvtier drain`: wait until running engines have written all that they hold."""

from typing import Annotated

import typer

from ._terminal import Timeout, exit_on_error, printable, warn

_ANNOUNCE_SECONDS = 10.0


def drain(
    timeout: Timeout = 600.0,
    stopping: Annotated[
        bool,
        typer.Option("--stopping", help="First tell routers to send no more, until a restart."),
    ] = False,
) -> None:
    """Wait until your engines on this machine have written their blocks to disk and bucket.

    Exit with 1 if any could not, if one cannot be reached, or if there is none.
    """
    from ..tiering._runtime.control import reach_engines
    from ..tiering._runtime.receipts import problems_in
    from ._engines import NO_ENGINE, ask_each, collect_receipts, describe_all

    with exit_on_error("drain", 1), reach_engines() as reached:
        engines = describe_all(reached)
        if stopping:
            told = ask_each(engines, _ANNOUNCE_SECONDS, bool, "announce_stop")
            for engine, has_told in zip(engines, told, strict=True):
                if has_told is False:
                    warn("drain", f"{engine.name}: it has no events_endpoint to tell routers on")
        answers = collect_receipts(engines, timeout, "drain")
    if not engines:
        warn("drain", NO_ENGINE)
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
