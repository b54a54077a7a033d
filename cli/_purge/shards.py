"""Erases a tenant from the shards that no engine writes, of any fingerprint."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...tiering._disk.folders import Folder, folders, is_shard_name, strangers, turn_at
from ...tiering._disk.folding import Fold
from ...tiering._disk.scrub import keep_only, survivors
from ...tiering._disk.shard import open_store
from ...tiering._ledger.origins import Erasure
from .._store.admin import format_of, real_paths


class Outcome(NamedTuple):
    name: str
    records: int = 0
    problem: str | None = None


def search(paths: Iterable[Path]) -> tuple[list[Path], list[str]]:
    """Each folder under these that has shards, and those that could not be searched."""
    roots = []
    problems = []

    def note(error: OSError) -> None:
        problems.append(f"{error.filename}: {error.strerror}")

    for path in real_paths(paths):
        for root, names, _ in os.walk(path, onerror=note):
            roots += [Path(root)] * any(map(is_shard_name, names))
            names[:] = (name for name in names if not is_shard_name(name) and name != "lost+found")
    return roots, problems


def purge_shards(paths: Iterable[Path], tenant: int, purged: Collection[str]) -> Iterator[Outcome]:
    """`purged` has the identities of the folders that their engines have seen to."""
    shards: dict[tuple[object, ...], list[Folder]] = {}
    for root in real_paths(paths):
        if not os.access(root, os.R_OK | os.X_OK):
            yield Outcome(str(root), problem="this user cannot read it")
        for path in strangers(root):
            yield Outcome(str(path), problem="it is another user's")
        for folder in folders(root):
            alone = root if folder.notes().get("drives") == 1 else None
            shards.setdefault((folder.fingerprint, folder.shard, alone), []).append(folder)
    spans = [{folder.root for folder in parts} for parts in shards.values()]
    for parts in shards.values():
        drives_seen = max(len(span) for span in spans if parts[0].root in span)
        name = str(parts[0].path).rpartition("-rank")[0]
        try:
            if not all(folder.identity() in purged for folder in parts):
                yield Outcome(name, _purge(parts, Erasure(tenant), drives_seen))
        except (ValueError, OSError) as error:
            if any(map(Folder.is_ours, parts)):  # Or an engine has just removed it.
                yield Outcome(name, problem=str(error))


def _purge(parts: Sequence[Folder], erasure: Erasure, drives_seen: int) -> int:
    """The order of the drives does not matter here, but a chain can run through all of them."""
    ranks: dict[int, list[Folder]] = {}
    for folder in parts:
        ranks.setdefault(folder.rank, []).append(folder)
    with ExitStack() as locks:
        for root in sorted({folder.root for folder in parts}):
            locks.enter_context(turn_at(root))
        for folder in parts:
            if not folder.lock_for_writing(locks):
                raise ValueError(
                    "its engine is not among those reached: run this in that engine's container"
                    if folder.has_writer()
                    else "this user cannot write to it"
                )
        if not (first := ranks.get(0)):
            raise ValueError("its first rank is on another machine: use `kvtier store remove` here")
        notes = first[0].notes()
        # Where another shard spans as many, a missing part has gone to make room for that one.
        if drives_seen < (drives := msgspec.convert(notes.get("drives", 1), int)):
            raise ValueError(f"it spans {drives} folders: give all of its engine's disk_path")
        formats = {rank: found for rank, each in ranks.items() if (found := format_of(each[0]))}
        if len(formats) < len(ranks):
            raise ValueError("its marker is damaged: use `kvtier store remove`")
        folds = msgspec.convert(notes.get("folds", []), list[Fold])
        kept = survivors(open_store(first, formats[0]), folds, erasure)
        return max(keep_only(each, formats[rank], kept) for rank, each in ranks.items())
