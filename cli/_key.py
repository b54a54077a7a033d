"""`kvtier key`: make a key for events or for a bucket."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from ._terminal import exit_on_error, printable


def key(file: Annotated[Path, Argument(help="The file to make. It must not exist.")]) -> None:
    """Write a new random key to a private file, for events_key_file or remote_key_file."""
    from ..events._key_file import write_key

    with exit_on_error("key"):
        try:
            write_key(file)
        except FileExistsError:
            raise ValueError(
                f"{file} exists, and a key in it may be in use: give another path"
            ) from None
    typer.echo(printable(f"Wrote a new key to {file}. Copy it to each machine that needs it."))
