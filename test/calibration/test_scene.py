"""`calibrate scene` against the datasets' own calibrations and the simulator's mounts."""

import cv2
import numpy as np
import pytest
import yaml

from support import faults
from support.boards import calibrate, errors, run, true_transform
from support.drives import kitti_frame, nuscenes_frame, pose
from support.recordings import Recorded


def real_frames():
    """By name: the image, x y z and intensity, K, and camera from LiDAR."""
    for name in ("object", "raw"):
        image, points, p, rectified_from_lidar = kitti_frame(name)
        baseline = pose(np.linalg.solve(p[:, :3], p[:, 3]))
        yield f"kitti_{name}", (image, points, p[:, :3], baseline @ rectified_from_lidar)
    info, points, images = nuscenes_frame()
    for name, camera in info["images"].items():
        calibration = np.array(camera["cam2img"]), np.array(camera["lidar2cam"])
        yield name, (images[name], points[:, :4], *calibration)


def write_folder(folder, image, points, k):
    for part in ("image", "pointcloud", "calibration"):
        (folder / part).mkdir(parents=True)
    cv2.imwrite(str(folder / "image/0.png"), image)
    layout = [(name, "f4") for name in ("x", "y", "z", "intensity")]
    np.save(folder / "pointcloud/0.npy", np.ascontiguousarray(points).view(layout)[:, 0])
    height, width = image.shape[:2]
    lens = {"image_width": width, "image_height": height, "camera_matrix": k.ravel().tolist()}
    (folder / "calibration/camera.yaml").write_text(yaml.safe_dump(lens))
    return folder


def start_file(path, truth, turn_deg=(0, 0, 0), shift_m=(0, 0, 0)):
    start = pose(rotvec_deg=turn_deg) @ truth
    start[:3, 3] = truth[:3, 3] + shift_m
    path.write_text(yaml.safe_dump({"camera_from_lidar": start.tolist()}))
    return "--initial", path


def assert_no_confident_number(found, printed):
    nothing = {"rotation_deg": [None] * 3, "translation_m": [None] * 3, "time_offset_s": None}
    assert found["standard_deviations"] == nothing
    assert (found["stands_out"], found["time_offset_s"]) == (False, None)
    assert [weak["deviation"] for weak in found["undetermined"]] == [None] * 6
    assert "+/-" not in printed
    assert "This improves" not in printed


@pytest.fixture(scope="module")
def kitti(tmp_path_factory):
    _, (image, points, k, truth) = next(real_frames())
    return write_folder(tmp_path_factory.mktemp("kitti"), image, points, k), truth


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    folder, sensors = tmp_path_factory.mktemp("drive") / "bag", (faults.lidar(), faults.camera())
    faults.drive(folder, *sensors, duration=9, seed=11, traffic_density=0.5)
    return folder, true_transform(Recorded(folder), "rgb", "lidar")


def test_real_frames_from_two_degrees_off(tmp_path):
    rng, misses_deg = np.random.default_rng(1), {"kitti": [], "nuscenes": []}
    confident = set()
    for name, (image, points, k, truth) in real_frames():
        folder = write_folder(tmp_path / name, image, points, k)
        for trial, axis in enumerate(rng.normal(size=(3, 3))):
            start = start_file(tmp_path / "start.yaml", truth, 2 * axis / np.linalg.norm(axis))
            found, printed = calibrate("scene", folder, tmp_path / f"{name}{trial}.yaml", *start)
            turn_deg, shift_m = errors(found, truth)
            misses_deg["kitti" if "kitti" in name else "nuscenes"].append(np.linalg.norm(turn_deg))
            assert abs(shift_m).max() < 1e-6
            assert found["time_offset_s"] is None
            assert found["standard_deviations"]["translation_m"] == [None] * 3
            assert found["start"]["improved"]
            if found["stands_out"]:
                confident.add(name)
                deviations_deg = np.array(found["standard_deviations"]["rotation_deg"])
                assert (abs(turn_deg) < 4 * deviations_deg).all()
            else:
                assert_no_confident_number(found, printed)
    assert confident >= {"kitti_object", "kitti_raw", "CAM_FRONT", "CAM_BACK", "CAM_BACK_LEFT"}
    assert max(map(np.median, misses_deg.values())) < 0.37


def test_a_true_start_is_kept(kitti, tmp_path):
    folder, truth = kitti
    start = start_file(tmp_path / "start.yaml", truth)
    found, printed = calibrate("scene", folder, tmp_path / "out.yaml", *start)
    assert not found["start"]["improved"]
    assert "nothing better" in printed
    assert np.allclose(found["camera_from_lidar"], truth, atol=1e-6)
    assert len(list((tmp_path / "out_overlays").iterdir())) == 2


def test_a_start_out_of_reach_is_not_passed_off_as_a_result(kitti, tmp_path):
    folder, truth = kitti
    start = start_file(tmp_path / "start.yaml", truth, (0, 15, 0))
    result = run("calibrate", "scene", folder, "-o", tmp_path / "out.yaml", *start)
    assert "chance" in result.output


def test_a_clear_peak_past_the_rim_is_confident(kitti, tmp_path):
    folder, truth = kitti
    start = start_file(tmp_path / "start.yaml", truth, (0, 4.2, 0))
    found, _ = calibrate("scene", folder, tmp_path / "out.yaml", *start)
    assert found["stands_out"]
    assert np.linalg.norm(errors(found, truth)[0]) < 0.37


def test_a_high_chance_peak_past_the_rim_is_not_confident(tmp_path):
    image, points, k, truth = dict(real_frames())["kitti_raw"]
    folder = write_folder(tmp_path / "frame", image, points, k)
    start = start_file(tmp_path / "start.yaml", truth, (-14.84, 4.57, -0.55))
    result = run("calibrate", "scene", folder, "-o", tmp_path / "out.yaml", *start)
    assert "chance" in result.output
    assert "+/-" not in result.output


def test_a_drive_from_nine_degrees_off_is_found_from_the_nearest_pan_and_tilt(drive, tmp_path):
    start = start_file(tmp_path / "start.yaml", drive[1], (5, -5, 5.5))
    bag = faults.restamped(drive[0], tmp_path, "rgb", 40)
    found, _ = calibrate("scene", bag, tmp_path / "out.yaml", *start, "--frames", 6)
    assert found["stands_out"] and np.linalg.norm(errors(found, drive[1])[0]) < 0.37
    assert found["time_offset_s"] == pytest.approx(-0.04, abs=0.003)


def test_a_drive_from_sixteen_degrees_off_gives_no_confident_number(drive, tmp_path):
    start = start_file(tmp_path / "start.yaml", drive[1], (9, -9, 10))
    bag = faults.restamped(drive[0], tmp_path, "rgb", 40)
    result = run("calibrate", "scene", bag, "-o", tmp_path / "out.yaml", *start, "--frames", 6)
    assert "chance" in result.output
    assert "+/-" not in result.output


def test_too_few_points_are_named_as_a_cause(tmp_path):
    _, (image, points, k, truth) = next(real_frames())
    folder = write_folder(tmp_path / "frame", image, points[::400], k)
    start = start_file(tmp_path / "start.yaml", truth)
    result = run("calibrate", "scene", folder, "-o", tmp_path / "out.yaml", *start)
    assert (result.exit_code, "more points a sweep" in result.output) == (1, True)


def test_a_missing_or_inverted_start_is_named(kitti, tmp_path):
    folder, truth = kitti
    result = run("calibrate", "scene", folder, "-o", tmp_path / "out.yaml")
    assert (result.exit_code, "--initial" in result.output) == (2, True)
    start = start_file(tmp_path / "start.yaml", np.linalg.inv(truth))
    assert run("calibrate", "scene", folder, "-o", tmp_path / "out.yaml", *start).exit_code == 1
    assert not (tmp_path / "out.yaml").exists()


@pytest.mark.parametrize(("late_ms", "shift_m"), [(30, 0.0), (-73, 0.1)])
def test_a_drive_gives_the_time_offset(drive, tmp_path, late_ms, shift_m):
    bag, truth = faults.restamped(drive[0], tmp_path, "rgb", late_ms), drive[1]
    start = start_file(tmp_path / "start.yaml", truth, (1.2, -1.1, 1.1), [shift_m] * 3)
    found, _ = calibrate("scene", bag, tmp_path / "out.yaml", *start)
    turn_deg, left_m = errors(found, truth)
    assert found["time_offset_s"] == pytest.approx(-late_ms / 1e3, abs=0.003)
    assert np.linalg.norm(turn_deg) < 0.37
    assert np.linalg.norm(left_m) <= np.linalg.norm([shift_m] * 3) / 2 + 1e-6
    assert found["start"]["improved"]
    assert found["held_out_edge_gap_px"] < found["start"]["error"]


def test_a_wrong_clock_is_no_fault_of_a_true_start(drive, tmp_path):
    bag = faults.restamped(drive[0], tmp_path, "rgb", 40)
    found, _ = calibrate("scene", bag, tmp_path / "out.yaml")
    assert found["time_offset_s"] == pytest.approx(-0.04, abs=0.003)
    assert not found["start"]["improved"]
    assert np.allclose(found["camera_from_lidar"], drive[1], atol=1e-6)


def test_standing_still_gives_no_time_offset(tmp_path):
    bag = faults.drive(tmp_path / "bag", faults.lidar(), faults.camera(), autopilot=False)
    found, printed = calibrate("scene", bag, tmp_path / "out.yaml", "--frames", 5)
    assert found["time_offset_s"] is None
    assert "time offset is undetermined" in printed
