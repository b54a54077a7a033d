"""The remote tier's answers to `kvtier store` and `kvtier purge`, which run with no engine."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from .._board.board import Board
from .._config.sizes import format_size
from .._config.words import local_time, plural
from .._contract import stored
from .._runtime.runtime import Runtime
from . import names
from .blocking import map_on_threads
from .bucket import BucketError
from .offline import OfflineBucket, StoredPart
from .removal import erase_folder

_VERIFY_THREADS = 8


class StoredObjects(stored.StoredData):
    """The objects in the buckets at a command's URLs."""

    list_key = "remote"
    verify_key = "remote"

    def __init__(self, urls: Sequence[str], key_files: Sequence[Path]) -> None:
        self._urls = urls
        self._buckets = [OfflineBucket(url, key_files) for url in urls]

    @property
    def addresses(self) -> Sequence[str]:
        """Each URL as it was given, and as an engine's settings would have it."""
        return [*self._urls, *(bucket.url for bucket in self._buckets)]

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
        verdicts = map_on_threads("verify", _VERIFY_THREADS, StoredPart.is_intact, readable)
        for part, is_intact in zip(readable, verdicts, strict=True):
            advance(part.entry.size)
            if not is_intact:
                damaged.append(part.entry.path)
        yield _verified(fingerprint, len(parts), damaged, len(parts) - len(readable))

    def require_removable(self, fingerprint: str) -> None:
        """An engine holds nothing in a bucket: an object that has gone is a miss."""

    def remove(self, fingerprint: str) -> None:
        for owner in {part.owner for part in self._parts.get(fingerprint, ())}:
            erase_folder(owner.bucket, fingerprint)

    def trim(self, size: int | None) -> stored.Trimmed:
        (bucket,) = self._buckets
        done = bucket.collect(size)
        advice = None
        if size is not None:
            advice = "It keeps that size until an engine starts with a larger remote_size."
        return stored.Trimmed(done.objects, done.freed, done.left, advice)

    def require_data(self, address: str) -> None:
        for url, bucket in zip(self._urls, self._buckets, strict=True):
            if address == url:
                bucket.require_data()

    def boards(self, runtime: Runtime) -> list[Board]:
        by_url = {bucket.url: bucket for bucket in self._buckets}
        return [bucket.board(runtime) for bucket in by_url.values()]

    @cached_property
    def _parts(self) -> dict[str, list[StoredPart]]:
        """Every part in every bucket, by fingerprint."""
        found: dict[str, list[StoredPart]] = {}
        for bucket in self._buckets:
            try:
                for part in bucket.parts():
                    found.setdefault(part.fingerprint, []).append(part)
            except BucketError as error:
                raise ValueError(f"{bucket.url}: {error}") from None
        return found


def _size_of(parts: Sequence[StoredPart]) -> int:
    return sum(part.entry.size for part in parts)


def _describe(fingerprint: str, parts: Sequence[StoredPart]) -> stored.Listed:
    """One fingerprint's entry in `kvtier store list`."""
    header = next((part.header() for part in parts if part.key), None)
    model = header.model if header else None
    urls = sorted({part.owner.url for part in parts})
    keys = sorted({part.key_name for part in parts})
    size = _size_of(parts)
    last_written = max(part.entry.written for part in parts)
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
    """The verdict on `count` objects, of which `locked` have a key that was not given."""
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
