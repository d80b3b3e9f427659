"""Sensors with no parent, through the official client."""

import numpy as np

from simulation.carla.runs import empty_town, state_of, straight
from support.recordings import inside_box, stamp
from support.rigs import sensor


def test_a_fixed_sensor_sees_the_ego_pass_and_is_removed_afterwards(serve, collect):
    server = serve(scene=empty_town(straight(0, 5, 10)))
    before, pole = state_of(server), {"attach_to": "world", "x": 6, "y": 12, "z": 3, "yaw": -90}
    run = collect(server, sensor("semantic_lidar", **pole), sensor("rgb", **pole), duration=0.2)
    bag, (ego,) = run.complete(), run.spawned("vehicle.")
    assert [actor.parent for actor in run.spawned("sensor.")] == [None] * 3
    for sweep in bag["/carla/semantic_lidar"]:
        (box,) = bag.at("/carla/objects", stamp(sweep)).detections
        points = bag.cloud_in_map(sweep)
        off_the_road = points[points[:, 2] > 0.05]
        assert len(off_the_road) > 20 and np.all(inside_box(box, off_the_road, 0.55))
        (seen,) = bag.at("/carla/rgb/boxes", stamp(sweep)).detections
        assert box.id == seen.id == str(ego.id)
    assert state_of(server) == before
