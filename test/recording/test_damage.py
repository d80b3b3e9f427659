"""Changed bytes, kills at any moment, and folders with a file too few or too many."""

import json
import os
import random
import shutil
import signal
import sys
import threading
from collections import defaultdict
from types import SimpleNamespace

import pytest
from rosbags.rosbag2 import Reader

from carla_sync.errors import CarlaSyncError
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.recording.recovery import recover as recover_folder
from carla_sync.recording.writer import Recording
from carla_sync.simulation import loop
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from support.processes import in_a_child
from support.recordings import Recorded
from support.recovered import (
    assert_changed_bytes_are_reported,
    messages_in_whole_chunks,
    recover,
)
from support.rigs import make_rig, sensor
from support.worlds import record

SOAK = bool(os.environ.get("CARLA_SYNC_SOAK"))


def tiny_rig(**recording):
    return make_rig(sensor("lidar"), sensor("imu"), duration=0.6, recording=recording)


@pytest.mark.parametrize("compression", ["zstd", "none"])
def test_every_changed_byte_is_reported(tmp_path, compression):
    whole = record(tmp_path / "whole", tiny_rig(compression=compression))
    assert_changed_bytes_are_reported(whole.folder, tmp_path / "copy")


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return record(tmp_path_factory.mktemp("split"), tiny_rig(split_duration_s=0.2))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("has_metadata", [True, False])
@pytest.mark.parametrize("name", ["data_0.mcap", "data_1.mcap"])
def test_an_absent_split_is_named_and_nothing_changes(split, tmp_path, has_metadata, name):
    folder = shutil.copytree(split.folder, tmp_path / "copy")
    (folder / name).unlink()
    if not has_metadata:
        (folder / "metadata.yaml").unlink()
    before, result = contents(folder), recover(folder)
    assert result.exit_code == 2 and f"lacks {name}" in result.output
    assert contents(folder) == before
    (folder / name).touch()  # as it advises for a file that is gone for good
    assert recover(folder).exit_code == recover(folder).exit_code == 0
    Recorded(folder).assert_accounted_for()


@pytest.mark.parametrize("absent", [(), ("metadata.yaml",), ("metadata.yaml", "metadata.json")])
@pytest.mark.parametrize("name", ["data_0 (copy).mcap", "data_3.mcap", "backup_0.mcap"])
def test_a_stray_file_is_named_and_nothing_changes(split, tmp_path, absent, name):
    folder = shutil.copytree(split.folder, tmp_path / "copy")
    assert not (folder / name).exists()
    shutil.copy(folder / "data_0.mcap", folder / name)
    for other in absent:
        (folder / other).unlink()
    before, result = contents(folder), recover(folder)
    assert result.exit_code == 2 and f"also holds {name}" in result.output
    assert contents(folder) == before


def test_a_changed_topic_name_is_mended_from_the_summary(split, tmp_path):
    folder = shutil.copytree(split.folder, tmp_path / "copy")
    file = folder / "data_1.mcap"
    file.write_bytes(file.read_bytes().replace(b"vehicle/lidar", b"vehicle/lidas", 1))
    assert "fails its checksum" in recover(folder).output
    assert Recorded(folder).raw == split.raw


def killed_at(step, work):
    """Kills the process as a thread of it reaches that line of the recording's code. None counts
    the lines."""
    steps = iter(range(sys.maxsize))

    def on_line(*_):
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    def on_call(frame, *_):
        name = frame.f_code.co_filename
        return on_line if name.endswith(("writer.py", "split_bag.py", "output.py")) else None

    threading.settrace(on_call)
    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(None)
        threading.settrace(None)
    return next(steps)


def test_a_kill_at_any_line_leaves_a_bag_that_recovers(split, tmp_path):
    folder, recovered, plans, sent = tmp_path / "run", 0, [], []
    sink = SimpleNamespace(begin=plans.append, tick=lambda *_: None, send=sent.append)
    report = loop.run(tiny_rig(split_duration_s=0.2), BuiltinSimulator(), sink, threading.Event())

    def work():
        recording = Recording(folder, plans[0], McapWriter)
        for message in sent:
            recording.add(message)
        recording.close(report)

    steps, rng = killed_at(None, work), random.Random(0)
    while recovered < (1000 if SOAK else 8):
        shutil.rmtree(folder, ignore_errors=True)
        step = rng.randrange(steps)
        if in_a_child(lambda step=step: killed_at(step, work)) != -signal.SIGKILL:
            continue
        try:
            recover_folder(folder)
        except CarlaSyncError:
            assert not any(map(messages_in_whole_chunks, folder.glob("*.mcap"))), step
            continue
        found = defaultdict(list)
        with Reader(folder) as reader:
            for connection, _, data in reader.messages():
                found[connection.topic].append(bytes(data))
        for topic, entry in json.loads((folder / "metadata.json").read_text())["topics"].items():
            assert found[topic] == split.raw[topic][: entry["written"]], (step, topic)
        recovered += 1
