import zlib

import numpy as np
import pytest

from support.processes import command
from support.recordings import P, Recorded
from support.rigs import sensor, write_rig
from support.ros import launch, program

CAMERA = f"{P}/rgb/image"


@pytest.fixture
def rig(tmp_path):
    return write_rig(tmp_path / "rig.yaml", sensor("rgb"), sensor("lidar"), duration=0.8)


def assert_saw(node, images):
    node.press_ctrl_c()
    assert node.result() == [
        {
            "stamp": image.header.stamp.sec * 10**9 + image.header.stamp.nanosec,
            "located": True,
            "crc": zlib.crc32(image.data),
        }
        for image in images
    ]


def test_a_slow_node_that_starts_late_gets_every_frame_live_and_in_replay(
    start, each_dds, rig, tmp_path
):
    slow = program("answerer", CAMERA, "/done", "--delay", 0.5)
    run = start(*launch(rig=rig, output="bag", wait_for="/done"))
    run.wait_for("Running")
    node = start(*slow)
    run.succeeds()
    images = Recorded(tmp_path / "bag")[CAMERA]
    assert len(images) == 8
    assert_saw(node, images)

    node = start(*slow)
    start(*launch("replay", bag="bag", wait_for="/done")).succeeds()
    assert_saw(node, images)


@pytest.mark.quick
def test_a_frame_is_what_each_node_takes_even_through_another_node(start, tmp_path):
    """Neither camera has the LiDAR's rate, so aligned frames come late, and two at a time."""
    cameras = sensor("rgb", rate_hz=12), sensor("rgb", id="slow", rate_hz=5, optional=True)
    rig = write_rig(tmp_path / "rig.yaml", *cameras, sensor("lidar"))
    first = start(*program("answerer", f"{P}/slow/image", "/boxes"))
    second = start(
        *program("answerer", "/boxes", "/plan", "--second-stage", "--headerless", "--delay", 0.3)
    )
    aligned = start(*program("answerer", "/sync/rgb/image", "/done", "--delay", 0.2, "--queue", 2))
    start(*launch(rig=rig, output="bag", wait_for="/plan,done", speed="max")).succeeds()
    recorded = Recorded(tmp_path / "bag")
    assert_saw(first, recorded["slow/image"])
    matched = [int(row["stamp_ns"]) for row in recorded.table() if row["topic"] == CAMERA]
    assert len(matched) == 10
    for node, stamps in (second, recorded.stamps("slow/image")), (aligned, matched):
        node.press_ctrl_c()
        assert [found["stamp"] for found in node.result()] == stamps


def test_a_node_that_stops_answering_fails_the_run_by_name(start, rig, tmp_path):
    start(*program("answerer", CAMERA, "/done", "--stuck-after", 3))
    run = start(*launch(rig=rig, output="bag", wait_for="/done", wait_timeout_s=6))
    assert run.wait() != 0
    recorded = Recorded(tmp_path / "bag")
    recorded.assert_accounted_for()
    assert (recorded.sidecar["status"], len(recorded[CAMERA])) == ("failed", 4)
    assert (
        "/done to answer the frame at 1.400000000 s (its last message is stamped 1.300000000 s)"
        in recorded.sidecar["reason"]
    )


def test_a_node_on_another_rigs_topic_is_told_both_names(start, rig, tmp_path):
    start(*program("answerer", f"{P}/front/image", "/done"))
    run = start(*launch(rig=rig, output="bag", wait_for="/done", wait_timeout_s=6))
    assert run.wait() != 0
    assert f"subscribes to {P}/front/image, and the run has images or clouds on {P}/" in run.output


def test_a_topic_that_nobody_publishes_leaves_nothing(start, rig, tmp_path):
    run = start(*launch(rig=rig, output="bag", wait_for="/typo", wait_timeout_s=0.5))
    assert run.wait() != 0
    assert "a publisher of /typo" in run.output
    assert not (tmp_path / "bag").exists()


@pytest.mark.parametrize(
    ("topic", "kind", "key"),
    [
        ("ackermann_cmd", "ackermann", "speed_m_s"),
        ("twist", "twist", "speed_m_s"),
        ("vehicle_control_cmd", "pedals", "throttle"),
    ],
)
def test_a_command_acts_on_the_next_tick_and_left_is_left(start, rig, tmp_path, topic, kind, key):
    if kind == "pedals":
        pytest.importorskip("carla_msgs")
    start(*program("driver", topic))
    start(*launch(rig=rig, output="bag", control="ros", wait_for=f"{P}/{topic}")).succeeds()
    recorded = Recorded(tmp_path / "bag")
    acted = [message.status[0] for message in recorded["drive_command"]]
    # Images are on ticks 2, 4, ..., so the first command acts on ticks 3 and 4.
    assert [status.name for status in acted] == ["no_command"] * 2 + [kind] * 14
    levels = [float(v.value) for status in acted[2:] for v in status.values if v.key == key]
    assert levels == [n / 16 for n in range(1, 8) for _ in range(2)]
    assert recorded["odometry"][-1].twist.twist.angular.z > 0.01


def test_a_car_that_is_steered_off_its_lane_has_its_events_recorded(start, tmp_path):
    sensors = sensor("lidar"), sensor("collision"), sensor("lane_invasion")
    rig, topic = write_rig(tmp_path / "rig.yaml", *sensors, duration=6), f"{P}/ackermann_cmd"
    swerve = "ackermann_msgs/msg/AckermannDrive", "{speed: 10.0, steering_angle: -0.15}"
    start("ros2", "topic", "pub", "--rate", 30, topic, *swerve)
    start(*launch(rig=rig, output="bag", control="ros", wait_for=topic, speed="max")).succeeds()
    recorded = Recorded(tmp_path / "bag")
    recorded.assert_accounted_for()
    for event in ("lane_invasion", "collision"):
        assert recorded.sidecar["measured"][event]["events"] == len(recorded[event]) > 0


def test_replay_does_not_take_recorded_answers_for_the_nodes(start, rig, tmp_path):
    node = start(*program("answerer", CAMERA, "/done"))
    start(*launch(rig=rig, output="bag", wait_for="/done", extra="/done")).succeeds()
    recorded = Recorded(tmp_path / "bag")
    assert_saw(node, recorded[CAMERA])
    assert recorded["/done"]

    node = start(*program("answerer", CAMERA, "/done", "--delay", 0.5))
    run = start(*launch("replay", bag="bag", wait_for="/done", rate="max"))
    run.wait_for("/done is not played")
    run.succeeds()
    assert_saw(node, recorded[CAMERA])


def test_replay_without_wait_for_gives_a_reliable_subscriber_every_large_image(
    start, each_dds, tmp_path
):
    large = sensor("rgb", {"image_size_x": 1280, "image_size_y": 720})
    rig = write_rig(tmp_path / "rig.yaml", large, sensor("lidar"))
    listener = start(*program("subscriber", f"{CAMERA}=sensor_msgs/msg/Image"))
    start(*command("collect", rig, "--simulator", "builtin", "-o", "bag")).succeeds()
    listener.wait_for("listening")
    start(*launch("replay", bag="bag", rviz="false", rate="max", delay_s=12)).succeeds()
    listener.press_ctrl_c()
    stamps = [found["stamp"] for found in listener.result()[CAMERA]]
    assert stamps == Recorded(tmp_path / "bag").stamps(CAMERA)


def test_flawed_clocks_events_and_the_map_are_recorded_and_replayed(start, tmp_path):
    clock = {"offset_ms": -400, "jitter_ms": 2, "drift_ppm": 50}
    sensors = sensor("rgb", clock=clock), sensor("lidar", clock=clock | {"offset_ms": -390})
    rig = write_rig(tmp_path / "rig.yaml", *sensors, sensor("collision"), sensor("lane_invasion"))
    node = start(*program("answerer", CAMERA, "/done"))
    start(*launch(rig=rig, output="bag", wait_for="/done", speed="max")).succeeds()
    start(*command("collect", rig, "--simulator", "builtin", "-o", "direct")).succeeds()
    recorded, direct = Recorded(tmp_path / "bag"), Recorded(tmp_path / "direct")
    assert (recorded.raw, recorded.log_times) == (direct.raw, direct.log_times)
    differences = {"storage": "mcap", "wall_time_sec": recorded.sidecar["wall_time_sec"]}
    assert recorded.sidecar == direct.sidecar | differences
    assert recorded.sidecar["sync"]["frames"] == 10
    assert "<OpenDRIVE" in recorded["/carla/map"][0].data
    node.press_ctrl_c()
    assert [found["stamp"] for found in node.result()] == recorded.stamps(CAMERA)

    # Jitter logs some images after their cloud, which a node cannot answer without them.
    assert any(np.greater(recorded.log_times[CAMERA], recorded.log_times[f"{P}/lidar"]))
    node = start(
        *program("answerer", CAMERA, "/pair", "--with-cloud", f"{P}/lidar", "--headerless")
    )
    start(*launch("replay", bag="bag", wait_for="/pair", rate="max")).succeeds()
    node.press_ctrl_c()
    assert [found["stamp"] for found in node.result()] == recorded.stamps(CAMERA)
