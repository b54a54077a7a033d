"""Writes each finished request's objects behind it, unless the bucket has them."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from ...events._groups import longest_hit
from .._interfaces import DrainTerms, SinkState
from .._ledger.ledger import Prompt, TrackedRequest
from .._ledger.origins import Erasure
from .._ledger.table import GPU, HOST
from .._runtime.receipts import Receipt
from .._runtime.waiting import Task, Wait
from .._scheduler.tier import TierParts
from .bucket import BucketError
from .keeper import Keeper
from .layout import Block, Layout, Stems
from .link import Link
from .sender import Sender

_MOST_QUEUED = 1024
_MOST_RUNNING = 32
_WAVE = 8
_MOST_QUEUED_BLOCKS = 1 << 20
_ASIDE_SECONDS = 0.5


@dataclass(slots=True, eq=False)
class _Upload:
    """One request's objects. It keeps no row alive, and loses the blocks that leave meanwhile."""

    stems: Stems
    spans: int
    checkpoints: list[int]
    born: int
    pinned: list[int]  # A script's blocks, which host memory alone has.
    blocks: int  # At most this many are still to be written.
    is_cancelled: bool = False


class Uploads:
    """The bucket as a `RequestSink`, in the scheduler's process. The manager's lock guards it."""

    def __init__(
        self,
        core: TierParts,
        link: Link,
        keeper: Keeper,
        sender: Sender,
        stems_of: Callable[[Prompt], Stems],
    ) -> None:
        self.span = sender.layout.span
        self.pinned = 0
        self._core = core
        self._link = link
        self._keeper = keeper
        self._sender = sender
        self._stems_of = stems_of
        self._queue = deque[_Upload]()
        self._running = list[_Upload]()
        self._queued_blocks = 0
        self._writing = dict[str, Future[bool]]()

    @property
    def state(self) -> SinkState:
        return self._link.state

    @property
    def queued(self) -> int:
        return sum(max(each.blocks, 1) for each in (*self._queue, *self._running))

    def add(self, request: TrackedRequest, junction: int = 0, pin_from: int | None = None) -> None:
        ledger = self._core.ledger
        layout = self._sender.layout
        if not request.retention.store or self.state == "off":
            return
        ends = _ends(self._core, layout, request, junction)
        if not ends and _should_hit(layout, request):
            self._core.stats.dropped("not_uploaded", sum(map(len, request.rows)))
        if not (spans := max(ends, default=0) // self.span):
            return
        checkpoints = ends if layout.shape.sparse else []
        blocks = spans * len(layout.blocks("span", self.span))
        blocks += sum(len(layout.blocks("checkpoint", end)) for end in checkpoints)
        born = min(ledger.origins.born(rows[0]) for rows in request.rows if rows)
        rows = request.rows[0][pin_from:] if pin_from is not None else ()
        ledger.host.pin(pinned := [row for row in rows if ledger.states.tiers[row] & HOST])
        self.pinned += len(pinned)
        stems = self._stems_of(request.prompt).detached()
        self._queue.append(_Upload(stems, spans, checkpoints, born, pinned, blocks))
        self._queued_blocks += blocks
        self._start()
        while len(self._queue) > _MOST_QUEUED or self._queued_blocks > _MOST_QUEUED_BLOCKS:
            self._end(self._take(self._queue[0]))

    def drain(self, terms: DrainTerms) -> Task[Receipt]:
        totals = self._core.stats.totals
        stored_before = totals["stored_blocks:remote"]
        lost_before = totals["dropped_blocks:not_uploaded"]

        def is_over() -> bool:
            if self.state == "aside" and not terms.awaits_recovery:
                return True
            return not self._queue and not self._running

        yield from self._core.tasks.changed.until(is_over, terms.deadline)
        problem = None
        if self.state != "ready" or self.queued:
            why = "the time is up" if self.state == "ready" else f"it is {self.state}"
            problem = f"up to {self.queued} blocks are not in the remote tier, as {why}"
        else:
            with contextlib.suppress(BucketError):  # They decide only the order of removal.
                yield from self._keeper.save_notes(terms.deadline.within(10.0).seconds_left)
            if lost := totals["dropped_blocks:not_uploaded"] - lost_before:
                problem = f"{lost} blocks were dropped on their way to the remote tier"
        stored = totals["stored_blocks:remote"] - stored_before
        return Receipt("the remote tier", stored, "block", problem)

    def cancel(self, erasure: Erasure | None) -> list[_Upload]:
        """Those that it covers, or all. Gives the ones that have to be waited for."""

        def covers(upload: _Upload) -> bool:
            if erasure and erasure.tenant is not None:
                return upload.stems.tenant == erasure.tenant
            return not erasure or upload.born < erasure.before

        for upload in filter(covers, (*self._queue, *self._running)):
            upload.is_cancelled = True
        for upload in [each for each in self._queue if each.is_cancelled]:
            self._end(self._take(upload))
        return [each for each in self._running if each.is_cancelled]

    def have_ended(self, uploads: Iterable[_Upload]) -> bool:
        return not any(upload in self._running for upload in uploads)

    def _start(self) -> None:
        while self._queue and len(self._running) < _MOST_RUNNING:
            self._running.append(upload := self._take(self._queue[0]))
            self._core.tasks.start(self._run(upload))

    def _take(self, upload: _Upload) -> _Upload:
        self._queue.remove(upload)
        self._queued_blocks -= upload.blocks
        return upload

    def _end(self, upload: _Upload) -> None:
        self._core.stats.dropped("not_uploaded", 0 if upload.is_cancelled else upload.blocks)
        self._core.ledger.host.unpin(upload.pinned)
        self.pinned -= len(upload.pinned)

    def _run(self, upload: _Upload) -> Task[None]:
        try:
            yield Wait(seconds=0)  # Off the engine's thread, and after the disk's turn.
            # A script's pins would keep its later blocks out of host memory.
            while self.state == "aside" and not (upload.is_cancelled or upload.pinned):
                yield Wait(seconds=_ASIDE_SECONDS)
            if self.state == "ready":
                with contextlib.suppress(BucketError):
                    yield from self._upload(upload)
        finally:
            self._running.remove(upload)
            self._end(upload)
            self._start()

    def _upload(self, upload: _Upload) -> Task[None]:
        stems = upload.stems
        layout = self._sender.layout
        spans = list(map(stems.span, range(upload.spans)))
        checkpoints = {stems.checkpoint(end): end for end in upload.checkpoints}
        self._keeper.note_use([*spans, *checkpoints])
        first = yield from self._first_in_doubt(stems, spans, checkpoints)
        upload.blocks -= first * len(layout.blocks("span", self.span))
        for at in range(first, len(spans), _WAVE):
            numbers = range(at, min(at + _WAVE, len(spans)))
            wave = {spans[n]: layout.blocks("span", (n + 1) * self.span) for n in numbers}
            if not all((yield from self._all(self._put(upload, *each) for each in wave.items()))):
                return
        wave = {stem: layout.blocks("checkpoint", end) for stem, end in checkpoints.items()}
        yield from self._all(self._put(upload, *each) for each in wave.items())

    def _first_in_doubt(self, stems: Stems, spans: list[str], others: Iterable[str]) -> Task[int]:
        """The first span that may be missing."""
        link = self._link
        known = next((n for n in range(len(spans), 0, -1) if spans[n - 1] in link.present), 0)
        is_broken = link.suspect and any(map(link.suspect.__contains__, spans))
        if known and not is_broken:  # Chains are removed from their ends.
            is_broken = not any(
                (yield from link.ask([spans[known - 1]], link.oldest_allowed(stems)))
            )
        if is_broken:  # Where there is one hole there may be more.
            for stem in (*spans, *others):
                link.present.until.pop(stem, None)
            return 0
        if len(spans) - known > _WAVE:
            known = yield from link.search(
                stems, known, len(spans), lambda count, _: link.trust(spans[count - 1])
            )
        # A writer that fails or dies can leave holes in its last wave.
        return max(known - _WAVE, 0)

    def _put(self, upload: _Upload, stem: str, blocks: Sequence[Block]) -> Task[bool]:
        """Whether the object is now there."""
        while other := self._writing.get(stem):
            yield Wait([other])
        self._writing[stem] = done = Future[bool]()
        try:
            with contextlib.suppress(BucketError):
                if stem not in self._link.present and (
                    yield from self._write(upload, stem, blocks)
                ):
                    self._link.trust(stem)
        finally:
            del self._writing[stem]
            done.set_result(is_there := stem in self._link.present)
        upload.blocks -= len(blocks) * is_there
        return is_there

    def _write(self, upload: _Upload, stem: str, blocks: Sequence[Block]) -> Task[bool]:
        link = self._link
        size = self._sender.layout.piece_blocks

        def may_go_on() -> bool:
            return not upload.is_cancelled and link.state == "ready"

        def send(piece: int) -> Task[bool]:
            some = blocks[piece * size : (piece + 1) * size]
            prompt = upload.stems.prompt
            return self._sender.send(prompt, some, f"{stem}.{piece}", upload.born, may_go_on)

        if not may_go_on():
            return False
        if any((yield from link.ask([stem], link.oldest_allowed(upload.stems)))):
            return True
        later = yield from self._all(map(send, range(1, -(-len(blocks) // size))))
        try:
            return all(later) and (yield from send(0))
        finally:  # Even a write that failed may have left parts, which must not outlive max_age_s.
            self._keeper.note_write(stem, upload.born)

    def _all(self, tasks: Iterable[Task[bool]]) -> Task[list[bool]]:
        if outcomes := list(map(self._core.tasks.submit, tasks)):
            yield Wait(outcomes)
        return [outcome.result() for outcome in outcomes]


def _should_hit(layout: Layout, request: TrackedRequest) -> bool:
    """Whether it computed a prompt that is long enough for a checkpoint."""
    shape = layout.shape
    prompt_tokens = request.prompt.prompt_tokens
    if request.vouchable_tokens < prompt_tokens:
        return False
    sizes = (chain.group.block_size for chain in shape.chains)
    computed = max(len(rows) * size for rows, size in zip(request.rows, sizes, strict=True))
    return computed + shape.alignment > prompt_tokens > layout.span + 2 * shape.alignment


def _ends(core: TierParts, layout: Layout, request: TrackedRequest, junction: int) -> list[int]:
    """Where hits on this request should be able to end.

    Each checkpoint repeats a whole window. So it keeps only those that later prompts are likely to
    need: at the end of the answer, of the prompt, and of what the prompt shares with others.
    """
    ledger = core.ledger
    shape = layout.shape
    prompt = request.prompt
    sizes = [chain.group.block_size for chain in shape.chains]
    tokens = [len(rows) * size for rows, size in zip(request.rows, sizes, strict=True)]
    tokens = [int(min(each, request.vouchable_tokens)) for each in tokens]
    if not shape.sparse or max(tokens) < layout.span:
        return [min(tokens)]
    tiers = ledger.states.tiers
    slot = ledger.host.slot
    held = [
        [1] * (known // group.block_size)  # The bucket may have those that the engine has lost.
        if group.kind == "full"
        else [tiers[row] & GPU or slot[row] for row in ledger.rows(prompt, number)]
        for number, (group, known) in enumerate(zip(shape.groups, tokens, strict=True))
    ]
    limits = {max(tokens), prompt.prompt_tokens - 1 - shape.lookahead, junction}
    ends = (
        longest_hit(
            shape.groups, held, min(limit, max(tokens)), shape.alignment, 0, prompt.prompt_tokens
        )
        for limit in limits
    )
    return sorted({end for end in ends if end >= layout.span})
