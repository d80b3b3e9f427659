"""Defines ros-bridge's topics of the vehicle and the world, and those of its pseudo-sensors."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from carla_sync.geometry.handedness import ros_matrix, ros_vectors
from carla_sync.messages import cdr, ros_bridge, topics
from carla_sync.messages.motion import Placement, pose, vector
from carla_sync.rig.model import PseudoType, Rig
from carla_sync.simulation.outputs import base
from carla_sync.simulation.outputs.base import Output, When
from carla_sync.simulation.outputs.road_users import RoadUsers, scenery_markers
from carla_sync.simulation.protocol import WorldInfo
from carla_sync.simulation.sensors.base import BOXES_BYTES, SMALL_MESSAGE_BYTES, Step

# In the order of CarlaTrafficLightStatus's numbers.
_LIGHT_STATES = ("red", "yellow", "green", "off")


def outputs(rig: Rig, world: WorldInfo | None) -> Iterator[Output]:
    ego, users = topics.Ego(rig.scenario.ego), RoadUsers()
    yield from base.transforms(rig)
    yield _every_tick(topics.STATUS, ros_bridge.STATUS, partial(_status, rig))
    yield _every_tick(ego.vehicle_status, ros_bridge.VEHICLE_STATUS, partial(_ego_status, users))
    for sensor in rig.pseudo_sensors:
        is_on_ego = sensor.attach_to != "world"
        topic = (ego if is_on_ego else topics.Ego(topics.MAP_FRAME)).topic(sensor.id)
        yield from _pseudo_sensors(rig, world, users, is_on_ego)[sensor.type](topic)
    # ros-bridge's messages lack parked cars, the offset to a box's centre and the lights' heads.
    yield from base.boxes(f"{ego.objects}/boxes", rig)
    if world:
        yield base.constant(ego.topic("vehicle_info"), _ego_info(rig, world))
        info = cdr.make(ros_bridge.WORLD_INFO, world.map_name, world.opendrive or "")
        yield base.constant(topics.WORLD_INFO, info)


def _pseudo_sensors(
    rig: Rig, world: WorldInfo | None, users: RoadUsers, is_on_ego: bool
) -> Mapping[PseudoType, Callable[[str], Iterator[Output]]]:
    """Returns, for each type of pseudo-sensor, a function that takes a topic's name and gives the
    `Output`s to publish there."""

    def each_tick(type_name: str, make: Callable[[Step], Any]) -> Callable[[str], Iterator[Output]]:
        return lambda topic: iter([_every_tick(topic, type_name, make, BOXES_BYTES)])

    def markers(topic: str) -> Iterator[Output]:
        yield Output(topic, cdr.MARKERS, When.EVERY_TICK, users.markers, BOXES_BYTES)
        if world:
            data = scenery_markers(world)
            yield Output(f"{topic}/static", cdr.MARKERS, When.ONCE, lambda _step: data, len(data))

    def traffic_lights(topic: str) -> Iterator[Output]:
        states = _every_tick(f"{topic}/status", ros_bridge.LIGHT_STATES, _light_states)
        infos = _every_tick(f"{topic}/info", ros_bridge.LIGHT_INFOS, _light_infos, BOXES_BYTES)
        yield states._replace(is_latched=True)
        yield infos._replace(when=When.ONCE)

    objects = partial(users.objects, with_ego=not is_on_ego)
    return {
        # The vehicle's transform is always published, and a control has only inputs.
        PseudoType.TF: lambda _topic: iter(()),
        PseudoType.CONTROL: lambda _topic: iter(()),
        PseudoType.ODOMETRY: partial(base.odometry, rig=rig),
        PseudoType.SPEEDOMETER: lambda topic: iter([_every_tick(topic, cdr.FLOAT32, _speed)]),
        PseudoType.OBJECTS: each_tick(ros_bridge.OBJECTS, objects),
        PseudoType.ACTOR_LIST: each_tick(ros_bridge.ACTOR_LIST, _actor_list),
        PseudoType.MARKERS: markers,
        PseudoType.TRAFFIC_LIGHTS: traffic_lights,
        PseudoType.MAP: partial(base.opendrive_map, world=world),
    }


def _every_tick(
    topic: str, type_name: str, make: Callable[[Step], Any], size: int = SMALL_MESSAGE_BYTES
) -> Output:
    return Output(topic, type_name, When.EVERY_TICK, lambda step: cdr.serialise(make(step)), size)


def _status(rig: Rig, step: Step) -> Any:
    """Returns a tick's CarlaStatus. A world that another client ticks counts as synchronous if it
    has a fixed time step."""
    step_s = step.world.step_s
    is_synchronous = rig.scenario.timing == "fixed" or bool(step_s)
    return cdr.make(ros_bridge.STATUS, step.tick.frame, float(step_s or 0), is_synchronous, True)


def _ego_status(users: RoadUsers, step: Step) -> Any:
    tick = step.tick
    return cdr.make(
        ros_bridge.VEHICLE_STATUS,
        header=cdr.header(step.stamp_ns, topics.MAP_FRAME),
        velocity=math.hypot(*tick.ego_velocity_m_s),
        acceleration=users.acceleration(step, step.world.ego_id),
        orientation=pose(Placement.of(step.world_from_ego)).orientation,
        control=cdr.make(
            ros_bridge.VEHICLE_CONTROL,
            header=cdr.header(0, ""),
            **tick.control._replace(
                reverse=tick.control.reverse or tick.control.gear < 0
            )._asdict(),
        ),
    )


def _ego_info(rig: Rig, world: WorldInfo) -> Any:
    physics = world.ego_physics()
    wheels = [
        _with_figures(ros_bridge.WHEEL, figures, position=vector(ros_vectors(position_m)))
        for position_m, figures in physics.wheels
    ]
    return _with_figures(
        ros_bridge.VEHICLE_INFO,
        physics.figures,
        id=world.ego_id,
        type=physics.type_id,
        rolename=rig.scenario.role_name,
        wheels=wheels,
        # ros-bridge leaves this one in CARLA's axes.
        center_of_mass=vector(physics.centre_of_mass_m),
    )


def _with_figures(type_name: str, figures: Mapping[str, float], **fields: Any) -> Any:
    """Makes a message from `fields`. Each remaining field takes the value of the same name in
    `figures`, or else zero."""
    _, defined = cdr.typestore().fielddefs[type_name]
    return cdr.make(type_name, **{name: figures.get(name, 0) for name, _ in defined} | fields)


def _speed(step: Step) -> Any:
    forward_m_s = step.world_from_ego[:3, 0] @ ros_vectors(step.tick.ego_velocity_m_s)
    return cdr.make(cdr.FLOAT32, float(forward_m_s))


def _actor_list(step: Step) -> Any:
    actors = [cdr.make("carla_msgs/msg/CarlaActorInfo", *one) for one in step.tick.actor_list()]
    return cdr.make(ros_bridge.ACTOR_LIST, actors)


def _light_states(step: Step) -> Any:
    states = [
        cdr.make("carla_msgs/msg/CarlaTrafficLightStatus", one.id, _LIGHT_STATES.index(one.state))
        for one in step.tick.traffic_lights
    ]
    return cdr.make(ros_bridge.LIGHT_STATES, states)


def _light_infos(step: Step) -> Any:
    infos = []
    for light in step.tick.traffic_lights:
        centre, extent_m = light.trigger_volume
        centre_m, size_m = vector(ros_vectors(centre[:3])), vector(np.multiply(2, extent_m))
        volume = cdr.make("carla_msgs/msg/CarlaBoundingBox", centre_m, size_m)
        place = pose(Placement.of(ros_matrix(light.pose)))
        infos.append(cdr.make("carla_msgs/msg/CarlaTrafficLightInfo", light.id, place, volume))
    return cdr.make(ros_bridge.LIGHT_INFOS, infos)
