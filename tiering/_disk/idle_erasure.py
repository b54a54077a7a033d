"""Carries out an erasure in the shards that no engine writes, of any fingerprint."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt
from .admin import format_of, real_paths, unreadable
from .folders import Folder, folders, is_shard_name, turn_at
from .folding import Fold
from .scrub import keep_only, survivors
from .shard import open_store


def erase_idle_shards(
    roots: Iterable[Path], erasure: Erasure, finished: Collection[str], trees: Iterable[Path] = ()
) -> Iterator[Receipt]:
    """Give a receipt for each shard in these roots, and for each one anywhere below `trees`.

    `finished` has the identities of the shards' folders that their own engines have seen to.
    """
    found, unsearched = _search(trees)
    yield from unsearched
    shards: dict[tuple[object, ...], list[Folder]] = {}
    for root in real_paths([*roots, *found]):
        for path in unreadable(root):
            yield _refusal(path, "this user cannot read it")
        for folder in folders(root):
            # Shards of one number in several folders are one shard, unless each says otherwise.
            alone = root if folder.marker().get("drives") == 1 else None
            shards.setdefault((folder.fingerprint, folder.shard, alone), []).append(folder)
    spans = [{folder.root for folder in parts} for parts in shards.values()]
    for parts in shards.values():
        drives_seen = max(len(span) for span in spans if parts[0].root in span)
        name = str(parts[0].path).rpartition("-rank")[0]
        try:
            if not all(folder.identity() in finished for folder in parts):
                yield Receipt(name, _purge(parts, erasure, drives_seen), "record", None)
        except (ValueError, OSError) as error:
            if any(map(Folder.is_ours, parts)):  # Otherwise an engine has just removed it.
                yield _refusal(name, str(error))


def _refusal(place: object, problem: str) -> Receipt:
    return Receipt(str(place), 0, "record", problem)


def _search(paths: Iterable[Path]) -> tuple[list[Path], list[Receipt]]:
    """The folders that have shards, and a receipt for each one that could not be searched."""
    roots = []
    unsearched = []

    def report(error: OSError) -> None:
        unsearched.append(_refusal(error.filename, str(error.strerror)))

    for path in real_paths(paths):
        for root, names, _ in os.walk(path, onerror=report):
            if any(map(is_shard_name, names)):
                roots.append(Path(root))
            names[:] = (name for name in names if not is_shard_name(name) and name != "lost+found")
    return roots, unsearched


def _purge(parts: Sequence[Folder], erasure: Erasure, drives_seen: int) -> int:
    """Erase from one shard, and give the number of records that went. Raises `ValueError`.

    The order of the drives does not matter here, but all are needed, as a chain can run through
    them all.
    """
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
        first = ranks.get(0)
        if not first:
            raise ValueError("its first rank is on another machine: use `kvtier store remove` here")
        marker = first[0].marker()
        drives = msgspec.convert(marker.get("drives", 1), int)
        # Where another shard spans as many, a missing part has gone to make room for that one.
        if drives_seen < drives:
            raise ValueError(f"it spans {drives} folders: give all of its engine's disk_path")
        formats = {}
        for rank, each in ranks.items():
            format = format_of(each[0])
            if not format:
                raise ValueError("its marker is damaged: use `kvtier store remove`")
            formats[rank] = format
        folds = msgspec.convert(marker.get("folds", []), list[Fold])
        kept = survivors(open_store(first, formats[0]), folds, erasure)
        return max(keep_only(each, formats[rank], kept) for rank, each in ranks.items())
