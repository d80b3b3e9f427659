"""Projects points through pinhole cameras with CameraInfo's distortion models, and rectifies
images."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from carla_sync.geometry.transforms import Array, rigid, take_points

# How many coefficients each model takes, in OpenCV's order. Absent ones are zero.
COEFFICIENTS = {"plumb_bob": 5, "rational_polynomial": 8, "equidistant": 4}
NEAR_M = 0.05
_ANGLES_RAD = np.radians(np.linspace(0, 89.9, 9000))


class InView(NamedTuple):
    """Holds the points that project into the image."""

    # N x 2: u to the right and v down, with pixel centres at whole numbers.
    pixels: Array
    # Along the optical axis.
    depth_m: Array
    # Each point's index among the points that were given.
    indices: Array


@dataclass(frozen=True, eq=False)
class CameraModel:
    """Models a camera by its image size, intrinsic matrix `k` and distortion coefficients `d`.
    Raises ValueError, with a clause that says why, if these are invalid."""

    width: int
    height: int
    k: Array
    model: str = "plumb_bob"
    d: Array = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        if self.model not in COEFFICIENTS:
            raise ValueError(
                f"its distortion model {self.model!r} is not one of {', '.join(COEFFICIENTS)}"
            )
        if np.any(self.d[COEFFICIENTS[self.model] :]):
            raise ValueError(
                f"it has {len(self.d)} distortion coefficients, and {self.model} takes "
                f"{COEFFICIENTS[self.model]}"
            )
        sizes = self.width, self.height, self.k[0, 0], self.k[1, 1]
        if not np.isfinite([*self.k.ravel(), *self.d]).all() or min(sizes) <= 0:
            raise ValueError("its image size, focal lengths or coefficients are not valid numbers")

    @property
    def focal_px(self) -> float:
        return math.sqrt(self.k[0, 0] * self.k[1, 1])

    @property
    def is_pinhole(self) -> bool:
        return self.model != "equidistant" and not self.d.any() and not self.k[0, 1]

    @cached_property
    def max_slope(self) -> float:
        """Returns the largest valid distance from the optical axis, divided by depth. Beyond it the
        distortion polynomial folds back, and would put points from outside the view into the
        image."""
        slopes = np.tan(_ANGLES_RAD)
        with np.errstate(all="ignore"):
            grows = np.diff(slopes * self._radial_gain(slopes**2)) > 0
        radial = float(slopes[-1 if grows.all() else grows.argmin()])
        # Far enough out, the tangential terms alone fold the image over.
        tangential = 0 if self.model == "equidistant" else math.hypot(*self._d[2:4])
        if tangential:
            folds = 6 * tangential * slopes >= self._radial_gain(slopes**2)
            return min(radial, float(slopes[folds.argmax() if folds.any() else -1]))
        return radial

    def project(self, points_optical: Array) -> Array:
        """Projects ... x 3 points in the optical frame to ... x 2 pixels. Nothing is culled, so the
        points must be known to be in view."""
        x, y = (points_optical[..., axis] / points_optical[..., 2] for axis in (0, 1))
        x, y = self._distort(x, y)
        (fx, skew, cx), (_, fy, cy) = self.k[:2].tolist()
        return np.stack([fx * x + skew * y + cx, fy * y + cy], axis=-1)

    def in_view(self, points_optical: Array, margin_px: float = 0.0) -> InView:
        """Projects N x 3 points, and drops those that are NaN, behind the camera, beyond
        `max_slope` or outside the image. A margin widens the image on every side."""
        x, y, z = points_optical.T
        with np.errstate(invalid="ignore", over="ignore"):
            valid = (z >= NEAR_M) & (z < np.inf) & (x * x + y * y <= (self.max_slope * z) ** 2)
        index = np.flatnonzero(valid)
        pixels = self.project(take_points(points_optical, index).astype(np.float64, copy=False))
        inside = self.holds(pixels, margin_px)
        return InView(pixels.compress(inside, axis=0), z[index[inside]], index[inside])

    def holds(self, pixels: Array, margin_px: float = 0.0) -> Array:
        """Says which of N x 2 pixels are in the image, or within a margin around it."""
        (u, v), low = pixels.T, -0.5 - margin_px
        return (u >= low) & (u < self.width - 1 - low) & (v >= low) & (v < self.height - 1 - low)

    def rays(self, pixels: Array) -> Array:
        """Returns the N x 3 ray directions, with z = 1, through N x 2 pixels. They are NaN beyond
        `max_slope`."""
        (fx, skew, cx), (_, fy, cy) = self.k[:2].tolist()
        seen_y = (pixels[:, 1] - cy) / fy
        seen_x = (pixels[:, 0] - cx - skew * seen_y) / fx
        slopes = np.tan(_ANGLES_RAD)
        slopes = slopes[slopes <= self.max_slope]
        gains = self._radial_gain(slopes**2)
        x, y = np.zeros((2, len(pixels)))
        for _ in range(12):  # the radial part is inverted by table, the small rest by iteration
            shift_x, shift_y = self._tangential(x, y)
            radial_x, radial_y = seen_x - shift_x, seen_y - shift_y
            gain = np.interp(np.hypot(radial_x, radial_y), slopes * gains, gains, right=np.nan)
            x, y = radial_x / gain, radial_y / gain
        return np.column_stack([x, y, np.ones(len(x))])

    @cached_property
    def _d(self) -> list[float]:
        return [*self.d.tolist(), *[0.0] * 8][:8]

    def _distort(self, x: Array, y: Array) -> tuple[Array, Array]:
        if self.model != "equidistant" and not self.d.any():
            return x, y
        gain = self._radial_gain(x * x + y * y)
        shift_x, shift_y = self._tangential(x, y)
        return x * gain + shift_x, y * gain + shift_y

    def _radial_gain(self, r2: Array) -> Array:
        if self.model == "equidistant":
            radius = np.sqrt(np.maximum(r2, 1e-18))
            angle = np.arctan(radius)
            return angle * np.polyval([*self._d[3::-1], 1], angle * angle) / radius
        k1, k2, _, _, k3, k4, k5, k6 = self._d
        return (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (k4 + r2 * (k5 + r2 * k6)))

    def _tangential(self, x: Array, y: Array) -> tuple[Array, Array]:
        p1, p2 = (0.0, 0.0) if self.model == "equidistant" else self._d[2:4]
        r2, xy = x * x + y * y, 2 * x * y
        return p1 * xy + p2 * (r2 + 2 * x * x), p2 * xy + p1 * (r2 + 2 * y * y)


# The optical frame has x right, y down, z forward; the body frame x forward, y left, z up.
BODY_FROM_OPTICAL = rigid([[0, 0, 1], [-1, 0, 0], [0, -1, 0]], [0, 0, 0])


@dataclass(frozen=True)
class Pinhole:
    """Models an ideal camera with no distortion."""

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float

    @classmethod
    def from_fov(cls, width: int, height: int, horizontal_fov_deg: float) -> "Pinhole":
        focal_px = width / (2 * math.tan(math.radians(horizontal_fov_deg) / 2))
        return cls(width, height, focal_px, focal_px, (width - 1) / 2, (height - 1) / 2)

    def project(self, points_optical: Array) -> Array:
        """Projects points that lie in front of the camera to N x 2 pixels (u, v)."""
        normalised = points_optical[..., :2] / points_optical[..., 2:]
        return normalised * (self.fx, self.fy) + (self.cx, self.cy)

    def ray_slopes(self) -> tuple[Array, Array]:
        """Returns the x / z of the rays through each column, and the y / z of those through each
        row."""
        return (
            ((np.arange(self.width) - self.cx) / self.fx).astype(np.float32),
            ((np.arange(self.height) - self.cy) / self.fy).astype(np.float32),
        )


class Rectifier:
    """Undistorts a camera's images, and optionally rotates its view. The image keeps its size and
    focal lengths, and what was on the optical axis keeps its pixel."""

    def __init__(self, lens: CameraModel, rectified_from_camera: Array | None = None) -> None:
        rotation = np.eye(3) if rectified_from_camera is None else rectified_from_camera
        k = lens.k.astype(float)
        k[0, 1] = 0
        k[:2, 2] -= k.diagonal()[:2] * rotation[:2, 2] / rotation[2, 2]
        self.lens = CameraModel(lens.width, lens.height, k)
        self.resamples = not (lens.is_pinhole and np.array_equal(rotation, np.eye(3)))
        if self.resamples:
            v, u = np.indices((lens.height, lens.width)).reshape(2, -1)
            seen = lens.in_view(
                np.column_stack([u, v, np.ones(len(u))]) @ np.linalg.inv(k).T @ rotation
            )
            sources = np.full((2, len(u)), -10, np.float32)
            sources[:, seen.indices] = seen.pixels.T
            self._source_u, self._source_v = sources.reshape(2, lens.height, lens.width)

    def rectify(self, image: Array) -> Array:
        """Returns the rectified image, which is black where the camera saw nothing."""
        import cv2  # reading a rig needs this module, but not OpenCV

        if not self.resamples:
            return image
        return cv2.remap(image, self._source_u, self._source_v, cv2.INTER_LINEAR)
