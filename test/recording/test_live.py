"""Live topics from their discovery to the sidecar, with no ROS."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from carla_sync.dataset.live_selection import ExternalTopics, Selection
from carla_sync.errors import BadInputError
from carla_sync.messages import cdr
from carla_sync.messages.clouds import encode_points
from carla_sync.recording.live import LiveRecording
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.recording.plan import LiveRequest, PlannedTopic, RunPlan, RunReport, StoragePlan
from carla_sync.recording.sidecar import RunSetup, read_sidecar, write_sidecar
from carla_sync.sync.losses import Reported
from support.processes import wait_until
from support.recordings import Recorded
from support.recovered import recover

MS, S = 10**6, 10**9
TYPES = {
    "/points": cdr.POINT_CLOUD,
    "/rear/points": cdr.POINT_CLOUD,
    "/radar/points": cdr.POINT_CLOUD,
    "/front/image": cdr.IMAGE,
    "/front/image/compressed": cdr.COMPRESSED_IMAGE,
    "/front/camera_info": cdr.CAMERA_INFO,
    "/side/image": cdr.IMAGE,
    "/imu": cdr.IMU,
    "/gnss": cdr.NAV_SAT_FIX,
    "/can/gear": "car_msgs/msg/Gear",
    "/can/speed": "std_msgs/msg/Float32",
    "/secret": "absent_msgs/msg/Secret",
}


def has_header(type_name):
    return None if type_name.startswith("absent") else not type_name.startswith("std_msgs")


def message(topic, stamp_ns=S, size=(4, 4, 12, 48)):
    if TYPES[topic] == cdr.POINT_CLOUD:
        return encode_points(stamp_ns, "lidar", np.ones(5, [(axis, "f4") for axis in "xyz"]))
    height, width, step, size_bytes = size
    pixels = np.arange(size_bytes, dtype=np.uint8)
    header = cdr.header(stamp_ns, "camera")
    return cdr.serialise(cdr.make(cdr.IMAGE, header, height, width, "bgr8", 0, step, pixels))


def selected(*names, **request):
    selection, stored = Selection(LiveRequest(**request), has_header), []
    for name in names:
        for topic in selection.add({name: TYPES[name]}):
            stored.append(topic)
            selection.hear(topic, message(topic))
    return selection, stored


def test_only_cameras_and_lidars_are_mandatory_and_every_topic_is_accounted_for():
    names = [name for name in TYPES if name != "/rear/points"]
    selection, stored = selected(*names, optional=["/can/gear"], extra=re.compile("side|secret"))
    selection.check_options()
    plan = selection.plan
    assert (plan.reference, set(plan.others) - set(plan.optional)) == ("/points", {"/front/image"})
    assert plan.optional == ["/can/gear", "/gnss", "/imu", "/radar/points"]
    skipped = {topic: one.reason for topic, one in selection.skipped().items()}
    assert skipped == {
        "/can/speed": "not_selected",
        "/front/image/compressed": "compressed_copy",
        "/secret": "type_not_installed",
    }
    assert sorted([*stored, *skipped]) == sorted(names)


def test_the_reference_waits_for_a_camera_and_passes_to_the_first_lidar():
    names = ["/imu", "/gnss", "/side/image", "/front/image", "/rear/points", "/points"]
    references = [selected(*names[:count])[0].plan.reference for count in range(1, 7)]
    assert references == ["", "", "/side/image", "/side/image", "/rear/points", "/rear/points"]
    selected(*names[:4])[0].check_options()  # a LiDAR may yet come


@pytest.mark.parametrize(
    ("request_", "said"),
    [
        ({}, "one of /points, /rear/points"),
        ({"topics": ["front", "side"]}, "one of /front/image, /side/image"),
        ({"reference": "image"}, "image could mean"),
        ({"reference": "/can/speed"}, "no header stamp"),
        ({"topics": ["/can/speed"]}, "None of the topics"),
        ({"topics": ["/secret"]}, "not installed"),
    ],
)
def test_what_no_later_topic_can_mend_is_refused(request_, said):
    with pytest.raises(BadInputError, match=said):
        selected(*TYPES, **request_)[0].check_options()


def test_our_own_topics_are_known_in_any_namespace():
    nodes = {
        **dict.fromkeys(["/car/sync/frames", "/car/sync/a"], "renamed"),
        "/sync/not_yet_known": "_NODE_NAME_UNKNOWN_",
        "/viewer/image": "viewer",
        "/car/_carla_sync/run_0/tf": "bridge",
    }
    theirs = ["/camera/sync/image", "/sync/left/image", "/car/sync/left", "/viewer/camera"]
    nodes |= dict.fromkeys(theirs, "stereo")
    others = ExternalTopics(lambda t: [SimpleNamespace(node_namespace="/", node_name=nodes[t])])
    assert others.among(nodes) == theirs
    nodes["/sync/a"] = "renamed"
    assert others.among(["/sync/a"]) == []


def record(folder, arrivals, **request):
    """`arrivals` are a topic, a log time and the message."""
    selection = Selection(LiveRequest(**request), has_header)
    plan = RunPlan(
        topics=[], sync=selection.plan, storage=StoragePlan(), about=RunSetup(simulator=None)
    )
    recording = LiveRecording(folder, plan, McapWriter)
    for topic, time_ns, data in arrivals:
        is_new = topic not in recording.log.topics
        for name in selection.add({topic: TYPES[topic]}) if is_new else ():
            recording.add_live_topic(PlannedTopic(name=name, type=TYPES[name]), 0)
        selection.hear(topic, data)
        recording.replan(selection.plan)
        recording.receive(cdr.Message(topic, time_ns, data), cdr.peek_stamp_ns(data))
    return recording


@pytest.mark.parametrize("lidar_from_s", [1000, 1003])
def test_a_lidar_on_its_own_clock_gets_the_same_table_from_recover(tmp_path, lidar_from_s):
    arrivals = [
        (topic, time_ns, message(topic, time_ns + error_ns))
        for time_ns in range(1000 * S, 1006 * S, 100 * MS)
        for topic, first_s, error_ns in [
            ("/points", lidar_from_s, -900 * S),
            ("/front/image", 1000, 7 * MS),
        ]
        if time_ns >= first_s * S
    ]
    recording = record(tmp_path / "bag", arrivals, offsets_ns={"/points": 900 * S})
    wait_until(lambda: len(read_sidecar(tmp_path / "bag").sync.streams) == 1)
    opening = (tmp_path / "bag/metadata.json").read_text()
    recording.finish(RunReport(status="complete"), 6 * S, {"/points": Reported(2)})
    recorded = Recorded(tmp_path / "bag")
    recorded.assert_accounted_for()
    assert [tuple(row.values())[1:] for row in recorded.table()] == [
        (str(ns), "/front/image", str(ns + 900 * S + 7 * MS), "7.000000")
        for ns in range((lidar_from_s - 900) * S, 106 * S, 100 * MS)
    ]
    assert recorded.sidecar["topics"]["/points"] == {
        "type": cdr.POINT_CLOUD,
        "expected": len(recorded.table()) + 2,
        "written": len(recorded.table()),
        "left_out": {"never_arrived": 2},
    }
    killed = shutil.copytree(tmp_path / "bag", tmp_path / "killed")
    (killed / "metadata.json").write_text(opening)
    (killed / "sync_timestamps.csv").write_text("")
    assert recover(killed).exit_code == 0
    assert Recorded(killed).table() == recorded.table()


def test_recover_lists_a_topic_that_came_just_before_the_kill(tmp_path):
    arrivals = [
        (t, n * S, message(t, n * S)) for n in (1, 2, 3) for t in ("/points", "/side/image")
    ]
    sidecar = record(tmp_path, arrivals).finish(RunReport(status="complete"), 2 * S, {})
    del sidecar.topics["/side/image"]
    write_sidecar(tmp_path, sidecar.model_copy(update={"status": "recording"}))
    assert recover(tmp_path).exit_code == 0
    entry = read_sidecar(tmp_path).topics["/side/image"]
    assert (entry.type, entry.total, entry.kept) == (cdr.IMAGE, 3, 3)


def test_recover_counts_what_a_killed_live_recording_had_lost(tmp_path):
    sent = {
        "/points": range(40),  # dies at 4 s of 10
        "/front/image": [n for n in range(100) if n not in (7, 8, 50)],
        "/front/camera_info": range(100),
        "/side/image": [n for n in range(30, 100) if n != 60],  # starts late
    }
    arrivals = [
        (topic, ns, message(topic, ns, (4, 4, 12, 0 if n == 90 else 48)))
        for n, ns in enumerate(range(100 * S, 110 * S, 100 * MS))
        for topic, numbers in sent.items()
        if n in numbers
    ]
    recording = record(tmp_path, arrivals)
    wait_until(lambda: len(read_sidecar(tmp_path).sync.streams) == 2)
    opening = read_sidecar(tmp_path)
    closed = recording.finish(RunReport(status="complete"), 9900 * MS, {})
    write_sidecar(tmp_path, opening)
    for _ in range(2):
        assert recover(tmp_path).exit_code == 0
        recovered = read_sidecar(tmp_path)
        assert {
            t: (e.total, e.kept, e.estimated, e.malformed) for t, e in recovered.topics.items()
        } == {
            "/points": (100, 40, 60, 0),
            "/sync/frames": (100, 40, 60, 0),
            "/front/camera_info": (100, 100, 0, 0),
            "/front/image": (100, 97, 0, 1),
            "/side/image": (70, 69, 1, 1),
        }
        assert (recovered.topics, recovered.gaps) == (closed.topics, closed.gaps)


@pytest.mark.parametrize("split_ns", [None, S])
@pytest.mark.parametrize(
    ("subscribed", "images", "infos", "expected"),
    [
        # Its first images are lost. Those of the first half second may have been on their way.
        (0, range(20, 100), range(100), (94, 100)),
        (0, (), range(100), (100, 100)),  # and here all
        (50, range(50, 100), range(100), (50, 100)),  # a rectifier that starts late lost none
        (0, range(40), range(40), (100, 100)),  # it dies, and each split repeats its last info
    ],
)
def test_recover_counts_a_camera_from_when_it_was_subscribed_to(
    tmp_path, split_ns, subscribed, images, infos, expected
):
    image, info = "/front/image", "/front/camera_info"
    sync = Selection(LiveRequest(), has_header).plan.model_copy(update={"reference": "/points"})
    storage = StoragePlan(split_ns=split_ns)
    plan = RunPlan(topics=[], sync=sync, storage=storage, about=RunSetup(simulator=None))
    recording = LiveRecording(tmp_path, plan, McapWriter)
    for topic in ("/points", info):
        recording.add_live_topic(
            PlannedTopic(name=topic, type=TYPES[topic], latched=topic == info), 0
        )
    for n, ns in enumerate(range(100 * S, 110 * S, 100 * MS)):
        if n == subscribed:
            recording.add_live_topic(PlannedTopic(name=image, type=cdr.IMAGE), 0)
        for topic, numbers in ("/points", range(100)), (info, infos), (image, images):
            if n in numbers:
                recording.receive(cdr.Message(topic, ns, message(topic, ns)), ns)
    wait_until(lambda: image in read_sidecar(tmp_path).topics)
    opening = read_sidecar(tmp_path)
    closed = recording.finish(RunReport(status="complete"), 9900 * MS, {})
    write_sidecar(tmp_path, opening)
    assert recover(tmp_path).exit_code == 0
    recovered = read_sidecar(tmp_path)
    repeats = 9 if split_ns else 0
    assert (recovered.topics[image].total, recovered.topics[info].total - repeats) == expected
    assert (recovered.topics, recovered.gaps) == (closed.topics, closed.gaps)


@pytest.mark.parametrize(
    ("reported", "gaps"),
    [
        (Reported(30, 30, 30), [(0, 30), (103_900 * MS, 60)]),
        (Reported(30, 30), [(103_900 * MS, 60)]),  # the stamps do not show where
    ],
)
def test_a_death_adds_to_what_the_sequence_numbers_count(tmp_path, reported, gaps):
    arrivals = [("/points", t, message("/points", t)) for t in range(100 * S, 104 * S, 100 * MS)]
    report = RunReport(status="complete")
    sidecar = record(tmp_path, arrivals).finish(report, 9950 * MS, {"/points": reported})
    entry = sidecar.topics["/points"]
    assert (entry.total, entry.kept, entry.estimated) == (30 + 40 + 60, 40, 60)
    assert [(gap.after_stamp_ns, gap.missing) for gap in sidecar.gaps["/points"]] == gaps


def test_bad_images_are_stored_and_counted(tmp_path):
    whole, wrong_step = (4, 4, 12, 48), (4, 4, 99, 48)
    sizes = [whole, wrong_step, (0, 0, 0, 0), (4, 4, 12, 0), (4, 4, 12, 40)]
    arrivals = [
        ("/front/image", n * S, message("/front/image", n * S, s)) for n, s in enumerate(sizes, 1)
    ]
    arrivals.append(("/front/image", 6 * S, message("/front/image", 6 * S)[:20]))
    sidecar = record(tmp_path, arrivals).finish(RunReport(status="complete"), 5 * S, {})
    assert (sidecar.topics["/front/image"].kept, sidecar.topics["/front/image"].malformed) == (6, 4)
