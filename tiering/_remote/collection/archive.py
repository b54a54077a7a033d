"""Keeps the catalog in the bucket, so that the next collector goes on where the last one stopped.

A *snapshot* is a whole catalog: some files of rows, and a *head* that is written after them. The
*journal* has a file for the changes of each later turn. A snapshot replaces all earlier files.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec
import numpy as np

from ..._runtime.side_by_side import map_on_threads
from ..bucket import Bucket
from ..errors import BucketError
from .catalog import ROW, SHARDS, Catalog, Rows, Surveys
from .changes import Changes, merged
from .encoding import read_file, write_file

_FOLDER = "catalog"
_PATH = re.compile(_FOLDER + r"/(?P<number>\d{12})-[0-9a-f]{16}\.(changes|head|rows\d+)")
_FILE_BYTES = 8 << 20
_MOST_ENTRIES = 128
_LEAST_JOURNAL_BYTES = 2048
_READ_THREADS = 8


class _Head(msgspec.Struct, array_like=True):
    files: int  # How many files of rows there are.
    folders: list[str]
    surveys: Surveys
    reported_bytes: int
    journal: list[str]  # The files whose changes the rows have already.


class Archive:
    """A catalog and its files. Its methods block, and raise `BucketError`."""

    def __init__(self, bucket: Bucket) -> None:
        self.catalog = Catalog()
        self._bucket = bucket
        self._files: dict[str, int] = {}  # The size of each, by its path.
        self._head = ""  # The path of the snapshot that the catalog started from.
        self._applied = set[str]()  # The journal's files whose changes the catalog has.

    @property
    def size(self) -> int:
        return sum(self._files.values())

    @property
    def has_long_journal(self) -> bool:
        journal = [size for path, size in self._files.items() if path.endswith(".changes")]
        most_bytes = max(self.catalog.row_bytes, _LEAST_JOURNAL_BYTES)
        return len(journal) >= _MOST_ENTRIES or sum(journal) > most_bytes

    def catch_up(self) -> None:
        """Take in what other collectors have written. It may replace `catalog`."""
        listed = sorted(self._bucket.list(_FOLDER))
        self._files = {entry.path: entry.size for entry in listed if _PATH.fullmatch(entry.path)}
        head = max((path for path in self._files if path.endswith(".head")), default="")
        if head != self._head:
            self._load(head)
        new = [p for p in self._files if p.endswith(".changes") and p not in self._applied]
        read = partial(read_file, self._bucket, kind=list[Changes])
        entries = map_on_threads("catalog", _READ_THREADS, read, new)
        for path, entry in zip(new, entries, strict=True):
            if entry is None:
                self.catalog.surveys.is_wanted = True
            for changes in entry or ():
                self.catalog.apply(changes)
            self._applied.add(path)

    def append(self, author: str, applied: Sequence[Changes]) -> None:
        """Write changes that have already been applied to the catalog as a file of the journal."""
        if entry := list(merged(applied)):
            path = f"{self._next_name(author)}.changes"
            self._files[path] = write_file(self._bucket, path, entry)
            self._applied.add(path)

    def save(self, author: str) -> None:
        """Write a snapshot, and delete the files that it replaces."""
        catalog = self.catalog
        name = self._next_name(author)
        written = {}
        for number, shards in enumerate(_in_files(catalog)):
            path = f"{name}.rows{number}"
            written[path] = write_file(self._bucket, path, shards)
        journal = sorted(self._applied.intersection(self._files))
        head = _Head(
            len(written), catalog.folders, catalog.surveys, catalog.reported_bytes, journal
        )
        written[f"{name}.head"] = write_file(self._bucket, f"{name}.head", head)
        self._head = f"{name}.head"
        self._applied = set(journal)
        self._bucket.delete(list(self._files))
        self._files = written

    def _load(self, path: str) -> None:
        """Start again from this snapshot. If it is not whole, the catalog is empty."""
        self.catalog = Catalog()  # The old one must not take up memory beside the new one.
        self._head = ""
        self._applied = set()
        head = read_file(self._bucket, path, _Head) if path else None
        shards = self._read_shards(path.removesuffix(".head"), head.files) if head else []
        if head and len(shards) == SHARDS:
            self.catalog = Catalog(shards, head.folders, head.surveys, head.reported_bytes)
            self._applied = set(head.journal)
        self._head = path

    def _read_shards(self, name: str, files: int) -> list[Rows]:
        """A damaged file's shards are left out."""
        shards = []
        for number in range(files):
            contents = read_file(self._bucket, f"{name}.rows{number}", list[bytearray]) or ()
            shards += [
                np.frombuffer(each, ROW) for each in contents if not len(each) % ROW.itemsize
            ]
        return shards

    def _next_name(self, author: str) -> str:
        names = filter(None, map(_PATH.fullmatch, self._files))
        number = max((int(name["number"]) for name in names), default=0) + 1
        return f"{_FOLDER}/{number:012d}-{author}"


def read_catalog_if_possible(bucket: Bucket) -> Catalog:
    """As much of the catalog as can be read, which may be nothing.

    It is for sweeps, which read an object's header if the catalog lacks the object.
    """
    archive = Archive(bucket)
    with contextlib.suppress(BucketError):
        archive.catch_up()
    return archive.catalog


def _in_files(catalog: Catalog) -> Iterator[list[bytes]]:
    """The shards' bytes, a few at a time."""
    shards: list[bytes] = []
    for shard in catalog.shards:
        if sum(map(len, shards)) >= _FILE_BYTES:
            yield shards
            shards = []
        shards.append(shard.tobytes())
    yield shards
