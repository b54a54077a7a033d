"""`kvtier purge`: erase one tenant's blocks from running engines and from stored data."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from ._terminal import KeyFile, Timeout, exit_on_error, printable

_LONGEST_SALT = 1 << 16


def purge(
    salt: Annotated[str, Option(help="The tenant's cache_salt, or - to read it from stdin.")],
    paths: Annotated[
        list[str] | None,
        Argument(help="Folders to search for stores that no running engine has, and remote URLs."),
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    timeout: Timeout = 600.0,
    key_file: KeyFile = None,
) -> None:
    """Erase a tenant's KV, tokens and salt from your engines on this machine, and their stores.

    Exit with 1 if any of it may be left.
    """
    from ..tiering._ledger.origins import named_tenant
    from ..tiering._registry import stored_at
    from ..tiering._runtime.control import reach_engines
    from ._engines import describe_all
    from ._purging import erase_everywhere, show

    addresses = paths or []
    with exit_on_error("purge"):
        if salt == "-" and not yes and not sys.stdin.isatty():
            raise ValueError("with the salt on standard input it cannot ask first: add --yes")
        tenant = named_tenant(_read_salt() if salt == "-" else salt)
        stored_at(addresses, key_file or ())  # A wrong address stops it before anything is erased.
        with reach_engines() as reached:
            engines = describe_all(reached)
            if not engines and not addresses:
                raise ValueError("no engine of this user is running here: give a folder or a URL")
            if not yes:
                places = ", ".join([*(engine.name for engine in engines), *addresses])
                question = f"Erase this tenant's blocks for good from {places}?"
                typer.confirm(printable(question), abort=True, err=True)
            outcome = erase_everywhere(engines, addresses, key_file or (), tenant, timeout)
    show(outcome)
    raise typer.Exit(0 if outcome.is_clean else 1)


def _read_salt() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Salt", hide_input=True, err=True))
    raw = sys.stdin.buffer.read(_LONGEST_SALT + 1)
    if len(raw) > _LONGEST_SALT:
        raise ValueError(f"standard input has over {_LONGEST_SALT:,} bytes: give one salt")
    try:
        salt = raw.decode("utf-8-sig").strip("\r\n")
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8 text") from None
    if "\n" in salt or "\r" in salt or "\0" in salt:
        raise ValueError("standard input must be one line of UTF-8 text, with one salt")
    return salt
