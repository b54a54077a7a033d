"""Measures contenders in turn, so that a change in the machine's load affects them all alike."""

import statistics
import time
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
    names = list(contenders)
    taken: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            figure = contenders[name](*args)
            taken[name] += [figure] if turn else []  # The first round only warms up.
    figures = []
    for name, values in taken.items():
        ratios = (mine / first for mine, first in zip(values, taken[names[0]], strict=True))
        spread = statistics.median(values), min(values), max(values)
        figures.append(Figure(work, name, unit, *spread, statistics.median(ratios)))
    return figures


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
