"""Adds offsets to the elevation and range of LiDAR points, to simulate or correct errors in a
LiDAR's beams."""

import numpy as np

from carla_sync.geometry.transforms import Array


def beam_axes(xyz: Array) -> tuple[Array, Array, Array]:
    """Returns each point's range, and two N x 3 unit vectors: the directions in which the point
    moves as its range grows, and as its elevation grows."""
    range_m = np.linalg.norm(xyz, axis=1)
    outwards = xyz / range_m.clip(1e-6)[:, None]
    x, y, z = outwards.T
    level = np.hypot(x, y).clip(1e-6)
    return range_m, outwards, np.column_stack([-x * z / level, -y * z / level, level])


def with_beam_offsets(xyz: Array, elevation_deg: Array, range_m: Array) -> Array:
    """Returns N x 3 points with an offset added to the elevation and the range of each. Their
    azimuth is unchanged."""
    old_m, outwards, upwards = beam_axes(xyz)
    angle = np.radians(elevation_deg)[:, None]
    rays = np.cos(angle) * outwards + np.sin(angle) * upwards
    return (rays * (old_m + range_m).clip(1e-3)[:, None]).astype(xyz.dtype)
