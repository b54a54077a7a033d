"""Looks at the files that a tier keeps, and harms them, with no knowledge of their format."""

import contextlib
import resource
import shutil

import numpy as np

from kvtier.tiering._board.place import BOARD_FOLDER
from tests.rig.purges import kv_words

from .kinds import BLOCK_TOKENS


def files_in(folder):
    """All but the notes on the board."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path for path in files if BOARD_FOLDER not in path.parts)


def size_of(folder):
    """The bytes in the files. Holes do not count, and nor does the filesystem's rounding."""
    statuses = [path.stat() for path in files_in(folder)]
    return sum(min(status.st_size, status.st_blocks * 512) for status in statuses)


def offsets_of(words, content):
    """Where in a file's content any of these words lies, at any alignment."""
    # A table of the words' low bits rules out nearly all places at little cost.
    may_match = np.zeros(1 << 20, bool)
    may_match[words % len(may_match)] = True
    anywhere = np.ndarray(max(len(content) - 7, 0), "<u8", content, strides=1)
    offsets = np.flatnonzero(may_match[anywhere & np.uint64(len(may_match) - 1)])
    nearest = words[np.searchsorted(words, anywhere[offsets]) % len(words)]
    return offsets[nearest == anywhere[offsets]]


class Traces:
    """What these jobs can leave in files: their KV, their tokens and their salts."""

    def __init__(self, rig, jobs):
        self._words = kv_words(rig, jobs)
        self._salts = {job.salt.encode() for job in jobs if job.salt}
        tokens = [np.array(job.prompt, "<u4") for job in jobs]
        self._tokens = [
            prompt[start : start + BLOCK_TOKENS].tobytes()
            for prompt in tokens
            for start in range(0, len(prompt) - BLOCK_TOKENS, BLOCK_TOKENS)
        ]

    def found_in(self, folder):
        """Which of "KV", "tokens" and "salt" any file there has, in its content or its name."""
        files = (path for path in folder.rglob("*") if path.is_file())
        content = b"".join(bytes(path) + path.read_bytes() for path in files)
        found = set()
        if len(offsets_of(self._words, content)):
            found.add("KV")
        if any(tokens in content for tokens in self._tokens):
            found.add("tokens")
        if any(salt in content for salt in self._salts):
            found.add("salt")
        return found

    def damage(self, folder):
        """Change a bit in each sector that has any of the KV. The files keep their inodes."""
        changed = 0
        for path in files_in(folder):
            content = path.read_bytes()
            by_sector = {at // 512: at for at in offsets_of(self._words, content).tolist()}
            with path.open("r+b") as file:
                for offset in by_sector.values():
                    file.seek(offset)
                    file.write(bytes([content[offset] ^ 1]))
                    changed += 1
        assert changed, "there was no KV to damage"


def remove_all(folder):
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextlib.contextmanager
def refusing_writes():
    """No file of this process takes a byte. Unlike permissions, this holds for root as well."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
