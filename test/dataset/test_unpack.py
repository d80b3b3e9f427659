"""What unpack writes, and reading it back."""

import csv
import json
import shutil
import subprocess
import sys
import tracemalloc

import cv2
import numpy as np
import pytest
import yaml
from pypcd4 import PointCloud

from carla_sync.dataset.source import open_frames
from carla_sync.errors import BadInputError
from support import faults, recordings, rigs
from support.data import public_data
from support.foreign_bags import (
    CAMERA,
    LIDAR,
    T0,
    S,
    Unpacked,
    drive,
    inspected,
    messages,
    ring,
    run,
    steady,
    write_bag,
)

K = [[500, 0, 320], [0, 510, 240], [0, 0, 1]]


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    built = messages()
    records = [
        ("/tf_static", T0 - S, built.tf(0, "base", "/lidar", (0, 0, 2))),
        ("/tf_static", T0 - S, built.tf(0, "base", "camera", (1, 0, 1))),
        ("/camera/camera_info", T0 - S, built.camera_info(T0, K, [0.1, 0, 0, 0, 0])),
        *drive({LIDAR: steady(10, 2), CAMERA: steady(20, 2, 4)}),
    ]
    for t in steady(100, 2, 1)[0]:
        records.append(("/imu", t, built.imu(t, (0, 0, 1))))
        records.append(("/tf", t, built.tf(t, "map", "odom", (0, 0, 0))))
        records.append(("/tf", t, built.tf(t, "odom", "base", ((t - T0) / S, 0, 0))))
        records.append(("/tf", t, built.tf(t, "base", "wheel", (0, 1, 0))))
    return write_bag(tmp_path_factory.mktemp("bag"), records)


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_plain_unpack_does_not_wait_for_scipy(bag, tmp_path):
    arguments = [sys.executable, "-X", "importtime", "-m", "carla_sync", "unpack", bag, "-o"]
    result = subprocess.run([*arguments, tmp_path], capture_output=True, text=True, check=True)
    assert "cv2" in result.stderr
    assert "scipy" not in result.stderr


def test_no_options_give_the_documented_folder_and_reruns_are_identical(bag, tmp_path):
    found = Unpacked(bag, tmp_path / "a")
    assert found.rows[1] == {
        "frame": "1",
        "reference_stamp_ns": "1700000000100000000",
        "topic": CAMERA,
        "stamp_ns": "1700000000104000000",
        "diff_ms": "4.000000",
        "reference_file": "pointcloud/lidar_points/000001.pcd",
        "file": "image/camera_image_raw/000001.png",
    }
    assert len(files(found.folder)) == 43 and found.summary["format_version"] == 1
    assert set(found.streams[CAMERA]["gaps"].values()) == {4.0}
    assert found.summary["not_selected"]["/imu"] == 200
    assert "20 not_matched" in found.output and "XYZIRT" in found.output
    info = yaml.safe_load((found.folder / "calibration/camera_image_raw.yaml").read_text())
    assert info["camera_matrix"] == {"rows": 3, "cols": 3, "data": np.ravel(K).tolist()}
    assert files(Unpacked(bag, tmp_path / "b").folder) == files(found.folder)
    assert "never overwritten" in run("unpack", bag, "-o", found.folder, code=2)


def test_a_window_keeps_earlier_static_data_and_the_poses_around_its_frames(bag, tmp_path):
    options = "--start", 1, "--end", 1.6, "--every", 2, "--image-format", "jpeg"
    found = Unpacked(bag, tmp_path, *options)
    assert [(lidar_ns - T0) / S for lidar_ns, _ in found.pairs()] == [1.0, 1.2, 1.4]
    assert found.streams[LIDAR]["left_out"] == {"outside_window": 14, "skipped_by_every": 3}
    assert (tmp_path / found.rows[0]["file"]).read_bytes()[:2] == b"\xff\xd8"
    with open_frames(tmp_path) as frames:
        mounts = {
            link.child: link.parent_from_child[:3, 3].tolist() for link in frames.static_transforms
        }
        assert mounts == {"lidar": [0, 0, 2], "camera": [1, 0, 1]}
        assert frames.streams["camera_image_raw"].intrinsics.k.tolist() == K
        tracks = {track.child: track for track in frames.poses}
        assert tracks.keys() == {"odom", "base"}
        assert {1.191, 1.201, 1.211} <= set(tracks["base"].xyz_xyzw[:, 0])


def test_an_imu_in_g_is_converted_and_gives_a_row_for_each_frame(bag, tmp_path):
    found = Unpacked(bag, tmp_path, "--topic", CAMERA, "--topic", "imu")
    with (tmp_path / "samples/imu.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["stamp_ns"]) for row in rows] == list(steady(10, 2, 1)[0])
    assert {(row["accel_z_m_s2"], row["gyro_z_rad_s"]) for row in rows} == {("9.80665", "0.5")}
    assert "are in g" in found.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--topic", "/absent"], f"are on {CAMERA}, {LIDAR}"),
        (["--topic", "/tf"], "choose an image, cloud"),
        (["--reference", "/imu"], "cannot be the reference"),
        (["--offset", "/imu=1"], "add it. Try: --topic /imu"),
        (["--offset", CAMERA], "TOPIC=VALUE"),
        (["--offset", f"{CAMERA}=nan"], "takes a number"),
        (["--threshold-ms", "-1"], "0 or more"),
        (["--start", "2", "--end", "1"], "window is empty"),
        (["--encoding", f"{CAMERA}=rgb8"], "need 6 bytes a row"),
        (["--sweep-instant", "end"], "no point times"),
    ],
)
def test_bad_options_are_refused_before_any_work(bag, tmp_path, options, message):
    assert message in run("unpack", bag, "-o", tmp_path / "out", *options, code=2)
    assert not (tmp_path / "out").exists()


def test_two_lidars_are_ambiguous_and_a_radar_is_not(tmp_path):
    streams = {LIDAR: steady(10, 1), "/radar/points": steady(10, 1)}
    Unpacked(write_bag(tmp_path / "a", drive(streams)), tmp_path / "out")
    two = write_bag(tmp_path / "b", drive(streams | {"/rear/points": steady(10, 1)}))
    assert f"one of {LIDAR}, /rear/points." in run("unpack", two, "-o", tmp_path / "x", code=2)


def test_packets_say_what_to_run_first(tmp_path):
    packets = public_data("bags/velodyne_vlp32_packets")
    assert "velodyne_pointcloud" in run("unpack", packets, "-o", tmp_path, code=2)


def test_compressed_images_keep_their_bytes_and_a_bad_one_costs_one_frame(tmp_path):
    jpeg = cv2.imencode(".jpg", np.zeros((8, 8, 3), np.uint8))[1].tobytes()
    records = drive({LIDAR: steady(10, 1)}) + [
        (CAMERA, t, messages().compressed(t, "jpeg", b"junk" if i == 3 else jpeg))
        for i, t in enumerate(steady(10, 1)[0])
    ]
    found = Unpacked(write_bag(tmp_path, records), tmp_path / "out")
    assert [int(row["frame"]) for row in found.rows] == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    assert (found.folder / "image/camera_image_raw/000004.jpg").read_bytes() == jpeg
    assert found.streams[CAMERA]["left_out"] == {"undecodable": 1}
    assert not (found.folder / "pointcloud/lidar_points/000003.pcd").exists()


def test_topic_names_stay_text_in_paths_and_tables(tmp_path):
    names = [
        "../../up",
        "<script>alert(1)</script>",
        "=1+1",
        "/a/b",
        "/A_b",
        "..",
        "/\x1b[2J" + "x" * 300,
    ]
    bag = write_bag(tmp_path, drive(dict.fromkeys([LIDAR, *names], steady(10, 0.1))))
    found = Unpacked(bag, tmp_path / "deep/out")
    pictures = list(tmp_path.rglob("*.png"))
    assert {path.parents[1] for path in pictures} == {found.folder / "image"}
    assert len({path.parent.name.lower() for path in pictures}) == len(names)
    assert "'=1+1" in {row["topic"] for row in found.rows} and "\x1b" not in found.output
    with open_frames(found.folder) as frames:
        assert {capture.stream.topic for capture in frames[0].captures.values()} == {LIDAR, *names}


def test_fields_that_a_pcd_cannot_spell_stay_apart(tmp_path):
    names = ["a b", "a_b", "a/b", "é"]
    points = ring(5, extra=[(name, "u1") for name in names])
    for value, name in enumerate(names):
        points[name] = value
    bag = write_bag(tmp_path, [(LIDAR, T0, messages().cloud(T0, points))])
    file = Unpacked(bag, tmp_path / "out").folder / "pointcloud/lidar_points/000000.pcd"
    read = PointCloud.from_path(file).pc_data
    assert read[0].item()[4:] == (0, 1, 2, 3) and read["a_b"][0] == 1
    assert open_frames(tmp_path / "out")[0].captures["lidar_points"].load().tobytes() == (
        points.tobytes()
    )


def test_jpeg_leaves_class_ids_exact(tmp_path):
    sensors = map(rigs.sensor, ("lidar", "rgb", "semantic"))
    bag = faults.drive(tmp_path / "bag", *sensors, duration=0.1)
    folder = Unpacked(bag, tmp_path / "out", "--image-format", "jpeg").folder
    pictures = sorted(path.relative_to(folder).as_posix() for path in folder.glob("image/*/*"))
    assert pictures == ["image/rgb/000000.jpg", "image/semantic/000000.png"]


def test_memory_does_not_follow_the_size_of_the_bag(tmp_path):
    points = ring(60_000)
    records = [(LIDAR, t, messages().cloud(t, points)) for t in steady(10, 12)[0]]
    bag = write_bag(tmp_path, records)
    tracemalloc.start()
    Unpacked(bag, tmp_path / "out")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 120 * points.nbytes / 3


@pytest.mark.parametrize("sweep", ["compensated", "raw"])
def test_our_own_recording_unpacks_without_loss_and_raises_no_alarm(tmp_path, sweep):
    sensors = [rigs.sensor(kind) for kind in rigs.KINDS if kind != "lidar"]
    sensors += [rigs.sensor("lidar", sweep=sweep), rigs.sensor("rgb", id="odd", rate_hz=15)]
    rig = rigs.write_rig(tmp_path / "rig.yaml", *sensors, sync={"reference": "lidar"})
    run("collect", rig, "--simulator", "builtin", "-o", tmp_path / "bag")
    recorded, found = (
        recordings.Recorded(tmp_path / "bag"),
        Unpacked(tmp_path / "bag", tmp_path / "out"),
    )
    assert inspected(tmp_path / "bag")["findings"] == []
    assert [
        {key: row[key] for key in recorded.table()[0]}
        for row in found.rows
        if "odom" not in row["topic"]
    ] == sorted(recorded.table(), key=lambda row: (int(row["frame"]), row["topic"]))
    for source in (tmp_path / "bag", found.folder):
        with open_frames(source) as frames:
            assert (len(frames), frames.reference) == (10, "lidar")
            assert frames.streams.keys() == {*rigs.KINDS, "odd", "odometry"}
            assert frames.streams["depth"].intrinsics.k[0, 2] == 79.5
            for name, capture in frames[-1].captures.items():
                message = recorded.at(capture.stream.topic, capture.stamp_ns)
                assert capture.frame_id == message.header.frame_id
                if name == "gnss":
                    assert capture.load()["latitude_deg"] == message.latitude
                elif capture.stream.kind != "samples":
                    sent = (recordings.image if hasattr(message, "step") else recordings.cloud)(
                        message
                    )
                    assert capture.load().dtype == sent.dtype
                    assert capture.load().tobytes() == sent.tobytes()


def test_deleting_files_removes_their_pairs(bag, tmp_path):
    found = Unpacked(bag, tmp_path, "--topic", CAMERA, "--topic", "/imu")
    for gone in (found.rows[0]["file"], found.rows[4]["reference_file"]):
        (tmp_path / gone).unlink()
    with open_frames(tmp_path) as frames:
        assert [frame.name for frame in frames][:2] == ["000001", "000003"] and len(frames) == 18
        capture = frames[1].captures["camera_image_raw"]
        assert (capture.stamp_ns, capture.file.name) == (T0 + 304_000_000, "000003.png")
    shutil.rmtree(tmp_path / "image")
    assert len(open_frames(tmp_path)) == 19


def test_a_folder_made_by_hand_pairs_by_name(tmp_path):
    source = public_data("frames/opencalib_1")
    for target in ("image/front/a.jpg", "image/front/b.jpg", "pointcloud/top/b.pcd"):
        (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / f"calib{target[-4:]}", tmp_path / target)
    (tmp_path / "calibration").mkdir()
    info = {
        "image_width": 1920,
        "image_height": 1200,
        "camera_matrix": {"data": np.ravel(K).tolist()},
    }
    (tmp_path / "calibration/front.yaml").write_text(yaml.safe_dump(info))
    (frame,) = frames = open_frames(tmp_path)
    top, front = frame.captures.values()
    assert (frames.reference, frame.name, top.stamp_ns) == ("top", "b", None)
    assert top.load().shape == (101_340,) and top.load()["ring"].max() == 63
    assert front.load().shape == (1200, 1920, 3) and front.stream.intrinsics.k.tolist() == K


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("summary.json", json.dumps({"format_version": 2}), "upgrade carla_sync"),
        ("summary.json", "{", "unpack again"),
        ("sync_timestamps.csv", "frame,reference_stamp_ns\n0,1.7E+18", "line 2"),
        ("calibration/camera_image_raw.yaml", "camera_matrix: [1, 2]", "no valid camera_matrix"),
        ("pointcloud/lidar_points/000000.pcd", "junk", "Cannot read the cloud"),
        ("image/camera_image_raw/000000.png", "", "Cannot read the image"),
    ],
)
def test_a_spoilt_folder_names_the_file(bag, tmp_path, name, text, message):
    (Unpacked(bag, tmp_path).folder / name).write_text(text)
    with pytest.raises(BadInputError, match=message) as raised:
        [capture.load() for capture in open_frames(tmp_path)[0].captures.values()]
    assert name in str(raised.value)
