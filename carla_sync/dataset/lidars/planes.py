"""Finds the large planes that bound a sweep: the road, and indoors the walls and the ceiling."""

from typing import NamedTuple

import numpy as np

from carla_sync.geometry.transforms import Array

_VOXEL_M, _NEIGHBOURS = 0.25, 15
_NEAREST_M, _FURTHEST_M = 0.8, 50.0
_LEAST_POINTS, _MOST_POINTS, _SEEDS, _MOST_PLANES = 300, 4000, 150, 7
# A point is on a plane if it is this near to it, and its own surface is this parallel.
_ON_PLANE_M, _PARALLEL = 0.15, 0.9
# A plane has at least this share of the points on it, and at most this share clearly behind it.
_LEAST_SHARE, _MOST_BEHIND, _BEHIND_M = 0.02, 0.1, 0.5


class Plane(NamedTuple):
    """Describes a plane that was found in a sweep."""

    # This unit vector points to the side that the sensor and the other points are on.
    normal: Array
    # This is the share of the downsampled points that lie on the plane.
    share: float
    # Its extent in the direction in which it is narrowest.
    width_m: float


def thinned(xyz: Array, voxel_m: float) -> Array:
    """Keeps one point in each voxel."""
    cells = np.floor(xyz / voxel_m).astype(np.int64) @ (1, 1 << 20, 1 << 40)
    return xyz[np.sort(np.unique(cells, return_index=True)[1])]


def bounding_planes(xyz: Array) -> list[Plane]:
    """Returns the planes in a cloud that have almost no points behind them, such as the road, a
    wall or a ceiling, the largest first."""
    import small_gicp

    ranges_m = np.linalg.norm(xyz, axis=1)
    xyz = xyz[(ranges_m > _NEAREST_M) & (ranges_m < _FURTHEST_M)].astype(float)
    if len(xyz) < _LEAST_POINTS:
        return []
    cloud, _ = small_gicp.preprocess_points(xyz, _VOXEL_M, _NEIGHBOURS)
    some = np.random.default_rng(0).permutation(cloud.size())[:_MOST_POINTS]
    if len(some) < _LEAST_POINTS:
        return []
    points, normals = cloud.points()[some, :3], cloud.normals()[some, :3]
    planes, is_free = [], np.ones(len(points), bool)

    def on(through: Array, facing: Array) -> Array:
        off_m = facing @ points.T - (facing * through).sum(axis=-1)[..., None]
        return (abs(off_m) < _ON_PLANE_M) & (abs(facing @ normals.T) > _PARALLEL) & is_free

    seeds = on(points[:_SEEDS], normals[:_SEEDS])
    for _ in range(_MOST_PLANES):
        members = seeds[(seeds & is_free).sum(axis=1).argmax()] & is_free
        if members.mean() < _LEAST_SHARE:
            break
        for _ in range(3):
            centre = points[members].mean(axis=0)
            axes = np.linalg.eigh(np.cov(points[members].T))[1].T
            if (refined := on(centre, axes[0])).sum() > 3:
                members = refined
        is_free &= ~members
        heights_m = (points - centre) @ axes[0]
        above, below = ((side * heights_m > _BEHIND_M).mean() for side in (1, -1))
        # Where the sweep shows nothing else, only the sensor tells which side is the open one.
        side = above - below if max(above, below) > _LEAST_SHARE else -centre @ axes[0]
        if abs(side) > 0.01 and min(above, below) < min(_MOST_BEHIND, abs(side) / 3):
            width_m = np.ptp(np.percentile(points[members] @ axes[1], (5, 95)))
            planes.append(Plane(np.sign(side) * axes[0], members.mean(), float(width_m)))
    return sorted(planes, key=lambda plane: -plane.share)
