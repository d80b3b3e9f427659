"""What unpack writes, and reading it back."""

import csv
import subprocess
import sys
import tracemalloc

import cv2
import numpy as np
import pytest
import yaml
from pypcd4 import PointCloud

from carla_sync.dataset.sources.opening import open_frames
from support import faults, recordings, rigs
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
    assert "20 not_matched" in found.output and "no point times" in found.output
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


@pytest.mark.slow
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


def test_an_image_with_a_wrong_encoding_is_reported_with_the_option_that_mends_it(tmp_path):
    records = drive({LIDAR: steady(10, 1)}) + [
        (CAMERA, t, messages().image(t, encoding="unheard_of" if i == 3 else "mono8"))
        for i, t in enumerate(steady(10, 1)[0])
    ]
    found = Unpacked(write_bag(tmp_path, records), tmp_path / "out")
    assert found.streams[CAMERA]["left_out"] == {"undecodable": 1}
    assert "--encoding" in found.output
