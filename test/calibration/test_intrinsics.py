"""`calibrate camera` against published intrinsics and corners made by OpenCV's own models."""

import re
import shutil

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from carla_sync.calibration.checkerboard import Checkerboard
from carla_sync.calibration.intrinsics import fit_intrinsics
from carla_sync.calibration.views import BoardView, FrameLedger
from carla_sync.dataset.formats.intrinsics_files import read_intrinsics
from support.boards import calibrate, reason, run
from support.data import public_data

PATTERN = Checkerboard(9, 6, 0.05)
K = np.array([[420.0, 0, 650], [0, 424, 470], [0, 0, 1]])
FISHEYE_D = np.array([-0.03, 0.02, -0.01, 0.002])
PINHOLE_D = np.array([-0.1, 0.02, 0.001, -0.002, 0])


def made_views(fisheye, count=15, bearing_deg=35, tilt_deg=30, distance_m=0.7):
    rng, views = np.random.default_rng(1), []
    for i in range(count):
        aim = Rotation.from_euler(
            "xy", rng.uniform(-1, 1, 2) * bearing_deg * [0.7, 1], degrees=True
        )
        tilt = Rotation.from_euler("xy", rng.uniform(-1, 1, 2) * tilt_deg, degrees=True)
        pose = (aim * tilt if tilt_deg else tilt).as_rotvec(), aim.apply([0, 0, distance_m])
        project, d = (cv2.fisheye, FISHEYE_D) if fisheye else (cv2, PINHOLE_D)
        corners_px = project.projectPoints(PATTERN.corners_m[None], *pose, K, d)[0].reshape(-1, 2)
        corners_px += rng.normal(0, 0.1, corners_px.shape)
        views.append(BoardView(i, f"v{i}", corners_px, (1280, 960)))
    return views


def fitted(views, model):
    return fit_intrinsics(views, PATTERN, model, FrameLedger([view.name for view in views]))


def parameters(camera):
    return np.append(camera.k[(0, 1, 0, 1), (0, 1, 2, 2)], camera.d)


@pytest.mark.slow
def test_real_photos_give_the_published_focal_length(tmp_path):
    photos = public_data("checkerboard/opencv_left")
    published = re.search(
        r"camera_matrix:.*?\[\s*([^,]+),", (photos / "left_intrinsics.yml").read_text(), re.S
    )
    found, printed = calibrate("camera", photos, tmp_path / "left.yaml", "--board", "9x6")
    written = read_intrinsics(tmp_path / "left.yaml")
    assert written.k.diagonal()[:2] == pytest.approx([float(published[1])] * 2, rel=0.01)
    assert (written.width, written.height, written.distortion_model) == (640, 480, "plumb_bob")
    assert found["rms_px"] < found["held_out_rms_px"] < 0.5
    assert len(found["views"]) == 9
    assert "left14.jpg" in printed
    assert len(list((tmp_path / "left_overlays").iterdir())) == 18


def test_every_image_of_a_folder_is_used_or_named(tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    for photo in public_data("checkerboard/opencv_left").glob("left0[1-5].jpg"):
        shutil.copyfile(photo, photos / photo.name)
    shutil.copyfile(photos / "left01.jpg", photos / "left01_twin.jpg")
    larger = cv2.resize(cv2.imread(str(photos / "left02.jpg")), (800, 600))
    cv2.imwrite(str(photos / "other.png"), larger)
    cv2.imwrite(str(photos / "blank.png"), np.zeros((480, 640), np.uint16))
    (photos / "broken.png").write_text("no image")
    found, _ = calibrate("camera", photos, tmp_path / "out.yaml", "--board", "6x9")
    assert len(found["views"]) == 4
    assert "repeats" in reason(found, "left01_twin.jpg")
    assert "not 640x480" in reason(found, "other.png")
    assert "no whole 6x9 board" in reason(found, "blank.png")
    assert "cannot be read" in reason(found, "broken.png")

    result = run(
        "calibrate", "board", photos, "-o", tmp_path / "x", "--board", "9x6", "--square", 1
    )
    assert (result.exit_code, "pointcloud" in result.output) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("fisheye", [False, True])
def test_the_lens_model_is_recognised_and_recovered(fisheye):
    views = made_views(fisheye, bearing_deg=55 if fisheye else 35)
    result = fitted(views, None)
    assert result.camera.model == ("equidistant" if fisheye else "plumb_bob")
    truth = [420, 424, 650, 470, *(FISHEYE_D if fisheye else PINHOLE_D)]
    deviations = np.hstack([value for _, value in result.standard_deviations])
    assert (abs(parameters(result.camera) - truth) < 3 * deviations).all()
    assert deviations[:4].max() < 2
    assert result.rms_px == pytest.approx(0.1 * 2**0.5, rel=0.1)


def test_a_pinhole_is_the_one_that_opencv_finds():
    views = made_views(False, count=6)
    corners_m = [PATTERN.corners_m.astype(np.float32)] * len(views)
    corners_px = [view.corners_px.astype(np.float32) for view in views]
    rms_px, k, d, _, _ = cv2.calibrateCamera(corners_m, corners_px, (1280, 960), None, None)
    result = fitted(views, "pinhole")
    assert result.rms_px == pytest.approx(rms_px, rel=1e-3)
    assert result.camera.k == pytest.approx(k, abs=0.02)
    assert result.camera.d == pytest.approx(d.ravel(), abs=1e-4)


def test_a_bent_board_is_left_out():
    views = made_views(False)
    views[4].corners_px[:9] += 9
    result = fitted(views, "pinhole")
    assert result.left_out == {"its corners fit far worse than the other views'": ["v4"]}
    assert result.camera.k[0, 0] == pytest.approx(420, rel=0.005)


def test_square_on_views_in_the_middle_determine_no_focal_length():
    views = made_views(False, count=6, bearing_deg=10, tilt_deg=0, distance_m=1.0)
    result = fitted(views, "pinhole")
    assert {"fx", "fy"} <= set(result.undetermined)
    assert "low-coverage" in [warning.code for warning in result.warnings]


@pytest.mark.parametrize("fisheye", [False, True])
def test_boards_in_the_middle_of_a_wide_lens_leave_its_model_open(fisheye):
    result = fitted(made_views(fisheye, count=10, bearing_deg=14, distance_m=0.9), None)
    assert result.coverage < 0.12 and "distortion_model" in result.undetermined
    assert result.camera.model == ("equidistant" if fisheye else "plumb_bob")
    deviations = [value for _, value in result.standard_deviations][:4]
    assert (
        abs(parameters(result.camera)[:4] - [420, 424, 650, 470]) < 3 * np.array(deviations)
    ).all()
