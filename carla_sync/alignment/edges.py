"""How well a cloud's depth edges meet an image's edges, in pixels. Arrays in, arrays out.

    gaps_px = edge_gaps_px(depth_edges(xyz), edge_distances(image_edges(image, lens)), lens, T)

The first two steps do not depend on the transform, so a search over transforms does them once.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import cKDTree

from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, transform_points

# A depth edge further than this from any image edge has no partner, and counts as this far.
REACH_DEG = 1.0
_LEAST_POINTS = 200
_NEAREST_M = 1.0
_MARGIN_SHARE = 0.15
_LEAST_JUMP_M, _LEAST_JUMP_SHARE = 0.4, 0.08
# How far a neighbour may lie from where a regular scan would put it, in ray steps.
_STRAY = 0.8
_CHANCE_OF_FALSE_GAP = 1e-4
# Finer detail is texture, which a LiDAR's rays cannot resolve.
_BLUR_DEG = 0.12
_SURROUNDINGS_DEG = 2.5
_ABOVE_SURROUNDINGS = 2.0
# Sobel's response to a slope of one and two grey levels a pixel. Noise stays below it.
_WEAK, _STRONG = 8, 16


class DepthEdges(NamedTuple):
    """Outlines of things in front of others, in the LiDAR's frame."""

    # N x 3: halfway between the last ray that hit and the first that passed, at the hit's range.
    xyz: Array
    # N x 3: from the hit to that place, so across the outline.
    outward: Array


class EdgesInView(NamedTuple):
    # N x 3, in the camera's frame.
    xyz: Array
    pixels: Array
    # Which of an image's two edge maps each must meet: 0 for upright outlines, 1 for level ones.
    layer: Array
    # The outline may lie anywhere between the two rays, so up to this far from `pixels`.
    slack_px: Array


def reach_px(lens: CameraModel) -> float:
    return lens.focal_px * math.radians(REACH_DEG)


def near_view(xyz: Array, lens: CameraModel, camera_from_lidar: Array) -> Array:
    """Indices of points in the image or a little beyond, so that the crop makes no edge in it."""
    points = transform_points(camera_from_lidar, xyz)
    return lens.in_view(points, _MARGIN_SHARE * lens.focal_px).indices


def depth_edges(xyz: Array) -> DepthEdges:
    """From N x 3 valid points in any order. Neighbours go by direction, so no ring is needed."""
    xyz = xyz[np.linalg.norm(xyz, axis=1) > _NEAREST_M].astype(float)
    found = [(np.empty((0, 3)), np.empty((0, 3)))]
    if len(xyz) >= _LEAST_POINTS and (scan := _Scan(xyz)).is_regular:
        for axis in (0, 1):
            before, after = (scan.neighbours(slice(None), axis, side) for side in (-1, 1))
            found += [scan.edges(axis, 1, before, after), scan.edges(axis, -1, after, before)]
    return DepthEdges(*map(np.concatenate, zip(*found, strict=True)))


def ray_pairs(xyz: Array) -> list[Array]:
    """2 x N indices of neighbouring points: side by side, then one above the other."""
    if len(xyz) < _LEAST_POINTS or not (scan := _Scan(xyz)).is_regular:
        return []
    ahead = (scan.neighbours(slice(None), axis, 1) for axis in (0, 1))
    return [np.array([np.arange(len(xyz)), other])[:, other < len(xyz)] for other in ahead]


def image_edges(image: Array, lens: CameraModel) -> Array:
    """2 x H x W booleans, upright edges and level ones, of an 8-bit grey or colour image."""
    pixels_per_deg = lens.focal_px * math.radians(1)
    blur_px = max(_BLUR_DEG * pixels_per_deg, 0.7)
    smooth = cv2.GaussianBlur(image, (0, 0), blur_px)
    dx, dy = (cv2.Sobel(smooth, cv2.CV_16S, x, 1 - x) for x in (1, 0))
    ridges = cv2.Canny(dx, dy, _WEAK, _STRONG, L2gradient=True) > 0
    slopes = [_strongest_channel(np.abs(slope)) for slope in (dx, dy)]
    window = (2 * round(_SURROUNDINGS_DEG * pixels_per_deg / 2) + 5,) * 2
    return np.array(
        [
            ridges & (2 * along > across) & (along > _ABOVE_SURROUNDINGS * cv2.blur(along, window))
            for along, across in (slopes, slopes[::-1])
        ]
    )


def edge_distances(edges: Array) -> Array:
    """2 x H x W float32: from each pixel to the nearest edge of each kind."""
    blanks = (~edges).view(np.uint8)
    return np.array([cv2.distanceTransform(blank, cv2.DIST_L2, 5) for blank in blanks])


def edges_in_view(edges: DepthEdges, lens: CameraModel, camera_from_lidar: Array) -> EdgesInView:
    xyz = transform_points(camera_from_lidar, edges.xyz)
    seen = lens.in_view(xyz)
    xyz = xyz[seen.indices]
    hits = xyz - edges.outward[seen.indices] @ camera_from_lidar[:3, :3].T
    across = lens.project(hits) - seen.pixels
    return EdgesInView(xyz, seen.pixels, abs(across).argmax(axis=1), np.hypot(*across.T))


def edge_gaps_px(
    edges: DepthEdges, distances: Array, lens: CameraModel, camera_from_lidar: Array
) -> Array:
    """For each depth edge in view, the distance to an image edge that runs its way, less its
    slack and up to the reach. The mean is the score, and lower is better."""
    seen = edges_in_view(edges, lens, camera_from_lidar)
    u, v = np.floor(seen.pixels + 0.5).astype(int).T
    return np.clip(distances[seen.layer, v, u] - seen.slack_px, 0, reach_px(lens))


def _strongest_channel(values: Array) -> Array:
    return values if values.ndim == 2 else np.maximum.reduce(cv2.split(values))


class _Scan:
    """A cloud by azimuth and elevation, measured in the steps between its rays."""

    def __init__(self, xyz: Array) -> None:
        self._xyz, range_m = xyz, np.linalg.norm(xyz, axis=1)
        # The index past the end stands for no neighbour.
        self._range_m = np.append(range_m, np.nan)
        azimuth = np.arctan2(xyz[:, 1], xyz[:, 0]) % math.tau % math.tau
        angles = np.column_stack([azimuth, np.arcsin(xyz[:, 2] / range_m)])
        self._steps_rad = _ray_steps_rad(angles)
        self.is_regular = bool(np.isfinite(self._steps_rad).all())
        if self.is_regular:
            self._grid = angles / self._steps_rad
            turn = np.nextafter(math.tau / self._steps_rad[0], np.inf)
            self._tree = cKDTree(self._grid, 32, False, balanced_tree=False, boxsize=(turn, 0))

    def neighbours(self, points: Array | slice, axis: int, steps: int) -> Array:
        places = self._grid[points] + steps * np.eye(2)[axis]
        return self._tree.query(places, distance_upper_bound=_STRAY)[1]

    def edges(self, axis: int, side: int, behind: Array, ahead: Array) -> tuple[Array, Array]:
        range_m = self._range_m[:-1]
        least_m = np.maximum(_LEAST_JUMP_M, _LEAST_JUMP_SHARE * range_m)
        jump_m, slope_m = self._range_m[ahead] - range_m, abs(self._range_m[behind] - range_m)
        # Ground seen at a grazing angle also leaps from ring to ring, but on both sides.
        is_edge = (jump_m > np.maximum(least_m, 4 * slope_m)) & (slope_m < least_m)
        at = np.flatnonzero(is_edge)
        # The outline is not here if the near thing goes on, as it does past a hole in a hedge.
        for steps in (2, 3):
            beyond_m = self._range_m[self.neighbours(at, axis, side * steps)]
            at = at[~(beyond_m < range_m[at] + least_m[at])]
        halfway = np.zeros((len(at), 2))
        halfway[:, axis] = abs(self._grid[ahead[at], axis] - self._grid[at, axis]).clip(max=2) / 2
        if axis == 0:
            against_sky = self._before_gaps(np.isnan(jump_m), slope_m < least_m / 4, side)
            at = np.append(at, against_sky)
            halfway = np.vstack([halfway, np.tile((0.5, 0), (len(against_sky), 1))])
        azimuth, elevation = ((self._grid[at] + side * halfway) * self._steps_rad).T
        level = np.cos(elevation)
        rays = np.column_stack(
            [level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)]
        )
        places = rays * range_m[at, None]
        return places, places - self._xyz[at]

    def _before_gaps(self, is_last: Array, is_smooth: Array, side: int) -> Array:
        """Points before more missing returns in a row than random drop-outs would explain."""
        run = math.log(_CHANCE_OF_FALSE_GAP) / math.log(np.clip(is_last.mean(), 0.1, 0.7))
        at = np.flatnonzero(is_last & is_smooth)
        for steps in range(2, math.ceil(run) + 1):
            at = at[self.neighbours(at, 0, side * steps) == len(self._grid)]
        return at


def _ray_steps_rad(angles: Array) -> Array:
    """The usual angle to the next ray, sideways and upwards."""
    sample = angles[np.random.default_rng(0).integers(len(angles), size=300)]
    tree = cKDTree(angles, 64, False, balanced_tree=False)
    sideways, upwards = abs(angles[tree.query(sample, 128)[1]] - sample[:, None]).T
    return np.array(
        [
            # A second return of one ray is no neighbour.
            np.median(np.where((along > 2 * across) & (along > 2e-4), along, np.inf).min(axis=0))
            for along, across in ((sideways, upwards), (upwards, sideways))
        ]
    )
