"""What `kvtier simulate` measures: one setup, or a sweep of sizes beside LRU and the bound."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...tiering._config.sizes import format_size
from .clairvoyant import clairvoyant_hit_rate
from .engine import Sizes
from .replay import Result, Setup, replay
from .trace import Trace

_DOUBLINGS = 3  # Of a sweep, each way from its middle.


class Point(NamedTuple):
    """The hit rates at one size of the swept tier."""

    label: str
    setup: Setup
    result: Result
    lru: float
    clairvoyant: float


class Study(NamedTuple):
    trace: Trace
    bytes_per_token: int | None  # Without a model, sizes are in tokens.

    def blocks(self, size: int) -> int:
        return size // (self.trace.block_size * (self.bytes_per_token or 1))

    def label(self, tokens: int) -> str:
        if self.bytes_per_token:
            return format_size(tokens * self.bytes_per_token)
        return f"{tokens:,} tokens"

    def sweep_sizes(self, middle: int, engines: int) -> list[int]:
        """Doublings around `middle`, or if that is 0, up to where nearly everything fits."""
        if not middle:
            tokens = self.trace.distinct_blocks() * self.trace.block_size // engines
            whole = max(tokens, self.trace.block_size) * (self.bytes_per_token or 1)
            middle = max(1 << whole.bit_length() - 1 >> _DOUBLINGS, 1)
        sizes = (middle << step >> _DOUBLINGS for step in range(2 * _DOUBLINGS + 1))
        return [size for size in sizes if self.blocks(size)]

    def measure(self, setup: Setup, size: int, tick: Callable[[], object]) -> Point:
        """With the slowest tier of `setup` at this size."""
        sizes = setup.sizes._replace(**{swept_tier(setup.sizes): self.blocks(size)})
        setup = setup._replace(sizes=sizes)
        result = lru = replay(self.trace, setup, tick=tick)
        if setup.policy != "lru":
            lru = replay(self.trace, setup._replace(policy="lru"), tick=tick)
        bound = clairvoyant_hit_rate(self.trace, sum(sizes) * setup.engines)
        label = format_size(size) if self.bytes_per_token else f"{size:,}"
        return Point(label, setup, result, lru.hit_rate, bound)

    def record(self, setup: Setup, result: Result) -> dict[str, Any]:
        """As `--json` prints it."""
        width, written = self.bytes_per_token, result.disk_written_tokens
        tokens = {tier: n * self.trace.block_size for tier, n in setup.sizes._asdict().items()}
        return {
            "hit_rate": result.hit_rate,
            "policy": setup.policy,
            "engines": setup.engines,
            "routing": setup.routing,
            "requests": len(self.trace.requests),
            "input_tokens": result.input_tokens,
            "hit_tokens": result.hit_tokens,
            "capacity_tokens": tokens,
            "bytes_per_token": width,
            "disk_written_tokens": written,
            "disk_written_bytes": written * width if width else None,
            "seconds": self.seconds,
        }

    @property
    def seconds(self) -> float:
        return max(request.time for request in self.trace.requests)


def swept_tier(sizes: Sizes) -> str:
    return "disk" if sizes.disk else "host"
