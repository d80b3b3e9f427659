"""Finds an image's edges as thin lines, so that a fit can be reported in pixels. The search does
not use them, as it does better on the gradients themselves."""

import math
from functools import reduce

import cv2
import numpy as np
from scipy.spatial import cKDTree

from carla_sync.alignment.edge_features import find_edge_features
from carla_sync.dataset.cameras.projection import View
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
    """Returns the distance in pixels beyond which a depth edge matches no image edge."""
    return lens.focal_px * math.radians(_REACH_DEG)


class ImageEdges:
    """Holds the pixels of an image's vertical and horizontal edges, for nearest-edge queries."""

    def __init__(self, picture_bgr: Array, lens: CameraModel) -> None:
        self._reach_px, per_deg = reach_px(lens), lens.focal_px * math.radians(1)
        smooth = cv2.GaussianBlur(picture_bgr, (0, 0), max(_BLUR_DEG * per_deg, 0.7))
        dx, dy = (cv2.Sobel(smooth, cv2.CV_16S, x, 1 - x) for x in (1, 0))
        ridges = np.flatnonzero(cv2.Canny(dx, dy, _WEAK, _STRONG, L2gradient=True) > 0)
        slopes = [reduce(np.maximum, cv2.split(np.abs(slope, out=slope))) for slope in (dx, dy)]
        window = (2 * round(_SURROUNDINGS_DEG * per_deg / 2) + 5,) * 2
        self._trees = []
        for along, across in (slopes, slopes[::-1]):
            slope, usual = along.take(ridges), cv2.blur(along, window).take(ridges)
            is_edge = (2 * slope > across.take(ridges)) & (slope > _ABOVE_SURROUNDINGS * usual)
            pixels = np.column_stack(np.divmod(ridges[is_edge], along.shape[1])[::-1])
            self._trees.append(cKDTree(pixels, 64, False, balanced_tree=False))

    def gaps_px(self, pixels: Array, across_px: Array) -> Array:
        """Gives the distance from each depth edge to the nearest image edge of the same
        orientation, minus half the spacing of the two LiDAR rays on either side of the edge. The
        arguments are those of `EdgeFeatures.in_image`."""
        axes, distances_px = abs(across_px).argmax(axis=1), np.empty(len(pixels))
        for axis, tree in enumerate(self._trees):
            distances_px[axes == axis] = tree.query(np.floor(pixels[axes == axis] + 0.5))[0]
        return (distances_px - np.hypot(*across_px.T)).clip(0, self._reach_px)


def depth_edge_gaps_px(view: View, xyz: Array, picture_bgr: Array) -> Array:
    """Returns the distance in pixels from each of a sweep's depth edges to the nearest image edge,
    under the calibration in `view`."""
    lens, pose, _ = view
    pixels, across_px = find_edge_features(xyz, None, lens, pose).in_image(lens, pose)
    gaps_px = np.zeros(len(pixels))
    if not len(pixels):
        return gaps_px
    # Most of an image is far from every depth edge, so only the parts around them are searched.
    margin_px = reach_px(lens) * (1 + _SURROUNDINGS_DEG / _REACH_DEG) + abs(across_px).max()
    order = np.argsort(pixels[:, 0])
    for part in np.split(order, np.flatnonzero(np.diff(pixels[order, 0]) > 2 * margin_px) + 1):
        left, top = (pixels[part].min(axis=0) - margin_px).clip(min=0).astype(int)
        right, bottom = (pixels[part].max(axis=0) + margin_px + 2).astype(int)
        edges = ImageEdges(picture_bgr[top:bottom, left:right], lens)
        gaps_px[part] = edges.gaps_px(pixels[part] - (left, top), across_px[part])
    return gaps_px
