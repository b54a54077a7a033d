"""Reads the chains of a released store, which has a link for each block, as today's `Chain`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._keys import make_key
from .._ledger.shape import Shape
from .format import ChainEntry


class Fold(NamedTuple):
    group: int
    token_bytes: int  # Of a link as it was released.
    leaves: int
    widest: int


def folds_for(shape: Shape) -> list[Fold]:
    return [
        Fold(number, 4 * (group.block_size + shape.lookahead), chain.leaves, shape.widest)
        for number, (group, chain) in enumerate(zip(shape.groups, shape.chains, strict=True))
        if chain.stride > 1
    ]


def folded(links: Mapping[bytes, Any], folds: Sequence[Fold]) -> Iterator[ChainEntry]:
    """The entries that read differently. It needs no link that they leave unused."""
    by_group = {fold.group: fold for fold in folds}

    def released(key: bytes) -> ChainEntry | None:
        entry = ChainEntry(*links[key]) if key in links and key[-1] in by_group else None
        return entry if entry and len(entry.tokens) == by_group[key[-1]].token_bytes else None

    for entry in filter(None, map(released, links if folds else ())):
        fold = by_group[entry.key[-1]]
        # Blocks of all groups that end at one token have the same hash.
        if not (fields := links.get(make_key(entry.key[:32], fold.widest))):
            continue
        before = entry.parent
        for _ in range(fold.leaves):
            if leaf := released(before):
                yield leaf._replace(parent=entry.key, tokens=b"", extras=b"")
                before = leaf.parent
        wide = ChainEntry(*fields)
        parent = wide.parent and make_key(wide.parent[:32], fold.group)
        yield wide._replace(link=entry.link, key=entry.key, parent=parent)
