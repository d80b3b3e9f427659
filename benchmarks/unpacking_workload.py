"""Writes a bag of 500 KITTI-sized images at 20 Hz and 250 clouds of 115,000 points at 10 Hz."""

import sys
from pathlib import Path

import cv2
import numpy as np
from rosbags.rosbag2 import StoragePlugin, Writer

from benchmarks.workloads import DATA
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr
from carla_sync.messages.clouds import encode_cloud
from carla_sync.messages.images import encode_image

CAMERA, LIDAR = "/camera/image_raw", "/lidar/points"
PAIRS = 250
_START_NS = 1_700_000_000 * 10**9
_IMAGE_PERIOD_NS = 50_000_000


def write_bag(folder: Path) -> Path:
    """Writes the bag uncompressed, as `ros2 bag record` does by default, and returns its file."""
    pixels, points = _content()
    with Writer(folder, version=8, storage_plugin=StoragePlugin.MCAP) as writer:
        camera = writer.add_connection(CAMERA, cdr.IMAGE, typestore=cdr.typestore())
        lidar = writer.add_connection(LIDAR, cdr.POINT_CLOUD, typestore=cdr.typestore())
        for number in range(2 * PAIRS):
            stamp_ns = _START_NS + number * _IMAGE_PERIOD_NS
            image = encode_image(stamp_ns, "camera", np.roll(pixels, number, axis=1), "bgr8")
            writer.write(camera, stamp_ns + 1_000_000, image)
            if number % 2 == 0:
                stamp_ns += 10_000_000
                cloud = encode_cloud(stamp_ns, "lidar", points[:, :3], {"intensity": points[:, 3]})
                writer.write(lidar, stamp_ns + 1_000_000, cloud)
    return next(folder.glob("*.mcap"))


def _content() -> tuple[Array, Array]:
    kitti = DATA / "frames" / "kitti_object"
    if kitti.is_dir():
        points = np.fromfile(kitti / "velodyne" / "000000.bin", np.float32).reshape(-1, 4)
        return cv2.imread(str(kitti / "image_2" / "000000.png")), points[:115_000]
    print("No KITTI frame is in CARLA_SYNC_DATA, so the bag holds noise.", file=sys.stderr)
    rng = np.random.default_rng(0)
    pixels = cv2.blur(rng.integers(0, 256, (370, 1224, 3), np.uint8), (5, 5))
    return pixels, rng.normal(0, 20, (115_000, 4)).astype(np.float32)
