"""Names weights by their content, so that a copy hits and a changed file does not."""

import os
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgpack
from xxhash import xxh3_128

from ..tiering._extras import unpack_extras

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|gguf|tensors|npz|py|index\.json)"
    r"|.*(quant.*|processor_config|adapter_config|params)\.json"
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_PIECE_BYTES = 4 << 20


def locate(name: str, revision: str | None = None, marker: str = "config.json") -> Path | None:
    """A local path, or the folder where a hub model was downloaded."""
    if os.path.exists(path := os.path.expanduser(name)):
        return Path(path).absolute()
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, marker, revision=revision)
    except (ValueError, OSError):
        return None
    return Path(found).parent if isinstance(found, str) else None


def hub_commit(path: Path) -> str | None:
    """The commit, if this is a download that nobody has put their own weights into."""
    linked = {file.is_symlink() for file in weight_files(path)} == {True}
    in_cache = path.parent.name == "snapshots" and _COMMIT.fullmatch(path.name)
    return path.name if in_cache and linked else None


def weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(
        file for file in path.iterdir() if _WEIGHTS.fullmatch(file.name) and file.is_file()
    )


def digest_weights(path: Path) -> bytes:
    files = weight_files(path)
    with ThreadPoolExecutor(8) as pool:
        digests = list(pool.map(_digest_file, files))
    names = [os.fsencode(file.name) if path.is_dir() else b"" for file in files]
    return xxh3_128(msgpack.packb([names, digests])).digest()


def last_change(path: Path) -> float:
    """When the path last came to mean other weights. Unlike mtime, ctime cannot be carried over."""
    files = weight_files(path)
    links = [part.lstat() for part in (path, *path.parents, *files) if part.is_symlink()]
    # Renaming a folder changes its ctime alone, where adding a file changes its mtime too.
    folders = (folder.stat() for folder in (path, path.parent))
    moved = [stat for stat in folders if stat.st_ctime_ns != stat.st_mtime_ns]
    return max((stat.st_ctime for stat in (*map(Path.stat, files), *links, *moved)), default=0.0)


def _digest_file(path: Path) -> bytes:
    digest, piece = xxh3_128(), memoryview(bytearray(_PIECE_BYTES))
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(piece):
            digest.update(piece[:size])
    return digest.digest()


class _Seen(NamedTuple):
    signature: list[tuple[int, int, int]] | None
    digest: bytes | None


class Adapters:
    """vLLM's hashes cover an adapter's name and path, but not what its files hold."""

    def __init__(self, engine_started: float) -> None:
        """Files that are older than that count by their content, which is read at first use."""
        self._started = engine_started
        self._seen: dict[str, _Seen] = {}

    def digest(self, name: str) -> bytes | None:
        """None if there is no telling which weights the engine has under this path."""
        try:
            path = locate(name, marker="adapter_config.json")
            if path is None:
                return None
            stats = [file.stat() for file in weight_files(path)]
            signature = [(stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats]
            if name not in self._seen:
                # The engine may have loaded newer files before their last change, so what comes of
                # them is good only until it stops.
                fresh = last_change(path) >= self._started and not hub_commit(path)
                digest = secrets.token_bytes(16) if fresh else digest_weights(path)
                self._seen.setdefault(name, _Seen(signature, digest if stats else None))
        except OSError:
            return None
        if self._seen[name].signature != signature:
            self._seen[name] = _Seen(None, None)
        return self._seen[name].digest

    def vet(self, extras: bytes) -> bool:
        """Whether a chain found on disk was made with the adapter that is at its path now."""
        adapters = [key for key in unpack_extras(extras) if key[0] == "adapter"]
        return all(self.digest(path) == digest for _, _, path, digest in adapters)
