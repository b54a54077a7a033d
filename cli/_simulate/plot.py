"""Draws hit rate against size, as text and as SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

from .replay import Result, Setup

_BAR = 28
_WIDTH = 720
_HEIGHT = 400
_LEFT = 64
_RIGHT = 680
_TOP = 48
_BOTTOM = 340
_INK = "#24292f"
_FAINT = "#d8dee4"


class Point(NamedTuple):
    """The hit rates at one size of the swept tier."""

    label: str
    setup: Setup
    result: Result
    lru: float
    clairvoyant: float


def text_plot(points: Sequence[Point], axis: str, written: Callable[[int], str]) -> str:
    policy = points[0].setup.policy
    lines = [[axis, policy, "LRU", "bound", "written"]]
    for point in points:
        rates = (point.result.hit_rate, point.lru, point.clairvoyant)
        disk = written(point.result.disk_written_tokens)
        lines.append([point.label, *(f"{rate:.1%}" for rate in rates), disk])
    columns = range(5 if points[0].setup.sizes.disk else 4)
    widths = [max(len(line[column]) for line in lines) for column in columns]
    top = max(point.clairvoyant for point in points) or 1
    bars = [f"# {policy}  | LRU  . bound", *(_bar(point, _BAR / top) for point in points)]
    return "\n".join(
        "  ".join([*map(str.rjust, line, widths), bar]).rstrip()
        for line, bar in zip(lines, bars, strict=True)
    )


def _bar(point: Point, scale: float) -> str:
    bar = ("#" * round(point.result.hit_rate * scale)).ljust(round(point.clairvoyant * scale), ".")
    mark = max(round(point.lru * scale) - 1, 0)
    return f"{bar[:mark]}|{bar[mark + 1 :]}"


def svg_plot(points: Sequence[Point], axis: str) -> str:
    """The points are evenly spaced, as each is twice the size of the one before."""
    highest = max(point.clairvoyant for point in points)
    step = next(step for step in (1, 2, 5, 10, 20) if highest * 100 <= step * 5)
    top = max(math.ceil(highest * 100 / step), 1) * step
    xs = [_LEFT + (_RIGHT - _LEFT) * i / max(len(points) - 1, 1) for i in range(len(points))]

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
    parts += [_text(x, _BOTTOM + 22, point.label) for x, point in zip(xs, points, strict=True)]
    for number, (name, colour, dashes, rates) in enumerate(_series(points)):
        spots = [(f"{x:.1f}", f"{y(100 * rate):.1f}") for x, rate in zip(xs, rates, strict=True)]
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        parts.append(f'<polyline points="{" ".join(map(",".join, spots))}" {stroke}/>')
        parts += [f'<circle cx="{cx}" cy="{cy}" r="3" fill="{colour}"/>' for cx, cy in spots]
        legend = _BOTTOM - 20 * (number + 1)
        parts.append(f'<path d="M{_RIGHT - 170} {legend}h28" {stroke}/>')
        parts.append(_text(_RIGHT - 134, legend + 4, name, "start"))
    return "\n".join([*parts, "</svg>\n"])


def _series(points: Sequence[Point]) -> Iterator[tuple[str, str, str, list[float]]]:
    yield "LRU", "#d1600a", "none", [point.lru for point in points]
    if (policy := points[0].setup.policy) != "lru":
        yield f"kvtier {policy}", "#0969da", "none", [point.result.hit_rate for point in points]
    yield "Clairvoyant bound", "#6e7781", "5 4", [point.clairvoyant for point in points]


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{_INK}">{escape(text)}</text>'
