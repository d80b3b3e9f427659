"""The extrinsics file: where a camera's optical frame is, seen from a LiDAR."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from carla_sync.datasets.yaml_text import yaml_text
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array, inverse, quaternion_xyzw, rigid
from carla_sync.messages.decoding.payload import frame_name
from carla_sync.rig.documents import read_document

# A matrix copied with three decimals is still a rotation.
_ROUNDING = 5e-3
_HEADING = """\
# camera_from_lidar takes a point in the LiDAR's frame to the camera's optical frame (x right,
# y down, z forward), in metres. tf needs the other direction, with the LiDAR as the parent:
#   ros2 run tf2_ros static_transform_publisher <the arguments below>
"""


@dataclass(frozen=True, eq=False)
class Extrinsics:
    camera_from_lidar: Array
    # Empty if unknown.
    camera_frame: str = ""
    lidar_frame: str = ""

    def as_yaml(
        self,
        standard_deviations: Mapping[str, Any] | None = None,
        extra: Mapping[str, Any] | None = None,
    ) -> str:
        """Both mappings hold plain Python values. The keys of `extra` end the file."""
        lidar_from_camera = inverse(self.camera_from_lidar)
        document = {
            "camera_frame": self.camera_frame,
            "lidar_frame": self.lidar_frame,
            "camera_from_lidar": (self.camera_from_lidar.round(9) + 0.0).tolist(),
            "lidar_from_camera": (lidar_from_camera.round(9) + 0.0).tolist(),
            "standard_deviations": standard_deviations and dict(standard_deviations),
            "static_transform_publisher": publisher_arguments(
                lidar_from_camera,
                self.lidar_frame or "lidar",
                self.camera_frame or "camera_optical",
            ),
            **(extra or {}),
        }
        return _HEADING + yaml_text(document)


def publisher_arguments(parent_from_child: Array, parent: str, child: str) -> str:
    """For tf2_ros's static_transform_publisher, as typed in a shell."""
    numbers = (*parent_from_child[:3, 3], *quaternion_xyzw(parent_from_child))
    names = ("x", "y", "z", "qx", "qy", "qz", "qw")
    pose = " ".join(f"--{name} {value:.9f}" for name, value in zip(names, numbers, strict=True))
    return f"{pose} --frame-id {shlex.quote(parent)} --child-frame-id {shlex.quote(child)}"


def read_extrinsics(path: Path) -> Extrinsics:
    """Only `camera_from_lidar` is required: 4 x 4 or 3 x 4, as rows or as one list."""
    content = read_document(path).content
    if not isinstance(content, dict) or "camera_from_lidar" not in content:
        raise BadInputError(
            f"{path} has no camera_from_lidar; give it as four rows of four numbers, from the "
            "LiDAR to the camera's optical frame."
        )
    camera_from_lidar = rigid_entry(path, content, "camera_from_lidar")
    if "lidar_from_camera" in content:
        there_and_back = rigid_entry(path, content, "lidar_from_camera") @ camera_from_lidar
        if abs(there_and_back - np.eye(4)).max() > _ROUNDING:
            raise BadInputError(
                f"In {path}, lidar_from_camera is not the inverse of camera_from_lidar; delete "
                "lidar_from_camera if you edited the other."
            )
    names = (frame_name(str(content.get(key) or "")) for key in ("camera_frame", "lidar_frame"))
    return Extrinsics(camera_from_lidar, *names)


def rigid_entry(path: Path, content: dict[str, Any], key: str) -> Array:
    entry = content[key]
    try:
        matrix = np.array(entry["data"] if isinstance(entry, dict) else entry, float).reshape(-1, 4)
    except (KeyError, TypeError, ValueError):
        matrix = np.empty((0, 4))
    if len(matrix) not in (3, 4) or not np.isfinite(matrix).all():
        raise BadInputError(f"In {path}, {key} is not a matrix; give four rows of four numbers.")
    if len(matrix) == 4 and abs(matrix[3] - (0, 0, 0, 1)).max() > _ROUNDING:
        raise BadInputError(
            f"In {path}, the last row of {key} is not 0, 0, 0, 1; write the matrix row by row."
        )
    left, scales, right = np.linalg.svd(matrix[:3, :3])
    if abs(scales - 1).max() > _ROUNDING or np.linalg.det(left @ right) < 0:
        raise BadInputError(
            f"In {path}, {key} scales or mirrors; give a rotation between right-handed frames."
        )
    return rigid(left @ right, matrix[:3, 3])
