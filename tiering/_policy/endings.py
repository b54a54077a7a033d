"""Learns which endings of an answer are soon followed by another turn, as a tool call's is.

Each model ends its tool calls with a few tokens of its own, and other answers in many ways. So no
list of models is needed: endings are counted by their hashes, and those that stand out are *quick*.
"""

import numpy as np
import numpy.typing as npt

BUCKETS = 256  # Endings share this many counts. A bucket's number fits in a byte.
_HALF_LIFE = 8192  # In answers.
# A rarer ending is never quick. Among many rare ones, some always look so by chance.
_LEAST_SHARE = 0.03
# Quick endings must differ from the rest by this many standard errors, since the best of many
# ways to divide them is chosen.
_LEAST_EVIDENCE = 5.0


def bucket_of(ending: int, previous_bucket: int | None) -> int:
    """The number of the *bucket*, or counter, in which an answer with this ending is counted.

    `previous_bucket` is that of the conversation's answer before. An ending that repeats has a
    bucket of its own, because some agents never use the model's form of a tool call. They end each
    of their turns as others end only their last.
    """
    bucket = ending % (BUCKETS // 2) * 2
    return bucket + 1 if previous_bucket in (bucket, bucket + 1) else bucket


class Endings:
    """How many answers had each ending, and how promptly their conversations went on."""

    def __init__(self) -> None:
        self.counts = np.zeros((2, BUCKETS))  # The answers, and the sum of their promptness.
        self.are_quick = np.zeros(BUCKETS, bool)

    def note_answer(self, bucket: int) -> None:
        self.counts[0, bucket] += 1

    def note_next_turn(self, bucket: int, promptness: float) -> None:
        """`promptness` is 1 for a turn that came at once, and nears 0 for one that came late."""
        self.counts[1, bucket] += promptness

    def learn(self, new_answers: int) -> None:
        """Age the counts by so many new answers, and decide again which endings are quick.

        The common endings are ranked by how promptly a next turn follows. Those above the cut that
        gives the most `_evidence` are quick, if that evidence is enough.
        """
        self.counts *= 0.5 ** (new_answers / _HALF_LIFE)
        answers = self.counts[0]
        # Many turns can follow one answer, as when a prompt is sent again and again.
        followed = np.minimum(self.counts[1], answers)
        is_common = answers > _LEAST_SHARE * answers.sum()
        order = np.lexsort((-followed / (answers + 1), ~is_common))
        evidence = _evidence(answers[order].cumsum(), followed[order].cumsum()) * is_common[order]
        self.are_quick[:] = False
        if evidence.max() >= _LEAST_EVIDENCE:
            self.are_quick[order[: evidence.argmax() + 1]] = True


def _evidence(
    answers: npt.NDArray[np.float64], followed: npt.NDArray[np.float64]
) -> npt.NDArray[np.float64]:
    """For each cut in the ranked endings: how clearly those above it are followed more promptly.

    The result is in standard errors. The arguments are running totals over the ranked endings.
    """
    total = answers[-1] + 1
    mean = (followed[-1] + 0.5) / total
    variance = mean * (1 - mean) * answers * (total - answers) / total
    evidence: npt.NDArray[np.float64] = (followed - mean * answers) / np.sqrt(variance + 1)
    return evidence
