"""What the checks share."""

from typing import NamedTuple

from carla_sync.api import Frame
from carla_sync.geometry.transforms import Array, inverse, transform_points

PASSED, FAILED, UNTESTED = "passed", "FAILED", "untested"

# Nearer points may lie on the vehicle.
NEAR_M = 4.0
LEAST_POINTS = 200


class Check(NamedTuple):
    name: str
    result: str
    detail: str


def judged(name: str, holds: object, detail: str) -> Check:
    return Check(name, PASSED if holds else FAILED, detail)


def pose_of(frame: Frame, stream: str | None = None) -> Array:
    pose = frame.pose(stream)
    assert pose is not None  # a recording has a pose for every tick
    return pose


def in_vehicle(frame: Frame) -> Array:
    return transform_points(inverse(pose_of(frame)) @ pose_of(frame, "lidar"), frame.sweep.xyz)
