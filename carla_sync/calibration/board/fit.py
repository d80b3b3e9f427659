"""Fits the transform that makes the camera's and the LiDAR's poses of a board agree in all views.

Each view gives six residuals, whatever its number of points: a real LiDAR's errors are shared by
whole rings, so more points do not average them away. How much the views disagree beyond their own
noise is estimated along with the transform, and widens its standard deviations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from carla_sync.alignment.camera_poses import corrected
from carla_sync.calibration.uncertainty import change_between, covariance_of_fit, jacobian
from carla_sync.geometry.transforms import Array, nearest_rotation, rigid, transform_points

# The kind of each residual: tilt, rotation in the plane, translation in the plane, or distance.
_KINDS = np.array([0, 0, 1, 2, 2, 3])
_START_EXCESS = np.array([0.01, 0.01, 0.005, 0.005]) ** 2
_MIN_EXCESS = np.array([0.001, 0.001, 0.0005, 0.0005]) ** 2
_HUBER_SIGMAS = 2.0
_ROUNDS = 8
_HINT_M = 0.05
# How far from the plate's middle a pattern may be printed, before the data is seen.
_OFFSET_DEVIATION_M = 0.05
_CENTRED_DEVIATION_M = 1e-5
_OFF_CENTRE_CONFIDENCE = 0.999


class Correspondence(NamedTuple):
    """Holds the pose of one board as the camera sees it, and as the LiDAR does."""

    # The index of the view's frame.
    number: int
    camera_from_board: Array
    lidar_from_plate: Array
    # The summed covariance of both poses: a rotation vector and a translation, in the board's axes.
    covariance: Array


class BoardFit(NamedTuple):
    camera_from_lidar: Array
    # The plate's middle in the pattern's frame.
    plate_offset_m: Array
    # The covariance of the transform, and then of the offset.
    covariance: Array

    def centre_error_m(self, pair: Correspondence) -> float:
        return float(np.linalg.norm(self._centre_offset_m(pair)))

    def normal_error_deg(self, pair: Correspondence) -> float:
        normal = self.camera_from_lidar[:3, :3] @ pair.lidar_from_plate[:3, 2]
        return float(np.degrees(np.arccos(min(normal @ pair.camera_from_board[:3, 2], 1))))

    def _centre_offset_m(self, pair: Correspondence) -> Array:
        seen_m = transform_points(pair.camera_from_board, np.append(self.plate_offset_m, 0)[None])
        return (self.camera_from_lidar @ pair.lidar_from_plate)[:3, 3] - seen_m[0]


def closed_form(
    camera_from_boards: Array, lidar_from_boards: Array, lever_m: float, hint: Array
) -> Array:
    """Returns the transform that best aligns the boards' centres and normals (Kabsch). A normal
    counts like a point `lever_m` away. Any rotation that the boards leave undetermined is taken
    from `hint`."""
    centres_m, arms_m = [], []
    for poses in (camera_from_boards, lidar_from_boards):
        centres_m.append(poses[:, :3, 3].mean(axis=0))
        arms_m.append(np.vstack([poses[:, :3, 3] - centres_m[-1], lever_m * poses[:, :3, 2]]))
    rotation = nearest_rotation(arms_m[0].T @ arms_m[1] + _HINT_M**2 * hint)
    return rigid(rotation, centres_m[0] - rotation @ centres_m[1])


def fit_transform(pairs: Sequence[Correspondence], start: Array | None = None) -> BoardFit:
    """Fits camera_from_lidar to the board's poses in all views. The checkerboard is assumed to be
    centred on its backing plate unless the views show an offset. The covariance allows for an
    offset in either case."""
    problem = _BoardProblem(pairs)
    if start is None:
        hint = pairs[0].camera_from_board[:3, :3] @ pairs[0].lidar_from_plate[:3, :3].T
        start = closed_form(problem.camera_from_boards, problem.lidar_from_plates, 1.0, hint)
    free = problem.solve(start, _OFFSET_DEVIATION_M)
    offset_m = free.plate_offset_m
    evidence = offset_m @ np.linalg.solve(free.covariance[6:, 6:], offset_m) / 2
    if evidence > stats.f.ppf(_OFF_CENTRE_CONFIDENCE, 2, max(2 * len(pairs) - 4, 1)):
        return free
    centred = problem.solve(free.camera_from_lidar, _CENTRED_DEVIATION_M).camera_from_lidar
    assumed = np.append(change_between(free.camera_from_lidar, centred), -offset_m)
    return BoardFit(centred, np.zeros(2), free.covariance + np.outer(assumed, assumed))


def disagreement(pairs: Sequence[Correspondence], fit: BoardFit) -> Array:
    """Returns each view's largest residual under the fit, in standard deviations of a good view."""
    problem = _BoardProblem(pairs)
    residuals = problem.residuals(fit.camera_from_lidar, fit.plate_offset_m)
    variances = problem.covariances.diagonal(axis1=1, axis2=2) + _START_EXCESS[_KINDS]
    return abs(residuals / np.sqrt(variances)).max(axis=1)


def scale_between(pairs: Sequence[Correspondence], fit: BoardFit) -> tuple[float, float]:
    """Returns how many times farther apart the boards are to the LiDAR than to the camera, and the
    standard deviation of that ratio."""
    seen_m = np.array([pair.camera_from_board[:3, 3] for pair in pairs])
    measured_m = np.array([(fit.camera_from_lidar @ p.lidar_from_plate)[:3, 3] for p in pairs])
    line = stats.linregress(*((m - m.mean(axis=0)).ravel() for m in (seen_m, measured_m)))
    return float(line.slope), float(line.stderr)


class _BoardProblem:
    def __init__(self, pairs: Sequence[Correspondence]) -> None:
        self.camera_from_boards = np.array([pair.camera_from_board for pair in pairs])
        self.lidar_from_plates = np.array([pair.lidar_from_plate for pair in pairs])
        self.covariances = np.array([pair.covariance for pair in pairs])
        self._boards_from_camera = np.linalg.inv(self.camera_from_boards)
        rays = np.linalg.inv(self.lidar_from_plates)[:, :3, 3]
        self._ray_slopes = rays[:, :2] / rays[:, 2:]

    def residuals(self, camera_from_lidar: Array, offset_m: Array) -> Array:
        boards_from_plates = self._boards_from_camera @ camera_from_lidar @ self.lidar_from_plates
        rotations = Rotation.from_matrix(boards_from_plates[:, :3, :3]).as_rotvec()
        along_m, away_m = boards_from_plates[:, :2, 3], boards_from_plates[:, 2:3, 3]
        # An error in range slides the plate along its ray, which is no error of its outline.
        return np.hstack([rotations, along_m - offset_m - self._ray_slopes * away_m, away_m])

    def solve(self, camera_from_lidar: Array, offset_deviation_m: float) -> BoardFit:
        """Fits the transform and the checkerboard's offset on its backing plate by iteratively
        reweighted Levenberg-Marquardt."""
        x, excess = np.zeros(8), _START_EXCESS
        weights = np.ones((len(self.covariances), 6))
        prior = np.eye(8)[6:] / offset_deviation_m

        def raw(x: Array) -> Array:
            return self.residuals(corrected(camera_from_lidar, x), x[6:]).ravel()

        def whitened(x: Array) -> Array:
            return np.append(whitening @ raw(x).reshape(-1, 6, 1), prior @ x)

        def whitened_slopes(_x: Array) -> Array:
            return np.vstack([(whitening @ raw_slopes).reshape(-1, 8), prior])

        for number in range(_ROUNDS):
            if number < 2:  # later rounds move too little to change them
                raw_slopes = jacobian(raw, x).reshape(-1, 6, 8)
            roots = np.linalg.cholesky(self.covariances + np.diag(excess[_KINDS]))
            whitening = weights[..., None] * np.linalg.inv(roots)
            fit = least_squares(whitened, x, whitened_slopes, method="lm", ftol=1e-4)
            x, sigmas, slopes = fit.x, fit.fun[:-2].reshape(-1, 6), whitened_slopes(fit.x)
            covariance = covariance_of_fit(slopes)
            # What the fit absorbs of a residual says nothing about its size.
            freedom = 1 - ((slopes @ covariance) * slopes).sum(axis=1)[:-2].reshape(-1, 6)
            seen, expected = (np.bincount(_KINDS, v.sum(axis=0)) + 1 for v in (sigmas**2, freedom))
            excess = np.maximum(excess * seen / expected, _MIN_EXCESS)
            weights = np.sqrt(_HUBER_SIGMAS / np.maximum(abs(sigmas / weights), _HUBER_SIGMAS))
        return BoardFit(corrected(camera_from_lidar, x), x[6:], covariance)
