"""The monitor on a played recording, as an outside subscriber hears it."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support import faults
from support.boards import true_transform
from support.drives import pose
from support.recordings import P, Recorded
from support.rigs import sensor
from support.ros import program

MONITOR = ("ros2", "run", "carla_sync", "monitor_node")
TURNED_S = 6


def test_a_turned_camera_shows_on_diagnostics_and_gets_a_corrected_frame(start, tmp_path):
    """The class ids have a name that gives nothing away, and are not watched."""
    labels = sensor("semantic", id="second", rate_hz=5)
    sensors = faults.lidar(sweep="raw"), faults.camera(rate_hz=5), labels
    simulator = faults.TurnedCamera(TURNED_S, pitch=1)
    bag = faults.drive(tmp_path / "bag", *sensors, simulator=simulator, duration=16, seed=3)
    turned_ns = Recorded(bag).stamps("odometry")[0] + TURNED_S * 10**9
    heard = "/diagnostics=diagnostic_msgs/msg/DiagnosticArray", "/tf=tf2_msgs/msg/TFMessage"
    listener = start(*program("subscriber", *heard))
    monitor = start(*MONITOR, "--ros-args", "-p", "publish_correction:=true")
    player = start(*program("patient_player", bag))
    monitor.wait_for("misaligned")
    player.succeeds()
    for one in (monitor, listener):
        one.press_ctrl_c()
    monitor.wait()
    reports = [(one["stamp"], *one["status"]) for one in listener.result()["/diagnostics"]]
    assert {status["name"] for _, status in reports} == {f"calibration: {P}/rgb/image"}
    assert any(status["state"] == "aligned" and status["level"] == 0 for _, status in reports)
    stamp_ns, alarm = next(report for report in reports if report[1]["state"] == "misaligned")
    assert turned_ns < stamp_ns < turned_ns + 5 * 10**9
    assert alarm["level"] == 2
    assert int(alarm["since_ns"]) == pytest.approx(turned_ns, abs=10**9)
    assert float(alarm["turn_deg"]) == pytest.approx(1, abs=0.3)

    child = "ego_vehicle/rgb_optical_corrected"
    links = [one for one in listener.result()["/tf"] if one["frames"] == [child]]
    first_ns, parent = links[0]["first"]
    assert parent == "ego_vehicle/lidar" and stamp_ns < first_ns < turned_ns + 10 * 10**9
    # CARLA's pitch lifts the nose, which is a positive turn about the optical frame's x.
    truth = pose(rotvec_deg=(-1, 0, 0)) @ true_transform(Recorded(bag), "rgb", "lidar")
    misses = Rotation.from_quat([one["xyzw"] for one in links]) * Rotation.from_matrix(
        truth[:3, :3]
    )
    print(f"after {(first_ns - turned_ns) / 1e9:.1f} s, {np.degrees(misses.magnitude().max()):.2f}")
    assert np.degrees(misses.magnitude()).max() < 0.2
    assert reports[-1][1]["corrected_frame"] == child


@pytest.mark.quick
def test_it_waits_for_a_slow_lidar_and_hears_a_camera_info_that_was_sent_once(start, tmp_path):
    bag = faults.drive(tmp_path / "bag", sensor("lidar"), sensor("rgb"), duration=4)
    info = "{width: 160, height: 90, k: [70, 0, 80, 0, 70, 45, 0, 0, 1]}"
    once = "--rate", 0.001, "--qos-durability", "transient_local", "--qos-reliability", "reliable"
    for leaf, kind, content in (("camera_info", "CameraInfo", info), ("image", "Image", "{}")):
        message = f"{P}/rgb/{leaf}", f"sensor_msgs/msg/{kind}", content
        start("ros2", "topic", "pub", *once, *message).wait_for("publishing #1")
    monitor = start(*MONITOR, "--ros-args", "-p", "cameras:=[rgb]")
    monitor.wait_for("Waiting for a LiDAR")
    start("ros2", "bag", "play", bag, "--loop", "--topics", f"{P}/rgb/image", f"{P}/lidar")
    # The mount is the first thing that it lacks once it has the intrinsics.
    monitor.wait_for("no transform links")
    listener = start(*program("subscriber", "/diagnostics=diagnostic_msgs/msg/DiagnosticArray"))
    listener.wait_for("heard /diagnostics")
    listener.press_ctrl_c()
    assert listener.result()["/diagnostics"][0]["status"][0]["state"] == "unknown"


def test_a_missing_extrinsics_file_is_named(start):
    monitor = start(*MONITOR, "--ros-args", "-p", "extrinsics:=absent.yaml")
    assert monitor.wait() == 2
    assert "absent.yaml" in monitor.output
