"""Solves the hand-eye problem AX = XB for a LiDAR and an IMU, with time offset and biases.

The rotations of A and B give that of X, except about an axis that they all share. An IMU does not
know its speed, so their translations are compared as second differences: accelerations. These
give the lever arm, and on level roads the heading as well.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from carla_sync.alignment.camera_poses import corrected
from carla_sync.calibration.imu.preintegration import HALF_SPAN_S, MAX_OFFSET_S, Motions
from carla_sync.calibration.uncertainty import (
    HeldOut,
    Uncertainty,
    at_least,
    change_between,
    covariance_of_fit,
    jackknife_covariance,
    jacobian,
    robust_deviation,
)
from carla_sync.geometry.transforms import Array, nearest_rotation, rigid

# A lever arm that is less sure than this is better taken with a tape measure.
_TRANSLATION_LIMIT_M = 0.05
_OFFSET_LIMIT_S = 0.01
# A step is a change of the transform, of the offset, and of the gyroscope's and the accelerometer's
# bias. The priors are wide, and only keep what the data leaves open from running off.
_OFFSET, _GYRO, _ACCEL = 6, slice(7, 10), slice(10, 13)
_PRIORS = np.array([*[1.0] * 3, *[2.0] * 3, MAX_OFFSET_S, *[0.05] * 3, *[0.3] * 3])
_EVERYTHING, _ALL_BUT_TRANSFORM = np.eye(13), np.eye(13)[:, _OFFSET:]
# These are the noise of angular velocities in rad/s, and of accelerations in m/s².
_FIRST_NOISE, _LEAST_NOISE = np.repeat([0.01, 0.2], 3), np.repeat([2e-4, 0.01], 3)
_BLOCK_S, _FOLDS = 1.0, 8


class ImuParameters(NamedTuple):
    imu_from_lidar: Array
    # Added to the IMU's stamps, it puts them on the LiDAR's clock.
    offset_s: float
    gyro_bias_rad_s: Array
    accel_bias_m_s2: Array

    def after(self, step: Array) -> "ImuParameters":
        """Returns the parameters after a step of the solver."""
        return ImuParameters(
            corrected(self.imu_from_lidar, step),
            float(np.clip(self.offset_s + step[_OFFSET], -2 * MAX_OFFSET_S, 2 * MAX_OFFSET_S)),
            self.gyro_bias_rad_s + step[_GYRO],
            self.accel_bias_m_s2 + step[_ACCEL],
        )

    def since(self, start: "ImuParameters") -> Array:
        """Returns the step that leads from `start` to these parameters."""
        change = change_between(start.imu_from_lidar, self.imu_from_lidar)
        return np.hstack([change, np.hstack(self[1:]) - np.hstack(start[1:])])


class HandEyeFit(NamedTuple):
    found: ImuParameters
    # The given transform, with the offset and the biases that suit it best.
    start: ImuParameters
    uncertainty: Uncertainty
    offset_deviation_s: float
    # Root mean squares, on seconds of the drive that the fit did not see.
    held_out_angular_rad_s: float
    held_out_acceleration_m_s2: float
    # For each second, in units of the noise.
    start_errors: Array
    held_out_errors: Array

    @property
    def knows_offset(self) -> bool:
        return self.offset_deviation_s <= _OFFSET_LIMIT_S


def solve(motions: Motions, initial: Array) -> HandEyeFit:
    """Fits the transform, the time offset and the biases. Along directions that the drive does not
    determine, the result stays at `initial`."""
    everything = np.arange(len(motions.time_s))
    start = ImuParameters(initial, 0.0, np.zeros(3), np.zeros(3))
    problem = _HandEyeProblem(motions, start)
    tried = [problem.fit(guess, everything, rounds=8) for guess in _guesses(motions, start)]
    found = min(tried, key=lambda one: np.square(problem.weighted(one, everything)).sum())
    for _ in range(3):
        problem.adapt(found)
        found = problem.fit(found, everything)

    seconds = motions.time_s // _BLOCK_S
    blocks = [np.flatnonzero(seconds == second) for second in np.unique(seconds)]
    held_out = HeldOut(
        blocks, lambda kept: problem.fit(found, np.concatenate(kept), 8), problem.error, _FOLDS
    )
    covariance = problem.covariance(found, [model.since(found) for model in held_out.models])
    spread = Uncertainty(covariance[:6, :6], translation_limit_m=_TRANSLATION_LIMIT_M)
    models = held_out.models
    unseen = np.vstack([problem.errors(models[i % len(models)])[b] for i, b in enumerate(blocks)])
    angular_rad_s, acceleration_m_s2 = np.sqrt(np.square(unseen).mean(axis=0).reshape(2, 3).sum(1))
    # A wrong clock is no fault of the transform.
    start = problem.fit(found._replace(imu_from_lidar=initial), everything, free=_ALL_BUT_TRANSFORM)
    return HandEyeFit(
        found._replace(imu_from_lidar=spread.where_determined(found.imu_from_lidar, initial)),
        start,
        spread,
        float(np.sqrt(covariance[_OFFSET, _OFFSET])),
        angular_rad_s,
        acceleration_m_s2,
        np.array([problem.error(start, block) for block in blocks]),
        held_out.errors,
    )


def predicted(motions: Motions, parameters: ImuParameters) -> tuple[Array, Array]:
    """Returns N x 6 angular velocities and accelerations in the LiDAR's axes, first as the LiDAR
    measures them and then as the IMU does."""
    own = np.einsum("nji,nj->ni", motions.world_from_lidar, motions.acceleration_m_s2)
    seen = np.hstack([motions.angular_rad_s, own])
    return seen, seen + _HandEyeProblem(motions, parameters).errors(parameters)


class _HandEyeProblem:
    def __init__(self, motions: Motions, start: ImuParameters) -> None:
        self._motions, self._start, self._noise = motions, start, _FIRST_NOISE
        self._preintegrated = lru_cache(4)(motions.preintegrated)

    def errors(self, parameters: ImuParameters, rows: Array | None = None) -> Array:
        """Returns the N x 6 differences between the IMU's and the LiDAR's angular velocity and
        acceleration, in the LiDAR's axes. Gravity is estimated for each stretch of the drive, from
        the samples in `rows`."""
        motions, imu = self._motions, self._preintegrated(parameters.offset_s)
        rotation, lever_m = parameters.imu_from_lidar[:3, :3], parameters.imu_from_lidar[:3, 3]
        angular = imu.angular_rad_s - (parameters.gyro_bias_rad_s - motions.gyro_bias_rad_s)
        force = imu.force_m_s2 - imu.per_bias @ parameters.accel_bias_m_s2
        force = (force + imu.per_lever_s2 @ lever_m) @ rotation
        up = np.einsum("nij,nj->ni", motions.world_from_lidar, force) - motions.acceleration_m_s2
        used = np.ones(len(up), bool) if rows is None else np.isin(np.arange(len(up)), rows)
        for stretch in np.unique(motions.stretch[used]):
            up[motions.stretch == stretch] -= up[used & (motions.stretch == stretch)].mean(axis=0)
        rest = np.einsum("nji,nj->ni", motions.world_from_lidar, up)
        return np.hstack([angular @ rotation - motions.angular_rad_s, rest])

    def error(self, parameters: ImuParameters, rows: Array) -> float:
        return float(np.sqrt(np.square(self.errors(parameters)[rows] / self._noise).mean()))

    def weighted(self, parameters: ImuParameters, rows: Array) -> Array:
        """Returns the whitened residuals and the priors. A Cauchy loss limits large errors, such as
        those of a failed scan registration."""
        errors = (self.errors(parameters, rows)[rows] / self._noise).ravel()
        softened = 3 * np.sign(errors) * np.sqrt(np.log1p((errors / 3) ** 2))
        return np.append(softened, parameters.since(self._start) / _PRIORS)

    def fit(
        self, guess: ImuParameters, rows: Array, rounds: int = 25, free: Array = _EVERYTHING
    ) -> ImuParameters:
        def residuals(step: Array) -> Array:
            return self.weighted(guess.after(free @ step), rows)

        zero = np.zeros(free.shape[1])
        step = least_squares(residuals, zero, x_scale=_PRIORS @ free, max_nfev=rounds, ftol=1e-5).x
        return guess.after(free @ step)

    def adapt(self, parameters: ImuParameters) -> None:
        """Prepares the next round of fitting: integrates the IMU's readings again with the fitted
        gyroscope bias, and estimates the noise again from the residuals."""
        self._motions.integrate(parameters.gyro_bias_rad_s)
        self._preintegrated.cache_clear()
        self._noise = np.maximum(robust_deviation(self.errors(parameters)), _LEAST_NOISE)

    def covariance(self, parameters: ImuParameters, steps_without_a_fold: list[Array]) -> Array:
        rows = np.arange(len(self._motions.time_s))
        slopes = jacobian(lambda s: self.weighted(parameters.after(s), rows), np.zeros(13))
        # Motions that overlap share their errors, and count as one.
        overlap = max(2 * HALF_SPAN_S / np.median(np.diff(self._motions.time_s)), 1)
        slopes[: -len(_PRIORS)] /= np.sqrt(overlap)
        scale = np.sqrt((own := covariance_of_fit(slopes)).diagonal())
        scales = np.outer(scale, scale)
        jackknife = jackknife_covariance(steps_without_a_fold)
        return at_least(own / scales, jackknife / scales) * scales


def _guesses(motions: Motions, start: ImuParameters) -> list[ImuParameters]:
    """Returns the solver's starting points: the initial transform, and the rotation that best
    aligns the two sensors' angular velocities at the best time offset, in four versions 90 degrees
    apart about the drive's main axis of rotation."""
    seen = motions.angular_rad_s - motions.angular_rad_s.mean(axis=0)

    def closed_form(offset_s: float) -> tuple[float, float, Array, Array]:
        imu = motions.preintegrated(offset_s).angular_rad_s
        imu = imu - imu.mean(axis=0)
        rotation = nearest_rotation(products := imu.T @ seen)
        main_axis = np.linalg.svd(products)[0][:, 0]
        return np.square(imu @ rotation - seen).sum(), offset_s, rotation, main_axis

    offsets_s = np.linspace(-MAX_OFFSET_S, MAX_OFFSET_S, 41)
    _, offset_s, rotation, axis = min(map(closed_form, offsets_s), key=lambda fit: fit[0])
    spins = Rotation.from_rotvec(np.outer(np.arange(4) * np.pi / 2, axis)).as_matrix()
    poses = (rigid(spin @ rotation, start.imu_from_lidar[:3, 3]) for spin in spins)
    return [start, *(start._replace(imu_from_lidar=pose, offset_s=offset_s) for pose in poses)]
