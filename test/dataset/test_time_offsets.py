"""An extrinsics file's time offset is applied exactly once."""

import numpy as np
import pytest
import yaml

from carla_sync.api import Matching, open_dataset
from carla_sync.dataset.formats.extrinsics import read_time_offsets
from support.drives import export, extrinsics_file, kitti_table
from support.foreign_bags import MS, run
from support.streets import Recording, error_px, mounted, ns, pixels_of, straight

CAMERA = "/cam/image_raw"
# The images are taken 10 ms after the sweeps, and stamped 70 ms later than that. So each is
# stamped nearer to the next sweep than to its own.
TAKEN_S, LATE_S = 0.01, 0.07
TRUTH = pixels_of(mounted(straight, TAKEN_S))


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    drive = Recording().sense(5, TAKEN_S + LATE_S)
    drive.move("odom", "base_link")
    return drive.write(tmp_path_factory.mktemp("late"))


@pytest.fixture
def file(tmp_path):
    return extrinsics_file(tmp_path / "e.yaml", mounted(), time_offset_s=-LATE_S)


def test_the_api_pairs_and_projects_with_it(bag, file):
    assert error_px(bag, TRUTH, 1, extrinsics=file) < 1e-3 < 1 < error_px(bag, TRUTH, 1)
    with open_dataset(bag, extrinsics=file) as dataset:
        assert list(dataset[1].stamps_ns.values()) == [ns(0.1), ns(0.18)]


def test_an_export_has_it_and_says_so(bag, file, tmp_path):
    (summary,) = export("kitti", tmp_path / "file", bag, "--extrinsics", file)["bags"]
    export("kitti", tmp_path / "flag", bag, "--offset", f"{CAMERA}={-LATE_S}")
    one, other = (kitti_table(tmp_path / n / "training/calib/000001.txt") for n in ("file", "flag"))
    assert one["Tr_velo_to_cam"] == pytest.approx(other["Tr_velo_to_cam"], abs=1e-6)
    assert "adds -70 ms" in " ".join(summary["notes"])


@pytest.mark.parametrize("offsets_ns", [{CAMERA: -70 * MS}, {"points": 70 * MS}])
def test_the_users_own_offset_overrules_it(bag, tmp_path, offsets_ns):
    file = extrinsics_file(tmp_path / "e.yaml", mounted(), time_offset_s=0.02)
    assert error_px(bag, TRUTH, 1, extrinsics=file, matching=Matching(offsets_ns=offsets_ns)) < 1e-3


@pytest.mark.filterwarnings("ignore::carla_sync.api.LossWarning")  # an image at one end is spare
@pytest.mark.parametrize("offset_s", [None, 0, -0.03, -LATE_S])
def test_a_folder_gets_it_once_however_it_was_unpacked(bag, file, tmp_path, offset_s):
    options = () if offset_s is None else ("--offset", f"{CAMERA}={offset_s}")
    run("unpack", bag, "-o", tmp_path / "pairs", *options)
    assert error_px(tmp_path / "pairs", TRUTH, 1, extrinsics=file) < 1e-3


@pytest.mark.parametrize("offset_s", [None, 0, -0.03, -LATE_S])
def test_what_rewrite_applied_is_not_applied_again(bag, file, tmp_path, offset_s):
    options = () if offset_s is None else ("--offset", f"{CAMERA}={offset_s}")
    run("rewrite", bag, "-o", tmp_path / "once", "--extrinsics", file, *options)
    run("rewrite", tmp_path / "once", "-o", tmp_path / "twice", "--extrinsics", file)
    run("unpack", tmp_path / "twice", "-o", tmp_path / "pairs")
    for source in ("once", "twice", "twice/data_0.mcap", "pairs"):
        assert error_px(tmp_path / source, TRUTH, 1, extrinsics=file) < 1e-3
    with open_dataset(tmp_path / "twice") as dataset:
        assert list(dataset[1].stamps_ns.values()) == [ns(0.1), ns(0.11)]


def test_a_calibration_of_a_rewritten_bag_counts_from_the_drivers_stamps(tmp_path):
    keys = {"time_offset_s": -0.04, "rewritten_offset_s": -0.03}
    (found,) = read_time_offsets([extrinsics_file(tmp_path / "e.yaml", mounted(), **keys)])
    assert found.offset_ns == -70 * MS


def test_an_offset_from_before_the_clocks_were_synchronised_is_not_applied(tmp_path):
    drive = Recording().sense()
    drive.records = [(topic, at_ns + MS, message) for topic, at_ns, message in drive.records]
    file = extrinsics_file(tmp_path / "e.yaml", mounted(), time_offset_s=37.0)
    assert error_px(drive.write(tmp_path), pixels_of(mounted()), extrinsics=file) < 1e-3


def test_it_moves_only_the_camera_that_the_file_names(two_cameras, tmp_path):
    keys = {"time_offset_s": -0.02, "camera_frame": "left"}
    file = extrinsics_file(tmp_path / "e.yaml", mounted(), **keys)
    with open_dataset(two_cameras, matching=Matching("lidar"), extrinsics=file) as dataset:
        moved = {name: s.offset_ns for name, s in dataset.streams.items() if s.offset_ns}
    assert moved == {"left_image_raw": -20 * MS}


def test_between_two_lidars_it_moves_the_one_that_is_placed(two_cameras, tmp_path):
    keys = {"reference_frame": "lidar", "lidar_frame": "rear", "time_offset_s": 0.004}
    content = {"reference_from_lidar": np.eye(4).tolist(), **keys}
    (tmp_path / "e.yaml").write_text(yaml.safe_dump(content))
    run("rewrite", two_cameras, "-o", tmp_path / "new", "--extrinsics", tmp_path / "e.yaml")
    with open_dataset(tmp_path / "new", matching=Matching("lidar")) as dataset:
        stamps_ns = dataset[0].stamps_ns
    assert (stamps_ns["lidar_points"], stamps_ns["rear_points"]) == (ns(0.1), ns(0.104))


@pytest.mark.parametrize("value", ["soon", 1e300, float("nan"), [1]])
def test_an_offset_that_is_no_time_is_refused(bag, tmp_path, value):
    file = extrinsics_file(tmp_path / "e.yaml", mounted(), time_offset_s=value)
    assert "time_offset_s" in run(
        "overlay", bag, "-o", tmp_path / "o", "--extrinsics", file, code=2
    )
