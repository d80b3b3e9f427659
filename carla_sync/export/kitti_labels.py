"""Boxes as the lines of a KITTI label file."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from carla_sync.dataset.ground_truth import Boxes
from carla_sync.export.ledger import EXPORTED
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


class Labeller:
    def __init__(self, lens: CameraModel, counts: Counter[str]) -> None:
        (fx, _, cx), (_, fy, cy) = lens.k[:2].tolist()
        self._camera = Pinhole(lens.width, lens.height, fx, fy, cx, cy)
        self._counts = counts
        # The format has one angle for a box, so one that leans is stood upright.
        self.most_lean_deg = 0.0

    def text(
        self,
        boxes: Boxes,
        exposure_ns: int,
        rectified_from_world: Array,
        seen: Mapping[int, Box2D] | None,
    ) -> str:
        """A 3D box is where the LiDAR met it, and its 2D box where the camera did."""
        poses = rectified_from_world @ boxes.world_from_box
        at_exposure = rectified_from_world @ boxes.at(exposure_ns).world_from_box
        low, high = pixel_bounds(self._camera, corners(at_exposure, boxes.size_m / 2))
        last = (self._camera.width - 1, self._camera.height - 1)
        inside = np.hstack([low.clip(0, last), high.clip(0, last)])
        lines = []
        for i, object_id in enumerate(boxes.ids):
            extent = inside[i, 2:] - inside[i, :2]
            if extent.min() <= 0:
                self._counts["out_of_view"] += 1
            elif seen is not None and object_id not in seen:
                self._counts["hidden"] += 1
            else:
                self._counts[EXPORTED] += 1
                truncation = max(1 - extent.prod() / (high[i] - low[i]).prod(), 0)
                occlusion = _occlusion(seen[object_id]) if seen else _OCCLUSION_UNKNOWN
                head = f"{_TYPES.get(boxes.classes[i], 'Misc')} {truncation:.2f} {occlusion}"
                numbers = self._numbers(poses[i], boxes.size_m[i], inside[i])
                lines.append(" ".join([head, *(f"{number:.4f}" for number in numbers)]) + "\n")
        return "".join(lines)

    def _numbers(self, pose: Array, size_m: Array, window: Array) -> list[float]:
        length, width, height = size_m
        x, y, z = pose[:3, 3]
        rotation_y = math.atan2(-pose[2, 0], pose[0, 0])
        alpha = math.remainder(rotation_y - math.atan2(x, z), math.tau)
        lean_deg = math.degrees(math.acos(np.clip(-pose[1, 2], -1, 1)))
        self.most_lean_deg = max(self.most_lean_deg, lean_deg)
        return [alpha, *window, height, width, length, x, y + height / 2, z, rotation_y]


def _occlusion(box: Box2D) -> int:
    return 0 if box.visibility >= _FULLY_VISIBLE else 1 if box.visibility >= _PARTLY_OCCLUDED else 2
