"""Which of a prompt's blocks go into which object, and what those objects are called.

A *span* is an object with the full-attention blocks of about 256 tokens, and spans lie end to end.
With window or recurrent layers, a hit can end only at a *checkpoint*. A checkpoint is an object
with the window and recurrent blocks that such a hit needs, and the full-attention blocks after the
last span.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from .._ledger.ledger import Prompt
from .._ledger.prompts import tenant_of_prompt
from .._ledger.shape import Shape
from .names import Key, Kind

LEAST_SPAN = 256

Block = tuple[int, int]
"""A block's cache group, and its number in that group, as `Positions.pairs` gives them."""


class ObjectLayout:
    """How one model's blocks are divided among objects."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.span = math.ceil(LEAST_SPAN / shape.alignment) * shape.alignment  # In tokens.
        self.span_blocks = len(self.blocks("span", self.span))
        widest = shape.groups[shape.widest].block_size
        in_all_groups = len(shape.groups) * (self.span // widest)
        # A long window would make a checkpoint huge, so it is cut into pieces of this many blocks.
        self.piece_blocks = max(self.span_blocks, in_all_groups)

    def blocks(self, kind: Kind, end: int) -> list[Block]:
        """The blocks of the object that ends at this token, in the order of its records."""
        start = end - self.span if kind == "span" else end // self.span * self.span
        found = []
        for group, layers in enumerate(self.shape.groups):
            if layers.kind == "full":
                first = start // layers.block_size
            elif kind == "checkpoint":
                first = layers.first_needed(end)
            else:
                continue
            found += [(group, number) for number in range(first, end // layers.block_size)]
        return found


class Keyed(Protocol):
    """As much of a `Prompt` as is needed to name its objects and find its blocks."""

    @property
    def prompt_tokens(self) -> int: ...

    def keys(self, group: int) -> Sequence[bytes]: ...


class OnlyKeys(NamedTuple):
    """A prompt's keys alone. The prompt itself would keep its tokens and images alive."""

    prompt_tokens: int
    by_group: list[Sequence[bytes]]

    def keys(self, group: int) -> Sequence[bytes]:
        return self.by_group[group]


class Stems(NamedTuple):
    """Names one prompt's objects."""

    prompt: Keyed
    layout: ObjectLayout
    key: Key
    tenant: int
    folder: str

    @classmethod
    def of(cls, prompt: Prompt, layout: ObjectLayout, key: Key, fingerprint: str) -> "Stems":
        tenant = tenant_of_prompt(prompt)
        return cls(prompt, layout, key, tenant, key.tenant_folder(fingerprint, tenant))

    @property
    def tokens(self) -> int:
        """How far the prompt has been hashed."""
        return len(self.prompt.keys(0)) * self.layout.shape.groups[0].block_size

    def detached(self) -> "Stems":
        """A copy that can outlive the request without keeping it in memory."""
        keys = [self.prompt.keys(group) for group in range(len(self.layout.shape.groups))]
        return self._replace(prompt=OnlyKeys(self.prompt.prompt_tokens, keys))

    def span(self, number: int) -> str:
        """The stem of a span. The prompt's first span has the number 0."""
        return self._stem("span", (number + 1) * self.layout.span)

    def checkpoint(self, end: int) -> str:
        """The stem of the checkpoint that ends at this token."""
        return self._stem("checkpoint", end)

    def _stem(self, kind: Kind, end: int) -> str:
        blocks = end // self.layout.shape.groups[0].block_size
        last_key = self.prompt.keys(0)[blocks - 1]
        return self.key.stem(self.folder, kind, end, last_key)
