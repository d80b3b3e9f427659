"""Points on images, coloured by depth."""

import cv2
import numpy as np

from carla_sync.geometry.camera_model import InView
from carla_sync.geometry.transforms import Array

_FAR_M = 60.0
_PALETTE = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_TURBO).reshape(-1, 3)


def draw_points(canvas: Array, seen: InView) -> None:
    """Red is near and blue is 60 m or more. Near points cover far ones."""
    height, width = canvas.shape[:2]
    size = 1 if width < 500 else max(2, round(width / 600))
    far_first = np.argsort(-seen.depth_m)
    left, top = np.floor(seen.pixels[far_first] + 1 - size / 2).astype(int).T
    nearness = 255 * (1 - np.sqrt(np.minimum(seen.depth_m[far_first] / _FAR_M, 1)))
    down, right = np.divmod(np.arange(size * size), size)
    rows = (top[:, None] + down).clip(0, height - 1)
    columns = (left[:, None] + right).clip(0, width - 1)
    canvas[rows, columns] = _PALETTE[nearness.astype(np.uint8), None]
