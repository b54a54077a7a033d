"""Turns the options of `kvtier simulate` into runs, and the runs into a report."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import Progress

from ...tiering._config.sizes import parse_size
from ...tiering._policy.registry import DEFAULT_POLICY, POLICIES
from .._check.model_size import bytes_per_token
from .engine import Sizes
from .plot import svg_plot, text_plot
from .replay import ROUTINGS, Result, Setup, replay
from .study import Study, swept_tier
from .trace import read_trace

_SECONDS_A_DAY = 86_400


class Capacity(NamedTuple):
    """The options that give sizes, as typed."""

    tokens: int | None
    tiers: dict[str, str | None]
    model: str | None
    kv_dtype: str

    def resolve(self) -> tuple[dict[str, int], int | None]:
        """Each tier's size and the bytes of a token. Without a model, sizes are in tokens."""
        given = {tier: text for tier, text in self.tiers.items() if text is not None}
        if given and self.tokens is not None:
            raise ValueError("give either --capacity-tokens or the tiers' sizes, not both")
        if self.model is None and (given or self.kv_dtype != "auto"):
            option = f"--{next(iter(given))}-size" if given else "--kv-dtype"
            raise ValueError(f"{option} needs --model, to know how many bytes a token takes")
        sizes = {}
        for tier, text in given.items():
            try:
                sizes[tier] = parse_size(text)
            except ValueError as error:
                raise ValueError(f"--{tier}-size: {error}") from None
        width = None if self.model is None else bytes_per_token(self.model, self.kv_dtype)
        return sizes if self.tokens is None else {"host": self.tokens * (width or 1)}, width


class Simulation:
    """Raises ValueError for a user's mistake."""

    def __init__(self, path: Path, block_size: int, capacity: Capacity) -> None:
        self.sizes, width = capacity.resolve()
        self._study = Study(read_trace(path, block_size), width)
        if any(a.time > b.time for a, b in pairwise(self._study.trace.requests)):
            _note("timestamps go backwards; requests are replayed in the order of the file")
        for tier, size in self.sizes.items():
            if size and not self._study.blocks(size):
                _note(f"the {tier} tier holds nothing: a block is {self._study.label(block_size)}")

    def setup(self, policy: str | None, engines: int, routing: str) -> Setup:
        policy = DEFAULT_POLICY if policy is None else policy
        for option, name, names in (("policy", policy, POLICIES), ("routing", routing, ROUTINGS)):
            if name not in names:
                raise ValueError(f"--{option} must be one of {', '.join(names)}, not {name!r}")
        sizes = Sizes(**{tier: self._study.blocks(size) for tier, size in self.sizes.items()})
        return Setup(sizes, policy, engines, routing)

    def once(self, setup: Setup, as_json: bool) -> None:
        with self._progress(1) as tick:
            result = replay(self._study.trace, setup, tick=tick)
        if as_json:
            print(json.dumps(self._study.record(setup, result)))
        else:
            print("\n".join(self._summary(setup, result)))

    def sweep(self, setup: Setup, as_json: bool, plot: Path | None) -> None:
        study, tier = self._study, swept_tier(setup.sizes)
        middle = self.sizes.get(tier, 0) if getattr(setup.sizes, tier) else 0
        sizes = study.sweep_sizes(middle, setup.engines)
        with self._progress(len(sizes) * len({setup.policy, "lru"})) as tick:
            points = [study.measure(setup, size, tick) for size in sizes]
        axis = f"{tier} size" if study.bytes_per_token else "tokens"
        if as_json:
            records = [
                study.record(point.setup, point.result)
                | {"lru_hit_rate": point.lru, "clairvoyant_hit_rate": point.clairvoyant}
                for point in points
            ]
            given = records[sizes.index(middle)] if middle else {}
            print(json.dumps(given | {"sweep": records}))
        else:
            print(text_plot(points, axis, study.label))
        if plot:
            try:
                plot.write_text(svg_plot(points, axis.capitalize()), "utf-8")
            except OSError as error:
                raise ValueError(f"cannot write {plot}: {error.strerror}") from None

    def _summary(self, setup: Setup, result: Result) -> Iterator[str]:
        study, total = self._study, result.input_tokens
        fleet = f" over {setup.engines} engines ({setup.routing})" if setup.engines > 1 else ""
        yield f"{len(study.trace.requests):,} requests{fleet}, {total:,} prompt tokens"
        yield f"Hit rate {result.hit_rate:.2%} with the {setup.policy} policy"
        for tier, blocks in setup.sizes._asdict().items():
            if blocks:
                tokens = blocks * study.trace.block_size
                size = f" ({study.label(tokens)})" if study.bytes_per_token else ""
                share = result.hit_tokens[tier] / total
                yield f"  {tier:<6} {share:7.2%}  from room for {tokens:,} tokens{size}"
        if setup.routing == "pool":
            yield f"  peers  {result.hit_tokens['peer'] / total:7.2%}"
        if setup.sizes.disk:
            written = result.disk_written_tokens
            yield f"Written to disk: {study.label(written)}"
            if study.seconds >= 1:
                daily = study.label(round(written * _SECONDS_A_DAY / study.seconds))
                yield f"  which at the trace's pace is {daily} a day"

    @contextmanager
    def _progress(self, replays: int) -> Iterator[Callable[[], object]]:
        if not sys.stderr.isatty():
            yield lambda: None
            return
        with Progress(console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task("Replaying", total=replays * len(self._study.trace.requests))
            yield lambda: progress.advance(task)


def _note(text: str) -> None:
    print(f"kvtier simulate: {text}", file=sys.stderr)
