"""Claims to room in a bucket, the reports that replace them, and the tally that they are added to.

A claim is an empty object, whose name has its size. A writer puts its claim first, and only then
lists the others'. So of any two writers, at least one counts both claims.
"""

import contextlib
import re
import secrets
import time
from typing import NamedTuple

import msgspec

from ..bucket import Bucket
from ..errors import BucketError
from .changes import Changes
from .encoding import read_file, write_file
from .sizes import headroom_of

_FOLDER = "claims"
_PATH = re.compile(_FOLDER + r"/(?P<time>\d{1,10})-[0-9a-f]{16}-\d{1,20}-(?P<size>\d{1,20})")
_TALLY = "tally"
_AUTHOR_BYTES = 8


class Claim(NamedTuple):
    path: str
    made_at: int
    size: int
    report_bytes: int  # 0 until a report has replaced it.


class Tally(msgspec.Struct, array_like=True, frozen=True):
    """What the collector knows that the bucket holds, apart from what the claims stand for."""

    held: int = 0
    # Until the first survey has ended, `held` is too low, and this has the bytes reported so far.
    # After that it is None.
    added: int | None = 0

    def held_of(self, size: int) -> int:
        """The bytes that a writer should take a bucket of this size to hold.

        Until the first survey has ended, the bucket is assumed to have been as full as eviction
        leaves it, before the reported bytes were added.
        """
        if self.added is None:
            return self.held
        return max(self.held, size - headroom_of(size) + self.added)


class Room(NamedTuple):
    """What is left of a bucket's size after the tally and the other writers' claims."""

    free: int
    claims: int  # How many other claims and reports there are.

    def fits(self, least: int, size: int) -> bool:
        """Whether an object of `least` bytes may be written to a bucket of this size.

        In a very small bucket, eviction may never free enough for one object. So half of the
        headroom always counts as enough, and one writer at a time may go over the size.
        """
        return self.free >= min(least, headroom_of(size) // 2)


def path_of(now: float, author: str, number: int, size: int) -> str:
    return f"{_FOLDER}/{int(now)}-{author}-{number:08d}-{size}"


def list_claims(bucket: Bucket) -> list[Claim]:
    """The claims and the reports, with the oldest first."""
    claims = []
    for entry in bucket.list(_FOLDER):
        if name := _PATH.fullmatch(entry.path):
            claims.append(Claim(entry.path, int(name["time"]), int(name["size"]), entry.size))
    return sorted(claims)


def read_room(bucket: Bucket, size: int, own_claim: str = "") -> Room:
    # The collector adds a report to the tally before it deletes the report. So listing the claims
    # before reading the tally may count a report twice, but misses none.
    others = [claim for claim in list_claims(bucket) if claim.path != own_claim]
    tally = read_file(bucket, _TALLY, Tally) or Tally()
    claimed = sum(claim.size + claim.report_bytes for claim in others)
    return Room(size - tally.held_of(size) - claimed, len(others))


def write_tally(bucket: Bucket, tally: Tally) -> None:
    write_file(bucket, _TALLY, tally)


def report_if_possible(bucket: Bucket, changes: Changes) -> None:
    """Report changes that needed no claim. If that fails, the next survey makes up for it."""
    path = path_of(time.time(), secrets.token_hex(_AUTHOR_BYTES), 0, 0)
    with contextlib.suppress(BucketError):
        write_file(bucket, path, changes)
