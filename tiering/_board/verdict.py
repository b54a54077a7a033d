"""What the receipts of a purge add up to, for the command and for the calls in Python."""

from collections import Counter
from collections.abc import Sequence
from enum import IntEnum

from .._runtime.receipts import Receipt


class Verdict(IntEnum):
    """Each value is the exit status of `kvtier purge`."""

    ERASED = 0
    INCOMPLETE = 1
    NOT_FOUND = 3


def verdict_of(receipts: Sequence[Receipt]) -> Verdict:
    if any(receipt.problem is not None for receipt in receipts):
        return Verdict.INCOMPLETE
    return Verdict.ERASED if any(receipt.amount for receipt in receipts) else Verdict.NOT_FOUND


def why_not_found(salt: str) -> str:
    """What to tell a user whose salt has matched nothing. It does not repeat the salt."""
    message = "nothing of that salt was found"
    if salt != salt.strip():
        return f"{message}. It begins or ends with a space, which is part of the salt"
    if len(salt) > 1 and salt[0] == salt[-1] and salt[0] in "\"'":
        return f"{message}. It is in quotation marks, which are part of the salt"
    return message


def amounts_or_raise(receipts: Sequence[Receipt], salt: str) -> dict[str, int]:
    """How much was erased in each place, if the purge has succeeded.

    It raises `RuntimeError` if some of the tenant's data may be left, and `LookupError` if none was
    found.
    """
    verdict = verdict_of(receipts)
    if verdict is Verdict.INCOMPLETE:
        failed = (each for each in receipts if each.problem is not None)
        problems = "; ".join(f"{each.where}: {each.problem}" for each in failed)
        raise RuntimeError(f"kvtier: the purge is not complete: {problems}")
    if verdict is Verdict.NOT_FOUND:
        raise LookupError(f"kvtier: {why_not_found(salt)}")
    amounts = Counter[str]()
    for receipt in receipts:
        amounts[receipt.where] += receipt.amount
    return dict(+amounts)
