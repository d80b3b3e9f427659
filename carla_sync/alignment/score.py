"""Scores how well edge features lie on an image's gradients. Higher is better, and chance is 0.

The score is the weighted sum of the gradient at each feature. For people to read, a frame also
gives each depth edge's distance to the nearest image edge, in pixels.
"""

import copy
import math
from collections.abc import Sequence
from functools import cached_property, reduce

import cv2
import numpy as np
from scipy.sparse import csr_matrix

from carla_sync.alignment.camera_poses import AS_GIVEN, Exposure, Velocity
from carla_sync.alignment.edge_features import Neighbour, gather_edge_features
from carla_sync.alignment.image_edges import ImageEdges
from carla_sync.dataset.lidars.sweeps import Sweep
from carla_sync.geometry.camera_model import NEAR_M, CameraModel
from carla_sync.geometry.transforms import Array, inverse, transform_points

# Neighbouring features have correlated errors, so the statistics treat each vertical strip of the
# image as one sample.
STRIPS = 16
# A wide blur lets a coarse grid find the score's maximum, and a narrow one locates it precisely.
COARSE_DEG, FINE_DEG = 0.2, 0.05
SEARCH_DEG, GRID_STEP_DEG = 4.0, 0.4
# The indices of two optional numbers after a correction's seven: the relative error of the focal
# length, and a radial distortion, as a further relative error at the image's left and right edges.
LENS = [7, 8]
# Frames whose gradients, at this many pixels a degree, correlate this well show one scene.
_SCENE_PIXELS_PER_DEG, _SAME_SCENE = 2.0, 0.7
# An edge may lie anywhere between two rays.
_BLUR_PER_RAY_STEP = 0.3
_PIXELS_PER_DEG, _MOST_PIXELS = 10.0, 600_000
_NOISE_BLUR_DEG, _SURROUNDINGS_DEG = 0.08, 2.0
# In grey levels, and in relative change a pixel: below these an image shows mostly noise.
_DARK, _FLAT = 20.0, 0.003
_SATURATION = 3.0
# A map holds standard scores as bytes.
_ZERO_LEVEL, _LEVELS_PER_UNIT = 128, 16
# remap takes fewer than 32,767 rows.
_SAMPLES_AT_ONCE = 32_000
_NUDGE = 1e-5
# A spiral that covers the search's reach evenly, and lines up with no row or column of the image.
_SPIRAL = SEARCH_DEG * np.sqrt(np.arange(1, 129) / 128) * np.exp(2.4j * np.arange(128))
CHANCE_SHIFTS_DEG = np.column_stack([_SPIRAL.real, _SPIRAL.imag]).astype(np.float32)
_PATCH_DEG = 3.0


def rotation_grid(reach_deg: float, step_deg: float) -> Array:
    """Returns a grid of all rotations up to `reach_deg`, as K corrections with the smallest
    first."""
    count = int(reach_deg / step_deg)
    grid = step_deg * (np.indices([2 * count + 1] * 3).reshape(3, -1).T - count)
    size_deg = np.linalg.norm(grid, axis=1)
    kept = np.argsort(size_deg, kind="stable")[: (size_deg <= reach_deg).sum()]
    return np.pad(np.radians(grid[kept]), ((0, 0), (0, 4)))


ROTATION_GRID = rotation_grid(SEARCH_DEG, GRID_STEP_DEG)


class Observation:
    """Holds one sweep's edge features and one image's gradients, ready to be scored under any small
    correction."""

    def __init__(
        self,
        exposure: Exposure,
        sweep: Sweep,
        picture_bgr: Array,
        neighbours: Sequence[Neighbour] = (),
    ) -> None:
        lens, pose, uncompensated = exposure.view()
        self.exposure, self.sweep, self.picture_bgr = exposure, sweep, picture_bgr
        # Why motion between sweep and exposure is not ruled out. Empty if it is.
        self.uncompensated = uncompensated if exposure.after_sweep_s else ""
        # The two numbers of LENS, which every score of this frame allows for.
        self.lens_error = np.zeros(len(LENS))
        self.has_point_times = sweep.offsets_s is not None
        self.features = found = gather_edge_features(sweep, neighbours, lens, pose)
        pixels, self._across_px = found.in_image(lens, pose)
        axis = abs(self._across_px).argmax(axis=1)
        across_px = self._across_px[np.arange(len(axis)), axis]
        self.layer = axis + 2 * found.is_intensity
        self.weight = np.where(found.is_intensity & (across_px < 0), -1, 1) * found.weight
        self.strip = (pixels[:, 0] * STRIPS / lens.width).astype(int).clip(0, STRIPS - 1)

        gradients, per_deg = image_gradients(picture_bgr, lens)
        # The pixels of a map for each pixel of the image, in width and height.
        self.scale = np.divide(gradients[0].shape[::-1], (lens.width, lens.height))
        steps_deg = np.degrees(2 * abs(across_px) / lens.focal_px)
        usual_deg = [np.median(steps_deg[axis == a]) if a in axis else 0 for a in (0, 1)]
        spread_deg = _BLUR_PER_RAY_STEP * np.diag(usual_deg)
        # The angle between rays, sideways and then upwards.
        self.ray_steps_rad = np.radians(usual_deg)
        size = np.ceil(np.array(gradients[0].shape[::-1]) * _SCENE_PIXELS_PER_DEG / per_deg)
        small = cv2.resize(gradients[0], tuple(map(int, size)), interpolation=cv2.INTER_AREA)
        self.signature = small.ravel() / (np.linalg.norm(small) or 1)
        # The blurred gradient images, by blur and layer.
        self.maps = {
            (blur, layer): score_map(
                gradients[layer], np.hypot(blur, spread_deg[layer % 2]) * per_deg
            )
            for blur in (COARSE_DEG, FINE_DEG)
            for layer in np.unique(self.layer).tolist()
        }
        places = ((pixels + 0.5) * self.scale - 0.5).astype(np.float32)
        # Each layer, its features, and their N x STRIPS weights for a map's levels.
        self.by_layer: list[tuple[int, Array, Array]] = []
        for layer in np.unique(self.layer).tolist():
            of, levels = np.flatnonzero(self.layer == layer), self.maps[COARSE_DEG, layer]
            weight = _whitened(self.weight[of], levels, places[of], self.strip[of], per_deg)
            by_strip = weight[:, None] * np.eye(STRIPS)[self.strip[of]] / _LEVELS_PER_UNIT
            self.weight[of] = weight
            self.by_layer.append((layer, of, by_strip.astype(np.float32)))

    @cached_property
    def grid_scores(self) -> Array:
        """Returns the score under each rotation of ROTATION_GRID, cached for sliding windows."""
        return Score([self]).coarse_totals(ROTATION_GRID)

    def deskewed(self, period_s: float) -> "Observation":
        """Returns a copy that is de-skewed for a LiDAR that spins clockwise once in `period_s` (or
        anticlockwise, if negative) and faces the camera's way at the sweep's time."""
        mount, xyz = self.exposure.mount, self.features.xyz
        linear_m_s, angular_rad_s = self.exposure.velocity or np.zeros((2, 3))
        azimuth = np.angle((xyz[:, 0] + 1j * xyz[:, 1]) * complex(mount[2, 0], -mount[2, 1]))
        seen = transform_points(mount, xyz)
        seen -= (
            (linear_m_s + np.cross(angular_rad_s, seen)) * azimuth[:, None] * period_s / math.tau
        )
        xyz = transform_points(inverse(mount), seen)
        return self.changed(features=self.features._replace(xyz=xyz))

    def changed(self, **attributes: object) -> "Observation":
        """Returns a copy with these attributes replaced, and with no cached scores."""
        other = copy.copy(self)
        vars(other).update(attributes)
        vars(other).pop("grid_scores", None)
        return other

    def gaps_px(self, correction: Array = AS_GIVEN, strips: Array | None = None) -> Array:
        """Returns the distance from each depth edge in view to the nearest image edge of the same
        orientation, minus half the spacing of the two LiDAR rays on either side of the edge."""
        lens, pose, _ = self.exposure.view(correction)
        of = np.flatnonzero((self.layer < 2) & (True if strips is None else strips[self.strip]))
        seen = lens.in_view(transform_points(pose, self.features.xyz[of]))
        return self._image_edges.gaps_px(seen.pixels, self._across_px[of[seen.indices]])

    @cached_property
    def _image_edges(self) -> ImageEdges:
        return ImageEdges(self.picture_bgr, self.exposure.lens)


def count_scenes(observations: Sequence[Observation]) -> int:
    """Counts the frames that show different scenes. A vehicle that stands still records only
    one."""
    scenes: list[Array] = []
    for signature in (one.signature for one in observations):
        if not any(len(s) == len(signature) and s @ signature > _SAME_SCENE for s in scenes):
            scenes.append(signature)
    return len(scenes)


class Score:
    """Scores several observations under corrections near `centre`. The projection is linearised
    there, so thousands of corrections take one matrix product and one look-up."""

    def __init__(self, observations: Sequence[Observation], centre: Array = AS_GIVEN) -> None:
        """If `centre` ends in two more zeros, the changes also have the two numbers of LENS."""
        # A matrix: the weighted mean square by which a change moves the features, in radians.
        self.metric = np.zeros((len(centre), len(centre)))
        self.centre, self._parts = centre, []
        for one in observations:
            lens, pose, _ = one.exposure.view(centre)
            pixels, slopes = pixel_slopes(lens, pose, one.features.xyz, one.exposure.velocity)
            if len(centre) > len(slopes) or one.lens_error.any():
                by_lens = _lens_slopes(lens, pixels)
                pixels = pixels + np.tensordot(one.lens_error, by_lens, 1)
                slopes = np.concatenate([slopes, by_lens])[: len(centre)]
            share = abs(one.weight) / (abs(one.weight).sum() or 1) / len(observations)
            across = slopes[:, np.arange(len(pixels)), one.layer % 2] / lens.focal_px
            self.metric += across * share @ across.T
            terms = np.concatenate([slopes * one.scale, [(pixels + 0.5) * one.scale - 0.5]])
            for layer, of, by_strip in one.by_layer:
                flat = terms.take(of, axis=1).reshape(len(terms), -1).astype(np.float32)
                self._parts.append((one.maps, layer, flat, by_strip))

    def under(self, changes: Array, blur_deg: float = FINE_DEG) -> Array:
        """Scores K corrections, given as changes from `centre`. The result is K x STRIPS, with a
        score for each vertical strip of the image."""
        factors = np.column_stack([changes, np.ones(len(changes))]).astype(np.float32)
        scores = np.zeros((len(changes), STRIPS))
        for maps, layer, terms, weights in self._parts:
            batch = _SAMPLES_AT_ONCE // len(weights)
            for first in range(0, len(changes), batch):
                places = (factors[first : first + batch] @ terms).reshape(-1, len(weights), 2)
                levels = sampled(maps[blur_deg, layer], places, cv2.INTER_LINEAR)
                scores[first : first + batch] += levels @ weights
        return scores

    def coarse_totals(self, changes: Array) -> Array:
        """Returns the total score of each of K changes from `centre`, on the coarsely blurred
        gradients. That blur is wider than a pixel, so no interpolation is needed."""
        factors = np.column_stack([changes, np.ones(len(changes))]).astype(np.float32)
        totals = np.zeros(len(changes))
        for maps, layer, terms, by_strip in self._parts:
            batch, weights = _SAMPLES_AT_ONCE // len(by_strip), by_strip.sum(axis=1)
            for first in range(0, len(changes), batch):
                places = (factors[first : first + batch] @ terms).reshape(-1, len(weights), 2)
                levels = sampled(maps[COARSE_DEG, layer], places, cv2.INTER_NEAREST)
                totals[first : first + batch] += levels @ weights
        return totals

    def at_centre(self, blur_deg: float = FINE_DEG) -> Array:
        return self.under(AS_GIVEN[None], blur_deg)[0]


def pixel_slopes(
    lens: CameraModel, pose: Array, points: Array, velocity: Velocity | None = None
) -> tuple[Array, Array]:
    """Projects LiDAR points, and returns their N x 2 pixels and the 7 x N x 2 derivatives of those
    pixels by the seven numbers of a correction."""
    xyz = transform_points(pose, points)
    xyz[:, 2] = np.maximum(xyz[:, 2], NEAR_M)
    linear_m_s, angular_rad_s = velocity or np.zeros((2, 3))
    pixels = lens.project(xyz)
    # By metre along x, y and z.
    by_x, by_y, by_z = (lens.project(xyz + _NUDGE * np.eye(3)[:, None]) - pixels) / _NUDGE
    x, y, z = (xyz - pose[:3, 3]).T[..., None]
    vx, vy, vz = -(linear_m_s + np.cross(angular_rad_s, xyz)).T[..., None]
    by_rotation = y * by_z - z * by_y, z * by_x - x * by_z, x * by_y - y * by_x
    return pixels, np.array([*by_rotation, by_x, by_y, by_z, vx * by_x + vy * by_y + vz * by_z])


def _lens_slopes(lens: CameraModel, pixels: Array) -> Array:
    """Returns the 2 x N x 2 derivatives of pixels by the two numbers of LENS."""
    outwards = pixels - lens.k[:2, 2]
    squares = np.square(outwards / (lens.width / 2)).sum(axis=1, keepdims=True)
    return np.array([outwards, outwards * squares])


def _whitened(weight: Array, levels: Array, places: Array, strip: Array, per_deg: float) -> Array:
    """Returns the features' weights, lowered where they are correlated. Features along one pole
    meet an edge by chance all at once, and would drown the rest. So each patch, each strip and then
    the whole layer counts for less, by as much as its score varies more when misplaced than that of
    independent features would."""
    shifted = places + np.float32(per_deg) * CHANCE_SHIFTS_DEG[:, None]
    by_chance = sampled(levels, shifted, cv2.INTER_NEAREST).T / _LEVELS_PER_UNIT
    patch = np.floor(places / (_PATCH_DEG * per_deg)) @ (1, 4096)
    size = np.linalg.norm(weight)
    for names in (patch, strip, np.zeros(len(weight))):
        group = np.unique(names, return_inverse=True)[1]
        weight = weight * size / np.linalg.norm(weight)
        scores = csr_matrix((weight, (group, np.arange(len(group))))) @ by_chance
        excess = scores.std(axis=1) / np.sqrt(np.bincount(group, weight**2))
        weight = weight / np.maximum(excess, 1)[group]
    return weight


def image_gradients(picture_bgr: Array, lens: CameraModel) -> tuple[list[Array], float]:
    """Returns four gradient images (change sideways and downwards, then brightening to the right
    and downwards) and their pixels per degree. Gradients are relative to their surroundings, so
    that foliage does not dominate."""
    full_per_deg = lens.focal_px * math.radians(1)
    most = math.sqrt(_MOST_PIXELS / (lens.width * lens.height))
    shrink = min(_PIXELS_PER_DEG / full_per_deg, most, 1.0)
    size = np.maximum(np.rint(shrink * np.array([lens.width, lens.height])), 1).astype(int)
    per_deg = shrink * full_per_deg
    window = (int(_SURROUNDINGS_DEG * per_deg) | 1,) * 2

    def surroundings(values: Array) -> Array:
        return cv2.blur(cv2.blur(values, window), window)

    def relative(slope: Array) -> Array:
        return np.tanh(slope / (_SATURATION * (surroundings(abs(slope)) + _FLAT)))

    small = cv2.resize(picture_bgr, tuple(size.tolist()), interpolation=cv2.INTER_AREA)
    levels = cv2.LUT(small, np.log(np.arange(256, dtype=np.float32) + _DARK))
    colours = cv2.split(cv2.GaussianBlur(levels, (0, 0), _NOISE_BLUR_DEG * per_deg))
    changes, brightenings = [], []
    for axis in (0, 1):
        slopes = [cv2.Sobel(c, cv2.CV_32F, 1 - axis, axis, scale=1 / 8) for c in colours]
        change = relative(reduce(np.maximum, map(abs, slopes)))
        changes.append(change - surroundings(change))
        brightenings.append(relative(reduce(np.add, slopes) / len(slopes)))
    return changes + brightenings, per_deg


def score_map(gradient: Array, blur_px: Array) -> Array:
    smooth = cv2.GaussianBlur(gradient, (0, 0), sigmaX=blur_px[0], sigmaY=blur_px[1])
    gain = _LEVELS_PER_UNIT / max(cv2.meanStdDev(smooth)[1].item(), 0.01)
    return cv2.addWeighted(smooth, gain, smooth, 0, _ZERO_LEVEL, dtype=cv2.CV_8U)


def sampled(levels: Array, places: Array, interpolation: int) -> Array:
    found = cv2.remap(levels, places, None, interpolation, borderValue=_ZERO_LEVEL)
    return found - np.float32(_ZERO_LEVEL)
