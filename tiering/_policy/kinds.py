"""The kinds that the adaptive policy sorts blocks into.

A kind is a block's *role* in its request, and a range of each *trait* that matters for that role.
The steps below only cut up the ranges: what each kind is worth is learned. A kind is one byte, on
disk too, so no role can have every trait.
"""

import itertools
import math
from bisect import bisect_right
from enum import Enum
from typing import NamedTuple

import numpy as np

from .survival import Table


class Role(Enum):
    OPENS = "new text at the start of a prompt, or after a prefix that many prompts have"
    BRANCHES = "new text that leaves an earlier prompt before its end"
    REUSED = "text that a few earlier requests have used"
    COMMON = "text that many have used"
    CONTINUES = "new text after the end of an earlier prompt"
    TOOL_TURN = "new text and the conversation's own, if the answer has a quick ending"
    GENERATED = "the answer"


class Traits(NamedTuple):
    uses: float  # How many earlier requests have used the block.
    prompt: float  # The tokens of the prompt.
    added: float  # The tokens that the prompt added to what was known.
    output: float  # The tokens of the answer.
    slowness: float  # Of the conversation's pace, in standard deviations from the usual one.
    is_quick: float  # Whether the answer has a quick ending.


_Steps = tuple[float, ...]


class _Cuts(NamedTuple):
    """Where one role's kinds divide each of the `Traits`."""

    uses: _Steps = ()
    prompt: _Steps = ()
    added: _Steps = ()
    output: _Steps = ()
    slowness: _Steps = ()
    is_quick: _Steps = ()


_ADDED = (1024, 4096)
_OUTPUT = (16, 128)
_SLOWNESS = (-0.5, 0.5)
_CUTS = {
    Role.OPENS: _Cuts(added=(*_ADDED, 16384), output=(2, *_OUTPUT, 1024)),
    Role.BRANCHES: _Cuts(added=_ADDED, output=_OUTPUT),
    Role.REUSED: _Cuts(uses=(2, 4), added=(1, *_ADDED), output=_OUTPUT, slowness=_SLOWNESS),
    Role.COMMON: _Cuts(uses=(16, 32), output=(128, 1024), slowness=_SLOWNESS),
    Role.CONTINUES: _Cuts(added=_ADDED, output=_OUTPUT, slowness=_SLOWNESS),
    Role.TOOL_TURN: _Cuts(
        prompt=(65_536, 163_840), output=(256, 1024), slowness=(-0.8, -0.25, 0.25, 1.0)
    ),
    Role.GENERATED: _Cuts(output=(1024,), slowness=_SLOWNESS, is_quick=(1,)),
}


class _Kind(NamedTuple):
    role: Role
    ranges: dict[str, tuple[float, float]]  # By trait.


def _all_kinds() -> list[_Kind]:
    kinds = []
    for role, cuts in _CUTS.items():
        by_trait = [list(itertools.pairwise((-math.inf, *steps, math.inf))) for steps in cuts]
        for ranges in itertools.product(*by_trait):
            kinds.append(_Kind(role, dict(zip(Traits._fields, ranges, strict=True))))
    return kinds


_KINDS = _all_kinds()
# The number of each role's first kind.
_FIRST = {role: 1 + [kind.role for kind in _KINDS].index(role) for role in Role}
COUNT = len(_KINDS)
"""Kinds are numbered from 1 to this. In a table of counts, kind `k` has row `k - 1`."""


def kind_of(role: Role, traits: Traits) -> int:
    number = 0
    for steps, value in zip(_CUTS[role], traits, strict=True):
        number = number * (len(steps) + 1) + bisect_right(steps, value)
    return _FIRST[role] + number


def _grouped(*traits: str, by_role: bool) -> Table:
    """A matrix with a row for each group of kinds, which has a 1 for each kind in the group.

    The kinds of a group have the same ranges of these traits, and with `by_role`, the same role.
    """
    labels = [(by_role and kind.role, *map(kind.ranges.get, traits)) for kind in _KINDS]
    return np.array([[each == label for each in labels] for label in dict.fromkeys(labels)], float)


BY_ROLE_AND_USES = _grouped("uses", by_role=True)
REFINEMENTS = (
    BY_ROLE_AND_USES,
    *(_grouped(trait, by_role=False) for trait in Traits._fields if trait != "uses"),
    _grouped("uses", "added", by_role=True),
    _grouped(*Traits._fields, by_role=True),
)
"""Ever smaller groups of kinds. A rare kind borrows from those that it is grouped with."""
