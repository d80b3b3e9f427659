"""Exports COCO instance annotations, with class and depth images beside them."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from carla_sync.dataset.cameras.model import share_a_view
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.class_labels import ClassLabels, class_names_of
from carla_sync.dataset.formats.png import encode_png
from carla_sync.dataset.split import SIDES
from carla_sync.errors import BadInputError, Note
from carla_sync.export.exporter import BagExport, ExportSummary
from carla_sync.export.images import CLASSES, BoxFilter, ImageExporter, Job, LabelledImage
from carla_sync.files.output import write_new
from carla_sync.geometry.transforms import Array
from carla_sync.messages.boxes import Box2D
from carla_sync.rig.labels import FIRST_SCENERY_ID

_FOLDER_BY_ROLE = {Role.INSTANCES: "instance", Role.LABELS: "semantic", Role.DEPTH: "depth"}
# Depth is stored at the same scale as in KITTI's depth maps.
_DEPTH_STEPS_PER_M = 256
_LEAST_IOU = 0.7


class CocoExporter(ImageExporter):
    def __init__(self, folder: Path, cameras: Sequence[str], box_filter: BoxFilter) -> None:
        super().__init__(folder, cameras, box_filter)
        # Records are kept as JSON text for each split, which takes a tenth of the memory.
        self._images: dict[str, list[str]] = {side: [] for side in SIDES}
        self._annotations: dict[str, list[str]] = {side: [] for side in SIDES}
        self._labels: dict[int, str] = {}

    def finish(self) -> ExportSummary:
        categories = [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)]
        for side in SIDES:
            parts = {
                "licenses": [],
                "categories": map(json.dumps, categories),
                "images": self._images[side],
                "annotations": self._annotations[side],
            }
            lists = (
                "".join([f'"{key}": [\n', ",\n".join(rows), "]"]) for key, rows in parts.items()
            )
            text = ",\n".join(['{"info": {}', *lists]) + "}\n"
            write_new(self._folder / "annotations" / f"instances_{side}.json", text.encode())
        if self._labels:
            write_new(self._folder / "semantic/classes.json", json.dumps(self._labels).encode())
        return ExportSummary(format="coco", splits=dict(self._counts))

    def _labelling(
        self, bag: BagExport, cameras: Sequence[str], /
    ) -> Callable[[LabelledImage], list[Job]]:
        label_cameras = {
            camera: _label_cameras_of(bag, bag.frames.streams[camera]) for camera in cameras
        }
        if bare := [name for name, found in label_cameras.items() if Role.INSTANCES not in found]:
            sentence = (
                f"The masks of {', '.join(bare)} are only filled bounding boxes; true masks need "
                "an instance segmentation camera with the same view."
            )
            bag.note("no-masks", sentence)
        self._classes = ClassLabels(bag.frames.sidecar)
        semantic = [found[Role.LABELS] for found in label_cameras.values() if Role.LABELS in found]
        if names := semantic and class_names_of(bag.frames, bag.frames.streams[semantic[0]]):
            if self._labels not in ({}, names):
                raise BadInputError(
                    "This bag's class ids differ from those of the earlier bags; export it "
                    "separately."
                )
            self._labels = names
        return lambda image: self._label(bag, image, label_cameras[image.capture.stream.name])

    def _label(
        self, bag: BagExport, image: LabelledImage, label_cameras: Mapping[Role, str]
    ) -> list[Job]:
        beside = {}
        for role, stream in label_cameras.items():
            same = np.flatnonzero(bag.frames.timelines[stream].stamps_ns == image.capture.stamp_ns)
            if len(same):
                beside[role] = bag.frames.capture(stream, int(same[0])).load()
                bag.keep({stream: int(same[0])})
            else:
                sentence = (
                    f"{stream} has no image at the timestamps of some colour images; record both "
                    "cameras at the same rate."
                )
                bag.problems.setdefault((stream, "other-instant"), Note("other-instant", sentence))
        number, (height, width) = self._counts.total() + 1, image.pixels.shape[:2]
        record = {
            "id": number,
            "file_name": f"{image.name}.png",
            "width": width,
            "height": height,
            "bag": bag.summary.bag,
            "camera": image.capture.stream.name,
            "stamp_ns": image.capture.stamp_ns,
        }
        self._images[image.side].append(json.dumps(record))
        if Role.LABELS in beside:
            beside[Role.LABELS] = self._classes.of_image(beside[Role.LABELS])
        instances = beside.pop(Role.INSTANCES, None)
        for box in image.boxes:
            own = {"id": sum(map(len, self._annotations.values())) + 1, "image_id": number}
            self._annotations[image.side].append(
                json.dumps(own | _annotation(box, instances, (height, width)))
            )
        return [partial(self._write_beside, image, *pair) for pair in beside.items()]

    def _write_beside(self, image: LabelledImage, role: Role, pixels: Array) -> None:
        if role is Role.DEPTH:
            metres = pixels if pixels.dtype.kind == "f" else pixels / 1000  # by REP 118
            steps = np.rint(metres * _DEPTH_STEPS_PER_M)
            pixels = np.where((steps > 0) & (steps < 1 << 16), steps, 0).astype(np.uint16)
        write_new(self._path(_FOLDER_BY_ROLE[role], image, "png"), encode_png(pixels))


def _label_cameras_of(bag: BagExport, camera: Stream) -> dict[Role, str]:
    """Finds the instance, semantic and depth cameras that share this camera's view."""
    tree = bag.frames.transform_buffer(camera.frame_id)
    return {
        other.role: other.name
        for other in bag.frames.streams.values()
        if other.role in _FOLDER_BY_ROLE and share_a_view(camera, other, tree, bag.middle_ns)
    }


def _annotation(box: Box2D, instances: Array | None, size: tuple[int, int]) -> dict[str, Any]:
    left, top, right, bottom = map(round, box.xyxy)
    record: dict[str, Any] = {
        "category_id": CLASSES.index(box.class_name) + 1,
        "bbox": [left, top, right - left, bottom - top],
        "area": (right - left) * (bottom - top),
        "iscrowd": 0,
        "object_id": box.id,
        "visibility": round(box.visibility, 4),
    }
    mask = (
        None if instances is None else instance_mask(instances, box.id, (left, top, right, bottom))
    )
    if mask is None:
        # pycocotools needs a mask in every annotation. Among true masks, this one is marked as a
        # region that neither training nor evaluation counts.
        mask = np.ones((bottom - top, right - left), bool)
        record |= {"iscrowd": int(instances is not None), "mask_is_box": True}
    record["area"] = int(mask.sum())
    record["segmentation"] = run_lengths(mask, top, left, size)
    return record


def instance_mask(instances: Array, object_id: int, edges: Sequence[int]) -> Array | None:
    """Returns an object's mask, cropped to its box, or None if it cannot be found. In older
    recordings the image's ids can differ from the boxes', so it then uses the instance whose
    bounding box overlaps this one best."""
    left, top, right, bottom = edges
    window = instances[top:bottom, left:right]
    if (own := window == object_id).any():
        return own
    drawn = _without_tags(instances)
    best, best_iou = None, _LEAST_IOU
    for number in set(np.unique(_without_tags(window))) - {0}:
        x, y, width, height = cv2.boundingRect((drawn == number).view(np.uint8))
        shared = (min(right, x + width) - max(left, x)) * (min(bottom, y + height) - max(top, y))
        if (iou := shared / (window.size + width * height - shared)) > best_iou:
            best, best_iou = drawn[top:bottom, left:right] == number, iou
    return best


def _without_tags(instances: Array) -> Array:
    """Returns an instance image with only the instances that match no ground-truth box, and 0
    elsewhere. Their class tag is stripped from the id, so that a rider and the bicycle become one
    instance."""
    return np.where(instances >= FIRST_SCENERY_ID, instances & 0xFFFF, 0)


def run_lengths(mask: Array, top: int, left: int, size: Sequence[int]) -> dict[str, Any]:
    """Encodes a mask at (top, left) of an image as COCO's compressed, column-major RLE."""
    height, width = size
    columns = np.zeros((mask.shape[1], height), bool)
    columns[:, top : top + len(mask)] = mask.T
    edges = np.flatnonzero(np.diff(columns.ravel(), prepend=False, append=False)) + left * height
    runs = np.diff(edges[edges < height * width], prepend=0, append=height * width)
    # From the fourth on, a run counts from the last of its own colour.
    runs[3:] = runs[3:] - runs[1:-2]
    letters = []
    for value in runs.tolist():
        more = True
        while more:  # five bits at a time, with the sign in the last group's top bit
            group, value = value & 31, value >> 5
            more = value != (-1 if group & 16 else 0)
            letters.append(chr(48 + group + 32 * more))
    return {"size": [height, width], "counts": "".join(letters)}
