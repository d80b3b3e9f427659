"""The monitor on a played recording, as an outside subscriber hears it."""

import pytest

from support import faults
from support.recordings import P, Recorded
from support.ros import program

MONITOR = ("ros2", "run", "carla_sync", "monitor_node")
KNOCK_S = 6


def test_a_knock_shows_on_diagnostics(start, tmp_path):
    sensors = faults.lidar(sweep="raw"), faults.camera(rate_hz=5)
    simulator = faults.Knocked(KNOCK_S, pitch=1)
    bag = faults.drive(tmp_path / "bag", *sensors, simulator=simulator, duration=12, seed=3)
    knock_ns = Recorded(bag).stamps("odometry")[0] + KNOCK_S * 10**9
    listener = start(*program("subscriber", "/diagnostics=diagnostic_msgs/msg/DiagnosticArray"))
    monitor = start(*MONITOR)
    player = start("ros2", "bag", "play", bag, "--clock", "--rate", 0.5, "--delay", 5)
    monitor.wait_for("misaligned")
    player.succeeds()
    for one in (monitor, listener):
        one.press_ctrl_c()
    monitor.wait()
    reports = [(one["stamp"], *one["status"]) for one in listener.result()["/diagnostics"]]
    assert {status["name"] for _, status in reports} == {f"calibration: {P}/rgb/image"}
    assert any(status["state"] == "aligned" and status["level"] == 0 for _, status in reports)
    stamp_ns, alarm = next(report for report in reports if report[1]["state"] == "misaligned")
    assert knock_ns < stamp_ns < knock_ns + 5 * 10**9
    assert alarm["level"] == 2
    assert int(alarm["since_ns"]) == pytest.approx(knock_ns, abs=10**9)
    assert float(alarm["turn_deg"]) == pytest.approx(1, abs=0.3)


def test_a_missing_extrinsics_file_is_named(start):
    monitor = start(*MONITOR, "--ros-args", "-p", "extrinsics:=absent.yaml")
    assert monitor.wait() == 2
    assert "absent.yaml" in monitor.output
