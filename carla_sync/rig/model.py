"""Defines the keys of a rig file. Where a default is zero or empty, `resolve` works out the real
value."""

import re
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from carla_sync.files.config import shown, suggestion
from carla_sync.geometry.camera_model import COEFFICIENTS, Pinhole
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig import scalars
from carla_sync.rig.attributes import CAMERA_LOOK, SensorType, parse_attribute
from carla_sync.rig.labels import parse_labels
from carla_sync.rig.weather import parse_weather

MAX_SENSORS = 64
INTERFACES = ("standard", "ros_bridge")
# The keys of a sensor that make it as imperfect as real hardware.
_FLAWS = ("distortion", "clock", "angle_noise_deg", "beam_errors")
_RESERVED_IDS = ("odometry", "vehicle_status", "objects", "frames", "drive_command")


def _ros_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name) or len(name) > 64:
        raise ValueError(
            f"ROS would reject {shown(name)} in a topic name; start with a letter, and use "
            "up to 64 letters and digits, with single underscores between them"
        )
    return name


def _ego_name(name: str) -> str:
    if name == "map":
        raise ValueError("map is the name of the world's frame; choose another")
    return _ros_name(name)


def _topic_name(name: str) -> str:
    """Checks a name for use in a topic. It may have several parts, separated by slashes."""
    if len(name) > 64:
        raise ValueError(f"{shown(name)} is longer than 64 characters; shorten it")
    for part in name.split("/"):
        _ros_name(part or name)
    return name


def _sensor_id(name: str) -> str:
    if _topic_name(name) in _RESERVED_IDS:
        raise ValueError(f"{name} is the name of one of carla_sync's own topics; choose another id")
    return name


def _frame_id(name: str) -> str:
    """Checks a frame's name and removes a leading slash, which ROS 1 files often have and tf2
    refuses."""
    if not re.fullmatch(r"/?\w[\w/.-]{0,127}", name, re.ASCII):
        raise ValueError(f"{shown(name)} is not a frame name; use letters, digits, _ and /")
    return name.removeprefix("/")


def _look_attribute(name: str) -> str:
    if name not in CAMERA_LOOK:
        raise ValueError(f"{shown(name)} is not part of a camera's look; remove it")
    return name


def _sensor_type(given: object) -> SensorType:
    known = [kind.value for kind in SensorType]
    if given not in known:
        hint = suggestion(str(given), known)
        raise ValueError(f"{shown(given)} is not a sensor that can be recorded; {hint}")
    return SensorType(given)


Number = Annotated[float, BeforeValidator(scalars.number)]
Integer = Annotated[int, BeforeValidator(scalars.integer)]
Boolean = Annotated[bool, BeforeValidator(scalars.boolean)]
MapMetres = Annotated[Number, Field(ge=-1e6, le=1e6)]
Degrees = Annotated[Number, Field(ge=-360, le=360)]
Hertz = Annotated[Number, Field(ge=0.01, le=1000)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    # Written only where they are not at their default, since campaigns on disk hold a hash of
    # the written rig. Every new key belongs here.
    sparse_keys: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _without_sparse_defaults(self, write: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        fields = type(self).model_fields
        unused = [key for key in self.sparse_keys if getattr(self, key) == fields[key].default]
        return {key: value for key, value in write(self).items() if key not in unused}

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # A blank in a mount is more likely forgotten than meant as zero.
        optional = cls.model_fields.keys() - CarlaPose._fields
        return {k: v for k, v in given.items() if v is not None or k not in optional}


class Distortion(Section):
    model: Literal["plumb_bob", "rational_polynomial", "equidistant"] = "plumb_bob"
    coefficients: list[Annotated[Number, Field(ge=-1000, le=1000)]]

    @field_validator("coefficients")
    @classmethod
    def _as_many_as_the_model_has(cls, given: list[float], info: ValidationInfo) -> list[float]:
        model = info.data.get("model")
        count = COEFFICIENTS[model] if model else len(given)
        if len(given) > count:
            raise ValueError(
                f"{model} takes at most {count} coefficients; check the distortion model"
            )
        return given + [0.0] * (count - len(given))


class Clock(Section):
    """Describes the errors in a sensor's stamps. A positive offset or drift makes them late."""

    offset_ms: Annotated[Number, Field(ge=-1000, le=1000)] = 0.0
    jitter_ms: Annotated[Number, Field(ge=0, le=100)] = 0.0
    drift_ppm: Annotated[Number, Field(ge=-10_000, le=10_000)] = 0.0


class BeamErrors(Section):
    """Holds the standard deviations from which each ring of a LiDAR draws its constant errors."""

    elevation_deg: Annotated[Number, Field(ge=0, le=1)] = 0.0
    range_m: Annotated[Number, Field(ge=0, le=0.2)] = 0.0


class Sensor(Section):
    sparse_keys = ("attach_to", "frame_id", "point_labels", "always_set", *_FLAWS)

    id: Annotated[str, AfterValidator(_sensor_id)]
    type: Annotated[SensorType, BeforeValidator(_sensor_type)]
    attach_to: Literal["ego", "world"] = "ego"
    frame_id: Annotated[str, AfterValidator(_frame_id)] | None = None
    x: MapMetres = 0.0
    y: MapMetres = 0.0
    z: MapMetres = 0.0
    roll: Degrees = 0.0
    pitch: Degrees = 0.0
    yaw: Degrees = 0.0
    rate_hz: Hertz = 0.0
    optional: Boolean = False
    sweep: Literal["compensated", "raw", "tick"] | None = None
    range_noise_k: Annotated[Number, Field(ge=0, le=1)] = 0.0
    angle_noise_deg: Annotated[Number, Field(ge=0, le=5)] = 0.0
    beam_errors: BeamErrors | None = None
    point_labels: Boolean = False
    distortion: Distortion | None = None
    clock: Clock | None = None
    attributes: dict[str, Any] = {}
    # The attributes of a camera's look that the user gave. A resolved rig has every attribute, and
    # so needs this list to tell a chosen value from a default.
    always_set: list[Annotated[str, AfterValidator(_look_attribute)]] | None = None

    @field_validator("attributes")
    @classmethod
    def _fit_the_blueprint(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """Checks the attributes here, so that all their mistakes are reported with the others."""
        errors: list[Any] = []
        for name, text in given.items() if "type" in info.data else ():
            try:
                parse_attribute(info.data["type"], name, text)
            except ValueError as error:
                details = {"loc": (name,), "input": text, "ctx": {"error": error}}
                errors.append({"type": "value_error", **details})
        if errors:
            raise ValidationError.from_exception_data("attributes", errors)
        return given

    @property
    def is_fixed(self) -> bool:
        return self.attach_to == "world"

    @property
    def mount(self) -> CarlaPose:
        """Returns the sensor's pose on the ego, or in the map if it is fixed in the world, in
        CARLA's axes."""
        return CarlaPose(self.x, self.y, self.z, self.roll, self.pitch, self.yaw)

    @property
    def pinhole(self) -> Pinhole:
        given = self.attributes
        return Pinhole.from_fov(given["image_size_x"], given["image_size_y"], given["fov"])

    @property
    def flaws(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(_FLAWS))

    @property
    def paces_itself(self) -> bool:
        """Says whether this camera has a `sensor_tick`, so that CARLA, and not carla_sync, decides
        on which ticks it gives an image."""
        return bool(self.attributes.get("sensor_tick", 0) > 0)


class PseudoType(str, Enum):
    TF = "sensor.pseudo.tf"
    ODOMETRY = "sensor.pseudo.odom"
    SPEEDOMETER = "sensor.pseudo.speedometer"
    OBJECTS = "sensor.pseudo.objects"
    MARKERS = "sensor.pseudo.markers"
    TRAFFIC_LIGHTS = "sensor.pseudo.traffic_lights"
    ACTOR_LIST = "sensor.pseudo.actor_list"
    MAP = "sensor.pseudo.opendrive_map"
    CONTROL = "actor.pseudo.control"


class PseudoSensor(Section):
    """Describes one of ros-bridge's pseudo-sensors, such as odometry or the list of objects, which
    is a topic with no CARLA sensor behind it. Its id names the topic."""

    id: Annotated[str, AfterValidator(_topic_name)]
    type: PseudoType
    # Either ego or world. A control may name a camera's id instead.
    attach_to: str = "ego"

    @property
    def is_on_camera(self) -> bool:
        return self.attach_to not in ("ego", "world")


# These are the pseudo-sensors of ros-bridge's objects.json, apart from one camera's control.
STOCK_PSEUDO_SENSORS = [
    PseudoSensor(id=name, type=kind, attach_to=parent)
    for parent, name, kind in (
        ("world", "traffic_lights", PseudoType.TRAFFIC_LIGHTS),
        ("world", "objects", PseudoType.OBJECTS),
        ("world", "actor_list", PseudoType.ACTOR_LIST),
        ("world", "markers", PseudoType.MARKERS),
        ("world", "map", PseudoType.MAP),
        ("ego", "tf", PseudoType.TF),
        ("ego", "objects", PseudoType.OBJECTS),
        ("ego", "odometry", PseudoType.ODOMETRY),
        ("ego", "speedometer", PseudoType.SPEEDOMETER),
        ("ego", "control", PseudoType.CONTROL),
    )
]


class SpawnPose(Section):
    x: MapMetres
    y: MapMetres
    z: MapMetres = 0.0
    yaw: Degrees = 0.0

    @property
    def pose(self) -> CarlaPose:
        return CarlaPose(self.x, self.y, self.z, yaw=self.yaw)


def _spawn_point(given: object) -> int | SpawnPose:
    """Parses a spawn point's index or pose. Left to pydantic, one mistake would give two errors."""
    if isinstance(given, dict | SpawnPose):
        return SpawnPose.model_validate(given)
    with suppress(ValueError):
        if (index := scalars.integer(given)) >= 0:
            return index
    raise ValueError(
        f"{shown(given)} is not a spawn point; give an index from 0, or a pose like "
        "{x: 10, y: 4, z: 0.5, yaw: 90}"
    )


def _route_place(given: object) -> object:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ValueError(
            f"{shown(given)} is not a position; write a route as [x, y] pairs, like "
            "[[120, 4], [160, 55]]"
        )
    return given


RoutePlace = Annotated[tuple[MapMetres, MapMetres], BeforeValidator(_route_place)]


class Scenario(Section):
    sparse_keys = (
        "ego",
        "spawn_point",
        "route",
        "target_speed",
        "top_speed",
        "take_over",
        "reload",
        "until_stopped",
    )

    id: str = ""
    ego: Annotated[str, AfterValidator(_ego_name)] = "ego_vehicle"
    map: str | None = None
    weather: Annotated[str | dict[str, float], BeforeValidator(parse_weather)] | None = None
    traffic_density: Annotated[Number, Field(ge=0, le=1)] = 0.3
    walkers: Annotated[Integer, Field(ge=0, le=1000)] = 10
    seed: Annotated[Integer, Field(ge=0, le=2**31 - 1)] = 0
    duration: Annotated[Number, Field(gt=0, le=86_400)] = 60.0
    # The run ignores `duration`, and a stop is its normal end.
    until_stopped: Boolean = False
    tick_hz: Annotated[Number, Field(ge=1, le=1000)] = 0.0
    timing: Literal["fixed", "variable", "follow"] = "fixed"
    warmup_ticks: Annotated[Integer, Field(ge=3, le=10_000)] = 0
    vehicle: str | None = None
    role_name: str = "hero"
    autopilot: Boolean = True
    spawn_point: Annotated[int | SpawnPose, BeforeValidator(_spawn_point)] | None = None
    route: Annotated[list[RoutePlace], Field(max_length=10_000)] = []
    target_speed: Annotated[Number, Field(gt=0, le=70)] | None = None
    # The speed in m/s that full throttle gives the built-in car.
    top_speed: Annotated[Number, Field(ge=1, le=70)] | None = None
    take_over: Boolean = False
    reload: Boolean = True
    timeout_s: Annotated[Number, Field(gt=0, le=3600)] = 20.0


class SyncSection(Section):
    reference: str = ""
    threshold_ms: Annotated[Number, Field(ge=0, le=60_000)] = 50.0


class RecordingSection(Section):
    keep: Literal["all", "frames"] = "all"
    compression: Literal["zstd", "none"] = "zstd"
    boxes: Literal["all", "3d", "none"] = "all"
    split_size_mb: Annotated[Number, Field(ge=0.01)] | None = None
    split_duration_s: Annotated[Number, Field(ge=0.1)] | None = None


class Rig(Section):
    sparse_keys = ("interface", "pseudo_sensors")

    interface: Literal["standard", "ros_bridge"] = "standard"
    scenario: Scenario = Scenario()
    sync: SyncSection = SyncSection()
    recording: RecordingSection = RecordingSection()
    labels: Annotated[str | dict[str, int], BeforeValidator(parse_labels)] = "cityscapes"
    sensors: Annotated[list[Sensor], Field(min_length=1, max_length=MAX_SENSORS)]
    pseudo_sensors: Annotated[list[PseudoSensor], Field(max_length=MAX_SENSORS)] = (
        STOCK_PSEUDO_SENSORS
    )

    def is_movable(self, sensor: Sensor) -> bool:
        """Says whether the rig has a control pseudo-sensor on this camera, which lets other nodes
        move the camera during a run."""
        return any(one.attach_to == sensor.id for one in self.pseudo_sensors if one.is_on_camera)

    def sensor(self, sensor_id: str) -> Sensor:
        return next(sensor for sensor in self.sensors if sensor.id == sensor_id)
