import os
import signal
import sys
import time
import zlib
from pathlib import Path

import pytest

from carla_sync.rig.loading import load_rig
from support.processes import command, wait_for_data, with_small_disk
from support.recordings import P, Recorded, cloud, image
from support.rigs import KINDS, sensor, write_rig
from support.ros import PROGRAMS, launch, program
from support.worlds import record

IMAGE, CLOUD = "sensor_msgs/msg/Image", "sensor_msgs/msg/PointCloud2"
STATUS = "diagnostic_msgs/msg/DiagnosticArray"
LARGE = {"image_size_x": 1280, "image_size_y": 720}
# Set CARLA_SYNC_SOAK=1 for twenty launches and fifty kills.
SOAK = bool(os.environ.get("CARLA_SYNC_SOAK"))


def test_the_default_rig_records_exactly_and_equals_collect(start, each_dds, tmp_path):
    start(*launch(duration=5, output=tmp_path / "launch")).succeeds()
    recorded = Recorded(tmp_path / "launch")
    assert recorded.sidecar["status"] == "complete"
    for topic, rate_hz in {
        "rgb_front/image": 10,
        "semantic_front/image": 10,
        "lidar_top": 10,
        "imu": 20,
        "gnss": 20,
        "odometry": 20,
        "/sync/frames": 10,
    }.items():
        expected = [10**9 + n * 10**9 // rate_hz for n in range(1, 5 * rate_hz + 1)]
        assert recorded.stamps(topic) == expected
    recorded.assert_accounted_for()
    start(*command("collect", "--simulator", "builtin", "--duration", 5, "-o", "direct")).succeeds()
    direct = Recorded(tmp_path / "direct")
    assert recorded.raw == direct.raw
    assert recorded.table() == direct.table()
    differences = {"storage": "mcap", "wall_time_sec": recorded.sidecar["wall_time_sec"]}
    assert recorded.sidecar == direct.sidecar | differences


def test_a_rig_of_only_fixed_sensors_with_a_dvs_camera_equals_collect(start, tmp_path):
    pole = {"attach_to": "world", "z": 60, "pitch": -90}
    sensors = (
        sensor("lidar", **pole),
        sensor("rgb", frame_id="watch", **pole),
        sensor("dvs", **pole),
    )
    rig = write_rig(tmp_path / "rig.yaml", *sensors, duration=1.5)
    start(*launch(rig=rig, output=tmp_path / "launch")).succeeds()
    recorded = Recorded(tmp_path / "launch")
    assert recorded.sidecar["status"] == "complete" and recorded["/carla/dvs/events"]
    assert recorded.raw == record(tmp_path / "direct", load_rig(rig)).raw


@pytest.mark.parametrize("way", ["launch", "collect"])
def test_ros2_bag_plays_it_and_ros_libraries_decode_it(start, tmp_path, way):
    rig, bag = write_rig(tmp_path / "rig.yaml", *map(sensor, KINDS), duration=3), tmp_path / "bag"
    direct = command("collect", rig, "--simulator", "builtin", "-o", bag)
    start(*(launch(rig=rig, output=bag) if way == "launch" else direct)).succeeds()
    info = start("ros2", "bag", "info", bag).succeeds().output
    assert f"Topic: {P}/lidar | Type: {CLOUD} | Count: 30" in info
    cameras, clouds = ("rgb", "depth", "semantic", "instance"), ("lidar", "semantic_lidar", "radar")
    listener = start(
        *program("subscriber", "/clock=rosgraph_msgs/msg/Clock"),
        *(f"{P}/{name}/image={IMAGE}" for name in cameras),
        *(f"{P}/{name}={CLOUD}" for name in clouds),
        f"{P}/objects=vision_msgs/msg/Detection3DArray",
        f"{P}/rgb/boxes=vision_msgs/msg/Detection2DArray",
    )
    listener.wait_for("listening")
    options = "--clock", "--start-paused", "--rate", 0.6, "--wait-for-all-acked", 5000
    player = start("ros2", "bag", "play", bag, *options)
    listener.wait_for("found every publisher")
    resume = "/rosbag2_player/resume", "rosbag2_interfaces/srv/Resume"
    start("ros2", "service", "call", *resume).succeeds()
    player.succeeds()
    listener.press_ctrl_c()
    # This player sends the first tick and then all but stops. Its second listener comes too late.
    start("ros2", "bag", "play", bag, "--rate", 0.001, "--topics", "/tf_static", "/tf")
    for _ in range(2):
        latecomer = start(*program("subscriber", "/tf_static=tf2_msgs/msg/TFMessage"))
        latecomer.wait_for("heard /tf_static")
    latecomer.press_ctrl_c()
    seen, recorded = listener.result(), Recorded(bag)
    assert "ego_vehicle/rgb_optical" in latecomer.result()["/tf_static"][0]["frames"]
    # The clock runs on while the player waits for its last acknowledgements.
    assert pytest.approx(4e9, abs=3e8) in [found["stamp"] for found in seen["/clock"]]
    for name in cameras:
        stored = [zlib.crc32(image(m).tobytes()) for m in recorded[f"{name}/image"]]
        assert [found["crc"] for found in seen[f"{P}/{name}/image"]] == stored
    for name in clouds:
        stored = [zlib.crc32(cloud(m)["y"].tobytes()) for m in recorded[name]]
        assert [found["crc"] for found in seen[f"{P}/{name}"]] == stored
    for name in ("objects", "rgb/boxes"):
        stored = [[detection.id for detection in m.detections] for m in recorded[name]]
        assert [found["ids"] for found in seen[f"{P}/{name}"]] == stored


@pytest.mark.parametrize("seed", range(10 if SOAK else 1))
@pytest.mark.parametrize("recorder", ["usual", "slow"])
def test_six_cameras_lose_nothing_even_on_a_slow_disk(start, each_dds, tmp_path, recorder, seed):
    throttled = recorder != "usual"
    size = {"image_size_x": 320, "image_size_y": 180}
    cameras = [sensor("rgb", size, id=f"c{n}", yaw=60 * n, rate_hz=12) for n in range(6)]
    recording = {"split_duration_s": 0.4, "keep": "frames" if seed % 2 == throttled else "all"}
    others = sensor("lidar"), sensor("imu", rate_hz=100)
    rig = write_rig(tmp_path / "rig.yaml", *cameras, *others, seed=seed, recording=recording)
    bag = tmp_path / "bag"
    slow = [
        PROGRAMS / "throttled.launch.py",
        f"rig:={rig}",
        f"output:={bag}",
        f"python:={sys.executable}",
    ]
    start(*(["ros2", "launch", *slow] if throttled else launch(rig=rig, output=bag))).succeeds()
    recorded, direct = Recorded(bag), record(tmp_path / "direct", load_rig(rig))
    assert recorded.raw == direct.raw
    assert recorded.sidecar["topics"] == direct.sidecar["topics"]
    assert (len(recorded["imu"]), len(recorded["c5/camera_info"])) == (100, 12)


def test_outsiders_get_large_messages_and_the_aligned_streams(start, each_dds, tmp_path):
    rgb = sensor("rgb", LARGE, rate_hz=12)
    rig = write_rig(tmp_path / "rig.yaml", rgb, sensor("lidar"), duration=3600)
    listener = start(
        *program("subscriber", f"{P}/rgb/image={IMAGE}", f"/sync/rgb/image={IMAGE}"),
        "/sync/rgb/image/compressed=sensor_msgs/msg/CompressedImage",
        f"/sync/lidar={CLOUD}",
        f"/sync/frames={STATUS}",
        f"/diagnostics={STATUS}",
        "/clock=rosgraph_msgs/msg/Clock",
        "/tf_static=tf2_msgs/msg/TFMessage",
    )
    run = start(*launch(rig=rig, record="false"))
    for topic in (
        f"{P}/rgb/image",
        "/sync/rgb/image\n",
        "/sync/rgb/image/compressed",
        "/diagnostics",
    ):
        listener.wait_for(f"heard {topic}")
    listener.wait_for("50 of /sync/frames")
    time.sleep(1.5)
    run.press_ctrl_c()
    run.succeeds()
    listener.press_ctrl_c()
    seen = listener.result()
    assert all(seen.values())
    assert not (tmp_path / "recordings").exists()
    matched = {int(frame["status"][0][f"{P}/rgb/image"]) for frame in seen["/sync/frames"]}
    assert {found["stamp"] for found in seen["/sync/rgb/image"][3:]} <= matched
    assert seen["/sync/rgb/image/compressed"][0]["shape"] == [720, 1280, 3]
    status = {entry["name"]: entry for entry in seen["/diagnostics"][-1]["status"]}
    assert float(status[f"sync: {P}/lidar"]["rate_hz"]) == pytest.approx(10)
    assert {entry["level"] for entry in status.values()} == {0}


def test_a_frozen_viewer_costs_nothing(start, each_dds, tmp_path):
    rig = write_rig(tmp_path / "rig.yaml", sensor("rgb", LARGE), sensor("lidar"), duration=8)
    viewer = start(*program("subscriber", f"{P}/rgb/image={IMAGE}", f"/sync/rgb/image={IMAGE}"))
    viewer.wait_for("listening")
    run = start(*launch(rig=rig, output=tmp_path / "bag"))
    viewer.wait_for("heard")
    viewer.process.send_signal(signal.SIGSTOP)
    assert run.process.poll() is None
    run.succeeds()
    recorded = Recorded(tmp_path / "bag")
    assert (recorded.sidecar["status"], len(recorded["rgb/image"])) == ("complete", 80)


def test_64_mb_of_shared_memory_is_enough_for_8_mb_messages(each_dds, tmp_path):
    depth = sensor("depth", {"image_size_x": 1920, "image_size_y": 1080})
    rig = write_rig(tmp_path / "rig.yaml", depth, sensor("lidar"))
    result = with_small_disk(Path("/dev/shm"), "64m", launch(rig=rig, output=tmp_path / "bag"))
    assert result.returncode == 0, result.stdout
    assert "Failed to create segment" not in result.stdout
    assert len(Recorded(tmp_path / "bag")["depth/image"]) == 10


def test_the_default_output_is_a_dated_folder(start, tmp_path):
    start(*launch(rig="legacy_bev", duration=0.5, seed=4)).succeeds()
    (folder,) = (tmp_path / "recordings").iterdir()
    assert folder.name.startswith(time.strftime("%Y-"))
    assert Recorded(folder).sidecar["seed"] == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rig": "absent.yaml"}, "There is no rig file absent.yaml"),
        ({"duration": "5s"}, "Bad duration"),
        ({"simulator": "carla", "host": "127.0.0.1", "port": 1}, "CARLA"),
        ({"output": "."}, "never overwritten"),
    ],
)
def test_a_run_that_cannot_start_fails_and_leaves_nothing(start, tmp_path, arguments, message):
    run = start(*launch(**arguments))
    assert run.wait() != 0
    assert message in run.output
    assert not (tmp_path / "recordings").exists()


def test_a_second_launch_does_not_disturb_the_first(start, tmp_path):
    rig = write_rig(tmp_path / "rig.yaml", sensor("rgb"), sensor("lidar"), duration=3600)
    first = start(*launch(rig=rig, output="first"))
    wait_for_data(tmp_path / "first", first.process)
    second = start(*launch(rig=rig, output="second"))
    assert second.wait() != 0
    assert "ROS_DOMAIN_ID" in second.output
    assert not (tmp_path / "second").exists()
    first.press_ctrl_c()
    first.succeeds()
    Recorded(tmp_path / "first").assert_accounted_for()


def test_a_second_launch_is_refused_before_it_has_discovered_the_first(start, tmp_path):
    rig = write_rig(tmp_path / "rig.yaml", sensor("lidar"), duration=3600)
    first = start(*launch(rig=rig, output="first", paused=True))
    first.wait_for("Paused before the first tick")
    os.killpg(first.process.pid, signal.SIGSTOP)  # so it answers no discovery
    second = start(*launch(rig=rig, output="second"))
    assert second.wait() != 0
    assert "Another /bridge is running" in second.output
    assert not (tmp_path / "second").exists()


@pytest.mark.quick
def test_the_program_is_reachable_through_ros2_run(start):
    output = start("ros2", "run", "carla_sync", "carla-sync", "check", "default").succeeds().output
    assert "50,000 rays and 180 degrees a tick" in output
