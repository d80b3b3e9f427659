"""Clouds in the byte layouts that the nuScenes devkit reads."""

import numpy as np

from carla_sync.datasets.data_files import encode_points
from carla_sync.datasets.sweeps import RING_FIELDS, Sweep
from carla_sync.geometry.transforms import Array

_RADAR_POINT = np.dtype(
    [
        *((name, "<f4") for name in "xyz"),
        ("dyn_prop", "i1"),
        ("id", "<i2"),
        *((name, "<f4") for name in ("rcs", "vx", "vy", "vx_comp", "vy_comp")),
        *((name, "i1") for name in ("is_quality_valid", "ambig_state", "x_rms", "y_rms")),
        *((name, "i1") for name in ("invalid_state", "pdh0", "vx_rms", "vy_rms")),
    ]
)
_MOVING, _STATIONARY, _UNAMBIGUOUS = 0, 1, 3
_STATIONARY_M_S = 0.5


def lidar_file(sweep: Sweep, intensity_shares: Array) -> bytes:
    """Five float32 a point: x, y, z, intensity to 255 and ring."""
    ring = sweep.field(*RING_FIELDS)
    columns = [
        sweep.xyz,
        255 * intensity_shares,
        np.zeros(len(sweep.xyz)) if ring is None else ring,
    ]
    return np.column_stack(columns).astype("<f4").tobytes()


def radar_file(sweep: Sweep, own_velocity_m_s: Array) -> bytes:
    """Range rate is positive away from the sensor, whose own velocity is in its own axes."""
    points = np.zeros(len(sweep.xyz), _RADAR_POINT)
    points["x"], points["y"], points["z"] = sweep.xyz.T
    points["id"] = np.arange(len(points))
    points["is_quality_valid"], points["pdh0"], points["ambig_state"] = 1, 1, _UNAMBIGUOUS
    if (rcs := sweep.field("rcs", "RCS")) is not None:
        points["rcs"] = rcs
    rate_m_s = sweep.field("velocity", "doppler", "range_rate", "Velocity", "doppler_velocity")
    points["dyn_prop"] = _STATIONARY
    if rate_m_s is not None:
        rays = sweep.xyz / np.linalg.norm(sweep.xyz, axis=1, keepdims=True)
        over_ground_m_s = rate_m_s + rays @ own_velocity_m_s
        points["vx"], points["vy"] = rays.T[:2] * rate_m_s
        points["vx_comp"], points["vy_comp"] = rays.T[:2] * over_ground_m_s
        points["dyn_prop"][abs(over_ground_m_s) > _STATIONARY_M_S] = _MOVING
    if not len(points):  # the devkit's sign of an empty cloud
        points = np.zeros(1, _RADAR_POINT)
        points["x"] = np.nan
    # The devkit counts header lines from a comment, and reads a byte past the last point.
    return b"".join([b"# .PCD v0.7\n", *encode_points(points, as_npy=False)[1], b"\n"])
