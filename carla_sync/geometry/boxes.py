"""Computes the corners of oriented boxes, the points inside them and the pixels they can cover."""

import itertools

import numpy as np

from carla_sync.geometry.camera_model import Pinhole
from carla_sync.geometry.transforms import Array, inverse, transform_points

_SIGNS = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))
_EDGES = np.array([(i, i | bit) for i in range(8) for bit in (1, 2, 4) if not i & bit])
_NEAR_M = 0.01


def corners(frame_from_box: Array, half_size_m: Array) -> Array:
    """Returns the N x 8 x 3 corners of N boxes."""
    local = _SIGNS * half_size_m[:, None, :]
    rotated = local @ frame_from_box[:, :3, :3].transpose(0, 2, 1)
    return rotated + frame_from_box[:, None, :3, 3]


def edges(frame_from_box: Array, half_size_m: Array) -> Array:
    """Returns the endpoints of the 12 edges of N boxes, as N x 12 x 2 x 3."""
    return corners(frame_from_box, half_size_m)[:, _EDGES]


def points_inside(frame_from_box: Array, half_size_m: Array, points: Array) -> list[Array]:
    """Returns, for each of N boxes, the indices of the points inside it."""
    slabs = _slabs(points[:, 0])
    order = np.argsort(slabs, kind="stable")
    slabs, y = slabs[order], points[:, 1][order]
    box_x = corners(frame_from_box, half_size_m)[..., 0]
    starts = np.searchsorted(slabs, _slabs(box_x.min(axis=1)))
    stops = np.searchsorted(slabs, _slabs(box_x.max(axis=1)), side="right")
    found = []
    for pose, half, start, stop in zip(frame_from_box, half_size_m, starts, stops, strict=True):
        near = order[start:stop][abs(y[start:stop] - pose[1, 3]) <= np.linalg.norm(half)]
        local = transform_points(inverse(pose), points[near])
        found.append(near[(abs(local) <= half).all(axis=1)])
    return found


def _slabs(x_m: Array) -> Array:
    """Bins x coordinates into 0.25 m slabs, as 16-bit integers, which sort ten times as fast as
    floats."""
    return (4 * np.fmin(np.fmax(x_m, -8000), 8000)).astype(np.int16)


def pixel_bounds(camera: Pinhole, corners_optical: Array) -> tuple[Array, Array]:
    """Returns each box's minimum and maximum pixel (u, v), which may be outside the image. For a
    box wholly behind the camera, the minimum is greater than the maximum."""
    start, end = corners_optical[:, _EDGES[:, 0]], corners_optical[:, _EDGES[:, 1]]
    with np.errstate(divide="ignore", invalid="ignore"):
        # A box that reaches behind the camera is bounded where its edges cross the near plane.
        share = (_NEAR_M - start[..., 2]) / (end[..., 2] - start[..., 2])
        crossings = start + share[..., None] * (end - start)
        pixels = camera.project(np.concatenate([corners_optical, crossings], axis=1))
    valid = np.concatenate([corners_optical[..., 2] >= _NEAR_M, (share > 0) & (share < 1)], axis=1)
    least = np.where(valid[..., None], pixels, np.inf).min(axis=1)
    return least, np.where(valid[..., None], pixels, -np.inf).max(axis=1)


def pixel_windows(camera: Pinhole, corners_optical: Array) -> dict[int, tuple[slice, slice]]:
    """Returns the row and column slices that bound each visible box, keyed by the box's index."""
    least, greatest = pixel_bounds(camera, corners_optical)
    size = (camera.width, camera.height)
    low, high = np.ceil(least).clip(0, size), (np.floor(greatest) + 1).clip(0, size)
    return {
        int(i): (slice(int(low[i, 1]), int(high[i, 1])), slice(int(low[i, 0]), int(high[i, 0])))
        for i in np.flatnonzero((high > low).all(axis=1))
    }


def ray_spans(origin_box: Array, directions_box: Array, half_size_m: Array) -> tuple[Array, Array]:
    """Returns where rays enter and leave a box, in multiples of their direction vectors. For a ray
    that misses, the entry is after the exit.

    Directions are 3 x ..., in the box's frame like the origin.
    """
    faces = np.array([-half_size_m - origin_box, half_size_m - origin_box], np.float32)
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = faces.reshape((2, 3) + (1,) * (directions_box.ndim - 1)) / directions_box
    enter, leave = np.minimum(low, high), np.maximum(low, high, out=high)
    return np.maximum.reduce(enter), np.minimum.reduce(leave)
