"""Finds the LiDAR points that a camera cannot see. The two sensors are mounted apart, so the LiDAR
sees some points that lie behind a nearer object for the camera."""

import cv2
import numpy as np
from scipy.spatial import KDTree

from carla_sync.geometry.transforms import Array, inverse

# A surface spans gaps of this many rays. It looks larger from a camera that is nearer to it.
_GAP_RAYS = 4
_CELLS_PER_RAY = 4
_FINEST_CELL_RAD = np.radians(0.04)
_BEHIND_SHARE, _BEHIND_M = 0.03, 0.3
# An outline may lie up to a ray beyond its last point, so what is far behind that is hidden too.
_MARGIN_RAYS, _FAR_BEHIND_SHARE = 1, 0.5
_SAMPLES = 500


def hidden_from(camera_from_lidar: Array, xyz: Array) -> Array:
    """Says, for N x 3 points in the LiDAR's frame, whether a nearer surface hides each one.

    Seen from the camera, hidden points fall between the rings of a nearer object. A morphological
    closing of the inverse range image fills those gaps, and leaves slopes such as the road alone.
    """
    if len(xyz) < 2:
        return np.zeros(len(xyz), bool)
    lidar_from_camera = inverse(camera_from_lidar)
    heading_rad = np.arctan2(lidar_from_camera[1, 2], lidar_from_camera[0, 2])
    from_camera = xyz - lidar_from_camera[:3, 3]
    gap_rad = _ray_spacing_rad(_angles_rad(xyz, heading_rad))
    cell_rad = np.maximum(gap_rad / _CELLS_PER_RAY, _FINEST_CELL_RAD)
    angles_rad = _angles_rad(from_camera, heading_rad)
    size, margin = (
        2 * np.ceil(rays * gap_rad / cell_rad / 2).astype(int) + 1
        for rays in (_GAP_RAYS, _MARGIN_RAYS)
    )
    # With an empty border, so that nothing is closed against the edge.
    cells = ((angles_rad - angles_rad.min(axis=0)) / cell_rad).astype(int) + size
    range_m = np.linalg.norm(from_camera, axis=1).clip(min=1e-3)
    nearness = np.zeros(cells.max(axis=0) + size + 1, np.float32)
    places = cells[:, 0] * nearness.shape[1] + cells[:, 1]
    np.maximum.at(nearness.ravel(), places, (1 / range_m).astype(np.float32))
    closed = cv2.morphologyEx(nearness, cv2.MORPH_CLOSE, np.ones(size, np.uint8))
    widened = cv2.dilate(closed, np.ones(margin, np.uint8))
    limits = np.maximum(
        closed.take(places) / (1 + _BEHIND_SHARE), widened.take(places) / (1 + _FAR_BEHIND_SHARE)
    )
    return range_m > 1 / limits + _BEHIND_M


def _angles_rad(xyz: Array, heading_rad: float) -> Array:
    """Returns each point's elevation, and its azimuth from the heading, as N x 2."""
    x, y, z = xyz.T
    azimuth_rad = (np.arctan2(y, x) - heading_rad + np.pi) % (2 * np.pi) - np.pi
    return np.array([np.arctan2(z, np.sqrt(x * x + y * y)), azimuth_rad]).T


def _ray_spacing_rad(angles_rad: Array) -> Array:
    """Estimates the spacing of the rays in elevation and azimuth. The smaller is the median angle
    to the nearest ray, and the larger follows from the area that each ray covers."""
    samples = angles_rad[:: 1 + len(angles_rad) // _SAMPLES]
    neighbours = KDTree(angles_rad, 256, False, balanced_tree=False).query(samples, 2)[1][:, 1]
    steps_rad = abs(angles_rad[neighbours] - samples)
    fine_rad = max(np.median(np.linalg.norm(steps_rad, axis=1)), _FINEST_CELL_RAD)
    area = np.diff(np.percentile(angles_rad, (1, 99), axis=0), axis=0).prod()
    coarse_rad = max(area / len(angles_rad) / fine_rad, fine_rad)
    is_finer_around = np.median(steps_rad[:, 1]) >= np.median(steps_rad[:, 0])
    return np.array([coarse_rad, fine_rad] if is_finer_around else [fine_rad, coarse_rad])
