"""The reader, on real bags and on every container, whole and damaged."""

import shutil
import sqlite3
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap.writer import CompressionType, Writer

from carla_sync.bags.bag import Bag
from carla_sync.errors import CarlaSyncError
from carla_sync.messages.images import decode_image
from support.data import public_data
from support.foreign_bags import CAMERA, MS, T0, inspected, messages, run, write_bag

SPOT = ("camera/frontleft", "camera/hand_color", "camera/hand_mono", "depth/frontleft")
# By topic, or in all where the publisher gives only that.
COUNTS = {
    "ouster_os1_ros1_profile.mcap": (
        273,
        {"/os1_cloud_node/points": 2, "/os1_cloud_node/imu": 17, "/tf_static": 1, "/rosout": 12},
    ),
    "luminar_pointcloud.bag": (15, {"/luminar_pointcloud": 5, "/base_scan": 5}),
    "spot_raw.bag": (4, {f"/spot/{name}/image": 1 for name in SPOT}),
    "spot_compressed.bag": (4, {f"/spot/{name}/image/compressed": 1 for name in SPOT}),
    "spot_compressedDepth.bag": (1, {}),
    "husky_gps_imu_odom.bag": (989 + 11865 + 3952, {"/fix": 989, "/imu/data": 11865}),
    "turtlesim_bz2.bag": (8647, {"/tf": 2688, "/tf_static": 1, "/rosout": 10}),
    "nav2_turtlebot.mcap": (8197, {"/odom": 2639, "/tf": 5422, "/amcl_pose": 135}),
    "velodyne_vlp32_packets": (5, {"/sensing/lidar/front/velodyne_packets": 5}),
    "rosbag2_v4_empty_db3": (0, {"/rosout": 0, "/parameter_events": 0}),
    "rosbag2_v4_talker_db3": (20, {"/topic": 10, "/rosout": 10}),
    "rosbag2_v4_split_mcap": (6074, {}),
    "rosbag2_v5_mcap": (150, {"a_empty": 100, "b_basictypes": 50}),
    "rosbag2_v8_service_events_mcap": (10, {"/test_topic1": 1, "/test_service1/_service_event": 4}),
    "rosbag2_zstd_file_db3": (775, {"/topic": 383, "/rosout": 392}),
}
CONTAINERS = [
    *(("ros1", compression) for compression in (None, "bz2", "lz4")),
    *(("sqlite3", compression) for compression in (None, "file", "message")),
    *(("mcap", compression) for compression in (None, "file", "message", "storage")),
]
PICTURES = np.random.default_rng(0).integers(0, 256, (60, 100, 100), np.uint8)


def records(storage):
    stamps_ns = T0 + np.arange(len(PICTURES)) * 100 * MS
    built = messages(storage)
    return [(CAMERA, t + MS, built.image(t, p)) for t, p in zip(stamps_ns, PICTURES, strict=True)]


def write_mcap(path, **options):
    with path.open("wb") as file:
        writer = Writer(file, chunk_size=30_000, **options)
        writer.start("ros2")
        channel = writer.register_channel(
            CAMERA, "cdr", writer.register_schema("sensor_msgs/msg/Image", "ros2msg", b"")
        )
        odd = writer.register_channel("/odd", "json", writer.register_schema("x", "?", b"\xff{"))
        writer.add_message(odd, T0, b"{}", T0)
        for _, receive_ns, message in records("mcap"):
            writer.add_message(channel, int(receive_ns), messages().serialise(message), 0)
        writer.finish()
    return path


def read_pictures(path):
    """Also checks that each is the one that its stamp says."""
    with Bag(path) as bag:
        stamps_ns = bag.topics[CAMERA].stamps_ns if CAMERA in bag.topics else []
        for number, stamp_ns in enumerate(stamps_ns):
            pixels = decode_image(bag.read(CAMERA, number)).pixels()
            assert (pixels == PICTURES[(stamp_ns - T0) // (100 * MS)]).all()
        return len(stamps_ns), bag.losses


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def storage_file(path):
    return path if path.is_file() else next(path.glob("drive*"))


@pytest.mark.parametrize("name", COUNTS)
def test_public_bags_give_their_published_counts(name):
    total, by_topic = COUNTS[name]
    report = inspected(public_data(f"bags/{name}"))
    counts = {topic: entry["count"] for topic, entry in report["topics"].items()}
    assert sum(counts.values()) == total
    assert by_topic.items() <= counts.items()
    assert "truncated" not in {finding["code"] for finding in report["findings"]}


@pytest.mark.parametrize(("storage", "compression"), CONTAINERS)
def test_every_container_reads_alike_as_a_folder_or_bare(tmp_path, storage, compression):
    path = write_bag(tmp_path, records(storage), storage, compression)
    before = snapshot(tmp_path)
    assert read_pictures(path) == read_pictures(storage_file(path)) == (60, [])
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("storage", "compression"),
    [c for c in CONTAINERS if c not in (("mcap", "storage"), ("sqlite3", "message"))],
)
def test_a_cut_off_file_gives_what_is_before_the_cut(tmp_path, storage, compression):
    path = write_bag(tmp_path, records(storage), storage, compression, chunk_bytes=30_000)
    file = storage_file(path)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    before = snapshot(tmp_path)
    count, losses = read_pictures(path)
    assert 30 <= count <= 47 and "cut off" in losses[0]
    assert inspected(path)["findings"][0]["code"] == "truncated"
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "options", [{"compression": kind} for kind in CompressionType] + [{"use_chunking": False}]
)
def test_an_mcap_cut_anywhere_keeps_every_whole_message(tmp_path, options):
    whole = write_mcap(tmp_path / "whole.mcap", **options)
    data = whole.read_bytes()
    assert read_pictures(whole) == (60, [])
    for size in np.random.default_rng(1).integers(8, len(data) - 8, 12):
        (tmp_path / "cut.mcap").write_bytes(data[:size])
        count, losses = read_pictures(tmp_path / "cut.mcap")
        # Noise does not compress, so a picture is whole when its last row is in the file.
        present = sum(picture[-1].tobytes() in data[:size] for picture in PICTURES)
        is_plain = options.get("compression", CompressionType.NONE) is CompressionType.NONE
        assert losses and present - (0 if is_plain else 3) <= count <= present


@pytest.mark.parametrize("compression", CompressionType)
def test_a_damaged_chunk_costs_only_its_own_messages(tmp_path, compression):
    path = write_mcap(tmp_path / "a.mcap", compression=compression)
    with path.open("r+b") as file:
        chunk = make_reader(file).get_summary().chunk_indexes[5]
        file.seek(chunk.chunk_start_offset + 5000)
        file.write(b"damage")
    count, (loss,) = read_pictures(path)
    assert count == 57 and "1 damaged chunk" in loss


@pytest.mark.parametrize(("at", "left", "words"), [(0, 59, "60 of 61"), (4, 57, "1 damaged chunk")])
def test_damage_in_a_chunk_with_no_checksum_is_reported(tmp_path, at, left, words):
    """To the opcode or the length of its first record."""
    path = write_mcap(tmp_path / "a.mcap", compression=CompressionType.NONE, enable_crcs=False)
    with path.open("r+b") as file:
        file.seek(make_reader(file).get_summary().chunk_indexes[5].chunk_start_offset + 49 + at)
        file.write(b"\x40")
    count, (loss,) = read_pictures(path)
    assert count == left and words in loss


@pytest.mark.parametrize("storage", ["ros1", "sqlite3", "mcap"])
def test_random_damage_never_gives_a_traceback(tmp_path, storage):
    small = [(topic, t, messages(storage).image(t)) for topic, t, _ in records(storage)]
    file = storage_file(write_bag(tmp_path, small, storage))
    whole, rng = np.fromfile(file, np.uint8), np.random.default_rng(2)
    for attempt in range(25):
        data = whole.copy()
        data[rng.choice(np.flatnonzero((whole != 0) & (whole != 32)), 6)] = rng.integers(0, 256, 6)
        data.tofile(file)
        run("inspect", file, "--json", code=None)
        run("unpack", file, "-o", tmp_path / str(attempt), code=None)


def test_a_killed_sqlite_recorder_keeps_what_is_in_its_log(tmp_path):
    file = storage_file(write_bag(tmp_path, records("sqlite3")[:1], "sqlite3"))
    (file.parent / "metadata.yaml").unlink()
    script = f"""
import os, sqlite3
database = sqlite3.connect({str(file)!r})
database.execute("PRAGMA journal_mode = WAL")
database.execute("INSERT INTO messages SELECT 2, topic_id, timestamp + 1, data FROM messages")
database.commit()
os._exit(0)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    before = snapshot(tmp_path)
    assert read_pictures(file.parent) == (2, [])
    assert snapshot(tmp_path) == before


def test_an_unknown_type_with_no_definition_stops_nothing(tmp_path):
    file = storage_file(write_bag(tmp_path, records("sqlite3"), "sqlite3"))
    with sqlite3.connect(file) as database:
        database.execute("DROP TABLE message_definitions")
        database.execute("INSERT INTO topics VALUES (9, '/can', 'car/msg/Can', 'cdr', '', '')")
        database.execute("INSERT INTO messages VALUES (99, 9, ?, x'00')", (T0,))
    database.close()
    assert "60 frames" in run("unpack", file, "-o", tmp_path / "out")


def test_splits_are_read_in_order_and_an_absent_one_is_reported(tmp_path):
    (folder := tmp_path / "splits").mkdir()
    for number in range(12):
        part = write_bag(tmp_path / str(number), records("mcap")[5 * number :][:5], "mcap", "file")
        storage_file(part).rename(folder / f"drive_{number}.mcap.zstd")
    assert read_pictures(folder) == (60, [])

    copy = shutil.copytree(public_data("bags/rosbag2_v4_split_mcap"), tmp_path / "copy")
    copy.chmod(0o755)
    (copy / "wbag_2.mcap").unlink()
    (finding,) = inspected(copy)["findings"]
    assert finding["code"] == "truncated" and "wbag_2.mcap" in finding["message"]


def test_too_little_scratch_space_is_said_first(tmp_path, monkeypatch):
    path = write_bag(tmp_path, records("mcap"), "mcap", "file")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(CarlaSyncError, match="set TMPDIR"):
        Bag(path)


@pytest.mark.parametrize("command", [["inspect"], ["unpack", "-o", "out"]])
def test_what_is_not_a_bag_is_bad_input(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert "holds no .mcap" in run(*command, tmp_path, code=2)
    assert "does not exist" in run(*command, "absent.bag", code=2)
    (tmp_path / "notes.mcap").write_text("notes")
    assert "is not a bag" in run(*command, "notes.mcap", code=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("storage", ["ros1", "sqlite3", "mcap"])
def test_each_message_has_its_own_frame_and_any_type_can_be_read(tmp_path, storage):
    built, frames = messages(storage), ["b", "/a", "b", "a"]
    stored = [(CAMERA, T0 + n, built.image(T0 + n, frame=f)) for n, f in enumerate(frames)]
    stored.append(("/words", T0 + 9, built.make("std_msgs/String", "hello")))
    with Bag(write_bag(tmp_path, stored, storage)) as bag:
        camera = bag.topics[CAMERA]
        assert [camera.frame_ids[n] for n in camera.frame_numbers] == list("baba")
        assert bag.read("/words", 0).message().data == "hello"
