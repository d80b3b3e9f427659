"""The client's poses, actors and map objects as the protocol's plain values."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.labels import BOX_CLASSES
from carla_sync.simulation.protocol import Actor, Vector

# Unreal's name for a spawned vehicle. A map's meshes end in such as _SM_0.
_SPAWNED_NAME = re.compile(r".*_C_\d+")
_VEHICLE_TAGS = BOX_CLASSES.keys() - {"Pedestrians", "Rider"}


def vector(xyz: Any) -> Vector:
    return xyz.x, xyz.y, xyz.z


def pose(placed: Any) -> CarlaPose:
    """Of a Transform or a BoundingBox."""
    rotation = placed.rotation
    return CarlaPose(*vector(placed.location), rotation.roll, rotation.pitch, rotation.yaw)


def transform(api: Any, mount: CarlaPose) -> Any:
    rotation = api.Rotation(pitch=mount.pitch, yaw=mount.yaw, roll=mount.roll)
    return api.Transform(api.Location(mount.x, mount.y, mount.z), rotation)


def parked_vehicles(world: Any, api: Any, tag_names: Sequence[str]) -> list[Actor]:
    """`get_level_bbs` lists every spawned vehicle too, and this list those that were there when a
    map layer was last loaded. A mirrored mesh has a negative extent."""
    return [
        Actor(
            thing.id,
            name,
            pose(thing.bounding_box),
            (0.0, 0.0, 0.0),
            CarlaPose(),
            tuple(np.abs(vector(thing.bounding_box.extent)).tolist()),
        )
        for tag, name in enumerate(tag_names)
        if name in _VEHICLE_TAGS
        for thing in world.get_environment_objects(api.CityObjectLabel.values[tag])
        if not _SPAWNED_NAME.fullmatch(thing.name)
    ]


class ActorReader:
    """Reads vehicles and walkers from a snapshot. A box costs an RPC, so each is fetched once."""

    def __init__(self, world: Any, tag_names: Sequence[str]) -> None:
        self._world = world
        self._tag_names = dict(enumerate(tag_names))
        self._shapes: dict[int, tuple[str, CarlaPose, Vector] | None] = {}
        # A large map puts distant actors to sleep, and until they wake 0.9.16 gives them no box.
        self._unmeasured: list[Any] = []

    def read(self, snapshot: Any) -> list[Actor]:
        states = sorted(snapshot, key=lambda state: int(state.id))
        unknown = [state.id for state in states if state.id not in self._shapes]
        if unknown:
            self._shapes |= dict.fromkeys(unknown)
            self._unmeasured += self._world.get_actors(unknown)
        measured = {a.id: self._shape(a) for a in self._unmeasured if not a.is_dormant}
        self._shapes |= measured
        self._unmeasured = [a for a in self._unmeasured if a.id not in measured]
        actors = []
        for state in states:
            if shape := self._shapes[state.id]:
                tag, box, extent_m = shape
                place, velocity_m_s = pose(state.get_transform()), vector(state.get_velocity())
                actors.append(Actor(state.id, tag, place, velocity_m_s, box, extent_m))
        return actors

    def _shape(self, actor: Any) -> tuple[str, CarlaPose, Vector] | None:
        if actor.type_id.startswith("walker."):
            tag = "Pedestrians"
        elif actor.type_id.startswith("vehicle."):
            names = (self._tag_names.get(tag, "") for tag in actor.semantic_tags)
            tag = next((name for name in names if name in _VEHICLE_TAGS), "Car")
        else:
            return None
        box = actor.bounding_box
        return tag, pose(box), vector(box.extent)
