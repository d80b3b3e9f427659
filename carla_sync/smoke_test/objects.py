"""Checks the smoke test's labels, boxes and walkers against the semantic LiDAR."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from carla_sync.api import Boxes, Frame
from carla_sync.geometry.boxes import points_inside
from carla_sync.geometry.transforms import Array, inverse, transform_points
from carla_sync.smoke_test.checks import NEAR_M, SmokeCheck, judged, pose_of, untested

STREAM = "labels"

# Cityscapes' ids.
_PAVED, _PERSON, _VEHICLES = (0, 1), 11, range(13, 19)
_SLACK_M = 0.2
_LEAST_POINTS = 20
# Within this, a walker in plain view meets several rays.
_WALKER_REACH_M = 15.0
_AROUND_FEET_M = 1.0


def check_objects(frames: Sequence[Frame]) -> Iterator[SmokeCheck]:
    counts: Counter[str] = Counter()
    for frame in frames[:: max(len(frames) // 50, 1)]:
        counts.update(_tally(frame))
    yield _share(
        "labels", counts["paved ahead"], counts["ahead"], 0.7, "points just ahead are paved"
    )
    held, on_vehicles = counts["in a box"], counts["on a vehicle"]
    yield _share("boxes", held, on_vehicles, 0.9, "points on vehicles lie in a box")
    if not (near := counts["walker near"]):
        yield untested("walkers", "none came into view")
        return
    seen, standing = counts["walker seen"], counts["walker on paving"]
    detail = f"of {near} near, {seen} had LiDAR hits, {standing} stood on paving (70% are needed)"
    yield judged("walkers", min(seen, standing) >= 0.7 * near, detail)


def _share(name: str, part: int, whole: int, least: float, claim: str) -> SmokeCheck:
    if whole < _LEAST_POINTS:
        return untested(name, f"only {whole} points could be checked")
    detail = f"{part / whole:.0%} of {whole:,} {claim} ({least:.0%} are needed)"
    return judged(name, part >= least * whole, detail)


def _tally(frame: Frame) -> dict[str, int]:
    cloud, world_from_vehicle = frame.cloud(STREAM), pose_of(frame)
    in_world = transform_points(pose_of(frame, STREAM), np.column_stack([cloud[a] for a in "xyz"]))
    x_m, y_m, z_m = transform_points(inverse(world_from_vehicle), in_world).T
    classes = cloud["class_id"]
    ahead = (x_m > NEAR_M) & (x_m < 10) & (abs(y_m) < 1) & (abs(z_m) < 0.2)
    on_vehicles = np.isin(classes, _VEHICLES) & (np.hypot(x_m, y_m) > NEAR_M)
    counts = {
        "ahead": ahead.sum(),
        "paved ahead": np.isin(classes[ahead], _PAVED).sum(),
        "on a vehicle": on_vehicles.sum(),
    }
    if (boxes := frame.boxes()) is None or not len(boxes.ids):
        return counts
    held = points_inside(boxes.world_from_box, boxes.size_m / 2 + _SLACK_M, in_world)
    counts["in a box"] = on_vehicles[np.unique(np.concatenate(held))].sum()
    return counts | _walkers(boxes, held, in_world, classes, world_from_vehicle[:3, 3])


def _walkers(
    boxes: Boxes, held: list[Array], in_world: Array, classes: Array, ego_m: Array
) -> Counter[str]:
    """Counts the nearby walkers whose surroundings the LiDAR sees, and how many of those it hits
    and how many stand on paving."""
    counts: Counter[str] = Counter()
    for index in np.flatnonzero(np.array(boxes.classes) == "person"):
        feet_m = boxes.world_from_box[index, :3, 3] - (0, 0, boxes.size_m[index, 2] / 2)
        if np.linalg.norm(feet_m - ego_m) > _WALKER_REACH_M:
            continue
        offsets_m = in_world - feet_m
        around = np.hypot(offsets_m[:, 0], offsets_m[:, 1]) < _AROUND_FEET_M
        below = around & (offsets_m[:, 2] < _SLACK_M) & (classes != _PERSON)
        if below.sum() >= 3:
            counts["walker near"] += 1
            counts["walker seen"] += int((classes[held[index]] == _PERSON).any())
            counts["walker on paving"] += int(np.isin(classes[below], _PAVED).mean() > 0.3)
    return counts
