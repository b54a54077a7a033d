"""What the ledger needs to know of a prompt, and how it finds a prompt's rows.

A *link* is an entry of a chain. Usually each block is one, but see `Chain` in `shape.py`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, cast

from .extras import salt_in
from .origins import tenant_of
from .shape import Shape
from .table import Blocks
from .tails import Tail


class Prompt(Protocol):
    """A token sequence as chains of blocks. It may grow."""

    @property
    def prompt_tokens(self) -> int: ...

    def keys(self, group: int) -> Sequence[bytes]:
        """One for each full block."""

    def tokens(self, group: int, start: int, end: int) -> Iterable[bytes]:
        """For each of these blocks, its tokens and lookahead as little-endian 32-bit integers."""

    def extras(self, group: int, start: int, end: int) -> Iterable[bytes] | None:
        """For each of these blocks, whatever else is in its hash, packed; or None if nothing is."""


class FinePrompt(Prompt, Protocol):
    """A prompt whose hit can end inside a block, since the engine has a `Shape.match_unit`.

    Each `start` and `end` here counts tokens, and is a multiple of that unit.
    """

    def key_at(self, group: int, end: int) -> bytes | None:
        """The key of a block that ends there, or None if the prompt is not hashed that far."""

    def tokens_between(self, start: int, end: int) -> bytes: ...

    def extras_between(self, start: int, end: int) -> bytes: ...


class _EveryNth(Sequence[bytes]):
    """The last key of each `stride`, without a copy."""

    def __init__(self, keys: Sequence[bytes], stride: int) -> None:
        self._keys = keys
        self._stride = stride

    def __len__(self) -> int:
        return len(self._keys) // self._stride

    def __getitem__(self, index: Any) -> Any:
        at = range(self._stride - 1, len(self._keys), self._stride)[index]
        return [self._keys[each] for each in at] if isinstance(at, range) else self._keys[at]


def tenant_of_prompt(prompt: Prompt) -> int:
    """vLLM hashes a request's salt into its first block, among that block's extra keys."""
    extras = prompt.extras(0, 0, 1) or ()
    return tenant_of(salt_in(next(iter(extras), None)))


class PromptFinder:
    """Finds the rows that the ledger has for a prompt. It changes nothing."""

    def __init__(self, shape: Shape, blocks: Blocks, tiers: memoryview) -> None:
        self._shape = shape
        self._blocks = blocks
        self._tiers = tiers

    def link_keys(self, prompt: Prompt, group: int) -> Sequence[bytes]:
        """The key of each link of a prompt's chain in a group."""
        keys = prompt.keys(group)
        stride = self._shape.chains[group].stride
        return keys if stride == 1 else _EveryNth(keys, stride)

    def chains(self, prompt: Prompt) -> list[list[int]]:
        """For each group, the rows of the prompt's links, as far as they are known."""
        groups = range(len(self._shape.groups))
        return [self._blocks.known(self.link_keys(prompt, group)) for group in groups]

    def rows(self, prompt: Prompt, group: int) -> list[int]:
        """The row of each of a prompt's blocks in a group, up to its last known link.

        A block that is not a link gets 0, unless the ledger has it as a leaf.
        """
        blocks = self._blocks
        _, stride, leaves = self._shape.chains[group]
        links = blocks.known(self.link_keys(prompt, group))
        if stride == 1:
            return links
        rows = [0] * (stride * len(links))
        keys = prompt.keys(group)
        rows[stride - 1 :: stride] = links
        for last, link in zip(range(stride - 1, len(rows), stride), links, strict=True):
            if leaves and (link in blocks.leaves or self._tiers[link]):
                before = slice(last - leaves, last)
                rows[before] = (blocks.find_leaf(link, key) for key in keys[before])
        return rows

    def next_unknown_key(self, prompt: Prompt, group: int, known_blocks: int) -> bytes | None:
        """The key of the link that follows so many of a prompt's blocks, if the prompt has one."""
        keys = self.link_keys(prompt, group)
        known_links = known_blocks // self._shape.chains[group].stride
        return keys[known_links] if known_links < len(keys) else None

    def tails(self, prompt: Prompt, rows: Sequence[list[int]] | None = None) -> list[Tail]:
        """The known tails that a prompt starts with, by group and then by length.

        A caller that has each group's `rows` passes them, which saves a walk of the chains.
        """
        if not self._blocks.tails.lengths:
            return []
        if rows is None:
            return self.tails_on(prompt, self.chains(prompt))
        strides = [chain.stride for chain in self._shape.chains]
        chains = [rows[group][stride - 1 :: stride] for group, stride in enumerate(strides)]
        return self.tails_on(prompt, chains)

    def tails_on(self, prompt: Prompt, chains: Sequence[list[int]]) -> list[Tail]:
        """The prompt's known tails that have no parent, or whose parent is one of these links."""
        blocks = self._blocks
        if not blocks.tails.lengths:
            return []
        key_at = cast(FinePrompt, prompt).key_at
        found = []
        for group, links in enumerate(chains):
            link_tokens = self._shape.chains[group].group.block_size
            for depth, parent in enumerate([0, *links]):
                for length in blocks.tails.lengths_after(group, parent):
                    end = depth * link_tokens + length
                    key = key_at(group, end)
                    row = blocks.find(key) if key else 0
                    if row:
                        found.append(Tail(group, end, row))
        return sorted(found)

    def roots(self, prompt: Prompt) -> list[int]:
        """The rows that the prompt's chains begin with. It is 0 for a chain that is not known."""
        groups = range(len(self._shape.groups))
        chains = (self.link_keys(prompt, group) for group in groups)
        rows = [self._blocks.find(keys[0]) for keys in chains if len(keys)]
        parentless = self.tails_on(prompt, [[] for _ in groups])
        return rows + [tail.row for tail in parentless]
