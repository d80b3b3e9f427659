"""Scores LiDAR edges against an image under any mount, whereas `score` is valid only near one.

The features come from the whole sweep, and the image is blurred more, so that hill climbing can
start a degree and some decimetres from the best mount.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from carla_sync.alignment.camera_poses import corrected
from carla_sync.alignment.edge_features import (
    EdgeFeatures,
    find_edge_features,
    find_viewpoint,
    join_features,
)
from carla_sync.alignment.score import (
    CHANCE_SHIFTS_DEG,
    COARSE_DEG,
    image_gradients,
    pixel_slopes,
)
from carla_sync.geometry.camera_model import BODY_FROM_OPTICAL, CameraModel
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points

WIDE_DEG = 0.35
# Six of these views, each 60 degrees wide and 120 high, cover the sweep.
_SECTOR = CameraModel(1000, 3000, np.array([[866, 0, 499.5], [0, 866, 1499.5], [0, 0, 1]]))
# Features this near to each other meet an edge by chance together, so they share their weight.
_CELL_DEG = 2.0
_MOST_FEATURES = 9000
_OWN_BODY_M, _ON_GROUND_M, _LEAST_GROUND_SHARE = 3.0, 0.1, 0.1
# Where to look for the viewpoint of a cloud that was merged in the vehicle's frame.
_ROOF_M = (0, 0, 1.5)
_NO_SHIFT = np.zeros((1, 2))
_STEPS = np.vstack([np.zeros(6), np.eye(6), -np.eye(6)])
# Chance is measured to either side of a mount, clear of its own peak.
_CHANCE_SHIFTS_DEG = CHANCE_SHIFTS_DEG * (2, 0.5) + np.sign(CHANCE_SHIFTS_DEG) * (1, 0)


class Position(NamedTuple):
    """Holds a prior on a mount's translation: that a point has a known position in the camera's
    axes, to within a standard deviation."""

    point_m: Array
    in_camera_m: Array
    deviation_m: float

    def error_m(self, mount: Array) -> Array:
        return mount[:3, :3] @ self.point_m + mount[:3, 3] - self.in_camera_m


# Of a camera whose position is not given, only this is assumed: it is about a metre from the LiDAR.
NEAR_THE_LIDAR = Position(np.zeros(3), np.zeros(3), 0.7)


def level_from_lidar(xyz: Array) -> Array:
    """Gives a frame at the LiDAR's viewpoint with z away from the ground. The ground is the plane
    with the most points, among those that are nearer to the LiDAR's own level than to upright."""
    xyz, rng = xyz[np.linalg.norm(xyz, axis=1) > _OWN_BODY_M], np.random.default_rng(0)
    if not len(xyz):
        return np.eye(4)
    viewpoint_m = find_viewpoint(xyz, np.array(_ROOF_M))
    points = rng.choice(xyz, 2000) - viewpoint_m
    a, b, c = rng.choice(points, (3, 500))
    normals = np.cross(b - a, c - a)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-9)
    heights_m = -(a * normals).sum(axis=1)
    counts = (abs(points @ normals.T + heights_m) < _ON_GROUND_M).sum(axis=0)
    # The level ring of a sparse LiDAR is a plane too, but it passes through the viewpoint.
    counts *= (normals[:, 2] ** 2 > 0.5) & (abs(heights_m) > _ON_GROUND_M)
    rotation, best = np.eye(3), counts.argmax()
    if counts[best] > _LEAST_GROUND_SHARE * len(points):
        up = normals[best] * np.sign(heights_m[best])
        left = np.cross(up, (1, 0, 0)) / math.hypot(*up[1:])
        rotation = np.array([np.cross(left, up), left, up])
    return rigid(rotation, -rotation @ viewpoint_m)


def features_all_round(xyz: Array, intensity: Array | None, viewpoint_m: Array) -> EdgeFeatures:
    """Finds the edge features of a whole sweep, in the LiDAR's frame."""
    rotations = Rotation.from_rotvec(np.outer(np.arange(6) * math.tau / 6, (0, 0, 1))).as_matrix()
    views = (inverse(rigid(rotation, viewpoint_m) @ BODY_FROM_OPTICAL) for rotation in rotations)
    found = (find_edge_features(xyz, intensity, _SECTOR, view) for view in views)
    return join_features(found)


class WideFrame:
    """Holds one image's gradients, and the edge features all round the LiDAR in a level frame."""

    def __init__(
        self, features: EdgeFeatures, level: Array, lens: CameraModel, picture_bgr: Array
    ) -> None:
        self.lens, self.picture_bgr = lens, picture_bgr
        xyz = transform_points(level, features.xyz)
        across, (x, y, z) = features.across @ level[:3, :3].T, xyz.T
        level_m = np.hypot(x, y)
        right, down = (across[:, 0] * y - across[:, 1] * x) / level_m, -across[:, 2]
        is_level = abs(down) > abs(right)
        # As in an upright image: change sideways and downwards, then brightening in those ways.
        layer = is_level + 2 * features.is_intensity
        sign = np.where(features.is_intensity, np.sign(np.where(is_level, down, right)), 1)
        column, row = np.degrees(np.arctan2([y, z], [x, level_m])) // _CELL_DEG
        _, cell, sharing = np.unique(
            (column * 1000 + row) * 4 + layer, return_inverse=True, return_counts=True
        )
        weight = sign * features.weight / np.sqrt(sharing[cell])
        for of in (layer == one for one in np.unique(layer)):
            together = np.linalg.norm(np.bincount(cell[of], weight[of]))
            weight[of] *= np.linalg.norm(features.weight[of]) / (together or 1)
        kept = np.argsort(-abs(weight))[:_MOST_FEATURES]
        self.xyz, self.weight = xyz[kept].astype(np.float32), weight[kept].astype(np.float32)
        self.layer = layer[kept]

        gradients, self.per_deg = image_gradients(picture_bgr, lens)
        self.scale = np.divide(gradients[0].shape[::-1], (lens.width, lens.height))
        # By blur, the four layers as the channels of one image.
        self.maps = {}
        for blur_deg in (WIDE_DEG, COARSE_DEG):
            smooth = (cv2.GaussianBlur(g, (0, 0), blur_deg * self.per_deg) for g in gradients)
            self.maps[blur_deg] = np.dstack([one / max(one.std(), 0.001) for one in smooth])

    def layers_at(self, pixels: Array, mount: Array) -> Array:
        """Samples the widely blurred gradients at H x W x 2 pixels. Returns four channels, as an
        upright camera would see them: the horizontal and the vertical gradient, first unsigned and
        then signed."""
        places = ((pixels + 0.5) * self.scale - 0.5).astype(np.float32)
        order, signs = _upright_layers(mount)
        return cv2.remap(self.maps[WIDE_DEG], places, None, cv2.INTER_NEAREST)[..., order] * signs


def _upright_layers(mount: Array) -> tuple[Array, Array]:
    """Returns the order and the signs that turn an image's four gradient layers into an upright
    image's. They change nothing unless the camera is on its side or upside down."""
    x, y = mount[:2, 2]
    if abs(y) >= abs(x):
        return np.arange(4), np.array([1, 1, -np.sign(y), -np.sign(y)], np.float32)
    return np.array([1, 0, 3, 2]), np.array([1, 1, np.sign(x), -np.sign(x)], np.float32)


class Peak(NamedTuple):
    mount: Array
    position: Position
    # The log of its likelihood against chance, less the cost of its position.
    nats: float
    # See `WideScore.breadth`. It is measured only for the search's finalists.
    breadth: float = 0


class WideScore:
    """Scores the features that are in view under one mount, in standard deviations of chance."""

    def __init__(self, frames: Sequence[WideFrame], mount: Array, blur_deg: float) -> None:
        self._mount, self._blur_deg, self._parts = mount, blur_deg, []
        # As in `Score`. A little is added, so that it can be inverted with nothing in view.
        self._metric = np.diag([1e-3] * 3 + [1e-6] * 3)
        order, signs = _upright_layers(mount)
        self._chance_shifts_deg = _CHANCE_SHIFTS_DEG.take(order[:2], axis=1)
        for frame in frames:
            if not len(of := frame.lens.in_view(transform_points(mount, frame.xyz)).indices):
                continue
            pixels, slopes = pixel_slopes(frame.lens, mount, frame.xyz[of])
            layer, weight = order[frame.layer[of]], frame.weight[of] * signs[frame.layer[of]]
            across = slopes[:6, np.arange(len(of)), layer % 2] / frame.lens.focal_px
            self._metric += across * abs(weight) @ across.T / abs(weight).sum() / len(frames)
            terms = np.concatenate([slopes[:6] * frame.scale, [(pixels + 0.5) * frame.scale - 0.5]])
            picks = 4 * np.arange(len(of)) + layer
            self._parts.append((frame, terms.reshape(7, -1).astype(np.float32), picks, weight))

    def climb(self, position: Position) -> Peak:
        """Hill-climbs from this mount to a local maximum of the score, under a prior on the
        camera's position. Like `Fitter`, it steps along the principal axes of the features' motion
        in the image."""
        blur_rad, end = math.radians(self._blur_deg), np.zeros(6)
        error_m, point_m = position.error_m(self._mount), self._mount[:3, :3] @ position.point_m
        if position is not NEAR_THE_LIDAR:
            # Go to the given position, and rotate so that the features move as little as they can.
            end[3:] = -error_m
            end[:3] = np.linalg.solve(self._metric[:3, :3], self._metric[:3, 3:] @ error_m)
        metric = self._metric + np.diag([0] * 3 + [(blur_rad / position.deviation_m) ** 2] * 3)
        values, axes = np.linalg.eigh(metric)
        by_chance = self._under(end[None], self._chance_shifts_deg)
        usual, deviation = by_chance.mean(), by_chance.std() or 1
        for share in (1.2, 0.6, 0.3):
            steps = share * blur_rad * _STEPS @ (axes / np.sqrt(values)).T
            for _ in range(8):
                tried = end + steps
                heights = (self._under(tried) - usual) / deviation
                errors_m = error_m + tried[:, 3:] + np.cross(tried[:, :3], point_m)
                squares = np.square(errors_m / position.deviation_m).sum(axis=1)
                nats = (heights * abs(heights) - squares) / 2
                end = tried[best := nats.argmax()]
                if not best:
                    break
        return Peak(corrected(self._mount, end), position, float(nats[best]))

    def breadth(self) -> float:
        """Says how broadly the image supports this mount, in standard deviations of chance.

        A few long lines that meet by chance can give a high score, but a true mount gains a little
        everywhere. So the gains of the image's cells are summed and divided by their own norm. If
        the gains are chance and independent, that ratio has tails no heavier than a normal
        distribution's, however heavy their own are. Frames share the cells, so repeating a scene
        adds nothing.
        """
        gains = defaultdict[complex, float](float)
        shifts_deg = np.vstack([_NO_SHIFT, self._chance_shifts_deg])
        samples = self._samples(np.zeros((1, 6)), shifts_deg)
        for (frame, terms, _, weight), levels in zip(self._parts, samples, strict=True):
            cells = (terms[-1] // (_CELL_DEG * frame.per_deg)).astype(float).view(complex)
            own = weight * (levels[0] - levels[1:].mean(axis=0))
            for cell, gain in zip(cells.tolist(), own.tolist(), strict=True):
                gains[cell] += gain
        return sum(gains.values()) / (math.hypot(*gains.values()) or 1)

    def _under(self, changes: Array, shifts_deg: Array = _NO_SHIFT) -> Array:
        """Scores K changes of the mount, or one change under K shifts of the image."""
        totals = np.zeros(max(len(changes), len(shifts_deg)))
        for part, levels in zip(self._parts, self._samples(changes, shifts_deg), strict=True):
            totals += levels @ part[-1]
        return totals

    def _samples(self, changes: Array, shifts_deg: Array) -> Iterator[Array]:
        """Yields, for each frame, the K x N gradients at its features."""
        factors = np.column_stack([changes, np.ones(len(changes))]).astype(np.float32)
        for frame, terms, picks, _ in self._parts:
            # As complex numbers, the pixels take a shift several times as fast.
            shifts = (frame.per_deg * shifts_deg).astype(np.float32).view(np.complex64)
            shifted = (factors @ terms).view(np.complex64) + shifts
            places = shifted.view(np.float32).reshape(len(shifted), -1, 2)
            levels = cv2.remap(frame.maps[self._blur_deg], places, None, cv2.INTER_NEAREST)
            yield levels.reshape(len(shifted), -1).take(picks, axis=1)
