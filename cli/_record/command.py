"""`kvtier record`: have running engines make a trace that holds no prompt."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .._terminal import exit_on_error, plural, printable, warn


def record(
    file: Annotated[Path, Argument(help="Where to write the trace. It must not exist yet.")],
    seconds: Annotated[float, Option(min=0.1, max=7 * 86_400, help="How long to record.")],
) -> None:
    """Record the requests of your engines on this machine, as a trace for `kvtier simulate`.

    The trace holds no prompt and no cache salt. Ctrl-C ends the recording early, and keeps it.
    Exit with 1 if nothing was recorded, or if some requests are missing.
    """
    from ...tiering._runtime.control import reach_engines
    from .._engines import NO_ENGINE, describe_all
    from .recording import Recording

    with exit_on_error("record", 1), reach_engines() as reached:
        engines = describe_all(reached)
        if not engines:
            raise ValueError(NO_ENGINE)
        with exit_on_error("record"):
            descriptor = _create(file)
        try:
            with open(descriptor, "w", encoding="ascii") as output, _stop_signal() as stop:
                recording = Recording(engines)
                recording.run(seconds, stop)
                count = recording.write(output)
        except BaseException:
            file.unlink()
            raise
    for problem in recording.problems:
        warn("record", problem)
    if not count:
        file.unlink()
        warn("record", "no request was recorded, so there is no file")
    else:
        typer.echo(printable(f"Wrote {plural(count, 'request')} to {file}"))
    raise typer.Exit(1 if recording.problems or not count else 0)


def _create(file: Path) -> int:
    try:
        return os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise ValueError(f"cannot create {file}: {error.strerror}") from None


@contextlib.contextmanager
def _stop_signal() -> Iterator[threading.Event]:
    """Give an event that Ctrl-C and SIGTERM set.

    A `KeyboardInterrupt` could come just after an engine has handed over a batch, and lose it.
    """
    stop = threading.Event()
    with contextlib.ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            previous = signal.signal(number, lambda *_: stop.set())
            restore.callback(signal.signal, number, previous)
        yield stop
