"""Laps of the central block. Curvature is smooth, so an IMU's signals are too."""

import math

import numpy as np

from carla_sync.geometry.handedness import CarlaPose

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_START_S = 0.5
_SPEED_UP_S = 3.0


class Lap:
    """A square with rounded corners, driven with left turns from the middle of its +y side."""

    def __init__(self, half_side_m: float, corner_m: float) -> None:
        self._half_side_m = half_side_m
        self._corner_m = corner_m
        self._straight_m = half_side_m - self._along_corner(corner_m)[0].real
        self._quarter_m = 2 * self._straight_m + corner_m
        self.length_m = 4 * self._quarter_m

    def pose(self, distance_m: float, right_m: float = 0.0, *, reverse: bool = False) -> CarlaPose:
        quarters, within_m = divmod(distance_m, self._quarter_m)
        into_corner_m = min(max(within_m - self._straight_m, 0), self._corner_m)
        corner, heading = self._along_corner(into_corner_m)
        beyond_m = max(within_m - self._straight_m - self._corner_m, 0)
        # Complex numbers stand for (x, y); with y to the right, -1j is a left turn.
        place = min(within_m, self._straight_m) + corner + 1j * (self._half_side_m - beyond_m)
        place += right_m * 1j * complex(math.cos(heading), math.sin(heading))
        place *= (-1j) ** int(quarters % 4)
        yaw_deg = math.degrees(heading) - 90 * quarters + (180 if reverse else 0)
        return CarlaPose(place.real, place.imag, yaw=math.remainder(yaw_deg, 360))

    def _along_corner(self, distance_m: float) -> tuple[complex, float]:
        shares = np.append((_NODES + 1) / 2, 1) * distance_m / self._corner_m
        headings = -math.pi / 2 * (shares - np.sin(2 * math.pi * shares) / (2 * math.pi))
        offset = distance_m / 2 * (_WEIGHTS @ np.exp(1j * headings[:-1]))
        return complex(offset), float(headings[-1])


def pulling_away_m(time_s: float, speed_m_s: float) -> float:
    """The distance covered by a car that waits a moment, then speeds up smoothly."""
    moving_s = max(time_s - _START_S, 0)
    if moving_s >= _SPEED_UP_S:
        return speed_m_s * (moving_s - _SPEED_UP_S / 2)
    swing_s = _SPEED_UP_S / math.pi * math.sin(math.pi * moving_s / _SPEED_UP_S)
    return speed_m_s / 2 * (moving_s - swing_s)
