"""What a run asks of a simulator and will produce: its sensors, its topics, its matching, and the
start of its sidecar."""

from carla_sync.messages import cdr, topics
from carla_sync.recording.plan import MAX_LAG_NS, PlannedTopic, RunPlan, StoragePlan, SyncPlan
from carla_sync.recording.sidecar import LabelRow, RecordedSensor, RunSetup
from carla_sync.rig.attributes import ATTRIBUTES
from carla_sync.rig.labels import label_table, tag_names
from carla_sync.rig.model import Rig, Sensor
from carla_sync.simulation.protocol import SensorRequest, WorldInfo
from carla_sync.simulation.sensors import SENSOR_MODELS, sensor_models
from carla_sync.simulation.sensors.base import BOXES_BYTES, SensorModel, ego_box_of, planned_topic
from carla_sync.simulation.sensors.clock import skewed_clock, widest_disagreement_ns
from carla_sync.sync.synchroniser import Limits


def data_topic(sensor: Sensor, ego: str = topics.EGO_FRAME) -> str:
    return SENSOR_MODELS[sensor.type].topic_of(topics.Ego(ego), sensor.id)


def sensor_requests(rig: Rig) -> list[SensorRequest]:
    models = sensor_models(rig)
    requests = {model.sensor.id: model.request() for model in models}
    requests |= {other.id: other for model in models for other in model.auxiliary_requests()}
    return list(requests.values())


def plan_run(rig: Rig, world: WorldInfo) -> RunPlan:
    labels = label_table(rig.labels, world.release)
    streams = {s.id: data_topic(s, rig.scenario.ego) for s in rig.sensors if not s.type.is_event}
    split_mb, split_s = rig.recording.split_size_mb, rig.recording.split_duration_s
    return RunPlan(
        topics=[*_with_clocks(rig, world), *_map_topics(world)],
        sync=SyncPlan(
            reference=streams[rig.sync.reference],
            others=[topic for name, topic in streams.items() if name != rig.sync.reference],
            optional=[topic for name, topic in streams.items() if rig.sensor(name).optional],
            threshold_ns=round(rig.sync.threshold_ms * 1e6),
            limits=Limits(
                queue_size=16,
                max_wait_ns=5_000_000_000,
                max_lag_ns=MAX_LAG_NS + widest_disagreement_ns(rig),
            ),
        ),
        storage=StoragePlan(
            keep=rig.recording.keep,
            compression=rig.recording.compression,
            split_bytes=round(split_mb * 1e6) if split_mb else None,
            split_ns=round(split_s * 1e9) if split_s else None,
        ),
        start_ns=round(world.start_s * 1e9),
        about=RunSetup(
            scenario_id=rig.scenario.id,
            seed=rig.scenario.seed,
            simulator=world.simulator,
            **world.about,
            ego_box=ego_box_of(world),
            sensors={model.sensor.id: _describe(model, world) for model in sensor_models(rig)},
            rig=rig.model_dump(mode="json"),
            labels=dict(labels.names),
            label_table=[
                LabelRow(tag=tag, name=name, class_id=labels.class_by_tag[tag])
                for tag, name in enumerate(tag_names(world.release))
            ],
        ),
    )


def plan_topics(rig: Rig) -> list[PlannedTopic]:
    tick_hz, ego = rig.scenario.tick_hz, topics.Ego(rig.scenario.ego)
    planned = [
        PlannedTopic(name=topics.TF_STATIC, type=cdr.TF, planned=1, latched=True),
        planned_topic(rig, topics.TF, cdr.TF, tick_hz),
        planned_topic(rig, ego.odometry, cdr.ODOMETRY, tick_hz),
        planned_topic(rig, ego.vehicle_status, cdr.DIAGNOSTICS, tick_hz),
        *(topic for model in sensor_models(rig) for topic in model.planned_topics()),
    ]
    rates_hz = [sensor.rate_hz for sensor in rig.sensors if sensor.type.sees_scene]
    if rates_hz and rig.recording.boxes != "none":
        planned.append(planned_topic(rig, ego.objects, cdr.BOXES_3D, max(rates_hz), BOXES_BYTES))
    return planned


def _with_clocks(rig: Rig, world: WorldInfo) -> list[PlannedTopic]:
    clocks = {
        topic.name: skewed_clock(model.sensor.clock, world)
        for model in sensor_models(rig)
        if model.sensor.clock
        for topic in model.planned_topics()
    }
    return [t.model_copy(update={"clock": clocks.get(t.name)}) for t in plan_topics(rig)]


def _map_topics(world: WorldInfo) -> list[PlannedTopic]:
    if not world.opendrive:
        return []
    size = len(world.opendrive)
    return [
        PlannedTopic(name=topics.MAP, type=cdr.STRING, planned=1, message_bytes=size, latched=True)
    ]


def _describe(model: SensorModel, world: WorldInfo) -> RecordedSensor:
    sensor = model.sensor
    table, reported = ATTRIBUTES[sensor.type], world.attributes[sensor.id]
    asked = model.request().attributes
    ours = {n: v for n, v in sensor.attributes.items() if table[n].ours or asked.get(n) != v}
    return RecordedSensor(
        type=sensor.type.value,
        topic=model.topic,
        frame_id=model.frame_id,
        mount=sensor.mount._asdict(),
        rate_hz=sensor.rate_hz,
        attributes={n: reported[n] for n in sensor.attributes if n in reported} | ours,
        applied_by_carla_sync=list(ours),
        other_attributes={n: v for n, v in reported.items() if n not in sensor.attributes},
        flaws=sensor.flaws,
    )
