"""Compares `carla-sync collect` with plain writes of the same bytes."""

import os
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.workloads import FRAME_HZ, PreparedSimulator, workload_rig
from carla_sync.collect import collect

FRAMES = {"A": 300, "B": 100}
REPEATS = 3


def measure(scratch: Path) -> list[dict[str, Any]]:
    results = []
    for workload in FRAMES:
        rates: dict[str, list[float]] = {"none": [], "zstd": [], "plain": []}
        sizes = {}
        for _ in range(REPEATS):
            for compression in ("none", "zstd"):
                rate, sizes[compression], frame = _collect(scratch, workload, compression)
                rates[compression].append(rate)
                if compression == "none":
                    rates["plain"].append(_plain_writes(scratch, frame, FRAMES[workload]))
        none, zstd = (statistics.median(rates[name]) for name in ("none", "zstd"))
        plain = max(rates["plain"])  # in a virtual machine, untouched memory slows the first runs
        results += [
            {
                "name": f"collect over plain writes, {workload}",
                "ratio": none / plain,
                "target": 0.5,
                "frames_per_s": none,
                "baseline_frames_per_s": plain,
            },
            {
                "name": f"collect over plain writes, {workload}, zstd",
                "ratio": zstd / plain,
                "target": None,
                "frames_per_s": zstd,
                "share_of_size": sizes["zstd"] / sizes["none"],
            },
            {
                "name": f"collect over real time, {workload}, zstd",
                "ratio": zstd / FRAME_HZ,
                "target": 1,
            },
        ]
    return results


def _collect(scratch: Path, workload: str, compression: str) -> tuple[float, int, bytes]:
    """Runs `collect`, and returns its frames a second up to the final fsync, the file's size, and
    one frame's worth of its bytes."""
    rig, folder = workload_rig(workload, FRAMES[workload], compression), scratch / "collect"
    simulator = PreparedSimulator(rig)
    sidecar = collect(rig, simulator, folder)
    rate = FRAMES[workload] / (time.time() - simulator.first_tick_s)
    if sidecar.status != "complete":
        raise RuntimeError(sidecar.reason)
    (path,) = folder.glob("*.mcap")
    size = path.stat().st_size
    with path.open("rb") as file:
        frame = file.read(size // FRAMES[workload])
    shutil.rmtree(folder)
    os.sync()
    return rate, size, frame


def _plain_writes(scratch: Path, frame: bytes, frames: int) -> float:
    path = scratch / "plain"
    started_s = time.time()
    with path.open("wb") as file:
        for _ in range(frames):
            file.write(frame)
        file.flush()
        os.fsync(file.fileno())
    rate = frames / (time.time() - started_s)
    path.unlink()
    os.sync()
    return rate
