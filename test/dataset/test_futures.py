import math

import numpy as np
import pytest

from carla_sync.api import BadInputError, open_dataset
from carla_sync.geometry.handedness import CarlaPose
from support.foreign_bags import run
from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight


def recorded(folder, ego, *bodies):
    rig = make_rig(sensor("lidar", {"points_per_second": 3200}, yaw=90), duration=3.3)
    return record(folder, rig, scene(*bodies, ego=ego)).folder


def circling(left_rad_s):
    """At 5 m/s. CARLA's y and yaw are to the right."""
    radius_m = 5 / left_rad_s
    return lambda t: CarlaPose(
        radius_m * math.sin(left_rad_s * t),
        radius_m * (math.cos(left_rad_s * t) - 1),
        yaw=-math.degrees(left_rad_s * t),
    )


@pytest.mark.parametrize(("rate", "command"), [(0.1, "left"), (-0.1, "right"), (0.08, "straight")])
def test_the_vehicles_path_and_command_on_a_circle(tmp_path, rate, command):
    with open_dataset(recorded(tmp_path, circling(rate))) as dataset:
        future, short, late = dataset[1].future(), dataset[1].future(1, 0.1), dataset[20].future()
    angles = rate * np.arange(1, 7) / 2
    expected = 5 / rate * np.column_stack([np.sin(angles), 1 - np.cos(angles), 0 * angles])
    assert future.ego == pytest.approx(expected, abs=1e-3) and future.times_s[-1] == 3
    assert future.command == short.command == command and not future.objects
    assert late.command is None and np.isnan(late.ego[:, 0]).tolist() == [False] * 2 + [True] * 4


def test_objects_paths_are_the_same_in_a_bag_and_its_folder(tmp_path):
    bag = recorded(tmp_path / "bag", straight(5), car(7, straight(-2, 30, -4)))
    run("unpack", bag, "-o", tmp_path / "folder")
    for source in (bag, tmp_path / "folder"):
        with open_dataset(source) as dataset:
            (path,) = dataset[9].future(steps=3, step_s=1).objects.values()
            with pytest.raises(BadInputError, match="steps"):
                dataset[0].future(step_s=float("nan"))
        # The tenth sweep ends at 1 s, when the car is 23 m ahead.
        assert path[:2] == pytest.approx(np.array([(21, 4, 0.75), (19, 4, 0.75)]), abs=1e-3)
        assert np.isnan(path[2]).all()
