import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from carla_sync.geometry.handedness import CarlaPose
from support.recordings import cloud, matrix, triple
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight, wall


def readings(messages, name):
    return np.array([triple(getattr(message, name)) for message in messages])


def circling_left(t):
    """10 m/s on a radius of 20 m."""
    return CarlaPose(20 * np.sin(t / 2), -20 * (1 - np.cos(t / 2)), yaw=-np.degrees(t / 2))


@pytest.mark.parametrize(
    ("mount", "accel", "gyro"),
    [
        ({}, (0, 5, 9.81), (0, 0, 0.5)),
        ({"yaw": -90}, (5, 0, 9.81), (0, 0, 0.5)),  # facing left, into the bend
        ({"roll": 180}, (0, -5, -9.81), (0, 0, -0.5)),
        ({"pitch": 90}, (9.81, 5, 0), (0.5, 0, 0)),
    ],
)
def test_a_left_turn(tmp_path, mount, accel, gyro):
    recorded = record(tmp_path, make_rig(sensor("imu", **mount)), scene(ego=circling_left))
    np.testing.assert_allclose(
        readings(recorded["imu"], "linear_acceleration"), [accel] * 20, atol=1e-4
    )
    np.testing.assert_allclose(
        readings(recorded["imu"], "angular_velocity"), [gyro] * 20, atol=1e-6
    )
    twist = recorded["odometry"][-1].twist.twist
    np.testing.assert_allclose(
        [triple(twist.linear), triple(twist.angular)], [(10, 0, 0), (0, 0, 0.5)], atol=1e-4
    )
    status = {v.key: float(v.value) for v in recorded["vehicle_status"][-1].status[0].values}
    assert status.keys() == {"throttle", "brake", "steer", "gear", "speed"}
    assert status["speed"] == pytest.approx(10, abs=1e-4)


def test_integrated_gyro_matches_odometry_on_all_three_axes(tmp_path):
    def tumbling(t):
        return CarlaPose(t, 0, 1, roll=25 * np.sin(2 * t), pitch=15 * t, yaw=-50 * t)

    rig = make_rig(sensor("imu", roll=20, pitch=-35, yaw=70), tick_hz=100, duration=2)
    recorded = record(tmp_path, rig, scene(ego=tumbling))
    ego_from_imu = recorded.ego_from("ego_vehicle/imu")[:3, :3]
    poses = [message.pose.pose for message in recorded["odometry"]]
    first, last = (
        matrix(p.position, p.orientation)[:3, :3] @ ego_from_imu for p in (poses[0], poses[-1])
    )
    gyro = readings(recorded["imu"], "angular_velocity")
    for turn in Rotation.from_rotvec((gyro[1:] + gyro[:-1]) / 2 * 0.01).as_matrix():
        first = first @ turn
    np.testing.assert_allclose(first, last, atol=1e-3)
    newest = recorded["imu"][-1]
    np.testing.assert_allclose(
        matrix(poses[0].position, newest.orientation)[:3, :3], last, atol=1e-9
    )
    twists = readings([message.twist.twist for message in recorded["odometry"]], "angular")
    np.testing.assert_allclose(twists, gyro @ ego_from_imu.T, atol=1e-5)


def test_noise_and_covariance_follow_the_rig(tmp_path):
    imu = {"noise_accel_stddev_y": 0.2, "noise_gyro_stddev_z": 0.01, "noise_gyro_bias_x": 0.03}
    gnss = {"noise_lat_stddev": 1e-5, "noise_alt_stddev": 2}
    rig = make_rig(sensor("imu", imu, yaw=90), sensor("gnss", gnss), tick_hz=200, duration=5)
    recorded = record(tmp_path, rig, scene())
    accel = readings(recorded["imu"], "linear_acceleration")
    gyro = readings(recorded["imu"], "angular_velocity")
    np.testing.assert_allclose(
        [accel.std(0), gyro.std(0)], [(0, 0.2, 0), (0, 0, 0.01)], rtol=0.1, atol=1e-9
    )
    np.testing.assert_allclose(
        [accel.mean(0), gyro.mean(0)], [(0, 0, 9.81), (0.03, 0, 0)], atol=0.02
    )
    assert recorded["imu"][0].linear_acceleration_covariance[::4] == pytest.approx([0, 0.04, 0])
    assert recorded["imu"][0].angular_velocity_covariance[::4] == pytest.approx([0, 0, 1e-4])
    assert np.std([fix.latitude for fix in recorded["gnss"]]) == pytest.approx(1e-5, rel=0.1)
    assert recorded["gnss"][0].position_covariance[::4] == pytest.approx(
        [0, 1.113**2, 4], rel=0.001
    )


def test_on_the_street_the_ego_waits_drives_and_turns_and_gnss_follows(tmp_path):
    recorded = record(tmp_path, make_rig(sensor("imu"), sensor("gnss"), duration=10))
    track = readings([message.pose.pose for message in recorded["odometry"]], "position")
    fixes = np.array([(fix.longitude - 8, fix.latitude - 49) for fix in recorded["gnss"]])
    east_north = np.radians(fixes) * 6378137 * (np.cos(np.radians(49)), 1)
    np.testing.assert_allclose(east_north, track[:, :2], atol=0.01)
    assert triple(recorded["imu"][0].linear_acceleration) == pytest.approx((0, 0, 9.81), abs=1e-6)
    turned_rad = readings(recorded["imu"], "angular_velocity")[:, 2].sum() / 20
    assert turned_rad == pytest.approx(np.pi / 2, abs=0.01)
    assert np.linalg.norm(np.diff(track, axis=0), axis=1).sum() > 45


def test_radar_closing_on_a_wall_and_a_car_pulling_away_on_the_left(tmp_path):
    radar = sensor("radar", {"horizontal_fov": 60, "vertical_fov": 1, "points_per_second": 8000})
    world = scene(wall(50), car(2, straight(14, x=20, y=-5)), ego=straight(10))
    points = cloud(record(tmp_path, make_rig(radar), world)["radar"][-1])
    on_wall, on_car = points[points["x"] > 30], points[points["x"] < 30]
    assert len(on_wall) > 100
    assert len(on_car) > 10
    np.testing.assert_allclose(on_wall["x"], 50 - 10 - 2.3, atol=1e-3)
    np.testing.assert_allclose(
        on_wall["velocity"], -10 * on_wall["x"] / on_wall["range"], atol=1e-3
    )
    np.testing.assert_allclose(on_car["velocity"], 4 * on_car["x"] / on_car["range"], atol=1e-3)
    assert on_car["y"].min() > 3.99
    np.testing.assert_allclose(points["azimuth"], np.arctan2(points["y"], points["x"]), atol=1e-6)
    np.testing.assert_allclose(
        np.sin(points["elevation"]), points["z"] / points["range"], atol=1e-6
    )
