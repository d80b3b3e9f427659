"""Poses between their samples, and sweeps freed of the motion during them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from carla_sync.geometry.transforms import Array, inverse

# A vehicle's path over a longer gap is a guess.
MAX_GAP_NS = 1_500_000_000
# Drivers round point times, so a sweep may seem to begin just before its first pose.
_ROUNDING_NS = 1_000
_SWEEP_STEPS = 64


class NoPose(Exception):
    """Why there is no pose at a time, as a clause."""


class Trajectory:
    """Straight lines and steady turns between samples. Nothing is extrapolated."""

    def __init__(self, stamps_ns: Array, xyz_xyzw: Array) -> None:
        """The samples are in recorded order, which shows where a clock restarted."""
        runs = np.split(stamps_ns, np.flatnonzero(np.diff(stamps_ns) < -MAX_GAP_NS) + 1)
        self._runs_ns = np.array([(run.min(), run.max()) for run in runs])
        self.stamps_ns, firsts = np.unique(stamps_ns, return_index=True)
        self._xyz_xyzw = xyz_xyzw[firsts]

    def at(self, stamps_ns: ArrayLike) -> Array:
        """N x 4 x 4 parent from child at N times. Raises NoPose."""
        from scipy.spatial.transform import Rotation  # a tenth of a plain unpack's time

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
        if ((gap_ns > MAX_GAP_NS) & (np.minimum(since_ns, gap_ns - since_ns) > _ROUNDING_NS)).any():
            raise NoPose(f"it lies in a gap of over {MAX_GAP_NS / 1e9:g} s between poses")
        share = (since_ns / np.maximum(gap_ns, 1))[:, None]
        first, second = self._xyz_xyzw[before], self._xyz_xyzw[after]
        start = Rotation.from_quat(first[:, 3:])
        turn = (start.inv() * Rotation.from_quat(second[:, 3:])).as_rotvec()
        poses = np.tile(np.eye(4), (len(share), 1, 1))
        poses[:, :3, :3] = (start * Rotation.from_rotvec(turn * share)).as_matrix()
        poses[:, :3, 3] = first[:, :3] + share * (second[:, :3] - first[:, :3])
        return poses


def deskew(
    xyz: Array, offsets_s: Array, stamp_ns: int, world_from_sensor: Callable[[Array], Array]
) -> Array:
    """N x 3 points, each measured at its offset from the stamp, in the sensor's frame at the
    stamp. `world_from_sensor` gives poses at times in nanoseconds, as `Trajectory.at` does."""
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
