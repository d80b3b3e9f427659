"""Compares our launch pipeline and `collect` with the usual ROS pipeline. Its arguments are a
scratch folder, a label for the DDS, and a file to fill with the results."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.ros import ours, stock
from benchmarks.steady import Steady, steady
from carla_sync.nodes.launching import dds_profiles

FRAMES = {"A": 200, "B": 70}
# The rates at which the search for the stock pipeline's highest lossless rate starts.
FIRST_TRIES = {"A": 9, "B": 5.5, "B with our profile": 24}
MEMORY_LIMIT_MB = 800


def measure(scratch: Path, dds: str) -> Iterator[dict[str, Any]]:
    peaks_mb: dict[str, float] = {}

    def stock_rate(name: str, environment: dict[str, str]) -> Steady:
        search = stock.RateSearch(scratch, name[0], environment, FIRST_TRIES[name])
        return steady(search.highest_lossless)

    def launch(workload: str, **options: Any) -> Steady:
        def trial() -> float:
            run = ours.record(scratch, workload, FRAMES[workload], **options)
            peaks_mb[workload] = max(peaks_mb.get(workload, 0), run.peak_mb)
            return run.frames_per_s

        return steady(trial)

    def row(name: str, rate: Steady, baseline: Steady, target: float) -> dict[str, Any]:
        return {
            "name": f"{name}, {dds}",
            "ratio": rate.median / baseline.median,
            "target": target if dds == "Cyclone" else None,
            "frames_per_s": rate.median,
            "spread": rate.spread,
            "baseline_frames_per_s": baseline.median,
            "baseline_spread": baseline.spread,
        }

    yield row("launch over stock as installed, A", launch("A"), stock_rate("A", {}), 6)
    plain, installed = launch("B"), stock_rate("B", {})
    yield row("launch over stock as installed, B", plain, installed, 4)
    compressed = launch("B", compression="zstd")
    yield row("launch over stock as installed, B, zstd", compressed, installed, 2)
    yield row("launch with a user's node over without, B", launch("B", user=True), plain, 0.9)
    tuned = stock_rate("B with our profile", dds_profiles(sends_images=True))
    threaded = launch("B", storage="mcap_threaded")
    yield row("launch with mcap_threaded over stock on our profile, B", threaded, tuned, 1.1)
    for compression, target in (("none", 2.7), ("zstd", 1.3)):
        rate = steady(partial(ours.collect_rate, scratch, "B", FRAMES["B"], compression))
        yield row(f"collect over stock on our profile, B, {compression}", rate, tuned, target)
    for workload, peak_mb in peaks_mb.items():
        name = f"{MEMORY_LIMIT_MB} MB over the nodes' peak memory, {workload}, {dds}"
        yield {"name": name, "ratio": MEMORY_LIMIT_MB / peak_mb, "target": 1, "peak_mb": peak_mb}
        short_mb, long_mb = (
            ours.record(scratch, workload, times * FRAMES[workload]).peak_mb for times in (1, 10)
        )
        yield {
            "name": f"peak memory over that of a run ten times as long, {workload}, {dds}",
            "ratio": short_mb / long_mb,
            "target": 0.91,
            "long_peak_mb": long_mb,
        }


if __name__ == "__main__":
    folder, dds_label, output = sys.argv[1:]
    Path(output).write_text(json.dumps(list(measure(Path(folder), dds_label))))
