"""Drivers' cloud and image layouts."""

import struct

import cv2
import numpy as np
import pytest
from mcap.reader import make_reader
from pypcd4 import PointCloud

from carla_sync.bags.bag import Bag
from carla_sync.dataset.formats.file_formats import encode_points, load_points
from carla_sync.errors import Option
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.clouds import decode_cloud
from carla_sync.messages.images import decode_image
from carla_sync.messages.point_times import UnusablePointTimes, point_times
from support.data import public_data
from support.foreign_bags import T0, S, Unpacked, messages, ring, write_bag

RNG = np.random.default_rng(0)
SWEEP_S = np.linspace(0, 0.1, 24)
# Fields after x, y and z as name:type@offset, the point's size, and its time field's values.
LAYOUTS = {
    "velodyne": ("intensity:f4@12 ring:u2@16 time:f4@18", 22, SWEEP_S - 0.1),
    "ouster": (
        "intensity:f4@16 ring:u2@26 reflectivity:u2@24 range:u4@32 t:u4@20",
        48,
        SWEEP_S * S,
    ),
    "hesai": ("intensity:f4@12 ring:u2@16 timestamp:f8@18", 26, T0 / S + SWEEP_S),
    "hesai_old": ("intensity:f4@16 ring:u2@32 timestamp:f8@24", 48, T0 / S + SWEEP_S),
    "robosense": ("intensity:f4@12 ring:u2@16 timestamp:f8@18", 26, T0 / S + SWEEP_S - 0.1),
    "livox": ("intensity:f4@12 tag:u1@16 line:u1@17 timestamp:f8@18", 26, T0 + SWEEP_S * S),
    "autoware": ("intensity:u1@12 channel:u2@14 azimuth:f4@16 time_stamp:u4@28", 32, SWEEP_S * S),
}
END_STAMPED = ("velodyne", "robosense")


def payload(message, storage="mcap", **options):
    data = messages(storage).serialise(message, **options)
    return Payload(message.__msgtype__, "ros1" if storage == "ros1" else "cdr", data)


def pixels_of(message, encoding=None):
    return decode_image(payload(message), encoding).pixels()


def driver_points(driver, order="<"):
    text, size, times = LAYOUTS[driver]
    fields = [f.replace("@", ":").split(":") for f in f"x:f4@0 y:f4@4 z:f4@8 {text}".split()]
    names, kinds, offsets = zip(*fields, strict=True)
    layout = {
        "names": names,
        "formats": [order + k for k in kinds],
        "offsets": [*map(int, offsets)],
    }
    points = np.zeros(24, layout | {"itemsize": size})
    for name in names:
        points[name] = times if name == names[-1] else RNG.uniform(1, 100, 24)
    return points


@pytest.mark.parametrize("driver", LAYOUTS)
@pytest.mark.parametrize(("order", "shape", "pad"), [("<", (24,), 0), (">", (4, 6), 5)])
@pytest.mark.parametrize("storage", ["ros1", "mcap"])
def test_every_layout_reaches_a_pcd_file_intact(tmp_path, driver, order, shape, pad, storage):
    points = driver_points(driver, order).reshape(shape)
    decoded = decode_cloud(payload(messages(storage).cloud(T0, points, pad), storage)).points
    (path := tmp_path / "a.pcd").write_bytes(b"".join(encode_points(decoded, as_npy=False)[1]))
    for found in (decoded, PointCloud.from_path(path).pc_data.reshape(shape), load_points(path)):
        assert found.dtype.names == points.dtype.names and found.shape == shape
        for name in points.dtype.names:
            assert found.dtype[name].str[1:] == points.dtype[name].str[1:]
            assert (found[name] == points[name]).all()


def test_a_field_with_a_count_and_an_empty_cloud_survive(tmp_path):
    points = ring(5, extra=[("normal", "f4", (3,))])
    points["normal"] = RNG.normal(size=(5, 3))
    for sent in (points, points[:0]):
        decoded = decode_cloud(payload(messages().cloud(T0, sent))).points
        (path := tmp_path / "a.pcd").write_bytes(b"".join(encode_points(decoded, as_npy=False)[1]))
        assert np.array_equal(load_points(path), sent)


def test_a_cloud_larger_than_its_data_gives_the_numbers():
    cloud = messages().cloud(T0, ring(10))
    cloud.width = 11
    with pytest.raises(DecodeError, match=r"11 x 1 points of 16 bytes .* 160 bytes"):
        decode_cloud(payload(cloud))


@pytest.mark.parametrize("driver", LAYOUTS)
def test_point_time_unit_and_sweep_end_come_from_the_values(driver):
    times = point_times(driver_points(driver), T0)
    is_end = driver in END_STAMPED
    assert times.stamp_marks == ("end" if is_end else "start")
    assert times.offsets_s == pytest.approx(SWEEP_S - 0.1 * is_end, abs=1e-6)


def test_unusable_point_times_are_named():
    points = driver_points("hesai")
    with pytest.raises(UnusablePointTimes, match="another clock"):
        point_times(points, T0 + 37 * S)
    points["timestamp"] = T0 / S
    with pytest.raises(UnusablePointTimes, match="same time"):
        point_times(points, T0)
    assert point_times(ring(9), T0) is None


@pytest.mark.parametrize("storage", ["ros1", "sqlite3"])
@pytest.mark.parametrize("package", ["livox_ros_driver", "livox_ros_driver2"])
@pytest.mark.parametrize("frame", ["", "livox", "livox_frame"])
def test_livox_custom_messages_unpack(tmp_path, storage, package, frame):
    built = messages(storage)
    fields = (
        "uint32 offset_time;float32 x;float32 y;float32 z;uint8 reflectivity;uint8 tag;uint8 line"
    )
    built.define(f"{package}/CustomPoint", fields.replace(";", "\n"))
    fields = "uint64 timebase;uint32 point_num;uint8 lidar_id;uint8[3] rsvd;CustomPoint[] points"
    built.define(f"{package}/CustomMsg", "std_msgs/Header header\n" + fields.replace(";", "\n"))
    rows = [(i * 10**7, i + 0.5, -i, 2, 200 + i, 16, i % 4) for i in range(7)]
    points = [built.make(f"{package}/CustomPoint", *row) for row in rows]
    about = built.header(T0, frame), T0, 7, 1, np.zeros(3, np.uint8)
    bag = write_bag(
        tmp_path, [("/livox", T0, built.make(f"{package}/CustomMsg", *about, points))], storage
    )
    assert Unpacked(bag, tmp_path / "out").streams["/livox"]["frame_id"] == frame
    found = PointCloud.from_path(tmp_path / "out/pointcloud/livox/000000.pcd").pc_data
    assert found[["offset_time", "x", "y", "z", "reflectivity", "tag", "line"]].tolist() == rows


def test_the_ouster_clouds_keep_every_field(tmp_path):
    path = public_data("bags/ouster_os1_ros1_profile.mcap")
    Unpacked(path, tmp_path)
    names = ["x", "y", "z", "intensity", "t", "reflectivity", "ring", "noise", "range"]
    formats = ["f4", "f4", "f4", "f4", "u4", "u2", "u1", "u2", "u4"]
    layout = {"names": names, "formats": formats, "offsets": [0, 4, 8, 16, 20, 24, 26, 28, 32]}
    with path.open("rb") as file:
        stored = [m.data for *_, m in make_reader(file).iter_messages(["/os1_cloud_node/points"])]
    for number, data in enumerate(stored):
        expected = np.frombuffer(data[-1 - 2048 * 64 * 48 : -1], layout | {"itemsize": 48})
        cloud = PointCloud.from_path(
            tmp_path / f"pointcloud/os1_cloud_node_points/00000{number}.pcd"
        )
        assert (cloud.metadata.width, cloud.metadata.height) == (2048, 64)
        assert cloud.pc_data.dtype == np.dtype(list(zip(names, formats, strict=True)))
        assert all((cloud.pc_data[name] == expected[name]).all() for name in names)


@pytest.mark.parametrize("pad", [0, 3])
@pytest.mark.parametrize(
    ("encoding", "number", "order"),
    [
        ("mono8", "u1", 0),
        ("mono16", ">u2", 0),
        ("16UC1", "<u2", 0),
        ("32FC1", ">f4", 0),
        ("32SC1", "<i4", 0),
        ("bgr8", "u1", [0, 1, 2]),
        ("rgb8", "u1", [2, 1, 0]),
        ("rgb16", "<u2", [2, 1, 0]),
        ("bgra8", "u1", [0, 1, 2, 3]),
        ("rgba8", "u1", [2, 1, 0, 3]),
    ],
)
def test_raw_images_decode_alike_with_padded_rows(encoding, number, order, pad):
    sent = RNG.uniform(0, 255 if number == "u1" else 60_000, (5, 7, np.size(order))).astype(number)
    assert np.array_equal(pixels_of(messages().image(T0, sent, encoding, pad)), sent[..., order])


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
@pytest.mark.parametrize("bits", [8, 16])
def test_a_red_patch_stays_red_in_every_bayer_pattern(pattern, bits):
    level = {"r": 2**bits - 1, "g": 40, "b": 10}
    cell = np.array([level[colour] for colour in pattern], f"u{bits // 8}").reshape(2, 2)
    image = messages().image(T0, np.tile(cell, (4, 4)), f"bayer_{pattern}{bits}")
    assert pixels_of(image)[3, 4].tolist() == [10, 40, 2**bits - 1]


@pytest.mark.parametrize(
    ("encoding", "red"), [("yuv422", [90, 81, 240, 81]), ("yuv422_yuy2", [81, 90, 81, 240])]
)
def test_both_yuv_orders_give_red(encoding, red):
    sent = np.tile(np.array(red, np.uint8), (2, 2)).reshape(2, 4, 2)
    assert pixels_of(messages().image(T0, sent, encoding))[0, 0] == pytest.approx(
        [0, 0, 255], abs=2
    )
    mislabelled = messages().image(T0, sent, "rgb8")
    with pytest.raises(DecodeError, match=r"need 12 bytes per row, but its step is 8") as caught:
        pixels_of(mislabelled)
    assert caught.value.options == (Option("encodings"),)
    assert pixels_of(mislabelled, encoding)[0, 0] == pytest.approx([0, 0, 255], abs=2)


def rvl(depth):
    """Wilson's run-length and variable-length coding, one pixel at a time."""
    values, numbers, previous = depth.ravel().tolist(), [], 0
    while values:
        zeros = next((i for i, value in enumerate(values) if value), len(values))
        values = values[zeros:]
        filled = next((i for i, value in enumerate(values) if not value), len(values))
        numbers += [zeros, filled]
        for value in values[:filled]:
            numbers.append(
                2 * (value - previous) if value >= previous else 2 * (previous - value) - 1
            )
            previous = value
        values = values[filled:]
    digits = ""
    for number in numbers:
        while number >= 8:
            digits, number = digits + f"{8 + number % 8:x}", number // 8
        digits += f"{number:x}"
    words = [int(digits[i : i + 8].ljust(8, "0"), 16) for i in range(0, len(digits), 8)]
    return struct.pack(f"<II{len(words)}I", *depth.shape[::-1], *words)


@pytest.mark.parametrize("codec", ["", " png", " rvl"])
def test_compressed_depth_is_metric(codec):
    stored = (RNG.integers(200, 60_000, (6, 9)) * (RNG.random((6, 9)) < 0.7)).astype(np.uint16)
    body = rvl(stored) if codec == " rvl" else cv2.imencode(".png", stored)[1].tobytes()
    data = struct.pack("<iff", 0, 10_100, -1009) + body
    millimetres = pixels_of(messages().compressed(T0, f"16UC1; compressedDepth{codec}", data))
    assert np.array_equal(millimetres, stored)
    metres = pixels_of(messages().compressed(T0, f"32FC1; compressedDepth{codec}", data))
    np.testing.assert_allclose(metres, np.where(stored, 10_100 / (stored + 1009.0), np.nan), 1e-6)


def test_the_spot_images_decode_alike_raw_and_compressed():
    def decoded(name):
        with Bag(public_data(f"bags/spot_{name}.bag")) as bag:
            return {t.split("/image")[0]: decode_image(bag.read(t, 0)).pixels() for t in bag.topics}

    raw = decoded("raw")
    for camera, pixels in [*decoded("compressed").items(), *decoded("compressedDepth").items()]:
        assert (pixels.shape, pixels.dtype) == (raw[camera].shape, raw[camera].dtype)
        # JPEG's noise averages out over a block, and swapped colours would not.
        error = abs(cv2.blur(pixels.astype(np.float32) - raw[camera], (8, 8))).mean()
        assert np.array_equal(pixels, raw[camera]) if "depth" in camera else error < 1
