"""What a run will produce: its topics, its matching, and the start of its sidecar."""

from typing import Any

from carla_sync.messages import cdr, topics
from carla_sync.recording.plan import MAX_LAG_NS, RunPlan, StoragePlan, SyncPlan, Topic
from carla_sync.rig.attributes import TABLES, SensorType
from carla_sync.rig.labels import LabelTable, tag_names
from carla_sync.rig.model import Rig, Sensor
from carla_sync.rig.schedule import planned_messages
from carla_sync.rig.sizes import SMALL_MESSAGE_BYTES, message_bytes
from carla_sync.simulation.protocol import WorldInfo
from carla_sync.simulation.requests import has_objects, occlusion_camera
from carla_sync.simulation.requests import sensor_requests as sensor_requests
from carla_sync.sync.synchroniser import Limits

_TYPES = {SensorType.IMU: cdr.IMU, SensorType.GNSS: cdr.NAV_SAT_FIX}
_BOXES_BYTES = 50_000


def data_topic(sensor: Sensor) -> str:
    return topics.image(sensor.id) if sensor.type.is_camera else topics.sensor(sensor.id)


def plan_run(rig: Rig, world: WorldInfo, labels: LabelTable) -> RunPlan:
    reference = rig.sensor(rig.sync.reference)
    split_mb, split_s = rig.recording.split_size_mb, rig.recording.split_duration_s
    return RunPlan(
        topics=plan_topics(rig),
        sync=SyncPlan(
            reference=data_topic(reference),
            others=[data_topic(sensor) for sensor in rig.sensors if sensor is not reference],
            optional=[data_topic(sensor) for sensor in rig.sensors if sensor.optional],
            threshold_ns=round(rig.sync.threshold_ms * 1e6),
            limits=Limits(queue_size=16, max_wait_ns=5_000_000_000, max_lag_ns=MAX_LAG_NS),
        ),
        storage=StoragePlan(
            keep=rig.recording.keep,
            compression=rig.recording.compression,
            split_bytes=round(split_mb * 1e6) if split_mb else None,
            split_ns=round(split_s * 1e9) if split_s else None,
        ),
        about={
            "scenario_id": rig.scenario.id,
            "seed": rig.scenario.seed,
            "simulator": world.simulator,
            **world.about,
            "sensors": {sensor.id: _describe(sensor, world) for sensor in rig.sensors},
            "rig": rig.model_dump(mode="json"),
            "labels": {str(class_id): name for class_id, name in labels.names.items()},
            "label_table": [
                {"tag": tag, "name": name, "class_id": labels.class_by_tag[tag]}
                for tag, name in enumerate(tag_names(world.release))
            ],
        },
    )


def plan_topics(rig: Rig) -> list[Topic]:
    def topic(name: str, type_name: str, rate_hz: float, size: int = SMALL_MESSAGE_BYTES) -> Topic:
        planned = planned_messages(rig.scenario, rate_hz)
        return Topic(
            name=name, type=type_name, rate_hz=rate_hz, planned=planned, message_bytes=size
        )

    tick_hz = rig.scenario.tick_hz
    planned = [
        Topic(name=topics.TF_STATIC, type=cdr.TF, planned=1, latched=True),
        topic(topics.TF, cdr.TF, tick_hz),
        topic(topics.ODOMETRY, cdr.ODOMETRY, tick_hz),
        topic(topics.VEHICLE_STATUS, cdr.DIAGNOSTICS, tick_hz),
    ]
    for sensor in rig.sensors:
        type_name = cdr.IMAGE if sensor.type.is_camera else _TYPES.get(sensor.type, cdr.POINT_CLOUD)
        planned.append(
            topic(data_topic(sensor), type_name, sensor.rate_hz, message_bytes(rig, sensor))
        )
        planned[-1].may_be_colour = sensor.type is SensorType.RGB
        if sensor.type.is_camera:
            planned.append(topic(topics.camera_info(sensor.id), cdr.CAMERA_INFO, sensor.rate_hz))
        if occlusion_camera(rig, sensor):
            planned.append(
                topic(topics.boxes(sensor.id), cdr.BOXES_2D, sensor.rate_hz, _BOXES_BYTES)
            )
    if has_objects(rig):
        rate_hz = max(sensor.rate_hz for sensor in rig.sensors if not sensor.type.is_motion)
        planned.append(topic(topics.OBJECTS, cdr.BOXES_3D, rate_hz, _BOXES_BYTES))
    return planned


def _describe(sensor: Sensor, world: WorldInfo) -> dict[str, Any]:
    table, reported = TABLES[sensor.type], world.attributes[sensor.id]
    ours = {name: value for name, value in sensor.attributes.items() if table[name].ours}
    frame_id = topics.optical_frame if sensor.type.is_camera else topics.sensor_frame
    return {
        "type": sensor.type.value,
        "topic": data_topic(sensor),
        "frame_id": frame_id(sensor.id),
        "mount": sensor.mount._asdict(),
        "rate_hz": sensor.rate_hz,
        "attributes": {n: reported[n] for n in sensor.attributes if n in reported} | ours,
        "applied_by_carla_sync": list(ours),
        "other_attributes": {n: v for n, v in reported.items() if n not in sensor.attributes},
    }
