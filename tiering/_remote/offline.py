"""One bucket as a command reaches it, with no engine."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._board import place
from .._board.board import Board
from .._board.notes import BoardKey
from .._runtime.runtime import Runtime
from . import names
from .bucket import FOLDER, Bucket, BucketEntry, local_folder
from .errors import BucketError
from .format import HEADER_BYTES, RECORD_EXTRA, Codec, ObjectHeader, record_start
from .names import Key
from .place import BucketPlace
from .settings import parse_url

_REQUEST_SECONDS = 30.0
_RETRIES = 3


class OfflineBucket:
    """The bucket at a URL, with the keys that were given. It raises `ValueError` or `OSError`."""

    def __init__(self, url: str, key_files: Sequence[Path]) -> None:
        try:
            self.url = parse_url(url)
        except ValueError as error:
            raise ValueError(f"that is no remote_url: {error}") from None
        # Objects that were written without a key can always be read.
        keys = [Key(), *(Key.read(file, "--key-file") for file in key_files)]
        self._keys = {key.name: key for key in keys}
        root = local_folder(self.url)
        if root and not (root / FOLDER).is_dir():
            raise ValueError(f"{self.url} has no {FOLDER} folder: give an engine's remote_url")
        self.bucket = Bucket(self.url, _REQUEST_SECONDS, _RETRIES)

    def parts(self, fingerprint: str = "") -> Iterator["StoredPart"]:
        """The objects of one fingerprint, or of all."""
        try:
            for entry in self.bucket.list(fingerprint):
                if name := names.PATH.fullmatch(entry.path):
                    key = self._keys.get(name["key"])
                    yield StoredPart(self, entry, name["fingerprint"], name["key"], key)
        except BucketError as error:
            raise ValueError(f"{self.url}: {error}") from None

    def require_data(self) -> None:
        """Raise `ValueError` if the bucket has nothing of kvtier's.

        A bucket that does not answer passes, since a purge then reports it as not reached.
        """
        with contextlib.suppress(BucketError):
            if not self.bucket.folders():
                raise ValueError(f"{self.url} has no kvtier data: give an engine's remote_url")

    def board(self, runtime: Runtime) -> Board:
        bucket = BucketPlace(self.url, self.bucket, self._keys.values())
        keys = [key for key in self._keys.values() if key.secret]
        # A purge posts a note for each of the board's keys. With the empty key, the note's name is
        # a plain hash, against which anyone who can list the bucket could test guesses at the salt.
        # So that key is added only if some object or writer is unencrypted, or if neither the
        # bucket nor the caller has any key.
        with contextlib.suppress(BucketError):
            in_use = bucket.key_names_in_use()
            if names.NO_KEY in in_use or not (in_use or keys):
                keys.append(Key())
        board_keys = [BoardKey(key.name, key.secret) for key in keys]
        return Board(self.url, place.connect(bucket, runtime), board_keys)


class StoredPart(NamedTuple):
    """One rank's part of a piece. To the bucket, and in a command's output, it is an object."""

    owner: OfflineBucket
    entry: BucketEntry
    fingerprint: str
    key_name: str
    key: Key | None  # None if the command was not given it.

    def header(self) -> ObjectHeader | None:
        """The part's header, or None if it is damaged or gone. The key must be known."""
        raw = self.owner.bucket.read(self.entry.path, 0, HEADER_BYTES)
        return self._codec().header(raw) if raw else None

    def is_intact(self) -> bool:
        """Check every record, for which the key must be known. A part that has gone passes."""
        raw = self.owner.bucket.read(self.entry.path, 0, max(self.entry.size, 1))
        if raw is None:
            return True
        codec = self._codec()
        header = codec.header(raw)
        if not header or len(raw) != record_start(header.blocks, header.block_bytes):
            return False
        block = np.empty(header.block_bytes, np.uint8)
        for number in range(header.blocks):
            start = record_start(number, header.block_bytes)
            record = raw[start : start + header.block_bytes + RECORD_EXTRA]
            if codec.open(number, record, block) is None:
                return False
        return True

    def _codec(self) -> Codec:
        assert self.key is not None
        return Codec(self.key, self.entry.path)
