"""Nothing is lost silently, whatever the drivers do."""

import json
import os
import re
import signal
import time
from collections import Counter

import pytest
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from support.processes import wait_until
from support.recordings import P, Recorded
from support.rigs import sensor, write_rig
from support.ros import launch, program

IMAGE, CLOUD, IMU = (f"sensor_msgs/msg/{name}" for name in ("Image", "PointCloud2", "Imu"))
CAMERA = "/front/image_raw"


def drivers(*each, **common):
    specs = ({"topic": topic, "type": kind} | common | dict(*rest) for topic, kind, *rest in each)
    return program("drivers", *map(json.dumps, specs))


def published(folder, topic):
    path = folder / "published" / topic.replace("/", "_")
    return list(map(int, path.read_text().split())) if path.exists() else []


def await_more(folder, topic, count):
    wanted = len(published(folder, topic)) + count
    wait_until(lambda: len(published(folder, topic)) >= wanted)


def stopped(run, folder):
    run.press_ctrl_c()
    run.wait()
    recorded = Recorded(folder)
    recorded.assert_accounted_for()
    return recorded


def known_count(entry):
    return entry["expected"] - entry.get("estimated", 0)


def call(start, service):
    name = service.rpartition("/")[2].title().replace("_", "")
    return start("ros2", "service", "call", service, f"rosbag2_interfaces/srv/{name}").succeeds()


def test_a_car_with_late_dying_and_restarting_drivers(start, each_dds, tmp_path):
    stock = start("ros2", "bag", "record", "-s", "mcap", "-o", "stock", "-e", "^/(poi|fro|imu|gn)")
    run = start(*launch("record", output="bag", extra="^/can/"))
    early = drivers(
        ("/imu", IMU, {"hz": 100, "count": 200}),
        ("/gnss", "sensor_msgs/msg/NavSatFix", {"jitter_s": 0.04, "count": 60}),
        ("/can/speed", "std_msgs/msg/Float32", {"count": 20, "readers": 1}),
        ("/chatter", "std_msgs/msg/String", {"count": 20, "readers": 0}),
        (CAMERA, IMAGE, {"lost": [n for n in range(60) if n * 7 % 11 < 7], "count": 60}),
        readers=3,
    )
    first = start(*early)
    run.wait_for("Recording into")
    lidar = start(*drivers(("/points", CLOUD), count=20, readers=3))
    first.succeeds()
    lidar.succeeds()
    # The IMU comes back with a QoS that a reliable subscription does not match.
    start(*drivers(("/imu", IMU), hz=100, count=50, best_effort=True)).succeeds()
    stock.press_ctrl_c()
    recorded = stopped(run, tmp_path / "bag")
    stock.wait()

    sidecar = recorded.sidecar
    for topic in ("/imu", "/gnss", "/points", CAMERA, "/can/speed"):
        assert known_count(sidecar["topics"][topic]) == len(published(tmp_path, topic)), topic
    for topic in ("/imu", "/gnss", "/points"):
        assert recorded.stamps(topic) == published(tmp_path, topic)
    with AnyReader([tmp_path / "stock"], default_typestore=get_typestore(Stores.LATEST)) as reader:
        theirs = Counter((c.topic, bytes(data)) for c, _, data in reader.messages())
    ours = Counter((topic, data) for topic, all_data in recorded.raw.items() for data in all_data)
    assert len(theirs) > 300 and not theirs - ours

    assert sidecar["topics"][CAMERA]["written"] == 22
    restart, _ = sidecar["gaps"]["/imu"]
    stamps = recorded.stamps("/imu")
    assert restart == {
        "after_stamp_ns": stamps[199],
        "missing": (stamps[200] - stamps[199]) // 10**7 - 1,
    }
    assert [gap.get("to_the_end") for gap in sidecar["gaps"]["/gnss"]] == [True]
    (death,) = sidecar["gaps"]["/points"]
    assert (death["after_stamp_ns"], death["to_the_end"]) == (recorded.stamps("/points")[-1], True)
    assert sidecar["topics"]["/points"]["left_out"] == {"never_arrived": death["missing"]}
    assert death["missing"] >= 20 and "estimated)" in run.output
    # The LiDAR came last, and still sets every frame of the table.
    sync = sidecar["sync"]
    assert (sync["reference"], sync["optional"]) == ("/points", ["/gnss", "/imu"])
    both = {*recorded.stamps("/points")} & {*recorded.stamps(CAMERA)}
    assert {int(row["reference_stamp_ns"]) for row in recorded.table()} == both
    assert (sync["frames"], sync["incomplete_frames"]) == (len(both), 20 - len(both))
    assert sidecar["skipped_topics"]["/chatter"]["reason"] == "not_selected"
    assert "/chatter (not_selected)" in run.output


def test_large_best_effort_images_are_counted_and_joining_late_loses_none(
    start, each_dds, tmp_path
):
    start(*drivers(("/points", CLOUD), ("/imu", IMU, {"best_effort": True}), readers=0))
    await_more(tmp_path, "/points", 5)
    run = start(*launch("record", output="bag", optional="front", extra="can"))
    # The recorder subscribes once for each QoS, and the reliable publisher reaches both.
    speed = ("/can/speed", "std_msgs/msg/Float32")
    mixed = start(
        *drivers((*speed, {"best_effort": True, "readers": 1}), (*speed, {"readers": 2}), count=20)
    )
    start(*drivers((CAMERA, IMAGE), side=1000, hz=30, count=60, best_effort=True)).succeeds()
    mixed.succeeds()
    entries = stopped(run, tmp_path / "bag").sidecar["topics"]
    assert (known_count(entries[CAMERA]), entries["/can/speed"]["written"]) == (60, 40)
    assert [known_count(entries[t]) - entries[t]["written"] for t in ("/points", "/imu")] == [0, 0]


def test_sequence_numbers_count_what_a_stalled_recorder_drops(start, tmp_path, monkeypatch):
    if os.environ["ROS_DISTRO"] == "humble":
        pytest.skip("Humble's rclpy gives no sequence numbers")
    monkeypatch.setenv("RMW_IMPLEMENTATION", "rmw_fastrtps_cpp")
    arguments = "--ros-args", "-p", "output:=bag"
    run = start(*program("stalled_recorder"), *arguments)
    lidar = start(*drivers(("/points", CLOUD), hz=50, readers=1))
    run.wait_for("stalled")
    await_more(tmp_path, "/points", 150)  # the queue holds 50
    (tmp_path / "go").touch()
    await_more(tmp_path, "/points", 50)
    recorded = stopped(run, tmp_path / "bag")
    lidar.kill()
    stamps, entry = recorded.stamps("/points"), recorded.sidecar["topics"]["/points"]
    assert known_count(entry) == published(tmp_path, "/points").index(stamps[-1]) + 1
    assert known_count(entry) > len(stamps) + 50


def test_sequence_numbers_count_what_a_driver_sent_before_it_was_connected(
    start, tmp_path, monkeypatch
):
    if os.environ["ROS_DISTRO"] == "humble":
        pytest.skip("Humble's rclpy gives no sequence numbers")
    monkeypatch.setenv("RMW_IMPLEMENTATION", "rmw_fastrtps_cpp")
    run = start(*launch("record", output="bag"))
    start(*drivers(("/points", CLOUD)))
    run.wait_for("Recording into")
    os.kill(run.pid_of("recorder"), signal.SIGSTOP)
    start(*drivers(("/imu", IMU), hz=50, readers=0))
    await_more(tmp_path, "/imu", 20)
    os.kill(run.pid_of("recorder"), signal.SIGCONT)
    await_more(tmp_path, "/imu", 400)
    recorded = stopped(run, tmp_path / "bag")
    stamps, sent = recorded.stamps("/imu"), published(tmp_path, "/imu")
    assert sent.index(stamps[0]) >= 20
    assert known_count(recorded.sidecar["topics"]["/imu"]) == sent.index(stamps[-1]) + 1
    assert recorded.sidecar["gaps"]["/imu"][0] == {
        "after_stamp_ns": 0,
        "missing": sent.index(stamps[0]),
    }


def test_optional_offsets_a_custom_topic_and_one_that_never_comes(start, tmp_path):
    run = start(
        *launch(
            "record",
            output="bag",
            topics="/points,front,/drive,/never",
            optional="/rear/image_raw",
            offsets="/points=123456.37",
        )
    )
    listener = start(*program("subscriber", f"/sync/points={CLOUD}"))
    sensors = drivers(
        ("/points", CLOUD, {"clock_offset_s": -123456.37}),
        (CAMERA, IMAGE),
        ("/rear/image_raw", IMAGE, {"hz": 1}),
        ("/drive", "ackermann_msgs/msg/AckermannDriveStamped", {"hz": 1, "clock_offset_s": 37}),
    )
    start(*sensors)
    listener.wait_for("10 of /sync/points")
    run.wait_for("offsets:=/drive=")
    assert float(re.findall(r"offsets:=/drive=(\S+)", run.output)[0]) == pytest.approx(-37, abs=2)
    recorded = stopped(run, tmp_path / "bag")
    sidecar, sync = recorded.sidecar, recorded.sidecar["sync"]
    assert run.process.returncode != 0
    assert (sidecar["status"], sidecar["missing_topics"]) == ("failed", ["/never"])
    assert recorded.stamps("/points")[0] == published(tmp_path, "/points")[0]
    assert sync["optional"] == ["/drive", "/rear/image_raw"]
    assert sync["offsets_ns"] == {"/points": 123456_370_000_000}
    shifted = {stamp_ns + 123456_370_000_000 for stamp_ns in recorded.stamps("/points")}
    rows = [row for row in recorded.table() if row["topic"] == CAMERA]
    assert {int(row["stamp_ns"]) for row in rows} == shifted & {*recorded.stamps(CAMERA)}
    assert len(rows) > 10 and {row["diff_ms"] for row in rows} == {"0.000000"}
    assert recorded["/drive"][0].drive.speed == 0  # decoded by the definition in the bag


def test_an_empty_image_a_pause_and_a_dead_sync_node_do_not_end_the_drive(start, tmp_path):
    jpeg = f"/sync{CAMERA}/compressed"
    listener = start(*program("subscriber", f"{jpeg}=sensor_msgs/msg/CompressedImage"))
    run = start(*launch("record", output="bag"))
    start(*drivers(("/points", CLOUD), (CAMERA, IMAGE, {"empty": list(range(0, 3000, 5))})))
    listener.wait_for(f"10 of {jpeg}")
    os.kill(run.pid_of("sync"), signal.SIGKILL)
    call(start, "/recorder/pause")
    await_more(tmp_path, "/points", 10)
    call(start, "/recorder/resume")
    await_more(tmp_path, "/points", 15)
    recorded = stopped(run, tmp_path / "bag")
    sidecar, stamps = recorded.sidecar, recorded.stamps("/points")
    assert (run.process.returncode, sidecar["status"]) == (0, "complete")
    empty = sum(not len(image.data) for image in recorded[CAMERA])
    assert sidecar["topics"][CAMERA]["malformed"] == empty > 2
    skipped = {ns for ns in published(tmp_path, "/points") if ns < stamps[-1]} - {*stamps}
    assert sidecar["topics"]["/points"]["left_out"] == {"paused": len(skipped)}
    (pause,) = sidecar["pauses"]
    assert not any(pause["after_ns"] < t <= pause["until_ns"] for t in recorded.log_times[CAMERA])
    assert len(skipped) >= 5 and sidecar["gaps"] == {}


@pytest.mark.quick
def test_another_nodes_topic_under_sync_is_stored_and_our_own_copies_are_not(start, tmp_path):
    theirs = "/sync/left/image_raw"
    run = start(*launch("record", output="bag"))
    start(*drivers(("/points", CLOUD), (theirs, IMAGE), count=30)).succeeds()
    recorded = stopped(run, tmp_path / "bag")
    assert recorded.stamps(theirs) == published(tmp_path, theirs)
    listed = {*recorded.sidecar["topics"], *recorded.sidecar["skipped_topics"]}
    assert {t for t in listed if "sync" in t} == {theirs, "/sync/left/camera_info", "/sync/frames"}


def test_a_running_simulation_gives_no_stale_history(start, tmp_path):
    rig = write_rig(tmp_path / "rig.yaml", sensor("lidar"), sensor("rgb"), duration=3000)
    listener = start(*program("subscriber", "/sync/frames=diagnostic_msgs/msg/DiagnosticArray"))
    start(*launch(rig=rig, record=False))
    listener.wait_for("50 of /sync/frames")
    start(*launch("record", output="bag", duration=3, namespace="second")).succeeds()
    recorded = Recorded(tmp_path / "bag")
    first_ns = recorded.stamps("rgb/image")[0]
    for topic in ("rgb/camera_info", "odometry"):
        assert first_ns - recorded.stamps(topic)[0] < 2 * 10**9, topic
    assert recorded.sidecar["use_sim_time"] and len(recorded["/tf_static"]) == 1
    assert f"{P}/rgb/image" in recorded.sidecar["sync"]["streams"]


@pytest.mark.parametrize(
    ("sensor_clock", "given", "on_clock"),
    [
        ("system", {}, False),
        ("system", {"use_sim_time": True}, True),
        ("own", {"use_sim_time": False}, False),
    ],
)
def test_the_time_base(start, tmp_path, sensor_clock, given, on_clock):
    own = {"clock_offset_s": 1000 - time.time()}
    lidar = ("/points", CLOUD, own if sensor_clock == "own" else {})
    start(*drivers(("/clock", "rosgraph_msgs/msg/Clock", own), lidar, readers=0))
    await_more(tmp_path, "/clock", 1)
    start(*launch("record", output="bag", duration=1, **given)).succeeds()
    recorded = Recorded(tmp_path / "bag")
    assert recorded.sidecar["use_sim_time"] is on_clock
    assert {t < 2000 * 10**9 for times in recorded.log_times.values() for t in times} == {on_clock}


def test_a_simulated_run_pauses_between_ticks_and_counts_what_it_skips(start, tmp_path):
    rig = write_rig(tmp_path / "rig.yaml", sensor("lidar"), sensor("rgb"), duration=3000)
    run = start(*launch(rig=rig, output="bag", namespace="car"))
    wait_until(lambda: sum(path.stat().st_size for path in tmp_path.glob("bag/*.mcap")) > 10**5)
    call(start, "/car/recorder/pause")
    assert "paused=True" in call(start, "/car/recorder/is_paused").output
    call(start, "/car/recorder/resume")
    size = (tmp_path / "bag/data_0.mcap").stat().st_size
    wait_until(lambda: (tmp_path / "bag/data_0.mcap").stat().st_size > size + 10**5)
    recorded = stopped(run, tmp_path / "bag")
    sidecar, stamps = recorded.sidecar, recorded.stamps("lidar")
    assert sidecar["status"] == "interrupted"
    assert stamps == recorded.stamps("rgb/image") == recorded.stamps("/sync/frames")
    (pause,) = sidecar["pauses"]
    skipped = set(range(stamps[0], stamps[-1], stamps[1] - stamps[0])) - {*stamps}
    assert all(pause["after_ns"] < stamp_ns <= pause["until_ns"] for stamp_ns in skipped)
    assert sidecar["topics"][f"{P}/lidar"]["left_out"]["paused"] == len(skipped) > 0


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"extra": "(can"}, "give a regular expression"),
        ({"offsets": "/points=5ms"}, "give TOPIC=SECONDS"),
    ],
)
def test_a_bad_argument_is_refused_and_leaves_nothing(start, tmp_path, arguments, said):
    run = start(*launch("record", output="bag", **arguments))
    assert (run.wait() != 0, said in run.output) == (True, True), run.output
    assert not (tmp_path / "bag").exists()


def test_a_rigs_setting_that_is_given_to_the_recorder_alone_is_not_ignored(start, tmp_path):
    rig = write_rig(tmp_path / "rig.yaml", sensor("lidar"))

    def node(name, *settings):
        arguments = [word for setting in settings for word in ("-p", setting)]
        return start("ros2", "run", "carla_sync", f"{name}_node", "--ros-args", *arguments)

    node("bridge", f"rig:={rig}", "simulator:=builtin", "followers:=[sync,recorder]")
    node("sync", "threshold_ms:=50")
    recorder = node("recorder", "output:=bag", "threshold_ms:=50", "split_duration_s:=1")
    assert recorder.wait() != 0
    assert "bridge node decides split_duration_s" in recorder.output
