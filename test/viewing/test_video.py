import sys

import av
import numpy as np
import pytest

from support.data import public_data
from support.drives import extrinsics_file, pose
from support.foreign_bags import CAMERA, LIDAR, MS, T0, messages, run, write_bag
from support.processes import command, with_small_disk
from support.recordings import image

# Three cameras take a grid of 2 x 2 tiles of 640 x 360, and the bird's-eye view is beside them.
MAP_CENTRE, MAP_PX_PER_M = (359.5, 1280 + 319.5), 9


def pictures(source, path, *options):
    run("view", source, "--video", path, *options)
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="bgr24").astype(int) for frame in file.decode(video=0)]


def box_extent(picture):
    """Gives the top, left, bottom and right of what has the amber of a car's box."""
    blue, green, red = np.moveaxis(picture, -1, 0)
    places = np.argwhere((red > green + 15) & (green > blue + 35))
    return np.concatenate([places.min(axis=0), places.max(axis=0)])


@pytest.fixture(scope="module")
def video(approach, tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "drive: 1.mp4"
    return path, pictures(approach.folder, path)


def test_it_is_what_a_browser_plays_with_a_picture_for_each_frame(approach, video):
    path, frames = video
    with av.open(str(path)) as file:
        (stream,) = file.streams
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        assert stream.average_rate == 10
    assert len(frames) == len(approach["lidar"]) == 4
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


def test_cameras_keep_their_colours_and_classes_get_those_of_cityscapes(approach, video):
    frame, recorded = video[1][0], image(approach["rgb/image"][0])
    assert np.median(abs(frame[:360:2, :640:2] - recorded[..., :3])) < 4
    assert frame[360 + 340, 320] == pytest.approx((152, 251, 152), abs=6)  # terrain


def test_a_box_is_where_the_car_is_in_the_camera_and_from_above(approach, video):
    frame, driven_m = video[1][-1], approach["odometry"][-1].pose.pose.position.x
    # The camera is 1.5 m ahead and 1.6 m up, and its tile has a focal length of 320 px.
    near_m, far_m = np.array([18, 22]) - driven_m - 1.5
    top, bottom = 179.5 + 320 * 0.1 / far_m, 179.5 + 320 * 1.6 / near_m
    left, right = 319.5 - 320 * 5 / near_m, 319.5 - 320 * 3 / far_m
    # The hidden car would be on the right.
    assert box_extent(frame[:360, :640]) == pytest.approx((top, left, bottom, right), abs=3)
    corners_m = [(22 - driven_m, 5), (18 - driven_m, 3)]
    expected = (MAP_CENTRE - MAP_PX_PER_M * np.array(corners_m)).ravel() - (140, 1280, 140, 1280)
    assert box_extent(frame[140:, 1280:]) == pytest.approx(expected, abs=3)
    # The wall's points make the yellowest row on the right.
    row = (frame[30:, 1700:1800] @ (-2, 1, 1)).sum(axis=1).argmax() + 30
    assert row == pytest.approx(MAP_CENTRE[0] - MAP_PX_PER_M * (30 - driven_m), abs=1.5)


def test_a_given_mount_moves_the_boxes(approach, video, tmp_path):
    ego_from = approach.ego_from
    mount = np.linalg.inv(ego_from("ego_vehicle/rgb_optical")) @ ego_from("ego_vehicle/lidar")
    file = extrinsics_file(tmp_path / "e.yaml", pose(rotvec_deg=(0, 5, 0)) @ mount)
    turned = pictures(approach.folder, tmp_path / "v.mp4", "--extrinsics", file, "--no-points")
    before, after = (box_extent(frames[0][:360, :640])[3] for frames in (video[1], turned))
    assert after - before == pytest.approx(320 * np.tan(np.radians(5)), abs=3)


def test_an_unpacked_folder_gives_the_same_pictures(approach, video, tmp_path):
    run("unpack", approach.folder, "-o", tmp_path / "pairs")
    again = pictures(tmp_path / "pairs", tmp_path / "v.mp4")
    assert len(again) == 4 and abs(again[-1][:, 1280:] - video[1][-1][:, 1280:]).mean() < 1


def test_points_are_drawn_on_request_and_a_named_camera_is_the_only_one(approach, tmp_path):
    options = "--camera", "rgb", "--every", 4
    (plain,) = pictures(approach.folder, tmp_path / "plain.mp4", *options)
    (dotted,) = pictures(approach.folder, tmp_path / "dotted.mp4", *options, "--points")
    assert plain.shape == (540, 960 + 540, 3)
    assert (abs(dotted - plain)[300:, :960].max(axis=2) > 60).sum() > 500
    # Points are what shows the effect of an offset, so it brings them unasked.
    (offset,) = pictures(approach.folder, tmp_path / "offset.mp4", *options, "--offset", "rgb=0")
    assert abs(offset - dotted).mean() < 0.1


def test_a_bag_with_no_calibration_a_gap_and_a_broken_image_loses_no_frame(tmp_path):
    built, records = messages(), []
    for number, level in enumerate((40, 120, None, 200, 80, 80)):
        stamp_ns = T0 + 100 * MS * number
        records.append((LIDAR, stamp_ns, built.cloud(stamp_ns)))
        if level:
            picture = built.image(stamp_ns, np.full((33, 71), level, np.uint8))
            if number == 4:
                picture.data = picture.data[:5]
            records.append((CAMERA, stamp_ns, picture))
    bag = write_bag(tmp_path, records)
    levels = [frame[240, 480, 0] for frame in pictures(bag, tmp_path / "v.mp4")]
    assert levels == pytest.approx([40, 120, 120, 200, 200, 80], abs=4)
    said = run("view", bag, "--video", tmp_path / "again.mp4")
    assert "without their calibration" in said and "is left out of 1 frame." in said
    said = run("view", bag, "--video", tmp_path / "p.mp4", "--points", code=2)
    assert "calibrated camera" in said and "are shown" not in said


def test_a_late_camera_is_shown_unless_a_given_threshold_forbids_it(tmp_path):
    built, records = messages(), []
    for number, level in enumerate((40, 120, 200)):
        sweep_ns = T0 + 200 * MS * number
        picture = built.image(sweep_ns + 70 * MS, np.full((33, 71), level, np.uint8))
        records += [(LIDAR, sweep_ns, built.cloud(sweep_ns)), (CAMERA, sweep_ns + 70 * MS, picture)]
    bag = write_bag(tmp_path, records)
    levels = [frame[240, 480, 0] for frame in pictures(bag, tmp_path / "v.mp4")]
    assert levels == pytest.approx([40, 120, 200], abs=4)
    assert "about 70 ms" in run("view", bag, "--video", tmp_path / "wide.mp4")
    said = run("view", bag, "--video", tmp_path / "narrow.mp4", "--threshold-ms", 50)
    assert "is not shown, as none of its stamps" in said


@pytest.mark.parametrize(
    ("bag", "options", "count"),
    [("luminar_pointcloud.bag", (), 5), ("spot_raw.bag", ("--reference", "hand_color"), 1)],
)
def test_other_peoples_bags_with_only_a_lidar_or_only_cameras(tmp_path, bag, options, count):
    frames = pictures(public_data(f"bags/{bag}"), tmp_path / "v.mp4", *options)
    assert len(frames) == count and (frames[0].max(axis=2) > 100).sum() > 1000


def test_bad_input_is_refused_and_leaves_nothing(approach, video, tmp_path, monkeypatch):
    def refusal(*options):
        return run("view", approach.folder, *options, code=2)

    assert "never overwritten" in refusal("--video", video[0])
    assert "end its name in .mp4" in refusal("--video", tmp_path / "v.gif")
    assert "either" in refusal("--video", tmp_path / "v.mp4", "--save", tmp_path / "v.rrd")
    assert "no image stream" in refusal("--video", tmp_path / "v.mp4", "--camera", "absent")
    monkeypatch.setitem(sys.modules, "av", None)
    assert "install 'av>=" in refusal("--video", tmp_path / "v.mp4")
    monkeypatch.setitem(sys.modules, "rerun", None)
    monkeypatch.delitem(sys.modules, "carla_sync.viewing.rerun_output", raising=False)
    assert "install 'rerun-sdk" in refusal("--save", tmp_path / "v.rrd")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_named(approach, tmp_path):
    arguments = command("view", approach.folder, "--video", tmp_path / "small" / "v.mp4")
    done = with_small_disk(tmp_path / "small", "8k", arguments)
    assert done.returncode == 1 and "free some space" in done.stderr
    assert "Traceback" not in done.stderr
