"""Runs a trace at one size or a sweep of sizes, and prints the result."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...tiering._config.sizes import format_size
from ...tiering._policy.registry import DEFAULT_POLICY, POLICIES
from .._model_size import ModelSize
from .._terminal import name_tiers, progress_bar, warn
from .clock import SECONDS_A_DAY
from .notes import Notes
from .plot import Point, svg_plot, text_plot
from .replay import ROUTINGS, Result, Setup, Sizes, clairvoyant_hit_rate, replay
from .trace import Trace

_DOUBLINGS = 3  # Of a sweep, each way from its middle.


def choose_setup(policy: str | None, engines: int, routing: str) -> Setup:
    """Checks the options, before a long log is read. The sizes need its block size."""
    policy = DEFAULT_POLICY if policy is None else policy
    for option, name, names in (("policy", policy, POLICIES), ("routing", routing, ROUTINGS)):
        if name not in names:
            raise ValueError(f"--{option} must be one of {', '.join(names)}, not {name!r}")
    return Setup(Sizes(), policy, engines, routing)


class Simulation:
    """A trace and the tiers' sizes. They are in bytes, or in tokens if there is no model."""

    def __init__(self, trace: Trace, sizes: dict[str, int], model: ModelSize | None) -> None:
        self._trace = trace
        self._sizes = sizes
        self._token_bytes = model.bytes_per_token if model else None
        self._block = trace.block_size * (self._token_bytes or 1)  # In the unit of the sizes.
        self._notes = Notes(trace, model.kinds if model else None)
        if objection := self._notes.objection():
            warn("simulate", objection)
        for tier in (name_tiers(tier) for tier, size in sizes.items() if 0 < size < self._block):
            block = self._label(trace.block_size)
            warn("simulate", f"the {tier} tier holds nothing: a block is {block}")

    def sized(self, setup: Setup) -> Setup:
        sizes = Sizes(**{tier: size // self._block for tier, size in self._sizes.items()})
        if setup.routing == "pool" and sizes.device and not sizes.host:
            warn("simulate", "a real pool also needs a host tier, through which blocks are lent")
        return setup._replace(sizes=sizes)

    def once(self, setup: Setup, as_json: bool) -> None:
        with progress_bar("Replaying", len(self._trace.requests)) as advance:
            result = replay(self._trace, setup, advance=advance)
        if as_json:
            print(json.dumps(self._record(setup, result)))
        else:
            print(*self._summary(setup, result), *self._notes.lines(), sep="\n")

    def sweep(self, setup: Setup, as_json: bool, plot: Path | None) -> None:
        """Vary the size of the slowest tier, and compare with LRU and the clairvoyant bound."""
        tier = "disk" if setup.sizes.disk else "host"
        given = self._sizes[tier] if getattr(setup.sizes, tier) else 0
        middle = given or self._default_middle(setup.engines)
        doublings = (middle << step >> _DOUBLINGS for step in range(2 * _DOUBLINGS + 1))
        sizes = [size for size in doublings if size >= self._block]
        replays = len(sizes) * len({setup.policy, "lru"})
        with progress_bar("Replaying", replays * len(self._trace.requests)) as advance:
            points = [self._point(setup, tier, size, advance) for size in sizes]
        axis = f"{tier} size" if self._token_bytes else "tokens"
        if as_json:
            records = [
                self._record(point.setup, point.result)
                | {"lru_hit_rate": point.lru, "clairvoyant_hit_rate": point.clairvoyant}
                for point in points
            ]
            top = records[sizes.index(given)] if given else self._notes.fields()
            print(json.dumps(top | {"sweep": records}))
        else:
            table = text_plot(points, axis, self._label)
            print(self._headline(setup), *self._notes.lines(), table, sep="\n")
        if plot:
            try:
                plot.write_text(svg_plot(points, axis.capitalize()), "utf-8")
            except OSError as error:
                raise ValueError(f"cannot write {plot}: {error.strerror}") from None

    def _default_middle(self, engines: int) -> int:
        """A power of two, such that the sweep ends near the size of the whole trace."""
        whole = max(self._trace.distinct_blocks() * self._block // engines, self._block)
        return max(1 << (whole.bit_length() - 1) >> _DOUBLINGS, 1)

    def _point(self, setup: Setup, tier: str, size: int, advance: Callable[[int], None]) -> Point:
        setup = setup._replace(sizes=setup.sizes._replace(**{tier: size // self._block}))
        result = lru = replay(self._trace, setup, advance=advance)
        if setup.policy != "lru":
            lru = replay(self._trace, setup._replace(policy="lru"), advance=advance)
        bound = clairvoyant_hit_rate(self._trace, sum(setup.sizes) * setup.engines)
        label = format_size(size) if self._token_bytes else f"{size:,}"
        return Point(label, setup, result, lru.hit_rate, bound)

    def _record(self, setup: Setup, result: Result) -> dict[str, Any]:
        trace = self._trace
        token_bytes = self._token_bytes
        return {
            "hit_rate": result.hit_rate,
            "policy": setup.policy,
            "engines": setup.engines,
            "routing": setup.routing,
            "requests": len(trace.requests),
            **result._asdict(),
            "capacity_tokens": {t: n * trace.block_size for t, n in setup.sizes._asdict().items()},
            "bytes_per_token": token_bytes,
            "disk_written_bytes": token_bytes and result.disk_written_tokens * token_bytes,
            **self._notes.fields(),
        }

    def _headline(self, setup: Setup) -> str:
        count = len(self._trace.requests)
        total = self._trace.input_tokens
        engines = f" over {setup.engines} engines ({setup.routing})" if setup.engines > 1 else ""
        return f"{count:,} requests{engines}, {total:,} prompt tokens, {self._notes.pace()}"

    def _summary(self, setup: Setup, result: Result) -> Iterator[str]:
        trace = self._trace
        total = result.input_tokens
        yield self._headline(setup)
        yield f"Hit rate {result.hit_rate:.2%} with the {setup.policy} policy"
        for tier, blocks in setup.sizes._asdict().items():
            if tokens := blocks * trace.block_size:
                size = f" ({self._label(tokens)})" if self._token_bytes else ""
                share = result.hit_tokens[tier] / total
                yield f"  {name_tiers(tier):<6} {share:7.2%}  from room for {tokens:,} tokens{size}"
        if setup.routing == "pool":
            yield f"  peer   {result.hit_tokens['peer'] / total:7.2%}"
        if setup.sizes.disk:
            yield f"Written to disk: {self._label(result.disk_written_tokens)}"
            if self._notes.has_pace:
                daily = round(result.disk_written_tokens * SECONDS_A_DAY / trace.seconds)
                yield f"  which at the trace's pace is {self._label(daily)} a day"

    def _label(self, tokens: int) -> str:
        if self._token_bytes:
            return format_size(tokens * self._token_bytes)
        return f"{tokens:,} tokens"
