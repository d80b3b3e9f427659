"""A rig's parts as one solution: sensors that share a frame, a view or a clock."""

import json
import shlex
from xml.etree import ElementTree

import numpy as np
import pytest
from rosbags.highlevel import AnyReader

from carla_sync.calibration.results import ExtrinsicCalibration
from carla_sync.calibration.rig.adjustment import EXACT, Link, Member, adjust
from carla_sync.calibration.rig.parts import RigCalibration, RigPart
from carla_sync.calibration.rig.together import JointCalibration
from carla_sync.calibration.uncertainty import Estimate, Uncertainty, change_between
from carla_sync.cli.calibration_summary import rewrite_options
from carla_sync.dataset.lidars.odometry import LidarTrajectory
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.dataset.transforms.links import PoseTrack
from support import drives, faults
from support.boards import run
from support.drives import pose
from support.foreign_bags import write_bag
from support.recordings import P, Recorded, stamp

MOUNT = pose((1.0, 0.2, 1.8), (0, 0, 30))


def apart(found, truth):
    """Gives degrees and metres."""
    turn, shift = np.linalg.norm(change_between(truth, np.array(found)).reshape(2, 3), axis=1)
    return np.array([np.degrees(turn), shift])


def turned(*rotvec_deg):
    result = pose(rotvec_deg=rotvec_deg) @ MOUNT
    result[:3, 3] = MOUNT[:3, 3]
    return result


def part(kind, frame, fit, deviation_deg=0.1, recorded=MOUNT, name=None):
    """Gives a part as its own calibration leaves it."""
    covariance = np.diag(np.repeat([np.radians(deviation_deg), 0.01], 3) ** 2)
    found = ExtrinsicCalibration(
        sensor_frame=frame,
        lidar_frame="lidar",
        sensor_from_lidar=fit,
        uncertainty=Uncertainty(covariance, unknown=["translation"] * (kind == "vehicle")),
    )
    if recorded is not None and not found.uncertainty.rules_out(change_between(recorded, fit)):
        found.keep(recorded)
    name = name or kind
    made = RigPart(name=name, kind=kind, topic=f"/{name}", frame_id=frame, recorded=recorded)
    made.settle(lambda: found)
    return made


def solved(*parts, poses=None, folder=None):
    """Gives the names of the files that the `rewrite` command takes."""
    joint = JointCalibration(parts, "lidar")
    if poses:
        joint.add_poses(*poses, [])
    joint.solve([])
    rig = RigCalibration(source="bag", lidar="lidar", lidar_frame="lidar", parts=list(parts))
    return [option.split("/")[-1] for option in rewrite_options(rig, folder)]


def codes(of):
    return {note.code for note in of.warnings}


def test_the_road_does_not_turn_the_lidar_against_an_imu_in_the_vehicles_frame(tmp_path):
    vehicle, imu = part("vehicle", "base", turned(0.7, 0.6, 0)), part("imu", "base", MOUNT)
    assert vehicle.outcome == "corrected"
    assert solved(vehicle, imu, folder=tmp_path) == []
    assert vehicle.outcome == imu.outcome == "kept" and "frame-not-level" in codes(vehicle)
    assert (vehicle.calibration.sensor_from_lidar == MOUNT).all()


@pytest.mark.parametrize("kind", ["imu", "lidar"])
@pytest.mark.parametrize("recorded", [turned(0, 0, 4), None])
def test_a_frame_that_two_parts_share_gets_one_answer_from_its_sensor(tmp_path, kind, recorded):
    def way(transform):
        return np.linalg.inv(transform) if kind == "lidar" and transform is not None else transform

    vehicle = part("vehicle", "base", turned(0.7, 0.6, 0), recorded=recorded)
    sensor = part(kind, "base", way(MOUNT), recorded=way(recorded))
    assert solved(vehicle, sensor, folder=tmp_path) == ["vehicle.yaml"]
    found = vehicle.calibration.sensor_from_lidar
    assert np.allclose(found, way(sensor.calibration.sensor_from_lidar), atol=1e-9)
    assert (apart(found, MOUNT) < (0.03, 0.002)).all()


def test_parts_that_cannot_be_in_the_frame_that_they_name_stay_off_tf(tmp_path):
    parts = (
        part("vehicle", "base", turned(2, 0, 0)),
        part("imu", "base", turned(90, 0, 0)),
        part("imu", "lidar", pose((0.04, 0, 0)), recorded=None, name="built_in"),
        part("camera", "camera", turned(2, 0, 0)),
    )
    assert solved(*parts, folder=tmp_path) == ["camera.yaml"]
    assert all("shared-frame" in codes(one) and not one.fits_on_tf for one in parts[:3])


@pytest.mark.parametrize(("error_deg", "outcome"), [(0, "kept"), (3, "corrected")])
def test_poses_of_a_tilted_frame_define_it(tmp_path, error_deg, outcome):
    """An INS is tilted by a degree, and its poses are those of the vehicle's frame."""
    times_s, level = np.arange(60) / 10, [pose()]
    for time_s in times_s[1:]:
        level.append(level[-1] @ pose((0.6, 0, 0), (0, 0, 3 * np.sin(time_s))))
    times_ns, tilt = (1e9 * times_s).astype(int), pose(rotvec_deg=(0.7, 0.7, 0))
    track = PoseTrack.of("odom", "base_link", "/odom", times_ns, np.array(level) @ tilt)
    path = LidarTrajectory(times_ns, np.array(level) @ tilt @ MOUNT)
    vehicle = part("vehicle", "base_link", turned(0.7, 0.7, 0), recorded=turned(0, error_deg, 0))
    solved(vehicle, poses=(TransformBuffer([], [track], "base_link"), [path]), folder=tmp_path)
    assert vehicle.outcome == outcome
    assert (apart(vehicle.calibration.sensor_from_lidar, MOUNT) < (0.05, 1e-9)).all()


def camera(name, mount, offset_s, deviation_s):
    covariance = np.diag([*[np.radians(0.1)] * 3, *[0.01] * 3, deviation_s]) ** 2
    return Member(name, name, Estimate(mount, covariance, offset_s), is_camera=True)


def test_cameras_on_one_clock_get_the_weighted_mean_unless_they_contradict_it():
    front, side, late = (
        camera(name, MOUNT, *timing)
        for name, timing in zip("abc", [(0.03, 0.002), (0.04, 0.02), (0.13, 0.002)], strict=True)
    )
    links = [
        Link("clock", front, other, (0.03 - other.estimate.offset_s) * np.eye(7)[6], EXACT)
        for other in (side, late)
    ]
    solution = adjust([front, side, late], links)
    mean_s = np.average([0.03, 0.04], weights=[0.002**-2, 0.02**-2])
    assert [one.offset_s for one in solution.estimates.values()] == pytest.approx([mean_s] * 2)
    # Their errors may be the same, so together they are no surer than the better one.
    assert solution.estimates[side].covariance[6, 6] ** 0.5 == pytest.approx(0.002, rel=0.1)
    assert [link.second for link in solution.contradicted] == [late]


def spoiled_copy(bag, folder, links):
    """Keeps the sensors alone, with the IMU in the vehicle's frame and both cameras 30 ms late."""
    records = []
    with AnyReader([bag]) as reader:
        for connection, log_ns, data in reader.messages():
            if connection.msgtype.startswith("sensor_msgs"):
                message = reader.deserialize(data, connection.msgtype)
                if connection.topic.startswith((f"{P}/rgb", f"{P}/right")):
                    time = message.header.stamp
                    time.sec, time.nanosec = divmod(stamp(message) + 30_000_000, 10**9)
                if connection.topic == f"{P}/imu":
                    message.header.frame_id = "base_link"
                records.append((connection.topic, log_ns, message))
    mounts = [drives.mount("base_link", child, at, records[0][1]) for child, at in links.items()]
    return write_bag(folder, mounts + records)


def calibrate_rig(bag, folder):
    result = run("calibrate", "rig", bag, "-o", folder)
    assert result.exit_code == 0, result.output
    parts = json.loads((folder / "rig.json").read_text())["parts"]
    command = result.output.partition("carla-sync rewrite")[2].partition("\n")[0]
    return {one["topic"].removeprefix(f"{P}/"): one for one in parts}, shlex.split(command)


@pytest.mark.slow
def test_a_bag_rewritten_with_the_rigs_own_output_needs_no_more_correction(tmp_path):
    """The IMU is tilted by a degree, and its frame is the vehicle's."""
    sensors = (
        faults.lidar(x=0.5, z=2.4),
        faults.camera(x=1.5, z=1.7, rate_hz=2),
        faults.camera(id="right", x=1.5, y=0.5, z=1.7, yaw=25, rate_hz=2),
        faults.imu(pitch=0.7, roll=0.7),
    )
    ours = faults.drive(tmp_path / "ours", *sensors, duration=6, seed=11, traffic_density=0.3)
    names = "imu", "lidar", "rgb_optical", "right_optical"
    imu, lidar, left, right = (Recorded(ours).ego_from(f"ego_vehicle/{name}") for name in names)
    errors_deg = (0, 3, -1), (1, 1, 0), (0, -1, 1)
    wrong_lidar = np.linalg.inv(imu) @ lidar @ pose(rotvec_deg=errors_deg[0])
    links = {"ego_vehicle/lidar": wrong_lidar}
    for name, mount, error in zip(names[2:], (left, right), errors_deg[1:], strict=True):
        from_camera = np.linalg.inv(lidar) @ mount @ pose(rotvec_deg=error)
        links[f"ego_vehicle/{name}"] = wrong_lidar @ from_camera
    parts, command = calibrate_rig(spoiled_copy(ours, tmp_path, links), tmp_path / "first")

    assert {one["outcome"] for one in parts.values()} == {"corrected"}
    vehicle, unit, first, second = (
        parts[topic]["calibration"] for topic in ("", "imu", "rgb/image", "right/image")
    )
    assert vehicle["vehicle_from_lidar"] == unit["imu_from_lidar"]
    up = np.array(unit["imu_from_lidar"])[:3, 2]
    assert np.degrees(np.arccos(up @ (np.linalg.inv(imu) @ lidar)[:3, 2])) < 0.3
    between = np.array(second["camera_from_lidar"]) @ first["lidar_from_camera"]
    assert (apart(between, np.linalg.inv(right) @ left) < (0.05, 0.02)).all()
    assert first["time_offset_s"] == second["time_offset_s"] == pytest.approx(-0.03, abs=0.005)
    assert len(ElementTree.parse(tmp_path / "first/rig.urdf").findall("joint")) == 3

    # The IMU's file says the same as the vehicle's, so it may be given too.
    command += ["--extrinsics", tmp_path / "first" / parts["imu"]["file"]]
    rewritten = run("rewrite", *(tmp_path / "new" if word == "NEW" else word for word in command))
    assert rewritten.exit_code == 0, rewritten.output
    assert "also sets that sensor's transform" in rewritten.output
    again, command = calibrate_rig(tmp_path / "new", tmp_path / "second")
    assert {one["outcome"] for one in again.values()} == {"kept"} and not command
