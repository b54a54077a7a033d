"""`kvtier store`: list, verify and remove what disk tiers hold."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from ...tiering._config.sizes import format_size
from .._terminal import explaining, printable

if TYPE_CHECKING:
    from ...tiering._disk.folders import Folder

store = typer.Typer(no_args_is_help=True, help="List, verify and remove what disk tiers hold.")

_Paths = Annotated[list[Path], Argument(help="An engine's disk_path: all of them, if several.")]
_Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
_SHOWN_DIFFERENCES = 8
_USE = {True: "in use", False: "idle", None: "perhaps in use"}


@store.command("list")
def list_stores(paths: _Paths, as_json: _Json = False) -> None:
    """Show each fingerprint, the last written first, and how the others differ from that one."""
    from .inventory import describe, find_stores

    with explaining("store"):
        stores = describe(find_stores(paths))
    if as_json:
        typer.echo(json.dumps({"stores": stores}))
        return
    if not stores:
        typer.echo("There is no kvtier data here.")
    for entry in stores:
        _show(entry)
        if differences := entry["differences"]:
            typer.echo(f"  differs from {stores[0]['fingerprint']} in:")
        for fact, own, newest in differences[:_SHOWN_DIFFERENCES]:
            typer.echo(printable(f"    {fact:.80}: {own!r:.60} here, {newest!r:.60} there"))
        if (more := len(differences) - _SHOWN_DIFFERENCES) > 0:
            typer.echo(f"    and {more} more, which --json lists")


@store.command()
def verify(
    paths: _Paths,
    fingerprint: Annotated[str | None, Option(help="Only this one. Its start will do.")] = None,
    as_json: _Json = False,
) -> None:
    """Check every checksum, and change nothing. Exit with 1 if anything is damaged."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from .inventory import choose, count_records, find_stores, format_of

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn(binary_units=True)
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with explaining("store"), bar:
        stores = find_stores(paths)
        names = list(stores) if fingerprint is None else [choose(stores, fingerprint)]
        parts = [folder for name in names for folder in stores[name]]
        total = sum(count_records(f) * form.slot_bytes for f in parts if (form := format_of(f)))
        advance = partial(bar.advance, bar.add_task("Verifying", total=total))
        results = [_verify(folder, advance) for folder in parts]
    intact = all(result["ok"] for result in results)
    if as_json:
        typer.echo(json.dumps({"ok": intact, "folders": results}))
    else:
        for result in results:
            typer.echo(printable(f"{result['path']}: {_verdict(result)}"))
        if not results:
            typer.echo("There is no kvtier data here.")
        if not intact:
            typer.echo("Engines never serve a damaged record: they compute its tokens again.")
    raise typer.Exit(int(not intact))


@store.command()
def remove(
    fingerprint: Annotated[str, Argument(help="As `store list` shows it. Its start will do.")],
    paths: _Paths,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: _Json = False,
) -> None:
    """Delete one fingerprint's data, unless a running engine holds it."""
    from . import inventory

    with explaining("store"):
        stores = inventory.find_stores(paths)
        name = inventory.choose(stores, fingerprint)
        inventory.require_removable(stores[name])
        (entry,) = inventory.describe({name: stores[name]})
        if not yes:
            _show(entry, err=True)
            typer.confirm("Delete it for good?", abort=True, err=True)
        inventory.remove(stores[name])
    if as_json:
        typer.echo(json.dumps({"removed": name, "bytes": entry["bytes"]}))
    else:
        typer.echo(f"Removed {name}, and freed {format_size(entry['bytes'])}.")


def _show(entry: dict[str, Any], err: bool = False) -> None:
    written = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_written"]))
    typer.echo(printable(f"{entry['fingerprint']}  {entry['model'] or '(unknown model)'}"), err=err)
    typer.echo(
        f"  {_some(entry['blocks'], 'block')}, {format_size(entry['bytes'])} on disk,"
        f" {_some(entry['shards'], 'shard')} of {_some(entry['ranks'], 'rank')},"
        f" written {written if entry['last_written'] else 'never'}, {_USE[entry['in_use']]}",
        err=err,
    )


def _verify(folder: "Folder", advance: Callable[[int], None]) -> dict[str, Any]:
    from .inventory import format_of
    from .verifier import Verifier

    records = damaged = links = 0
    error = None
    try:
        if format := format_of(folder):
            verifier = Verifier(folder, format)
            damaged, links = verifier.damaged_records(advance), verifier.damaged_links()
            records = verifier.records
        elif folder.is_ours():  # Else an engine has just removed it, to make room.
            error = "its marker is damaged; the next engine to write here mends it"
    except OSError as failure:
        error = failure.strerror
    return {
        "path": str(folder.path),
        "fingerprint": folder.fingerprint,
        "ok": not (damaged or links or error),
        "records": records,
        "damaged_records": damaged,
        "damaged_links": links,
        "error": error,
    }


def _verdict(result: dict[str, Any]) -> str:
    if result["error"]:
        return f"not verified: {result['error']}"
    records = _some(result["records"], "record")
    if result["ok"]:
        return f"{records}, all intact"
    links = _some(result["damaged_links"], "chain link")
    return f"DAMAGED: {result['damaged_records']:,} of {records}, and {links}"


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
