"""`kvtier purge`: erase a tenant's blocks from running engines and from stored data."""

import sys
from typing import Annotated

import typer
from typer import Argument, Option

from ._salts import read_salt
from ._terminal import AsJson, KeyFile, Timeout, exit_on_error, printable


def purge(
    salt: Annotated[
        list[str],
        Option(help="The tenant's cache_salt, or - to read it from stdin. Repeat it for others."),
    ],
    paths: Annotated[
        list[str] | None,
        Argument(help="Folders to search for stores, and remote URLs. Their engines obey too."),
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count what there is.")] = False,
    timeout: Timeout = 600.0,
    key_file: KeyFile = None,
    as_json: AsJson = False,
) -> None:
    """Erase a tenant's KV, tokens and salt from these places and from all engines that use them.

    Your engines on this machine are purged too, with the places that they use.

    Exit with 1 if any of it may be left, and with 3 if none of it was found.
    """
    from ..tiering._ledger.origins import named_tenant
    from ._purge_report import Report, exit_status, show
    from ._purging import open_fleet

    must_ask = not yes and not dry_run
    with exit_on_error("purge"):
        if "-" in salt and must_ask and not sys.stdin.isatty():
            raise ValueError("with the salt on standard input it cannot ask first: add --yes")
        salts = [read_salt() if each == "-" else each for each in dict.fromkeys(salt)]
        tenants = list(map(named_tenant, salts))
        with open_fleet(paths or [], key_file or ()) as fleet:
            if must_ask:
                whose = "this tenant's" if len(salts) == 1 else f"these {len(salts)} tenants'"
                places = ", ".join(fleet.names)
                question = f"Erase {whose} blocks for good from {places}, and all who share those?"
                typer.confirm(printable(question), abort=True, err=True)
            act = fleet.dry_run if dry_run else fleet.purge
            pairs = zip(salts, tenants, strict=True)
            reports = [Report(each, *act(tenant, timeout)) for each, tenant in pairs]
    show(reports, dry_run, as_json)
    raise typer.Exit(exit_status(reports))
