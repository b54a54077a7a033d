"""A drive that can be slowed, with transfers cut as they are for an 8B model's blocks."""

import contextlib
import math
import os
import threading
import time
from types import SimpleNamespace
from unittest import mock

from kvtier.tiering._disk import files, spec
from kvtier.tiering._scheduler import write_pace

from .engine import SLOT

TOKEN_BYTES = 128 << 10  # Llama 3 8B's.


class Drive:
    """It serves one call at a time, in order. Its rates are in tokens a second."""

    def __init__(self, block):
        self.reads = self.writes = math.inf
        self.blocks_read = 0
        self._block = block
        self._free_at = 0.0
        self._lock = threading.Lock()

    def read(self, descriptor, buffers, offset):
        self._take(buffers, self.reads)
        with self._lock:
            self.blocks_read += len(buffers)
        return os.preadv(descriptor, buffers, offset)

    def write(self, descriptor, buffers, offset):
        if not isinstance(buffers[0], bytes):  # The index and the chains go to the page cache.
            self._take(buffers, self.writes)
        return os.pwritev(descriptor, buffers, offset)

    def _take(self, buffers, rate):
        with self._lock:
            due = max(self._free_at, time.monotonic()) + len(buffers) * self._block / rate
            self._free_at = due
        time.sleep(max(due - time.monotonic(), 0))


@contextlib.contextmanager
def real_batches(block):
    """As many blocks go in each read and write as if they had their real size."""

    def scaled(size):
        return max(size // (block * TOKEN_BYTES), 1) * SLOT

    with (
        mock.patch.object(spec, "LANE_BYTES", scaled(spec.LANE_BYTES)),
        mock.patch.object(files, "WRITE_BYTES", scaled(files.WRITE_BYTES)),
        mock.patch.object(write_pace, "BATCH_BYTES", scaled(write_pace.BATCH_BYTES)),
    ):
        yield


@contextlib.contextmanager
def slowed(block):
    drive = Drive(block)
    calls = SimpleNamespace(**vars(os) | {"preadv": drive.read, "pwritev": drive.write})
    with real_batches(block), mock.patch.object(files, "os", calls):
        yield drive
