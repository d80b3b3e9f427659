"""Computes the ground truth of vehicles and walkers in ROS axes: their 3D boxes in the map, the 2D
boxes around what a camera sees of them, and their ids in its instance image."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from carla_sync.geometry.boxes import corners, pixel_windows, points_inside, ray_spans
from carla_sync.geometry.camera_model import Pinhole
from carla_sync.geometry.handedness import CarlaPose, ros_matrix, ros_vectors
from carla_sync.geometry.transforms import Array, inverse, quaternion_xyzw
from carla_sync.messages.boxes import Box2D, Box3D
from carla_sync.messages.motion import Placement
from carla_sync.rig.labels import BOX_CLASSES, FIRST_PARKED_ID, FIRST_SCENERY_ID
from carla_sync.rig.model import Rig
from carla_sync.simulation.distortion import Distorter, Window
from carla_sync.simulation.protocol import Actor, Tick, Vector, WorldInfo

LEAST_REACH_M = 200.0
_DEPTH_SLACK_M = 0.02
# The road runs through the floor of a box, and is no part of the object.
_FLOOR_M = 0.03
_LEAST_EXTENT_M = 0.05
_CAR_EXTENT_M = (2.3, 0.95, 0.75)
_USUAL_EXTENT_M = {
    "Bicycle": (0.85, 0.35, 0.85),
    "Motorcycle": (1.1, 0.42, 0.8),
    "Rider": (0.4, 0.35, 0.7),
    "Pedestrians": (0.2, 0.2, 0.9),
}
_PART_SLACK_M = 0.1


class Objects(NamedTuple):
    """Holds the boxes of vehicles and walkers at one tick, as arrays with a row for each object."""

    ids: Array
    tags: Array
    world_from_box: Array
    half_size_m: Array
    velocity_m_s: Array
    is_parked: Array

    def where(self, chosen: Array) -> "Objects":
        return Objects(*(column[chosen] for column in self))


class ObjectTracker:
    """Gives each tick's objects, including the map's parked cars, and repairs CARLA's bad boxes."""

    def __init__(self, rig: Rig, world: WorldInfo) -> None:
        self._ego_id = world.ego_id
        self.reach_m = max(LEAST_REACH_M, *(s.attributes.get("range", 0) for s in rig.sensors))
        self.repaired_ids: set[int] = set()
        self.underground_ids: set[int] = set()
        self._parked_actor_ids: set[int] = set()
        self._parked = [
            car._replace(id=FIRST_PARKED_ID + index, is_parked=True)
            for index, car in enumerate(_without_duplicates(world.parked))
        ]

    def at(self, tick: Tick) -> Objects:
        actors = []
        for actor in tick.actors():
            if actor.is_underground and actor.id != self._ego_id:
                self.underground_ids.add(actor.id)
            else:
                actors.append(self._repaired(actor))
        self._unlist_parked_actors(actors)
        actors += map(self._repaired, self._parked)
        return Objects(
            np.array([actor.id for actor in actors]),
            np.array([actor.tag for actor in actors]),
            ros_matrix([a.pose for a in actors]) @ ros_matrix([a.box for a in actors]),
            np.array([actor.extent_m for actor in actors]),
            ros_vectors([actor.velocity_m_s for actor in actors]),
            np.array([actor.is_parked for actor in actors]),
        )

    def near_ego(self, objects: Objects, world_from_ego: Array) -> Objects:
        """Returns the objects within 200 m of the ego, or within the longest sensor's range if that
        is more. The ego itself is left out."""
        offsets = objects.world_from_box[:, :3, 3] - world_from_ego[:3, 3]
        near = np.linalg.norm(offsets, axis=1) <= self.reach_m
        return objects.where(near & (objects.ids != self._ego_id))

    def near_fixed_sensors(self, objects: Objects, sensors_m: Array) -> Objects:
        """Returns the objects within `reach_m` of any sensor that is fixed in the world, including
        the ego."""
        offsets = objects.world_from_box[:, None, :3, 3] - sensors_m
        return objects.where((np.linalg.norm(offsets, axis=2) <= self.reach_m).any(axis=1))

    def _unlist_parked_actors(self, actors: Sequence[Actor]) -> None:
        """Removes each parked car that is also a spawned actor from the map's list of parked cars,
        so that it does not get two boxes.

        CARLA lists a spawned mesh among the map's objects if it was there when a layer loaded.
        """
        new = [a for a in actors if a.is_parked and a.id not in self._parked_actor_ids]
        self._parked_actor_ids.update(actor.id for actor in new)
        if new and self._parked:
            world_from_box = ros_matrix([a.pose for a in new]) @ ros_matrix([a.box for a in new])
            centres_m = ros_matrix([car.pose for car in self._parked])[:, :3, 3]
            held = points_inside(world_from_box, np.array([a.extent_m for a in new]), centres_m)
            duplicates = {index for indices in held for index in indices.tolist()}
            self._parked = [
                car for index, car in enumerate(self._parked) if index not in duplicates
            ]

    def _repaired(self, actor: Actor) -> Actor:
        """Returns the actor with a usable box. CARLA gives some two-wheelers no width, and then
        their box's offset is wrong too."""
        x, y, z = repaired_extent_m(actor.tag, actor.extent_m)
        if (x, y, z) == tuple(actor.extent_m):
            return actor
        self.repaired_ids.add(actor.id)
        stands_on_origin = actor.tag != "Pedestrians" and actor.id < FIRST_PARKED_ID
        return actor._replace(extent_m=(x, y, z), box=CarlaPose(z=z if stands_on_origin else 0.0))


def repaired_extent_m(tag: str, extent_m: Sequence[float]) -> Vector:
    """Replaces each half size that no object can have by the usual one for its kind."""
    pairs = zip(extent_m, _USUAL_EXTENT_M.get(tag, _CAR_EXTENT_M), strict=True)
    x, y, z = (own if _LEAST_EXTENT_M <= own < np.inf else usual for own, usual in pairs)
    return x, y, z


def _without_duplicates(parked: Sequence[Actor]) -> list[Actor]:
    """Returns one box for each parked car. A map lists a car once for each mesh, such as its body,
    glass and wheels, so a large box replaces those whose centres it holds."""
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


def boxes_3d(objects: Objects, sweep: tuple[Array, Array] | None) -> list[Box3D]:
    """Returns the objects' 3D boxes. Given a sweep, as world_from_lidar and its points, it also
    counts the points in each box."""
    if not len(objects.ids):
        return []
    counts: list[int | None] = [None] * len(objects.ids)
    if sweep is not None:
        world_from_lidar, points = sweep
        lidar_from_box = inverse(world_from_lidar) @ objects.world_from_box
        counts = list(map(len, points_inside(lidar_from_box, objects.half_size_m, points)))
    return [
        Box3D(
            object_id,
            BOX_CLASSES[tag],
            Placement(xyz, xyzw),
            size_m,
            velocity_m_s,
            count,
            is_parked=is_parked,
        )
        for object_id, tag, xyz, xyzw, size_m, velocity_m_s, count, is_parked in zip(
            objects.ids.tolist(),
            objects.tags.tolist(),
            objects.world_from_box[:, :3, 3].tolist(),
            quaternion_xyzw(objects.world_from_box).tolist(),
            (2 * objects.half_size_m).tolist(),
            objects.velocity_m_s.tolist(),
            counts,
            objects.is_parked.tolist(),
            strict=True,
        )
    ]


class _ObjectPixels(NamedTuple):
    """Holds an object's visible and occluded pixels within a window of the image."""

    object_id: int
    tag: str
    window: Window
    seen: Array
    hidden: Array


def _object_pixels(
    objects: Objects,
    camera: Pinhole,
    world_from_optical: Array,
    depth_m_in: Callable[[Window], Array],
) -> Iterator[_ObjectPixels]:
    """Yields the pixels of each visible object. A pixel shows an object if its depth puts it inside
    the object's box. Depth works on every release and for parked cars, where instance ids do
    not."""
    optical_from_box = inverse(world_from_optical) @ objects.world_from_box
    windows = pixel_windows(camera, corners(optical_from_box, objects.half_size_m))
    slopes_x, slopes_y = camera.ray_slopes()
    for index, (rows, columns) in windows.items():
        box_from_optical = inverse(optical_from_box[index]).astype(np.float32)
        right, down, forward, origin = box_from_optical[:3].T[..., None, None]
        rays = right * slopes_x[columns] + (down * slopes_y[rows, None] + forward)
        half_size_m = objects.half_size_m[index]
        enter, leave = ray_spans(origin.ravel(), rays, half_size_m)
        depth = depth_m_in((rows, columns))
        crosses = enter <= leave
        hidden = crosses & (depth < enter - _DEPTH_SLACK_M)
        seen = crosses & ~hidden & (depth <= leave + _DEPTH_SLACK_M)
        seen &= origin[2] + depth * rays[2] > _FLOOR_M - half_size_m[2]
        if seen.any():
            object_id, tag = int(objects.ids[index]), objects.tags[index]
            yield _ObjectPixels(object_id, tag, (rows, columns), seen, hidden)


def visible_boxes(
    objects: Objects,
    camera: Pinhole,
    world_from_optical: Array,
    depth_m_in: Callable[[Window], Array],
    distorter: Distorter | None = None,
) -> list[Box2D]:
    """Returns a tight 2D box around the visible pixels of each object, with the visible share."""
    boxes = []
    found = _object_pixels(objects, camera, world_from_optical, depth_m_in)
    for object_id, tag, window, *masks in found:
        (rows, columns), (seen, hidden) = (
            distorter.masks(window, *masks) if distorter else (window, masks)
        )
        if not seen.any():
            continue
        top, bottom = (np.flatnonzero(seen.any(axis=1))[[0, -1]] + rows.start).tolist()
        left, right = (np.flatnonzero(seen.any(axis=0))[[0, -1]] + columns.start).tolist()
        boxes.append(
            Box2D(
                object_id,
                BOX_CLASSES[tag],
                centre_px=((left + right) / 2, (top + bottom) / 2),
                size_px=(right - left + 1, bottom - top + 1),
                visibility=seen.sum() / (seen.sum() + hidden.sum()),
            )
        )
    return boxes


def link_instances(
    ids: Array,
    tag_names: Sequence[str],
    objects: Objects,
    camera: Pinhole,
    world_from_optical: Array,
    depth_m_in: Callable[[Window], Array],
) -> None:
    """In an instance image, replaces the scenery id of each vehicle and walker by its box's id.

    An instance goes whole to the box that holds most of it, so a mirror or a hand goes with it.
    A map can draw many parked cars as one instance, and then each box takes what it holds.
    """
    claims: defaultdict[int, list[tuple[int, _ObjectPixels]]] = defaultdict(list)
    for pixels in _object_pixels(objects, camera, world_from_optical, depth_m_in):
        held = ids[pixels.window][pixels.seen]
        instances, counts = np.unique(held[held >= FIRST_SCENERY_ID], return_counts=True)
        for instance, count in zip(instances.tolist(), counts.tolist(), strict=True):
            tag = (instance - FIRST_SCENERY_ID) >> 16
            if tag < len(tag_names) and _can_be_part(tag_names[tag], pixels.tag):
                claims[instance].append((count, pixels))
    drawn = ids.reshape(-1)
    places = np.flatnonzero(np.isin(drawn, list(claims)))
    instance_at = drawn[places]
    for instance, claimants in claims.items():
        own = places[instance_at == instance]
        count, best = max(claimants, key=lambda claim: claim[0])
        parked = [one for _, one in claimants if one.object_id >= FIRST_PARKED_ID]
        may_be_shared = best.object_id >= FIRST_PARKED_ID and len(parked) > 1
        if 2 * count > len(own) and not may_be_shared:
            ids[np.unravel_index(own, ids.shape)] = best.object_id
            continue
        for car in parked:
            window = ids[car.window]
            window[car.seen & (window == instance)] = car.object_id


def _can_be_part(drawn_tag: str, box_tag: str) -> bool:
    """Says whether pixels with `drawn_tag` can belong to an object with `box_tag`. Up to 0.9.13 a
    rider is drawn as a pedestrian, and every vehicle as a car."""
    if drawn_tag in ("Pedestrians", "Rider"):
        return box_tag in (drawn_tag, "Bicycle", "Motorcycle")
    return drawn_tag in BOX_CLASSES and box_tag != "Pedestrians"
