import struct
import tracemalloc

import cv2
import lzf
import numpy as np
import pytest

from carla_sync.dataset.formats.file_formats import load_image, load_points
from carla_sync.errors import BadInputError
from support.data import public_data

LAYOUT = [("x", "f4"), ("y", "f4"), ("z", "f8"), ("pad", "u1", 3), ("t", "u8"), ("n", "i2", 2)]
HEAD = (
    "FIELDS x y z _ t n\nSIZE 4 4 8 1 8 2\nTYPE F F F U U I\nCOUNT 1 1 1 3 1 2\nWIDTH 3\nHEIGHT 2\n"
)
CLOUD = np.zeros(6, LAYOUT)
CLOUD["x"], CLOUD["z"], CLOUD["n"] = np.arange(6), -0.25, (-3, 4)
CLOUD["t"] = 1_700_000_000_123_456_789
KEPT = ["x", "y", "z", "t", "n"]


def pcd(form):
    columns = b"".join(CLOUD[name].tobytes() for name in KEPT)
    packed = lzf.compress(columns)
    rows = "".join(f"{x} {y}\t{z} {t} {n[0]} {n[1]}\r\n" for x, y, z, t, n in CLOUD[KEPT])
    bodies = {
        "ascii": rows.encode(),
        "binary": CLOUD.tobytes() + bytes(40),
        "binary_compressed": struct.pack("<II", len(packed), len(columns)) + packed,
    }
    return f"# .PCD v.7\n{HEAD}POINTS 6\nDATA {form}\n".encode() + bodies[form]


FORMS = ["ascii", "binary", "binary_compressed"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_pcd_with_padding_and_counts(tmp_path, form):
    (file := tmp_path / "a.pcd").write_bytes(pcd(form))
    found = load_points(file)
    assert found.shape == (2, 3) and list(found.dtype.names) == KEPT
    assert all((found.ravel()[name] == CLOUD[name]).all() for name in KEPT)


@pytest.mark.parametrize(
    "head", ["COLUMNS x y z\nPOINTS 2", "VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 2"]
)
def test_old_pcds_lack_keys(tmp_path, head):
    (file := tmp_path / "a.pcd").write_text(f"{head}\nDATA ascii\n1 2 3\n\n4 nan 6e0")
    assert load_points(file)["z"].tolist() == [3, 6]


def test_published_pcds_equal_another_readers():
    theirs = pytest.importorskip("pypcd4").PointCloud.from_path
    for place in ("frames/opencalib_1/calib.pcd", "carla/leaderboard_frame1953/LIDAR.pcd"):
        ours, expected = load_points(public_data(place)), theirs(public_data(place)).pc_data
        assert all((ours.ravel()[name] == expected[name]).all() for name in expected.dtype.names)
    published = load_points(public_data("rigs/sustech_000965_as_published.pcd"))
    plain = load_points(sorted(public_data("rigs/sustech_front").glob("pointcloud/*/*"))[0])
    assert published.size == 66_781 and (published["z"] == plain["z"]).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_a_damaged_pcd_is_read_or_refused_in_little_memory(tmp_path, form):
    random, file, whole = np.random.default_rng(7), tmp_path / "a.pcd", pcd(form)
    file.write_bytes(whole.replace(b"POINTS 6", b"POINTS 4000000000"))
    with pytest.raises(BadInputError, match="4,000,000,000 points"):
        load_points(file)
    scraps = [
        b"",
        b"0",
        b"-1",
        b"99999999999",
        b"65536",
        b"\n",
        b" ",
        b"_",
        b"\xff\xff\xff\x7f",
        b"nan",
    ]
    tracemalloc.start()
    for _ in range(700):
        data = bytearray(whole)
        for at in random.integers(len(whole), size=random.integers(1, 4)):
            data[at : at + random.choice([0, 1, 1, 4, 999])] = scraps[random.integers(len(scraps))]
        file.write_bytes(data)
        try:
            assert load_points(file).size <= len(data)
        except BadInputError as error:
            assert str(file) in str(error)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize("width", [3, 4, 5])
def test_a_bin_clouds_width_is_found_from_its_values(tmp_path, width):
    rows = np.random.default_rng(0).uniform(-9, 9, (20, width)).astype("f4")
    rows[:, 3:] = abs(rows[:, 3:]).round()
    rows.tofile(file := tmp_path / "a.bin")
    if width == 3:
        with pytest.raises(BadInputError, match="as in KITTI"):
            load_points(file)
    else:
        assert load_points(file).tolist() == list(map(tuple, rows.tolist()))


def test_kittis_and_nuscenes_own_bin_clouds():
    assert load_points(public_data("frames/kitti_object/velodyne/000000.bin")).size == 115_384
    sweep = load_points(next(public_data("frames/nuscenes_keyframe").glob("*.pcd.bin")))
    assert np.unique(sweep["ring"]).tolist() == list(range(32))


@pytest.mark.parametrize(
    ("suffix", "order", "code"),
    [("png", ">", "I"), ("jpg", ">", "H"), ("bmp", "<", "I"), ("tiff", "<", "H")],
)
def test_an_image_that_claims_a_huge_size_is_refused_from_its_header(tmp_path, suffix, order, code):
    small = cv2.imencode(f".{suffix}", np.zeros((307, 307), np.uint8))[1].tobytes()
    huge = small.replace(*(struct.pack(order + code, side) for side in (307, 30_000)))
    (file := tmp_path / f"a.{suffix}").write_bytes(huge)
    with pytest.raises(BadInputError, match="30,000 x 30,000 pixels, which is over the limit"):
        load_image(file)
