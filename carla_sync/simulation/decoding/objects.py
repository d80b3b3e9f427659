"""Vehicles and walkers in ROS axes, each with one id and a box of real size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from carla_sync.geometry.boxes import points_inside
from carla_sync.geometry.handedness import CarlaPose, ros_matrix, ros_vectors
from carla_sync.geometry.transforms import Array
from carla_sync.rig.labels import FIRST_PARKED_ID as FIRST_PARKED_ID
from carla_sync.rig.labels import FIRST_SCENERY_ID as FIRST_SCENERY_ID
from carla_sync.simulation.protocol import Actor, Tick, WorldInfo

_LEAST_EXTENT_M = 0.05
_CAR_EXTENT_M = (2.3, 0.95, 0.75)
_USUAL_EXTENT_M = {
    "Bicycle": (0.85, 0.35, 0.85),
    "Motorcycle": (1.1, 0.42, 0.8),
    "Rider": (0.4, 0.35, 0.7),
    "Pedestrians": (0.2, 0.2, 0.9),
}
_PART_SLACK_M = 0.1


@dataclass(frozen=True)
class Objects:
    ids: Array
    tags: Sequence[str]
    world_from_box: Array
    half_size_m: Array
    velocity_m_s: Array

    def where(self, chosen: Array) -> "Objects":
        indices = np.flatnonzero(chosen)
        return Objects(
            self.ids[indices],
            [self.tags[index] for index in indices.tolist()],
            self.world_from_box[indices],
            self.half_size_m[indices],
            self.velocity_m_s[indices],
        )


class ObjectTracker:
    def __init__(self, world: WorldInfo) -> None:
        self.repaired_ids: set[int] = set()
        self._parked = [
            car._replace(id=FIRST_PARKED_ID + index)
            for index, car in enumerate(_without_doubles(world.parked))
        ]

    def at(self, tick: Tick) -> Objects:
        actors = [self._repaired(actor) for actor in (*tick.actors(), *self._parked)]
        return Objects(
            np.array([actor.id for actor in actors]),
            [actor.tag for actor in actors],
            ros_matrix([a.pose for a in actors]) @ ros_matrix([a.box for a in actors]),
            np.array([actor.extent_m for actor in actors]),
            ros_vectors([actor.velocity_m_s for actor in actors]),
        )

    def _repaired(self, actor: Actor) -> Actor:
        """CARLA gives some two-wheelers no width, and then their offset is wrong too."""
        sound = [_LEAST_EXTENT_M <= extent < np.inf for extent in actor.extent_m]
        if all(sound):
            return actor
        self.repaired_ids.add(actor.id)
        usual = _USUAL_EXTENT_M.get(actor.tag, _CAR_EXTENT_M)
        x, y, z = np.where(sound, actor.extent_m, usual).tolist()
        stands_on_origin = actor.tag != "Pedestrians" and actor.id < FIRST_PARKED_ID
        return actor._replace(extent_m=(x, y, z), box=CarlaPose(z=z if stands_on_origin else 0.0))


def _without_doubles(parked: Sequence[Actor]) -> list[Actor]:
    """A map lists a car once per mesh: body, glass, each wheel. The largest box stands for those
    whose centres it holds."""
    if not parked:
        return []
    cars = sorted(parked, key=lambda car: (-sum(car.extent_m), car.id))
    world_from_box = ros_matrix([car.pose for car in cars])
    reach_m = np.array([car.extent_m for car in cars]) + _PART_SLACK_M
    held = points_inside(world_from_box, reach_m, world_from_box[:, :3, 3])
    kept, parts = [], set()
    for index, car in enumerate(cars):
        if index not in parts:
            kept.append(car)
            parts.update(held[index].tolist())
    return kept
