"""Watches whether a camera still looks where its calibration says. `inspect` and the monitor node
both feed it frames."""

import math
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from carla_sync.alignment.agreement import COARSE_DEG, Agreement, Sighting, turns
from carla_sync.alignment.cues import LEAST_CUES, find_cues
from carla_sync.dataset.projection import View
from carla_sync.dataset.sweeps import INTENSITY_FIELDS, Sweep
from carla_sync.geometry.transforms import Array

ALIGNED, MISALIGNED, UNKNOWN = "aligned", "misaligned", "unknown"
EVERY_NS = 500_000_000
WINDOW = 5
# Published calibrations of real vehicles are off by up to about half a degree.
LEAST_TURN_DEG = 0.65
# A peak is this many deviations above the turns around it. Chance reaches four and a half.
_CLEAR = 5.0
# The share of the peak's score that the calibration may keep and still be called wrong.
_KEPT = 0.85
_MOST_CUES = 2500
_AGREES = "The LiDAR's edges meet the image's."
_CANNOT_TELL = (
    "Too few edges agree to tell: the LiDAR may be too sparse, the scene bare or dark, or the "
    "mount too far off for the search."
)


def _searched_turns() -> Array:
    """Small turns about any axis, and large ones that pan or tilt."""
    near, wide = turns(2.4, 0.4), turns(8.0, 0.5)
    is_wide = (wide[:, 2] == 0) & (np.linalg.norm(wide, axis=1) > math.radians(2.4))
    return np.vstack([near, wide[is_wide]])


_TURNS, _NEARBY = _searched_turns(), turns(0.31, 0.1)


class Check:
    """One frame's scores under every searched turn."""

    def __init__(self, stamp_ns: int, agreement: Agreement, uncompensated: str) -> None:
        self.stamp_ns, self._agreement, self.uncompensated = stamp_ns, agreement, uncompensated

    @cached_property
    def table(self) -> Array:
        return self.under(_TURNS)

    def under(self, changes: Array) -> Array:
        return self._agreement.under(changes, COARSE_DEG).sum(axis=1)

    def gain(self, turn: Array) -> float:
        """Over the calibration. One frame's peak lies a little off that of several."""
        return float(self.under(turn + _NEARBY).max() - self.under(_NEARBY).max())


def check(sweep: Sweep, picture: Array, exposure_ns: int | None, view: View) -> Check | None:
    """None with too few edges."""
    lens, pose, uncompensated = view
    if exposure_ns == sweep.time_ns:
        uncompensated = ""
    cues = find_cues(sweep.xyz, sweep.field(*INTENSITY_FIELDS), lens, pose)
    # A verdict rests on a window's cues together.
    if len(cues.xyz) < LEAST_CUES / WINDOW:
        return None
    sighting = Sighting(cues.strongest(_MOST_CUES), picture, lens, pose, [COARSE_DEG])
    return Check(sweep.time_ns or 0, Agreement(sighting, pose), uncompensated)


class Peak(NamedTuple):
    # As a change of `agreement`.
    turn: Array
    is_clear: bool
    # Whether it lies away from the calibration, and fits much better.
    is_elsewhere: bool

    @property
    def turn_deg(self) -> float:
        return math.degrees(np.linalg.norm(self.turn))


def find_peak(checks: Sequence[Check]) -> Peak:
    table = np.sum([one.table for one in checks], axis=0)
    nearby = _TURNS[table.argmax()] + _NEARBY
    scores = np.sum([one.under(nearby) for one in checks], axis=0)
    turn, best = nearby[scores.argmax()], scores.max()
    is_far = np.linalg.norm(turn) >= math.radians(LEAST_TURN_DEG)
    is_clear = best - np.median(table) > _CLEAR * table.std()
    return Peak(turn, bool(is_clear), bool(is_far and table[0] < _KEPT * best))


class Health(NamedTuple):
    state: str = UNKNOWN
    # The rest is for MISALIGNED only.
    peak: Peak | None = None
    since_ns: int | None = None
    # Why motion between sweep and exposure is not ruled out as the cause. Empty if it is.
    uncompensated: str = ""

    def figures(self) -> dict[str, Any]:
        if not self.peak:
            return {}
        return {"turn_deg": round(self.peak.turn_deg, 2), "since_ns": self.since_ns}

    def describe(self, since: str = "") -> str:
        if not self.peak:
            return _AGREES if self.state == ALIGNED else _CANNOT_TELL
        text = (
            f"The LiDAR's edges miss the image's by a turn of about {self.peak.turn_deg:.1f} "
            f"degrees {since}; check the mount and the stamps, then run `carla-sync calibrate "
            "scene`."
        )
        if self.uncompensated:
            text += f" Motion between sweep and exposure may be the cause, as {self.uncompensated}."
        return text


class Watch:
    """Give it a check about every `EVERY_NS`. An alarm stands until the edges agree again."""

    def __init__(self) -> None:
        self.health = Health()
        self._checks: deque[Check] = deque(maxlen=WINDOW)

    def add(self, new: Check) -> Health:
        if self._checks and new.stamp_ns < self._checks[-1].stamp_ns:
            self._checks.clear()
            self.health = Health()
        self._checks.append(new)
        if len(self._checks) == WINDOW:
            self.health = self._judge(find_peak(self._checks))
        return self.health

    def _judge(self, peak: Peak) -> Health:
        if peak.is_clear and peak.is_elsewhere:
            # One odd frame, with a lorry passing, must not outvote the others.
            gains = np.array([one.gain(peak.turn) for one in self._checks])
            if (gains > 0).sum() >= WINDOW - 1:
                first = self._checks[-1 - int(gains[::-1].cumsum().argmax())]
                earlier_ns = self.health.since_ns
                since_ns = first.stamp_ns if earlier_ns is None else earlier_ns
                uncompensated = max(one.uncompensated for one in self._checks)
                return Health(MISALIGNED, peak, since_ns, uncompensated)
        if peak.is_clear and peak.turn_deg < LEAST_TURN_DEG / 2:
            return Health(ALIGNED)
        if self.health.state == MISALIGNED:
            return self.health
        return Health(ALIGNED if peak.is_clear and not peak.is_elsewhere else UNKNOWN)
