"""The split into training and validation, which keeps each drive of a campaign on one side."""

import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from carla_sync.campaign.manifest import FILE_NAME, read_manifest
from carla_sync.errors import BadInputError

log = logging.getLogger(__name__)

# Runs that agree in these start at the same place among the same traffic.
_DRIVE = ("map", "seed", "traffic_density", "walkers")


def held_out(count: int, share: float) -> int:
    """How many of the last scenes or frames are for validation. Neighbours look alike, so a
    random choice would leak. Training keeps at least one."""
    return min(max(round(count * share), share > 0), count - 1)


def scenes_of(paths: Sequence[Path], validation_share: float) -> tuple[list[Path], float]:
    """The bags that `paths` stand for, and the share of them to hold out from the end, moved so
    that no drive is on both sides of the split."""
    drives = [
        drive
        for path in paths
        for drive in (_drives(path) if (path / FILE_NAME).is_file() else [[path]])
    ]
    bags = [bag for drive in drives for bag in drive]
    if len(drives) == 1:
        return bags, validation_share
    training = len(drives) - held_out(len(drives), validation_share)
    return bags, sum(map(len, drives[training:])) / len(bags)


def _drives(folder: Path) -> list[list[Path]]:
    runs = read_manifest(folder).runs
    finished = [run for run in runs if (folder / run.name).is_dir()]
    if not finished:
        raise BadInputError(f"{folder} has no finished run; run the campaign to its end first.")
    if missing := len(runs) - len(finished):
        log.warning("%s: %d of %d runs are unfinished and left out.", folder, missing, len(runs))
    drives = defaultdict(list)
    for run in finished:
        drive = [run.values.get(key) for key in _DRIVE]
        drives[json.dumps(drive)].append(folder / run.name)
    return list(drives.values())
