"""Converts the CARLA client's poses, actors and map objects to the protocol's plain values."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from carla_sync.geometry.handedness import CarlaPose, carla_matrix
from carla_sync.rig.labels import BOX_CLASSES, tag_names
from carla_sync.rig.releases import Release, traits_of
from carla_sync.simulation.protocol import Actor, ListedActor, Vector

# Unreal's name for a spawned vehicle. A map's meshes end in such as _SM_0.
_SPAWNED_NAME = re.compile(r".*_C_\d+")
_VEHICLE_TAGS = BOX_CLASSES.keys() - {"Pedestrians", "Rider"}
BICYCLES = ("crossbike", "century", "omafiets")
# Half a stride and half the arms' width, per half height. CARLA's box is only the trunk's capsule.
_WALKER_REACH = (0.5, 0.38)
# A large map moves its origin in steps of this.
_ORIGIN_STEP_M = 1000.0
_GRAVITY_M_S2 = (0.0, 0.0, 9.81)
# ScenarioRunner hides actors from 50 m below the road. The ground beside a bridge is less deep.
UNDERGROUND_M = 30.0
_ROAD_CELL_M = 10.0


class Shape(NamedTuple):
    """Holds an actor's semantic tag and its bounding box, which do not change during a run."""

    tag: str
    box: CarlaPose
    extent_m: Vector
    is_parked: bool = False


class Motion(NamedTuple):
    """Holds an actor's pose and velocities at one time. The velocities are in world axes."""

    elapsed_s: float
    pose: CarlaPose
    velocity_m_s: Vector
    angular_deg_s: Vector


def vector(xyz: Any) -> Vector:
    return xyz.x, xyz.y, xyz.z


def pose(placed: Any) -> CarlaPose:
    """Returns the pose of a carla.Transform or a carla.BoundingBox."""
    rotation = placed.rotation
    return CarlaPose(*vector(placed.location), rotation.roll, rotation.pitch, rotation.yaw)


def transform(api: Any, mount: CarlaPose) -> Any:
    rotation = api.Rotation(pitch=mount.pitch, yaw=mount.yaw, roll=mount.roll)
    return api.Transform(api.Location(mount.x, mount.y, mount.z), rotation)


def motion(snapshot: Any, actor_id: int) -> Motion | None:
    if (state := snapshot.find(actor_id)) is None:
        return None
    velocities = vector(state.get_velocity()), vector(state.get_angular_velocity())
    return Motion(snapshot.timestamp.elapsed_seconds, pose(state.get_transform()), *velocities)


def specific_force_m_s2(track: Sequence[Motion], mount: CarlaPose) -> Vector:
    """Returns what an accelerometer at `mount` reads at the last sample of a vehicle's track.

    CARLA's own is a tick late, and differences float32 positions: 1.5 km from the origin at 200 Hz
    that is 7 m/s² of noise. A later velocity cannot be used, as it may depend on this reading.
    """
    times_s, poses, velocities_m_s, angular_deg_s = zip(*track, strict=True)
    world_from_vehicle = carla_matrix(poses)[:, :3, :3]
    arms_m = world_from_vehicle @ np.array(mount[:3])
    at_mount_m_s = np.array(velocities_m_s) + np.cross(np.radians(angular_deg_s), arms_m)
    order: Literal[1, 2] = 2 if len(track) > 2 else 1
    change_m_s2 = np.gradient(at_mount_m_s, times_s, axis=0, edge_order=order)[-1]
    world_from_sensor = world_from_vehicle[-1] @ carla_matrix(mount)[:3, :3]
    x, y, z = (world_from_sensor.T @ (change_m_s2 + _GRAVITY_M_S2)).tolist()
    return x, y, z


def map_objects(
    world: Any, api: Any, release: Release, tags: Collection[str] = _VEHICLE_TAGS
) -> list[Actor]:
    """Lists the map's own meshes with these tags, which by default are its parked vehicles. It
    avoids `get_level_bbs`, which lists every spawned vehicle too. Even `get_environment_objects`
    lists the actors that existed when a map layer was last loaded, so those are skipped by name.
    Extents are made positive, since a mirrored mesh has a negative one."""
    is_tiled = traits_of(release).tiles_large_maps
    return [
        Actor(
            thing.id,
            name,
            box_in_world(thing.bounding_box, thing.transform.location)
            if is_tiled
            else pose(thing.bounding_box),
            (0.0, 0.0, 0.0),
            CarlaPose(),
            tuple(np.abs(vector(thing.bounding_box.extent)).tolist()),
        )
        for tag, name in enumerate(tag_names(release))
        if name in tags
        for thing in world.get_environment_objects(api.CityObjectLabel.values[tag])
        if not _SPAWNED_NAME.fullmatch(thing.name)
    ]


def box_in_world(bounding_box: Any, place: Any) -> CarlaPose:
    """Returns the world pose of a map object's bounding box. On a large map CARLA gives the
    object's position (`place`) in the world, but gives the box relative to an origin that moves
    with the hero vehicle."""
    box = pose(bounding_box)
    x_m, y_m = (
        round(off / _ORIGIN_STEP_M) * _ORIGIN_STEP_M for off in (place.x - box.x, place.y - box.y)
    )
    return box._replace(x=box.x + x_m, y=box.y + y_m)


class RoadHeights:
    """Says whether a position is far below the road. The client holds the map, so this does not
    call the server."""

    def __init__(self, api: Any, town: Any) -> None:
        self._api, self._town = api, town
        self._height_m = lru_cache(maxsize=1 << 14)(self._nearest_road_height_m)

    def is_underground(self, place: CarlaPose) -> bool:
        cell = (round(metres / _ROAD_CELL_M, 0) for metres in place[:3])
        return place.z < self._height_m(*cell) - UNDERGROUND_M

    def _nearest_road_height_m(self, *cell: float) -> float:
        lane = self._town.get_waypoint(self._api.Location(*(n * _ROAD_CELL_M for n in cell)))
        return -math.inf if lane is None else float(lane.transform.location.z)


def actors(snapshot: Any, shapes: Mapping[int, Shape | None], roads: RoadHeights) -> list[Actor]:
    """Returns the snapshot's vehicles and walkers."""
    found = []
    for state in sorted(snapshot, key=lambda state: int(state.id)):
        if shape := shapes[state.id]:
            place, velocity_m_s = pose(state.get_transform()), vector(state.get_velocity())
            found.append(
                Actor(
                    state.id,
                    shape.tag,
                    place,
                    velocity_m_s,
                    shape.box,
                    shape.extent_m,
                    is_parked=shape.is_parked,
                    is_underground=roads.is_underground(place),
                    angular_deg_s=vector(state.get_angular_velocity()),
                )
            )
    return found


def walker_extent_m(capsule_m: Vector) -> Vector:
    """Widens CARLA's box of a walker to hold the arms and the stride."""
    x_m, y_m, z_m = capsule_m
    stride_m, arms_m = (share * z_m for share in _WALKER_REACH)
    return max(x_m, stride_m), max(y_m, arms_m), z_m


class ShapeReader:
    """Reads the tags and bounding boxes of actors. Each costs an RPC, so it is fetched only
    once."""

    def __init__(self, world: Any, release: Release) -> None:
        self._world = world
        self._tag_names = dict(enumerate(tag_names(release)))
        self._shapes: Mapping[int, Shape | None] = {}
        # A large map puts distant actors to sleep, and until they wake 0.9.16 gives them no box.
        self._unmeasured: list[Any] = []
        self._listed: dict[int, ListedActor] = {}

    def read(self, snapshot: Any) -> Mapping[int, Shape | None]:
        """Returns each actor's shape by its id, or None for one that gets no box. Later calls do
        not change the returned mapping."""
        unknown = [state.id for state in snapshot if state.id not in self._shapes]
        if unknown:
            for actor in self._world.get_actors(unknown):
                self._unmeasured.append(actor)
                parent_id, role = (
                    getattr(actor.parent, "id", 0),
                    actor.attributes.get("role_name", ""),
                )
                self._listed[actor.id] = ListedActor(actor.id, parent_id, actor.type_id, role)
        measured = {a.id: self._shape(a) for a in self._unmeasured if not a.is_dormant}
        if unknown or measured:
            self._shapes = {**self._shapes, **dict.fromkeys(unknown), **measured}
            self._unmeasured = [a for a in self._unmeasured if a.id not in measured]
        return self._shapes

    def actor_list(self, snapshot: Any) -> list[ListedActor]:
        """Lists the actors of a snapshot that has been read."""
        return sorted(self._listed[state.id] for state in snapshot if state.id in self._listed)

    def _shape(self, actor: Any) -> Shape | None:
        if not actor.type_id.startswith(("walker.", "vehicle.")):
            return self._parked_shape(actor)
        box = actor.bounding_box
        if actor.type_id.startswith("vehicle."):
            return Shape(self._vehicle_tag(actor), pose(box), vector(box.extent))
        return Shape("Pedestrians", pose(box), walker_extent_m(vector(box.extent)))

    def _parked_shape(self, prop: Any) -> Shape | None:
        """Returns the box of a prop that is drawn as a vehicle, like the leaderboard's parked cars.

        CARLA scales such a box's size but not its offset, and gives it the prop's own rotation in
        the world. A map's own meshes have no attributes, and are among its parked vehicles.
        """
        is_vehicle = any(self._tag_names.get(tag) in _VEHICLE_TAGS for tag in prop.semantic_tags)
        if not (is_vehicle and prop.attributes):
            return None
        try:
            scale = float(prop.attributes.get("scale", "1").removesuffix("f"))  # "1.0f" by default
        except ValueError:
            scale = 1.0
        box = prop.bounding_box
        centre = CarlaPose(*(scale * metres for metres in vector(box.location)))
        return Shape(self._vehicle_tag(prop), centre, vector(box.extent), is_parked=True)

    def _vehicle_tag(self, vehicle: Any) -> str:
        names = (self._tag_names.get(tag, "") for tag in vehicle.semantic_tags)
        tag = next((name for name in names if name in _VEHICLE_TAGS), "Car")
        # Up to 0.9.13, one tag covers every vehicle.
        if tag == "Car" and vehicle.attributes.get("number_of_wheels") == "2":
            return "Bicycle" if vehicle.type_id.endswith(BICYCLES) else "Motorcycle"
        return tag
