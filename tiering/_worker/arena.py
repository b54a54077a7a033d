"""The host arena: one shared mapping of equal buffers."""

import mmap
import os
import weakref
from collections.abc import Iterable
from typing import Self

import numpy as np

from .._config.memory import ARENA_NAME
from .._runtime.memfd import memfd_create

PAGE = 4096


def whole_pages(size: int) -> int:
    """A size in bytes, rounded up to a multiple of `PAGE`."""
    return -(-size // PAGE) * PAGE


class Arena:
    """A worker's host buffers, which its threads and its actor share.

    The memory is a memfd, so /dev/shm does not limit it, and it is freed with its last process.
    """

    def __init__(self, descriptor: int, buffer_bytes: int) -> None:
        """Map the memfd at `descriptor`. The arena closes the descriptor when it is collected."""
        self.descriptor = descriptor
        self.buffer_bytes = buffer_bytes
        weakref.finalize(self, os.close, descriptor)
        memory = mmap.mmap(descriptor, 0)
        memory.madvise(mmap.MADV_DONTFORK)
        memory.madvise(mmap.MADV_DONTDUMP)
        self.buffers = np.frombuffer(memory, np.uint8).reshape(-1, buffer_bytes)

    @classmethod
    def create(cls, buffers: int, buffer_bytes: int) -> Self:
        descriptor = memfd_create(ARENA_NAME)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, buffers * buffer_bytes)
        return cls(descriptor, buffer_bytes)

    def blank(self, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            self.buffers[buffer] = 0

    def commit(self, start: int, end: int) -> None:
        """Allocate the memory of the buffers from `start` up to `end` now. Raises `OSError`.

        Otherwise each page is allocated when it is first used, where a lack of memory is a crash.
        """
        os.posix_fallocate(
            self.descriptor, start * self.buffer_bytes, (end - start) * self.buffer_bytes
        )
        # Reading one byte of each page maps the page into this process.
        self.buffers[start:end, ::PAGE].max()
