import json
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from carla_sync.errors import BadInputError
from carla_sync.recording.sidecar import find_sidecar, read_sidecar
from support.recordings import Recorded
from support.recovered import recover

STORED = Path(__file__).parents[1] / "released" / "stored"
NO_GAPS = dict.fromkeys(("min_ms", "mean_ms", "median_ms", "p99_ms", "max_ms"))
LIVE = {
    "format_version": 1,
    "status": "failed",
    "reason": "No frame is complete.",
    "recorder_version": "1.0.0",
    "recording_duration_sec": 6.9,
    "compression": "zstd",
    "simulator": None,
    "carla_version": None,
    "topics": {
        "/points": {
            "type": "sensor_msgs/msg/PointCloud2",
            "expected": 70,
            "written": 68,
            "left_out": {"never_arrived": 2},
        },
        "/image": {"type": "sensor_msgs/msg/Image", "expected": 0, "written": 0, "left_out": {}},
    },
    "sync": {
        "reference": "/points",
        "threshold_ms": 50.0,
        "optional": [],
        "frames": 0,
        "incomplete_frames": 68,
        "streams": {"/image": NO_GAPS | {"unmatched": 68}},
    },
    "gaps": {"/points": [{"after_stamp_ns": 1798728000123456789, "missing": 2}]},
}


def document(folder):
    return json.loads((folder / "metadata.json").read_text())


def write(folder, content):
    (folder / "metadata.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def killed(tmp_path):
    return shutil.copytree(STORED / "killed", tmp_path / "killed")


@pytest.mark.parametrize("name", ["recording", "killed"])
def test_a_released_sidecar_opens_whole(name):
    assert read_sidecar(STORED / name).document() == document(STORED / name)


def test_a_live_sidecar_opens_whole_and_gains_no_key(tmp_path):
    found = read_sidecar(write(tmp_path, LIVE))
    assert found.document() == LIVE
    assert (found.is_simulated, found.topics["/points"].kept) == (False, 68)


def test_recover_keeps_every_key_and_those_that_a_user_added(killed):
    before = document(killed) | {"driver": "night shift"}
    assert recover(write(killed, before)).exit_code == 0
    after = read_sidecar(killed).document()
    assert after.keys() == before.keys()
    changed = {key for key in before if before[key] != after[key]}
    assert changed == {"status", "recording_duration_sec", "topics", "sync"}


def test_messages_that_recover_finds_are_no_longer_counted_as_lost(killed):
    """As a run leaves it that could not finish its only file."""
    failed = document(killed) | {"status": "failed"}
    for entry in failed["topics"].values():
        entry["left_out"] = {"not_stored": entry["expected"]}
    assert recover(write(killed, failed)).exit_code == 0
    recorded = Recorded(killed)
    recorded.assert_accounted_for()
    for topic, entry in recorded.sidecar["topics"].items():
        assert entry["expected"] == failed["topics"][topic]["expected"]


@pytest.mark.parametrize(
    ("place", "value", "said"),
    [
        (["compression"], ..., "lacks the key 'compression'"),
        (["sync", "reference"], ..., "lacks the key 'sync.reference'"),
        (["topics", "/tf", "written"], ..., "lacks the key 'topics./tf.written'"),
        (["topics", "/tf", "written"], 10**6, "not the sum of `written` and `left_out`"),
        (["sync", "threshold_ms"], "wide", "wrong 'sync.threshold_ms'"),
        (["sync", "optional"], None, "wrong 'sync.optional'"),
        (["rig", "scenario"], ..., "scenario.tick_hz"),
        (["status"], "done", "wrong 'status'"),
        (["format_version"], 2, "upgrade carla_sync"),
    ],
)
def test_a_wrong_key_is_named_and_nothing_is_changed(killed, place, value, said):
    content = document(killed)
    parent = reduce(getitem, place[:-1], content)
    parent[place[-1]] = value
    if value is ...:
        del parent[place[-1]]
    before = {path.name: path.read_bytes() for path in write(killed, content).iterdir()}
    result = recover(killed)
    assert (result.exit_code, said in result.output) == (2, True), result.output
    assert {path.name: path.read_bytes() for path in killed.iterdir()} == before
    with pytest.raises(BadInputError, match=said):
        find_sidecar(killed)


def test_a_sidecar_belongs_to_its_folder_and_its_own_files(killed):
    assert find_sidecar(killed) == find_sidecar(killed / "data_0.mcap") == read_sidecar(killed)
    assert find_sidecar(killed / "metadata.yaml") == read_sidecar(killed)
    assert find_sidecar(killed / "other.bag") is None


@pytest.mark.parametrize("content", [{"format_version": 1}, {"format_version": 3}, [1], "text", {}])
def test_another_tools_metadata_json_is_no_sidecar(tmp_path, content):
    assert find_sidecar(write(tmp_path, content)) is None
