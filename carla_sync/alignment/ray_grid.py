"""Finds the spacing of a sweep's rays and each ray's neighbours, from their directions alone."""

import numpy as np
from scipy.spatial import cKDTree

from carla_sync.geometry.transforms import Array

# How far a neighbour may lie from where a regular scan would put it, in ray steps.
_STRAY = 0.8
_SAMPLES, _FEW_NEAREST, _MOST_NEAREST = 300, 24, 128
_SLOTS_PER_RAY = 4


def ray_steps_rad(angles: Array) -> Array:
    """Gives the usual angle to the next ray, sideways and upwards, from N x 2 azimuths and
    elevations. It is infinite in a direction in which most rays have no next one."""
    sample = angles[np.random.default_rng(0).integers(len(angles), size=_SAMPLES)]
    tree = cKDTree(angles, 64, False, balanced_tree=False)

    def steps_rad(of: Array, count: int) -> tuple[Array, Array]:
        apart_rad, nearest = tree.query(of, count)
        along = abs(angles.T.take(nearest, axis=1) - of.T[..., None])
        # A second return of one ray is no neighbour.
        is_next = (along > 2 * along[::-1]) & (along > 2e-4)
        return np.where(is_next, along, np.inf).min(axis=2), apart_rad[:, -1]

    steps, searched_rad = steps_rad(sample, _FEW_NEAREST)
    # A ray with a smaller step is at most 1.12 times that step away, so most are settled by now.
    is_open = 1.12 * steps.max(axis=0) > searched_rad
    if is_open.any():
        steps[:, is_open] = steps_rad(sample[is_open], _MOST_NEAREST)[0]
    return np.median(steps, axis=1)


class RayGrid:
    """Finds the ray that is nearest to a place a whole number of steps from another ray.

    A k-d tree can answer every such question, but slowly. So the rays are also filed by cells of
    one step, since a ray that is alone in a place's cell, and nearer to that place than the cell's
    border is, must be the nearest.
    """

    def __init__(self, grid: Array, steps_per_turn: float) -> None:
        """`grid` holds N x 2 azimuths and elevations in ray steps. Azimuth wraps around at 0."""
        self._grid = grid
        self._tree = cKDTree(grid, 32, False, balanced_tree=False, boxsize=(steps_per_turn, 0))
        # The cells are laid so that most rays are near a cell's centre.
        phase = np.angle(np.exp(2j * np.pi * grid[::16]).sum(axis=0)) / (2 * np.pi)
        shifted = np.ascontiguousarray(grid.T) - phase[:, None]
        cells = np.rint(shifted)
        # The offset of each ray from its cell's centre. The index past the end stands for no ray.
        self._offsets = np.append(shifted - cells, [[np.nan], [np.nan]], axis=1)
        to_seam = np.minimum(grid[:, 0], steps_per_turn - grid[:, 0])
        self._to_seam, self._to_border = to_seam, 0.5 - abs(shifted - cells).max(axis=0)
        self._strides = 1, int(steps_per_turn) + 3
        self._cells = (cells[0] + self._strides[1] * cells[1]).astype(np.int64)
        # Cells share the slots of a table, whose size does not depend on how fine the steps are.
        self._mask = (1 << (_SLOTS_PER_RAY * len(grid)).bit_length()) - 1
        slots = self._cells & self._mask
        self._rays = np.full(self._mask + 1, len(grid))
        self._rays[slots] = np.arange(len(grid))
        self._rays[slots[self._rays[slots] != np.arange(len(grid))]] = len(grid)

    def neighbours(self, axis: int, steps: int, of: Array | None = None) -> Array:
        """Returns, for the rays in `of` or for all, the index of the ray that lies `steps` ray
        spacings away in azimuth (`axis` 0) or elevation (1). Where there is no such ray, the index
        is the number of rays."""
        if of is not None:
            return self._searched(of, axis, steps)
        cells = self._cells + steps * self._strides[axis]
        found = self._rays[cells & self._mask]
        apart = np.square(self._offsets.take(found, axis=1) - self._offsets[:, :-1]).sum(axis=0)
        is_sure = (apart < self._to_border**2) & (self._to_seam > abs(steps) + 1)
        others = np.flatnonzero(~is_sure | (self._cells.take(found, mode="clip") != cells))
        found[others] = self._searched(others, axis, steps)
        return found

    def _searched(self, of: Array, axis: int, steps: int) -> Array:
        places = self._grid.take(of, axis=0) + steps * np.eye(2)[axis]
        return self._tree.query(places, distance_upper_bound=_STRAY)[1]
