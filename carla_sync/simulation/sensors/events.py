"""Models the collision and lane-invasion sensors, which publish one message for each event."""

from collections.abc import Iterator
from typing import Any

from carla_sync.geometry.handedness import ros_vectors
from carla_sync.recording.plan import PlannedTopic
from carla_sync.simulation.protocol import LateEvent, RawCollision, RawLaneInvasion, WorldInfo
from carla_sync.simulation.sensors.base import SMALL_MESSAGE_BYTES, Decoded, SensorModel, Step
from carla_sync.simulation.sensors.encoders import Impact


class EventSensor(SensorModel):
    """Models a sensor that reports events and has no rate. `from_client` takes one event, and
    `Tick.measure` gives a list of them."""

    _events = 0

    def planned_topics(self) -> list[PlannedTopic]:
        type_name, size = self.encoder.message_type, SMALL_MESSAGE_BYTES
        return [PlannedTopic(name=self.topic, type=type_name, message_bytes=size)]

    def decode(self, step: Step) -> Iterator[Decoded]:
        for event in step.tick.measure(self.sensor.id) or ():
            self._events += 1
            if isinstance(event, LateEvent):
                yield from self.encode(step.of_late(event), event.event)
            else:
                yield from self.encode(step, event)

    def encode(self, step: Step, raw: Any) -> Iterator[Decoded]:
        yield self.message(step, raw)

    def measured(self, _world: WorldInfo, /) -> dict[str, Any]:
        return {"events": self._events}


class Collision(EventSensor):
    @classmethod
    def from_client(cls, data: Any) -> RawCollision:
        other, impulse = data.other_actor, data.normal_impulse
        return RawCollision(other.id, other.type_id, (impulse.x, impulse.y, impulse.z))

    def encode(self, step: Step, raw: RawCollision) -> Iterator[Decoded]:
        sensor_from_world = self.world_from_sensor(step)[:3, :3].T
        yield self.message(step, Impact(raw, sensor_from_world @ ros_vectors(raw.impulse_n_s)))


class LaneInvasion(EventSensor):
    @classmethod
    def from_client(cls, data: Any) -> RawLaneInvasion:
        return RawLaneInvasion(tuple(str(marking.type) for marking in data.crossed_lane_markings))
