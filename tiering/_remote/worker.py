"""The remote tier's half in a worker: it reads its rank's objects for loads, and writes them."""

import operator
import os
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec

from .._config.budget import Staging
from .._config.settings import SetupError
from .._interfaces import Missing, Reader
from .._runtime.messages import NOWHERE, Read
from .._worker.worker import WorkerParts
from .bucket import Bucket, BucketError
from .format import HOLE, RECORD_EXTRA, Codec, Header, record_start
from .names import Key

STAGING = Staging(lanes=16, lane_bytes=16 << 20, divisor=8)
PLACE_SHIFT = 20
"""A block's place is its object's number in `Origin.paths`, shifted by this, and its record's."""
WRITE_THREADS = 8
READ_SECONDS = 10.0
WRITE_SECONDS = 30.0


class Origin(NamedTuple):
    paths: list[str]  # Each lacks only the rank.
    oldest: int  # A record with an earlier `born` counts as missing.


class RemotePlan(NamedTuple):
    url: str
    key_file: bytes | None  # Each worker reads it, so that the key crosses no network.
    key_name: str
    rank: int  # Among those that hold different bytes.
    model: str
    writes: bool


class RemoteWorker(Reader):
    """Lanes read, and a pool writes. Neither holds the interpreter's lock while it moves bytes."""

    stall_seconds = 5.0

    def __init__(self, worker: WorkerParts) -> None:
        self._worker = worker
        worker.handlers.add(operator.call, open_remote=self._open)

    def read(self, piece: Read, first: int) -> list[bytes]:
        origin = msgspec.convert(piece.origin, Origin)
        buffers = self._worker.arena.buffers
        size = self._worker.arena.buffer_bytes
        damaged = []
        # With several groups, one object's records come at several places in a piece.
        order = sorted(range(len(piece.places)), key=piece.places.__getitem__)
        for _, each in groupby(enumerate(order), lambda pair: piece.places[pair[1]] - pair[0]):
            run = [at for _, at in each]
            number, record = divmod(piece.places[run[0]], 1 << PLACE_SHIFT)
            path = f"{origin.paths[number]}.{self._plan.rank}"
            length = size + RECORD_EXTRA
            raw = self._reads.read(path, record_start(record, size), len(run) * length)
            if raw is None:
                raise Missing([piece.keys[at] for at in run])
            codec = Codec(self._key, path)
            for n, at in enumerate(run):
                born = codec.open(
                    record + n, raw[n * length : (n + 1) * length], buffers[first + at]
                )
                if born is None:
                    damaged.append(piece.keys[at])
                elif born == HOLE or born < origin.oldest:
                    raise Missing([piece.keys[at]])
        return damaged

    def end_of_piece(self, read: Read, span: slice) -> int:
        """At the end of an object if it can, since one that is split costs another request."""
        places = read.places
        ends = range(span.stop, span.start, -1)
        if span.stop == len(places):
            return len(places)
        whole = (n for n in ends if places[n - 1] >> PLACE_SHIFT != places[n] >> PLACE_SHIFT)
        return next(whole, ends[0])

    def _open(self, plan: RemotePlan) -> None:
        worker = self._worker
        self._plan = plan
        self._key = Key.read(Path(os.fsdecode(plan.key_file)) if plan.key_file else None)
        if self._key.name != plan.key_name:
            raise SetupError("kvtier: remote_key_file holds another key on a worker's machine")
        try:
            self._reads, self._writes = (Bucket(plan.url, s) for s in (READ_SECONDS, WRITE_SECONDS))
        except BucketError as error:
            raise SetupError(f"kvtier: remote_url={plan.url!r}, in a worker: {error}") from None
        if plan.writes:
            writers = worker.runtime.thread_pool("upload", WRITE_THREADS)
            worker.handlers.add(writers.submit, upload=self._upload)
        worker.add_reader("remote", self)

    def _upload(self, path: str, born: int, buffers: list[int]) -> None:
        arena = self._worker.arena
        path = f"{path}.{self._plan.rank}"
        header = Header(arena.buffer_bytes, len(buffers), self._plan.model, born)
        blocks = [None if buffer == NOWHERE else arena.buffers[buffer] for buffer in buffers]
        self._writes.write(path, Codec(self._key, path).pack(header, blocks))
