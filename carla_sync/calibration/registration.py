"""The transform that lays one LiDAR's points on another's surfaces, from a start that is far off.

Point-to-plane ICP runs from many starts, and the best result stands only if it clearly beats every
other. Covariances are in the terms of `uncertainty`, with the time offset in seconds as a seventh.
"""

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
from carla_sync.geometry.transforms import Array, transform_points

REACH_DEG = 60.0
# Sweeps that pair up may be this far apart, which at a steady speed passes for a shift.
_CLOCK_PRIOR_S = 0.05
_VOXEL_M = 0.15
_NEIGHBOURS = 20
# Starts then lie about 20 degrees apart, which ICP bridges.
_STARTS_OVER_ALL_TURNS = 2000
# How many starts go on, with how many points, and the farthest partner in each iteration.
_ROUNDS = (
    (None, 300, (3.0, 3.0, 2.0, 2.0, 1.5, 1.0)),
    (24, 1000, (2.0, 2.0, 1.5, 1.5, 1.0, 1.0, 1.0, 0.7, 0.7, 0.5)),
    (8, 3000, (1.0,) * 4 + (0.5,) * 8),
)
_FINAL_POINTS = 30_000
_PARTNER_M, _ON_SURFACE_M = 0.5, 0.08
_SAME_FIT_DEG, _SAME_FIT_M = 1.0, 0.2
_SECTORS = 12
# No fit sees the errors of each LiDAR's own beam angles and ranges.
_SENSOR_ERRORS = np.diag([np.radians(0.1) ** 2] * 3 + [0.01**2] * 3 + [0.0005**2])


class Surfaces:
    """A thinned cloud, with a normal at each point, and how long after the reference's stamp it
    was measured."""

    def __init__(self, xyz: Array, delays_s: Array | None = None) -> None:
        cloud, _ = small_gicp.preprocess_points(xyz.astype(float), _VOXEL_M, _NEIGHBOURS)
        order = np.random.default_rng(0).permutation(cloud.size())
        self.xyz, self.normals = cloud.points()[order, :3], cloud.normals()[order, :3]
        self.tree = cKDTree(self.xyz)
        self.delays_s = np.zeros(len(order))
        if delays_s is not None:
            self.delays_s = delays_s[cKDTree(xyz).query(self.xyz)[1]]


class CloudPair(NamedTuple):
    """Each in its own sensor's frame. The reference's is of one instant."""

    reference: Surfaces
    lidar: Surfaces
    # The reference's angular velocity in rad/s and velocity in m/s, in its own axes.
    twist: Array


class Registration(NamedTuple):
    reference_from_lidar: Array
    # Added to the LiDAR's stamps.
    offset_s: float = 0.0


class _Matches(NamedTuple):
    """By point of the LiDAR, for those with a partner unless it says otherwise."""

    # Of all the points.
    has_partner: Array
    distances_m: Array
    # Of those distances, by the reference's normals and by the LiDAR's own.
    jacobian: Array
    own_jacobian: Array
    azimuths_rad: Array
    pair: Array


def search(pairs: Sequence[CloudPair], start: Array, reach_deg: float) -> list[Registration]:
    """The distinct fits from starts within `reach_deg` of this one, the best first."""
    turns = Rotation.random(_STARTS_OVER_ALL_TURNS, random_state=0).as_rotvec()
    turns = [np.zeros(3), *turns[np.linalg.norm(turns, axis=1) <= np.radians(reach_deg)]]
    fits = [Registration(corrected(start, np.append(turn, [0, 0, 0]))) for turn in turns]
    for most, points, reaches_m in _ROUNDS:
        fits = [_icp(pairs, fit, points, reaches_m) for fit in _distinct(fits, most)]
        fits.sort(key=lambda fit: -on_surface(pairs, fit, points).sum())
    fits = [_refine(pairs, fit) for fit in _distinct(fits, 3)]
    fits.sort(key=lambda fit: -on_surface(pairs, fit).sum())
    return _distinct(fits, 3)


def retimed(pairs: Sequence[CloudPair], start: Array) -> Registration:
    """With the offset that suits it best: a wrong clock is no fault of the transform."""
    fit, clock = Registration(start), _CLOCK_PRIOR_S**-2
    _, points, reaches_m = _ROUNDS[-1]
    for reach_m in reaches_m:
        matches = _match(pairs, fit, points, reach_m)
        slopes = matches.jacobian[:, 6]
        weighted = slopes * _weights(matches, reach_m / 8)
        pull = weighted @ matches.distances_m + clock * fit.offset_s
        fit = Registration(start, fit.offset_s - pull / (weighted @ slopes + clock))
    return fit


def _refine(pairs: Sequence[CloudPair], fit: Registration) -> Registration:
    return _icp(pairs, fit, _FINAL_POINTS, (_PARTNER_M,) * 10, is_final=True)


def on_surface(pairs: Sequence[CloudPair], fit: Registration, points: int = _FINAL_POINTS) -> Array:
    """For each point, whether it lies on a surface of the reference."""
    matches = _match(pairs, fit, points, _PARTNER_M)
    found = matches.has_partner.copy()
    found[matches.has_partner] = abs(matches.distances_m) < _ON_SURFACE_M
    return found


def beats(pairs: Sequence[CloudPair], fit: Registration, rival: Registration) -> bool:
    """The road fits both, so only the points that one explains and the other does not count."""
    ours, theirs = on_surface(pairs, fit), on_surface(pairs, rival)
    won, lost = (ours & ~theirs).sum(), (theirs & ~ours).sum()
    return bool(won > 2 * lost + 3 * np.sqrt(won + lost))


def placed(pair: CloudPair, fit: Registration, some: slice = slice(None)) -> Array:
    """The LiDAR's points, in the reference's frame at its stamp."""
    xyz = transform_points(fit.reference_from_lidar, pair.lidar.xyz[some])
    return carried(xyz, pair.twist, pair.lidar.delays_s[some] + fit.offset_s)


def carried(xyz: Array, twist: Array, delays_s: Array) -> Array:
    """Points measured late by a moving sensor, where they were before. Right to second order."""
    flow_m_s, delays_s = _flow_m_s(xyz, twist), delays_s[:, None]
    return xyz + delays_s * (flow_m_s + delays_s / 2 * np.cross(twist[:3], flow_m_s))


def _flow_m_s(xyz: Array, twist: Array) -> Array:
    return np.cross(twist[:3], xyz) + twist[3:]


def covariance(pairs: Sequence[CloudPair], fit: Registration) -> Array:
    """The wider of the fit's own, and of its spread as sectors or frames are left out. A sector
    spans all frames, so frames that repeat each other add nothing."""
    matches = _match(pairs, fit, _FINAL_POINTS, _PARTNER_M)
    weights, prior = _weights(matches, _ON_SURFACE_M / 2), np.diag([0] * 6 + [_CLOCK_PRIOR_S**-2])

    def inverse_information(rows: Array) -> Array:
        # The noise of two clouds' normals is independent, so in this product it informs nothing.
        product = (matches.jacobian.T * weights * rows) @ matches.own_jacobian
        values, vectors = np.linalg.eigh((product + product.T) / 2 + prior)
        return (vectors / np.maximum(values, 1e-3)) @ vectors.T

    def step(rows: Array) -> Array:
        pull = matches.jacobian.T @ (weights * rows * matches.distances_m)
        return inverse_information(rows) @ (pull + prior[6] * fit.offset_s)

    found = inverse_information(np.ones(len(weights)))
    edges_rad = np.quantile(matches.azimuths_rad, np.arange(1, _SECTORS) / _SECTORS)
    for groups in (np.searchsorted(edges_rad, matches.azimuths_rad), matches.pair):
        if len(names := np.unique(groups)) > 1:
            found = at_least(found, jackknife_covariance([step(groups != name) for name in names]))
    return found + _SENSOR_ERRORS


def _distinct(fits: Sequence[Registration], most: int | None) -> list[Registration]:
    if most is None:
        return list(fits)
    kept: list[Registration] = []
    for fit in fits:
        gaps = (change_between(k.reference_from_lidar, fit.reference_from_lidar) for k in kept)
        if len(kept) < most and all(map(_is_apart, gaps)):
            kept.append(fit)
    return kept


def _is_apart(change: Array) -> bool:
    turn_deg, shift_m = np.degrees(np.linalg.norm(change[:3])), np.linalg.norm(change[3:])
    return bool(turn_deg > _SAME_FIT_DEG or shift_m > _SAME_FIT_M)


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
        information = (matches.jacobian.T * weights) @ matches.jacobian + np.diag([*damping, clock])
        pull = matches.jacobian.T @ (weights * matches.distances_m)
        pull[6] += clock * fit.offset_s
        step = -np.linalg.solve(information, pull)
        fit = Registration(corrected(fit.reference_from_lidar, step), fit.offset_s + step[6])
    return fit


def _weights(matches: _Matches, scale_m: float) -> Array:
    """Cauchy's, in 1 / m²."""
    return 1 / (scale_m**2 + matches.distances_m**2)


def _match(pairs: Sequence[CloudPair], fit: Registration, points: int, reach_m: float) -> _Matches:
    turn, place = fit.reference_from_lidar[:3, :3], fit.reference_from_lidar[:3, 3]
    parts = []
    for number, pair in enumerate(pairs):
        reference, lidar, twist = pair
        some = slice(points // len(pairs))
        xyz = placed(pair, fit, some)
        gaps_m, partners = reference.tree.query(xyz, distance_upper_bound=reach_m)
        partners = np.where(np.isfinite(gaps_m), partners, 0)
        normals, own = reference.normals[partners], lidar.normals[some] @ turn.T
        cosines = (normals * own).sum(axis=1)
        has = np.isfinite(gaps_m) & (abs(cosines) > np.cos(np.radians(40)))
        xyz, flow_m_s, normals = xyz[has], _flow_m_s(xyz[has], twist), normals[has]
        arms_m, own = xyz - place, own[has] * np.sign(cosines[has, None])
        parts.append(
            _Matches(
                has,
                ((xyz - reference.xyz[partners[has]]) * normals).sum(axis=1),
                _jacobian(arms_m, flow_m_s, normals),
                _jacobian(arms_m, flow_m_s, own),
                np.arctan2(arms_m[:, 1], arms_m[:, 0]),
                np.full(len(xyz), number),
            )
        )
    return _Matches(*map(np.concatenate, zip(*parts, strict=True)))


def _jacobian(arms_m: Array, flow_m_s: Array, normals: Array) -> Array:
    return np.column_stack([np.cross(arms_m, normals), normals, (flow_m_s * normals).sum(axis=1)])
