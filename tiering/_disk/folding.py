"""Converts the chains that kvtier's first release wrote to the present form.

That release wrote a link for every block. Now a group with a short window has one link for several
blocks, and the other blocks that a hit needs are the link's *leaves* (`_ledger/shape.py`). To
*fold* a chain is to convert it so.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._keys import make_key
from .._ledger.shape import Shape
from .format import HASH_BYTES, TOKEN_BYTES, ChainEntry


class Fold(NamedTuple):
    """A cache group whose chain has one link for several blocks, as `Chain` describes."""

    group: int
    token_bytes: int  # In one of the group's links as the first release wrote them.
    leaves: int
    widest: int  # The group whose old links each have all the tokens of one folded link.


def folds_for(shape: Shape) -> list[Fold]:
    return [
        Fold(number, TOKEN_BYTES * (group.block_size + shape.lookahead), chain.leaves, shape.widest)
        for number, (group, chain) in enumerate(zip(shape.groups, shape.chains, strict=True))
        if chain.stride > 1
    ]


def folded(links: Mapping[bytes, Any], folds: Sequence[Fold]) -> Iterator[ChainEntry]:
    """The links and leaves that take the place of old links. `links` has the stored ones by key."""
    if not folds:
        return
    by_group = {fold.group: fold for fold in folds}

    def old_link(key: bytes) -> ChainEntry | None:
        """The link with this key, if it is in a folded group and has the first release's form."""
        if key not in links or key[-1] not in by_group:
            return None
        entry = ChainEntry(*links[key])
        return entry if len(entry.tokens) == by_group[key[-1]].token_bytes else None

    for entry in filter(None, map(old_link, links)):
        fold = by_group[entry.key[-1]]
        # Blocks of all groups that end at one token have the same hash.
        fields = links.get(make_key(entry.key[:HASH_BYTES], fold.widest))
        if not fields:
            continue
        before = entry.parent
        for _ in range(fold.leaves):
            leaf = old_link(before)
            if leaf:
                yield leaf._replace(parent=entry.key, tokens=b"", extras=b"")
                before = leaf.parent
        wide = ChainEntry(*fields)
        parent = make_key(wide.parent[:HASH_BYTES], fold.group) if wide.parent else b""
        yield wide._replace(link=entry.link, key=entry.key, parent=parent)
