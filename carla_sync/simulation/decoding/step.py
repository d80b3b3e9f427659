"""One tick as the decoders see it, and what they hand back."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from carla_sync.geometry.handedness import ros_matrix
from carla_sync.geometry.transforms import Array
from carla_sync.messages.cdr import Message
from carla_sync.rig.labels import LabelTable
from carla_sync.rig.model import Rig, Sensor
from carla_sync.rig.schedule import reports_between
from carla_sync.rig.values import exact
from carla_sync.simulation.decoding.objects import Objects, ObjectTracker
from carla_sync.simulation.protocol import Tick, WorldInfo

NOT_DELIVERED = "not_delivered"


class LeftOut(NamedTuple):
    topic: str
    reason: str
    messages: int = 1


Output = Message | LeftOut


@dataclass(frozen=True)
class Context:
    """What stays the same through a run."""

    rig: Rig
    world: WorldInfo
    labels: LabelTable
    tracker: ObjectTracker

    def noise_source(self, sensor: Sensor) -> np.random.Generator:
        """Each sensor has its own, so adding a sensor leaves the others' data as it was."""
        own_seed = sensor.attributes.get("noise_seed", 0)
        name_seed = zlib.crc32(sensor.id.encode())
        return np.random.default_rng([self.rig.scenario.seed, own_seed, name_seed])


@dataclass
class Step:
    context: Context
    tick: Tick
    measure: Callable[[str], Any]
    stamp_ns: int
    # Seconds since the warm-up: of the tick before, of this one, and of the run's end.
    previous_s: Fraction
    elapsed_s: Fraction
    end_s: Fraction
    frames_skipped: int
    # The first LiDAR sweep that ended on this tick: world_from_lidar and its points.
    sweep: tuple[Array, Array] | None = field(default=None, init=False)

    def due(self, rate_hz: Fraction) -> int:
        return reports_between(rate_hz, self.previous_s, min(self.elapsed_s, self.end_s))

    @property
    def length_s(self) -> Fraction:
        """Of this tick alone."""
        return (self.elapsed_s - self.previous_s) / (self.frames_skipped + 1)

    @cached_property
    def world_from_ego(self) -> Array:
        return ros_matrix(self.tick.ego_pose)

    @cached_property
    def objects(self) -> Objects:
        return self.context.tracker.at(self.tick)


class SensorDecoder:
    """Thins a sensor that measures on every tick to its rate, and accounts for what is missing."""

    def __init__(self, sensor: Sensor, topics: list[str]) -> None:
        self.sensor = sensor
        self.topics = topics
        self.rate_hz = exact(sensor.rate_hz)
        self.ego_from_sensor = ros_matrix(sensor.mount)

    def decode(self, step: Step) -> Iterator[Output]:
        due, raw = self.take(step)
        if raw is not None:
            due -= 1
            yield from self.encode(step, raw)
        if due:
            yield from (LeftOut(topic, NOT_DELIVERED, due) for topic in self.topics)

    def take(self, step: Step) -> tuple[int, Any]:
        """How many messages fell due on this tick, and the data for one of them, or None."""
        due = step.due(self.rate_hz)
        return due, step.measure(self.sensor.id) if due else None

    def encode(self, step: Step, raw: Any) -> Iterator[Output]:
        raise NotImplementedError

    def figures(self) -> dict[str, Any]:
        """What the run measured, for the sidecar."""
        return {}
