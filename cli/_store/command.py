"""`kvtier store`: list, verify and remove what disk tiers hold."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ...tiering._config.sizes import format_size
from .._terminal import AsJson, exit_on_error, plural, printable, progress_bar

store = typer.Typer(no_args_is_help=True, help="List, verify and remove what disk tiers hold.")

_Paths = Annotated[list[Path], Argument(help="An engine's disk_path: all of them, if several.")]
_SHOWN_DIFFERENCES = 8
_USE = {True: "in use", False: "idle", None: "perhaps in use"}


@store.command("list")
def list_stores(paths: _Paths, as_json: AsJson = False) -> None:
    """Show each fingerprint, the last written first, and how the others differ from that one."""
    from . import admin

    with exit_on_error("store"):
        stores = admin.describe(admin.find_stores(paths))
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
    fingerprint: Annotated[str | None, Option(help="Only this one, or a prefix of it.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check every checksum, and change nothing. Exit with 1 if anything is damaged."""
    from . import admin

    with exit_on_error("store"):
        stores = admin.find_stores(paths)
        names = list(stores) if fingerprint is None else [admin.choose(stores, fingerprint)]
        folders = [folder for name in names for folder in stores[name]]
        total = sum(map(admin.record_bytes, folders))
        with progress_bar("Verifying", total, in_bytes=True) as advance:
            results = [admin.verify_folder(folder, advance) for folder in folders]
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
    fingerprint: Annotated[str, Argument(help="As `store list` shows it, or a prefix of that.")],
    paths: _Paths,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete one fingerprint's data, unless a running engine holds it."""
    from . import admin

    with exit_on_error("store"):
        stores = admin.find_stores(paths)
        name = admin.choose(stores, fingerprint)
        admin.require_removable(stores[name])
        (entry,) = admin.describe({name: stores[name]})
        if not yes:
            _show(entry, err=True)
            typer.confirm("Delete it for good?", abort=True, err=True)
        admin.remove(stores[name])
    if as_json:
        typer.echo(json.dumps({"removed": name, "bytes": entry["bytes"]}))
    else:
        typer.echo(f"Removed {name}, and freed {format_size(entry['bytes'])}.")


def _show(entry: dict[str, Any], err: bool = False) -> None:
    written = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_written"]))
    typer.echo(printable(f"{entry['fingerprint']}  {entry['model'] or '(unknown model)'}"), err=err)
    typer.echo(
        f"  {plural(entry['blocks'], 'block')}, {format_size(entry['bytes'])} on disk,"
        f" {plural(entry['shards'], 'shard')} of {plural(entry['ranks'], 'rank')},"
        f" written {written if entry['last_written'] else 'never'}, {_USE[entry['in_use']]}",
        err=err,
    )


def _verdict(result: dict[str, Any]) -> str:
    if result["error"]:
        return f"not verified: {result['error']}"
    records = plural(result["records"], "record")
    if result["ok"]:
        return f"{records}, all intact"
    links = plural(result["damaged_links"], "chain link")
    return f"DAMAGED: {result['damaged_records']:,} of {records}, and {links}"
