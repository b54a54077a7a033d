"""Which hits may start loading, and which have to wait their turn."""

from .engine import Engine
from .loads import Loading
from .lookup import Hit
from .request import HeldBack

_STANDSTILL_PASSES = 16  # Well above the empty steps that a pipeline has between full ones.


class Admission:
    """The hits that vLLM has been offered, and those that it has taken. `LoadPlanner` owns it.

    A request that loads cannot be preempted. So the largest load is left aside, since vLLM has
    checked that it fits, and the others may hold half of the rest of the device's pool.
    """

    def __init__(self, engine: Engine) -> None:
        self.offers: dict[str, Hit] = {}  # Each lasts for as long as vLLM asks for it in each pass.
        self.loading: dict[str, Loading] = {}
        self.parked: dict[str, int] = {}  # The blocks of each request from its load until it runs.
        self.hopeless: set[str] = set()  # vLLM will never find room for their loads.
        self.queue_is_stopped = False  # For the rest of this pass.
        self._engine = engine
        self._offered: set[str] = set()  # In this pass.
        self._idle_passes = 0

    def offer(self, request: str, hit: Hit) -> HeldBack | None:
        """Offer the hit to vLLM. If the request has to wait its turn, the hit is released."""
        # What another request is loading will be a device hit in a moment.
        sharers = (name for name, other in self.loading.items() if self._overlaps(hit, other.hit))
        held_back = HeldBack(hit.size, next(sharers, None))
        if self.must_wait(held_back):
            hit.release()
            return held_back
        self.offers[request] = hit
        self._offered.add(request)
        return None

    def must_wait(self, held_back: HeldBack) -> bool:
        if held_back.behind in self.loading:
            return True
        # Once one waits, so do those behind it, or small loads could starve a large one.
        if self.parked and not self.queue_is_stopped:
            sizes = [held_back.blocks, *self.parked.values()]
            largest = max(sizes)
            are_too_many = len(self.parked) >= self._engine.most_loads
            are_too_large = sum(sizes) - largest > (self._engine.device_blocks - largest) // 2
            self.queue_is_stopped = are_too_many or are_too_large
        return self.queue_is_stopped

    def withdraw(self, request: str) -> None:
        """The request is running, has finished, or is being looked up afresh."""
        self.parked.pop(request, None)
        if hit := self.offers.pop(request, None):
            hit.release()

    def withdraw_old_offer(self, request: str) -> None:
        """Withdraw an offer unless it is of this pass, since vLLM may be about to take that."""
        if request in self.offers and request not in self._offered:
            self.withdraw(request)

    def start(self, request: str, loading: Loading) -> None:
        del self.offers[request]
        self.loading[request] = loading
        self.parked[request] = loading.hit.size

    def end_offers(self) -> None:
        for request in sorted(self.offers):
            self.withdraw_old_offer(request)
        self._offered.clear()

    def end_pass(self, computing: bool) -> None:
        self.end_offers()
        # vLLM keeps blocks reserved for a request whose load failed, and counts them against every
        # later load, that request's own too. Only computing gets the queue moving again.
        idle = self.offers and not computing and not self.loading
        self._idle_passes = self._idle_passes + 1 if idle else 0
        self.hopeless = set(self.offers) if self._idle_passes >= _STANDSTILL_PASSES else set()
        self.queue_is_stopped = False

    def _overlaps(self, hit: Hit, other: Hit) -> bool:
        """Whether the other hit has this one's first block."""
        blocks = next(iter(hit.segments.values())).blocks
        group = blocks.groups[0]
        number = blocks.numbers[0]
        layers = self._engine.shape.groups[group]
        theirs = other.prompt.keys(group)
        first = layers.first_needed(other.end, other.prompt.prompt_tokens)
        within = (
            max(first, other.start // layers.block_size) <= number < other.end // layers.block_size
        )
        return within and 0 not in blocks.tails and theirs[number] == hit.prompt.keys(group)[number]
