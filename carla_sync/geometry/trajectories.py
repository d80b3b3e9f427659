"""Interpolates poses, finds faults in trajectories, and de-skews LiDAR sweeps."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from carla_sync.geometry.transforms import Array, from_quaternion, inverse

# A vehicle's path over a longer gap is a guess.
MAX_GAP_NS = 1_500_000_000
# Drivers round point times, so a sweep may seem to begin just before its first pose.
_ROUNDING_NS = 1_000
_SWEEP_STEPS = 64
# A step this many times faster than both of its neighbours is a jump.
_JUMP_RATIO = 5
_LEAST_JUMP_M = 1e-3
# A rotation is compared with a translation by how far it moves a point at this distance.
_LEVER_M = 5.0
_FLIP_SIZES_M = (0.03, 0.12, 0.5, 2.0)
_LEAST_FLIPS = 6


class NoPose(Exception):
    """Reports that there is no pose at some time. Its text is a clause that says why."""


class Trajectory:
    """Interpolates timed poses, linearly in position and by slerp in rotation. It never
    extrapolates."""

    def __init__(self, stamps_ns: Array, xyz_xyzw: Array, max_gap_ns: int = MAX_GAP_NS) -> None:
        """Takes the samples in recorded order, which shows where a clock restarted."""
        self._max_gap_ns = max_gap_ns
        runs = np.split(stamps_ns, np.flatnonzero(np.diff(stamps_ns) < -MAX_GAP_NS) + 1)
        self._runs_ns = np.array([(run.min(), run.max()) for run in runs])
        self.stamps_ns, firsts = np.unique(stamps_ns, return_index=True)
        self._xyz_xyzw = xyz_xyzw[firsts]

    def at(self, stamps_ns: ArrayLike) -> Array:
        """Returns the N x 4 x 4 parent-from-child transforms at N times. Raises NoPose if a time is
        not covered."""

        known_ns, asked_ns = self.stamps_ns, np.atleast_1d(np.asarray(stamps_ns, np.int64))
        wanted_ns = asked_ns.clip(known_ns[0], known_ns[-1])
        if (abs(wanted_ns - asked_ns) > _ROUNDING_NS).any():
            raise NoPose("it lies before the first pose or after the last")
        starts_ns, ends_ns = self._runs_ns.T[..., None]
        if (((starts_ns <= wanted_ns) & (wanted_ns <= ends_ns)).sum(axis=0) > 1).any():
            raise NoPose("the clock of the poses passes that time more than once")
        before = np.searchsorted(known_ns, wanted_ns, side="right") - 1
        after = np.searchsorted(known_ns, wanted_ns)
        since_ns, gap_ns = wanted_ns - known_ns[before], known_ns[after] - known_ns[before]
        is_between = np.minimum(since_ns, gap_ns - since_ns) > _ROUNDING_NS
        if (is_between & (gap_ns > self._max_gap_ns)).any():
            raise NoPose(f"it lies in a gap of over {self._max_gap_ns / 1e9:g} s between poses")
        share = (since_ns / np.maximum(gap_ns, 1))[:, None]
        first, second = self._xyz_xyzw[before], self._xyz_xyzw[after]
        xyz = first[:, :3] + share * (second[:, :3] - first[:, :3])
        return from_quaternion(_slerp(first[:, 3:], second[:, 3:], share), xyz)


def _slerp(start: Array, end: Array, share: Array) -> Array:
    """Interpolates N x 4 quaternions along the shorter arc. The results are not of unit length.
    Composing SciPy's rotations would take five times as long, and every frame needs several."""
    start, end = (xyzw / np.linalg.norm(xyzw, axis=1, keepdims=True) for xyzw in (start, end))
    cosine = (start * end).sum(axis=1, keepdims=True)
    half_turns = np.arccos(abs(cosine).clip(max=1)) / np.pi
    of_start, of_end = (part * np.sinc(part * half_turns) for part in (1 - share, share))
    return of_start * start + np.copysign(of_end, cosine) * end


def travel_and_jumps(stamps_ns: Array, xyz: Array) -> tuple[float, Array]:
    """Returns the extent of a path in metres, ignoring its jumps, and the stamps before and after
    each jump of over a metre."""
    stamps_ns, firsts = np.unique(stamps_ns, return_index=True)
    steps = np.diff(xyz[firsts], axis=0)
    if not len(steps):
        return 0.0, np.zeros((0, 2), np.int64)
    lengths_m = np.linalg.norm(steps, axis=1)
    speeds = lengths_m / np.diff(stamps_ns)
    beside = np.pad(speeds, 1, mode="reflect")
    jumps = speeds > _JUMP_RATIO * np.maximum(beside[:-2], beside[2:])
    jumps &= lengths_m > _LEAST_JUMP_M
    path = np.cumsum(np.vstack([np.zeros(3), steps[~jumps]]), axis=0)
    # Stamps that come in bursts make steps fast, but not long.
    beside_m = np.pad(lengths_m, 1, mode="reflect")
    usual_m = np.minimum(beside_m[:-2], beside_m[2:])
    (far,) = np.nonzero(jumps & (lengths_m > np.maximum(1, _JUMP_RATIO * usual_m)))
    return float(np.linalg.norm(np.ptp(path, axis=0))), stamps_ns[far[:, None] + (0, 1)]


def flips_between_two(stamps_ns: Array, xyz_xyzw: Array) -> bool:
    """Says whether the poses come from two publishers that disagree. Such poses jump back and forth
    by the same offset again and again, which neither noise nor uneven stamps cause."""
    order = np.argsort(stamps_ns, kind="stable")
    times_s = (stamps_ns[order] - stamps_ns.min()) / 1e9
    quaternions = xyz_xyzw[order, 3:] / np.linalg.norm(xyz_xyzw[order, 3:], axis=1, keepdims=True)
    quaternions[1:] *= np.cumprod(
        np.where((quaternions[1:] * quaternions[:-1]).sum(axis=1) < 0, -1, 1)
    )[:, None]
    places = np.column_stack([xyz_xyzw[order, :3], 2 * _LEVER_M * quaternions])
    steps = np.diff(places, axis=0)
    # The usual velocity there, over so many samples that one offset hardly counts.
    at = np.arange(len(steps))
    first, last = (at - 6).clip(0), (at + 6).clip(max=len(steps))
    velocity = (places[last] - places[first]) / (times_s[last] - times_s[first] + 1e-9)[:, None]
    excess = steps - velocity * np.diff(times_s)[:, None]
    # A wrong stamp makes a step seem too long or too short, but never backwards or aside.
    ahead_s = (steps * velocity).sum(axis=1) / ((velocity * velocity).sum(axis=1) + 1e-18)
    astray_m = np.linalg.norm(steps - ahead_s.clip(0)[:, None] * velocity, axis=1)
    excess_m = np.linalg.norm(excess, axis=1)
    is_astray = astray_m > excess_m / 4
    for size_m in _FLIP_SIZES_M:
        is_flip = excess_m > size_m
        if len(flips := excess[is_flip]) >= max(_LEAST_FLIPS, len(steps) / 50):
            left_m = np.linalg.norm(flips[1:] + flips[:-1], axis=1)
            is_undone = np.mean(left_m < 0.3 * np.linalg.norm(flips[1:], axis=1)) > 0.8
            if is_undone and np.mean((is_astray & (astray_m > size_m))[is_flip]) > 0.4:
                return True
    return False


def deskew(
    xyz: Array, offsets_s: Array, stamp_ns: int, world_from_sensor: Callable[[Array], Array]
) -> Array:
    """Removes the motion during a sweep from N x 3 points, each measured at its offset from the
    stamp, and returns them in the sensor's frame at the stamp. `world_from_sensor` gives poses at
    times in nanoseconds, as `Trajectory.at` does."""
    first_s, last_s = float(offsets_s.min()), float(offsets_s.max())
    knots_ns = np.rint(np.linspace(first_s, last_s, _SWEEP_STEPS + 1) * 1e9).astype(np.int64)
    poses = world_from_sensor(stamp_ns + np.append(knots_ns, 0))
    # Knots are a millisecond or two apart, where blending matrices errs by micrometres.
    moves = (inverse(poses[-1]) @ poses[:-1])[:, :3].transpose(1, 2, 0).astype(xyz.dtype)
    place = (offsets_s - first_s) * (_SWEEP_STEPS / max(last_s - first_s, 1e-12))
    knot = np.minimum(place.astype(np.intp), _SWEEP_STEPS - 1)
    blended = moves.take(knot, axis=2)
    blended += np.diff(moves).take(knot, axis=2) * (place - knot).astype(xyz.dtype)
    x, y, z = xyz.T
    return (blended[:, 0] * x + blended[:, 1] * y + blended[:, 2] * z + blended[:, 3]).T
