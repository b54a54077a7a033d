"""Lengthens a local hit with a peer's blocks, without ever blocking the scheduler."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...events._groups import longest_hit
from .._ledger.ledger import Ledger, Prompt
from .._runtime.messages import STALE
from .._runtime.tasks import TaskLoop
from .._scheduler.lookup import Borrowed, Hit, Lookups, NoHit, Patience, Place
from .directory import SHARDS, Holder, pack
from .listing import digest
from .membership import Membership, Seat

LOOKUP_SECONDS = 0.1
"""The longest that a request is held back for the directory."""
LEAST_TOKENS = 128
"""Fewer are computed sooner than they are fetched."""
_SHUN_SECONDS = 10.0


class _Question(NamedTuple):
    blocks: list[tuple[int, int]]  # Each block's group, and its number in the chain.
    reply: Future[list[Any]]


@dataclass(slots=True)
class Inquiry:
    """One request's dealings with the directory, from one lookup to the next."""

    asked: float = 0.0
    questions: list[_Question] = field(default_factory=list)
    over: bool = False  # After a miss, the request does without the pool.
    junction: int = 0  # The furthest that any peer shares the prompt.


class _Offer(NamedTuple):
    actors: list[str]
    held: list[bytearray]  # For each group, by number in the chain.


class Peers:
    def __init__(
        self, ledger: Ledger, tasks: TaskLoop, lookups: Lookups, membership: Membership
    ) -> None:
        self._ledger, self._tasks, self._lookups = ledger, tasks, lookups
        self._membership = membership
        self._shunned: dict[int, float] = {}

    def find(
        self, inquiry: Inquiry, prompt: Prompt, start: int, limit: int, patience: Patience
    ) -> Hit | NoHit:
        """As `Lookups.find`. It says `SOON` for as long as the directory may still answer."""
        age = self._tasks.runtime.now() - inquiry.asked
        answered = all(question.reply.done() for question in inquiry.questions)
        if not answered and age < LOOKUP_SECONDS:
            return NoHit.SOON
        local = self._lookups.find(prompt, start, limit, patience)
        reached, seat = local.end if isinstance(local, Hit) else start, self._membership.seat
        if local is NoHit.SOON or inquiry.over or limit - reached < LEAST_TOKENS:
            return local
        if not seat or not self._membership.peers:
            return local
        if not inquiry.questions:
            inquiry.questions = self._ask(seat, prompt, reached, limit)
            inquiry.asked = self._tasks.runtime.now()
            if isinstance(local, Hit):
                self._lookups.release(local)
            return NoHit.SOON
        if not answered:
            self._tasks.stats.count("late_lookups")
            inquiry.over = True
            return local
        shape, offers = self._ledger.shape, self._offers(inquiry, prompt)
        ends = {
            member: longest_hit(
                shape.groups, offer.held, limit, shape.alignment, reached, prompt.prompt_tokens
            )
            for member, offer in offers.items()
        }
        for offer in offers.values() if shape.sparse else ():
            junction = shape.junction(offer.held.__getitem__, limit, reached)
            inquiry.junction = max(inquiry.junction, junction)
        if max(ends.values(), default=0) - reached < LEAST_TOKENS:
            inquiry.over = True
            return local
        member = max(ends, key=ends.__getitem__)
        if not isinstance(local, Hit):
            local = Hit(start, start, Place([], [], []), Place([], [], []), 0)
        borrowed = Borrowed(member, offers[member].actors, [], [], [])
        return self._lengthen(local, ends[member], prompt, borrowed)

    def failed(self, borrowed: Borrowed, error: str) -> None:
        """A peer that is slow or gone is left alone for a while. One that has evicted is not."""
        if error != STALE:
            self._tasks.stats.fault("peer", f"a peer's blocks could not be fetched: {error}")
            now = self._tasks.runtime.now()
            self._shunned = {member: end for member, end in self._shunned.items() if end > now}
            self._shunned[borrowed.member] = now + _SHUN_SECONDS

    def _ask(self, seat: Seat, prompt: Prompt, start: int, limit: int) -> list[_Question]:
        wanted: list[list[tuple[int, int, int, int]]] = [[] for _ in range(SHARDS)]
        shape = self._ledger.shape
        for g, (group, (_, stride, leaves)) in enumerate(
            zip(shape.groups, shape.chains, strict=True)
        ):
            keys, size = prompt.keys(g), group.block_size
            for n in range(start // size, min(limit // size, len(keys))):
                if -(n + 1) % stride <= leaves:
                    name = digest(keys[n])
                    wanted[name % SHARDS].append((n * size, g, n, name))
        questions = []
        for shard, blocks in enumerate(map(sorted, wanted)):
            reply = seat.helper.call("find", shard, seat.member, pack([b[3] for b in blocks]))
            questions.append(_Question([b[1:3] for b in blocks], reply))
        return questions

    def _offers(self, inquiry: Inquiry, prompt: Prompt) -> dict[int, _Offer]:
        lengths = [len(prompt.keys(g)) for g in range(len(self._ledger.shape.groups))]
        offers, now = dict[int, _Offer](), self._tasks.runtime.now()
        for blocks, reply in inquiry.questions:
            for fields in () if reply.exception() else reply.result():
                member, actors, held = Holder(*fields)
                if self._shunned.get(member, 0.0) > now:
                    continue
                if member not in offers:
                    offers[member] = _Offer(actors, list(map(bytearray, lengths)))
                for (group, number), there in zip(blocks, held, strict=True):
                    offers[member].held[group][number] = there
        return offers

    def _lengthen(self, local: Hit, end: int, prompt: Prompt, borrowed: Borrowed) -> Hit:
        groups = self._ledger.shape.groups
        firsts = [group.first_needed(end, prompt.prompt_tokens) for group in groups]
        for g, group in enumerate(groups):
            first, last = max(firsts[g], local.end // group.block_size), end // group.block_size
            borrowed.keys.extend(prompt.keys(g)[first:last])
            borrowed.groups.extend([g] * (last - first))
            borrowed.numbers.extend(range(first, last))
        # Windows move on with the longer hit, and leave some local blocks behind.
        places = []
        for place, tier in ((local.host, self._ledger.host), (local.disk, self._ledger.disk)):
            kept = [i for i, g in enumerate(place.groups) if place.numbers[i] >= firsts[g]]
            places.append(Place(*([values[i] for i in kept] for values in place)))
            tier.pin(places[-1].rows)
        self._lookups.release(local)
        return Hit(local.start, end, places[0], places[1], local.generation, borrowed)
