"""Carries out an erasure in the shards that no engine writes, of any fingerprint."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt
from .._runtime.rpc import as_utf8
from .admin import format_of, real_paths, unreadable
from .folders import Folder, folders
from .folding import Fold
from .format import Format
from .scan import Survivors
from .scrub import keep_only, survivors
from .shard import open_store
from .turns import patience_for, turn_at
from .writers import members_in

_UNIT = "block"


class Shards(NamedTuple):
    """A choice of the shards in some folders."""

    roots: Sequence[Path]  # A shard can span several of these.
    starting_in: Sequence[Path]  # A shard is chosen if the first root that it has is one of these.
    # On all but an engine's first machine, this is the engine's fingerprint. Shards that have it,
    # or that have rank 0, are then skipped, since the first machine erases those.
    strays_beside: str | None = None


class _Shard(NamedTuple):
    parts: list[Folder]  # Those on this machine.
    # The most roots that any one shard spans, among the shards with a folder in this one's first
    # root. It is the evidence of how many of the engine's drives were given.
    drives_seen: int

    @property
    def name(self) -> str:
        return str(self.parts[0].path).rpartition("-rank")[0]

    def of_rank(self, rank: int) -> list[Folder]:
        return [folder for folder in self.parts if folder.rank == rank]


class _StillWrittenError(OSError):
    """A shard has a writer that has not answered for it."""


def erase_idle_shards(
    shards: Shards, erasure: Erasure, confirmed: Collection[str]
) -> Iterator[Receipt]:
    """Give a receipt for each shard that needed work.

    `confirmed` names the engines that have seen to their own shards.
    """
    return _each_shard(shards, erasure, partial(_erase, erasure, confirmed))


def count_in_shards(shards: Shards, erasure: Erasure) -> Iterator[Receipt]:
    """Count what an erasure covers in every shard, also in those that engines write."""
    return _each_shard(shards, erasure, lambda shard: _survey(shard, erasure).covered)


def _refusal(place: object, problem: str, is_permanent: bool = True) -> Receipt:
    return Receipt(as_utf8(place), 0, _UNIT, as_utf8(problem), is_permanent)


def _each_shard(
    shards: Shards, erasure: Erasure, work: Callable[[_Shard], int | None]
) -> Iterator[Receipt]:
    """Do some work in each shard. The work gives a number of blocks, or None to be left out."""
    chosen = real_paths(shards.starting_in)
    for root in chosen if erasure.is_purge else ():
        for path in unreadable(root):
            yield _refusal(path, "this user cannot read it")
    for shard in _shards_in(real_paths(shards.roots)):
        first = shard.parts[0]
        if first.root not in chosen or not erasure.applies_to(first.owner()):
            continue
        if shards.strays_beside and (shard.of_rank(0) or first.fingerprint == shards.strays_beside):
            continue
        try:
            blocks = work(shard)
        except (ValueError, OSError) as error:
            if any(map(Folder.is_ours, shard.parts)):  # Otherwise an engine has just removed it.
                yield _refusal(shard.name, str(error), is_permanent=isinstance(error, ValueError))
        else:
            if blocks is not None:
                yield Receipt(as_utf8(shard.name), blocks, _UNIT, None)


def _shards_in(roots: Iterable[Path]) -> list[_Shard]:
    by_shard: dict[tuple[object, ...], list[Folder]] = {}
    for root in roots:
        for folder in folders(root):
            # Shards of one number in several folders are one shard, unless each says otherwise.
            alone = root if folder.marker().get("drives") == 1 else None
            by_shard.setdefault((folder.fingerprint, folder.shard, alone), []).append(folder)
    spans = [{folder.root for folder in parts} for parts in by_shard.values()]
    return [
        _Shard(parts, max(len(span) for span in spans if parts[0].root in span))
        for parts in by_shard.values()
    ]


def _erase(erasure: Erasure, confirmed: Collection[str], shard: _Shard) -> int | None:
    """Erase from one shard, and give the number of blocks that went. None if it has a writer."""
    with ExitStack() as locks:
        for root in sorted({folder.root for folder in shard.parts}):
            locks.enter_context(turn_at(root, patience_for(erasure)))
        if written := [folder for folder in shard.parts if folder.has_writer()]:
            # A writer keeps the limits on age in its own shard.
            if erasure.is_purge and not all(_is_confirmed(each, confirmed) for each in written):
                raise _StillWrittenError("the engine that writes it has not confirmed the purge")
            return None
        if not all(folder.lock_for_writing(locks) for folder in shard.parts):
            raise ValueError("this user cannot write to it")
        if not shard.of_rank(0) and not erasure.is_purge:
            return _empty_if_all_expired(shard, erasure)
        found = _survey(shard, erasure)
        for rank in sorted({folder.rank for folder in shard.parts}):
            parts = shard.of_rank(rank)
            if _have_bytes(parts):
                keep_only(parts, _format_of(parts), found.kept)
        return found.covered


def _is_confirmed(folder: Folder, confirmed: Collection[str]) -> bool:
    return not members_in(folder.path).isdisjoint(confirmed)


def _empty_if_all_expired(shard: _Shard, erasure: Erasure) -> int:
    """Empty a shard whose first rank is elsewhere, if its last write is past the age limit.

    Only the first rank has the chains, so single blocks cannot be chosen. The result is always 0,
    since the blocks are not counted here.
    """
    if max(map(Folder.last_written, shard.parts)) < erasure.before:
        for folder in shard.parts:
            folder.empty()
    return 0


def _survey(shard: _Shard, erasure: Erasure) -> Survivors:
    """What an erasure leaves in a shard. Raises `ValueError` if that cannot be told.

    The order of the drives does not matter here, but all are needed, as a chain can run through
    them all.
    """
    first = shard.of_rank(0)
    if _serves_nothing(shard):
        return Survivors(np.zeros(0, np.uint64), 0)
    if not first:
        raise ValueError(
            "its first rank is on another machine: delete it with `kvtier store remove`"
        )
    marker = first[0].marker()
    drives = msgspec.convert(marker.get("drives", 1), int)
    # A shard may lack the folder of one drive because that was evicted. That is assumed if another
    # shard spans as many drives as the marker says. Otherwise a drive may be missing from the given
    # roots.
    if shard.drives_seen < drives:
        fix = "give all of its engine's disk_path, or if one is lost, use `kvtier store remove`"
        raise ValueError(f"it spans {drives} folders: {fix}")
    folds = msgspec.convert(marker.get("folds", []), list[Fold])
    return survivors(open_store(first, _format_of(first)), folds, erasure)


def _serves_nothing(shard: _Shard) -> bool:
    """Whether the shard is only what is left from making it or removing it, rank by rank."""
    first = shard.of_rank(0)
    if first:
        return not _have_bytes(first) and not any(folder.marker() for folder in first)
    return all(
        each.marker().get("beside_first_rank") or not each.has_bytes() for each in shard.parts
    )


def _format_of(parts: Sequence[Folder]) -> Format:
    format = next(filter(None, map(format_of, parts)), None)
    if not format:
        raise ValueError("its marker is damaged: use `kvtier store remove`")
    return format


def _have_bytes(parts: Sequence[Folder]) -> bool:
    return any(map(Folder.has_bytes, parts))
