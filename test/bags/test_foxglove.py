"""Foxglove's protobuf messages, written with Foxglove's own schemas and writer."""

import importlib
import sys

import cv2
import numpy as np
import pytest
from rosbags.highlevel import AnyReader

from carla_sync.bags.bag import Bag
from carla_sync.messages.clouds import decode_cloud
from support.foreign_bags import MS, T0, S, Unpacked, run

pytest.importorskip("foxglove_schemas_protobuf")
Writer = pytest.importorskip("mcap_protobuf.writer").Writer
K = [100, 0, 32, 0, 100, 24, 0, 0, 1]
POINTS = np.array(
    [(10, 0, 0, 200, -3), (10, 1, 0.5, 7, 4)],
    [("x", "f4"), ("y", "f4"), ("z", "f4"), ("intensity", "u1"), ("ring", "i2")],
)
PIXELS = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
QUARTER_TURN = {"z": 0.5**0.5, "w": 0.5**0.5}


def made(name, stamp_ns=None, **fields):
    if stamp_ns is not None:
        fields["timestamp"] = {"seconds": stamp_ns // S, "nanos": stamp_ns % S}
    return getattr(importlib.import_module(f"foxglove_schemas_protobuf.{name}_pb2"), name)(**fields)


def cloud(stamp_ns, **more):
    kinds = {"f4": "FLOAT32", "u1": "UINT8", "i2": "INT16"}
    fields = [
        {"name": name, "offset": offset, "type": kinds[kind.str[1:]]}
        for name, (kind, offset) in POINTS.dtype.fields.items()
    ]
    layout = {"point_stride": POINTS.itemsize, "fields": fields, "data": POINTS.tobytes()}
    return made("PointCloud", stamp_ns, frame_id="lidar", **layout, **more)


def link(stamp_ns, parent, child, x_m, **rotation):
    frames = {"parent_frame_id": parent, "child_frame_id": child}
    return made("FrameTransform", stamp_ns, **frames, translation={"x": x_m}, rotation=rotation)


def write(path, records):
    with path.open("wb") as file, Writer(file) as writer:
        for topic, time_ns, message in records:
            writer.write_message(topic, message, time_ns, time_ns)
    return path


@pytest.fixture
def scene(tmp_path):
    """Its camera looks along the LiDAR's x axis from 2 m ahead of it."""
    records, size = [], {"width": 64, "height": 48}
    png = {"format": "png", "data": cv2.imencode(".png", PIXELS)[1].tobytes()}
    raw = {"encoding": "rgb8", "step": 192, "data": PIXELS[..., ::-1].tobytes(), **size}
    lens = {"K": K, "distortion_model": "plumb_bob", "D": [0] * 5, **size}
    for number in range(4):
        ns = T0 + number * 100 * MS
        optical = link(ns, "lidar", "front", 2, x=-0.5, y=0.5, z=-0.5, w=0.5)
        mounts = made("FrameTransforms", transforms=[link(ns, "base_link", "lidar", 1), optical])
        sent = {
            "/tf": link(ns, "map", "base_link", number, w=1),
            "/mounts": mounts,
            "/LIDAR_TOP": cloud(ns),
            "/FRONT/image": made("CompressedImage", ns, frame_id="front", **png),
            "/FRONT/camera_info": made("CameraCalibration", ns, frame_id="front", **lens),
            "/BACK/image": made("RawImage", ns, frame_id="back", **raw),
            "/gps": made("LocationFix", ns, latitude=48.5, longitude=9.25),
            "/pose": made("PoseInFrame", ns, frame_id="map", pose={"position": {"x": number}}),
            "/log": made("Log", ns, message="ready"),
        }
        records += [(topic, ns + MS, message) for topic, message in sent.items()]
    return write(tmp_path / "scene.mcap", records)


def test_images_clouds_intrinsics_and_transforms_are_read(scene, tmp_path):
    unpacked = Unpacked(scene, tmp_path / "out")
    assert unpacked.pairs("/FRONT/image") == [(T0 + n * 100 * MS,) * 2 for n in range(4)]
    for row in unpacked.rows:
        assert np.array_equal(cv2.imread(str(unpacked.folder / row["file"])), PIXELS)
    run("export", scene, "--format", "kitti", "--camera", "FRONT", "-o", tmp_path / "kitti")
    lines = next((tmp_path / "kitti").rglob("calib/*.txt")).read_text().splitlines()
    matrices = {name: np.array(row, float) for name, *row in map(str.split, filter(None, lines))}
    point = matrices["Tr_velo_to_cam:"].reshape(3, 4) @ [10, 1, 0.5, 1]
    u, v, depth = matrices["P2:"].reshape(3, 4) @ [*point, 1]
    assert (u / depth, v / depth) == pytest.approx((32 - 100 / 8, 24 - 50 / 8))


def test_a_clouds_fields_keep_their_signs_and_its_pose_is_applied(tmp_path):
    pose = {"position": {"z": 2}, "orientation": QUARTER_TURN}
    records = [("/a", T0, cloud(T0)), ("/a", T0 + 1, cloud(T0 + 1, pose=pose))]
    with Bag(write(tmp_path / "a.mcap", records)) as bag:
        plain, moved = (decode_cloud(payload).points for payload in bag.messages("/a"))
    assert plain.dtype == POINTS.dtype and plain.tolist() == POINTS.tolist()
    assert moved[1].tolist() == pytest.approx((-1, 10, 2.5, 7, 4))


def test_rewrite_makes_it_a_ros_2_bag_and_counts_what_has_no_ros_type(scene, tmp_path):
    assert "/log: left out 4 messages" in run("rewrite", scene, "-o", tmp_path / "new")
    with AnyReader([tmp_path / "new"]) as reader:
        last = {c.topic: reader.deserialize(data, c.msgtype) for c, _, data in reader.messages()}
    assert len(last) == 7 and last["/FRONT/camera_info"].k.tolist() == K
    assert (last["/gps"].latitude, last["/pose"].pose.position.x) == (48.5, 3)
    assert last["/pose"].pose.orientation.w == 1


def test_the_missing_extra_is_named(scene, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcap_protobuf.decoder", None)
    assert "install 'mcap-protobuf-support" in run("unpack", scene, "-o", tmp_path / "out", code=2)
