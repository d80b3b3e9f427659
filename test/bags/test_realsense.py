"""Recordings laid out as librealsense's two writers do it, for a ROS 1 bag and for a `.db3`."""

import struct

import cv2
import numpy as np
import pytest
from rosbags import rosbag1

from carla_sync.bags.bag import Bag
from carla_sync.messages.images import decode_image
from support.foreign_bags import MS, T0, Unpacked, inspected, messages, run, write_bag

DEPTH, COLOUR = "/device_0/sensor_0/Depth_0", "/device_0/sensor_1/Color_0"
INFRARED, GYRO = "/device_0/sensor_0/Infrared_1", "/device_0/sensor_2/Gyro_0"
RNG = np.random.default_rng(0)
STEPS = RNG.integers(1, 9000, (24, 32), np.uint16)
IMAGES = {
    DEPTH: (STEPS, "mono16", "Depth", 30.0),
    INFRARED: (RNG.integers(0, 65535, (24, 32), np.uint16), "16UC1", "Infrared1", 30.0),
    COLOUR: (RNG.integers(0, 256, (24, 32, 3), np.uint8), "rgb8", "Color", 40.0),
}
D = [-0.05, 0.06, 0.0, 0.0, -0.02]


def recording(folder, version, unit_m=0.001):
    """`version` is what a ROS 1 header has for a frame, or `db3`. The colour camera's extrinsics
    rotate a point by 90 degrees about z, and then add 0.015 m to its x."""
    is_db3 = version == "db3"
    built = messages("sqlite3" if is_db3 else "ros1")

    def text(**values):
        return built.make("std_msgs/String", ";".join(f"{k}={v}" for k, v in values.items()))

    if is_db3:
        records = [
            (
                "/device_0/sensor_0/option/Depth_Units/value",
                0,
                built.make("std_msgs/String", f"{unit_m:f}"),
            )
        ]
    else:
        records = [
            (
                "/device_0/sensor_0/option/Depth Units/value",
                1,
                built.make("std_msgs/Float32", unit_m),
            )
        ]
    for stream, (_, _, _, f) in IMAGES.items():
        x_m, sine, model = (
            0.015 * (stream == COLOUR),
            int(stream == COLOUR),
            "Inverse Brown Conrady",
        )
        if is_db3:
            coeffs, columns = (
                ",".join(map(str, D)),
                f"{1 - sine},{sine},0,{-sine},{1 - sine},0,0,0,1",
            )
            info = text(width=32, height=24, fx=f, ppx=16, fy=f, ppy=12, model=model, coeffs=coeffs)
            pose = text(rotation=columns, translation=f"{x_m},0,0")
            records += [(f"{stream}/camera_info", 0, info), (f"{stream}/tf/ref_0", 0, pose)]
        else:
            info = built.camera_info(0, [[f, 0, 16], [0, f, 12], [0, 0, 1]], D)
            info.header.frame_id, info.width, info.height = "", 32, 24
            info.distortion_model, info.R, info.P = model, np.zeros(9), np.zeros(12)
            half = np.radians(45 * sine)
            rotation = built.make("geometry_msgs/Quaternion", 0, 0, np.sin(half), np.cos(half))
            translation = built.make("geometry_msgs/Vector3", x_m, 0, 0)
            pose = built.make("geometry_msgs/Transform", translation, rotation)
            records += [(f"{stream}/info/camera_info", 1, info), (f"{stream}/tf/0", 1, pose)]
    for since_ns in range(MS, 300 * MS, 33 * MS):
        stamp_ns = since_ns if is_db3 else T0 + since_ns
        for stream, (pixels, encoding, frame, _) in IMAGES.items():
            image = built.image(stamp_ns, pixels, encoding, frame=frame if is_db3 else version)
            records.append((f"{stream}/image/data", since_ns, image))
        imu = built.imu(stamp_ns, (0, 0, 0))
        imu.header.frame_id = "Gyro" if is_db3 else version
        records.append((f"{GYRO}/imu/data", since_ns, imu))
    if is_db3:
        return next(write_bag(folder, records, "sqlite3").glob("*.db3"))
    with rosbag1.Writer(path := folder / "viewer.bag") as writer:
        kinds = {topic: message.__msgtype__ for topic, _, message in records}
        ids = {
            t: writer.add_connection(t, kind, typestore=built.store) for t, kind in kinds.items()
        }
        for topic, time_ns, message in records:
            has_unit = version == "1" and topic.endswith("image/data")
            unit = struct.pack("<f", unit_m * (DEPTH in topic)) if has_unit else b""
            writer.write(ids[topic], time_ns, built.serialise(message) + unit)
    return path


@pytest.mark.parametrize("version", ["0", "1", "db3"])
def test_each_stream_has_its_own_pixels_intrinsics_and_place(tmp_path, version):
    bag = recording(tmp_path, version)
    run("rewrite", bag, "-o", tmp_path / "copy")
    assert "/option/Depth_Units/value" in (tmp_path / "copy" / "metadata.yaml").read_text()
    for number, source in enumerate([bag, tmp_path / "copy"]):
        unpacked = Unpacked(source, tmp_path / str(number), "--reference", "Color_0")
        assert unpacked.summary["frames"] == 10
        assert [s["role"] == "depth" for t, s in unpacked.streams.items()].count(True) == 1
        depth = next(row["file"] for row in unpacked.rows if DEPTH in row["topic"])
        assert np.array_equal(cv2.imread(str(unpacked.folder / depth), -1), STEPS)
        links = {link["child"]: link for link in unpacked.summary["static_transforms"]}
        assert links["Color"]["xyz"] == pytest.approx([0, 0.015, 0])
        assert links["Color"]["xyzw"] == pytest.approx([0, 0, -(0.5**0.5), 0.5**0.5])
        for stream, (_, _, frame, focal_px) in IMAGES.items():
            assert unpacked.streams[f"{stream}/image/data"]["frame_id"] == frame
            lens = next(unpacked.folder.glob(f"calibration/*{stream[19:]}*")).read_text()
            assert "plumb_bob" in lens and str(focal_px) in lens and "-0.05" in lens
    assert [f for f in inspected(bag)["findings"] if f["severity"] != "info"] == []


@pytest.mark.parametrize("version", ["0", "1", "db3"])
def test_depth_in_another_unit_than_millimetres_becomes_metres(tmp_path, version):
    bag, topic = recording(tmp_path, version, unit_m=0.0001), f"{DEPTH}/image/data"
    with Bag(bag) as opened:
        depth_m = decode_image(opened.read(topic, 0)).pixels()
    assert depth_m == pytest.approx(STEPS / 10_000, rel=1e-6)


def test_the_gyroscopes_topic_says_that_it_has_no_accelerations(tmp_path):
    with Bag(recording(tmp_path, "1")) as bag:
        imu = bag.read(f"{GYRO}/imu/data", 0).message()
    assert (imu.linear_acceleration_covariance[0], imu.angular_velocity.z) == (-1, 0.5)
