"""Defines the standard interface's topics of the vehicle and the world, in ROS's own types."""

import math
from collections.abc import Iterator
from functools import partial

from carla_sync.messages import cdr, topics
from carla_sync.messages.status import Status, encode_statuses
from carla_sync.rig.model import Rig
from carla_sync.simulation.outputs import base, markers
from carla_sync.simulation.outputs.base import Output, When
from carla_sync.simulation.protocol import WorldInfo
from carla_sync.simulation.sensors.base import Step


def outputs(rig: Rig, world: WorldInfo | None) -> Iterator[Output]:
    ego = topics.Ego(rig.scenario.ego)
    yield from base.transforms(rig)
    yield from base.odometry(ego.odometry, rig)
    yield Output(ego.vehicle_status, cdr.DIAGNOSTICS, When.EVERY_TICK, partial(_status, ego.name))
    yield from base.boxes(ego.objects, rig)
    yield from base.opendrive_map(topics.MAP, world)
    yield from markers.scene_markers(topics.MARKERS, rig)
    yield from markers.map_markers(topics.STATIC_MARKERS, world)


def _status(frame_id: str, step: Step) -> bytes:
    tick = step.tick
    values = {name: getattr(tick.control, name) for name in ("throttle", "brake", "steer", "gear")}
    values["speed"] = math.hypot(*tick.ego_velocity_m_s)
    status = Status("vehicle_status", {name: round(value, 6) for name, value in values.items()})
    return encode_statuses(step.stamp_ns, frame_id, [status])
