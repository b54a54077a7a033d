"""Draws engines' figures. Cells are `Text`, so that no name is ever read as markup."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ...tiering._config.sizes import format_size
from .._terminal import printable
from .watch import Figures

_BAR = 16
_ENGINE_LINES = 18
_COUNTS = {"queued_blocks": "queued", "misses": "misses", "dropped_blocks": "dropped"}


def draw(engines: list[Figures], height: int | None = None) -> RenderableType:
    """Engines that would not fit in `height` lines get one line each."""
    if height and len(engines) > 1 and len(engines) * _ENGINE_LINES > height:
        return _overview(engines)
    return Group(*(part for engine in engines for part in (*_details(engine), Text())))


def _details(engine: Figures) -> Iterator[RenderableType]:
    if engine["error"]:
        yield _text(f"{_name(engine)}  {engine['error']}", "red")
        return
    yield _text(f"{_name(engine)}  {engine['model']}", "bold")
    if not engine["lookups"]:
        yield Text("No request yet. An engine reports from its first one on.")
        return
    flushers, peers = _counts(engine["flushers"]) or "none", engine["peers"]
    yield _text(
        f"{engine['lookups']:,} lookups of {engine['lookup_tokens']:,} tokens;"
        f" disk {engine['disk_state']}; flushers: {flushers}" + f"; peers: {peers}" * bool(peers)
    )
    if ranks := engine["copy_paths"].get("plain"):
        yield _text(
            f"slow plain copies on {ranks} of {sum(engine['copy_paths'].values())} ranks", "yellow"
        )
    yield _tiers(engine)
    yield _transfers(engine)
    for key, title in _COUNTS.items():
        if engine[key]:
            yield _text(f"{title}: {_counts(engine[key])}")
    totals = _counts(engine["faults"])
    yield Text("faults: ") + _trouble(engine) + _text(f" (in all: {totals})" * bool(totals))


def _tiers(engine: Figures) -> Table:
    recent = f"last {engine['recent_seconds']:.0f} s"
    table = _table("tier", "fill", "held", "of", "hits", recent, "evicted")
    for name, tier in engine["tiers"].items():
        if not (tier["budget_bytes"] or tier["hit_tokens"]):
            continue
        room = ["", "", ""]
        if budget := tier["budget_bytes"]:
            full = round(_BAR * min(max(tier["held_bytes"] / budget, 0), 1))
            room = [("#" * full).ljust(_BAR, "."), *map(format_size, (tier["held_bytes"], budget))]
        rates = _percent(tier["hit_rate"]), _percent(tier["recent_hit_rate"])
        table.add_row(*map(_text, (name, *room, *rates, f"{tier['evicted_blocks']:,}")))
    return table


def _transfers(engine: Figures) -> Table:
    table = _table("transfer", "in all", "rate", "mean time")
    for route, moved in engine["transfers"].items():
        if moved["bytes"]:
            rate, mean = moved["bytes_per_second"], moved["mean_seconds"]
            cells = (
                route.replace("_", " "),
                format_size(moved["bytes"]),
                "-" if rate is None else f"{format_size(rate)}/s",
                "-" if mean is None else f"{mean * 1000:,.1f} ms",
            )
            table.add_row(*map(_text, cells))
    return table


def _overview(engines: list[Figures]) -> Table:
    names = list(dict.fromkeys(name for engine in engines for name in _used_tiers(engine)))
    table = _table("engine", *(f"{name}\nfill hits" for name in names), "moving", "faults")
    for engine in engines:
        if engine["error"]:
            table.add_row(_text(_name(engine)), *[""] * len(names), "", _text("no metrics", "red"))
            continue
        tiers = _used_tiers(engine)
        cells = [_fill_and_hits(tiers[name]) if name in tiers else "" for name in names]
        rate = sum(moved["bytes_per_second"] or 0 for moved in engine["transfers"].values())
        row = map(_text, (_name(engine), *cells, f"{format_size(rate)}/s"))
        table.add_row(*row, _trouble(engine))
    return table


def _used_tiers(engine: Figures) -> Figures:
    tiers = engine.get("tiers", {})
    return {name: t for name, t in tiers.items() if t["budget_bytes"] or t["hit_tokens"]}


def _fill_and_hits(tier: Figures) -> str:
    fill = f"{tier['held_bytes'] / tier['budget_bytes']:.0%}" if tier["budget_bytes"] else "-"
    return f"{fill} {tier['hit_rate'] or 0:4.0%}"


def _trouble(engine: Figures) -> Text:
    current = ["disk set aside"] if engine["disk_state"] == "aside" else []
    current += [f"{kind} +{count:,}" for kind, count in engine["recent_faults"].items()]
    if current:
        return _text(", ".join(current), "bold red")
    return _text("none lately", "yellow") if engine["faults"] else _text("none", "green")


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(first, no_wrap=True)
    for title in others:
        table.add_column(Text("\n".join(map(printable, title.split("\n")))), justify="right")
    return table


def _name(engine: Figures) -> str:
    address: str = engine["url"].removeprefix("http://").removesuffix("/metrics")
    return address if engine.get("engine", "0") == "0" else f"{address} #{engine['engine']}"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
