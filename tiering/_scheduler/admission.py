"""Which hits may start loading, and which have to wait their turn.

A *pass* is one walk of vLLM's scheduler through its queue of waiting requests, which happens once a
step. A hit is *offered* when a lookup has reported it to vLLM. A request is *parked* from the start
of its load until vLLM runs it: it occupies device blocks, but computes nothing.
"""

from .engine import Engine
from .loads import Loading
from .lookup import Hit
from .request import HeldBack

_STANDSTILL_PASSES = 16  # Well above the empty steps that a pipeline has between full ones.


class Admission:
    """The hits that vLLM has been offered, and those that it has taken. `LoadPlanner` owns it.

    vLLM cannot preempt a parked request, so parked requests must not fill the device. The largest
    load is exempt, since vLLM has checked that it fits. The other loads together may take half of
    the device blocks that the largest leaves.

    vLLM runs parked requests in its own order, and stops at one that has no room. If it has been
    told not to reserve room for whole prompts, all parked requests must therefore fit at once.
    """

    def __init__(self, engine: Engine) -> None:
        # By request. An offer ends after a pass that does not repeat it.
        self.offers: dict[str, Hit] = {}
        self.loading: dict[str, Loading] = {}
        self.parked: dict[str, int] = {}  # How many device blocks each parked request occupies.
        self._to_run: dict[str, int] = {}  # Each parked request's `HeldBack.blocks_to_run`.
        self.hopeless: set[str] = set()  # Requests for whose loads vLLM will never find room.
        self.queue_is_stopped = False  # Whether all further hits in this pass have to wait.
        self._engine = engine
        self._offered: set[str] = set()  # The requests that were offered a hit in this pass.
        # How many passes in a row had offers, but no load and nothing to compute.
        self._idle_passes = 0

    def offer(self, request: str, hit: Hit) -> HeldBack | None:
        """Offer the hit to vLLM, and return None.

        If the request has to wait its turn, this releases the hit instead, and returns what
        `must_wait` needs in order to ask again.
        """
        # What another request is loading will be a device hit in a moment.
        sharers = (name for name, other in self.loading.items() if self._overlaps(hit, other.hit))
        held_back = HeldBack(hit.size, next(sharers, None), self._blocks_to_run(hit))
        if self.must_wait(held_back):
            hit.release()
            return held_back
        self.offers[request] = hit
        self._offered.add(request)
        return None

    def must_wait(self, held_back: HeldBack) -> bool:
        """Whether a hit has to wait for a load of the same prefix, or for room on the device.

        If it has to wait for room, this also stops the queue for the rest of the pass.
        """
        if held_back.behind in self.loading:
            return True
        # Once one waits, so do those behind it, or small loads could starve a large one.
        if self.parked and not self.queue_is_stopped:
            sizes = [held_back.blocks, *self.parked.values()]
            largest = max(sizes)
            are_too_many = len(self.parked) >= self._engine.most_loads
            are_too_large = sum(sizes) - largest > (self._engine.device_blocks - largest) // 2
            self.queue_is_stopped = are_too_many or are_too_large or self._could_stall(held_back)
        return self.queue_is_stopped

    def withdraw(self, request: str) -> None:
        """Release the request's offer, and stop counting the request as parked.

        Call it when the request runs, finishes, or is looked up afresh.
        """
        self.parked.pop(request, None)
        self._to_run.pop(request, None)
        if hit := self.offers.pop(request, None):
            hit.release()

    def withdraw_old_offer(self, request: str) -> None:
        """Withdraw an offer from an earlier pass. vLLM may be about to take one from this pass."""
        if request in self.offers and request not in self._offered:
            self.withdraw(request)

    def start(self, request: str, loading: Loading) -> None:
        del self.offers[request]
        self.loading[request] = loading
        self.parked[request] = loading.hit.size
        self._to_run[request] = self._blocks_to_run(loading.hit)

    def end_offers(self) -> None:
        """Withdraw the offers that this pass has not made or repeated."""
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

    def _could_stall(self, held_back: HeldBack) -> bool:
        """Whether the parked requests and this one might not all have room for a first step."""
        if self._engine.reserves_prompts:
            return False
        blocks = held_back.blocks_to_run + sum(map(self._to_run.__getitem__, self.parked))
        return blocks > self._engine.device_blocks

    def _blocks_to_run(self, hit: Hit) -> int:
        """The blocks of the whole hit, vLLM's own part included, and of one step after it."""
        blocks = 0
        for number, group in enumerate(self._engine.shape.groups):
            # A drafter's tokens can take one block more than the request's own.
            in_request = len(hit.prompt.keys(number)) + 2
            after_a_step = -(-(hit.end + self._engine.step_tokens) // group.block_size) + 1
            blocks += min(in_request, after_a_step) - group.first_needed(hit.end)
        return blocks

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
