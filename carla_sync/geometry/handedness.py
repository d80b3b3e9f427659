"""Converts CARLA's left-handed axes (y right) to ROS's (y left). No other module does this."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from carla_sync.geometry.transforms import Array

_MIRROR = np.array([1.0, -1.0, 1.0, 1.0])


class CarlaPose(NamedTuple):
    """Holds a pose in CARLA's axes, in metres and degrees. Positive yaw turns right, positive pitch
    lifts the nose, and positive roll lowers the right side."""

    x: float = 0.0
    y: float = 0.0
    z: float = 0.0
    roll: float = 0.0
    pitch: float = 0.0
    yaw: float = 0.0


def carla_matrix(pose: CarlaPose | Sequence[CarlaPose] | Array) -> Array:
    """Returns the parent-from-child transform in CARLA's own axes: 4 x 4 for one pose, or N x 4 x 4
    for N."""
    values = np.asarray(pose, dtype=float)
    matrix = np.zeros((*values.shape[:-1], 4, 4))
    angles_deg = values[..., 3:] * (-1, -1, 1)
    matrix[..., :3, :3] = Rotation.from_euler("xyz", angles_deg, degrees=True).as_matrix()
    matrix[..., :3, 3] = values[..., :3]
    matrix[..., 3, 3] = 1.0
    return matrix


def ros_matrix(pose: CarlaPose | Sequence[CarlaPose]) -> Array:
    """Returns a CARLA pose as a parent-from-child transform with both frames in ROS axes."""
    return carla_matrix(pose) * np.outer(_MIRROR, _MIRROR)


def ros_vectors(carla_xyz: ArrayLike) -> Array:
    """Converts ... x 3 points, velocities or accelerations from CARLA's axes to ROS's, as a new
    array."""
    mirrored = np.array(carla_xyz, order="K")
    mirrored[..., 1] *= -1
    return mirrored


def ros_angular(carla_xyz: ArrayLike) -> Array:
    """Converts angular velocities from CARLA's axes to ROS's. Angular velocity is an axial vector,
    so a mirror flips the other two components."""
    return -ros_vectors(carla_xyz)


def ros_azimuth(carla_azimuth: Array) -> Array:
    return -carla_azimuth


def carla_pose_from_ros(
    x: float, y: float, z: float, roll: float, pitch: float, yaw: float
) -> CarlaPose:
    """Converts a pose in ROS axes, in metres and degrees, to CARLA's axes."""
    return CarlaPose(x, 0.0 - y, z, roll, 0.0 - pitch, 0.0 - yaw)  # 0.0 - 0.0 is not -0.0
