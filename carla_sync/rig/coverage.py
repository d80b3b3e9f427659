"""Which directions around the vehicle each kind of sensor covers.

Bearings are degrees clockwise from straight ahead, like a mount's yaw. They are those of the far
field: the distance between mounts is left out.
"""

import math
from typing import Any

import numpy as np

from carla_sync.geometry.handedness import carla_matrix
from carla_sync.geometry.transforms import Array
from carla_sync.rig.attributes import SensorType
from carla_sync.rig.model import Rig, Sensor

_STEPS_PER_DEGREE = 10
_BEARINGS_DEG = (np.arange(360 * _STEPS_PER_DEGREE) + 0.5) / _STEPS_PER_DEGREE - 180


def group_of(sensor: Sensor) -> str:
    return "camera" if sensor.type.is_camera else "lidar" if sensor.type.is_lidar else "radar"


def sectors_seen(sensor: Sensor) -> list[list[float]]:
    return _sectors(_sees(sensor))


def coverage(rig: Rig) -> dict[str, Any]:
    """By kind of sensor. Sensors with one mount and one view count as one."""
    views: dict[str, dict[object, Array]] = {}
    for sensor in rig.sensors:
        if not sensor.type.is_motion:
            seen = _sees(sensor)
            views.setdefault(group_of(sensor), {})[sensor.mount, seen.tobytes()] = seen
    depths = {group: np.sum(list(seen.values()), axis=0) for group, seen in views.items()}
    return {
        group: {
            "covered_deg": np.count_nonzero(depth) / _STEPS_PER_DEGREE,
            "overlaps_deg": _sectors(depth > 1),
            "blind_deg": _sectors(depth == 0),
        }
        for group, depth in depths.items()
    }


def _sees(sensor: Sensor) -> Array:
    """Whether each bearing on the horizon is in view."""
    given, bearings = sensor.attributes, np.radians(_BEARINGS_DEG)
    horizon = np.array([np.cos(bearings), np.sin(bearings), np.zeros_like(bearings)])
    forward, right, up = carla_matrix(sensor.mount)[:3, :3].T @ horizon
    if sensor.type.is_lidar:
        return abs(np.degrees(np.arctan2(right, forward))) <= given["horizontal_fov"] / 2
    if sensor.type is SensorType.RADAR:
        half_width, half_height = (
            math.tan(math.radians(given[name] / 2)) for name in ("horizontal_fov", "vertical_fov")
        )
    else:
        camera = sensor.pinhole
        half_width, half_height = camera.width / 2 / camera.fx, camera.height / 2 / camera.fy
    return (abs(right) <= half_width * forward) & (abs(up) <= half_height * forward)


def _sectors(chosen: Array) -> list[list[float]]:
    """From and to, clockwise. A sector across the rear ends past 180."""
    if chosen.all():
        return [[-180.0, 180.0]]
    starts = np.flatnonzero(chosen & ~np.roll(chosen, 1))
    ends = np.flatnonzero(chosen & ~np.roll(chosen, -1)) + 1
    if len(starts) and ends[0] <= starts[0]:
        ends = np.append(ends[1:], ends[0] + len(chosen))
    return [
        [round(step / _STEPS_PER_DEGREE - 180, 1) for step in pair]
        for pair in zip(starts.tolist(), ends.tolist(), strict=True)
    ]
