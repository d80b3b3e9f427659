"""Sources and files that differ from the usual: which sensor is meant, and what is refused."""

import shutil

import numpy as np
import pytest
import yaml

from carla_sync.api import BadInputError, Deskewing, Matching, open_dataset
from carla_sync.dataset.intrinsics import read_intrinsics
from support import drives
from support.drives import OPTICAL_FROM_BODY, extrinsics_file, overlay, pose
from support.foreign_bags import LIDAR, MS, T0, run, write_bag

K = [[30, 0, 15.5], [0, 30, 11.5], [0, 0, 1]]
AHEAD = np.array([[10, -1, 0], [10, 0, 1], [10, 1, 0.0]])
LEFT = "/left/image_raw"


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    """Two cameras a metre apart, a LiDAR, and a second one that is not the reference."""
    records = [drives.mount("base_link", "lidar", pose()), *drives.turning_poses(0.6)]
    records.append(drives.mount("base_link", "rear", pose((-2, 0, 0))))
    for name, y in (("left", 0.5), ("right", -0.5)):
        records.append(drives.mount("base_link", name, pose((0, y, 0)) @ OPTICAL_FROM_BODY.T))
    for at_ns in T0 + np.arange(1, 4) * 100 * MS:
        rear = drives.lidar(at_ns, AHEAD)[2]
        rear.header.frame_id = "rear"
        records += [drives.lidar(at_ns, AHEAD), ("/rear/points", at_ns, rear)]
        for name in ("left", "right"):
            records += drives.camera(at_ns + 20 * MS, np.zeros((24, 32, 3), "u1"), K, name=name)
    return write_bag(tmp_path_factory.mktemp("two"), drives.in_time_order(records))


@pytest.mark.parametrize("name", ["left", "left_image_raw", LEFT])
def test_extrinsics_name_their_camera_by_frame_stream_or_topic(bag, tmp_path, name):
    file = extrinsics_file(tmp_path / "e.yaml", OPTICAL_FROM_BODY, camera_frame=name)
    still = Matching(LIDAR, offsets_ns={LEFT: -20 * MS, "/right/image_raw": -20 * MS})
    with open_dataset(bag, matching=still, extrinsics=file) as dataset:
        assert dataset[0].view(LEFT).camera_from_lidar == pytest.approx(OPTICAL_FROM_BODY)
        assert dataset[0].view("right_image_raw").camera_from_lidar[0, 3] == pytest.approx(-0.5)


@pytest.mark.parametrize("command", [["overlay"], ["export", "--format", "kitti"]])
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ({"camera_frame": "right"}, "for right_image_raw, not for left_image_raw"),
        ({"lidar_frame": "rear"}, "for rear_points, not for lidar_points"),
    ],
)
def test_another_sensors_extrinsics_are_refused(bag, tmp_path, command, names, cause):
    file = extrinsics_file(tmp_path / "e.yaml", OPTICAL_FROM_BODY, **names)
    options = "--reference", LIDAR, "--camera", LEFT, "--extrinsics", file
    assert cause in run(*command, bag, "-o", tmp_path / "out", *options, code=2)
    assert not (tmp_path / "out").exists()


def test_frames_that_follow_a_camera_project_like_those_of_the_lidar(bag, tmp_path):
    run("unpack", bag, "-o", tmp_path / "pairs", "--reference", LEFT, "--topic", LIDAR)
    assert overlay(tmp_path / "pairs", tmp_path / "out")["lidar"] == "lidar_points"
    with (
        open_dataset(tmp_path / "pairs") as by_camera,
        open_dataset(bag, matching=Matching(LIDAR)) as by_lidar,
    ):
        for one, other in zip(by_camera, by_lidar, strict=True):
            assert len(one.cloud()) == len(one.project().pixels) == 3
            assert one.project().pixels == pytest.approx(other.project(LEFT).pixels)
    said = run("overlay", bag, "-o", tmp_path / "two", "--reference", LEFT, code=2)
    assert "lidar_points and rear_points" in said
    options = "--format", "bev", "--reference", LEFT, "--topic", LIDAR
    assert "not a point cloud" in run("export", bag, "-o", tmp_path / "bev", *options, code=2)


def test_files_with_no_partner_are_counted(bag, tmp_path):
    pairs = tmp_path / "pairs"
    run("unpack", bag, "-o", pairs, "--reference", LIDAR, "--topic", LEFT)
    assert overlay(pairs, tmp_path / "whole")["warnings"] == []
    images = pairs / "image/left_image_raw"
    shutil.move(images / "000001.png", images / "1.png")
    clouds, pictures = overlay(pairs, tmp_path / "out")["warnings"]
    assert "1 of its files" in clouds and "000001.pcd" in clouds and "with 1.png" in pictures


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"camera_matrix": np.transpose(K).tolist()}, "row by row"),
        ({"dist_coeffs": [-0.3, 0.1, 0, 0, 0]}, "dist_coeffs is not read"),
        ({"D": [-0.3, 0.1, 0, 0, 0]}, "D is not read"),
    ],
)
def test_intrinsics_that_would_be_misread_are_refused(tmp_path, entries, cause):
    info = {"image_width": 32, "image_height": 24, "camera_matrix": K, "distortion_model": "none"}
    (file := tmp_path / "camera.yaml").write_text(yaml.safe_dump(info))
    assert read_intrinsics(file).k.tolist() == K
    file.write_text(yaml.safe_dump(info | entries))
    with pytest.raises(BadInputError, match=cause):
        read_intrinsics(file)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (Deskewing, {"unit": "ns"}),
        (Deskewing, {"stamp_marks": "last"}),
        (Matching, {"sweep_instant": "centre"}),
        (Matching, {"topics": LIDAR}),
        (Matching, {"every": 0}),
        (Matching, {"every": -1}),
        (Matching, {"threshold_ns": 0.05}),
        (Matching, {"offsets_ns": {LEFT: -0.03}}),
    ],
)
def test_bad_python_options_are_named(kind, option):
    with pytest.raises(BadInputError, match=next(iter(option))):
        kind(**option)


@pytest.mark.parametrize("points", [AHEAD[:0], AHEAD * np.nan])
def test_a_lidar_with_no_return_is_an_error_that_blames_the_lidar(tmp_path, points):
    at_ns = T0 + 100 * MS
    records = [
        drives.mount("base_link", "lidar", pose()),
        drives.mount("base_link", "camera", OPTICAL_FROM_BODY.T),
        *drives.turning_poses(0.2),
        drives.lidar(at_ns, points),
        *drives.camera(at_ns, np.zeros((24, 32, 3), "u1"), K),
    ]
    blind, out = write_bag(tmp_path, drives.in_time_order(records)), tmp_path / "out"
    for layout in ("nuscenes", "kitti", "bev"):
        assert "hold no return" in run("export", blind, "--format", layout, "-o", out, code=1)
        assert not out.exists()
    assert "hold no return" in run("overlay", blind, "-o", out, code=1)


def test_a_path_that_the_system_refuses_is_bad_input(bag, tmp_path):
    refused = tmp_path / ("x" * 300)
    for arguments in (
        ("inspect", refused),
        ("inspect", bag, "--html", refused),
        ("overlay", refused, "-o", tmp_path / "out"),
        ("calibrate", "camera", bag, "--board", "7x5", "-o", refused),
    ):
        assert f"Cannot use {refused}" in run(*arguments, code=2)
