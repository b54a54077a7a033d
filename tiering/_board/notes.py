"""The notes on a board, and their names. docs/boards.md describes them."""

import hashlib
import math
import re
import secrets
from typing import NamedTuple

import msgspec

from .._runtime.receipts import Receipt

LATEST = "latest"
"""The note that changes with each new purge or limit, so that engines need poll no other."""
PURGES = "purges"
DONE = "done"
MEMBERS = "members"
LIMITS = "limits"

_KEY = r"(?P<key>plain|[0-9a-f]{16})"
_HEX = "[0-9a-f]{16}"
_PURGE = re.compile(rf"\d{{10}}-(?P<at>\d{{1,10}})-(?P<id>{_HEX})-{_KEY}-(?P<masked>{_HEX})")
_MEMBER = re.compile(rf"{_KEY}-{_HEX}")
_LIMIT = re.compile(r"(?P<fingerprint>[0-9a-f]{24})-(?P<ms>[1-9]\d{0,17})-(?P<until>\d{1,18})")
_ID_BYTES = 8
_TENANT_BYTES = 8
_TENANT_BITS = (1 << 63) - 1


class Purge(NamedTuple):
    """An order to erase a tenant. It is the same on every board that it spreads to."""

    id: str
    tenant: int
    at: int  # When it was given, in seconds since 1970.

    @staticmethod
    def new(tenant: int, now: float) -> "Purge":
        return Purge(secrets.token_hex(_ID_BYTES), tenant, math.ceil(now))


class BoardKey(NamedTuple):
    """Hides a purge's tenant from those who can list a board, but lack the place's key."""

    name: str = "plain"
    secret: bytes = b""

    def __repr__(self) -> str:
        return f"BoardKey({self.name})"

    def name_of(self, purge: Purge, posted: float) -> str:
        masked = purge.tenant ^ self._mask(purge.id)
        return f"{time_in_names(posted)}-{purge.at}-{purge.id}-{self.name}-{masked:016x}"

    def done_name_of(self, purge: Purge) -> str:
        return f"{purge.id}-{self.name}"

    def purge_in(self, name: str) -> Purge | None:
        """The purge that a note stands for. None if it has another key, or is not kvtier's."""
        parts = _PURGE.fullmatch(name)
        if not parts or parts["key"] != self.name:
            return None
        tenant = (int(parts["masked"], 16) ^ self._mask(parts["id"])) & _TENANT_BITS
        # The tenant 0 is all requests without a salt, which no purge can name.
        return Purge(parts["id"], tenant, int(parts["at"])) if tenant else None

    def _mask(self, purge_id: str) -> int:
        content = purge_id.encode()
        mask = hashlib.blake2b(content, digest_size=_TENANT_BYTES, key=self.secret, person=b"purge")
        return int.from_bytes(mask.digest())


def time_in_names(seconds: float) -> str:
    """A time in a form that sorts as text."""
    return f"{max(int(seconds), 0):010d}"


class Member(msgspec.Struct, frozen=True):
    """What an engine that writes to a place says of itself on the board there."""

    name: str  # For people.
    machine: str
    beat: float  # When it wrote this.
    heard: bytes | None  # The content of `LATEST` when it last listed the purges.
    pending: list[str]  # The ids of the purges that it has heard of, and has not yet carried out.
    receipts: dict[str, list[Receipt]]  # For its latest purges, by id.


def key_of_member(name: str) -> str | None:
    """The name of a member's key, from its note's name. None if the note is not kvtier's."""
    parts = _MEMBER.fullmatch(name)
    return parts["key"] if parts else None


def runtime_of_member(name: str) -> str:
    """A member's `Runtime.name`, from the name of its note."""
    _, _, runtime = name.rpartition("-")
    return runtime


class AgeLimit(NamedTuple):
    """A fingerprint's chains that were computed before `until` may last for `seconds`.

    An engine with `max_age_s` keeps moving `until` ahead. So the limit stays with the data when
    that engine has gone, and ends by itself once the setting has been removed everywhere.
    """

    fingerprint: str
    seconds: float
    until: float

    @staticmethod
    def of_name(name: str) -> "AgeLimit | None":
        parts = _LIMIT.fullmatch(name)
        if not parts:
            return None
        return AgeLimit(parts["fingerprint"], int(parts["ms"]) / 1000, int(parts["until"]))

    @property
    def name(self) -> str:
        return f"{self.fingerprint}-{math.ceil(self.seconds * 1000)}-{math.ceil(self.until)}"

    def is_like(self, other: "AgeLimit") -> bool:
        """Whether the two differ at most in `until`."""
        return self._replace(until=0).name == other._replace(until=0).name

    def expired_before(self, now: float) -> float:
        """The chains that were computed before this time are past the limit."""
        return min(now - self.seconds, self.until)
