import math
import threading
from dataclasses import replace

import pytest

from carla_sync.errors import BadInputError
from carla_sync.messages import cdr
from carla_sync.simulation import loop
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.protocol import AckermannCommand, PedalCommand, RunStopped, TwistCommand
from carla_sync.simulation.run_control import TickCommands
from support.recordings import P
from support.rigs import make_rig, sensor

BRAKE = PedalCommand(brake=1.0)
LEFT = AckermannCommand(5.0, 0.2)


class Run(BuiltinSimulator):
    """A simulator, sink and controller in one, so that it sees the order of everything."""

    weather = None

    def __init__(self, orders_after_frame, drives=True, in_lockstep=True, **scenario):
        super().__init__()
        self.orders, self.drives, self.in_lockstep = orders_after_frame, drives, in_lockstep
        self.events, self.commands, self.messages = [], [], []
        rig = make_rig(sensor("gnss", rate_hz=10), tick_hz=10, **scenario)
        self.report = loop.run(rig, self, _Sink(self), threading.Event(), self)

    def start(self, scenario, sensors):
        self.autopilot = scenario.autopilot
        return super().start(scenario, sensors)

    def tick(self):
        self.events.append("tick")
        weather, self.weather = self.weather, None
        return replace(super().tick(), new_weather=weather)

    def work_ahead(self, ticks_left):
        self.events.append(ticks_left)

    def drive(self, command):
        self.commands.append(command)

    def set_weather(self, weather):
        if weather == "DustStorm":
            raise BadInputError("No dust here.")
        self.weather = weather

    def next_commands(self):
        self.events.append("orders")
        orders = self.orders.get(self.events.count("tick"), TickCommands())
        if isinstance(orders, Exception):
            raise orders
        return orders


class _Sink:
    def __init__(self, run):
        self.run = run

    def begin(self, plan):
        self.run.planned = {topic.name: topic.planned for topic in plan.topics}

    def tick(self, _stamp_ns, _elapsed_s):
        self.run.events.append("clock")

    def send(self, message):
        self.run.events.append(message.topic)
        self.run.messages.append(message)


def test_a_command_acts_on_the_next_tick_for_a_second_and_is_recorded():
    run = Run({2: TickCommands(LEFT)}, duration=1.5)
    assert run.commands == [BRAKE] * 2 + [LEFT] * 10 + [BRAKE] * 3
    assert not run.autopilot
    topic = f"{P}/drive_command"
    stored = [cdr.deserialise(m.data, cdr.DIAGNOSTICS) for m in run.messages if m.topic == topic]
    kinds = [message.status[0].name for message in stored]
    assert kinds == ["no_command"] * 2 + ["ackermann"] * 10 + ["no_command"] * 3
    assert {pair.key: pair.value for pair in stored[2].status[0].values}["speed_m_s"] == "5.0"
    assert run.planned[topic] == run.report.sent[topic] == 15


def test_a_command_that_is_not_finite_brakes():
    run = Run({0: TickCommands(LEFT), 1: TickCommands(TwistCommand(math.nan, 0))}, duration=0.3)
    assert run.commands == [LEFT, BRAKE, BRAKE]


def test_orders_come_between_frames_and_transforms_before_sensor_data():
    run = Run({}, drives=False, duration=0.2)
    frame = ["orders", "tick", "clock", "/tf", f"{P}/gnss"]
    assert [event for event in run.events if event in frame] == frame * 2
    assert run.autopilot
    assert not run.commands
    assert f"{P}/drive_command" not in run.planned


@pytest.mark.parametrize(
    ("drives", "in_lockstep", "leaves"),
    [(False, False, [2, 1, 0]), (False, True, []), (True, False, [])],
)
def test_a_simulator_may_work_ahead_only_if_nothing_answers_its_frames(drives, in_lockstep, leaves):
    run = Run({}, drives, in_lockstep, duration=0.3)
    assert [event for event in run.events if isinstance(event, int)] == leaves


def test_a_director_can_end_the_run():
    report = Run({3: RunStopped("it was told to quit")}).report
    assert (report.status, report.sent[f"{P}/gnss"]) == ("interrupted", 3)


def test_weather_is_recorded_with_the_first_stamp_that_shows_it():
    run = Run(
        {1: TickCommands(weather="DustStorm"), 4: TickCommands(weather={"wetness": 50.0})},
        drives=False,
    )
    stamps_ns = [message.stamp_ns for message in run.messages if message.topic == "/tf"]
    changes = run.report.about.document()["weather_changes"]
    assert changes == [{"stamp_ns": stamps_ns[4], "weather": {"wetness": 50.0}}]


def test_only_fixed_timing_can_be_driven():
    with pytest.raises(BadInputError, match="known tick"):
        Run({}, timing="follow")


def test_a_twist_is_the_steering_angle_of_its_circle():
    # 2 m/s at 0.5 rad/s is a circle of 4 m; with a 4 m wheelbase that takes 45 degrees.
    assert TwistCommand(2, 0.5).as_ackermann(4)[:2] == pytest.approx((2, math.pi / 4))
    assert TwistCommand(-2, 0.5).as_ackermann(4)[:2] == pytest.approx((-2, -math.pi / 4))
    assert TwistCommand(0, 0.5).as_ackermann(4)[:2] == (0, 0)
