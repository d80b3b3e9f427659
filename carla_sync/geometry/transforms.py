"""Handles rigid transforms as 4x4 matrices, which are named for their direction:
`camera_from_lidar`."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


def rigid(rotation: ArrayLike, translation: ArrayLike) -> Array:
    """Builds a 4x4 transform from a 3x3 rotation matrix and a translation, or a stack of
    transforms from a stack of rotations."""
    matrix = np.zeros((*np.shape(rotation)[:-2], 4, 4))
    matrix[..., :3, :3], matrix[..., :3, 3], matrix[..., 3, 3] = rotation, translation, 1
    return matrix


def nearest_rotation(matrix: Array) -> Array:
    """Returns the rotation nearest to a 3 x 3 matrix. For the sum of the outer products of vectors
    a and b, that is the a_from_b which aligns them best (Kabsch's algorithm)."""
    u, _, vt = np.linalg.svd(matrix)
    return u * (1, 1, np.linalg.det(u @ vt)) @ vt


def inverse(a_from_b: Array) -> Array:
    rotation = a_from_b[:3, :3].T
    return rigid(rotation, -rotation @ a_from_b[:3, 3])


def transform_points(a_from_b: Array, points_b: Array) -> Array:
    """Transforms N x 3 points from frame b to frame a, keeping their float precision."""
    matrix = a_from_b.astype(points_b.dtype, copy=False)
    moved = matrix[:3, :3] @ points_b.T  # 3 x N: NumPy is slow along an axis of three
    moved += matrix[:3, 3:]
    return moved.T


def take_points(points: Array, indices: Array) -> Array:
    """Returns `points[indices]` in column-major order, so that x, y and z are each contiguous in
    memory, as in the result of `transform_points`."""
    return np.array([coordinate.take(indices) for coordinate in points.T]).T


def quaternion_xyzw(a_from_b: Array) -> Array:
    """Returns the rotation of one transform, or of a stack of them, as a quaternion with w >= 0.

    It does not use SciPy's `Rotation`, whose input checks are too slow for code that runs on every
    tick of a simulation.
    """
    rotation = a_from_b[..., :3, :3]
    trace = np.trace(rotation, axis1=-2, axis2=-1)
    # This is 4 q qᵀ. Each row is a multiple of q, and the one with the largest diagonal entry is
    # the most accurate.
    outer = np.empty((*trace.shape, 4, 4))
    outer[..., :3, :3] = rotation + rotation.swapaxes(-1, -2)
    outer[..., (0, 1, 2), (0, 1, 2)] += (1 - trace)[..., None]
    skew = rotation[..., (2, 0, 1), (1, 2, 0)] - rotation[..., (1, 2, 0), (2, 0, 1)]
    outer[..., 3, :3] = outer[..., :3, 3] = skew
    outer[..., 3, 3] = 1 + trace
    best = outer.diagonal(axis1=-2, axis2=-1).argmax(axis=-1)
    row = np.take_along_axis(outer, best[..., None, None], axis=-2)[..., 0, :]
    return row / np.copysign(np.linalg.norm(row, axis=-1, keepdims=True), row[..., 3:])


def from_quaternion(xyzw: ArrayLike, translation: ArrayLike) -> Array:
    from scipy.spatial.transform import Rotation  # 50 MB that the recorder never needs

    return rigid(Rotation.from_quat(xyzw).as_matrix(), translation)
