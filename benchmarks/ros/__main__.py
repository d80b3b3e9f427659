"""The launch pipeline against the usual one. Arguments: a scratch folder, a label for the DDS,
and a file to fill with the results."""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.ros import ours, stock
from benchmarks.workloads import FRAME_HZ
from carla_sync.nodes.launching import dds_profiles

FRAMES = {"A": 200, "B": 70}
FIRST_TRIES = {"A": (8, 45), "B": (4, 15)}
REPEATS = 3
MEMORY_LIMIT_MB = 800


def measure(scratch: Path, dds: str, workload: str) -> Iterator[dict[str, Any]]:
    frames = FRAMES[workload]
    runs = {
        compression: [ours.record(scratch, workload, frames, compression) for _ in range(REPEATS)]
        for compression in ("none", "zstd")
    }
    rates = {
        name: statistics.median(run.frames_per_s for run in some) for name, some in runs.items()
    }
    profiles = ({}, dds_profiles(sends_images=True))
    for label, target, profile, first_try in zip(
        ("default", "our profile"), (5, 1.5), profiles, FIRST_TRIES[workload], strict=True
    ):
        baseline = stock.highest_lossless_rate(scratch, workload, profile, first_try)
        for compression, rate in rates.items():
            suffix = ", zstd" if compression == "zstd" else ""
            yield {
                "name": f"launch over stock on {label}, {dds}, {workload}{suffix}",
                "ratio": rate / baseline,
                "target": target if dds == "Cyclone" and not suffix else None,
                "frames_per_s": rate,
                "baseline_frames_per_s": baseline,
            }
    yield {
        "name": f"launch over real time, {dds}, {workload}, zstd",
        "ratio": rates["zstd"] / FRAME_HZ,
        "target": 1,
    }
    peaks_mb = {name: max(run.peak_mb for run in some) for name, some in runs.items()}
    for compression, peak_mb in peaks_mb.items():
        suffix = ", zstd" if compression == "zstd" else ""
        name = f"{MEMORY_LIMIT_MB} MB over the nodes' peak memory, {dds}, {workload}{suffix}"
        yield {"name": name, "ratio": MEMORY_LIMIT_MB / peak_mb, "target": 1, "peak_mb": peak_mb}
    long_mb = ours.record(scratch, workload, 10 * frames).peak_mb
    yield {
        "name": f"peak memory over that of a run ten times as long, {dds}, {workload}",
        "ratio": peaks_mb["none"] / long_mb,
        "target": 0.91,
        "long_peak_mb": long_mb,
    }


if __name__ == "__main__":
    folder, dds_label, output = sys.argv[1:]
    results = [row for name in FRAMES for row in measure(Path(folder), dds_label, name)]
    Path(output).write_text(json.dumps(results))
