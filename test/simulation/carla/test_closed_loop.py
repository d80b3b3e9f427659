"""Commands, weather, events and the map, through the official client."""

import math

import numpy as np
import pytest

from simulation.carla.runs import WARM_UP, empty_town, left_circle, state_of, straight
from simulation.carla.server import town
from support.recordings import stamp
from support.rigs import sensor

CONTROLLER = """
import functools
from carla_sync.simulation import loop
from carla_sync.simulation.run_control import TickCommands
from carla_sync.simulation.protocol import AckermannCommand, PedalCommand, TwistCommand
class RunController:
    drives, in_lockstep, orders = {drives}, False, iter({orders})
    def next_commands(self):
        return next(self.orders, TickCommands())
loop.run = functools.partial(loop.run, controller=RunController())
"""
# After frames 0 to 19, then 20 and 21.
COMMANDS = """[TickCommands(AckermannCommand(1 + n / 4, 0.2, 0.5, 1.5, 2.5)) for n in range(20)]
    + [TickCommands(TwistCommand(4, 0.5)), TickCommands(PedalCommand(throttle=7, steer=-0.25))]"""


def values(message):
    return {pair.key: pair.value for pair in message.status[0].values}


@pytest.mark.parametrize("release", ["0.9.15", "0.9.16"])
def test_a_command_for_a_frame_acts_on_the_next_tick_and_left_steers_left(serve, collect, release):
    server = serve(release, empty_town(straight(0, 5, 0)), unanswered_calls_lag_s=0.3)
    own_timer = sensor("depth", {"sensor_tick": 0.2, "image_size_x": 16, "image_size_y": 9})
    code = CONTROLLER.format(drives=True, orders=COMMANDS)
    run = collect(server, sensor("imu"), own_timer, duration=2.2, code=code)
    twists = [odometry.twist.twist for odometry in run.complete()["odometry"]]
    speeds_m_s = [1 + n / 4 for n in range(20)] + [4] + [10] * 20 + [0] * 3
    assert [twist.linear.x for twist in twists] == pytest.approx(speeds_m_s, abs=1e-3)
    # The server's car has a wheelbase of 2.5 m, and a lock of 70 degrees.
    curvatures = [math.tan(0.2) / 2.5] * 20 + [0.5 / 4] + [math.tan(math.radians(17.5)) / 2.5] * 23
    left_rad_s = np.multiply(speeds_m_s, curvatures)
    assert [twist.angular.z for twist in twists] == pytest.approx(left_rad_s, abs=1e-3)
    assert run.bag["odometry"][19].pose.pose.position.y > -5 + 0.3
    (ego,) = run.spawned("vehicle.")
    assert ego.controls[WARM_UP + 1] == pytest.approx([-0.2, 0.5, 1, 1.5, 2.5])
    assert ego.controls[WARM_UP + 42][:3] == [0, 0, 1]
    assert run.bag.stamps("drive_command") == run.bag.stamps("odometry")
    assert len(run.bag["depth/image"]) == 11


def test_a_change_of_weather_is_recorded_with_the_first_tick_that_has_it(serve, collect):
    server, rain = serve(unanswered_calls_lag_s=0.3), {}

    def measure_and_look(measure=server.episode.measure):
        rain[server.episode.ticks] = server.api.weather[1]
        measure()

    server.episode.measure = measure_and_look
    orders = "[TickCommands()] * 3 + [TickCommands(weather={'precipitation': 70.0})]"
    run = collect(server, sensor("imu"), code=CONTROLLER.format(drives=False, orders=orders))
    (change,) = run.complete().sidecar["weather_changes"]
    assert change["weather"]["precipitation"] == 70
    assert run.tick_of(change["stamp_ns"]) == min(tick for tick in rain if rain[tick] == 70)


@pytest.mark.parametrize("release", ["0.9.15", "0.9.16"])
def test_events_have_the_stamp_of_their_tick_and_the_map_is_recorded(serve, collect, release):
    """The car leaves the ring's inner lane on a tangent, over the line at a radius of 34 m."""
    road = straight(0.25, 32.25, 10)
    server = serve(release, empty_town(road), collides_at=[2, WARM_UP + 3, WARM_UP + 4])
    before = state_of(server)
    run = collect(server, *map(sensor, ("lidar", "collision", "lane_invasion")), duration=1)
    bag = run.complete()
    assert [run.tick_of(stamp(hit)) - WARM_UP for hit in bag["collision"]] == [3, 4]
    hit = values(bag["collision"][0])
    assert (hit["other_type"], hit["impulse_x"], hit["impulse_y"]) == (
        "static.pole",
        "-900.0",
        "-200.0",
    )
    corners = [(x_m, y_m) for x_m in (0.35 - 2.23, 0.35 + 2.23) for y_m in (-0.93, 0.93)]
    crossings = {math.ceil((math.sqrt(34**2 - (32.25 + y) ** 2) - x) / 0.5) for x, y in corners}
    assert [run.tick_of(stamp(event)) for event in bag["lane_invasion"]] == sorted(crossings)[:3]
    assert values(bag["lane_invasion"][0]) == {"markings": "Solid"}
    assert bag.sidecar["measured"]["collision"] == {"events": 2}
    assert [message.data for message in bag["/carla/map"]] == [town.opendrive()]
    assert state_of(server) == before


def test_a_collision_that_arrives_ticks_late_has_the_stamp_and_axes_of_its_own_tick(serve, collect):
    """The car turns left at 1 rad/s. The first hit is in the warm-up, and arrives after it."""
    hits_at = [WARM_UP - 1, WARM_UP + 2, WARM_UP + 3]
    scene = empty_town(left_circle(5, 5))
    run = collect(
        serve(scene=scene, collides_at=hits_at, collisions_late_by=3),
        *map(sensor, ("imu", "collision")),
    )
    bag = run.complete()
    assert [run.tick_of(stamp(hit)) for hit in bag["collision"]] == hits_at[1:]
    for hit in bag["collision"]:
        impulse = [float(values(hit)[f"impulse_{axis}"]) for axis in "xyz"]
        in_map = bag.map_from("ego_vehicle", stamp(hit))[:3, :3] @ impulse
        assert in_map == pytest.approx([-900, -200, 0], abs=0.01)
