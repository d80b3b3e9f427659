"""What VAD and UniAD read of a nuScenes export, beside its map."""

import json
import math

import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from support.drives import export
from support.rigs import make_rig, sensor
from support.worlds import record, scene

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


@pytest.mark.parametrize(("yaw", "is_warned"), [(90, False), (0, True), (-90, True)])
def test_six_cameras_with_a_lidar_that_planners_misread_get_a_warning(tmp_path, yaw, is_warned):
    small = {"image_size_x": 32, "image_size_y": 18}
    yaws = (0, 55, -55, 110, -110, 180)
    cameras = [sensor("rgb", small, id=f"camera{n}", yaw=y) for n, y in enumerate(yaws)]
    rig = make_rig(sensor("lidar", LIDAR, yaw=yaw), *cameras, duration=0.1)
    bag = record(tmp_path / "in", rig, scene())
    (summary,) = export("nuscenes", tmp_path / "out", bag.folder)["bags"]
    assert ("x to the right" in " ".join(summary["warnings"])) == is_warned
