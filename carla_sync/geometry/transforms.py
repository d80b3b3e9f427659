"""Rigid transforms as 4x4 matrices, named for their direction: `camera_from_lidar`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.transform import Rotation

Array = NDArray[Any]


def rigid(rotation: ArrayLike, translation: ArrayLike) -> Array:
    matrix = np.eye(4)
    matrix[:3, :3] = rotation
    matrix[:3, 3] = translation
    return matrix


def inverse(a_from_b: Array) -> Array:
    rotation = a_from_b[:3, :3].T
    return rigid(rotation, -rotation @ a_from_b[:3, 3])


def transform_points(a_from_b: Array, points_b: Array) -> Array:
    """Move N x 3 points, keeping their float precision."""
    matrix = a_from_b.astype(points_b.dtype, copy=False)
    moved: Array = points_b @ matrix[:3, :3].T
    moved += matrix[:3, 3]
    return moved


def quaternion_xyzw(a_from_b: Array) -> Array:
    """The rotation of one transform, or of a stack of them."""
    return Rotation.from_matrix(a_from_b[..., :3, :3]).as_quat()


def from_quaternion(xyzw: ArrayLike, translation: ArrayLike) -> Array:
    return rigid(Rotation.from_quat(xyzw).as_matrix(), translation)
