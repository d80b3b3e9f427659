"""What VAD and UniAD read of a nuScenes export, beside its map."""

import json
import math

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from carla_sync.geometry.handedness import CarlaPose
from support.drives import export
from support.rigs import make_rig, sensor
from support.worlds import record, scene, wall

LIDAR = {"points_per_second": 8000}


@pytest.mark.parametrize("speed_m_s", [5, -5])
def test_steering_imu_and_route_follow_a_left_bend_that_ends_in_a_halt(tmp_path, speed_m_s):
    def ego(time_s):
        angle = speed_m_s * min(time_s, 0.6) / 20
        return CarlaPose(20 * math.sin(angle), 20 * (math.cos(angle) - 1), yaw=-math.degrees(angle))

    bag = record(tmp_path / "in", make_rig(sensor("lidar", LIDAR), sensor("rgb")), scene(ego=ego))
    export("nuscenes", tmp_path / "out", bag.folder)
    steering, imu, route = (
        json.loads((tmp_path / f"out/can_bus/scene-0001_{name}.json").read_text())
        for name in ("steeranglefeedback", "ms_imu", "route")
    )
    wheels_rad = np.array([message["value"] for message in steering]) / 15
    assert len(steering) > 40 and 2.588 / np.tan(wheels_rad) == pytest.approx(20, rel=0.01)
    assert imu[10]["utime"] == steering[10]["utime"] == imu[0]["utime"] + 200_000
    assert imu[10]["linear_accel"] == pytest.approx([0, 25 / 20, 9.807], abs=0.05)
    assert imu[10]["rotation_rate"] == pytest.approx([0, 0, speed_m_s / 20], abs=1e-3)
    assert np.hypot(*(np.array(route) - (0, 20)).T) == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize("mount", [{}, {"yaw": 90}, {"yaw": -130, "pitch": 8}, None])
def test_a_left_turn_goes_to_negative_x_however_the_lidar_is_mounted(tmp_path, mount):
    """VAD and UniAD take the turn from the later positions of LIDAR_TOP in its present frame."""

    def ego(time_s):
        angle = 10 * time_s / 20
        return CarlaPose(20 * math.sin(angle), 20 * (math.cos(angle) - 1), yaw=-math.degrees(angle))

    lidars = [] if mount is None else [sensor("lidar", LIDAR, **mount)]
    rig = make_rig(*lidars, sensor("rgb", {"image_size_x": 32, "image_size_y": 18}), duration=1.2)
    bag = record(tmp_path / "in", rig, scene(wall(15), ego=ego))
    export("nuscenes", tmp_path / "out", bag.folder)
    data, poses, mounts = (
        {
            row["token"]: row
            for row in json.loads((tmp_path / f"out/v1.0-trainval/{name}.json").read_text())
        }
        for name in ("sample_data", "ego_pose", "calibrated_sensor")
    )

    def in_world(sweep, points):
        for row in (mounts[sweep["calibrated_sensor_token"]], poses[sweep["ego_pose_token"]]):
            points = Rotation.from_quat(np.roll(row["rotation"], -1)).apply(points)
            points += row["translation"]
        return points

    first, *_, last = (row for row in data.values() if "samples/LIDAR_TOP" in row["filename"])
    origin, *tips = in_world(first, np.eye(4, 3, k=-1))
    angle = (last["timestamp"] - first["timestamp"]) / 2e6
    expected_m = 20 * (math.cos(angle) - 1), 20 * math.sin(angle), 0
    assert (tips - origin) @ (in_world(last, np.zeros(3)) - origin) == pytest.approx(
        expected_m, abs=1e-3
    )
    assert expected_m[0] < -2
    if lidars:  # the points have turned with the axes
        points = np.fromfile(tmp_path / "out" / last["filename"], "f4").reshape(-1, 5)[:, :3]
        on_wall = (points := in_world(last, points))[points[:, 2] > 1.6]
        assert len(on_wall) > 20 and on_wall[:, 0] == pytest.approx(15, abs=0.1)
