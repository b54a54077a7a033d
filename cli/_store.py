"""`kvtier store`: list, verify, remove and trim what the tiers have stored."""

import contextlib
import json
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ..tiering._config.sizes import format_size, parse_size
from ._terminal import AsJson, KeyFile, exit_on_error, plural, printable, progress_bar, warn

if TYPE_CHECKING:
    from ..tiering._contract.stored import StoredData, Trimmed

store = typer.Typer(no_args_is_help=True, help="List, verify and remove what the tiers hold.")

_Paths = Annotated[list[str], Argument(help="All of an engine's folders, or a bucket's URL.")]
_NOTHING = "There is no kvtier data here."


@store.command("list")
def list_stores(paths: _Paths, as_json: AsJson = False, key_file: KeyFile = None) -> None:
    """Show each fingerprint, the last written first, and how the others differ from that one."""
    from ..tiering._registry import stored_at

    with exit_on_error("store"):
        places = stored_at(paths, key_file or ())
        with _showing_listings(places):
            listings = {place.list_key: place.listing() for place in places}
    if as_json:
        fields = {key: [entry.fields for entry in listing] for key, listing in listings.items()}
        typer.echo(json.dumps(fields))
        return
    entries = [entry for listing in listings.values() for entry in listing]
    if not entries:
        typer.echo(_NOTHING)
    for entry in entries:
        _show([*entry.lines, *entry.comparison])


@store.command()
def verify(
    paths: _Paths,
    fingerprint: Annotated[str | None, Option(help="Only this one, or a prefix of it.")] = None,
    as_json: AsJson = False,
    key_file: KeyFile = None,
) -> None:
    """Check every checksum, and change nothing. Exit with 1 if anything is damaged."""
    from ..tiering._registry import stored_at

    with exit_on_error("store"):
        places = stored_at(paths, key_file or ())
        with _showing_listings(places):
            sizes = [place.sizes() for place in places]
        names = list(dict.fromkeys(name for each in sizes for name in each))
        if fingerprint is not None:
            names = [_choose(names, fingerprint)]
        total = sum(each.get(name, 0) for each in sizes for name in names)
        by_tier = {}
        with progress_bar("Verifying", total, in_bytes=True) as advance:
            for place in places:
                by_tier[place.verify_key] = [
                    result for name in names for result in place.verify(name, advance)
                ]
    results = [result for each in by_tier.values() for result in each]
    is_intact = all(result.is_intact for result in results)
    if as_json:
        fields = {key: [result.fields for result in each] for key, each in by_tier.items()}
        typer.echo(json.dumps({"ok": is_intact, **fields}))
    else:
        _show(result.line for result in results)
        if not results:
            typer.echo(_NOTHING)
        if not is_intact:
            typer.echo("Engines never serve a damaged record: they compute its tokens again.")
    raise typer.Exit(0 if is_intact else 1)


@store.command()
def remove(
    fingerprint: Annotated[str, Argument(help="As `store list` shows it, or a prefix of that.")],
    paths: _Paths,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete one fingerprint's data, unless a running engine holds it."""
    from ..tiering._registry import stored_at

    with exit_on_error("store"):
        places = stored_at(paths)
        with _showing_listings(places):
            entries = [entry for place in places for entry in place.listing()]
        name = _choose(dict.fromkeys(entry.fingerprint for entry in entries), fingerprint)
        chosen = [entry for entry in entries if entry.fingerprint == name]
        for place in places:
            place.require_removable(name)
        if not yes:
            for entry in chosen:
                _show(entry.lines, err=True)
            typer.confirm("Delete it for good?", abort=True, err=True)
        with _showing_listings(places, "Objects listed or removed"):
            for place in places:
                place.remove(name)
    freed = sum(entry.size for entry in chosen)
    if as_json:
        typer.echo(json.dumps({"removed": name, "bytes": freed}))
    else:
        typer.echo(f"Removed {name}, and freed {format_size(freed)}.")


@store.command()
def gc(
    url: Annotated[str, Argument(help="A bucket's URL, or an engine's folder.")],
    size: Annotated[
        str | None, Option(help="A new size for the bucket to keep, such as 1TiB.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Erase what is past its max_age_s, and bring a bucket down to nine tenths of its size.

    Exit with 1 if something that has expired may be left.
    """
    from ..tiering._registry import stored_at
    from ._ageing import erase_expired

    with exit_on_error("store"):
        (place,) = (each for each in stored_at([url]) if each.addresses)
        limit = None if size is None else parse_size(size)
        place.require_data(url)
        place.search_below([url])
        with _showing_listings([place], "Objects listed or removed"):
            receipts = erase_expired(place)
            done = place.trim(limit)
    failed = [receipt for receipt in receipts if receipt.problem is not None]
    for receipt in failed:
        warn("store", f"what has expired is not erased from {receipt.place}: {receipt.problem}")
    expired = sum(receipt.amount for receipt in receipts)
    if as_json:
        trimmed = {"objects": done.objects, "freed": done.freed, "bytes": done.left} if done else {}
        typer.echo(json.dumps(trimmed | {"expired": expired}))
    else:
        _show_collected(expired, receipts[0].unit if receipts else "block", done)
    raise typer.Exit(1 if failed else 0)


@contextlib.contextmanager
def _showing_listings(
    places: Iterable["StoredData"], title: str = "Objects listed"
) -> Iterator[None]:
    """Show a running count of the objects that these places go through in the `with` block."""
    with progress_bar(title, None) as advance, contextlib.ExitStack() as watching:
        for place in places:
            watching.enter_context(place.watched(advance))
        yield


def _show_collected(expired: int, unit: str, done: "Trimmed | None") -> None:
    if expired or not done:
        typer.echo(f"Erased {plural(expired, f'expired {unit}')}.")
    if done:
        removed = f"{plural(done.objects, 'object')} ({format_size(done.freed)})"
        typer.echo(f"Removed {removed}, and left {format_size(done.left)}.")
        if done.advice:
            typer.echo(done.advice)


def _choose(fingerprints: Collection[str], start: str) -> str:
    """The one fingerprint that begins with `start`."""
    matches = [name for name in fingerprints if start and name.startswith(start.lower())]
    if len(matches) != 1:
        known = ", ".join(matches or fingerprints) or "none"
        raise ValueError(f"{start!r} must be the start of one fingerprint; there are: {known}")
    return matches[0]


def _show(lines: Iterable[str], err: bool = False) -> None:
    for line in lines:
        typer.echo(printable(line), err=err)
