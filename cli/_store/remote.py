"""Lists, verifies and removes the objects in a remote tier, by fingerprint."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...tiering._config.settings import parse_settings
from ...tiering._remote import collector, names, sizes
from ...tiering._remote.bucket import FOLDER, Bucket, BucketError, Listed, local_folder
from ...tiering._remote.format import HEADER_BYTES, RECORD_EXTRA, Codec, Header, record_start
from ...tiering._remote.names import Key

_SECONDS = 30.0
_THREADS = 8


class Remote:
    """The bucket at a URL. Its methods raise `ValueError` or `OSError`."""

    def __init__(self, url: str, key_files: Sequence[Path] | None = None) -> None:
        settings = {"remote_url": url, "remote_mode": "read-only", "allow_unencrypted": ["remote"]}
        self.url = parse_settings(settings).remote_url or ""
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

    def purge(self, tenant: int) -> collector.TenantErased:
        return collector.erase_tenant(self.bucket, self.keys.values(), tenant)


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


def split(places: Iterable[str]) -> tuple[list[Path], list[str]]:
    """A command's folders, and its URLs."""
    places = list(dict.fromkeys(places))
    return [Path(each) for each in places if "://" not in each], [p for p in places if "://" in p]


def find_parts(urls: Iterable[str], key_files: Sequence[Path] | None) -> dict[str, list[Part]]:
    found: dict[str, list[Part]] = {}
    for remote in (Remote(url, key_files) for url in urls):
        try:
            for fingerprint, parts in remote.parts().items():
                found.setdefault(fingerprint, []).extend(parts)
        except BucketError as error:
            raise ValueError(f"{remote.url}: {error}") from None
    return found


def describe(found: dict[str, list[Part]]) -> list[dict[str, Any]]:
    described = []
    for fingerprint, parts in found.items():
        header = next((part.header() for part in parts if part.key), None)
        entry: dict[str, Any] = {"fingerprint": fingerprint, "model": header and header.model}
        entry["urls"] = sorted({part.remote.url for part in parts})
        entry["keys"] = sorted({part.key_name for part in parts})
        entry["objects"] = len(parts)
        entry["bytes"] = sum(part.listed.size for part in parts)
        described.append(entry | {"last_written": max(part.listed.written for part in parts)})
    return sorted(described, key=lambda entry: -entry["last_written"])


def verify(name: str, parts: Sequence[Part], advance: Callable[[int], None]) -> dict[str, Any]:
    def damaged(threads: ThreadPoolExecutor) -> Iterator[str]:
        for part, is_intact in zip(readable, threads.map(Part.is_intact, readable), strict=True):
            advance(part.listed.size)
            yield from [part.listed.path] * (not is_intact)

    readable = [part for part in parts if part.key]
    with ThreadPoolExecutor(_THREADS) as threads:
        found = list(damaged(threads))
        locked = len(parts) - len(readable)
    counts = {"objects": len(parts), "damaged": found, "not_verified": locked}
    return {"fingerprint": name, "ok": not found and not locked, **counts}


def remove(fingerprint: str, parts: Sequence[Part]) -> None:
    for remote in {part.remote for part in parts}:
        collector.erase(remote.bucket, fingerprint)
