"""Compares the processor time of `overlay` and `view` with `unpack`, on the demo recording."""

import resource
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.steady import steady

DURATION_S = 10
# Each command, the option that names its output, that output, and the most that it should cost.
COMMANDS = (
    ("overlay", "-o", "overlays", 6),
    ("overlay --no-check", "-o", "overlays", 3),
    ("view", "--save", "drive.rrd", 2),
    ("view", "--video", "drive.mp4", 2),
)


def measure(scratch: Path) -> list[dict[str, Any]]:
    bag = scratch / "bag"
    _run("collect", "--simulator", "builtin", "--duration", str(DURATION_S), "-o", bag)
    baseline = steady(partial(_processor_s, bag, "unpack", "-o", "pairs"))
    results = []
    for command, option, output, target in COMMANDS:
        own = steady(partial(_processor_s, bag, command, option, output))
        name = command if option == "-o" else f"{command} {option}"
        results.append(
            {
                "name": f"{name} over unpack, in processor time",
                "ratio": own.median / baseline.median,
                "target": target,
                "is_ceiling": True,
                "seconds": own.median,
                "spread": own.spread,
                "baseline_seconds": baseline.median,
            }
        )
    return results


def _processor_s(bag: Path, command: str, option: str, output: str) -> float:
    folder = bag.with_name("output")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _run(*command.split(), bag, option, folder / output)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    shutil.rmtree(folder)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _run(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "carla_sync", *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
