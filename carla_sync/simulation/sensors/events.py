"""Collisions and lane invasions: one message for each event, and none in between."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from carla_sync.geometry.handedness import ros_vectors
from carla_sync.messages import cdr
from carla_sync.messages.cdr import Message
from carla_sync.messages.status import WARN, Status, encode_statuses
from carla_sync.recording.plan import PlannedTopic
from carla_sync.simulation.protocol import RawCollision, RawLaneInvasion, WorldInfo
from carla_sync.simulation.sensors.base import SMALL_MESSAGE_BYTES, Decoded, SensorModel, Step


class _EventSensor(SensorModel):
    """`from_client` takes one event, and `Tick.measure` gives a list of them."""

    message_type = cdr.DIAGNOSTICS
    _events = 0

    def planned_topics(self) -> list[PlannedTopic]:
        size = SMALL_MESSAGE_BYTES
        return [PlannedTopic(name=self.topic, type=self.message_type, message_bytes=size)]

    def decode(self, step: Step) -> Iterator[Decoded]:
        for event in step.tick.measure(self.sensor.id) or ():
            self._events += 1
            yield from self.encode(step, event)

    def encode(self, step: Step, raw: Any) -> Iterator[Decoded]:
        status = Status(self.sensor.type.family, self._values(step, raw), WARN)
        data = encode_statuses(step.stamp_ns, self.frame_id, [status])
        yield Message(self.topic, step.stamp_ns, data)

    def measured(self, _world: WorldInfo, /) -> dict[str, Any]:
        return {"events": self._events}

    @abstractmethod
    def _values(self, step: Step, event: Any, /) -> dict[str, object]: ...


class Collision(_EventSensor):
    @classmethod
    def from_client(cls, data: Any) -> RawCollision:
        other, impulse = data.other_actor, data.normal_impulse
        return RawCollision(other.id, other.type_id, (impulse.x, impulse.y, impulse.z))

    def _values(self, step: Step, event: RawCollision, /) -> dict[str, object]:
        sensor_from_world = (step.world_from_ego @ self.ego_from_sensor)[:3, :3].T
        impulse = (sensor_from_world @ ros_vectors(event.impulse_n_s)).round(3) + 0.0
        return {"other_id": event.other_id, "other_type": event.other_type} | {
            f"impulse_{axis}": value for axis, value in zip("xyz", impulse.tolist(), strict=True)
        }


class LaneInvasion(_EventSensor):
    @classmethod
    def from_client(cls, data: Any) -> RawLaneInvasion:
        return RawLaneInvasion(tuple(str(marking.type) for marking in data.crossed_lane_markings))

    def _values(self, _step: Step, event: RawLaneInvasion, /) -> dict[str, object]:
        return {"markings": ",".join(event.markings)}
