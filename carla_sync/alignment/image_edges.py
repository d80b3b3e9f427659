"""An image's edges as thin lines, so that a fit can be told in pixels. The search does not use
them: it does better on the gradients themselves."""

import math

import cv2
import numpy as np

from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array

# A depth edge further than this from any image edge has no partner, and counts as this far.
_REACH_DEG = 1.0
# Finer detail is texture, which a LiDAR's rays cannot resolve.
_BLUR_DEG = 0.12
_SURROUNDINGS_DEG, _ABOVE_SURROUNDINGS = 2.5, 2.0
# Sobel's response to a slope of one and two grey levels a pixel. Noise stays below it.
_WEAK, _STRONG = 8, 16


def reach_px(lens: CameraModel) -> float:
    return lens.focal_px * math.radians(_REACH_DEG)


def edge_distances_px(picture_bgr: Array, lens: CameraModel) -> Array:
    """2 x H x W: from each pixel to the nearest upright edge, and to the nearest level one."""
    per_deg = lens.focal_px * math.radians(1)
    smooth = cv2.GaussianBlur(picture_bgr, (0, 0), max(_BLUR_DEG * per_deg, 0.7))
    dx, dy = (cv2.Sobel(smooth, cv2.CV_16S, x, 1 - x) for x in (1, 0))
    ridges = cv2.Canny(dx, dy, _WEAK, _STRONG, L2gradient=True) > 0
    slopes = [np.maximum.reduce(cv2.split(np.abs(slope))) for slope in (dx, dy)]
    window = (2 * round(_SURROUNDINGS_DEG * per_deg / 2) + 5,) * 2
    edges = (
        ridges & (2 * along > across) & (along > _ABOVE_SURROUNDINGS * cv2.blur(along, window))
        for along, across in (slopes, slopes[::-1])
    )
    distances_px = [cv2.distanceTransform((~e).view(np.uint8), cv2.DIST_L2, 5) for e in edges]
    return np.minimum(distances_px, 1e4).astype(np.float16)
