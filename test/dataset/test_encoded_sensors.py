"""Video, LiDAR packets, and the sensors that are not decoded."""

import subprocess
import sys
from fractions import Fraction

import cv2
import numpy as np
import pytest

from carla_sync.api import open_dataset
from support import processes
from support.data import public_data
from support.foreign_bags import Unpacked, inspected, messages, run
from support.streets import BLANK, Recording, error_px, mounted, ns, pixels_of

FFMPEG, FOXGLOVE = "ffmpeg_image_transport_msgs/FFMPEGPacket", "foxglove_msgs/CompressedVideo"
TOPIC, COUNT = "/cam/image_raw/ffmpeg", 24


def colour(number):
    return 10 * number, 200 - 8 * number, 60


def video_bag(folder, codec="libx264", kind=FFMPEG, b_frames=0, lost=()):
    """A key frame every eight images, each of which has its own colour."""
    av, built, drive = pytest.importorskip("av"), messages("mcap"), Recording()
    sizes = "int32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\nbool is_bigendian"
    built.define(FFMPEG, f"std_msgs/Header header\n{sizes}\nuint8[] data")
    built.define(
        FOXGLOVE, "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format"
    )
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width, encoder.pix_fmt = *BLANK.shape[:2], "yuv420p"
    encoder.time_base = Fraction(1, 10)
    settings = f"keyint=8:min-keyint=8:scenecut=0:bframes={b_frames}:b-adapt=0:open-gop=0:qp=8"
    quiet = ":log-level=none" if codec == "libx265" else ""
    encoder.options = {f"{codec[3:]}-params": settings + quiet, "preset": "superfast"}
    packets = []
    for number in range(COUNT):
        frame = av.VideoFrame.from_ndarray(BLANK + np.uint8(colour(number)), format="bgr24")
        frame.pts = number
        packets += encoder.encode(frame)
        drive.cloud(number / 10)
    for sent, packet in enumerate([*packets, *encoder.encode()]):
        header, data = (
            built.header(ns(packet.pts / 10), "camera"),
            np.frombuffer(bytes(packet), "u1"),
        )
        name = f"h{codec[-3:]}"
        fields = {
            FFMPEG: (header, 320, 200, codec, packet.pts, int(packet.is_keyframe), False, data),
            FOXGLOVE: (header.stamp, "camera", data, name),
            "sensor_msgs/CompressedImage": (header, name, data),
        }
        if packet.pts not in lost:
            drive.records.append((TOPIC, ns(sent / 10), built.make(kind, *fields[kind])))
    drive.info(0)
    return drive.write(folder)


@pytest.mark.parametrize(
    ("codec", "kind", "b_frames"),
    [
        ("libx264", FFMPEG, 2),
        ("libx265", FFMPEG, 0),
        ("libx265", FOXGLOVE, 0),
        ("libx264", "sensor_msgs/CompressedImage", 0),
    ],
)
def test_each_image_of_a_video_is_the_one_of_its_stamp_in_any_order(
    tmp_path, codec, kind, b_frames
):
    bag = video_bag(tmp_path, codec, kind, b_frames)
    with open_dataset(bag) as dataset:
        for number in np.random.default_rng(0).permutation(COUNT):
            assert dataset[number].image()[50, 50].tolist() == pytest.approx(colour(number), abs=4)
    assert error_px(bag, pixels_of(mounted())) < 1e-3
    assert "undecodable" not in [finding["code"] for finding in inspected(bag)["findings"]]


def test_images_that_lack_an_earlier_packet_are_counted_and_not_written(tmp_path):
    unpacked = Unpacked(video_bag(tmp_path, lost=(0, 12)), tmp_path / "out")
    assert unpacked.streams[TOPIC]["left_out"] == {"undecodable": 7 + 3}
    for row in unpacked.rows:
        pixel = cv2.imread(str(unpacked.folder / row["file"]))[50, 50].tolist()
        assert pixel == pytest.approx(colour((int(row["stamp_ns"]) - ns(0)) // 10**8), abs=4)


def test_a_missing_extra_is_named_by_every_command(tmp_path, monkeypatch):
    bag = video_bag(tmp_path)
    monkeypatch.setitem(sys.modules, "av", None)
    for number, command in enumerate(
        (["unpack"], ["overlay"], ["export", "--format", "kitti"], ["export", "--format", "bev"])
    ):
        said = run(*command, bag, "-o", tmp_path / str(number), code=None)
        assert TOPIC in said and "install 'av>=" in said
    said = run("calibrate", "scene", bag, "-o", tmp_path / "c.yaml", code=2)
    assert TOPIC in said and "install 'av>=" in run("inspect", bag)


def test_real_velodyne_packets_become_clouds(tmp_path, monkeypatch):
    pytest.importorskip("velodyne_decoder")
    packets = public_data("bags/velodyne_vlp32_packets")
    with open_dataset(packets) as dataset:
        cloud = dataset[1].cloud()
        assert len(dataset) == 5 and len(cloud) > 5000
    # The VLP-32C's data sheet: 32 beams from -25 to 15 degrees, which do not start at its origin.
    elevations_deg = np.degrees(np.arctan2(cloud["z"], np.hypot(cloud["x"], cloud["y"])))
    assert len(np.unique(cloud["ring"])) > 25 and abs(cloud["time"]).max() < 0.11
    assert (elevations_deg.min(), elevations_deg.max()) == pytest.approx((-25, 15), abs=1.5)
    # The decoder complains at exit of any of its objects that were not collected.
    unpack = processes.command("unpack", packets, "-o", tmp_path / "clouds")
    assert subprocess.run(unpack, capture_output=True, check=True).stderr == b""
    monkeypatch.setitem(sys.modules, "velodyne_decoder", None)
    said = run("unpack", packets, "-o", tmp_path / "none", code=2)
    assert "install 'velodyne-decoder" in said and "velodyne_pointcloud" in said


@pytest.mark.parametrize(
    ("topic", "kind", "frame", "fix"),
    [
        ("/rear/image/theora", "theora_image_transport/Packet", "rear", "image_transport"),
        (
            "/rear/draco",
            "point_cloud_interfaces/CompressedPointCloud2",
            "rear",
            "point_cloud_transport",
        ),
        ("/rear/packets", "pandar_msgs/PandarScan", "rear", "Hesai"),
        ("/cam/image_raw/theora", "theora_image_transport/Packet", "camera", None),
        ("/packets", "pandar_msgs/PandarScan", "lidar", None),
    ],
)
def test_a_sensor_that_is_not_decoded_is_named_unless_it_is_there_twice(
    tmp_path, topic, kind, frame, fix
):
    drive, built = Recording().sense(), messages("mcap")
    built.define(kind, "std_msgs/Header header")
    drive.records.append((topic, ns(0), built.make(kind, built.header(ns(0), frame))))
    bag = drive.write(tmp_path)
    for said in (
        run("unpack", bag, "-o", tmp_path / "u"),
        run("overlay", bag, "-o", tmp_path / "o"),
    ):
        assert (topic in said and fix in said) if fix else topic not in said
    assert [finding["topic"] for finding in inspected(bag)["findings"]] == [topic] * bool(fix)


def test_a_forked_worker_decodes_a_video_that_its_parent_has_begun(tmp_path):
    def read(dataset, seed):
        for number in np.random.default_rng(seed).permutation(COUNT):
            assert dataset[number].image()[50, 50].tolist() == pytest.approx(colour(number), abs=4)

    with open_dataset(video_bag(tmp_path)) as dataset:
        dataset[3].image()
        processes.in_forks(read, dataset)
