"""What the commands share in writing to a terminal."""

import contextlib
from collections.abc import Iterator

import typer


def printable(text: str) -> str:
    """Names come from files and the network, and must not reach a terminal as control codes."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text.rstrip()


@contextlib.contextmanager
def explaining(command: str) -> Iterator[None]:
    """Turn a user's mistake, or a refusal by the system, into one line and exit status 2."""
    try:
        yield
    except BrokenPipeError:
        raise  # Typer ends quietly on it.
    except (ValueError, OSError) as error:
        typer.echo(f"kvtier {command}: {printable(str(error))}", err=True)
        raise typer.Exit(2) from None
