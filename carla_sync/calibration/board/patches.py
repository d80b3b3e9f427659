"""Finds the board in uncropped clouds: among the flat patches of about its size, it picks the ones
that a single transform maps onto the boards that the camera sees.

Lengths are fractions of the board's short side, so that one rule fits every board and LiDAR.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from carla_sync.alignment.camera_poses import corrected
from carla_sync.calibration.board.fit import closed_form
from carla_sync.calibration.uncertainty import change_between
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points

MAX_BASELINE_M = 5.0

_CELL = 1 / 12
# Spans the gap between rings while at least three or four of them cross the board.
_REACH = 0.4
_MAX_ROUGHNESS = 0.4
_MAX_BEND_COS = np.cos(np.radians(20))
_MIN_TOLERANCE_M = 0.02
_MIN_CELLS = 12
_SIZE_RATIOS = (0.6, 2.0)
_NORMAL_TOLERANCE_RAD = np.radians(12)
_CENTRE_TOLERANCE = 0.3
_QUARTER_TURNS = [corrected(np.eye(4), np.array([0, 0, q * np.pi / 2, 0, 0, 0])) for q in range(4)]


class PlanarPatch(NamedTuple):
    # The patch's frame is the middle of the smallest rectangle around it, with x along the long
    # side, z facing away.
    lidar_from_patch: Array
    # The long side first.
    size_m: Array


class Hypothesis(NamedTuple):
    """Holds a candidate transform, and the patch that it matches to the board in each view."""

    camera_from_lidar: Array
    # By the index of the view.
    patches: dict[int, PlanarPatch]
    # The mean squared mismatch, in tolerances.
    cost: float

    def is_as_good_as(self, best: "Hypothesis") -> bool:
        """Says whether this is a different answer from the best one, and fits about as well."""
        rotation = change_between(best.camera_from_lidar, self.camera_from_lidar)[:3]
        fits = len(self.patches) >= len(best.patches) and self.cost < 2 * best.cost + 0.02
        return fits and bool(np.linalg.norm(rotation) > np.pi / 4)


def find_patches(points_m: Array, board_size_m: Array) -> list[PlanarPatch]:
    """Finds the flat patches of a cloud that are about the board's size. The plate may be larger
    than `board_size_m`, and the rings may miss some of it."""
    short_m, expected_m = float(board_size_m.min()), np.sort(board_size_m)[::-1]
    cells_m = _thinned(points_m, _CELL * short_m)
    if len(cells_m) < _MIN_CELLS:
        return []
    tree = cKDTree(cells_m)
    pairs = tree.query_pairs(_REACH * short_m, output_type="ndarray")
    surfaces, roughness_m = _smooth_surfaces(cells_m, pairs)
    longest_m = _SIZE_RATIOS[1] * float(np.linalg.norm(board_size_m))
    is_large = [np.ptp(cells_m[surface], axis=0).max() > longest_m for surface in surfaces]
    # A board may stand on the floor or touch a wall, and must not grow into them.
    free = np.ones(len(cells_m), bool)
    for surface, large in zip(surfaces, is_large, strict=True):
        free[surface] = not large
    patches, seen = [], ~free
    for surface in surfaces:
        if seen[surface].mean() > 0.5:
            continue
        near = np.array(tree.query_ball_point(cells_m[surface].mean(axis=0), longest_m), int)
        tolerance_m = max(3 * float(np.median(roughness_m[surface])), _MIN_TOLERANCE_M)
        members = _grown(cells_m, surface, near[free[near]], tolerance_m, _REACH * short_m)
        if len(members) < _MIN_CELLS:
            continue
        seen[members] = True
        patch = _enclosed(cells_m[members])
        ratios = patch.size_m / expected_m
        if _SIZE_RATIOS[0] < ratios.min() and ratios.max() < _SIZE_RATIOS[1]:
            patches.append(patch)
    return patches


def hypotheses(
    camera_from_boards: Array, patches: Sequence[Sequence[PlanarPatch]], short_side_m: float
) -> list[Hypothesis]:
    """Returns candidate LiDAR-to-camera transforms, the best supported first. Each flat patch of a
    cloud that may be the board gives four, rotated by 90 degrees about the board's normal."""
    flat = [(view, patch) for view, found in enumerate(patches) for patch in found]
    if not flat:
        return []
    views = np.array([view for view, _ in flat])
    in_camera = camera_from_boards[views]
    in_lidar = np.array([patch.lidar_from_patch for _, patch in flat])
    tolerance_m = _CENTRE_TOLERANCE * short_side_m
    lever_m = tolerance_m / _NORMAL_TOLERANCE_RAD

    def matches(camera_from_lidar: Array, slack: float) -> tuple[Array, Array]:
        offset_m = transform_points(camera_from_lidar, in_lidar[:, :3, 3]) - in_camera[:, :3, 3]
        tilt = in_lidar[:, :3, 2] @ camera_from_lidar[:3, :3].T - in_camera[:, :3, 2]
        costs = ((offset_m / tolerance_m) ** 2 + (tilt / _NORMAL_TOLERANCE_RAD) ** 2).sum(axis=1)
        order = np.argsort(costs)
        order = order[costs[order] < slack**2]
        best = order[np.unique(views[order], return_index=True)[1]]
        return best, costs[best]

    found = []
    for seen, measured in zip(in_camera, in_lidar, strict=True):
        for turn in _QUARTER_TURNS:
            camera_from_lidar = seen @ turn @ inverse(measured)
            # One patch's outline fixes the rotation about its normal only roughly.
            chosen, costs = matches(camera_from_lidar, slack=2)
            for _ in range(3):
                if len(chosen) >= 2:
                    poses, hint = (in_camera[chosen], in_lidar[chosen]), camera_from_lidar[:3, :3]
                    camera_from_lidar = closed_form(*poses, lever_m, hint)
                    chosen, costs = matches(camera_from_lidar, slack=1)
            if len(chosen) >= 2 and np.linalg.norm(camera_from_lidar[:3, 3]) < MAX_BASELINE_M:
                found.append(
                    Hypothesis(
                        camera_from_lidar, dict(flat[i] for i in chosen), float(costs.mean())
                    )
                )
    return sorted(found, key=lambda one: len(one.patches) * (one.cost - 1))


def _thinned(points_m: Array, cell_m: float) -> Array:
    """Returns the mean point of each occupied voxel, which bounds the work and averages out
    noise."""
    x, y, z = np.floor(points_m / cell_m).astype(np.int64).T
    cell = np.unique((x << 42) + (y << 21) + z, return_inverse=True)[1]
    sums = np.column_stack([np.bincount(cell, axis) for axis in points_m.T])
    return sums / np.bincount(cell)[:, None]


def _graph(pairs: Array, count: int) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(len(pairs)), tuple(pairs.T)), (count, count))


def _smooth_surfaces(cells_m: Array, pairs: Array) -> tuple[list[Array], Array]:
    """Groups the cells into connected flat surfaces, the largest first. Also returns how far each
    cell's surroundings are from flat."""
    count = len(cells_m)
    products = (cells_m[:, :, None] * cells_m[:, None, :]).reshape(count, 9)
    own, graph = np.column_stack([np.ones(count), cells_m, products]), _graph(pairs, count)
    sums = own + graph @ own + graph.T @ own
    mean, second = sums[:, 1:4] / sums[:, :1], (sums[:, 4:] / sums[:, :1]).reshape(count, 3, 3)
    variances, axes = np.linalg.eigh(second - mean[:, :, None] * mean[:, None, :])
    thin_m, wide_m, long_m = np.sqrt(np.maximum(variances, 0)).T
    # One ring alone is a line, which has no normal.
    is_flat = (sums[:, 0] >= 6) & (thin_m < _MAX_ROUGHNESS * wide_m) & (wide_m > 0.3 * long_m)
    pairs = pairs[is_flat[pairs].all(axis=1)]
    first, other = pairs.T
    normals = axes[:, :, 0]
    agree = abs((normals[first] * normals[other]).sum(axis=1)) > _MAX_BEND_COS
    step_m = abs(((cells_m[first] - cells_m[other]) * normals[first]).sum(axis=1))
    level = step_m < np.maximum(2 * thin_m[first], _MIN_TOLERANCE_M)
    labels = connected_components(_graph(pairs[agree & level], count), directed=False)[1]
    sizes = np.bincount(labels)
    members = np.split(np.argsort(labels, kind="stable"), np.cumsum(sizes)[:-1])
    return [members[label] for label in np.argsort(-sizes) if sizes[label] >= 4], thin_m


def _grown(cells_m: Array, seed: Array, near: Array, tolerance_m: float, reach_m: float) -> Array:
    """Grows a flat patch from the voxels in `seed`. Returns the indices of the connected voxels
    that lie in its plane."""
    members = seed
    for _ in range(3):
        centre_m, axes = _principal_axes(cells_m[members])
        level = near[abs((cells_m[near] - centre_m) @ axes[2]) < tolerance_m]
        if (in_seed := np.isin(level, seed)).sum() < 3:
            return seed[:0]
        pairs = cKDTree(cells_m[level]).query_pairs(reach_m, output_type="ndarray")
        labels = connected_components(_graph(pairs, len(level)), directed=False)[1]
        members = level[labels == np.bincount(labels[in_seed]).argmax()]
    return members


def _principal_axes(points_m: Array) -> tuple[Array, Array]:
    centre_m = points_m.mean(axis=0)
    spread_m = points_m - centre_m
    return centre_m, np.linalg.eigh(spread_m.T @ spread_m)[1].T[::-1]


def _enclosed(points_m: Array) -> PlanarPatch:
    centre_m, axes = _principal_axes(points_m)
    flat_m = ((points_m - centre_m) @ axes[:2].T).astype(np.float32)
    corners_m = centre_m + cv2.boxPoints(cv2.minAreaRect(flat_m)) @ axes[:2]
    sides_m = sorted(corners_m[[0, 2]] - corners_m[1], key=lambda side: -float(side @ side))
    size_m = np.linalg.norm(sides_m, axis=1)
    x, z = sides_m[0] / size_m[0], axes[2] * np.copysign(1, axes[2] @ centre_m)
    return PlanarPatch(
        rigid(np.column_stack([x, np.cross(z, x), z]), corners_m.mean(axis=0)), size_m
    )
