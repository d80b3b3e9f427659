"""Chooses among the four mounts that explain a radar's range rates equally well.

The radar may face either of two opposite ways, with the opposite sign of its range rates, and it
may be either way up. Seen from above, one that is upside down is the same as one whose y axis
points right: it mirrors the world about the direction of travel, and so negates the yaw.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from carla_sync.calibration import doppler
from carla_sync.calibration.doppler import DopplerFit
from carla_sync.calibration.radar_scans import Scan, detections_of
from carla_sync.calibration.uncertainty import is_improvement
from carla_sync.dataset.catalogue import Stream
from carla_sync.errors import CarlaSyncError, Option
from carla_sync.geometry.transforms import Array, transform_points

# How far the radar may be from a position that was measured, and from none at all.
POSITION_PRIOR_M, NO_POSITION_PRIOR_M = 0.3, 3.0
# Two detections of one target lie this near to each other, and its surroundings reach this far.
_SAME_TARGET_M, _SURROUNDINGS_M = 0.5, 2.0
# It takes this much confidence to rule out a mount.
_CONFIDENCE = 0.999
# On a straight road, a map and its mirror image are equally sharp within this factor.
_CLEARLY_SHARPER = 1.01
# A street's two sides are much alike, so one mount must put this many times as many targets on the
# LiDAR's obstacles as another.
_CLEARLY_MORE = 1.1
# An initial yaw that was judged by eye is right within this.
_ROUGH_YAW_RAD = math.radians(30)
_UPSIDE_DOWN = np.diag([1.0, -1, -1, 1])


class Candidate(NamedTuple):
    """Holds one of the four mounts, and where it puts the static targets."""

    fit: DopplerFit
    is_reversed: bool
    is_upside_down: bool
    # N x 2 in the world, and the number of each target's scan.
    targets_m: Array
    scan_numbers: Array
    # For each scan, how closely the other scans repeat its targets.
    sharpness: Array

    @property
    def yaw_rad(self) -> float:
        """Returns the yaw to add to the initial mount."""
        return math.remainder(self.fit.yaw_rad + math.pi * self.is_reversed, math.tau)

    def beats(self, other: "Candidate") -> bool:
        """Says whether the radar's own data rules out the other mount in favour of this one.

        The right mount gives a sharper map of the static targets, or a more plausible position for
        the radar. Cornering reveals that position, and a mount that is the wrong way up mirrors it.
        """
        own, others = (
            np.sum((one.fit.values[3:] / POSITION_PRIOR_M) ** 2) for one in (self, other)
        )
        is_nearer = others > 4 * own and others - own > -2 * math.log(1 - _CONFIDENCE)
        return bool(is_nearer) or _exceeds(self.sharpness, _CLEARLY_SHARPER * other.sharpness)


def fit_candidates(scans: Sequence[Scan], guess: Array, prior_m: float) -> list[Candidate]:
    """Fits the four mounts. The first is the right way up, and has the usual sign."""
    guesses = guess, guess @ _UPSIDE_DOWN
    detections = [detections_of(scans, one) for one in guesses]
    fits = [doppler.first_fit(own, prior_m) for own in detections]
    # All are judged on the same targets: those that stand still for either way up.
    is_static = np.maximum(*map(doppler.static_probability, detections, fits)) > 0.5
    numbers = np.repeat(np.arange(len(scans)), [len(scan.xyz) for scan in scans])[is_static]
    candidates = []
    for is_upside_down, is_reversed in product((False, True), repeat=2):
        fit = fits[is_upside_down]
        mount = fit.mount(guesses[is_upside_down], is_reversed=is_reversed)
        # Single precision would round UTM coordinates to half a metre or more.
        placed = [
            transform_points(scan.world_from_vehicle @ mount, scan.xyz.astype(float))
            for scan in scans
        ]
        tree = cKDTree(xy := np.vstack(placed)[is_static, :2])
        near, around = (
            tree.query_ball_point(xy, reach_m, return_length=True)
            for reach_m in (_SAME_TARGET_M, _SURROUNDINGS_M)
        )
        # A plain count would favour a mount that faces the inside of a bend, and sweeps less.
        sharpness = np.bincount(numbers, (near - 1) / around, len(scans))
        candidates.append(Candidate(fit, is_reversed, is_upside_down, xy, numbers, sharpness))
    return candidates


def choose_mount(
    candidates: Sequence[Candidate],
    scans: Sequence[Scan],
    obstacles: Callable[[], Array],
    radar: Stream,
    *,
    has_start: bool,
) -> tuple[Candidate, list[Candidate]]:
    """Returns the mount that is the right way up, and any upside-down ones that cannot be ruled
    out. Raises if there is no such mount, or if there are two.

    Where the radar's own data does not show which way up it is, the `obstacles` that a LiDAR sees
    may. The initial transform decides what is left.
    """
    left = [one for one in candidates if not any(other.beats(one) for other in candidates)]
    ways_up = [[one for one in left if one.is_upside_down == way] for way in (False, True)]
    if all(ways_up) and len(obstacles_m := obstacles()):
        tree = cKDTree(obstacles_m)
        hits = [
            max((_hits(one, scans, tree, has_start=has_start) for one in way), key=np.sum)
            for way in ways_up
        ]
        for way, own, others in zip(ways_up, hits, hits[::-1], strict=True):
            if _exceeds(own, _CLEARLY_MORE * others):
                left = way
    left.sort(key=lambda one: abs(one.yaw_rad))
    upright = [one for one in left if not one.is_upside_down]
    if has_start:
        left = [one for one in left if abs(one.yaw_rad) < abs(left[0].yaw_rad) + _ROUGH_YAW_RAD]
    if all(one.is_upside_down for one in left):
        raise CarlaSyncError(
            f"The targets of {radar} lie as if it were upside down, or as if its y axis pointed "
            "right; give an initial transform with its roll and its rough yaw, or correct the "
            "driver.",
            Option("initial"),
        )
    if len(upright) > 1 and not (has_start and abs(upright[0].yaw_rad) < 2 * _ROUGH_YAW_RAD):
        raise CarlaSyncError(
            f"The drive does not show which sign the range rates of {radar} have, so it may face "
            "either of two opposite ways; give an initial transform that is within 60 degrees.",
            Option("initial"),
        )
    return upright[0], [one for one in left if one.is_upside_down]


def _hits(mount: Candidate, scans: Sequence[Scan], obstacles: cKDTree, *, has_start: bool) -> Array:
    """Counts the targets of each scan that lie on an obstacle, from the radar's best position."""
    steps = round((POSITION_PRIOR_M if has_start else NO_POSITION_PRIOR_M) / _SAME_TARGET_M)
    some = slice(None, None, len(mount.targets_m) // 3000 + 1)
    numbers = mount.scan_numbers[some]
    axes = np.array([scan.world_from_vehicle[:2, :2] for scan in scans])[numbers]

    def counts(shift: tuple[int, ...]) -> Array:
        xy = mount.targets_m[some] + axes @ shift * _SAME_TARGET_M
        is_on = np.isfinite(obstacles.query(xy, distance_upper_bound=_SAME_TARGET_M)[0])
        return np.bincount(numbers, is_on, len(scans))

    return max(map(counts, product(range(-steps, steps + 1), repeat=2)), key=np.sum)


def _exceeds(scores: Array, others: Array) -> bool:
    return is_improvement(scores, others, _CONFIDENCE)
