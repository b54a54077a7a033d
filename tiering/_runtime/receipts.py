"""What a tier answers when it is asked to drain or to erase."""

from collections.abc import Iterable
from typing import NamedTuple


class Receipt(NamedTuple):
    """The outcome of a drain or an erasure in one place. It is a success if `problem` is None."""

    place: str  # As it is shown to people, such as "the disk tier" or a shard's path.
    amount: int  # How much was written or erased.
    unit: str  # What `amount` counts, such as "block".
    problem: str | None  # What was not reached or is unknown, and why.
    is_permanent: bool = False  # Only a person can mend the problem, so an engine does not retry.
    advice: str | None = None  # What the user should know, although it is no failure.
    # In a purge, the engine that gives the receipt: its name for people, and its `Runtime.name`.
    engine: str = ""
    member: str = ""
    is_overload: bool = False  # In a drain, the only problem is that blocks left memory unwritten.

    @property
    def where(self) -> str:
        return f"{self.engine}, {self.place}" if self.engine else self.place


class Flushed(NamedTuple):
    """The outcome of a flush. It is a success if both lists are empty."""

    failures: list[str]  # The blocks that a fault, a deadline or a write limit has cost, and why.
    omissions: list[str]  # Those that a tier leaves out by design, such as when it is full.

    @staticmethod
    def late(seconds: float) -> "Flushed":
        return Flushed([f"a tier is still busy after {seconds:g} s"], [])

    @property
    def is_whole(self) -> bool:
        return not self.failures and not self.omissions


def problems_in(receipts: Iterable[Receipt]) -> str | None:
    """All the problems as one text. It is None only if every receipt is clean."""
    failed = [receipt for receipt in receipts if receipt.problem is not None]
    problems = [receipt.problem or f"{receipt.place} has failed" for receipt in failed]
    return "; ".join(problems) if problems else None


def need_retry(receipts: Iterable[Receipt]) -> bool:
    """Whether any of them has a problem that trying again could mend."""
    return any(each.problem is not None and not each.is_permanent for each in receipts)
