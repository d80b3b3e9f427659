"""Converts boxes into nuScenes annotations, with their category and attribute tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from carla_sync.dataset.ground_truth import Boxes
from carla_sync.export.exporter import BagExport
from carla_sync.export.nuscenes.tables import TableRow, Tables, placement, token
from carla_sync.geometry.boxes import points_inside
from carla_sync.geometry.transforms import Array, inverse

# Each of our classes has a category, an attribute when moving, and one when not.
_VEHICLE, _CYCLE = ("vehicle.moving", "vehicle.stopped"), ("cycle.with_rider",) * 2
_KINDS = {
    "car": ("vehicle.car", *_VEHICLE),
    "truck": ("vehicle.truck", *_VEHICLE),
    "bus": ("vehicle.bus.rigid", *_VEHICLE),
    "motorcycle": ("vehicle.motorcycle", *_CYCLE),
    "bicycle": ("vehicle.bicycle", *_CYCLE),
    "rider": ("vehicle.bicycle", *_CYCLE),
    "person": ("human.pedestrian.adult", "pedestrian.moving", "pedestrian.standing"),
}
_PARKED = {"vehicle.stopped": "vehicle.parked", "cycle.with_rider": "cycle.without_rider"}
CATEGORY_BY_CLASS = {name: kind[0] for name, kind in _KINDS.items()}
# These are all of nuScenes' categories, in the order of their lidarseg indices.
CATEGORIES = (
    "noise", "animal", "human.pedestrian.adult", "human.pedestrian.child",
    "human.pedestrian.construction_worker", "human.pedestrian.personal_mobility",
    "human.pedestrian.police_officer", "human.pedestrian.stroller", "human.pedestrian.wheelchair",
    "movable_object.barrier", "movable_object.debris", "movable_object.pushable_pullable",
    "movable_object.trafficcone", "static_object.bicycle_rack", "vehicle.bicycle",
    "vehicle.bus.bendy", "vehicle.bus.rigid", "vehicle.car", "vehicle.construction",
    "vehicle.emergency.ambulance", "vehicle.emergency.police", "vehicle.motorcycle",
    "vehicle.trailer", "vehicle.truck", "flat.driveable_surface", "flat.other", "flat.sidewalk",
    "flat.terrain", "static.manmade", "static.other", "static.vegetation", "vehicle.ego",
)  # fmt: skip
_VISIBILITY_BOUNDS = (0, 40, 60, 80, 100)


def add_vocabulary(tables: Tables) -> None:
    """Fills the category, attribute and visibility tables."""
    for index, name in enumerate(CATEGORIES):
        record = {"token": token(name), "name": name, "description": "", "index": index}
        tables["category"].add(record)
    attributes = {*(name for kind in _KINDS.values() for name in kind[1:]), *_PARKED.values()}
    for name in sorted(attributes):
        tables["attribute"].add({"token": token(name), "name": name, "description": ""})
    for level in range(1, len(_VISIBILITY_BOUNDS)):
        low, high = _VISIBILITY_BOUNDS[level - 1 : level + 1]
        about = (
            f"In the camera that sees the object best, {low} to {high}% of its part inside the "
            "image is visible."
        )
        tables["visibility"].add(
            {"token": str(level), "level": f"v{low}-{high}", "description": about}
        )


def count_points(boxes: Boxes, clouds: Sequence[tuple[Array, Array]]) -> Array:
    """Counts the points in each box. Each cloud is world_from_sensor and N x 3 points."""
    counts = np.zeros(len(boxes.ids), int)
    for world_from_sensor, xyz in clouds if len(boxes.ids) else ():
        poses = inverse(world_from_sensor) @ boxes.world_from_box
        counts += [len(held) for held in points_inside(poses, boxes.size_m / 2, xyz.astype(float))]
    return counts


@dataclass
class _Track:
    """Holds the first and last annotations, and their count, of an object that is seen in
    consecutive samples. It becomes one nuScenes instance."""

    category: str
    # The first annotation is held back until it is known whether another follows.
    first: TableRow
    last_token: str
    count: int = 1


class Annotator:
    """Writes one scene's annotations and instances.

    The devkit computes velocities and future paths from an instance's consecutive boxes. A box is
    therefore kept even while it has no points, and an object that reappears becomes a new instance.
    """

    def __init__(self, tables: Tables, origin_m: Array, bag: BagExport) -> None:
        self._tables, self._origin_m, self._bag = tables, origin_m, bag
        self._tracks: dict[int, _Track] = {}

    def add(
        self, sample: str, boxes: Boxes, lidar: Array, radar: Array, visibility: Mapping[int, float]
    ) -> None:
        self._end(sorted(self._tracks.keys() - boxes.ids))
        for i, (object_id, is_moving) in enumerate(zip(boxes.ids, boxes.is_moving, strict=True)):
            if (kind := _KINDS.get(boxes.classes[i])) is None:
                self._bag.boxes_left_out["no_category"] += 1
                continue
            attribute = kind[1] if is_moving else kind[2]
            if boxes.is_parked[i]:
                attribute = _PARKED.get(attribute, attribute)
            pose = boxes.world_from_box[i].copy()
            pose[:3, 3] -= self._origin_m
            length, width, height = boxes.size_m[i].tolist()
            percent = 100 * visibility.get(object_id, 0)
            record = {
                "token": token(sample, object_id),
                "sample_token": sample,
                "visibility_token": str(sum(percent >= low for low in _VISIBILITY_BOUNDS[:-1])),
                "attribute_tokens": [token(attribute)],
                **placement(pose),
                "size": [width, length, height],
                "num_lidar_pts": int(lidar[i]),
                "num_radar_pts": int(radar[i]),
            }
            self._extend(object_id, kind[0], record)

    def finish(self) -> None:
        self._end(list(self._tracks))

    def _extend(self, object_id: int, category: str, record: TableRow) -> None:
        if (track := self._tracks.get(object_id)) is None:
            self._tracks[object_id] = _Track(category, record, record["token"])
            return
        for due in (track.first, record) if track.count == 1 else (record,):
            self._write(track, due)
        track.last_token, track.count = record["token"], track.count + 1

    def _end(self, object_ids: Sequence[int]) -> None:
        for track in map(self._tracks.pop, object_ids):
            if track.count == 1:
                if not track.first["num_lidar_pts"] + track.first["num_radar_pts"]:
                    # It would have neither a point nor a velocity.
                    self._bag.boxes_left_out["no_points"] += 1
                    continue
                self._write(track, track.first)
            instance = {
                "token": token(track.first["token"], "instance"),
                "category_token": token(track.category),
                "nbr_annotations": track.count,
                "first_annotation_token": track.first["token"],
                "last_annotation_token": track.last_token,
            }
            self._tables["instance"].add(instance)

    def _write(self, track: _Track, record: TableRow) -> None:
        instance = token(track.first["token"], "instance")
        self._tables["sample_annotation"].link(instance, record | {"instance_token": instance})
        self._bag.boxes_kept += 1
