"""The smoke test passes a sound simulator, and names each fault that it is given."""

import math

import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.labels import TAGS
from carla_sync.simulation.builtin.street import build_street
from carla_sync.simulation.builtin.world import World
from carla_sync.smoke_test.report import run_smoke_test, smoke_rig
from support.campaigns import run
from support.faults import Faulty
from support.recordings import Recorded


def speeding_up_in_a_bend(scenario):
    """In the built-in street, whose own drive takes seconds to get that far."""

    def pose(time_s):
        angle = (8 * time_s + time_s**2) / 40
        x_m, y_m = 40 * math.sin(angle), 33.75 - 40 * (1 - math.cos(angle))
        return CarlaPose(x_m, y_m, yaw=-math.degrees(angle))

    street = build_street(scenario)
    return street._replace(world=World(pose, street.world.bodies))


def results(folder, sensor_id, spoil):
    report = run_smoke_test(smoke_rig(0.6), Faulty(sensor_id, spoil, speeding_up_in_a_bend), folder)
    return {check.name: check.result for check in report.checks}


def scaled(*factors):
    def spoil(scan):
        points = scan.points.copy()
        points["xyz"] *= np.float32(factors)
        return scan._replace(points=points)

    return spoil


def every_other_ray(scan):
    counts = np.diff((np.cumsum(scan.channel_counts) + 1) // 2, prepend=0)
    return scan._replace(points=scan.points[::2], channel_counts=counts, reflectivity=None)


def flipped(field, *signs):
    return lambda raw: raw._replace(**{field: tuple(np.multiply(getattr(raw, field), signs))})


def relabelled(old_tag, new_tag):
    def spoil(scan):
        points = scan.points.copy()
        points["tag"][points["tag"] == TAGS.index(old_tag)] = TAGS.index(new_tag)
        return scan._replace(points=points)

    return spoil


def a_tick_late():
    images = []

    def spoil(image):
        images.append(image)
        return images[-2:][0]

    return spoil


@pytest.mark.slow
def test_the_builtin_simulator_passes(tmp_path):
    done = run("smoke-test", "--simulator", "builtin", "--duration", 2, "-o", tmp_path / "kept")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("\npassed ") == 16 and "the vehicle did not turn" in done.stdout
    Recorded(tmp_path / "kept").assert_accounted_for()


def test_the_drive_that_is_given_faults_passes_without_one(tmp_path):
    assert set(results(tmp_path, "imu", lambda raw: raw).values()) == {"passed"}


def test_a_single_frame_gives_a_report(tmp_path):
    report = run_smoke_test(smoke_rig(0.1), Faulty("imu", lambda raw: raw), tmp_path)
    assert {check.result for check in report.checks} == {"passed", "untested"}


FAULTS = [
    ("lidar", scaled(1, -1, 1), "LiDAR against depth_front"),
    ("lidar", scaled(1.02, 1.02, 1.02), "LiDAR against depth_front"),
    ("lidar", scaled(1, 1, -1), "axes: LiDAR z is up"),
    ("lidar", every_other_ray, "LiDAR turns"),
    ("depth_right", lambda image: image[:, ::-1].copy(), "LiDAR against depth_right"),
    ("depth_front", a_tick_late(), "images show their own tick"),
    ("imu", flipped("accelerometer_m_s2", -1, 1, 1), "axes: accelerometer x"),
    ("imu", flipped("accelerometer_m_s2", 1, -1, 1), "axes: accelerometer y"),
    ("imu", flipped("accelerometer_m_s2", 1, 1, -1), "axes: IMU z is up"),
    ("imu", flipped("gyroscope_rad_s", 1, 1, -1), "axes: gyroscope"),
    ("gnss", lambda raw: raw._replace(longitude_deg=16 - raw.longitude_deg), "axes: GNSS"),
    ("labels", relabelled("Roads", "Buildings"), "labels"),
    ("labels", scaled(1, -1, 1), "boxes"),
    ("labels", relabelled("Pedestrians", "Walls"), "walkers"),
    ("labels", relabelled("Sidewalks", "Terrain"), "walkers"),
    ("rgb", lambda _: None, "counts"),
    ("rgb", np.zeros_like, "RGB exposure"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("sensor_id", "spoil", "check"), FAULTS, ids=[f[2] for f in FAULTS])
def test_a_fault_fails_its_check(tmp_path, sensor_id, spoil, check):
    assert results(tmp_path, sensor_id, spoil)[check] == "FAILED"
