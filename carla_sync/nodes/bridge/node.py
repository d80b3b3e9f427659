"""The bridge node runs a rig on a simulator, publishes its sensors' data, and takes commands from
other nodes."""

import math
import threading
import time
from collections import deque
from typing import Any

import cv2
import yaml
from rcl_interfaces.msg import SetParametersResult

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.messages import ros_bridge, topics
from carla_sync.messages.cdr import Message
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.bridge.clock import ClockPublisher, Pacer, parse_speed
from carla_sync.nodes.bridge.commands import InputTopics, require_installed
from carla_sync.nodes.bridge.lockstep import SETTLE_S, Lockstep
from carla_sync.nodes.bridge.publishing import RunPublisher, warn_of_lossy_subscribers
from carla_sync.nodes.bridge.services import RunState, SimulationServices
from carla_sync.recording.plan import RunPlan, RunReport
from carla_sync.rig.loading import load_rig, parse_overrides, recorded_simulator
from carla_sync.rig.model import Rig
from carla_sync.rig.weather import parse_weather
from carla_sync.simulation import loop
from carla_sync.simulation.backends import make_simulator
from carla_sync.simulation.inputs import Inputs
from carla_sync.simulation.planning import data_topic, plan_topics
from carla_sync.simulation.protocol import RunStopped, Weather
from carla_sync.simulation.run_control import TickCommands

# The rig's keys that a parameter can replace: each has its section, the value that means "not set",
# and its description.
_RIG_KEYS: dict[str, tuple[str, Any, str]] = {
    "duration": ("scenario", 0.0, "Length of the run, in simulated seconds."),
    "seed": ("scenario", 0, "Random seed for the traffic and the sensor noise."),
    "ego": ("scenario", "", "The vehicle's name in topics and tf frames."),
    "map": ("scenario", "", "The map to load."),
    "threshold_ms": (
        "sync",
        0.0,
        "Largest timestamp difference within a synchronised frame, in ms.",
    ),
    "compression": ("recording", "", "How the bag is compressed: zstd or none."),
    "split_size_mb": ("recording", 0.0, "Size in MB at which a new bag file starts."),
    "split_duration_s": ("recording", 0.0, "Seconds after which a new bag file starts."),
}
_WEATHER = (
    "A CARLA weather preset, or values such as {cloudiness: 80}. It can be set while running."
)
_SPEED = (
    "Limit on the real-time factor, or max. With auto, it is 1 while the bridge runs alone or a "
    "user's node subscribes to a sensor, and max otherwise. It can be set while running."
)
_COMMAND_TIMEOUT = "Seconds that each tick waits for a drive command, with control:=ros."
_SUBSCRIBERS_CHECK_S = 0.1


class BridgeNode(BaseNode):
    """Runs a simulation in ROS. It publishes each message of the tick loop, and before each tick it
    passes on the commands that other nodes have sent."""

    def __init__(self, stop: threading.Event) -> None:
        super().__init__("bridge", stop)
        source = self.declare(
            "rig", "default", "A rig file, a shipped rig's name, or a recording's metadata.json."
        )
        self.rig = self._declare_rig(source)
        require_installed(topic.type for topic in plan_topics(self.rig))
        host = self.declare("host", "localhost", "The CARLA server's host name or address.")
        port = self.declare("port", 2000, "The CARLA server's port.")
        if not 0 < port < 65536:
            raise BadInputError(f"Bad port {port}; give a number from 1 to 65535.")
        name = self.declare(
            "simulator", recorded_simulator(source), "The simulator: carla or builtin."
        )
        self.simulator = make_simulator(name, host, port, stop)

        control = self.declare(
            "control", "autopilot", "Who drives the ego vehicle.", choices=("autopilot", "ros")
        )
        self.drives = control == "ros"
        self._command_timeout_s = self.declare("command_timeout_s", 0.0, _COMMAND_TIMEOUT)
        self._lockstep = Lockstep(self, self._check)
        self._output = RunPublisher(self, self._lockstep.timeout_s)
        self._clock_publisher = ClockPublisher(self)
        self._state = RunState(self, paused=self.declare("paused", False, "Start paused."))
        self._inputs = Inputs(self.rig, self._state)
        initial_pose = self.declare(
            "initial_pose_topic", "", "A topic of poses that teleport the vehicle."
        )
        of_vehicle = self._inputs.of_vehicle(initial_pose) if self.drives else ()
        self._input_topics = InputTopics(self, [*self._inputs.of_world(), *of_vehicle])
        self._last_status: bytes | None = None
        try:
            SimulationServices(self, self._state)
        except ModuleNotFoundError as error:
            missing = f"Pausing and stepping need {error.name}; install it with rosdep."
            if self._state.is_paused:
                raise BadInputError(missing) from None
            self.get_logger().info(missing)

        speed = self.given("speed") or "auto"
        self._speed = _speed_limit(speed)
        shown = self._speed if self._speed and math.isfinite(self._speed) else speed
        self.declare_as("speed", shown, _SPEED, read_only=False, dynamic_typing=True)
        self._pacer = Pacer(self._check)
        self._has_subscribers, self._subscribers_due_s = False, 0.0
        self._new_weather: deque[Weather] = deque(maxlen=1)
        self._has_ticked = False
        self.add_on_set_parameters_callback(self._on_parameters)

    def run(self) -> None:
        rig = self.rig
        cv2.setNumThreads(1)  # its workers spin, on cores that the recorder needs
        self._output.await_followers()
        # A second run with the same topics must be refused before it touches the server.
        self._output.require_alone(data_topic(s, rig.scenario.ego) for s in rig.sensors)
        span = "until stopped" if rig.scenario.until_stopped else f"for {rig.scenario.duration:g} s"
        self.get_logger().info(f"Running {rig.scenario.id} {span}.")
        report = loop.run(rig, self.simulator, self, self.stop, self)
        report = self._await_last_answers(report)
        self._state.end(is_complete=report.status == "complete")
        report = self._output.finish(report)
        if report.status == "failed":
            raise CarlaSyncError(str(report.reason))

    def begin(self, plan: RunPlan) -> None:
        self._plan, self._planned = plan, {topic.name: topic for topic in plan.topics}
        self._output.advertise(plan)
        self._clock_publisher.start(plan.start_ns, has_server=plan.about.simulator == "carla")
        self._input_topics.subscribe(but=self._lockstep.topics)
        self._lockstep.find(self._input_topics.listeners)
        self._output.connect()

    @property
    def in_lockstep(self) -> bool:
        return bool(self._lockstep.topics) or self._state.is_paused

    def next_commands(self) -> TickCommands:
        if not self._has_ticked:
            self._has_ticked = True
            self._await_listeners()
        elif self.drives and self._command_timeout_s:
            self._await_command()
        self._lockstep.wait()
        self._state.wait_for_turn(self._check_while_paused)
        self.inbox.follow_publishers()  # its timer runs only while the bridge has to wait
        self.inbox.deliver()
        commands = self._inputs.take()
        return commands._replace(weather=self._new_weather.pop()) if self._new_weather else commands

    def tick(self, stamp_ns: int, _elapsed_s: float, /) -> None:
        self._pacer.wait_for(stamp_ns, self._speed_now)
        self._output.check()
        self._output.tick(stamp_ns)
        self._lockstep.begin_tick()
        self._clock_publisher.publish(stamp_ns)

    def send(self, message: Message) -> None:
        self._lockstep.announce(self._planned[message.topic], message.stamp_ns)
        self._output.send(message)
        if message.topic == topics.STATUS:
            self._last_status = message.data

    def _declare_rig(self, source: str) -> Rig:
        """Loads the rig, and applies the node's parameters as overrides. Each parameter is then
        declared with the value in force, whether the user or the rig file gave it."""
        given: dict[str, Any] = {name: self.given(name) or None for name in _RIG_KEYS}
        for name in ("split_size_mb", "split_duration_s"):
            if given[name] in ("0", "0.0"):
                given[name] = None
        weather = self.given("weather")
        given["weather"] = _weather(weather) if weather else None
        given["interface"] = self.given("interface") or None
        overrides = self.declare(
            "rig_overrides", "", "Rig settings to override, such as {walkers: 0}."
        )
        rig = load_rig(source, **parse_overrides(overrides, given))
        self.declare_as("interface", rig.interface, "The topics and types: standard or ros_bridge.")
        for name, (section, none, description) in _RIG_KEYS.items():
            value = getattr(getattr(rig, section), name)
            self.declare_as(name, type(none)(value or none), description)
        self.declare_as("weather", str(rig.scenario.weather or ""), _WEATHER, read_only=False)
        return rig

    def _on_parameters(self, parameters: list[Any]) -> SetParametersResult:
        values = {parameter.name: parameter.value for parameter in parameters}
        try:
            speed = _speed_limit(values["speed"]) if "speed" in values else self._speed
            if "weather" in values:
                self._new_weather.append(_weather(values["weather"]))
        except BadInputError as error:
            return SetParametersResult(successful=False, reason=error.sentence)
        self._speed = speed
        return SetParametersResult(successful=True)

    def _await_listeners(self) -> None:
        sync, tf = self._plan.sync, self._output.publishers[topics.TF]
        self._lockstep.connect(self._plan.topics, tf, sync.reference, sync)
        if not self._lockstep.topics and self._output.has_other_subscribers(self.rig.scenario.ego):
            self.stop.wait(SETTLE_S)
        warn_of_lossy_subscribers(self, self._plan.topics)
        if self._state.is_paused:
            self.get_logger().info("Paused before the first tick.")

    def _await_command(self) -> None:
        def has_command() -> bool:
            self._check()
            return self._inputs.has_command

        if not self.spin_until(has_command, self._command_timeout_s):
            late = f"No vehicle command came within {self._command_timeout_s:g} s of a tick."
            self.get_logger().warning(late, throttle_duration_sec=10)

    def _await_last_answers(self, report: RunReport) -> RunReport:
        if report.status != "complete":
            return report
        try:
            self._lockstep.wait()
        except RunStopped:
            pass  # every frame is out, and the recording is whole
        except CarlaSyncError as error:
            return report.failed(str(error))
        return report

    def _speed_now(self) -> float:
        if self._speed:
            return self._speed
        if not self._output.followers:
            return 1.0
        if time.monotonic() > self._subscribers_due_s:
            self._subscribers_due_s = time.monotonic() + _SUBSCRIBERS_CHECK_S
            self._has_subscribers = self._output.has_other_subscribers(self.rig.scenario.ego)
        return 1.0 if self._has_subscribers else math.inf

    def _check(self) -> None:
        """Raises if the run must end, and otherwise republishes /clock. It is called during every
        wait."""
        self._output.check()
        self._clock_publisher.repeat()

    def _check_while_paused(self) -> None:
        self._check()
        if self._last_status:
            self._output.publishers[topics.STATUS].publish(ros_bridge.as_paused(self._last_status))
            self._last_status = None


def _speed_limit(given: object) -> float | None:
    return None if given == "auto" else parse_speed("speed", given)


def _weather(text: object) -> Weather:
    try:
        return parse_weather(yaml.load(str(text), yaml.BaseLoader))
    except yaml.YAMLError:
        raise BadInputError("Bad weather; give a preset, or values as {cloudiness: 80}.") from None
    except ValueError as error:
        raise BadInputError(f"Bad weather: {error}.") from None
