"""Predicts what a rig will record, without running a simulator."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from pydantic import field_serializer

from carla_sync.errors import Note
from carla_sync.results import Result
from carla_sync.rig.attributes import ATTRIBUTES, AttributeValue, SensorType
from carla_sync.rig.coverage import Coverage, coverage
from carla_sync.rig.model import Rig, Scenario, Sensor, SyncSection
from carla_sync.rig.schedule import exact, planned_messages, reports_between
from carla_sync.simulation.planning import sensor_requests
from carla_sync.simulation.sensors import sensor_models
from carla_sync.simulation.sensors.base import Prediction, SensorModel
from carla_sync.simulation.sensors.lidar import SKIPPED_DIRECTIONS

_INCOMPLETE_FRAMES = "incomplete_frames"
# These warnings are about rates that spoil a recording, so a run logs them before it starts.
RATE_WARNINGS = (SKIPPED_DIRECTIONS, _INCOMPLETE_FRAMES)


class SensorAudit(Prediction):
    """Holds the rate, size and attributes that one sensor will record with."""

    type: SensorType
    attach_to: str
    mount: dict[str, float]
    rate_hz: float
    ticks_per_message: float
    messages: int
    max_gap_ms: float | None
    disk_mb_per_minute: float
    attributes: dict[str, AttributeValue]
    flaws: dict[str, Any]
    # For each attribute whose default differs between CARLA releases, the default of each release.
    carla_defaults_that_differ: dict[str, dict[str, AttributeValue]]


class RigAudit(Result):
    """Holds the predictions for a whole rig, as `carla-sync check` shows them."""

    scenario: Scenario
    sync: SyncSection
    sensors: dict[str, SensorAudit]
    disk_mb_per_minute: float
    # What CARLA's GPU draws in a simulated second, and how many of those images are recorded.
    renders_per_s: float
    images_per_s: float
    coverage: dict[str, Coverage]
    warnings: list[Note]

    @field_serializer("warnings")
    def _sentences(self, warnings: list[Note]) -> list[str]:
        return list(map(str, warnings))


def audit(rig: Rig) -> RigAudit:
    """Predicts each sensor's rate and size, the rig's coverage, and any problems."""
    rig = _for_its_duration(rig)
    sensors = {model.sensor.id: _audit_sensor(model) for model in sensor_models(rig)}
    return RigAudit(
        scenario=rig.scenario,
        sync=rig.sync,
        sensors=sensors,
        disk_mb_per_minute=round(sum(sensor.disk_mb_per_minute for sensor in sensors.values()), 1),
        renders_per_s=_renders_per_s(rig),
        images_per_s=sum(sensor.rate_hz for sensor in rig.sensors if sensor.type.is_camera),
        coverage=coverage(rig),
        warnings=list(rig_warnings(rig)),
    )


def _for_its_duration(rig: Rig) -> Rig:
    """Returns the rig with `until_stopped` off, so that an endless run has a length to count
    over."""
    scenario = rig.scenario.model_copy(update={"until_stopped": False})
    return rig.model_copy(update={"scenario": scenario})


def rig_warnings(rig: Rig) -> Iterator[Note]:
    """Yields a warning for each setting that would spoil the recording."""
    rig = _for_its_duration(rig)
    for model in sensor_models(rig):
        sensor, gap_ms = model.sensor, _max_gap_ms(rig, model.sensor)
        is_needed = not (sensor.optional or sensor.type.is_event)
        if is_needed and (gap_ms is None or gap_ms > rig.sync.threshold_ms):
            is_skewed = sensor.clock != rig.sensor(rig.sync.reference).clock
            cause = "reports too rarely" + (", for the clocks' offset," if is_skewed else "")
            yield Note(
                _INCOMPLETE_FRAMES,
                f"{sensor.id} {cause} to be within {rig.sync.threshold_ms:g} ms of every frame of "
                f"{rig.sync.reference}, so some synchronised frames will be incomplete; raise its "
                "rate_hz, or give it `optional: true`.",
            )
        yield from model.warnings()


def _renders_per_s(rig: Rig) -> float:
    """Counts the images that CARLA draws in a simulated second. Every camera, including the hidden
    depth cameras, renders on each tick unless it has a `sensor_tick`."""
    timers_s = [r.attributes["sensor_tick"] for r in sensor_requests(rig) if r.type.is_camera]
    return round(sum(1 / timer_s if timer_s else rig.scenario.tick_hz for timer_s in timers_s), 1)


def _audit_sensor(model: SensorModel) -> SensorAudit:
    sensor, rig, topic = model.sensor, model.rig, model.planned_topics()[0]
    return SensorAudit(
        type=sensor.type,
        attach_to=sensor.attach_to,
        mount=sensor.mount._asdict(),
        rate_hz=sensor.rate_hz,
        ticks_per_message=float(exact(rig.scenario.tick_hz) / model.rate_hz),
        messages=topic.planned,
        max_gap_ms=_max_gap_ms(rig, sensor),
        disk_mb_per_minute=round(topic.message_bytes * topic.rate_hz * 60 / 1e6, 1),
        attributes=sensor.attributes,
        flaws=sensor.flaws,
        carla_defaults_that_differ={
            name: ({} if attribute.default is None else {"0.9.15": attribute.default})
            | dict(attribute.differs)
            for name, attribute in ATTRIBUTES[sensor.type].items()
            if attribute.differs
        },
        **model.predicted().document(),
    )


def _max_gap_ms(rig: Rig, sensor: Sensor) -> float | None:
    """Returns the largest timestamp difference between a message of the reference sensor and this
    sensor's nearest one, over the first 600. Returns None if the sensor never reports."""
    tick_hz, rate_hz = exact(rig.scenario.tick_hz), exact(sensor.rate_hz)
    reference = rig.sensor(rig.sync.reference)
    reference_hz = exact(reference.rate_hz)
    own_ms, reference_ms = (exact(s.clock.offset_ms if s.clock else 0) for s in (sensor, reference))
    count = planned_messages(rig.scenario, sensor.rate_hz)
    if not count:
        return None
    worst = Fraction(0)
    for frame in range(1, min(planned_messages(rig.scenario, float(reference_hz)), 600) + 1):
        tick = math.ceil(frame * tick_hz / reference_hz) + (reference_ms - own_ms) * tick_hz / 1000
        so_far = reports_between(rate_hz, exact(0), math.floor(tick) / tick_hz)
        around = (
            math.ceil(min(max(n, 1), count) * tick_hz / rate_hz) for n in (so_far, so_far + 1)
        )
        worst = max(worst, min(abs(other - tick) for other in around))
    return round(float(1000 * worst / tick_hz), 6)
