"""Peers as a source: it asks the pool's directory, and never blocks the scheduler."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from .._interfaces import Coverage, NoHit, Positions, Query, Segment
from .._runtime.messages import Failure
from .._scheduler.tier import TierParts
from .directory import PARTITIONS, Holder, pack
from .listing import digest
from .membership import Membership, Session

LOOKUP_SECONDS = 0.1
"""The longest that a request is held back for the directory."""
LEAST_TOKENS = 128
"""Fewer are computed sooner than they are fetched."""
_AVOID_SECONDS = 10.0


class _Question(NamedTuple):
    blocks: list[tuple[int, int]]  # Each block's group, and its number in that group.
    reply: Future[list[Any]]


class Peer(NamedTuple):
    member: int
    actors: list[str]  # For each rank, the name of the actor that has its bytes.


@dataclass(slots=True)
class _Inquiry:
    """One request's questions to the directory, kept from one lookup to the next."""

    questions: list[_Question]
    chosen: Peer | None = None
    junction: int = 0  # The furthest that any peer shares the prompt.
    over: bool = False  # After a miss, the request does without peers.

    def is_answered(self) -> bool:
        return all(question.reply.done() for question in self.questions)


class PeerSource:
    """Serves a hit from one `Peer`, which is the segment's `origin`.

    It is in the scheduler's process, under the manager's lock.
    """

    name = "peer"
    route = "peer_to_device"
    in_arena = False
    remote = True
    asks_early = False

    def __init__(self, core: TierParts, membership: Membership) -> None:
        self._core = core
        self._membership = membership
        self._avoided: dict[int, float] = {}

    def probe(self, query: Query) -> Coverage | NoHit:
        inquiry: _Inquiry | None = query.scratch.get(self.name)
        query.junction = max(query.junction, inquiry.junction if inquiry else 0)
        session = self._membership.session
        if not session or not self._membership.peers or (inquiry and inquiry.over):
            return NoHit.MISS
        if query.limit - query.reached < LEAST_TOKENS:
            return NoHit.MISS
        if not inquiry:
            query.scratch[self.name] = asked = _Inquiry(self._ask(session, query))
            late = self._core.tasks.now() + LOOKUP_SECONDS
            query.is_pending = lambda: not asked.is_answered() and self._core.tasks.now() < late
            return NoHit.PENDING
        if inquiry.is_answered():
            return self._choose(inquiry, query)
        self._core.stats.count("late_lookups")
        inquiry.over = True
        return NoHit.MISS

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        """Nothing is reserved at the peer until the workers ask it for the blocks."""
        return Segment(blocks, query.keys_of(blocks), [], query.scratch[self.name].chosen)

    def load_failed(self, segment: Segment, failure: Failure) -> None:
        """A peer that is slow or gone is left alone for a while. One that has evicted is not."""
        if failure.kind != "missing":
            self._core.stats.fault(
                "peer", f"a peer's blocks could not be fetched: {failure.detail}"
            )
            now = self._core.tasks.now()
            self._avoided = {member: end for member, end in self._avoided.items() if end > now}
            self._avoided[segment.origin.member] = now + _AVOID_SECONDS

    def release(self, segment: Segment) -> None:
        pass

    def _ask(self, session: Session, query: Query) -> list[_Question]:
        wanted: list[list[tuple[int, int, int, int]]] = [[] for _ in range(PARTITIONS)]
        for g, (group, chain) in enumerate(
            zip(query.shape.groups, query.shape.chains, strict=True)
        ):
            keys = query.prompt.keys(g)
            size = group.block_size
            for n in range(query.reached // size, min(query.limit // size, len(keys))):
                if -(n + 1) % chain.stride <= chain.leaves:
                    name = digest(keys[n])
                    wanted[name % PARTITIONS].append((n * size, g, n, name))
        questions = []
        for partition, blocks in enumerate(map(sorted, wanted)):
            names = pack([block[3] for block in blocks])
            reply = session.driver.call("find", partition, session.member, names)
            questions.append(_Question([block[1:3] for block in blocks], reply))
        return questions

    def _choose(self, inquiry: _Inquiry, query: Query) -> Coverage | NoHit:
        shape = query.shape
        reached = query.reached
        offers = self._offers(inquiry, query)
        for _, held in offers if shape.sparse else ():
            inquiry.junction = max(inquiry.junction, shape.junction(held, query.limit, reached))
        query.junction = max(query.junction, inquiry.junction)
        ends = [query.reach(held, reached) for _, held in offers]
        if max(ends, default=0) - reached < LEAST_TOKENS:
            inquiry.over = True
            return NoHit.MISS
        inquiry.chosen, held = offers[ends.index(max(ends))]
        return held

    def _offers(self, inquiry: _Inquiry, query: Query) -> list[tuple[Peer, Coverage]]:
        lengths = [len(query.prompt.keys(g)) for g in range(len(query.shape.groups))]
        offers = dict[int, tuple[Peer, list[bytearray]]]()
        now = self._core.tasks.now()
        for blocks, reply in inquiry.questions:
            holders = [] if reply.exception() else msgspec.convert(reply.result(), list[Holder])
            for member, actors, held in holders:
                if self._avoided.get(member, 0.0) > now:
                    continue
                if member not in offers:
                    offers[member] = Peer(member, actors), list(map(bytearray, lengths))
                for (group, number), there in zip(blocks, held, strict=True):
                    offers[member][1][group][number] = there
        return [(peer, list(map(bytes, held))) for peer, held in offers.values()]
