"""Holds a camera's intrinsics, as CameraInfo defines them and image_geometry reads them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from carla_sync.files.config import yaml_text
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
        """Builds intrinsics from CameraInfo's fields. It derives a matrix that was left as zeros
        from the others, and converts the distortion model's name to the one that ROS uses."""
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
        """Returns the intrinsics for an image of this `size`, with the binning and the region of
        interest applied unless K and P already include them. The size usually shows whether they
        do. If going by the size puts the principal point far off centre, and the opposite choice
        centres it, the opposite is taken."""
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
        """Returns how far the principal point of K or P is from the image's centre, as fractions of
        the width and height."""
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
    def is_raw_same_as_rectified(self) -> bool:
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


def _matrix_entry(matrix: Array) -> dict[str, Any]:
    return {"rows": matrix.shape[0], "cols": matrix.shape[1], "data": matrix.ravel().tolist()}
