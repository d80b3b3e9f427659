import time

import pytest

from support.processes import command
from support.recordings import P, Recorded
from support.recovered import recover
from support.rigs import sensor, write_rig
from support.ros import launch, program

IMAGE, CLOUD = "sensor_msgs/msg/Image", "sensor_msgs/msg/PointCloud2"


def test_a_vehicles_topics_are_found_matched_and_recorded(start, each_dds, tmp_path):
    start(*program("vehicle"))
    listener = start(*program("subscriber", f"/sync/front/image_raw={IMAGE}"))
    start(*launch("record", output="bag", duration=7)).succeeds()
    recorded = Recorded(tmp_path / "bag")
    recorded.assert_accounted_for()
    sweeps = recorded.stamps("/points")
    assert (recorded.sidecar["status"], recorded.sidecar["sync"]["reference"]) == (
        "complete",
        "/points",
    )
    assert recorded.sidecar["gaps"]["/points"] == [{"after_stamp_ns": sweeps[19], "missing": 2}]
    assert recorded.sidecar["topics"]["/points"]["left_out"] == {"never_arrived": 2}
    rows = [row for row in recorded.table() if row["topic"] == "/front/image_raw"]
    assert {row["diff_ms"] for row in rows} == {"12.000000"}
    assert len(rows) >= len(sweeps) - 1 > 21
    assert recorded["/tf_static"][0].transforms[0].child_frame_id == "lidar"
    assert len(recorded["/front/camera_info"]) > 21
    assert recorded.log_times["/points"][-1] == pytest.approx(time.time_ns(), abs=120e9)
    listener.press_ctrl_c()
    assert len(listener.result()["/sync/front/image_raw"]) > 15
    start(*command("unpack", "bag", "-o", "pairs")).succeeds()
    assert len(list((tmp_path / "pairs/pointcloud").glob("*/*.pcd"))) == len(rows)


def test_diagnostics_warn_of_a_slow_and_a_silent_stream_and_a_kill_recovers(start, tmp_path):
    start(*program("vehicle"))
    listener = start(*program("subscriber", "/diagnostics=diagnostic_msgs/msg/DiagnosticArray"))
    run = start(*launch("record", output="bag", topics="/points,front/image_raw,/imu"))
    run.wait_for("Recording into")
    time.sleep(7)
    (tmp_path / "fault").touch()
    run.wait_for("/imu: silent")
    run.wait_for("/front/image_raw: rate is")
    time.sleep(1.5)
    run.kill()
    listener.press_ctrl_c()
    status = {entry["name"]: entry for entry in listener.result()["/diagnostics"][-1]["status"]}
    assert [status[f"sync: {t}"]["level"] for t in ("/front/image_raw", "/imu")] == [1, 1]
    assert recover(tmp_path / "bag").exit_code == 0
    recorded = Recorded(tmp_path / "bag")
    recorded.assert_accounted_for()
    assert recorded.sidecar["sync"]["incomplete_frames"] > 5


def test_two_lidars_need_a_reference_and_simulated_data_is_logged_on_simulated_time(
    start, tmp_path
):
    rig = write_rig(tmp_path / "rig.yaml", sensor("lidar"), sensor("semantic_lidar"), duration=20)
    start(*command("collect", rig, "--simulator", "builtin", "-o", "source")).succeeds()
    start("ros2", "bag", "play", "source", "--clock", "--loop")
    ambiguous = start(*launch("record", output="bag"))
    assert ambiguous.wait() != 0
    assert f"one of {P}/lidar, {P}/semantic_lidar" in ambiguous.output
    start(*launch("record", output="bag", reference=f"{P}/lidar", duration=3)).succeeds()
    recorded = Recorded(tmp_path / "bag")
    assert all(10**9 <= t < 23 * 10**9 for times in recorded.log_times.values() for t in times)
    assert recorded.sidecar["sync"]["frames"] >= 5


def test_live_topics_get_the_reference_and_the_names_that_their_bag_gets(start, tmp_path):
    rig = write_rig(tmp_path / "rig.yaml", *map(sensor, ("radar", "lidar", "rgb")), duration=20)
    start(*command("collect", rig, "--simulator", "builtin", "-o", "source")).succeeds()
    start("ros2", "bag", "play", "source", "--clock", "--loop")
    start(*launch("record", output="all", duration=1)).succeeds()
    assert Recorded(tmp_path / "all").sidecar["sync"]["reference"] == f"{P}/lidar"
    start(*launch("record", output="two", topics="radar,rgb", duration=1)).succeeds()
    sync = Recorded(tmp_path / "two").sidecar["sync"]
    assert (sync["reference"], list(sync["streams"])) == (f"{P}/rgb/image", [f"{P}/radar"])
    ambiguous = start(*launch("record", output="none", reference="ego_vehicle"))
    assert ambiguous.wait() != 0
    assert "ego_vehicle could mean" in ambiguous.output
