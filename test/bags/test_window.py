"""A time window of a long bag, and several files as one drive."""

import shutil

import numpy as np
import pytest

from carla_sync.bags import sqlite_file
from carla_sync.bags.bag import Bag
from carla_sync.bags.mcap_file import McapFile
from carla_sync.bags.window import Window
from carla_sync.messages import cdr
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.recording.rosbag2_metadata import channel_for
from support.foreign_bags import (
    CAMERA,
    LIDAR,
    MS,
    T0,
    S,
    Unpacked,
    drive,
    inspected,
    messages,
    run,
    steady,
    write_bag,
)

WINDOW = Window(150 * S, 151 * S)


def long_bag(folder, storage, streams=None):
    """A LiDAR that starts 40 s late, and a mount and a lens that change once."""
    built = messages(storage)
    streams = streams or {CAMERA: steady(10, 300), LIDAR: steady(5, 260, phase_ms=40_000)}
    stored = drive(streams, storage)
    for at_ns in (T0, T0 + 77 * S):
        stored.append(("/tf_static", at_ns, built.tf(at_ns, "lidar", "camera", (0, 0, at_ns - T0))))
        stored.append(("/camera/camera_info", at_ns, built.camera_info(at_ns, np.eye(3), [0] * 5)))
    stored.sort(key=lambda record: record[1])
    if storage != "mcap":
        return write_bag(folder, stored, storage, "lz4" if storage == "ros1" else None, 3000)
    types = {topic: message.__msgtype__ for topic, _, message in stored}
    writer = McapWriter(folder / "a.mcap", [channel_for(*entry) for entry in types.items()], True)
    for topic, at_ns, message in stored:
        writer.write(topic, int(at_ns), built.serialise(message))
    writer.close()
    return folder / "a.mcap"


@pytest.mark.parametrize("storage", ["mcap", "ros1", "sqlite3"])
def test_a_window_reads_what_it_needs_and_counts_the_rest(tmp_path, monkeypatch, storage):
    monkeypatch.setattr(sqlite_file, "_ROWS_PER_BLOCK", 32)
    with Bag(long_bag(tmp_path, storage), window=WINDOW) as bag:
        assert bag.losses == []
        assert {name: len(topic) + topic.unread for name, topic in bag.topics.items()} == {
            CAMERA: 3000,
            LIDAR: 1300,
            "/tf_static": 2,
            "/camera/camera_info": 2,
        }
        assert len(bag.topics["/tf_static"]) == len(bag.topics["/camera/camera_info"]) == 2
        assert len(bag.topics[CAMERA]) < 3000 / 4
        assert bag.topics[LIDAR].stamps_ns[0] == T0 + 40 * S
        for first_s in (0, 40):  # either may be the reference
            around = T0 + (first_s + 148) * S + np.arange(25) * 200 * MS
            for topic in (CAMERA, LIDAR):
                numbers = np.flatnonzero(np.isin(bag.topics[topic].stamps_ns, around))
                stamps_ns = [cdr.stamp_ns_of(bag.read(topic, n).message().header) for n in numbers]
                assert stamps_ns == around.tolist()


def test_unpack_gives_the_same_window_as_from_a_whole_scan(tmp_path, monkeypatch):
    path, window = long_bag(tmp_path, "mcap"), ("--start", 150, "--end", 151)
    quick = Unpacked(path, tmp_path / "quick", *window)
    monkeypatch.setattr(McapFile, "index", lambda _: None)
    whole = Unpacked(path, tmp_path / "whole", *window)
    assert quick.pairs() == [(t, t) for t in range(T0 + 190 * S, T0 + 191 * S, 200 * MS)]
    assert quick.rows == whole.rows
    assert quick.streams[LIDAR] == whole.streams[LIDAR]
    assert quick.streams[CAMERA]["messages"] == 3000
    assert quick.summary | {"streams": None} == whole.summary | {"streams": None}


def test_a_bag_whose_index_cannot_place_a_window_is_read_whole(tmp_path):
    stamps_ns, receive_ns = steady(10, 300)
    late_stamps = {CAMERA: (np.where(stamps_ns < T0 + 60 * S, 0, stamps_ns), receive_ns)}
    path = long_bag(tmp_path, "ros1", late_stamps)
    with Bag(path, window=WINDOW) as bag:
        assert len(bag.topics[CAMERA]) == 3000
    once = drive({CAMERA: steady(10, 200)}, "ros1")
    restarted = write_bag(tmp_path / "restarted", once + once, "ros1", chunk_bytes=3000)
    with Bag(restarted, window=WINDOW) as bag:
        assert len(bag.topics[CAMERA]) == 4000
    path.write_bytes(path.read_bytes()[:-20])
    with Bag(path, window=WINDOW) as bag:
        assert len(bag.topics[CAMERA]) == 3000 and "cut off" in bag.losses[0]


def folder_of(tmp_path, files):
    (folder := tmp_path / "bags").mkdir()
    for name, stored in files.items():
        write_bag(tmp_path / name, stored, "ros1").rename(folder / name)
    return folder


STREAMS = {CAMERA: steady(10, 6, phase_ms=3), LIDAR: steady(10, 6), "/imu": steady(50, 6)}


def between(start_s, end_s, *topics):
    stored = drive({topic: STREAMS[topic] for topic in topics or STREAMS}, "ros1")
    return [record for record in stored if start_s * S <= record[1] - T0 < end_s * S]


@pytest.mark.parametrize(
    "files",
    [
        {"run_9.bag": (0, 2), "run_10.bag": (2, 4), "run_11.bag": (4, 7)},
        {"west.bag": (0, 2), "north.bag": (2, 4), "east.bag": (4, 7)},
        {"camera.bag": (0, 7, CAMERA, "/imu"), "lidar.bag": (0, 7, LIDAR, "/imu")},
        {"first.bag": (0, 4), "second.bag": (2, 7)},
        {"a.bag": (0, 7), "a (copy).bag": (0, 7)},
    ],
    ids=["splits", "named out of order", "two recorders", "overlapping", "a copy"],
)
def test_a_folder_of_bags_is_one_drive(tmp_path, files):
    folder = folder_of(tmp_path, {name: between(*part) for name, part in files.items()})
    unpacked = Unpacked(folder, tmp_path / "out", "--topic", CAMERA, "--topic", LIDAR)
    assert unpacked.pairs() == [(t, t + 3 * MS) for t in STREAMS[LIDAR][0]]
    report = inspected(folder)
    assert {t: entry["count"] for t, entry in report["topics"].items()} == {
        CAMERA: 60,
        LIDAR: 60,
        "/imu": 300,
    }
    assert [f["code"] for f in report["findings"] if f["severity"] == "error"] == []


def test_two_drives_at_the_same_time_are_refused(tmp_path):
    other = drive({LIDAR: steady(10, 6, phase_ms=40)}, "ros1")
    folder = folder_of(tmp_path, {"town1.bag": between(0, 7), "town2.bag": other})
    said = run("unpack", folder, "-o", tmp_path / "out", code=2)
    assert f"town1.bag and town2.bag hold different messages of {LIDAR}" in said


def test_a_split_that_is_absent_or_unlisted_is_named(tmp_path):
    folder = folder_of(tmp_path, {"run_0.bag": between(0, 2), "run_2.bag": between(4, 7)})
    with Bag(folder) as bag:
        assert bag.losses == ["run_1.bag is one of this bag's numbered files, but absent"]
    listed = write_bag(tmp_path, drive(STREAMS))
    (listed / "drive.mcap").rename(listed / "drive_0.mcap")
    text = (listed / "metadata.yaml").read_text()
    (listed / "metadata.yaml").write_text(text.replace("drive.mcap", "drive_0.mcap"))
    shutil.copy(listed / "drive_0.mcap", listed / "drive_1.mcap")
    with Bag(listed) as bag:
        assert bag.losses == ["drive_1.mcap is not listed in metadata.yaml, and was not read"]
