"""Other tools' sensor lists, read as rigs: ros-bridge's objects.json and the leaderboard's."""

import logging
from typing import Any

from carla_sync.files.config import Place, Problem
from carla_sync.geometry.handedness import CarlaPose, carla_pose_from_ros
from carla_sync.rig import scalars
from carla_sync.rig.attributes import ATTRIBUTES, SensorType
from carla_sync.rig.model import SpawnPose

log = logging.getLogger(__name__)

_RECORDED = [kind.value for kind in SensorType]
_NOT_ATTRIBUTES = ("type", "id", "spawn_point", "attached_objects", "role_name", "ros_name")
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


def from_ros_bridge(objects: Any) -> dict[str, Any]:
    """The ego vehicle's sensors. Mounts in this format are right-handed."""
    entries = _entries(objects, ("objects",))
    vehicles = [entry for entry in entries if entry.get("sensors")]
    if not vehicles:
        raise Problem(("objects",), "no vehicle has sensors; add a sensors list to one")
    ego = next((v for v in vehicles if v.get("id") in ("ego_vehicle", "hero")), vehicles[0])
    place = ("objects", entries.index(ego), "sensors")
    _warn_skipped([entry for entry in entries if entry is not ego])
    sensors = []
    for index, entry in _recorded(ego["sensors"], place):
        mount = _right_handed_pose(entry.get("spawn_point") or {}, (*place, index, "spawn_point"))
        attributes = {name: text for name, text in entry.items() if name not in _NOT_ATTRIBUTES}
        sensors.append(_identity(entry) | mount._asdict() | {"attributes": attributes})
    scenario = {"vehicle": ego.get("type"), "role_name": ego.get("id")}
    if spawn_point := ego.get("spawn_point"):
        start = _right_handed_pose(spawn_point, (*place[:2], "spawn_point"))
        # ros-bridge, too, chooses a place itself where one is incomplete.
        if {"x", "y"} <= spawn_point.keys():
            scenario["spawn_point"] = {
                name: getattr(start, name) for name in SpawnPose.model_fields
            }
    return {"scenario": scenario, "sensors": sensors}


def from_leaderboard(listed: Any) -> dict[str, Any]:
    """An agent's `sensors()`. Mounts in this format are CARLA's, and it ticks at 20 Hz."""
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


def _recorded(listed: Any, place: Place) -> list[tuple[int, dict[str, Any]]]:
    entries = _entries(listed, place)
    _warn_skipped([entry for entry in entries if entry.get("type") not in _RECORDED])
    if not any(entry.get("type") in _RECORDED for entry in entries):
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
