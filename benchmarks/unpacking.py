"""Compares `carla-sync unpack` with the usual script and ros2_unbag, and measures its memory.

Each tool runs as its own process, start-up included, on one MCAP bag in the page cache.
"""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.steady import steady
from benchmarks.unpacking_workload import CAMERA, LIDAR, PAIRS, write_bag

ROOT = Path(__file__).parents[1]
MEMORY_LIMIT_MB = 400
_ROS = Path("/opt/ros/jazzy/setup.bash")
# ros2_unbag's own pins, except for Qt: its pinned release has no wheel for many Arm systems.
_UNBAG = "ros2-unbag==1.2.3"
_UNBAG_NEEDS = (
    "numpy==1.26.4 opencv-python-headless==4.11.0.86 pypcd4==1.3.0 pyyaml==6.0.2 tqdm==4.67.1 "
    "PySide6-Essentials"
)
# A child's peak memory starts from its parent's, so a small process starts each tool.
_TIMER = """
import resource, subprocess, sys, time
started_s = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - started_s, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Run(NamedTuple):
    seconds: float
    peak_mb: float


def measure(scratch: Path) -> list[dict[str, Any]]:
    bag, output = scratch / "bag", scratch / "unpacked"
    file = write_bag(bag)
    tools = {
        "unpack": _unpack(bag, output),
        "the usual script": [sys.executable, ROOT / "benchmarks" / "usual_script.py", bag, output],
    }
    if _ROS.exists():
        tools["ros2_unbag"] = _ros2_unbag(file, output)
    else:
        print("Skipped: ros2_unbag, as ROS 2 Jazzy is not installed.", file=sys.stderr)
    peaks_mb = dict.fromkeys(tools, 0.0)

    def timed(name: str) -> float:
        run = _run(tools[name], output, PAIRS)
        peaks_mb[name] = max(peaks_mb[name], run.peak_mb)
        return run.seconds

    seconds = {name: steady(partial(timed, name)).median for name in tools}
    results = [
        {
            "name": f"unpack over {name}",
            "ratio": seconds[name] / seconds["unpack"],
            "target": target,
            "seconds": seconds["unpack"],
            "baseline_seconds": seconds[name],
            "baseline_peak_mb": peaks_mb[name],
        }
        for name, target in (("the usual script", 6), ("ros2_unbag", 3))
        if name in tools
    ]

    # Ten links to one file read as a bag of ten splits, and take no more disk.
    long_bag = scratch / "long_bag"
    long_bag.mkdir()
    for number in range(10):
        os.link(file, long_bag / f"part_{number}.mcap")
    long_run = _run(_unpack(long_bag, output), output, 10 * PAIRS)
    return results + [
        {
            "name": f"{MEMORY_LIMIT_MB} MB over unpack's peak memory{label}",
            "ratio": MEMORY_LIMIT_MB / peak_mb,
            "target": 1,
            "peak_mb": peak_mb,
        }
        for label, peak_mb in (("", peaks_mb["unpack"]), (", ten times the bag", long_run.peak_mb))
    ]


def _unpack(bag: Path, output: Path) -> list[Any]:
    return [sys.executable, "-m", "carla_sync", "unpack", bag, "-o", output]


def _ros2_unbag(file: Path, output: Path) -> list[Any]:
    home = ROOT / ".envs" / "unbag"
    if not (home / ".ready").exists():
        subprocess.run(
            ["/usr/bin/python3", "-m", "venv", "--system-site-packages", home], check=True
        )
        for wanted in (_UNBAG_NEEDS.split(), ["--no-deps", _UNBAG]):
            subprocess.run([home / "bin" / "pip", "install", "--quiet", *wanted], check=True)
        (home / ".ready").touch()
    # Sourcing ROS is not part of the tool's time.
    listing = subprocess.check_output(["bash", "-c", f"source {_ROS} && env -0"], text=True)
    ros = [
        v for v in listing.split("\0") if v.startswith(("AMENT", "LD_LIB", "PYTHONPATH", "ROS_"))
    ]
    return [
        *(ROOT / ".ci" / "loopback-only", "env", *ros, home / "bin" / "python"),
        *("-c", "from ros2cli.cli import main; main()", "unbag", file, "--output-dir", output),
        *("--export", f"{CAMERA}:image/png:image", "--export", f"{LIDAR}:pointcloud/pcd:cloud"),
        *("--resample", f"{LIDAR}:nearest,0.05", "--cpu-percentage", "100"),
    ]


def _run(command: list[Any], output: Path, pairs: int) -> Run:
    os.sync()
    timed = subprocess.run([sys.executable, "-c", _TIMER, *command], capture_output=True, text=True)
    made = [len(list(output.rglob(f"*.{suffix}"))) for suffix in ("png", "pcd")]
    # ros2_unbag can leave the last pair out.
    if timed.returncode or not all(pairs - 1 <= count <= pairs for count in made):
        raise RuntimeError(f"{command} made {made} files, not {pairs} pairs:\n{timed.stderr}")
    shutil.rmtree(output)
    seconds, peak_kib = map(float, timed.stdout.split())
    return Run(seconds, peak_kib * 1024 / 1e6)
