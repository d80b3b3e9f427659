"""Finds a checkerboard's corners in an image, and its pose from those corners."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import least_squares

from carla_sync.alignment.camera_poses import corrected
from carla_sync.calibration.uncertainty import covariance_of_fit
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, transform_points

# Searching is slow on large images, and fails on their blur, so it starts small.
_SEARCH_SIDES_PX = (1000, 2000)
_REFINING = (cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_COUNT, 50, 0.001)
_MIN_TILT_DEG = 10


@dataclass(frozen=True)
class Checkerboard:
    """Describes a checkerboard by its counts of inner corners and the size of a square. Its frame
    has the origin in the pattern's middle, x along the rows, and z away from the viewer."""

    columns: int
    rows: int
    square_m: float

    def __str__(self) -> str:
        return f"{self.columns}x{self.rows}"

    @property
    def size_m(self) -> Array:
        return np.array([self.columns + 1, self.rows + 1]) * self.square_m

    @property
    def corners_m(self) -> Array:
        """Returns the N x 3 inner corners in the board's frame, row by row."""
        y, x = np.indices((self.rows, self.columns)).reshape(2, -1)
        return np.column_stack([x - x.mean(), y - y.mean(), np.zeros(len(x))]) * self.square_m

    def square_px(self, corners_px: Array) -> float:
        """Returns the shortest side of any square in the image, in pixels."""
        grid = corners_px.reshape(self.rows, self.columns, 2)
        return float(min(np.linalg.norm(np.diff(grid, axis=i), axis=2).min() for i in (0, 1)))

    def orderings(self, corners_px: Array) -> list[Array]:
        """Returns the corners in each order in which a detector may number them."""
        grid = corners_px.reshape(self.rows, self.columns, 2)
        quarters = range(4) if self.rows == self.columns else (0, 2)
        return [np.rot90(grid, quarter).reshape(-1, 2) for quarter in quarters]

    def movements(self, corners_px: Array, others_px: Sequence[Array]) -> Array:
        """Returns how far the board has moved in the image from `corners_px` to each of
        `others_px`, as the corners' RMS distance in units of one square."""
        others = np.reshape(others_px, (-1, *corners_px.shape))
        squared = [((others - c) ** 2).sum(axis=2).mean(axis=1) for c in self.orderings(corners_px)]
        return np.sqrt(np.min(squared, axis=0)) / self.square_px(corners_px)


def as_grey(image: Array) -> Array:
    if image.ndim == 3:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.shape[2] > 2 else image[..., 0]
    if image.dtype == np.uint8:
        return np.ascontiguousarray(image)
    values = np.nan_to_num(image.astype(np.float32), posinf=0, neginf=0)
    return ((values - values.min()) * (255 / (np.ptp(values) or 1))).astype(np.uint8)


def find_corners(grey: Array, pattern: Checkerboard) -> Array | None:
    """Returns the corners as N x 2 pixels in the order of `corners_m`, or None unless the whole
    pattern is seen."""
    if min(grey.shape) < 4 * min(pattern.columns, pattern.rows) + 16:
        return None
    for scale in sorted({min(side_px / max(grey.shape), 1) for side_px in _SEARCH_SIDES_PX}):
        small = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        if (found := _search(small, pattern)) is None:
            continue
        rough_px = (found.reshape(-1, 2) + 0.5) / scale - 0.5
        # The window must stay clear of the next corner.
        half_px = int(np.clip(pattern.square_px(rough_px) / 3, 2, 15))
        start = rough_px.astype(np.float32).reshape(-1, 1, 2)
        refined = cv2.cornerSubPix(grey, start, (half_px, half_px), (-1, -1), _REFINING)
        grid = refined.reshape(pattern.rows, pattern.columns, 2).astype(float)
        is_mirrored = np.linalg.det([grid[0, -1] - grid[0, 0], grid[-1, 0] - grid[0, 0]]) < 0
        return (grid[::-1] if is_mirrored else grid).reshape(-1, 2)
    return None


def _search(grey: Array, pattern: Checkerboard) -> Array | None:
    """Tries OpenCV's two detectors, which fail on different images. The first is much quicker."""
    size = (pattern.columns, pattern.rows)
    flags = cv2.CALIB_CB_ADAPTIVE_THRESH | cv2.CALIB_CB_NORMALIZE_IMAGE | cv2.CALIB_CB_FAST_CHECK
    found, corners = cv2.findChessboardCorners(grey, size, flags=flags)
    if not found:
        found, corners = cv2.findChessboardCornersSB(grey, size, flags=cv2.CALIB_CB_EXHAUSTIVE)
    return corners if found else None


class BoardPose(NamedTuple):
    camera_from_board: Array
    # The covariance of a rotation vector and a translation, in the board's own axes.
    covariance: Array
    rms_px: float


def board_pose(camera: CameraModel, pattern: Checkerboard, corners_px: Array) -> BoardPose | None:
    """Finds the board's pose from its corners. Returns None if they lie outside the part of the
    image that the camera model describes."""
    slopes = camera.rays(corners_px)[:, :2]
    valid = np.isfinite(slopes).all(axis=1)
    if valid.mean() < 0.75:
        return None
    # A plane seen from afar fits two poses, tilted opposite ways.
    _, rotations, translations, _ = cv2.solvePnPGeneric(
        pattern.corners_m[valid], slopes[valid], np.eye(3), np.zeros(4), flags=cv2.SOLVEPNP_IPPE
    )
    starts = [
        np.append(rotation, translation)
        for rotation, translation in zip(rotations, translations, strict=True)
    ]
    poses = [
        _refined_pose(camera, pattern.corners_m, corners_px, corrected(np.eye(4), start))
        for start in starts
        if np.isfinite(start).all()
    ]
    return min(poses, key=lambda pose: pose.rms_px, default=None)


def are_parallel(normals: Array) -> bool:
    """Says whether N boards are tilted too little against each other to show perspective."""
    return bool((normals @ normals.T).min() > np.cos(np.radians(_MIN_TILT_DEG)))


def _refined_pose(
    camera: CameraModel, corners_m: Array, corners_px: Array, start: Array
) -> BoardPose:
    def misses_px(change: Array) -> Array:
        camera_from_board = start @ corrected(np.eye(4), change)
        return (camera.project(transform_points(camera_from_board, corners_m)) - corners_px).ravel()

    fit = least_squares(misses_px, np.zeros(6), method="lm", xtol=1e-6)
    variance = (fit.fun @ fit.fun) / (len(fit.fun) - 6)
    return BoardPose(
        start @ corrected(np.eye(4), fit.x),
        covariance_of_fit(fit.jac) * variance,
        float(np.sqrt(2 * np.mean(fit.fun**2))),
    )
