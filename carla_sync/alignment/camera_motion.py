"""Estimates a camera's rotation and delay against the LiDAR, from how each moves on a drive.

Two sensors on one vehicle rotate about one axis and travel in one direction, each seen in its own
axes. The rotation that carries the LiDAR's vectors onto the camera's is the mount's: the hand-eye
problem. A straight road leaves the roll about the direction of travel undetermined.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
from scipy import stats
from scipy.spatial.transform import Rotation

from carla_sync.alignment.camera_frames import CameraFrames
from carla_sync.alignment.camera_poses import Exposure, exposure_of, picture_of
from carla_sync.alignment.fitting import MAX_DELAY_S
from carla_sync.dataset.sources.frames import spread
from carla_sync.errors import BadInputError
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.trajectories import MAX_GAP_NS, NoPose
from carla_sync.geometry.transforms import Array, nearest_rotation

_LEAST_STEPS, _MOST_STEPS = 8, 40
_IMAGE_PX, _MOST_CORNERS, _LEAST_CORNERS = 800, 300, 30
_DELAYS_S = np.linspace(-MAX_DELAY_S, MAX_DELAY_S, 41)
# Noise alone raises the cost by this much once in ten thousand times.
_RULED_OUT_NATS = stats.chi2.isf(1e-4, 1) / 2
# These are the standard deviations that are assumed of a vehicle's angular and linear velocity
# where nothing measures them. They cover driving in a town.
_UNKNOWN_RATES = np.array([*[math.radians(3)] * 3, *[10.0] * 3, 0])
# A LiDAR at 10 Hz takes this long to cross a camera's view of 90 degrees.
_SCAN_S = 0.025


class Motion(NamedTuple):
    """Holds the result of comparing the camera's visual odometry with the LiDAR's trajectory: the
    mount rotations that agree with both, and the camera's time offset."""

    # The rotation matrices from LiDAR to camera that the motion does not rule out, a degree apart.
    likely: Array
    # The seconds to add to the camera's time. They are zero unless the motion rules that out.
    delay_s: float


def match_motion(paired: CameraFrames) -> Motion | None:
    """Compares the camera's visual odometry with the LiDAR's motion. Returns None if the vehicle
    stands, has no poses, or its images cannot be tracked."""
    steps = list(_steps(paired))
    if len(steps) < _LEAST_STEPS:
        return None
    camera, lidar = map(np.array, zip(*steps, strict=True))
    return hand_eye(camera, np.moveaxis(lidar, 1, 0))


def unknown_motion_covariance(exposures: Sequence[Exposure]) -> Array:
    """Returns the covariance that a correction gains if the vehicle drives and has no poses. What
    it travels between a sweep and its image then passes for a part of the mount. A folder with no
    stamps gains none, as it is taken to hold a still scene in each frame."""
    gaps_s = [one.after_sweep_s for one in exposures if not one.tree.track]
    squares = [gap_s**2 + _SCAN_S**2 for gap_s in gaps_s if gap_s is not None]
    return np.diag(_UNKNOWN_RATES**2 * np.mean(squares or 0))


def hand_eye(camera: Array, by_delay: Array) -> Motion:
    """Solves the hand-eye problem for the rotation and the delay. It takes the camera's N x 2 x 3
    steps, each a rotation vector and a unit direction of travel, and the LiDAR's for each delay.
    The errors are taken to follow Student's distribution."""
    noise, as_given = np.radians([0.1, 3.0]), len(by_delay) // 2

    def squares(rotation: Array, lidar: Array) -> Array:
        return np.square(camera - lidar @ rotation.T).sum(axis=2) / noise**2

    def cost(rotation: Array, lidar: Array) -> float:
        return float(2 * np.log1p(squares(rotation, lidar)).sum())

    def fit(lidar: Array) -> Array:
        weights = np.ones(camera.shape[:2])
        for _ in range(8):
            products = np.einsum("nk,nki,nkj->ij", weights / noise**2, camera, lidar)
            rotation = nearest_rotation(products)
            weights = 1 / (1 + squares(rotation, lidar))
        return rotation

    for _ in range(2):
        rotations = [fit(lidar) for lidar in by_delay]
        costs = list(map(cost, rotations, by_delay))
        best = int(np.argmin(costs)) if costs[as_given] > min(costs) + _RULED_OUT_NATS else as_given
        rotation, lidar = rotations[best], by_delay[best]
        noise = noise * np.sqrt(np.median(squares(rotation, lidar), axis=0)) + 1e-6
    vectors = (lidar / noise[:, None]).reshape(-1, 3)
    weakest = np.linalg.eigh(vectors.T @ vectors)[1][:, -1]
    rolled = rotation @ Rotation.from_rotvec(np.outer(np.radians(range(360)), weakest)).as_matrix()
    rises = np.array([cost(one, lidar) for one in rolled]) - cost(rotation, lidar)
    return Motion(rolled[rises < _RULED_OUT_NATS], float(_DELAYS_S[best]))


def _steps(paired: CameraFrames) -> Iterator[tuple[Array, Array]]:
    """Yields, for pairs of consecutive images, how the camera rotated and travelled between them,
    and how the LiDAR did so for each candidate time offset."""
    projector, moving = paired.projector, []
    for pair in spread(list(pairwise(paired.indices)), 4 * _MOST_STEPS):
        with suppress(BadInputError, NoPose):
            first, second = (exposure_of(projector, paired.frames[i], paired.camera) for i in pair)
            times_ns = np.array([first.image_ns or 0, second.image_ns or 0])
            if 0 < times_ns[1] - times_ns[0] <= MAX_GAP_NS and first.is_moving:
                times_ns = times_ns[:, None] + np.rint(_DELAYS_S * 1e9).astype(np.int64)
                before, after = (first.tree.world_from(first.lidar_frame, t) for t in times_ns)
                moving.append((pair, first.lens, _vectors(np.linalg.solve(before, after))))
    for pair, lens, lidar in spread(moving, _MOST_STEPS):
        with suppress(BadInputError):
            pictures = (picture_of(projector, paired.frames[i], paired.camera) for i in pair)
            if (step := camera_step(lens, *pictures)) is not None:
                yield _vectors(step[None])[0], lidar


def _vectors(steps: Array) -> Array:
    travel = steps[:, :3, 3] / np.linalg.norm(steps[:, :3, 3], axis=1, keepdims=True).clip(min=1e-9)
    return np.stack([Rotation.from_matrix(steps[:, :3, :3]).as_rotvec(), travel], axis=1)


def small_grey(picture_bgr: Array) -> tuple[Array, float]:
    """Returns an image in grey, small enough to find its corners and lines quickly, and the factor
    by which it was shrunk."""
    shrink = min(_IMAGE_PX / max(picture_bgr.shape), 1)
    grey = cv2.cvtColor(picture_bgr, cv2.COLOR_BGR2GRAY)
    return cv2.resize(grey, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA), shrink


def camera_step(lens: CameraModel, first_bgr: Array, second_bgr: Array) -> Array | None:
    """Tracks corners between two images, and returns the second camera's 3 x 4 pose in the first
    one's axes, scaled to a distance of one. Returns None if too few can be tracked."""
    (first, shrink), (second, _) = small_grey(first_bgr), small_grey(second_bgr)
    corners = cv2.goodFeaturesToTrack(first, _MOST_CORNERS, 0.003, 12)
    if corners is None or first.shape != second.shape:
        return None
    ends, is_found, _ = cv2.calcOpticalFlowPyrLK(
        first, second, corners, None, None, None, (15, 15), 4
    )
    here, there = (lens.rays((px[:, 0] + 0.5) / shrink - 0.5)[:, :2] for px in (corners, ends))
    # What stays at its pixel is the vehicle's own bonnet, or traffic that keeps pace with it.
    pixel = 1 / (shrink * lens.focal_px)
    is_used = (is_found[:, 0] > 0) & (np.linalg.norm(there - here, axis=1) > pixel / 2)
    if is_used.sum() < _LEAST_CORNERS:
        return None
    here, there = here[is_used], there[is_used]
    essential, fits = cv2.findEssentialMat(there, here, np.eye(3), cv2.RANSAC, 0.999, pixel / 2)
    if essential is None or fits.sum() < _LEAST_CORNERS:
        return None
    _, rotation, travel, *_ = cv2.recoverPose(
        essential[:3], there, here, np.eye(3), distanceThresh=math.inf, mask=fits
    )
    return np.hstack([rotation, travel])
