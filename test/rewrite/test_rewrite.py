"""Judged by rosbags and SciPy, on bags that our code did not write."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing

import numpy as np
import pytest
import yaml
from rosbags.convert.converter import convert
from rosbags.highlevel import AnyReader
from rosbags.rosbag1 import Writer as Ros1Writer
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import Rotation

from support.data import public_data
from support.foreign_bags import (
    CAMERA,
    FORMATS,
    LIDAR,
    MS,
    T0,
    S,
    inspected,
    messages,
    ring,
    run,
    write_bag,
)
from support.recordings import P, Recorded, cloud, matrix, stamp
from support.rigs import make_rig, sensor
from support.worlds import record

INFO = "/camera/camera_info"
K = [[2, 0, 1], [0, 2, 1], [0, 0, 1]]
TREE = [
    ("base_link", "mast"),
    ("mast", "lidar"),
    ("mast", "camera_link"),
    ("camera_link", "camera"),
    ("base_link", "imu"),
    ("lidar", "side_lidar"),
    ("base_link", "wheel"),
]


def pose(seed):
    rng, result = np.random.default_rng(seed), np.eye(4)
    result[:3, :3] = Rotation.from_rotvec(rng.normal(size=3)).as_matrix()
    result[:3, 3] = rng.normal(size=3)
    return result


def link(built, stamp_ns, parent, child, seed):
    message = built.tf(stamp_ns, parent, child, pose(seed)[:3, 3])
    xyzw = Rotation.from_matrix(pose(seed)[:3, :3]).as_quat()
    message.transforms[0].transform.rotation = built.make("geometry_msgs/Quaternion", *xyzw)
    return message


def car(folder, storage="mcap", tree=TREE, tf="/tf_static", camera_ns=0, k=K, more=()):
    built = messages(storage)
    stored = [(tf, T0, link(built, T0, *names, seed)) for seed, names in enumerate(tree)]
    for t in range(T0, T0 + 2 * S, 100 * MS):
        stored += [
            (LIDAR, t + MS, built.cloud(t, ring(90))),
            ("/side/points", t + MS, built.cloud(t, ring(90), frame="side_lidar")),
            (CAMERA, t + MS, built.image(t + camera_ns)),
            *([(INFO, t + MS, built.camera_info(t + camera_ns, k, [0] * 5))] if k else []),
            ("/imu", t + MS, built.imu(t)),
            ("/words", t + MS, built.make("std_msgs/String", str(t))),
        ]
    return write_bag(folder, sorted([*stored, *more], key=lambda r: r[1]), storage)


class Read:
    def __init__(self, path):
        self.raw, self.decoded = defaultdict(list), defaultdict(list)
        with AnyReader([path]) as reader:
            self.connections = {c.topic: c for c in reader.connections}
            for connection, receive_ns, data in reader.messages():
                self.raw[connection.topic].append((receive_ns, bytes(data)))
                self.decoded[connection.topic].append(reader.deserialize(data, connection.msgtype))
        self.links = {
            t.child_frame_id: (
                t.header.frame_id,
                matrix(t.transform.translation, t.transform.rotation),
            )
            for message in self.decoded.get("/tf_static", []) + self.decoded.get("/tf", [])
            for t in message.transforms
        }

    def root_from(self, frame):
        parent, own = self.links.get(frame, (None, None))
        return (
            (frame, np.eye(4))
            if own is None
            else (self.root_from(parent)[0], self.root_from(parent)[1] @ own)
        )

    def between(self, target, source):
        (root, one), (other_root, other) = self.root_from(target), self.root_from(source)
        assert root == other_root
        return np.linalg.inv(one) @ other

    def differing(self, other):
        return {t for t in self.raw.keys() | other.raw.keys() if self.raw[t] != other.raw[t]}


def given(folder, word, seed, option="--extrinsics", **keys):
    path = folder / f"{word}{seed}.yaml"
    path.write_text(yaml.safe_dump({f"{word}_from_lidar": pose(seed).tolist(), **keys}))
    return option, path


def rewritten(bag, *options):
    run("rewrite", bag, "-o", bag.parent / "new", *options)
    return Read(bag.parent / "new")


def same(one, other):
    return np.allclose(one, other, atol=1e-9)


@pytest.mark.parametrize("storage", FORMATS)
def test_a_camera_moves_with_its_housing_and_all_else_is_unchanged(tmp_path, storage):
    bag = car(tmp_path, storage)
    old, new = Read(bag), rewritten(bag, *given(tmp_path, "camera", 20, lidar_frame="lidar"))
    assert same(new.between("camera", "lidar"), pose(20))
    assert [c for c in old.links if not same(old.links[c][1], new.links[c][1])] == ["camera_link"]
    # From ROS 1, messages are what rosbags writes for the same values in ROS 2.
    assert new.differing(Read(car(tmp_path / "ros2"))) == {"/tf_static"}
    (qos,) = new.connections["/tf_static"].ext.offered_qos_profiles
    assert qos.durability.name == "TRANSIENT_LOCAL"


TREES = {
    "urdf": TREE,
    "chain": [
        ("base_link", "imu"),
        ("imu", "lidar"),
        ("lidar", "camera"),
        ("camera", "side_lidar"),
    ],
    "from the imu": [
        ("imu", "base_link"),
        ("base_link", "lidar"),
        ("base_link", "camera"),
        ("base_link", "side_lidar"),
    ],
    "from the camera": [("camera", "lidar"), ("camera", "base_link"), ("base_link", "imu")],
    "in pieces": [("camera_link", "camera"), ("base_link", "wheel"), ("lidar_base", "lidar")],
    "none": [],
}


@pytest.mark.parametrize("tf", ["/tf_static", "/tf"])
@pytest.mark.parametrize("tree", TREES)
def test_every_kind_of_file_holds_at_once_on_any_tree(tmp_path, tree, tf):
    bag = car(tmp_path, tree=TREES[tree], tf=tf)
    new = rewritten(
        bag,
        *given(tmp_path, "camera", 20, lidar_frame="side_lidar"),
        *given(tmp_path, "imu", 21, lidar_frame="/lidar"),
        *given(tmp_path, "reference", 22, reference_frame="lidar", lidar_frame="side_lidar"),
        *given(tmp_path, "vehicle", 23, vehicle_frame="base_link", lidar_frame="lidar"),
    )
    assert same(new.between("camera", "side_lidar"), pose(20))
    assert same(new.between("imu", "lidar"), pose(21))
    assert same(new.between("lidar", "side_lidar"), pose(22))
    assert same(new.between("base_link", "lidar"), pose(23))
    assert new.differing(Read(bag)) <= {"/tf_static", tf}


@pytest.mark.parametrize("tree", ["urdf", "chain", "from the imu"])
@pytest.mark.parametrize(("word", "moved"), [("imu", "imu"), ("vehicle", "base_link")])
def test_sensors_that_no_file_names_keep_their_place_against_the_lidar(tmp_path, tree, word, moved):
    bag = car(tmp_path, tree=TREES[tree])
    old, new = Read(bag), rewritten(bag, *given(tmp_path, word, 20, lidar_frame="lidar"))
    for frame in {"camera", "imu", "side_lidar", "base_link"} - {moved}:
        assert same(new.between(frame, "lidar"), old.between(frame, "lidar")), frame
    if tree == "urdf":
        assert same(new.between("wheel", "base_link"), old.between("wheel", "base_link"))


def lens_file(path, **keys):
    content = {"image_width": 2, "image_height": 2, "camera_matrix": [3, 0, 1, 0, 3, 1, 0, 0, 1]}
    path.write_text(yaml.safe_dump(content | {"distortion_coefficients": [0.1, 0, 0, 0, 0]} | keys))
    return "--intrinsics", path


@pytest.mark.parametrize("k", [K, [[0] * 3] * 3, None], ids=["wrong", "uncalibrated", "absent"])
def test_each_image_gets_the_new_intrinsics(tmp_path, k):
    bag = car(tmp_path, k=k)
    new = rewritten(bag, *lens_file(tmp_path / "lens.yaml"), "--offset", "camera=0.01")
    assert [stamp(m) for m in new.decoded[INFO]] == [stamp(m) for m in new.decoded[CAMERA]]
    assert {(m.header.frame_id, m.k[0], m.d[0], m.p[0]) for m in new.decoded[INFO]} == {
        ("camera", 3, 0.1, 3)
    }
    assert new.differing(Read(bag)) == {INFO, CAMERA}


def test_a_right_camera_keeps_its_baseline(tmp_path):
    built = messages()
    info = built.camera_info(T0, K, [0] * 5)
    info.p[3] = -2 * 0.5
    bag = car(tmp_path, k=None, more=[(INFO, T0, info)])
    (new,) = rewritten(bag, *lens_file(tmp_path / "lens.yaml")).decoded[INFO]
    assert new.p[3] == -3 * 0.5


@pytest.mark.parametrize("storage", FORMATS)
def test_the_offset_that_inspect_advises_makes_the_bag_clean(tmp_path, storage):
    bag = car(tmp_path, storage, camera_ns=37 * S)
    assert "clock-offset" in {finding["code"] for finding in inspected(bag)["findings"]}
    new = rewritten(bag, "--offset", f"{CAMERA}=-37")
    assert new.differing(Read(car(tmp_path / "right"))) == set()
    assert (
        inspected(tmp_path / "new")["findings"] == inspected(tmp_path / "right/drive")["findings"]
    )


@pytest.mark.parametrize(
    ("fields", "times"),
    [
        ([("timestamp", "f8")], lambda ns: [ns / 1e9]),
        ([("t", "f8")], lambda ns: [ns]),
        ([("time_sec", "u4"), ("time_nsec", "u4")], lambda ns: divmod(ns, S)),
        ([("time", "f4")], lambda ns: [(ns - ns[0]) / 1e9]),
    ],
    ids=["seconds", "nanoseconds", "two fields", "relative"],
)
def test_point_times_move_with_their_stamp(tmp_path, fields, times):
    def sweep(stamp_ns):
        points = ring(50, extra=fields)
        for (name, _), values in zip(fields, times(stamp_ns + np.arange(50) * MS), strict=True):
            points[name] = values
        return messages().cloud(stamp_ns, points)

    bag = write_bag(tmp_path, [(LIDAR, T0 + MS, sweep(T0))])
    (found,) = rewritten(bag, "--offset", "lidar=-0.025").decoded[LIDAR]
    assert stamp(found) == T0 - 25 * MS
    for name, kind in fields:
        apart = cloud(found)[name] - cloud(sweep(T0 - 25 * MS))[name]
        assert abs(apart).max() <= (2 * np.spacing(cloud(found)[name][0]) if kind == "f8" else 0)


def test_ros1_types_of_its_own_and_latched_topics_come_along(tmp_path):
    built = messages("ros1")
    built.define("car/Wheel", "std_msgs/Header header\nuint8 side\nfloat64 speed\nduration age")
    wheel = built.make(
        "car/Wheel",
        built.header(T0, "wheel"),
        1,
        2.5,
        built.make("builtin_interfaces/Duration", 3, 4),
    )
    with Ros1Writer(tmp_path / "a.bag") as writer:
        connection = writer.add_connection(
            "/wheel", wheel.__msgtype__, typestore=built.store, latching=1
        )
        writer.write(connection, T0 + MS, built.serialise(wheel))
    new = rewritten(tmp_path / "a.bag", "--offset", "/wheel=1")
    (found,) = new.decoded["/wheel"]
    assert (stamp(found), found.side, found.speed, found.age.nanosec) == (T0 + S, 1, 2.5, 4)
    assert new.connections["/wheel"].ext.offered_qos_profiles


@pytest.mark.slow
def test_our_recording_keeps_a_true_sidecar_and_table(tmp_path):
    old = record(tmp_path / "run", make_rig(sensor("lidar"), sensor("rgb"), duration=0.5))
    options = given(tmp_path, "camera", 20, time_offset_s=0.004)
    said = run("rewrite", old.folder, "-o", tmp_path / "first", *options)
    assert f"adds 4 ms to the stamps of {P}/rgb/image" in said
    run("rewrite", old.folder, "-o", tmp_path / "new", "--offset", "rgb=0.004")
    new = Recorded(tmp_path / "new")
    new.assert_accounted_for()
    assert (
        new.stamps("rgb/image") == new.log_times[f"{P}/rgb/image"] == new.stamps("rgb/camera_info")
    )
    assert [row["diff_ms"] for row in new.table()] == ["4.000000"] * len(old.table())
    assert json.dumps(new.sidecar["sensors"]) == json.dumps(old.sidecar["sensors"])
    assert inspected(new.folder)["findings"] == inspected(old.folder)["findings"]


@pytest.mark.parametrize(
    "name",
    [
        "nav2_turtlebot.mcap",
        "rosbag2_v4_talker_db3/talker.db3",
        "luminar_pointcloud.bag",
        "spot_raw.bag",
    ],
)
def test_a_public_bag_comes_out_as_it_was_or_as_rosbags_converts_it(tmp_path, name):
    def stored(path):
        if path.suffix == ".db3":  # rosbags 0.11.0 refuses this one's type hashes
            with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as file:
                joined = "messages JOIN topics ON topic_id = topics.id"
                return sorted(file.execute(f"SELECT name, timestamp, data FROM {joined}"))
        with AnyReader([path], default_typestore=humble) as reader:
            return sorted((c.topic, t, bytes(data)) for c, t, data in reader.messages())

    source, humble = public_data(f"bags/{name}"), get_typestore(Stores.ROS2_HUMBLE)
    expected = tmp_path / "theirs" if name.endswith(".bag") else source
    if expected != source:
        convert([source], expected, "mcap", 8, None, "file", humble, humble, [], [], [], [])
    run("rewrite", source, "-o", tmp_path / "ours")
    assert stored(tmp_path / "ours") == stored(expected)


def test_what_cannot_hold_is_refused_and_leaves_nothing(tmp_path):
    def refusal(bag, *options):
        said = run("rewrite", bag, "-o", tmp_path / "new", *options, code=2)
        assert not (tmp_path / "new").exists()
        return said

    bag, camera = car(tmp_path), given(tmp_path, "camera", 20, lidar_frame="lidar")
    assert "one of lidar, side_lidar" in refusal(bag, *given(tmp_path, "camera", 21))
    assert "give one tf frame two different poses" in refusal(bag, *camera, *camera)
    assert "needs exactly one of" in refusal(bag, *given(tmp_path, "radar", 22))
    assert "are 2 x 2" in refusal(bag, *lens_file(tmp_path / "lens.yaml", image_width=4))
    assert "has no header" in refusal(bag, "--offset", "/words=1")
    assert "outside the range of ROS timestamps" in refusal(bag, "--offset", "/imu=-1800000000")
    turning = [
        ("/tf", T0 + n * S, link(messages(), T0 + n * S, "mast", "camera", n)) for n in (0, 1)
    ]
    gimbal = car(tmp_path / "gimbal", tree=TREE[:2], more=turning)
    assert "not joined by fixed links" in refusal(gimbal, *camera)
    later = [("/tf_static", T0 + S, link(messages(), T0 + S, "mast", "lidar", 30))]
    assert "changes during the bag" in refusal(car(tmp_path / "later", more=later), *camera)
