"""Draws hit rate against size, as text and as SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

from .replay import Result, Setup

_BAR = 28  # The characters of the longest bar in the text plot.

# The SVG's size, and the edges of the area that has the curves, in pixels.
_WIDTH = 720
_HEIGHT = 400
_LEFT = 64
_RIGHT = 680
_TOP = 48
_BOTTOM = 340
_INK = "#24292f"
_FAINT = "#d8dee4"
_GRID_STEPS = (1, 2, 5, 10, 20)  # The percentages that can lie between two lines of the grid.
_MOST_GRID_STEPS = 5


class Point(NamedTuple):
    """The hit rates at one size of the swept tier."""

    label: str
    setup: Setup
    result: Result
    lru: float  # The hit rate with the LRU policy.
    clairvoyant: float  # The hit rate of tiers that know the future (`bound.py`).


class Curve(NamedTuple):
    name: str
    colour: str
    dashes: str  # As SVG's `stroke-dasharray`.
    rates: list[float]


def text_plot(points: Sequence[Point], axis: str, written: Callable[[int], str]) -> str:
    """A table with a bar for each point. `written` formats a number of tokens written to disk."""
    setup = points[0].setup
    rows = [[axis, setup.policy, "LRU", "bound", "written"]]
    for point in points:
        rates = (point.result.hit_rate, point.lru, point.clairvoyant)
        percentages = [f"{rate:.1%}" for rate in rates]
        rows.append([point.label, *percentages, written(point.result.disk_written_tokens)])
    if not setup.sizes.disk:
        rows = [row[:-1] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    highest = max(point.clairvoyant for point in points) or 1
    legend = f"# {setup.policy}  | LRU  . bound"
    bars = [_bar(point, _BAR / highest) for point in points]
    lines = []
    for row, bar in zip(rows, [legend, *bars], strict=True):
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join([*cells, bar]).rstrip())
    return "\n".join(lines)


def _bar(point: Point, scale: float) -> str:
    """`#` up to the policy's hit rate and `.` up to the bound, with `|` at LRU's hit rate."""
    hits = "#" * round(point.result.hit_rate * scale)
    bar = hits.ljust(round(point.clairvoyant * scale), ".")
    mark = max(round(point.lru * scale) - 1, 0)
    return f"{bar[:mark]}|{bar[mark + 1 :]}"


def svg_plot(points: Sequence[Point], axis: str) -> str:
    return svg_of_curves(list(_curves(points)), [point.label for point in points], axis)


def svg_of_curves(curves: Sequence[Curve], labels: Sequence[str], axis: str) -> str:
    """A line chart. Each size is twice the one before, so they are evenly spaced."""
    highest = max(max(curve.rates) for curve in curves) * 100
    step = next(step for step in _GRID_STEPS if highest <= step * _MOST_GRID_STEPS)
    top = max(math.ceil(highest / step), 1) * step
    gaps = max(len(labels) - 1, 1)
    xs = [_LEFT + (_RIGHT - _LEFT) * number / gaps for number in range(len(labels))]

    def y(percent: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * percent / top

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}"'
        f' viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="13" role="img">',
        f"<title>Hit rate against {escape(axis)}</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="#fff"/>',
        _text(16, 26, "Prompt tokens served from the cache", "start"),
        _text((_LEFT + _RIGHT) / 2, _BOTTOM + 46, axis),
    ]
    for percent in range(0, top + 1, step):
        parts.append(f'<path d="M{_LEFT} {y(percent):.1f}H{_RIGHT}" stroke="{_FAINT}"/>')
        parts.append(_text(_LEFT - 10, y(percent) + 4, f"{percent}%", "end"))
    parts += [_text(x, _BOTTOM + 22, label) for x, label in zip(xs, labels, strict=True)]
    for number, curve in enumerate(curves):
        ys = [y(100 * rate) for rate in curve.rates]
        parts += _draw_curve(curve, xs, ys, legend_y=_BOTTOM - 20 * (number + 1))
    return "\n".join([*parts, "</svg>\n"])


def _curves(points: Sequence[Point]) -> Iterator[Curve]:
    yield Curve("LRU", "#d1600a", "none", [point.lru for point in points])
    policy = points[0].setup.policy
    if policy != "lru":
        rates = [point.result.hit_rate for point in points]
        yield Curve(f"kvtier {policy}", "#0969da", "none", rates)
    yield Curve("Reachable bound", "#6e7781", "5 4", [point.clairvoyant for point in points])


def _draw_curve(curve: Curve, xs: list[float], ys: list[float], legend_y: int) -> Iterator[str]:
    """The elements of one curve: its line, a dot at each point, and its row in the legend."""
    colour = curve.colour
    stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{curve.dashes}"'
    spots = list(zip(xs, ys, strict=True))
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in spots)
    yield f'<polyline points="{line}" {stroke}/>'
    for x, y in spots:
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>'
    yield f'<path d="M{_RIGHT - 170} {legend_y}h28" {stroke}/>'
    yield _text(_RIGHT - 134, legend_y + 4, curve.name, "start")


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{_INK}">{escape(text)}</text>'
