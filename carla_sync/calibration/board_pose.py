"""Where a board is, from its corners in a calibrated image."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import least_squares

from carla_sync.calibration.pattern import Pattern
from carla_sync.calibration.uncertainty import changed, covariance_of_fit
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, transform_points


class BoardPose(NamedTuple):
    camera_from_board: Array
    # Of a rotation vector and a shift, in the board's own axes.
    covariance: Array
    rms_px: float


def board_pose(lens: CameraModel, pattern: Pattern, corners_px: Array) -> BoardPose | None:
    """None if the corners lie outside the part of the image that the lens model describes."""
    slopes = lens.rays(corners_px)[:, :2]
    valid = np.isfinite(slopes).all(axis=1)
    if valid.mean() < 0.75:
        return None
    # A plane seen from afar fits two poses, tilted opposite ways.
    _, turns, shifts, _ = cv2.solvePnPGeneric(
        pattern.corners_m[valid], slopes[valid], np.eye(3), np.zeros(4), flags=cv2.SOLVEPNP_IPPE
    )
    starts = [np.append(turn, shift) for turn, shift in zip(turns, shifts, strict=True)]
    poses = [
        _refined(lens, pattern.corners_m, corners_px, changed(np.eye(4), start))
        for start in starts
        if np.isfinite(start).all()
    ]
    return min(poses, key=lambda pose: pose.rms_px, default=None)


def _refined(lens: CameraModel, corners_m: Array, corners_px: Array, start: Array) -> BoardPose:
    def misses_px(change: Array) -> Array:
        camera_from_board = start @ changed(np.eye(4), change)
        return (lens.project(transform_points(camera_from_board, corners_m)) - corners_px).ravel()

    fit = least_squares(misses_px, np.zeros(6), method="lm", xtol=1e-6)
    variance = (fit.fun @ fit.fun) / (len(fit.fun) - 6)
    return BoardPose(
        start @ changed(np.eye(4), fit.x),
        covariance_of_fit(fit.jac) * variance,
        float(np.sqrt(2 * np.mean(fit.fun**2))),
    )
