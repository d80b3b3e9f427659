"""Holds a run or a replay at each frame until the user's nodes have answered it. An answer is a
message on a topic that the `wait_for` parameter names, such as a detector's output."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rclpy.duration import Duration
from rclpy.exceptions import InvalidTopicNameException, NameValidationException
from rclpy.node import NodeNameNonExistentError
from rclpy.publisher import Publisher
from rclpy.validate_topic_name import validate_topic_name

from carla_sync.errors import BadInputError, CarlaSyncError, Option
from carla_sync.messages import cdr, topics
from carla_sync.messages.kinds import Kind, kind_of
from carla_sync.nodes.base import BaseNode, relative
from carla_sync.nodes.subscriptions import Subscriber
from carla_sync.recording.plan import PlannedTopic, SyncPlan

# A reader may learn of a writer later than the writer of it, and a node subscribes topic by topic.
SETTLE_S = 1.0
# A node that already has its publisher gets this long to subscribe. It may be loading a model.
_SUBSCRIBING_S = 10.0
# No acknowledgement says that a listener has put a transform in its buffer.
_TF_ACKNOWLEDGED = Duration(seconds=0.1)
_TF_HEAD_START_S = 0.02
# Nearly every node has these, and no frame comes through them.
_COMMON_TOPICS = (
    "/clock",
    "/diagnostics",
    "/parameter_events",
    "/rosout",
    topics.TF,
    topics.TF_STATIC,
)

Listener = Callable[[Any], None]


class Lockstep:
    """Waits, after each frame of sensor data, until the user's nodes have published on every topic
    in the `wait_for` parameter. Call `find` and `connect`, and then for each tick `begin_tick`,
    `announce` before each message, and `wait`. `check` runs throughout every wait, and can end it
    by raising."""

    def __init__(self, node: BaseNode, check: Callable[[], None]) -> None:
        self._node, self._check = node, check
        names = node.declare_names(
            "wait_for",
            "Output topics of your own nodes. After each frame, the run waits for a message on "
            "each.",
        )
        description = "Seconds to wait for each message on a wait_for topic. 0 is no limit."
        self.timeout_s = node.declare("wait_timeout_s", 60.0, description) or math.inf
        self._awaited = [_AwaitedTopic(node, name) for name in dict.fromkeys(names)]
        self._tf: Publisher | None = None
        self._tf_is_fresh = False

    @property
    def topics(self) -> list[str]:
        return [one.topic for one in self._awaited]

    def leads(self, topic: str) -> bool:
        return any(one.lead == topic for one in self._awaited)

    def find(self, listeners: Mapping[str, Listener]) -> None:
        """Subscribes to each `wait_for` topic once it has a publisher. `listeners` are callbacks
        for some of those topics. They share our subscription, because a second one might get the
        message a tick later."""
        for one in self._awaited:
            self._wait(one.subscribe_if_published, one.describe_absence)
            one.listener = listeners.get(one.topic)

    def connect(
        self,
        planned: Sequence[PlannedTopic],
        tf: Publisher | None,
        reference: str | None,
        sync: SyncPlan | None = None,
    ) -> None:
        """Waits until the nodes that publish the `wait_for` topics have subscribed to our sensors,
        and works out after which sensor messages to wait for each node. `sync` holds the sync
        node's settings, if one is running."""
        if not self._awaited:
            return
        node, self._tf = self._node, tf
        sources = {node.resolve_topic_name(relative(t.name)): t for t in planned}
        aligned = node.resolve_topic_name("sync") + "/" if sync else None

        def unsubscribed() -> list[str]:
            return [one.topic for one in self._awaited if not one.trace(sources, aligned)]

        def describe() -> str:
            return f"the node that publishes {', '.join(unsubscribed())} to subscribe to a sensor"

        node.spin_until(lambda: not unsubscribed(), _SUBSCRIBING_S, describe, self._check)
        node.spin_until(lambda: False, SETTLE_S, check=self._check)
        for one in self._awaited:
            one.trace(sources, aligned)
            one.choose_frames(planned, reference, sync)

    def begin_tick(self) -> None:
        """Discards the messages received so far on the `wait_for` topics, so that none is mistaken
        for the response to the coming tick."""
        self._tf_is_fresh = True
        for one in self._awaited:
            if not one.due:
                self._node.inbox.deliver()
                one.heard.clear()

    def announce(self, topic: PlannedTopic, stamp_ns: int) -> None:
        """Registers a sensor message that is about to be published, so that `wait` waits for the
        user's nodes to respond to it. Before a tick's first image or cloud, it gives that tick's
        /tf time to arrive."""
        if self._tf and self._tf_is_fresh and (_shows_scene(topic) or self.leads(topic.name)):
            self._tf_is_fresh = False
            if self._tf.get_subscription_count():
                self._tf.wait_for_all_acked(_TF_ACKNOWLEDGED)
                time.sleep(_TF_HEAD_START_S)
        for one in self._awaited:
            one.note(topic.name, stamp_ns)

    def wait(self) -> None:
        for one in self._awaited:
            self._wait(one.has_answered, one.describe_wait)
            one.due.clear()

    def _wait(self, done: Callable[[], bool], what: Callable[[], str]) -> None:
        if not self._node.spin_until(done, self.timeout_s, what, self._check):
            raise CarlaSyncError(
                f"Timed out after {self.timeout_s:g} s waiting for {what()}; check that node, or "
                "allow it more time.",
                Option("wait_timeout_s"),
            )


def _shows_scene(topic: PlannedTopic) -> bool:
    return kind_of(topic.type) in (Kind.IMAGE, Kind.CLOUD)


class _AwaitedTopic:
    """Tracks one `wait_for` topic, and the frames for which the user's node has not yet published
    on it."""

    def __init__(self, node: BaseNode, name: str) -> None:
        try:
            validate_topic_name(name)
        except InvalidTopicNameException:
            raise BadInputError(f"Bad wait_for {name!r}; give the name of a topic.") from None
        self._node = node
        self.topic: str = node.resolve_topic_name(name)
        self.listener: Listener | None = None
        self.lead: str | None = None
        # For each frame that is yet to be answered, the stamps that would do.
        self.due: list[list[int]] = []
        # The stamp of each message since, or None where it has no header.
        self.heard: list[int | None] = []
        self._inputs: list[PlannedTopic] = []
        # The other topics that its nodes subscribe to.
        self._other_inputs: set[str] = set()
        self._takes_aligned = False
        self._sync: SyncPlan | None = None

    def subscribe_if_published(self) -> bool:
        offers = self._node.get_publishers_info_by_topic(self.topic)
        if not offers:
            return False
        try:
            subscriber = Subscriber(self._node.inbox, self.topic, offers[0].topic_type, raw=False)
        except (ImportError, AttributeError):
            raise BadInputError(
                f"{self.topic} is a {offers[0].topic_type}, which is not installed here; source "
                "the workspace that has it."
            ) from None
        subscriber.registerCallback(self._hear)
        return True

    def trace(self, sources: Mapping[str, PlannedTopic], aligned: str | None) -> bool:
        """Walks the ROS graph upstream from this topic, through any number of nodes, and says
        whether it is computed from a topic that we publish."""
        seen, to_visit = {self.topic, *_COMMON_TOPICS}, [self.topic]
        self._inputs = []
        while to_visit:
            for topic in sorted(self._read_by_publishers_of(to_visit.pop()) - seen):
                seen.add(topic)
                if aligned and topic.startswith(aligned):
                    self._takes_aligned = True
                elif topic not in sources:
                    to_visit.append(topic)
                    self._other_inputs.add(topic)
                elif sources[topic].rate_hz:
                    self._inputs.append(sources[topic])
        return self._takes_aligned or bool(self._inputs)

    def choose_frames(
        self, planned: Sequence[PlannedTopic], reference: str | None, sync: SyncPlan | None
    ) -> None:
        """Chooses the sensor after whose messages we wait for this `wait_for` topic, among the
        sensors that the topic's node subscribes to. It prefers the reference sensor, then images
        and clouds, and then the slowest input."""
        log = self._node.get_logger()
        if self._takes_aligned and sync:
            self._sync, self._synchroniser = sync, sync.synchroniser()
            self.lead = sync.reference
            log.info(
                f"The run waits for a message on {self.topic} after each complete synchronised "
                "frame."
            )
            return
        if not self._inputs:
            others = ", ".join(sorted(self._other_inputs)) or "no topic"
            ours = ", ".join(topic.name for topic in planned if _shows_scene(topic)) or "no topic"
            log.warning(
                f"The node that publishes {self.topic} subscribes to none of this run's sensors. "
                f"It subscribes to {others}, and the run has images or clouds on {ours}."
            )
        self.lead = min(
            self._inputs or planned,
            key=lambda t: (t.name != reference, not _shows_scene(t), t.rate_hz or math.inf),
        ).name
        log.info(f"The run waits for a message on {self.topic} after each message of {self.lead}.")

    def note(self, topic: str, stamp_ns: int) -> None:
        if not self._sync:
            if topic == self.lead:
                self.due.append([stamp_ns])
        elif topic in self._sync.streams:
            # The sync node publishes a frame only once every stream has reached it.
            for frame in self._synchroniser.add(topic, stamp_ns):
                if frame.complete:
                    self.due.append([frame.reference_stamp_ns, *frame.stamps_ns.values()])

    def has_answered(self) -> bool:
        if not self._unanswered():
            return True
        if self._node.count_publishers(self.topic):
            return False
        self._node.inbox.deliver()  # it may have left straight after its last answer
        if self._unanswered():
            raise CarlaSyncError(f"The node that publishes {self.topic} is gone; see its output.")
        return True

    def describe_absence(self) -> str:
        return f"a publisher of {self.topic}"

    def describe_wait(self) -> str:
        what = f"{self.topic} to answer the frame at {self._unanswered()[0][0] / 1e9:.9f} s"
        if self.heard and self.heard[-1] is not None:
            what += f" (its last message is stamped {self.heard[-1] / 1e9:.9f} s)"
        return what

    def _unanswered(self) -> list[list[int]]:
        still_due = self.due[self.heard.count(None) :]
        return [stamps_ns for stamps_ns in still_due if set(stamps_ns).isdisjoint(self.heard)]

    def _hear(self, message: Any) -> None:
        header = getattr(message, "header", message)
        self.heard.append(cdr.stamp_ns_of(header) if hasattr(header, "stamp") else None)
        if self.listener:
            self.listener(message)

    def _read_by_publishers_of(self, topic: str) -> set[str]:
        found = set()
        for offer in self._node.get_publishers_info_by_topic(topic):
            # A publisher is discovered before its node's name is.
            with suppress(NodeNameNonExistentError, NameValidationException, RuntimeError):
                found |= {
                    name
                    for name, _ in self._node.get_subscriber_names_and_types_by_node(
                        offer.node_name, offer.node_namespace
                    )
                }
        return found
