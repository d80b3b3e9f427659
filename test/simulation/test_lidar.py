import dataclasses

import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.recording.sidecar import EgoBox
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from support.recordings import cloud, moved, stamp, xyz
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight, wall

# Every ray meets the ground: 16 channels of 400 rays a turn.
DOWNWARD = {"upper_fov": -5, "lower_fov": -35, "points_per_second": 64000}


def ranges(recorded):
    return np.concatenate([np.linalg.norm(xyz(cloud(m)), axis=1) for m in recorded["lidar"]])


@pytest.mark.parametrize("tick_hz", [10, 20, 25, 100])
def test_each_message_is_one_full_turn(tmp_path, tick_hz):
    rig = make_rig(sensor("lidar", DOWNWARD), tick_hz=tick_hz, warmup_ticks=7)
    messages = record(tmp_path, rig, scene())["lidar"]
    assert len(messages) == 10
    for points in map(cloud, messages):
        assert points.dtype.names == ("x", "y", "z", "intensity", "ring")
        for ring in range(16):
            own = points[points["ring"] == ring]
            azimuths = np.sort(np.degrees(np.arctan2(own["y"], own["x"])))
            assert len(azimuths) == 400
            np.testing.assert_allclose(np.diff(azimuths), 0.9, atol=0.001)


@pytest.mark.parametrize("tick_hz", [10, 20, 25, 100])
def test_a_wall_has_no_seam_at_20_m_s_on_a_bend(tmp_path, tick_hz):
    rig = make_rig(sensor("lidar", yaw=30, pitch=4, roll=-3, x=1, y=0.5), tick_hz=tick_hz)
    simulator = scene(wall(40), ego=lambda t: CarlaPose(20 * t, -2 * t * t, yaw=-20 * t))
    recorded = record(tmp_path, rig, simulator)
    for message in recorded["lidar"]:
        points = recorded.cloud_in_map(message)
        on_wall = points[(points[:, 2] > 0.05) & (points[:, 0] > 30)]
        assert len(on_wall) > 300
        assert abs(on_wall[:, 0] - 40).max() < 0.001


def test_raw_sweeps_are_distorted_and_carry_their_times(tmp_path):
    rig = make_rig(sensor("lidar", sweep="raw"), tick_hz=100)
    points = cloud(record(tmp_path, rig, scene(wall(40), ego=straight(20)))["lidar"][-1])
    np.testing.assert_allclose(np.unique(points["time"]), np.arange(-9, 1) / 100, atol=1e-7)
    on_wall = points[points["z"] > -2.3]
    np.testing.assert_allclose(on_wall["x"], 40 - 20 * (1 + on_wall["time"]), atol=0.001)


def test_tick_sweeps_alternate_left_and_right(tmp_path):
    messages = record(tmp_path, make_rig(sensor("lidar", DOWNWARD, sweep="tick")), scene())["lidar"]
    assert [np.sign(np.median(cloud(m)["y"])) for m in messages] == [1, -1] * 10
    assert "time" not in cloud(messages[0]).dtype.names


def test_a_slower_rate_keeps_every_nth_turn(tmp_path):
    rig = make_rig(sensor("lidar", DOWNWARD | {"rotation_frequency": 10}, rate_hz=2))
    messages = record(tmp_path, rig, scene())["lidar"]
    assert [(stamp(m), m.width) for m in messages] == [(1_500_000_000, 6400), (2 * 10**9, 6400)]


def test_ring_is_right_after_drop_off(tmp_path):
    rig = make_rig(sensor("lidar", DOWNWARD | {"dropoff_general_rate": 0.45}))
    recorded = record(tmp_path, rig, scene())
    points = np.concatenate([cloud(message) for message in recorded["lidar"]])
    elevation = np.degrees(np.arctan2(points["z"], np.hypot(points["x"], points["y"])))
    np.testing.assert_allclose(elevation, -5.0 - 2.0 * points["ring"], atol=0.01)
    assert len(points) / 64000 == pytest.approx(0.55, abs=0.01)
    assert recorded.sidecar["measured"]["lidar"] == {
        "rays_cast": 64000,
        "points": len(points),
        "invalid_points": 0,
        "dropped_off_points": 64000 - len(points),
    }


def test_weak_returns_drop_off_as_in_carla(tmp_path):
    ring = {"upper_fov": -30, "lower_fov": -30, "atmosphere_attenuation_rate": np.log(2.5) / 4.8}
    rig = make_rig(sensor("lidar", DOWNWARD | ring | {"dropoff_zero_intensity": 0.4}))
    # At 4.8 m the intensity is 0.4, half of the limit, so half of the 40% is lost.
    assert len(ranges(record(tmp_path, rig, scene()))) / 64000 == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("distance_m", [10, 60])
def test_noise_grows_with_the_square_of_distance(tmp_path, distance_m):
    fov = -np.degrees(np.arcsin(2.4 / distance_m))
    given = {"upper_fov": fov, "lower_fov": fov, "noise_stddev": 0.025}
    found = ranges(
        record(tmp_path, make_rig(sensor("lidar", given, range_noise_k=1.2e-5)), scene())
    )
    assert found.mean() == pytest.approx(distance_m, abs=0.002)
    assert found.std() == pytest.approx(np.hypot(0.025, 1.2e-5 * distance_m**2), rel=0.02)


def test_seeds_repeat_the_noise(tmp_path):
    def noisy(name, seed, noise_seed):
        lidar = sensor("lidar", {"noise_stddev": 0.1, "noise_seed": noise_seed})
        return list(ranges(record(tmp_path / name, make_rig(lidar, seed=seed), scene())))

    first = noisy("a", 1, 1)
    assert first == noisy("b", 1, 1)
    assert noisy("c", 2, 1) != first != noisy("d", 1, 2)


def test_absurd_points_are_removed_and_counted(tmp_path):
    class Corrupting(BuiltinSimulator):
        def tick(self):
            tick = super().tick()

            def measure(sensor_id):
                scan = tick.measure(sensor_id)
                scan.points["xyz"][:4, 0] = (np.nan, np.inf, 1e38, 200)
                return scan

            return dataclasses.replace(tick, measure=measure)

    recorded = record(tmp_path, make_rig(sensor("lidar", DOWNWARD)), Corrupting())
    assert [message.width for message in recorded["lidar"]] == [6392] * 10
    assert ranges(recorded).max() < 80
    assert recorded.sidecar["measured"]["lidar"]["invalid_points"] == 80


@pytest.mark.parametrize("kind", ["lidar", "semantic_lidar"])
def test_points_on_the_ego_stay_on_it_in_a_compensated_sweep(tmp_path, kind):
    rig = make_rig(sensor(kind, z=1.8, x=0.3, yaw=40), tick_hz=50, duration=0.2)
    recorded = record(tmp_path, rig, scene(ego=straight(20)))
    points = moved(recorded.ego_from(f"ego_vehicle/{kind}"), xyz(cloud(recorded[kind][-1])))
    raised = points[:, 2] > 0.01
    roof = points[abs(points[:, 2] - 1.46) < 1e-4]
    assert len(roof) > 500
    assert (abs(roof[:, :2] - (-0.25, 0)) < (1.151, 0.781)).all()
    assert (abs(points[raised, :2]) < (2.201, 0.901)).all()
    assert (EgoBox(**recorded.sidecar["ego_box"]).holds(points) == raised).all()


def test_lane_markings_show_in_the_intensity(tmp_path):
    rig = make_rig(sensor("lidar", DOWNWARD), duration=0.1)
    recorded = record(tmp_path, rig, scene(ego=straight(0, y=33.75)))
    (message,) = recorded["lidar"]
    x, y, z = recorded.cloud_in_map(message).T
    reflectivity = cloud(message)["intensity"] / np.exp(-0.004 * ranges(recorded))
    on_line, on_road = ((abs(x) < 15) & (z < 0.1) & (abs(y + at) < 0.04) for at in (35.5, 34))
    assert min(on_line.sum(), on_road.sum()) > 5
    np.testing.assert_allclose(reflectivity[on_line], 1, atol=1e-5)
    assert reflectivity[on_road].max() < 0.2


def test_labels_change_no_point_and_name_what_each_ray_hit(tmp_path):
    noisy = {"noise_stddev": 0.2, "dropoff_general_rate": 0.3, "dropoff_zero_intensity": 0.4}
    clouds = {}
    for labelled in (False, True):
        rig = make_rig(sensor("lidar", noisy, point_labels=labelled), duration=0.1)
        recorded = record(tmp_path / str(labelled), rig, scene(car(9, straight(0, x=8)), wall(70)))
        clouds[labelled] = cloud(recorded["lidar"][0])
    plain, points = clouds.values()
    assert points.dtype.names[3:] == ("intensity", "object_id", "ring", "class_id")
    for name in plain.dtype.names:
        np.testing.assert_allclose(points[name], plain[name], rtol=1e-5)
    # Noise lies along the ray, so the ray itself tells whether it meets the car's rear.
    y, z = (points[axis] * 6 / points["x"] for axis in "yz")
    on_rear = (points["x"] > 0) & (abs(y) < 1) & (abs(z + 1.65) < 0.75)
    assert on_rear.sum() > 30
    assert set(points["object_id"][on_rear]) == {9}
    assert ((points["object_id"] == 9) == (points["class_id"] == 13)).all()
    assert set(points["object_id"][points["x"] > 11]) == {0}
    assert recorded.sidecar["sensors"]["lidar"]["attributes"] == rig.sensors[0].attributes


def test_angle_noise_turns_each_point_and_keeps_its_range(tmp_path):
    clouds = []
    for noise_deg in (0, 0.05):
        lidar = sensor("lidar", DOWNWARD | {"noise_stddev": 0.02}, angle_noise_deg=noise_deg)
        recorded = record(tmp_path / str(noise_deg), make_rig(lidar, tick_hz=25), scene())
        x, y, z = np.concatenate([xyz(cloud(m)) for m in recorded["lidar"]]).T.astype(float)
        clouds.append((np.arctan2(y, x), np.arctan2(z, np.hypot(x, y)), ranges(recorded)))
    azimuth, elevation, range_m = np.subtract(*clouds)
    errors_deg = np.degrees([np.sin(azimuth), elevation])
    np.testing.assert_allclose(errors_deg.std(axis=1), 0.05, rtol=0.02)
    assert abs(range_m).max() < 1e-4
    assert recorded.sidecar["sensors"]["lidar"]["flaws"] == {"angle_noise_deg": 0.05}
