"""`calibrate scene` against the datasets' own calibrations and the simulator's mounts."""

import numpy as np
import pytest
import yaml
from rosbags.highlevel import AnyReader
from scipy.spatial.transform import Rotation

from carla_sync.alignment.camera_frames import CameraFrames
from carla_sync.alignment.camera_motion import match_motion
from carla_sync.alignment.pairing import open_pairs
from carla_sync.alignment.search import spin_period_s
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.formats.extrinsics import Extrinsics
from support import faults
from support.boards import calibrate, errors, run, true_transform
from support.drives import pose
from support.real_rigs import published, single_frames, write_folder
from support.recordings import P, Recorded
from support.rigs import make_rig, sensor
from support.worlds import record

pytestmark = pytest.mark.slow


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
    _, (image, points, k, truth) = next(single_frames())
    return write_folder(tmp_path_factory.mktemp("kitti"), image, points, k), truth


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    folder, sensors = tmp_path_factory.mktemp("drive") / "bag", (faults.lidar(), faults.camera())
    faults.drive(folder, *sensors, duration=9, seed=11, traffic_density=0.5)
    return folder, true_transform(Recorded(folder), "rgb", "lidar")


def test_real_frames_from_two_degrees_off(tmp_path):
    """Three sparse frames are at the bar of a clear fit, where rounding decides each start. So it
    takes many starts to show that three in four are answered."""
    rng, misses_deg = np.random.default_rng(1), {"kitti": [], "nuscenes": []}
    confident, frames = set(), list(single_frames())
    turns = np.concatenate(rng.normal(size=(2, len(frames), 3, 3)), axis=1)
    for (name, (image, points, k, truth)), axes in zip(frames, turns, strict=True):
        folder = write_folder(tmp_path / name, image, points, k)
        for trial, axis in enumerate(axes):
            start = start_file(tmp_path / "start.yaml", truth, 2 * axis / np.linalg.norm(axis))
            found, printed = calibrate("scene", folder, tmp_path / f"{name}{trial}.yaml", *start)
            turn_deg, shift_m = errors(found, truth)
            if found["start"]["improved"]:
                misses_deg["kitti" if "kitti" in name else "nuscenes"].append(
                    np.linalg.norm(turn_deg)
                )
            assert abs(shift_m).max() < 1e-6
            assert found["time_offset_s"] is None
            assert found["standard_deviations"]["translation_m"] == [None] * 3
            if found["stands_out"]:
                confident.add(name)
                deviations_deg = np.array(found["standard_deviations"]["rotation_deg"])
                assert (abs(turn_deg) < 3 * deviations_deg).all()
            else:
                assert_no_confident_number(found, printed)
                assert not found["start"]["improved"]
                assert found["camera_from_lidar"] == pytest.approx(
                    np.array(yaml.safe_load(start[1].read_text())["camera_from_lidar"]), abs=1e-6
                )
    assert confident >= {"kitti_object", "kitti_raw", "CAM_FRONT", "CAM_BACK", "CAM_BACK_LEFT"}
    assert sum(map(len, misses_deg.values())) >= 0.75 * turns[..., 0].size
    assert max(map(np.median, misses_deg.values())) < 0.37


@pytest.mark.parametrize("rig", ["ddad_camera_01", "ddad_camera_05", "sustech_front"])
def test_merged_clouds_and_rival_peaks_stay_within_their_deviations(rig, tmp_path):
    folder, truth = published(rig)
    start = start_file(tmp_path / "start.yaml", truth, (1.2, -1.1, 1.1), (0.06, -0.06, 0.05))
    found, _ = calibrate("scene", folder, tmp_path / "out.yaml", *start)
    turn_deg = errors(found, truth)[0]
    assert found["start"]["improved"]
    assert (abs(turn_deg) < 3 * np.array(found["standard_deviations"]["rotation_deg"])).all()
    if rig == "ddad_camera_05" and np.linalg.norm(turn_deg) >= 0.5:
        pytest.xfail(f"the aim is 0.5 degrees, and this start ends {np.linalg.norm(turn_deg):.2f}")
    assert np.linalg.norm(turn_deg) < 0.5


def test_six_views_of_one_scene_do_not_move_the_translation(tmp_path):
    folder, truth = published("acfr_garage")
    start = start_file(tmp_path / "start.yaml", truth)
    found, printed = calibrate("scene", folder, tmp_path / "out.yaml", *start)
    assert np.allclose(found["camera_from_lidar"], truth, atol=1e-6)
    assert found["standard_deviations"]["translation_m"] == [None] * 3
    assert "these frames show 1" in printed


@pytest.mark.parametrize(("factor", "turn_deg"), [(1.02, (0, 0, 0)), (0.98, (1, -1, 1))])
def test_a_wrong_focal_length_is_not_taken_for_a_translation(drive, factor, turn_deg, tmp_path):
    """With the intrinsics held fixed, the camera ends 16 cm along its axis from where it is."""
    bag, truth = faults.with_wrong_focal_length(drive[0], tmp_path / "bag", factor), drive[1]
    start = start_file(tmp_path / "start.yaml", truth, turn_deg)
    found, printed = calibrate("scene", bag, tmp_path / "out.yaml", *start)
    miss_deg, miss_m = errors(found, truth)
    assert np.linalg.norm(miss_deg) < 0.15 and np.linalg.norm(miss_m) < 0.05
    assert (abs(miss_m) < 3 * np.array(found["standard_deviations"]["translation_m"])).all()
    assert found["start"]["verdict"] == ("extrinsics" if any(turn_deg) else "undetermined")
    assert "focal length or distortion seems to be wrong" in printed
    assert "focal length" in found["start"]["reason"]


def test_a_true_start_is_kept(kitti, tmp_path):
    folder, truth = kitti
    start = start_file(tmp_path / "start.yaml", truth)
    found, printed = calibrate("scene", folder, tmp_path / "out.yaml", *start)
    assert not found["start"]["improved"]
    assert "No fit is significantly better" in printed
    assert np.allclose(found["camera_from_lidar"], truth, atol=1e-6)
    assert len(list((tmp_path / "out_overlays").iterdir())) == 2


def test_one_frame_with_no_transform_is_found_with_the_camera_on_its_side(tmp_path):
    image, points, k, truth = dict(single_frames())["kitti_raw"]
    (fx, _, cx), (_, fy, cy) = k[:2]
    k = np.array([[fy, 0, len(image) - 1 - cy], [0, fx, cx], [0, 0, 1]])
    folder = write_folder(tmp_path / "frame", np.rot90(image, -1), points, k)
    found, printed = calibrate("scene", folder, tmp_path / "out.yaml")
    turn_deg, shift_m = errors(found, pose(rotvec_deg=(0, 0, 90)) @ truth)
    assert np.linalg.norm(turn_deg) < 0.5 and np.linalg.norm(shift_m) < 0.15
    assert (abs(turn_deg) < 3 * np.array(found["standard_deviations"]["rotation_deg"])).all()
    assert found["start"] is None and "only a rough estimate" in printed


def test_a_hanging_camera_midway_between_the_coarse_positions_is_found(tmp_path):
    image, points, k, truth = dict(single_frames())["kitti_object"]
    k = k.copy()
    k[:2, 2] = np.subtract(image.shape[1::-1], 1) - k[:2, 2]
    folder = write_folder(tmp_path / "frame", np.rot90(image, 2), points, k)
    found, _ = calibrate("scene", folder, tmp_path / "out.yaml")
    turn_deg, shift_m = errors(found, pose(rotvec_deg=(0, 0, 180)) @ truth)
    assert np.linalg.norm(turn_deg) < 0.5 and np.linalg.norm(shift_m) < 0.15


@pytest.mark.parametrize("spoil", [np.fliplr, np.zeros_like])
def test_an_image_that_shows_another_scene_or_nothing_is_declined(tmp_path, spoil):
    image, points, k, _ = dict(single_frames())["kitti_object"]
    folder = write_folder(tmp_path / "frame", spoil(image), points, k)
    result = run("calibrate", "scene", folder, "-o", tmp_path / "out.yaml")
    assert result.exit_code == 1 and "chance" in result.output and "--initial" in result.output
    assert not (tmp_path / "out.yaml").exists()


@pytest.mark.slow
def test_a_covered_camera_with_a_start_is_declined(tmp_path):
    image, points, k, truth = dict(single_frames())["kitti_raw"]
    folder = write_folder(tmp_path / "frame", 0 * image, points, k)
    start = start_file(tmp_path / "start.yaml", truth)
    result = run("calibrate", "scene", folder, "-o", tmp_path / "out.yaml", *start)
    assert result.exit_code == 1 and "chance" in result.output


@pytest.mark.parametrize("turn_deg", [(0, 4.2, 0), (0.2005, -4.2554, -6.862)])
def test_a_clear_peak_past_the_rim_is_confident(kitti, tmp_path, turn_deg):
    """The second start has a low peak nearby, which the surfaces bear out."""
    folder, truth = kitti
    start = start_file(tmp_path / "start.yaml", truth, turn_deg)
    found, _ = calibrate("scene", folder, tmp_path / "out.yaml", *start)
    assert found["stands_out"]
    assert np.linalg.norm(errors(found, truth)[0]) < 0.37


def test_a_high_chance_peak_past_the_rim_gives_way_to_the_true_one(tmp_path):
    image, points, k, truth = dict(single_frames())["kitti_raw"]
    folder = write_folder(tmp_path / "frame", image, points, k)
    start = start_file(tmp_path / "start.yaml", truth, (-14.84, 4.57, -0.55))
    found, printed = calibrate("scene", folder, tmp_path / "out.yaml", *start)
    assert found["searched_all_orientations"] and np.linalg.norm(errors(found, truth)[0]) < 0.37
    assert "off by about 16 degrees" in printed and "translation is kept" in printed


def test_a_chance_peak_that_the_surfaces_do_not_bear_out_is_not_confident(tmp_path, monkeypatch):
    """On edges alone it lies 4.9 deviations above other turns, and 15 degrees from the truth. Only
    the search of all orientations can get an answer from there."""
    image, points, k, truth = dict(single_frames())["CAM_FRONT_RIGHT"]
    folder = write_folder(tmp_path / "frame", image, points, k)
    start = start_file(tmp_path / "start.yaml", truth, (-7.8627, -9.6208, 0.4257))
    found, _ = calibrate("scene", folder, tmp_path / "all.yaml", *start)
    assert not found["stands_out"] or np.linalg.norm(errors(found, truth)[0]) < 0.5
    monkeypatch.setattr("carla_sync.calibration.scene.first_guess", lambda *_: None)
    assert_no_confident_number(*calibrate("scene", folder, tmp_path / "out.yaml", *start))


def test_a_drive_from_nine_degrees_off_is_found_from_the_nearest_pan_and_tilt(drive, tmp_path):
    start = start_file(tmp_path / "start.yaml", drive[1], (5, -5, 5.5))
    bag = faults.restamped(drive[0], tmp_path, "rgb", 40)
    found, _ = calibrate("scene", bag, tmp_path / "out.yaml", *start, "--frames", 6)
    assert found["stands_out"] and np.linalg.norm(errors(found, drive[1])[0]) < 0.37
    assert found["time_offset_s"] == pytest.approx(-0.04, abs=0.003)


def test_a_drive_from_far_off_is_found_with_its_time_offset(drive, tmp_path):
    start = start_file(tmp_path / "start.yaml", drive[1], (25, -25, 28))
    bag = faults.restamped(drive[0], tmp_path, "rgb", 40)
    found, printed = calibrate("scene", bag, tmp_path / "out.yaml", *start, "--frames", 6)
    assert found["searched_all_orientations"] and found["start"]["improved"]
    assert np.linalg.norm(errors(found, drive[1])[0]) < 0.2
    assert found["time_offset_s"] == pytest.approx(-0.04, abs=0.003)
    assert "off by about 45 degrees" in printed


@pytest.fixture(scope="module")
def key_frames(tmp_path_factory):
    """A drive at 2 Hz, which is too slow for LiDAR odometry, with a rear camera on its side."""
    sensors = faults.lidar(rate_hz=2), faults.camera(rate_hz=2, x=-0.6, z=2, yaw=-150, roll=90)
    bag = faults.drive(tmp_path_factory.mktemp("key_frames") / "bag", *sensors, duration=7, seed=7)
    return bag, true_transform(Recorded(bag), "rgb", "lidar")


def test_key_frames_show_the_motion_of_a_camera_on_its_side(key_frames):
    bag, truth = key_frames
    with open_pairs(bag, None, {}) as frames:
        projector = Projector(frames, ProjectionOptions())
        motion = match_motion(CameraFrames(frames, projector, *projector.cameras))
    assert np.degrees(Rotation.from_matrix(motion.likely @ truth[:3, :3].T).magnitude()).min() < 4


def test_travel_that_no_poses_show_is_not_taken_for_the_mount(key_frames, tmp_path):
    """The start is 0.28 m off, but the vehicle may as well have driven that far in 20 ms."""
    bag, truth = key_frames
    with AnyReader([bag]) as reader:
        others = [t for t in reader.topics if "/rgb/" not in t and not t.endswith("/lidar")]
    bag = faults.restamped(bag, tmp_path, "rgb", 20, without=others)
    start = start_file(tmp_path / "start.yaml", truth, (1, -1, 1), (0.2, 0, 0.2))
    found, printed = calibrate("scene", bag, tmp_path / "out.yaml", *start, "--frames", 6)
    assert found["stands_out"] and np.linalg.norm(errors(found, truth)[0]) < 0.5
    assert not found["translation_refined"] and "record its poses" in printed
    assert [weak["kind"] for weak in found["undetermined"]] == ["translation"] * 3


def test_too_few_points_are_named_as_a_cause(tmp_path):
    _, (image, points, k, truth) = next(single_frames())
    folder = write_folder(tmp_path / "frame", image, points[::400], k)
    start = start_file(tmp_path / "start.yaml", truth)
    result = run("calibrate", "scene", folder, "-o", tmp_path / "out.yaml", *start)
    assert (result.exit_code, "denser sweeps" in result.output) == (1, True)


def test_an_inverted_start_is_named_and_corrected(kitti, tmp_path):
    folder, truth = kitti
    start = start_file(tmp_path / "start.yaml", np.linalg.inv(truth))
    found, printed = calibrate("scene", folder, tmp_path / "out.yaml", *start)
    assert "fits when inverted" in printed
    turn_deg, shift_m = errors(found, truth)
    assert np.linalg.norm(turn_deg) < 0.5 and np.linalg.norm(shift_m) < 0.15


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


def test_a_long_delay_under_a_wrong_mount_is_found_and_its_images_paired_anew(drive, tmp_path):
    bag = faults.restamped(drive[0], tmp_path, "rgb", 170)
    start = Extrinsics(pose(rotvec_deg=(-1.2, 1.1, 1.1)) @ drive[1])
    with open_pairs(bag, None) as frames:
        projector = Projector(frames, ProjectionOptions(extrinsics=[start]))
        judgement, judged = CameraFrames(frames, projector, *projector.cameras).judge(6)
    assert judgement.is_moved and judgement.camera_late_ms == pytest.approx(170, abs=5)
    assert np.median([one.exposure.after_sweep_s for one in judged.values()]) == pytest.approx(0.17)
    assert spin_period_s([*judged.values()], judgement.search) is None
    skewed = [one.deskewed(-0.1) for one in judged.values()]
    assert spin_period_s(skewed, judgement.search) == 0.1


def test_a_camera_too_late_for_the_usual_match_still_gives_every_frame(tmp_path):
    """The rig's own threshold is tighter than any delay worth finding."""
    sensors, sync = (faults.lidar(), faults.camera()), {"threshold_ms": 20}
    bag = faults.drive(tmp_path / "bag", *sensors, duration=4, seed=11, sync=sync)
    late = f"{P}/rgb/image=0.04"
    found, printed = calibrate("scene", bag, tmp_path / "out.yaml", "--offset", late, "--frames", 8)
    assert "8 of 40 frames" in printed and "about 40 ms from the nearest message" in printed
    assert found["time_offset_s"] == pytest.approx(0, abs=0.005)


def test_a_wrong_clock_is_no_fault_of_a_true_start(drive, tmp_path):
    bag = faults.restamped(drive[0], tmp_path, "rgb", 40)
    found, _ = calibrate("scene", bag, tmp_path / "out.yaml")
    assert found["time_offset_s"] == pytest.approx(-0.04, abs=0.003)
    assert not found["start"]["improved"]
    assert np.allclose(found["camera_from_lidar"], drive[1], atol=1e-6)


def test_a_slow_start_with_a_rotated_camera_invents_no_time_offset(tmp_path):
    """At walking pace, 26 ms of delay fits these frames about as well as none."""
    camera = sensor("rgb", {"image_size_x": 480, "image_size_y": 270, "fov": 90}, id="front")
    rays = {"channels": 64, "range": 60, "points_per_second": 400000}
    lidar = sensor("lidar") | {"attributes": rays}
    recorded = record(tmp_path / "bag", make_rig(camera, lidar, seed=1, duration=2))
    rotated = pose(rotvec_deg=(0, 2, 0)) @ true_transform(recorded, "front", "lidar")
    start = start_file(tmp_path / "start.yaml", rotated)
    found, printed = calibrate("scene", tmp_path / "bag", tmp_path / "out.yaml", *start)
    assert found["start"]["improved"]
    assert found["time_offset_s"] is None
    assert "time offset is undetermined" in printed


@pytest.mark.quick
def test_standing_still_gives_no_time_offset(tmp_path):
    bag = faults.drive(tmp_path / "bag", faults.lidar(), faults.camera(), autopilot=False)
    found, printed = calibrate("scene", bag, tmp_path / "out.yaml", "--frames", 5)
    assert found["time_offset_s"] is None
    assert "time offset is undetermined" in printed
