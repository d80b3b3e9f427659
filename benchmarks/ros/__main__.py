"""The launch pipeline against the usual one. Arguments: a scratch folder, a label for the DDS,
the stock pipeline's settings (`profile` or `default`), and a file to fill with the results."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.ros import ours, stock
from benchmarks.steady import steady
from benchmarks.workloads import FRAME_HZ
from carla_sync.nodes.launching import dds_profiles

FRAMES = {"A": 200, "B": 70}
FIRST_TRIES = {"profile": {"A": 56, "B": 21}, "default": {"A": 10, "B": 5}}
# On Cyclone, by the stock pipeline's settings, the workload and our compression.
TARGETS = {
    ("profile", "A", "none"): 2,
    ("profile", "B", "none"): 2,
    ("profile", "B", "zstd"): 0.9,
    ("default", "A", "none"): 5,
    ("default", "B", "none"): 5,
}
MEMORY_LIMIT_MB = 800


def measure(scratch: Path, dds: str, settings: str, workload: str) -> Iterator[dict[str, Any]]:
    frames, is_tuned = FRAMES[workload], settings == "profile"
    peaks_mb = dict.fromkeys(("none", "zstd") if is_tuned else ("none",), 0.0)

    def our_rate(compression: str) -> float:
        run = ours.record(scratch, workload, frames, compression)
        peaks_mb[compression] = max(peaks_mb[compression], run.peak_mb)
        return run.frames_per_s

    profile = dds_profiles(sends_images=True) if is_tuned else {}
    search = stock.RateSearch(scratch, workload, profile, FIRST_TRIES[settings][workload])
    baseline = steady(search.highest_lossless)
    for compression in peaks_mb:
        rate, suffix = steady(partial(our_rate, compression)), compression.replace("none", "")
        case = ", ".join(filter(None, (dds, workload, suffix)))
        yield {
            "name": f"launch over stock on {'our profile' if is_tuned else 'default'}, {case}",
            "ratio": rate.median / baseline.median,
            "target": TARGETS.get((settings, workload, compression)) if dds == "Cyclone" else None,
            "frames_per_s": rate.median,
            "spread": rate.spread,
            "baseline_frames_per_s": baseline.median,
            "baseline_spread": baseline.spread,
        }
        if suffix:
            yield {
                "name": f"launch over real time, {case}",
                "ratio": rate.median / FRAME_HZ,
                "target": 1,
            }
        if is_tuned:
            name = f"{MEMORY_LIMIT_MB} MB over the nodes' peak memory, {case}"
            peak_mb = peaks_mb[compression]
            yield {
                "name": name,
                "ratio": MEMORY_LIMIT_MB / peak_mb,
                "target": 1,
                "peak_mb": peak_mb,
            }
    if is_tuned:
        long_mb = ours.record(scratch, workload, 10 * frames).peak_mb
        yield {
            "name": f"peak memory over that of a run ten times as long, {dds}, {workload}",
            "ratio": peaks_mb["none"] / long_mb,
            "target": 0.91,
            "long_peak_mb": long_mb,
        }


if __name__ == "__main__":
    folder, dds_label, stock_settings, output = sys.argv[1:]
    rows = [r for name in FRAMES for r in measure(Path(folder), dds_label, stock_settings, name)]
    Path(output).write_text(json.dumps(rows))
