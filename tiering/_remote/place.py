"""The bucket as a `Place`, for an engine or for a command."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from .._board import notes
from .._board.place import BOARD_FOLDER, LONGEST_NOTE, Place
from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt
from . import names
from .bucket import Bucket
from .collection import first_release
from .collection.archive import read_catalog_if_possible
from .collection.discarding import discard
from .collection.expiry import expired_parts, remove_expired
from .errors import BucketError
from .names import Key
from .removal import has_objects, key_folders, remove_unfinished, tenants_parts
from .retention import try_retention

_UNIT = "object"


class BucketPlace(Place):
    def __init__(self, url: str, bucket: Bucket, keys: Iterable[Key]) -> None:
        self._url = url
        self._bucket = bucket
        # Objects that were written without a key can always be told apart.
        self._keys = {key.name: key for key in (Key(), *keys)}

    def read(self, path: str) -> bytes | None:
        content = self._bucket.read(f"{BOARD_FOLDER}/{path}", 0, LONGEST_NOTE)
        return None if content is None else bytes(content)

    def write(self, path: str, content: bytes) -> None:
        self._bucket.write(f"{BOARD_FOLDER}/{path}", content)

    def names(self, folder: str, after: str) -> Iterable[str]:
        path = f"{BOARD_FOLDER}/{folder}"
        entries = self._bucket.list(path, f"{path}/{after}" if after else "")
        return (names.last_name(entry.path) for entry in entries)

    def remove(self, paths: Sequence[str]) -> None:
        self._bucket.delete([f"{BOARD_FOLDER}/{path}" for path in paths])

    def erase(self, erasure: Erasure, confirmed: Collection[str]) -> Iterator[Receipt]:
        if not erasure.is_purge:
            catalog = read_catalog_if_possible(self._bucket)
            count = remove_expired(
                self._bucket, catalog.lines_for, erasure.fingerprint, erasure.before
            )
            yield Receipt(self._url, count, _UNIT, None)
            return
        count = 0
        folders = key_folders(self._bucket)
        for folder, paths in self._parts_of(erasure.tenants, folders):
            discard(self._bucket, paths)
            remove_unfinished(self._bucket, folder, before=math.inf)
            count += len(paths)
        yield Receipt(self._url, count, _UNIT, None)
        yield from self._out_of_reach(folders)
        yield from self._kept_by_the_server()

    def count(self, erasure: Erasure) -> Iterator[Receipt]:
        if not erasure.is_purge:
            catalog = read_catalog_if_possible(self._bucket)
            batches = expired_parts(
                self._bucket, catalog.lines_for, erasure.fingerprint, erasure.before
            )
            yield Receipt(self._url, sum(len(batch.expired) for batch in batches), _UNIT, None)
            return
        folders = key_folders(self._bucket)
        count = sum(len(paths) for _, paths in self._parts_of(erasure.tenants, folders))
        yield Receipt(self._url, count, _UNIT, None)
        yield from self._out_of_reach(folders)

    def key_names_in_use(self) -> set[str]:
        """The names of the keys that the bucket's objects, or its running writers, have."""
        in_folders = map(names.last_name, key_folders(self._bucket))
        of_members = map(notes.key_of_member, self.names(notes.MEMBERS, ""))
        return {*in_folders, *filter(None, of_members)}

    def _parts_of(
        self, tenants: Collection[int], folders: Iterable[str]
    ) -> Iterator[tuple[str, list[str]]]:
        for folder in folders:
            if key := self._keys.get(names.last_name(folder)):
                yield from tenants_parts(self._bucket, folder, key, tenants)

    def _out_of_reach(self, folders: Iterable[str]) -> Iterator[Receipt]:
        """A receipt for each part of the fleet that a purge from here cannot answer for."""
        for folder in folders:
            if names.last_name(folder) not in self._keys and has_objects(self._bucket, folder):
                problem = "it has another key: give `kvtier purge` the URL and each --key-file"
                yield Receipt(f"{self._url} ({folder})", 0, _UNIT, problem, is_permanent=True)
        if first_release.has_active_writers(self._bucket):
            problem = "an engine of kvtier 0.1.0 has lately written there, and obeys no board"
            yield Receipt(self._url, 0, _UNIT, problem)

    def _kept_by_the_server(self) -> Iterator[Receipt]:
        try:
            retention = try_retention(self._url, self._bucket)
        except BucketError as error:
            problem = f"it cannot be told whether it keeps deleted objects: {error}"
            yield Receipt(self._url, 0, _UNIT, problem)
            return
        if retention.is_certain:
            yield Receipt(self._url, 0, _UNIT, retention.warning, is_permanent=True)
        elif retention.warning:
            yield Receipt(self._url, 0, _UNIT, None, advice=retention.warning)
