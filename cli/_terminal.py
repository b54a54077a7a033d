"""What the commands share: options, error messages and the wording of their output."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..tiering._config.words import plural as plural

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Model = Annotated[str | None, Option(help="A config.json, its folder, or a Hugging Face name.")]
Timeout = Annotated[float, Option(min=0, max=86_400, help="The seconds to wait for an engine.")]
KeyFile = Annotated[list[Path] | None, Option(help="A remote_key_file. Repeat it for each key.")]
KvDtype = Annotated[str, Option(help="As vLLM's --kv-cache-dtype, such as fp8.")]


def printable(text: str) -> str:
    """Escape control codes, which names from files or the network could send to the terminal."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text.rstrip()


def name_tiers(label: str) -> str:
    """Turn a metric label or a JSON value into text for people, who see "device" and "host"."""
    label = re.sub(r"\bgpu\b", "device", label.replace("_", " "))
    return re.sub(r"\bcpu\b", "host", label)


def warn(command: str, message: str) -> None:
    typer.echo(f"kvtier {command}: {printable(message)}", err=True)


@contextlib.contextmanager
def exit_on_error(command: str, status: int = 2) -> Iterator[None]:
    """Report a user's mistake, or a refusal by the system, in one line with no traceback."""
    try:
        yield
    except BrokenPipeError:
        raise  # Typer handles it quietly.
    except (ValueError, OSError) as error:
        warn(command, str(error))
        raise typer.Exit(status) from None


@contextlib.contextmanager
def progress_bar(
    title: str, total: int | None, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. It is drawn only on a terminal.

    With no `total`, the bar shows the count and the time so far.
    """
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TextColumn, TimeElapsedColumn

    columns = list(Progress.get_default_columns())
    if total is None:
        columns[2:] = TextColumn("{task.completed:,}"), TimeElapsedColumn()
    if in_bytes:
        columns.append(DownloadColumn(binary_units=True))
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    with bar if sys.stderr.isatty() else contextlib.nullcontext():
        yield partial(bar.advance, bar.add_task(title, total=total))
