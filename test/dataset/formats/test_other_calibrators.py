"""Other tools' extrinsics files, against those tools' own formulas for projection."""

import json
import shutil

import cv2
import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from carla_sync.api import BadInputError, open_dataset
from carla_sync.dataset.formats.extrinsics import read_extrinsics
from support.data import public_data
from support.drives import OPTICAL_FROM_BODY, kitti_frame, kitti_table, padded, pose
from support.foreign_bags import run
from support.recordings import moved
from support.streets import POINTS, K, Recording, error_px, mounted, pixels_of

LIDAR_FROM_CAMERA = np.linalg.inv(mounted())
RAW = "frames/kitti_raw/2011_09_26"


def koide(path, results=None):
    turn = Rotation.from_matrix(LIDAR_FROM_CAMERA[:3, :3]).as_quat()
    found = {
        "init_T_lidar_camera": [0] * 6 + [1],
        "T_lidar_camera": [*LIDAR_FROM_CAMERA[:3, 3], *turn],
    }
    meta = {"image_topic": "/cam/image_raw", "points_topic": "N/A", "bag_names": ["a"]}
    path.write_text(json.dumps({"meta": meta, "results": results or found}))


def autoware(path):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    storage.write("CameraExtrinsicMat", LIDAR_FROM_CAMERA)
    storage.write("CameraMat", K)
    storage.release()


def words(matrix):
    return " ".join(f"{value:.9e}" for value in np.ravel(matrix))


def kitti_raw(path):
    turn, shift = words(mounted()[:3, :3]), words(mounted()[:3, 3])
    path.write_text(f"calib_time: 1-May-2020 11:37:16\r\nR: {turn}\r\nT: {shift}\r\n")


def kitti_odometry(path):
    path.write_text(f"P0: {words(padded(K)[:3])}\nTr: {words(mounted()[:3])}\n")


def kitti_tracking(path):
    turn = Rotation.from_rotvec([0.01, 0.02, 0]).as_matrix()
    path.write_text(f"R_rect {words(turn)}  \nTr_velo_cam {words(turn.T @ mounted()[:3])}  \n")


def kitti_with_tabs(path):
    path.write_text(f"Tr_velo_to_cam: {words(mounted()[:3])} \n".replace(" ", "\t"))


FILES = {
    "tabs.txt": kitti_with_tabs,
    "calib.json": koide,
    "autoware.yaml": autoware,
    "autoware.xml": autoware,
    "calib_velo_to_cam.txt": kitti_raw,
    "calib.txt": kitti_odometry,
    "0000.txt": kitti_tracking,
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_projects_and_rewrites_as_its_tool_means_it(tmp_path, name):
    FILES[name](file := tmp_path / name)
    bag = Recording(base=None).sense(1).write(tmp_path)
    assert error_px(bag, pixels_of(mounted()), extrinsics=file) < 1e-3
    run("rewrite", bag, "-o", tmp_path / "new", "--extrinsics", file)
    assert error_px(tmp_path / "new", pixels_of(mounted())) < 1e-3


@pytest.mark.parametrize(
    ("results", "cause"),
    [
        ({"init_T_lidar_camera_auto": [0] * 6 + [1]}, "finish the calibration"),
        ({"T_lidar_camera": [0] * 7}, "wrong size or values"),
        ({"T_lidar_camera": [0, 0, 1]}, "wrong size or values"),
    ],
)
def test_an_unfinished_or_edited_file_is_refused(tmp_path, results, cause):
    koide(tmp_path / "calib.json", results)
    with pytest.raises(BadInputError, match=cause):
        read_extrinsics(tmp_path / "calib.json")


def kitti_bag(folder, cameras):
    """`cameras` gives each one's size and the other fields of its camera_info."""
    drive = Recording(base=None)
    drive.cloud(0)
    for name, (size, fields) in cameras.items():
        drive.image(0, np.zeros((*size[::-1], 3), "u1"), name, f"/{name}/image")
        drive.info(0, frame=name, topic=f"/{name}/camera_info", size=size, **fields)
    return drive.write(folder)


def through(p, rectified_from_lidar):
    scaled = np.c_[moved(rectified_from_lidar, POINTS), np.ones(len(POINTS))] @ p.T
    return scaled[:, :2] / scaled[:, 2:]


@pytest.mark.parametrize("name", ["calib_velo_to_cam.txt", "calib_cam_to_cam.txt"])
def test_one_kitti_file_places_each_camera_raw_or_rectified(tmp_path, name):
    top, rectified_from_lidar = public_data(RAW), kitti_frame("raw")[3]
    table = kitti_table(top / "calib_cam_to_cam.txt")
    p2, p3 = (table[f"P_rect_0{n}"].reshape(3, 4) for n in (2, 3))
    k, d = table["K_03"].reshape(3, 3), table["D_03"]
    cameras = {
        "left": ((1242, 375), {"k": p2[:, :3], "p": p2}),
        "image_03": ((1242, 375), {"k": p3[:, :3]}),
        "raw": ((1392, 512), {"k": k, "d": d}),
    }
    first_from_lidar = padded(table["R_rect_00"].reshape(3, 3)).T @ rectified_from_lidar
    turn = cv2.Rodrigues(table["R_03"].reshape(3, 3))[0]
    truths = {
        "left": through(p2, rectified_from_lidar),
        "image_03": through(p3, rectified_from_lidar),
        "raw": cv2.projectPoints(moved(first_from_lidar, POINTS), turn, table["T_03"], k, d)[0][
            :, 0
        ],
    }
    bag = kitti_bag(tmp_path, cameras)
    run("rewrite", bag, "-o", tmp_path / "new", "--extrinsics", top / name)
    for camera, truth in truths.items():
        assert error_px(bag, truth, camera=camera, extrinsics=top / name) < 0.01
        assert error_px(tmp_path / "new", truth, camera=camera) < 0.01


def test_a_kitti_object_frame_projects_with_its_own_calib_file(tmp_path):
    top, (_, points, p, rectified_from_lidar) = (
        public_data("frames/kitti_object"),
        kitti_frame("object"),
    )
    shutil.copytree(top / "image_2", tmp_path / "image/image_2")
    shutil.copytree(top / "velodyne", tmp_path / "pointcloud/velodyne")
    shutil.copytree(top / "calib", tmp_path / "calibration")
    with open_dataset(tmp_path, extrinsics=top / "calib/000000.txt") as dataset:
        pixels, _, indices = dataset[0].project()
    scaled = np.c_[points[indices, :3], np.ones(len(indices))] @ (p @ rectified_from_lidar).T
    assert len(indices) > 500 and abs(pixels - scaled[:, :2] / scaled[:, 2:]).max() < 0.01


def test_half_of_kittis_calibration_is_refused_for_its_rectified_images(tmp_path):
    file = shutil.copy(public_data(RAW) / "calib_velo_to_cam.txt", tmp_path)
    centred = np.array([[720.0, 0, 620], [0, 720, 187], [0, 0, 1]])
    bag = kitti_bag(tmp_path, {"left": ((1242, 375), {"k": centred})})
    said = run("overlay", bag, "-o", tmp_path / "out", "--extrinsics", file, code=2)
    assert "put calib_cam_to_cam.txt beside it" in said


def test_a_sensor_kit_places_the_housings_and_tf_the_frames_in_them(tmp_path):
    joints = {
        "cam/camera_link": (0.9, -0.1, 1.5, 0.1, 0.05, -0.2),
        "top_base": (0.5, 0, 1.9, 0, 0, 0.1),
    }
    keys = "x", "y", "z", "roll", "pitch", "yaw"
    content = {"kit": {child: dict(zip(keys, v, strict=True)) for child, v in joints.items()}}
    (file := tmp_path / "sensor_kit_calibration.yaml").write_text(yaml.safe_dump(content))
    # As in URDF: roll about x first, then pitch about the fixed y, then yaw about the fixed z.
    camera, top = (
        pose(v[:3], (0, 0, np.degrees(v[5])))
        @ pose(rotvec_deg=(0, np.degrees(v[4]), 0))
        @ pose(rotvec_deg=(np.degrees(v[3]), 0, 0))
        for v in joints.values()
    )
    truth = pixels_of(OPTICAL_FROM_BODY @ np.linalg.inv(camera) @ top @ pose((0, 0, 0.06)))
    drive = Recording(base=None).sense(1)
    without_tf = drive.write(tmp_path / "bare")
    drive.link(0, "kit", "cam/camera_link", pose(), "/tf_static")
    drive.link(0, "cam/camera_link", "camera", OPTICAL_FROM_BODY.T, "/tf_static")
    drive.link(0, "top_base", "lidar", pose((0, 0, 0.06)), "/tf_static")
    bag = drive.write(tmp_path)
    assert error_px(bag, truth, extrinsics=file) < 1e-3
    run("rewrite", bag, "-o", tmp_path / "new", "--extrinsics", file)
    assert error_px(tmp_path / "new", truth) < 1e-3
    with pytest.raises(BadInputError, match="chain of transforms from lidar"):
        error_px(without_tf, truth, extrinsics=file)
