"""Which of a prompt's blocks go into which object.

A *span* has the full-attention blocks of about 256 tokens, and spans lie end to end. With window or
recurrent layers, a hit can end only at a *checkpoint*. That has their blocks for such a hit, and
the full-attention blocks after the last span.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from .._ledger.extras import salt_in
from .._ledger.ledger import Prompt
from .._ledger.origins import tenant_of
from .._ledger.shape import Shape
from .names import Key, Kind

LEAST_SPAN = 256

Block = tuple[int, int]
"""Its cache group, and its number in that group."""


class Layout:
    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.span = -(-LEAST_SPAN // shape.alignment) * shape.alignment
        widest = shape.groups[shape.widest].block_size
        usual = len(shape.groups) * (self.span // widest)
        # A long window would make a checkpoint huge, so it is cut into pieces of this many blocks.
        self.piece_blocks = max(len(self.blocks("span", self.span)), usual)

    def blocks(self, kind: Kind, end: int) -> list[Block]:
        start = end - self.span if kind == "span" else end // self.span * self.span
        found = []
        for number, group in enumerate(self.shape.groups):
            if group.kind == "full" or kind == "checkpoint":
                first = (
                    start // group.block_size if group.kind == "full" else group.first_needed(end)
                )
                found += [(number, n) for n in range(first, end // group.block_size)]
        return found


class Keyed(Protocol):
    """As much of a `Prompt` as names its objects."""

    @property
    def prompt_tokens(self) -> int: ...

    def keys(self, group: int) -> Sequence[bytes]: ...


class OnlyKeys(NamedTuple):
    """It does not keep a finished request's tokens and images alive, as its prompt would."""

    prompt_tokens: int
    by_group: list[Sequence[bytes]]

    def keys(self, group: int) -> Sequence[bytes]:
        return self.by_group[group]


class Stems(NamedTuple):
    """The names of one prompt's objects."""

    prompt: Keyed
    layout: Layout
    key: Key
    tenant: int
    folder: str

    @classmethod
    def of(cls, prompt: Prompt, layout: Layout, key: Key, fingerprint: str) -> "Stems":
        tenant = tenant_of(salt_in(next(iter(prompt.extras(0, 0, 1) or ()), None)))
        return cls(prompt, layout, key, tenant, key.tenant_folder(fingerprint, tenant))

    @property
    def tokens(self) -> int:
        """How far the prompt has been hashed."""
        return len(self.prompt.keys(0)) * self.layout.shape.groups[0].block_size

    def detached(self) -> "Stems":
        keys = [self.prompt.keys(group) for group in range(len(self.layout.shape.groups))]
        return self._replace(prompt=OnlyKeys(self.prompt.prompt_tokens, keys))

    def span(self, number: int) -> str:
        return self._stem("span", (number + 1) * self.layout.span)

    def checkpoint(self, end: int) -> str:
        return self._stem("checkpoint", end)

    def _stem(self, kind: Kind, end: int) -> str:
        last = self.prompt.keys(0)[end // self.layout.shape.groups[0].block_size - 1]
        return self.key.stem(self.folder, kind, end, last)
