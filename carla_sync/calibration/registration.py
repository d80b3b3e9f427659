"""Registers one LiDAR's points to another's surfaces, from an initial guess that may be far off.

small_gicp makes a rough fit from each of many initial transforms. Point-to-plane ICP, which also
de-skews and finds the time offset, refines the best of them, and a result stands only if it clearly
beats every other. Covariances are in the terms of `uncertainty`, with the time offset in seconds as
a seventh number.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import small_gicp
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from carla_sync.alignment.camera_poses import corrected
from carla_sync.calibration.uncertainty import (
    at_least,
    change_between,
    jackknife_covariance,
)
from carla_sync.dataset.lidars.planes import thinned
from carla_sync.geometry.transforms import Array, rigid, transform_points

REACH_DEG = 60.0
# Sweeps that pair up may be this far apart, which at a steady speed looks like a translation.
_CLOCK_PRIOR_S = 0.05
_VOXEL_M = 0.15
_NEIGHBOURS = 20
# The rough fit bridges this angle. So many random rotations put one start within it of the truth
# with a probability of 99.9%.
_BRIDGED_RAD = math.radians(30)
_STARTS = round(-math.log(0.001) * math.pi / (_BRIDGED_RAD - math.sin(_BRIDGED_RAD)))
_ROUGH_VOXEL_M, _ROUGH_POINTS, _ROUGH_REACH_M = 1.0, 100, 3.0
# How many fits go on, with how many points, and the farthest partner in each iteration.
_ROUNDS = (
    (24, 600, (2.0, 2.0, 1.5, 1.5, 1.0, 1.0, 1.0, 0.7, 0.7, 0.5)),
    (8, 2000, (1.0,) * 4 + (0.5,) * 8),
)
_FINAL_POINTS = 30_000
_PARTNER_M, _ON_SURFACE_M = 0.5, 0.08
_SAME_FIT_DEG, _SAME_FIT_M = 1.0, 0.2
_SECTORS = 12
# ICP stops at a step this small, in radians, metres and seconds. It is a tenth of the least
# standard deviation that is reported.
_CONVERGED = 5e-5
# No fit sees the errors of each LiDAR's own beam angles and ranges.
_SENSOR_ERRORS = np.diag([np.radians(0.1) ** 2] * 3 + [0.01**2] * 3 + [0.0005**2])


class Surfaces:
    """Holds a downsampled cloud with a normal at each point, and how long after the reference's
    timestamp each point was measured."""

    def __init__(self, xyz: Array, delays_s: Array | None = None) -> None:
        cloud, _ = small_gicp.preprocess_points(xyz.astype(float), _VOXEL_M, _NEIGHBOURS)
        order = np.random.default_rng(0).permutation(cloud.size())
        self.xyz, self.normals = cloud.points()[order, :3], cloud.normals()[order, :3]
        self.tree = cKDTree(self.xyz)
        self.delays_s = np.zeros(len(order))
        if delays_s is not None:
            self.delays_s = delays_s[cKDTree(xyz).query(self.xyz)[1]]


class CloudPair(NamedTuple):
    """Holds a cloud of each LiDAR, in its own frame. The reference's is already de-skewed."""

    reference: Surfaces
    lidar: Surfaces
    # The reference's angular velocity in rad/s and velocity in m/s, in its own axes.
    twist: Array


class Registration(NamedTuple):
    reference_from_lidar: Array
    # Added to the LiDAR's stamps.
    offset_s: float = 0.0


class _Matches(NamedTuple):
    """Holds ICP's correspondences. Each array but the first has a row for each matched point."""

    # This has a row for every point of the LiDAR.
    has_partner: Array
    distances_m: Array
    # From the LiDAR to the point, and the point's apparent velocity.
    arms_m: Array
    flow_m_s: Array
    # The partner's normal, and the point's own.
    normals: Array
    own_normals: Array
    pair: Array

    def jacobian(self, normals: Array) -> Array:
        """Returns the derivatives of the point-to-plane distances along these normals by the
        rotation, the translation and the time offset."""
        speeds_m_s = (self.flow_m_s * normals).sum(axis=1)
        return np.column_stack([np.cross(self.arms_m, normals), normals, speeds_m_s])


def search(pairs: Sequence[CloudPair], start: Array, reach_deg: float) -> list[Registration]:
    """Registers the clouds from many initial rotations within `reach_deg` of the transform `start`.
    Returns the distinct fits, the best first."""
    rotations = Rotation.random(_STARTS, random_state=0)
    rotations = rotations.as_matrix()[rotations.magnitude() <= np.radians(reach_deg)]
    starts = [rigid(rotation @ start[:3, :3], start[:3, 3]) for rotation in rotations]
    # The frames share the starts, and each passes on its best.
    share, fits = (_ROUNDS[0][0] - 1) // len(pairs), [Registration(start)]
    for number, pair in enumerate(pairs):
        fits += _distinct(_rough_fits(pair, [start, *starts[number :: len(pairs)]]), share)
    for most, points, reaches_m in _ROUNDS:
        fits = [_icp(pairs, fit, points, reaches_m) for fit in _distinct(fits, most)]
        fits.sort(key=lambda fit: -on_surface(pairs, fit, points).sum())
    fits = [_refine(pairs, fit) for fit in _distinct(fits, 3)]
    fits.sort(key=lambda fit: -on_surface(pairs, fit).sum())
    return _distinct(fits, 3)


def _rough_fits(pair: CloudPair, starts: Sequence[Array]) -> list[Registration]:
    """Runs a coarse GICP from each initial transform, and returns the fits, the best first. Each
    keeps its initial translation, as nothing in small_gicp stops a cloud from sliding along the
    road."""
    target, tree = small_gicp.preprocess_points(pair.reference.xyz, _ROUGH_VOXEL_M, 10)
    xyz = thinned(pair.lidar.xyz, _ROUGH_VOXEL_M)
    xyz = np.random.default_rng(0).permutation(xyz)[:_ROUGH_POINTS]
    source, scored = small_gicp.PointCloud(xyz), []
    small_gicp.estimate_covariances(source, num_neighbors=6)
    for start in starts:
        pose = small_gicp.align(
            *(target, source, tree, start),
            max_correspondence_distance=_ROUGH_REACH_M,
            max_iterations=10,
            rotation_epsilon=0.005,
            translation_epsilon=0.05,
        ).T_target_source
        moved = transform_points(pose, xyz)
        gaps_m = pair.reference.tree.query(moved, distance_upper_bound=_ROUGH_VOXEL_M)[0]
        scored.append((gaps_m.clip(max=_ROUGH_VOXEL_M).sum(), rigid(pose[:3, :3], start[:3, 3])))
    return [Registration(pose) for _, pose in sorted(scored, key=lambda one: one[0])]


def retimed(pairs: Sequence[CloudPair], start: Array) -> Registration:
    """Fits the time offset with the transform fixed at `start`, so that a wrong clock is not
    mistaken for an error in that transform."""
    fit, clock = Registration(start), _CLOCK_PRIOR_S**-2
    _, points, reaches_m = _ROUNDS[-1]
    for reach_m in reaches_m:
        matches = _match(pairs, fit, points, reach_m)
        slopes = matches.jacobian(matches.normals)[:, 6]
        weighted = slopes * _weights(matches, reach_m / 8)
        pull = weighted @ matches.distances_m + clock * fit.offset_s
        fit = Registration(start, fit.offset_s - pull / (weighted @ slopes + clock))
    return fit


def _refine(pairs: Sequence[CloudPair], fit: Registration) -> Registration:
    return _icp(pairs, fit, _FINAL_POINTS, (_PARTNER_M,) * 10, is_final=True)


def on_surface(pairs: Sequence[CloudPair], fit: Registration, points: int = _FINAL_POINTS) -> Array:
    """Says for each point whether it lies on a surface of the reference."""
    matches = _match(pairs, fit, points, _PARTNER_M)
    found = matches.has_partner.copy()
    found[matches.has_partner] = abs(matches.distances_m) < _ON_SURFACE_M
    return found


def beats(pairs: Sequence[CloudPair], fit: Registration, other: Registration) -> bool:
    """Says whether a fit is significantly better than another. Points on the road lie on a surface
    under both fits, so only the points that just one fit explains are counted."""
    ours, theirs = on_surface(pairs, fit), on_surface(pairs, other)
    won, lost = (ours & ~theirs).sum(), (theirs & ~ours).sum()
    return bool(won > 2 * lost + 3 * np.sqrt(won + lost))


def placed(pair: CloudPair, fit: Registration, some: slice = slice(None)) -> Array:
    """Returns the LiDAR's points in the reference's frame, at the reference's timestamp."""
    xyz = transform_points(fit.reference_from_lidar, pair.lidar.xyz[some])
    return deskewed(xyz, pair.twist, pair.lidar.delays_s[some] + fit.offset_s)


def deskewed(xyz: Array, twist: Array, delays_s: Array) -> Array:
    """De-skews points that a moving sensor measured `delays_s` late, to second order."""
    flow_m_s, delays_s = _flow_m_s(xyz, twist), delays_s[:, None]
    return xyz + delays_s * (flow_m_s + delays_s / 2 * _cross_angular(flow_m_s, twist))


def _flow_m_s(xyz: Array, twist: Array) -> Array:
    return _cross_angular(xyz, twist) + twist[3:]


def _cross_angular(vectors: Array, twist: Array) -> Array:
    """Crosses the angular velocity with each vector. For few of them, `np.cross` is slow."""
    x, y, z = twist[:3]
    return vectors @ np.array([[0, z, -y], [-z, 0, x], [y, -x, 0]])


def covariance(pairs: Sequence[CloudPair], fit: Registration) -> Array:
    """Returns the covariance of a registration. It is widened to that of a jackknife, which leaves
    out one azimuth sector or one pair of clouds at a time. A sector is left out of all pairs at
    once, so repeating the same scene does not make the fit look more certain."""
    matches = _match(pairs, fit, _FINAL_POINTS, _PARTNER_M)
    weights, prior = _weights(matches, _ON_SURFACE_M / 2), np.diag([0] * 6 + [_CLOCK_PRIOR_S**-2])

    slopes, own_slopes = map(matches.jacobian, (matches.normals, matches.own_normals))

    def inverse_information(rows: Array) -> Array:
        # The noise of two clouds' normals is independent, so in this product it informs nothing.
        product = (slopes.T * weights * rows) @ own_slopes
        values, vectors = np.linalg.eigh((product + product.T) / 2 + prior)
        return (vectors / np.maximum(values, 1e-3)) @ vectors.T

    def step(rows: Array) -> Array:
        pull = slopes.T @ (weights * rows * matches.distances_m)
        return inverse_information(rows) @ (pull + prior[6] * fit.offset_s)

    found = inverse_information(np.ones(len(weights)))
    azimuths_rad = np.arctan2(matches.arms_m[:, 1], matches.arms_m[:, 0])
    edges_rad = np.quantile(azimuths_rad, np.arange(1, _SECTORS) / _SECTORS)
    for groups in (np.searchsorted(edges_rad, azimuths_rad), matches.pair):
        if len(names := np.unique(groups)) > 1:
            found = at_least(found, jackknife_covariance([step(groups != name) for name in names]))
    return found + _SENSOR_ERRORS


def _distinct(fits: Sequence[Registration], most: int) -> list[Registration]:
    kept: list[Registration] = []
    for fit in fits:
        gaps = (change_between(k.reference_from_lidar, fit.reference_from_lidar) for k in kept)
        if len(kept) < most and all(map(_is_apart, gaps)):
            kept.append(fit)
    return kept


def _is_apart(change: Array) -> bool:
    rotation_deg, translation_m = np.degrees(np.linalg.norm(change[:3])), np.linalg.norm(change[3:])
    return bool(rotation_deg > _SAME_FIT_DEG or translation_m > _SAME_FIT_M)


def _icp(
    pairs: Sequence[CloudPair],
    fit: Registration,
    points: int,
    reaches_m: Sequence[float],
    *,
    is_final: bool = False,
) -> Registration:
    for reach_m in reaches_m:
        matches = _match(pairs, fit, points, reach_m)
        weights = _weights(matches, _ON_SURFACE_M / 2 if is_final else reach_m / 4)
        # While partners are far, most are wrong, and they would drag the sensor along the road.
        damping = np.array([1.0] * 3 + [1.0 if is_final else weights.sum() * reach_m / 8 + 1] * 3)
        clock = _CLOCK_PRIOR_S**-2 if is_final else 1e15
        slopes = matches.jacobian(matches.normals)
        information = (slopes.T * weights) @ slopes + np.diag([*damping, clock])
        pull = slopes.T @ (weights * matches.distances_m)
        pull[6] += clock * fit.offset_s
        step = -np.linalg.solve(information, pull)
        fit = Registration(corrected(fit.reference_from_lidar, step), fit.offset_s + step[6])
        if is_final and abs(step).max() < _CONVERGED:
            break
    return fit


def _weights(matches: _Matches, scale_m: float) -> Array:
    """Returns the Cauchy weight of each match, in 1 / m²."""
    return 1 / (scale_m**2 + matches.distances_m**2)


def _match(pairs: Sequence[CloudPair], fit: Registration, points: int, reach_m: float) -> _Matches:
    rotation, origin_m = fit.reference_from_lidar[:3, :3], fit.reference_from_lidar[:3, 3]
    parts = []
    for number, pair in enumerate(pairs):
        reference, lidar, twist = pair
        some = slice(points // len(pairs))
        xyz = placed(pair, fit, some)
        gaps_m, partners = reference.tree.query(xyz, distance_upper_bound=reach_m)
        partners = np.where(np.isfinite(gaps_m), partners, 0)
        normals, own = reference.normals[partners], lidar.normals[some] @ rotation.T
        cosines = (normals * own).sum(axis=1)
        has = np.isfinite(gaps_m) & (abs(cosines) > np.cos(np.radians(40)))
        xyz, normals, own = xyz[has], normals[has], own[has] * np.sign(cosines[has, None])
        distances_m = ((xyz - reference.xyz[partners[has]]) * normals).sum(axis=1)
        flow_m_s, numbers = _flow_m_s(xyz, twist), np.full(len(xyz), number)
        parts.append(_Matches(has, distances_m, xyz - origin_m, flow_m_s, normals, own, numbers))
    return _Matches(*map(np.concatenate, zip(*parts, strict=True)))
