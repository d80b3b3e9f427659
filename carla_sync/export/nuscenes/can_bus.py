"""Derives nuScenes' CAN bus expansion from the poses, for BEVFormer, UniAD and VAD."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.export.nuscenes.tables import TableRow, placement
from carla_sync.files.output import write_new
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.messages.motion import GRAVITY_M_S2

_PERIOD_NS = 20_000_000
# Acceleration is the change of velocity over this many periods before and after. That is longer
# than most intervals between poses, which smooths over their interpolation.
_REACH = 5
_AT_REST_M_S2 = np.array([0, 0, GRAVITY_M_S2])
# The wheelbase that VAD assumes for nuScenes' car, and a small car's usual steering ratio.
_WHEELBASE_M, _STEERING_RATIO = 2.588, 15.0
# Slower than this, the path says nothing of the steering.
_LEAST_SPEED_M_S = 0.5


def write_can_bus(
    folder: Path,
    scene: str,
    tree: TransformBuffer,
    span_ns: Sequence[int],
    shift_ns: int,
    origin_m: Array,
) -> None:
    """Writes a scene's poses, IMU, steering and route, all at 50 Hz."""
    poses = _poses(tree, span_ns, shift_ns, origin_m)
    imu = [
        {
            "linear_accel": pose["accel"],
            "q": pose["orientation"],
            "rotation_rate": pose["rotation_rate"],
            "utime": pose["utime"],
        }
        for pose in poses
    ]
    files = {
        "pose": poses,
        "ms_imu": imu,
        "steeranglefeedback": list(_steering(poses)),
        "route": [pose["pos"][:2] for pose in poses],
    }
    for name, messages in files.items():
        write_new(folder / "can_bus" / f"{scene}_{name}.json", json.dumps(messages).encode())


def _steering(poses: Sequence[TableRow]) -> Iterator[TableRow]:
    """Yields the steering wheel's angle, positive to the left, with which nuScenes' car would drive
    along the poses. The angle keeps its last value while the vehicle stands still."""
    angle_rad = 0.0
    for pose in poses:
        if abs(speed_m_s := pose["vel"][0]) > _LEAST_SPEED_M_S:
            curvature = pose["rotation_rate"][2] / speed_m_s
            angle_rad = _STEERING_RATIO * math.atan(_WHEELBASE_M * curvature)
        yield {"utime": pose["utime"], "value": angle_rad}


def _poses(
    tree: TransformBuffer, span_ns: Sequence[int], shift_ns: int, origin_m: Array
) -> list[TableRow]:
    """Returns the `pose` messages. Rates are in the vehicle's axes, and acceleration is 9.81 m/s²
    upwards at rest."""
    states = []
    for time_ns in range(span_ns[0], span_ns[1] + _PERIOD_NS, _PERIOD_NS):
        with suppress(NoPose):
            pose = tree.world_from(tree.ego, time_ns)[0]
            states.append((time_ns, pose, *tree.rates(tree.ego, time_ns)))
    messages = []
    for number, (time_ns, pose, velocity_m_s, rate_rad_s) in enumerate(states):
        ends = states[max(number - _REACH, 0)], states[min(number + _REACH, len(states) - 1)]
        before, after = (state[1][:3, :3] @ state[2] for state in ends)
        in_world_m_s2 = (after - before) / max(ends[1][0] - ends[0][0], 1) * 1e9
        # BEVFormer takes the vectors in the order of their keys.
        message = {
            "accel": (pose[:3, :3].T @ (in_world_m_s2 + _AT_REST_M_S2)).tolist(),
            "orientation": placement(pose)["rotation"],
            "pos": (pose[:3, 3] - origin_m).tolist(),
            "rotation_rate": rate_rad_s.tolist(),
            "utime": (time_ns + shift_ns) // 1000,
            "vel": velocity_m_s.tolist(),
        }
        messages.append(message)
    return messages
