import cv2
import numpy as np
import pytest

from carla_sync.api import BadInputError, Matching, open_dataset
from carla_sync.dataset.catalogue import Role
from carla_sync.dataset.sources.opening import open_frames
from support.drives import overlay
from support.foreign_bags import LIDAR, run

LEFT = "/left/image_raw"


def test_frames_that_follow_a_camera_project_like_those_of_the_lidar(two_cameras, tmp_path):
    run("unpack", two_cameras, "-o", tmp_path / "pairs", "--reference", LEFT, "--topic", LIDAR)
    assert overlay(tmp_path / "pairs", tmp_path / "out")["lidar"] == "lidar_points"
    with (
        open_dataset(tmp_path / "pairs") as by_camera,
        open_dataset(two_cameras, matching=Matching(LIDAR)) as by_lidar,
    ):
        for one, other in zip(by_camera, by_lidar, strict=True):
            assert len(one.cloud()) == len(one.project().pixels) == 3
            assert one.project().pixels == pytest.approx(other.project(LEFT).pixels)
    said = run("overlay", two_cameras, "-o", tmp_path / "two", "--reference", LEFT, code=2)
    assert "lidar_points and rear_points" in said
    options = "--format", "bev", "--reference", LEFT, "--topic", LIDAR
    assert "not a point cloud" in run(
        "export", two_cameras, "-o", tmp_path / "bev", *options, code=2
    )


def test_a_path_that_the_system_refuses_is_bad_input(two_cameras, tmp_path):
    refused = tmp_path / ("x" * 300)
    for arguments in (
        ("inspect", refused),
        ("inspect", two_cameras, "--html", refused),
        ("overlay", refused, "-o", tmp_path / "out"),
        ("calibrate", "camera", two_cameras, "--board", "7x5", "-o", refused),
    ):
        assert f"{refused}: File name too long" in run(*arguments, code=2)


def test_a_camera_and_a_lidar_are_chosen_alike_in_a_bag_and_its_folder(two_cameras, tmp_path):
    run("unpack", two_cameras, "-o", tmp_path, "--reference", "lidar")
    for source in (two_cameras, tmp_path):
        with open_frames(source, needs={Role.COLOUR: "right", Role.LIDAR: "rear"}) as frames:
            assert list(frames.streams) == ["rear_points", "right_image_raw"] and len(frames) == 3
            assert frames.chosen[Role.COLOUR].topic == "/right/image_raw"
        with open_frames(source, needs={Role.COLOUR: "left"}) as frames:
            assert list(frames[0].captures) == [frames.reference] == ["left_image_raw"]
        with pytest.raises(BadInputError, match="more than one camera"):
            open_frames(source, needs={Role.COLOUR: None})


def test_a_plain_folder_of_images_is_one_camera(tmp_path):
    for name in ("10.png", "2.png", "2.jpg"):
        cv2.imwrite(str(tmp_path / name), np.zeros((4, 6), "u1"))
    frames = open_frames(tmp_path, needs={Role.COLOUR: "front"})
    assert [frame.name for frame in frames] == ["2.jpg", "2.png", "10.png"]
    assert frames[2].captures["front"].load().shape == (4, 6)
    with pytest.raises(BadInputError, match="loose images"):
        open_frames(tmp_path, needs={Role.COLOUR: None, Role.LIDAR: None})


def test_an_unpack_that_was_killed_is_refused_and_can_be_run_again(two_cameras, tmp_path):
    (tmp_path / ".draft/image").mkdir(parents=True)
    with pytest.raises(BadInputError, match="unfinished"):
        open_frames(tmp_path)
    run("unpack", two_cameras, "-o", tmp_path, "--reference", LIDAR)
    assert len(open_frames(tmp_path)) == 3
