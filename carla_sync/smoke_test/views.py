"""Whether the LiDAR and the cameras see a whole scene, and the same one."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from carla_sync.api import Frame
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.smoke_test.checks import (
    FAILED,
    LEAST_POINTS,
    NEAR_M,
    UNTESTED,
    Check,
    in_vehicle,
    judged,
    pose_of,
)
from carla_sync.smoke_test.rig import BEAMS, RAYS_PER_RING

# A pixel further off spans too much road.
_FAR_M = 40.0
_ROAD_M, _RAISED_M = 0.2, 0.5
# Real buffers give up to 0.8%. Rays meet collision shapes, which differ most from drawn foliage.
_DEPTH_LIMITS = {"on the road": 0.015, "above it": 0.03}


def check_views(frames: Sequence[Frame]) -> Iterator[Check]:
    yield from (_turns(frames), _exposure(frames))
    yield from (_depth(frames, "depth_front"), _depth(frames, "depth_right"), _lag(frames))


def _turns(frames: Sequence[Frame]) -> Check:
    """Every ray of the lowest ring meets the ground."""
    counts = []
    for frame in frames:
        cloud = frame.cloud()
        ring = cloud[cloud["ring"] == BEAMS["channels"] - 1]
        counts.append(np.histogram(np.arctan2(ring["y"], ring["x"]), 4, (-np.pi, np.pi))[0])
    total, least = np.median(np.sum(counts, axis=1)), np.median(np.min(counts, axis=1))
    # Compensating for motion moves some points into the next quarter.
    holds = abs(total / RAYS_PER_RING - 1) < 0.03 and least > 0.6 * RAYS_PER_RING / 4
    detail = f"{total:g} of {RAYS_PER_RING} points in the lowest ring, {least:g} or more a quarter"
    return judged("LiDAR turns", holds, detail)


def _exposure(frames: Sequence[Frame]) -> Check:
    low, high = np.percentile(frames[-1].image("rgb"), [5, 95])
    holds = high > 30 and low < 225 and high - low > 10
    return judged("RGB exposure", holds, f"most values are from {low:.0f} to {high:.0f} of 255")


def _depth_errors(frame: Frame, camera: str, camera_at_m: Array | float = 0.0) -> Array:
    """N x 3: each point's distance from the depth image, its depth, and its height."""
    view, image = frame.view(camera), frame.image(camera)
    points = transform_points(view.camera_from_lidar, frame.sweep.xyz) - camera_at_m
    pixels, depth_m, indices = view.lens.in_view(points)
    u, v = np.clip(pixels.round().astype(int), 0, np.array(image.shape[1::-1]) - 1).T
    rows = np.column_stack([abs(image[v, u] - depth_m), depth_m, in_vehicle(frame)[indices, 2]])
    return rows[(depth_m > NEAR_M) & (depth_m < _FAR_M)]


def _depth(frames: Sequence[Frame], camera: str) -> Check:
    """A flat road looks the same from a mirrored LiDAR, so what stands on it is judged apart."""
    name = f"LiDAR against {camera}"
    error_m, depth_m, height_m = np.concatenate([_depth_errors(f, camera) for f in frames]).T
    chosen = {"on the road": height_m < _ROAD_M, "above it": height_m > _RAISED_M}
    medians = {
        label: np.median(error_m[points] / depth_m[points])
        for label, points in chosen.items()
        if points.sum() >= LEAST_POINTS
    }
    if not medians:
        return Check(name, FAILED, f"only {len(error_m)} points are in view")
    parts = (f"{label} {x:.2%} (limit {_DEPTH_LIMITS[label]:.1%})" for label, x in medians.items())
    detail = f"median {np.median(error_m) * 1000:.0f} mm in {len(error_m):,} points; of depth: "
    holds = all(share < _DEPTH_LIMITS[label] for label, share in medians.items())
    return judged(name, holds, detail + ", ".join(parts))


def _lag(frames: Sequence[Frame]) -> Check:
    """An image of the wrong tick is off by too little for `_depth`. But the LiDAR then fits it
    better from where the camera was a tick before or after."""
    name, camera = "images show their own tick", "depth_front"
    found: dict[int, list[Array]] = {lag: [np.empty((0, 3))] for lag in (-1, 0, 1)}
    for before, frame in itertools.pairwise(frames):
        tick_ago_m = (inverse(pose_of(frame, camera)) @ pose_of(before, camera))[:3, 3] / 2
        if np.linalg.norm(tick_ago_m) > 0.1:
            for lag, rows in found.items():
                errors = _depth_errors(frame, camera, lag * tick_ago_m)
                rows.append(errors[errors[:, 2] > _RAISED_M])
    early, own, late = (np.concatenate(rows) for rows in found.values())
    if min(len(early), len(own), len(late)) < LEAST_POINTS:
        return Check(name, UNTESTED, "the vehicle passed nothing at speed")
    after, now, ago = (np.mean(rows[:, 0] < 0.005 * rows[:, 1]) for rows in (early, own, late))
    detail = f"{now:.0%} of points fit; {ago:.0%} from a tick before, {after:.0%} from a tick after"
    if abs(now - max(ago, after)) < 0.02:
        return Check(name, UNTESTED, detail)
    return judged(name, now > max(ago, after), detail)
