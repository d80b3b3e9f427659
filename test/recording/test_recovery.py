import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import zstandard
from mcap.reader import make_reader
from mcap.writer import Writer as McapWriter
from rosbags.rosbag2 import CompressionFormat, CompressionMode, Reader, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from carla_sync.collect import collect
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from support.processes import in_a_child
from support.recordings import P, Recorded
from support.recovered import assert_recovers_to_a_prefix, messages_in_whole_chunks, recover
from support.rigs import make_rig, sensor
from support.worlds import record


def small_rig(**recording):
    return make_rig(
        sensor("lidar"), sensor("depth"), sensor("imu"), duration=3, recording=recording
    )


@pytest.fixture(scope="module", params=["zstd", "none"])
def whole(request, tmp_path_factory):
    return record(tmp_path_factory.mktemp("whole"), small_rig(compression=request.param))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def cut_copy(whole, folder, share):
    shutil.copytree(whole.folder, folder)
    os.truncate(folder / "data_0.mcap", int((folder / "data_0.mcap").stat().st_size * share))
    return folder


@pytest.mark.parametrize("seed", range(6))
def test_a_cut_off_file_keeps_every_complete_record(whole, tmp_path, seed):
    folder = cut_copy(whole, tmp_path / "cut", random.Random(seed).uniform(0.05, 0.99))
    at_least = messages_in_whole_chunks(folder / "data_0.mcap")
    recovered = assert_recovers_to_a_prefix(folder, whole)
    assert sum(map(len, recovered.raw.values())) >= at_least - 1  # that reader yields a cut one
    assert recovered.sidecar["status"] == "recovered"
    lidar = recovered.sidecar["topics"][f"{P}/lidar"]
    assert (lidar["expected"], lidar["left_out"].get("cut_off", 0)) == (30, 30 - lidar["written"])


def test_the_start_of_a_cut_chunk_is_kept(tmp_path):
    whole = record(tmp_path / "whole", small_rig(compression="none"))
    data = (whole.folder / "data_0.mcap").read_bytes()
    sweep = whole.raw[f"{P}/lidar"][10]
    folder = cut_copy(whole, tmp_path / "cut", (data.index(sweep) + len(sweep) + 9) / len(data))
    assert assert_recovers_to_a_prefix(folder, whole).raw[f"{P}/lidar"][-1] == sweep


@pytest.mark.slow
@pytest.mark.parametrize("recording", [{}, {"split_duration_s": 0.7}])
def test_a_kill_costs_less_than_a_second(whole, tmp_path, recording):
    def run():
        rig = small_rig(**recording)
        collect(rig, BuiltinSimulator(), tmp_path, on_tick=lambda t: t >= 2.5 and die())

    assert in_a_child(run) == -signal.SIGKILL
    assert not (tmp_path / "metadata.yaml").exists()
    recovered = assert_recovers_to_a_prefix(tmp_path, whole)
    assert recovered.sidecar["recording_duration_sec"] > 1.5
    assert len(recovered["lidar"]) >= 15


@pytest.mark.slow
@pytest.mark.parametrize("renames", range(4))
def test_recover_can_itself_be_killed(whole, tmp_path, renames):
    expected = assert_recovers_to_a_prefix(cut_copy(whole, tmp_path / "once", 0.5), whole)
    folder = cut_copy(whole, tmp_path / "twice", 0.5)

    def run():
        replace, left = Path.replace, iter(range(renames, -1, -1))
        Path.replace = lambda *paths: replace(*paths) if next(left) else die()
        recover(folder)

    assert in_a_child(run) == -signal.SIGKILL
    again = assert_recovers_to_a_prefix(folder, whole)
    assert (again.raw, again.sidecar, again.table()) == (
        expected.raw,
        expected.sidecar,
        expected.table(),
    )
    assert {p.name for p in folder.iterdir()} == {p.name for p in whole.folder.iterdir()}


def test_a_whole_recording_is_left_as_it_is(whole, tmp_path):
    folder = cut_copy(whole, tmp_path / "copy", 1)
    assert recover(folder).exit_code == 0
    assert all(p.read_bytes() == (whole.folder / p.name).read_bytes() for p in folder.iterdir())


def test_data_behind_damage_is_never_removed(whole, tmp_path):
    folder = cut_copy(whole, tmp_path / "copy", 0.9)
    data = bytearray((folder / "data_0.mcap").read_bytes())
    middle = len(data) // 3
    data[middle : middle + len(data) // 4] = bytes(len(data) // 4)
    (folder / "data_0.mcap").write_bytes(data)
    result = recover(folder)
    assert (result.exit_code, "The original is now" in result.output) == (0, True)
    assert (folder / "data_0.mcap.damaged").read_bytes() == data
    sidecar = json.loads((folder / "metadata.json").read_text())
    assert 0 < sidecar["topics"][f"{P}/lidar"]["written"] <= 11


def chunks_of(folder):
    """Where each chunk starts and ends, and how many messages its indexes list."""
    with (folder / "data_0.mcap").open("rb") as file:
        chunks = make_reader(file).get_summary().chunk_indexes
    return [
        (
            c.chunk_start_offset,
            c.chunk_start_offset + c.chunk_length,
            (c.message_index_length - 15 * len(c.message_index_offsets)) // 16,
        )
        for c in chunks
    ]


def overwritten(folder, at, patch):
    data = bytearray((folder / "data_0.mcap").read_bytes())
    data[at : at + len(patch)] = patch
    (folder / "data_0.mcap").write_bytes(data)
    return data


def written(folder):
    topics = json.loads((folder / "metadata.json").read_text())["topics"]
    return sum(entry["written"] for entry in topics.values())


def test_a_damaged_chunk_costs_only_its_own_messages(whole, tmp_path):
    folder, (start, _, held) = cut_copy(whole, tmp_path / "copy", 1), chunks_of(whole.folder)[3]
    data = overwritten(folder, start + 53, b"\x7f")  # the zstd magic, or the first record's length
    assert "1 damaged chunk" in recover(folder).output
    assert written(folder) == written(whole.folder) - held
    assert (folder / "data_0.mcap.damaged").read_bytes() == data
    overwritten(folder, chunks_of(folder)[1][0] + 53, b"\x7f")
    assert "data_0.mcap.damaged1" in recover(folder).output
    assert (folder / "data_0.mcap.damaged").read_bytes() == data


@pytest.mark.parametrize("share", [0.9, 1])
@pytest.mark.parametrize("record", ["chunk", "message index"])
def test_a_damaged_length_is_not_taken_for_a_cut(whole, tmp_path, share, record):
    folder, (start, end, _) = cut_copy(whole, tmp_path / "copy", share), chunks_of(whole.folder)[3]
    data = overwritten(folder, (start if record == "chunk" else end) + 4, b"\x40")
    assert recover(folder).exit_code == 0
    assert (folder / "data_0.mcap.damaged").read_bytes() == data


def test_zeros_from_a_power_cut_are_not_kept_as_data(whole, tmp_path):
    folder, (_, end, _) = cut_copy(whole, tmp_path / "copy", 0.9), chunks_of(whole.folder)[3]
    overwritten(folder, end - 30, bytes((folder / "data_0.mcap").stat().st_size - end + 30))
    assert_recovers_to_a_prefix(folder, whole)
    assert written(folder) == sum(held for _, _, held in chunks_of(whole.folder)[:3])


def test_random_damage_gives_no_traceback_and_loses_nothing(tmp_path):
    rig = make_rig(sensor("lidar"), sensor("imu"), duration=0.5, recording={"compression": "none"})
    whole, rng = record(tmp_path / "whole", rig), random.Random(0)
    data = (whole.folder / "data_0.mcap").read_bytes()
    for attempt in range(30):
        folder = cut_copy(whole, tmp_path / str(attempt), 1)
        for _ in range(20):
            damaged = overwritten(folder, rng.randrange(len(data)), rng.randbytes(1))
        result = recover(folder)
        assert isinstance(result.exception, SystemExit | None), result.exc_info
        assert damaged in [path.read_bytes() for path in folder.glob("data_0.mcap*")] or (
            written(folder) == written(whole.folder)
        )


def test_nothing_to_recover_is_an_error(whole, tmp_path):
    assert recover(tmp_path).exit_code == recover(tmp_path / "absent").exit_code == 2
    assert recover(cut_copy(whole, tmp_path / "cut", 0.0001)).exit_code == 1
    assert (tmp_path / "cut/data_0.mcap").exists()


@pytest.mark.parametrize("name", ["metadata.yaml", "sync_timestamps.csv"])
def test_a_missing_file_is_rebuilt(whole, tmp_path, name):
    folder = cut_copy(whole, tmp_path / "copy", 1)
    (folder / name).unlink()
    assert recover(folder).exit_code == 0
    again = Recorded(folder)
    assert (again.raw, again.table(), again.sidecar) == (whole.raw, whole.table(), whole.sidecar)


HASH, SEVEN = "RIHS01_" + "ab" * 32, b"\0\1\0\0\7"


def foreign_bag(folder, mode):
    writer = Writer(folder, version=9, storage_plugin=StoragePlugin.MCAP)
    writer.set_compression(mode, CompressionFormat.ZSTD)
    writer.set_custom_data("driver", "night shift")
    with writer:
        store = get_typestore(Stores.ROS2_JAZZY)
        writer.write(writer.add_connection("/n", "std_msgs/msg/UInt8", typestore=store), 5, SEVEN)
    return folder


def payloads(folder):
    with Reader(folder) as reader:
        return [bytes(data) for _, _, data in reader.messages()]


def test_another_tools_bag_keeps_its_compression_and_custom_data(tmp_path):
    folder = foreign_bag(tmp_path / "bag", CompressionMode.MESSAGE)
    assert recover(folder).exit_code == 0 and payloads(folder) == [SEVEN]
    text = (folder / "metadata.yaml").read_text()
    assert "version: 8" in text and "night shift" in text


def test_compression_by_message_is_found_with_no_metadata(tmp_path):
    folder = foreign_bag(tmp_path / "bag", CompressionMode.MESSAGE)
    (folder / "metadata.yaml").unlink()
    assert recover(folder).exit_code == 0 and payloads(folder) == [SEVEN]


def test_files_compressed_whole_are_refused_and_still_play(tmp_path):
    folder = foreign_bag(tmp_path / "bag", CompressionMode.FILE)
    (stored,) = folder.glob("*.zstd")
    with zstandard.open(stored) as plain:  # as `ros2 bag play` leaves it
        stored.with_suffix("").write_bytes(plain.read())
    result = recover(folder)
    assert result.exit_code == 2 and "zstd -d" in result.output
    assert payloads(folder) == [SEVEN]


def test_a_rebuilt_file_keeps_type_hashes_and_publish_times(tmp_path):
    with (tmp_path / "a.mcap").open("wb") as file:
        writer = McapWriter(file, use_chunking=False)
        writer.start("ros2")
        schema = writer.register_schema("std_msgs/msg/UInt8", "ros2msg", b"uint8 data")
        channel = writer.register_channel("/n", "cdr", schema, {"topic_type_hash": HASH})
        writer.add_message(channel, 5, SEVEN, 3)
    assert recover(tmp_path).exit_code == 0
    assert HASH in (tmp_path / "metadata.yaml").read_text()
    with (tmp_path / "a.mcap").open("rb") as file:
        ((_, kept, message),) = make_reader(file).iter_messages()
    assert (kept.metadata["topic_type_hash"], message.publish_time) == (HASH, 3)


def cut_foreign_bag(folder, add=lambda writer: None, **options):
    """Returns where the second of its messages starts."""
    with (folder / "data_0.mcap").open("wb") as file:
        writer = McapWriter(file, **options)
        writer.start("ros2")
        add(writer)
        schema = writer.register_schema("std_msgs/msg/UInt8", "ros2msg", b"uint8 data")
        channel = writer.register_channel("/n", "cdr", schema)
        writer.add_message(channel, 0, SEVEN, 0)
        second = file.tell()
        for time_ns in range(1, 100):
            writer.add_message(channel, time_ns, SEVEN, time_ns)
    return second


@pytest.mark.parametrize("opcode", [1, 2, 7, 11, 12, 14, 15, 0x86])
def test_a_chunk_with_a_damaged_opcode_is_not_thrown_away(whole, tmp_path, opcode):
    folder, (start, _, _) = cut_copy(whole, tmp_path / "copy", 0.9), chunks_of(whole.folder)[3]
    data = overwritten(folder, start, bytes([opcode]))
    assert recover(folder).exit_code == 0
    assert (folder / "data_0.mcap.damaged").read_bytes() == data


def test_a_damaged_length_outside_any_chunk_is_not_taken_for_a_cut(tmp_path):
    data = overwritten(tmp_path, cut_foreign_bag(tmp_path, use_chunking=False) + 4, b"\1")
    assert recover(tmp_path).exit_code == 0
    assert (tmp_path / "data_0.mcap.damaged").read_bytes() == data


@pytest.mark.parametrize(
    ("add", "is_kept"),
    [
        (lambda writer: writer.add_attachment(0, 0, "lens.yaml", "text/yaml", b"fx: 700"), True),
        (lambda writer: writer.add_metadata("vehicle", {"plate": "17"}), True),
        (lambda writer: writer.add_metadata("rosbag2", {"serialized_metadata": ""}), False),
    ],
)
def test_the_original_stays_if_it_holds_more_than_messages(tmp_path, add, is_kept):
    cut_foreign_bag(tmp_path, add, chunk_size=500)
    data = (tmp_path / "data_0.mcap").read_bytes()
    assert recover(tmp_path).exit_code == 0
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged")] == [data] * is_kept
