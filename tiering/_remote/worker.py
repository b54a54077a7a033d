"""The remote tier's half in a worker: it reads its rank's parts for loads, and writes them."""

import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from .._config.budget import Staging
from .._config.settings import SetupError
from .._interfaces import Missing, Reader
from .._runtime.messages import NOWHERE, Read
from .._worker.worker import WorkerParts
from .bucket import Bucket
from .errors import BucketError
from .format import HOLE, RECORD_EXTRA, Codec, ObjectHeader, import_cipher, record_start
from .names import Key

STAGING = Staging(lanes=16, lane_bytes=16 << 20, divisor=8)
PLACE_SHIFT = 20
"""A block's place is an index in `Origin.paths`, shifted left by this, plus a record's number."""
WRITE_THREADS = 8
READ_SECONDS = 10.0
WRITE_SECONDS = 30.0


class Origin(NamedTuple):
    """What a worker needs to read a segment from the bucket."""

    paths: list[str]  # Each lacks only the rank.
    oldest: int  # A record with an earlier `born` counts as missing.


class RemotePlan(NamedTuple):
    """What the scheduler tells a worker at start-up."""

    url: str
    key_file: bytes | None  # Each worker reads it, so that the key crosses no network.
    key_name: str
    rank: int  # The worker's number among those that hold different bytes.
    model: str
    writes: bool


class RemoteWorker(Reader):
    """Reads on the loader's lanes, and writes on threads of its own.

    Neither holds the interpreter's lock while it moves bytes.
    """

    stall_seconds = 5.0

    def __init__(self, worker: WorkerParts) -> None:
        self._worker = worker
        worker.handlers.add(operator.call, open_remote=self._open)

    def read(self, piece: Read, first: int) -> list[bytes]:
        """Read each run of neighbouring records with one request."""
        origin = msgspec.convert(piece.origin, Origin)
        damaged = []
        for run in _runs(piece.places):
            damaged += self._read_run(piece, run, origin, first)
        return damaged

    def end_of_piece(self, read: Read, span: slice) -> int:
        """End a lane's piece where an object ends, since a split object costs another request."""
        places = read.places
        if span.stop == len(places):
            return len(places)
        for end in range(span.stop, span.start, -1):
            if places[end - 1] >> PLACE_SHIFT != places[end] >> PLACE_SHIFT:
                return end
        return int(span.stop)

    def _read_run(self, piece: Read, run: list[int], origin: Origin, first: int) -> list[bytes]:
        """Read the piece's blocks with these indices, and give the keys of the damaged ones."""
        arena = self._worker.arena
        index, first_record = divmod(piece.places[run[0]], 1 << PLACE_SHIFT)
        path = f"{origin.paths[index]}.{self._plan.rank}"
        length = arena.buffer_bytes + RECORD_EXTRA
        start = record_start(first_record, arena.buffer_bytes)
        raw = self._bucket_for_reads.read(path, start, len(run) * length)
        if raw is None:
            raise Missing([piece.keys[at] for at in run])
        codec = Codec(self._key, path)
        damaged = []
        for n, at in enumerate(run):
            record = raw[n * length : (n + 1) * length]
            born = codec.open(first_record + n, record, arena.buffers[first + at])
            if born is None:
                damaged.append(piece.keys[at])
            elif born == HOLE or born < origin.oldest:
                raise Missing([piece.keys[at]])
        return damaged

    def _open(self, plan: RemotePlan) -> None:
        worker = self._worker
        self._plan = plan
        self._key = Key.read(Path(os.fsdecode(plan.key_file)) if plan.key_file else None)
        if self._key.name != plan.key_name:
            raise SetupError("kvtier: remote_key_file holds another key on a worker's machine")
        import_cipher(self._key)
        try:
            self._bucket_for_reads = Bucket(plan.url, READ_SECONDS)
            self._bucket_for_writes = Bucket(plan.url, WRITE_SECONDS)
        except BucketError as error:
            raise SetupError(f"kvtier: remote_url={plan.url!r}, in a worker: {error}") from None
        if plan.writes:
            writers = worker.runtime.thread_pool("upload", WRITE_THREADS)
            worker.handlers.add(writers.submit, upload=self._upload)
        worker.add_reader("remote", self)

    def _upload(self, path: str, born: int, tenant: int, buffers: list[int]) -> None:
        """Write this rank's part of a piece from these arena buffers. `NOWHERE` is a hole."""
        arena = self._worker.arena
        path = f"{path}.{self._plan.rank}"
        owner = self._key.owner_mark(tenant)
        header = ObjectHeader(arena.buffer_bytes, len(buffers), self._plan.model, born, owner)
        blocks = [None if buffer == NOWHERE else arena.buffers[buffer] for buffer in buffers]
        self._bucket_for_writes.write(path, Codec(self._key, path).pack(header, blocks))


def _runs(places: Sequence[int]) -> list[list[int]]:
    """The indices of these places, in runs whose records follow one another in one part."""
    runs: list[list[int]] = []
    previous = None
    # With several cache groups, a load does not list an object's blocks together.
    for at in sorted(range(len(places)), key=places.__getitem__):
        if previous == places[at] - 1:
            runs[-1].append(at)
        else:
            runs.append([at])
        previous = places[at]
    return runs
