"""Encodes vehicles, walkers and scenery as ros-bridge's object arrays and markers."""

from collections import Counter
from typing import Any

import numpy as np

from carla_sync.geometry.handedness import ros_angular, ros_matrix, ros_vectors
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, markers, ros_bridge, topics
from carla_sync.messages.markers import Marker
from carla_sync.messages.motion import Placement, pose, vector
from carla_sync.rig.labels import tag_colours, tag_names
from carla_sync.simulation.ground_truth import Objects
from carla_sync.simulation.protocol import Actor, WorldInfo
from carla_sync.simulation.sensors.base import Step

# An Object's classification by tag. Anything else is an "other vehicle".
_CLASSES = {"Pedestrians": 4, "Bicycle": 5, "Car": 6, "Truck": 7, "Motorcycle": 8}
_OTHER_VEHICLE = 9
_BOX = 1
_EGO, _VEHICLE, _WALKER = (0, 255, 0), (255, 0, 0), (0, 0, 255)
_SCENERY = (
    "Buildings", "Fences", "Poles", "RoadLines", "Roads", "Sidewalks", "Vegetation", "Walls",
    "TrafficSigns", "Bridge", "RailTrack", "GuardRail", "TrafficLight",
)  # fmt: skip
_THINNEST_M = 0.1


class RoadUsers:
    """Tracks each actor's age and acceleration from tick to tick, so that the several topics that
    need them compute them only once."""

    def __init__(self) -> None:
        self._elapsed_s = 0.0
        self._actors: dict[int, Actor] = {}
        self._gone: list[int] = []
        self._ages: Counter[int] = Counter()
        self._accelerations_m_s2: dict[int, Array] = {}
        self._objects: list[Any] = []

    def acceleration(self, step: Step, actor_id: int) -> Any:
        """Returns an Accel in the map's axes. As in CARLA, it is the change over the last tick."""
        self._follow(step)
        linear = vector(self._accelerations_m_s2.get(actor_id, (0, 0, 0)))
        return cdr.make("geometry_msgs/msg/Accel", linear, vector((0, 0, 0)))

    def objects(self, step: Step, *, with_ego: bool) -> Any:
        boxes, header = self._follow(step), cdr.header(step.stamp_ns, topics.MAP_FRAME)
        if not self._objects and len(boxes.ids):
            actors = [self._actors[actor_id] for actor_id in boxes.ids.tolist()]
            origins = ros_matrix([actor.pose for actor in actors])
            self._objects = [
                self._object(step, header, *described)
                for described in zip(actors, origins, 2 * boxes.half_size_m, strict=True)
            ]
        chosen = [one for one in self._objects if with_ego or one.id != step.world.ego_id]
        return cdr.make(ros_bridge.OBJECTS, header, chosen)

    def markers(self, step: Step) -> bytes:
        boxes = self._follow(step)
        cubes = [Marker(id=actor_id, action=markers.DELETE) for actor_id in self._gone]
        for actor_id, tag, world_from_box, size_m in zip(
            boxes.ids.tolist(), boxes.tags, boxes.world_from_box, 2 * boxes.half_size_m, strict=True
        ):
            colour = _WALKER if tag == "Pedestrians" else _VEHICLE
            colour = _EGO if actor_id == step.world.ego_id else colour
            centre = Placement.of(world_from_box)
            cubes.append(Marker("", actor_id, markers.CUBE, centre, size_m, colour, alpha=0.3))
        return markers.encode_markers(step.stamp_ns, topics.MAP_FRAME, cubes, clears=False)

    def _follow(self, step: Step) -> Objects:
        """Updates the tracked actors to this tick, unless that is already done, and returns their
        boxes."""
        if (step_s := float(step.elapsed_s) - self._elapsed_s) > 0:
            before = self._actors
            self._actors = {one.id: one for one in step.tick.actors() if not one.is_underground}
            self._gone = sorted(before.keys() - self._actors.keys())
            self._ages = Counter({actor_id: self._ages[actor_id] + 1 for actor_id in self._actors})
            self._accelerations_m_s2 = {
                one.id: ros_vectors(np.subtract(one.velocity_m_s, earlier.velocity_m_s)) / step_s
                for one in self._actors.values()
                if (earlier := before.get(one.id))
            }
            self._elapsed_s, self._objects = float(step.elapsed_s), []
        return step.objects.where(np.isin(step.objects.ids, list(self._actors)))

    def _object(
        self, step: Step, header: Any, actor: Actor, world_from_actor: Array, size_m: Array
    ) -> Any:
        no_polygon = cdr.make("geometry_msgs/msg/Polygon", [])
        linear = vector(ros_vectors(actor.velocity_m_s))
        angular = vector(np.radians(ros_angular(actor.angular_deg_s)))
        return cdr.make(
            ros_bridge.OBJECT,
            header=header,
            id=actor.id,
            detection_level=0,
            object_classified=True,
            pose=pose(Placement.of(world_from_actor)),
            twist=cdr.make("geometry_msgs/msg/Twist", linear, angular),
            accel=self.acceleration(step, actor.id),
            polygon=no_polygon,
            shape=cdr.make("shape_msgs/msg/SolidPrimitive", _BOX, size_m, no_polygon),
            classification=_CLASSES.get(actor.tag, _OTHER_VEHICLE),
            classification_certainty=255,
            classification_age=self._ages[actor.id],
        )


def scenery_markers(world: WorldInfo) -> bytes:
    """Encodes a cube for each piece of scenery, in the namespace and the colour of its tag."""
    colours = dict(zip(tag_names(world.release), tag_colours(world.release), strict=True))
    things = world.scenery(_SCENERY)
    centres = map(Placement.of, ros_matrix([thing.pose for thing in things]) if things else ())
    cubes = [
        Marker(thing.tag, number, markers.CUBE, centre, size_m, colours[thing.tag], alpha=0.8)
        for number, (thing, centre) in enumerate(zip(things, centres, strict=True), 1)
        for size_m in [[max(2 * half_m, _THINNEST_M) for half_m in thing.extent_m]]
    ]
    return markers.encode_markers(0, topics.MAP_FRAME, cubes, clears=False)
