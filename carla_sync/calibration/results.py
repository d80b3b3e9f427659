"""Defines the results that all kinds of calibration share, and writes their files and pictures."""

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import cv2
import numpy as np
from pydantic import ConfigDict, Field, PlainSerializer, SkipValidation
from scipy.spatial.transform import Rotation

from carla_sync.alignment.drawing import draw_depth_legend, draw_points
from carla_sync.calibration.uncertainty import Estimate, Uncertainty, change_between, is_improvement
from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.formats.extrinsics import (
    LIKE_TF,
    REWRITTEN,
    publisher_arguments,
    transform_from_lidar,
)
from carla_sync.dataset.formats.other_calibrators import read_content
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError, Note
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
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.results import Result

CAMERA_FRAME = "the camera's optical frame"


def plain(values: Any, digits: int = 6) -> Any:
    """Rounds a number or an array to plain Python values for YAML and JSON. Values that are not
    finite become None."""
    array = np.asarray(values, float)
    return np.where(np.isfinite(array), array.round(digits) + 0.0, np.array(None)).tolist()


def rounded(digits: int) -> PlainSerializer:
    """Returns a pydantic serialiser that rounds a field to `digits` decimals when it is written.
    The value in memory keeps its precision."""
    return PlainSerializer(lambda values: plain(values, digits))


Rounded = Annotated[float, rounded(6)]


class BeforeAfter(NamedTuple):
    """Holds two JPEG pictures of one view, before and after calibration."""

    name: str
    before: bytes
    after: bytes

    @staticmethod
    def of(name: str, before_bgr: Array, after_bgr: Array) -> "BeforeAfter":
        before, after = (cv2.imencode(".jpg", bgr)[1].tobytes() for bgr in (before_bgr, after_bgr))
        return BeforeAfter(name, before, after)


class Baseline(Result):
    """Describes the earlier calibration that a result is compared with. Its errors are in the unit
    of that kind of calibration."""

    source: str
    error: Rounded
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
    """Holds what every calibration has: its warnings and its before-and-after pictures."""

    model_config = ConfigDict(arbitrary_types_allowed=True)
    # Comment lines that start the file.
    HEADING: ClassVar[str] = ""

    warnings: SkipValidation[list[Note]] = Field(default=[], exclude=True)
    overlays: list[BeforeAfter] = Field(default=[], exclude=True, repr=False)

    def document(self) -> dict[str, Any]:
        return super().document() | {"warnings": [note.sentence for note in self.warnings]}

    def file_text(self) -> str:
        return self.HEADING + yaml_text(self.document())


class ExtrinsicCalibration(Calibration):
    """Holds the calibrated transform between a sensor and a LiDAR, with its uncertainty. The keys
    of its file are named with the words in `SENSOR` and `OTHER`."""

    SENSOR: ClassVar[str] = "camera"
    # The word for the sensor that the transform leads from, which is a LiDAR in all but one kind.
    OTHER: ClassVar[str] = "lidar"
    # The frame that the transform leads to, in words and as tf knows it if the source does not say.
    AXES: ClassVar[str] = CAMERA_FRAME
    DEFAULT_FRAME: ClassVar[str] = "camera_optical"
    # Whether tf has the sensor's frame above the LiDAR's.
    IS_PARENT: ClassVar[bool] = False
    HEADING = """\
# camera_from_lidar takes a point in the LiDAR's frame to the camera's optical frame (x right,
# y down, z forward), in metres. tf needs the other direction, with the LiDAR as the parent:
#   ros2 run tf2_ros static_transform_publisher <the arguments below>
"""

    sensor_frame: str = Field(exclude=True)
    lidar_frame: str = Field(exclude=True)
    sensor_from_lidar: SkipValidation[Array] = Field(exclude=True)
    uncertainty: SkipValidation[Uncertainty] = Field(exclude=True)
    # Set if the result is not simply the fit, for a rig that weighs it against others.
    fit: SkipValidation[Estimate | None] = Field(default=None, exclude=True)
    # Set where the file would mean something else without it.
    is_like_tf: bool = Field(default=False, exclude=True)

    @classmethod
    def read_start(cls, path: Path | None) -> Array | None:
        if path is None:
            return None
        content, key = read_content(path), f"{cls.SENSOR}_from_{cls.OTHER}"
        if key not in content:
            raise BadInputError(f"{path} has no {key}; give it as four rows of four numbers.")
        return transform_from_lidar(path, content, cls.SENSOR, cls.OTHER)

    def link(self) -> tuple[Array, str, str]:
        """Returns the result as tf holds it: parent_from_child, the parent frame and the child
        frame."""
        lidar, sensor = self.lidar_frame or self.OTHER, self.sensor_frame or self.DEFAULT_FRAME
        if self.IS_PARENT:
            return self.sensor_from_lidar, sensor, lidar
        return inverse(self.sensor_from_lidar), lidar, sensor

    def estimate(self) -> Estimate:
        covariance = np.pad(self.uncertainty.covariance, (0, 1))
        return self.fit or Estimate(self.sensor_from_lidar, covariance)

    def set_improved(self, improved: bool) -> None:
        """Records whether the result improves on the initial transform. It does nothing for a
        result that has no `start` to compare with."""
        if isinstance(start := getattr(self, "start", None), Baseline):
            start.improved = improved

    def keep(self, start: Array) -> None:
        """Replaces the fit with the initial transform, for a fit that is no proven improvement. The
        difference between the two is added to the uncertainty."""
        self.fit = self.estimate()
        self.uncertainty = self.uncertainty.off_by(change_between(start, self.sensor_from_lidar))
        self.sensor_from_lidar = start

    def document(self) -> dict[str, Any]:
        return {
            f"{self.SENSOR}_frame": self.sensor_frame,
            f"{self.OTHER}_frame": self.lidar_frame,
            f"{self.SENSOR}_from_{self.OTHER}": plain(self.sensor_from_lidar, 9),
            f"{self.OTHER}_from_{self.SENSOR}": plain(inverse(self.sensor_from_lidar), 9),
            **({LIKE_TF: True} if self.is_like_tf else {}),
            "standard_deviations": {
                "rotation_deg": plain(self.uncertainty.rotation_deg),
                "translation_m": plain(self.uncertainty.translation_m),
            },
            "static_transform_publisher": publisher_arguments(*self.link()),
            "undetermined": [
                {"kind": kind, "axis": plain(axis, 3), "deviation": plain(deviation)}
                for kind, axis, deviation in self.uncertainty.undetermined
            ],
            **super().document(),
        }


class TimedCalibration(ExtrinsicCalibration):
    """Holds a calibrated transform together with the time offset between the two sensors."""

    # Added to the sensor's stamps, it puts them on the LiDAR's clock. None if undetermined.
    time_offset_s: Annotated[float | None, rounded(6)]
    time_offset_deviation_s: float | None = Field(exclude=True)
    # What `rewrite` had already added to the sensor's stamps, against the LiDAR's.
    rewritten_ns: int = Field(default=0, exclude=True)

    def document(self) -> dict[str, Any]:
        document = super().document()
        document["standard_deviations"]["time_offset_s"] = plain(self.time_offset_deviation_s)
        return document | ({REWRITTEN: self.rewritten_ns / 1e9} if self.rewritten_ns else {})


def overlays_folder(path: Path) -> Path:
    return path.parent / f"{path.stem}_overlays"


def require_new_output(path: Path) -> None:
    """Raises if the file or its folder of pictures exists. Call it before the work starts."""
    require_new_file(path)
    require_new_folder(overlays_folder(path))


def write_calibration(path: Path, calibration: Calibration) -> None:
    """Writes the pictures and then the file, so that the file exists only if everything does."""
    require_new_file(path)
    names = file_names(overlay.name for overlay in calibration.overlays)
    with new_folder(overlays_folder(path)) as draft:
        for name, overlay in zip(names, calibration.overlays, strict=True):
            write_new(draft / f"{name}_before.jpg", overlay.before)
            write_new(draft / f"{name}_after.jpg", overlay.after)
    new_file(path, calibration.file_text().encode())


def cloud_picture(image: Array, seen: InView, depth_gain: float = 1.0) -> Array:
    """Draws points on a copy of an image, coloured by depth. The colour scale reaches 60 m. For a
    smaller scene, `depth_gain` multiplies the depths."""
    canvas = as_bgr(image)
    draw_points(canvas, seen._replace(depth_m=seen.depth_m * depth_gain))
    if depth_gain == 1:
        draw_depth_legend(canvas)
    return canvas


def undetermined_notes(uncertainty: Uncertainty, axes: str, fix: str) -> list[Note]:
    """Returns a warning that names the directions which the data leaves undetermined, if any. A
    rotation or translation that is wholly unknown is left for the caller to explain."""
    weak = []
    for kind, word in (("rotation", "about"), ("translation", "along")):
        found = [one.axis.round(2) + 0.0 for one in uncertainty.undetermined if one.kind == kind]
        if found and kind not in uncertainty.unknown:
            named = " and ".join("({:.2f}, {:.2f}, {:.2f})".format(*axis) for axis in found)
            weak.append(f"the {kind} {word} {'every axis' if len(found) == 3 else named}")
    cause = f"The data leaves {' and '.join(weak)} in {axes} undetermined"
    return [Note("undetermined", f"{cause}, so do not rely on that part; {fix}.")] if weak else []


def recorded_transform(tree: TransformBuffer, sensor: Stream, lidar: Stream) -> Array | None:
    """Returns sensor_from_lidar as tf has it, or None. Two sensors with one frame id also give
    None, as that says nothing of where they are."""
    frames = sensor.frame_id, lidar.frame_id
    if frames[0] != frames[1] and tree.connects(*frames):
        with suppress(NoPose):  # a joint that moves has no one transform
            return tree.mount(*frames, 0)
    return None


def roll_pitch_yaw(pose: Array) -> Array:
    """Returns a pose's roll, pitch and yaw in radians, about the fixed axes as in URDF."""
    with warnings.catch_warnings():
        # At a pitch of 90 degrees the angles are not unique, but still right.
        warnings.filterwarnings("ignore", "Gimbal lock")
        return np.asarray(Rotation.from_matrix(pose[:3, :3]).as_euler("xyz"))


def start_name(initial: Path | None) -> str:
    return str(initial or "the recorded transform")
