"""Exports 2D boxes in Ultralytics' YOLO layout."""

from collections.abc import Callable, Sequence
from functools import partial

import yaml

from carla_sync.export.exporter import BagExport, ExportSummary
from carla_sync.export.images import CLASSES, ImageExporter, Job, LabelledImage
from carla_sync.files.output import write_new


class YoloExporter(ImageExporter):
    def finish(self) -> ExportSummary:
        # With no `path`, the folders are relative to this file, so the dataset can be moved.
        about = {"train": "images/train", "val": "images/val", "names": dict(enumerate(CLASSES))}
        write_new(self._folder / "data.yaml", yaml.safe_dump(about, sort_keys=False).encode())
        return ExportSummary(format="yolo", splits=dict(self._counts))

    def _labelling(
        self, _bag: BagExport, _cameras: Sequence[str], /
    ) -> Callable[[LabelledImage], list[Job]]:
        return lambda image: [partial(self._write_labels, image)]

    def _write_labels(self, image: LabelledImage) -> None:
        (height, width), lines = image.pixels.shape[:2], []
        for box in image.boxes:
            left, top, right, bottom = box.xyxy
            centre = (left + right) / 2 / width, (top + bottom) / 2 / height
            shares = *centre, (right - left) / width, (bottom - top) / height
            numbers = " ".join(f"{share:.6f}" for share in shares)
            lines.append(f"{CLASSES.index(box.class_name)} {numbers}\n")
        write_new(self._path("labels", image, "txt"), "".join(lines).encode())
