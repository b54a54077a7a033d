"""Peers as a source: it asks the pool's directory, and never blocks the scheduler."""

import itertools
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from .._interfaces import Coverage, NoHit, Positions, Query, Segment
from .._ledger.origins import Origins
from .._ledger.prompts import tenant_of_prompt
from .._runtime.messages import Failure
from .._runtime.retries import Backoff, Breaker
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Deadline
from .directory import PARTITIONS, Holder, pack
from .listing import digest, partition_of
from .membership import Membership, PoolSession
from .reader import Peer

LOOKUP_SECONDS = 0.1
"""The longest that a request is held back for the directory."""
LEAST_TOKENS = 128
"""Fewer tokens are computed sooner than they are fetched."""
_AVOID_SECONDS = 10.0


class _WantedBlock(NamedTuple):
    """A block that the engine lacks. The directory expects these sorted by `first_token`."""

    first_token: int
    group: int
    number: int
    digest: int


class _Question(NamedTuple):
    """What one partition has been asked."""

    blocks: list[_WantedBlock]
    reply: Future[list[Any]]


class _Offer(NamedTuple):
    peer: Peer
    held: Coverage


class _Load(NamedTuple):
    segment: Segment
    tenant: int


@dataclass(slots=True)
class _Inquiry:
    """One request's questions to the directory, kept from one lookup to the next."""

    questions: list[_Question]
    deadline: Deadline
    chosen: Peer | None = None
    junction: int = 0  # The furthest that any peer shares the prompt.
    has_missed: bool = False  # After a miss, the request does without peers.

    def is_answered(self) -> bool:
        return all(question.reply.done() for question in self.questions)

    def is_pending(self) -> bool:
        return not self.is_answered() and not self.deadline.has_passed


class PeerSource:
    """Serves a hit from one `Peer`, which is the segment's `origin`.

    It is in the scheduler's process, and the manager's lock guards it.
    """

    name = "peer"
    route = "peer_to_device"
    in_arena = False
    remote = True
    asks_early = False

    def __init__(
        self, membership: Membership, origins: Origins, tasks: TaskLoop, stats: Stats
    ) -> None:
        self._origins = origins
        self._loads: dict[int, _Load] = {}  # By `Peer.load`.
        self._numbers = itertools.count()
        self._membership = membership
        self._tasks = tasks
        self._stats = stats
        self._breakers: dict[int, Breaker] = {}  # By member, for the peers that have lately failed.

    def probe(self, query: Query) -> Coverage | NoHit:
        """A request's first lookup asks the directory, and its next takes the best offer.

        The next comes only when `query.is_pending` is false: after the answer or the deadline.
        """
        inquiry: _Inquiry | None = query.scratch.get(self.name)
        if inquiry:
            query.junction = max(query.junction, inquiry.junction)
            if inquiry.has_missed:
                return NoHit.MISS
        session = self._membership.session
        if not session or not self._membership.peers:
            return NoHit.MISS
        if not query.is_worth_asking(query.limit - query.reached, LEAST_TOKENS):
            return NoHit.MISS
        if not inquiry:
            inquiry = _Inquiry(_ask(session, query), self._tasks.deadline(LOOKUP_SECONDS))
            query.scratch[self.name] = inquiry
            query.is_pending = inquiry.is_pending
            return NoHit.PENDING
        if inquiry.is_answered():
            return self._choose(inquiry, query)
        self._stats.count("late_lookups")
        query.place.was_answered_late = True
        inquiry.has_missed = True
        return NoHit.MISS

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        """Name the chosen peer. Nothing is reserved there until the workers ask for the blocks."""
        peer = query.scratch[self.name].chosen._replace(load=next(self._numbers))
        segment = Segment(blocks, query.keys_of(blocks), [], peer)
        self._loads[peer.load] = _Load(segment, tenant_of_prompt(query.prompt))
        return segment

    def fetched(self, number: int, born: int) -> bool:
        """Note the age of blocks that a worker has fetched. False if they may not be used.

        `number` is the `Peer.load` of their segment, and `born` is when the oldest of their chains
        was computed. The age is checked here, because the peer may have no limit on age, or may not
        yet have heard of a purge.
        """
        load = self._loads.get(number)
        if load is None or born < self._origins.oldest_allowed(load.tenant):
            return False
        load.segment.born = min(load.segment.born or born, born)
        return True

    def load_failed(self, segment: Segment, failure: Failure) -> None:
        """Leave a slow or lost peer alone for a while, but not one that has only evicted."""
        if failure.kind == "missing":
            return
        self._stats.fault("peer", f"a peer's blocks could not be fetched: {failure.detail}")
        for member in list(self._breakers):
            if not self._is_avoided(member):
                del self._breakers[member]
        breaker = Breaker(self._tasks.now, Backoff(_AVOID_SECONDS, longest=_AVOID_SECONDS))
        breaker.trip()
        self._breakers[segment.origin.member] = breaker

    def release(self, segment: Segment) -> None:
        self._loads.pop(segment.origin.load, None)

    def _is_avoided(self, member: int) -> bool:
        breaker = self._breakers.get(member)
        return breaker is not None and breaker.seconds_aside > 0

    def _choose(self, inquiry: _Inquiry, query: Query) -> Coverage | NoHit:
        """Take the peer that gives the longest hit, if that is worth fetching."""
        reached = query.reached
        offers = self._offers(inquiry, query)
        if query.shape.sparse:
            # Have vLLM keep window and recurrent state where this prompt parts from the peers'.
            for offer in offers:
                shared = query.shape.junction(offer.held, query.limit, reached)
                inquiry.junction = max(inquiry.junction, shared)
            query.junction = max(query.junction, inquiry.junction)
        ends = [query.reach(offer.held, reached) for offer in offers]
        furthest = max(ends, default=0)
        if not query.is_worth_asking(furthest - reached, LEAST_TOKENS):
            inquiry.has_missed = True
            return NoHit.MISS
        best = offers[ends.index(furthest)]
        inquiry.chosen = best.peer
        return best.held

    def _offers(self, inquiry: _Inquiry, query: Query) -> list[_Offer]:
        """Put the partitions' answers together, into what each peer holds of the prompt."""
        lengths = [len(query.prompt.keys(group)) for group in range(len(query.shape.groups))]
        peers: dict[int, Peer] = {}
        held_by: dict[int, list[bytearray]] = {}
        for blocks, reply in inquiry.questions:
            if reply.exception():
                continue
            for holder in msgspec.convert(reply.result(), list[Holder]):
                member = holder.member
                if self._is_avoided(member):
                    continue
                if member not in peers:
                    peers[member] = Peer(member, holder.actors)
                    held_by[member] = [bytearray(length) for length in lengths]
                held = held_by[member]
                for block, is_held in zip(blocks, holder.held, strict=True):
                    held[block.group][block.number] = is_held
        return [_Offer(peers[member], list(map(bytes, held))) for member, held in held_by.items()]


def _ask(session: PoolSession, query: Query) -> list[_Question]:
    """Ask each partition who holds its share of the blocks that the engine lacks."""
    shape = query.shape
    by_partition: list[list[_WantedBlock]] = [[] for _ in range(PARTITIONS)]
    for group, chain in enumerate(shape.chains):
        keys = query.prompt.keys(group)
        size = shape.groups[group].block_size
        for number in range(query.reached // size, min(query.limit // size, len(keys))):
            # A ledger keeps only the last of every `stride` blocks, and the `leaves` blocks just
            # before that one (see `Chain`). So no peer can have the others.
            blocks_to_link = -(number + 1) % chain.stride
            if blocks_to_link <= chain.leaves:
                name = digest(keys[number])
                block = _WantedBlock(number * size, group, number, name)
                by_partition[partition_of(name)].append(block)
    questions = []
    for partition, blocks in enumerate(by_partition):
        blocks.sort()
        digests = pack([block.digest for block in blocks])
        reply = session.driver.call("find", partition, session.member, digests)
        questions.append(_Question(blocks, reply))
    return questions
