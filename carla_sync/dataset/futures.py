"""Finds the future paths of the vehicle and the objects around it, for training planners."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from carla_sync.dataset.ground_truth import GroundTruth
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse, transform_points

# VAD and UniAD call it a turn if the vehicle is this far to one side after this long.
_TURN_M, _TURN_NS = 2.0, 3_000_000_000
_MOST_STEPS = 10_000


class Future(NamedTuple):
    """Holds positions at N later times, in the vehicle's present frame. Unknown ones are NaN."""

    times_s: Array
    # N x 3: the vehicle's origin, and by id the centre of each object that has a box now.
    ego: Array
    objects: Mapping[int, Array]
    # None if the poses end too soon to tell.
    command: Literal["left", "right", "straight"] | None


def future_at(
    tree: TransformBuffer, truth: GroundTruth, time_ns: int, steps: int, step_s: float
) -> Future | None:
    """Returns the paths that follow a time, or None if the vehicle has no pose at that time."""
    if not (1 <= steps <= _MOST_STEPS and steps % 1 == 0 and 0 < step_s <= 3600):
        raise BadInputError(
            f"Give from 1 to {_MOST_STEPS:,} steps, and a step_s of more than 0 s and at most an "
            "hour."
        )
    try:
        ego_from_world = inverse(tree.world_from(tree.ego, time_ns)[0])
    except NoPose:
        return None

    def ego_at(later_ns: int) -> Array:
        with suppress(NoPose):
            return (ego_from_world @ tree.world_from(tree.ego, later_ns)[0])[:3, 3]
        return np.full(3, np.nan)

    times_s = step_s * np.arange(1.0, steps + 1)
    times_ns = [time_ns + round(time_s * 1e9) for time_s in times_s]
    present = truth.boxes(time_ns)
    objects = {own: np.full((len(times_s), 3), np.nan) for own in (present.ids if present else ())}
    for step, boxes in enumerate(map(truth.boxes, times_ns if objects else ())):
        if boxes:
            centres_m = transform_points(ego_from_world, boxes.world_from_box[:, :3, 3])
            for own, centre_m in zip(boxes.ids, centres_m, strict=True):
                if own in objects:
                    objects[own][step] = centre_m
    future = Future(times_s, np.array([ego_at(ns) for ns in times_ns]), objects, None)
    if np.isnan(left_m := ego_at(time_ns + _TURN_NS)[1]):
        return future
    if abs(left_m) < _TURN_M:
        return future._replace(command="straight")
    return future._replace(command="left" if left_m > 0 else "right")
