"""The built-in street's signalled crossing, and the ground truth of traffic lights."""

import math

import numpy as np
import pytest

from carla_sync.api import open_dataset
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.model import Scenario
from carla_sync.simulation.builtin.roads import RING
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.builtin.street import build_street
from carla_sync.simulation.protocol import Approach, TrafficLight
from carla_sync.simulation.traffic_lights import light_heads
from support.foreign_bags import run
from support.rigs import make_rig, sensor
from support.worlds import record

# The crossing is at x = -32, and the ego's lane runs along CARLA's +y there. By direction, the
# y of each stop line.
STOP_LINES_M = {1: -1.0, -1: 8.0}


def is_red(time_s):
    return time_s % 32 >= 24


def assert_obeyed(times_s, poses, half_lengths_m, directions):
    """`poses` holds each vehicle's x and y at each time. Returns how many waited at a line."""
    x_m, y_m = np.moveaxis(poses, 2, 0)
    along_m = RING.locate((x_m + 1j * y_m).ravel())[0].reshape(x_m.shape)
    waited = 0
    for direction, line_m in STOP_LINES_M.items():
        own = directions == direction
        beyond_m = direction * (y_m[:, own] - line_m) + half_lengths_m[own]
        beyond_m[x_m[:, own] > -28] = np.nan
        crosses = ((beyond_m[:-1] <= 0) & (beyond_m[1:] > 0)).any(axis=1)
        assert not (crosses & is_red(times_s[:-1])).any()
        waited += ((abs(np.diff(beyond_m, axis=0)) < 1e-6) & (abs(beyond_m[1:] + 1) < 0.1)).any()
        apart_m = (along_m[:, own, None] - along_m[:, None, own]) % RING.length_m
        gaps_m = apart_m - half_lengths_m[own, None] - half_lengths_m[own]
        assert gaps_m[:, ~np.eye(own.sum(), dtype=bool)].min() > 2
    return waited


@pytest.mark.parametrize(
    "keys",
    [
        {"traffic_density": 0.6},
        {"traffic_density": 1},
        {"traffic_density": 1, "target_speed": 1.5, "spawn_point": 16},
        {"traffic_density": 1, "target_speed": 45},
    ],
)
def test_under_the_autopilot_nobody_passes_a_red_light_or_runs_into_the_queue(keys):
    world = build_street(Scenario(walkers=0, **keys)).world
    vehicles = [body for body in world.all_bodies if body.actor_id and not body.is_parked]
    times_s = np.arange(18, 70, 0.25)
    poses = np.array([[body.motion(time_s)[:2] for body in vehicles] for time_s in times_s])
    directions = np.sign(RING.locate(poses[0] @ (1, 1j))[1])
    half_lengths_m = np.array([body.box[1][0] for body in vehicles])
    assert assert_obeyed(times_s, poses, half_lengths_m, directions) == 2


def test_traffic_around_a_driven_ego_stops_too():
    simulator = BuiltinSimulator()
    in_a_bay = {"x": 0, "y": -37, "yaw": 180}
    keys = {"autopilot": False, "traffic_density": 0.6, "walkers": 0, "tick_hz": 4}
    simulator.start(Scenario(spawn_point=in_a_bay, **keys), [])
    ticks = [[a for a in simulator.tick().actors()[1:] if not a.is_parked] for _ in range(136)]
    poses = np.array([[actor.pose[:2] for actor in actors] for actors in ticks])
    directions = np.sign(RING.locate(poses[0] @ (1, 1j))[1])
    half_lengths_m = np.array([actor.extent_m[0] for actor in ticks[0]])
    assert assert_obeyed(np.arange(1, 137) / 4, poses, half_lengths_m, directions) == 2


@pytest.mark.parametrize("seed", range(4))
def test_the_ego_cruises_for_twenty_seconds_and_then_halts_smoothly(seed):
    motion = build_street(Scenario(seed=seed)).world.ego.motion
    times_s = np.arange(10, 42, 0.05)
    places = np.array([complex(*motion(time_s)[:2]) for time_s in times_s])
    speeds_m_s = abs(np.diff(places)) / 0.05
    assert speeds_m_s[times_s[1:] < 20].min() > 6.4 and speeds_m_s[-1] > 6.4
    assert speeds_m_s.min() < 1e-6
    on_the_straight = (places.real < -33.7)[2:] & (abs(places.imag) < 18)[2:]
    assert abs(np.diff(speeds_m_s))[on_the_straight].max() / 0.05 < 4.1


def test_the_labels_are_what_the_camera_and_the_map_show(tmp_path):
    size = {"image_size_x": 160, "image_size_y": 120, "fov": 80}
    cameras = [sensor(kind, size, z=1.5, rate_hz=1) for kind in ("rgb", "semantic")]
    keys = {"autopilot": False, "traffic_density": 0, "walkers": 0}
    lidar = sensor("lidar", {"points_per_second": 500, "rotation_frequency": 1})
    keys["spawn_point"] = {"x": -33.75, "y": -7, "yaw": 90}
    bag = record(tmp_path / "in", make_rig(lidar, *cameras, duration=25, tick_hz=1, **keys)).folder
    run("unpack", bag, "-o", tmp_path / "folder", "--start", "19")
    for source in (bag, tmp_path / "folder"):
        with open_dataset(source) as dataset:
            for index, state, lit_bgr in (
                (-6, "green", (0, 1, 0)),
                (-3, "yellow", (0, 1, 1)),
                (-1, "red", (0, 0, 1)),
            ):
                frame = dataset[index]
                lights = frame.traffic_lights()
                assert lights.states == [state] * 4 and lights.stop_line_m == pytest.approx(6)
                assert lights.governs_ego.tolist() == [True, True, False, False]
                centres = (np.linalg.inv(frame.pose("rgb")) @ lights.world_from_box[:1])[:, :3, 3]
                ((u, v),) = frame.view("rgb").lens.in_view(centres).pixels.round().astype(int)
                assert frame.image("semantic")[v, u] == 6  # Cityscapes' traffic light
                assert lit_bgr in map(tuple, frame.image("rgb")[v - 4 : v + 5, u] > 200)
            own, _ = (f for f in frame.map_around(20).features if f.layer == "stop_line")
            assert own.signals == (str(lights.ids[0]),)
            assert own.shape.bounds == pytest.approx((6, -1.75, 6, 1.75), abs=1e-6)
            line = np.linalg.inv(frame.pose("rgb")) @ frame.pose() @ (6, 0, 0, 1)
            u, v = frame.view("rgb").lens.in_view(line[None, :3]).pixels[0]
            colours = frame.image("rgb")[round(v) + np.array([-5, 0, 5]), round(u), 0]
            assert (colours > 200).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("ego", "stop_line_m"),
    [
        (CarlaPose(10, 1), 20),
        (CarlaPose(29.5, -1.7, yaw=40), 0.5),
        (CarlaPose(30.5, 0), None),
        (CarlaPose(-1, 0), None),
        (CarlaPose(10, 2), None),
        (CarlaPose(10, 0, yaw=180), None),
        (CarlaPose(10, 0, 6), None),
    ],
)
def test_a_light_governs_only_a_vehicle_that_drives_up_its_lane(ego, stop_line_m):
    lane = Approach(np.outer(range(31), (1.0, 0, 0)), 3.5)
    box = CarlaPose(35, 4, 3), (0.2, 0.2, 0.5)
    light = TrafficLight(7, "red", CarlaPose(35, 4), box, [box], [lane])
    (head,) = light_heads([light], ego, 200)
    assert head.stop_line_m == stop_line_m and math.dist(head.centre.xyz, (35, -4, 3)) < 1e-9
    assert not light_heads([light], ego, 3)
