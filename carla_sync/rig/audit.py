"""What a rig will really do, worked out with no simulator."""

import math
from collections.abc import Iterator
from typing import Any

from carla_sync.rig.attributes import TABLES, SensorType
from carla_sync.rig.coverage import coverage
from carla_sync.rig.model import Rig, Sensor
from carla_sync.rig.schedule import planned_messages, rays_per_channel, reports_between
from carla_sync.rig.sizes import message_bytes
from carla_sync.rig.values import exact

_LENS_DISTORTION = ("lens_circle_multiplier", "lens_k", "lens_kcube")
_SHORT_RANGE_M = 15


def audit(rig: Rig) -> dict[str, Any]:
    sensors = {sensor.id: _audit_sensor(rig, sensor) for sensor in rig.sensors}
    return {
        "scenario": rig.scenario.model_dump(mode="json"),
        "sync": rig.sync.model_dump(mode="json"),
        "sensors": sensors,
        "disk_mb_per_minute": round(sum(s["disk_mb_per_minute"] for s in sensors.values()), 1),
        "coverage": coverage(rig),
        "warnings": [text for sensor in rig.sensors for text in _warnings(rig, sensor)],
    }


def _audit_sensor(rig: Rig, sensor: Sensor) -> dict[str, Any]:
    given, tick_hz = sensor.attributes, rig.scenario.tick_hz
    entry = {
        "type": sensor.type.value,
        "mount": sensor.mount._asdict(),
        "rate_hz": sensor.rate_hz,
        "ticks_per_message": float(exact(tick_hz) / exact(sensor.rate_hz)),
        "messages": planned_messages(rig.scenario, sensor.rate_hz),
        "max_gap_ms": _max_gap_ms(rig, sensor),
        "disk_mb_per_minute": round(message_bytes(rig, sensor) * sensor.rate_hz * 60 / 1e6, 1),
        "attributes": given,
        "carla_defaults_that_differ": {
            name: ({} if attribute.default is None else {"0.9.15": attribute.default})
            | dict(attribute.differs)
            for name, attribute in TABLES[sensor.type].items()
            if attribute.differs
        },
    }
    if sensor.type.is_camera:
        entry["focal_length_px"] = round(sensor.pinhole.fx, 2)
    if sensor.type.is_lidar or sensor.type is SensorType.RADAR:
        entry["rays_per_tick"] = round(given["points_per_second"] / tick_hz)
    if sensor.type.is_lidar:
        turns_hz = given["rotation_frequency"]
        entry |= {
            "sweep": sensor.sweep,
            "range_noise_k": sensor.range_noise_k,
            "rays_cast_per_tick": given["channels"] * rays_per_channel(given, 1 / exact(tick_hz)),
            "rays_per_turn": round(given["points_per_second"] / turns_hz),
            "degrees_per_tick": round(given["horizontal_fov"] * turns_hz / tick_hz, 6),
        }
    return entry


def _max_gap_ms(rig: Rig, sensor: Sensor) -> float | None:
    """The furthest that this sensor's nearest message is from a frame, over the first frames."""
    tick_hz, rate_hz = exact(rig.scenario.tick_hz), exact(sensor.rate_hz)
    reference_hz = exact(rig.sensor(rig.sync.reference).rate_hz)
    count = planned_messages(rig.scenario, sensor.rate_hz)
    if not count:
        return None
    worst = 0
    for frame in range(1, min(planned_messages(rig.scenario, float(reference_hz)), 600) + 1):
        tick = math.ceil(frame * tick_hz / reference_hz)
        so_far = reports_between(rate_hz, exact(0), tick / tick_hz)
        around = (math.ceil(n * tick_hz / rate_hz) for n in (so_far, so_far + 1) if 1 <= n <= count)
        worst = max(worst, min(abs(other - tick) for other in around))
    return round(float(1000 * worst / tick_hz), 6)


def rate_warnings(rig: Rig, sensor: Sensor) -> Iterator[str]:
    """Rates that spoil a recording, which a run repeats before it starts."""
    turns_hz = sensor.attributes.get("rotation_frequency", 0)
    if sensor.sweep == "tick" and max(sensor.rate_hz, turns_hz) < rig.scenario.tick_hz:
        yield (
            f"{sensor.id} has sweep: tick and skips ticks, so it may never record some directions; "
            "remove its rate_hz and sensor_tick, or use sweep: compensated."
        )
    gap_ms = _max_gap_ms(rig, sensor)
    if not sensor.optional and (gap_ms is None or gap_ms > rig.sync.threshold_ms):
        yield (
            f"{sensor.id} reports too rarely to be within {rig.sync.threshold_ms:g} ms of every "
            "frame, so some will be incomplete; raise its rate_hz or mark it optional."
        )


def _warnings(rig: Rig, sensor: Sensor) -> Iterator[str]:
    given, table = sensor.attributes, TABLES[sensor.type]
    yield from rate_warnings(rig, sensor)
    if sensor.type.is_lidar and given["range"] < _SHORT_RANGE_M:
        yield f"{sensor.id} sees only {given['range']:g} m; set range unless that is meant."
    if sensor.sweep == "tick" and given["rotation_frequency"] < rig.scenario.tick_hz:
        yield f"{sensor.id} has sweep: tick, so each message holds only part of a turn."
    if sensor.type.is_camera and any(given[n] != table[n].default for n in _LENS_DISTORTION):
        yield f"{sensor.id} has lens distortion, which camera_info and boxes cannot describe."
