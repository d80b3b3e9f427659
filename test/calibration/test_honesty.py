"""Long checks that stated deviations hold. CARLA_SYNC_SOAK=1 runs them whole, and a fraction such
as 0.1 runs that share of the trials. With -s they print the figures of docs/measurements.md."""

import json
import math
import os
import time
from collections import Counter

import numpy as np
import pytest

from carla_sync.alignment.camera_frames import CameraFrames
from carla_sync.calibration.scene import calibrate_scene
from carla_sync.calibration.uncertainty import change_between
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.formats.extrinsics import Extrinsics, read_extrinsics
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.errors import CarlaSyncError
from support import faults
from support.boards import errors, run, true_transform
from support.data import public_data
from support.drives import extrinsics_file, pose
from support.real_rigs import KittiDrive, all_rigs, knocked
from support.recordings import Recorded

SHARE = min(float(os.environ.get("CARLA_SYNC_SOAK") or 0), 1)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SHARE, reason="set CARLA_SYNC_SOAK=1")]


def trials(count):
    return range(math.ceil(SHARE * count))


@pytest.fixture(scope="module")
def rigs(tmp_path_factory):
    return all_rigs(tmp_path_factory.mktemp("rigs"))


def answer(source, start, truth, scratch, **options):
    """Errors and deviations, in degrees and then metres. None if it declines."""
    initial = None if start is None else extrinsics_file(scratch / "e.yaml", start)
    try:
        found = calibrate_scene(source, initial=initial, **options)
    except CarlaSyncError:
        return None
    error = change_between(truth, found.sensor_from_lidar) * np.repeat([math.degrees(1), 1], 3)
    deviations = np.append(found.uncertainty.rotation_deg, found.uncertainty.translation_m)
    return (error, deviations) if found.is_clear else None


def is_honest(error, deviations):
    """A published calibration has an error of its own."""
    return (abs(error) <= 3 * deviations + np.repeat([0.1, 0.01], 3)).all()


def near_starts(truth, rng):
    """The published transform comes first."""
    return [truth, *(knocked(truth, rng, 2, 0.1) for _ in trials(20))]


def far_starts(truth, rng):
    return [None, *(knocked(truth, rng, deg, 0.1) for _ in trials(3) for deg in (10, 20, 45))]


def answers_by_rig(rigs, starts, scratch):
    rng, found = np.random.default_rng(100), {}
    for name, (folder, truth) in rigs.items():
        found[name] = [answer(folder, start, truth, scratch) for start in starts(truth, rng)]
        print(name, np.round([miss_deg(one) for one in found[name]], 2))
    return found


def miss_deg(found):
    return np.linalg.norm(found[0][:3]) if found else np.inf


def dishonest(answers):
    return [(name, a) for name, own in answers.items() for a in own if a and not is_honest(*a)]


def share_within_half_a_degree(answers, first=0):
    within = [miss_deg(one) < 0.5 for own in answers.values() for one in own[first:]]
    print(f"{sum(within)} of {len(within)} starts end within 0.5 degrees")
    return np.mean(within)


@pytest.fixture(scope="module")
def unseen_rigs():
    """Folders that were kept out of the method's development."""
    folders = sorted(public_data("unseen_rigs").iterdir())
    return {f.name: (f, read_extrinsics(f / "published.yaml").camera_from_lidar) for f in folders}


@pytest.fixture(scope="module")
def unseen_from_nearby(unseen_rigs, tmp_path_factory):
    return answers_by_rig(unseen_rigs, near_starts, tmp_path_factory.mktemp("starts"))


@pytest.fixture(scope="module")
def unseen_from_afar(unseen_rigs, tmp_path_factory):
    return answers_by_rig(unseen_rigs, far_starts, tmp_path_factory.mktemp("starts"))


def test_real_rigs_from_their_published_value_and_two_degrees_and_ten_cm_off(rigs, tmp_path):
    answers = answers_by_rig(rigs, near_starts, tmp_path)
    assert not dishonest(answers)
    assert share_within_half_a_degree(answers, first=1) >= 0.75


def test_real_rigs_from_far_off_and_from_no_transform(rigs, tmp_path):
    answers = answers_by_rig(rigs, far_starts, tmp_path)
    assert not dishonest(answers)
    if (share := share_within_half_a_degree(answers)) < 0.5:
        pytest.xfail(f"the aim is 50% within 0.5 degrees, and {share:.0%} are")


def test_unseen_rigs_get_no_confident_wrong_answer_from_nearby(unseen_from_nearby):
    assert not dishonest(unseen_from_nearby)


def test_unseen_rigs_get_no_confident_wrong_answer_from_afar(unseen_from_afar):
    assert not dishonest(unseen_from_afar)


def test_unseen_rigs_are_mostly_found_from_nearby(unseen_from_nearby):
    share = share_within_half_a_degree(unseen_from_nearby, first=1)
    assert share >= 0.5
    if share < 0.75:
        pytest.xfail(f"the aim is 75% within 0.5 degrees, and {share:.0%} are")


def test_half_of_the_unseen_rigs_are_found_from_afar(unseen_from_afar):
    assert share_within_half_a_degree(unseen_from_afar) >= 0.5


def test_no_published_mount_is_faulty_and_no_turned_one_aligned(rigs):
    def verdict(folder, mount):
        with open_frames(folder) as frames:
            projector = Projector(frames, ProjectionOptions(extrinsics=[Extrinsics(mount)]))
            return CameraFrames(frames, projector, *projector.cameras).judge()[0].verdict

    published, turned = Counter(), Counter()
    for number, (folder, truth) in enumerate(rigs.values()):
        published[verdict(folder, truth)] += 1
        turns_deg = np.roll(np.vstack([np.eye(3), -np.eye(3)]), number, axis=0)[
            : max(len(trials(6)), 3)
        ]
        turned.update(verdict(folder, pose(rotvec_deg=turn) @ truth) for turn in turns_deg)
    print(f"published: {published}, turned: {turned}")
    assert not published["extrinsics"] and not turned["aligned"]


def test_simulated_truth_lies_within_two_deviations(tmp_path):
    rng, found = np.random.default_rng(102), []
    for seed in trials(50):
        sensors = faults.lidar(), faults.camera(rate_hz=2)
        bag = faults.drive(tmp_path / str(seed), *sensors, duration=6, seed=500 + seed)
        truth = true_transform(Recorded(bag), "rgb", "lidar")
        found += filter(None, [answer(bag, knocked(truth, rng, 2, 0.1), truth, tmp_path)])
    error, deviations = np.moveaxis(found, 1, 0)
    within = np.mean(abs(error) <= 2 * deviations)
    turn_deg, shift_m = np.median(np.linalg.norm(error.reshape(-1, 2, 3), axis=2), axis=0)
    print(f"by direction: {np.mean(abs(error) <= 2 * deviations, axis=0).round(2)}")
    print(f"root mean square in deviations: {np.sqrt(np.mean((error / deviations) ** 2, axis=0))}")
    print(f"{len(found)} answers, {within:.1%} within; median {turn_deg:.2f} deg, {shift_m:.3f} m")
    assert len(found) >= 0.9 * len(trials(50)) and within >= 0.9
    if within > 0.98:
        pytest.xfail(f"the aim is at most 98% within two deviations, and {within:.1%} are")


def test_the_whole_kitti_drive_with_wrong_mounts_and_late_cameras(tmp_path):
    kitti, rng = KittiDrive(), np.random.default_rng(0)
    truths = kitti.camera_from_lidar
    late_ms = dict(zip(truths, (0, 90, 40, 150), strict=True))
    bag = kitti.write(tmp_path, {n: knocked(t, rng, 2, 0.1) for n, t in truths.items()}, late_ms)
    began_s = time.process_time()
    print(run("calibrate", "rig", bag, "-o", tmp_path / "out").output)
    print(f"{time.process_time() - began_s:.0f} s of CPU time")
    parts = json.loads((tmp_path / "out/rig.json").read_text())["parts"]
    cameras = {part["frame_id"]: part["calibration"] for part in parts if part["kind"] == "camera"}
    assert cameras.keys() == truths.keys()
    # A sweep is stamped as the LiDAR faces forward and triggers the cameras. KITTI's own image
    # stamps are later than that.
    left_ms = [
        1e3 * cameras[n]["time_offset_s"] + late_ms[n] + kitti.after_sweep_ms(n) for n in truths
    ]
    misses = np.array([np.linalg.norm(errors(cameras[n], truths[n]), axis=1) for n in truths])
    print(f"degrees and metres: {misses.round(3).tolist()}, ms: {np.round(left_ms, 1)}")
    deviations_ms = [1e3 * cameras[n]["standard_deviations"]["time_offset_s"] for n in truths]
    assert np.ptp(left_ms) < 5 and (np.abs(left_ms) < 3 * np.array(deviations_ms)).all()
    for name, truth in truths.items():
        stated = cameras[name]["standard_deviations"]
        deviations = np.append(stated["rotation_deg"], stated["translation_m"])
        assert is_honest(np.ravel(errors(cameras[name], truth)), deviations)
    if (np.abs(left_ms) >= 5).any() or (misses >= (0.1, 0.03)).any():
        pytest.xfail("the aim is 0.1 degrees, 3 cm and 5 ms for every camera")


def test_the_whole_kitti_drive_with_no_tf_and_no_poses(tmp_path):
    kitti = KittiDrive()
    truths = kitti.camera_from_lidar
    bag = kitti.write(tmp_path, truths, dict.fromkeys(truths, 0), has_poses=False, has_tf=False)
    began_s = time.process_time()
    print(run("calibrate", "rig", bag, "-o", tmp_path / "out").output)
    print(f"{time.process_time() - began_s:.0f} s of CPU time")
    parts = json.loads((tmp_path / "out/rig.json").read_text())["parts"]
    assert {part["outcome"] for part in parts} == {"found"}
    cameras = {part["frame_id"]: part["calibration"] for part in parts if part["kind"] == "camera"}
    for name, truth in truths.items():
        stated = cameras[name]["standard_deviations"]
        deviations = np.append(stated["rotation_deg"], stated["translation_m"])
        assert is_honest(np.ravel(errors(cameras[name], truth)), deviations)
    misses = np.array([np.linalg.norm(errors(cameras[n], truths[n]), axis=1) for n in truths])
    print(f"degrees and metres: {misses.round(3).tolist()}")
    assert (misses[:, 1] < 0.03).all()
    if (misses[:, 0] >= 0.1).any():
        pytest.xfail("the aim is 0.1 degrees for every camera")
