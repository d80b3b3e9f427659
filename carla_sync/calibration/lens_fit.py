"""A lens and the board's poses that best explain the corners, for either kind of lens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from carla_sync.calibration.board_pose import board_pose
from carla_sync.calibration.pattern import Pattern
from carla_sync.calibration.uncertainty import change_between, covariance_of_fit
from carla_sync.errors import CarlaSyncError
from carla_sync.geometry.camera_model import COEFFICIENTS, CameraModel
from carla_sync.geometry.transforms import Array

# Focal lengths to start from, in image diagonals: from a fisheye to a telephoto lens.
_FOCAL_STARTS = np.geomspace(0.2, 6, 9)
_STEP = 1e-6


class LensFit(NamedTuple):
    lens: CameraModel
    # N x 6: each board's rotation vector and position.
    poses: Array
    # One for each view.
    rms_px: Array
    # Of `parameters`.
    covariance: Array

    @property
    def parameters(self) -> Array:
        """fx, fy, cx, cy, then the distortion coefficients."""
        return _parameters(self.lens)


def first_guess(
    model: str, size: tuple[int, int], pattern: Pattern, corners_px: Sequence[Array]
) -> tuple[CameraModel, Array]:
    """The undistorted, centred lens that fits best, and the poses that go with it."""

    def attempt(focal_px: float, views: Sequence[Array]) -> tuple[float, CameraModel, Array]:
        centre_px = (np.array(size) - 1) / 2
        zeros = np.zeros(COEFFICIENTS[model])
        lens = _lens(model, size, np.array([focal_px, focal_px, *centre_px, *zeros]))
        found = [pose for view in views if (pose := board_pose(lens, pattern, view))]
        poses = np.array([change_between(np.eye(4), pose.camera_from_board) for pose in found])
        return sum(p.rms_px for p in found) if len(found) == len(views) else np.inf, lens, poses

    few = corners_px[:: max(len(corners_px) // 5, 1)]
    for focal_px in sorted(_FOCAL_STARTS * np.hypot(*size), key=lambda f: attempt(f, few)[0]):
        error_px, lens, poses = attempt(focal_px, corners_px)
        if error_px < np.inf:
            return lens, poses
    raise CarlaSyncError("No lens explains the corners; check that the board is flat and regular.")


def fit_lens(
    start: CameraModel, poses: Array, pattern: Pattern, corners_px: Sequence[Array]
) -> LensFit:
    seen_px, size = np.array(corners_px), (start.width, start.height)
    shared, views = len(_parameters(start)), len(poses)

    def misses_px(x: Array) -> Array:
        each = x[shared:].reshape(views, 6)
        turned_m = pattern.corners_m @ Rotation.from_rotvec(each[:, :3]).as_matrix().swapaxes(1, 2)
        lens = _lens(start.model, size, x[:shared])
        return (lens.project(turned_m + each[:, None, 3:]) - seen_px).ravel()

    def slopes(x: Array) -> Array:
        """A pose moves only its own view's corners, so one step serves every view."""
        here = misses_px(x)
        rows, matrix = np.arange(len(here)), np.zeros((len(here), len(x)))
        own = shared + 6 * (rows // seen_px[0].size)
        for columns in (*range(shared), *(own + axis for axis in range(6))):
            moved = x.copy()
            moved[np.unique(columns)] += _STEP
            matrix[rows, columns] = (misses_px(moved) - here) / _STEP
        return matrix

    x = np.append(_parameters(start), poses)
    fit = least_squares(misses_px, x, slopes, method="lm", x_scale="jac", ftol=1e-6, max_nfev=60)
    variance = (fit.fun @ fit.fun) / max(len(fit.fun) - len(x), 1)
    return LensFit(
        _lens(start.model, size, fit.x[:shared]),
        fit.x[shared:].reshape(views, 6),
        np.sqrt(2 * (fit.fun.reshape(views, -1) ** 2).mean(axis=1)),
        covariance_of_fit(fit.jac)[:shared, :shared] * variance,
    )


def _parameters(lens: CameraModel) -> Array:
    return np.append(lens.k[(0, 1, 0, 1), (0, 1, 2, 2)], lens.d)


def _lens(model: str, size: tuple[int, int], parameters: Array) -> CameraModel:
    fx, fy, cx, cy = parameters[:4]
    # A trial step may overshoot zero.
    k = np.array([[abs(fx), 0, cx], [0, abs(fy), cy], [0, 0, 1]])
    return CameraModel(*size, k, model, parameters[4:])
