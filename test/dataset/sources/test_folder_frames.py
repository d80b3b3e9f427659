import json
import shutil

import numpy as np
import pytest
import yaml

from carla_sync.dataset.sources.opening import open_frames
from carla_sync.errors import BadInputError
from support.data import public_data
from support.drives import overlay
from support.foreign_bags import (
    CAMERA,
    LIDAR,
    T0,
    Unpacked,
    run,
)

K = [[500, 0, 320], [0, 510, 240], [0, 0, 1]]
LEFT = "/left/image_raw"


def test_deleting_files_removes_their_pairs(bag, tmp_path):
    found = Unpacked(bag, tmp_path, "--topic", CAMERA, "--topic", "/imu")
    for gone in (found.rows[0]["file"], found.rows[4]["reference_file"]):
        (tmp_path / gone).unlink()
    with open_frames(tmp_path) as frames:
        assert [frame.name for frame in frames][:2] == ["000001", "000003"] and len(frames) == 18
        capture = frames[1].captures["camera_image_raw"]
        assert (capture.stamp_ns, capture.file.name) == (T0 + 304_000_000, "000003.png")
    shutil.rmtree(tmp_path / "image")
    assert len(open_frames(tmp_path)) == 19


def test_a_folder_made_by_hand_pairs_by_name(tmp_path):
    source = public_data("frames/opencalib_1")
    for target in ("image/front/a.jpg", "image/front/b.jpg", "pointcloud/top/b.pcd"):
        (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / f"calib{target[-4:]}", tmp_path / target)
    (tmp_path / "calibration").mkdir()
    info = {
        "image_width": 1920,
        "image_height": 1200,
        "camera_matrix": {"data": np.ravel(K).tolist()},
    }
    (tmp_path / "calibration/front.yaml").write_text(yaml.safe_dump(info))
    (frame,) = frames = open_frames(tmp_path)
    top, front = frame.captures.values()
    assert (frames.reference, frame.name, top.stamp_ns) == ("top", "b", None)
    assert top.load().shape == (101_340,) and top.load()["ring"].max() == 63
    assert front.load().shape == (1200, 1920, 3) and front.stream.intrinsics.k.tolist() == K


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("summary.json", json.dumps({"format_version": 2}), "upgrade carla_sync"),
        ("summary.json", "{", "unpack again"),
        ("sync_timestamps.csv", "frame,reference_stamp_ns\n0,1.7E+18", "line 2"),
        ("calibration/camera_image_raw.yaml", "camera_matrix: [1, 2]", "no valid camera_matrix"),
        ("pointcloud/lidar_points/000000.pcd", "junk", "Cannot read the cloud"),
        ("image/camera_image_raw/000000.png", "", "Cannot read the image"),
    ],
)
def test_a_spoilt_folder_names_the_file(bag, tmp_path, name, text, message):
    (Unpacked(bag, tmp_path).folder / name).write_text(text)
    with pytest.raises(BadInputError, match=message) as raised:
        [capture.load() for capture in open_frames(tmp_path)[0].captures.values()]
    assert name in str(raised.value)


def test_files_with_no_partner_are_counted(two_cameras, tmp_path):
    pairs = tmp_path / "pairs"
    run("unpack", two_cameras, "-o", pairs, "--reference", LIDAR, "--topic", LEFT)
    assert overlay(pairs, tmp_path / "whole")["warnings"] == []
    images = pairs / "image/left_image_raw"
    shutil.move(images / "000001.png", images / "1.png")
    clouds, pictures = overlay(pairs, tmp_path / "out")["warnings"]
    assert "1 file that" in clouds and "000001.pcd" in clouds and "with 1.png" in pictures
