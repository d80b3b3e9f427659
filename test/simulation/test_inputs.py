"""ros-bridge's inputs, on the built-in simulator and with no ROS."""

import math
import threading
from pathlib import Path
from types import SimpleNamespace as Fields

import numpy as np
import pytest

from carla_sync.files.config import Document
from carla_sync.messages import cdr
from carla_sync.rig.loading import parse_rig
from carla_sync.simulation import loop
from carla_sync.simulation.builtin.roads import LANE_M, RING
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.inputs import Inputs
from carla_sync.simulation.protocol import AutopilotCommand, PedalCommand, TwistCommand
from support.recordings import P, image, triple
from support.rigs import make_rig, rig_content, sensor
from support.worlds import car, scene, straight, wall

ON, OFF = Fields(data=True), Fields(data=False)


def pedals(throttle):
    return Fields(**PedalCommand(throttle)._asdict())


def twist(speed_m_s):
    return Fields(linear=Fields(x=speed_m_s), angular=Fields(z=0.0))


def pose(x, y, z=0.0, left_deg=0.0):
    half_rad = math.radians(left_deg) / 2
    turn = Fields(x=0.0, y=0.0, z=math.sin(half_rad), w=math.cos(half_rad))
    return Fields(position=Fields(x=x, y=y, z=z), orientation=turn)


class Bridge:
    """Plays the bridge node: it feeds the inputs before each tick, and keeps what is sent."""

    drives, in_lockstep = True, False

    def __init__(self, rig):
        self.rig, self.inputs, self.calls = rig, Inputs(rig, self), []
        listed = (*self.inputs.of_world(), *self.inputs.of_vehicle("/initialpose"))
        self._receivers = {one.topic.removeprefix(f"{P}/"): one.receive for one in listed}

    def play(self):
        self.calls.append("play")

    def pause(self, steps=0):
        self.calls.append(steps)

    def deliver(self, messages):
        for topic, message in messages.items():
            self._receivers[topic](message)
        return self.inputs.take()

    def run(self, by_tick, simulator):
        self._by_tick, self._ticks, self.sent = by_tick, 0, {}
        assert loop.run(self.rig, simulator, self, threading.Event(), self).status == "complete"
        return self.sent

    def next_commands(self):
        return self.deliver(self._by_tick.get(self._ticks, {}))

    def begin(self, plan):
        self._types = {topic.name: topic.type for topic in plan.topics}

    def tick(self, _stamp_ns, _elapsed_s):
        self._ticks += 1

    def send(self, message):
        decoded = cdr.deserialise(message.data, self._types[message.topic])
        self.sent.setdefault(message.topic.removeprefix(f"{P}/"), []).append(decoded)


def bridge(*sensors, camera=None, **scenario):
    controls = [
        {"id": "control", "type": "actor.pseudo.control", "attach_to": parent}
        for parent in filter(None, ("ego", camera))
    ]
    content = rig_content(sensor("gnss"), *sensors, tick_hz=10, **scenario)
    content["pseudo_sensors"] = [{"id": "odometry", "type": "sensor.pseudo.odom"}, *controls]
    return Bridge(parse_rig(Document(Path("rig.yaml"), content), "ros_bridge"))


def test_the_override_chooses_between_the_two_topics_of_pedals():
    both = {"vehicle_control_cmd": pedals(0.25), "vehicle_control_cmd_manual": pedals(0.5)}
    ours = bridge()
    assert ours.deliver(both).command == PedalCommand(0.25)
    assert ours.deliver({"vehicle_control_manual_override": ON} | both).command == PedalCommand(0.5)
    assert ours.deliver({"vehicle_control_manual_override": OFF} | both).command.throttle == 0.25


def test_the_autopilot_ignores_commands_and_hands_back_a_braking_car():
    ours, press = bridge(), {"vehicle_control_cmd": pedals(1.0)}
    assert ours.deliver({"enable_autopilot": OFF}).command is None
    assert ours.deliver({"enable_autopilot": ON} | press).command == AutopilotCommand()
    assert ours.deliver(press).command is None
    assert ours.deliver({"enable_autopilot": OFF}).command == PedalCommand(brake=1.0)


def test_a_speed_is_left_to_a_controller_that_answers_with_pedals():
    ours, asked = bridge(), {"twist": twist(3.0)}
    assert ours.deliver(asked).command == TwistCommand(3, 0)
    assert ours.deliver({"vehicle_control_cmd": pedals(0.3)} | asked).command == PedalCommand(0.3)
    assert [ours.deliver(asked).command for _ in range(10)] == [None] * 9 + [TwistCommand(3, 0)]
    standard = Bridge(make_rig(sensor("gnss")))
    assert standard.deliver({"vehicle_control_cmd": pedals(0.3)} | asked).command == (3, 0)


def test_control_and_weather_messages(caplog):
    ours = bridge()
    for number in (1, 2, 0, 9):
        ours.deliver({"/carla/control": Fields(command=number)})
    assert ours.calls == [0, 1, "play"]
    rain = Fields(precipitation=80.0, sun_altitude_angle=-5.0)
    assert ours.deliver({"/carla/weather_control": rain}).weather == vars(rain)
    assert ours.deliver({"/carla/weather_control": Fields(wetness=math.nan)}).weather is None
    assert ours.deliver({"control/set_transform": pose(math.inf, 0)}).ego_pose is None
    assert len(caplog.messages) == 3


@pytest.mark.parametrize(
    ("top_speed", "speed_m_s"), [(10, 5), (None, 0.5 * 50 * (1 - math.exp(-0.1 * 10)))]
)
def test_one_command_stays_in_force_and_throttle_sets_the_speed(top_speed, speed_m_s):
    ours = bridge(duration=10, top_speed=top_speed)
    sent = ours.run({0: {"vehicle_control_cmd": pedals(0.5)}}, scene())
    assert sent["vehicle_status"][-1].velocity == pytest.approx(speed_m_s, rel=0.02)
    assert sent["vehicle_status"][-1].control.throttle == 0.5


@pytest.mark.parametrize(
    ("top_speed", "asked_m_s", "speed_m_s", "throttle"),
    [(10, 5, 5, 0.5), (10, -2, 2, 0.2), (4, 9, 4, 1), (None, 5, 5, 0.1)],
)
def test_a_held_speed_reports_the_throttle_that_gives_it(top_speed, asked_m_s, speed_m_s, throttle):
    sent = bridge(duration=5, top_speed=top_speed).run({0: {"twist": twist(asked_m_s)}}, scene())
    last = sent["vehicle_status"][-1]
    assert (last.velocity, last.control.throttle) == pytest.approx((speed_m_s, throttle), rel=0.01)


def test_a_pose_teleports_the_vehicle():
    from_rviz = Fields(pose=Fields(pose=pose(-3.0, 4.0)))
    orders = {
        1: {"control/set_transform": pose(10.0, 20.0, left_deg=90)},
        2: {"/initialpose": from_rviz},
    }
    places = [m.pose.pose for m in bridge(duration=0.3).run(orders, scene())["odometry"]]
    positions = [triple(place.position) for place in places]
    np.testing.assert_allclose(positions, [[0, 0, 0], [10, 20, 0], [-3, 4, 0]], atol=1e-9)
    assert places[1].orientation.z == pytest.approx(0.5**0.5)


def test_a_moved_camera_sees_from_its_new_place_and_says_so_on_tf():
    ours = bridge(sensor("depth"), sensor("depth", id="other"), camera="depth", duration=0.2)
    sent = ours.run({1: {"depth/control/set_transform": pose(4.0, 1.0, 2.0)}}, scene(wall(10)))
    ahead_m = [image(m)[45, 80] for name in ("depth", "other") for m in sent[f"{name}/image"]]
    assert ahead_m == pytest.approx([8.5, 6, 8.5, 8.5], abs=0.01)
    mounts = [triple(message.transforms[1].transform.translation) for message in sent["/tf"]]
    np.testing.assert_allclose(mounts, [[1.5, 0, 1.6], [4, 1, 2]])
    static = {link.child_frame_id for link in sent["/tf_static"][0].transforms}
    assert static == {"ego_vehicle/gnss", "ego_vehicle/other"}


def test_a_world_camera_that_is_moved_far_has_the_boxes_of_its_new_place():
    ours = bridge(sensor("rgb", attach_to="world", x=0), camera="rgb", duration=0.2)
    cars = car(11, straight(0, 12)), car(12, straight(0, 512))
    move = {"/carla/rgb/control/set_transform": pose(500.0, 0.0, 1.6)}
    sent = ours.run({1: move}, scene(*cars, ego=straight(0, -20)))
    seen = [{box.id for box in message.detections} for message in sent["/carla/rgb/boxes"]]
    assert seen == [{"11"}, {"12"}]
    assert [box.id for box in sent["/carla/objects/boxes"][-1].detections] == ["12"]


def test_the_built_in_autopilot_finds_the_lane_and_hits_nothing():
    ours = bridge(sensor("collision"), duration=24, walkers=0, traffic_density=0.1)
    start = RING.pose(0, 0.5)
    askew = pose(start.x, -start.y, left_deg=15 - start.yaw)
    sent = ours.run(
        {0: {"control/set_transform": askew, "enable_autopilot": ON}}, BuiltinSimulator()
    )
    places = np.array(
        [complex(m.pose.pose.position.x, -m.pose.pose.position.y) for m in sent["odometry"]]
    )
    along_m, right_m = RING.locate(places)
    assert abs(right_m[40:] - LANE_M / 2).max() < 0.7
    assert along_m[-1] > 50
    assert "collision" not in sent
