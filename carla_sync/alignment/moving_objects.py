"""Measures how far LiDAR points lie from the moving objects that they hit. The vehicle's own motion
can be compensated, but the objects' motion cannot."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from carla_sync.dataset.cameras.projection import View
from carla_sync.dataset.ground_truth import Boxes
from carla_sync.dataset.lidars.sweeps import Sweep
from carla_sync.geometry.boxes import points_inside
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.messages.boxes import Box2D
from carla_sync.results import Result

_LIMIT_PX = 5.0
_LEAST_POINTS = 5
# The road runs through the floor of a box.
_FLOOR_M = 0.1
_UNHIDDEN = 0.95


class ObjectHits(NamedTuple):
    """Holds one moving object's points, in the LiDAR's frame."""

    id: int
    xyz: Array
    velocity_m_s: Array
    # When they were measured, from the sweep's time.
    offsets_s: Array


class ObjectOffset(NamedTuple):
    # From where its points are drawn to where that surface was at the exposure.
    motion_px: float
    # How far its points reach out of its 2D box. None if it has none, or is partly hidden.
    outside_px: float | None


def moving_hits(sweep: Sweep, boxes: Boxes, world_from_lidar: Array) -> list[ObjectHits]:
    """Returns the points of a sweep that lie on each moving object."""
    moving = np.flatnonzero(boxes.is_moving)
    if not len(moving) or not len(sweep.xyz):
        return []
    lidar_from_box = inverse(world_from_lidar) @ boxes.world_from_box[moving]
    velocities = boxes.velocity_m_s[moving] @ world_from_lidar[:3, :3]
    half_m = boxes.size_m[moving] / 2
    offsets_s = np.zeros(len(sweep.xyz)) if sweep.offsets_s is None else sweep.offsets_s
    travel_m = np.linalg.norm(velocities, axis=1, keepdims=True) * abs(offsets_s).max()
    found = []
    for i, near in enumerate(points_inside(lidar_from_box, half_m + travel_m, sweep.xyz)):
        at_stamp = sweep.xyz[near] - offsets_s[near, None] * velocities[i]
        local = transform_points(inverse(lidar_from_box[i]), at_stamp)
        on = near[(abs(local) <= half_m[i]).all(axis=1) & (local[:, 2] > _FLOOR_M - half_m[i, 2])]
        found.append(ObjectHits(boxes.ids[moving[i]], sweep.xyz[on], velocities[i], offsets_s[on]))
    return found


def object_offsets(
    objects: Sequence[ObjectHits], view: View, exposure_s: float, seen: Mapping[int, Box2D] | None
) -> list[ObjectOffset]:
    """Measures how far each object's points are drawn from where it was when the image was taken,
    which is `exposure_s` after the sweep's time."""
    offsets = []
    for hits in objects:
        drawn = view.lens.in_view(transform_points(view.camera_from_lidar, hits.xyz))
        if len(drawn.indices) < _LEAST_POINTS or (seen is not None and hits.id not in seen):
            continue
        moved = hits.xyz + (exposure_s - hits.offsets_s[:, None]) * hits.velocity_m_s
        true = view.lens.project(transform_points(view.camera_from_lidar, moved[drawn.indices]))
        outside_px = None
        if seen and (box := seen[hits.id]).visibility >= _UNHIDDEN:
            beyond = abs(drawn.pixels - box.centre_px) - np.divide(box.size_px, 2)
            outside_px = max(float(beyond.max()), 0.0)
        offsets.append(
            ObjectOffset(float(np.median(np.hypot(*(true - drawn.pixels).T))), outside_px)
        )
    return offsets


class PixelSpread(Result):
    median: float
    p95: float
    max: float

    @staticmethod
    def of(values_px: list[float]) -> "PixelSpread | None":
        if not values_px:
            return None
        median, p95, most = np.percentile(values_px, (50, 95, 100)).round(2)
        return PixelSpread(median=median, p95=p95, max=most)


class MovingObjects(Result):
    # Each object counts once in each frame.
    sightings: int
    offset_px: PixelSpread | None
    outside_box_px: PixelSpread | None
    limit_px: float = _LIMIT_PX
    over_limit: int

    @staticmethod
    def of(offsets: Sequence[ObjectOffset]) -> "MovingObjects":
        outside_px = [offset.outside_px for offset in offsets if offset.outside_px is not None]
        return MovingObjects(
            sightings=len(offsets),
            offset_px=PixelSpread.of([offset.motion_px for offset in offsets]),
            outside_box_px=PixelSpread.of(outside_px),
            over_limit=sum(max(o.motion_px, o.outside_px or 0) > _LIMIT_PX for o in offsets),
        )
