"""Bags between our code and real ROS 2."""

import re

import numpy as np

from support.foreign_bags import CAMERA, T0, S, messages, run, write_bag
from support.recovered import assert_changed_bytes_are_reported
from support.rigs import sensor, write_rig
from support.ros import launch


def test_every_changed_byte_of_a_launch_recording_is_reported(start, tmp_path):
    rig = write_rig(tmp_path / "rig.yaml", sensor("lidar"), sensor("imu"), duration=0.6)
    start(*launch(rig=rig, output="bag")).succeeds()
    assert_changed_bytes_are_reported(tmp_path / "bag", tmp_path / "copy")


def test_a_rewritten_ros1_bag_plays_with_its_corrections(start, tmp_path):
    built = messages("ros1")
    stored = [("/tf_static", T0, built.tf(T0, "lidar", "camera", (1, 2, 3)))]
    for t in range(T0, T0 + 120 * S, S // 2):
        stored += [(CAMERA, t + 1, built.image(t)), ("/points", t + 1, built.cloud(t))]
    (tmp_path / "mount.yaml").write_text("camera_from_lidar: [1,0,0,-7, 0,1,0,0, 0,0,1,0]")
    lens = f"camera_matrix: {np.diag([55, 55, 1]).tolist()}"
    (tmp_path / "lens.yaml").write_text(lens)
    options = ["--extrinsics", tmp_path / "mount.yaml", "--intrinsics", tmp_path / "lens.yaml"]
    options += ["--offset", "camera=0.123"]
    run("rewrite", write_bag(tmp_path, stored, "ros1"), "-o", tmp_path / "new", *options)
    start("ros2", "bag", "play", "new", "--loop")
    echo = "ros2", "topic", "echo", "--no-daemon", "--once"
    info = start(*echo, "/camera/camera_info", "sensor_msgs/msg/CameraInfo").succeeds().output
    assert "- 55.0" in info and re.search("nanosec: [16]23000000", info)
    late = "--qos-durability", "transient_local", "--qos-reliability", "reliable"
    assert "x: 7.0" in start(*echo, *late, "/tf_static", "tf2_msgs/msg/TFMessage").succeeds().output
