"""Times `carla-sync unpack` on one second of an hour's bag, against one second of a 36 s bag."""

import shutil
import struct
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mcap.writer import Writer

from benchmarks.steady import steady
from carla_sync.messages import cdr, motion
from carla_sync.messages.clouds import encode_cloud
from carla_sync.messages.images import encode_image
from carla_sync.recording.rosbag2_metadata import channel_for

LONG_S, SHORT_S = 3600, 36
_TICK_HZ = 100
_START_NS = 1_700_000_000 * 10**9


def measure(scratch: Path) -> list[dict[str, Any]]:
    long, short = (
        steady(partial(_unpack, _write_bag(scratch / f"{seconds}.mcap", seconds), seconds // 2))
        for seconds in (LONG_S, SHORT_S)
    )
    return [
        {
            "name": f"a second of an hour's bag, over the time for one of a {SHORT_S} s bag",
            "ratio": long.median / short.median,
            "target": 3,
            "is_ceiling": True,
            "seconds": long.median,
            "baseline_seconds": short.median,
            "baseline_spread": short.spread,
        }
    ]


def _write_bag(path: Path, seconds: int) -> Path:
    """Writes small messages at a car's rates, using the mcap package with its defaults."""
    rng = np.random.default_rng(0)
    pixels, points = rng.integers(0, 256, (48, 64), np.uint8), rng.normal(0, 9, (1000, 3))
    pose = motion.encode_transforms(0, [("odom", "lidar", motion.Placement((0, 0, 0)))])
    status = cdr.serialise(cdr.make(cdr.DIAGNOSTICS, cdr.header(0, ""), []))
    streams = {
        "/points": (cdr.POINT_CLOUD, 10, encode_cloud(0, "lidar", points, {})),
        "/image": (cdr.IMAGE, 20, encode_image(0, "camera", pixels, "mono8")),
        "/tf": (cdr.TF, 100, pose),
        "/status": (cdr.DIAGNOSTICS, 100, status),
    }
    with path.open("wb") as file:
        writer, ids = Writer(file), {}
        writer.start("ros2")
        for topic, (type_name, _, _) in streams.items():
            definition = channel_for(topic, type_name).definition.encode()
            schema = writer.register_schema(type_name, "ros2msg", definition)
            ids[topic] = writer.register_channel(topic, "cdr", schema)
        for tick in range(seconds * _TICK_HZ):
            stamp_ns = _START_NS + tick * 10**9 // _TICK_HZ
            stamp = struct.pack("<iI", *divmod(stamp_ns, 10**9))
            for topic, (type_name, rate_hz, data) in streams.items():
                if tick % (_TICK_HZ // rate_hz) == 0:
                    at = 8 if type_name == cdr.TF else 4
                    writer.add_message(ids[topic], stamp_ns, data[:at] + stamp + data[at + 8 :], 0)
        writer.finish()
    return path


def _unpack(bag: Path, start_s: int) -> float:
    output, started_s = bag.with_name("unpacked"), time.perf_counter()
    window = "--start", str(start_s), "--end", str(start_s + 1)
    command = [sys.executable, "-m", "carla_sync", "unpack", str(bag), "-o", str(output), *window]
    subprocess.run(command, check=True, capture_output=True)
    elapsed_s = time.perf_counter() - started_s
    if (pairs := len(list(output.rglob("*.pcd")))) != 10:
        raise RuntimeError(f"{pairs} pairs, not 10")
    shutil.rmtree(output)
    return elapsed_s
