"""Draws engines' figures. Cells are `Text`, so that no name is ever read as markup."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ...tiering._config.sizes import format_size
from .._terminal import name_tiers, plural, printable
from .metrics import STATE_SUFFIX, Figures, ratio, total_of

_BAR = 16  # Characters.
_LINES_PER_ENGINE = 23
_SIZES = ("half", "2x", "4x")
_MOSTLY = 0.5  # A tier that refuses more than this share of new blocks is pointed out.
_COUNTS = {"queued_blocks": "queued", "misses": "misses", "dropped_blocks": "dropped"}


def draw(engines: list[Figures], height: int | None = None) -> RenderableType:
    """The details of each engine, or one line for each if those would not fit in `height` lines."""
    parts: list[RenderableType] = []
    if len(engines) > 1:
        parts += _total(total_of(engines))
        if height and len(engines) * _LINES_PER_ENGINE > height:
            return Group(*parts, _overview(engines))
    for engine in engines:
        parts += _details(engine)
        parts.append(Text())  # An empty line.
    return Group(*parts)


def _total(total: Figures) -> Iterator[Text]:
    name = f"all {plural(total['engines'], 'engine')}"
    yield _text(f"{name}  hit rate {_percent(total['hit_rate'])}", "bold")
    yield from _computed(total)
    yield from _other_sizes(total)
    yield Text()


def _computed(figures: Figures) -> Iterator[Text]:
    """The shares of all prompt tokens that were computed, by reason."""
    if computed := figures["computed_tokens"]:
        tokens = figures["lookup_tokens"]
        largest_first = sorted(computed, key=computed.get, reverse=True)
        shares = (f"{name} {_percent(ratio(computed[name], tokens))}" for name in largest_first)
        yield _text(f"computed: {', '.join(shares)}", "bold")


def _other_sizes(figures: Figures) -> Iterator[Text]:
    for tier, by_size in (figures["other_sizes"] or {}).items():
        gains = (f"{size} {100 * by_size.get(size, 0):+.1f}" for size in _SIZES)
        yield _text(f"points of hit rate if the {name_tiers(tier)} tier were: {', '.join(gains)}")


def _details(engine: Figures) -> Iterator[RenderableType]:
    if engine["error"]:
        yield _text(f"{_name(engine)}  {engine['error']}", "red")
        return
    yield _text(f"{_name(engine)}  {engine['model']}", "bold")
    if engine["lookups"] == 0:
        yield Text("No request yet. An engine reports from its first one on.")
        return
    yield from _computed(engine)
    yield _text(_benefit(engine), "bold green")
    yield from _other_sizes(engine)
    may_be_none = "error", "prefill_seconds_saved"
    missing = [key for key, value in engine.items() if value is None and key not in may_be_none]
    if missing:
        yield _text(f"not reported by this server: {', '.join(missing)}", "yellow")
    yield _text(_status(engine))
    paths = engine["copy_paths"] or {}
    if ranks := paths.get("plain"):
        yield _text(f"slow plain copies on {ranks} of {sum(paths.values())} ranks", "yellow")
    for name, share in _refusing(engine).items():
        advice = "its blocks outrank them (see priority_share and tenant_share), or it is full"
        yield _text(f"the {name} tier refuses {share:.0%} of new blocks: {advice}", "yellow")
    yield _tiers(engine)
    yield _transfers(engine)
    for key, title in _COUNTS.items():
        # A healthy next turn counts as `not_cached` too, and the reasons above say more.
        counts = {name: n for name, n in (engine[key] or {}).items() if name != "not_cached"}
        if counts:
            yield _text(f"{title}: {_counts(counts)}")
    totals = f" (in all: {_counts(engine['faults'])})" if engine["faults"] else ""
    yield Text("faults: ") + _faults(engine) + _text(totals)


def _benefit(engine: Figures) -> str:
    """What kvtier has gained. The hit rate without it is taken to be that of the device alone."""
    tiers = engine["tiers"] or {}
    without = tiers["gpu"]["hit_rate"] if "gpu" in tiers else None
    rates = f"hit rate {_percent(engine['hit_rate'])} with kvtier, {_percent(without)} without"
    saved = engine["prefill_seconds_saved"]
    if saved is None:
        return f"{rates}; prefill saved: unknown"
    return f"{rates}; {_duration(saved)} of prefill saved"


def _status(engine: Figures) -> str:
    """One line with the engine's lookups, and the state of each slower tier."""
    phrases = [
        f"{_number(engine['lookups'])} lookups of {_number(engine['lookup_tokens'])} tokens",
        f"disk {engine['disk_state'] or '?'}",
        f"flushers: {_counts(engine['flushers']) or 'none'}",
    ]
    if engine["remote_state"] not in (None, "off"):
        phrases.append(f"remote {engine['remote_state']}")
    if engine["peers"]:
        phrases.append(f"peers: {engine['peers']}")
    return "; ".join(phrases)


def _tiers(engine: Figures) -> Table:
    recent = f"last {engine['recent_seconds']:.0f} s"
    table = _table("tier", "fill", "held", "of", "hits", recent, "evicted")
    for name, tier in _used_tiers(engine).items():
        held = tier["held_bytes"]
        budget = tier["budget_bytes"]
        cells = [
            name,
            _bar(ratio(held, budget)),
            "" if budget == 0 else _size(held),
            "" if budget == 0 else _size(budget),
            _percent(tier["hit_rate"]),
            _percent(tier["recent_hit_rate"]),
            _number(tier["evicted_blocks"]),
        ]
        table.add_row(*map(_text, cells))
    return table


def _bar(fill: float | None) -> str:
    if fill is None:
        return ""
    share = min(max(fill, 0), 1)
    return ("#" * round(_BAR * share)).ljust(_BAR, ".")


def _transfers(engine: Figures) -> Table:
    table = _table("transfer", "in all", "rate", "mean time")
    for route, moved in (engine["transfers"] or {}).items():
        if moved["bytes"]:
            rate = moved["bytes_per_second"]
            mean = moved["mean_seconds"]
            speed = "-" if rate is None else f"{format_size(rate)}/s"
            took = "-" if mean is None else f"{mean * 1000:,.1f} ms"
            cells = [name_tiers(route), _size(moved["bytes"]), speed, took]
            table.add_row(*map(_text, cells))
    return table


def _overview(engines: list[Figures]) -> Table:
    """A table with one row for each engine, and a column for each tier that any of them uses."""
    names = list(dict.fromkeys(name for engine in engines for name in _used_tiers(engine)))
    titles = [f"{name}\nfill hits" for name in names]
    table = _table("engine", *titles, "moving", "faults")
    for engine in engines:
        if engine["error"]:
            blanks = [""] * len(names)
            table.add_row(_text(_name(engine)), *blanks, "", _text("no metrics", "red"))
            continue
        tiers = _used_tiers(engine)
        tier_cells = [_fill_and_hits(tiers[name]) if name in tiers else "" for name in names]
        cells = [_name(engine), *tier_cells, f"{_size(_transfer_rate(engine))}/s"]
        refusing = "".join(f", {name} refuses most" for name in _refusing(engine))
        faults = _faults(engine) + _text(refusing, "yellow")
        table.add_row(*map(_text, cells), faults)
    return table


def _transfer_rate(engine: Figures) -> float | None:
    """The bytes a second on all routes together, or None if the server reports no transfers."""
    routes: dict[str, Figures] | None = engine["transfers"]
    if not routes:
        return None
    return sum(moved["bytes_per_second"] or 0 for moved in routes.values())


def _used_tiers(engine: Figures) -> Figures:
    """The figures of the tiers that have a budget or have hit, by the names that users know."""
    tiers = engine.get("tiers") or {}
    return {
        name_tiers(name): tier
        for name, tier in tiers.items()
        if tier["budget_bytes"] != 0 or tier["hit_tokens"]
    }


def _refusing(engine: Figures) -> dict[str, float]:
    """The tiers that refuse most new blocks, with the share that each refuses."""
    shares = {name: tier["refused_share"] or 0.0 for name, tier in _used_tiers(engine).items()}
    return {name: share for name, share in shares.items() if share > _MOSTLY}


def _fill_and_hits(tier: Figures) -> str:
    fill = ratio(tier["held_bytes"], tier["budget_bytes"])
    return f"{_percent(fill, 0)} {_percent(tier['hit_rate'], 0):>4}"


def _faults(engine: Figures) -> Text:
    """What is wrong now or went wrong lately, in a colour that says how bad it is."""
    current = [
        f"{name.removesuffix(STATE_SUFFIX)} set aside"
        for name, value in engine.items()
        if name.endswith(STATE_SUFFIX) and value == "aside"
    ]
    if engine["remote_paused"]:
        current.append("uploads wait for room in the bucket")
    recent = engine["recent_faults"] or {}
    current += [f"{kind} +{count:,}" for kind, count in recent.items()]
    if current:
        return _text(", ".join(current), "bold red")
    if engine["faults"] is None:
        return _text("?", "yellow")
    if engine["faults"]:
        return _text("none lately", "yellow")
    return _text("none", "green")


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(first, no_wrap=True)
    for title in others:
        lines = [printable(line) for line in title.split("\n")]
        table.add_column(Text("\n".join(lines)), justify="right")
    return table


def _name(engine: Figures) -> str:
    """An engine's address, with its data-parallel rank unless that is 0."""
    address: str = engine["url"].removeprefix("http://").removesuffix("/metrics")
    return address if engine.get("engine", "0") == "0" else f"{address} #{engine['engine']}"


def _counts(counts: dict[str, int] | None) -> str:
    return "?" if counts is None else ", ".join(f"{name} {n:,}" for name, n in counts.items())


def _number(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def _size(size: float | None) -> str:
    return "?" if size is None else format_size(size)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    return f"{seconds:.1f} s" if seconds < 3600 else f"{seconds / 3600:,.1f} h"


def _percent(share: float | None, digits: int = 1) -> str:
    return "-" if share is None else f"{share:.{digits}%}"


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
