"""What is given to the wrong command is named for what it is."""

import pytest

from support.foreign_bags import run
from support.rigs import make_rig, sensor
from support.worlds import record

PLY = "ply\nformat ascii 1.0\nelement vertex 0\nend_header\n"
# By what the error calls it: the path that is given, and the files that are there.
INPUTS = {
    "a campaign's folder": ("in", ["in/campaign.json", "in/00001/metadata.yaml"]),
    "a campaign's manifest": ("campaign.json", ["campaign.json"]),
    "a KITTI folder": ("in", ["in/training/velodyne/000000.bin"]),
    "is a KITTI folder": ("in", ["in/2011_09_26_drive_0005_sync/image_02/data/0.png"]),
    "a folder of PLY files": ("in", ["in/000012.ply", "in/000012.png"]),
    "a PLY file": ("scan.ply", ["scan.ply"]),
    "a folder of several bags": ("in", ["in/one/metadata.yaml"]),
}
COMMANDS = [
    ["inspect"],
    ["unpack", "-o", "out"],
    ["rewrite", "-o", "out"],
    ["overlay", "-o", "out"],
    ["calibrate", "scene", "-o", "out.yaml"],
    ["calibrate", "imu", "-o", "out.yaml"],
    ["calibrate", "rig", "-o", "out"],
    ["export", "--format", "kitti", "-o", "out"],
    ["recover"],
    ["check"],
]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create(folder, files, text=PLY):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text if file.endswith(".ply") else "{}")


@pytest.mark.parametrize("kind", INPUTS)
def test_every_command_names_it(tmp_path, kind):
    given, files = INPUTS[kind]
    create(tmp_path, files)
    for command in COMMANDS:
        if (command[0], kind) != ("export", "a campaign's folder"):
            assert kind in run(*command, given, code=2), command


@pytest.mark.parametrize("command", [COMMANDS[3], COMMANDS[4], COMMANDS[7]])
def test_ply_clouds_in_a_folder_made_by_hand_are_named(tmp_path, command):
    create(tmp_path, ["in/image/front/0.png", "in/pointcloud/top/0.ply"])
    assert "holds PLY files" in run(*command, "in", code=2)


def test_a_campaigns_file_is_no_rig(tmp_path):
    (tmp_path / "many.yaml").write_text("rig: default\nmatrix:\n  seed: [1, 2]\n")
    assert "carla-sync campaign" in run("check", "many.yaml", code=2)


def test_an_unpacked_recording_is_not_recovered(tmp_path):
    record(tmp_path / "run", make_rig(sensor("lidar", {"points_per_second": 1600}), duration=0.2))
    run("unpack", "run", "-o", "pairs")
    before = (tmp_path / "pairs/sync_timestamps.csv").read_bytes()
    for command in ("recover", "inspect"):
        assert "is an unpacked folder" in run(command, "pairs", code=2)
    assert (tmp_path / "pairs/sync_timestamps.csv").read_bytes() == before
