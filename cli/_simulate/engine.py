"""One simulated engine: a queue and a device in front of kvtier's real ledger and policy."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import NamedTuple, Self

import msgpack

from ...events._groups import Group
from ...tiering._ledger.awaited import Needs, Waiter
from ...tiering._ledger.ledger import Ledger, TrackedRequest
from ...tiering._ledger.residency import Residency
from ...tiering._ledger.shape import Shape
from ...tiering._ledger.table import HOST
from ...tiering._policy.registry import POLICIES
from .bound import Foresight
from .device import Device
from .trace import Request

MOST_RUNNING = 1024  # vLLM's default for `--max-num-seqs` on large GPUs.


class Sizes(NamedTuple):
    """One engine's tiers, in blocks."""

    device: int = 0
    host: int = 0
    disk: int = 0
    remote: int = 0  # All engines share this one.


class Prompt(NamedTuple):
    """A request as the ledger reads it. Every block has the same tokens."""

    chain: Sequence[bytes]
    prompt_tokens: int
    block_tokens: bytes = b""
    salt: str | None = None

    def keys(self, group: int) -> Sequence[bytes]:
        return self.chain

    def tokens(self, group: int, start: int, end: int) -> Iterable[bytes]:
        return itertools.repeat(self.block_tokens, end - start)

    def extras(self, group: int, start: int, end: int) -> list[bytes] | None:
        return [msgpack.packb([["salt", self.salt]])] if self.salt and not start else None


class Job(NamedTuple):
    """A request that has been sent to an engine."""

    number: int  # Its place in the trace.
    request: Request
    keys: list[bytes]  # Of the prompt's blocks.
    arrived: float
    answer_keys: Sequence[bytes] = ()

    @classmethod
    def of(cls, number: int, request: Request, arrived: float) -> Self:
        keys = request.keys()
        in_prompt = len(request.hashes)
        return cls(number, request, keys[:in_prompt], arrived, keys[in_prompt:])


class Start(NamedTuple):
    """A job that leaves the queue."""

    job: Job
    time: float
    held: list[int]  # For each of its blocks that the engine knows, the tiers that hold it.


class _Running(NamedTuple):
    ends_at: float
    job: Job  # In the heap, the job's `number` settles a tie in `ends_at`.
    tracked: TrackedRequest
    unhashed: int  # Its device blocks that have no row in the ledger.


class SimulatedEngine:
    """An engine that holds no KV, and whose copies take no time.

    If it `is_timed`, a request takes room on the device for its duration, and waits in a queue
    until there is room. Otherwise each request is over as soon as it arrives.
    """

    def __init__(
        self,
        sizes: Sizes,
        policy: str,
        block_size: int,
        is_timed: bool = False,
        on_start: Callable[[Start], None] = lambda _: None,
        foresight: Foresight | None = None,
        tenant_share: float = 1.0,
    ) -> None:
        shape = Shape([Group("full", block_size)], block_size)
        blocks = max(sizes.device + sizes.host + sizes.disk, 1)
        self.ledger = Ledger(
            shape, blocks, POLICIES[policy](blocks), lambda: self._now, tenant_share=tenant_share
        )
        self.ledger.host.slots.limit = sizes.host
        self.ledger.disk.slots.limit = sizes.disk
        self._now = 0.0
        self._is_timed = is_timed
        self._on_start = on_start
        self._foresight = foresight
        self._device = Device(sizes.device)
        self._queue: deque[tuple[Job, Waiter]] = deque()
        self._running: list[_Running] = []  # A heap.

    @property
    def requests(self) -> int:
        """How many are running or waiting."""
        return len(self._running) + len(self._queue)

    @property
    def next_end(self) -> float:
        return self._running[0].ends_at if self._running else math.inf

    def tiers_of(self, keys: list[bytes]) -> list[int]:
        """The tiers that hold each block, as bits, up to the first unknown block."""
        return self.ledger.where.tiers_of(self.ledger.blocks.known(keys))

    def submit(self, job: Job) -> None:
        self._now = job.arrived
        if not self._is_timed:
            self._finish(self._start(job))
        elif not self._queue and self._has_room(job):
            self._run(job)
        else:
            waiter = self.ledger.awaited.new_waiter()
            self.ledger.awaited.join(waiter, partial(self._needs, job))
            self._queue.append((job, waiter))

    def finish_next(self) -> Job:
        """End the request that is due at `next_end`, and give its job.

        Queued requests that then have room are started.
        """
        running = heappop(self._running)
        self._now = running.ends_at
        self._finish(running)
        while self._queue and self._has_room(self._queue[0][0]):
            job, waiter = self._queue.popleft()
            self.ledger.awaited.leave(waiter)
            self._run(job)
        return running.job

    def _needs(self, job: Job) -> Needs:
        rows = self.ledger.blocks.known(job.keys)
        return Needs(rows, job.keys[len(rows)] if len(rows) < len(job.keys) else None)

    def _blocks_of(self, request: Request) -> int:
        tokens = request.input_tokens + request.output_tokens
        return max(-(-tokens // self.ledger.shape.alignment), len(request.hashes))

    def _has_room(self, job: Job) -> bool:
        """Whether a job can start now. An idle engine takes even one larger than its device."""
        if not self._running:
            return True
        known = self.ledger.blocks.known(job.keys)
        fits = self._device.has_room(known, self._blocks_of(job.request))
        return fits and len(self._running) < MOST_RUNNING

    def _run(self, job: Job) -> None:
        ledger = self.ledger
        known = ledger.blocks.known(job.keys)
        lacking = self._device.lacking(known)
        loaded = ledger.where.those_in(lacking, HOST)
        running = self._start(job)
        heappush(self._running, running)
        ledger.awaited.catch_up()
        leaving = self._device.evict()
        blocks = len(running.tracked.rows[0]) + running.unhashed
        computed = blocks - len(known) + len(lacking) - len(loaded)
        for_the_load = max(len(leaving) - computed, 0)
        # The blocks that are loaded stay pinned in the host tier while the device evicts to make
        # room for them. The device's evictions for the computed blocks come after that.
        ledger.host.pin(loaded)
        self._offload(leaving[:for_the_load])
        ledger.host.unpin(loaded)
        self._offload(leaving[for_the_load:])

    def _start(self, job: Job) -> _Running:
        ledger = self.ledger
        request = job.request
        keys = [*job.keys, *job.answer_keys]
        prompt = Prompt(keys, request.input_tokens, salt=request.tenant)
        tracked = ledger.begin(prompt, arrived=job.arrived)
        held = ledger.where.tiers_of(tracked.rows[0][: len(job.keys)])
        self._on_start(Start(job, self._now, held))
        rows = ledger.extend(tracked, 0, len(keys))
        new = self._device.lacking(rows)
        if self._foresight:
            in_answer = len(rows) - len(rows[: len(job.keys)])
            hashes = ledger.blocks.contents.short_hashes(new)
            self._foresight.note_use(len(rows), hashes, in_answer)
        ledger.enter_device(new)
        unhashed = self._blocks_of(request) - len(rows) if self._is_timed else 0
        self._device.use(rows, unhashed)
        # As in an engine, the disk is written before the policy knows how the request ends.
        store(ledger.disk, rows)
        return _Running(self._now + (request.duration or 0), job, tracked, unhashed)

    def _finish(self, running: _Running) -> None:
        self.ledger.end(running.tracked, running.job.request.answer)
        self._device.free(running.tracked.rows[0], running.unhashed)
        self._offload(self._device.evict())

    def _offload(self, leaving: list[int]) -> None:
        ledger = self.ledger
        if not leaving:
            return
        if self._foresight:
            self._foresight.note_evicted(ledger.blocks.contents.short_hashes(leaving))
        ledger.host.expect(set(leaving))
        store(ledger.host, leaving[::-1])
        ledger.leave_device(leaving)
        ledger.host.expect(set())


def store(tier: Residency, rows: list[int]) -> int:
    """Store blocks with no copy to wait for. Returns how many the tier took."""
    placed = tier.reserve(rows) if tier.slots.limit else []
    tier.commit(placed)
    tier.unpin(placed)
    return len(placed)
