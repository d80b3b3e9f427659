import cv2
import numpy as np
import pytest
import yaml

from carla_sync.dataset.formats.intrinsics_files import read_intrinsics
from carla_sync.errors import BadInputError
from support.data import public_data
from support.drives import kitti_table

K = [[30, 0, 15.5], [0, 30, 11.5], [0, 0, 1]]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"camera_matrix": np.transpose(K).tolist()}, "row by row"),
        ({"dist_coeffs": [-0.3, 0.1, 0, 0, 0]}, "dist_coeffs would be ignored"),
        ({"D": [-0.3, 0.1, 0, 0, 0]}, "D would be ignored"),
    ],
)
def test_intrinsics_that_would_be_misread_are_refused(tmp_path, entries, cause):
    info = {"image_width": 32, "image_height": 24, "camera_matrix": K, "distortion_model": "none"}
    (file := tmp_path / "camera.yaml").write_text(yaml.safe_dump(info))
    assert read_intrinsics(file).k.tolist() == K
    file.write_text(yaml.safe_dump(info | entries))
    with pytest.raises(BadInputError, match=cause):
        read_intrinsics(file)


D = [-0.3, 0.1, 0.001, 0.002, 0.01]


@pytest.mark.parametrize("suffix", ["yml", "xml", "json"])
@pytest.mark.parametrize(
    "keys", [("camera_matrix", "distortion_coefficients"), ("K", "distCoeffs")]
)
def test_opencvs_file_storage(tmp_path, suffix, keys):
    storage = cv2.FileStorage(str(file := tmp_path / f"c.{suffix}"), cv2.FILE_STORAGE_WRITE)
    for key, matrix in zip(keys, (K, D), strict=True):
        storage.write(key, np.array(matrix, float))
    storage.release()
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    found = read_intrinsics(file, size=(32, 24))
    assert (found.k.tolist(), found.d.tolist(), found.size) == (K, D, (32, 24))


def test_opencvs_own_sample_file():
    found = read_intrinsics(public_data("checkerboard/opencv_left/left_intrinsics.yml"))
    assert found.k[0].tolist() == pytest.approx([535.916, 0, 342.283], abs=1e-3)


def test_a_kalibr_chain_gives_the_camera_that_is_named(tmp_path):
    first = {"intrinsics": [30, 30, 15.5, 11.5], "resolution": [32, 24], "distortion_coeffs": D[:4]}
    chain = {
        "cam0": first | {"distortion_model": "radtan", "rostopic": "/left/image_raw"},
        "cam1": first | {"distortion_model": "equidistant", "rostopic": "/right/image_raw"},
        "cam2": first | {"camera_model": "omni"},
    }
    (file := tmp_path / "camchain.yaml").write_text(yaml.safe_dump(chain))
    for name, model in (
        ("cam0", "plumb_bob"),
        ("right", "equidistant"),
        ("left_image_raw", "plumb_bob"),
    ):
        found = read_intrinsics(file, name)
        assert (found.k.tolist(), found.d.tolist(), found.distortion_model) == (K, D[:4], model)
    for name, cause in (("front", "cam0, cam1, cam2"), ("cam2", "model omni")):
        with pytest.raises(BadInputError, match=cause):
            read_intrinsics(file, name)


def test_kittis_files_give_raw_or_rectified_by_the_images_size():
    file = public_data("frames/kitti_raw/2011_09_26/calib_cam_to_cam.txt")
    table = kitti_table(file)
    assert (read_intrinsics(file, "image_03").p.ravel() == table["P_rect_03"]).all()
    raw = read_intrinsics(file, "image_01", (1392, 512))
    assert (raw.k.ravel() == table["K_01"]).all() and (raw.d == table["D_01"]).all()
    file = public_data("frames/kitti_object/calib/000000.txt")
    assert (
        read_intrinsics(file, "image_2", (1224, 370)).p.ravel() == kitti_table(file)["P2"]
    ).all()
