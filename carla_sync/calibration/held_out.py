"""Error on data that a fit did not see, and whether it beats the starting point's."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from scipy import stats

from carla_sync.geometry.transforms import Array

Item = TypeVar("Item")
Model = TypeVar("Model")

_CONFIDENCE = 0.95


class HeldOut(Generic[Model]):
    """Fits once for each fold, without that fold's items, and scores those items with it."""

    def __init__(
        self,
        items: Sequence[Item],
        fit: Callable[[list[Item]], Model],
        error: Callable[[Model, Item], float],
        max_folds: int = 20,
    ) -> None:
        folds = min(max_folds, len(items))
        self.models = [
            fit([item for i, item in enumerate(items) if i % folds != fold])
            for fold in range(folds)
        ]
        # One for each item, in order.
        self.errors = np.array([error(self.models[i % folds], x) for i, x in enumerate(items)])


class Comparison(NamedTuple):
    """Mean errors, where lower is better."""

    before: float
    after: float
    improved: bool


def compare(before: Array, after: Array) -> Comparison:
    """Errors of the same items. A gain counts only if a paired t-test tells it from chance,
    which a single item cannot."""
    gains = before - after
    improved = len(gains) > 1 and gains.mean() > (
        stats.t.ppf(_CONFIDENCE, len(gains) - 1) * gains.std(ddof=1) / np.sqrt(len(gains))
    )
    return Comparison(float(before.mean()), float(after.mean()), bool(improved))
