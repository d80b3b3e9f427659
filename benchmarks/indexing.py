"""Times opening a bag of 200,000 small messages, against rosbags iterating over the same bag.

Both run in this process on a file in the page cache, and are timed in processor time.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from benchmarks.steady import steady
from carla_sync.bags.bag import Bag
from carla_sync.messages import cdr, motion

MESSAGES = 200_000
# For a .db3, fetching the rows is most of the time of both, and we then still have to index them.
_TARGETS = {"mcap": 1, "ros1": 1, "sqlite3": None}
_START_NS = 1_700_000_000 * 10**9
_PERIOD_NS = 2_500_000
_POSE, _TEXT = "geometry_msgs/msg/PoseStamped", "std_msgs/msg/String"


def measure(scratch: Path) -> list[dict[str, Any]]:
    results = []
    for storage, target in _TARGETS.items():
        path = _write_bag(scratch, storage)
        ours, baseline = (steady(partial(_timed, count, path)) for count in (_index, _iterate))
        results.append(
            {
                "name": f"indexing {MESSAGES:,} messages over rosbags iterating, {storage}",
                "ratio": ours.median / baseline.median,
                "target": target,
                "is_ceiling": True,
                "seconds": ours.median,
                "baseline_seconds": baseline.median,
            }
        )
    return results


def _index(path: Path) -> int:
    with Bag(path) as bag:
        return sum(map(len, bag.topics.values()))


def _iterate(path: Path) -> int:
    """Takes each message's bytes, and deserialises none."""
    with AnyReader([path]) as reader:
        return sum(1 for _ in reader.messages())


def _timed(count: Callable[[Path], int], path: Path) -> float:
    started_s = time.process_time()
    if (found := count(path)) != MESSAGES:
        raise RuntimeError(f"{count.__name__} found {found} messages, not {MESSAGES}")
    return time.process_time() - started_s


def _write_bag(folder: Path, storage: str) -> Path:
    """Writes an IMU, transforms, poses and text in turn, with rosbags' defaults."""
    place, zeros = motion.Placement((1, 2, 3)), np.zeros(3)
    vectors = dict.fromkeys(("gyro_rad_s", "gyro_stddev", "accel_m_s2", "accel_stddev"), zeros)
    pose = cdr.make(_POSE, cdr.header(_START_NS, "map"), motion.pose(place))
    streams = {
        "/imu": (cdr.IMU, motion.encode_imu(_START_NS, "imu", orientation=place, **vectors)),
        "/tf": (cdr.TF, motion.encode_transforms(_START_NS, [("map", "base_link", place)])),
        "/pose": (_POSE, cdr.serialise(pose)),
        "/mode": (_TEXT, cdr.serialise(cdr.make(_TEXT, "autonomous"))),
    }
    if storage == "ros1":
        path, store = folder / "small.bag", get_typestore(Stores.ROS1_NOETIC)
        store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", cdr.TF))
        to_ros1 = cdr.typestore().cdr_to_ros1
        streams = {t: (kind, to_ros1(data, kind)) for t, (kind, data) in streams.items()}
        writer = rosbag1.Writer(path)
    else:
        path, store = folder / storage, cdr.typestore()
        plugin = rosbag2.StoragePlugin[storage.upper()]
        writer = rosbag2.Writer(path, version=8, storage_plugin=plugin)
    with writer:
        sent = [
            (writer.add_connection(topic, kind, typestore=store), data)
            for topic, (kind, data) in streams.items()
        ]
        for number in range(MESSAGES):
            connection, data = sent[number % len(sent)]
            writer.write(connection, _START_NS + number * _PERIOD_NS, data)
    return path
