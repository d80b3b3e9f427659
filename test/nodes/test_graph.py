"""The nodes are ordinary ROS nodes: what the graph shows is what happens."""

import json
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest

from carla_sync.messages import cdr
from carla_sync.rig.loading import load_rig
from support.processes import wait_until
from support.recordings import P, Recorded, image
from support.rigs import sensor, write_rig
from support.ros import PROGRAMS, launch, node, program
from support.worlds import record

IMAGE, CLOUD = "sensor_msgs/msg/Image", "sensor_msgs/msg/PointCloud2"
STATUS, CLOCK = "diagnostic_msgs/msg/DiagnosticArray", "rosgraph_msgs/msg/Clock"
CAMERA = f"{P}/rgb/image"


def small_rig(folder, duration):
    return write_rig(folder / "rig.yaml", sensor("rgb"), sensor("lidar"), duration=duration)


def test_a_stock_recorder_that_joins_in_mid_run_gets_no_old_data(start, each_dds, tmp_path):
    listener = start(*program("subscriber", f"/sync/frames={STATUS}"))
    run = start(*launch(rig=small_rig(tmp_path, 3600), output="bag", speed=1))
    listener.wait_for("20 of /sync/frames")
    stock = start("ros2", "bag", "record", "-s", "mcap", "-o", "stock", f"{P}/lidar")
    stock.wait_for("Subscribed to topic")
    endpoints = start(*program("endpoints", CAMERA, f"{P}/lidar")).result()
    tens = listener.output.count("of /sync/frames")
    listener.wait_for(f"{10 * tens + 20} of /sync/frames")
    stock.press_ctrl_c()
    stock.wait()
    run.press_ctrl_c()
    run.succeeds()
    for found in endpoints.values():
        assert found["publishers"] == {"bridge": ["RELIABLE", "VOLATILE"]}
        assert {"sync", "recorder"} <= found["subscribers"].keys()
    (tmp_path / "stock/metadata.json").write_text("{}")
    theirs, ours = Recorded(tmp_path / "stock").stamps("lidar"), Recorded(tmp_path / "bag")
    first = ours.stamps("lidar").index(theirs[0])
    assert first >= 20 and len(theirs) > 5
    assert theirs == ours.stamps("lidar")[first : first + len(theirs)]


def remapped(rig, **arguments):
    given = {"simulator": "builtin", "rig": rig, "output": "bag", "speed": "max"} | arguments
    return [
        "ros2",
        "launch",
        PROGRAMS / "remapped.launch.py",
        *(f"{k}:={v}" for k, v in given.items()),
    ]


def test_the_bag_holds_what_a_filter_made_of_every_image(start, each_dds, tmp_path):
    rig = small_rig(tmp_path, 2)
    run = start(*remapped(rig))
    run.wait_for(f"Waiting for a {IMAGE} publisher on {CAMERA}")
    start(*program("inverter", "/unfiltered", CAMERA, 1000))
    run.succeeds()
    recorded, direct = Recorded(tmp_path / "bag"), record(tmp_path / "direct", load_rig(rig))
    assert recorded.sidecar["status"] == "complete"
    assert recorded.stamps(CAMERA) == direct.stamps(CAMERA)
    for filtered, original in zip(recorded[CAMERA], direct[CAMERA], strict=True):
        assert np.array_equal(image(filtered), 255 - image(original))


def test_a_filter_that_drops_an_image_is_named(start, tmp_path):
    start(*program("inverter", "/unfiltered", CAMERA, 3))
    run = start(*remapped(small_rig(tmp_path, 2), wait_timeout_s=6))
    assert run.wait() != 0
    awaited = f"node to receive message 4 of {CAMERA}, which a filter must pass on from /unfiltered"
    assert re.search(f"Waiting for the (sync|recorder) {awaited}", run.output)
    recorded = Recorded(tmp_path / "bag")
    recorded.assert_accounted_for()
    assert (recorded.sidecar["status"], len(recorded[CAMERA])) == ("failed", 3)
    assert awaited in recorded.sidecar["reason"]


def test_a_filter_that_changes_a_stamp_is_named(start, tmp_path):
    start(*program("inverter", "/unfiltered", CAMERA, 1000, "--restamp"))
    run = start(*remapped(small_rig(tmp_path, 2)))
    assert run.wait() != 0
    said = f"Your filter node that publishes {CAMERA} changed a stamp from 1100000000 to 0 ns"
    assert said in Recorded(tmp_path / "bag").sidecar["reason"]


def test_the_bridge_runs_alone_and_no_faster_than_real_time(start, each_dds, tmp_path):
    rig = write_rig(tmp_path / "rig.yaml", sensor("lidar"), duration=3)
    bridge = start(*node("bridge", rig=rig, simulator="builtin"))
    bridge.wait_for("No sync node or recorder is running")
    began_s = time.monotonic()
    bridge.succeeds()
    assert time.monotonic() - began_s > 2.5

    listener = start(*program("subscriber", f"{P}/lidar={CLOUD}"))
    start(*node("bridge", rig=rig, simulator="builtin", duration=3600))
    listener.wait_for(f"10 of {P}/lidar")


def test_nodes_that_are_started_by_hand_record_a_whole_run_beside_a_localiser(start, tmp_path):
    rig = small_rig(tmp_path, 1)
    odometry = "{transforms: [{header: {frame_id: odom}, child_frame_id: ego_vehicle}]}"
    localiser = "-r", 20, "/tf", "tf2_msgs/msg/TFMessage", odometry
    start("ros2", "topic", "pub", "--qos-durability", "volatile", *localiser)
    followers = start(*node("sync")), start(*node("recorder", output="bag"))
    for one in followers:
        one.wait_for("Waiting for an image or a point cloud")
    start(*node("bridge", rig=rig, simulator="builtin")).succeeds()
    for one in followers:
        one.succeeds()
    assert Recorded(tmp_path / "bag").raw == record(tmp_path / "direct", load_rig(rig)).raw


def test_a_nodes_output_is_recorded_beside_the_truth(start, each_dds, tmp_path):
    rig = small_rig(tmp_path, 1)
    start(*program("answerer", CAMERA, "/detections"))
    arguments = {"extra": "^/detections", "wait_for": "/detections", "storage": "sqlite3"}
    start(*launch(rig=rig, output="bag", speed="max", **arguments)).succeeds()
    assert [path.suffix for path in (tmp_path / "bag").glob("data_*")] == [".db3"]
    recorded = Recorded(tmp_path / "bag", cdr.typestore())
    direct = record(tmp_path / "direct", load_rig(rig))
    recorded.assert_accounted_for()
    assert recorded.stamps("/detections") == direct.stamps(CAMERA)
    assert {topic: recorded.raw[topic] for topic in direct.raw} == direct.raw
    # A player gives each answer after the image that it answers.
    assert all(np.greater_equal(recorded.log_times["/detections"], direct.stamps(CAMERA)))


@pytest.mark.parametrize("bag_has_frames", [True, False])
def test_the_sync_node_aligns_a_played_bag_from_its_first_frame(
    start, each_dds, tmp_path, bag_has_frames
):
    sensors = sensor("rgb", rate_hz=12), sensor("lidar"), sensor("imu")
    bag = record(tmp_path / "bag", load_rig(write_rig(tmp_path / "rig.yaml", *sensors, duration=5)))
    wanted = f"/sync/frames={STATUS}", f"/sync/lidar={CLOUD}", f"/sync/rgb/image={IMAGE}"
    listener, sync = start(*program("subscriber", *wanted)), start(*node("sync"))
    listener.wait_for("listening")
    remap = [] if bag_has_frames else ["--remap", "/sync/frames:=/recorded_frames"]
    player = start(
        "ros2", "bag", "play", "bag", "--start-paused", "--wait-for-all-acked", 5000, *remap
    )
    listener.wait_for("found every publisher")
    time.sleep(1)
    resume = "/rosbag2_player/resume", "rosbag2_interfaces/srv/Resume"
    start("ros2", "service", "call", *resume).succeeds()
    player.succeeds()
    listener.wait_for("50 of /sync/rgb/image")
    listener.press_ctrl_c()
    seen = {topic: [one["stamp"] for one in found] for topic, found in listener.result().items()}
    assert seen["/sync/frames"] == seen["/sync/lidar"] == bag.stamps("lidar")
    assert seen["/sync/rgb/image"] == [
        int(r["stamp_ns"]) for r in bag.table() if r["topic"] == CAMERA
    ]
    assert ("so this node does not" in sync.output) == bag_has_frames


def test_the_manuals_play_recipe_gives_a_sensor_data_subscriber_every_image(
    start, each_dds, tmp_path
):
    is_cyclone = "cyclone" in os.environ["RMW_IMPLEMENTATION"]
    if is_cyclone and int(Path("/proc/sys/net/core/rmem_max").read_text()) < 4 << 20:
        pytest.skip("the recipe for Cyclone needs net.core.rmem_max of at least 4 MB")
    manual = (Path(__file__).parents[2] / "docs/reference/topics.md").read_text()
    variable = "CYCLONEDDS_URI" if is_cyclone else "FASTRTPS_DEFAULT_PROFILES_FILE"
    export, play = re.search(rf"^(export {variable}=.*)\n(ros2 bag play .*)", manual, re.M).groups()
    large = sensor("rgb", {"image_size_x": 1280, "image_size_y": 720})
    rig = write_rig(tmp_path / "rig.yaml", large, sensor("lidar"), duration=1)
    bag = record(tmp_path / "run1", load_rig(rig))
    # On Cyclone the subscriber needs the settings too.
    prefix = f"{export}; " if is_cyclone else ""
    subscriber = " ".join(map(str, program("subscriber", "--sensor-data", f"{CAMERA}={IMAGE}")))
    listener = start("bash", "-c", f"{prefix}exec {subscriber}")
    listener.wait_for("listening")
    # The slow rate is for a test machine that is busy with other work.
    start("bash", "-c", f"{export}; exec {play} --rate 0.25").succeeds()
    listener.press_ctrl_c()
    assert [one["stamp"] for one in listener.result()[CAMERA]] == bag.stamps(CAMERA)


def test_a_node_that_starts_during_a_pause_gets_the_time(start, tmp_path):
    start(*launch(rig=small_rig(tmp_path, 1), output="bag", paused=True)).wait_for("Paused before")
    listener = start(*program("subscriber", f"/clock={CLOCK}"))
    listener.wait_for("heard /clock")
    listener.press_ctrl_c()
    assert {one["stamp"] for one in listener.result()["/clock"]} == {10**9}


def test_the_bridge_leaves_the_clock_to_a_server_that_publishes_it(start, each_dds, tmp_path):
    server = start(*program("plain_dds", f"/clock={CLOCK}"))
    server.wait_for("advertised")
    run = start(*program("bridge_as_carla", *node("bridge", rig=small_rig(tmp_path, 3600))[4:]))
    run.wait_for("Another node publishes /clock, so this node does not")
    listener = start(*program("subscriber", f"/clock={CLOCK}", f"{P}/lidar={CLOUD}"))
    listener.wait_for(f"10 of {P}/lidar")
    assert "heard /clock" not in listener.output
    server.kill()
    listener.wait_for("heard /clock")


def test_an_invalid_topic_name_in_the_domain_is_skipped(start, each_dds, tmp_path):
    invalid = "/carla//actor107/image"
    start(*program("plain_dds", f"{invalid}={IMAGE}")).wait_for("advertised")
    others = start(*node("monitor")), start(*node("viewer"))
    start(*program("drivers", json.dumps({"topic": "/points", "type": CLOUD, "readers": 0})))
    run = start(*launch("record", output="bag"))
    for one in (run, *others):
        one.wait_for(f"{invalid} is skipped")
    wait_until(lambda: "Recording into" in run.output)
    run.press_ctrl_c()
    assert "role_name is not hero" in run.succeeds().output
    assert [one.process.poll() for one in others] == [None, None]
    sidecar = Recorded(tmp_path / "bag").sidecar
    assert sidecar["status"] == "complete"
    assert sidecar["skipped_topics"][invalid] == {"type": IMAGE, "reason": "invalid_name"}
