"""Plans a run: the sensors to ask of the simulator, the topics, how they are synchronised, and the
first part of metadata.json."""

from collections import Counter
from collections.abc import Sequence

from carla_sync.errors import BadInputError
from carla_sync.messages import cdr, topics
from carla_sync.recording.plan import MAX_LAG_NS, PlannedTopic, RunPlan, StoragePlan, SyncPlan
from carla_sync.recording.sidecar import LabelRow, RecordedSensor, RunSetup
from carla_sync.rig.attributes import ATTRIBUTES
from carla_sync.rig.labels import label_table, tag_names
from carla_sync.rig.model import Rig, Sensor
from carla_sync.simulation.outputs import run_outputs
from carla_sync.simulation.outputs.base import Output, When
from carla_sync.simulation.protocol import SensorRequest, WorldInfo
from carla_sync.simulation.sensors import SENSOR_MODELS, sensor_models
from carla_sync.simulation.sensors.base import SensorModel, ego_box_of, parent_of
from carla_sync.simulation.sensors.clock import skewed_clock, widest_disagreement_ns
from carla_sync.sync.synchroniser import Limits


def data_topic(sensor: Sensor, ego: str = topics.EGO_FRAME) -> str:
    """Returns the topic of a sensor's main data, such as its images or points."""
    return SENSOR_MODELS[sensor.type].topic_of(parent_of(sensor, ego), sensor.id)


def sensor_requests(rig: Rig) -> list[SensorRequest]:
    """Lists the sensors that the simulator must spawn, including the hidden depth cameras."""
    models = sensor_models(rig)
    requests = {model.sensor.id: model.request() for model in models}
    requests |= {other.id: other for model in models for other in model.auxiliary_requests()}
    return list(requests.values())


def plan_run(rig: Rig, world: WorldInfo, outputs: Sequence[Output]) -> RunPlan:
    labels = label_table(rig.labels, world.release)
    streams = {s.id: data_topic(s, rig.scenario.ego) for s in rig.sensors if not s.type.is_event}
    split_mb, split_s = rig.recording.split_size_mb, rig.recording.split_duration_s
    return RunPlan(
        topics=_with_clocks(rig, world, outputs),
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


def plan_topics(rig: Rig, outputs: Sequence[Output] | None = None) -> list[PlannedTopic]:
    """Returns the topics in their order within a tick: transforms and state, the sensors, and
    then the rest. By default it takes the outputs that every world has."""
    first: list[PlannedTopic] = []
    last: list[PlannedTopic] = []
    for output in run_outputs(rig) if outputs is None else outputs:
        leads = output.when is When.EVERY_TICK or output.type == cdr.TF
        (first if leads else last).append(output.planned(rig))
    sensors = [topic for model in sensor_models(rig) for topic in model.planned_topics()]
    planned = [*first, *sensors, *last]
    for name, count in Counter(topic.name for topic in planned).items():
        if count > 1:
            raise BadInputError(f"Two parts of the rig would publish {name}; change the id of one.")
    return planned


def _with_clocks(rig: Rig, world: WorldInfo, outputs: Sequence[Output]) -> list[PlannedTopic]:
    clocks = {
        topic.name: skewed_clock(model.sensor.clock, world)
        for model in sensor_models(rig)
        if model.sensor.clock
        for topic in model.planned_topics()
    }
    planned = plan_topics(rig, outputs)
    return [topic.model_copy(update={"clock": clocks.get(topic.name)}) for topic in planned]


def _describe(model: SensorModel, world: WorldInfo) -> RecordedSensor:
    sensor = model.sensor
    table, reported = ATTRIBUTES[sensor.type], world.attributes[sensor.id]
    asked = model.request().attributes
    ours = {n: v for n, v in sensor.attributes.items() if table[n].ours or asked.get(n) != v}
    return RecordedSensor(
        type=sensor.type.value,
        topic=model.topic,
        frame_id=model.frame_id,
        attach_to=sensor.attach_to,
        mount=sensor.mount._asdict(),
        rate_hz=sensor.rate_hz,
        attributes={n: reported[n] for n in sensor.attributes if n in reported} | ours,
        applied_by_carla_sync=list(ours),
        other_attributes={n: v for n, v in reported.items() if n not in sensor.attributes},
        flaws=model.flaws(),
    )
