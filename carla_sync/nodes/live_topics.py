"""Subscribes to other people's topics as they appear, and takes their messages."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from rclpy.callback_groups import CallbackGroup
from rclpy.node import SubscriptionEventCallbacks  # its own module is renamed in Jazzy
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription
from rclpy.type_support import check_for_type_support
from rosgraph_msgs.msg import Clock
from rosidl_runtime_py.utilities import get_message

from carla_sync.dataset.catalogue import SENSOR_KINDS
from carla_sync.messages import cdr, topics
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.pacing import CLOCK
from carla_sync.nodes.selection import OthersTopics, Selection
from carla_sync.nodes.subscriptions import CLOCK_QOS, given_use_sim_time, queue_depth
from carla_sync.recording.plan import LiveRequest, PlannedTopic
from carla_sync.recording.sidecar import SkippedTopic
from carla_sync.sync.losses import Reported, SequenceGaps

# A driver may publish at once, so new topics are looked for far more often than new publishers.
_NEW_TOPICS_S, _NEW_PUBLISHERS_S = 0.02, 0.5
_EXECUTOR_S, _IDLE_S, _REMIND_S = 0.05, 0.005, 5.0
_MOST_AT_ONCE = 32
_MOST_REMEMBERED = 4096
# After the first sensor's message, the others get this long to show up before a choice is made.
_START_S = 2.0
_START_WITHOUT_SENSORS_S = 10.0
# Covers TAI against UTC.
_NEAR_SYSTEM_TIME_NS = 60_000_000_000


class Arrival(NamedTuple):
    topic: str
    data: bytes
    # The header's, for a topic that has a rate.
    stamp_ns: int | None
    # On the publisher's system clock, on ours, and on /clock, which is 0 until it is heard.
    sent_ns: int
    system_ns: int
    clock_ns: int


class _Offer(NamedTuple):
    reliable: bool
    durable: bool


class _NotForTheExecutor(CallbackGroup):
    """An executor would take a message without its time of sending."""

    def can_execute(self, _entity: Any) -> bool:
        return False


class Feed:
    """One topic. Asking for more than a publisher offers gets nothing, and asking for less loses
    messages, so there is a subscription for each kind of offer."""

    def __init__(self, node: BaseNode, name: str, type_name: str, started_ns: int) -> None:
        self.name, self.type, self._started_ns = name, type_name, started_ns
        self.subscribed_ns = time.time_ns()
        self.most_publishers = 0
        self.second_type: str | None = None
        self._node = node
        self._subscriptions: dict[_Offer, Subscription] = {}
        self._lost: dict[_Offer, int] = {}
        self._gaps = SequenceGaps(is_late=self.subscribed_ns - started_ns > _START_S * 1e9)
        self._taken: OrderedDict[tuple[int, int], _Offer] = OrderedDict()
        if name in (topics.TF, topics.TF_STATIC):
            self._subscribe(_Offer(reliable=True, durable=name == topics.TF_STATIC))
        self.follow_publishers()

    @property
    def is_durable(self) -> bool:
        return any(offer.durable for offer in self._subscriptions)

    def lost(self, *, has_rate: bool) -> Reported:
        """As the middleware counts them. With two subscriptions, the other may have got them."""
        if len(self._subscriptions) != 1:
            return Reported()
        # Only the numbers show what our own queue dropped, and rclpy does not say whose they are.
        found = self._gaps.reported(has_rate=has_rate) if self.most_publishers == 1 else Reported()
        return found._replace(total=max(found.total, sum(self._lost.values())))

    def follow_publishers(self) -> None:
        publishers = self._node.get_publishers_info_by_topic(self.name)
        self.most_publishers = max(self.most_publishers, len(publishers))
        for publisher in publishers:
            if publisher.topic_type != self.type:
                self.second_type = publisher.topic_type
                continue
            qos = publisher.qos_profile
            is_durable = qos.durability == DurabilityPolicy.TRANSIENT_LOCAL
            offer = _Offer(
                qos.reliability == ReliabilityPolicy.RELIABLE, is_durable and self.name != topics.TF
            )
            if offer not in self._subscriptions:
                self._subscribe(offer)

    def take(self, most: int) -> Iterable[tuple[bytes, int]]:
        """Each message once, with its time of sending."""
        for offer, subscription in self._subscriptions.items():
            for _ in range(most):
                with subscription.handle:
                    found = subscription.handle.take_message(subscription.msg_type, True)
                if found is None:
                    break
                data, sent_ns = found[0], found[1]["source_timestamp"]
                if number := found[1].get("publication_sequence_number"):
                    self._gaps.add(number, sent_ns, time.time_ns() - self._started_ns)
                if self._taken.setdefault((sent_ns, len(data)), offer) == offer:
                    yield data, sent_ns
                if len(self._taken) > _MOST_REMEMBERED:
                    self._taken.popitem(last=False)

    def _subscribe(self, offer: _Offer) -> None:
        qos = QoSProfile(depth=queue_depth(self.type))
        if not offer.reliable:
            qos.reliability = ReliabilityPolicy.BEST_EFFORT
        if offer.durable:
            qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
        events = SubscriptionEventCallbacks(
            message_lost=partial(self._count_lost, offer), use_default_callbacks=False
        )
        self._subscriptions[offer] = _subscription(
            self._node, get_message(self.type), self.name, qos, raw=True, event_callbacks=events
        )

    def _count_lost(self, offer: _Offer, event: Any) -> None:
        self._lost[offer] = event.total_count


def _subscription(node: BaseNode, kind: Any, name: str, qos: QoSProfile, **options: Any) -> Any:
    """Its events are left to the executor, and its messages are not."""
    subscription = node.create_subscription(kind, name, lambda _: None, qos, **options)
    subscription.callback_group = _NotForTheExecutor()
    return subscription


class LiveTopics:
    def __init__(self, node: BaseNode, request: LiveRequest) -> None:
        self._node = node
        self.started_ns = time.time_ns()
        self.selection = Selection(request, _has_header)
        self._others = OthersTopics(node.get_publishers_info_by_topic)
        self.feeds: dict[str, Feed] = {}
        self.use_sim_time = given_use_sim_time(node)
        self._clock = _subscription(node, Clock, CLOCK, CLOCK_QOS)
        self._clock_ns = 0
        self._due_s: dict[Callable[[], None], float] = {self._remind: time.monotonic() + _REMIND_S}
        check_for_type_support(get_message(cdr.IMAGE))  # loading it would delay the first sensor
        self._add({topics.TF: cdr.TF, topics.TF_STATIC: cdr.TF})

    def start(self, receive: Callable[[Arrival], None]) -> None:
        """Takes the first moments' messages, and then settles the time base. Raises BadInputError
        if the request cannot be met."""
        end_s, on_system_time = float("inf"), False
        while time.monotonic() < end_s and not self._node.stop.is_set():
            for arrival in self.take():
                receive(arrival)
                kind = self.selection.streams[arrival.topic].kind
                is_latched = self.feeds[arrival.topic].is_durable and kind not in SENSOR_KINDS
                wait_s = _START_WITHOUT_SENSORS_S if is_latched else _START_S
                end_s = min(end_s, time.monotonic() + wait_s)
                lead_ns = (arrival.stamp_ns or 0) - arrival.system_ns
                on_system_time |= abs(lead_ns) < _NEAR_SYSTEM_TIME_NS
        if self.use_sim_time is None:
            has_clock = self._clock_ns or self._node.count_publishers(CLOCK)
            self.use_sim_time = bool(has_clock) and not on_system_time
        self.selection.require_one_reading()

    def take(self) -> list[Arrival]:
        """What has arrived, after a short wait if that is nothing."""
        self._every(_NEW_TOPICS_S, self._find_topics)
        self._every(_NEW_PUBLISHERS_S, self._follow_publishers)
        self._every(_EXECUTOR_S, self._spin)
        self._every(_REMIND_S, self._remind)
        if not (arrivals := self._arrivals(lambda _: _MOST_AT_ONCE)):
            time.sleep(_IDLE_S)
        return arrivals

    def take_last(self) -> list[Arrival]:
        """All that the queues hold, and the middleware's last counts."""
        arrivals = self._arrivals(queue_depth)
        for _ in range(2 * len(self.feeds)):
            self._spin()
        return arrivals

    def now_ns(self) -> int:
        return self._clock_ns if self.use_sim_time else time.time_ns()

    def time_of(self, arrival: Arrival) -> int:
        """A message can outrun the first /clock, and then its stamp stands in. 0 if it has none."""
        if self.use_sim_time:
            return arrival.clock_ns or max(arrival.stamp_ns or 0, 0)
        return arrival.system_ns

    def planned(self) -> list[PlannedTopic]:
        return [PlannedTopic(name=feed.name, type=feed.type) for feed in self.feeds.values()]

    def lost(self) -> dict[str, Reported]:
        has_rate = self.selection.has_rate
        return {name: feed.lost(has_rate=has_rate(name)) for name, feed in self.feeds.items()}

    def skipped(self) -> dict[str, SkippedTopic]:
        return self.selection.skipped() | {
            feed.name: SkippedTopic(type=feed.second_type, reason="second_type")
            for feed in self.feeds.values()
            if feed.second_type
        }

    def _arrivals(self, most_of_type: Callable[[str], int]) -> list[Arrival]:
        with self._clock.handle:
            if found := self._clock.handle.take_message(Clock, False):
                self._clock_ns = max(found[0].clock.sec * 10**9 + found[0].clock.nanosec, 0)
        arrivals = []
        for topic, feed in self.feeds.items():
            for data, sent_ns in feed.take(most_of_type(feed.type)):
                self.selection.hear(topic, data)
                stamp_ns = None
                if self.selection.has_rate(topic):
                    with suppress(*cdr.MALFORMED):
                        stamp_ns = cdr.peek_stamp_ns(data)
                arrivals.append(
                    Arrival(topic, data, stamp_ns, sent_ns, time.time_ns(), self._clock_ns)
                )
        return arrivals

    def _every(self, period_s: float, job: Callable[[], None]) -> None:
        if (now_s := time.monotonic()) >= self._due_s.get(job, 0):
            self._due_s[job] = now_s + period_s
            job()

    def _spin(self) -> None:
        self._node.spin_once(0)

    def _find_topics(self) -> None:
        types = {}
        for topic in self._others.among(dict(self._node.get_topic_names_and_types())):
            if topic not in self.selection.streams:
                for publisher in self._node.get_publishers_info_by_topic(topic):
                    types[topic] = publisher.topic_type
        if types:
            self._add(types)

    def _add(self, types: dict[str, str]) -> None:
        for topic in self.selection.add(types):
            type_name = self.selection.streams[topic].type
            self.feeds[topic] = Feed(self._node, topic, type_name, self.started_ns)

    def _follow_publishers(self) -> None:
        for feed in self.feeds.values():
            feed.follow_publishers()

    def _remind(self) -> None:
        awaited = self.selection.missing()
        if not (awaited or self.selection.plan.reference):
            awaited = ["an image or a point cloud"]
        if awaited:
            self._node.get_logger().warning(f"Waiting for {', '.join(awaited)}.")


def _has_header(type_name: str) -> bool | None:
    """None if the type is not installed."""
    try:
        fields = get_message(type_name).get_fields_and_field_types()
    except (ImportError, AttributeError, ValueError):
        return None
    return next(iter(fields.values()), None) == "std_msgs/Header"
