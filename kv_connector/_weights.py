"""Names weights by their content, so that a copy hits and a changed file does not."""

import contextlib
import json
import os
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgpack
from xxhash import xxh3_128

from ..tiering._extras import unpack_extras

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|gguf|tensors|npz|py|index\.json)"
    r"|.*(quant.*|processor_config|adapter_config|params)\.json"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_PIECE_BYTES = 4 << 20


def locate(name: str, revision: str | None = None, cache: str | None = None) -> Path | None:
    """A local path, or the folder in the hub's `cache` where a model was downloaded.

    Give vLLM's own `revision` object. It holds the commit that a branch was at when vLLM started.
    """
    if os.path.exists(path := os.path.expanduser(name)):
        return Path(path).absolute()
    from huggingface_hub import snapshot_download

    try:
        terms: dict[str, Any] = {"cache_dir": cache, "local_files_only": True, "allow_patterns": []}
        return Path(snapshot_download(name, revision=revision, **terms))
    except (ValueError, OSError):
        return None


def hub_commit(path: Path) -> str | None:
    """The commit, if this is a download that nobody has put their own weights into."""
    linked = {file.is_symlink() for file in weight_files(path)} == {True}
    in_cache = path.parent.name == "snapshots" and _COMMIT.fullmatch(path.name)
    return path.name if in_cache and linked else None


def weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = {file for file in path.iterdir() if _WEIGHTS.fullmatch(file.name)}
    for index in path.glob("*.index.json"):  # It can name shards in other folders.
        with contextlib.suppress(ValueError, KeyError):  # Then vLLM cannot have used it either.
            shards = json.loads(index.read_bytes())["weight_map"].values()
            files.update(path / name for name in shards)
    return sorted(filter(Path.is_file, files))


def digest_weights(path: Path) -> bytes:
    files = weight_files(path)
    with ThreadPoolExecutor(8) as pool:
        digests = list(pool.map(_digest_file, files))
    names = [os.fsencode(os.path.relpath(file, path)) if path.is_dir() else b"" for file in files]
    return xxh3_128(msgpack.packb([names, digests])).digest()


def last_change(path: Path) -> float:
    """When the path last came to mean other weights. Unlike mtime, ctime cannot be carried over."""
    files = weight_files(path)
    holders = {path, path.parent, *(file.parent for file in files)}
    links = [part.lstat() for part in (*holders, *path.parents, *files) if part.is_symlink()]
    # Renaming a folder changes its ctime alone, where adding a file changes its mtime too.
    folders = map(Path.stat, holders)
    moved = [stat for stat in folders if stat.st_ctime_ns != stat.st_mtime_ns]
    return max((stat.st_ctime for stat in (*map(Path.stat, files), *links, *moved)), default=0.0)


def _digest_file(path: Path) -> bytes:
    digest, piece = xxh3_128(), memoryview(bytearray(_PIECE_BYTES))
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(piece):
            digest.update(piece[:size])
    return digest.digest()


class Adapters:
    """vLLM's hashes cover an adapter's name and path, but its workers hold the weights by id, and
    read them whenever they need to. Once a path may have meant other weights, it is distrusted
    until a restart, since their KV can stay on the device and be built upon."""

    def __init__(self, engine_started: float) -> None:
        """Files that are older than that count by their content, which is read at first use."""
        self._started = engine_started
        self._signatures: dict[str, list[tuple[int, int, int]]] = {}
        self._digests: dict[str, bytes] = {}
        self._loaded: dict[int, str] = {}
        self._distrusted: set[str] = set()

    def digest(self, name: str) -> bytes | None:
        """None if there is no telling which weights the engine has under this path."""
        try:
            if (path := self._unchanged(name)) and name not in self._digests:
                # The engine may have loaded newer files before their last change, so what comes of
                # them is good only until it stops.
                fresh = last_change(path) >= self._started and not hub_commit(path)
                digest = secrets.token_bytes(16) if fresh else digest_weights(path)
                self._digests.setdefault(name, digest)
        except OSError:
            return None
        return self._digests[name] if path else None

    def loaded(self, number: int, name: str, from_files: bool) -> None:
        """A worker has just read this adapter, and will use it for every request with this id."""
        displaced, self._loaded[number] = self._loaded.get(number, name), name
        if displaced != name:
            self._distrusted.add(displaced)
        try:
            if from_files and self._unchanged(name):
                return
        except OSError:
            pass
        self._distrusted.add(name)

    def computed_with(self, number: int, name: str) -> bool:
        """Whether the steps that have run for this id and path had that path's weights."""
        if self._loaded.get(number, name) != name:
            self._distrusted.add(name)
        return name not in self._distrusted

    def _unchanged(self, name: str) -> Path | None:
        if not (path := locate(name)) or not (files := weight_files(path)):
            return None
        stats = map(Path.stat, files)
        signature = [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
        if self._signatures.setdefault(name, signature) != signature:
            self._distrusted.add(name)
        return None if name in self._distrusted else path

    def vet(self, extras: bytes) -> bool:
        """Whether a chain found on disk was made with the adapter that is at its path now."""
        adapters = [key for key in unpack_extras(extras) if key[0] == "adapter"]
        return all(self.digest(path) == digest for _, _, path, digest in adapters)
