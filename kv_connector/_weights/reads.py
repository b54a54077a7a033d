"""The files that one worker's loader reads, identified while it reads them.

A model's *side files* are those in its folder that can change its KV although no loader reads them.
The *hub* is Hugging Face's.
"""

import json
import math
import re
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from ...tiering._config import SetupError, format_size
from ...tiering._runtime import log
from .digests import LEAST_REMEMBERED, THREADS, Digest, Digests, Version, hub_name

# What vLLM's models, processors and quantization methods read without the loader.
_SIDE_FILES = re.compile(r".*\.py|.*(quant.*|processor_config|params)\.json|mask_embedding\.pt")
_SIDE_FOLDERS = ("audio_tokenizer",)


class Weights(NamedTuple):
    """The weights that a worker has loaded, as it tells the scheduler."""

    name: str
    files: dict[str, str]  # By path: a digest, or a commit and the path in it.


class _File(NamedTuple):
    version: Version
    identity: str | Future[Digest]  # A name on the hub, or else the digest of the content.


class WeightReads:
    """The files that a loader reads. The worker's main thread owns it, and a pool hashes them."""

    def __init__(self, digests: Digests) -> None:
        self._digests = digests
        self._threads = ThreadPoolExecutor(THREADS, "kvtier-digest")
        self._files: dict[Path, _File] = {}
        # The files of each call of `add`: the model's, then any tower's, drafter's and others'.
        self.sets: list[list[Path]] = []
        self._code: set[Path] = set()

    def add(self, files: Iterable[str | Path]) -> None:
        """Count these files as weights. Call it before they are read, so that a change is seen."""
        paths = sorted(Path(file).absolute() for file in files)
        if paths:
            self.sets.append(paths)
        size = 0
        for path in paths:
            if path not in self._files:
                size += self._identify(path)
        if size >= LEAST_REMEMBERED:
            log.info("kvtier: identifying %s of weights while they load", format_size(size))

    def watch(self, files: Iterable[Path], since: float = math.inf) -> None:
        """Have start-up stop if one of these files has changed `since`, or changes from now on.

        The files do not count as weights unless they are also added.
        """
        for path in files:
            if path not in self._files:
                self._identify(path)
            version, identity = self._files[path]
            if version.ctime_ns / 1e9 >= since and not isinstance(identity, str):
                raise _changed(path, "it was written after the engine started")

    def add_side_files(self, folder: Path) -> None:
        """Add a folder's side files, except for those that came from the hub.

        The commit names those already, and a hub's cache has only the ones that were asked for.
        """
        self.add(file for file in side_files(folder) if not hub_name(file))

    def add_code(self, files: Iterable[str]) -> None:
        """Add source files. They count in the name of the weights, but not in `Weights.files`."""
        paths = [Path(file).absolute() for file in files]
        self._code.update(paths)
        self.add(paths)

    def finish(self) -> Weights:
        """Block until every file is hashed, and name the weights. Raises `SetupError`."""
        began = time.monotonic()
        hashed = self._await_digests()
        names = {}
        for path, file in self._files.items():
            names[path] = hashed[path].value.hex() if path in hashed else str(file.identity)
        name = self._name(names)
        hashed_bytes = sum(self._files[path].version.size for path in hashed)
        read_bytes = sum(digest.bytes_read for digest in hashed.values())
        log.info(
            "kvtier: the weights are %s: %d files, of which %d go by their commit; hashed %s now"
            " and %s before; start-up waited %.1f s",
            name,
            len(names),
            len(names) - len(hashed),
            format_size(read_bytes),
            format_size(hashed_bytes - read_bytes),
            time.monotonic() - began,
        )
        files = {path for paths in self.sets for path in paths} - self._code
        return Weights(name, {str(path): names[path] for path in files})

    def _await_digests(self) -> dict[Path, Digest]:
        """The digests of the files that go by content. Raises `SetupError` if any file changed."""
        identities = [file.identity for file in self._files.values()]
        if any(isinstance(each, Future) and not each.done() for each in identities):
            log.info("kvtier: waiting for the digests of the weights")
        hashed: dict[Path, Digest] = {}
        try:
            for path, (version, identity) in self._files.items():
                if not isinstance(identity, str):
                    hashed[path] = identity.result()
                if Version.of(path) != version:
                    raise OSError("it has other contents")
        except OSError as error:
            raise _changed(path, error.strerror or str(error)) from None
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)
        return hashed

    def _identify(self, path: Path) -> int:
        """Name a file by its commit, or start to hash it. Returns the bytes that may be read."""
        version = Version.of(path)
        if name := hub_name(path):
            self._files[path] = _File(version, name)
            return 0
        self._files[path] = _File(version, self._threads.submit(self._digests.of, path))
        return version.size

    def _name(self, names: dict[Path, str]) -> str:
        """One name for all the weights, from the name of each file."""
        sets = [sorted((path.name, names[path]) for path in paths) for paths in self.sets]
        digest = xxh3_128(json.dumps(sets).encode()).hexdigest()
        _, first_name = sets[0][0]  # The model's own first file.
        commit, slash, _ = first_name.partition("/")
        if slash:
            return f"commit {commit}, files {digest}"
        return f"content {digest}"


def side_files(folder: Path) -> list[Path]:
    """The files in a model's folder that can change its KV, though no loader reads them."""
    files = [file for file in folder.iterdir() if _SIDE_FILES.fullmatch(file.name)]
    for name in _SIDE_FOLDERS:
        files += folder.glob(f"{name}/*")
    return [file for file in files if file.is_file()]


def _changed(path: Path, how: str) -> SetupError:
    return SetupError(
        f"kvtier: {str(path)!r} changed during start-up, so there is no telling which weights were"
        f" loaded ({how}): start again"
    )
