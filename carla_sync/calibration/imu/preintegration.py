"""Measures short motions of a vehicle, from the LiDAR's trajectory and by IMU preintegration."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation

from carla_sync.dataset.lidars.odometry import LidarTrajectory
from carla_sync.geometry.transforms import Array

MAX_OFFSET_S = 0.5
# A motion reaches this far each way from its middle sweep.
HALF_SPAN_S = 0.4
_STEP_S = 0.005
_MARGIN_NS = round(2 * MAX_OFFSET_S * 1e9)


class ImuLog(NamedTuple):
    """Holds an IMU's readings in time order."""

    times_ns: Array
    gyro_rad_s: Array
    accel_m_s2: Array

    def between(self, first_ns: int, last_ns: int) -> "ImuLog":
        chosen = slice(*np.searchsorted(self.times_ns, [first_ns, last_ns]))
        return ImuLog(*(column[chosen] for column in self))


class Preintegrated(NamedTuple):
    """Holds the IMU's readings integrated over N short intervals, each in the IMU's axes at the
    middle of that interval."""

    # N x 3: the mean angular velocity.
    angular_rad_s: Array
    # N x 3: the specific force, weighted as a second difference of positions weights it.
    force_m_s2: Array
    # N x 3 x 3: what a bias of the accelerometer adds to that force.
    per_bias: Array
    # N x 3 x 3: what a lever arm adds to it.
    per_lever_s2: Array


class Motions:
    """Holds how the vehicle moved over a short interval around each sweep, as the LiDAR and the IMU
    measured it. Sweeps at the ends of a trajectory have no such interval."""

    def __init__(self, trajectories: Sequence[LidarTrajectory], log: ImuLog) -> None:
        self._log, self._trajectories = log, trajectories
        self._start_ns = int(trajectories[0].times_ns[0])
        triples, first = [], 0
        for trajectory in trajectories:
            reach = max(round(HALF_SPAN_S * 1e9 / np.median(np.diff(trajectory.times_ns))), 1)
            middles = first + np.arange(reach, len(trajectory.times_ns) - reach)
            triples.append(middles[:, None] + (-reach, 0, reach))
            first += len(trajectory.times_ns)
        # Which trajectory each motion is from. They do not share a world frame.
        self.stretch = np.repeat(range(len(trajectories)), [len(rows) for rows in triples])
        sweeps = np.vstack(triples)
        times_ns = np.concatenate([trajectory.times_ns for trajectory in trajectories])
        self._times_s = (times_ns[sweeps] - self._start_ns) / 1e9
        poses = np.concatenate([trajectory.world_from_lidar for trajectory in trajectories])[sweeps]
        self.time_s = self._times_s[:, 1]
        self.world_from_lidar = poses[:, 1, :3, :3]
        # In the LiDAR's axes, and in the world's.
        self.angular_rad_s = self._angular_rad_s(poses[..., :3, :3])
        self.acceleration_m_s2 = self._second_difference(poses[..., :3, 3])
        self.integrate(np.zeros(3))

    def integrate(self, gyro_bias_rad_s: Array) -> None:
        self.gyro_bias_rad_s = gyro_bias_rad_s
        self._integrals = [self._integral(trajectory) for trajectory in self._trajectories]

    def preintegrated(self, offset_s: float) -> Preintegrated:
        """Integrates the IMU's readings over each interval, with `offset_s` added to its
        timestamps."""
        times_s = self._times_s - offset_s
        rows = np.vstack([at(times_s[self.stretch == i]) for i, at in enumerate(self._integrals)])
        rotated, biased = (rows[..., i : i + 9].reshape(-1, 3, 3, 3) for i in (0, 9))
        back = rotated[:, 1].transpose(0, 2, 1)
        return Preintegrated(
            self._angular_rad_s(rotated),
            np.einsum("nij,nj->ni", back, self._second_difference(rows[..., 18:])),
            back @ self._second_difference(biased),
            back @ self._second_difference(rotated),
        )

    def _integral(self, trajectory: LidarTrajectory) -> CubicSpline:
        """Returns a spline over time of the attitude, its double integral, and the double integral
        of the specific force in fixed axes."""
        first_ns, last_ns = trajectory.times_ns[[0, -1]] + (-_MARGIN_NS, _MARGIN_NS)
        log = self._log.between(first_ns, last_ns)
        known_s = (log.times_ns - self._start_ns) / 1e9
        step_s = min(_STEP_S, float(np.diff(known_s).mean()))
        times_s = np.arange(0, (last_ns - first_ns) / 1e9, step_s)
        times_s += (first_ns - self._start_ns) / 1e9
        readings = CubicSpline(known_s, np.hstack(log[1:]))(times_s.clip(*known_s[[0, -1]]))
        rates = (readings[:-1, :3] + readings[1:, :3]) / 2 - self.gyro_bias_rad_s
        attitude = Rotation.from_rotvec(np.vstack([np.zeros(3), rates * step_s])).as_matrix()
        for shift in 2 ** np.arange(len(attitude).bit_length()):  # a running product, by doubling
            attitude[shift:] = attitude[:-shift] @ attitude[shift:]
        twice = np.hstack(
            [attitude.reshape(-1, 9), np.einsum("nij,nj->ni", attitude, readings[:, 3:])]
        )
        for _ in range(2):
            twice = cumulative_trapezoid(twice, dx=step_s, axis=0, initial=0)
        return CubicSpline(times_s, np.hstack([attitude.reshape(-1, 9), twice]))

    def _angular_rad_s(self, attitudes: Array) -> Array:
        rotations = Rotation.from_matrix(attitudes[:, 2] @ attitudes[:, 0].transpose(0, 2, 1))
        span_s = self._times_s[:, 2:] - self._times_s[:, :1]
        return np.einsum("nji,nj->ni", attitudes[:, 1], rotations.as_rotvec()) / span_s

    def _second_difference(self, values: Array) -> Array:
        before_s, after_s = np.diff(self._times_s).T
        first, middle, last = (values[:, i].T for i in range(3))
        change = (last - middle) / after_s - (middle - first) / before_s
        return (2 * change / (before_s + after_s)).T
