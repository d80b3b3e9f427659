"""Bags as other people's drivers and recorders write them, made with none of our code."""

import csv
import json
from functools import cache

import numpy as np
from click.testing import CliRunner
from rosbags import rosbag1, rosbag2
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from carla_sync.cli.main import main

S, MS = 10**9, 10**6
T0 = 1_700_000_000 * S
LIDAR, CAMERA = "/lidar/points", "/camera/image_raw"
FORMATS = ("ros1", "sqlite3", "mcap")
_DATATYPES = {"i1": 1, "u1": 2, "i2": 3, "u2": 4, "i4": 5, "u4": 6, "f4": 7, "f8": 8}


class Messages:
    """Builds the messages of one ROS generation."""

    def __init__(self, ros1):
        self.ros1 = ros1
        self.store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
        if ros1:
            self.define("tf2_msgs/TFMessage", "geometry_msgs/TransformStamped[] transforms")

    def define(self, name, definition):
        self.store.register(get_types_from_msg(definition, name.replace("/", "/msg/")))

    def make(self, name, *values):
        return self.store.types[name.replace("/", "/msg/")](*values)

    def serialise(self, message, **options):
        serialise = self.store.serialize_ros1 if self.ros1 else self.store.serialize_cdr
        return bytes(serialise(message, message.__msgtype__, **options))

    def header(self, stamp_ns, frame):
        stamp = self.make("builtin_interfaces/Time", *divmod(int(stamp_ns), S))
        return self.make("std_msgs/Header", *([7] if self.ros1 else []), stamp, frame)

    def image(self, stamp_ns, pixels=None, encoding="mono8", pad=0, frame="camera"):
        pixels = np.zeros((2, 2), np.uint8) if pixels is None else pixels
        rows = np.pad(
            np.ascontiguousarray(pixels).reshape(len(pixels), -1).view("u1"), [(0, 0), (0, pad)]
        )
        about = *pixels.shape[:2], encoding, int(pixels.dtype.byteorder == ">"), rows.shape[1]
        return self.make("sensor_msgs/Image", self.header(stamp_ns, frame), *about, rows.ravel())

    def compressed(self, stamp_ns, image_format, data):
        header, data = self.header(stamp_ns, "camera"), np.frombuffer(data, np.uint8)
        return self.make("sensor_msgs/CompressedImage", header, image_format, data)

    def cloud(self, stamp_ns, points=None, pad=0, dense=True, frame="lidar"):
        points = np.atleast_2d(ring(4) if points is None else points)
        fields = [
            self.make(
                "sensor_msgs/PointField",
                *(name, offset, _DATATYPES[kind.base.str[1:]], kind.itemsize // kind.base.itemsize),
            )
            for name, (kind, offset) in points.dtype.fields.items()
        ]
        rows = np.pad(points.view("u1"), [(0, 0), (0, pad)])
        return self.make(
            "sensor_msgs/PointCloud2",
            *(self.header(stamp_ns, frame), *points.shape, fields),
            *(
                points.dtype["x"].byteorder == ">",
                points.itemsize,
                rows.shape[1],
                rows.ravel(),
                dense,
            ),
        )

    def imu(self, stamp_ns, accel=(0, 0, 9.81)):
        unknown, vector = np.zeros(9), "geometry_msgs/Vector3"
        return self.make(
            "sensor_msgs/Imu",
            *(
                self.header(stamp_ns, "imu"),
                self.make("geometry_msgs/Quaternion", 0, 0, 0, 1),
                unknown,
            ),
            *(self.make(vector, 0, 0, 0.5), unknown, self.make(vector, *accel), unknown),
        )

    def camera_info(self, stamp_ns, k, d):
        k = np.array(k, float)
        matrices = np.array(d, float), k.ravel(), np.eye(3).ravel(), np.c_[k, [0, 0, 0]].ravel()
        roi = self.make("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
        header = self.header(stamp_ns, "camera")
        return self.make("sensor_msgs/CameraInfo", header, 2, 2, "plumb_bob", *matrices, 0, 0, roi)

    def tf(self, stamp_ns, parent, child, xyz):
        place = self.make("geometry_msgs/Vector3", *xyz)
        turn = self.make("geometry_msgs/Quaternion", 0, 0, 0, 1)
        transform = self.make("geometry_msgs/Transform", place, turn)
        header = self.header(stamp_ns, parent)
        link = self.make("geometry_msgs/TransformStamped", header, child, transform)
        return self.make("tf2_msgs/TFMessage", [link])


@cache
def messages(storage="mcap"):
    return Messages(storage == "ros1")


def ring(count, start_deg=0.0, span_deg=360.0, extra=()):
    """Points on an arc 10 m around the sensor."""
    points = np.zeros(count, [(name, "f4") for name in ("x", "y", "z", "intensity")] + list(extra))
    angles = np.radians(start_deg + span_deg * (np.arange(count) + 0.5) / count)
    points["x"], points["y"] = 10 * np.cos(angles), 10 * np.sin(angles)
    return points


def write_bag(folder, records, storage="mcap", compression=None, chunk_bytes=None):
    """Stores (topic, receive time, message) in the order given."""
    built = messages(storage)
    if storage == "ros1":
        path = folder / "drive.bag"
        folder.mkdir(exist_ok=True)
        writer = rosbag1.Writer(path)
        writer.chunk_threshold = chunk_bytes or writer.chunk_threshold
        if compression:
            writer.set_compression(writer.CompressionFormat[compression.upper()])
    else:
        path = folder / "drive"
        plugin = rosbag2.StoragePlugin[storage.upper()]
        writer = rosbag2.Writer(path, version=8, storage_plugin=plugin)
        if compression:
            mode = rosbag2.CompressionMode[compression.upper()]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    connections = {}
    with writer:
        for topic, receive_ns, message in records:
            if topic not in connections:
                kind = message.__msgtype__
                connections[topic] = writer.add_connection(topic, kind, typestore=built.store)
            writer.write(connections[topic], int(receive_ns), built.serialise(message))
    return path


def drive(streams, storage="mcap"):
    """Records in order of arrival, from (stamps, receive times) by topic. A topic with `points`
    in its name is a LiDAR, one with `imu` an IMU, and any other a camera."""
    built, records = messages(storage), []
    for topic, (stamps_ns, receive_ns) in streams.items():
        make = built.cloud if "points" in topic else built.imu if "imu" in topic else built.image
        records += [(topic, r, make(s)) for s, r in zip(stamps_ns, receive_ns, strict=True)]
    return sorted(records, key=lambda record: record[1])


def steady(hz, seconds, phase_ms=0, clock_ns=0, latency_ms=5):
    true_ns = T0 + phase_ms * MS + np.arange(round(hz * seconds)) * S // hz
    return true_ns + clock_ns, true_ns + latency_ms * MS


def brute_force(reference_ns, other_ns, threshold_ns=50 * MS):
    pairs = []
    for stamp in sorted(map(int, reference_ns)):
        gap, nearest = min((abs(other - stamp), other) for other in map(int, other_ns))
        if gap <= threshold_ns:
            pairs.append((stamp, nearest))
    return pairs


def run(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert code is None or result.exit_code == code, result.output
    return result.output


def inspected(bag, *options):
    result = CliRunner().invoke(
        main, ["inspect", "--json", *map(str, (bag, *options))], catch_exceptions=False
    )
    report = json.loads(result.stdout)
    assert result.exit_code == any(f["severity"] == "error" for f in report["findings"])
    return report


class Unpacked:
    """Runs unpack, and checks that every message is accounted for."""

    def __init__(self, bag, folder, *options):
        self.folder = folder
        self.output = run("unpack", bag, "-o", folder, *options)
        self.summary = json.loads((folder / "summary.json").read_text())
        self.streams = {entry["topic"]: entry for entry in self.summary["streams"].values()}
        with (folder / "sync_timestamps.csv").open() as file:
            self.rows = list(csv.DictReader(file))
        for entry in self.streams.values():
            assert entry["messages"] == entry["exported"] + sum(entry["left_out"].values())
        for row in self.rows:
            assert (folder / row["file"]).is_file() and (folder / row["reference_file"]).is_file()

    def pairs(self, topic=CAMERA):
        rows = (row for row in self.rows if row["topic"] == topic)
        return [(int(row["reference_stamp_ns"]), int(row["stamp_ns"])) for row in rows]


def republished(recording, folder, prefix="/carla/hero", rename=lambda topic: topic):
    """One of our recordings as `ros2 bag record` would store it under another vehicle's name.
    A topic that is renamed to None is left out."""
    plugin, copies = rosbag2.StoragePlugin.MCAP, {}
    with (
        AnyReader([recording]) as old,
        rosbag2.Writer(folder, version=8, storage_plugin=plugin) as new,
    ):
        for found in old.connections:
            if topic := rename(found.topic.replace("/carla/ego_vehicle", prefix)):
                copies[found.id] = new.add_connection(topic, found.msgtype, typestore=old.typestore)
        for found, receive_ns, data in old.messages([c for c in old.connections if c.id in copies]):
            new.write(copies[found.id], receive_ns, data)
    return folder
