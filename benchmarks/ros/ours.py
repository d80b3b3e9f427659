"""Our three nodes, started as collect.launch.py starts them."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from ament_index_python.packages import get_package_prefix

from carla_sync.nodes.launching import dds_profiles


class Result(NamedTuple):
    frames_per_s: float
    peak_mb: float


def record(scratch: Path, workload: str, frames: int, compression: str = "none") -> Result:
    """Timed from the first tick until the recording is closed and on the disk."""
    folder, clock = scratch / "ours", scratch / "first_tick"
    programs = Path(get_package_prefix("carla_sync"), "lib", "carla_sync")
    bridge = [sys.executable, "-m", "benchmarks.ros.prepared_bridge"]
    commands = [
        ([*bridge, workload, str(frames), compression, str(clock)], True),
        ([str(programs / "sync_node")], True),
        ([str(programs / "recorder_node"), "--ros-args", "-p", f"output:={folder}"], False),
    ]
    with (scratch / "ours.log").open("w") as log:
        nodes = [
            subprocess.Popen(command, env=os.environ | dds_profiles(sends_images=sends), stderr=log)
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
    sidecar_path = folder / "metadata.json"
    if any(node.returncode for node in nodes) or (
        json.loads(sidecar_path.read_text())["status"] != "complete"
    ):
        raise RuntimeError((scratch / "ours.log").read_text())
    seconds = sidecar_path.stat().st_mtime - float(clock.read_text())
    shutil.rmtree(folder)
    os.sync()
    return Result(frames / seconds, sum(peaks_kb.values()) * 1024 / 1e6)
