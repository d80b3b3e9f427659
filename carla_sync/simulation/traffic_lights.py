"""Converts the heads of traffic lights to ROS axes, and finds the light that governs the ego."""

import math
from collections.abc import Sequence

import numpy as np

from carla_sync.geometry.handedness import CarlaPose, ros_matrix
from carla_sync.geometry.transforms import quaternion_xyzw
from carla_sync.messages.boxes import LightHead
from carla_sync.messages.motion import Placement
from carla_sync.simulation.protocol import APPROACH_M, Approach, TrafficLight

# A vehicle on a bridge is not in the lane under it.
_SAME_LEVEL_M = 2.5


def light_heads(lights: Sequence[TrafficLight], ego: CarlaPose, reach_m: float) -> list[LightHead]:
    """Lists the heads of the lights near the ego. The one whose stop line comes next governs it."""
    near = [light for light in lights if math.dist(light.pose[:3], ego[:3]) <= reach_m]
    ahead = [(_to_stop_line_m(lane, ego), light.id) for light in near for lane in light.approaches]
    stop_line_m, governing = min(ahead, default=(math.inf, None))
    heads = [(light, number, *head) for light in near for number, head in enumerate(light.heads)]
    if not heads:
        return []
    world_from_head = ros_matrix([pose for _, _, pose, _ in heads])
    return [
        LightHead(
            light.id,
            number,
            light.state,
            Placement(xyz, xyzw),
            [2 * half_m for half_m in extent_m],
            stop_line_m if light.id == governing and stop_line_m < math.inf else None,
        )
        for (light, number, _, extent_m), xyz, xyzw in zip(
            heads,
            world_from_head[:, :3, 3].tolist(),
            quaternion_xyzw(world_from_head).tolist(),
            strict=True,
        )
    ]


def _to_stop_line_m(lane: Approach, ego: CarlaPose) -> float:
    """Returns the distance along a lane from the ego to its stop line. It is infinite unless the
    ego is in that lane and faces its way."""
    if math.dist(lane.centre_m[-1], ego[:3]) > 2 * APPROACH_M:
        return math.inf
    places_m = lane.centre_m[:, 0] + 1j * lane.centre_m[:, 1]
    steps_m, offsets_m = np.diff(places_m), complex(ego.x, ego.y) - places_m[:-1]
    step = int(abs(offsets_m - steps_m / 2).argmin())
    direction = np.exp(1j * np.angle(steps_m[step]))
    offset_m, lengths_m = offsets_m[step] / direction, abs(steps_m)
    left_over_m = float(lengths_m[step:].sum() - offset_m.real)
    is_in_lane = (
        abs(offset_m.imag) <= lane.width_m / 2
        and 0 <= left_over_m <= lengths_m.sum()
        and abs(ego.z - lane.centre_m[step, 2]) < _SAME_LEVEL_M
        and (np.exp(1j * math.radians(ego.yaw)) / direction).real > 0
    )
    return left_over_m if is_in_lane else math.inf
