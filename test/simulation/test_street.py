"""The built-in street: who is in it, that nobody runs into anybody, and its map."""

import math
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from carla_sync.rig.loading import load_rig
from carla_sync.rig.model import Scenario
from carla_sync.simulation.builtin import roads
from carla_sync.simulation.builtin.simulator import BuiltinSimulator, ignored_keys
from carla_sync.simulation.builtin.street import build_street
from carla_sync.simulation.protocol import AckermannCommand
from support.recordings import triple
from support.rigs import make_rig, sensor
from support.worlds import record


def overlapping(actors):
    """By OpenCV's intersection of their outlines."""
    outlines = {
        a.id: (a.pose[:2], (2 * a.extent_m[0], 2 * a.extent_m[1]), a.pose.yaw) for a in actors
    }
    return [
        (one, other)
        for one, first in outlines.items()
        for other, second in outlines.items()
        if one < other
        and math.dist(first[0], second[0]) < 10
        and cv2.rotatedRectangleIntersection(first, second)[0]
    ]


def steering_along_the_ring(pose, right_m):
    """Pure pursuit from the rear axle."""
    heading = np.exp(1j * math.radians(pose.yaw))
    axle = complex(pose.x, pose.y) - 1.4 * heading
    (distance_m,), _ = roads.RING.locate(np.array([axle]))
    goal = (complex(*roads.RING.pose(distance_m + 4, right_m)[:2]) - axle) / heading
    return -math.atan(2 * 2.8 * goal.imag / abs(goal) ** 2)


@pytest.mark.parametrize("seed", range(3))
def test_every_class_is_there_moving_and_parked_and_none_overlaps(seed):
    world = build_street(Scenario(seed=seed, traffic_density=1)).world
    vehicles = {"Car", "Truck", "Bus", "Bicycle", "Motorcycle"}
    for is_parked, others in ((True, set()), (False, {"Pedestrians"})):
        bodies = [body for body in world.bodies if body.actor_id and body.is_parked == is_parked]
        assert {body.blocks[0].tag for body in bodies} == vehicles | others
        assert all((body.motion(0) == body.motion(5)) == is_parked for body in bodies)
        assert any(block.tag == "Rider" for body in bodies for block in body.blocks) != is_parked
    for time_s in np.arange(seed / 9, 14, 1 / 3):
        assert not overlapping(world.actors(time_s))


@pytest.mark.parametrize(("tick_hz", "right_m"), [(5, 1.75), (2, 1.75), (5, -1.0)])
def test_traffic_queues_for_an_ego_that_stops_in_a_bend(tick_hz, right_m):
    keys = {"autopilot": False, "traffic_density": 1, "walkers": 0, "tick_hz": tick_hz}
    x, y, *_, yaw = roads.RING.pose(29, right_m)
    simulator = BuiltinSimulator()
    simulator.start(Scenario(spawn_point={"x": x, "y": y, "yaw": yaw}, **keys), [])
    fastest_m_s = []
    for _ in range(40 * tick_hz):
        actors = simulator.tick().actors()
        assert not overlapping(actors)
        fastest_m_s.append(max(math.hypot(*actor.velocity_m_s) for actor in actors))
    assert max(fastest_m_s) > 6
    behind = [a for a in actors[1:] if math.dist(a.pose[:2], (x, y)) < 12]
    assert min(math.hypot(*actor.velocity_m_s) for actor in behind) < 0.01


def test_a_driver_that_stops_for_the_car_ahead_laps_with_no_event():
    rig = make_rig(sensor("gnss"), sensor("collision"), sensor("lane_invasion"), tick_hz=10)
    simulator = BuiltinSimulator()
    events = [sensor for sensor in rig.sensors if sensor.type.is_event]
    simulator.start(rig.scenario.model_copy(update={"autopilot": False}), events)
    tick, travelled_m, stops = simulator.tick(), 0.0, 0
    while travelled_m < roads.RING.length_m + 11:
        actors = tick.actors()
        along_m, right_m = roads.RING.locate(np.array([complex(*a.pose[:2]) for a in actors]))
        gaps_m = (along_m - along_m[0])[1:][abs(right_m[1:] - 1.75) < 1] % roads.RING.length_m
        steering_rad = steering_along_the_ring(tick.ego_pose, 1.75)
        simulator.drive(AckermannCommand(8 if gaps_m.min() > 12 else 0, steering_rad))
        tick = simulator.tick()
        assert not tick.measure("collision") + tick.measure("lane_invasion")
        speed_m_s = math.hypot(*tick.ego_velocity_m_s)
        travelled_m, stops = travelled_m + speed_m_s / 10, stops + (speed_m_s < 1e-6)
        assert tick.elapsed_s < 60
    assert stops > 20


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        ({"spawn_point": 1}, (10, -33.75, 0)),
        ({"spawn_point": {"x": 33, "y": -5}}, (33.75, 5, 0)),
        ({"spawn_point": {"x": 33, "y": -5, "z": 2}, "autopilot": False}, (33, 5, 0)),
    ],
)
def test_the_spawn_point_is_where_the_ego_starts(tmp_path, caplog, keys, start):
    recorded = record(tmp_path, make_rig(sensor("gnss"), duration=0.1, **keys))
    assert triple(recorded["odometry"][0].pose.pose.position) == pytest.approx(start)
    assert not caplog.text


def test_the_autopilot_holds_the_target_speed_and_its_lane(tmp_path):
    sensors = map(sensor, ("gnss", "collision", "lane_invasion"))
    recorded = record(tmp_path, make_rig(*sensors, target_speed=11, duration=7, tick_hz=10))
    assert recorded["odometry"][-1].twist.twist.linear.x == pytest.approx(11)
    assert recorded["collision"] == recorded["lane_invasion"] == []


def test_keys_that_change_nothing_are_named(tmp_path, caplog):
    keys = {"map": "Town05", "route": [[120, 4]], "spawn_point": {"x": 120, "y": 4}}
    record(tmp_path, make_rig(sensor("gnss"), duration=0.1, target_speed=5, **keys))
    assert "ignores the scenario's map, route, spawn_point:" in caplog.text


def test_the_ros_bridge_rig_gets_no_warning_about_its_own_vehicle():
    assert ignored_keys(load_rig("ros_bridge").scenario) == []
    assert ignored_keys(make_rig(sensor("gnss"), vehicle="vehicle.audi.tt").scenario) == ["vehicle"]


def test_the_map_is_a_closed_ring_whose_lines_are_the_painted_ones(tmp_path):
    (message,) = record(tmp_path, make_rig(sensor("gnss"), duration=0.1))["/carla/map"]
    pieces = ElementTree.fromstring(message.data).findall("road/planView/geometry")
    starts = [complex(float(piece.get("x")), float(piece.get("y"))) for piece in pieces]
    for index, piece in enumerate(pieces):
        length_m = float(piece.get("length"))
        first, last = (float(piece[0].get(key, 0)) for key in ("curvStart", "curvEnd"))
        s = (np.arange(100) + 0.5) * length_m / 100
        ahead = np.exp(
            1j * (float(piece.get("hdg")) + s * (first + (last - first) * s / length_m / 2))
        )
        centre = starts[index] + (np.cumsum(ahead) - ahead / 2) * length_m / 100
        end = starts[index] + ahead.sum() * length_m / 100
        assert abs(end - starts[(index + 1) % len(pieces)]) < 0.001
        for left_m, tag in ((3.5, "RoadLines"), (-3.5, "RoadLines"), (-1.75, "Roads")):
            line = centre + 1j * left_m * ahead
            if tag == "Roads":  # the signalled crossing has paint in its lanes
                line = line[abs(line - (-32 - 3.5j)) > 5.1]
            assert {roads.TAGS[i] for i in roads.materials(line.real, -line.imag)} == {tag}
