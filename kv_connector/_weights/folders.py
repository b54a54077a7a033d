"""Identifies a whole folder of weights: an adapter's, or a model's as the first release did."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgpack
from xxhash import xxh3_128

from .digests import Digests, hub_name

# The digests of adapters are in stored keys, so a change here makes their blocks cold.
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|gguf|tensors|npz|py|index\.json)"
    r"|.*(quant.*|processor_config|adapter_config|params)\.json"
)


def locate(name: str, revision: str | None = None) -> Path | None:
    """A local path, or the folder in the hub's cache where a repository was downloaded."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return Path(path).absolute()
    from huggingface_hub import snapshot_download

    try:
        terms: dict[str, Any] = {"local_files_only": True, "allow_patterns": []}
        return Path(snapshot_download(name, revision=revision, **terms))
    except (ValueError, OSError):
        return None


def weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(f for f in path.iterdir() if _WEIGHTS.fullmatch(f.name) and f.is_file())


def hub_commit(path: Path, named: Callable[[Path], str | None] = hub_name) -> str | None:
    """The commit, if this is a download that nobody has put their own weights into."""
    files = weight_files(path)
    if path.parent.name != "snapshots" or not files:
        return None
    return path.name if all(map(named, files)) else None


def digest_folder(path: Path, digests: Digests) -> bytes:
    return join_digests(path, {file: digests.of(file).value for file in weight_files(path)})


def join_digests(path: Path, files: Mapping[Path, bytes]) -> bytes:
    """A folder's digest, from its files' names and digests. A lone file's name is left out."""
    names = [os.fsencode(file.name) if path.is_dir() else b"" for file in files]
    return xxh3_128(msgpack.packb([names, list(files.values())])).digest()


def last_change(path: Path) -> float:
    """When the path last came to mean other weights."""
    files = weight_files(path)
    times = [file.stat().st_ctime for file in files]
    for part in (path, *path.parents, *files):
        if part.is_symlink():
            times.append(part.lstat().st_ctime)
    for folder in (path, path.parent):
        stat = folder.stat()
        # Renaming a folder changes its ctime alone, where adding a file changes its mtime too.
        if stat.st_ctime_ns != stat.st_mtime_ns:
            times.append(stat.st_ctime)
    return max(times, default=0.0)
