"""Our reading of OpenDRIVE against the official client's, for each town in the public data."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from carla_sync.maps.opendrive import read_opendrive
from simulation.carla import clients
from support.data import DATA


def distance_m(point, line):
    """In three dimensions, to the nearest of a line's segments."""
    starts, steps = line[:-1], np.diff(line, axis=0)
    shares = ((point - starts) * steps).sum(axis=1) / (steps**2).sum(axis=1).clip(1e-12)
    return np.linalg.norm(starts + shares.clip(0, 1)[:, None] * steps - point, axis=1).min()


@pytest.mark.parametrize("path", sorted(DATA.glob("carla/*.xodr")), ids=lambda path: path.stem)
def test_lanes_lie_on_the_clients_waypoints(client, path):
    program = Path(__file__).with_name("waypoints_program.py")
    environment = os.environ | {"PYTHONPATH": str(Path(clients.CLIENTS, "0.9.16"))}
    theirs = json.loads(subprocess.check_output([clients.PYTHON, program, path], env=environment))
    lanes = read_opendrive(path.read_text()).lanes
    assert len(theirs["waypoints"]) > 1000
    for waypoint in theirs["waypoints"]:
        lane = lanes[waypoint["lane"]]
        assert lane.is_in_junction == waypoint["is_in_junction"]
        for name in ("centre", "left", "right"):
            assert distance_m(waypoint[name], getattr(lane, name)) < 0.05, waypoint
    assert all(other in lanes[one].successors for one, other in theirs["links"] if one != other)
