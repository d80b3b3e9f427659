"""Extracts pairs as people's own scripts do: all in memory, points as tuples, on one thread.

Usage: usual_script.py BAG DIR
"""

import math
import struct
import sys
from pathlib import Path

import cv2
import numpy as np
from rosbags.highlevel import AnyReader

PCD_HEADER = (
    "VERSION 0.7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nWIDTH {0}\n"
    "HEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {0}\nDATA binary\n"
)


def read_points(cloud):
    """Gives a tuple for each point that has no NaN, as `point_cloud2.read_points` gives in ROS
    1."""
    for point in struct.iter_unpack("<ffff", cloud.data):
        if not any(map(math.isnan, point)):
            yield point


def main(bag: Path, output: Path) -> None:
    images, clouds = [], []
    with AnyReader([bag]) as reader:
        for connection, _, data in reader.messages():
            message = reader.deserialize(data, connection.msgtype)
            stamp_ns = message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
            (images if connection.msgtype.endswith("Image") else clouds).append((stamp_ns, message))
    output.mkdir()
    image_stamps_ns = np.array([stamp_ns for stamp_ns, _ in images])
    for number, (stamp_ns, cloud) in enumerate(clouds):
        image_ns, image = images[abs(image_stamps_ns - stamp_ns).argmin()]
        if abs(image_ns - stamp_ns) > 50_000_000:
            continue
        pixels = image.data.reshape(image.height, image.width, 3)
        cv2.imwrite(str(output / f"{number:06d}.png"), pixels)
        points = np.array(list(read_points(cloud)), np.float32)
        header = PCD_HEADER.format(len(points)).encode()
        (output / f"{number:06d}.pcd").write_bytes(header + points.tobytes())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
