"""The built-in car under commands: its motion, what its sensors say of it, and its events."""

import math

import numpy as np
import pytest

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.builtin.street import Street
from carla_sync.simulation.builtin.world import World, standing
from carla_sync.simulation.protocol import AckermannCommand, PedalCommand, TwistCommand
from support.recordings import matrix, stamp, triple
from support.rigs import make_rig, sensor
from support.worlds import AT_REST, car, record, scene, straight, wall

IN_LANE = standing(CarlaPose(-10, 33.75))


class Scripted(BuiltinSimulator):
    def __init__(self, command_at, *bodies, ego=AT_REST):
        super().__init__(lambda _scenario: Street(World(ego, bodies), 0, 0, 0))
        self._command_at = command_at if callable(command_at) else lambda _t: command_at

    def tick(self):
        self.drive(self._command_at(self._ticks * self._step_s))
        return super().tick()


def drive(folder, simulator, *more, **scenario):
    sensors = [sensor("imu"), *map(sensor, more)]
    return record(folder, make_rig(*sensors, **scenario), simulator)


def twists(recorded):
    """Columns: forward and leftward speed, and the rate of turning left."""
    found = [message.twist.twist for message in recorded["odometry"]]
    return np.array([(twist.linear.x, twist.linear.y, twist.angular.z) for twist in found])


def places(recorded):
    return np.array([triple(message.pose.pose.position) for message in recorded["odometry"]])


def values(message):
    return {pair.key: pair.value for pair in message.status[0].values}


@pytest.mark.parametrize(
    "command", [AckermannCommand(5, math.atan(2.8 / 20)), TwistCommand(5, 5 / 20)]
)
def test_a_left_command_drives_a_circle_to_the_left(tmp_path, command):
    recorded = drive(tmp_path, Scripted(command), duration=4)
    # The rear axle, 1.4 m behind the origin, has a radius of 20 m.
    np.testing.assert_allclose(twists(recorded)[-1], (5, 0.35, 0.25), atol=1e-5)
    radii_m = np.linalg.norm(places(recorded) - (-1.4, 20, 0), axis=1)
    np.testing.assert_allclose(radii_m, math.hypot(20, 1.4), atol=0.01)
    imu = recorded["imu"][-1]
    assert triple(imu.linear_acceleration) == pytest.approx((-0.0875, 1.25, 9.81), abs=1e-4)
    status = {key: float(text) for key, text in values(recorded["vehicle_status"][-1]).items()}
    steer = -math.degrees(math.atan(0.14)) / 70
    expected = {
        "throttle": 0.1,
        "brake": 0,
        "steer": steer,
        "gear": 1,
        "speed": math.hypot(5, 0.35),
    }
    assert status == pytest.approx(expected, abs=1e-5)


def test_a_commands_own_limits_hold(tmp_path):
    command = AckermannCommand(3, 0.2, steering_rate_rad_s=0.1, acceleration_m_s2=2, jerk_m_s3=4)
    recorded = drive(tmp_path, Scripted(command), duration=3)
    speeds, _, rates = twists(recorded).T
    accelerations = np.diff(speeds, prepend=0) * 20
    assert accelerations.max() == pytest.approx(2, abs=1e-3)
    assert abs(np.diff(accelerations, prepend=0)).max() * 20 == pytest.approx(4, abs=0.01)
    assert speeds.max() == pytest.approx(3, abs=0.01)
    assert speeds[-1] == pytest.approx(3, abs=1e-5)
    wheels = np.arctan(2.8 * rates / speeds)
    np.testing.assert_allclose(wheels[[19, 39, 59]], (0.1, 0.2, 0.2), atol=1e-4)


@pytest.mark.parametrize("direction", [1, -1])
def test_pedals_speed_up_and_brake_to_a_standstill(tmp_path, direction):
    def pedals(time_s):
        go = PedalCommand(throttle=7, steer=0.1, reverse=direction < 0)
        return go if time_s < 1 else PedalCommand(brake=1)

    recorded = drive(tmp_path, Scripted(pedals), duration=2)
    speeds, _, rates = direction * twists(recorded).T
    assert speeds[19] == pytest.approx(50 * (1 - math.exp(-0.1)), abs=0.02)
    assert rates[19] == pytest.approx(-speeds[19] * math.tan(math.radians(7)) / 2.8, abs=1e-4)
    np.testing.assert_allclose(speeds[32:], 0, atol=1e-9)
    first, last = (values(recorded["vehicle_status"][index]) for index in (0, -1))
    assert (first["throttle"], first["gear"], last["brake"]) == ("1.0", str(direction), "1.0")


def test_the_imu_integrates_to_the_odometry_under_any_commands(tmp_path):
    rng = np.random.default_rng(3)
    commands = [AckermannCommand(*rng.uniform((-3, -0.3), (9, 0.3)), 0.3) for _ in range(8)]
    recorded = drive(tmp_path, Scripted(lambda t: commands[int(2 * t)]), duration=4, tick_hz=200)
    poses = [message.pose.pose for message in recorded["odometry"]]
    turns = np.array([matrix(pose.position, pose.orientation)[:2, :2] for pose in poses])
    felt = np.array([triple(message.linear_acceleration)[:2] for message in recorded["imu"]])
    velocities = np.einsum("nij,nj->ni", turns, twists(recorded)[:, :2])
    summed = np.cumsum(np.einsum("nij,nj->ni", turns, felt), axis=0) / 200
    assert abs(velocities).max() > 3
    np.testing.assert_allclose(summed, velocities, atol=0.02)
    travelled = (np.cumsum(velocities, axis=0) - velocities / 2) / 200
    np.testing.assert_allclose(travelled, places(recorded)[:, :2], atol=0.001)


def test_a_wall_stops_the_car_with_one_event_and_it_can_back_away(tmp_path):
    simulator = Scripted(lambda t: TwistCommand(4 if t < 4 else -2, 0), wall(10))
    recorded = drive(tmp_path, simulator, "collision", duration=6)
    (event,) = recorded["collision"]
    found = values(event)
    assert (found["other_id"], found["other_type"]) == ("0", "static.walls")
    impulse = [float(found[f"impulse_{axis}"]) for axis in "xyz"]
    assert impulse == pytest.approx((-1700 * 4, 0, 0), abs=0.01)
    nose_m = places(recorded)[:, 0] + 2.23
    assert stamp(event) == recorded.stamps("odometry")[np.argmax(nose_m > 10)]
    assert nose_m.max() < 10.31
    assert nose_m[-1] < 7
    assert recorded.sidecar["measured"]["collision"] == {"events": 1}
    assert recorded.sidecar["status"] == "complete"
    recorded.assert_accounted_for()


@pytest.mark.parametrize(("aside_m", "others"), [(1.9, ["7"]), (2.0, [])])
def test_only_a_car_that_touches_the_ego_is_a_collision(tmp_path, aside_m, others):
    recorded = drive(tmp_path, scene(car(7, straight(20, x=-10, y=aside_m))), "collision")
    assert [values(event)["other_id"] for event in recorded["collision"]] == others
    recorded.assert_accounted_for()


@pytest.mark.parametrize(("left_rad", "marking"), [(0.05, "Broken"), (-0.05, "Solid")])
def test_leaving_the_lane_names_the_line(tmp_path, left_rad, marking):
    simulator = Scripted(AckermannCommand(5, left_rad), ego=IN_LANE)
    recorded = drive(tmp_path, simulator, "lane_invasion", duration=2)
    (event,) = recorded["lane_invasion"]
    assert values(event) == {"markings": marking}
    front_corner = (2.23, math.copysign(0.93, left_rad), 0, 1)
    aside_m = [
        abs((recorded.map_from("ego_vehicle", stamp_ns) @ front_corner)[1] + 33.75)
        for stamp_ns in (stamp(event) - 50_000_000, stamp(event))
    ]
    assert aside_m[0] < 1.75 < aside_m[1]
