"""Draws engines' figures. Cells are `Text`, so that no name is ever read as markup."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ...tiering._config.sizes import format_size
from .._terminal import name_tiers, printable
from .metrics import Figures, ratio

_BAR = 16
_LINES_PER_ENGINE = 20
_COUNTS = {"queued_blocks": "queued", "misses": "misses", "dropped_blocks": "dropped"}


def draw(engines: list[Figures], height: int | None = None) -> RenderableType:
    """Engines that would not fit in `height` lines get one line each."""
    if height and len(engines) > 1 and len(engines) * _LINES_PER_ENGINE > height:
        return _overview(engines)
    return Group(*(part for engine in engines for part in (*_details(engine), Text())))


def _details(engine: Figures) -> Iterator[RenderableType]:
    if engine["error"]:
        yield _text(f"{_name(engine)}  {engine['error']}", "red")
        return
    yield _text(f"{_name(engine)}  {engine['model']}", "bold")
    if engine["lookups"] == 0:
        yield Text("No request yet. An engine reports from its first one on.")
        return
    yield _text(_benefit(engine), "bold green")
    if missing := [key for key, value in engine.items() if value is None and key != "error"]:
        yield _text(f"not reported by this server: {', '.join(missing)}", "yellow")
    yield _text(
        f"{_number(engine['lookups'])} lookups of {_number(engine['lookup_tokens'])} tokens;"
        f" disk {engine['disk_state'] or '?'}; flushers: {_counts(engine['flushers']) or 'none'}"
        + (f"; remote {state}" if (state := engine["remote_state"]) not in (None, "off") else "")
        + (f"; peers: {engine['peers']}" if engine["peers"] else "")
    )
    if (paths := engine["copy_paths"]) and (ranks := paths.get("plain")):
        yield _text(f"slow plain copies on {ranks} of {sum(paths.values())} ranks", "yellow")
    for name, share in _refusing(engine).items():
        advice = "its blocks outrank them (see priority_share and tenant_share), or it is full"
        yield _text(f"the {name} tier refuses {share:.0%} of new blocks: {advice}", "yellow")
    yield _tiers(engine)
    yield _transfers(engine)
    for key, title in _COUNTS.items():
        if engine[key]:
            yield _text(f"{title}: {_counts(engine[key])}")
    totals = f" (in all: {_counts(engine['faults'])})" if engine["faults"] else ""
    yield Text("faults: ") + _faults(engine) + _text(totals)


def _benefit(engine: Figures) -> str:
    """Without kvtier, only the device would have hit."""
    without = ((engine["tiers"] or {}).get("gpu") or {}).get("hit_rate")
    return (
        f"hit rate {_percent(engine['hit_rate'])} with kvtier, {_percent(without)} without;"
        f" {_duration(engine['prefill_seconds_saved'])} of prefill saved"
    )


def _tiers(engine: Figures) -> Table:
    recent = f"last {engine['recent_seconds']:.0f} s"
    table = _table("tier", "fill", "held", "of", "hits", recent, "evicted")
    for name, tier in _used_tiers(engine).items():
        held = tier["held_bytes"]
        budget = tier["budget_bytes"]
        fill = ratio(held, budget)
        bar = "" if fill is None else ("#" * round(_BAR * min(max(fill, 0), 1))).ljust(_BAR, ".")
        sizes = ("", "") if budget == 0 else (_size(held), _size(budget))
        rates = _percent(tier["hit_rate"]), _percent(tier["recent_hit_rate"])
        table.add_row(*map(_text, (name, bar, *sizes, *rates, _number(tier["evicted_blocks"]))))
    return table


def _transfers(engine: Figures) -> Table:
    table = _table("transfer", "in all", "rate", "mean time")
    for route, moved in (engine["transfers"] or {}).items():
        if moved["bytes"]:
            rate = moved["bytes_per_second"]
            mean = moved["mean_seconds"]
            speed = "-" if rate is None else f"{format_size(rate)}/s"
            took = "-" if mean is None else f"{mean * 1000:,.1f} ms"
            table.add_row(*map(_text, (name_tiers(route), _size(moved["bytes"]), speed, took)))
    return table


def _overview(engines: list[Figures]) -> Table:
    names = list(dict.fromkeys(name for engine in engines for name in _used_tiers(engine)))
    table = _table("engine", *(f"{name}\nfill hits" for name in names), "moving", "faults")
    for engine in engines:
        if engine["error"]:
            table.add_row(_text(_name(engine)), *[""] * len(names), "", _text("no metrics", "red"))
            continue
        tiers = _used_tiers(engine)
        routes = engine["transfers"]
        cells = [_fill_and_hits(tiers[name]) if name in tiers else "" for name in names]
        rate = routes and sum(moved["bytes_per_second"] or 0 for moved in routes.values())
        refusing = "".join(f", {name} refuses most" for name in _refusing(engine))
        faults = _faults(engine) + _text(refusing, "yellow")
        table.add_row(*map(_text, (_name(engine), *cells, f"{_size(rate)}/s")), faults)
    return table


def _used_tiers(engine: Figures) -> Figures:
    tiers = (engine.get("tiers") or {}).items()
    return {name_tiers(name): t for name, t in tiers if t["budget_bytes"] != 0 or t["hit_tokens"]}


def _refusing(engine: Figures) -> dict[str, float]:
    shares = {name: tier["refused_share"] or 0.0 for name, tier in _used_tiers(engine).items()}
    return {name: share for name, share in shares.items() if share > 0.5}


def _fill_and_hits(tier: Figures) -> str:
    fill = ratio(tier["held_bytes"], tier["budget_bytes"])
    return f"{_percent(fill, 0)} {_percent(tier['hit_rate'], 0):>4}"


def _faults(engine: Figures) -> Text:
    current = ["disk set aside"] if engine["disk_state"] == "aside" else []
    current += ["remote set aside"] * (engine["remote_state"] == "aside")
    current += [f"{kind} +{count:,}" for kind, count in (engine["recent_faults"] or {}).items()]
    if current:
        return _text(", ".join(current), "bold red")
    if engine["faults"] is None:
        return _text("?", "yellow")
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
