"""The queue of requests whose objects are to be written to the bucket."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from .._interfaces import DrainTerms
from .._ledger.ledger import Ledger, Prompt, TrackedRequest
from .._ledger.origins import Erasure
from .._ledger.table import HOST
from .._runtime.receipts import Receipt
from .._runtime.retries import Backoff
from .._runtime.stats import Loss, Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import NEVER, Condition, Deadline, Task, Wait
from .._scheduler.host_loans import Account, Loan
from .errors import BucketError
from .failed_uploads import FailedUploads
from .health import BucketHealth
from .hit_ends import deserves_checkpoint, hit_ends
from .layout import ObjectLayout, Stems
from .object_writer import ObjectWriter, Upload

TITLE = "the remote tier"
_MOST_QUEUED = 1024
_MOST_QUEUED_BLOCKS = 1 << 20
_MOST_RUNNING = 32
_FIRST_RETRY_PAUSE = 10.0
_LONGEST_RETRY_PAUSE = 300.0
_EVICTED = Loss(f"left memory before they were written to {TITLE}", is_overload=True)
_FORGOTTEN = Loss(f"were given up while {TITLE} was failing")


class Uploads:
    """The bucket as a `RequestSink`, in the scheduler's process. The manager's lock guards it."""

    def __init__(
        self,
        writer: ObjectWriter,
        layout: ObjectLayout,
        stems_of: Callable[[Prompt], Stems],
        health: BucketHealth,
        ledger: Ledger,
        script_account: Account,
        can_read_back: Callable[[int], bool],
        changed: Condition,
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        self.span = layout.span
        self.pinned = 0
        self._writer = writer
        self._layout = layout
        self._stems_of = stems_of
        self._health = health
        self._ledger = ledger
        self._script_account = script_account
        self._can_read_back = can_read_back
        self._changed = changed
        self._tasks = tasks
        self._stats = stats
        self._queue = deque[Upload]()
        self._queued_blocks = 0  # Of the uploads in `_queue`.
        self._running = list[Upload]()
        self._failed = FailedUploads(_MOST_QUEUED, _MOST_QUEUED_BLOCKS)
        self._given_up = 0  # The blocks of failed uploads that are lost, since the last drain.
        self._growing: dict[TrackedRequest, Upload] = {}  # The uploads of running requests.
        tasks.keep_running(self._retry_after_outages)
        tasks.keep_running(self._retry_when_there_is_time)

    @property
    def queued(self) -> int:
        """The blocks that may still have to be written. It is 0 only if no upload is left."""
        return sum(max(upload.blocks, 1) for upload in (*self._queue, *self._running))

    def add_running(self, request: TrackedRequest) -> None:
        """Queue the spans that a running request has filled. If they fail, `add` tries again."""
        if not request.retention.store or self._health.state != "ready":
            return
        shape = self._layout.shape
        tokens = min(request.tokens_in(shape, shape.dense_groups), request.vouchable_tokens)
        if spans := int(tokens) // self.span:
            upload = self._upload_of(request, spans, [])
            upload.is_final = False
            if not self._grow(request, upload):
                self._growing[request] = upload
                self._enqueue(upload)

    def add(self, request: TrackedRequest, junction: int = 0, pin_from: int | None = None) -> None:
        """Queue a finished request, and drop the oldest ones if the queue is then too long."""
        is_wanted = request.retention.store and self._health.state != "off"
        upload = self._plan(request, junction) if is_wanted else None
        if upload and not self._grow(request, upload):
            if pin_from is not None:
                upload.loan = self._pin_for_script(request.rows[0][pin_from:])
            self._enqueue(upload)
        self._growing.pop(request, None)

    def drain(self, terms: DrainTerms) -> Task[Receipt]:
        """Try the failed uploads again, and wait for those and for the ones that are queued now.

        Later uploads and those of running requests are not waited for, or a drain would never end
        under steady traffic.
        """
        totals = self._stats.totals
        stored_before = totals["stored_blocks:remote"]
        present = [each for each in (*self._running, *self._queue) if each.is_final]
        # The retries are queued only afterwards. In a full queue, they would push these out.
        yield from self._await(present, terms)
        retries = self._try_again()
        retries += [each for each in (*self._running, *self._queue) if each.is_retry]
        yield from self._await(retries, terms)
        # An upload that is over needs no further check: it has succeeded, has a retry, or is
        # counted in `_given_up`. The exception is one that lost blocks.
        unsettled = [each for each in present if not each.is_over or each.has_lost_blocks]
        awaited = [each for each in (*unsettled, *retries) if not each.is_cancelled]
        problem = self._obstacle(awaited)
        is_overload = self._has_only_lost_blocks(awaited)
        self._given_up = 0
        stored = totals["stored_blocks:remote"] - stored_before
        return Receipt(TITLE, stored, "block", problem, is_overload=is_overload)

    def cancel(self, erasure: Erasure | None) -> list[Upload]:
        """Cancel the uploads that the erasure covers, or all. Gives those that have yet to end."""
        for upload in (*self._queue, *self._running):
            if erasure is None or _covers(erasure, upload):
                upload.is_cancelled = True
        self._failed.discard(lambda upload: erasure is None or _covers(erasure, upload))
        for upload in [each for each in self._queue if each.is_cancelled]:
            self._drop(upload)
        self._changed.notify()
        return [upload for upload in self._running if upload.is_cancelled]

    def stop(self, erasure: Erasure, deadline: Deadline) -> Task[bool]:
        """Cancel the uploads that the erasure covers, and tell whether they have ended in time."""
        cancelled = self.cancel(erasure)

        def have_ended() -> bool:
            return not any(upload in self._running for upload in cancelled)

        return (yield from self._changed.until(have_ended, deadline))

    def _plan(self, request: TrackedRequest, junction: int) -> Upload | None:
        """The upload of a request's objects. None if it has too few blocks for one."""
        layout = self._layout
        ends = hit_ends(self._ledger, layout, request, junction, self._can_read_back)
        if not ends and deserves_checkpoint(layout, request):
            self._stats.dropped("not_uploaded", sum(map(len, request.rows)), _EVICTED)
        spans = max(ends, default=0) // layout.span
        if not spans:
            return None
        return self._upload_of(request, spans, ends if layout.shape.sparse else [])

    def _upload_of(self, request: TrackedRequest, spans: int, checkpoints: list[int]) -> Upload:
        blocks = self._blocks_in(spans, checkpoints)
        born = min(self._ledger.origins.born(rows[0]) for rows in request.rows if rows)
        stems = self._stems_of(request.prompt).detached()
        return Upload(stems, spans, checkpoints, born, loan=None, blocks=blocks)

    def _grow(self, request: TrackedRequest, later: Upload) -> bool:
        """Extend the request's earlier upload to do the work of `later` too.

        The result is False if the request has no upload that can still go on.
        """
        upload = self._growing.get(request)
        if upload is None or upload.is_over or upload.is_cancelled or upload.has_lost_blocks:
            return False
        spans = max(upload.spans, later.spans)
        more = self._blocks_in(spans - upload.spans, later.checkpoints)
        if upload not in self._running:
            self._queued_blocks += more
        upload.blocks += more
        upload.stems = later.stems
        upload.spans = spans
        upload.checkpoints = later.checkpoints
        upload.born = min(upload.born, later.born)
        upload.is_final = later.is_final
        self._keep_queue_bounded()
        return True

    def _blocks_in(self, spans: int, checkpoints: list[int]) -> int:
        in_checkpoints = sum(len(self._layout.blocks("checkpoint", end)) for end in checkpoints)
        return spans * self._layout.span_blocks + in_checkpoints

    def _enqueue(self, upload: Upload) -> None:
        self._queue.append(upload)
        self._queued_blocks += upload.blocks
        self._start_more()
        self._keep_queue_bounded()

    def _keep_queue_bounded(self) -> None:
        while len(self._queue) > _MOST_QUEUED or self._queued_blocks > _MOST_QUEUED_BLOCKS:
            oldest = self._queue[0]
            self._drop(oldest)

    def _await(self, uploads: list[Upload], terms: DrainTerms) -> Task[None]:
        waiting = deque(uploads)

        def is_over() -> bool:
            while waiting and waiting[0].is_over:
                waiting.popleft()
            return not waiting or (self._health.state != "ready" and not terms.awaits_recovery)

        yield from self._changed.until(is_over, terms.deadline)

    def _try_again(self) -> list[Upload]:
        """Queue the failed uploads again, and give the new uploads."""
        failed, forgotten = self._failed.take()
        if forgotten:
            self._given_up += forgotten
            self._stats.losses[_FORGOTTEN] += forgotten
        retries = []
        for upload in failed:
            blocks = self._blocks_in(upload.spans, upload.checkpoints)
            retries.append(replace(upload, loan=None, blocks=blocks, is_over=False, is_retry=True))
            self._enqueue(retries[-1])
        return retries

    def _retry_after_outages(self) -> Task[None]:
        """Retry the failed uploads as soon as an outage ends, before their blocks are evicted."""
        while True:
            yield from self._changed.until(lambda: self._health.state == "aside")
            yield from self._changed.until(lambda: self._health.state == "ready")
            self._try_again()

    def _retry_when_there_is_time(self) -> Task[None]:
        """Retry the failed uploads after a pause, once the queue is empty.

        Uploads also fail without an outage, as when the queue has had no room for them.
        """
        backoff = Backoff(_FIRST_RETRY_PAUSE, _LONGEST_RETRY_PAUSE)

        def has_time() -> bool:
            return self._health.state == "ready" and not self._queue

        while True:
            if not self._failed:
                backoff.reset()
            yield from self._changed.until(lambda: self._failed)
            yield Wait(seconds=backoff.take())
            yield from self._changed.until(has_time)
            yield from self._await(self._try_again(), DrainTerms(NEVER))

    def _pin_for_script(self, rows: list[int]) -> Loan | None:
        in_host = self._ledger.where.those_in(rows, HOST)
        if not in_host:
            return None
        loan = self._script_account.borrow(in_host)
        self.pinned = self._script_account.held
        return loan

    def _obstacle(self, awaited: list[Upload]) -> str | None:
        """Why a drain that has waited for these uploads has not succeeded, if it has not."""
        state = self._health.state
        unwritten = f"up to {_blocks_left(awaited)} blocks are not in {TITLE}"
        if state != "ready":
            return f"{unwritten}, as it is {state}"
        if not all(each.is_over for each in awaited):
            return f"{unwritten}, as the time is up"
        if any(each.blocks and not each.has_lost_blocks for each in awaited):
            return f"{unwritten}, as they could not be written"
        if any(each.blocks for each in awaited):
            return f"{unwritten}, as they left memory first"
        if self._given_up:
            return f"up to {self._given_up} blocks left memory while {TITLE} was failing"
        return None

    def _has_only_lost_blocks(self, awaited: list[Upload]) -> bool:
        """Whether the bucket has taken every block of these uploads that was still in memory."""
        unfinished = (each for each in awaited if each.blocks or not each.is_over)
        is_healthy = self._health.state == "ready" and not self._given_up
        return is_healthy and all(each.is_over and each.has_lost_blocks for each in unfinished)

    def _start_more(self) -> None:
        while self._queue and len(self._running) < _MOST_RUNNING:
            upload = self._queue.popleft()
            self._queued_blocks -= upload.blocks
            self._running.append(upload)
            self._tasks.start(self._run(upload))

    def _drop(self, upload: Upload) -> None:
        """End an upload that has not started."""
        self._queue.remove(upload)
        self._queued_blocks -= upload.blocks
        self._end(upload)

    def _end(self, upload: Upload) -> None:
        """Count the blocks that the upload has not written, and give back its loan."""
        upload.is_over = True
        if not upload.is_final:
            self._growing = {key: each for key, each in self._growing.items() if each is not upload}
        elif upload.blocks and not upload.is_cancelled:
            self._note_failure(upload)
        if upload.loan:
            upload.loan.give_back()
            self.pinned = self._script_account.held

    def _note_failure(self, upload: Upload) -> None:
        """Keep an upload for a retry, unless its blocks are lost. The metric counts it once."""
        if not upload.is_retry:
            self._stats.dropped("not_uploaded", upload.blocks)
        if not upload.has_lost_blocks:
            self._failed.add(upload)
            return
        self._stats.losses[_EVICTED] += upload.blocks
        if upload.is_retry:
            self._given_up += upload.blocks

    def _run(self, upload: Upload) -> Task[None]:
        health = self._health
        try:
            # This moves the work off the engine's thread, and lets the disk tier go first.
            yield Wait(seconds=0)
            # A script's upload does not sit out an outage, since its pins would keep the script's
            # later blocks out of host memory.
            if not upload.loan:
                yield from self._changed.until(
                    lambda: health.state != "aside" or upload.is_cancelled
                )
            if health.state == "ready":
                with contextlib.suppress(BucketError):  # The finder has counted it.
                    yield from self._writer.write(upload)
        finally:
            self._running.remove(upload)
            self._end(upload)
            self._start_more()
            self._changed.notify()


def _blocks_left(uploads: list[Upload]) -> int:
    """The most blocks that these uploads have left unwritten. Several can have the same block."""
    keys: set[tuple[int, bytes]] = set()
    for upload in (each for each in uploads if each.blocks):
        layout = upload.stems.layout
        for number, group in enumerate(layout.shape.groups):
            count = upload.spans * layout.span // group.block_size
            keys.update((number, key) for key in upload.stems.prompt.keys(number)[:count])
    return min(len(keys), sum(upload.blocks for upload in uploads))


def _covers(erasure: Erasure, upload: Upload) -> bool:
    return erasure.covers(upload.stems.tenant, upload.born)
