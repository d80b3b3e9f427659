"""Compares a LiDAR's motion with its vehicle's: whether it reverses, and what recorded poses say.

A twist is an angular velocity in rad/s and then a velocity in m/s, in the axes of what moves.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.ndimage import median_filter
from scipy.optimize import least_squares

from carla_sync.alignment.camera_poses import corrected
from carla_sync.calibration.uncertainty import (
    Estimate,
    at_least,
    change_between,
    covariance_of_fit,
    jackknife_covariance,
    robust_deviation,
)
from carla_sync.dataset.lidars.odometry import LidarTrajectory
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.dataset.transforms.links import BODY_NAMES, stem
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse

# A jackknife leaves out each of this many parts of the drive.
PARTS = 5
# What one drive cannot average out: load, the road's crown and the tyres' slip.
SHARED_DEG = 0.1
_LEAST_SPEED_M_S, _LEAST_STEPS = 1.0, 20
# Radians, metres and a share of the speed. These only hold what the poses leave open.
_POSES_PRIOR = np.array([*[1.0] * 3, *[3.0] * 3, 1.0])
# Which end is the front must be known with odds of 100 to 1. These are their logarithm.
_SURE = math.log(100)
# One drive in reverse in a hundred is taken to reach this speed, or to go this far.
_FAST_REVERSE_M_S, _FAR_REVERSE_M = 5.0, 100.0
# A LiDAR is usually this far ahead of the axle that does not steer, with this standard deviation.
# That never gives better odds than 30 to 1, since some are on a tail, and forklifts steer behind.
_USUALLY_AHEAD_M, _AHEAD_SPREAD_M, _MOST_FROM_AXLE = 1.5, 1.0, math.log(30)


class Travel(NamedTuple):
    """Holds how a LiDAR moves in a drive."""

    trajectories: Sequence[LidarTrajectory]
    # The LiDAR's twist in each step between sweeps in which it moves.
    twists: Array
    # The way that it mostly travels, as a unit vector in its own axes.
    direction: Array
    # How much further it travels that way than back, over the whole drive.
    distance_m: float

    @staticmethod
    def of(trajectories: Sequence[LidarTrajectory], all_sweeps: int) -> "Travel":
        """`all_sweeps` is the length of the whole drive, of which odometry may follow only some."""
        steps = [s for ns, at in trajectories for s in zip(pairwise(ns), pairwise(at), strict=True)]
        twists = np.array([twist for step in steps if _is_moving(twist := _twist(*step))])
        if len(twists) < _LEAST_STEPS:
            raise CarlaSyncError("The vehicle hardly moves; record a few seconds of driving.")
        velocities = twists[:, 3:]
        signs = np.sign(velocities @ np.linalg.eigh(velocities.T @ velocities)[1][:, 2])
        direction = np.median(velocities * signs[:, None], axis=0)
        direction /= np.linalg.norm(direction)
        step_s = np.median([after - before for (before, after), _ in steps]) / 1e9
        distance_m = (velocities @ direction).sum() * step_s * max(all_sweeps / len(steps), 1)
        return Travel(
            trajectories, twists, math.copysign(1, distance_m) * direction, abs(distance_m)
        )

    def is_in_reverse(
        self, ahead_m: float, start: Array | None, poses: TransformBuffer | None, frame: str
    ) -> bool:
        """Says whether `direction` points to the vehicle's back, or raises if that is not clear.

        `ahead_m` is how far the LiDAR leads the axle that does not steer, or zero if unknown. The
        recorded mount `start` and the `poses` of the vehicle's `frame` are believed, unless they
        contradict each other or the drive.
        """
        # The median over a second or so removes the slips of odometry.
        speeds_m_s = median_filter(self.twists[:, 3:] @ self.direction, 9, mode="mirror")
        there, back = (np.max(sign * speeds_m_s, initial=0) / _FAST_REVERSE_M_S for sign in (1, -1))
        # These are logarithms of the odds that the vehicle drives forwards. Speed and distance go
        # together, so only the stronger of them counts.
        by_pace = _SURE * (max(there**2, self.distance_m / _FAR_REVERSE_M) - back**2)
        by_axle = 2 * ahead_m * _USUALLY_AHEAD_M / _AHEAD_SPREAD_M**2
        by_drive = by_pace + np.clip(by_axle, -_MOST_FROM_AXLE, _MOST_FROM_AXLE)
        by_mount = 0 if start is None else _clear_sign(float(start[0, :3] @ self.direction))
        by_poses = self._sign_by_poses(poses, frame) if poses else 0
        recorded = np.sign(by_mount + by_poses)
        if recorded and recorded * by_drive > -_SURE:
            return bool(recorded < 0)
        # A mount may be a placeholder, but it takes more than an unusual place to overrule it.
        is_overruled = not by_poses and recorded * by_pace < -_SURE
        if abs(by_drive) > _SURE and (is_overruled or not recorded):
            return bool(by_drive < 0)
        if recorded:
            raise CarlaSyncError(
                f"The recorded {'poses' if by_poses else 'transforms'} say that the vehicle "
                "reverses where it seems to drive forwards, so its front cannot be told from its "
                "back; check them, or record a drive that is mostly forwards."
            )
        raise CarlaSyncError(
            "The drive is too slow and short to show whether the vehicle goes forwards or in "
            f"reverse; drive forwards at over {3.6 * _FAST_REVERSE_M_S:g} km/h or for over "
            f"{_FAR_REVERSE_M:g} m, record odometry, or publish the LiDAR's approximate mount on "
            "/tf_static."
        )

    def _sign_by_poses(self, tree: TransformBuffer, frame: str) -> int:
        """Returns 1 if the recorded poses move forwards when the LiDAR moves in `direction`, -1 if
        they move backwards, and 0 if they do not tell. Poses with no orientation do not, and those
        of a sensor would only repeat its mount."""
        track = tree.track
        if not track or not track.xyz_xyzw[:, 3:6].any():
            return 0
        if track.child != frame and stem(track.child) not in BODY_NAMES:
            return 0
        pairs = _with_recorded_twists(self.trajectories, tree, frame)
        own, recorded = pairs[:, 0, 3:], pairs[:, 1, 3:]
        forwards = np.sign(own @ self.direction) @ recorded[:, 0]
        return _clear_sign(forwards / (np.linalg.norm(own, axis=1).sum() or 1))


def fit_to_poses(
    tree: TransformBuffer, frame: str, trajectories: Sequence[LidarTrajectory], guess: Array
) -> tuple[Estimate, bool] | None:
    """Fits the LiDAR's mount in a tf frame, so that the frame's recorded poses give the same
    velocities as the LiDAR's odometry. Also says whether those poses are planar, as a wheel
    odometry's are."""
    moving = _with_recorded_twists(trajectories, tree, frame)
    if len(moving) < _LEAST_STEPS:
        return None
    own, recorded = moving[:, 0], moving[:, 1]
    part = np.arange(len(own)) * PARTS // len(own)

    def errors(change: Array) -> Array:
        """Returns the errors of the velocities. The change's seventh number is the wheels' scale
        error."""
        mount = corrected(guess, change)
        velocity = recorded[:, 3:] * (1 + change[6]) + np.cross(recorded[:, :3], mount[:3, 3])
        return np.hstack([recorded[:, :3] @ mount[:3, :3], velocity @ mount[:3, :3]]) - own

    def weighted(change: Array, without: int = -1) -> Array:
        return np.append((errors(change) / noise)[part != without], change / _POSES_PRIOR)

    found = np.zeros(7)
    for _ in range(3):
        noise = robust_deviation(errors(found)).clip(min=1e-4)
        fit = least_squares(weighted, found, loss="soft_l1")
        found = fit.x
    others = [least_squares(weighted, found, loss="soft_l1", args=[n]).x for n in range(PARTS)]
    covariance = at_least(covariance_of_fit(fit.jac), jackknife_covariance(others))
    covariance[:3, :3] += math.radians(SHARED_DEG) ** 2 * np.eye(3)
    is_planar = bool(abs(recorded[:, :2]).max() < 1e-4)
    return Estimate(corrected(guess, found), np.pad(covariance[:6, :6], (0, 1))), is_planar


def _with_recorded_twists(
    trajectories: Sequence[LidarTrajectory], tree: TransformBuffer, frame: str
) -> Array:
    """Returns N x 2 x 6 twists, the LiDAR's and a tf frame's, for the steps in which it moves."""
    pairs = []
    for times_ns, poses in trajectories:
        for step in (slice(first, first + 2) for first in range(len(times_ns) - 1)):
            with suppress(NoPose, BadInputError):  # disputed poses say nothing of the vehicle
                both = poses[step], tree.world_from(frame, times_ns[step])
                pairs.append([_twist(times_ns[step], ends) for ends in both])
    return np.array([pair for pair in pairs if _is_moving(pair[0])]).reshape(-1, 2, 6)


def _twist(times_ns: Sequence[int] | Array, poses: Sequence[Array] | Array) -> Array:
    change = change_between(np.eye(4), inverse(poses[0]) @ poses[1])
    # A chord of an arc points along the heading at its middle.
    change[3:] -= np.cross(change[:3], change[3:]) / 2
    return change / ((times_ns[1] - times_ns[0]) / 1e9)


def _is_moving(twist: Array) -> bool:
    return bool(np.linalg.norm(twist[3:]) > _LEAST_SPEED_M_S)


def _clear_sign(cosine: float) -> int:
    """Returns the sign of a cosine, or 0 if its angle is nearer to a right angle."""
    return int(np.sign(cosine)) if abs(cosine) > math.cos(math.pi / 4) else 0
