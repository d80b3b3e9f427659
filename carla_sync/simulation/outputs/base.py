"""Defines `Output`, a topic about the vehicle or the world, and the outputs that the standard and
ros_bridge interfaces share."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from carla_sync.geometry.handedness import ros_angular, ros_vectors
from carla_sync.messages import cdr, motion, topics
from carla_sync.messages.boxes import encode_boxes_3d, encode_light_heads
from carla_sync.messages.kinds import stamp_offset
from carla_sync.messages.motion import Placement
from carla_sync.recording.plan import PlannedTopic
from carla_sync.rig.model import Rig
from carla_sync.simulation.ground_truth import Objects, boxes_3d
from carla_sync.simulation.protocol import WorldInfo
from carla_sync.simulation.sensors import sensor_models
from carla_sync.simulation.sensors.base import (
    BOXES_BYTES,
    SMALL_MESSAGE_BYTES,
    Step,
    planned_topic,
)
from carla_sync.simulation.sensors.encoders import Link

# This fits the forty traffic-light heads of a town's centre.
_LIGHTS_BYTES = 20_000


class When(Enum):
    """Says on which ticks an output is published."""

    # On the first tick, and latched.
    ONCE = auto()
    # On every tick, before the sensors.
    EVERY_TICK = auto()
    # After the sensors, on every tick with an image or a cloud.
    WITH_SCENE = auto()


class Output(NamedTuple):
    """Describes a topic that belongs to no sensor, and how to encode its message for a tick."""

    topic: str
    type: str
    when: When
    encode: Callable[[Step], bytes]
    # About the most that one message takes.
    message_bytes: int = SMALL_MESSAGE_BYTES
    is_latched: bool = False

    def planned(self, rig: Rig) -> PlannedTopic:
        rate_hz = {
            When.ONCE: 0.0,
            When.EVERY_TICK: rig.scenario.tick_hz,
            When.WITH_SCENE: scene_rate_hz(rig),
        }[self.when]
        topic = planned_topic(rig, self.topic, self.type, rate_hz, self.message_bytes)
        if self.when is When.ONCE:
            topic.planned = 1
        topic.latched = self.is_latched or self.when is When.ONCE
        has_header = stamp_offset(self.type, "cdr", "") is not None
        topic.is_stamped = self.when is When.WITH_SCENE or (has_header and not topic.latched)
        return topic


def scene_rate_hz(rig: Rig) -> float:
    """Returns the rate of the fastest camera, LiDAR or radar, or zero if there is none."""
    return max((sensor.rate_hz for sensor in rig.sensors if sensor.type.sees_scene), default=0.0)


def transforms(rig: Rig) -> Iterator[Output]:
    def mounts(step: Step) -> bytes:
        # Sensors may share a frame that the rig names.
        fixed = (model for model in sensor_models(rig) if not rig.is_movable(model.sensor))
        links = {link[1]: link for model in fixed for link in model.static_links()}
        return motion.encode_transforms(step.stamp_ns, list(links.values()))

    def ego_in_map(step: Step) -> bytes:
        return motion.encode_transforms(step.stamp_ns, [_ego_link(rig, step), *step.movable_links])

    yield Output(topics.TF_STATIC, cdr.TF, When.ONCE, mounts)
    yield Output(topics.TF, cdr.TF, When.EVERY_TICK, ego_in_map)


def odometry(topic: str, rig: Rig) -> Iterator[Output]:
    def encode(step: Step) -> bytes:
        ego_from_world = step.world_from_ego[:3, :3].T
        body_m_s = ego_from_world @ ros_vectors(step.tick.ego_velocity_m_s)
        body_rad_s = ego_from_world @ np.radians(ros_angular(step.tick.ego_angular_deg_s))
        return motion.encode_odometry(step.stamp_ns, _ego_link(rig, step), body_m_s, body_rad_s)

    yield Output(topic, cdr.ODOMETRY, When.EVERY_TICK, encode)


def boxes(topic: str, rig: Rig) -> Iterator[Output]:
    """Yields the boxes around the ego, those around any sensors that are fixed in the world, and
    the heads of the traffic lights."""

    def output(name: str, objects: Callable[[Step], Objects]) -> Output:
        def encode(step: Step) -> bytes:
            found = boxes_3d(objects(step), step.sweep)
            return encode_boxes_3d(step.stamp_ns, topics.MAP_FRAME, found)

        return Output(name, cdr.BOXES_3D, When.WITH_SCENE, encode, BOXES_BYTES)

    if scene_rate_hz(rig) and rig.recording.boxes != "none":
        yield output(topic, lambda step: step.nearby_objects)
        if any(sensor.is_fixed and sensor.type.sees_scene for sensor in rig.sensors):
            in_world = topic.replace(f"/{rig.scenario.ego}/", "/", 1)
            yield output(in_world, lambda step: step.objects_near_fixed_sensors)
        yield Output(topics.TRAFFIC_LIGHTS, cdr.BOXES_3D, When.WITH_SCENE, _lights, _LIGHTS_BYTES)


def _lights(step: Step) -> bytes:
    return encode_light_heads(step.stamp_ns, topics.MAP_FRAME, step.light_heads)


def opendrive_map(topic: str, world: WorldInfo | None) -> Iterator[Output]:
    if world and world.opendrive:
        yield constant(topic, cdr.make(cdr.STRING, world.opendrive))


def constant(topic: str, message: Any) -> Output:
    """Returns an `Output` that publishes this message once, at the start of the run."""
    data = cdr.serialise(message)
    return Output(topic, message.__msgtype__, When.ONCE, lambda _step: data, len(data))


def _ego_link(rig: Rig, step: Step) -> Link:
    return topics.MAP_FRAME, rig.scenario.ego, Placement.of(step.world_from_ego)
