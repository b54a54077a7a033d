"""The objects in remote tiers, for the commands that run with no engine."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._config.sizes import format_size
from .._config.words import local_time, plural
from .._contract import stored
from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt
from . import collector, names, sizes
from .bucket import FOLDER, Bucket, BucketError, Listed, local_folder
from .format import HEADER_BYTES, RECORD_EXTRA, Codec, Header, record_start
from .names import Key
from .settings import parse_url

_SECONDS = 30.0
_THREADS = 8
_ANY_SIZE = 1 << 62


class Remote:
    """The bucket at a URL. Its methods raise `ValueError` or `OSError`."""

    def __init__(self, url: str, key_files: Sequence[Path] | None = None) -> None:
        try:
            self.url = parse_url(url)
        except ValueError as error:
            raise ValueError(f"that is no remote_url: {error}") from None
        keys = (Key.read(file, "--key-file") for file in (None, *(key_files or ())))
        self.keys = {key.name: key for key in keys}
        if (root := local_folder(self.url)) and not (root / FOLDER).is_dir():
            raise ValueError(f"{self.url} has no {FOLDER} folder: give an engine's remote_url")
        self.bucket = Bucket(self.url, _SECONDS)

    def parts(self) -> dict[str, list["Part"]]:
        found: dict[str, list[Part]] = {}
        for listed in self.bucket.list():
            if path := names.PATH.fullmatch(listed.path):
                part = Part(self, listed, path["stem"], self.keys.get(path["key"]), path["key"])
                found.setdefault(path["fingerprint"], []).append(part)
        return found

    def collect(self, size: int | None) -> collector.Collected:
        """A size that is given becomes the bucket's."""
        if size is not None:
            sizes.set_size(self.bucket, size)
        elif record := sizes.read_size(self.bucket):
            size = record.size
        elif collector.noted_size(self.bucket):
            size = collector.inferred_size(self.bucket)
        else:
            raise ValueError("no engine has noted its remote_size there: give --size")
        return collector.collect(self.bucket, size, time.time())

    def erase(self, erasure: Erasure) -> Iterator[Receipt]:
        if erasure.tenant is None:
            # With no size to keep to, a collection removes only what has expired.
            expiry = collector.Expiry(before=erasure.before)
            collected = collector.collect(self.bucket, _ANY_SIZE, time.time(), expiry)
            yield Receipt(self.url, collected.objects, "object", None)
            return
        erased = collector.erase_tenant(self.bucket, self.keys.values(), erasure.tenant)
        yield Receipt(self.url, erased.objects, "object", None)
        for folder in erased.locked:
            problem = "it has another key: give its --key-file"
            yield Receipt(f"{self.url} ({folder})", 0, "object", problem)


class Part(NamedTuple):
    """One object in a bucket's own terms: a rank's part of a piece."""

    remote: Remote
    listed: Listed
    stem: str
    key: Key | None
    key_name: str

    def header(self) -> Header | None:
        raw = self.key and self.remote.bucket.read(self.listed.path, 0, HEADER_BYTES)
        return Codec(self.key, self.listed.path).header(raw) if self.key and raw else None

    def is_intact(self) -> bool:
        """One that has been removed since the listing counts as intact."""
        assert self.key is not None
        path = self.listed.path
        codec = Codec(self.key, self.listed.path)
        if (raw := self.remote.bucket.read(path, 0, max(self.listed.size, 1))) is None:
            return True
        header = codec.header(raw)
        if not header or len(raw) != record_start(header.blocks, header.block_bytes):
            return False
        block = np.empty(header.block_bytes, np.uint8)
        length = header.block_bytes + RECORD_EXTRA
        starts = enumerate(range(HEADER_BYTES, len(raw), length))
        return all(codec.open(n, raw[at : at + length], block) is not None for n, at in starts)


class StoredObjects(stored.StoredData):
    list_key = "remote"
    verify_key = "remote"

    def __init__(self, urls: Sequence[str], key_files: Sequence[Path]) -> None:
        self._urls = urls
        self._remotes = [Remote(url, key_files) for url in urls]

    @property
    def addresses(self) -> Sequence[str]:
        return [*self._urls, *(remote.url for remote in self._remotes)]

    def sizes(self) -> dict[str, int]:
        return {name: _size_of(parts) for name, parts in self._parts.items()}

    def listing(self) -> list[stored.Listed]:
        listed = [_describe(name, parts) for name, parts in self._parts.items()]
        return sorted(listed, key=lambda each: -each.fields["last_written"])

    def verify(self, fingerprint: str, advance: Callable[[int], None]) -> Iterator[stored.Verified]:
        parts = self._parts.get(fingerprint)
        if not parts:
            return
        readable = [part for part in parts if part.key]
        damaged = []
        with ThreadPoolExecutor(_THREADS) as threads:
            verdicts = threads.map(Part.is_intact, readable)
            for part, is_intact in zip(readable, verdicts, strict=True):
                advance(part.listed.size)
                if not is_intact:
                    damaged.append(part.listed.path)
        yield _verified(fingerprint, len(parts), damaged, len(parts) - len(readable))

    def require_removable(self, fingerprint: str) -> None:
        """An engine holds nothing in a bucket: an object that has gone is a miss."""

    def remove(self, fingerprint: str) -> None:
        for remote in {part.remote for part in self._parts.get(fingerprint, ())}:
            collector.erase(remote.bucket, fingerprint)

    def trim(self, size: int | None) -> stored.Trimmed:
        (remote,) = self._remotes
        done = remote.collect(size)
        advice = None
        if size is not None:
            advice = "It keeps that size until an engine starts with a larger remote_size."
        return stored.Trimmed(done.objects, done.freed, done.left, advice)

    def erase(self, erasure: Erasure, finished: Collection[str]) -> Iterator[Receipt]:
        for remote in self._remotes:
            try:
                yield from remote.erase(erasure)
            except OSError as error:
                yield Receipt(remote.url, 0, "object", str(error))

    @cached_property
    def _parts(self) -> dict[str, list[Part]]:
        """Every part in every bucket, by fingerprint."""
        found: dict[str, list[Part]] = {}
        for remote in self._remotes:
            try:
                for fingerprint, parts in remote.parts().items():
                    found.setdefault(fingerprint, []).extend(parts)
            except BucketError as error:
                raise ValueError(f"{remote.url}: {error}") from None
        return found


def _size_of(parts: Sequence[Part]) -> int:
    return sum(part.listed.size for part in parts)


def _describe(fingerprint: str, parts: Sequence[Part]) -> stored.Listed:
    header = next((part.header() for part in parts if part.key), None)
    model = header.model if header else None
    urls = sorted({part.remote.url for part in parts})
    keys = sorted({part.key_name for part in parts})
    size = _size_of(parts)
    last_written = max(part.listed.written for part in parts)
    fields: dict[str, Any] = {
        "fingerprint": fingerprint,
        "model": model,
        "urls": urls,
        "keys": keys,
        "objects": len(parts),
        "bytes": size,
        "last_written": last_written,
    }
    shown_keys = ("no key" if name == names.NO_KEY else f"key {name}" for name in keys)
    lines = [
        f"{fingerprint}  {model or '(unknown model)'}",
        f"  {plural(len(parts), 'object')}, {format_size(size)} in {', '.join(urls)},"
        f" {', '.join(shown_keys)}, written {local_time(last_written)}",
    ]
    return stored.Listed(fingerprint, size, lines, fields)


def _verified(fingerprint: str, count: int, damaged: list[str], locked: int) -> stored.Verified:
    """`locked` is the number of objects whose key was not given."""
    objects = plural(count, "object")
    problems = []
    if damaged:
        problems.append(f"DAMAGED: {len(damaged):,} of {objects}")
    if locked:
        problems.append(f"not verified: {locked:,} of {objects} need their --key-file")
    verdict = "; ".join(problems) if problems else f"{objects}, all intact"
    fields = {
        "fingerprint": fingerprint,
        "ok": not problems,
        "objects": count,
        "damaged": damaged,
        "not_verified": locked,
    }
    return stored.Verified(not problems, f"{fingerprint}, remote: {verdict}", fields)
