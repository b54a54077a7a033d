"""Runs a trace at one size or a sweep of sizes, and prints the result."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...tiering._config.sizes import format_size
from ...tiering._policy.registry import DEFAULT_POLICY, POLICIES
from .._model_size import ModelSize
from .._terminal import name_tiers, plural, printable, progress_bar, warn
from .caveats import Caveats
from .clock import SECONDS_A_DAY, duration
from .engine import Sizes
from .plot import Point, svg_plot, text_plot
from .replay import ROUTINGS, Result, Setup, TenantResult, replay
from .trace import Trace

_DOUBLINGS = 3  # How often a sweep halves, and doubles, the size in its middle.
_TENANTS_SHOWN = 10


def choose_setup(policy: str | None, engines: int, routing: str, tenant_share: float) -> Setup:
    """Check the options before a long log is read. The sizes are added later, by `sized`."""
    if policy is None:
        policy = DEFAULT_POLICY
    _require_one_of("--policy", policy, POLICIES)
    _require_one_of("--routing", routing, ROUTINGS)
    if not 0 < tenant_share <= 1:
        raise ValueError(f"--tenant-share must be above 0 and at most 1, not {tenant_share}")
    return Setup(Sizes(), policy, engines, routing, tenant_share)


def _require_one_of(option: str, given: str, allowed: Collection[str]) -> None:
    if given not in allowed:
        raise ValueError(f"{option} must be one of {', '.join(allowed)}, not {given!r}")


class Simulation:
    """A trace and the tiers' sizes, which are in bytes, or in tokens if there is no model."""

    def __init__(self, trace: Trace, sizes: dict[str, int], model: ModelSize | None) -> None:
        self._trace = trace
        self._sizes = sizes
        self._token_bytes = model.bytes_per_token if model else None
        # The room that one block takes, in the unit of the sizes.
        self._block_cost = trace.block_size * (self._token_bytes or 1)
        device_blocks = sizes.get("device", 0) // self._block_cost
        self._caveats = Caveats(trace, model.kinds if model else None, device_blocks)
        if objection := self._caveats.objection():
            warn("simulate", objection)
        for tier, size in sizes.items():
            if 0 < size < self._block_cost:
                block = self._label(trace.block_size)
                warn("simulate", f"the {name_tiers(tier)} tier holds nothing: a block is {block}")

    def sized(self, setup: Setup) -> Setup:
        """The setup with each tier's size filled in, in blocks."""
        sizes = Sizes(**{tier: size // self._block_cost for tier, size in self._sizes.items()})
        if setup.routing == "pool" and sizes.device and not sizes.host:
            warn("simulate", "a real pool also needs a host tier, through which blocks are lent")
        return setup._replace(sizes=sizes)

    def once(self, setup: Setup, as_json: bool) -> None:
        """Replay the trace at the given sizes, and print the result."""
        with progress_bar("Replaying", len(self._trace.requests)) as advance:
            result = replay(self._trace, setup, advance=advance)
        if as_json:
            print(json.dumps(self._record(setup, result)))
        else:
            tenants = self._tenant_lines(result)
            print(*self._summary(setup, result), *tenants, *self._caveats.lines(), sep="\n")

    def sweep(self, setup: Setup, as_json: bool, plot: Path | None) -> None:
        """Vary the size of the slowest tier, and compare with LRU and the clairvoyant bound."""
        tier = next((tier for tier in ("remote", "disk") if getattr(setup.sizes, tier)), "host")
        given = self._sizes[tier] if getattr(setup.sizes, tier) else 0
        middle = given or self._default_middle(setup.engines)
        doublings = [middle * 2**step // 2**_DOUBLINGS for step in range(2 * _DOUBLINGS + 1)]
        sizes = [size for size in doublings if size >= self._block_cost]
        policies = {setup.policy, "lru"}
        replays = len(sizes) * len(policies)
        with progress_bar("Replaying", replays * len(self._trace.requests)) as advance:
            points = [self._point(setup, tier, size, advance) for size in sizes]
        axis = f"{tier} size" if self._token_bytes else "tokens"
        if as_json:
            records = [
                self._record(point.setup, point.result)
                | {"lru_hit_rate": point.lru, "clairvoyant_hit_rate": point.clairvoyant}
                for point in points
            ]
            top = records[sizes.index(given)] if given else self._caveats.fields()
            print(json.dumps(top | {"sweep": records}))
        else:
            table = text_plot(points, axis, self._label)
            print(self._headline(setup), *self._caveats.lines(), table, sep="\n")
        if plot:
            try:
                plot.write_text(svg_plot(points, axis.capitalize()), "utf-8")
            except OSError as error:
                raise ValueError(f"cannot write {plot}: {error.strerror}") from None

    def _default_middle(self, engines: int) -> int:
        """A power of two, such that the sweep ends near the size of the whole trace."""
        whole = max(self._trace.distinct_blocks() * self._block_cost // engines, self._block_cost)
        power_of_two = 1 << (whole.bit_length() - 1)
        return max(power_of_two >> _DOUBLINGS, 1)

    def _point(self, setup: Setup, tier: str, size: int, advance: Callable[[int], None]) -> Point:
        """Replay the trace with one tier at this size."""
        sizes = setup.sizes._replace(**{tier: size // self._block_cost})
        setup = setup._replace(sizes=sizes)
        result = replay(self._trace, setup, advance=advance, with_bound=True)
        if setup.policy == "lru":
            lru = result
        else:
            lru = replay(self._trace, setup._replace(policy="lru"), advance=advance)
        label = format_size(size) if self._token_bytes else f"{size:,}"
        return Point(label, setup, result, lru.hit_rate, result.bound or 0.0)

    def _record(self, setup: Setup, result: Result) -> dict[str, Any]:
        """One replay's result, as `--json` prints it."""
        trace = self._trace
        token_bytes = self._token_bytes
        blocks = setup.sizes._asdict()
        written_bytes = None if token_bytes is None else result.disk_written_tokens * token_bytes
        return {
            "hit_rate": result.hit_rate,
            "policy": setup.policy,
            "engines": setup.engines,
            "routing": setup.routing,
            "requests": len(trace.requests),
            "input_tokens": result.input_tokens,
            "hit_tokens": result.hit_tokens,
            "tenant_share": setup.tenant_share,
            "tenants": [{"tenant": name, **asdict(each)} for name, each in _by_size(result)],
            "disk_written_tokens": result.disk_written_tokens,
            "queue_seconds": result.waits._asdict() if result.waits else None,
            "capacity_tokens": {tier: count * trace.block_size for tier, count in blocks.items()},
            "bytes_per_token": token_bytes,
            "disk_written_bytes": written_bytes,
            **self._caveats.fields(),
        }

    def _headline(self, setup: Setup) -> str:
        count = len(self._trace.requests)
        total = self._trace.input_tokens
        engines = f" over {setup.engines} engines ({setup.routing})" if setup.engines > 1 else ""
        return f"{count:,} requests{engines}, {total:,} prompt tokens, {self._caveats.pace()}"

    def _summary(self, setup: Setup, result: Result) -> Iterator[str]:
        """One replay's result, as lines to print."""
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
        if waits := result.waits:
            p99 = f"{duration(waits.p99)} at the 99th percentile"
            yield f"Queued for room on the device: {duration(waits.mean)} on average, {p99}"
        if setup.sizes.disk:
            yield f"Written to disk: {self._label(result.disk_written_tokens)}"
            if self._caveats.has_pace:
                daily = round(result.disk_written_tokens * SECONDS_A_DAY / trace.seconds)
                yield f"  which at the trace's pace is {self._label(daily)} a day"

    def _tenant_lines(self, result: Result) -> Iterator[str]:
        tenants = _by_size(result)
        if len(tenants) < 2:
            return
        yield f"{len(tenants):,} tenants, by their prompt tokens:"
        for name, each in tenants[:_TENANTS_SHOWN]:
            rate = each.hit_tokens / max(each.input_tokens, 1)
            use = f"{each.input_tokens:,} tokens in {plural(each.requests, 'request')}"
            yield printable(f"  {name or '(no salt)':<12.40} {rate:7.2%}  of {use}")
        if len(tenants) > _TENANTS_SHOWN:
            yield "  --json has the others"

    def _label(self, tokens: int) -> str:
        """A number of tokens as text, in bytes if there is a model."""
        if self._token_bytes:
            return format_size(tokens * self._token_bytes)
        return f"{tokens:,} tokens"


def _by_size(result: Result) -> list[tuple[str | None, TenantResult]]:
    return sorted(result.tenants.items(), key=lambda item: -item[1].input_tokens)
