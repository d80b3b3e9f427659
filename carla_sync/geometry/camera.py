"""The pinhole camera. Pixel centres are whole numbers, as in OpenCV and ROS."""

import math
from dataclasses import dataclass

import numpy as np

from carla_sync.geometry.transforms import Array, rigid

# The optical frame has x right, y down, z forward; the body frame x forward, y left, z up.
BODY_FROM_OPTICAL = rigid([[0, 0, 1], [-1, 0, 0], [0, -1, 0]], [0, 0, 0])


@dataclass(frozen=True)
class Pinhole:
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
        """N x 2 pixels (u, v) of points that lie in front of the camera."""
        normalised = points_optical[..., :2] / points_optical[..., 2:]
        return normalised * (self.fx, self.fy) + (self.cx, self.cy)

    def ray_slopes(self) -> tuple[Array, Array]:
        """x / z for each column and y / z for each row."""
        return (
            ((np.arange(self.width) - self.cx) / self.fx).astype(np.float32),
            ((np.arange(self.height) - self.cy) / self.fy).astype(np.float32),
        )
