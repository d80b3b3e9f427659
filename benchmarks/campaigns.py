"""Times `carla-sync campaign` with two built-in workers against one, and times its planning."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

RUNS = 4
DURATION_S = 8
PLANNED_RUNS = 10_000
PLANNING_LIMIT_S = 10.0


def measure(scratch: Path) -> list[dict[str, Any]]:
    one_s, two_s = (_record(scratch, workers) for workers in (1, 2))
    matrix = {
        "map": [f"Town{number:02d}" for number in range(1, 6)],
        "weather": ["ClearNoon", "WetSunset", "HardRainNight", "CloudyNoon"],
        "seed": list(range(PLANNED_RUNS // 20)),
    }
    planning_s = _timed(scratch, {"rig": "nuscenes", "servers": ["127.0.0.1"], "matrix": matrix})
    return [
        {
            "name": "campaign, two built-in workers over one",
            "ratio": one_s / two_s,
            "target": 1.6,
            "one_worker_s": one_s,
            "two_workers_s": two_s,
        },
        {
            "name": f"campaign, {PLANNING_LIMIT_S:g} s over planning {PLANNED_RUNS:,} runs",
            "ratio": PLANNING_LIMIT_S / planning_s,
            "target": 1,
            "planning_s": planning_s,
        },
    ]


def _record(scratch: Path, workers: int) -> float:
    content = {
        "rig": "vlp16",
        "simulator": "builtin",
        "workers": workers,
        "scenario": {"duration": DURATION_S},
        "matrix": {"seed": list(range(RUNS))},
    }
    elapsed_s = _timed(scratch, content, scratch / "runs")
    shutil.rmtree(scratch / "runs")
    return elapsed_s


def _timed(scratch: Path, content: dict[str, Any], output: Path | None = None) -> float:
    file = scratch / "campaign.yaml"
    file.write_text(json.dumps(content))
    options = ["-o", str(output)] if output else ["--dry-run"]
    started_s = time.perf_counter()
    command = [sys.executable, "-m", "carla_sync", "campaign", str(file), *options]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started_s
