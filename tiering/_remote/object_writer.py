"""Carries out an upload: finds which of a request's objects the bucket lacks, and sends those.

`layout.py` defines *spans* and *checkpoints*, the two kinds of object. A *wave* is a set of objects
that are written at the same time. A *hole* is a missing span in the middle of a chain.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Condition, Task
from .._scheduler.host_loans import Loan
from .collection.allowance import Allowance
from .collection.changes import Times
from .errors import BucketError
from .finder import ABSENT, Finder
from .health import BucketHealth
from .layout import Block, Stems
from .sender import Piece, Sender

# A chain's spans are written this many at a time, and no later wave follows one that failed.
_WAVE = 8


@dataclass(slots=True, eq=False)
class Upload:
    """The objects to write for one request.

    Only an upload with a loan pins its blocks. Any other loses those that have left both memory and
    the disk before their turn. An upload for a running request grows until the request finishes.
    """

    stems: Stems
    spans: int
    checkpoints: list[int]  # The tokens at which they end.
    born: int
    loan: Loan | None  # Pins a script's blocks, which only host memory has.
    blocks: int  # At most this many are still to be written.
    is_final: bool = True  # False while its request is running.
    used_at: int = 0  # When its objects were last logged as used.
    is_cancelled: bool = False
    is_over: bool = False
    is_retry: bool = False
    has_lost_blocks: bool = False  # One of its blocks was evicted, so a retry would be of no use.

    def note_lost_block(self) -> None:
        self.has_lost_blocks = True


class ObjectWriter:
    """Runs any number of uploads side by side. The manager's lock guards it."""

    def __init__(
        self,
        finder: Finder,
        sender: Sender,
        health: BucketHealth,
        allowance: Allowance,
        tasks: TaskLoop,
    ) -> None:
        self._finder = finder
        self._sender = sender
        self._health = health
        self._allowance = allowance
        self._tasks = tasks
        self._busy_stems = set[str]()  # Some upload is seeing to each of these objects.
        self._stem_freed = Condition()

    def write(self, upload: Upload) -> Task[None]:
        """Write the spans in order, and then the checkpoints. Raises `BucketError`."""
        layout = upload.stems.layout
        spans, checkpoints = self._log_use(upload)
        done = yield from self._first_in_doubt(upload.stems, spans, checkpoints)
        upload.blocks -= done * layout.span_blocks
        while done < upload.spans:
            numbers = range(done, min(done + _WAVE, upload.spans))
            blocks = (layout.blocks("span", (n + 1) * layout.span) for n in numbers)
            wave = dict(zip(map(upload.stems.span, numbers), blocks, strict=True))
            is_whole = yield from self._ensure_all(upload, wave)
            if not is_whole:
                return
            done = numbers.stop
        # The upload may have grown meanwhile, if its request was still running.
        if upload.spans > len(spans) or len(upload.checkpoints) > len(checkpoints):
            _, checkpoints = self._log_use(upload)
        wave = {stem: layout.blocks("checkpoint", end) for stem, end in checkpoints.items()}
        yield from self._ensure_all(upload, wave)

    def _log_use(self, upload: Upload) -> tuple[list[str], dict[str, int]]:
        """Log all of the upload's objects as used. Gives its spans' and checkpoints' stems."""
        stems = upload.stems
        spans = [stems.span(number) for number in range(upload.spans)]
        checkpoints = {stems.checkpoint(end): end for end in upload.checkpoints}
        upload.used_at = int(self._tasks.now())
        self._allowance.use_log.add([*spans, *checkpoints], upload.used_at)
        return spans, checkpoints

    def _first_in_doubt(
        self, stems: Stems, spans: list[str], checkpoints: Iterable[str]
    ) -> Task[int]:
        """The number of the first span that the bucket may lack."""
        known = self._finder.known
        count = len(spans)
        while count and spans[count - 1] not in known.present:
            count -= 1
        has_hole = yield from self._has_hole(stems, spans, count)
        if has_hole:  # Where there is one hole there may be more, so every object is asked for.
            for stem in (*spans, *checkpoints):
                known.present.discard(stem)
            return 0
        if len(spans) - count > _WAVE:
            count = yield from self._finder.count_spans(
                stems, count, len(spans), lambda found, _: known.trust(spans[found - 1])
            )
        # A writer that fails or dies can leave holes in its last wave.
        return max(count - _WAVE, 0)

    def _has_hole(self, stems: Stems, spans: list[str], count: int) -> Task[bool]:
        """Whether any of the spans is suspect, or the last of the first `count` has gone.

        The caller has taken the first `count` spans to be in the bucket.
        """
        suspect = self._finder.known.suspect
        if suspect and any(stem in suspect for stem in spans):
            return True
        if not count:
            return False
        # Eviction removes a chain from its end, so only the last span need be asked for.
        born = yield from self._finder.ask_one(spans[count - 1], self._finder.oldest_allowed(stems))
        return born == ABSENT

    def _ensure_all(self, upload: Upload, objects: Mapping[str, Sequence[Block]]) -> Task[bool]:
        """See to these objects side by side, and tell whether the bucket now has them all."""
        tasks = (self._ensure(upload, stem, blocks) for stem, blocks in objects.items())
        outcomes = yield from self._tasks.gather(tasks)
        return all(outcomes)

    def _ensure(self, upload: Upload, stem: str, blocks: Sequence[Block]) -> Task[bool]:
        """Write one object unless the bucket has it, and tell whether it is now there."""
        known = self._finder.known
        # Requests that share a prefix would otherwise all write its objects at once.
        yield from self._stem_freed.until(lambda: stem not in self._busy_stems)
        self._busy_stems.add(stem)
        try:
            if stem not in known.present:
                with contextlib.suppress(BucketError):  # The finder has counted it.
                    is_there = yield from self._write_if_absent(upload, stem, blocks)
                    if is_there:
                        known.trust(stem)
        finally:
            self._busy_stems.remove(stem)
            self._stem_freed.notify()
        if stem not in known.present:
            return False
        upload.blocks -= len(blocks)
        return True

    def _write_if_absent(self, upload: Upload, stem: str, blocks: Sequence[Block]) -> Task[bool]:
        """Ask for the object and write it if need be. True if it is then there."""

        def is_wanted() -> bool:
            return not upload.is_cancelled and self._health.state == "ready"

        if not is_wanted():
            return False
        stems = upload.stems
        born = yield from self._finder.ask_one(stem, self._finder.oldest_allowed(stems))
        if born != ABSENT:
            return True
        size = stems.layout.piece_blocks
        pieces = [blocks[start : start + size] for start in range(0, max(len(blocks), 1), size)]
        stored = self._sender.describe(stem, pieces)
        claim = yield from self._allowance.take(stored.size, is_wanted)
        if claim is None:
            return False
        was_sent = False

        def note_sent() -> None:
            nonlocal was_sent
            was_sent = True

        def send(number: int) -> Task[bool]:
            piece = Piece(
                path=f"{stem}.{number}",
                born=upload.born,
                tenant=stems.tenant,
                prompt=stems.prompt,
                blocks=pieces[number],
                is_wanted=is_wanted,
                on_missing=upload.note_lost_block,
                on_sent=note_sent,
            )
            return self._sender.send(piece)

        try:
            # The first piece is written last, since a lookup takes it to stand for all of them.
            outcomes = yield from self._tasks.gather(map(send, range(1, len(pieces))))
            return all(outcomes) and (yield from send(0))
        finally:
            # A write does not count as a use. If it did, the end of a chain would look more recent
            # than its start, and the start would be evicted first.
            times = Times(upload.used_at, int(self._tasks.now()), upload.born)
            self._allowance.end(claim, stored if was_sent else None, times)
