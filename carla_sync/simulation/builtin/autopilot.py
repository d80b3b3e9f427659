"""Drives the ego along the ring's right lane, from wherever a user's node has left it."""

import cmath
import math
from collections.abc import Sequence

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.bicycle_model import WHEELBASE_M
from carla_sync.simulation.builtin.roads import LANE_M, RING
from carla_sync.simulation.builtin.world import EGO_ID
from carla_sync.simulation.protocol import AckermannCommand, Actor, TrafficLight
from carla_sync.simulation.traffic_lights import light_heads

CRUISE_M_S = 7.0
_LOOK_AHEAD_M = 3.0
_BRAKING_M_S2 = 3.0
# The ego stops with its centre this far from an obstacle.
_GAP_M = 5.0


def follow_ring(
    ego: CarlaPose, actors: Sequence[Actor], lights: Sequence[TrafficLight], cruise_m_s: float
) -> AckermannCommand:
    """Steers by pure pursuit, at a speed from which it can stop for traffic and for lights."""
    others = [actor for actor in actors if actor.id != EGO_ID]
    places = np.array([complex(pose.x, pose.y) for pose in (ego, *(a.pose for a in others))])
    along_m, right_m = RING.locate(places)
    half_lengths_m = np.array([actor.extent_m[0] for actor in others])
    ahead_m = (along_m[1:] - along_m[0]) % RING.length_m - half_lengths_m
    obstacles_m = ahead_m[abs(right_m[1:] - LANE_M / 2) < LANE_M / 2].tolist()
    # Once its front is over the line, the car clears the crossing.
    obstacles_m += [
        line_m + _GAP_M - WHEELBASE_M
        for head in light_heads(lights, ego, math.inf)
        if head.state in ("red", "yellow") and (line_m := head.stop_line_m or 0) > WHEELBASE_M / 2
    ]
    free_m = max(min(obstacles_m, default=math.inf) - _GAP_M, 0.0)
    goal = RING.in_lane(float(along_m[0]) + _LOOK_AHEAD_M, 1)
    # This is the goal in the frame of the rear axle, with y to the right.
    to_goal_m = (complex(goal.x, goal.y) - places[0]) / cmath.rect(1, math.radians(ego.yaw))
    to_goal_m += WHEELBASE_M / 2
    # A goal that is far away or behind would hardly turn the car, so it is taken as near and abeam.
    bearing_rad = float(np.clip(cmath.phase(to_goal_m), -math.pi / 2, math.pi / 2))
    curvature = 2 * math.sin(bearing_rad) / min(abs(to_goal_m), 3 * _LOOK_AHEAD_M)
    speed_m_s = min(cruise_m_s, math.sqrt(2 * _BRAKING_M_S2 * free_m))
    return AckermannCommand(speed_m_s, -math.atan(WHEELBASE_M * curvature))
