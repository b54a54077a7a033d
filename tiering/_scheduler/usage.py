"""Follows an engine's requests, to tell its operator how the cache is used.

It feeds the parts in `_usage/`: the reasons for misses, the estimates of hits with tiers of other
sizes, each tenant's counts, and the recordings for `kvtier record`.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._ledger.origins import Erasure
from .._policy.base import Answer
from .._runtime.control import TenantUse
from .._runtime.tasks import in_steps
from .._runtime.waiting import Condition, Task, Wait
from .._usage.chains import Chain, short_hashes
from .._usage.other_sizes import TIER_BITS, Claim, OtherSizes
from .._usage.past_prompts import PastPrompts
from .._usage.reasons import Reason, Start, explain
from .._usage.recordings import Record, Recordings
from .._usage.tenants import TenantCounts, Tenants
from .request import RequestState
from .tier import TierParts

_GATHER_SECONDS = 0.05
_TURN_SECONDS = 0.001
_MAX_BACKLOG = 1 << 14  # With more calls waiting than this, new requests are not followed.
_SCANNED_AT_ONCE = 1 << 15
_EVERYTHING = Erasure(before=math.inf)


class End(NamedTuple):
    """How a request has finished."""

    answer: Answer
    computed_tokens: int  # Of the prompt and the answer, those that have KV.
    reason: str


@dataclass(slots=True)
class _Followed:
    """What is kept for a request from its arrival until it has finished."""

    limit: int
    claim: Claim | None = None  # Marks its blocks in `OtherSizes` as awaited, or as running.
    reason: Reason | None = None  # Once it has started.
    start: Start | None = None
    started_at: float = 0.0
    hit_tokens: dict[str, int] = field(default_factory=dict)  # By tier.


class Usage:
    """Keeps the figures on use. The manager's lock guards it.

    The engine's thread only adds calls to a backlog, which keeps its steps short. A task makes
    those calls later, in order.
    """

    def __init__(self, parts: TierParts, capacities: Mapping[str, int]) -> None:
        ledger = parts.ledger
        self._group = ledger.shape.dense_groups[0]
        self._block_size = ledger.shape.chains[self._group].group.block_size
        self.recordings = Recordings(self._block_size)
        self._ledger = ledger
        self._stats = parts.stats
        self._now = parts.tasks.now
        self._slot_bytes = parts.workers.slot_bytes
        slots = {tier: capacities.get(tier, 0) for tier in TIER_BITS}
        device = parts.engine.device_blocks
        self._sizes = OtherSizes(ledger, device, slots)
        self._past = PastPrompts(
            self._block_size, (device + sum(slots.values())) * self._block_size
        )
        self._tenants = Tenants()
        self._followed: dict[RequestState, _Followed] = {}
        self._backlog: deque[Callable[[], None]] = deque()
        self._has_backlog = Condition()
        ledger.host.listen_for_evicted(partial(self._count_evicted, "cpu"))
        ledger.disk.listen_for_evicted(partial(self._count_evicted, "disk"))
        parts.tasks.keep_running(self._run)

    def arrived(self, request: RequestState, limit: int) -> None:
        if len(self._backlog) < _MAX_BACKLOG or request.retention.report:
            followed = self._followed[request] = _Followed(limit)
            self._add(partial(self._enqueue, request, followed))

    def started(self, request: RequestState, cached: int) -> None:
        """vLLM computes the request from this token on. A start after a preemption is ignored."""
        followed = self._followed.get(request)
        if not followed or followed.start:
            return
        prompt_tokens = request.prompt.prompt_tokens
        hindrance = request.hindrance
        if not followed.limit and prompt_tokens > self._block_size:
            hindrance = "not_cacheable"
        followed.start = Start(prompt_tokens, min(cached, prompt_tokens), followed.limit, hindrance)
        followed.started_at = self._now()
        followed.hit_tokens = _hit_tokens(request, followed.start)
        self._add(partial(self._start, request, followed, followed.start))

    def report(self, request: RequestState) -> dict[str, Any] | None:
        """What the client is told of a request, if that has started."""
        followed = self._followed.get(request)
        if not followed or not followed.start:
            return None
        while self._backlog and not followed.reason:
            self._do_next()
        return {
            "tokens": followed.hit_tokens,
            "computed": followed.start.prompt - followed.start.cached,
            "waited_ms": round(1000 * request.attempts.waited, 1),
            "reason": followed.reason,
        }

    def finished(self, request: RequestState, end: End | None) -> None:
        """`end` is None for a request that kvtier has given up on."""
        if followed := self._followed.pop(request, None):
            self._add(partial(self._finish, request, followed, end, self._now()))

    def classified(self, request: RequestState) -> None:
        """The policy has valued the blocks of a finished request."""
        if request.tracked and len(self._backlog) < _MAX_BACKLOG:
            blocks = len(request.tracked.rows[self._group])
            self._add(partial(self._revalue, request, blocks))

    def catch_up(self) -> None:
        while self._backlog:
            self._do_next()

    def forget(self, erasure: Erasure) -> Iterator[None]:
        """Overwrite what the erasure covers. It yields between short steps."""
        self._sizes.forget(erasure)
        self._tenants.forget(erasure.tenants)
        self.recordings.forget(erasure.tenants)
        return self._past.forget(erasure)

    def forget_prompts(self) -> None:
        """Forget all past prompts, since the tiers were emptied, as they would be at any size."""
        self.catch_up()
        for _ in self.forget(_EVERYTHING):
            pass

    def by_tenant(self) -> Task[list[TenantUse]]:
        self.catch_up()
        held: dict[int, Counter[str]] = {}
        for tier, tenants in self._ledger.tenants_in_pieces(_SCANNED_AT_ONCE):
            for tenant, blocks in zip(*np.unique(tenants, return_counts=True), strict=True):
                held.setdefault(int(tenant), Counter())[tier] += int(blocks) * self._slot_bytes
            yield Wait(seconds=0)
        everyone = dict.fromkeys(held, TenantCounts()) | self._tenants.counts
        return [
            TenantUse(
                tenant,
                counts.requests,
                counts.prompt_tokens,
                dict(counts.hit_tokens),
                dict(held.get(tenant, {})),
                dict(counts.evicted_blocks),
            )
            for tenant, counts in everyone.items()
        ]

    def _add(self, call: Callable[[], None]) -> None:
        self._backlog.append(call)
        self._has_backlog.notify()

    def _do_next(self) -> None:
        try:
            self._backlog.popleft()()
        except Exception as bug:  # A purge or a reset may be waiting, and needs none of this.
            self._stats.fault("internal", f"a request's use was not counted: {bug!r}")

    def _run(self) -> Task[None]:
        while True:
            if not self._backlog:
                # The engine's thread may have emptied the backlog itself, to give a report.
                if self._sizes.needs_sweep:
                    yield from in_steps(self._sizes.sweep())
                yield from self._has_backlog.until(lambda: self._backlog)
                yield Wait(seconds=_GATHER_SECONDS)
            while self._backlog:
                self._take_turn()
                yield Wait(seconds=0)
                if self._sizes.needs_sweep:
                    yield from in_steps(self._sizes.sweep())
            # A busy engine adds more during this pause, and so never has to wake the task.
            yield Wait(seconds=_GATHER_SECONDS)

    def _take_turn(self) -> None:
        until = self._now() + _TURN_SECONDS
        while self._backlog:
            self._do_next()
            if self._sizes.needs_sweep or self._now() > until:
                return

    def _keys(self, request: RequestState) -> Sequence[bytes]:
        return self._ledger.link_keys(request.prompt, self._group)

    def _chain(self, request: RequestState, tokens: int) -> Chain:
        keys = self._keys(request)[: tokens // self._block_size]
        root = self._ledger.blocks.find(keys[0]) if keys else 0
        born = self._ledger.origins.born(root) if root else math.ceil(request.arrived)
        return Chain(short_hashes(keys), request.tenant, born)

    def _enqueue(self, request: RequestState, followed: _Followed) -> None:
        if not followed.start:
            followed.claim = self._sizes.enqueue(self._chain(request, followed.limit).hashes)

    def _start(self, request: RequestState, followed: _Followed, start: Start) -> None:
        size = self._block_size
        chain = self._chain(request, start.prompt)
        known = self._past.known(chain.hashes)
        hit_ends_chain = self._ends_chain(request, start.cached // size)
        explanation = explain(self._ledger.shape, start, known, hit_ends_chain)
        followed.reason = explanation.reason
        for reason, tokens in explanation.computed.items():
            self._stats.count("computed_tokens", reason, tokens)
        on_device = followed.hit_tokens.get("gpu", 0) // size
        hits = self._sizes.hits(chain.hashes[: start.limit // size], on_device)
        for name, blocks in hits.items():
            self._stats.count("estimated_hit_tokens", name, blocks * size)
        self._release(followed)
        if request.is_erased:
            return
        counts = self._tenants.of(request.tenant)
        counts.requests += 1
        counts.prompt_tokens += start.prompt
        counts.hit_tokens.update(followed.hit_tokens)
        if request.retention.store:
            self._past.remember(chain, len(chain.hashes))
            followed.claim = self._sizes.start(chain)

    def _ends_chain(self, request: RequestState, blocks: int) -> bool:
        """Whether no other prompt in the host or disk tier goes on from the request's hit.

        `blocks` is the length of that hit. The request's own next block does not count.
        """
        if not blocks:
            return True
        last_and_next = self._keys(request)[blocks - 1 : blocks + 1]
        return not self._ledger.has_other_child(*map(self._ledger.blocks.find, last_and_next))

    def _finish(
        self, request: RequestState, followed: _Followed, end: End | None, time: float
    ) -> None:
        self._release(followed)
        if not end or not followed.start or request.is_erased:
            return
        prompt_tokens = followed.start.prompt
        chain = self._chain(request, max(end.computed_tokens, prompt_tokens))
        if request.retention.store:
            computed = chain._replace(
                hashes=chain.hashes[: end.computed_tokens // self._block_size]
            )
            self._past.remember(computed, prompt_tokens // self._block_size)
            self._sizes.finish(computed, self._keys(request))
        if self.recordings:
            record = Record(
                request.arrived,
                time - followed.started_at,
                prompt_tokens,
                end.answer.tokens,
                end.reason,
                end.answer.ending,
                request.tenant,
                chain.hashes.tobytes(),
            )
            self.recordings.add(record, time)

    def _revalue(self, request: RequestState, blocks: int) -> None:
        """Give `OtherSizes` the request's blocks again, now that the policy has valued them."""
        if request.retention.store and not request.is_erased:
            chain = self._chain(request, blocks * self._block_size)
            self._sizes.finish(chain, self._keys(request))

    def _release(self, followed: _Followed) -> None:
        if followed.claim:
            self._sizes.release(followed.claim)
            followed.claim = None

    def _count_evicted(self, tier: str, rows: Sequence[int]) -> None:
        for tenant, blocks in self._ledger.origins.count_by_tenant(rows):
            self._tenants.of(tenant).evicted_blocks[tier] += blocks


def _hit_tokens(request: RequestState, start: Start) -> dict[str, int]:
    """The tokens that each tier has served. Those from another connector are `external`."""
    loaded = request.attempts.loaded
    left = start.cached - sum(loaded.values())
    on_device = max(min(request.answer.on_device, left), 0)
    tokens = {"gpu": on_device, **loaded, "external": left - on_device}
    return {tier: count for tier, count in tokens.items() if count > 0}
