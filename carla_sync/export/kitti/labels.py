"""Converts ground-truth boxes into KITTI's label files."""

import math
from collections.abc import Mapping

import numpy as np

from carla_sync.dataset.ground_truth import Boxes
from carla_sync.export.exporter import BagExport
from carla_sync.geometry.boxes import corners, pixel_bounds
from carla_sync.geometry.camera_model import CameraModel, Pinhole
from carla_sync.geometry.transforms import Array
from carla_sync.messages.boxes import Box2D

_TYPES = {
    "car": "Car",
    "truck": "Truck",
    "train": "Tram",
    "person": "Pedestrian",
    "rider": "Cyclist",
    "bicycle": "Cyclist",
}
_FULLY_VISIBLE, _PARTLY_OCCLUDED = 0.9, 0.5
_OCCLUSION_UNKNOWN = 3
# OpenPCDet cannot read an empty file. This region has no area, so it excuses no detection.
_NOTHING = "DontCare -1 -1 -10 0.00 0.00 0.00 0.00 -1 -1 -1 -1000 -1000 -1000 -10\n"


class Labeller:
    """Formats each frame's KITTI labels, and counts the boxes that are kept or left out."""

    def __init__(self, bag: BagExport) -> None:
        self._bag = bag
        # The format has one angle for a box, so one that leans is stood upright.
        self.most_lean_deg = 0.0

    def text(
        self,
        lens: CameraModel,
        boxes: Boxes,
        exposure_ns: int,
        rectified_from_world: Array,
        seen: Mapping[int, Box2D] | None,
    ) -> str:
        """Returns one frame's labels, with 3D boxes at the sweep's time and 2D at the image's."""
        (fx, _, cx), (_, fy, cy) = lens.k[:2].tolist()
        camera = Pinhole(lens.width, lens.height, fx, fy, cx, cy)
        poses = rectified_from_world @ boxes.world_from_box
        at_exposure = rectified_from_world @ boxes.at(exposure_ns).world_from_box
        low, high = pixel_bounds(camera, corners(at_exposure, boxes.size_m / 2))
        last = (camera.width - 1, camera.height - 1)
        inside = np.hstack([low.clip(0, last), high.clip(0, last)])
        lines = []
        for i, object_id in enumerate(boxes.ids):
            extent = inside[i, 2:] - inside[i, :2]
            if extent.min() <= 0:
                self._bag.boxes_left_out["out_of_view"] += 1
            elif seen is not None and object_id not in seen:
                self._bag.boxes_left_out["hidden"] += 1
            else:
                self._bag.boxes_kept += 1
                truncation = max(1 - extent.prod() / (high[i] - low[i]).prod(), 0)
                occlusion = _occlusion(seen[object_id]) if seen else _OCCLUSION_UNKNOWN
                kind = _type(boxes.classes[i], is_parked=boxes.is_parked[i])
                head = f"{kind} {truncation:.2f} {occlusion}"
                numbers = self._numbers(poses[i], boxes.size_m[i], inside[i])
                # Adding zero keeps rounding noise from showing as -0.0000.
                texts = (f"{round(number, 4) + 0.0:.4f}" for number in numbers)
                lines.append(" ".join([head, *texts]) + "\n")
        return "".join(lines) or _NOTHING

    def _numbers(self, pose: Array, size_m: Array, window: Array) -> list[float]:
        length, width, height = size_m
        x, y, z = pose[:3, 3]
        rotation_y = math.atan2(-pose[2, 0], pose[0, 0])
        alpha = math.remainder(rotation_y - math.atan2(x, z), math.tau)
        lean_deg = math.degrees(math.acos(np.clip(-pose[1, 2], -1, 1)))
        self.most_lean_deg = max(self.most_lean_deg, lean_deg)
        return [alpha, *window, height, width, length, x, y + height / 2, z, rotation_y]


def _type(class_name: str, *, is_parked: bool) -> str:
    """Returns KITTI's name for a class. A parked bicycle has no rider, so it is not a Cyclist."""
    return "Misc" if is_parked and class_name == "bicycle" else _TYPES.get(class_name, "Misc")


def _occlusion(box: Box2D) -> int:
    return 0 if box.visibility >= _FULLY_VISIBLE else 1 if box.visibility >= _PARTLY_OCCLUDED else 2
