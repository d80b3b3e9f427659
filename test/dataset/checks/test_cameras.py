"""Intrinsics that cannot be those of the images, and frames that are not optical."""

import numpy as np
import pytest

from carla_sync.api import Matching
from support import drives, real_rigs, streets
from support.drives import OPTICAL_FROM_BODY
from support.foreign_bags import messages, run
from support.moving_lidars import findings, parked, world_points
from support.recordings import moved
from support.streets import BASE_FROM_LIDAR, SIZE, K, Recording, error_px, mounted, pixels_of

inv = np.linalg.inv


def one_frame(folder, k=K, roi=(0, 0, 0, 0), binning=0, size=SIZE):
    drive = Recording()
    drive.cloud(0)
    drive.image(0)
    roi = messages().make("sensor_msgs/RegionOfInterest", *roi[:2], roi[3], roi[2], False)
    drive.info(0, k, size=size, roi=roi, binning_x=binning, binning_y=binning)
    return drive.write(folder)


def scaled(factor):
    return np.diag([factor, factor, 1]) @ K


@pytest.mark.parametrize(
    "info",
    [
        {"size": (640, 400), "binning": 2},
        {"size": (1280, 800), "binning": 4},
        {"size": (900, 700), "roi": (290, 250, 320, 200)},
        {"k": scaled(2), "binning": 2},
    ],
)
def test_the_principal_point_shows_whether_k_allows_for_binning(tmp_path, info):
    bag = one_frame(tmp_path, **info)
    run("unpack", bag, "-o", tmp_path / "folder")
    for source in (bag, tmp_path / "folder"):
        assert error_px(source, pixels_of(mounted())) < 1e-3
    assert findings(bag) == {"binning": "warning"}


@pytest.mark.parametrize("factor", [0.25, 0.5, 0.75, 1.5])
def test_intrinsics_of_a_resized_image_are_refused_by_every_job_that_projects(tmp_path, factor):
    bag, folder = one_frame(tmp_path, scaled(factor)), tmp_path / "folder"
    assert "The principal point" in run("unpack", bag, "-o", folder)
    for job in (["overlay", bag], ["overlay", folder], ["export", bag, "--format", "kitti"]):
        assert "--trust principal-point" in run(*job, "-o", tmp_path / "out", code=2)
    assert findings(bag) == {"principal-point": "error"} and not (tmp_path / "out").exists()
    trusting = Matching(trust=["principal-point"])
    assert error_px(folder, pixels_of(mounted(), scaled(factor)), matching=trusting) < 1e-3


def test_a_crop_may_have_its_principal_point_anywhere(tmp_path):
    no_sky, corner, full = K.copy(), K.copy(), K.copy()
    no_sky[1, 2], corner[:2, 2], full[:2, 2] = 20, (60, 40), (460, 340)
    assert not findings(one_frame(tmp_path / "a", no_sky))
    bag = one_frame(tmp_path, full, (400, 300, *SIZE), size=(920, 680))
    run("unpack", bag, "-o", tmp_path / "folder")
    for source in (bag, tmp_path / "folder"):
        assert error_px(source, pixels_of(mounted(), corner)) < 1e-3


@pytest.mark.parametrize("factor", [200, 0.004])
def test_an_absurd_focal_length_is_refused(tmp_path, factor):
    bag = one_frame(tmp_path, K @ np.diag([factor, factor, 1]))
    assert "field of view" in run("overlay", bag, "-o", tmp_path / "out", code=2)


@pytest.mark.parametrize(
    ("fov_deg", "published_per_width", "true_per_width"),
    [(90, -28.7168042, 0.5), (80, 6.36361343, 0.5958768)],
)
def test_carlas_native_focal_length_is_named(
    tmp_path, fov_deg, published_per_width, true_per_width
):
    """At 80 degrees it would pass for a telephoto lens."""
    k = K.astype(float)
    k[0, 0] = k[1, 1] = SIZE[0] * published_per_width
    said = " ".join(run("overlay", one_frame(tmp_path, k), "-o", tmp_path / "out", code=2).split())
    assert f"CARLA's native ROS 2 output gives for a fov of {fov_deg} degrees" in said
    assert f"= {SIZE[0] * true_per_width:.3f} with" in said


def under_a_ceiling(xyz):
    across = np.linspace(-2, 2, 60)
    return np.vstack(
        [xyz, np.dstack(np.broadcast_arrays(across, across[:, None], 3.0)).reshape(-1, 3)]
    )


def test_under_a_ceiling_the_image_shows_that_a_frame_has_x_forward(tmp_path):
    drive = Recording()
    drive.records[1] = drives.mount(
        "base_link", "camera", streets.BASE_FROM_CAMERA @ OPTICAL_FROM_BODY
    )
    xyz = under_a_ceiling(moved(inv(BASE_FROM_LIDAR), world_points(parked, 0)))
    drive.cloud(0, xyz)
    drive.image(0, streets.photo())
    drive.info(0)
    bag = drive.write(tmp_path)
    assert error_px(bag, pixels_of(mounted(), K, xyz)) < 0.01
    assert findings(bag) == {"not-optical": "warning"}


@pytest.mark.parametrize("name", ["kitti_object", "kitti_raw", "CAM_FRONT"])
def test_real_images_show_it_too(tmp_path, name):
    image, points, k, truth = dict(real_rigs.single_frames())[name]
    drive, xyz = Recording(base=None), under_a_ceiling(points[:, :3].astype(float))
    drive.link(0, "lidar", "camera", inv(truth) @ OPTICAL_FROM_BODY, "/tf_static")
    drive.cloud(0, xyz)
    drive.image(0, image)
    drive.info(0, k, size=image.shape[1::-1])
    assert error_px(drive.write(tmp_path), pixels_of(truth, k, xyz)) < 0.1


@pytest.mark.parametrize("info", [{"k": scaled(0.25)}, {"size": (500, 123)}, {"k": scaled(-1)}])
@pytest.mark.parametrize("bad", ["cam", "rear"])
def test_kitti_is_refused_only_for_the_camera_that_it_would_export(tmp_path, info, bad):
    drive = Recording()
    backwards = drives.pose(rotvec_deg=(0, 0, 180)) @ streets.BASE_FROM_CAMERA
    drive.link(0, "base_link", "rear", backwards, "/tf_static")
    drive.cloud(0)
    for name, frame in (("cam", "camera"), ("rear", "rear")):
        drive.image(0, frame=frame, topic=f"/{name}/image_raw")
        drive.info(0, frame=frame, topic=f"/{name}/camera_info", **(info if name == bad else {}))
    job = "export", drive.write(tmp_path), "--format", "kitti", "-o", tmp_path / "out"
    if bad == "rear":
        assert "image_2 is cam" in run(*job)
    else:
        assert "cam" in run(*job, code=2)
