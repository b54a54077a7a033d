"""The files that one worker's loader reads, identified while it reads them."""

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
    """What a worker tells the scheduler."""

    name: str
    files: dict[str, str]  # By path: a digest, or a commit and the path in it.


class _File(NamedTuple):
    version: Version
    identity: str | Future[Digest]


class WeightReads:
    """The files that a loader reads. The worker's main thread owns it, and a pool hashes them."""

    def __init__(self, digests: Digests) -> None:
        self._digests = digests
        self._threads = ThreadPoolExecutor(THREADS, "kvtier-digest")
        self._files: dict[Path, _File] = {}
        self.sets: list[list[Path]] = []  # The model's, then any tower's, drafter's and others'.
        self._code: set[Path] = set()

    def note(self, files: Iterable[str | Path]) -> None:
        """Call it before the files are read, so that a change from then on is seen."""
        if paths := sorted(Path(file).absolute() for file in files):
            self.sets.append(paths)
        size = sum(self._add(path) for path in paths if path not in self._files)
        if size >= LEAST_REMEMBERED:
            log.info("kvtier: identifying %s of weights while they load", format_size(size))

    def watch(self, files: Iterable[Path], since: float = math.inf) -> None:
        """Start-up stops if one has changed `since`, or changes from now on."""
        for path in files:
            if path not in self._files:
                self._add(path)
            version, identity = self._files[path]
            if version.ctime_ns / 1e9 >= since and not isinstance(identity, str):
                raise _changed(path, "it was written after the engine started")

    def note_side_files(self, folder: Path) -> None:
        """A commit names these too, and a hub's cache has only those that someone has asked for."""
        self.note(file for file in side_files(folder) if not hub_name(file))

    def note_code(self, files: Iterable[str]) -> None:
        self._code.update(paths := [Path(file).absolute() for file in files])
        self.note(paths)

    def finish(self) -> Weights:
        """Blocks until every file is hashed. Raises `SetupError`."""
        began = time.monotonic()
        hashed = dict[Path, Digest]()
        if not all(isinstance(f.identity, str) or f.identity.done() for f in self._files.values()):
            log.info("kvtier: waiting for the digests of the weights")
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
        known = {
            p: hashed[p].value.hex() if p in hashed else str(f.identity)
            for p, f in self._files.items()
        }
        name = self._name(known)
        read = sum(digest.bytes_read for digest in hashed.values())
        log.info(
            "kvtier: the weights are %s: %d files, of which %d go by their commit; hashed %s now"
            " and %s before; start-up waited %.1f s",
            name,
            len(known),
            len(known) - len(hashed),
            format_size(read),
            format_size(sum(self._files[path].version.size for path in hashed) - read),
            time.monotonic() - began,
        )
        files = {path for paths in self.sets for path in paths} - self._code
        return Weights(name, {str(path): known[path] for path in files})

    def _add(self, path: Path) -> int:
        """Gives the bytes that may have to be read."""
        version = Version.of(path)
        name = hub_name(path)
        self._files[path] = _File(version, name or self._threads.submit(self._digests.of, path))
        return 0 if name else version.size

    def _name(self, known: dict[Path, str]) -> str:
        sets = [sorted((path.name, known[path]) for path in paths) for paths in self.sets]
        digest = xxh3_128(json.dumps(sets).encode()).hexdigest()
        commit, downloaded, _ = sets[0][0][1].partition("/")
        return f"commit {commit}, files {digest}" if downloaded else f"content {digest}"


def side_files(folder: Path) -> list[Path]:
    inner = (file for name in _SIDE_FOLDERS for file in folder.glob(f"{name}/*"))
    files = [*(f for f in folder.iterdir() if _SIDE_FILES.fullmatch(f.name)), *inner]
    return [file for file in files if file.is_file()]


def _changed(path: Path, how: str) -> SetupError:
    return SetupError(
        f"kvtier: {str(path)!r} changed during start-up, so there is no telling which weights were"
        f" loaded ({how}): start again"
    )
