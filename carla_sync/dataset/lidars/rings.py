"""Works out which ring of a spinning LiDAR each point belongs to."""

import math

import numpy as np

from carla_sync.dataset.lidars.sweeps import first_field
from carla_sync.dataset.roles import RING_FIELDS
from carla_sync.geometry.transforms import Array

MOST_RINGS = 512
# Within a ring, the azimuth of a near point may step back by this much.
_BACKWARDS_RAD = math.radians(10)
# Rings are cones around the z axis if four points in five lie this near to theirs. The lasers'
# distance from the origin and a driver's de-skewing both stay within it.
_OFF_CONE_M = 0.5


def numbers_its_rings(cloud: Array) -> bool:
    """Says whether a cloud has a ring field or is organised, so that its ring numbers stay the same
    even when some rings have no points."""
    return np.squeeze(cloud).ndim == 2 or first_field(cloud.reshape(-1), RING_FIELDS) is not None


def ring_numbers(cloud: Array, indices: Array) -> Array | None:
    """Returns the rings of the points at these flat indices, or None if the cloud does not show
    them. With no ring field, the rings are the rows or the columns of an organised cloud. Any other
    cloud must be stored one whole ring after another, as KITTI's are."""
    if (field := first_field(cloud.reshape(-1), RING_FIELDS)) is not None:
        rings = field[indices]
        return rings.astype(np.intp) if ((rings >= 0) & (rings < MOST_RINGS)).all() else None
    if len(indices) < 2:
        return None
    xyz = coordinates(cloud, indices)
    if numbers_its_rings(cloud):
        by_axis = np.unravel_index(indices, cloud.shape)
        rings = min(by_axis, key=lambda way: _off_cones_m(xyz, way))
        return rings if rings.max() < MOST_RINGS and are_cones(xyz, rings) else None
    azimuth = np.arctan2(xyz[:, 1], xyz[:, 0])
    azimuth *= np.sign(np.median(np.diff(azimuth)))
    steps = (np.diff(azimuth) + _BACKWARDS_RAD) % math.tau - _BACKWARDS_RAD
    travelled = np.append(0, np.cumsum(steps))
    # Each ring starts either straight ahead or straight behind.
    starts = ((azimuth[0] + seam) % math.tau for seam in (0, math.pi))
    ways = [((start + travelled) // math.tau).clip(0).astype(np.intp) for start in starts]
    rings = min(ways, key=lambda way: way.max())
    return rings if 0 < rings.max() < MOST_RINGS and are_cones(xyz, rings) else None


def coordinates(cloud: Array, indices: Array) -> Array:
    """Returns the points at these flat indices as N x 3, where the driver put them."""
    return np.column_stack([cloud[axis].reshape(-1)[indices] for axis in "xyz"]).astype(float)


def elevations_rad(xyz: Array, rings: Array) -> Array:
    """Gives each ring's mean elevation, or NaN if it has no points."""
    with np.errstate(invalid="ignore"):
        return np.bincount(rings, np.arctan2(xyz[:, 2], np.hypot(*xyz.T[:2]))) / np.bincount(rings)


def are_cones(xyz: Array, rings: Array) -> bool:
    """Says whether each ring lies on a cone around the z axis. That fails if the points were moved
    out of the LiDAR's frame, or if it does not spin."""
    return _off_cones_m(xyz, rings) < _OFF_CONE_M


def _off_cones_m(xyz: Array, rings: Array) -> float:
    """Returns the 80th percentile of the points' distances from the cone that their ring sweeps
    out."""
    elevation = elevations_rad(xyz, rings)[rings]
    off_m = xyz[:, 2] * np.cos(elevation) - np.hypot(*xyz.T[:2]) * np.sin(elevation)
    return float(np.quantile(abs(off_m), 0.8))
