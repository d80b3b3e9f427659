"""Times our three nodes, started as collect.launch.py starts them, and `collect`. Like the stock
pipeline, each is timed from the first tick until the last message has been handed over."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from ament_index_python.packages import get_package_prefix

from benchmarks.workloads import PreparedSimulator, workload_rig
from carla_sync.collect import collect
from carla_sync.nodes.launching import dds_profiles
from carla_sync.runtime import LAUNCH_ID, tune_for_large_buffers


class Result(NamedTuple):
    frames_per_s: float
    peak_mb: float


def record(
    scratch: Path,
    workload: str,
    frames: int,
    compression: str = "none",
    storage: str = "mcap",
    user: bool = False,
) -> Result:
    """Times a recording by our nodes. With `user`, another node subscribes to a camera and the
    LiDAR."""
    folder, clock = scratch / "ours", scratch / "seconds"
    programs = Path(get_package_prefix("carla_sync"), "lib", "carla_sync")
    bridge = [sys.executable, "-m", "benchmarks.ros.prepared_bridge"]
    bridge += [workload, str(frames), compression, str(clock)]
    commands = [
        ([*bridge, *_parameters(followers="sync,recorder", speed="max")], True),
        ([str(programs / "sync_node")], True),
        ([str(programs / "recorder_node"), *_parameters(output=folder, storage=storage)], False),
    ]
    listen = [sys.executable, "-m", "benchmarks.ros.stock_nodes", "listen", workload]
    listener = subprocess.Popen(listen, stdout=subprocess.PIPE) if user else None
    environment = os.environ | {LAUNCH_ID: "bench"}
    with (scratch / "ours.log").open("w") as log:
        nodes = [
            subprocess.Popen(
                command, env=environment | dds_profiles(sends_images=sends), stderr=log
            )
            for command, sends in commands
        ]
        peaks_kb = dict.fromkeys(nodes, 0)
        while running := [node for node in nodes if node.poll() is None]:
            for node in running:
                status = Path(f"/proc/{node.pid}/status").read_text()
                peaks_kb[node] = max(
                    [peaks_kb[node], *map(int, re.findall(r"VmHWM:\s+(\d+)", status))]
                )
            time.sleep(0.1)
    if listener:
        listener.send_signal(signal.SIGINT)
        heard = int(listener.communicate()[0])
        print(f"  the user's node got {heard} of {frames} images", file=sys.stderr)
    if any(node.returncode for node in nodes) or (
        json.loads((folder / "metadata.json").read_text())["status"] != "complete"
    ):
        raise RuntimeError((scratch / "ours.log").read_text())
    _remove(folder)
    return Result(frames / float(clock.read_text()), sum(peaks_kb.values()) * 1024 / 1e6)


def collect_rate(scratch: Path, workload: str, frames: int, compression: str) -> float:
    tune_for_large_buffers()
    rig = workload_rig(workload, frames, compression)
    simulator = PreparedSimulator(rig)
    if (sidecar := collect(rig, simulator, scratch / "collect")).status != "complete":
        raise RuntimeError(sidecar.reason)
    _remove(scratch / "collect")
    return frames / simulator.running_s


def _parameters(**values: object) -> list[str]:
    return ["--ros-args", *(word for k, v in values.items() for word in ("-p", f"{k}:={v}"))]


def _remove(folder: Path) -> None:
    shutil.rmtree(folder)
    os.sync()
