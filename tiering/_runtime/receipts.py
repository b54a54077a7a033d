"""What a tier answers when it is asked to drain or to erase."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Receipt(NamedTuple):
    """The outcome of a drain or an erasure in one place. It is a success if `problem` is None."""

    place: str  # As it is shown to people, such as "the disk tier" or a shard's path.
    amount: int  # How much was written or erased.
    unit: str  # What `amount` counts, such as "block".
    problem: str | None  # What was not reached or is unknown, and why.
    # The stored parts that need no more work, by names that only their own tier interprets.
    finished: Sequence[str] = ()
    # Addresses at which a command, with no engine, can do the work that `problem` is about.
    left_at: Sequence[bytes] = ()
    advice: str | None = None  # What the user has to do elsewhere.


def problems_in(receipts: Iterable[Receipt]) -> str | None:
    """All the problems as one text. It is None only if every receipt is clean."""
    failed = [receipt for receipt in receipts if receipt.problem is not None]
    problems = [receipt.problem or f"{receipt.place} has failed" for receipt in failed]
    return "; ".join(problems) if problems else None
