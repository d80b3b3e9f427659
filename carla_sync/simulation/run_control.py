"""Applies and records the commands that a run gets between ticks: driving, teleports and
weather."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple, Protocol

from carla_sync.errors import BadInputError
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.messages import cdr, topics
from carla_sync.messages.cdr import Message
from carla_sync.messages.status import Status, encode_statuses
from carla_sync.recording.plan import PlannedTopic
from carla_sync.recording.sidecar import WeatherChange
from carla_sync.rig.model import Rig
from carla_sync.simulation.protocol import (
    AckermannCommand,
    AutopilotCommand,
    Drivable,
    DriveCommand,
    HasWeather,
    Movable,
    PedalCommand,
    Simulator,
    TwistCommand,
    Weather,
)
from carla_sync.simulation.sensors.base import Step, planned_topic

log = logging.getLogger(__name__)

COMMAND_LIFE_S = 1
BRAKE = PedalCommand(brake=1.0)
_KINDS = {
    AckermannCommand: "ackermann",
    TwistCommand: "twist",
    PedalCommand: "pedals",
    AutopilotCommand: "autopilot",
}


class TickCommands(NamedTuple):
    """Holds the commands that have arrived since the last tick."""

    command: DriveCommand | None = None
    weather: Weather | None = None
    # These teleport the ego, and move the cameras whose ids are the keys.
    ego_pose: CarlaPose | None = None
    mounts: Mapping[str, CarlaPose] = {}


class RunController(Protocol):
    """Controls a run from outside: it decides when each tick starts, and gives its commands."""

    @property
    def drives(self) -> bool:
        """Says whether this controller drives the ego, in place of the autopilot. It is read once,
        before the run."""

    @property
    def in_lockstep(self) -> bool:
        """Says whether the simulator must wait until `next_commands` returns, as it always does in
        a driven run. Otherwise the simulator may be a few ticks ahead."""

    def next_commands(self) -> TickCommands:
        """Returns the commands for the next tick. It is called once the last tick's messages are
        sent. It pauses the run by blocking, and ends it by raising RunStopped or CarlaSyncError."""


class CommandApplier:
    """Takes a controller's commands before each tick, and applies them to the simulator."""

    def __init__(self, rig: Rig, simulator: Simulator, controller: RunController | None) -> None:
        self._simulator = simulator
        self._controller = controller
        self._car = _car_to_drive(rig, simulator) if controller and controller.drives else None
        self.rig = _as_driven(rig) if self._car else rig
        self._ego = topics.Ego(rig.scenario.ego)
        self._elapsed_s = Fraction(0)
        self._command: DriveCommand | None = None
        self._commanded_s = Fraction(0)
        self._commands = TickCommands()
        self._refusal = ""
        # ros-bridge keeps a command in force until the next.
        self._is_ros_bridge = rig.interface == "ros_bridge"
        self._command_life_s = math.inf if self._is_ros_bridge else COMMAND_LIFE_S
        self.weather_changes: list[WeatherChange] = []

    @property
    def in_lockstep(self) -> bool:
        can_move = any(map(self.rig.is_movable, self.rig.sensors))
        return bool(self._car or (self._controller and (can_move or self._controller.in_lockstep)))

    def planned_topics(self) -> list[PlannedTopic]:
        if not self._car:
            return []
        return [
            planned_topic(
                self.rig, self._ego.drive_command, cdr.DIAGNOSTICS, self.rig.scenario.tick_hz
            )
        ]

    def take_commands(self) -> None:
        """Waits for the controller's commands, and drops a drive command that has expired."""
        self._commands = self._controller.next_commands() if self._controller else TickCommands()
        command = self._commands.command
        if command is not None and not all(map(math.isfinite, command)):
            log.warning("A drive command is not finite, so the car brakes: %s", command)
            self._command, self._commands = None, self._commands._replace(command=BRAKE)
        elif command is not None:
            self._command, self._commanded_s = command, self._elapsed_s
        elif self._elapsed_s - self._commanded_s >= self._command_life_s:
            self._command = None

    def apply_commands(self, remount: Callable[[str, CarlaPose], list[str]]) -> None:
        """Passes the new commands to the simulator. `remount` is called for each camera that is
        moved, and returns the ids of the simulator's sensors that must move too."""
        commands = self._commands
        if isinstance(self._simulator, Movable):
            if commands.ego_pose:
                self._simulator.place_ego(commands.ego_pose)
            for camera_id, mount in commands.mounts.items():
                for sensor_id in remount(camera_id, mount):
                    self._simulator.mount_sensor(sensor_id, mount)
        # In a world that we do not tick, another client may drive until we get a command.
        if self._car and (commands.command or self.rig.scenario.timing == "fixed"):
            self._drive(self._car)
        if commands.weather is not None:
            self._set_weather(commands.weather)

    def _drive(self, car: Drivable) -> None:
        try:
            car.drive(self._command or BRAKE)
        except BadInputError as error:
            # The command may be meant for one of ros-bridge's controllers, and not for us.
            if not self._is_ros_bridge:
                raise
            if self._refusal != str(error):
                log.warning("The car brakes. %s", error)
            self._command, self._refusal = None, str(error)
            car.drive(BRAKE)

    def _set_weather(self, weather: Weather) -> None:
        if not isinstance(self._simulator, HasWeather):
            log.warning("This simulator has no weather to set.")
            return
        try:
            self._simulator.set_weather(weather)
        except BadInputError as error:
            log.warning("The weather stays as it was. %s", error)

    def record(self, step: Step) -> Iterator[Message]:
        """Notes any change of weather for metadata.json, and yields a message that records the
        drive command applied on this tick."""
        self._elapsed_s = step.elapsed_s
        if weather := step.tick.new_weather:
            self.weather_changes.append(WeatherChange(stamp_ns=step.stamp_ns, weather=weather))
        if self._car:
            command = self._command or BRAKE
            kind = _KINDS[type(command)] if self._command else "no_command"
            status = Status(kind, command._asdict())
            data = encode_statuses(step.stamp_ns, self._ego.name, [status])
            yield Message(self._ego.drive_command, step.stamp_ns, data)


def _as_driven(rig: Rig) -> Rig:
    """Returns the rig without the autopilot, and with cameras that render on every tick. With
    CARLA's `sensor_tick`, we learn only some ticks later whether a tick had an image, which is too
    late to wait for the drive command that answers it. So we keep a camera's rate by dropping
    images."""
    sensors = [
        sensor.model_copy(update={"attributes": sensor.attributes | {"sensor_tick": 0.0}})
        if sensor.paces_itself
        else sensor
        for sensor in rig.sensors
    ]
    scenario = rig.scenario.model_copy(update={"autopilot": False})
    return rig.model_copy(update={"scenario": scenario, "sensors": sensors})


def _car_to_drive(rig: Rig, simulator: Simulator) -> Drivable:
    if rig.scenario.timing != "fixed" and rig.interface != "ros_bridge":
        raise BadInputError(
            f"With scenario.timing {rig.scenario.timing}, a drive command cannot be applied on a "
            "known tick; set scenario.timing to fixed, or leave the driving to the autopilot."
        )
    if not isinstance(simulator, Drivable):
        raise BadInputError("This simulator cannot be driven; leave the driving to the autopilot.")
    return simulator
