"""Places where a LiDAR expects an image to change, and maps of where the image does.

Outlines of things and poles show as jumps in range. Lane markings and signs show as steps in
intensity, and what is brighter to a LiDAR is mostly brighter to a camera too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from carla_sync.alignment import edges
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, transform_points

LEAST_CUES = 50
# Rings lie further apart than the rays of one ring, and intensity is less sure than range.
_BETWEEN_RINGS, _INTENSITY = 0.5, 0.5
# A few centimetres of error in the mount move nearer cues by a third of a degree or more.
_NEAR_M = 8.0
# Neighbours on one surface differ in range by less than this share: in a ring, and between rings.
_SAME_SURFACE = (0.05, 0.2)
_LEAST_CONTRAST = 0.05
_MOST_STEPS = 2000
# So that a handful of cues does not count as much as hundreds.
_FEW = 10.0

_PIXELS_PER_DEG, _MOST_PIXELS = 10.0, 600_000
_NOISE_BLUR_DEG, _SURROUNDINGS_DEG = 0.08, 2.0
# In grey levels, and in relative change a pixel: below these an image shows mostly noise.
_DARK, _FLAT = 20.0, 0.003
_SATURATION = 3.0
# A map holds standard scores as bytes.
ZERO_LEVEL, LEVELS_PER_UNIT = 128, 16


class Cues(NamedTuple):
    """In the LiDAR's frame."""

    xyz: Array
    # N x 3: half the way between the two rays, towards the brighter one if `is_signed`.
    across: Array
    weight: Array
    # Whether the image must get brighter that way, or only change.
    is_signed: Array

    def strongest(self, count: int) -> "Cues":
        kept = np.argsort(-self.weight, kind="stable")[:count]
        return Cues(*(column[kept] for column in self))


class Maps(NamedTuple):
    # 4 x H x W: change sideways and downwards, then brightening to the right and downwards.
    layers: Array
    # Of a map, per pixel of the image, in width and height.
    scale: Array


def find_cues(
    xyz: Array, intensity: Array | None, lens: CameraModel, camera_from_lidar: Array
) -> Cues:
    """From N x 3 valid points."""
    near = edges.near_view(xyz, lens, camera_from_lidar)
    xyz = xyz[near].astype(float)
    places, across = edges.depth_edges(xyz)
    is_level = abs(across[:, 2]) > np.hypot(*across[:, :2].T)
    kinds = [
        (Cues(places[of], across[of], np.ones(of.sum()), np.zeros(of.sum(), bool)), share)
        for of, share in ((~is_level, 1.0), (is_level, _BETWEEN_RINGS))
    ]
    if intensity is not None:
        steps = _intensity_steps(xyz, intensity[near].astype(float))
        kinds += zip(steps, (_INTENSITY, _INTENSITY * _BETWEEN_RINGS), strict=False)
    found = []
    for cues, share in kinds:
        seen = lens.in_view(transform_points(camera_from_lidar, cues.xyz))
        cues = Cues(*(column[seen.indices] for column in cues))
        weight = cues.weight / (1 + _NEAR_M**2 / np.square(cues.xyz).sum(axis=1))
        found.append(cues._replace(weight=share * weight / math.sqrt(weight @ weight + _FEW)))
    return Cues(*map(np.concatenate, zip(*found, strict=True)))


def image_maps(picture: Array, lens: CameraModel, blurs_deg: Sequence[Array]) -> list[Maps]:
    """Of an 8-bit BGR image. Each blur is 2 x 2, sideways and downwards for each of the two
    directions of change. Slopes count against their surroundings, so foliage does not win."""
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

    small = cv2.resize(picture, tuple(size.tolist()), interpolation=cv2.INTER_AREA)
    levels = cv2.LUT(small, np.log(np.arange(256, dtype=np.float32) + _DARK))
    colours = cv2.split(cv2.GaussianBlur(levels, (0, 0), _NOISE_BLUR_DEG * per_deg))
    changes, brightenings = [], []
    for axis in (0, 1):
        slopes = [cv2.Sobel(c, cv2.CV_32F, 1 - axis, axis, scale=1 / 8) for c in colours]
        change = relative(np.maximum.reduce(np.abs(slopes)))
        changes.append(change - surroundings(change))
        brightenings.append(relative(np.mean(slopes, axis=0)))
    return [
        Maps(
            np.array(
                [_scores(m, blur[i % 2] * per_deg) for i, m in enumerate(changes + brightenings)]
            ),
            size / (lens.width, lens.height),
        )
        for blur in blurs_deg
    ]


def _scores(values: Array, blur_px: Array) -> Array:
    smooth = cv2.GaussianBlur(values, (0, 0), sigmaX=blur_px[0], sigmaY=blur_px[1])
    levels = smooth * (LEVELS_PER_UNIT / max(float(smooth.std()), 0.01)) + (ZERO_LEVEL + 0.5)
    return levels.clip(0, 255).astype(np.uint8)


def _intensity_steps(xyz: Array, intensity: Array) -> list[Cues]:
    intensity = np.nan_to_num(intensity, posinf=0).clip(min=0)
    if not intensity.any():
        return []
    # Drivers scale intensity as they like, so only ratios count.
    level = np.log(intensity / np.median(intensity[intensity > 0]) + 0.3)
    range_m, found = np.linalg.norm(xyz, axis=1), []
    for pairs, share in zip(edges.ray_pairs(xyz), _SAME_SURFACE, strict=False):
        one, other = pairs[:, abs(np.subtract(*range_m[pairs])) < share * range_m[pairs[0]]]
        step = level[other] - level[one]
        usual = max(np.percentile(abs(step), 90) if len(step) else 0, 2 * _LEAST_CONTRAST)
        kept = np.argsort(-abs(step))[: min(_MOST_STEPS, (abs(step) > _LEAST_CONTRAST).sum())]
        one, other, step = one[kept], other[kept], step[kept]
        across = np.sign(step)[:, None] * (xyz[other] - xyz[one]) / 2
        middle = (xyz[one] + xyz[other]) / 2
        found.append(Cues(middle, across, np.tanh(abs(step) / usual), np.ones(len(step), bool)))
    return found
