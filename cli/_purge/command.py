"""`kvtier purge`: erase one tenant's blocks from running engines and idle shards."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .._terminal import KeyFile, Timeout, exit_on_error, plural, printable, warn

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
    from ...tiering._ledger.origins import named_tenant
    from ...tiering._runtime.control import reach_engines
    from .._engines import ask_all, describe_all
    from .._store.admin import find_stores
    from .._store.remote import Remote, split
    from .remote import purge_remote
    from .shards import purge_shards, search

    with exit_on_error("purge"):
        if salt == "-" and not yes and not sys.stdin.isatty():
            raise ValueError("with the salt on standard input it cannot ask first: add --yes")
        tenant = named_tenant(_read_salt() if salt == "-" else salt)
        given, urls = split(paths or [])
        find_stores(given)
        remotes = [Remote(url, key_file) for url in urls]
        with reach_engines() as engines:
            known = describe_all(engines)
            if not engines and not paths:
                raise ValueError(
                    "no engine of this user is running here: give a disk_path or a URL"
                )
            if not yes:
                places = [answer.name for answer in known] + [*map(str, given), *urls]
                question = f"Erase this tenant's blocks for good from {', '.join(places)}?"
                typer.confirm(printable(question), abort=True, err=True)
            roots, problems = search(given)
            theirs = (root for answer in known if answer.engine for root in answer.engine.roots)
            roots += filter(Path.is_dir, map(Path, map(os.fsdecode, theirs)))
            answers = ask_all(engines, known, timeout, "purge", tenant)
            purged = {identity for answer in answers for identity in answer.result or ()}
            shards = list(purge_shards(roots, tenant, purged))
            shards += (outcome for remote in remotes for outcome in purge_remote(remote, tenant))
            purged.update(remote.url for remote in remotes)
            # Until now, an engine could read the tenant's tokens back from another's shard.
            if not any(answer.problem for answer in answers):
                answers = ask_all(engines, known, timeout, "purge", tenant)
    for name, engine, _, problem in answers:
        if problem:
            problems.append(f"{name}: {problem}")
        else:
            typer.echo(printable(f"{name}: erased"))
        if engine and engine.remote_url and not problem and engine.remote_url not in purged:
            problems.append(
                f"{engine.remote_url}, which {name} only reads, or has not all keys to:"
                " give that URL too, and each --key-file"
            )
        if engine and engine.pool:
            warn("purge", f"{name} is in the pool {engine.pool}: purge each of its machines")
    for name, records, problem in shards:
        if problem:
            problems.append(f"{name}: {problem}")
        else:
            typer.echo(printable(f"{name}: clear ({plural(records, 'record')} erased now)"))
    if not answers and not shards and not problems:
        typer.echo("No engine is running here, and those folders have no shard.")
    for problem in problems:
        warn("purge", f"not erased from {problem}")
    raise typer.Exit(bool(problems))


def _read_salt() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Salt", hide_input=True, err=True))
    if len(raw := sys.stdin.buffer.read(_LONGEST_SALT + 1)) > _LONGEST_SALT:
        raise ValueError(f"standard input has over {_LONGEST_SALT:,} bytes: give one salt")
    try:
        salt = raw.decode("utf-8-sig").strip("\r\n")
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8 text") from None
    if "\n" in salt or "\r" in salt or "\0" in salt:
        raise ValueError("standard input must be one line of UTF-8 text, with one salt")
    return salt
