"""Finds the pose of a board's backing plate in a cloud. The ranges give its plane, and the ends of
the scan lines give its position in that plane.

Noise lies along the rays, so a point is placed where its ray meets the plane, not where it lies.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import least_squares
from scipy.spatial import cKDTree

from carla_sync.alignment.camera_poses import corrected
from carla_sync.calibration.uncertainty import covariance_of_fit
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points

_MIN_POINTS = 20
_MIN_LINES = 3
_MIN_NOISE_M = 0.001
_MAD_TO_SIGMA = 1.4826
_LINE_GAP_RAD = np.radians(0.1)
_UP = np.array([0.0, 0.0, 1.0])
# Shares of the plate's short side.
_SEARCH_MARGIN = 0.25
_STRIP = 1 / 10
_NEAR_OUTLINE = 0.06
_MIN_ON_OUTLINE = 0.6
_MIN_COVERED = 0.88


class PlateNotFound(Exception):
    """Raised, with the reason, when a cloud does not give the plate's pose."""


class PlanePoints(NamedTuple):
    """Holds the points in the plate's plane. The frame's z is the normal, and its other axes and
    origin are a guess at the plate's pose."""

    lidar_from_plane: Array
    # The covariance of the tilt about x and y, and of the translation along z.
    covariance: Array
    # N x 2: where rays met it, the ends of the scan lines, and the way that each end points.
    hits_m: Array
    ends_m: Array
    outward: Array
    # The spacing between hits on a line, and between lines.
    step_m: float
    line_gap_m: float


class PlatePose(NamedTuple):
    lidar_from_plate: Array
    # The covariance of a rotation vector and a translation, in the plate's own axes.
    covariance: Array


def find_plane(points_m: Array, lidar_from_guess: Array, size_m: Array) -> PlanePoints:
    """Fits the plate's plane to the points near a guess at its pose, or raises PlateNotFound."""
    margin_m = _SEARCH_MARGIN * size_m.min()
    local_m = transform_points(inverse(lidar_from_guess), points_m)
    near = (abs(local_m) < np.append(size_m / 2, 0) + margin_m).all(axis=1)
    inner = (abs(local_m[near, :2]) / size_m).max(axis=1) < 0.45
    if inner.sum() < _MIN_POINTS:
        raise PlateNotFound("the cloud has too few points where the image shows the board")
    ranges_m = np.linalg.norm(points_m[near], axis=1)
    rays = points_m[near] / ranges_m[:, None]
    plane, on_plane, noise_m = _fit_plane(rays, ranges_m, inner)
    if noise_m > margin_m / 2 or plane @ lidar_from_guess[:3, 2] < 0.9 * np.linalg.norm(plane):
        raise PlateNotFound("the cloud has no flat surface where the image shows the board")
    lidar_from_plane = _laid_on(plane, lidar_from_guess)
    rays = rays[on_plane]
    hits_m = transform_points(inverse(lidar_from_plane), rays / (rays @ plane)[:, None])[:, :2]
    design = np.column_stack([hits_m[:, 1], -hits_m[:, 0], np.ones(len(hits_m))])
    covariance = covariance_of_fit(design / (noise_m * (rays @ lidar_from_plane[:3, 2:3])))
    strip_rad = _STRIP * size_m.min() / np.median(ranges_m)
    lines = [hits_m[line] for line in _scan_lines(rays, strip_rad)]
    return PlanePoints(lidar_from_plane, covariance, hits_m, *_line_ends(lines, margin_m))


def measure_size(planes: Sequence[PlanePoints], size_m: Array, size_deviation_m: float) -> Array:
    """Returns the plate's size that fits all views best, as the LiDAR sees it: wide beams add a
    little. A side that no scan line crosses stays at `size_m`."""

    def residuals(x: Array) -> Array:
        poses = x[2:].reshape(-1, 3)
        misses = [
            _outside_m(points, pose, x[:2]) for points, pose in zip(planes, poses, strict=True)
        ]
        anchors = 0.01 * poses.ravel()
        return np.concatenate([*misses, anchors, (x[:2] - size_m) * 0.005 / size_deviation_m])

    x = np.concatenate([size_m, np.zeros(3 * len(planes))])
    owner = np.repeat(range(len(planes)), [len(points.ends_m) for points in planes])
    own_pose = np.repeat(np.eye(len(planes))[owner], 3, axis=1)
    shared = np.hstack([np.ones((len(owner), 2)), own_pose])
    pattern = np.vstack([shared, np.roll(np.eye(len(x)), -2, axis=0)])
    for scale_m in size_m.min() * np.array([0.05, 0.015]):
        x = least_squares(
            residuals, x, loss="cauchy", f_scale=scale_m, jac_sparsity=pattern, max_nfev=30
        ).x
    return x[:2]


def fit_plate(points: PlanePoints, size_m: Array) -> PlatePose:
    """Fits the plate's outline to the ends of the scan lines, or raises PlateNotFound."""

    def residuals(pose: Array) -> Array:
        # The anchor only holds a direction that no edge constrains.
        return np.append(_outside_m(points, pose, size_m), 0.01 * (pose - start))

    start = pose = np.zeros(3)
    for scale_m in size_m.min() * np.array([0.1, 0.03, 0.015]):
        pose = least_squares(residuals, pose, loss="cauchy", f_scale=scale_m).x
        # Between level lines the plate could slide, and the middle is the best guess.
        hits_m = _in_plate(points.hits_m, pose).clip(-size_m / 2, size_m / 2)
        start = pose + np.append(
            0, (hits_m.min(axis=0) + hits_m.max(axis=0)) / 2 @ _rotation(pose).T
        )
    misses_m = _outside_m(points, pose, size_m)
    good = abs(misses_m) < max(_NEAR_OUTLINE * size_m.min(), 1.5 * points.step_m)
    if _covered(points, pose, size_m) < _MIN_COVERED:
        raise PlateNotFound("the LiDAR sees only part of the board")
    if good.mean() < _MIN_ON_OUTLINE or good.sum() < 5:
        raise PlateNotFound("the board's outline merges with a wall or something else in the cloud")
    noise_m = max(np.sqrt((misses_m[good] ** 2).sum() / (good.sum() - 3)), points.step_m / 12**0.5)
    normals, ends_m = (
        _exit_normals(points, pose, size_m)[good],
        _in_plate(points.ends_m, pose)[good],
    )
    levers_m = ends_m[:, 0] * normals[:, 1] - ends_m[:, 1] * normals[:, 0]
    slide = np.eye(3)[1:] * 12**0.5 / max(points.line_gap_m, points.step_m)
    outline = covariance_of_fit(np.vstack([np.column_stack([levers_m, normals]) / noise_m, slide]))
    change = np.array([0, 0, pose[0], pose[1], pose[2], 0])
    order = [0, 1, 3, 4, 5, 2]
    covariance = block_diag(points.covariance, outline)[np.ix_(order, order)]
    return PlatePose(points.lidar_from_plane @ corrected(np.eye(4), change), covariance)


def _fit_plane(rays: Array, ranges_m: Array, inner: Array) -> tuple[Array, Array, float]:
    """Returns the plane p with p . x = 1, the points on it, and their range noise."""
    points_m, inner_m = rays * ranges_m[:, None], rays[inner] * ranges_m[inner, None]
    # The best of some triples resists a hand or a stand in front of the board.
    triples = inner_m[np.random.default_rng(0).integers(len(inner_m), size=(100, 3))]
    trials = np.linalg.pinv(triples).sum(axis=2)
    off_m = np.median(abs(inner_m @ trials.T - 1), axis=0) / np.linalg.norm(trials, axis=1)
    plane, used = trials[off_m.argmin()], inner
    for _ in range(5):
        errors_m = ranges_m - 1 / np.maximum(rays @ plane, 1e-9)
        noise_m = max(_MAD_TO_SIGMA * float(np.median(abs(errors_m[inner]))), _MIN_NOISE_M)
        used = inner & (abs(errors_m) < 3 * noise_m)
        plane = np.linalg.lstsq(rays[used], 1 / ranges_m[used], rcond=None)[0]
    # A beam that is half off the plate reads long, and still marks the edge.
    return plane, (abs(errors_m) < max(4 * noise_m, 0.02)) & (points_m @ plane > 0), noise_m


def _laid_on(plane: Array, lidar_from_guess: Array) -> Array:
    z, centre_m = plane / np.linalg.norm(plane), lidar_from_guess[:3, 3]
    y = np.cross(z, lidar_from_guess[:3, 0])
    y /= np.linalg.norm(y)
    return rigid(np.column_stack([np.cross(y, z), y, z]), centre_m / (plane @ centre_m))


def _scan_lines(rays: Array, strip_rad: float) -> list[Array]:
    """Splits N x 3 unit rays into scan lines, and returns each line's indices in order along it.
    Rings show as gaps in elevation, and a scan without them is cut into strips."""
    # Stacked sweeps may repeat a ray.
    distinct = np.unique(rays.round(4), axis=0, return_index=True)[1]
    rays = rays[distinct]
    axis = _spin_axis(rays)
    elevation = np.arcsin((rays @ axis).clip(-1, 1))
    along = rays @ np.cross(axis, rays.mean(axis=0))
    order = np.argsort(elevation)
    lines = []
    for band in np.split(order, np.flatnonzero(np.diff(elevation[order]) > _LINE_GAP_RAD) + 1):
        strips = (elevation[band] - elevation[band[0]]) // strip_rad
        lines += np.split(band, np.flatnonzero(np.diff(strips)) + 1)
    return [distinct[line[np.argsort(along[line])]] for line in lines]


def _spin_axis(rays: Array) -> Array:
    """Returns the LiDAR's spin axis. It is z, unless another axis makes far thinner rings."""
    gaps, nearest = cKDTree(rays).query(rays, 2)
    steps = (rays[nearest[:, 1]] - rays)[gaps[:, 1] <= np.median(gaps[:, 1])]
    across_steps = np.linalg.eigh(steps.T @ steps)[1][:, 0]
    levels = [len(np.unique(rays @ axis // (_LINE_GAP_RAD / 2))) for axis in (_UP, across_steps)]
    is_lateral = abs(across_steps @ rays.mean(axis=0)) < 0.8
    return across_steps if is_lateral and levels[1] < levels[0] / 2 else _UP


def _line_ends(lines: Sequence[Array], break_m: float) -> tuple[Array, Array, float, float]:
    ends_m, outward, steps_m, middles_m = [], [], [], []
    for line in lines:
        # What lies beyond a break is something else in the same plane.
        breaks = np.flatnonzero(np.linalg.norm(np.diff(line, axis=0), axis=1) > break_m) + 1
        run = max(np.split(line, breaks), key=len)
        if len(run) < 3:
            continue
        step_m = (run[-1] - run[0]) / (len(run) - 1)
        steps_m.append(np.linalg.norm(step_m))
        # The edge lies between the last ray that hit and the first that missed.
        ends_m += [run[0] - step_m / 2, run[-1] + step_m / 2]
        outward += [-step_m / steps_m[-1], step_m / steps_m[-1]]
        middles_m.append(run.mean(axis=0))
    if len(steps_m) < _MIN_LINES:
        raise PlateNotFound(f"fewer than {_MIN_LINES} of the LiDAR's scan lines cross the board")
    along = np.mean(outward[1::2], axis=0)
    gaps_m = abs(np.diff(np.array(middles_m) @ [-along[1], along[0]]))
    return np.array(ends_m), np.array(outward), float(np.median(steps_m)), float(np.median(gaps_m))


def _rotation(pose: Array) -> Array:
    """Returns the 2 x 2 rotation of a pose in the plane, which is an angle, x and y."""
    cos, sin = np.cos(pose[0]), np.sin(pose[0])
    return np.array([[cos, -sin], [sin, cos]])


def _in_plate(points_m: Array, pose: Array) -> Array:
    return (points_m - pose[1:]) @ _rotation(pose)


def _exit_normals(points: PlanePoints, pose: Array, size_m: Array) -> Array:
    """Returns, for each end of a LiDAR scan line on the plate, the outward normal of the plate's
    edge at which that line ends."""
    outward = points.outward @ _rotation(pose)
    beyond_m = _in_plate(points.ends_m, pose) * np.sign(outward) - size_m / 2
    side = np.where(abs(outward) > 0.15, beyond_m, -np.inf).argmax(axis=1)
    return np.eye(2)[side] * np.sign(outward)


def _outside_m(points: PlanePoints, pose: Array, size_m: Array) -> Array:
    normals = _exit_normals(points, pose, size_m)
    return (_in_plate(points.ends_m, pose) * normals).sum(axis=1) - abs(normals) @ size_m / 2


def _covered(points: PlanePoints, pose: Array, size_m: Array) -> float:
    """Returns the share of the plate's area that the LiDAR saw, which is the area within about one
    scan-line spacing of a point."""
    grid_m = ((np.indices((20, 20)).reshape(2, -1).T + 0.5) / 20 - 0.5) * size_m
    distances_m = cKDTree(_in_plate(points.hits_m, pose)).query(grid_m)[0]
    reach_m = 0.7 * points.line_gap_m + 2 * points.step_m
    return float((distances_m < reach_m).mean())
