"""Discovers the topics that other nodes publish, and subscribes to the wanted ones."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from rclpy.exceptions import InvalidTopicNameException
from rclpy.type_support import check_for_type_support
from rclpy.validate_full_topic_name import validate_full_topic_name
from rosidl_runtime_py.utilities import get_message

from carla_sync.messages import cdr, topics
from carla_sync.messages.kinds import Kind
from carla_sync.nodes.base import REMIND_S, BaseNode
from carla_sync.nodes.subscriptions import SMALL_QUEUE_DEPTH, Offer, Subscriber
from carla_sync.recording.plan import LiveRequest
from carla_sync.recording.sidecar import SkippedTopic
from carla_sync.sync.losses import Reported, SequenceGaps

# A driver may publish as soon as it starts.
_DISCOVER_EVERY_S = 0.02
# After the first sensor's message, the others get this long to appear before a choice is made.
_START_S = 2.0
_START_WITHOUT_SENSORS_S = 10.0
# One latched message of these may be all that there is, long before the sensors start.
_STATE_KINDS = (Kind.INTRINSICS, Kind.TRANSFORMS, Kind.OTHER)
# This covers the difference between TAI and UTC.
_NEAR_SYSTEM_TIME_NS = 60_000_000_000


class Arrival(NamedTuple):
    topic: str
    data: bytes
    # The header's stamp, for a topic that has a rate.
    stamp_ns: int | None = None
    # The time on the publisher's system clock, on ours, and on /clock (0 until that is heard).
    sent_ns: int = 0
    system_ns: int = 0
    clock_ns: int = 0


class LiveTopics:
    """Collects the messages of the topics that a request selects, while the node spins."""

    def __init__(
        self,
        node: BaseNode,
        request: LiveRequest,
        *,
        considers: Callable[[str], bool] = lambda _topic: True,
        only_sensors: bool = False,
    ) -> None:
        """Starts to discover topics, and ignores those that `considers` rejects. With
        `only_sensors`, it does not subscribe to the topics that would be recorded without being
        synchronised."""
        # This brings OpenCV, which takes a second to load and which a simulated run does not need.
        from carla_sync.dataset.live_selection import ExternalTopics, Selection

        self._node, self._considers, self._only_sensors = node, considers, only_sensors
        self.started_ns = time.time_ns()
        self.selection = Selection(request, _has_header)
        self.subscribers: dict[str, Subscriber] = {}
        # Whether anything has come but transforms and latched messages.
        self.has_messages = False
        # rclpy declares the parameter as false, so only the overrides show whether it was given.
        given = node._parameter_overrides.get("use_sim_time")
        self.use_sim_time: bool | None = given and bool(given.value)
        self._others = ExternalTopics(node.get_publishers_info_by_topic)
        self._arrivals: list[Arrival] = []
        self._streaming: set[str] = set()
        self._start_ends_s = math.inf
        self._has_system_stamps = False
        self._clock_ns = self._first_clock_ns = 0
        self._clock = Subscriber(node.inbox, topics.CLOCK, cdr.CLOCK, offer=Offer(reliable=False))
        self._clock.registerCallback(self._on_clock)
        self._timer = node.every(_DISCOVER_EVERY_S, self._discover)
        self._remind_s = time.monotonic() + REMIND_S
        check_for_type_support(get_message(cdr.IMAGE))  # loading it would delay the first sensor
        self._subscribe({name: cdr.TF for name in (topics.TF, topics.TF_STATIC) if considers(name)})

    @property
    def has_started(self) -> bool:
        """Says whether the start-up period is over. It follows the first message, and gives the
        other sensors' topics time to appear."""
        return time.monotonic() > self._start_ends_s

    def is_quiet(self, for_s: float) -> bool:
        """Says whether no new topic has appeared for this long."""
        return time.monotonic() - self._changed_s > for_s

    def settle(self) -> None:
        """Decides whether to use /clock or the system clock. Raises BadInputError if the user's
        choice of topics cannot be met."""
        if self.use_sim_time is None:
            has_clock = self._clock_ns or self._node.count_publishers(topics.CLOCK)
            self.use_sim_time = bool(has_clock) and not self._has_system_stamps
        self.selection.check_options()

    def take(self) -> list[Arrival]:
        """Returns the messages that have come since the last call."""
        arrivals, self._arrivals = self._arrivals, []
        return arrivals

    def drain(self) -> None:
        """Receives the messages that still wait in the subscriptions' queues, at the end of a
        recording."""
        self._node.inbox.deliver(SMALL_QUEUE_DEPTH)

    def history_among(self, arrivals: Sequence[Arrival]) -> list[bool]:
        """Says, for each of the first arrivals, whether it is an old message that a transient-local
        publisher sent before we started. Each topic's newest message does not count as old. Ages
        are differences on the publisher's own clock, since that may be offset from ours."""
        newest = {arrival.topic: arrival for arrival in arrivals}

        def was_sent_before(arrival: Arrival, system_ns: int) -> bool:
            subscriber, last = self.subscribers[arrival.topic], newest[arrival.topic]
            is_kept = arrival is last or arrival.topic == topics.TF_STATIC
            has_history = subscriber.is_durable and subscriber.most_publishers == 1
            latest_ns = last.system_ns - (last.sent_ns - arrival.sent_ns)
            return has_history and not is_kept and latest_ns < system_ns

        has_any = any(was_sent_before(arrival, self.started_ns) for arrival in arrivals)
        marks = [
            has_any and was_sent_before(arrival, self.subscribers[arrival.topic].subscribed_ns)
            for arrival in arrivals
        ]
        counts = Counter(
            one.topic for one, is_old in zip(arrivals, marks, strict=True) if not is_old
        )
        self._streaming = {topic for topic, count in counts.items() if count > 1}
        return marks

    def is_latched(self, topic: str) -> bool:
        """Says whether a topic is latched, so that its last message stays valid. A sensor's topic
        never counts as latched."""
        kind = self.selection.streams[topic].kind
        is_state = kind in _STATE_KINDS and topic not in self._streaming
        return topic == topics.TF_STATIC or (self.subscribers[topic].is_durable and is_state)

    def remind(self) -> None:
        """Logs which requested topics are still missing, at most once every few seconds."""
        if time.monotonic() < self._remind_s:
            return
        self._remind_s = time.monotonic() + REMIND_S
        missing = self.selection.missing()
        if missing or not self.selection.plan.reference:
            awaited = ", ".join(missing) or "an image or a point cloud"
            self._node.get_logger().warning(f"Waiting for {awaited}.")

    def now_ns(self) -> int:
        return self._clock_ns if self.use_sim_time else time.time_ns()

    def time_of(self, arrival: Arrival) -> int:
        """Returns the time at which a message arrived, on /clock or on the system clock. One that
        came before the first /clock gets its own stamp, or 0 if it has none. That stamp is capped
        at the first /clock's time, since the sensor may be on another clock."""
        if self.use_sim_time:
            stamp_ns = max(arrival.stamp_ns or 0, 0)
            return arrival.clock_ns or min(stamp_ns, self._first_clock_ns or stamp_ns)
        return arrival.system_ns

    def lost(self) -> dict[str, Reported]:
        has_rate = self.selection.has_rate
        return {name: one.lost(has_rate=has_rate(name)) for name, one in self.subscribers.items()}

    def skipped(self) -> dict[str, SkippedTopic]:
        return self.selection.skipped() | {
            name: SkippedTopic(type=one.second_type, reason="second_type")
            for name, one in self.subscribers.items()
            if one.second_type
        }

    def close(self, *, keep_clock: bool = False) -> None:
        self._node.destroy_timer(self._timer)
        for subscriber in self.subscribers.values():
            subscriber.close()
        if not keep_clock:
            self._clock.close()

    def _discover(self) -> None:
        names = []
        for topic, (type_name, *_) in self._node.get_topic_names_and_types():
            try:
                validate_full_topic_name(topic)
            except InvalidTopicNameException:
                if self._considers(topic):
                    self.selection.skip_invalid(topic, type_name)
            else:
                names.append(topic)
        types = {
            topic: publisher.topic_type
            for topic in self._others.among(names)
            if topic not in self.selection.streams and self._considers(topic)
            for publisher in self._node.get_publishers_info_by_topic(topic)
        }
        if types:
            self._subscribe(types)

    def _subscribe(self, types: dict[str, str]) -> None:
        self._changed_s = time.monotonic()
        listened_ns = time.time_ns() - self.started_ns
        for topic in self.selection.add(types):
            if self._only_sensors and self.selection.is_stored_only(topic):
                continue
            gaps = SequenceGaps(is_late=listened_ns > _START_S * 1e9)
            type_name = self.selection.streams[topic].type
            subscriber = Subscriber(
                self._node.inbox, topic, type_name, gaps=gaps, started_ns=self.started_ns
            )
            subscriber.registerCallback(partial(self._on_message, topic))
            self.subscribers[topic] = subscriber

    def _on_clock(self, data: bytes) -> None:
        self._clock_ns = max(cdr.peek_stamp_ns(data), 0)
        self._first_clock_ns = self._first_clock_ns or self._clock_ns

    def _on_message(self, topic: str, data: bytes) -> None:
        self.selection.hear(topic, data)
        subscriber, stamp_ns, now_ns = self.subscribers[topic], None, time.time_ns()
        if self.selection.has_rate(topic):
            with suppress(*cdr.MALFORMED):
                stamp_ns = cdr.peek_stamp_ns(data)
        arrival = Arrival(topic, data, stamp_ns, subscriber.sent_ns, now_ns, self._clock_ns)
        self._arrivals.append(arrival)
        is_state = subscriber.is_durable and self.selection.streams[topic].kind in _STATE_KINDS
        self.has_messages |= not is_state and subscriber.type != cdr.TF
        wait_s = _START_WITHOUT_SENSORS_S if is_state else _START_S
        self._start_ends_s = min(self._start_ends_s, time.monotonic() + wait_s)
        self._has_system_stamps |= abs((stamp_ns or 0) - now_ns) < _NEAR_SYSTEM_TIME_NS


def _has_header(type_name: str) -> bool | None:
    """Says whether a type starts with a header, or returns None if it is not installed."""
    try:
        fields = get_message(type_name).get_fields_and_field_types()
    except (ImportError, AttributeError, ValueError):
        return None
    return next(iter(fields.values()), None) == "std_msgs/Header"
