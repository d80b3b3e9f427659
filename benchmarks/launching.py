"""Runs the ROS benchmarks once per DDS, on the newest installed distribution that has it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]


def _measure(scratch: Path, label: str, rmw: str) -> list[dict[str, Any]]:
    distros = [d for d in ("jazzy", "humble") if Path(f"/opt/ros/{d}/share/{rmw}").is_dir()]
    if not distros:
        print(f"Skipped: no ROS 2 with {rmw} is installed.", file=sys.stderr)
        return []
    output = scratch / "results.json"
    command = ["python", "-m", "benchmarks.ros", str(scratch), label, str(output)]
    subprocess.run(
        [ROOT / ".ci" / "with-ros", distros[0], *command],
        env=os.environ | {"RMW_IMPLEMENTATION": rmw},
        check=True,
    )
    return json.loads(output.read_text())


def measure_cyclone(scratch: Path) -> list[dict[str, Any]]:
    return _measure(scratch, "Cyclone", "rmw_cyclonedds_cpp")


def measure_fast_dds(scratch: Path) -> list[dict[str, Any]]:
    return _measure(scratch, "Fast DDS", "rmw_fastrtps_cpp")
