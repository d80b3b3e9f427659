"""Exports each camera's images once, with their boxes, for the 2D formats COCO and YOLO."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.dataset.catalogue import Role, find_stream
from carla_sync.dataset.formats.png import encode_png
from carla_sync.dataset.sources.frames import Capture
from carla_sync.dataset.split import SIDES, Side
from carla_sync.errors import BadInputError, Option
from carla_sync.export.exporter import BagExport
from carla_sync.files.output import write_new
from carla_sync.geometry.transforms import Array
from carla_sync.messages.boxes import Box2D
from carla_sync.messages.kinds import Kind
from carla_sync.rig.labels import BOX_CLASSES
from carla_sync.runtime import in_order

CLASSES = tuple(BOX_CLASSES.values())

Job = Callable[[], None]


class LabelledImage(NamedTuple):
    """Holds one image to export, with its boxes and whether it is for training."""

    # This is the name of its files, without the extension.
    name: str
    side: Side
    capture: Capture
    pixels: Array
    boxes: list[Box2D]


class BoxFilter(NamedTuple):
    """Leaves out the labels of objects that are too hidden or too small to learn from."""

    min_visibility: float = 0.0
    # This limit applies to the box's shorter side.
    min_box_px: int = 0

    def reason_against(self, box: Box2D) -> str | None:
        """Returns the reason to leave a box out, or None to keep it."""
        left, top, right, bottom = map(round, box.xyxy)
        if box.class_name not in CLASSES:
            return "no_category"
        if box.visibility < self.min_visibility:
            return "below_min_visibility"
        return "below_min_box_px" if min(right - left, bottom - top) < self.min_box_px else None


class ImageExporter(ABC):
    """Writes the images of a 2D dataset, and leaves the labels to a subclass. Images keep any
    distortion, because their boxes are in the recorded pixels."""

    def __init__(self, folder: Path, cameras: Sequence[str], box_filter: BoxFilter) -> None:
        self._folder, self._wanted, self._filter = folder, cameras, box_filter
        self._counts = Counter[str](dict.fromkeys(SIDES, 0))
        for side in SIDES:
            (folder / "images" / side).mkdir(parents=True)

    def add(self, bag: BagExport) -> int:
        before = self._counts.total()
        for _ in in_order(self._jobs(bag)):
            pass
        return self._counts.total() - before

    @abstractmethod
    def _labelling(
        self, bag: BagExport, cameras: Sequence[str], /
    ) -> Callable[[LabelledImage], list[Job]]:
        """Returns a function that takes an image and returns the jobs that write its labels."""

    def _jobs(self, bag: BagExport) -> Iterator[Job]:
        cameras = self._cameras(bag)
        bag.frames.use_only(cameras, each_alone=True)
        label, sides = self._labelling(bag, cameras), bag.frame_sides()
        is_nearest = {camera: bag.is_nearest(camera) for camera in cameras}
        for index in bag.frame_indices():
            for camera in (camera for camera in cameras if is_nearest[camera][index]):
                number, side = bag.frames.messages(index)[camera], sides[index]
                if side is None:
                    bag.leave_out({camera: number}, "split_gap")
                    # A format may take other images of the frame with it.
                    for stream, other in bag.frames.messages(index).items():
                        if bag.frames.streams[stream].role is not Role.COLOUR:
                            bag.frames.timelines[stream].ledger.leave_out(other, "split_gap")
                    continue
                with bag.leaving_out_failures({camera: number}, f"Frame {index}"):
                    yield from self._add_image(bag, camera, number, side, label)

    def _add_image(
        self,
        bag: BagExport,
        camera: str,
        number: int,
        side: Side,
        label: Callable[[LabelledImage], list[Job]],
    ) -> list[Job]:
        capture = bag.frames.capture(camera, number)
        if (seen := bag.truth.seen_in(capture)) is None:
            bag.leave_out({camera: number}, "no_boxes", f"Some images of {camera} have no boxes.")
            return []
        reasons = {box.id: self._filter.reason_against(box) for box in seen.values()}
        boxes = [box for box in seen.values() if not reasons[box.id]]
        name = f"{self._counts.total():06d}_{camera}"
        image = LabelledImage(name, side, capture, capture.load(), boxes)
        jobs: list[Job] = [*label(image), partial(self._write_image, image)]
        bag.keep({camera: number})
        bag.boxes_kept += len(boxes)
        bag.boxes_left_out.update(filter(None, reasons.values()))
        self._counts[side] += 1
        return jobs

    def _write_image(self, image: LabelledImage) -> None:
        write_new(self._path("images", image, "png"), encode_png(as_bgr(image.pixels)))

    def _path(self, place: str, image: LabelledImage, suffix: str) -> Path:
        return self._folder / place / image.side / f"{image.name}.{suffix}"

    def _cameras(self, bag: BagExport) -> list[str]:
        """Returns the cameras that have 2D boxes. The others are left out, since training would
        take the objects in their images for background."""
        streams = bag.frames.streams.values()
        named = [find_stream(streams, wanted, Kind.IMAGE) for wanted in self._wanted]
        cameras = named or [stream for stream in streams if stream.role is Role.COLOUR]
        usable = list(dict.fromkeys(s.name for s in cameras if bag.truth.has_boxes_in(s)))
        lacking = ", ".join(s.name for s in cameras if s.name not in usable)
        bag.notes += bag.truth.notes
        if not usable or (named and lacking):
            raise BadInputError(
                f"The bag has no ground-truth 2D boxes for {lacking or 'a colour camera'}; record "
                "an RGB camera with `boxes: all`, or unpack the bag for its images alone. A bag "
                "from carla-ros-bridge needs its objects topic, and a depth camera with the same "
                "view.",
                *([Option("cameras")] if named else []),
            )
        if lacking:
            bag.note("no-boxes", f"Left out for lack of 2D boxes: {lacking}.")
        return usable
