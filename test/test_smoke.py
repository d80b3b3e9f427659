"""The smoke test passes a sound simulator, and names each fault that it is given."""

import numpy as np
import pytest

from carla_sync.smoke_test import smoke_rig, smoke_test
from support.campaigns import run
from support.faults import Faulty
from support.recordings import Recorded


def mirrored(*signs):
    def spoil(scan):
        points = scan.points.copy()
        points["xyz"] *= np.float32(signs)
        return scan._replace(points=points)

    return spoil


def test_the_builtin_simulator_passes(tmp_path):
    done = run("smoke-test", "--simulator", "builtin", "--duration", 2, "-o", tmp_path / "kept")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("\npassed ") == 9 and "the vehicle did not turn" in done.stdout
    Recorded(tmp_path / "kept").assert_accounted_for()


@pytest.mark.parametrize(
    ("sensor_id", "spoil", "check"),
    [
        ("lidar", mirrored(1, -1, 1), "LiDAR against depth_front"),
        ("lidar", mirrored(1, 1, -1), "axes: LiDAR z is up"),
        ("depth_right", lambda image: image[:, ::-1].copy(), "LiDAR against depth_right"),
        ("imu", lambda raw: raw._replace(accelerometer_m_s2=(0, 0, -9.81)), "axes: IMU z is up"),
        ("gnss", lambda raw: raw._replace(longitude_deg=-raw.longitude_deg), "axes: GNSS"),
        ("rgb", lambda _: None, "counts"),
    ],
)
def test_a_fault_fails_its_check(tmp_path, sensor_id, spoil, check):
    rig = smoke_rig(2 if sensor_id == "gnss" else 0.3)
    report = smoke_test(rig, Faulty(sensor_id, spoil), tmp_path)
    assert {found["name"]: found["result"] for found in report["checks"]}[check] == "FAILED", report
