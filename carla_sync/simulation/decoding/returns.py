"""Which LiDAR returns are real, and the drop-off and noise that we add to them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from carla_sync.geometry.transforms import Array

# A hit at the very end of a ray can be rounded past the range.
_RANGE_SLACK = 1.01


def distances_m(xyz: Array) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.sqrt(xyz[:, 0] ** 2 + xyz[:, 1] ** 2 + xyz[:, 2] ** 2)


def within_range(distance_m: Array, range_m: float) -> Array:
    """False for NaN and infinity too. 1e38 is finite, so `isfinite` alone would keep it."""
    return distance_m <= range_m * _RANGE_SLACK


def drops_off(attributes: Mapping[str, Any]) -> bool:
    return bool(attributes["dropoff_general_rate"] or attributes["dropoff_zero_intensity"])


def survivors(intensity: Array, attributes: Mapping[str, Any], rng: np.random.Generator) -> Array:
    """CARLA's drop-off model: a general rate, and a loss that grows as intensity falls."""
    chance = 1 - attributes["dropoff_general_rate"]
    limit, loss_at_zero = (
        attributes["dropoff_intensity_limit"],
        attributes["dropoff_zero_intensity"],
    )
    if limit and loss_at_zero:
        chance *= 1 - loss_at_zero * np.maximum(1 - intensity / limit, 0)
    return rng.random(len(intensity), np.float32) < chance


def range_scale(distance_m: Array, stddev_m: float, k: float, rng: np.random.Generator) -> Array:
    """Factors that move points along their rays, by noise of `stddev_m` and of k d² together."""
    spread_m = np.hypot(stddev_m, k * distance_m**2) if k else stddev_m
    error_m = spread_m * rng.standard_normal(len(distance_m), np.float32)
    return 1 + error_m / np.maximum(distance_m, 1e-3)
