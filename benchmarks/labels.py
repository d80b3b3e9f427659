"""Measures the processor time and the memory of the exports that add labels, for a short and a ten
times longer drive of the built-in street."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from carla_sync.collect import collect
from carla_sync.files.config import Document
from carla_sync.rig.loading import parse_rig
from carla_sync.rig.model import Rig
from carla_sync.simulation.builtin.simulator import BuiltinSimulator

# An occupancy grid is made of 21 samples, so the short drive must have that many.
SECONDS = (11, 110)
_FRAME_HZ = 2
_EXPORTS = {
    "nuScenes with its map": ("--format", "nuscenes"),
    "bird's-eye view with masks": ("--format", "bev"),
    "nuScenes with occupancy": ("--format", "nuscenes", "--occupancy"),
}
# A child starts with its parent's peak memory, so a small process in between starts the export.
_METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
"""


def measure(scratch: Path) -> list[dict[str, Any]]:
    bags = [scratch / f"{seconds}s" for seconds in SECONDS]
    for bag, seconds in zip(bags, SECONDS, strict=True):
        collect(labelled_rig(seconds), BuiltinSimulator(), bag)
    results = []
    for name, options in _EXPORTS.items():
        (short_s, short_mb), (long_s, long_mb) = (export_cost(bag, *options) for bag in bags)
        results.append(
            {
                "name": f"{name}: peak memory of {SECONDS[1]} s over {SECONDS[0]} s",
                "ratio": long_mb / short_mb,
                "target": 1.1,
                "is_ceiling": True,
                "short_seconds": short_s,
                "long_seconds": long_s,
                "short_mb": short_mb,
                "long_mb": long_mb,
            }
        )
    return results


def export_cost(bag: Path, *options: str) -> tuple[float, float]:
    """Returns the processor seconds and the peak megabytes of one export."""
    output = bag.with_name("export")
    command = [sys.executable, "-m", "carla_sync", "export", str(bag), "-o", str(output), *options]
    seconds, megabytes = subprocess.check_output([sys.executable, "-c", _METER, *command]).split()
    shutil.rmtree(output)
    return float(seconds), float(megabytes)


def labelled_rig(seconds: int) -> Rig:
    """Returns a rig that records only key frames, with nuScenes' 32 beams and six cameras. The
    images are small, since their size changes nothing in the labels. The bag is not compressed,
    since the short one would only partly fill the reader's fixed-size cache of chunks."""
    beams = {
        "channels": 32,
        "range": 100,
        "upper_fov": 10.67,
        "lower_fov": -30.67,
        "rotation_frequency": _FRAME_HZ,
        "points_per_second": 34_752 * _FRAME_HZ,
    }
    view = {"image_size_x": 32, "image_size_y": 18, "fov": 70}
    camera = {"type": "sensor.camera.rgb", "z": 1.6, "rate_hz": _FRAME_HZ, "attributes": view}
    sensors = [
        {"id": "lidar", "type": "sensor.lidar.ray_cast_semantic", "z": 1.84, "attributes": beams},
        *({"id": f"camera{yaw}", "yaw": yaw, **camera} for yaw in (0, 55, 110, 180, 250, 305)),
    ]
    content = {
        "scenario": {"duration": seconds, "tick_hz": _FRAME_HZ},
        "recording": {"boxes": "3d", "compression": "none"},
        "sensors": sensors,
    }
    return parse_rig(Document(Path("labels"), content))
