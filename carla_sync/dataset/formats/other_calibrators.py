"""Converts the extrinsics files of KITTI, Autoware and Koide's calibrator to our own keys."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.formats.intrinsics_files import opencv_content, text_of
from carla_sync.errors import BadInputError
from carla_sync.files.config import read_document
from carla_sync.geometry.transforms import Array, from_quaternion, inverse, rigid
from carla_sync.messages.cdr import frame_name

# Beside the keys that a file of ours has, a KITTI file's content has a KittiRig under this one.
KITTI_RIG = "kitti rig"
# A sensor kit's content has only this key: by parent and child frame, parent from child.
KIT_LINKS = "kit links"
_POSE_KEYS = "x", "y", "z", "roll", "pitch", "yaw"
_KITTI_LINE = re.compile(r"^(\w+):?((?:[ \t]+[-+.\deE]+){2,})[ \t]*$", re.MULTILINE)
_KITTI_MOUNTS = "Tr_velo_to_cam", "Tr_velo_cam", "Tr"
_KITTI_RECTIFICATIONS = "R0_rect", "R_rect", "R_rect_00"
_VELO_TO_CAM, _CAM_TO_CAM = "calib_velo_to_cam.txt", "calib_cam_to_cam.txt"
# KITTI's rectified images have about this size, which differs a little from day to day.
_KITTI_PX, _KITTI_SPREAD_PX = (1233, 373), 10


class KittiRig(NamedTuple):
    """Holds the poses of KITTI's cameras relative to camera 0. KITTI gives the LiDAR's transform
    only to that camera."""

    path: Path
    # For each camera number, this is the translation in its P, from the rectified camera 0.
    baselines_m: Mapping[int, Array]
    # For each camera, this is its K, and the transform to it from the rectified camera 0.
    raw: list[tuple[Array, Array]]

    def lens_from_first(self, camera: Stream, *, is_rectified: bool) -> Array:
        """Returns the transform from KITTI's camera 0 to the camera that took a stream's images."""
        assert camera.intrinsics
        info = camera.intrinsics
        if not self.baselines_m:
            has_its_size = abs(np.subtract(info.size, _KITTI_PX)).max() <= _KITTI_SPREAD_PX
            if has_its_size or info.baseline_m.any():
                raise BadInputError(
                    f"{self.path} has only the transform from the LiDAR to KITTI's unrectified "
                    f"camera 0; put {_CAM_TO_CAM} beside it, which has the pose of {camera}."
                )
            return np.eye(4)
        for k, lens_from_first in self.raw:
            if not is_rectified and np.allclose(k, info.k, atol=0.1):
                return lens_from_first
        if info.baseline_m.any():
            return rigid(np.eye(3), info.baseline_m)
        return rigid(np.eye(3), self.baselines_m.get(_kitti_number(camera), np.zeros(3)))


def read_content(path: Path) -> dict[str, Any]:
    """Reads an extrinsics file of any tool. The result is empty if the file has no keys."""
    text = text_of(path)
    try:
        if "CameraExtrinsicMat" in text:
            # Despite its name, this is the camera's pose in the LiDAR's frame.
            lidar_from_camera = opencv_content(path, text)["CameraExtrinsicMat"]
            return {"camera_from_lidar": np.linalg.inv(np.reshape(lidar_from_camera, (4, 4)))}
        rows = _kitti_rows(text)
        if rows.keys() & {*_KITTI_MOUNTS, "R_rect_00"} or rows.keys() >= {"R", "T"}:
            return _from_kitti(path, rows)
        content = read_document(path).content
        if not isinstance(content, dict):
            return {}
        content = {
            key: value for key, value in content.items() if key not in (KITTI_RIG, KIT_LINKS)
        }
        if not any(key.endswith("_from_lidar") for key in content) and (
            links := _sensor_kit(content)
        ):
            return {KIT_LINKS: links}
        is_koides = "camera_from_lidar" not in content and isinstance(content.get("results"), dict)
        return _from_koide(path, content) if is_koides else content
    except (AttributeError, LookupError, TypeError, ValueError):
        raise BadInputError(
            f"A matrix in {path} is missing, or has the wrong size or values; give the file as "
            "its tool wrote it."
        ) from None


def _sensor_kit(content: dict[str, Any]) -> dict[tuple[str, str], Array]:
    """Reads Autoware's sensor_kit_calibration.yaml, whose poses are those of URDF joints."""
    from scipy.spatial.transform import Rotation  # unpacking need not wait for it

    links = {}
    for parent, children in content.items():
        for child, pose in children.items() if isinstance(children, dict) else ():
            if isinstance(pose, dict) and "yaw" in pose:
                values = np.asarray_chkfinite([pose[key] for key in _POSE_KEYS], float)
                turn = Rotation.from_euler("xyz", values[3:]).as_matrix()
                links[frame_name(parent), frame_name(child)] = rigid(turn, values[:3])
    return links


def _from_koide(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Reads the calib.json of direct_visual_lidar_calibration."""
    if "T_lidar_camera" not in content["results"]:
        raise BadInputError(
            f"{path} has no T_lidar_camera among its results; finish the calibration with "
            "direct_visual_lidar_calibration's `calibrate`."
        )
    values = np.array(content["results"]["T_lidar_camera"], float).reshape(7)
    if not abs(np.linalg.norm(values[3:]) - 1) < 0.01:
        raise ValueError("not a unit quaternion")
    topics = {key: topic for key, topic in content.get("meta", {}).items() if topic != "N/A"}
    return {
        "camera_from_lidar": inverse(from_quaternion(values[3:], values[:3])),
        "camera_frame": topics.get("image_topic"),
        "lidar_frame": topics.get("points_topic"),
    }


def _kitti_rows(text: str) -> dict[str, list[str]]:
    return {key: numbers.split() for key, numbers in _KITTI_LINE.findall(text)}


def _from_kitti(path: Path, rows: dict[str, list[str]]) -> dict[str, Any]:
    """Converts KITTI's calibration to our keys. A raw drive has it in several files, and each
    benchmark in one."""

    def matrix(key: str, columns: int) -> Array:
        return np.array(rows[key], float).reshape(3, columns)

    def pose(turn: str, shift: str) -> Array:
        return rigid(matrix(turn, 3), matrix(shift, 1)[:, 0])

    if path.name.endswith("imu_to_velo.txt"):
        return {"imu_from_lidar": inverse(pose("R", "T"))}
    if not (mount := next((key for key in _KITTI_MOUNTS if key in rows), None)):
        other = _CAM_TO_CAM if "R" in rows else _VELO_TO_CAM
        rows = _kitti_rows(text_of(path.with_name(other))) | rows
        if "R" not in rows:
            raise BadInputError(f"{path} has no transform from the LiDAR; put {other} beside it.")
    first_from_lidar = np.vstack([matrix(mount, 4), (0, 0, 0, 1)]) if mount else pose("R", "T")
    # The odometry benchmark has no such rotation, as its Tr leads to the rectified camera.
    turn = rigid(
        next((matrix(key, 3) for key in _KITTI_RECTIFICATIONS if key in rows), np.eye(3)), (0,) * 3
    )
    projections = {
        int(key[-1]): matrix(key, 4) for key in rows if re.fullmatch(r"P(_rect_0)?\d", key)
    }
    baselines_m = {n: np.linalg.solve(p[:, :3], p[:, 3]) for n, p in projections.items()}
    raw = [
        (matrix(f"K_0{n}", 3), pose(f"R_0{n}", f"T_0{n}") @ inverse(turn))
        for n in projections
        if f"K_0{n}" in rows
    ]
    if mount and not baselines_m:
        return {"camera_from_lidar": turn @ first_from_lidar}
    rig = KittiRig(path, baselines_m, raw)
    return {"camera_from_lidar": turn @ first_from_lidar, KITTI_RIG: rig}


def _kitti_number(camera: Stream) -> int:
    """Guesses a camera's KITTI number from its name and encoding. The grey cameras are 0 and 1, and
    the colour cameras 2 and 3, left before right."""
    name = str(camera).lower()
    if found := re.search(r"(?:image|cam|camera)_?0?([0-3])(?!\d)", name):
        return int(found[1])
    is_grey = camera.encoding.startswith("mono") or re.search("gr[ae]y", name)
    return (0 if is_grey else 2) + ("right" in name)
