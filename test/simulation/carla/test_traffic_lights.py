"""Traffic lights, as the official client gives them."""

import math

import numpy as np
import pytest

from carla_sync.api import open_dataset
from carla_sync.geometry.handedness import CarlaPose
from simulation.carla.runs import WARM_UP, empty_town, left_circle
from simulation.carla.server.town import Light
from support.rigs import sensor

# The test server's road is a ring of 34 m. Its outer lane has left turns.
LANE_M = 35.75
SPEED_M_S = 20
LIDAR = sensor("lidar", {"points_per_second": 2000, "rotation_frequency": 20})


def light_at(angle, lane_m, state=lambda _time_s: 0):
    """Its pole is 5 m outside the lane, and its x axis runs across the lane as CARLA's does."""
    x_m, y_m = (lane_m + 5) * math.sin(angle), (lane_m + 5) * math.cos(angle)
    heads = [(CarlaPose(x_m, y_m, z_m, yaw=30), (0.2, -0.25, 0.6)) for z_m in (3, 5)]
    pole = CarlaPose(x_m, y_m, yaw=90 - math.degrees(angle))
    return Light(pole, (CarlaPose(-5, 0, 1), (1.0, 1.5, 1.0)), heads, state)


def ring_with(*lights, **keys):
    return empty_town(left_circle(LANE_M, SPEED_M_S, 0, LANE_M), lights=lights, **keys)


@pytest.mark.parametrize("release", ["0.9.15", "0.9.16"])
def test_each_frame_has_its_own_states_and_the_next_light_in_the_lane(serve, collect, release):
    def flickering(time_s):
        return round(time_s * 20) % 4

    oncoming, own, later = (
        light_at(0.4, 32.25),
        light_at(0.5, LANE_M, flickering),
        light_at(1, LANE_M),
    )
    run = collect(serve(release, ring_with(oncoming, own, later)), LIDAR, duration=1)
    run.complete()
    (ego,), ids, governing = run.spawned("vehicle."), list(run.server.episode.lights), []
    with open_dataset(run.folder) as dataset:
        for frame in dataset:
            lights, time_s = frame.traffic_lights(), frame.stamps_ns["lidar"] / 1e9
            assert lights.ids == np.repeat(ids, 2).tolist()
            state = ("red", "yellow", "green", "off")[flickering(time_s)]
            assert lights.states == ["red", "red", state, state, "red", "red"]
            angle = math.atan2(*ego.motion(time_s)[:2])
            index, line = (1, 0.5) if angle < 0.5 else (2, 1)
            assert np.flatnonzero(lights.governs_ego).tolist() == [2 * index, 2 * index + 1]
            assert lights.stop_line_m == pytest.approx((line - angle) * LANE_M, abs=0.2)
            governing.append(index)
    assert set(governing) == {1, 2}
    assert lights.world_from_box[3, :3, 3] == pytest.approx((own.pose.x, -own.pose.y, 5), abs=1e-4)
    assert lights.world_from_box[3, :2, 0] == pytest.approx((math.sqrt(0.75), -0.5), abs=1e-4)
    assert lights.size_m[3] == pytest.approx((0.4, 0.5, 1.2))


def test_a_large_maps_light_is_placed_when_it_wakes_and_one_with_no_heads_is_named(serve, collect):
    own, refused = light_at(1, LANE_M), light_at(2, LANE_M)._replace(heads=None)
    town = ring_with(own, refused, local_origin_m=(2000.0, -1000.0, 0.0))
    run = collect(serve(scene=town, dormant_until=WARM_UP + 3), LIDAR, duration=0.3)
    messages = run.complete()["/carla/traffic_lights"]
    assert [len(message.detections) for message in messages] == [0, 0, 2, 2, 2, 2]
    position = messages[-1].detections[0].bbox.center.position
    assert (position.x, -position.y) == pytest.approx(own.pose[:2], abs=1e-3)
    assert run.stderr.count("no bounding boxes for the signal heads of traffic light") == 1
