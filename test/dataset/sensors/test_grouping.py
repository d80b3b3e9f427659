"""Which topics are one sensor, which are two, and which are none."""

import cv2
import numpy as np
import pytest

from carla_sync.api import Matching, open_dataset
from carla_sync.bags.bag import Bag
from carla_sync.dataset.catalogue import Catalogue
from carla_sync.messages.kinds import Kind
from support import drives
from support.data import public_data
from support.drives import export, pose
from support.foreign_bags import Unpacked, inspected, messages, run
from support.recordings import moved
from support.streets import (
    BASE_FROM_CAMERA,
    BASE_FROM_LIDAR,
    K,
    Recording,
    ns,
    photo,
    straight,
    sweep,
)

LIDAR, CAMERA = "/lidar/points", "/cam/image_raw"
TIMES_S = np.arange(8) / 10
PHOTO = photo()
GREY = cv2.cvtColor(PHOTO, cv2.COLOR_BGR2GRAY)
OTHER_PHOTO = PHOTO[::-1, ::-1]
SWEEP = sweep(lambda _: np.eye(4), 0)[0][::3]
# What a second LiDAR sees from four metres further on.
OTHER_SWEEP = sweep(lambda _: pose((4, 0, -0.5)), 0)[0][::3]
CELLS = np.mgrid[0:3:0.05, 0:1:0.05, 0:1].reshape(3, -1).T + 0.025
AHEAD = np.random.default_rng(0).uniform((-1, -1, 1), (1, 1, 5), (200, 3))
PANORAMA = np.random.default_rng(0).integers(0, 9000, (32, 512), np.uint16)


def drive():
    recording = Recording()
    recording.move("odom", "base_link", lambda _: pose(), hz=10)
    for time_s in TIMES_S:
        recording.cloud(time_s, SWEEP)
        recording.image(time_s, PHOTO)
        recording.info(time_s)
    return recording


def images(topic, pixels=PHOTO, frame="camera", encoding="bgr8", times_s=TIMES_S, **info):
    def add(recording):
        for time_s in times_s:
            recording.image(time_s, pixels, frame, topic, encoding)
            if info:
                recording.info(time_s, frame=frame, topic=info["info"], p=info.get("p", P))

    return add


def packed(topic, data, text="bgr8; jpeg compressed bgr8"):
    def add(recording):
        recording.records += [
            (topic, ns(t), messages().compressed(ns(t), text, bytes(data))) for t in TIMES_S
        ]

    return add


def clouds(topic, xyz, frame, times_s=TIMES_S, **columns):
    def add(recording):
        for time_s in times_s:
            recording.cloud(time_s, xyz(time_s) if callable(xyz) else xyz, frame, topic, **columns)

    return add


def origins(path):
    with Bag(path) as bag:
        streams = Catalogue(bag).of_kind(Kind.IMAGE, Kind.CLOUD)
    return {s.topic: (s.origin.value, *s.made_from) for s in streams if s.origin}


def written(folder, *additions):
    recording = drive()
    for add in additions:
        add(recording)
    return recording.write(folder)


P = np.c_[K, [0, 0, 0]]
RIGHT_P = np.c_[K, [-0.12 * K[0, 0], 0, 0]]
JPEG = cv2.imencode(".jpg", PHOTO)[1]
ON_VEHICLE = moved(BASE_FROM_LIDAR, SWEEP)
OF_THE_CAMERA, OF_THE_LIDAR = ("copy", CAMERA), ("copy", LIDAR)
DERIVED = {
    "compressed": (packed(f"{CAMERA}/compressed", JPEG), OF_THE_CAMERA),
    "an empty transport": (packed(f"{CAMERA}/compressedDepth", b"", ""), OF_THE_CAMERA),
    "rectified": (images("/cam/image_rect_color"), OF_THE_CAMERA),
    "grey": (images("/cam/image_mono", GREY, encoding="mono8"), OF_THE_CAMERA),
    "throttled": (images("/cam/image_throttled", times_s=TIMES_S[::3]), OF_THE_CAMERA),
    "relayed under any name": (images("/a/b", PHOTO[::2, ::2]), OF_THE_CAMERA),
    "a detector's picture": (images("/yolo/detections", OTHER_PHOTO), ("visualisation",)),
    "a picture of a map": (images("/map_image/full", OTHER_PHOTO, "picture"), ("visualisation",)),
    "a debug image": (images("/cam/debug_image", OTHER_PHOTO, ""), ("visualisation",)),
    "a stereo pair side by side": (
        images("/cam/stereo/image_raw", np.hstack([PHOTO, PHOTO]), "middle"),
        ("visualisation",),
    ),
    "one picture": (images("/logo", OTHER_PHOTO, "logo", times_s=[0]), ("sent_once",)),
    "a panorama": (images("/a", PANORAMA, "lidar", "mono16"), ("panorama", LIDAR)),
    "a subset under any name": (clouds("/a", SWEEP[::4], "lidar"), OF_THE_LIDAR),
    "voxels": (clouds("/filtered_points", SWEEP.round(), "lidar"), OF_THE_LIDAR),
    "on the vehicle": (clouds("/a", ON_VEHICLE, "base_link"), OF_THE_LIDAR),
    "in the world": (clouds("/cloud_registered", ON_VEHICLE, "odom", TIMES_S + 0.01), OF_THE_LIDAR),
    "concatenated": (clouds("/concatenated/points", ON_VEHICLE, "base_link"), ("merged", LIDAR)),
    "a depth camera's": (clouds("/a", AHEAD, "camera"), ("camera_cloud", CAMERA)),
    "a ZED's, with x forward": (
        clouds("/a", AHEAD[:, ::-1], "zed", rgb=np.zeros(200, "f4")),
        ("camera_cloud", CAMERA),
    ),
    "a map sent once": (clouds("/a", ON_VEHICLE, "map", [0]), ("sent_once",)),
    "a map that grows": (
        clouds("/a", lambda t: ON_VEHICLE[: round(500 + 2000 * t)], "map"),
        ("map",),
    ),
    "cells": (clouds("/a", CELLS, "odom"), ("map",)),
}


@pytest.mark.parametrize(("add", "origin"), DERIVED.values(), ids=DERIVED)
def test_a_topic_that_is_no_further_sensor_is_known_for_what_it_is(tmp_path, add, origin):
    assert list(origins(written(tmp_path, add)).values()) == [origin]


SENSORS = {
    "a stereo pair in one frame": images("/b/image_raw", info="/b/camera_info", p=RIGHT_P),
    "an uncalibrated right camera": images("/cam/right/image_raw"),
    "a camera left at the default frame": images("/usb/image_raw", OTHER_PHOTO),
    "the same view in another frame": images("/cam/image_color", frame="other"),
    "a tracking camera": images("/tracking/image_raw", OTHER_PHOTO, info="/tracking/camera_info"),
    "a slow camera": images("/rear/image_raw", OTHER_PHOTO, "rear", times_s=[0, 0.5]),
    "a wide grey camera": images("/strip", GREY[:40], "strip", "mono8"),
    "a LiDAR left at the default frame": clouds("/lidar/points_2", OTHER_SWEEP, "lidar"),
    "a LiDAR in the vehicle's frame": clouds("/rear/points", OTHER_SWEEP, "base_link"),
    "another LiDAR, filtered": clouds("/rear/points_filtered", OTHER_SWEEP, "rear"),
    "a LiDAR that names the camera's frame": clouds("/rear/points", OTHER_SWEEP, "camera"),
}


@pytest.mark.parametrize("add", SENSORS.values(), ids=SENSORS)
def test_a_second_sensor_is_not_taken_for_the_first(tmp_path, add):
    assert origins(written(tmp_path, add)) == {}


def test_a_lidar_that_is_only_recorded_in_the_world_frame_is_no_map(tmp_path):
    recording = Recording()
    recording.move("map", "base_link")
    clouds("/mapping/points", lambda t: sweep(straight, t)[2][::9], "map")(recording)
    clouds("/mapping/map", CELLS, "map")(recording)
    assert origins(recording.write(tmp_path)) == {"/mapping/map": ("map",)}


def test_a_snapshot_with_one_message_of_each_sensor_keeps_them_all(tmp_path):
    assert origins(Recording().sense(count=1).write(tmp_path)) == {}


def test_a_cloud_of_several_lidars_replaces_them_all(tmp_path):
    base_from_rear = pose((-4, 0, 1))
    both = np.vstack([ON_VEHICLE, moved(base_from_rear, OTHER_SWEEP)])
    bag = written(
        tmp_path,
        lambda recording: recording.link(0, "base_link", "rear", base_from_rear, "/tf_static"),
        clouds("/rear/points", OTHER_SWEEP, "rear"),
        clouds("/all", both, "base_link"),
        clouds("/obstacles", both[::5], "base_link"),
    )
    lidars = {LIDAR, "/rear/points"}
    found = {topic: (origin, set(sources)) for topic, (origin, *sources) in origins(bag).items()}
    assert found == {"/all": ("merged", lidars), "/obstacles": ("copy", lidars)}
    said = run("export", bag, "--format", "bev", "-o", tmp_path / "bev", code=2)
    assert "/all" in said and "/obstacles" not in said
    (summary,) = export("nuscenes", tmp_path / "out", bag, "--reference", "all")["bags"]
    assert summary["channels"] == {"LIDAR_TOP": "/all", "CAM_FRONT": CAMERA}


def test_rewrite_moves_the_stamps_of_every_topic_of_a_named_sensor(tmp_path):
    bag = written(tmp_path, DERIVED["compressed"][0])
    run("rewrite", bag, "-o", tmp_path / "out", "--offset", "cam=0.02")
    with Bag(tmp_path / "out") as copy:
        for topic in (CAMERA, f"{CAMERA}/compressed"):
            assert copy.topics[topic].stamps_ns.tolist() == [ns(t + 0.02) for t in TIMES_S]


def test_a_refusal_names_the_images_that_were_passed_over(tmp_path):
    recording = Recording()
    clouds(LIDAR, SWEEP, "lidar")(recording)
    images("/depth", GREY.astype("f4"), encoding="32FC1")(recording)
    images(CAMERA, times_s=[0])(recording)
    said = run(
        "export", recording.write(tmp_path), "--format", "kitti", "-o", tmp_path / "k", code=2
    )
    assert "/depth holds depth" in said and f"{CAMERA} is left out" in said


def test_the_fuller_form_of_a_camera_is_its_main_stream(tmp_path):
    recording = Recording()
    images(CAMERA, times_s=TIMES_S[::4])(recording)
    packed(f"{CAMERA}/compressed", JPEG)(recording)
    assert origins(recording.write(tmp_path)) == {CAMERA: ("copy", f"{CAMERA}/compressed")}


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """One LiDAR and one camera, as `ros2 bag record -a` stores them."""
    kinds = "compressed", "an empty transport", "rectified", "a debug image", "a panorama", "voxels"
    return written(
        tmp_path_factory.mktemp("everything"),
        *(DERIVED[kind][0] for kind in kinds),
        clouds("/no_ground", SWEEP[:0], "lidar"),
        clouds("/cam/points", AHEAD, "camera", TIMES_S[::3]),
        clouds("/map/points", ON_VEHICLE + 80_000, "map", [-0.1]),
    )


def test_an_export_has_each_sensor_once_and_accounts_for_every_topic(everything, tmp_path):
    (bag,) = export("nuscenes", tmp_path, everything)["bags"]
    assert bag["channels"] == {"LIDAR_TOP": LIDAR, "CAM_FRONT": CAMERA}
    assert [bag["topics"][topic]["exported"] for topic in (LIDAR, CAMERA)] == [8, 8]
    with Bag(everything) as recorded:
        counts = {name: len(topic) for name, topic in recorded.topics.items()}
    assert {t: one["messages"] for t, one in bag["topics"].items()} | bag["not_selected"] == counts
    assert all(any(note.startswith(t) for note in bag["notes"]) for t in origins(everything))


def test_a_named_topic_takes_the_place_of_its_sensors_main_stream(everything, tmp_path):
    options = "--camera", "image_rect_color", "--reference", "filtered_points"
    (bag,) = export("nuscenes", tmp_path, everything, *options)["bags"]
    assert list(bag["channels"].values()) == ["/filtered_points", "/cam/image_rect_color"]


def test_unpack_keeps_other_data_of_a_sensor_without_losing_frames_to_it(everything, tmp_path):
    streams = Unpacked(everything, tmp_path).streams
    exported = {topic: entry["exported"] for topic, entry in streams.items()}
    assert exported == {LIDAR: 8, CAMERA: 8, "/a": 8, "/cam/points": 3}
    for source in (everything, tmp_path):
        with open_dataset(source) as dataset:
            assert len(dataset) == 8 and np.array_equal(dataset[1].image(), PHOTO)
            assert dataset[1].image("a").shape == PANORAMA.shape


def test_a_folder_exports_the_same_sensors_as_its_bag(everything, tmp_path):
    (summary,) = export("nuscenes", tmp_path / "out", Unpacked(everything, tmp_path / "u").folder)[
        "bags"
    ]
    assert summary["channels"] == {"LIDAR_TOP": LIDAR, "CAM_FRONT": CAMERA}


def test_a_sensors_name_means_its_main_stream(everything):
    with open_dataset(everything, matching=Matching(topics=["cam"])) as dataset:
        assert [stream.topic for stream in dataset.streams.values()] == [LIDAR, CAMERA]


def test_inspect_checks_each_sensor_once_and_finds_no_fault_in_a_map(everything):
    report = inspected(everything)
    assert (report["reference"], list(report["mounts"]), report["findings"]) == (
        LIDAR,
        [CAMERA],
        [],
    )
    assert report["topics"]["/cam/image_rect_color"]["made_from"] == [CAMERA]


def test_a_real_ousters_panoramas_are_no_cameras(tmp_path):
    bag = public_data("bags/ouster_os1_ros1_profile.mcap")
    assert list(origins(bag).values()) == [("panorama", "/os1_cloud_node/points")] * 3
    assert inspected(bag)["mounts"] == {}
    assert "intrinsics" not in Unpacked(bag, tmp_path).output


def rear_camera(times_s, late_s=0.0, info="/rear/camera_info"):
    def add(recording):
        recording.link(
            0, "base_link", "rear", pose(rotvec_deg=(0, 0, 180)) @ BASE_FROM_CAMERA, "/tf_static"
        )
        count = len(recording.records)
        images(
            "/rear/image_raw",
            OTHER_PHOTO,
            "rear",
            times_s=np.add(times_s, late_s),
            **({"info": info} if info else {}),
        )(recording)
        recording.records[count:] = [
            (t, at - ns(late_s) + ns(0) + 1, m) for t, at, m in recording.records[count:]
        ]

    return add


@pytest.mark.parametrize("named", [(), ("--camera", "cam")])
@pytest.mark.parametrize(
    "other", [rear_camera([0, 0.5]), rear_camera(TIMES_S, late_s=37)], ids=["slow", "wrong clock"]
)
def test_a_camera_that_kitti_does_not_use_costs_it_nothing(tmp_path, other, named):
    (bag,) = export("kitti", tmp_path / "out", written(tmp_path, other), *named)["bags"]
    assert bag["samples"] == 8
    assert list(bag["topics"]["/rear/image_raw"]["left_out"]) == ["not_in_this_format"]


def test_a_wrong_clock_is_still_refused_where_the_camera_is_used(tmp_path):
    bag = written(tmp_path, rear_camera(TIMES_S, late_s=37))
    said = run("export", bag, "--format", "nuscenes", "-o", tmp_path / "a", code=2)
    assert "--offset /rear/image_raw=-37" in said
    (summary,) = export("bev", tmp_path / "b", bag)["bags"]
    assert summary["samples"] == 8


def test_an_uncalibrated_camera_costs_nuscenes_nothing(tmp_path):
    bag = written(tmp_path, rear_camera([0.2, 0.3], info=None))
    assert export("nuscenes", tmp_path / "out", bag)["bags"][0]["samples"] == 2


def test_overlay_draws_every_image_of_a_slow_and_a_fast_camera(tmp_path):
    cameras = drives.overlay(written(tmp_path, rear_camera([0.1, 0.6])), tmp_path / "out")[
        "cameras"
    ]
    assert {c["topic"]: len(c["frames"]) for c in cameras.values()} == {
        CAMERA: 8,
        "/rear/image_raw": 2,
    }
