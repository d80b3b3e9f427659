"""Defines the topics that control a run, with the names and types of CARLA's ros-bridge, and what
their messages mean. The bridge node only subscribes to them."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

from scipy.spatial.transform import Rotation

from carla_sync.geometry.handedness import CarlaPose, carla_pose_from_ros
from carla_sync.messages import ros_bridge, topics
from carla_sync.rig.model import PseudoType, Rig
from carla_sync.rig.weather import RANGES, parse_weather
from carla_sync.simulation.protocol import (
    AckermannCommand,
    AutopilotCommand,
    DriveCommand,
    PedalCommand,
    TwistCommand,
    Weather,
)
from carla_sync.simulation.run_control import BRAKE, COMMAND_LIFE_S, TickCommands
from carla_sync.simulation.sensors.base import parent_of

log = logging.getLogger(__name__)

_BOOL = "std_msgs/msg/Bool"
# The commands of a CarlaControl.
_PLAY, _PAUSE, _STEP_ONCE = range(3)
# rviz gives a pose on the plane z = 0, and a vehicle must not start inside the road.
_INITIAL_POSE_LIFT_M = 2.0


class Input(NamedTuple):
    """Describes a topic that controls the run, and the callback for its messages."""

    topic: str
    type: str
    # Takes the deserialised message.
    receive: Callable[[Any], None]
    # Whether a message from before the run counts.
    may_be_latched: bool = False


class Pausable(Protocol):
    def play(self) -> None: ...

    def pause(self, steps: int = 0) -> object:
        """Lets the run go on for only this many more ticks."""


class Inputs:
    """Collects the control messages that arrive between two ticks, and turns them into the next
    tick's commands."""

    def __init__(self, rig: Rig, run: Pausable) -> None:
        self._rig, self._run = rig, run
        self._ego = topics.Ego(rig.scenario.ego)
        self._is_ros_bridge = rig.interface == "ros_bridge"
        self._commands = TickCommands()
        self._is_manual = self._is_on_autopilot = False
        self._ticks_since_pedals = math.inf

    def of_world(self) -> Iterator[Input]:
        """Lists the topics that control the world: pausing, the weather and movable cameras. Only
        the ros_bridge interface has them."""
        if not self._is_ros_bridge:
            return
        yield Input(topics.CONTROL, ros_bridge.CONTROL, self._on_control)
        yield Input(topics.WEATHER_CONTROL, ros_bridge.WEATHER, self._on_weather)
        for sensor in self._rig.pseudo_sensors:
            if sensor.type is PseudoType.CONTROL and sensor.attach_to != "ego":
                camera = self._rig.sensor(sensor.attach_to)
                parent = parent_of(camera, self._ego.name)
                topic = parent.topic(f"{camera.id}/{sensor.id}/set_transform")
                yield Input(topic, "geometry_msgs/msg/Pose", partial(self._on_mount, camera.id))

    def of_vehicle(self, initial_pose_topic: str = "") -> Iterator[Input]:
        """Lists the inputs of a run whose vehicle is driven over ROS."""
        topic = self._ego.topic
        yield Input(topic("ackermann_cmd"), "ackermann_msgs/msg/AckermannDrive", self._on_ackermann)
        yield Input(topic("twist"), "geometry_msgs/msg/Twist", self._on_twist)
        yield Input(topic("vehicle_control_cmd"), ros_bridge.VEHICLE_CONTROL, self._on_pedals)
        if initial_pose_topic:
            type_name = "geometry_msgs/msg/PoseWithCovarianceStamped"
            yield Input(initial_pose_topic, type_name, self._on_initial_pose)
        if not self._is_ros_bridge:
            return
        manual = partial(self._on_pedals, is_manual=True)
        yield Input(topic("vehicle_control_cmd_manual"), ros_bridge.VEHICLE_CONTROL, manual)
        yield Input(
            topic("vehicle_control_manual_override"), _BOOL, self._on_override, may_be_latched=True
        )
        yield Input(topic("enable_autopilot"), _BOOL, self._on_autopilot)
        for sensor in self._rig.pseudo_sensors:
            if sensor.type is PseudoType.CONTROL and sensor.attach_to == "ego":
                name = topic(f"{sensor.id}/set_transform")
                yield Input(name, "geometry_msgs/msg/Pose", self._on_pose)

    @property
    def has_command(self) -> bool:
        """Tells whether the next tick has its drive command, or needs none."""
        return self._is_on_autopilot or self._commands.command is not None

    def take(self) -> TickCommands:
        """Returns the commands that have arrived since the last call. Call it once before each
        tick."""
        commands, self._commands = self._commands, TickCommands()
        self._ticks_since_pedals += 1
        return commands

    def _command(self, command: DriveCommand, *, is_manual: bool = False) -> None:
        if is_manual == self._is_manual and not self._is_on_autopilot:
            self._commands = self._commands._replace(command=command)

    def _command_speed(self, command: DriveCommand) -> None:
        """Accepts an Ackermann or twist command. In the ros_bridge interface it is ignored while
        pedal commands are arriving, because ros-bridge's own controller nodes read the same topic
        and turn it into those pedal commands."""
        since_pedals_s = self._ticks_since_pedals / self._rig.scenario.tick_hz
        if not (self._is_ros_bridge and since_pedals_s < COMMAND_LIFE_S):
            self._command(command)

    def _on_ackermann(self, drive: Any) -> None:
        limits = drive.steering_angle_velocity, drive.acceleration, drive.jerk
        self._command_speed(AckermannCommand(drive.speed, drive.steering_angle, *limits))

    def _on_twist(self, twist: Any) -> None:
        self._command_speed(TwistCommand(twist.linear.x, twist.angular.z))

    def _on_pedals(self, control: Any, *, is_manual: bool = False) -> None:
        if not is_manual:
            self._ticks_since_pedals = 0
        command = PedalCommand(*(getattr(control, name) for name in PedalCommand._fields))
        self._command(command, is_manual=is_manual)

    def _on_override(self, message: Any) -> None:
        self._is_manual = message.data

    def _on_autopilot(self, message: Any) -> None:
        if message.data != self._is_on_autopilot:
            self._is_on_autopilot = message.data
            command = AutopilotCommand() if message.data else BRAKE
            self._commands = self._commands._replace(command=command)

    def _on_control(self, message: Any) -> None:
        if message.command == _PLAY:
            self._run.play()
        elif message.command in (_PAUSE, _STEP_ONCE):
            self._run.pause(steps=int(message.command == _STEP_ONCE))
        else:
            log.warning(
                "Ignoring command %d on %s; send 0 (play), 1 (pause) or 2 (step once).",
                message.command,
                topics.CONTROL,
            )

    def _on_weather(self, message: Any) -> None:
        values = {name: getattr(message, name) for name in RANGES if hasattr(message, name)}
        try:
            weather: Weather = parse_weather(values)
        except ValueError as error:
            log.warning("The weather stays as it was: %s.", error)
        else:
            self._commands = self._commands._replace(weather=weather)

    def _on_pose(self, message: Any, lift_m: float = 0.0) -> None:
        if pose := _carla_pose(message):
            self._commands = self._commands._replace(ego_pose=pose._replace(z=pose.z + lift_m))

    def _on_initial_pose(self, message: Any) -> None:
        self._on_pose(message.pose.pose, _INITIAL_POSE_LIFT_M)

    def _on_mount(self, camera_id: str, message: Any) -> None:
        if pose := _carla_pose(message):
            self._commands = self._commands._replace(
                mounts={**self._commands.mounts, camera_id: pose}
            )


def _carla_pose(pose: Any) -> CarlaPose | None:
    """Converts a geometry_msgs Pose to CARLA's axes, or returns None if it is not finite. A
    quaternion of zeros, which ROS 1 programs leave in a new message, means no rotation."""
    xyz = [getattr(pose.position, axis) for axis in "xyz"]
    xyzw = [getattr(pose.orientation, axis) for axis in "xyzw"]
    if not all(map(math.isfinite, xyz + xyzw)):
        log.warning("Ignoring a pose that is not finite.")
        return None
    rotation = Rotation.from_quat(xyzw) if math.hypot(*xyzw) > 1e-6 else Rotation.identity()
    return carla_pose_from_ros(*xyz, *rotation.as_euler("xyz", degrees=True).tolist())
