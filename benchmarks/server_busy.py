"""Measures the share of a run for which the CARLA server is busy, if its tick takes as long as our
work on that tick.

The official client records from the test server, which replays one image and sleeps for the rest.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]


def measure(scratch: Path) -> list[dict[str, Any]]:
    program = [sys.executable, "-m", "simulation.carla.busy_share", str(scratch)]
    done = subprocess.run(
        [ROOT / ".ci" / "with-carla", *program],
        env=os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'test'}"},
        stdout=subprocess.PIPE,
        check=True,
    )
    figures = json.loads(done.stdout)
    name = "CARLA server's busy share, with a tick as long as our work"
    return [{"name": name, "ratio": figures.pop("overlapped"), "target": 0.9, **figures}]
