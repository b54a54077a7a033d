"""Waits until the sinks have all that is cached."""

from collections.abc import Sequence

from .._config.settings import SetupError
from .._interfaces import RequestSink
from .._ledger.table import GPU
from .._runtime.tasks import Task, Wait
from .chores import Chores
from .core import Core
from .weight_checks import WeightChecks
from .write_behind import WriteBehind

_LOSSES = ("not_flushed", "disk_refused", "too_long", "untracked", "not_uploaded")
_REFUSED = "dropped_blocks:disk_refused"
_NOT_UPLOADED = "dropped_blocks:not_uploaded"


class Drain:
    """The manager owns it, and runs its methods as tasks."""

    def __init__(
        self,
        core: Core,
        chores: Chores,
        weights: WeightChecks,
        writers: Sequence[WriteBehind],
        request_sinks: Sequence[RequestSink],
    ) -> None:
        self._core = core
        self._chores = chores
        self._weights = weights
        self._writers = writers
        self._request_sinks = request_sinks
        self._losses = 0

    def flush(self, seconds: float) -> Task[bool]:
        """False also if any block has been lost on its way since the last call."""
        if not self._writers and not self._request_sinks:
            raise SetupError(
                "kvtier: there is no disk tier to write to: set disk_path or remote_url"
            )
        deadline = self._core.now() + seconds
        if not (yield from self._check_weights(deadline)):
            return False
        if (yield from self._write_all(deadline, is_patient=True)):
            return False
        if (yield from self._upload_all(deadline, is_patient=True)):
            return False
        before = self._losses
        self._losses = self._lost()
        return self._losses == before and all(w.sink.state == "ready" for w in self._writers)

    def run(self, seconds: float, is_patient: bool = True) -> Task[str | None]:
        """Gives what is left unwritten, and why. A tier may refuse what its blocks outrank.

        Unless it is patient, it gives up on a sink that is set aside or has used up its limit.
        """
        totals = self._core.stats.totals
        before = totals[_REFUSED]
        lost = totals[_NOT_UPLOADED]
        deadline = self._core.now() + seconds
        if not (yield from self._check_weights(deadline)):
            return "the latest blocks are not written, as the weights could not be checked in time"
        for writer in self._writers:
            writer.offer_again()
        unfinished = yield from self._write_all(deadline, is_patient)
        problem = yield from self._upload_all(deadline, is_patient)
        for writer in self._writers:
            left = f"{len(writer.backlog) + writer.writing} blocks are not written"
            if writer.sink.state != "ready":
                return f"{left}, as the disk tier is {writer.sink.state}"
            if writer in unfinished:
                why = "disk_write_limit is used up" if writer.is_held_back else "the time is up"
                return f"{left}, as {why}"
            if writer.sink.is_short and (refused := totals[_REFUSED] - before):
                return f"{refused} blocks are not written, as the drive is full"
        if not problem and (lost := totals[_NOT_UPLOADED] - lost):
            return f"{lost} blocks were dropped on their way to the remote tier"
        return problem

    @property
    def has_work(self) -> bool:
        """Whether some block has yet to reach a sink."""
        if self._core.ledger.vouching.needs_check:
            return True
        if any(writer.waiting or writer.writing for writer in self._writers):
            return True
        return any(sink.queued for sink in self._request_sinks)

    def save_from_device(self, seconds: float) -> Task[None]:
        """The device is about to be emptied, so copy what a sink may still need to host memory."""
        core = self._core
        ledger = core.ledger
        deadline = core.now() + seconds
        is_checked = yield from self._weights.confirm(deadline, is_patient=False)
        if not is_checked or ledger.vouching.is_over:
            return
        rows = ledger.blocks.where(ledger.states.tiers, GPU)
        rows = list(filter(ledger.vouching.is_vouched, rows))
        if not any(sink.queued for sink in self._request_sinks):
            rows = list({row: None for w in self._writers for row in w.sink.lacking(rows)})
        core.offloader.stage(sorted(rows, key=ledger.blocks.depth.__getitem__), force=False)
        if copies := dict.fromkeys(copy.settled for copy in core.offloader.arriving.values()):
            yield Wait(list(copies), max(deadline - core.now(), 0.0))

    def _check_weights(self, deadline: float) -> Task[bool]:
        self._chores.finish()
        return (yield from self._weights.confirm(deadline))

    def _upload_all(self, deadline: float, is_patient: bool) -> Task[str | None]:
        for sink in self._request_sinks:
            while sink.queued and self._core.now() < deadline:
                if sink.state != "ready" and not is_patient:
                    break
                yield from self._poll()
            if sink.state != "ready" or sink.queued:
                why = "the time is up" if sink.state == "ready" else f"it is {sink.state}"
                return f"up to {sink.queued} blocks are not in the remote tier, as {why}"
            yield from sink.sync(max(deadline - self._core.now(), 0.0))
        return None

    def _poll(self) -> Task[None]:
        with self._weights.hurried():
            yield Wait(seconds=0.005)

    def _write_all(self, deadline: float, is_patient: bool) -> Task[list[WriteBehind]]:
        """Gives the writers that have not finished. Blocks that come during a sync do not count."""
        self._chores.finish()
        seconds = max(deadline - self._core.now(), 0.0)
        hopeless = ("off",) if is_patient else ("off", "aside")

        def is_busy(writer: WriteBehind) -> bool:
            gives_up = writer.is_held_back and not writer.writing and not is_patient
            return not (writer.idle or writer.sink.state in hopeless or gives_up)

        while busy := list(filter(is_busy, self._writers)):
            if self._core.now() >= deadline:
                return busy
            yield from self._poll()
        unfinished = [writer for writer in self._writers if not writer.idle]
        for writer in self._writers:
            if is_patient or writer.sink.state == "ready":
                yield from writer.sink.sync(seconds)
        return unfinished

    def _lost(self) -> int:
        return sum(self._core.stats.totals[f"dropped_blocks:{reason}"] for reason in _LOSSES)
