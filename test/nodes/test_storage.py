"""The recorder's storages, and bags between our code and real ROS 2."""

import json
import os
import random
import re
import resource
import shutil
import signal
import time
from contextlib import suppress

import numpy as np
import pytest
from mcap.reader import make_reader
from mcap.records import Chunk, DataEnd, Footer
from mcap.stream_reader import StreamReader
from rosbags.rosbag2 import Reader

from carla_sync.bags.bag import Bag
from carla_sync.errors import CarlaSyncError
from carla_sync.messages import cdr
from carla_sync.messages.cdr import Message
from carla_sync.recording.plan import StoragePlan
from carla_sync.recording.rosbag2_metadata import channel_for
from carla_sync.recording.sidecar import find_sidecar
from carla_sync.recording.split_bag import SplitBag
from support.foreign_bags import CAMERA, T0, S, messages, run, write_bag
from support.processes import in_a_child, with_small_disk
from support.recordings import Recorded
from support.recovered import assert_changed_bytes_are_reported, recover
from support.ros import program
from support.storages import (
    STORAGE_NAMES,
    by_topic,
    short_run,
    start_recording,
    storage_named,
    store_short_run,
    stored_in,
)

each_storage = pytest.mark.parametrize("storage", STORAGE_NAMES)
each_compression = pytest.mark.parametrize("compression", ["zstd", "none"])


def text(size):
    return cdr.serialise(cdr.make(cdr.STRING, random.Random(size).randbytes(size // 2).hex()))


def text_bag(folder, storage, compression="none"):
    folder.mkdir(exist_ok=True)
    plan, channels = StoragePlan(compression=compression), [channel_for("/text", cdr.STRING)]
    return SplitBag(folder, channels, plan, storage_named(storage))


def kill_this_process():
    os.kill(os.getpid(), signal.SIGKILL)


@each_storage
def test_a_run_is_stored_whole_and_the_sidecar_says_how(tmp_path, caplog, storage):
    folder = tmp_path / "bag"
    assert store_short_run(folder, storage).status == "complete"
    assert stored_in(folder) == by_topic(short_run()[1])
    data_file = folder / ("data_0.db3" if storage == "sqlite3" else "data_0.mcap")
    others = {"metadata.json", "metadata.yaml", "sync_timestamps.csv"}
    assert {path.name for path in folder.iterdir()} == {data_file.name, *others}
    sidecar = find_sidecar(data_file)
    assert sidecar.storage == storage
    assert sidecar.compression == ("none" if storage == "sqlite3" else "zstd")
    assert ("cannot compress" in caplog.text) == (storage == "sqlite3")
    with Bag(folder) as bag:
        assert not bag.losses
    if storage != "sqlite3" or os.environ["ROS_DISTRO"] != "humble":
        Recorded(folder).assert_accounted_for()  # decodes with the stored definitions


@each_storage
def test_each_split_starts_with_the_latched_messages(tmp_path, storage):
    store_short_run(tmp_path / "bag", storage, split_ns=S // 2)
    paths = sorted((tmp_path / "bag").glob("data_*"))
    assert len(paths) >= 3
    for path in paths:
        with Bag(path) as bag:
            assert len(bag.topics["/tf_static"]) == 1


@each_storage
def test_a_split_ends_near_the_size_that_was_asked_for(tmp_path, storage):
    plan = StoragePlan(compression="none", split_bytes=2_000_000)
    bag = SplitBag(tmp_path, [channel_for("/text", cdr.STRING)], plan, storage_named(storage))
    for number in range(30):
        bag.write(Message("/text", number, text(200_000)))
    bag.close()
    *full, _ = sorted(tmp_path.glob("data_*"))
    # The chunk that is being written, of up to 600 kB, may count twice.
    assert full and all(1_400_000 <= path.stat().st_size < 2_500_000 for path in full)


@each_compression
@pytest.mark.parametrize("storage", ["mcap", "mcap_threaded"])
def test_every_checksum_is_there_and_right(tmp_path, storage, compression):
    bag = text_bag(tmp_path, storage, compression)
    for number, size in enumerate(random.Random(0).choices([2, 300, 90_000, 700_000], k=60)):
        bag.write(Message("/text", number, text(size)))
    bag.close()
    with (tmp_path / "data_0.mcap").open("rb") as file:
        list(StreamReader(file, validate_crcs=True).records)
        file.seek(0)
        found = list(StreamReader(file, emit_chunks=True).records)
    chunks = [record for record in found if isinstance(record, Chunk)]
    assert len(chunks) > 10 and all(chunk.uncompressed_crc for chunk in chunks)
    assert all(record.data_section_crc for record in found if isinstance(record, DataEnd))
    assert isinstance(found[-1], Footer) and found[-1].summary_crc
    assert (compression == "zstd") >= any(chunk.compression for chunk in chunks)


@pytest.mark.slow
@each_compression
def test_every_changed_byte_of_a_rosbag2_file_is_reported(tmp_path, compression):
    store_short_run(tmp_path / "bag", "mcap", compression=compression)
    assert_changed_bytes_are_reported(tmp_path / "bag", tmp_path / "copy")


@pytest.mark.parametrize("storage", ["mcap", "mcap_threaded"])
def test_a_type_that_only_ros_knows_gets_its_definition(tmp_path, storage):
    bag = text_bag(tmp_path, storage)
    bag.add_channel(channel_for("/drive", "ackermann_msgs/msg/AckermannDriveStamped"))
    bag.write(Message("/drive", 1, bytes(44)))
    bag.close()
    with (tmp_path / "data_0.mcap").open("rb") as file:
        ((schema, _, _),) = make_reader(file).iter_messages()
    assert b"float32 steering_angle" in schema.data and b"uint32 nanosec" in schema.data


@pytest.mark.slow
def test_a_burst_larger_than_any_cache_loses_nothing(tmp_path):
    bag, data = text_bag(tmp_path, "mcap", "zstd"), text(4_000_000)
    for number in range(60):
        bag.write(Message("/text", number, data))
    bag.close()
    with Reader(tmp_path) as reader:
        assert reader.message_count == 60


@pytest.mark.slow
@each_storage
@pytest.mark.parametrize("share", [0.75, 1])
def test_a_kill_costs_under_a_second_of_a_run_at_full_speed(tmp_path, storage, share):
    sent = short_run()[1]
    sent = sent[: int(share * len(sent))]

    def work():
        recording = start_recording(tmp_path / "bag", storage)
        for message in sent:
            recording.add(message)
        kill_this_process()

    assert in_a_child(work) == -signal.SIGKILL
    assert recover(tmp_path / "bag").exit_code == recover(tmp_path / "bag").exit_code == 0
    found, given = stored_in(tmp_path / "bag"), by_topic(sent)
    due = by_topic(message for message in sent if message.stamp_ns <= sent[-1].stamp_ns - S)
    assert due
    for topic, stored in given.items():
        assert found[topic] == stored[: len(found[topic])]
        assert len(found[topic]) >= len(due[topic])
    sidecar = json.loads((tmp_path / "bag" / "metadata.json").read_text())
    assert (sidecar["status"], sidecar["storage"]) == ("recovered", storage)
    assert len(list((tmp_path / "bag").iterdir())) == 4


@pytest.mark.slow
@each_storage
@pytest.mark.parametrize("sizes", [[20], [600_000, 20, 22]])
def test_small_messages_before_a_silence_survive_a_kill(tmp_path, storage, sizes):
    def work():
        bag = text_bag(tmp_path / "bag", storage, "zstd")
        for number, size in enumerate(sizes):
            bag.write(Message("/text", number, text(size)))
        time.sleep(1)
        kill_this_process()

    assert in_a_child(work) == -signal.SIGKILL
    assert recover(tmp_path / "bag").exit_code == 0
    assert stored_in(tmp_path / "bag") == {"/text": [text(size) for size in sizes]}


@pytest.mark.slow
@each_storage
@pytest.mark.parametrize("limit_bytes", [300_000, 1_400_000])
@pytest.mark.parametrize("is_lifted", [False, True])
def test_a_failed_write_is_reported_and_only_true_messages_are_kept(
    tmp_path, storage, limit_bytes, is_lifted
):
    """A limit that is lifted again leaves a hole in a writer that carries on."""
    sent = [text(size) for size in range(200_000, 200_028, 2)]

    def work():
        bag, unlimited = text_bag(tmp_path / "bag", storage), resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, unlimited))
        with suppress(OSError):
            for number, data in enumerate(sent):
                if is_lifted and number == 10:
                    time.sleep(0.5)
                    resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
                bag.write(Message("/text", number, data))
            bag.close()
            os._exit(1)

    assert in_a_child(work) == 0
    assert recover(tmp_path / "bag").exit_code == 0
    found = stored_in(tmp_path / "bag")["/text"]
    assert found and found == sent[: len(found)]


@pytest.mark.slow
@each_storage
def test_a_run_whose_writes_keep_failing_stops_and_says_so(tmp_path, storage):
    def work():
        _, sent, report = short_run()
        recording = start_recording(tmp_path / "bag", storage, compression="none")
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, resource.RLIM_INFINITY))
        with pytest.raises(CarlaSyncError, match="Cannot write"):
            for seconds in range(0, 100, 2):
                for message in sent:
                    recording.add(message._replace(stamp_ns=message.stamp_ns + seconds * S))
        recording.close(report)

    assert in_a_child(work) == 0
    sidecar = json.loads((tmp_path / "bag" / "metadata.json").read_text())
    assert sidecar["status"] == "failed"
    assert ("I/O error" if storage == "sqlite3" else "File too large") in sidecar["reason"]
    assert recover(tmp_path / "bag").exit_code == 0


@pytest.mark.slow
@each_storage
def test_a_full_disk_fails_the_run_and_leaves_a_finished_bag(tmp_path, storage):
    filler = program("disk_filler", tmp_path / "disk" / "bag", storage)
    result = with_small_disk(tmp_path / "disk", "12m", filler, keep=tmp_path / "kept")
    assert result.returncode == 0, result.stderr
    sidecar, found = find_sidecar(tmp_path / "kept/bag"), stored_in(tmp_path / "kept/bag")
    assert sidecar.status == "failed" and "No space left" in sidecar.reason
    assert sidecar.topics["/tf"].kept == len(found["/tf"]) > 0


def test_a_cut_off_sqlite_file_is_refused_and_can_be_rewritten(tmp_path):
    store_short_run(tmp_path / "bag", "sqlite3")
    path = tmp_path / "bag" / "data_0.db3"
    os.truncate(path, path.stat().st_size * 3 // 4)
    before = shutil.copyfile(path, tmp_path / "before").read_bytes()
    result = recover(tmp_path / "bag")
    assert result.exit_code == 1 and "carla-sync rewrite" in result.output
    assert path.read_bytes() == before
    run("rewrite", tmp_path / "bag", "-o", tmp_path / "new")
    assert stored_in(tmp_path / "new")["/tf"]
    assert find_sidecar(tmp_path / "new").storage == "mcap_threaded"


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
