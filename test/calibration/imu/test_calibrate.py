"""`calibrate imu` against the simulator's own mounts, which the bags under test do not hold."""

from dataclasses import replace

import numpy as np
import pytest
import yaml
from rosbags.highlevel import AnyReader
from scipy.spatial.transform import Rotation

from carla_sync.calibration.imu.hand_eye import HandEyeFit
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.world import standing
from support import faults
from support.boards import calibrate, run
from support.foreign_bags import messages, steady, write_bag
from support.recordings import Recorded
from support.rigs import sensor
from support.worlds import AT_REST, scene, wall

pytestmark = pytest.mark.slow

IMU = faults.imu(x=-0.8, y=0.3, z=0.6, roll=4, pitch=-7, yaw=35)
NOISY = {"noise_stddev": 0.02}
NO_TF = ("/tf", "/tf_static")


def errors(found, bag):
    recorded = Recorded(bag)
    truth = np.linalg.inv(recorded.ego_from("ego_vehicle/imu")) @ recorded.ego_from(
        "ego_vehicle/lidar"
    )
    estimate = np.array(found["imu_from_lidar"])
    turn = Rotation.from_matrix(estimate[:3, :3] @ truth[:3, :3].T).as_rotvec()
    return np.degrees(turn), estimate[:3, 3] - truth[:3, 3], truth


@pytest.fixture(scope="module")
def level(tmp_path_factory):
    folder = tmp_path_factory.mktemp("level") / "bag"
    lidar = sensor("lidar", NOISY, yaw=-90)
    return faults.drive(folder, lidar, IMU, duration=10, seed=4, traffic_density=0.5)


def test_a_level_drive_gives_rotation_and_time_but_not_height(level, tmp_path):
    bag = faults.restamped(level, tmp_path, "imu", 37, without=NO_TF)
    found, printed = calibrate("imu", bag, tmp_path / "imu.yaml")
    turn_deg, _, truth = errors(found, level)
    assert np.linalg.norm(turn_deg) < 0.3
    assert (abs(turn_deg) < 3 * np.array(found["standard_deviations"]["rotation_deg"])).all()
    assert found["time_offset_s"] == pytest.approx(-0.037, abs=0.003)
    assert {weak["kind"] for weak in found["undetermined"]} == {"translation"}
    assert abs(np.dot(found["undetermined"][0]["axis"], truth[:3, 2])) > 0.99
    assert "(undetermined)" in printed
    assert found["start"] is None
    assert len(list((tmp_path / "imu_overlays").iterdir())) == 2


def test_a_swaying_drive_with_raw_sweeps_gives_the_lever_arm_too(tmp_path):
    sensors = sensor("lidar", NOISY, sweep="raw"), IMU
    true = faults.drive(
        tmp_path / "true", *sensors, simulator=faults.swaying(), duration=12, tick_hz=50, seed=5
    )
    bag = faults.restamped(true, tmp_path, "imu", -120_212, without=NO_TF)
    (tmp_path / "rough.yaml").write_text(yaml.safe_dump({"imu_from_lidar": np.eye(4).tolist()}))
    options = "--initial", tmp_path / "rough.yaml", "--offset", 120
    found, _ = calibrate("imu", bag, tmp_path / "imu.yaml", *options)
    turn_deg, shift_m, _ = errors(found, true)
    assert np.linalg.norm(turn_deg) < 0.3
    assert found["time_offset_s"] == pytest.approx(120.212, abs=0.003)
    assert not found["undetermined"]
    assert (abs(shift_m) < 3 * np.array(found["standard_deviations"]["translation_m"])).all()
    assert found["start"]["improved"]


def test_a_true_start_is_not_said_to_be_improved(level, tmp_path):
    assert run("unpack", level, "-o", tmp_path / "folder").exit_code == 0
    found, printed = calibrate("imu", tmp_path / "folder", tmp_path / "imu.yaml")
    assert not found["start"]["improved"]
    assert "no better than the recorded transform" in printed
    ego_from = Recorded(level).ego_from
    truth = np.linalg.inv(ego_from("ego_vehicle/imu")) @ ego_from("ego_vehicle/lidar")
    assert found["imu_from_lidar"] == pytest.approx(truth, abs=1e-6)


@pytest.mark.parametrize(
    ("late_ms", "options"),
    [
        (40, ()),
        (0, ("--offset", 0.7)),
        (700, ("--offset", "imu=-0.6")),
        (700, ("--offset", "lidar=0.6")),
    ],
)
def test_a_wrong_clock_is_no_fault_of_a_true_start(level, tmp_path, late_ms, options):
    bag = faults.restamped(level, tmp_path, "imu", late_ms)
    found, _ = calibrate("imu", bag, tmp_path / "imu.yaml", *options)
    assert found["time_offset_s"] == pytest.approx(-late_ms / 1e3, abs=0.003)
    assert not found["start"]["improved"]


def received_late(level, folder):
    """The IMU's stamps are right, and its messages arrive 2 s after the LiDAR's."""
    with AnyReader([level]) as reader:
        records = [
            (c.topic, ns + 2 * 10**9 * c.topic.endswith("imu"), reader.deserialize(data, c.msgtype))
            for c, ns, data in reader.messages()
            if c.msgtype.startswith(("sensor_msgs", "tf2_msgs"))
        ]
    return write_bag(folder, sorted(records, key=lambda record: record[1]))


def test_right_stamps_that_arrive_late_need_no_offset(level, tmp_path):
    found, _ = calibrate("imu", received_late(level, tmp_path), tmp_path / "imu.yaml")
    assert np.linalg.norm(errors(found, level)[0]) < 0.3
    assert found["time_offset_s"] == pytest.approx(0, abs=0.003)


def test_late_arrival_is_refused_where_the_motion_cannot_decide(level, tmp_path, monkeypatch):
    monkeypatch.setattr(HandEyeFit, "knows_offset", False)
    result = run("calibrate", "imu", received_late(level, tmp_path), "-o", tmp_path / "imu.yaml")
    assert result.exit_code == 1
    assert "does not determine the time offset" in result.output
    assert not (tmp_path / "imu.yaml").exists()


def test_another_clock_is_refused_with_the_offset_that_mends_it(level, tmp_path):
    bag = faults.restamped(level, tmp_path, "imu", 1500)
    result = run("calibrate", "imu", bag, "-o", tmp_path / "imu.yaml")
    assert result.exit_code == 1
    assert "--offset /carla/ego_vehicle/imu=-1.5" in result.output


@pytest.mark.quick
def test_standing_still_gives_no_result(tmp_path):
    side = replace(wall(0), motion=standing(CarlaPose(0, 9, yaw=90)))
    room = scene(wall(10), wall(-12), side, ego=AT_REST)
    bag = faults.drive(tmp_path / "bag", sensor("lidar", NOISY), IMU, simulator=room, duration=4)
    result = run("calibrate", "imu", bag, "-o", tmp_path / "imu.yaml")
    assert result.exit_code == 1
    assert "does not determine the rotation" in result.output
    assert not (tmp_path / "imu.yaml").exists()


@pytest.mark.quick
@pytest.mark.parametrize(("imu_clock_s", "cause"), [(None, "no IMU"), (900, "--offset")])
def test_bad_input_names_its_cause(tmp_path, imu_clock_s, cause):
    built, (stamps_ns, _) = messages(), steady(10, 5)
    records = [("/points", t, built.cloud(t)) for t in stamps_ns]
    if imu_clock_s:
        records += [("/imu", t, built.imu(t + imu_clock_s * 10**9)) for t in stamps_ns]
    result = run("calibrate", "imu", write_bag(tmp_path, records), "-o", tmp_path / "imu.yaml")
    assert result.exit_code == 2
    assert cause in result.output
