"""A camera's intrinsics: from its CameraInfo topic, and as a ROS camera_info file."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from carla_sync.bags.bag import Bag
from carla_sync.errors import BadInputError
from carla_sync.files.config import read_document, yaml_text
from carla_sync.geometry.transforms import Array
from carla_sync.messages.cdr import DecodeError, frame_name
from carla_sync.messages.kinds import Kind
from carla_sync.messages.topics import camera_info_beside, uncompressed

# Other tools' names for the coefficients. Ignoring one would pass the lens off as a pinhole.
_DISTORTION = re.compile(r"d|dist(?!ance|ortion_model).*", re.IGNORECASE)
_LAYOUT = (
    "write it in the layout of a ROS camera_info file: image_width, image_height, camera_matrix "
    "(K, nine numbers row by row), distortion_model (plumb_bob, or equidistant for a fisheye) and "
    "distortion_coefficients (D)"
)


@dataclass(frozen=True, eq=False)
class Intrinsics:
    """CameraInfo's K (3 x 3), D, R (3 x 3) and P (3 x 4)."""

    width: int
    height: int
    k: Array
    distortion_model: str
    d: Array
    r: Array
    p: Array

    def document(self, camera_name: str) -> dict[str, Any]:
        return {
            "image_width": self.width,
            "image_height": self.height,
            "camera_name": camera_name,
            "camera_matrix": _matrix_entry(self.k),
            "distortion_model": self.distortion_model,
            "distortion_coefficients": _matrix_entry(self.d.reshape(1, -1)),
            "rectification_matrix": _matrix_entry(self.r),
            "projection_matrix": _matrix_entry(self.p),
        }

    def as_yaml(self, camera_name: str) -> str:
        return yaml_text(self.document(camera_name))


def read_intrinsics(path: Path) -> Intrinsics:
    """Only the image size and the camera matrix are required."""
    content = read_document(path).content
    key = "camera_matrix"
    if isinstance(content, dict) and key not in content and {"K", "k"} & content.keys():
        raise BadInputError(f"{path} names its matrix K, and has no camera_matrix; {_LAYOUT}.")
    try:
        k = _numbers(content[key]).reshape(3, 3)
        defaults = {
            "distortion_coefficients": np.zeros(5),
            "rectification_matrix": np.eye(3),
            "projection_matrix": np.column_stack([k, np.zeros(3)]),
        }
        found = []
        for key, default in defaults.items():
            shape = default.shape if default.ndim == 2 else -1
            found.append(_numbers(content[key]).reshape(shape) if key in content else default)
        key = "image_width and image_height"
        width, height = int(content["image_width"]), int(content["image_height"])
    except (KeyError, TypeError, ValueError, OverflowError):
        raise BadInputError(f"{path} has no valid {key}; {_LAYOUT}.") from None
    if k.any() and not np.allclose(k[2], (0, 0, 1)):
        raise BadInputError(
            f"In {path}, the last row of camera_matrix is not 0, 0, 1; write the matrix row by row."
        )
    strays = [key for key in content if _DISTORTION.fullmatch(key)]
    if strays and "distortion_coefficients" not in content:
        raise BadInputError(f"In {path}, {strays[0]} is not read; name it distortion_coefficients.")
    return Intrinsics(width, height, k, str(content.get("distortion_model", "plumb_bob")), *found)


def intrinsics_in_bag(bag: Bag, image_topic: str, frame_id: str) -> Intrinsics | None:
    """From the camera_info beside the image topic, or else the only one in the same frame."""
    base = uncompressed(image_topic)
    beside = camera_info_beside(base) if "/" in base else "camera_info"
    infos = {
        topic.name: _first_calibrated(bag, topic.name) for topic in bag.of_kind(Kind.INTRINSICS)
    }
    in_frame = [
        info
        for info in infos.values()
        if info and frame_id and frame_name(info.header.frame_id) == frame_id
    ]
    only = in_frame[0] if len(in_frame) == 1 else None
    info = infos.get(f"{base}/camera_info", infos.get(beside, only))
    if info is None:
        return None
    k, r, p = (np.array(values).reshape(3, -1) for values in (info.k, info.r, info.p))
    return Intrinsics(info.width, info.height, k, info.distortion_model, np.array(info.d), r, p)


def _first_calibrated(bag: Bag, topic: str) -> Any:
    """A camera that was never calibrated sends zeros, and some do so while starting."""
    for number in (0, len(bag.topics[topic]) - 1):
        with suppress(DecodeError):
            if (info := bag.read(topic, number).message()).k[0]:
                return info
    return None


def _matrix_entry(matrix: Array) -> dict[str, Any]:
    return {"rows": matrix.shape[0], "cols": matrix.shape[1], "data": matrix.ravel().tolist()}


def _numbers(entry: Any) -> Array:
    numbers = np.array(entry["data"] if isinstance(entry, dict) else entry, float)
    if not np.isfinite(numbers).all():
        raise ValueError("not finite")
    return numbers
