"""Long simulated drives, each recorded once for all the tests and workers that ask for it."""

import fcntl
import hashlib
import os
import pickle
import shutil
from pathlib import Path

from carla_sync.collect import collect
from carla_sync.simulation.builtin.simulator import BuiltinSimulator


def record_once(folder, rig, simulator=None):
    """Puts a copy of the drive into `folder`, for the test to change as it likes. A test of the
    simulator or the recorder must not use this, since they may not run."""
    simulator = simulator or BuiltinSimulator()
    kept = _place_of(rig, simulator)
    if not kept:
        collect(rig, simulator, folder)
        return folder
    kept.parent.mkdir(parents=True, exist_ok=True)
    # The two ROS suites ask for a drive at the same moment, and one waits for the other's.
    with kept.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if kept.exists():
            return Path(shutil.copytree(kept, folder, dirs_exist_ok=True))
        collect(rig, simulator, folder)
        shutil.copytree(folder, kept.with_suffix(".draft"), dirs_exist_ok=True).rename(kept)
    return folder


def _place_of(rig, simulator):
    """Gives None outside pytest, and for a simulator whose lambdas or local classes hide what it
    will do."""
    try:
        recipe = repr(rig).encode() + pickle.dumps(simulator, protocol=4)
    except (AttributeError, pickle.PicklingError):
        return None
    top = os.environ.get("CARLA_SYNC_TEST_DRIVES")
    return Path(top, hashlib.sha256(recipe).hexdigest()) if top else None
