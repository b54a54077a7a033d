"""`kvtier drain`: wait until running engines have written all that they hold."""

import typer

from ._terminal import Timeout, exit_on_error, printable, warn


def drain(timeout: Timeout = 600.0) -> None:
    """Wait until your engines on this machine have written all their blocks to their stores.

    Exit with 1 if any could not.
    """
    from ..tiering._runtime.control import reach_engines
    from ._engines import ask_all, describe_all

    with exit_on_error("drain", 1), reach_engines() as engines:
        answers = ask_all(engines, describe_all(engines), timeout, "drain")
    if not answers:
        typer.echo("No engine of this user is running here.")
    for answer in answers:
        if problem := answer.problem or answer.result:
            warn("drain", f"{answer.name}: {problem}")
        else:
            has_disk = answer.engine and (answer.engine.roots or answer.engine.remote_url)
            typer.echo(
                printable(f"{answer.name}: {'all is written' if has_disk else 'no disk tier'}")
            )
    raise typer.Exit(any(answer.problem or answer.result for answer in answers))
