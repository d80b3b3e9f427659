"""Models the DVS camera, which reports the pixels whose brightness has changed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, topics
from carla_sync.messages.cdr import Message
from carla_sync.messages.images import encode_image
from carla_sync.recording.plan import PlannedTopic
from carla_sync.simulation.protocol import DVS_EVENT, WorldInfo
from carla_sync.simulation.sensors.base import SMALL_MESSAGE_BYTES, Decoded, Step
from carla_sync.simulation.sensors.camera import Camera
from carla_sync.simulation.sensors.clock import skewed_clock
from carla_sync.simulation.sensors.events import EventSensor

# As ros-bridge publishes it. The time stays in nanoseconds.
_POINT = np.dtype([("x", "<u2"), ("y", "<u2"), ("t", "<f8"), ("pol", "i1")])


class DvsCamera(EventSensor, Camera):
    """Publishes each report as a cloud of events, a picture of them and a camera_info. CARLA sends
    nothing for a tick in which no pixel changed, so this sensor has no rate."""

    topic_of = staticmethod(topics.Ego.events)

    def planned_topics(self) -> list[PlannedTopic]:
        size = SMALL_MESSAGE_BYTES + self.payload_bytes()
        picture = PlannedTopic(
            name=self.parent.image(self.sensor.id),
            type=cdr.IMAGE,
            message_bytes=SMALL_MESSAGE_BYTES + 3 * self._lens.width * self._lens.height,
            may_be_colour=False,
        )
        return [
            PlannedTopic(name=self.topic, type=self.encoder.message_type, message_bytes=size),
            picture,
            PlannedTopic(
                name=self._info_topic, type=cdr.CAMERA_INFO, message_bytes=SMALL_MESSAGE_BYTES
            ),
        ]

    @classmethod
    def from_client(cls, data: Any) -> Array:
        return np.frombuffer(bytes(data.raw_data), DVS_EVENT)

    def encode(self, step: Step, raw: Array) -> Iterator[Decoded]:
        stamp_ns, points = step.stamp_ns, raw.astype(_POINT)
        # A stamp leaves out the drift of CARLA's own clock, so the events' times must too.
        points["t"] += stamp_ns - round(step.tick.elapsed_s * 1e9)
        if clock := self.sensor.clock:  # the decoder gives only the header this clock's time
            points["t"] += skewed_clock(clock, step.world).stamp_ns(stamp_ns) - stamp_ns
        picture = encode_image(stamp_ns, self.frame_id, self.pixels(step, points), "bgr8")
        yield self.message(step, points)
        yield Message(self.parent.image(self.sensor.id), stamp_ns, picture)
        yield Message(self._info_topic, stamp_ns, cdr.with_stamp(self._info, stamp_ns))

    def pixels(self, _step: Step, events: Array, /) -> Array:
        """Draws the pixels that got brighter in red and those that got darker in blue."""
        bgr = np.zeros((self._lens.height, self._lens.width, 3), np.uint8)
        bgr[events["y"], events["x"], 2 * events["pol"]] = 255
        return bgr

    def measured(self, _world: WorldInfo, /) -> dict[str, Any]:
        return {"reports": self._events}
