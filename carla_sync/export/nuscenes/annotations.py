"""Boxes as nuScenes annotations, and the tables that name their kinds."""

from collections.abc import Mapping, Sequence

import numpy as np

from carla_sync.dataset.ground_truth import Boxes
from carla_sync.export.exporter import BagExport
from carla_sync.export.nuscenes.tables import TableRow, Tables, placement, token
from carla_sync.geometry.boxes import points_inside
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.rig.labels import FIRST_PARKED_ID

# By our class: the category, and its attribute when moving and when not.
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
# For what the map itself has parked.
_PARKED = {"vehicle.stopped": "vehicle.parked", "cycle.with_rider": "cycle.without_rider"}
_VISIBILITY_BOUNDS = (0, 40, 60, 80, 100)


def add_vocabulary(tables: Tables) -> None:
    names = {
        "category": {kind[0] for kind in _KINDS.values()},
        "attribute": {*(name for kind in _KINDS.values() for name in kind[1:]), *_PARKED.values()},
    }
    for table, entries in names.items():
        for name in sorted(entries):
            tables[table].add({"token": token(name), "name": name, "description": ""})
    for level in range(1, len(_VISIBILITY_BOUNDS)):
        low, high = _VISIBILITY_BOUNDS[level - 1 : level + 1]
        about = f"The camera that sees it best sees {low} to {high}% of the part in its view."
        tables["visibility"].add(
            {"token": str(level), "level": f"v{low}-{high}", "description": about}
        )


def count_points(boxes: Boxes, clouds: Sequence[tuple[Array, Array]]) -> Array:
    """For each box, over clouds given as world from sensor and N x 3 points."""
    counts = np.zeros(len(boxes.ids), int)
    for world_from_sensor, xyz in clouds if len(boxes.ids) else ():
        poses = inverse(world_from_sensor) @ boxes.world_from_box
        counts += [len(held) for held in points_inside(poses, boxes.size_m / 2, xyz.astype(float))]
    return counts


class Annotator:
    """One scene's tracks."""

    def __init__(self, tables: Tables, scene: str, origin_m: Array, bag: BagExport) -> None:
        self._tables, self._scene, self._origin_m, self._bag = tables, scene, origin_m, bag
        self._instances: dict[int, TableRow] = {}

    def add(
        self, sample: str, boxes: Boxes, lidar: Array, radar: Array, visibility: Mapping[int, float]
    ) -> None:
        """As in nuScenes, an object is annotated while a LiDAR or radar point is on it."""
        for i, (object_id, is_moving) in enumerate(zip(boxes.ids, boxes.is_moving, strict=True)):
            kind = _KINDS.get(boxes.classes[i])
            if kind is None or not lidar[i] + radar[i]:
                self._bag.boxes_left_out["no_points" if kind else "no_category"] += 1
                continue
            self._bag.boxes_kept += 1
            attribute = kind[1] if is_moving else kind[2]
            if object_id >= FIRST_PARKED_ID:
                attribute = _PARKED.get(attribute, attribute)
            annotation, pose = token(sample, object_id), boxes.world_from_box[i].copy()
            pose[:3, 3] -= self._origin_m
            length, width, height = boxes.size_m[i].tolist()
            percent = 100 * visibility.get(object_id, 0)
            record = {
                "token": annotation,
                "sample_token": sample,
                "instance_token": self._track(object_id, kind[0], annotation),
                "visibility_token": str(sum(percent >= low for low in _VISIBILITY_BOUNDS[:-1])),
                "attribute_tokens": [token(attribute)],
                **placement(pose),
                "size": [width, length, height],
                "num_lidar_pts": int(lidar[i]),
                "num_radar_pts": int(radar[i]),
            }
            self._tables["sample_annotation"].link(object_id, record)

    def finish(self) -> None:
        for instance in self._instances.values():
            self._tables["instance"].add(instance)

    def _track(self, object_id: int, category: str, annotation: str) -> str:
        first = {
            "token": token(self._scene, "instance", object_id),
            "category_token": token(category),
            "nbr_annotations": 0,
            "first_annotation_token": annotation,
        }
        instance = self._instances.setdefault(object_id, first)
        instance["nbr_annotations"] += 1
        instance["last_annotation_token"] = annotation
        return instance["token"]
