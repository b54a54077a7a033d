"""A small tier with a `RequestSink`. It only writes, to one file, in spans of 48 tokens.

It is for one rank of full attention, and refuses the promises that these tests do not need.
"""

import math
import os
from pathlib import Path

from kvtier.tiering._contract.spec import TierSpec
from kvtier.tiering._runtime.receipts import Receipt
from kvtier.tiering._runtime.tasks import ask
from kvtier.tiering._runtime.waiting import Semaphore
from kvtier.tiering._scheduler.metrics import TierMetrics
from kvtier.tiering._scheduler.tier import Tier

from .kinds import BLOCK_TOKENS

SPAN = 48


class SpanSink:
    span = SPAN

    def __init__(self, parts, path):
        self.pinned = 0
        self.queued = 0
        self.lost = 0
        self.written = set()
        self._parts = parts
        self._path = os.fsencode(path)
        self._account = parts.loans.open_account(0.125)
        self._turn = Semaphore()

    def add_running(self, request):
        """It waits for the request's end."""

    def add(self, request, junction=0, pin_from=None):
        ledger = self._parts.ledger
        chain = request.rows[0]
        whole_spans = len(chain) * BLOCK_TOKENS // SPAN
        rows = chain[pin_from or 0 : whole_spans * SPAN // BLOCK_TOKENS]
        # A script's blocks are in host memory alone, so they are pinned before this returns.
        at_hand = list(filter(self._parts.loans.can_lend, rows))
        loan = None if pin_from is None else self._account.borrow(at_hand)
        self.pinned += len(loan.rows) if loan else 0
        self.queued += len(rows)
        ledger.blocks.retain_many(rows)
        self._parts.tasks.start(self._write(rows, loan))

    def _write(self, rows, script_loan):
        yield from self._turn.acquire()
        for start in range(0, len(rows), SPAN // BLOCK_TOKENS):
            yield from self._write_span(rows[start : start + SPAN // BLOCK_TOKENS])
        if script_loan:
            self.pinned -= len(script_loan.rows)
            script_loan.give_back()
        self._parts.ledger.blocks.release(rows)
        self.queued -= len(rows)
        self._turn.release()

    def _write_span(self, rows):
        parts = self._parts
        keys = parts.ledger.keys_of(rows)
        if self.written.issuperset(keys):
            return
        while any(map(parts.ledger.vouching.is_waiting, rows)):
            yield parts.weights_checked.wait(1.0)
        if not all(map(parts.loans.can_lend, rows)):
            self.lost += len(rows)
            return
        loan = self._account.borrow(rows)
        while len(loan.rows) < len(rows):  # Host memory is full of this chain's earlier blocks.
            loan.give_back()
            self._account.make_way(rows, lambda row: False)
            yield parts.tasks.changed.wait(0.01)
            loan = self._account.borrow(rows)
        buffers = loan.buffers((yield from loan.filled()))
        yield from ask(parts.workers.leaders, "append_span", self._path, buffers, seconds=math.inf)
        loan.give_back()
        self.written.update(keys)


class SpanTier(Tier):
    name = "spans"

    def __init__(self, path):
        self._path = path

    def open(self, parts):
        self._tasks = parts.tasks
        self.request_sink = SpanSink(parts, self._path)

    def summary(self):
        return self._path

    def boards(self):
        return []

    def drain(self, terms):
        sink = self.request_sink
        before = len(sink.written)
        yield from self._tasks.changed.until(lambda: not sink.queued, terms.deadline)
        missing = sink.queued + sink.lost
        problem = f"{missing} blocks are not in the spans" if missing else None
        return Receipt("the spans", len(sink.written) - before, "block", problem)

    def erase(self, job):
        yield from ()
        return [Receipt("the spans", 0, "block", "the spans cannot be erased", is_permanent=True)]

    def forget(self, erasure):
        yield from ()

    def drop(self, erase):
        raise NotImplementedError

    def invalidate(self, rows):
        raise NotImplementedError


class SpanSpec(TierSpec):
    name = "spans"
    title = "the spans"
    switch = "spans_file"
    metrics = TierMetrics({}, {})

    spans_file: str | None = None

    @property
    def is_lasting(self):
        return True

    def conflict(self, common):
        return None

    def staging(self, shape):
        return None

    def capacity(self, shape, slot_sizes, common, host_slots):
        return 1 << 30

    def check_machine(self, engines):
        yield from ()

    def build(self, assembly):
        return SpanTier(self.spans_file)

    @staticmethod
    def attach(worker):
        def append_span(path: bytes, buffers: list[int]):
            with Path(os.fsdecode(path)).open("ab") as file:
                file.write(worker.arena.buffers[buffers].tobytes())

        thread = worker.runtime.thread_pool("write", 1)
        worker.handlers.add(thread.submit, append_span=append_span)

    @staticmethod
    def stored_at(addresses, key_files):
        return None

    @staticmethod
    def trial_settings(folder, size):
        return {"spans_file": str(folder / "spans")}
