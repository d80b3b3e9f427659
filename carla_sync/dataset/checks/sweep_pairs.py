"""Compares pairs of sweeps to find how a LiDAR really moved.

Under the right motion, no point of one sweep lies where the beams of another passed through. That
holds in a tunnel or on an empty road too, so a scene that shows no motion contradicts no poses.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from carla_sync.dataset.checks.sensor import Sensor, samples
from carla_sync.dataset.lidars.planes import thinned
from carla_sync.dataset.lidars.sweeps import time_ns_of
from carla_sync.dataset.sources.frames import Capture
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points

# A rotation counts for as much as it moves a point this far away.
LEVER_M = 10.0
_CANDIDATES = 20
# Two sweeps are compared once the poses have moved this far, or after a while if they stand still.
_APART_M, _STILL_NS, _LONGEST_NS = 2.0, 300_000_000, 2_500_000_000
# Nearer returns are the vehicle itself.
_NEAREST_M, _FURTHEST_M, _VOXEL_M = 1.5, 60.0, 0.25
_LEAST_POINTS, _MOST_POINTS, _QUERIES = 500, 60_000, 3000
# A point is compared with the beams within this angle, and must be this much nearer than all.
_BEAM_RAD, _NEARER = np.radians(0.7), 0.85
# Traffic and leaves put up to this share of the points in the way of beams.
_USUAL_CONFLICT = 0.02
# Neither a racing car nor a survey aircraft is this fast.
_FASTEST_M_S = 150.0


def size_m(motion: Array) -> float:
    """Returns the size of a 4 x 4 transform in metres: its translation, plus how far its rotation
    moves a point that is `LEVER_M` away."""
    return float(np.linalg.norm(motion[:3, 3]) + LEVER_M * abs(motion[:3, :3] - np.eye(3)).max())


def motion_between(tree: TransformBuffer, first_ns: int, second_ns: int) -> Array:
    """Returns the LiDAR's pose at the second time, in its frame at the first. Raises NoPose."""
    before, after = tree.world_from(tree.viewpoint, [first_ns, second_ns])
    return inverse(before) @ after


def times_ns_of(captures: Sequence[Capture]) -> Array:
    return np.array([time_ns_of(capture) or 0 for capture in captures])


def informative_pairs(lidar: Sensor) -> Iterator["SweepPair"]:
    """Yields up to four pairs of sweeps on which to test the recorded poses: the two in which the
    vehicle turns most, and two that are spread over the drive."""
    times_ns, found = times_ns_of(lidar.sweeps), []
    for first in samples(range(len(times_ns) - 1), _CANDIDATES):
        claims = []
        for step in (step for step in (2, 3, 5, 8, 13, 21, 34) if first + step < len(times_ns)):
            if not 0 < times_ns[first + step] - times_ns[first] <= _LONGEST_NS:
                break
            with suppress(NoPose, BadInputError):
                claim = motion_between(lidar.tree, times_ns[first], times_ns[first + step])
                claims.append((first, first + step, claim))
                if size_m(claim) >= _APART_M:
                    break
        if claims and size_m(claims[-1][2]) < _APART_M / 4:
            claims = [c for c in claims if times_ns[c[1]] - times_ns[first] <= _STILL_NS]
        found += claims[-1:]
    moving = [one for one in found if size_m(one[2]) >= _APART_M / 4] or found
    turning = sorted(moving, key=lambda one: round(np.trace(one[2]), 4))
    chosen = [one for one in turning[:2] if np.trace(one[2]) < 3.999]
    for first, second in {one[:2] for one in (*chosen, *samples(moving, 2))}:
        clouds = [_nearby(lidar.points(lidar.sweeps[at])) for at in (first, second)]
        pair = SweepPair(times_ns[first], times_ns[second], *clouds)
        if min(map(len, pair.thinned)) >= _LEAST_POINTS:
            yield pair


def _nearby(xyz: Array) -> Array:
    xyz = xyz[:: len(xyz) // _MOST_POINTS | 1].astype(float)
    ranges_m = np.linalg.norm(xyz, axis=1)
    return xyz[(ranges_m > _NEAREST_M) & (ranges_m < _FURTHEST_M)]


class SweepPair:
    """Tests how well a LiDAR's supposed motion fits two of its sweeps. A motion is the second
    sweep's pose in the first's frame."""

    def __init__(self, first_ns: int, second_ns: int, first: Array, second: Array) -> None:
        from scipy.spatial import cKDTree

        self._times_ns = first_ns, second_ns
        self.thinned = [thinned(xyz, _VOXEL_M) for xyz in (first, second)]
        self._ranges_m = [np.linalg.norm(xyz, axis=1) for xyz in (first, second)]
        self._beams = [
            cKDTree(xyz / ranges_m[:, None], balanced_tree=False)
            for xyz, ranges_m in zip((first, second), self._ranges_m, strict=True)
        ]

    def claim(self, tree: TransformBuffer) -> Array | None:
        """Returns the motion between the sweeps according to a transform buffer's poses, or None if
        they do not cover both sweeps."""
        with suppress(NoPose, BadInputError):
            return motion_between(tree, *self._times_ns)
        return None

    def contradicts(self, claim: Array) -> bool:
        """Says whether a clearly different motion fits the sweeps far better than `claim`, the
        motion that the poses give."""
        # Poses in centimetres put the sweeps so far apart that no beam meets the other's points.
        if np.linalg.norm(claim[:3, 3]) > _FASTEST_M_S * np.ptp(self._times_ns) / 1e9:
            return True
        if (conflict := self._conflict(claim)) < _USUAL_CONFLICT:
            return False
        # The LiDAR may face another way than the poses think, by any number of quarter turns.
        x, y, z = claim[:3, 3]
        steps = (x, y, z), (-y, x, z), (-x, -y, z), (y, -x, z)
        others = [np.eye(4), self._from_rest]
        others += [self._registered(rigid(claim[:3, :3], step)) for step in steps]
        best = min(others, key=self._conflict)
        is_different = size_m(inverse(best) @ claim) > max(size_m(claim), size_m(best), 2) / 4
        return is_different and self._conflict(best) < conflict / 3

    def confirms(self, claim: Array) -> bool:
        """Says whether registering the sweeps gives nearly the same motion as `claim`, the motion
        that the poses give."""
        return size_m(inverse(self._registered(claim)) @ claim) < 0.05 * (1 + size_m(claim))

    @cached_property
    def is_still(self) -> bool:
        return size_m(self._from_rest) < 0.1

    @cached_property
    def _from_rest(self) -> Array:
        return self._registered(np.eye(4))

    @cached_property
    def _prepared(self) -> list[tuple[object, object]]:
        import small_gicp

        return [small_gicp.preprocess_points(xyz, 2 * _VOXEL_M, 20) for xyz in self.thinned]

    def _registered(self, motion: Array) -> Array:
        import small_gicp

        (target, index), (source, _) = self._prepared
        for reach_m in (4.0, 1.5, 0.5):
            found = small_gicp.align(
                target, source, index, motion, max_correspondence_distance=reach_m
            )
            motion = found.T_target_source
        return motion

    def _conflict(self, motion: Array) -> float:
        """Returns the fraction of the points that, under this motion, lie in space that the other
        sweep's beams passed through."""
        compared = in_the_way = 0
        for other, move in enumerate((motion, inverse(motion))):
            own = self.thinned[1 - other]
            xyz = transform_points(move, own[:: len(own) // _QUERIES + 1])
            ranges_m = np.linalg.norm(xyz, axis=1) + 1e-9
            beams = self._beams[other].query(xyz / ranges_m[:, None], 6, 0, 2, _BEAM_RAD)[1]
            free_m = np.append(self._ranges_m[other], np.inf)[beams].min(axis=1)
            compared += np.isfinite(free_m).sum()
            in_the_way += (np.isfinite(free_m) & (ranges_m < _NEARER * free_m)).sum()
        return in_the_way / compared if compared >= _LEAST_POINTS / 5 else 1.0
