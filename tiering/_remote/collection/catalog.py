"""`Catalog`: a row for each object of a bucket, in the collector's memory. It does no I/O.

A bucket can have millions of objects, so the rows are numpy's. They are divided among *shards* by
their digests, so that no change needs a second copy of them all.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from enum import IntEnum

import msgspec
import numpy as np
import numpy.typing as npt

from .changes import LINE, Changes, Digests, Lines, StoredObject, digest

_NAME_FIELDS = [
    ("folder", "<u4"),  # The index of FINGERPRINT/KEY in `Catalog.folders`.
    ("tenant", "V8"),
    # Twice the token at which the object ends, plus 1 for a checkpoint. So a checkpoint is deeper
    # than the span that ends at the same token, which it needs.
    ("depth", "<u4"),
    ("name", "V16"),
]
ROW = np.dtype(
    [
        *LINE.descr,
        *_NAME_FIELDS,
        ("pieces", "<u2"),
        ("ranks", "<u2"),  # 0 if only times are known of the object.
        ("size", "<u8"),
        ("sign", "u1"),
    ]
)
Rows = npt.NDArray[np.void]
_ROW_BYTES = np.dtype((np.void, ROW.itemsize))  # numpy moves these far quicker than fields.
_SHARD_BITS = 6
SHARDS = 1 << _SHARD_BITS
_KINDS = ("span", "checkpoint")
_NEVER_EVICTED = np.iinfo(np.uint64).max


class _Sign(IntEnum):
    """What has shown that the object exists, since the latest survey began."""

    NONE = 0
    LISTING = 1
    REPORT = 2


class Surveys(msgspec.Struct, array_like=True):
    """How far the surveys have come. Times are 0 if there has been none."""

    last_began: float = 0.0  # Of the last one that has ended.
    last_ended: float = 0.0
    running_since: float = 0.0
    position: str = ""  # The running one has listed every path up to this.
    is_wanted: bool = False  # Changes have been lost since the latest one began.


@dataclasses.dataclass(eq=False)
class Catalog:
    """One thread changes it. Another may call `lines_for`. Each shard is sorted by digest."""

    shards: list[Rows] = dataclasses.field(default_factory=lambda: [np.zeros(0, ROW)] * SHARDS)
    folders: list[str] = dataclasses.field(default_factory=list)
    surveys: Surveys = dataclasses.field(default_factory=Surveys)
    reported_bytes: int = 0  # The total size of all the writes that have been reported.

    @property
    def row_bytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    @property
    def held(self) -> int:
        return sum(int(shard["size"].sum()) for shard in self.shards)

    @property
    def is_whole(self) -> bool:
        """Whether a survey has ever ended. Until then, any number of objects may be lacking."""
        return self.surveys.last_ended > 0

    def apply(self, changes: Changes) -> None:
        self.reported_bytes += sum(each.size for each in changes.written)
        for shard, at, new in self._rows_for(self._as_rows(changes.written)):
            _take_names(shard, at, new)
            shard["size"][at] = new["size"]
            shard["sign"][at] = _Sign.REPORT
        self.note_times(np.frombuffer(changes.times, LINE))
        removed = np.frombuffer(changes.removed, "<u8")
        for number, chosen in _by_shard(removed):
            self._keep(number, ~np.isin(self.shards[number]["digest"], removed[chosen]))

    def note_times(self, lines: Lines) -> None:
        """Times are kept also for an object that is not known yet, as its report may be late."""
        for shard, at, new in self._rows_for(lines):
            np.maximum.at(shard["used"], at, new["used"])
            has_born = new["born"] > 0
            for field in ("written", "born"):
                shard[field][at[has_born]] = new[field][has_born]

    def lines_for(self, digests: Digests) -> Lines:
        """The times of each of these objects, or zeros."""
        lines = np.zeros(len(digests), LINE)
        for number, chosen in _by_shard(digests):
            shard = self.shards[number]
            if len(shard):
                # A digest past the last one wraps round to the first row, which does not match.
                rows = shard[np.searchsorted(shard["digest"], digests[chosen]) % len(shard)]
                is_known = rows["digest"] == digests[chosen]
                lines[chosen[is_known]] = rows[list(LINE.names or ())][is_known]
        return lines

    def begin_survey(self, now: float) -> None:
        for shard in self.shards:
            shard["sign"] = _Sign.NONE
        self.surveys.running_since = now
        self.surveys.position = ""
        self.surveys.is_wanted = False

    def add_listed(self, objects: Sequence[StoredObject], written: Sequence[int]) -> None:
        """Take in a slice of a survey. Another slice may have more parts of the same object."""
        rows = self._as_rows(objects)
        rows["used"] = written
        for shard, at, new in self._rows_for(rows):
            _take_names(shard, at, new)
            old = shard[at]
            # The sizes of an object's parts add up from 0 in each survey. But a size that has been
            # reported since the survey began is that of the whole object, and is kept.
            known = np.where(old["sign"] == _Sign.NONE, 0, old["size"])
            shard["size"][at] = known + np.where(old["sign"] == _Sign.REPORT, 0, new["size"])
            shard["sign"][at] = np.maximum(old["sign"], _Sign.LISTING)
            # The time of the write stands in for the last use only if none is known. A chain's end
            # is written after its start, and must not look more recently used.
            shard["used"][at] = np.where(old["used"], old["used"], new["used"])

    def end_survey(self, now: float) -> None:
        """Forget the objects that the survey has not found, and no writer has reported since."""
        for number, shard in enumerate(self.shards):
            self._keep(number, shard["sign"] != _Sign.NONE)
        self.surveys = Surveys(self.surveys.running_since, now, is_wanted=self.surveys.is_wanted)

    def longest_unused(self, most: int) -> Rows:
        """Up to this many objects, in the order in which they are to be evicted."""
        keys = np.concatenate([_eviction_keys(shard) for shard in self.shards])
        most = min(most, int(np.count_nonzero(keys != _NEVER_EVICTED)))
        if not most:
            return np.zeros(0, ROW)
        keys.partition(most - 1)
        last = keys[most - 1]
        rows: Rows = np.concatenate(
            [shard[_eviction_keys(shard) <= last][:most] for shard in self.shards]
        )
        return rows[np.argsort(_eviction_keys(rows), kind="stable")[:most]]

    def paths_of(self, rows: Rows) -> list[str]:
        """The path of each part of these objects."""
        paths = []
        fields = ["folder", "tenant", "depth", "name", "pieces", "ranks"]
        for folder, tenant, depth, name, pieces, ranks in rows[fields].tolist():
            end, kind = divmod(depth, 2)
            stem = f"{self.folders[folder]}/{tenant.hex()}/{end}-{_KINDS[kind]}-{name.hex()}"
            paths += [f"{stem}.{piece}.{rank}" for piece in range(pieces) for rank in range(ranks)]
        return paths

    def _as_rows(self, objects: Sequence[StoredObject]) -> Rows:
        index_of = {folder: index for index, folder in enumerate(self.folders)}
        rows = []
        for stem, pieces, ranks, size in objects:
            folder, tenant, last = stem.rsplit("/", 2)
            end, kind, name = last.split("-")
            index = index_of.setdefault(folder, len(index_of))
            depth = 2 * int(end) + _KINDS.index(kind)
            named = index, bytes.fromhex(tenant), depth, bytes.fromhex(name)
            rows.append((digest(stem), 0, 0, 0, *named, pieces, ranks, size, _Sign.NONE))
        self.folders = list(index_of)
        return np.array(rows, ROW)

    def _rows_for(self, given: Rows) -> Iterator[tuple[Rows, npt.NDArray[np.intp], Rows]]:
        """For each shard: the shard, its indices for some of the given rows, and those rows.

        An empty row is added for each digest that is new.
        """
        for number, chosen in _by_shard(given["digest"]):
            some = given[chosen]
            shard = self.shards[number]
            lacking = np.setdiff1d(some["digest"], _present(shard["digest"], some["digest"]))
            if len(lacking):
                new = np.zeros(len(lacking), ROW)
                new["digest"] = lacking
                new["sign"] = _Sign.LISTING
                at = np.searchsorted(shard["digest"], lacking)
                shard = np.insert(shard.view(_ROW_BYTES), at, new.view(_ROW_BYTES)).view(ROW)
                self.shards[number] = shard
            yield shard, np.searchsorted(shard["digest"], some["digest"]), some

    def _keep(self, number: int, is_kept: npt.NDArray[np.bool_]) -> None:
        self.shards[number] = self.shards[number].view(_ROW_BYTES)[is_kept].view(ROW)


def _by_shard(digests: Digests) -> Iterator[tuple[int, npt.NDArray[np.intp]]]:
    """Each shard's number, and the indices of those digests that belong to it."""
    numbers = digests >> np.uint64(64 - _SHARD_BITS)
    for number in np.unique(numbers).tolist():
        yield number, np.flatnonzero(numbers == number)


def _present(in_order: Digests, wanted: Digests) -> Digests:
    """The entry of `in_order` at the sorted position of each wanted digest.

    The result has every wanted digest that `in_order` has, and may have others too.
    """
    return (
        in_order[np.searchsorted(in_order, wanted) % len(in_order)] if len(in_order) else in_order
    )


def _take_names(shard: Rows, at: npt.NDArray[np.intp], new: Rows) -> None:
    for field, _ in _NAME_FIELDS:
        shard[field][at] = new[field]
    for field in ("pieces", "ranks"):
        shard[field][at] = np.maximum(shard[field][at], new[field])


def _eviction_keys(rows: Rows) -> npt.NDArray[np.uint64]:
    """A number for each row. The lowest is evicted first.

    Rows sort by their last use, and then with the deepest first. A chain is used as a whole, so its
    end goes before its start. A row that has only times is never evicted.
    """
    keys = rows["used"].astype(np.uint64) << np.uint64(32) | ~rows["depth"]
    return np.where(rows["ranks"] > 0, keys, np.uint64(_NEVER_EVICTED))
