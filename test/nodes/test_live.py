import time
import zlib

import cv2
import numpy as np
import pytest

from support.processes import command
from support.recordings import P, Recorded, cloud, image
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


def test_replay_publishes_each_frame_under_one_stamp(start, tmp_path):
    sensors = [sensor(kind) for kind in ("rgb", "depth", "instance", "lidar", "imu", "gnss")]
    rig = write_rig(tmp_path / "rig.yaml", *sensors)
    start(*command("collect", rig, "--simulator", "builtin", "-o", "bag")).succeeds()
    start(*command("unpack", "bag", "-o", "pairs")).succeeds()
    topics = {f"{P}/{name}/image": IMAGE for name in ("rgb", "depth", "instance")} | {
        f"{P}/rgb/camera_info": "sensor_msgs/msg/CameraInfo",
        f"{P}/lidar": CLOUD,
        f"{P}/imu": "sensor_msgs/msg/Imu",
        f"{P}/gnss": "sensor_msgs/msg/NavSatFix",
        f"{P}/odometry": "nav_msgs/msg/Odometry",
        "/tf_static": "tf2_msgs/msg/TFMessage",
    }
    listener = start(*program("subscriber", *(f"{name}={kind}" for name, kind in topics.items())))
    listener.wait_for("listening")
    start(*command("replay", "pairs", "--rate", 20)).succeeds()
    listener.press_ctrl_c()
    seen, recorded = listener.result(), Recorded(tmp_path / "bag")
    assert "ego_vehicle/rgb_optical" in seen.pop("/tf_static")[0]["frames"]
    (stamps,) = {tuple(found["stamp"] for found in messages) for messages in seen.values()}
    assert len(set(stamps)) == 10
    for name in ("rgb", "depth", "instance"):
        stored = [zlib.crc32(image(m).tobytes()) for m in recorded[f"{name}/image"]]
        assert [found["crc"] for found in seen[f"{P}/{name}/image"]] == stored
    stored = [zlib.crc32(cloud(m)["y"].tobytes()) for m in recorded["lidar"]]
    assert [found["crc"] for found in seen[f"{P}/lidar"]] == stored


def test_replay_takes_a_folder_made_by_hand(start, tmp_path):
    for name in ("image/front cam", "pointcloud/1"):
        (tmp_path / "pairs" / name).mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "pairs/image/front cam/a.png"), np.zeros((4, 6, 3), np.uint8))
    np.save(tmp_path / "pairs/pointcloud/1/a.npy", np.ones((5, 3), np.float32))
    listener = start(*program("subscriber", f"/front_cam/image={IMAGE}", f"/x1/points={CLOUD}"))
    player = start(*command("replay", "pairs", "--loop"))
    listener.wait_for("heard /front_cam/image")
    listener.wait_for("heard /x1/points")
    player.press_ctrl_c()
    player.succeeds()
