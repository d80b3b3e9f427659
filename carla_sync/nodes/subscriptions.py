"""Subscribes to topics with the QoS that their publishers offer. All our nodes use this."""

import heapq
import time
from collections import OrderedDict
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import message_filters
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.node import Node, SubscriptionEventCallbacks  # its own module is renamed in Jazzy
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.serialization import deserialize_message
from rclpy.subscription import Subscription
from rclpy.waitable import NumberOfEntities, Waitable
from rosidl_runtime_py.utilities import get_message

from carla_sync.messages import topics
from carla_sync.messages.kinds import Kind, kind_of
from carla_sync.sync.losses import Reported, SequenceGaps

LARGE_QUEUE_DEPTH = 50
SMALL_QUEUE_DEPTH = 2000
_BATCH_SIZE = 32
_REMEMBERED_MESSAGES = 4096


class Offer(NamedTuple):
    """Holds the two QoS policies that decide whether a subscription matches a publisher."""

    reliable: bool = True
    durable: bool = False

    def qos(self, depth: int) -> QoSProfile:
        qos = QoSProfile(depth=depth)
        if not self.reliable:
            qos.reliability = ReliabilityPolicy.BEST_EFFORT
        if self.durable:
            qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
        return qos


LATCHED = Offer(durable=True)


class _Taken(NamedTuple):
    sent_ns: int
    subscriber: "Subscriber"
    data: bytes


class _EventsOnly(ReentrantCallbackGroup):
    """Lets the executor handle a subscription's QoS events but not its messages, which `Inbox`
    takes in batches."""

    def can_execute(self, entity: Any) -> bool:
        return not isinstance(entity, Subscription)


class Inbox(Waitable):
    """Delivers the messages of a node's subscribers in batches, in the order they were sent.

    Left to itself, rclpy's executor builds a new wait set for each message, which takes a third of
    a core at 1 kHz. On Humble it also drops the time of sending, which we need.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(_EventsOnly())
        self.node = node
        self.subscribers: list[Subscriber] = []
        self._indices: list[int] = []
        node.add_waitable(self)

    def deliver(self, batch_size: int = _BATCH_SIZE) -> bool:
        """Runs the callbacks of the messages that have arrived, and says whether there were any."""
        batches = [batch for one in self.subscribers if (batch := one.take(batch_size))]
        for sent_ns, subscriber, data in heapq.merge(*batches, key=attrgetter("sent_ns")):
            subscriber.sent_ns = sent_ns
            subscriber.callback(data)
        return bool(batches)

    def follow_publishers(self) -> None:
        for subscriber in self.subscribers:
            subscriber.follow_publishers()

    def get_num_entities(self) -> NumberOfEntities:
        return NumberOfEntities(num_subs=sum(len(one.by_offer) for one in self.subscribers))

    def add_to_wait_set(self, wait_set: Any) -> None:
        handles = (sub.handle for one in self.subscribers for sub in one.by_offer.values())
        self._indices = list(map(wait_set.add_subscription, handles))

    def is_ready(self, wait_set: Any) -> bool:
        return any(wait_set.is_ready("subscription", index) for index in self._indices)

    def take_data(self) -> None:
        """Does nothing, because `execute` takes the messages itself."""

    async def execute(self, _taken: None) -> None:
        self.deliver()


class Subscriber(message_filters.Subscriber):
    """Subscribes to every publisher of a topic, whatever its QoS, as a message_filters source.

    A subscription that asks for more than a publisher offers gets nothing, and one that asks for
    less loses messages. So there is one subscription for each QoS that the publishers offer, unless
    `offer` fixes the QoS. Callbacks get each message once: as serialised bytes if `raw`, and
    otherwise deserialised.
    """

    def __init__(
        self,
        inbox: Inbox,
        topic: str,
        type_name: str,
        *,
        raw: bool = True,
        offer: Offer | None = None,
        depth: int | None = None,
        gaps: SequenceGaps | None = None,
        started_ns: int = 0,
    ) -> None:
        """Subscribes to the topic. If `gaps` is given, it counts the messages that are lost after
        `started_ns`, the start of the recording."""
        is_large = kind_of(type_name) in (Kind.IMAGE, Kind.CLOUD)
        self._depth = depth or (LARGE_QUEUE_DEPTH if is_large else SMALL_QUEUE_DEPTH)
        self._started_ns = started_ns
        self.node, self.topic, self.type = inbox.node, topic, type_name
        self.subscribed_ns = time.time_ns()
        # When the message that is being delivered was sent, on its publisher's system clock.
        self.sent_ns = 0
        self.most_publishers = 0
        self.second_type: str | None = None
        self._inbox, self._raw, self._fixed_offer, self._gaps = inbox, raw, offer, gaps
        self._kind = get_message(type_name)
        self._lost: dict[Offer, int] = {}
        self._seen: OrderedDict[tuple[int, int], Offer] = OrderedDict()
        first = offer or max(self._offers(), default=Offer(durable=topic == topics.TF_STATIC))
        super().__init__(self.node, self._kind, topic, **self._options(first))
        self.by_offer: dict[Offer, Subscription] = {first: self.sub}
        self.follow_publishers()
        inbox.subscribers.append(self)

    @property
    def is_durable(self) -> bool:
        return any(offer.durable for offer in self.by_offer)

    def follow_publishers(self) -> None:
        if self._fixed_offer:
            return
        for offer in self._offers() - self.by_offer.keys():
            self.by_offer[offer] = self.node.create_subscription(
                self._kind, self.topic, self.callback, **self._options(offer)
            )

    def take(self, most: int) -> list[_Taken]:
        taken = []
        for offer, subscription in self.by_offer.items():
            for _ in range(most):
                if (found := subscription.handle.take_message(self._kind, True)) is None:
                    break
                data, sent_ns = found[0], found[1]["source_timestamp"]
                if self._gaps and (number := found[1].get("publication_sequence_number")):
                    self._gaps.add(number, sent_ns, time.time_ns() - self._started_ns)
                # A reliable publisher reaches a best-effort subscription too.
                if self._seen.setdefault((sent_ns, len(data)), offer) == offer:
                    taken.append(_Taken(sent_ns, self, data))
                if len(self._seen) > _REMEMBERED_MESSAGES:
                    self._seen.popitem(last=False)
        return taken

    def callback(self, data: bytes) -> None:
        self.signalMessage(data if self._raw else deserialize_message(data, self._kind))

    def lost(self, *, has_rate: bool) -> Reported:
        """Returns how many messages are known to be lost, from the middleware's events and from
        gaps in sequence numbers. It is zero unless the subscriber was created with `gaps`."""
        if not self._gaps or len(self.by_offer) != 1:  # the other subscription may have got them
            return Reported()
        # Only sequence numbers show what our own queue dropped, and rclpy does not say whose.
        found = self._gaps.reported(has_rate=has_rate) if self.most_publishers == 1 else Reported()
        return found._replace(total=max(found.total, sum(self._lost.values())))

    def close(self) -> None:
        self._inbox.subscribers.remove(self)
        for subscription in self.by_offer.values():
            self.node.destroy_subscription(subscription)

    def _offers(self) -> set[Offer]:
        publishers = self.node.get_publishers_info_by_topic(self.topic)
        self.most_publishers = max(self.most_publishers, len(publishers))
        offers = set()
        for publisher in publishers:
            if publisher.topic_type != self.type:
                self.second_type = publisher.topic_type
                continue
            qos = publisher.qos_profile
            durable = qos.durability == DurabilityPolicy.TRANSIENT_LOCAL and self.topic != topics.TF
            offers.add(Offer(qos.reliability == ReliabilityPolicy.RELIABLE, durable))
        return offers

    def _options(self, offer: Offer) -> dict[str, Any]:
        events = SubscriptionEventCallbacks(use_default_callbacks=False)
        if self._gaps:
            events.message_lost = partial(self._count_lost, offer)
        return {
            "qos_profile": offer.qos(self._depth),
            "callback_group": self._inbox.callback_group,
            "event_callbacks": events,
            "raw": True,
        }

    def _count_lost(self, offer: Offer, event: Any) -> None:
        self._lost[offer] = event.total_count
