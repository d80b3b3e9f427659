"""Labels each point of the key frames' sweeps with a category, as in nuScenes-lidarseg."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from carla_sync.dataset.class_labels import OBJECT_FIELDS, ClassLabels
from carla_sync.dataset.ground_truth import Boxes
from carla_sync.dataset.lidars.sweeps import Sweep
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.export.nuscenes.annotations import CATEGORIES, CATEGORY_BY_CLASS
from carla_sync.export.nuscenes.channels import SampleData
from carla_sync.export.nuscenes.tables import JsonTable
from carla_sync.files.output import write_new
from carla_sync.geometry.transforms import Array, transform_points
from carla_sync.rig.labels import BOX_CLASSES

_NOISE, _EGO = map(CATEGORIES.index, ("noise", "vehicle.ego"))
_BY_TAG = {
    **{tag: CATEGORY_BY_CLASS.get(name, "noise") for tag, name in BOX_CLASSES.items()},
    **dict.fromkeys(("Roads", "RoadLines"), "flat.driveable_surface"),
    **dict.fromkeys(("Ground", "RailTrack", "Water"), "flat.other"),
    **dict.fromkeys(("Buildings", "Walls", "Fences", "Poles", "Bridge"), "static.manmade"),
    **dict.fromkeys(("TrafficLight", "TrafficSigns", "GuardRail", "Static"), "static.manmade"),
    **dict.fromkeys(("Other", "Rock"), "static.other"),
    "Sidewalks": "flat.sidewalk",
    "Terrain": "flat.terrain",
    "Vegetation": "static.vegetation",
}
# A point with no label of its own takes that of a labelled point this near.
_BORROW_M = 0.3


class PointLabeller:
    """Converts a recording's class ids into nuScenes categories. A class that merges several
    categories becomes `noise`, which training ignores."""

    def __init__(self, frames: AlignedFrames) -> None:
        sidecar, self._ego_box = frames.sidecar, frames.ego_box
        self._classes, self._has_table = ClassLabels(sidecar), bool(sidecar and sidecar.label_table)
        categories = defaultdict(set)
        for row in sidecar.label_table if sidecar else ():
            categories[row.class_id].add(_BY_TAG.get(row.name, "noise"))
        self._by_class = np.full(256, _NOISE, np.uint8)
        for class_id, (name, *others) in categories.items():
            self._by_class[class_id] = _NOISE if others else CATEGORIES.index(name)

    def labels(self, sweep: Sweep, ego_from_sensor: Array, boxes: Boxes | None) -> Array | None:
        """Returns each point's category index, or None if the sweep has no labels."""
        if (labels := self._categories(sweep)) is None:
            return None
        object_ids = sweep.field(*OBJECT_FIELDS)
        # A rider belongs to the cycle, and old releases have one tag for all vehicles.
        if boxes and object_ids is not None:
            for object_id, name in zip(boxes.ids, boxes.classes, strict=True):
                if name in CATEGORY_BY_CLASS:
                    labels[object_ids == object_id] = CATEGORIES.index(CATEGORY_BY_CLASS[name])
        if self._ego_box:
            labels[self._ego_box.holds(transform_points(ego_from_sensor, sweep.xyz))] = _EGO
        return labels

    def _categories(self, sweep: Sweep) -> Array | None:
        """Looks up categories from class ids, or from the CARLA tags that ros-bridge records."""
        if (tags := sweep.field("ObjTag")) is None:
            class_ids = sweep.field("class_id")
            return (
                None if class_ids is None or not self._by_class.any() else self._by_class[class_ids]
            )
        by_tag = [
            self._by_class[self._classes.ids[name]]
            if self._has_table
            else CATEGORIES.index(_BY_TAG.get(name, "noise"))
            for name in self._classes.tag_names_in(sweep, tags)
        ]
        return np.array([*by_tag, _NOISE], np.uint8).take(tags, mode="clip")


class Lidarseg:
    """Writes the point labels and their table. If any sweep has labels then all get a file, because
    mmdetection3d needs one for each."""

    def __init__(self, folder: Path, version: str) -> None:
        self._folder, self._version = folder, version
        self._labelled: list[str] = []
        # This holds the number of points in each unlabelled sweep, by its token.
        self._unlabelled: dict[str, int] = {}

    def add(
        self, lidars: Mapping[str, SampleData], labeller: PointLabeller, boxes: Boxes | None
    ) -> None:
        """Writes the labels of one sample's sweeps, which are keyed by `sample_data` token."""
        places, own = {}, {}
        for name, data in lidars.items():
            sweep = data.sweep
            assert sweep is not None
            places[name] = data.world_from_ego @ data.ego_from_sensor, sweep.xyz
            if (labels := labeller.labels(sweep, data.ego_from_sensor, boxes)) is not None:
                own[name] = labels
        for name, (_, xyz) in places.items():
            if name in own:
                self._write(name, own[name])
            elif donor := max(own, key=lambda other: len(own[other]), default=None):
                known = KDTree(transform_points(*places[donor]))
                found = known.query(transform_points(*places[name]), distance_upper_bound=_BORROW_M)
                self._write(name, np.append(own[donor], _NOISE)[found[1]])
            else:
                self._unlabelled[name] = len(xyz)

    def finish(self) -> JsonTable | None:
        if not self._labelled:
            return None
        for name, count in self._unlabelled.items():
            self._write(name, np.full(count, _NOISE))
        table = JsonTable(self._folder / self._version / "lidarseg.json")
        for name in self._labelled:
            table.add({"token": name, "sample_data_token": name, "filename": self._file(name)})
        table.finish()
        return table

    def _write(self, name: str, labels: Array) -> None:
        write_new(self._folder / self._file(name), labels.astype(np.uint8).tobytes())
        self._labelled.append(name)

    def _file(self, name: str) -> str:
        return f"lidarseg/{self._version}/{name}_lidarseg.bin"
