"""Reads a town's traffic lights: their heads, the lanes that lead up to them, and their states."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from carla_sync.simulation.carla.conversions import box_in_world, pose, vector
from carla_sync.simulation.protocol import APPROACH_M, Approach, TrafficLight

log = logging.getLogger(__name__)

# CARLA's other states are Off and Unknown.
_STATES = {"Red": "red", "Yellow": "yellow", "Green": "green"}
_STEP_M = 1.0
# A trigger volume lies a few metres before its junction, which is where the stop line is.
_MOST_STEPS_TO_JUNCTION = 20


class LightReader:
    """Reads the traffic lights. Their geometry costs an RPC, so it is fetched only once."""

    def __init__(self, world: Any) -> None:
        self._actors = {a.id: a for a in world.get_actors().filter("traffic.traffic_light*")}
        self._measured: dict[int, TrafficLight] = {}
        self._has_warned = False

    def states(self) -> dict[int, str]:
        """Gives each light's state in the client's newest frame, with no call to the server. A
        large map puts distant lights to sleep, and they are left out."""
        awake = (
            actor for actor in self._actors.values() if actor.is_alive and not actor.is_dormant
        )
        return {actor.id: _STATES.get(str(actor.get_state()), "off") for actor in awake}

    def read(self, states: Mapping[int, str]) -> list[TrafficLight]:
        for light_id in states.keys() - self._measured.keys():
            self._measured[light_id] = self._measure(self._actors[light_id])
        return [self._measured[i]._replace(state=state) for i, state in sorted(states.items())]

    def _measure(self, light: Any) -> TrafficLight:
        placed, trigger = light.get_transform(), light.trigger_volume
        lanes = map(_approach, light.get_stop_waypoints())
        return TrafficLight(
            light.id,
            "off",
            pose(placed),
            (pose(trigger), vector(trigger.extent)),
            [
                (box_in_world(box, placed.location), tuple(np.abs(vector(box.extent)).tolist()))
                for box in self._head_boxes(light)
            ],
            [lane for lane in lanes if len(lane.centre_m) > 1],
        )

    def _head_boxes(self, light: Any) -> list[Any]:
        """Returns the bounding boxes of a light's heads, or none on a build that refuses to give
        them. The actor's own box is of no use, since it is the trigger volume."""
        try:
            boxes, cause = list(light.get_light_boxes()), "it has no mesh with that tag"
        except RuntimeError as error:
            if "time-out" in str(error):
                raise
            boxes, cause = [], str(error)
        if not boxes and not self._has_warned:
            self._has_warned = True
            log.warning(
                "CARLA gives no bounding boxes for the signal heads of traffic light %d (%s). Such "
                "lights are not recorded.",
                light.id,
                cause,
            )
        return boxes


def _approach(stop: Any) -> Approach:
    """Returns the stretch of lane that leads up to a traffic light. From the stop waypoint it
    reaches forward to the light's junction, and back to the previous junction or for at most
    APPROACH_M in all."""
    lane = [stop]
    while not lane[0].is_junction:
        onward = lane[0].next(_STEP_M)
        if not onward or len(lane) > _MOST_STEPS_TO_JUNCTION:  # this light is not at a junction
            lane = [stop]
            break
        lane.insert(0, onward[0])
    while len(lane) * _STEP_M <= APPROACH_M and (before := lane[-1].previous(_STEP_M)):
        if before[0].is_junction and not lane[-1].is_junction:
            break
        lane.append(before[0])
    lane = [waypoint for waypoint in reversed(lane) if not waypoint.is_junction]
    return Approach(np.array([vector(w.transform.location) for w in lane]), stop.lane_width)
