"""Every field of CameraInfo, and which message is each image's."""

import cv2
import numpy as np
import pytest
import yaml

from carla_sync.api import Matching, open_dataset
from carla_sync.dataset.cameras.rectification import looks_rectified
from carla_sync.dataset.formats.intrinsics_files import read_intrinsics
from carla_sync.errors import BadInputError
from support import drives, streets
from support.data import public_data
from support.drives import pose
from support.foreign_bags import inspected, messages, run
from support.recordings import moved
from support.streets import BLANK, POINTS, SIZE, K, Recording, error_px, mounted, pixels_of

TRUTH = pixels_of(mounted())
BARREL = np.array([-0.3, 0.08, 0, 0, 0])


def codes(bag):
    return {finding["code"] for finding in inspected(bag)["findings"]}


def one_frame(folder, pixels=BLANK, topic="/cam/image_raw", **info):
    drive = Recording()
    drive.cloud(0)
    drive.image(0, pixels, topic=topic)
    drive.info(0, **info)
    return drive.write(folder)


def roi(x, y, width, height):
    return messages().make("sensor_msgs/RegionOfInterest", x, y, height, width, False)


FULL = np.array([[480, 0, 419], [0, 720, 328.5], [0, 0, 1]])
SAME_CAMERA = {
    "binned and cropped": {
        "k": FULL,
        "size": (900, 700),
        "binning_x": 2,
        "binning_y": 3,
        "roi": roi(100, 30, 640, 600),
    },
    "binning that K allows for": {"binning_x": 2, "binning_y": 2},
    "only P": {"k": np.zeros((3, 3)), "r": np.zeros(9), "p": np.c_[K, [0, 0, 0]]},
    "only K": {"r": np.zeros(9), "p": np.zeros(12), "distortion_model": ""},
    "no size": {"size": (0, 0)},
    "no frame": {"frame": ""},
    "a sloppy frame": {"frame": "head_camera"},
}


@pytest.mark.parametrize("way", SAME_CAMERA)
def test_all_ways_to_describe_one_camera_give_its_pixels_and_its_file(tmp_path, way):
    bag = one_frame(tmp_path, **SAME_CAMERA[way])
    assert error_px(bag, TRUTH) < 1e-3
    run("unpack", bag, "-o", tmp_path / "out")
    stored = yaml.safe_load((tmp_path / "out/calibration/cam_image_raw.yaml").read_text())
    assert (stored["image_width"], stored["image_height"]) == SIZE
    assert stored["camera_matrix"]["data"] == pytest.approx(K.ravel())


@pytest.mark.parametrize(
    "name", ["radtan", "Brown Conrady", "plumb-bob", "Kannala_Brandt4", "equi"]
)
def test_other_names_of_distortion_models(tmp_path, name):
    d, seen = np.array([-0.2, 0.05, 0.002, 0.001]), moved(mounted(), POINTS)[None]
    project = cv2.fisheye.projectPoints if name[0] in "Ke" else cv2.projectPoints
    truth = project(seen, np.zeros(3), np.zeros(3), K, d)[0].reshape(-1, 2)
    assert error_px(one_frame(tmp_path, d=d, distortion_model=name), truth) < 1e-3


@pytest.mark.parametrize(
    ("info", "cause"),
    [
        ({"size": (640, 400)}, "camera_info is for 640 x 400"),
        ({"distortion_model": "double_sphere", "d": [0.1, 0.5]}, "'double_sphere' is not one"),
    ],
)
def test_a_camera_info_that_cannot_be_used_is_named(tmp_path, info, cause):
    bag = one_frame(tmp_path, **info)
    assert cause in run("overlay", bag, "-o", tmp_path / "out", code=None)
    assert not (tmp_path / "out").exists() and "camera-info" in codes(bag)


@pytest.mark.parametrize("sent", ["with each image", "just after it", "on change", "unstamped"])
def test_a_zoom_gives_each_image_its_own_model(tmp_path, sent):
    drive, lenses = Recording(), [K @ np.diag([zoom, zoom, 1]) for zoom in (1, 1, 1, 1.3, 1.3, 0.8)]
    for number, k in enumerate(lenses):
        drive.cloud(number / 10)
        drive.image(number / 10)
        if sent != "on change" or number in (0, 3, 5):
            info = drive.info(number / 10 + 0.002 * (sent == "just after it"), k)
            if sent == "unstamped":
                info.header = messages().header(0, "camera")
    bag = drive.write(tmp_path)
    run("unpack", bag, "-o", tmp_path / "folder")
    drives.export("kitti", tmp_path / "kitti", bag)
    for number, k in enumerate(lenses):
        for source in (bag, tmp_path / "folder"):
            assert error_px(source, pixels_of(mounted(), k), number) < 1e-3
        table = drives.kitti_table(tmp_path / f"kitti/training/calib/{number:06d}.txt")
        assert table["P2"].reshape(3, 4)[:, :3] == pytest.approx(k)
    assert "camera-info-changes" in codes(bag)


def test_cameras_that_share_a_namespace_or_a_topic_get_their_own(tmp_path):
    drive, wide = Recording(), K @ np.diag([0.5, 0.5, 1])
    for frame in ("wide", "bare"):
        drive.link(0, "base_link", frame, streets.BASE_FROM_CAMERA, "/tf_static")
    drive.cloud(0)
    for frame in ("camera", "wide", "bare"):
        drive.image(0, frame=frame, topic=f"/rig/{frame}_image")
    drive.info(0, wide, "wide", "/rig/camera_info")
    drive.info(0.001, K, "camera", "/rig/camera_info")
    bag = drive.write(tmp_path)
    assert error_px(bag, TRUTH, camera="camera_image") < 1e-3
    assert error_px(bag, pixels_of(mounted(), wide), camera="wide_image") < 1e-3
    with open_dataset(bag) as dataset:
        assert dataset.streams["rig_bare_image"].intrinsics is None


def test_an_image_with_no_frame_takes_that_of_its_camera_info(tmp_path):
    drive = Recording()
    drive.cloud(0)
    drive.image(0, frame="")
    drive.info(0)
    assert error_px(drive.write(tmp_path), TRUTH) < 1e-3


def test_two_publishers_of_camera_info_are_refused(tmp_path):
    drive = Recording().sense(8)
    for number in range(8):
        drive.info(number / 10 + 0.031, 1.2 * K)
    bag = drive.write(tmp_path)
    assert "two publishers on /cam/camera_info" in run("overlay", bag, "-o", tmp_path / "o", code=2)
    assert "camera-info" in codes(bag)


def test_a_frame_named_after_the_second_camera_holds_its_baseline(tmp_path):
    drive, right, frame = Recording(), pose((0.2, 0, 0)), "camera_infra2_optical_frame"
    drive.link(0, "base_link", frame, streets.BASE_FROM_CAMERA @ right, "/tf_static")
    del drive.records[1]
    drive.cloud(0)
    drive.image(0, frame=frame, topic="/camera/infra2/image_rect_raw")
    p = np.c_[K, [-0.2 * K[0, 0], 0, 0]]
    drive.info(0, frame=frame, topic="/camera/infra2/camera_info", p=p)
    assert error_px(drive.write(tmp_path), pixels_of(np.linalg.inv(right) @ mounted())) < 1e-3


def test_a_baseline_is_binned_with_the_rest_of_p(tmp_path):
    k = np.diag([2, 2, 1]) @ K
    info = {"k": k, "size": (640, 400), "p": np.c_[k, [-96, 0, 0]], "binning_x": 2, "binning_y": 2}
    bag = one_frame(tmp_path, **info)
    assert error_px(bag, pixels_of(pose((-96 / 480, 0, 0)) @ mounted())) < 1e-3


@pytest.mark.parametrize("image", ["image_rect", "image_raw"])
@pytest.mark.parametrize("holder", ["P", "tf", "both", "both, alone", "P, with a twin frame"])
def test_a_baseline_is_applied_once(tmp_path, holder, image):
    drive, right = Recording(), pose((0.2, 0, 0))
    frame = "camera" if holder == "P" else "second"
    if holder == "both, alone":
        drive.records.pop()
        drive.link(
            0, "base_link", frame := "right_eye", streets.BASE_FROM_CAMERA @ right, "/tf_static"
        )
    else:
        drive.link(0, "camera", "second", pose() if "twin" in holder else right, "/tf_static")
        drive.image(0, topic=f"/pair/left/{image}")
        drive.info(0, topic="/pair/left/camera_info")
    turn = pose(rotvec_deg=(0.5, -1, 0.3) if image == "image_raw" else (0, 0, 0))
    p = np.c_[K, [0 if holder == "tf" else -0.2 * K[0, 0], 0, 0]]
    drive.cloud(0)
    drive.image(0, frame=frame, topic=f"/pair/right/{image}")
    drive.info(0, frame=frame, topic="/pair/right/camera_info", p=p, r=turn[:3, :3])
    bag, truth = drive.write(tmp_path), pixels_of(turn.T @ np.linalg.inv(right) @ mounted())
    run("unpack", bag, "-o", tmp_path / "folder", "--topic", "right")
    for source in (bag, tmp_path / "folder"):
        assert error_px(source, truth, camera="right") < 1e-3
    assert not codes(bag)  # a stock ZED or RealSense has the baseline in both
    # As 0.1.0 read and wrote it: to a raw image's lens, or to where P counts its baseline from.
    is_first = image == "image_rect" and holder != "tf"
    stored = mounted() if is_first else turn.T @ np.linalg.inv(right) @ mounted()
    on_tf = mounted() if holder.startswith("P") else np.linalg.inv(right) @ mounted()
    for matrix, keys in ((stored, {}), (on_tf, {"like_tf": True})):
        file = drives.extrinsics_file(tmp_path / "e.yaml", matrix, **keys)
        assert error_px(tmp_path / "folder", truth, extrinsics=file) < 1e-3
    if holder == "both, alone":
        file = drives.extrinsics_file(tmp_path / "e.yaml", stored)
        run("rewrite", bag, "-o", tmp_path / "new", "--extrinsics", file)
        assert error_px(tmp_path / "new", truth) < 1e-3


@pytest.mark.parametrize("topic", ["/cam/image_raw", "/cam/image_rect", "/cam/image"])
@pytest.mark.parametrize("is_rectified", [True, False])
def test_straight_edges_show_whether_an_image_is_rectified(tmp_path, topic, is_rectified):
    p = K @ np.diag([0.85, 0.85, 1])
    pixels = streets.photo(p) if is_rectified else streets.photo(K, BARREL)
    bag = one_frame(tmp_path, pixels, topic, d=BARREL, p=np.c_[p, [0, 0, 0]])
    raw = cv2.projectPoints(moved(mounted(), POINTS), np.zeros(3), np.zeros(3), K, BARREL)[0][:, 0]
    truth, other = (pixels_of(mounted(), p), raw)[:: 1 if is_rectified else -1]
    said = run("unpack", bag, "-o", tmp_path / "folder") + run("overlay", bag, "-o", tmp_path / "o")
    assert error_px(bag, truth) < 1e-3 and error_px(tmp_path / "folder", truth) < 1e-3
    assert error_px(bag, other, rectified=not is_rectified) < 1e-3
    assert ("Despite its name" in said) == (is_rectified != ("rect" in topic))


def test_real_photos_are_judged_rightly():
    folder = public_data("checkerboard/opencv_left")
    info = read_intrinsics(folder / "left_intrinsics.yml")
    for file in folder.glob("*.jpg"):
        photo = cv2.imread(str(file))
        assert looks_rectified(info, photo) is False
        assert looks_rectified(info, cv2.undistort(photo, info.k, info.d)) is True


@pytest.mark.parametrize("blank", [False, True])
def test_kitti_as_kitti2bag_writes_it_in_all_four_cameras(tmp_path, blank):
    image, cloud, _, rectified_from_lidar = drives.kitti_frame("raw")
    table = drives.kitti_table(public_data("frames/kitti_raw/2011_09_26/calib_cam_to_cam.txt"))
    drive, cloud = Recording(base=None), cloud[::5, :3].astype(float)
    drive.cloud(0, cloud)
    for n in range(4):
        k, d, r, p = (table[f"{key}_0{n}"] for key in ("K", "D", "R_rect", "P_rect"))
        camera_from_lidar = pose((p[3] / p[0], 0, 0)) @ rectified_from_lidar
        drive.link(0, "lidar", f"c{n}", np.linalg.inv(camera_from_lidar), "/tf_static")
        drive.image(0, image * (not blank), f"c{n}", f"/kitti/c{n}/image_raw")
        about = k.reshape(3, 3), f"c{n}", f"/kitti/c{n}/camera_info", image.shape[1::-1]
        drive.info(0, *about, d=d, r=r, p=p)
    bag = drive.write(tmp_path)
    for n in range(4):
        projection = drives.padded(table[f"P_rect_0{n}"].reshape(3, 4)) @ rectified_from_lidar
        assert error_px(bag, pixels_of(projection, np.eye(3), cloud), camera=f"c{n}") < 0.05


@pytest.mark.parametrize("pitch_deg", [0, 30])
def test_a_camera_frame_with_x_forward_is_turned(tmp_path, pitch_deg):
    drive, body = Recording().sense(), pose((0.9, -0.1, 1.5), (0, pitch_deg * 0.5, 5))
    drive.records[1] = drives.mount("base_link", "camera", body)
    bag = drive.write(tmp_path)
    truth = pixels_of(mounted(base_from_camera=body @ drives.OPTICAL_FROM_BODY.T))
    assert error_px(bag, truth) < 1e-3 and "not-optical" in codes(bag)


def test_a_camera_that_may_see_a_ceiling_and_one_in_base_link_are_refused(tmp_path):
    drive, ceiling = Recording(), np.vstack([POINTS, POINTS[:, ::-1]])
    drive.records[1] = drives.mount("base_link", "camera", streets.BASE_FROM_LIDAR)
    drive.cloud(0, ceiling)
    drive.image(0)
    drive.info(0)
    bag, truth = drive.write(tmp_path / "up"), pixels_of(np.eye(4), K, ceiling)
    assert "--camera-axes" in run("overlay", bag, "-o", tmp_path / "out", code=2)
    assert error_px(bag, truth, matching=Matching(camera_axes="optical")) < 1e-3
    drive = Recording()
    drive.cloud(0)
    drive.image(0, frame="base_link")
    drive.info(0, frame="base_link")
    with pytest.raises(BadInputError, match="not the camera's optical frame"):
        error_px(drive.write(tmp_path / "base"), TRUTH)


def test_an_export_in_which_no_point_lands_writes_nothing(tmp_path):
    drive = Recording().sense()
    backwards = pose(rotvec_deg=(0, 0, 180)) @ streets.BASE_FROM_CAMERA
    drive.records[1] = drives.mount("base_link", "camera", backwards)
    drive.move("odom", "base_link")
    bag = drive.write(tmp_path)
    for layout in ("kitti", "nuscenes"):
        said = run("export", bag, "--format", layout, "-o", tmp_path / "out", code=2)
        assert "No point of /lidar/points lands" in said and not (tmp_path / "out").exists()


def test_an_ordinary_bag_gets_no_finding_and_no_remark(tmp_path):
    drive = Recording().sense(8)
    drive.move("odom", "base_link")
    drive.move("map", "odom", lambda s: pose((round(s), 0, 0)), hz=5)
    bag = drive.write(tmp_path)
    assert codes(bag) == set()
    notes = drives.overlay(bag, tmp_path / "out")["notes"]
    assert notes[0] == "Motion was compensated with the poses of base_link in odom, from /tf."
    assert all("no point times" in note for note in notes[1:])
