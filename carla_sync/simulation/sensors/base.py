"""Defines the base class of all sensor models, and the time step that they decode."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from carla_sync.errors import Note
from carla_sync.geometry.handedness import CarlaPose, ros_matrix, ros_vectors
from carla_sync.geometry.transforms import Array
from carla_sync.messages import topics
from carla_sync.messages.boxes import LightHead
from carla_sync.messages.cdr import Message
from carla_sync.messages.motion import Placement
from carla_sync.recording.plan import PlannedTopic
from carla_sync.recording.sidecar import EgoBox
from carla_sync.results import SparseResult
from carla_sync.rig.attributes import ATTRIBUTES
from carla_sync.rig.model import Rig, Sensor
from carla_sync.rig.schedule import exact, planned_messages, reports_between
from carla_sync.simulation.ground_truth import Objects, ObjectTracker
from carla_sync.simulation.protocol import LateEvent, SensorRequest, Tick, Vector, WorldInfo
from carla_sync.simulation.sensors.encoders import INTERFACES, Context, Link
from carla_sync.simulation.traffic_lights import light_heads

NOT_DELIVERED = "not_delivered"
IMPOSSIBLE = "impossible_value"
SMALL_MESSAGE_BYTES = 500
BOXES_BYTES = 50_000
# A hit at the very end of a ray can be rounded past the range.
RANGE_SLACK = 1.01


class LeftOut(NamedTuple):
    """Reports messages that were due on a topic and are not published, with the reason."""

    topic: str
    reason: str
    messages: int = 1


Decoded = Message | LeftOut


class Prediction(SparseResult):
    """Holds what can be computed about a sensor without a simulator, such as its focal length or
    its rays per tick. Fields that do not apply to the sensor stay unset."""

    focal_length_px: float | None = None
    rays_per_tick: int | None = None
    sweep: str | None = None
    range_noise_k: float | None = None
    rays_cast_per_tick: int | None = None
    rays_per_turn: int | None = None
    degrees_per_tick: float | None = None


@dataclass
class Step:
    """Holds one simulator tick with its timestamp, and caches the values that several sensors need
    on that tick."""

    tick: Tick
    world: WorldInfo
    tracker: ObjectTracker
    class_by_tag: Array
    stamp_ns: int
    # Seconds since the warm-up: of the tick before, of this one, and of the run's end.
    previous_s: Fraction
    elapsed_s: Fraction
    end_s: Fraction
    frames_skipped: int
    # N x 3: where the sensors that are fixed in the world are now, since cameras can be moved.
    fixed_sensors_m: Array
    # The links of the cameras that other nodes can move.
    movable_links: Sequence[Link] = ()
    # The first LiDAR sweep that ended on this tick: world_from_lidar and its points.
    sweep: tuple[Array, Array] | None = field(default=None, init=False)

    def due(self, rate_hz: Fraction) -> int:
        """Returns how many messages a sensor at `rate_hz` should send on this tick."""
        return reports_between(rate_hz, self.previous_s, min(self.elapsed_s, self.end_s))

    def of_late(self, late: LateEvent) -> "Step":
        """Returns a copy of this step for an event that arrived late, with the timestamp and the
        ego's pose of the tick in which the event happened."""
        tick = replace(self.tick, elapsed_s=late.elapsed_s, ego_pose=late.ego_pose)
        return replace(self, tick=tick, stamp_ns=run_time(self.world, late.elapsed_s)[1])

    @cached_property
    def length_s(self) -> Fraction:
        """Returns the length of this tick alone, without any frames that were skipped before it."""
        return (self.elapsed_s - self.previous_s) / (self.frames_skipped + 1)

    @cached_property
    def world_from_ego(self) -> Array:
        return ros_matrix(self.tick.ego_pose)

    @cached_property
    def objects(self) -> Objects:
        return self.tracker.at(self.tick)

    @cached_property
    def nearby_objects(self) -> Objects:
        return self.tracker.near_ego(self.objects, self.world_from_ego)

    @cached_property
    def light_heads(self) -> list[LightHead]:
        return light_heads(self.tick.traffic_lights, self.tick.ego_pose, self.tracker.reach_m)

    @cached_property
    def objects_near_fixed_sensors(self) -> Objects:
        return self.tracker.near_fixed_sensors(self.objects, self.fixed_sensors_m)


def run_time(world: WorldInfo, simulator_s: float) -> tuple[Fraction, int]:
    """Converts a time of the simulator's to the seconds since the warm-up, and to a stamp."""
    elapsed_s = Fraction(round((simulator_s - world.start_s) * 1e9), 10**9)
    if world.step_s is not None:
        # CARLA sums float32 steps, so its 50 ms is 50.000001 ms, just past a 50 ms threshold.
        elapsed_s = round(elapsed_s / world.step_s) * world.step_s
    return elapsed_s, round(world.start_s * 1e9) + round(elapsed_s * 10**9)


def parent_of(sensor: Sensor, ego: str) -> topics.Ego:
    """Returns the builder of a sensor's topic and tf frame names. It uses the ego's name, or `map`
    for a sensor that is fixed in the world."""
    return topics.Ego(topics.MAP_FRAME if sensor.is_fixed else ego)


def ego_box_of(world: WorldInfo) -> EgoBox | None:
    return _ego_box(*world.ego_box) if world.ego_box else None


@lru_cache(1)
def _ego_box(centre: CarlaPose, extent_m: Vector) -> EgoBox:
    figures_m = np.round([ros_vectors(centre[:3]), np.multiply(2, extent_m)], 4) + 0.0
    centre_m, size_m = figures_m.tolist()
    return EgoBox(centre_m=centre_m, size_m=size_m)


def planned_topic(
    rig: Rig, name: str, type_name: str, rate_hz: float, size: int = SMALL_MESSAGE_BYTES
) -> PlannedTopic:
    planned = planned_messages(rig.scenario, rate_hz)
    return PlannedTopic(
        name=name, type=type_name, rate_hz=rate_hz, planned=planned, message_bytes=size
    )


class SensorModel(ABC):
    """Models one sensor of a rig: what to ask of a simulator, what will be recorded, and how raw
    data becomes messages. The simulator measures on every tick, and `decode` thins that to the
    rate."""

    topic_of = staticmethod(topics.Ego.topic)

    def __init__(self, sensor: Sensor, rig: Rig) -> None:
        self.sensor, self.rig = sensor, rig
        self.parent = parent_of(sensor, rig.scenario.ego)
        self.topic = self.topic_of(self.parent, sensor.id)
        self.frame_id = sensor.frame_id or self.parent.sensor_frame(sensor.id)
        self.interface = INTERFACES[rig.interface]
        self.encoder = self.interface.encoders[sensor.type]
        self.rate_hz = exact(sensor.rate_hz)
        self.parent_from_sensor = ros_matrix(sensor.mount)
        self.noise = self.noise_for()

    def world_from_sensor(self, step: Step) -> Array:
        if self.sensor.is_fixed:
            return self.parent_from_sensor
        return step.world_from_ego @ self.parent_from_sensor

    def noise_for(self, *flaw: str) -> np.random.Generator:
        """Returns a seeded random generator for one kind of noise on this sensor. Each kind has its
        own generator, so that adding one leaves the other data as it was."""
        names = [zlib.crc32(name.encode()) for name in (self.sensor.id, *flaw)]
        own_seed = self.sensor.attributes.get("noise_seed", 0)
        return np.random.default_rng([self.rig.scenario.seed, own_seed, *names])

    def request(self) -> SensorRequest:
        sensor, known = self.sensor, ATTRIBUTES[self.sensor.type]
        attributes = {
            name: type(value)(0) if known[name].ours else value
            for name, value in sensor.attributes.items()
        }
        return SensorRequest(
            sensor.id,
            sensor.type,
            sensor.mount,
            attributes,
            sensor.is_fixed,
            sensor.always_set or (),
        )

    def auxiliary_requests(self) -> list[SensorRequest]:
        """Lists further sensors that this one needs from the simulator, and that are not
        recorded."""
        return []

    def planned_topics(self) -> list[PlannedTopic]:
        """Lists the topics that this sensor publishes, with that of its main data first."""
        size = SMALL_MESSAGE_BYTES + self.payload_bytes()
        type_name = self.encoder.message_type
        topic = planned_topic(self.rig, self.topic, type_name, self.sensor.rate_hz, size)
        return [topic.model_copy(update={"may_be_colour": False})]

    def payload_bytes(self) -> int:
        """Returns the uncompressed size of one message's pixels or points, if every ray returns."""
        return 0

    def static_links(self) -> list[Link]:
        return [(self.parent.name, self.frame_id, Placement.of(self.parent_from_sensor))]

    def remount(self, mount: CarlaPose) -> list[str]:
        """Changes this sensor's mount, and returns the ids of the simulator's sensors that must be
        moved."""
        self.parent_from_sensor = ros_matrix(mount)
        return [self.sensor.id, *(request.id for request in self.auxiliary_requests())]

    def predicted(self) -> Prediction:
        return Prediction()

    def flaws(self) -> dict[str, Any]:
        """Returns the simulated errors that the rig gives this sensor, including any values that
        were drawn at random, for metadata.json."""
        return self.sensor.flaws

    def warnings(self) -> Iterator[Note]:
        return iter(())

    @classmethod
    @abstractmethod
    def from_client(cls, data: Any) -> Any:
        """Converts a measurement from the CARLA client to this sensor's raw data, as `Tick.measure`
        returns it. Data that is kept after the tick must be copied, since the client's `raw_data`
        buffer is freed with the measurement."""

    @classmethod
    def with_true_force(cls, measured: Any, specific_force_m_s2: Callable[[], Vector]) -> Any:
        """Replaces an IMU's acceleration, which CARLA measures badly, with the one that the
        function gives. Other sensors return their measurement unchanged."""
        return measured

    def decode(self, step: Step) -> Iterator[Decoded]:
        due, raw = self.take(step)
        if raw is not None:
            due -= 1
            yield from self.encode(step, raw)
        if due:
            yield from (LeftOut(topic.name, NOT_DELIVERED, due) for topic in self.planned_topics())

    def take(self, step: Step) -> tuple[int, Any]:
        """Returns how many messages this sensor should send on this tick, and its raw measurement,
        which is None if no message is due."""
        due = step.due(self.rate_hz)
        return due, step.tick.measure(self.sensor.id) if due else None

    @abstractmethod
    def encode(self, step: Step, raw: Any) -> Iterator[Decoded]: ...

    def message(self, step: Step, reading: Any) -> Message:
        """Encodes a reading for this sensor's topic, in the rig's interface."""
        context = Context(step.stamp_ns, self.frame_id, step.world.release, step.class_by_tag)
        return Message(self.topic, step.stamp_ns, self.encoder.encode(context, reading))

    def measured(self, _world: WorldInfo, /) -> dict[str, Any]:
        """Returns this sensor's statistics of the run, for metadata.json."""
        return {}
