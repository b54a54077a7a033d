"""One engine's cache, without the bytes: the production ledger and policy behind an LRU device."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

from ...events._groups import Group
from ...tiering._ledger.ledger import Ledger
from ...tiering._ledger.residency import Residency
from ...tiering._ledger.shape import Shape
from ...tiering._policy.registry import POLICIES
from .trace import Request


class Sizes(NamedTuple):
    """In blocks, for one engine."""

    device: int = 0
    host: int = 0
    disk: int = 0


class _Prompt(NamedTuple):
    chain: list[bytes]
    prompt_tokens: int

    def keys(self, group: int) -> Sequence[bytes]:
        return self.chain

    def tokens(self, group: int, start: int, end: int) -> Iterable[bytes]:
        return repeat(b"", end - start)

    def extras(self, group: int, start: int, end: int) -> None:
        return None


class SimulatedEngine:
    """Serves one request at a time, and every copy finishes before the next."""

    def __init__(self, sizes: Sizes, policy: str, block_size: int) -> None:
        shape = Shape([Group("full", block_size)], block_size)
        blocks = max(sum(sizes), 1)
        self.ledger = Ledger(shape, blocks, POLICIES[policy](blocks), lambda: self._now)
        self.ledger.host.slots.limit = sizes.host
        self.ledger.disk.slots.limit = sizes.disk
        self._now = 0.0
        self._device: OrderedDict[int, None] = OrderedDict()
        self._device_size = sizes.device

    def places(self, keys: list[bytes]) -> list[int]:
        """The tiers of each block, as bits, as far as the chain is known."""
        tiers = self.ledger.states.tiers
        return [tiers[row] for row in self.ledger.blocks.known(keys)]

    def serve(self, request: Request, keys: list[bytes], now: float) -> int:
        """Returns the number of blocks written to disk."""
        self._now = now
        ledger, device = self.ledger, self._device
        tracked = ledger.begin(_Prompt(keys, request.input_tokens))
        rows = ledger.extend(tracked, 0, len(keys))
        ledger.enter_device([row for row in rows if row not in device])
        # As in an engine, the disk is written before the policy knows how the request ends.
        written = _store(ledger.disk, rows)
        ledger.end(tracked, request.output_tokens)
        # vLLM frees a chain from its end, so that is evicted first.
        for row in reversed(rows):
            device[row] = None
            device.move_to_end(row)
        leaving = [device.popitem(last=False)[0] for _ in range(len(device) - self._device_size)]
        ledger.host.expect(set(leaving))
        _store(ledger.host, leaving[::-1])
        ledger.leave_device(leaving)
        ledger.host.expect(set())
        return written


def _store(tier: Residency, rows: list[int]) -> int:
    placed = tier.reserve(rows) if tier.slots.limit else []
    tier.commit(placed)
    tier.unpin(placed)
    return len(placed)
