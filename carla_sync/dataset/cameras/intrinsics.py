"""Holds a camera's intrinsics, as CameraInfo defines them and image_geometry reads them."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike

from carla_sync.errors import BadInputError
from carla_sync.files.config import MAX_FILE_BYTES, read_document, yaml_text
from carla_sync.geometry.camera_model import COEFFICIENTS, CameraModel
from carla_sync.geometry.transforms import Array

# Other tools' names, in lower case and with _ between words.
_ALIASES = {
    "plumb_bob": "plumbbob plump_bob radtan radial_tangential brown brown_conrady opencv "
    "pinhole pinhole_radtan none",
    "rational_polynomial": "rational radtan8 full_opencv",
    "equidistant": "equi fisheye opencv_fisheye pinhole_equi kannala_brandt kannala_brandt4 kb4",
}
_MODELS = {alias: model for model, aliases in _ALIASES.items() for alias in aliases.split()}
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
# As a share of the image's size. No lens is mounted this far from the centre of its sensor.
FAR_OFF_CENTRE = 0.15

Size = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Intrinsics:
    """Holds CameraInfo's K (3 x 3), D, R (3 x 3) and P (3 x 4) for the image as published, after
    any binning and region of interest."""

    width: int
    height: int
    k: Array
    distortion_model: str
    d: Array
    r: Array
    p: Array
    # Whether a region of interest explains a principal point far from the image's centre.
    is_cropped: bool = False
    # Whether the principal point showed the binning or the region to be stated wrongly.
    is_corrected: bool = False

    @staticmethod
    def of(
        size: tuple[int, int], k: ArrayLike, model: str, d: ArrayLike, r: ArrayLike, p: ArrayLike
    ) -> "Intrinsics":
        """Fills in a matrix that was left unset, and gives the model its name in ROS."""
        k, r, p = (np.array(matrix, float).reshape(3, -1) for matrix in (k, r, p))
        d = np.array(d, float).ravel()
        if not k[0, 0]:  # only the rectified image is described
            k, d, r, model = p[:, :3].copy(), np.zeros(5), np.eye(3), "plumb_bob"
        if not p[0, 0] or p[2, :2].any():  # some put a whole LiDAR-to-pixel matrix there
            p = np.column_stack([k, np.zeros(3)])
        if not np.allclose(r @ r.T, np.eye(3), atol=0.01):
            r = np.eye(3)
        k[2, 2], p[2, 2] = k[2, 2] or 1, p[2, 2] or 1
        name = "_".join(model.lower().replace("-", " ").split())
        # With no name, only five coefficients or more are certain not to be a fisheye's.
        if not name and (len(d) >= COEFFICIENTS["plumb_bob"] or not d.any()):
            name = "plumb_bob"
        name = _MODELS.get(name, name)
        # Some drivers name the short model and send the long one's coefficients.
        if name == "plumb_bob" and len(d) >= COEFFICIENTS["rational_polynomial"]:
            name = "rational_polynomial"
        return Intrinsics(*size, k, name, d, r, p)

    @staticmethod
    def of_message(info: Any, image_size: tuple[int, int] | None = None) -> "Intrinsics | None":
        """Reads a CameraInfo message. Returns None for an uncalibrated camera, which sends
        zeros."""
        if not (info.k[0] or info.p[0]):
            return None
        size = (info.width, info.height) if info.width else image_size or (0, 0)
        full = Intrinsics.of(size, info.k, info.distortion_model, info.d, info.r, info.p)
        roi = info.roi
        window = roi.x_offset, roi.y_offset, roi.width, roi.height
        return full.for_image(image_size, window, (info.binning_x, info.binning_y))

    def for_image(
        self, size: Size | None, roi: tuple[int, ...], binning: tuple[int, ...]
    ) -> "Intrinsics":
        """Applies the binning and the region, unless the matrices already allow for them. Drivers
        get both the size and the matrices wrong, so the principal point has the last word."""
        reduced = self.reduced(roi, binning)
        if size is None or size not in (self.size, reduced.size) or not all(size):
            return reduced
        width, height = size
        given = replace(
            self, width=width, height=height, is_cropped=self.is_cropped or any(roi[:2])
        )
        reduced = replace(reduced, width=width, height=height)
        usual, other = (given, reduced) if size == self.size else (reduced, given)
        usual_off, other_off = (abs(one.off_centre(one.k)).max() for one in (usual, other))
        if usual_off > FAR_OFF_CENTRE and other_off < FAR_OFF_CENTRE / 2:
            return replace(other, is_corrected=True)
        return usual

    def off_centre(self, matrix: Array) -> Array:
        """Returns the offset of K's or P's principal point, as shares of the width and height."""
        return matrix[:2, 2] / np.maximum(self.size, 1) - 0.5

    def reduced(self, roi: tuple[int, ...], binning: tuple[int, ...]) -> "Intrinsics":
        """Returns the intrinsics after cropping and binning. `roi` is x, y, width and height before
        binning, and zeros mean the whole image, unbinned."""
        x, y, width, height = roi
        across, down = (max(factor, 1) for factor in binning)
        to_image = np.array([[1 / across, 0, -x / across], [0, 1 / down, -y / down], [0, 0, 1]])
        size = (width or self.width) // across, (height or self.height) // down
        k, p = to_image @ self.k, to_image @ self.p
        is_window = (width or self.width, height or self.height) != self.size
        is_cropped = is_window and abs(self.off_centre(self.k)).max() < FAR_OFF_CENTRE
        is_cropped = bool(is_cropped or self.is_cropped)
        return Intrinsics(*size, k, self.distortion_model, self.d, self.r, p, is_cropped)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def numbers(self) -> tuple[object, ...]:
        """Returns a hashable key that is equal for equal intrinsics."""
        matrices = (matrix.tobytes() for matrix in (self.k, self.d, self.r, self.p))
        return *self.size, self.distortion_model, *matrices

    @property
    def baseline_m(self) -> Array:
        """Returns the translation that P adds to a point before projecting it. For the right camera
        of a stereo pair, that is minus the baseline."""
        return np.linalg.solve(self.p[:, :3], self.p[:, 3]) if self.p[:, 3].any() else np.zeros(3)

    @property
    def has_one_lens(self) -> bool:
        """Says whether K and D describe the same projection as P, so rectifying changes nothing."""
        is_straight = not self.d.any() and self.distortion_model != "equidistant"
        return is_straight and np.allclose(self.k, self.p[:, :3])

    def lens(self, *, rectified: bool) -> CameraModel:
        """Returns the camera model of the raw or the rectified image. Raises ValueError, with a
        clause that says why, if the numbers describe no camera."""
        if rectified:
            return CameraModel(*self.size, self.p[:, :3])
        return CameraModel(*self.size, self.k, self.distortion_model, self.d)

    def of_rectified(self) -> "Intrinsics":
        """Returns the intrinsics of the rectified image, in which K matches P and D is zero."""
        k, d, r = self.p[:, :3], np.zeros(5), np.eye(3)
        return replace(self, k=k, distortion_model="plumb_bob", d=d, r=r)

    def document(self, camera_name: str) -> dict[str, Any]:
        """Returns the content of a ROS camera_info YAML file."""
        return {
            "image_width": self.width,
            "image_height": self.height,
            "camera_name": camera_name,
            "camera_matrix": _matrix_entry(self.k),
            "distortion_model": self.distortion_model,
            "distortion_coefficients": _matrix_entry(self.d.reshape(1, -1)),
            "rectification_matrix": _matrix_entry(self.r),
            "projection_matrix": _matrix_entry(self.p),
            **({"cropped": True} if self.is_cropped else {}),
        }

    def as_yaml(self, camera_name: str) -> str:
        return yaml_text(self.document(camera_name))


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


def is_for_a_rig(path: Path) -> bool:
    """Says whether a file is in KITTI's or Kalibr's format, which hold several cameras."""
    return bool(_KITTI.search(text := text_of(path)) or re.search(r"^cam\d+:", text, re.MULTILINE))


def mentions_intrinsics(path: Path) -> bool:
    words = "camera_?matrix|intrinsics|opencv-matrix"
    return is_for_a_rig(path) or bool(re.search(words, text_of(path), re.IGNORECASE))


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
        raise BadInputError(f"In {path}, {strays[0]} is not read; name it distortion_coefficients.")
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
        raise BadInputError(f"{path} is not a file that OpenCV can read; save it again.") from None


def _opencv_key(key: str) -> str:
    plain = key.lower().replace("_", "")
    return next((ours for ours, theirs in _OPENCV_KEYS.items() if plain in theirs.split()), key)


def _with_opencv_model(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    if "fisheye_model" in content:
        return {"distortion_model": "fisheye" if content["fisheye_model"] else "opencv"} | content
    four = np.size(d := content.get("distortion_coefficients", ())) == 4 and np.any(d)
    if four and "distortion_model" not in content:
        raise BadInputError(
            f"{path} has four distortion coefficients, as both of OpenCV's models may; add "
            "distortion_model: equidistant if cv2.fisheye made it, or else plumb_bob."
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
            f"{path} has the cameras {', '.join(cameras)}, and which is {camera or 'meant'} is not "
            "clear; name the folder of images after it."
        )
    return found[0]


def _numbers(entry: Any) -> Array:
    numbers = np.array(entry["data"] if isinstance(entry, dict) else entry, float)
    if not np.isfinite(numbers).all():
        raise ValueError("not finite")
    return numbers


def _matrix_entry(matrix: Array) -> dict[str, Any]:
    return {"rows": matrix.shape[0], "cols": matrix.shape[1], "data": matrix.ravel().tolist()}
