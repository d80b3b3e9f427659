"""Each known fault of CARLA's sensors gives right data, or is counted."""

import math

import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.world import Body, Cuboid, standing
from simulation.carla.runs import (
    TIMEOUT_S,
    WARM_UP,
    empty_town,
    left_circle,
    ros_position,
    straight,
)
from support.recordings import cloud, image, stamp, triple, xyz
from support.rigs import sensor

WALL_X_M = 40.0
WALL = Body(
    [Cuboid((1, 0, 10), (1, 200, 10), "Buildings", (0, 0, 0))], standing(CarlaPose(WALL_X_M))
)
# At 10 m/s, a tick's confusion shows as half a metre.
TOWARDS_THE_WALL = empty_town(straight(0, 5, 10), scenery=[WALL])
TURNING_LEFT = empty_town(left_circle(radius_m=20, speed_m_s=8))


def assert_images_match_their_stamps(run, topic="depth/image"):
    for message in run.bag[topic]:
        camera_x_m = ros_position(run.spawned("vehicle.")[0], stamp(message))[0] + 1.5
        assert image(message)[40, 80] == pytest.approx(WALL_X_M - camera_x_m, abs=0.01)


@pytest.mark.parametrize("release", ["0.9.15", "0.10.0"])
def test_late_images_get_the_time_of_their_own_frame(serve, collect, release):
    run = collect(serve(release, TOWARDS_THE_WALL, image_delay_s=0.08), sensor("depth"))
    assert len(run.complete()["depth/image"]) == 10
    assert_images_match_their_stamps(run)


def test_a_slow_first_image_does_not_shift_every_later_one(serve, collect):
    server = serve("0.9.15", TOWARDS_THE_WALL, image_delay_s=0.4)
    run = collect(server, sensor("depth"), duration=0.2)
    assert len(run.complete()["depth/image"]) == 4
    assert_images_match_their_stamps(run)


@pytest.mark.parametrize("release", ["0.9.15", "0.9.16"])
def test_an_image_that_slips_a_tick_is_kept_under_its_true_stamp(serve, collect, release):
    run = collect(
        serve(release, TOWARDS_THE_WALL, slipped_reports=[5], image_delay_s=0.04),
        sensor("lidar"),
        sensor("depth", {"sensor_tick": 0.15}),
        sensor("depth", {"sensor_tick": 0.1}, id="faster"),
        duration=0.9,
        # A busy machine can make the server take longer over an image than a real one does.
        code="sys.modules['carla_sync.simulation.carla.pacing']._RENDER_GRACE_S = 3",
    )
    bag = run.complete()
    for name, actor in zip(("depth", "faster"), run.spawned("sensor.camera."), strict=True):
        sent = [tick for tick in actor.reported_at if WARM_UP < tick <= WARM_UP + 18]
        assert [run.tick_of(ns) for ns in bag.stamps(f"{name}/image")] == sent
        assert not run.left_out(f"{name}/image")
        assert_images_match_their_stamps(run, f"{name}/image")
    gaps_ms = set(np.diff(bag.stamps("faster/image")) // 10**6)
    assert gaps_ms == {50, 100, 150}


def test_the_warm_up_outlasts_sensors_that_connect_late(serve, collect):
    run = collect(
        serve(scene=TURNING_LEFT, connects_at=WARM_UP + 2), sensor("imu"), sensor("lidar")
    )
    bag = run.complete()
    assert (len(bag["imu"]), len(bag["lidar"])) == (10, 5)
    for message in bag["imu"]:
        assert triple(message.linear_acceleration) == pytest.approx((0, 3.2, 9.81), abs=0.1)


def test_the_warm_up_outlasts_a_slow_timer_whose_first_image_was_missed(serve, collect):
    server = serve(scene=TOWARDS_THE_WALL, connects_at=2)
    slow = sensor("depth", {"sensor_tick": 4}, optional=True)
    keys = {"sync": {"reference": "imu"}, "timeout_s": TIMEOUT_S, "autopilot": False}
    run = collect(server, sensor("imu"), slow, **keys)
    assert len(run.complete()["imu"]) == 10
    assert run.spawned("sensor.camera.")[0].reported_at[0] == 81


def test_imus_read_a_left_turn_rightly_on_any_mount(serve, collect):
    turned = sensor("imu", id="turned", roll=90, yaw=90)
    bag = collect(serve(scene=TURNING_LEFT), sensor("imu"), turned).complete()
    # Its x points right, its y up and its z to the rear.
    expected = {"imu": ((0, 0, 0.4), (0, 3.2, 9.81)), "turned": ((0, 0.4, 0), (-3.2, 9.81, 0))}
    for name, (gyro, accel) in expected.items():
        assert len(bag[name]) == 10
        for message in bag[name]:
            assert triple(message.angular_velocity) == pytest.approx(gyro, abs=1e-4)
            assert triple(message.linear_acceleration) == pytest.approx(accel, abs=0.1)
    twist = bag["odometry"][-1].twist.twist
    assert triple(twist.angular) == pytest.approx((0, 0, 0.4), abs=1e-4)
    assert triple(twist.linear) == pytest.approx((8, 0, 0), abs=1e-3)


def test_imu_spikes_and_nans_are_left_out_and_counted(serve, collect):
    """Between ticks 2 and 3, someone sets the car's speed to 100 m/s."""
    jump_s = (WARM_UP + 2.5) * 0.05
    town = empty_town(lambda t: CarlaPose(100 * max(t - jump_s, 0)))
    run = collect(serve(scene=town, gyro_nan_at=WARM_UP + 8), sensor("imu"))
    ticks = [run.tick_of(ns) - WARM_UP for ns in run.complete().stamps("imu")]
    assert ticks == [1, 2, 5, 6, 7, 9, 10]
    assert run.left_out("imu") == {"impossible_value": 3}


@pytest.mark.parametrize(("x_m", "tick_hz"), [(1500, 200), (0, 20)])
def test_acceleration_is_that_of_its_own_stamp_at_any_rate_and_place(serve, collect, x_m, tick_hz):
    """x = t³ gives 6 t m/s², which a tick at 20 Hz changes by 0.3. Turning at 0.5 rad/s pulls a
    sensor 2 m ahead back by 0.5 m/s²."""
    town = empty_town(lambda t: CarlaPose(x_m + 10 * t + t**3, yaw=math.degrees(0.5 * t)))
    sensors = sensor("imu"), sensor("imu", id="ahead", x=2)
    bag = collect(serve(scene=town), *sensors, tick_hz=tick_hz, duration=0.2).complete()
    for number, (imu, ahead) in enumerate(zip(bag["imu"], bag["ahead"], strict=True), 1):
        t = (WARM_UP + number) / tick_hz
        truth = np.array([6 * t * math.cos(0.5 * t), 6 * t * math.sin(0.5 * t), 9.81])
        assert triple(imu.linear_acceleration) == pytest.approx(truth, abs=0.003)
        assert triple(ahead.linear_acceleration) == pytest.approx(truth - (0.5, 0, 0), abs=0.003)
    assert number == tick_hz / 5


def test_unreal_5_keeps_its_own_exposure_but_for_what_the_rig_sets(serve, collect):
    brighter = sensor("rgb", {"exposure_compensation": 2, "post_process_profile": "Town10HD_Opt"})
    manual = sensor("rgb", {"exposure_mode": "manual"}, id="manual")
    run = collect(serve("0.10.0", TOWARDS_THE_WALL), brighter, manual, duration=0.1)
    names = ("exposure_min_bright", "exposure_max_bright", "exposure_compensation", "iso")
    names += ("gamma", "temp")
    given = [[a.attributes[name] for name in names] for a in run.spawned("sensor.camera.rgb")]
    assert given == [[0, 20, 2, 300000, 1.2, 7700], [0, 20, 1.5, 100, 1.2, 7700]]
    assert run.spawned("sensor.camera.rgb")[0].attributes["post_process_profile"] == "Town10HD_Opt"
    assert run.complete().sidecar["sensors"]["rgb"]["attributes"]["exposure_max_bright"] == 20


def test_unreal_5_gets_a_given_attribute_that_equals_our_default(serve, collect):
    camera = sensor("rgb", {"gamma": 2.2, "temp": "6500"})
    run = collect(serve("0.10.0", TOWARDS_THE_WALL), camera, duration=0.1)
    [spawned] = run.spawned("sensor.camera.rgb")
    assert [spawned.attributes[name] for name in ("gamma", "temp", "iso")] == [2.2, 6500, 300000]


@pytest.mark.parametrize(
    ("release", "north_is_plus_y", "y_m"),
    [
        # Beside the origin's parallel, only the client's projection can tell.
        ("0.9.15", False, 0.8),
        ("0.9.16", True, 0.8),
        # Here the sensor contradicts that projection.
        ("0.9.15", True, -60),
        ("0.9.16", False, -60),
    ],
)
def test_gnss_north_is_map_y_with_either_sign(serve, collect, release, north_is_plus_y, y_m):
    server = serve(release, empty_town(straight(0, y_m, 0)), north_is_plus_y=north_is_plus_y)
    bag = collect(server, sensor("gnss"), autopilot=False, duration=0.1).complete()
    assert math.radians(bag["gnss"][0].latitude - 49) * 6378137 == pytest.approx(-y_m, abs=0.01)
    assert bag.sidecar["measured"]["gnss"]["north_corrected"] == north_is_plus_y


def test_invalid_points_are_removed_and_counted_and_rings_stay_right(serve, collect):
    server = serve("0.10.0", TOWARDS_THE_WALL, invalid_points=True)
    bag = collect(server, sensor("lidar"), sensor("semantic_lidar"), autopilot=False).complete()
    for name in ("lidar", "semantic_lidar"):
        assert bag.sidecar["measured"][name]["invalid_points"] == 2 * 10
        for message in bag[name]:
            points = cloud(message)
            assert np.linalg.norm(xyz(points), axis=1).max() < 81
            elevation_deg = np.degrees(np.arctan2(points["z"], np.hypot(points["x"], points["y"])))
            assert elevation_deg == pytest.approx(10 - points["ring"] * (40 / 15), abs=0.01)


def test_neither_a_wall_nor_the_egos_roof_shows_a_seam_and_radar_closes_on_it(serve, collect):
    bag = collect(serve(scene=TOWARDS_THE_WALL), sensor("lidar"), sensor("radar")).complete()
    for message in bag["lidar"]:
        points = bag.cloud_in_map(message)
        near = np.linalg.norm(xyz(cloud(message)), axis=1) < 3
        on_wall, on_roof = points[~near & (points[:, 2] > 0.1)], xyz(cloud(message))[near]
        # The roof is 0.9 m below the sensor, and reaches from 2.1 m behind it to 2.3 m ahead.
        # The ring at 22 degrees down meets it 2.23 m away, and half a sweep is 0.5 m of driving.
        assert len(on_roof) > 100 and abs(on_roof[:, 2] + 0.9).max() < 1e-3
        for side in (on_roof[on_roof[:, 1] > 0], on_roof[on_roof[:, 1] < 0]):
            assert (side[:, 0].min(), side[:, 0].max()) == pytest.approx((-2.06, 2.23), abs=0.05)
        assert len(on_wall) > 100
        assert abs(on_wall[:, 0] - WALL_X_M).max() < 0.02
    returns = cloud(bag["radar"][-1])
    assert len(returns) > 20
    assert returns["velocity"] == pytest.approx(-10 * returns["x"] / returns["range"], abs=0.01)
