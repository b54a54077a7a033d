"""Works out the kinds of a finished request's blocks, from what the history remembers of them."""

import numpy as np
import numpy.typing as npt

from .base import Outcome
from .endings import Endings, bucket_of
from .gaps import NO_PACE, UsualPace, next_pace
from .history import ENTRY, Entries, Samples
from .kinds import Role, Traits, kind_of

_MOST_COUNTED = 255  # An entry's counts are single bytes.
_COMMON_USES = 8  # Text after a prefix as common as a system prompt is an opening, not a branch.


class Sorter:
    """Sorts blocks into kinds. It learns the usual pace and the quick endings as it does so."""

    def __init__(self) -> None:
        self.usual_pace = UsualPace()
        self.endings = Endings()

    def describe(self, outcome: Outcome, samples: Samples, before: Entries) -> Entries:
        """The history's new entry for each of a request's samples, with the sample's kind.

        `before` has the entries that are in those places now, some of which may be other blocks'.
        """
        prompt_blocks = min(outcome.prompt_tokens // outcome.block_size, len(outcome.keys))
        in_prompt = -(-prompt_blocks // samples.stride)
        is_remembered = before["tag"] == samples.tags
        own_uses = np.where(is_remembered, before["uses"], 0)
        # A block has been used at least as often as any after it, even if its own entry is lost.
        uses = np.maximum.accumulate(own_uses[::-1])[::-1]
        known = int(np.count_nonzero(uses))  # How many samples earlier requests have used.
        previous = before[known - 1] if known else None

        role = _role_of_new_text(previous)
        pace = NO_PACE
        bucket = bucket_of(outcome.answer.ending, None)
        if previous is not None and role is not Role.OPENS:
            pace = self._learn_gap(previous, outcome.arrived)
            bucket = bucket_of(outcome.answer.ending, int(previous["ending"]))
        # First turns are not counted. They go on less often than others, however they end.
        is_later_turn = role is Role.CONTINUES
        if is_later_turn:
            self.endings.note_answer(bucket)
        traits = Traits(
            uses=0,
            prompt=outcome.prompt_tokens,
            added=(in_prompt - known) * samples.stride * outcome.block_size,
            output=outcome.answer.tokens,
            slowness=0.0 if pace == NO_PACE else self.usual_pace.deviation(pace),
            is_quick=bool(self.endings.are_quick[bucket]),
        )

        reused = known
        if previous is not None and is_later_turn and traits.is_quick:
            # What no other request has used since the last turn is the conversation's own.
            reused = int((is_remembered & (before["time"] == previous["time"])).argmax())
        if traits.is_quick:
            role = Role.TOOL_TURN

        after = np.zeros(len(uses), ENTRY)
        kinds = after["kind"]
        kinds[:reused] = _kinds_of_reused(uses[:reused], traits)
        kinds[reused:] = kind_of(role, traits)
        kinds[max(known, in_prompt) :] = kind_of(Role.GENERATED, traits)
        after["time"] = outcome.finished
        after["tag"] = samples.tags
        after["uses"] = np.minimum(uses, _MOST_COUNTED - 1) + 1
        after["alike"] = np.minimum(np.bincount(kinds), _MOST_COUNTED)[kinds]
        after["last"][max(in_prompt - 1, 0) :] = True
        after["pace"] = pace
        after["ending"] = bucket
        after["counted"] = is_later_turn
        return after

    def _learn_gap(self, previous: np.void, arrived: float) -> int:
        """A request has followed the `previous` one. Gives their conversation's new pace."""
        gap = arrived - float(previous["time"])
        if previous["last"] and previous["counted"]:
            self.endings.note_next_turn(int(previous["ending"]), self.usual_pace.promptness(gap))
        pace = next_pace(int(previous["pace"]), gap)
        self.usual_pace.add(pace)
        return pace


def _kinds_of_reused(uses: npt.NDArray[np.uint8], traits: Traits) -> npt.NDArray[np.uint8]:
    by_uses = np.zeros(_MOST_COUNTED + 1, np.uint8)
    for count in set(uses.tolist()):
        role = Role.REUSED if count < _COMMON_USES else Role.COMMON
        by_uses[count] = kind_of(role, traits._replace(uses=count))
    return by_uses[uses]


def _role_of_new_text(previous: np.void | None) -> Role:
    """The role of the part of a prompt that no earlier request has had.

    `previous` is the history's entry for the last sample before that part, if there is one.
    """
    if previous is None:
        return Role.OPENS
    if previous["last"]:
        return Role.CONTINUES
    return Role.BRANCHES if previous["uses"] < _COMMON_USES else Role.OPENS
