"""An unpacked folder exports as its bag does."""

import json
import pickle

import numpy as np
import pytest

from carla_sync.api import Matching, open_dataset
from support.drives import export, extrinsics_file, kitti_table
from support.foreign_bags import run
from support.rigs import make_rig, sensor
from support.streets import BLANK, POINTS, K, mounted
from support.worlds import car, record, scene, straight


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The side camera is slower than the LiDAR, so each of its images serves two frames."""
    top = tmp_path_factory.mktemp("sources")
    lidar = sensor("lidar", {"points_per_second": 16000}, point_labels=True)
    cameras = sensor("rgb"), sensor("instance"), sensor("rgb", id="side", yaw=30, rate_hz=5)
    rig = make_rig(lidar, *cameras, duration=1.1)
    record(top / "bag", rig, scene(car(5, straight(2, 12, 3)), ego=straight(5)))
    run("unpack", top / "bag", "-o", top / "folder", *WIDE)
    return top / "bag", top / "folder"


WIDE = "--threshold-ms", 120


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("kitti", ()),
        ("kitti", ("--every", 3, "--start", 0.2)),
        ("yolo", ()),
        ("coco", ()),
        ("bev", ()),
    ],
)
def test_the_files_are_those_of_the_bag(sources, tmp_path, layout, options):
    bag, folder = sources
    export(layout, tmp_path / "a", bag, *WIDE, *options)
    (summary,) = export(layout, tmp_path / "b", folder, *options)["bags"]
    ours, theirs = files_of(tmp_path / "b"), files_of(tmp_path / "a")
    assert ours.keys() == theirs.keys() and summary["samples"] > 2
    for name in ours.keys() - {"export.json", "index.csv"}:
        assert ours[name].replace(b'"folder"', b'"bag"') == theirs[name], name


def test_a_nuscenes_scene_has_the_bags_samples_boxes_and_point_labels(sources, tmp_path):
    export("nuscenes", tmp_path / "a", sources[0], *WIDE)
    export("nuscenes", tmp_path / "b", sources[1])
    for table, key in (("sample", "timestamp"), ("sample_annotation", "translation")):
        ours, theirs = (
            [
                row[key]
                for row in json.loads((tmp_path / n / f"v1.0-trainval/{table}.json").read_text())
            ]
            for n in "ba"
        )
        assert len(ours) > 1 and ours == theirs
    for part in ("samples", "lidarseg"):
        ours, theirs = (sorted(files_of(tmp_path / name / part).values()) for name in "ba")
        assert ours and ours == theirs


def test_every_takes_each_nth_frame_under_its_own_name(sources):
    with open_dataset(sources[1], matching=Matching(every=4)) as dataset:
        assert [frame.name for frame in dataset] == ["000000", "000004", "000008"]


def test_a_folder_that_was_used_can_still_be_pickled(sources):
    with open_dataset(sources[1]) as dataset:
        pixels, ids = dataset[3].project("rgb").pixels, dataset[3].boxes().ids
        with pickle.loads(pickle.dumps(dataset)) as copy:
            assert np.array_equal(copy[3].project("rgb").pixels, pixels) and ids == [5]


def test_a_folder_made_by_hand_needs_no_stamps_for_kitti(tmp_path):
    for place in ("image/front", "pointcloud/top", "calibration"):
        (tmp_path / "in" / place).mkdir(parents=True)
    for number in range(4):
        np.save(tmp_path / f"in/image/front/{number}.npy", BLANK)
        np.save(tmp_path / f"in/pointcloud/top/{number}.npy", POINTS)
    (tmp_path / "in/calibration/front.json").write_text(json.dumps({"camera_matrix": K.tolist()}))
    options = tmp_path / "in", "--extrinsics", extrinsics_file(tmp_path / "e.yaml", mounted())
    (summary,) = export("kitti", tmp_path / "out", *options, "--every", 2)["bags"]
    assert summary["topics"]["top"]["left_out"] == {"skipped_by_every": 2}
    calibration = kitti_table(tmp_path / "out/training/calib/000001.txt")
    points = np.fromfile(tmp_path / "out/training/velodyne/000001.bin", "f4").reshape(-1, 4)
    in_camera = np.c_[points[:, :3], np.ones(60)] @ calibration["Tr_velo_to_cam"].reshape(3, 4).T
    assert in_camera == pytest.approx(np.c_[POINTS, np.ones(60)] @ mounted()[:3].T, abs=1e-4)
    refused = "export", *options, "-o", tmp_path / "no", "--format"
    assert "no stamps" in run(*refused, "kitti", "--end", 1, code=2)
    assert "nuScenes needs" in run(*refused, "nuscenes", code=2)
