"""What every kind of calibration returns, and how that is written: a file and its overlays."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import cv2
import numpy as np
from pydantic import ConfigDict, Field, PlainSerializer, SkipValidation
from scipy.spatial.transform import Rotation

from carla_sync.alignment.drawing import draw_points
from carla_sync.calibration.held_out import Comparison
from carla_sync.calibration.uncertainty import ROTATION_LIMIT_DEG, Uncertainty, is_improvement
from carla_sync.dataset.extrinsics import publisher_arguments
from carla_sync.dataset.images import as_bgr
from carla_sync.errors import BadInputError, CarlaSyncError, Note
from carla_sync.files.config import yaml_text
from carla_sync.files.output import (
    new_file,
    new_folder,
    require_new_file,
    require_new_folder,
    write_new,
)
from carla_sync.files.text import file_names
from carla_sync.geometry.camera_model import InView
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.results import Result

CAMERA_FRAME = "the camera's optical frame"


def plain(values: Any, digits: int = 6) -> Any:
    """A number or an array, as YAML and JSON take it. What is not finite becomes None."""
    array = np.asarray(values, float)
    return np.where(np.isfinite(array), array.round(digits) + 0.0, np.array(None)).tolist()


def rounded(digits: int) -> PlainSerializer:
    """Marks a field of numbers that keeps its precision until it is written."""
    return PlainSerializer(lambda values: plain(values, digits))


class BeforeAfter(NamedTuple):
    """Two JPEG pictures of one view."""

    name: str
    before: bytes
    after: bytes

    @staticmethod
    def of(name: str, before_bgr: Array, after_bgr: Array) -> "BeforeAfter":
        before, after = (cv2.imencode(".jpg", bgr)[1].tobytes() for bgr in (before_bgr, after_bgr))
        return BeforeAfter(name, before, after)


class Baseline(Result):
    """The calibration that a result is compared with. Errors are in the kind's own unit."""

    source: str
    error: Annotated[float, rounded(6)]
    improved: bool
    # The result's held-out error on the same data.
    error_after: float = Field(exclude=True)

    @staticmethod
    def of(source: str, before: Array, after: Array, least_gain: float = 0.0) -> "Baseline":
        improved = is_improvement(before, after) and before.mean() - after.mean() > least_gain
        return Baseline(
            source=source, error=before.mean(), improved=bool(improved), error_after=after.mean()
        )


class Calibration(Result):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    # Comment lines that start the file.
    HEADING: ClassVar[str] = ""

    warnings: SkipValidation[list[Note]] = Field(exclude=True)
    overlays: list[BeforeAfter] = Field(exclude=True, repr=False)

    def document(self) -> dict[str, Any]:
        return super().document() | {"warnings": [note.sentence for note in self.warnings]}

    def file_text(self) -> str:
        return self.HEADING + yaml_text(self.document())


class ExtrinsicCalibration(Calibration):
    """Of a sensor against a LiDAR. In the file, `SENSOR` stands for the word sensor."""

    SENSOR: ClassVar[str] = "camera"
    # The frame that the transform leads to, in words and as tf knows it if the source does not say.
    AXES: ClassVar[str] = CAMERA_FRAME
    DEFAULT_FRAME: ClassVar[str] = "camera_optical"
    HEADING = """\
# camera_from_lidar takes a point in the LiDAR's frame to the camera's optical frame (x right,
# y down, z forward), in metres. tf needs the other direction, with the LiDAR as the parent:
#   ros2 run tf2_ros static_transform_publisher <the arguments below>
"""

    sensor_frame: str = Field(exclude=True)
    lidar_frame: str = Field(exclude=True)
    sensor_from_lidar: SkipValidation[Array] = Field(exclude=True)
    uncertainty: SkipValidation[Uncertainty] = Field(exclude=True)

    def document(self) -> dict[str, Any]:
        lidar_from_sensor = inverse(self.sensor_from_lidar)
        frames = self.lidar_frame or "lidar", self.sensor_frame or self.DEFAULT_FRAME
        return {
            f"{self.SENSOR}_frame": self.sensor_frame,
            "lidar_frame": self.lidar_frame,
            f"{self.SENSOR}_from_lidar": plain(self.sensor_from_lidar, 9),
            f"lidar_from_{self.SENSOR}": plain(lidar_from_sensor, 9),
            "standard_deviations": {
                "rotation_deg": plain(self.uncertainty.rotation_deg),
                "translation_m": plain(self.uncertainty.translation_m),
            },
            "static_transform_publisher": publisher_arguments(lidar_from_sensor, *frames),
            "undetermined": [
                {"kind": kind, "axis": plain(axis, 3), "deviation": plain(deviation)}
                for kind, axis, deviation in self.uncertainty.undetermined
            ],
            **super().document(),
        }


class TimedCalibration(ExtrinsicCalibration):
    # Added to the sensor's stamps, it puts them on the LiDAR's clock. None if undetermined.
    time_offset_s: Annotated[float | None, rounded(6)]
    time_offset_deviation_s: float | None = Field(exclude=True)

    def document(self) -> dict[str, Any]:
        document = super().document()
        document["standard_deviations"]["time_offset_s"] = plain(self.time_offset_deviation_s)
        return document


def overlays_folder(path: Path) -> Path:
    return path.parent / f"{path.stem}_overlays"


def require_new_output(path: Path) -> None:
    """Call before the work starts."""
    require_new_file(path)
    require_new_folder(overlays_folder(path))


def write_calibration(path: Path, calibration: Calibration) -> None:
    """The file comes last, so that it is there only if everything is."""
    names = file_names(overlay.name for overlay in calibration.overlays)
    with new_folder(overlays_folder(path)) as draft:
        for name, overlay in zip(names, calibration.overlays, strict=True):
            write_new(draft / f"{name}_before.jpg", overlay.before)
            write_new(draft / f"{name}_after.jpg", overlay.after)
    new_file(path, calibration.file_text().encode())


def cloud_picture(image: Array, seen: InView, depth_gain: float = 1.0) -> Array:
    """The colours span a street, and `depth_gain` spreads them over a smaller scene."""
    canvas = as_bgr(image)
    draw_points(canvas, seen._replace(depth_m=seen.depth_m * depth_gain))
    return canvas


def undetermined_notes(uncertainty: Uncertainty, axes: str, fix: str) -> list[Note]:
    """The caller says why a whole part is unknown."""
    return [
        Note(
            "undetermined",
            f"The data leaves {weak.describe(axes)} undetermined, so do not rely on it; {fix}.",
        )
        for weak in uncertainty.undetermined
        if weak.kind not in uncertainty.unknown
    ]


def start_name(initial: Path | None) -> str:
    return str(initial or "the recorded transform")


# The earlier forms, until every kind returns a Calibration.
WITHIN_CHANCE = ", a gap that chance could give"


class Overlay(NamedTuple):
    """Two BGR pictures of one view."""

    name: str
    before: Array
    after: Array


class Report(NamedTuple):
    """What a command prints. With `--json` it prints the content of its file instead."""

    lines: list[str]
    warnings: list[str]


class Output:
    """A result file, and beside it a folder of overlays. Make it before the work starts: it
    refuses a path that is taken."""

    def __init__(self, path: Path) -> None:
        if path.exists() or path.is_symlink():
            raise BadInputError(
                f"{path} already exists and is never overwritten; choose a new path."
            )
        self.path = path
        self.overlays = path.parent / f"{path.stem}_overlays"
        require_new_folder(self.overlays)

    def write(self, text: str, overlays: Iterable[Overlay]) -> None:
        """The file comes last, so that it is there only if everything is."""
        names: list[str] = []
        try:
            self.overlays.mkdir(parents=True, exist_ok=True)
            for name, before, after in overlays:
                names.append(name)
                for when, picture in (("before", before), ("after", after)):
                    path = self.overlays / f"{file_names(names)[-1]}_{when}.jpg"
                    path.write_bytes(cv2.imencode(".jpg", picture)[1].tobytes())
            with self.path.open("x", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise CarlaSyncError(
                f"Cannot write {error.filename or self.path}: {error.strerror}; choose a new path."
            ) from None


def deviation_entries(uncertainty: Uncertainty) -> dict[str, Any]:
    """About and along the axes of the frame that the transform leads to."""
    return {
        "rotation_deg": plain(uncertainty.rotation_deg),
        "translation_m": plain(uncertainty.translation_m),
    }


def undetermined_entries(uncertainty: Uncertainty) -> list[dict[str, Any]]:
    return [
        {"kind": weak.kind, "axis": plain(weak.axis, 3), "deviation": plain(weak.deviation)}
        for weak in uncertainty.undetermined
    ]


def undetermined_warnings(uncertainty: Uncertainty, frame: str, fix: str) -> list[str]:
    """The caller says why a whole part is unknown."""
    return [
        f"The data leaves {weak.describe(frame)} undetermined, so do not rely on it; {fix}."
        for weak in uncertainty.undetermined
        if weak.kind not in uncertainty.unknown
    ]


def transform_lines(a_from_b: Array, uncertainty: Uncertainty, a: str, b: str) -> Iterator[str]:
    """The position is that of `a_from_b`, so that its axes are those of the deviations."""

    def spread(deviation: float, limit: float) -> str:
        return f"+/- {deviation:.4f}" if deviation <= limit else "(undetermined)"

    shifts = (spread(d, uncertainty.translation_limit_m) for d in uncertainty.translation_m)
    place = zip("xyz", a_from_b[:3, 3], shifts, strict=True)
    yield f"{b} in {a}, m: " + ", ".join(f"{axis} {m:.4f} {shift}" for axis, m, shift in place)
    quaternion = Rotation.from_matrix(a_from_b[:3, :3]).as_quat()
    yield "Rotation, quaternion x y z w: " + " ".join(f"{part:.5f}" for part in quaternion)
    turns = (spread(d, ROTATION_LIMIT_DEG) for d in uncertainty.rotation_deg)
    yield "  degrees: " + ", ".join(f"about {x} {t}" for x, t in zip("xyz", turns, strict=True))


def comparison_entries(comparison: Comparison, start: str) -> dict[str, Any]:
    return {"source": start, "error": plain(comparison.before), "improved": comparison.improved}


def verdict(comparison: Comparison, start: str, unit: str, scale: float = 1.0) -> str:
    """`scale` turns the errors into `unit`."""
    before, after = (f"{error * scale:.2f} {unit}" for error in comparison[:2])
    if comparison.improved:
        return f"This improves on {start}: the error falls from {before} to {after}."
    doubt = WITHIN_CHANCE if comparison.after < comparison.before else ""
    return f"This is no better than {start} ({after} against {before}{doubt}); keep that."
