"""Measures the processor time that a map adds to a nuScenes export, for a short and a long
drive."""

import resource
import shutil
import statistics
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.workloads import DATA, FRAME_HZ, PreparedSimulator, workload_rig
from carla_sync.collect import collect
from carla_sync.rig.model import Scenario
from carla_sync.simulation.protocol import SensorRequest, WorldInfo

SECONDS = (1, 10)
REPEATS = 3
_TOWN = DATA / "carla" / "Town01.xodr"


class _InTown(PreparedSimulator):
    has_map = True

    def start(self, scenario: Scenario, sensors: Sequence[SensorRequest]) -> WorldInfo:
        world = super().start(scenario, sensors)
        text = _TOWN.read_text() if _TOWN.exists() else world.opendrive
        return replace(world, opendrive=text if self.has_map else None)


def measure(scratch: Path) -> list[dict[str, Any]]:
    results = []
    for seconds in SECONDS:
        mapped_s, plain_s = (_export_s(scratch, seconds, has_map=has) for has in (True, False))
        results.append(
            {
                "name": f"nuScenes export of {seconds} s with a map, over the time without",
                "ratio": mapped_s / plain_s,
                # The map takes the same time for any drive, so a very short one has no target.
                "target": 1.2 if seconds == max(SECONDS) else None,
                "is_ceiling": True,
                "seconds": mapped_s,
                "baseline_seconds": plain_s,
            }
        )
    return results


def _export_s(scratch: Path, seconds: int, *, has_map: bool) -> float:
    rig, bag, output = workload_rig("B", seconds * FRAME_HZ), scratch / "bag", scratch / "export"
    simulator = _InTown(rig)
    simulator.has_map = has_map
    collect(rig, simulator, bag)
    command = [sys.executable, "-m", "carla_sync", "export", str(bag), "--format", "nuscenes"]
    times_s = []
    for _ in range(REPEATS):
        before_s = _children_s()
        subprocess.run([*command, "-o", str(output)], check=True, capture_output=True)
        times_s.append(_children_s() - before_s)
        if (output / "maps" / "expansion").exists() != has_map:
            raise RuntimeError("the export's map is not the bag's")
        shutil.rmtree(output)
    shutil.rmtree(bag)
    return statistics.median(times_s)


def _children_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
