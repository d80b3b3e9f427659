"""Repeats a measurement for as long as it needs, and no longer."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

_TOLERANCE = 0.1
_MOST_REPEATS = 7


class Steady(NamedTuple):
    median: float
    # This is the spread of the figures nearest to the median, as a share of it.
    spread: float


def steady(trial: Callable[[], float]) -> Steady:
    """Repeats a measurement until at least two figures, and more than half of all, lie within 10%
    of each other."""
    figures = [trial()]
    while True:
        figures.append(trial())
        median = statistics.median(figures)
        nearest = sorted(figures, key=lambda figure: abs(figure - median))[: len(figures) // 2 + 1]
        spread = (max(nearest) - min(nearest)) / median
        if spread <= _TOLERANCE or len(figures) == _MOST_REPEATS:
            return Steady(median, spread)
