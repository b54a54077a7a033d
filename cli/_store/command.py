"""`kvtier store`: list, verify and remove what disk and remote tiers hold."""

import json
import time
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ...tiering._config.sizes import format_size, parse_size
from .._terminal import AsJson, KeyFile, exit_on_error, plural, printable, progress_bar

store = typer.Typer(no_args_is_help=True, help="List, verify and remove what the tiers hold.")

_Paths = Annotated[
    list[str], Argument(help="An engine's disk_path, all of them if several, or its remote_url.")
]
_SHOWN_DIFFERENCES = 8
_USE = {True: "in use", False: "idle", None: "perhaps in use"}


@store.command("list")
def list_stores(paths: _Paths, as_json: AsJson = False, key_file: KeyFile = None) -> None:
    """Show each fingerprint, the last written first, and how the others differ from that one."""
    from . import admin, remote

    with exit_on_error("store"):
        folders, urls = remote.split(paths)
        stores = admin.describe(admin.find_stores(folders))
        in_buckets = remote.describe(remote.find_parts(urls, key_file))
    if as_json:
        typer.echo(json.dumps({"stores": stores} | ({"remote": in_buckets} if urls else {})))
        return
    if not stores and not in_buckets:
        typer.echo("There is no kvtier data here.")
    for entry in stores:
        _show(entry)
        if differences := entry["differences"]:
            typer.echo(f"  differs from {stores[0]['fingerprint']} in:")
        for fact, own, newest in differences[:_SHOWN_DIFFERENCES]:
            typer.echo(printable(f"    {fact:.80}: {own!r:.60} here, {newest!r:.60} there"))
        if (more := len(differences) - _SHOWN_DIFFERENCES) > 0:
            typer.echo(f"    and {more} more, which --json lists")
    for entry in in_buckets:
        _show_remote(entry)


@store.command()
def verify(
    paths: _Paths,
    fingerprint: Annotated[str | None, Option(help="Only this one, or a prefix of it.")] = None,
    as_json: AsJson = False,
    key_file: KeyFile = None,
) -> None:
    """Check every checksum, and change nothing. Exit with 1 if anything is damaged."""
    from . import admin, remote

    with exit_on_error("store"):
        roots, urls = remote.split(paths)
        stores = admin.find_stores(roots)
        parts = remote.find_parts(urls, key_file)
        names = [*stores, *(name for name in parts if name not in stores)]
        names = names if fingerprint is None else [admin.choose(names, fingerprint)]
        folders = [folder for name in names for folder in stores.get(name, ())]
        total = sum(map(admin.record_bytes, folders))
        total += sum(part.listed.size for name in names for part in parts.get(name, ()))
        with progress_bar("Verifying", total, in_bytes=True) as advance:
            results = [admin.verify_folder(folder, advance) for folder in folders]
            in_buckets = [remote.verify(n, parts[n], advance) for n in names if n in parts]
    intact = all(result["ok"] for result in (*results, *in_buckets))
    if as_json:
        report = {"ok": intact, "folders": results}
        typer.echo(json.dumps(report | ({"remote": in_buckets} if urls else {})))
    else:
        for result in results:
            typer.echo(printable(f"{result['path']}: {_verdict(result)}"))
        for result in in_buckets:
            typer.echo(f"{result['fingerprint']}, remote: {_remote_verdict(result)}")
        if not results and not in_buckets:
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
    """Delete one fingerprint's data, unless a running engine holds it on disk."""
    from . import admin, remote

    with exit_on_error("store"):
        roots, urls = remote.split(paths)
        stores = admin.find_stores(roots)
        parts = remote.find_parts(urls, None)
        name = admin.choose([*dict.fromkeys((*stores, *parts))], fingerprint)
        admin.require_removable(folders := stores.get(name, []))
        on_disk = admin.describe({name: folders} if folders else {})
        in_buckets = remote.describe({name: parts[name]} if name in parts else {})
        if not yes:
            for entry in on_disk:
                _show(entry, err=True)
            for entry in in_buckets:
                _show_remote(entry, err=True)
            typer.confirm("Delete it for good?", abort=True, err=True)
        admin.remove(folders)
        remote.remove(name, parts.get(name, []))
    freed = sum(entry["bytes"] for entry in (*on_disk, *in_buckets))
    if as_json:
        typer.echo(json.dumps({"removed": name, "bytes": freed}))
    else:
        typer.echo(f"Removed {name}, and freed {format_size(freed)}.")


@store.command()
def gc(
    url: Annotated[str, Argument(help="An engine's remote_url.")],
    size: Annotated[
        str | None, Option(help="A new size for the bucket to keep, such as 1TiB.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Remove a remote tier's longest unused objects, until it has nine tenths of its size."""
    from .remote import Remote

    with exit_on_error("store"):
        done = Remote(url).collect(None if size is None else parse_size(size))
    if as_json:
        typer.echo(json.dumps({"objects": done.objects, "freed": done.freed, "bytes": done.left}))
    else:
        removed = f"{plural(done.objects, 'object')} ({format_size(done.freed)})"
        typer.echo(f"Removed {removed}, and left {format_size(done.left)}.")
        if size is not None:
            typer.echo("It keeps that size until an engine starts with a larger remote_size.")


def _show_remote(entry: dict[str, Any], err: bool = False) -> None:
    written = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_written"]))
    keys = ("no key" if name == "plain" else f"key {name}" for name in entry["keys"])
    typer.echo(printable(f"{entry['fingerprint']}  {entry['model'] or '(unknown model)'}"), err=err)
    size = f"{plural(entry['objects'], 'object')}, {format_size(entry['bytes'])}"
    where = f"in {', '.join(entry['urls'])}, {', '.join(keys)}"
    typer.echo(printable(f"  {size} {where}, written {written}"), err=err)


def _remote_verdict(result: dict[str, Any]) -> str:
    objects = plural(result["objects"], "object")
    locked = result["not_verified"]
    problems = [f"DAMAGED: {len(result['damaged']):,} of {objects}"] * bool(result["damaged"])
    problems += [f"not verified: {locked:,} of {objects} need their --key-file"] * bool(locked)
    return "; ".join(problems) or f"{objects}, all intact"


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
