"""Keeps a simulated run lossless. Sensor data moves only on its own topics, and three small
messages on hidden topics control its flow:

1. The bridge announces the run's plan and names its followers: the sync node and the recorder.
2. Each follower acknowledges how many messages it has received on each topic. The bridge never has
   more in flight than a publisher's history holds, so DDS can resend whatever a follower missed.
   Since that history is short, no other subscriber can hold the run up.
3. At the end, the bridge reports how many messages it sent, and each follower drains its topics.
"""

import hashlib
import math
import os
import socket
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Generic, TypeVar

from pydantic import BaseModel
from rclpy.qos import QoSProfile
from std_msgs.msg import String

from carla_sync.messages import cdr
from carla_sync.nodes.base import BaseNode, relative
from carla_sync.nodes.live_topics import LiveTopics
from carla_sync.nodes.parameters import RecordingParameters
from carla_sync.nodes.subscriptions import LATCHED, Offer, Subscriber
from carla_sync.recording.plan import MAX_LAG_NS, LiveRequest, PlannedTopic, RunPlan, RunReport
from carla_sync.runtime import LAUNCH_ID

# They end in this order, so that the recorder learns whether the sync node saw the whole run.
FOLLOWERS = ("sync", "recorder")

# Nodes of two launches in one ROS domain must not mistake each other. The underscore hides it.
_PRIVATE = f"_carla_sync/run_{os.environ.get(LAUNCH_ID, 0)}"
_LARGE_HISTORY_RANGE = 3, 8
_SMALL_HISTORY = 500
_IDLE_S = 0.1
# With its window full, the bridge depends on the last acknowledgement, which DDS is slow to resend.
_REPEAT_S = 0.5
_DRAIN_TIMEOUT_S, _DRAIN_TIMEOUT_AFTER_FAILURE_S = 30.0, 5.0

Model = TypeVar("Model", bound=BaseModel)


class RunStart(BaseModel):
    """Announces a run's topics and settings, and names the nodes that our bridge node will wait
    for."""

    plan: RunPlan
    followers: list[str]


class Acknowledgement(BaseModel):
    """Tells our bridge node the state of the sync node or the recorder, and how many messages that
    node has received on each topic."""

    # For each planned topic that the follower reads, the name that it has after remapping.
    topics: dict[str, str] = {}
    # These topics have no publisher yet. The follower subscribes once there are none.
    unpublished: list[str] = []
    received: dict[str, int] = {}
    # The stamp of the last message, which shows whether a filter has changed it.
    stamps_ns: dict[str, int] = {}
    wants_to_stop: bool = False
    is_done: bool = False
    error: str | None = None


class RunEnd(BaseModel):
    """Tells the sync node and the recorder that the run is over, and how many messages were
    sent."""

    report: RunReport
    # The follower whose turn it is to finish, or None once all have.
    follower: str | None


def history_depth(topic: PlannedTopic) -> int:
    least, most = _LARGE_HISTORY_RANGE
    within_lag = math.ceil(topic.rate_hz * MAX_LAG_NS / 1e9)
    return min(max(within_lag, least), most) if topic.is_large else _SMALL_HISTORY


def data_qos(topic: PlannedTopic) -> QoSProfile:
    return Offer(durable=topic.latched).qos(history_depth(topic))


def claim(node: BaseNode, name: str) -> socket.socket | None:
    """Reserves a name on this machine by binding an abstract Unix socket, and returns the socket,
    or None if the name is taken. This detects a second node of the same name at once, whereas DDS
    discovery can take seconds.

    An abstract socket's address belongs to the network namespace, as DDS does, and is free again
    once its process has died. Nothing listens on it.
    """
    digest = hashlib.sha256(f"{node.context.get_domain_id()}{name}".encode()).hexdigest()
    held = socket.socket(socket.AF_UNIX)
    try:
        held.bind(f"\0carla_sync/{digest}")
    except OSError:
        held.close()
        return None
    return held


class PrivatePublisher:
    """Sends one kind of message as JSON, on a latched topic of its own."""

    def __init__(self, node: BaseNode, model: type[BaseModel], sender: str) -> None:
        topic = f"{_PRIVATE}/{sender}/{model.__name__}"
        self.publisher = node.advertise(cdr.STRING, topic, LATCHED.qos(1))

    def publish(self, content: BaseModel) -> None:
        self.publisher.publish(String(data=content.model_dump_json()))


class PrivateSubscriber(Generic[Model]):
    def __init__(self, node: BaseNode, model: type[Model], sender: str) -> None:
        self.latest: Model | None = None
        self._node, self._model = node, model
        self._topic = f"{_PRIVATE}/{sender}/{model.__name__}"
        subscriber = Subscriber(node.inbox, self._topic, cdr.STRING, raw=False, offer=LATCHED)
        subscriber.registerCallback(self._receive)

    def has_publisher(self) -> bool:
        return bool(self._node.count_publishers(self._topic))

    def has_local_publisher(self) -> bool:
        """Says whether a node on this machine has reserved this topic's name with `claim`, which
        the sync node and the recorder do while they wait for a simulated run."""
        if free := claim(self._node, self._node.resolve_topic_name(self._topic)):
            free.close()
        return not free

    def _receive(self, message: String) -> None:
        self.latest = self._model.model_validate_json(message.data)


def other_sensors(
    node: BaseNode, request: LiveRequest, *, only_sensors: bool = False
) -> LiveTopics | None:
    """Starts listening to the topics of other nodes, such as real sensors' drivers. Returns None if
    this node was launched together with our bridge node, since it then takes only the simulated
    run."""
    is_in_run = LAUNCH_ID in os.environ
    return None if is_in_run else LiveTopics(node, request, only_sensors=only_sensors)


def join_run(
    node: BaseNode, name: str, settings: RecordingParameters, live: LiveTopics | None
) -> "Follower | None":
    """Waits for our bridge node to announce a simulated run that includes this node, and joins it.
    Returns None if the user has named live topics, if a live topic sends data first, or if the node
    is stopped."""
    if live and settings.request.names:
        return None
    start = PrivateSubscriber(node, RunStart, "bridge")
    acknowledgements = PrivatePublisher(node, Acknowledgement, name)

    def is_decided() -> bool:
        return bool(start.latest or node.stop.is_set() or (live and live.has_messages))

    with claim(node, acknowledgements.publisher.topic_name) or nullcontext():
        if live:
            node.spin_until(is_decided, check=live.remind)
        else:
            node.spin_until(is_decided, waiting_for=lambda: "the bridge node to announce its run")
    if not (start.latest and name in start.latest.followers):
        node.destroy_publisher(acknowledgements.publisher)
        return None
    if live:
        live.close()
    settings.require_agreement(start.latest.plan)
    return Follower(node, name, start, acknowledgements)


class Follower:
    """Receives a simulated run for the sync node or the recorder, and acknowledges its messages to
    our bridge node. Call `subscribe`, then `spin` until it returns a report, and then `leave`."""

    def __init__(
        self,
        node: BaseNode,
        name: str,
        start: PrivateSubscriber[RunStart],
        acknowledgements: PrivatePublisher,
    ) -> None:
        assert start.latest
        self.plan = start.latest.plan
        self._node, self._name = node, name
        self._start, self._acknowledgements = start, acknowledgements
        self._state = Acknowledgement()
        self._due_s = self._active_s = self._ended_s = math.inf

    def subscribe(self, planned: Sequence[PlannedTopic]) -> dict[str, Subscriber] | None:
        """Waits until each topic has a publisher, which may be a user's filter, and subscribes.
        Returns None if the node is stopped or the bridge exits first."""
        node, state = self._node, self._state
        state.topics = {t.name: node.resolve_topic_name(relative(t.name)) for t in planned}

        def is_published(topic: PlannedTopic) -> bool:
            publishers = node.get_publishers_info_by_topic(relative(topic.name))
            return any(publisher.topic_type == topic.type for publisher in publishers)

        while unpublished := [topic.name for topic in planned if not is_published(topic)]:
            if node.stop.is_set() or not self._start.has_publisher():
                return None
            if unpublished != state.unpublished:
                state.unpublished = unpublished
                self._acknowledgements.publish(state)
            node.spin_once()
        subscribers = {t.name: Subscriber(node.inbox, relative(t.name), t.type) for t in planned}
        # DDS announces subscriptions in order, so once the bridge sees this one it has seen all.
        self._end = PrivateSubscriber(node, RunEnd, "bridge")
        state.unpublished, state.received = [], dict.fromkeys(subscribers, 0)
        self._note_change()
        return subscribers

    def acknowledge(self, topic: PlannedTopic, data: bytes) -> None:
        self._state.received[topic.name] += 1
        if topic.is_stamped and not topic.latched:
            self._state.stamps_ns[topic.name] = cdr.peek_stamp_ns(data, topic.type)
        self._note_change()

    def fail(self, reason: str) -> None:
        self._state.error = self._state.error or reason
        self._note_change()

    def spin(self) -> RunReport | None:
        """Receives messages and acknowledges them. Returns the run's final report once every
        message has arrived, and None until then."""
        self._node.spin_once()
        state, end, now_s = self._state, self._end.latest, time.monotonic()
        if self._node.stop.is_set() and not state.wants_to_stop:
            state.wants_to_stop = True  # the bridge ends the run, so that nothing is cut off
            self._note_change()
        self._acknowledge_if_due()
        if end and end.follower == self._name:
            self._ended_s = min(self._ended_s, now_s)
            report, has_failed = end.report, end.report.status == "failed"
            late = [t for t, count in state.received.items() if count < report.sent.get(t, 0)]
            if not late:
                return report
            timeout_s = _DRAIN_TIMEOUT_AFTER_FAILURE_S if has_failed else _DRAIN_TIMEOUT_S
            if now_s - max(self._active_s, self._ended_s) > timeout_s:
                self.fail(reason := f"The last messages of {', '.join(late)} never arrived.")
                return report.failed(reason)
        if now_s - self._active_s > _IDLE_S and not self._start.has_publisher():
            report = end.report if end else RunReport(status="complete")
            return report.failed("The bridge node is gone; see its output for the cause.")
        return None

    def leave(self) -> None:
        """Tells our bridge node that this node has finished, and waits until that message is
        delivered."""
        self._state.is_done = True
        self._note_change()

        def is_released() -> bool:
            self._acknowledge_if_due()
            end = self._end.latest
            return not (end and end.follower == self._name and self._start.has_publisher())

        self._node.spin_until(is_released, _DRAIN_TIMEOUT_S)

    def _acknowledge_if_due(self) -> None:
        if time.monotonic() >= self._due_s:
            self._acknowledgements.publish(self._state)
            self._due_s = time.monotonic() + _REPEAT_S

    def _note_change(self) -> None:
        self._active_s, self._due_s = time.monotonic(), 0.0
