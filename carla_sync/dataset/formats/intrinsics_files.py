"""Reads a camera's intrinsics from the calibration files of ROS, OpenCV, Kalibr and KITTI."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from carla_sync.dataset.cameras.intrinsics import Intrinsics, Size
from carla_sync.errors import BadInputError
from carla_sync.files.config import MAX_FILE_BYTES, read_document
from carla_sync.geometry.transforms import Array

INTRINSICS_SUFFIXES = (".yaml", ".yml", ".json", ".xml", ".txt")
# Other tools' names for the coefficients. Ignoring one would pass the lens off as a pinhole.
_DISTORTION = re.compile(r"d|dist(?!ance|ortion_model).*", re.IGNORECASE)
_LAYOUT = (
    "write it in the layout of a ROS camera_info file: image_width, image_height, camera_matrix "
    "(K, nine numbers row by row), distortion_model (plumb_bob, or equidistant for a fisheye) and "
    "distortion_coefficients (D)"
)
# What OpenCV's samples and their copies call things, less underscores and capitals.
_OPENCV_KEYS = {
    "camera_matrix": "cameramatrix k mtx intrinsic intrinsics",
    "distortion_coefficients": "distortioncoefficients distcoeffs distcoeff d dist distortion",
    "image_width": "imagewidth width",
    "image_height": "imageheight height",
}
_KITTI = re.compile(r"^(P\d|P_rect_\d\d):", re.MULTILINE)
_ROI_KEYS = ("x_offset", "y_offset", "width", "height")


def read_intrinsics(path: Path, camera: str = "", size: Size | None = None) -> Intrinsics:
    """Reads a ROS, OpenCV, Kalibr or KITTI calibration file. `camera` chooses among several in one
    file, and `size` is the size of its images, which some files leave out."""
    if _KITTI.search(text := text_of(path)) and not text.startswith("%"):
        return _from_kitti(path, text, camera, size)
    is_opencv = text.startswith(("%YAML:", "<?xml")) or "opencv-matrix" in text
    content = opencv_content(path, text) if is_opencv else read_document(path).content
    if isinstance(content, dict) and "camera_matrix" not in content:
        cameras = {key: entry for key, entry in content.items() if re.fullmatch(r"cam\d+", key)}
        content = cameras[_kalibr_camera(path, cameras, camera)] if cameras else content
        if isinstance(content, dict) and {"intrinsics", "resolution"} <= content.keys():
            content = _from_kalibr(path, content)
        elif is_opencv:
            content = {_opencv_key(key): value for key, value in content.items()}
    if is_opencv:
        content = _with_opencv_model(path, content)
    return _from_ros(path, content, size)


def is_multi_camera_file(path: Path) -> bool:
    """Says whether a file is in KITTI's or Kalibr's format, which hold several cameras."""
    return bool(_KITTI.search(text := text_of(path)) or re.search(r"^cam\d+:", text, re.MULTILINE))


def mentions_intrinsics(path: Path) -> bool:
    words = "camera_?matrix|intrinsics|opencv-matrix"
    return is_multi_camera_file(path) or bool(re.search(words, text_of(path), re.IGNORECASE))


def text_of(path: Path) -> str:
    """Returns a file's text, or "" if it cannot be read. `read_document` then reports why."""
    with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(MAX_FILE_BYTES)
    return ""


def _from_ros(path: Path, content: Any, size: Size | None) -> Intrinsics:
    """Reads the content of a ROS camera_info file. Only the camera matrix is required, and the
    image size if `size` is None."""
    key = "camera_matrix"
    if isinstance(content, dict) and key not in content and {"K", "k"} & content.keys():
        raise BadInputError(f"{path} names its matrix K, and has no camera_matrix; {_LAYOUT}.")
    try:
        k = _numbers(content[key]).reshape(3, 3)
        defaults = {
            "distortion_coefficients": np.zeros(5),
            "rectification_matrix": np.eye(3),
            "projection_matrix": np.zeros((3, 4)),
        }
        found = []
        for key, default in defaults.items():
            shape = default.shape if default.ndim == 2 else -1
            found.append(_numbers(content[key]).reshape(shape) if key in content else default)
        key = "image_width and image_height"
        is_stated = not size or "image_width" in content
        own = (int(content["image_width"]), int(content["image_height"])) if is_stated else size
        key = "binning or roi"
        roi = [int(content.get("roi", {}).get(part, 0)) for part in _ROI_KEYS]
        binning = [int(content.get(f"binning_{axis}", 0)) for axis in "xy"]
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise BadInputError(f"{path} has no valid {key}; {_LAYOUT}.") from None
    if k.any() and not np.allclose(k[2], (0, 0, 1)):
        raise BadInputError(
            f"In {path}, the last row of camera_matrix is not 0, 0, 1; write the matrix row by row."
        )
    strays = [key for key in content if _DISTORTION.fullmatch(key)]
    if strays and "distortion_coefficients" not in content:
        raise BadInputError(
            f"In {path}, the key {strays[0]} would be ignored; rename it to "
            "distortion_coefficients."
        )
    full = Intrinsics.of(
        own or (0, 0), k, str(content.get("distortion_model", "plumb_bob")), *found
    )
    full = replace(full, is_cropped=str(content.get("cropped")).lower() == "true")
    return full.for_image(size, tuple(roi), tuple(binning))


def opencv_content(path: Path, text: str) -> dict[str, Any]:
    """Parses a file that OpenCV's FileStorage wrote, which a standard YAML parser cannot read."""

    def plain(node: Any) -> Any:
        if node.isMap():
            keys = node.keys()
            return node.mat() if "dt" in keys else {key: plain(node.getNode(key)) for key in keys}
        if node.isSeq():
            return [plain(node.at(index)) for index in range(node.size())]
        return node.string() if node.isString() else node.real()

    if not text.startswith(("%YAML", "<?xml", "{")):
        text = f"%YAML:1.0\n{text}"
    try:
        storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        return dict(plain(storage.root()))
    except (cv2.error, SystemError, TypeError, ValueError, RecursionError):
        raise BadInputError(
            f"{path} is not a file that OpenCV can read; write it again with cv2.FileStorage."
        ) from None


def _opencv_key(key: str) -> str:
    plain = key.lower().replace("_", "")
    return next((ours for ours, theirs in _OPENCV_KEYS.items() if plain in theirs.split()), key)


def _with_opencv_model(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    if "fisheye_model" in content:
        return {"distortion_model": "fisheye" if content["fisheye_model"] else "opencv"} | content
    four = np.size(d := content.get("distortion_coefficients", ())) == 4 and np.any(d)
    if four and "distortion_model" not in content:
        raise BadInputError(
            f"{path} has four distortion coefficients, which could be for OpenCV's fisheye model "
            "or for its pinhole model; add distortion_model: equidistant if cv2.fisheye made it, "
            "or else plumb_bob."
        )
    return content


def _kalibr_camera(path: Path, cameras: dict[str, Any], camera: str) -> str:
    names = {key: key for key in cameras}
    for key, entry in cameras.items():
        topic = str(entry.get("rostopic", "")) if isinstance(entry, dict) else ""
        names[key] += f"_{topic.replace('/', '_')}_"
    found = [key for key, name in names.items() if f"_{camera}_" in f"_{name}"]
    return _only(path, [camera] if camera in cameras else found, cameras, camera)


def _from_kalibr(path: Path, entry: dict[str, Any]) -> dict[str, Any]:
    if (model := str(entry.get("camera_model") or "pinhole").lower()) != "pinhole":
        raise BadInputError(
            f"{path} has the camera model {model}, which ROS lacks; calibrate it as pinhole-radtan "
            "or pinhole-equi."
        )
    try:
        (fx, fy, cx, cy), (width, height) = entry["intrinsics"], entry["resolution"]
    except (TypeError, ValueError):
        raise BadInputError(f"{path} has no valid intrinsics or resolution; {_LAYOUT}.") from None
    return {
        "image_width": width,
        "image_height": height,
        "camera_matrix": [fx, 0, cx, 0, fy, cy, 0, 0, 1],
        "distortion_coefficients": entry.get("distortion_coeffs", []),
    } | entry


def _from_kitti(path: Path, text: str, camera: str, size: Size | None) -> Intrinsics:
    """Reads a raw drive's calib_cam_to_cam.txt, or the calibration of an object or odometry
    frame."""
    rows = {key: values.split() for key, _, values in (x.partition(":") for x in text.splitlines())}
    cameras = {f"image_{key[-1]}": key for key in rows if re.fullmatch(r"P(_rect_0)?\d", key)}
    named = [name for name in cameras if re.search(rf"(?<![1-9]){name[-1]}$", camera or path.stem)]
    key = cameras[_only(path, named, cameras, camera)]
    try:
        sizes = (rows.get(f"{name}_0{key[-1]}", size or ()) for name in ("S", "S_rect"))
        raw_size, rectified_size = (tuple(_numbers(pair).astype(int).tolist()) for pair in sizes)
        if size and size == raw_size and f"K_0{key[-1]}" in rows:
            k, d = (_numbers(rows[f"{name}_0{key[-1]}"]) for name in "KD")
            return Intrinsics.of(size, k.reshape(3, 3), "plumb_bob", d, np.eye(3), np.zeros(12))
        (width, height), p = rectified_size, _numbers(rows[key]).reshape(3, 4)
    except (KeyError, ValueError):
        raise BadInputError(f"{path} has no valid {key} or image size; {_LAYOUT}.") from None
    return Intrinsics.of((width, height), np.zeros(9), "", (), np.eye(3), p)


def _only(path: Path, named: list[str], cameras: Collection[str], camera: str) -> str:
    if len(found := named or list(cameras)) != 1:
        raise BadInputError(
            f"{path} has the cameras {', '.join(cameras)}, and it is not clear which one is "
            f"{camera or 'meant'}; name the folder of images after its camera."
        )
    return found[0]


def _numbers(entry: Any) -> Array:
    numbers = np.array(entry["data"] if isinstance(entry, dict) else entry, float)
    if not np.isfinite(numbers).all():
        raise ValueError("not finite")
    return numbers
