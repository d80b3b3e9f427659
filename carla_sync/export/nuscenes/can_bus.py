"""The `pose` messages of nuScenes' CAN bus expansion, which BEVFormer and UniAD read."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.export.nuscenes.tables import placement
from carla_sync.files.output import write_new
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.messages.motion import GRAVITY_M_S2

_PERIOD_NS = 20_000_000
# Acceleration is the change of velocity over this, before and after: more than most poses'
# period, so that it is not the kink between two of them.
_REACH = 5
_AT_REST_M_S2 = np.array([0, 0, GRAVITY_M_S2])


def write_can_bus(
    path: Path, tree: TransformBuffer, span_ns: Sequence[int], shift_ns: int, origin_m: Array
) -> None:
    """At 50 Hz. Rates are in the vehicle's axes, and acceleration is +9.81 upwards at rest."""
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
    write_new(path, json.dumps(messages).encode())
