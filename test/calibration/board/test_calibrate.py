"""`calibrate board` against the simulator's truth and a real rig's published result."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.checkerboard import yard
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.builtin.world import Body, Cuboid, World, standing
from support import faults
from support.boards import BOARD, calibrate, errors, reason, record_boards, run
from support.data import public_data
from support.recordings import moved

pytestmark = pytest.mark.slow

POSES = [
    CarlaPose(3.5, -0.8, 1.9, 40, 20, -35),
    CarlaPose(3.6, 0.9, 1.9, -45, -20, 30),
    CarlaPose(4.2, 0.0, 2.1, 35, -25, -20),
    CarlaPose(4.0, -1.1, 1.7, -40, 15, 10),
    CarlaPose(3.7, 0.2, 1.8, 50, 25, 25),
    CarlaPose(4.4, 1.2, 2.0, -35, 0, -10),
]


def assert_close(found, truth, degrees=0.2, metres=0.01):
    turn_deg, shift_m = errors(found, truth)
    assert np.linalg.norm(turn_deg) < degrees
    assert np.linalg.norm(shift_m) < metres


def assert_within_three_deviations(found, truth):
    turn_deg, shift_m = errors(found, truth)
    assert (abs(turn_deg) < 3 * np.array(found["standard_deviations"]["rotation_deg"])).all()
    assert (abs(shift_m) < 3 * np.array(found["standard_deviations"]["translation_m"])).all()


def solved(tmp_path, poses, *options, **scene):
    truth = record_boards(tmp_path / "bag", poses, **scene)
    return *calibrate("board", tmp_path / "bag", tmp_path / "out.yaml", *BOARD, *options), truth


def with_blocks(poses, *blocks):
    """The scene, with more things that move with the board."""
    street = yard(poses)
    bodies = [*street.world.bodies, Body(blocks, street.world.bodies[0].motion)]
    return BuiltinSimulator(lambda _: street._replace(world=World(street.world.ego.motion, bodies)))


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    top = tmp_path_factory.mktemp("boards")
    truth = record_boards(top / "bag", POSES)
    assert run("unpack", top / "bag", "-o", top / "files").exit_code == 0
    return top / "files", truth


@pytest.fixture
def folder(unpacked, tmp_path):
    return shutil.copytree(unpacked[0], tmp_path / "files")


@pytest.mark.parametrize("seed", range(10))
def test_simulated_boards(tmp_path, seed):
    found, _, truth = solved(tmp_path, None, seed=seed)
    assert_close(found, truth)
    assert_within_three_deviations(found, truth)
    assert len(found["views"]) == 12
    assert found["plate_size_m"] == pytest.approx([0.9, 0.7], abs=0.01)
    assert found["undetermined"] == found["warnings"] == []


def test_a_real_lidar_and_fisheye_camera(tmp_path):
    data = public_data("checkerboard/acfr_vlp16")
    for part in ("image", "pointcloud"):
        (tmp_path / part).mkdir()
    for image in (data / "images").iterdir():
        (tmp_path / "image" / image.name).symlink_to(image)
        cloud = data / "pcd" / f"{image.stem}_full.pcd"
        (tmp_path / "pointcloud" / f"{image.stem}.pcd").symlink_to(cloud)
    given = yaml.safe_load((data / "camera_info.yaml").read_text())
    info = {
        "image_width": given["width"],
        "image_height": given["height"],
        "camera_matrix": given["K"],
        "distortion_model": "equidistant",
        "distortion_coefficients": given["D"],
    }
    (tmp_path / "camera.yaml").write_text(yaml.safe_dump(info))
    options = "--board", "7x5", "--square", "0.095", "--intrinsics", tmp_path / "camera.yaml"
    found, _ = calibrate("board", tmp_path, tmp_path / "out.yaml", *options)

    mean = np.loadtxt(data / "calibration_quickstart.csv", delimiter=",", skiprows=1).mean(axis=0)
    lidar_from_camera = np.array(found["lidar_from_camera"])
    published = Rotation.from_euler("xyz", mean[:3])
    turn = Rotation.from_matrix(lidar_from_camera[:3, :3]) * published.inv()
    assert np.degrees(turn.magnitude()) < 1
    assert np.linalg.norm(lidar_from_camera[:3, 3] - mean[3:]) < 0.05
    assert len(found["views"]) == 10
    assert found["held_out_centre_error_m"] < 0.012

    # The authors' own board centres, in the poses that we have no files of.
    features = np.loadtxt(data / "poses.csv", delimiter=",").reshape(40, 19, 3)
    unseen_m = np.array([f for f in features if f"pose{f[18, 0]:.0f}" not in found["views"]]) / 1000
    apart_m = moved(lidar_from_camera, unseen_m[:, 0]) - unseen_m[:, 6]
    assert len(apart_m) == 30
    assert np.linalg.norm(apart_m, axis=1).mean() < 0.012


def test_parallel_boards_leave_the_shift_along_them_undetermined(tmp_path):
    poses = [pose._replace(roll=40, pitch=0, yaw=0) for pose in POSES]
    found, printed, truth = solved(tmp_path, poses)
    assert [weak["kind"] for weak in found["undetermined"]] == ["translation"] * 2
    # The camera looks almost along the boards' normal.
    assert all(abs(weak["axis"][2]) < 0.1 for weak in found["undetermined"])
    assert printed.count("(undetermined)") == 2
    assert_within_three_deviations(found, truth)


def test_upright_boards_whose_top_and_bottom_no_ring_crosses(tmp_path):
    found, _, truth = solved(tmp_path, [pose._replace(roll=0) for pose in POSES])
    assert len(found["views"]) == 6
    assert_within_three_deviations(found, truth)


def test_boards_seen_in_part_are_left_out_by_name(tmp_path):
    above_the_rings = CarlaPose(3.6, 0.0, 2.5, 40, 0, 0)
    at_the_image_border = CarlaPose(3.5, 1.9, 1.9, 40, 0, 30)
    found, printed, truth = solved(tmp_path, [*POSES, above_the_rings, at_the_image_border])
    assert reason(found, "000006") == "the LiDAR sees only part of the board"
    assert reason(found, "000007") == "the image shows no whole 7x5 board"
    assert "part of the board: 000006" in printed
    assert_close(found, truth)


def test_a_pattern_off_the_middle_of_its_plate(tmp_path):
    wider = Cuboid((0.002, 0.51, 0), (0.002, 0.06, 0.35), "Dynamic", (235, 235, 235))
    found, _, truth = solved(tmp_path, POSES, simulator=with_blocks(POSES, wider))
    assert found["plate_size_m"] == pytest.approx([1.02, 0.7], abs=0.01)
    assert np.abs(found["plate_offset_m"]) == pytest.approx([0.06, 0], abs=0.01)
    assert_close(found, truth)


@pytest.mark.quick
def test_a_board_held_by_hand(tmp_path):
    hands = [Cuboid((0, y, 0), (0.03, 0.06, 0.05), "Pedestrians", (0, 0, 0)) for y in (-0.5, 0.5)]
    body = Cuboid((0.35, 0.1, -0.5), (0.12, 0.25, 0.9), "Pedestrians", (90, 60, 40))
    found, _, truth = solved(tmp_path, POSES, simulator=with_blocks(POSES, *hands, body))
    assert len(found["views"]) == 6
    assert_close(found, truth)


def test_a_board_flat_on_a_wall_is_named_as_the_cause(tmp_path):
    wall = Cuboid((0.103, 0, 0), (0.1, 3, 3), "Buildings", (200, 200, 200))
    record_boards(tmp_path / "bag", POSES, simulator=with_blocks(POSES, wall))
    result = run("calibrate", "board", tmp_path / "bag", "-o", tmp_path / "out.yaml", *BOARD)
    assert result.exit_code == 1
    assert "wall has no outline in a cloud: hold it 20 cm or more clear" in result.output


def test_one_view_flat_on_a_wall_is_left_out(tmp_path):
    poses = [*POSES, CarlaPose(5.1, 0, 1.9, roll=40)]
    street = yard(poses)
    wall = Cuboid((0.103, 0, 2), (0.1, 3, 2), "Buildings", (200, 200, 200))
    bodies = [*street.world.bodies, Body([wall], standing(CarlaPose(5.1)))]
    room = BuiltinSimulator(lambda _: street._replace(world=World(street.world.ego.motion, bodies)))
    found, _, truth = solved(tmp_path, poses, simulator=room)
    assert "wall" in reason(found, "000006")
    assert_close(found, truth)


def test_a_dense_lidar_that_drops_half_its_points(tmp_path):
    dense = {"channels": 128, "points_per_second": 128 * 512, "dropoff_general_rate": 0.45}
    found, _, truth = solved(tmp_path, POSES, "--board-size", "0.7x0.9", lidar=dense)
    assert_close(found, truth)


def test_a_wrong_pair_and_a_damaged_file_are_left_out(folder, unpacked, tmp_path):
    clouds = folder / "pointcloud" / "lidar"
    shutil.copy(clouds / "000000.pcd", clouds / "000001.pcd")
    (clouds / "000005.pcd").write_text("damaged")
    found, _ = calibrate("board", folder, tmp_path / "out.yaml", *BOARD)
    assert list(found["views"]) == ["000000", "000002", "000003", "000004"]
    assert "where the image shows the board" in reason(found, "000001")
    assert "cannot be read" in reason(found, "000005")
    assert_within_three_deviations(found, unpacked[1])


def test_only_a_real_gain_is_called_an_improvement(unpacked, tmp_path):
    folder, truth = unpacked
    found, printed = calibrate("board", folder, tmp_path / "same.yaml", *BOARD)
    assert not found["start"]["improved"]
    assert "no better than the recorded transform" in printed

    shifted = truth.copy()
    shifted[0, 3] += 0.1
    (tmp_path / "rough.yaml").write_text(yaml.safe_dump({"camera_from_lidar": shifted.tolist()}))
    options = *BOARD, "--initial", tmp_path / "rough.yaml", "--json"
    found, printed = calibrate("board", folder, tmp_path / "better.yaml", *options)
    assert json.loads(printed) == found
    assert found["start"]["improved"]
    assert found["start"]["error"] == pytest.approx(0.1, abs=0.005)
    overlays = tmp_path / "better_overlays"
    assert len(list(overlays.iterdir())) == 12
    assert (
        len({(overlays / f"000000_{when}.jpg").read_bytes() for when in ("before", "after")}) == 2
    )


def test_a_start_within_millimetres_is_not_improved_on(tmp_path):
    start = record_boards(tmp_path / "bag")
    start[0, 3] += 0.002
    (tmp_path / "near.yaml").write_text(yaml.safe_dump({"camera_from_lidar": start.tolist()}))
    options = *BOARD, "--initial", tmp_path / "near.yaml"
    found, _ = calibrate("board", tmp_path / "bag", tmp_path / "out.yaml", *options)
    assert found["held_out_centre_error_m"] < found["start"]["error"]
    assert not found["start"]["improved"]


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        (("--board", "7by5", "--square", "0.1"), 2, "as in 7x5"),
        (("--board", "7x5", "--square", "100"), 2, "takes metres"),
        (("--board", "7x5", "--square", "nan"), 2, "takes metres"),
        ((*BOARD, "--board-size", "900x700"), 2, "takes metres"),
        ((*BOARD, "--board-size", "0.5x0.4"), 2, "smaller than the pattern"),
        (
            (*BOARD, "--camera", "rear"),
            2,
            "no camera rear; there are: rgb",
        ),
        ((*BOARD, "--initial", "absent.yaml"), 2, "absent.yaml"),
        (("--board", "8x6", "--square", "0.1"), 1, "inner corners, not its squares"),
        (("--board", "7x5", "--square", "0.03"), 1, "See --square"),
    ],
)
def test_refusals_write_nothing(unpacked, tmp_path, options, code, words):
    result = run("calibrate", "board", unpacked[0], "-o", tmp_path / "out.yaml", *options)
    assert (result.exit_code, list(tmp_path.iterdir())) == (code, [])
    assert words in result.output


def test_missing_intrinsics_and_a_taken_output_are_refused(folder, tmp_path):
    shutil.rmtree(folder / "calibration")
    arguments = "calibrate", "board", folder, "-o", tmp_path / "out.yaml", *BOARD
    assert "--intrinsics" in run(*arguments).output
    (tmp_path / "out.yaml").write_text("mine")
    assert "never overwritten" in run(*arguments).output
    assert (tmp_path / "out.yaml").read_text() == "mine"


def test_parallel_boards_in_one_line_give_no_answer(tmp_path):
    record_boards(tmp_path / "bag", [CarlaPose(x, 0, 1.9, roll=40) for x in (3.3, 3.9, 4.6, 5.4)])
    result = run("calibrate", "board", tmp_path / "bag", "-o", tmp_path / "out.yaml", *BOARD)
    assert (result.exit_code, "undetermined" in result.output) == (1, True)


def test_a_wrong_square_size_is_noticed(unpacked, tmp_path):
    options = "--board", "7x5", "--square", "0.104"
    found, printed = calibrate("board", unpacked[0], tmp_path / "out.yaml", *options)
    assert "improves" not in printed and "Keep the recorded transform" in printed
    suggested = re.search(r"squares of ([\d.]+) m", " ".join(found["warnings"]))
    assert float(suggested[1]) == pytest.approx(0.1, abs=0.001)


def test_an_image_whose_cloud_is_misnamed_is_reported(folder, tmp_path):
    (cloud,) = folder.glob("pointcloud/*/000002.pcd")
    cloud.rename(cloud.with_name("2.pcd"))
    found, _ = calibrate("board", folder, tmp_path / "board.yaml", *BOARD)
    assert any("could not be paired" in text and "000002.png" in text for text in found["warnings"])
    # Intrinsics need no cloud.
    assert "000002" in calibrate("camera", folder, tmp_path / "camera.yaml", *BOARD)[0]["views"]


def test_a_camera_on_another_clock_takes_the_matching_options(unpacked, tmp_path):
    bag = faults.restamped(unpacked[0].with_name("bag"), tmp_path, "rgb/image", 300)
    refused = run("calibrate", "board", bag, "-o", tmp_path / "out.yaml", *BOARD)
    assert (refused.exit_code, "--threshold-ms" in refused.output) == (1, True)
    options = *BOARD, "--camera", "rgb", "--offset", "rgb=-0.3", "--end", 9
    found, _ = calibrate("board", bag, tmp_path / "out.yaml", *options)
    assert len(found["views"]) == 5
    assert_within_three_deviations(found, unpacked[1])
