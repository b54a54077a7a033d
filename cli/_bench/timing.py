"""Measures contenders in turn, so that a change in the machine's load affects them all alike."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Figure(NamedTuple):
    """One contender's result for one kind of work."""

    work: str
    who: str
    unit: str
    median: float
    least: float
    most: float
    ratio: float  # The median of each round's figure over the first contender's.


def race(
    work: str, unit: str, contenders: Mapping[str, Callable[..., float]], rounds: int, *args: object
) -> list[Figure]:
    """Call each contender with `args` once a round, and summarise what they return."""
    order = deque(contenders)
    for name in order:  # This round only warms up.
        contenders[name](*args)
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        order.rotate(-1)  # Each contender gets its turn at going first.
        for name in order:
            results[name].append(contenders[name](*args))
    baseline = next(iter(results.values()))
    figures = []
    for name, values in results.items():
        ratios = [value / base for value, base in zip(values, baseline, strict=True)]
        median = statistics.median(values)
        ratio = statistics.median(ratios)
        figures.append(Figure(work, name, unit, median, min(values), max(values), ratio))
    return figures


def single_figure(work: str, who: str, unit: str, value: float) -> Figure:
    """Make the figure of something that is measured once, and compared with nothing."""
    return Figure(work, who, unit, median=value, least=value, most=value, ratio=1.0)


def seconds(work: Callable[[], object]) -> float:
    """Return how long `work` takes."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
