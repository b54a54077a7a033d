"""The remote tier's answers to `kvtier store` and `kvtier purge`, which run with no engine."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from .._board.board import Board
from .._config.sizes import format_size
from .._config.words import local_time, plural
from .._contract import stored
from .._runtime.runtime import Runtime
from .._runtime.side_by_side import map_on_threads
from . import names
from .collection.by_hand import collect
from .collection.discarding import discard_folder
from .offline import OfflineBucket, StoredPart

_VERIFY_THREADS = 8
_MOST_NAMED = 1000  # Of the damaged objects.


@dataclass(slots=True)
class _Totals:
    """One fingerprint's parts. A bucket can have too many to keep each."""

    parts: int = 0
    size: int = 0
    last_written: float = 0.0
    urls: set[str] = field(default_factory=set)
    key_names: set[str] = field(default_factory=set)
    readable: StoredPart | None = None  # Any one whose key is known.

    def add(self, part: StoredPart) -> None:
        self.parts += 1
        self.size += part.entry.size
        self.last_written = max(self.last_written, part.entry.written)
        self.urls.add(part.owner.url)
        self.key_names.add(part.key_name)
        if part.key and not self.readable:
            self.readable = part


@dataclass(slots=True)
class _Findings:
    """What a check of one fingerprint's parts has found."""

    parts: int = 0
    locked: int = 0  # Their key was not given.
    damaged: int = 0
    damaged_paths: list[str] = field(default_factory=list)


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

    @contextlib.contextmanager
    def watched(self, advance: Callable[[int], None]) -> Iterator[None]:
        with contextlib.ExitStack() as watching:
            for each in self._buckets:
                watching.enter_context(each.bucket.watched(advance))
            yield

    def sizes(self) -> dict[str, int]:
        return {name: totals.size for name, totals in self._totals.items()}

    def listing(self) -> list[stored.Listed]:
        listed = [_describe(name, totals) for name, totals in self._totals.items()]
        return sorted(listed, key=lambda each: -each.fields["last_written"])

    def verify(self, fingerprint: str, advance: Callable[[int], None]) -> Iterator[stored.Verified]:
        if fingerprint not in self._totals:
            return
        found = _Findings()
        parts = (part for bucket in self._buckets for part in bucket.parts(fingerprint))
        for part, is_intact in map_on_threads("verify", _VERIFY_THREADS, _check, parts):
            advance(part.entry.size)
            found.parts += 1
            if not part.key:
                found.locked += 1
            elif not is_intact:
                found.damaged += 1
                if found.damaged <= _MOST_NAMED:
                    found.damaged_paths.append(part.entry.path)
        yield _verified(fingerprint, found)

    def require_removable(self, fingerprint: str) -> None:
        """An engine holds nothing in a bucket: an object that has gone is a miss."""

    def remove(self, fingerprint: str) -> None:
        for each in self._buckets:
            discard_folder(each.bucket, fingerprint)

    def trim(self, size: int | None) -> stored.Trimmed:
        (only,) = self._buckets
        done = collect(only.bucket, size)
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
    def _totals(self) -> dict[str, _Totals]:
        """By fingerprint, over all the buckets."""
        found = defaultdict[str, _Totals](_Totals)
        for bucket in self._buckets:
            for part in bucket.parts():
                found[part.fingerprint].add(part)
        return dict(found)


def _check(part: StoredPart) -> tuple[StoredPart, bool]:
    return part, part.key is not None and part.is_intact()


def _describe(fingerprint: str, totals: _Totals) -> stored.Listed:
    """One fingerprint's entry in `kvtier store list`."""
    header = totals.readable.header() if totals.readable else None
    model = header.model if header else None
    urls = sorted(totals.urls)
    keys = sorted(totals.key_names)
    size = totals.size
    last_written = totals.last_written
    fields: dict[str, Any] = {
        "fingerprint": fingerprint,
        "model": model,
        "urls": urls,
        "keys": keys,
        "objects": totals.parts,
        "bytes": size,
        "last_written": last_written,
    }
    shown_keys = ("no key" if name == names.NO_KEY else f"key {name}" for name in keys)
    lines = [
        f"{fingerprint}  {model or '(unknown model)'}",
        f"  {plural(totals.parts, 'object')}, {format_size(size)} in {', '.join(urls)},"
        f" {', '.join(shown_keys)}, written {local_time(last_written)}",
    ]
    return stored.Listed(fingerprint, size, lines, fields)


def _verified(fingerprint: str, found: _Findings) -> stored.Verified:
    objects = plural(found.parts, "object")
    problems = []
    if found.damaged:
        problems.append(f"DAMAGED: {found.damaged:,} of {objects}")
    if found.locked:
        problems.append(f"not verified: {found.locked:,} of {objects} need their --key-file")
    verdict = "; ".join(problems) if problems else f"{objects}, all intact"
    fields = {
        "fingerprint": fingerprint,
        "ok": not problems,
        "objects": found.parts,
        "damaged": sorted(found.damaged_paths),
        "damaged_objects": found.damaged,
        "not_verified": found.locked,
    }
    return stored.Verified(not problems, f"{fingerprint}, remote: {verdict}", fields)
