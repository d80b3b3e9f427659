"""Defines what a simulator provides, in CARLA's raw terms: left-handed axes, degrees and BGRA."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.geometry.transforms import Array
from carla_sync.rig.attributes import AttributeValue, SensorType
from carla_sync.rig.model import Scenario
from carla_sync.rig.releases import Release

Vector = tuple[float, float, float]
# A preset's name, or values by name, as `rig.weather.parse_weather` gives them.
Weather = str | dict[str, float]

DEPTH_FAR_M = 1000.0
DEPTH_STEPS = 2**24 - 1
EARTH_RADIUS_M = 6378137.0
# A traffic light governs a lane from this far before its stop line, or from the last junction.
APPROACH_M = 60

LIDAR_POINT = np.dtype([("xyz", "<f4", 3), ("intensity", "<f4")])
SEMANTIC_POINT = np.dtype([("xyz", "<f4", 3), ("cos", "<f4"), ("actor", "<u4"), ("tag", "<u4")])
DVS_EVENT = np.dtype([("x", "<u2"), ("y", "<u2"), ("t", "<i8"), ("pol", "?")])
RADAR_RETURN = np.dtype([(name, "<f4") for name in ("velocity", "azimuth", "altitude", "depth")])


class RunStopped(Exception):
    """Ends a run early without a failure. Its argument gives the reason."""


@dataclass(frozen=True)
class SensorRequest:
    """Describes a sensor that the simulator must spawn."""

    id: str
    type: SensorType
    mount: CarlaPose
    attributes: Mapping[str, Any]
    # Its mount is then a pose in the world, not on the ego.
    is_fixed: bool = False
    # The user gave these attributes, so a server's own default must not replace them.
    always_set: Sequence[str] = ()


class RawScan(NamedTuple):
    """Holds the points that a LiDAR swept in one tick, grouped by channel from the top."""

    points: Array
    channel_counts: Array
    # Where the sweep ended, clockwise from the rear.
    end_angle_rad: float
    # The share of the light that each point's surface returns. CARLA has no materials.
    reflectivity: Array | None = None


class RawImu(NamedTuple):
    accelerometer_m_s2: Vector
    gyroscope_rad_s: Vector


class RawFix(NamedTuple):
    latitude_deg: float
    longitude_deg: float
    altitude_m: float


class RawCollision(NamedTuple):
    # Zero for scenery.
    other_id: int
    # Such as vehicle.audi.tt or static.pole.
    other_type: str
    # In world axes.
    impulse_n_s: Vector


class RawLaneInvasion(NamedTuple):
    # By CARLA's names, such as Broken, Solid or Curb.
    markings: tuple[str, ...]


class LateEvent(NamedTuple):
    """Holds an event that arrived after its own tick, with that tick's time and ego pose."""

    elapsed_s: float
    ego_pose: CarlaPose
    event: Any


class AckermannCommand(NamedTuple):
    """Asks for a speed and a steering angle. As in ackermann_msgs, a positive angle steers left,
    and a limit of zero is no limit."""

    speed_m_s: float
    steering_angle_rad: float
    steering_rate_rad_s: float = 0.0
    acceleration_m_s2: float = 0.0
    jerk_m_s3: float = 0.0


class TwistCommand(NamedTuple):
    """Asks for a speed and a yaw rate. A positive rate turns left."""

    speed_m_s: float
    yaw_rate_rad_s: float

    def as_ackermann(self, wheelbase_m: float) -> AckermannCommand:
        """Returns the equivalent steering command. At zero speed it steers straight, since a car
        cannot turn on the spot."""
        curvature = self.yaw_rate_rad_s / self.speed_m_s if self.speed_m_s else 0.0
        return AckermannCommand(self.speed_m_s, math.atan(wheelbase_m * curvature))


class PedalCommand(NamedTuple):
    """Sets the controls directly. As in CARLA and ros-bridge, the pedals go from 0 to 1, and
    `steer` from -1 (left) to 1 (right)."""

    throttle: float = 0.0
    steer: float = 0.0
    brake: float = 0.0
    hand_brake: bool = False
    reverse: bool = False
    manual_gear_shift: bool = False
    gear: int = 0


class AutopilotCommand(NamedTuple):
    """Hands a driven car to the simulator's autopilot, until another command comes."""

    enabled: bool = True


DriveCommand = AckermannCommand | TwistCommand | PedalCommand | AutopilotCommand


class Control(NamedTuple):
    """Holds the ego's pedals, steering and gear as the simulator reports them."""

    throttle: float
    brake: float
    steer: float
    gear: int
    hand_brake: bool = False
    reverse: bool = False
    manual_gear_shift: bool = False


class VehiclePhysics(NamedTuple):
    """Holds a vehicle's physics parameters, named as in ros-bridge's CarlaEgoVehicleInfo."""

    type_id: str
    figures: Mapping[str, float]
    # Each wheel's position in the vehicle's frame, and its figures. The front wheels come first.
    wheels: Sequence[tuple[Vector, Mapping[str, float]]] = ()
    centre_of_mass_m: Vector = (0.0, 0.0, 0.0)


class ListedActor(NamedTuple):
    id: int
    # Zero if it has no parent.
    parent_id: int
    type_id: str
    role_name: str


class Actor(NamedTuple):
    id: int
    tag: str
    pose: CarlaPose
    velocity_m_s: Vector
    # The box's centre in the actor's frame, and half its size.
    box: CarlaPose
    extent_m: Vector
    is_parked: bool = False
    # It is far below the road, where ScenarioRunner keeps actors until their scenario starts.
    is_underground: bool = False
    angular_deg_s: Vector = (0.0, 0.0, 0.0)


class Approach(NamedTuple):
    """Describes a lane that leads up to a traffic light."""

    # N x 3 points in the world, of which the last is on the stop line.
    centre_m: Array
    width_m: float


class TrafficLight(NamedTuple):
    id: int
    # One of red, yellow, green and off.
    state: str
    # This is the pose of the foot of its pole.
    pose: CarlaPose
    # Where vehicles wait for it: a box's centre in the light's frame, and half its size.
    trigger_volume: tuple[CarlaPose, Vector]
    # Each head's centre in the world, and half its size.
    heads: Sequence[tuple[CarlaPose, Vector]]
    approaches: Sequence[Approach]


@dataclass(frozen=True)
class Tick:
    """Holds one frame of the simulator: the ego's state, the actors and the sensors' data."""

    frame: int
    elapsed_s: float
    # Velocities are in world axes.
    ego_pose: CarlaPose
    ego_velocity_m_s: Vector
    ego_angular_deg_s: Vector
    control: Control
    # Every vehicle and walker, the ego too.
    actors: Callable[[], Sequence[Actor]]
    # By sensor id: H x W x 4 BGRA (valid while this tick is held), a RawScan, RADAR_RETURNs, a
    # RawImu or a RawFix. None if the sensor delivered nothing for this frame. An event sensor
    # gives a list, mostly empty, of RawCollision, RawLaneInvasion or arrays of DVS_EVENTs. Each of
    # those may come inside a LateEvent.
    measure: Callable[[str], Any]
    # The values in force, if this is the first tick since `set_weather` to show them.
    new_weather: dict[str, float] | None = None
    traffic_lights: Sequence[TrafficLight] = ()
    # Every actor of any kind.
    actor_list: Callable[[], Sequence[ListedActor]] = tuple


@dataclass(frozen=True)
class WorldInfo:
    """Holds the facts about a simulator's world that stay the same throughout a run."""

    simulator: str
    # The CARLA release whose tags and instance ids the data follows.
    release: Release
    # The last warm-up tick, and the step unless it varies.
    start_frame: int
    start_s: float
    step_s: Fraction | None
    ego_id: int
    geo_origin: RawFix
    # Whether latitude grows with CARLA's y, which mirrors every track.
    gnss_mirrored: bool
    # By sensor id, as the simulator reported them back.
    attributes: Mapping[str, Mapping[str, AttributeValue]]
    # For the sidecar: map, weather, traffic and versions as they really are.
    about: Mapping[str, Any]
    # Vehicles that are part of the map, and so are no actors.
    parked: Sequence[Actor] = field(default_factory=tuple)
    # The roads as OpenDRIVE text, if there are any.
    opendrive: str | None = None
    # As in `Actor`: the box's centre in the ego's frame, and half its size.
    ego_box: tuple[CarlaPose, Vector] | None = None
    # CARLA's x and y of the places that an autopilot was given and may miss.
    route_m: Sequence[tuple[float, float]] = ()
    # As the simulator gives it, such as Carla/Maps/Town01.
    map_name: str = ""
    # These two may call the server, so use them only before the first tick. `scenery` takes tags.
    ego_physics: Callable[[], VehiclePhysics] = field(default=lambda: VehiclePhysics("", {}))
    scenery: Callable[[Collection[str]], Sequence[Actor]] = field(default=lambda _tags: ())


class Simulator(Protocol):
    def start(self, scenario: Scenario, sensors: Sequence[SensorRequest]) -> WorldInfo:
        """Builds the world, spawns the sensors and runs the warm-up."""

    def tick(self) -> Tick:
        """Returns the next frame, with all its data."""

    def close(self) -> None:
        """Undoes whatever `start` did, however far it got."""


@runtime_checkable
class Drivable(Protocol):
    def drive(self, command: DriveCommand) -> None:
        """Applies a drive command to the next tick. A driven run calls this before each tick."""


@runtime_checkable
class Movable(Protocol):
    def place_ego(self, pose: CarlaPose) -> None:
        """Teleports the ego before the next tick."""

    def mount_sensor(self, sensor_id: str, mount: CarlaPose) -> None:
        """Moves a sensor on its parent before the next tick."""


@runtime_checkable
class HasWeather(Protocol):
    def set_weather(self, weather: Weather, /) -> None:
        """Sets the weather for the ticks that have not begun. Raises BadInputError if it cannot."""


@runtime_checkable
class WorksAhead(Protocol):
    def work_ahead(self, ticks_left: int) -> None:
        """Lets the simulator run up to `ticks_left` further ticks in the background, while the last
        tick is being recorded."""
