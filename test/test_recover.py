import json
import multiprocessing
import os
import random
import shutil
import signal
import struct
from contextlib import suppress
from pathlib import Path

import pytest
from mcap.exceptions import McapError
from mcap.records import Message
from mcap.stream_reader import StreamReader
from rosbags.rosbag2 import CompressionFormat, CompressionMode, Reader, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore
from zstandard import ZstdError

from carla_sync.collect import collect
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from support.recordings import P, Recorded
from support.recovered import assert_recovers_to_a_prefix, recover
from support.rigs import make_rig, sensor
from support.worlds import record


def small_rig(**recording):
    return make_rig(
        sensor("lidar"), sensor("depth"), sensor("imu"), duration=3, recording=recording
    )


@pytest.fixture(scope="module", params=["zstd", "none"])
def whole(request, tmp_path_factory):
    return record(tmp_path_factory.mktemp("whole"), small_rig(compression=request.param))


def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(120)
    return child.exitcode


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def cut_copy(whole, folder, share):
    shutil.copytree(whole.folder, folder)
    os.truncate(folder / "data_0.mcap", int((folder / "data_0.mcap").stat().st_size * share))
    return folder


def messages_in_whole_chunks(path):
    count = 0
    with path.open("rb") as file, suppress(McapError, struct.error, ZstdError):
        for found in StreamReader(file).records:
            count += isinstance(found, Message)
    return count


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
    assert (result.exit_code, "after damage" in result.output) == (0, True)
    assert (folder / "data_0.mcap.damaged").read_bytes() == data
    sidecar = json.loads((folder / "metadata.json").read_text())
    assert 0 < sidecar["topics"][f"{P}/lidar"]["written"] <= 11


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


def test_another_tools_bag_keeps_its_compression_and_custom_data(tmp_path):
    writer = Writer(tmp_path / "bag", version=9, storage_plugin=StoragePlugin.MCAP)
    writer.set_compression(CompressionMode.MESSAGE, CompressionFormat.ZSTD)
    writer.set_custom_data("driver", "night shift")
    with writer:
        store = get_typestore(Stores.ROS2_JAZZY)
        writer.write(
            writer.add_connection("/n", "std_msgs/msg/UInt8", typestore=store), 5, b"\0\1\0\0\7"
        )
    assert recover(tmp_path / "bag").exit_code == 0
    with Reader(tmp_path / "bag") as reader:
        assert [bytes(data) for _, _, data in reader.messages()] == [b"\0\1\0\0\7"]
    assert all(
        text in (tmp_path / "bag/metadata.yaml").read_text()
        for text in ("version: 8", "night shift")
    )
