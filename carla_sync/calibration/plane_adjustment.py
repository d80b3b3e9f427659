"""Fits each ring's elevation and range offsets so that the planes in many sweeps become thinnest.

This is a bundle adjustment. Its unknowns are the offsets, each sweep's pose and each plane, and the
last two are eliminated. A vector of offsets has all rings' elevations in radians, then their ranges
in metres. The planes are divided by place into folds, so that each can be left out in turn.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.transform import Rotation

from carla_sync.alignment.camera_poses import corrected
from carla_sync.calibration.uncertainty import jackknife_covariance
from carla_sync.geometry.beams import beam_axes, with_beam_offsets
from carla_sync.geometry.transforms import Array, transform_points
from carla_sync.runtime import Progress

_FOLDS = 10
# How far off the beams of a LiDAR that was never calibrated may be, in radians and metres.
_PRIOR = np.array([math.radians(0.2), 0.05])
# An offset is undetermined unless the data halves that standard deviation.
_LIMITS = _PRIOR / 2
# The corners of objects bias all ranges alike by about this much, which no fold can show.
_SHARED_RANGE_M = 0.001
# How far a sweep's pose may be off.
_POSE_PRIOR = np.repeat([math.radians(0.5), 0.1], 3)
# The sides of the cubes that planes are looked for in. Each is twice the one before. The small
# ones fit on parked cars, which are all that the steepest rings meet besides the road.
_CUBES_M = (0.25, 0.5, 1.0, 2.0, 4.0)
# The grid of cubes is rotated, since a road or a wall on a face of theirs would be split by its
# noise.
_GRID = Rotation.from_rotvec((0.3, 0.4, 0.5)).as_matrix()
# A plane has this many points, and is this many times as wide as it is thick.
_LEAST_POINTS, _LEAST_FLATNESS = 20, 5.0
# Any two rings lie in a plane, so a plane's ring numbers must vary as much as three rings' do.
_LEAST_RING_VARIANCE = 0.5
_THINNEST_M = 0.0005
# The scale of the Cauchy loss, in standard deviations. It keeps 95% of the efficiency.
_CAUCHY = 2.385
# For each pass, the share of the prior's errors that the rings are still expected to have. A ring
# that is far off would otherwise be taken for an outlier, and stay where it is.
_PASSES = (1.0, 1.0, 0.5, 0.5, 0.25, 0.1, 0.0, 0.0)
# A driver that de-skews moves points about this many times further sideways than up or down.
_SIDEWAYS_RATIO = 20.0


class PlacedSweep(NamedTuple):
    """Holds a sweep's points, the ring of each, and the LiDAR's pose."""

    # N x 3 in the LiDAR's frame: as measured, and how de-skewing moves them.
    xyz: Array
    deskewing_m: Array
    rings: Array
    world_from_lidar: Array
    # Only sweeps that have the same number here have their poses in the same world frame.
    world: int


class BeamFit(NamedTuple):
    """Holds the fitted offsets, their standard deviations, and the errors before and after."""

    offsets: Array
    deviations: Array
    is_undetermined: Array
    # By fold, the mean square distance from its planes: with no offsets, and with those that the
    # other folds give.
    before_m2: Array
    after_m2: Array
    planes: int
    # For each point on a plane: its ring, and how far it lies behind the plane.
    residuals_before: tuple[Array, Array]
    residuals_after: tuple[Array, Array]


class _Planes(NamedTuple):
    """Holds the plane that fits each cube of space best, with one row for each cube."""

    counts: Array
    centres: Array
    # The columns of each matrix are the normal and two directions within the plane.
    axes: Array
    thickness_m2: Array
    # The sine of the largest tilt that a step could give to a plane of this thickness and width.
    false_lean: Array
    is_plane: Array


class _Equations(NamedTuple):
    # For each fold, [J r]ᵀ W [J r]. J has the offsets' columns and then the poses'.
    normal: Array
    weights: Array
    planes: int
    residuals: tuple[Array, Array]


def adjust(
    sweeps: Sequence[PlacedSweep], elevations_rad: Array, on_progress: Progress
) -> BeamFit | None:
    """Fits the rings' offsets, given each ring's recorded elevation. Returns None if there are too
    few planes."""
    sweeps, ranks = (
        [_on_cones(s, elevations_rad) for s in sweeps],
        elevations_rad.argsort().argsort(),
    )
    offsets = np.zeros(2 * len(ranks))
    sweeps = _moved(sweeps, _equations(sweeps, offsets, ranks, _PRIOR), offsets)
    # These planes are found and weighted before any offset, which favours leaving the beams alone.
    baseline, costs = _equations(sweeps, offsets, ranks, 0 * _PRIOR), []
    for done, expected in enumerate(_PASSES):
        equations = _equations(sweeps, offsets, ranks, expected * _PRIOR)
        if min(np.count_nonzero(one.weights) for one in (baseline, equations)) < _FOLDS // 2:
            return None
        found, deviations, is_weak, left_out = _solved(equations.normal, offsets, not expected)
        sweeps, offsets = _moved(sweeps, equations, found - offsets), found
        on_progress(done / len(_PASSES))
    for fold in np.flatnonzero(baseline.weights):
        normal, weight, others = baseline.normal[fold], baseline.weights[fold], left_out[fold]
        steps = (_with_poses(baseline.normal.sum(axis=0) - normal, x) for x in (0 * others, others))
        costs.append([step @ normal @ step / weight for step in steps])
    before_m2, after_m2 = np.transpose(costs)
    residuals = baseline.residuals, equations.residuals
    return BeamFit(offsets, deviations, is_weak, before_m2, after_m2, baseline.planes, *residuals)


def _moved(sweeps: Sequence[PlacedSweep], equations: _Equations, step: Array) -> list[PlacedSweep]:
    """Returns the sweeps with their poses adjusted to suit a change of the offsets."""
    moves = _with_poses(equations.normal.sum(axis=0), step)[len(step) : -1].reshape(-1, 6)
    return [
        sweep._replace(world_from_lidar=corrected(sweep.world_from_lidar, move))
        for sweep, move in zip(sweeps, moves, strict=True)
    ]


def _on_cones(sweep: PlacedSweep, elevations_rad: Array) -> PlacedSweep:
    """Moves points horizontally back towards their ring's cone, to undo a driver's de-skewing.

    A steep ring meets the road at one range, so its elevation and range offsets cannot be told
    apart. De-skewed points seem to lie at several ranges, and the fit would wrongly trust that.
    """
    level_m = np.hypot(*sweep.xyz.T[:2]).clip(1e-3)
    slopes = np.tan(elevations_rad)[sweep.rings]
    out_m = (sweep.xyz[:, 2] - slopes * level_m) * slopes / (slopes**2 + _SIDEWAYS_RATIO**-2)
    moves_m = sweep.xyz * (1, 1, 0) * (out_m / level_m)[:, None]
    return sweep._replace(xyz=sweep.xyz + moves_m, deskewing_m=sweep.deskewing_m - moves_m)


def _pose_information(normal: Array, offsets: int) -> Array:
    block = normal[offsets:-1, offsets:-1]
    return block + np.diag(np.resize(_POSE_PRIOR**-2, len(block)))


def _with_poses(normal: Array, step: Array) -> Array:
    """Extends a step of the offsets with the best step of the poses, and a final 1 that multiplies
    the residual."""
    count = len(step)
    pull = normal[count:-1, :count] @ step + normal[count:-1, -1]
    return np.concatenate([step, -np.linalg.solve(_pose_information(normal, count), pull), [1]])


def _solved(normal: Array, offsets: Array, holds: bool) -> tuple[Array, Array, Array, list[Array]]:
    """Solves the normal equations. Returns the new offsets, their standard deviations, which of
    them are undetermined, and the offsets with each fold left out. If `holds` is set and most
    offsets of a kind are undetermined, those are held at zero."""
    count, whole = len(offsets), normal.sum(axis=0)

    def without_poses(normal: Array) -> tuple[Array, Array]:
        mixed, kept = normal[:count, count:-1], np.r_[:count, -1]
        left = normal[:count, kept] - mixed @ np.linalg.solve(
            _pose_information(normal, count), normal[count:-1, kept]
        )
        return left[:, :count], left[:, :count] @ offsets - left[:, -1]

    def posterior(system: tuple[Array, Array], prior: Array, excess: float) -> tuple[Array, Array]:
        covariance = np.linalg.inv(system[0] / excess + np.diag(prior**-2))
        return covariance @ system[1] / excess, covariance.diagonal()

    system, others = without_poses(whole), [without_poses(whole - fold) for fold in normal]
    # A real surface is not flat, so its points' errors are not independent. The folds show by what
    # factor that overstates the information.
    prior = np.repeat(_PRIOR, count // 2)
    spread = jackknife_covariance([posterior(one, prior, 1)[0] for one in others]).diagonal()
    excess = max(float(np.median(spread / posterior(system, prior, 1)[1])), 1)
    deviations = np.sqrt(np.maximum(spread, posterior(system, prior, excess)[1]))
    deviations[count // 2 :] = np.hypot(deviations[count // 2 :], _SHARED_RANGE_M)
    is_weak = deviations.reshape(2, -1) > _LIMITS[:, None]
    # The rings that are well seen show how large this LiDAR's errors are, and so how far the others
    # should follow their weak evidence. This is expectation maximisation.
    for _ in range(20):
        found, variances = posterior(system, prior, excess)
        prior = np.repeat(np.sqrt((found**2 + variances).reshape(2, -1).mean(axis=1)), count // 2)
    # With too few such rings, the others would follow the flaws of the surfaces instead.
    is_held = holds & (is_weak & (is_weak.mean(axis=1, keepdims=True) > 0.5)).ravel()
    prior[is_held] = 1e-9
    found, *left_out = (posterior(one, prior, excess)[0] * ~is_held for one in (system, *others))
    return found, deviations, is_weak.ravel(), left_out


def _equations(
    sweeps: Sequence[PlacedSweep], offsets: Array, ranks: Array, expected: Array
) -> _Equations:
    """Finds the planes under these offsets and builds the normal equations of each fold. `expected`
    holds the errors of elevation and of range that the rings may still have."""
    elevation_rad, range_m = offsets.reshape(2, -1)
    placed = []
    for xyz, deskewing_m, rings, pose, _ in sweeps:
        xyz = with_beam_offsets(xyz, np.degrees(elevation_rad)[rings], range_m[rings])
        ranges_m, *directions = beam_axes(xyz)
        in_world = transform_points(pose, xyz + deskewing_m)
        placed.append((in_world, ranges_m, *(axis @ pose[:3, :3].T for axis in directions), rings))
    xyz, ranges_m, outwards, upwards, rings = map(np.concatenate, zip(*placed, strict=True))
    owners = np.repeat(np.arange(len(sweeps)), [len(sweep.xyz) for sweep in sweeps])
    cubes = np.floor(xyz @ _GRID / _CUBES_M[0]).astype(np.int64)
    worlds = np.array([sweep.world for sweep in sweeps])[owners]
    numbers, planes = _find_planes(xyz, cubes, worlds, ranks[rings], expected[1])
    # A fold holds whole places in every world, so that sweeps which repeat a scene add nothing.
    folds = (cubes >> len(_CUBES_M) - 1) @ (1, 3, 7) % _FOLDS
    spin_axes, origins = (np.array([s.world_from_lidar[:3, n] for s in sweeps]) for n in (2, 3))
    width = len(offsets) + 6 * len(sweeps) + 1
    normal, totals, behind_m = (
        np.zeros((_FOLDS, width, width)),
        np.zeros(_FOLDS),
        np.zeros(len(xyz)),
    )
    for fold in np.unique(folds[numbers >= 0]):
        at = np.flatnonzero((folds == fold) & (numbers >= 0))
        axes, rays = planes.axes[numbers[at]], outwards[at]
        normals, from_centre = axes[:, :, 0], xyz[at] - planes.centres[numbers[at]]
        off_m, facing = _dot(normals, from_centre), _dot(normals, rays)
        behind_m[at] = off_m * np.sign(facing)
        # The slopes are taken where the ray meets the plane. At the point itself they would share
        # its range noise with the residual, which would bias the fit.
        back_m = (off_m * facing / (facing**2 + 1e-4))[:, None]
        within = np.einsum("ni,nij->nj", from_centre - back_m * rays, axes)
        within[:, 0] = 1
        rotating = np.cross(xyz[at] - back_m * rays - origins[owners[at]], normals)
        # A step in a wall looks like a lean, which would seem to show a level ring's elevation.
        lean = _dot(normals, verticals := spin_axes[owners[at]])
        lean *= abs(lean) < planes.false_lean[numbers[at]]
        rising = _dot(normals - lean[:, None] * verticals, upwards[at])
        rising *= ranges_m[at] - back_m[:, 0]
        slopes = np.column_stack([rising, facing, rotating, normals, off_m])
        poses = len(offsets) + 6 * owners[at, None] + np.arange(6)
        last = np.full(len(at), width - 1)
        columns = np.column_stack([rings[at], rings[at] + len(ranks), poses, last])
        own = np.unique(numbers[at], return_inverse=True)[1]
        weights = _weights(off_m, facing, own, rings[at], slopes[:, :2] ** 2 @ expected**2)
        roots = np.sqrt(weights)[:, None]
        jacobian = _sparse_rows(slopes * roots, columns, width)
        normal[fold] = _without_planes(jacobian, within * roots, own)
        totals[fold] = weights.sum()
    used = numbers >= 0
    residuals = rings[used], behind_m[used]
    return _Equations(normal, totals, len(np.unique(numbers[used])), residuals)


def _weights(
    off_m: Array, facing: Array, numbers: Array, rings: Array, expected_m2: Array
) -> Array:
    """Gives each point's inverse variance.

    Range noise moves a point off its plane in proportion to `facing`, the cosine of its angle of
    incidence. The rest of a plane's thickness is its roughness. Where a surface is not quite flat,
    one ring's points on it share their error, so together they count for little more than one.
    """
    _, firsts, lines, counts = np.unique(numbers * (rings.max() + 1) + rings, True, True, True)
    owners, points = numbers[firsts], np.bincount(numbers)
    crossings = np.bincount(owners)
    own_m2 = (off_m - (np.bincount(lines, off_m) / counts)[lines]) ** 2
    thickness_m2 = np.bincount(numbers, own_m2) / (points - crossings).clip(1)
    mean_facing = np.bincount(numbers, facing**2) / points
    range_m2 = np.median(thickness_m2 / mean_facing)
    rough_m2 = (thickness_m2 - range_m2 * mean_facing).clip(0) + _THINNEST_M**2
    noise_m2 = range_m2 * facing**2 + rough_m2[numbers]
    precisions = np.bincount(lines, 1 / noise_m2)
    means_m = np.bincount(lines, off_m / noise_m2) / precisions
    excess = np.bincount(owners, precisions * means_m**2) - (crossings - 1)
    shared_m2 = (excess.clip(0) / np.bincount(owners, precisions))[owners] + (
        means_m / _CAUCHY
    ) ** 2
    alike = precisions[lines] * (shared_m2[lines] + expected_m2)
    return 1 / (noise_m2 * (1 + alike) + own_m2 / _CAUCHY**2)


def _without_planes(jacobian: sparse.csr_matrix, plane_slopes: Array, numbers: Array) -> Array:
    """Eliminates the planes from JᵀJ, by removing what moving and tilting them would explain."""
    information = _summed_products(plane_slopes, numbers) + 1e-6 * np.eye(3)
    whitening = np.linalg.inv(np.linalg.cholesky(information))
    basis = np.einsum("nij,nj->ni", whitening[numbers], plane_slopes)
    columns = 3 * numbers[:, None] + np.arange(3)
    explained = (_sparse_rows(basis, columns, 3 * len(information)).T @ jacobian).toarray()
    return (jacobian.T @ jacobian).toarray() - explained.T @ explained


def _find_planes(
    xyz: Array, cubes: Array, worlds: Array, ranks: Array, slack_m: float
) -> tuple[Array, _Planes]:
    """Finds the planes in the points, and returns each point's plane (or -1) with them. A cube is
    taken whole unless the planes in its smaller cubes have under half of its variance, and the gap
    is more than `slack_m` explains."""
    numbers, thickness_m2 = np.full(len(xyz), -1), np.zeros(len(xyz))
    levels: list[_Planes] = []
    for level in range(len(_CUBES_M)):
        keys = (cubes >> level) @ (1, 1 << 18, 1 << 36) + (worlds.astype(np.int64) << 54)
        own = np.unique(keys, return_inverse=True)[1]
        planes = _planes_of(xyz, own, ranks)
        finer_m2, finer = np.bincount(own, thickness_m2), np.bincount(own, numbers >= 0)
        unexplained_m2 = planes.thickness_m2 - (2 * slack_m) ** 2
        is_taken = (planes.is_plane & (unexplained_m2 * finer <= 2 * finer_m2))[own]
        numbers[is_taken] = own[is_taken] + sum(len(before.counts) for before in levels)
        thickness_m2[is_taken] = planes.thickness_m2[own[is_taken]]
        levels.append(planes)
    return numbers, _Planes(*map(np.concatenate, zip(*levels, strict=True)))


def _planes_of(xyz: Array, numbers: Array, ranks: Array) -> _Planes:
    counts = np.bincount(numbers)

    def means(values: Array) -> Array:
        return np.bincount(numbers, values) / counts

    centres = np.column_stack([means(axis) for axis in xyz.T])
    is_plane = counts >= _LEAST_POINTS
    is_plane &= means(ranks**2) - means(ranks) ** 2 > _LEAST_RING_VARIANCE
    scatter = _summed_products(xyz - centres[numbers], numbers) / counts[:, None, None]
    variances_m2, axes = np.zeros_like(centres), np.zeros_like(scatter)
    variances_m2[is_plane], axes[is_plane] = np.linalg.eigh(scatter[is_plane])
    thickness_m2 = variances_m2[:, 0].clip(0)
    is_plane &= variances_m2[:, 1] > _LEAST_FLATNESS**2 * (thickness_m2 + _THINNEST_M**2)
    false_lean = 2 * np.sqrt(thickness_m2 / variances_m2[:, 1].clip(_THINNEST_M**2))
    return _Planes(counts, centres, axes, thickness_m2, false_lean, is_plane)


def _summed_products(vectors: Array, numbers: Array) -> Array:
    """Sums the outer products of N x 3 vectors that have the same number."""
    sums = [[np.bincount(numbers, a * b) for a in vectors.T] for b in vectors.T]
    return np.transpose(sums)


def _sparse_rows(values: Array, columns: Array, width: int) -> sparse.csr_matrix:
    starts = np.arange(0, values.size + 1, values.shape[1])
    return sparse.csr_matrix((values.ravel(), columns.ravel(), starts), (len(values), width))


def _dot(one: Array, other: Array) -> Array:
    return np.einsum("ij,ij->i", one, other)
