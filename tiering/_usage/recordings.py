"""Holds finished requests for `kvtier record`, until it fetches them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

# A recording ends this long after its last fetch, so a command that is killed leaves nothing.
LEASE_SECONDS = 30.0
_MOST_RECORDINGS = 4
_MOST_BYTES = 16 << 20  # For each recording, between two fetches.
_RECORD_BYTES = 200  # Besides its hashes.


class Record(NamedTuple):
    """One request. `kvtier record` hashes its blocks' hashes and its tenant again, with a key."""

    arrived: float
    seconds: float  # From its start to its end.
    prompt_tokens: int
    output_tokens: int
    finish_reason: str
    ending: int  # See `Answer`.
    tenant: int
    # 8 bytes for each full block of the prompt, and of the answer as far as it has KV.
    hashes: bytes


class Fetched(NamedTuple):
    block_size: int
    records: list[Record]
    dropped: int
    # This fetch began the recording. On any but a command's first fetch, that means that the
    # recording had expired, and requests may be missing.
    is_first: bool


@dataclass(slots=True)
class _Recording:
    ends_at: float = 0.0
    records: list[Record] = field(default_factory=list)
    size: int = 0
    dropped: int = 0


class Recordings:
    """The recordings under way, by the names that their commands chose. The lock guards it."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._by_name: dict[str, _Recording] = {}

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def fetch(self, name: str, now: float, is_last: bool) -> Fetched:
        """Begin or go on with a recording, and take what it has. Raises `ValueError`."""
        self._expire(now)
        recording = self._by_name.pop(name, None)
        if len(self._by_name) >= _MOST_RECORDINGS:
            raise ValueError(f"{_MOST_RECORDINGS} other recordings are under way")
        if not is_last:
            self._by_name[name] = _Recording(now + LEASE_SECONDS)
        if not recording:
            return Fetched(self._block_size, [], 0, is_first=True)
        return Fetched(self._block_size, recording.records, recording.dropped, is_first=False)

    def add(self, record: Record, now: float) -> None:
        self._expire(now)
        for recording in self._by_name.values():
            recording.size += _RECORD_BYTES + len(record.hashes)
            if recording.size > _MOST_BYTES:
                recording.dropped += 1
            else:
                recording.records.append(record)

    def forget(self, tenants: Collection[int]) -> None:
        for recording in self._by_name.values():
            recording.records = [each for each in recording.records if each.tenant not in tenants]

    def _expire(self, now: float) -> None:
        self._by_name = {name: each for name, each in self._by_name.items() if each.ends_at > now}
