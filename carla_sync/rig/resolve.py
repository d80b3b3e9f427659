"""Fills in what a rig leaves out: each sensor's attributes and rate, the simulator's tick rate, and
the reference sensor for synchronisation."""

import logging
import math
from typing import Any

from carla_sync.files.config import Problem, shown, suggestion
from carla_sync.rig.attributes import ATTRIBUTES, CAMERA_LOOK, SensorType, parse_attribute
from carla_sync.rig.lens import rendered_view
from carla_sync.rig.model import STOCK_PSEUDO_SENSORS, PseudoSensor, PseudoType, Rig, Sensor
from carla_sync.rig.schedule import exact, rays_per_channel, run_ticks

log = logging.getLogger(__name__)

MIN_DEFAULT_TICK_HZ = 20.0
_LONGEST_MOUNT_M = 1000
_CAMERA_TOPICS = ("image", "camera_info", "boxes", "events")
# A sensor that is fixed in the world has its topics directly under /carla, beside these.
_WORLD_TOPICS = (
    "map", "markers", "traffic_lights", "status", "world_info", "actor_list", "control",
    "weather_control",
)  # fmt: skip


def resolve(rig: Rig, default_id: str) -> Rig:
    """Returns the rig with every default filled in. Raises `Problem` if its parts contradict each
    other."""
    _check_ids(rig.sensors)
    for index, sensor in enumerate(rig.sensors):
        _check_mount(sensor, index, rig.scenario.ego)
        _check_frame_id(sensor, index, rig)
    sensors = [_with_attributes(sensor, index) for index, sensor in enumerate(rig.sensors)]
    if rig.interface == "ros_bridge" and rig.scenario.tick_hz:
        sensors = [_turning_within(sensor, rig.scenario.tick_hz) for sensor in sensors]
    if any(s.id == rig.sync.reference and s.type.is_event for s in sensors):
        raise Problem(
            ("sync", "reference"),
            "an event sensor has no rate to synchronise to; choose a sensor with a rate",
        )
    reference = _reference(rig.sync.reference, [s for s in sensors if not s.type.is_event])
    tick_hz = rig.scenario.tick_hz or max(MIN_DEFAULT_TICK_HZ, *map(_needed_tick_hz, sensors))
    reference_hz = reference.rate_hz or tick_hz
    for index, sensor in enumerate(sensors):
        every_tick = not sensor.type.sees_scene or sensor.sweep == "tick"
        rate_hz = sensor.rate_hz or (tick_hz if every_tick else reference_hz)
        if sensor.type.is_event and rate_hz != tick_hz:
            raise Problem(
                ("sensors", index, "rate_hz"),
                "an event sensor has no rate, as every event is recorded; remove this key",
            )
        sensors[index] = sensor.model_copy(update={"rate_hz": rate_hz})
        _check_against_tick(sensors[index], index, tick_hz)
    scenario = {
        "id": rig.scenario.id or default_id,
        "tick_hz": tick_hz,
        "warmup_ticks": rig.scenario.warmup_ticks or max(10, math.ceil(tick_hz)),
    }
    resolved = rig.model_copy(
        update={
            "scenario": rig.scenario.model_copy(update=scenario),
            "sync": rig.sync.model_copy(update={"reference": reference.id}),
            "sensors": sensors,
            "pseudo_sensors": _pseudo_sensors(rig),
        }
    )
    _check_clocks(resolved)
    if run_ticks(resolved.scenario) * exact(reference_hz) < exact(tick_hz):
        raise Problem(
            ("scenario", "duration"),
            f"{rig.scenario.duration:g} s ends before the first message of {reference.id}; "
            f"make it at least {math.ceil(tick_hz / reference_hz) / tick_hz:g}",
        )
    return resolved


def _turning_within(sensor: Sensor, tick_hz: float) -> Sensor:
    """Lowers a LiDAR's `rotation_frequency` to at most one turn per tick. ros-bridge allows more,
    but extra turns only repeat the same rays. The LiDAR still gives a message on each tick, with
    the same number of points."""
    if sensor.attributes.get("rotation_frequency", 0) <= tick_hz:
        return sensor
    log.warning(
        "The rotation_frequency of %s is lowered to %g, which is one turn per tick.",
        sensor.id,
        tick_hz,
    )
    attributes = sensor.attributes | {"rotation_frequency": tick_hz}
    rate_hz = min(sensor.rate_hz, tick_hz)
    return sensor.model_copy(update={"attributes": attributes, "rate_hz": rate_hz})


def _pseudo_sensors(rig: Rig) -> list[PseudoSensor]:
    if rig.interface != "ros_bridge":
        if rig.pseudo_sensors != STOCK_PSEUDO_SENSORS:
            log.warning("Skipping pseudo_sensors, which only the ros_bridge interface has.")
        return STOCK_PSEUDO_SENSORS
    cameras = [sensor.id for sensor in rig.sensors if sensor.type.is_camera]
    for index, sensor in enumerate(rig.pseudo_sensors):
        parents = ["ego", "world"]
        if sensor.type is PseudoType.CONTROL:
            parents = ["ego", *cameras]
        elif sensor.type in (PseudoType.TF, PseudoType.ODOMETRY, PseudoType.SPEEDOMETER):
            parents = ["ego"]
        if sensor.attach_to not in parents:
            raise Problem(
                ("pseudo_sensors", index, "attach_to"),
                f"{sensor.id} cannot be on {shown(sensor.attach_to)}; use {' or '.join(parents)}",
            )
    return rig.pseudo_sensors


def _check_clocks(rig: Rig) -> None:
    warmup_ms = 1000 * rig.scenario.warmup_ticks / rig.scenario.tick_hz
    for index, sensor in enumerate(rig.sensors):
        if sensor.clock and -sensor.clock.offset_ms > warmup_ms:
            raise Problem(
                ("sensors", index, "clock", "offset_ms"),
                f"stamps would be negative after a {warmup_ms:g} ms warm-up; raise warmup_ticks",
            )


def _check_ids(sensors: list[Sensor]) -> None:
    cameras = [sensor.id for sensor in sensors if sensor.type.is_camera]
    optical_frames = {f"{camera}_optical" for camera in cameras}
    camera_topics = {f"{c}/{topic}" for c in cameras for topic in _CAMERA_TOPICS}
    for index, sensor in enumerate(sensors):
        place = ("sensors", index, "id")
        if any(other.id == sensor.id for other in sensors[:index]):
            raise Problem(place, f"duplicate id {sensor.id}; give each sensor its own")
        if sensor.id in optical_frames:
            raise Problem(place, f"{sensor.id} names a camera's optical frame; choose another id")
        if sensor.id in camera_topics:
            raise Problem(place, f"{sensor.id} names a camera's topic; choose another id")


def _check_mount(sensor: Sensor, index: int, ego: str) -> None:
    if not sensor.is_fixed:
        for axis in (axis for axis in "xyz" if abs(getattr(sensor, axis)) > _LONGEST_MOUNT_M):
            raise Problem(
                ("sensors", index, axis),
                f"a mount is at most {_LONGEST_MOUNT_M} m from the vehicle; for a position in "
                "the map, add attach_to: world",
            )
    elif not (sensor.type.sees_scene or sensor.type in (SensorType.GNSS, SensorType.DVS)):
        message = f"{sensor.type.value} measures a vehicle, so it cannot be fixed in the world"
        raise Problem(("sensors", index, "attach_to"), message)
    elif (name := sensor.id.partition("/")[0]) in (ego, *_WORLD_TOPICS):
        message = f"/carla/{name} is already in use; give this fixed sensor another id"
        raise Problem(("sensors", index, "id"), message)


def _check_frame_id(sensor: Sensor, index: int, rig: Rig) -> None:
    """Raises if a sensor's `frame_id` is already that of the world, the ego or another sensor.
    Sensors can share a frame only if it has the same position and axes for each of them."""
    if not (name := sensor.frame_id):
        return
    place, ego = ("sensors", index, "frame_id"), rig.scenario.ego
    if name in ("map", ego):
        raise Problem(place, f"{name} is the frame of the world or the ego; choose another name")
    for other in (other for other in rig.sensors if other is not sensor):
        usual = other.id if other.is_fixed else f"{ego}/{other.id}"
        is_shared = name == other.frame_id
        is_alike = (other.attach_to, other.mount) == (sensor.attach_to, sensor.mount)
        is_alike &= other.type.is_camera == sensor.type.is_camera
        if (is_shared and not is_alike) or name in (usual, f"{usual}_optical"):
            raise Problem(place, f"{name} is also a frame of {other.id}; give each its own")


def _reference(name: str, sensors: list[Sensor]) -> Sensor:
    if not sensors:
        raise Problem(
            ("sensors",),
            "event sensors have no rate to synchronise to; add a sensor such as an IMU",
        )
    if not name:
        return min(
            sensors,
            key=lambda s: (
                not s.type.sees_scene,
                s.is_fixed,
                s.type is not SensorType.LIDAR,
                not s.type.is_lidar,
            ),
        )
    for sensor in sensors:
        if sensor.id == name:
            return sensor
    hint = suggestion(name, (sensor.id for sensor in sensors))
    raise Problem(("sync", "reference"), f"no sensor has the id {shown(name)}; {hint}")


def _with_attributes(sensor: Sensor, index: int) -> Sensor:
    table = ATTRIBUTES[sensor.type]
    attributes: dict[str, Any] = {n: a.default for n, a in table.items() if a.default is not None}
    for name, text in sensor.attributes.items():
        attributes[name] = parse_attribute(sensor.type, name, text)
    if sensor.sweep and not sensor.type.is_lidar:
        raise Problem(("sensors", index, "sweep"), "only a LiDAR has a sweep; remove this key")
    for key in ("range_noise_k", "angle_noise_deg", "beam_errors", "point_labels"):
        if getattr(sensor, key) and sensor.type is not SensorType.LIDAR:
            message = f"only {SensorType.LIDAR.value} has this key; remove it"
            raise Problem(("sensors", index, key), message)
    explicit = _with_sensor_tick(sensor.model_copy(update={"attributes": attributes}), index)
    if sensor.always_set is None and table.keys() >= CAMERA_LOOK:
        given = sorted(CAMERA_LOOK & sensor.attributes.keys())
        explicit = explicit.model_copy(update={"always_set": given})
    if sensor.distortion:
        _check_distortion(explicit, index)
    return _with_sweep(explicit, sensor, index) if sensor.type.is_lidar else explicit


def _check_distortion(sensor: Sensor, index: int) -> None:
    place = ("sensors", index, "distortion")
    if not sensor.type.is_camera:
        raise Problem(place, "only a camera has distortion; remove it")
    if sensor.type.is_event:
        raise Problem(place, "a DVS camera's events cannot be distorted; remove it")
    try:
        rendered_view(sensor)
    except ValueError as error:
        raise Problem(place, str(error)) from None


def _with_sensor_tick(sensor: Sensor, index: int) -> Sensor:
    """Turns a sensor's `sensor_tick` into its `rate_hz`. Only cameras still pass `sensor_tick` to
    CARLA, since it would cut a LiDAR's sweeps short and scale IMU and radar data wrongly. For the
    other sensors we drop messages ourselves."""
    period_s = sensor.attributes.get("sensor_tick")
    if not period_s or sensor.type.is_event:
        return sensor
    place = ("sensors", index, "attributes", "sensor_tick")
    if period_s < 0.001:
        raise Problem(place, "no sensor can report over 1000 times a second; use 0 for every tick")
    if sensor.rate_hz and not math.isclose(sensor.rate_hz * period_s, 1, rel_tol=0.01):
        raise Problem(place, f"{period_s:g} s contradicts rate_hz {sensor.rate_hz:g}; keep one")
    rate_hz = 1 / period_s
    if math.isclose(rate_hz, round(rate_hz), rel_tol=0.005):  # 0.0333 is meant as 30 Hz
        rate_hz = float(round(rate_hz))
    attributes = sensor.attributes | ({} if sensor.type.is_camera else {"sensor_tick": 0.0})
    return sensor.model_copy(
        update={"rate_hz": sensor.rate_hz or rate_hz, "attributes": attributes}
    )


def _with_sweep(lidar: Sensor, written: Sensor, index: int) -> Sensor:
    attributes = dict(lidar.attributes)
    if attributes["lower_fov"] > attributes["upper_fov"]:
        message = f"lower_fov lies above upper_fov ({attributes['upper_fov']:g}); swap them"
        raise Problem(("sensors", index, "attributes", "lower_fov"), message)
    if lidar.sweep == "tick":
        return lidar
    if written.rate_hz and "rotation_frequency" not in written.attributes:
        attributes["rotation_frequency"] = written.rate_hz
    turns_hz = attributes["rotation_frequency"]
    rate_hz = written.rate_hz or min(lidar.rate_hz or turns_hz, turns_hz)
    if (exact(turns_hz) / exact(rate_hz)).denominator != 1:
        key = ("rate_hz",) if written.rate_hz else ("attributes", "sensor_tick")
        raise Problem(
            ("sensors", index, *key),
            f"a LiDAR with rotation_frequency {turns_hz:g} cannot deliver full turns at "
            f"{rate_hz:g} Hz; use {turns_hz:g}, or that divided by a whole number",
        )
    sweep = lidar.sweep or "compensated"
    return lidar.model_copy(update={"rate_hz": rate_hz, "sweep": sweep, "attributes": attributes})


def _needed_tick_hz(sensor: Sensor) -> float:
    return float(max(sensor.rate_hz, sensor.attributes.get("rotation_frequency", 0)))


def _check_against_tick(sensor: Sensor, index: int, tick_hz: float) -> None:
    needed_hz = _needed_tick_hz(sensor)
    if exact(needed_hz) > exact(tick_hz):
        raise Problem(
            ("scenario", "tick_hz"),
            f"{sensor.id} runs at {needed_hz:g} Hz, and no sensor can be faster than the tick; "
            f"raise tick_hz from {tick_hz:g} to at least {needed_hz:g}",
        )
    if sensor.type.is_lidar and not rays_per_channel(sensor.attributes, 1 / exact(tick_hz)):
        least = math.ceil(sensor.attributes["channels"] * tick_hz)
        raise Problem(
            ("sensors", index, "attributes", "points_per_second"),
            "points_per_second gives less than one ray per channel in a tick; raise it to at least "
            f"{least}",
        )
