"""Runs the benchmarks and prints each ratio beside its target."""

import argparse
import json
import pkgutil
import tempfile
from pathlib import Path

from carla_sync.runtime import tune_for_large_buffers

GROUPS = {
    "server": "benchmarks.server_busy:measure",
    "cyclone": "benchmarks.launching:measure_cyclone",
    "unpack": "benchmarks.unpacking:measure",
    "index": "benchmarks.indexing:measure",
    "window": "benchmarks.window:measure",
    "drawing": "benchmarks.drawing:measure",
    "collect": "benchmarks.collecting:measure",
    "maps": "benchmarks.maps:measure",
    "labels": "benchmarks.labels:measure",
    "campaign": "benchmarks.campaigns:measure",
    "fastdds": "benchmarks.launching:measure_fast_dds",
}


def _groups(text: str) -> list[str]:
    if not set(names := text.split(",")) <= GROUPS.keys():
        raise argparse.ArgumentTypeError(f"choose among {', '.join(GROUPS)}")
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--only", type=_groups, default=GROUPS, help="groups, with commas between")
    arguments = parser.parse_args()
    tune_for_large_buffers()
    results = []
    for group in arguments.only:
        # /tmp may be memory, and these are about the disk.
        with tempfile.TemporaryDirectory(prefix="bench_", dir=Path(".venv").absolute()) as scratch:
            rows = pkgutil.resolve_name(GROUPS[group])(Path(scratch))
        for row in rows:
            ratio, target = row["ratio"], row["target"]
            verdict = ""
            if target is not None:
                is_met = ratio <= target if row.get("is_ceiling") else ratio >= target
                verdict = f"{'meets' if is_met else 'MISSES'} {target}"
            figures = ", ".join(
                f"{key} {value:.4g}"
                for key, value in row.items()
                if key not in ("ratio", "target") and isinstance(value, float)
            )
            print(f"{row['name']:<70} {ratio:6.2f}  {verdict:<11} {figures}", flush=True)
        results += rows
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")


main()
