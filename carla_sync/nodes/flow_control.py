"""Flow control between the bridge and the nodes that follow it, so that a run loses nothing.

The bridge publishes the plan. Each follower acknowledges, per topic, the newest stamp that it has
dealt with, and the bridge keeps only a window of messages beyond that in flight. Every publisher's
history holds at least that window, for late or slow readers. So a follower loses nothing, whenever
it is discovered, while a reader from outside is never waited for.
"""

import math
import os
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from pydantic import BaseModel
from rclpy.qos import DurabilityPolicy, QoSProfile
from rosidl_runtime_py.utilities import get_message
from std_msgs.msg import String

from carla_sync.messages.cdr import Message
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.parcels import PARCEL_TYPE, ParcelFormat
from carla_sync.nodes.shared_memory import RingAddress
from carla_sync.recording.plan import MAX_LAG_NS, PlannedTopic, RunPlan, RunReport
from carla_sync.runtime import LAUNCH_ID

# Nodes of two launches in one ROS domain must not mistake each other. The underscore hides it.
_PRIVATE = f"_carla_sync/run_{os.environ.get(LAUNCH_ID, 0)}"

_LEAST_AHEAD = 3
_MOST_BULKY_AHEAD = 8
SMALL_MESSAGE_HISTORY = 500
_IDLE_S = 0.1
# With its window full, the bridge hangs on the last acknowledgement, which DDS is slow to resend.
_REPEAT_S = 0.5
_DRAIN_TIMEOUT_S = 30.0

Model = TypeVar("Model", bound=BaseModel)


class RunStart(BaseModel):
    plan: RunPlan
    ring: RingAddress


class Acknowledgement(BaseModel):
    newest_ns: dict[str, int] = {}
    wants_to_stop: bool = False
    error: str | None = None


class RunEnd(BaseModel):
    report: RunReport
    newest_ns: dict[str, int]


class SyncEnd(BaseModel):
    """A run without this has failed, even if no frame is missing."""

    frames: int


def parcels_of(plan: RunPlan) -> PlannedTopic:
    """What followers read in place of the small topics, on which others may publish too."""
    ticks_hz = max(topic.rate_hz for topic in plan.topics)
    return PlannedTopic(name=f"{_PRIVATE}/parcels", type=PARCEL_TYPE, rate_hz=ticks_hz)


def messages_ahead(topic: PlannedTopic) -> int:
    ahead = max(_LEAST_AHEAD, math.ceil(topic.rate_hz * MAX_LAG_NS / 1e9))
    return min(ahead, _MOST_BULKY_AHEAD) if topic.is_bulky else ahead


def latched_qos(depth: int) -> QoSProfile:
    return QoSProfile(depth=depth, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def data_qos(topic: PlannedTopic) -> QoSProfile:
    is_large = topic.is_bulky or topic.type == PARCEL_TYPE
    return latched_qos(messages_ahead(topic) if is_large else SMALL_MESSAGE_HISTORY)


def private_topic(model: type[BaseModel], sender: str) -> str:
    return f"{_PRIVATE}/{sender}/{model.__name__}"


def has_publisher(node: BaseNode, topic: str) -> bool:
    return bool(node.count_publishers(node.resolve_topic_name(topic)))


class LatchedPublisher:
    """A node sends each kind of model on a topic of its own, as JSON."""

    def __init__(self, node: BaseNode, model: type[BaseModel], sender: str) -> None:
        topic = private_topic(model, sender)
        self._publisher = node.create_publisher(String, topic, latched_qos(1))

    def publish(self, content: BaseModel) -> None:
        self._publisher.publish(String(data=content.model_dump_json()))


class LatchedSubscriber(Generic[Model]):
    def __init__(self, node: BaseNode, model: type[Model], sender: str) -> None:
        self.latest: Model | None = None
        self._node, self._model, self._topic = node, model, private_topic(model, sender)
        node.create_subscription(String, self._topic, self._receive, latched_qos(1))

    def wait(self) -> Model | None:
        """None if the node is stopped first."""
        self._node.spin_until(lambda: self.latest is not None or self._node.stop.is_set())
        return self.latest

    def has_publisher(self) -> bool:
        return has_publisher(self._node, self._topic)

    def _receive(self, message: String) -> None:
        self.latest = self._model.model_validate_json(message.data)


class Follower:
    """A node's side of a run that the bridge leads."""

    def __init__(self, node: BaseNode, name: str) -> None:
        self._node = node
        self.start = LatchedSubscriber(node, RunStart, "bridge")
        self._end = LatchedSubscriber(node, RunEnd, "bridge")
        self._publisher = LatchedPublisher(node, Acknowledgement, name)
        self._acknowledged = Acknowledgement()
        self._acknowledge_due_s = math.inf
        self._active_s = time.monotonic()

    def read_parcels(self, plan: RunPlan, receive: Callable[[Message], None]) -> None:
        """Every message of the run in order, of an image or a cloud only its stamp. Its slot of
        shared memory is kept until `receive` returns."""
        topic, parcels = parcels_of(plan), ParcelFormat([topic.name for topic in plan.topics])

        def unpack(parcel: bytes) -> None:
            tick_ns, messages = parcels.unpack(parcel)
            for message in messages:
                receive(message)
            self.acknowledge(topic.name, tick_ns)

        kind = get_message(topic.type)
        self._node.create_subscription(kind, topic.name, unpack, data_qos(topic), raw=True)
        self.acknowledge(topic.name)

    def acknowledge(self, topic: str, stamp_ns: int = -1) -> None:
        """The bridge holds back for each topic that has been named here."""
        self._acknowledged.newest_ns[topic] = stamp_ns
        self._note_change()

    def forget(self, topic: str) -> None:
        del self._acknowledged.newest_ns[topic]
        self._note_change()

    def fail(self, reason: str) -> None:
        self._acknowledged.error = reason
        self._note_change()

    def follow(self, also_done: Callable[[], bool] = lambda: True) -> RunReport:
        """Spin until all that the bridge sent is dealt with, and return its report. A request to
        stop is passed on to the bridge, so that the nodes end in order."""
        end = None
        while True:
            self._spin()
            if end is None and (end := self._end.latest) is not None:
                self._active_s = time.monotonic()  # the run may have rested for long before it
            if end is not None and self._has_all(end) and also_done():
                return end.report
            idle_s = time.monotonic() - self._active_s
            if end is not None and idle_s > _DRAIN_TIMEOUT_S:
                return end.report.failed("The last messages of the run never arrived.")
            if idle_s > _IDLE_S and not self._end.has_publisher():
                report = end.report if end else RunReport(status="complete")
                return report.failed("The bridge node is gone; see its output for the cause.")

    def _spin(self) -> None:
        if self._node.stop.is_set() and not self._acknowledged.wants_to_stop:
            self._acknowledged.wants_to_stop = True
            self._note_change()
        if time.monotonic() >= self._acknowledge_due_s:
            self._publisher.publish(self._acknowledged)
            self._acknowledge_due_s = time.monotonic() + _REPEAT_S
        self._node.take_all(_IDLE_S)

    def _has_all(self, end: RunEnd) -> bool:
        newest_ns = self._acknowledged.newest_ns
        return all(newest_ns.get(topic, last) >= last for topic, last in end.newest_ns.items())

    def _note_change(self) -> None:
        self._active_s = time.monotonic()
        self._acknowledge_due_s = 0.0
