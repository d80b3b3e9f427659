"""The scan lines among a few hundred neighbouring rays, from their directions alone."""

import numpy as np
from scipy.spatial import cKDTree

from carla_sync.geometry.transforms import Array

_LINE_GAP_RAD = np.radians(0.1)
_UP = np.array([0.0, 0.0, 1.0])


def scan_lines(rays: Array, strip_rad: float) -> list[Array]:
    """Each line's indices into N x 3 unit rays, in order along it. Rings show as gaps in
    elevation, and a scan without them is cut into strips."""
    # Stacked sweeps may repeat a ray.
    distinct = np.unique(rays.round(4), axis=0, return_index=True)[1]
    rays = rays[distinct]
    axis = _spin_axis(rays)
    elevation = np.arcsin((rays @ axis).clip(-1, 1))
    along = rays @ np.cross(axis, rays.mean(axis=0))
    order = np.argsort(elevation)
    lines = []
    for band in np.split(order, np.flatnonzero(np.diff(elevation[order]) > _LINE_GAP_RAD) + 1):
        strips = (elevation[band] - elevation[band[0]]) // strip_rad
        lines += np.split(band, np.flatnonzero(np.diff(strips)) + 1)
    return [distinct[line[np.argsort(along[line])]] for line in lines]


def _spin_axis(rays: Array) -> Array:
    """z, unless the cloud's frame is tilted and another axis makes far thinner rings."""
    gaps, nearest = cKDTree(rays).query(rays, 2)
    steps = (rays[nearest[:, 1]] - rays)[gaps[:, 1] <= np.median(gaps[:, 1])]
    across_steps = np.linalg.eigh(steps.T @ steps)[1][:, 0]
    levels = [len(np.unique(rays @ axis // (_LINE_GAP_RAD / 2))) for axis in (_UP, across_steps)]
    is_lateral = abs(across_steps @ rays.mean(axis=0)) < 0.8
    return across_steps if is_lateral and levels[1] < levels[0] / 2 else _UP
