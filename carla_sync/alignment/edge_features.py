"""Finds edge features in a LiDAR sweep: the points at which an image should have an edge too.

Outlines of things and poles show as jumps in range: depth edges. Lane markings and signs show as
steps in intensity, and what is brighter to a LiDAR is mostly brighter to a camera too.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from carla_sync.alignment.ray_grid import RayGrid, ray_steps_rad
from carla_sync.dataset.lidars.sweeps import INTENSITY_FIELDS, Sweep
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, inverse, take_points, transform_points

_LEAST_POINTS, _MOST_FEATURES = 200, 6000
# Nearer returns are noise, and nearer edges are mostly the vehicle's own bonnet and mirrors.
_NEAREST_M, _NEAREST_EDGE_M = 1.0, 3.0
# Points a little beyond the image are searched too, so that the crop makes no edge in it.
_MARGIN_SHARE = 0.15
_LEAST_JUMP_M, _LEAST_JUMP_SHARE = 0.4, 0.08
_CHANCE_OF_FALSE_GAP = 1e-4
# Neighbours on one surface differ in range by less than this share: in a ring, and between rings.
_SAME_SURFACE = (0.05, 0.2)
_LEAST_CONTRAST, _MOST_STEPS = 0.05, 2000
# Rings lie further apart than the rays of one ring, and intensity is less sure than range.
_BETWEEN_RINGS, _INTENSITY = 0.5, 0.5
# A few centimetres of error in the mount move nearer features by a third of a degree or more.
_NEAR_M = 8.0
# This keeps a handful of features from counting as much as hundreds.
_FEW = 10.0
# A point hides another that lies this close in direction and a tenth further away.
_SAME_RAY_RAD, _HIDING_SHARE = math.radians(0.2), 0.1
# Seen from its own sensor, a cloud hides only a few of its points, along outlines.
_USUALLY_HIDDEN = 0.02
_VIEWPOINT_STEPS_M = (0.4, 0.2, 0.1)
# What stands still has a point of the next sweep this near, plus this share of its range.
_SAME_PLACE_M, _SAME_PLACE_SHARE = 0.1, 0.015
# A sweep with fewer depth edges borrows its neighbours' features.
_ENOUGH_DEPTH_EDGES = 500


class EdgeFeatures(NamedTuple):
    """Holds the depth edges and intensity steps of a sweep, in the LiDAR's frame."""

    xyz: Array
    # N x 3: half the way between the two rays; for a step in intensity, towards the brighter.
    across: Array
    weight: Array
    # At a step in intensity the image must get brighter that way. At a depth edge it only changes.
    is_intensity: Array

    def take(self, which: Array) -> "EdgeFeatures":
        return EdgeFeatures(*(column[which] for column in self))

    def in_image(self, lens: CameraModel, camera_from_lidar: Array) -> tuple[Array, Array]:
        """Projects the features into an image. Returns their N x 2 pixels, and the N x 2 vectors in
        pixels that point across each edge."""
        ends = self.xyz, self.xyz + self.across
        pixels, ahead = (lens.project(transform_points(camera_from_lidar, xyz)) for xyz in ends)
        return pixels, ahead - pixels


class Neighbour(NamedTuple):
    """Holds the sweep just before or after another one, with its relative pose."""

    sweep: Sweep
    # The transform from this sweep's frame to the other's.
    pose: Array


def gather_edge_features(
    sweep: Sweep, neighbours: Sequence[Neighbour], lens: CameraModel, camera_from_lidar: Array
) -> EdgeFeatures:
    """Finds a sweep's edge features with the help of the neighbouring sweeps. The neighbours show
    which features are on things that move, such as the vehicle's own body, and their rays fill in a
    sparse sweep."""

    def find(of: Sweep, pose: Array) -> EdgeFeatures:
        found = find_edge_features(
            of.xyz, of.field(*INTENSITY_FIELDS), lens, camera_from_lidar @ pose
        )
        return found._replace(
            xyz=transform_points(pose, found.xyz), across=found.across @ pose[:3, :3].T
        )

    def still(features: EdgeFeatures, clouds: Sequence[Array]) -> EdgeFeatures:
        xyz = np.vstack(clouds)
        xyz = xyz[
            lens.in_view(
                transform_points(camera_from_lidar, xyz), _MARGIN_SHARE * lens.focal_px
            ).indices
        ]
        apart_m = cKDTree(xyz, 32, False, balanced_tree=False).query(features.xyz)[0]
        range_m = np.linalg.norm(features.xyz, axis=1)
        return features.take(apart_m < _SAME_PLACE_M + _SAME_PLACE_SHARE * range_m)

    own = find(sweep, np.eye(4))
    if not neighbours:
        return own
    kept = still(own, [transform_points(pose, other.xyz) for other, pose in neighbours])
    if kept.weight.sum() < own.weight.sum() / 2:
        return own  # the poses are poor, or the neighbours empty
    if (~kept.is_intensity).sum() >= _ENOUGH_DEPTH_EDGES:
        return kept
    joined = join_features([kept, *(still(find(*other), [sweep.xyz]) for other in neighbours)])
    return joined._replace(weight=joined.weight / (1 + len(neighbours)))


def find_edge_features(
    xyz: Array, intensity: Array | None, lens: CameraModel, camera_from_lidar: Array
) -> EdgeFeatures:
    """Finds the edge features in the camera's view, from N x 3 valid points in any order.
    Neighbouring rays are found by direction, so no ring field is needed."""
    in_camera = transform_points(camera_from_lidar, xyz)
    near = lens.in_view(in_camera, _MARGIN_SHARE * lens.focal_px).indices
    xyz = take_points(xyz, near)
    viewpoint = find_viewpoint(xyz, inverse(camera_from_lidar)[:3, 3])
    xyz = xyz - viewpoint
    beyond = np.flatnonzero(np.linalg.norm(xyz, axis=1) > _NEAREST_M)
    near, xyz = near[beyond], take_points(xyz, beyond)
    intensity = np.zeros(len(near)) if intensity is None else intensity[near].astype(float)
    found = [EdgeFeatures(np.empty((0, 3)), np.empty((0, 3)), np.empty(0), np.empty(0, bool))]
    for kind, share in _kinds(xyz, intensity):
        placed = kind._replace(
            xyz=kind.xyz + viewpoint,
            weight=kind.weight / (1 + _NEAR_M**2 / np.square(kind.xyz).sum(axis=1)),
        ).take(np.linalg.norm(kind.xyz, axis=1) > _NEAREST_EDGE_M)
        seen = placed.take(lens.in_view(transform_points(camera_from_lidar, placed.xyz)).indices)
        size = math.sqrt(seen.weight @ seen.weight + _FEW)
        found.append(seen._replace(weight=share * seen.weight / size))
    features = join_features(found)
    return features.take(np.argsort(-features.weight, kind="stable")[:_MOST_FEATURES])


def find_viewpoint(xyz: Array, camera_m: Array) -> Array:
    """Returns where the points were seen from. A ray stops at the first surface, so from the sensor
    no point hides another. That is the origin, unless the cloud was merged in the vehicle's
    frame."""
    if len(xyz) < _LEAST_POINTS or (at_origin := _hidden(xyz, np.zeros(3))) <= _USUALLY_HIDDEN:
        return np.zeros(3)
    place, hidden = camera_m, _hidden(xyz, camera_m)
    for step_m in _VIEWPOINT_STEPS_M:
        for _ in range(10):
            around = place + step_m * np.vstack([np.eye(3), -np.eye(3)])
            shares = [_hidden(xyz, other) for other in around]
            if min(shares) >= hidden:
                break
            place, hidden = around[np.argmin(shares)], min(shares)
    # Foliage and second returns hide points from everywhere.
    return place if hidden < at_origin / 4 else np.zeros(3)


def _hidden(xyz: Array, viewpoint: Array) -> float:
    """Returns the share of points that another point hides from this viewpoint."""
    x, y, z = (xyz - viewpoint.astype(xyz.dtype)).T
    level_m = np.hypot(x, y)
    column, row = (np.rint(np.arctan2(*of) / _SAME_RAY_RAD) for of in ((y, x), (z, level_m)))
    order = np.argsort(ray := column * 4096 + row)
    ray, range_m = ray[order], np.hypot(level_m, z)[order]
    is_apart = abs(np.diff(range_m)) > _HIDING_SHARE * range_m[1:]
    return float((is_apart & (ray[1:] == ray[:-1])).mean())


def _kinds(xyz: Array, intensity: Array) -> Iterator[tuple[EdgeFeatures, float]]:
    """Yields the depth edges and then the intensity steps, each along and between the rings, with
    the weight of that kind in the score."""
    if len(xyz) < _LEAST_POINTS or not (scan := _Scan(xyz)).is_regular:
        return
    neighbours = [[scan.rays.neighbours(axis, side) for side in (-1, 1)] for axis in (0, 1)]
    outlines = join_features(
        scan.depth_edges(axis, side, *neighbours[axis][::side])
        for axis in (0, 1)
        for side in (1, -1)
    )
    is_level = abs(outlines.across[:, 2]) > np.hypot(*outlines.across[:, :2].T)
    yield outlines.take(~is_level), 1.0
    yield outlines.take(is_level), _BETWEEN_RINGS
    intensity = np.nan_to_num(intensity, posinf=0).clip(min=0)
    if intensity.any():
        # Drivers scale intensity as they like, so only ratios count.
        level = np.log(intensity / np.median(intensity[intensity > 0]) + 0.3)
        yield scan.intensity_steps(0, neighbours[0][1], level), _INTENSITY
        yield scan.intensity_steps(1, neighbours[1][1], level), _INTENSITY * _BETWEEN_RINGS


def join_features(parts: Iterable[EdgeFeatures]) -> EdgeFeatures:
    return EdgeFeatures(*map(np.concatenate, zip(*parts, strict=True)))


class _Scan:
    """Indexes a cloud by azimuth and elevation, measured in the steps between its rays."""

    def __init__(self, xyz: Array) -> None:
        self._xyz, range_m = xyz, np.linalg.norm(xyz, axis=1)
        # The index past the end stands for no neighbour.
        self._range_m = np.append(range_m, np.nan)
        azimuth = np.arctan2(xyz[:, 1], xyz[:, 0]) % math.tau % math.tau
        angles = np.column_stack([azimuth, np.arcsin(xyz[:, 2] / range_m)])
        self._steps_rad = ray_steps_rad(angles)
        self.is_regular = bool(np.isfinite(self._steps_rad).all())
        if self.is_regular:
            self._grid = angles / self._steps_rad
            self.rays = RayGrid(self._grid, np.nextafter(math.tau / self._steps_rad[0], np.inf))

    def depth_edges(self, axis: int, side: int, behind: Array, ahead: Array) -> EdgeFeatures:
        """Finds the jumps in range along one axis. Each edge lies halfway between the last ray that
        hit the near object and the first that passed it."""
        range_m = self._range_m[:-1]
        least_m = np.maximum(_LEAST_JUMP_M, _LEAST_JUMP_SHARE * range_m)
        jump_m, slope_m = self._range_m[ahead] - range_m, abs(self._range_m[behind] - range_m)
        # Ground seen at a grazing angle also leaps from ring to ring, but on both sides.
        is_edge = (jump_m > np.maximum(least_m, 4 * slope_m)) & (slope_m < least_m)
        at = np.flatnonzero(is_edge)
        # The outline is not here if the near thing goes on, as it does past a hole in a hedge.
        for steps in (2, 3):
            beyond_m = self._range_m[self.rays.neighbours(axis, side * steps, at)]
            at = at[~(beyond_m < range_m[at] + least_m[at])]
        halfway = np.zeros((len(at), 2))
        apart = abs(self._grid[ahead[at], axis] - self._grid[at, axis])
        # Azimuth wraps straight ahead.
        halfway[:, axis] = np.minimum(apart, math.tau / self._steps_rad[axis] - apart) / 2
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
        return EdgeFeatures(
            places, places - self._xyz[at], np.ones(len(at)), np.zeros(len(at), bool)
        )

    def intensity_steps(self, axis: int, ahead: Array, level: Array) -> EdgeFeatures:
        range_m = self._range_m[:-1]
        one = np.flatnonzero(abs(self._range_m[ahead] - range_m) < _SAME_SURFACE[axis] * range_m)
        step = level[ahead[one]] - level[one]
        usual = max(np.percentile(abs(step), 90) if len(step) else 0, 2 * _LEAST_CONTRAST)
        kept = np.argsort(-abs(step))[: min(_MOST_STEPS, (abs(step) > _LEAST_CONTRAST).sum())]
        here, there, step = self._xyz[one[kept]], self._xyz[ahead[one[kept]]], step[kept]
        across = np.sign(step)[:, None] * (there - here) / 2
        weight = np.tanh(abs(step) / usual)
        return EdgeFeatures((here + there) / 2, across, weight, np.ones(len(step), bool))

    def _before_gaps(self, is_last: Array, is_smooth: Array, side: int) -> Array:
        """Returns the indices of the points that are followed, along their ring, by more missing
        returns in a row than random drop-outs would explain."""
        run = math.log(_CHANCE_OF_FALSE_GAP) / math.log(np.clip(is_last.mean(), 0.1, 0.7))
        at = np.flatnonzero(is_last & is_smooth)
        for steps in range(2, math.ceil(run) + 1):
            at = at[self.rays.neighbours(0, side * steps, at) == len(self._grid)]
        return at
