"""Reads other tools' sensor lists as rigs: ros-bridge's objects.json, CARLA's stack.json and the
leaderboard's."""

import logging
from typing import Any

from carla_sync.files.config import Place, Problem
from carla_sync.geometry.handedness import CarlaPose, carla_pose_from_ros
from carla_sync.rig import scalars
from carla_sync.rig.attributes import ATTRIBUTES, SensorType
from carla_sync.rig.model import PseudoType, SpawnPose

log = logging.getLogger(__name__)

_RECORDED = [kind.value for kind in SensorType]
_PSEUDO = [kind.value for kind in PseudoType]
_NOT_ATTRIBUTES = (
    "type", "id", "frame_id", "spawn_point", "attributes", "attached_objects", "role_name",
    "ros_name", "ros_frame_id", "ros_publish_tf",
)  # fmt: skip
# What the leaderboard sets, whatever an agent asks for.
_IMPOSED: dict[str, dict[str, float]] = {
    SensorType.LIDAR.value: {
        "channels": 64,
        "range": 85,
        "points_per_second": 600000,
        "rotation_frequency": 10,
        "upper_fov": 10,
        "lower_fov": -30,
    },
    SensorType.RADAR.value: {"points_per_second": 1500, "range": 100},
    SensorType.GNSS.value: {f"noise_{axis}_stddev": 5e-6 for axis in ("lat", "lon", "alt")},
    SensorType.IMU.value: {f"noise_gyro_stddev_{axis}": 0.001 for axis in "xyz"}
    | {"noise_accel_stddev_x": 0.001, "noise_accel_stddev_y": 0.001, "noise_accel_stddev_z": 0.015},
}
_LEADERBOARD_NAMES = {"width": "image_size_x", "height": "image_size_y"}


def from_ros_bridge(objects: Any, *, with_pseudo: bool = False) -> dict[str, Any]:
    """Reads the ego vehicle's sensors, and those at the top level, which are fixed in the world.
    Poses in this format are right-handed. `with_pseudo` keeps the pseudo-sensors, and names the
    topics after the vehicle's id, as the ros_bridge interface needs."""
    entries = _entries(objects, ("objects",))
    fixed = [
        _fixed_sensor(entry, ("objects", index))
        for index, entry in enumerate(entries)
        if entry.get("type") in _RECORDED
    ]
    vehicles = [entry for entry in entries if entry.get("sensors")]
    if not (vehicles or fixed):
        raise Problem(("objects",), "no vehicle has sensors; add a sensors list to one")
    vehicles = vehicles or [e for e in entries if str(e.get("type")).startswith("vehicle.")] or [{}]
    ego = next((v for v in vehicles if v.get("id") in ("ego_vehicle", "hero")), vehicles[0])
    known = _RECORDED + _PSEUDO if with_pseudo else _RECORDED
    _warn_skipped([e for e in entries if e is not ego and e.get("type") not in known])
    place = ("objects", entries.index(ego) if ego else 0)
    rig = _vehicle_rig(ego, place, fixed, known)
    if with_pseudo:
        rig["scenario"]["ego"] = ego.get("id")
        rig["pseudo_sensors"] = _pseudo_sensors(entries, ego.get("sensors") or [], place)
        # Frames need a sensor with a rate, which a file of only pseudo-sensors lacks.
        if all(SensorType(sensor["type"]).is_event for sensor in rig["sensors"]):
            rig["sensors"].append({"id": "gnss", "type": SensorType.GNSS.value})
    return rig


def _pseudo_sensors(
    in_world: list[dict[str, Any]], on_ego: list[dict[str, Any]], place: Place
) -> list[dict[str, Any]]:
    found = [
        _identity(entry) | {"attach_to": parent}
        for parent, entries in (("world", in_world), ("ego", on_ego))
        for entry in entries
        if entry.get("type") in _PSEUDO
    ]
    for sensor in (entry for entry in (*in_world, *on_ego) if entry.get("type") in _RECORDED):
        for entry in _entries(sensor.get("attached_objects") or [], place):
            if entry.get("type") == PseudoType.CONTROL and SensorType(sensor["type"]).is_camera:
                found.append(_identity(entry) | {"attach_to": sensor.get("id")})
            else:
                _warn_skipped([entry])
    return found


def from_carla_stack(vehicle: dict[str, Any]) -> dict[str, Any]:
    """Reads the file of CARLA's own ROS 2 example. It is like one vehicle of ros-bridge's."""
    return _vehicle_rig(vehicle, (), [], _RECORDED)


def _vehicle_rig(
    ego: dict[str, Any], place: Place, fixed: list[dict[str, Any]], known: list[str]
) -> dict[str, Any]:
    listed = _recorded(
        ego.get("sensors") or [], (*place, "sensors"), known, may_be_empty=bool(fixed)
    )
    sensors = [_sensor(entry, (*place, "sensors", index)) for index, entry in listed]
    scenario = {"vehicle": ego.get("type"), "role_name": ego.get("id")}
    if spawn_point := ego.get("spawn_point"):
        start = _right_handed_pose(spawn_point, (*place, "spawn_point"))
        # ros-bridge, too, chooses a place itself where one is incomplete.
        if {"x", "y"} <= spawn_point.keys():
            scenario["spawn_point"] = {
                name: getattr(start, name) for name in SpawnPose.model_fields
            }
    return {"scenario": scenario, "sensors": [*sensors, *fixed]}


def _sensor(entry: dict[str, Any], place: Place) -> dict[str, Any]:
    """Converts one sensor's entry to a rig's keys. CARLA's file keeps the attributes under a key of
    their own, and some forks of ros-bridge let a sensor name its frame."""
    mount = _right_handed_pose(entry.get("spawn_point") or {}, (*place, "spawn_point"))
    if not isinstance(nested := entry.get("attributes") or {}, dict):
        raise Problem((*place, "attributes"), "expected keys with values")
    given = entry | nested
    attributes = {name: text for name, text in given.items() if name not in _NOT_ATTRIBUTES}
    frame_id = given.get("frame_id") or given.get("ros_frame_id") or None
    return _identity(entry) | mount._asdict() | {"frame_id": frame_id, "attributes": attributes}


def _fixed_sensor(entry: dict[str, Any], place: Place) -> dict[str, Any]:
    sensor = _sensor(entry, place) | {"attach_to": "world"}
    if not {"x", "y", "z"} <= set(entry.get("spawn_point") or ()):
        raise Problem(place, "a sensor at the top level needs a spawn_point with x, y and z")
    return sensor


def from_leaderboard(listed: Any) -> dict[str, Any]:
    """Reads what a leaderboard agent's `sensors()` returns. Mounts in this format are in CARLA's
    axes, and the leaderboard ticks at 20 Hz."""
    sensors = []
    for _, entry in _recorded(listed, ()):
        sensor = _identity(entry) | {name: entry.get(name, 0) for name in CarlaPose._fields}
        given = {_LEADERBOARD_NAMES.get(k, k): v for k, v in entry.items() if k not in sensor}
        imposed = _IMPOSED.get(entry["type"], {})
        known = ATTRIBUTES[SensorType(entry["type"])]
        attributes = {name: text for name, text in given.items() if name in known} | imposed
        ignored = [name for name, text in given.items() if attributes.get(name) != text]
        if ignored:
            names = ", ".join(ignored)
            log.warning("Ignoring %s of %s, as the leaderboard does.", names, entry.get("id"))
        sensors.append(sensor | {"attributes": attributes})
    return {"scenario": {"tick_hz": 20}, "sensors": sensors}


def _identity(entry: dict[str, Any]) -> dict[str, Any]:
    return {"id": entry.get("id"), "type": entry["type"]}


def _entries(listed: Any, place: Place) -> list[dict[str, Any]]:
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise Problem(place, "expected a list of entries, each with a type and an id")
    return listed


def _recorded(
    listed: Any, place: Place, known: list[str] = _RECORDED, *, may_be_empty: bool = False
) -> list[tuple[int, dict[str, Any]]]:
    entries = _entries(listed, place)
    _warn_skipped([entry for entry in entries if entry.get("type") not in known])
    if not (may_be_empty or any(entry.get("type") in known for entry in entries)):
        raise Problem(
            place, f"none of these sensors can be recorded; add one of {', '.join(_RECORDED)}"
        )
    return [(index, entry) for index, entry in enumerate(entries) if entry.get("type") in _RECORDED]


def _warn_skipped(entries: list[dict[str, Any]]) -> None:
    if entries:
        names = ", ".join(f"{entry.get('id')} ({entry.get('type')})" for entry in entries)
        log.warning("Skipping what carla_sync does not record: %s.", names)


def _right_handed_pose(spawn_point: Any, place: Place) -> CarlaPose:
    if not isinstance(spawn_point, dict) or not spawn_point.keys() <= set(CarlaPose._fields):
        raise Problem(place, f"it takes only the keys {', '.join(CarlaPose._fields)}")
    try:
        numbers = [scalars.number(spawn_point.get(name, 0)) for name in CarlaPose._fields]
    except ValueError as error:
        raise Problem(place, str(error)) from None
    return carla_pose_from_ros(*numbers)
