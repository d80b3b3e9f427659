"""The sync node's work, whoever publishes the streams."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Protocol

from diagnostic_msgs.msg import DiagnosticArray
from message_filters import SimpleFilter
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.serialization import deserialize_message
from rosidl_runtime_py.utilities import get_message
from sensor_msgs.msg import CompressedImage, Image

from carla_sync.messages import cdr, topics
from carla_sync.messages.status import OK, WARN, Status, encode_frame, encode_statuses
from carla_sync.nodes import flow_control
from carla_sync.nodes.base import relative
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.recording.plan import PlannedTopic, SyncPlan
from carla_sync.sync.clocks import SAME_CLOCK_NS
from carla_sync.sync.health import Health, HealthMonitor
from carla_sync.sync.synchroniser import MatchedFrame

_DEMAND_CHECK_S = 0.1
_DEPTH = 10
_MOST_HELD = 64
_MOST_HELD_BYTES = 64 << 20
_DIAGNOSTICS_EVERY_S = 1.0
_COUNTED = ("received", "unmatched", "late", "duplicate", "evicted", "jumps", "undecodable")


class MessageSource(Protocol):
    def follow(self, stream: PlannedTopic, receive: Callable[[bytes], None]) -> bool:
        """Whether `receive` gets the stream's whole messages, and not only their stamps."""

    def subscribe(self, topic: PlannedTopic, receive: Callable[[bytes], None]) -> None: ...

    def unsubscribe(self, topic: PlannedTopic) -> None: ...

    def receive_ns(self, stamp_ns: int) -> int:
        """The time at which a message with this stamp counts as having arrived."""

    def now_ns(self) -> int: ...


class FrameMatcher:
    def __init__(self, node: Node, source: MessageSource, ego: str) -> None:
        self._node, self._source, self._ego = node, source, ego
        cdr.prepare([cdr.DIAGNOSTICS])
        qos = flow_control.latched_qos(flow_control.SMALL_MESSAGE_HISTORY)
        self._frames = node.create_publisher(DiagnosticArray, relative(topics.FRAMES), qos)
        self.frames_published = 0
        self._sync: SyncPlan | None = None
        self._filter: NearestTimeSynchronizer | None = None
        self._inputs: dict[str, SimpleFilter] = {}
        # By topic.
        self._outputs: dict[str, SyncedTopic] = {}
        # By stream.
        self._companions: dict[str, list[Companion]] = {}
        self._earlier_counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._diagnostics = StreamDiagnostics(node, self._counts, source.now_ns)
        node.create_timer(_DEMAND_CHECK_S, self._follow_demand)

    def follow(self, planned: Iterable[PlannedTopic], sync: SyncPlan) -> None:
        """Again whenever there are more topics. None is ever taken away."""
        by_name = {topic.name: topic for topic in planned}
        if sync != self._sync:
            self._restart_filter(sync)
            self._diagnostics.watch({name: by_name[name].rate_hz for name in sync.streams}, sync)
        for name in sync.streams:
            stream, info = by_name[name], by_name.get(topics.camera_info_beside(name))
            if name not in self._companions:
                self._companions[name] = []
                if self._source.follow(stream, partial(self._receive, name)):
                    self._add_output(stream)
                else:
                    self._add_companion(name, stream)
            if info and stream.type in cdr.PICTURES and info.name not in self._outputs:
                self._add_companion(name, info)

    def flush(self) -> None:
        if self._filter:
            self._filter.flush()

    def _restart_filter(self, sync: SyncPlan) -> None:
        self.flush()
        for name, counts in self._filter.synchroniser.counts().items() if self._filter else ():
            self._earlier_counts[name] += counts
        self._sync, self._inputs = sync, {name: SimpleFilter() for name in sync.streams}
        self._filter = NearestTimeSynchronizer(
            list(self._inputs.values()),
            sync.limits.queue_size,
            sync.threshold_ns / 1e9,
            optional=[sync.streams.index(name) for name in sync.optional],
            offsets_ns={sync.streams.index(name): ns for name, ns in sync.offsets_ns.items()},
            max_wait_s=sync.limits.max_wait_ns / 1e9,
            max_lag_ns=sync.limits.max_lag_ns,
            names=sync.streams,
        )
        self._filter.register_frame_callback(
            lambda frame: self._diagnostics.saw_gaps(sync.gaps_ns(frame))
        )
        self._filter.register_frame_callback(partial(self._publish, sync.reference))
        self._node.get_logger().info(
            f"Matching {', '.join(sync.others) or 'nothing'} to {sync.reference}."
        )

    def _add_output(self, topic: PlannedTopic) -> "SyncedTopic":
        name = relative(topics.aligned(topic.name, self._ego))
        self._outputs[topic.name] = SyncedTopic(self._node, topic, name)
        return self._outputs[topic.name]

    def _add_companion(self, stream: str, topic: PlannedTopic) -> None:
        self._companions[stream].append(Companion(topic, self._add_output(topic), self._source))

    def _receive(self, stream: str, data: bytes) -> None:
        stamp_ns = cdr.peek_stamp_ns(data)
        self._diagnostics.saw_message(stream, stamp_ns, self._source.receive_ns(stamp_ns))
        self._inputs[stream].signalMessage(data)

    def _counts(self, stream: str) -> Counter[str]:
        now = self._filter.synchroniser.counts()[stream] if self._filter else Counter()
        undecodable = Counter(undecodable=self._outputs[stream].undecodable)
        return self._earlier_counts[stream] + now + undecodable

    def _follow_demand(self) -> None:
        for companions in self._companions.values():
            for companion in companions:
                companion.follow_demand()

    def _publish(self, reference: str, frame: MatchedFrame) -> None:
        self._frames.publish(encode_frame(frame, reference))
        self.frames_published += 1
        if not frame.complete:
            return
        for stream, stamp_ns in {reference: frame.reference_stamp_ns, **frame.stamps_ns}.items():
            companions = self._companions[stream]
            if not any(companion.topic.name == stream for companion in companions):
                self._outputs[stream].publish(frame.payloads[stream])
            for companion in companions:
                companion.matched(stamp_ns)


class SyncedTopic:
    """Publishes one topic's matched messages under /sync, at no cost until someone subscribes.
    A colour image also goes out as JPEG."""

    def __init__(self, node: Node, topic: PlannedTopic, name: str) -> None:
        self._plain = node.create_publisher(get_message(topic.type), name, _DEPTH)
        self._jpeg = None
        if topic.type == cdr.IMAGE and topic.may_be_colour:
            self._jpeg = node.create_publisher(CompressedImage, f"{name}/compressed", _DEPTH)
        # Images of which no JPEG could be made.
        self.undecodable = 0

    def is_wanted(self) -> bool:
        return any(out and out.get_subscription_count() for out in (self._plain, self._jpeg))

    def publish(self, data: bytes) -> None:
        if self._plain.get_subscription_count():
            self._plain.publish(data)
        if self._jpeg and self._jpeg.get_subscription_count():
            try:
                self._jpeg.publish(_as_jpeg(data))
            except cdr.DecodeError:
                self.undecodable += 1


def _as_jpeg(data: bytes) -> CompressedImage:
    # These bring OpenCV, which most runs never need here.
    import cv2
    from cv_bridge import CvBridge, CvBridgeError

    try:
        image, bridge = deserialize_message(data, Image), CvBridge()
        jpeg = bridge.cv2_to_compressed_imgmsg(bridge.imgmsg_to_cv2(image, "bgr8"), "jpeg")
    # cv_bridge passes on whatever NumPy and OpenCV make of a bad image.
    except (CvBridgeError, cv2.error, RuntimeError, TypeError, ValueError) as error:
        raise cdr.DecodeError(str(error)) from None
    jpeg.header = image.header
    return jpeg


class Companion:
    """A topic that shares its stamps with a matched one, as an image does with its camera_info.
    It is only subscribed to while its aligned copy is wanted."""

    def __init__(self, topic: PlannedTopic, output: SyncedTopic, source: MessageSource) -> None:
        self.topic, self._output, self._source = topic, output, source
        self._is_subscribed = False
        self._matched_ns: deque[int] = deque(maxlen=_MOST_HELD)
        self._held: dict[int, bytes] = {}

    def follow_demand(self) -> None:
        wanted = self._output.is_wanted()
        if wanted and not self._is_subscribed:
            self._source.subscribe(self.topic, self._receive)
        elif self._is_subscribed and not wanted:
            self._source.unsubscribe(self.topic)
            self._matched_ns.clear()
            self._held.clear()
        self._is_subscribed = wanted

    def matched(self, stamp_ns: int) -> None:
        if self._is_subscribed:
            self._matched_ns.append(stamp_ns)
            self._publish_ready()

    def _receive(self, data: bytes) -> None:
        self._held[cdr.peek_stamp_ns(data)] = data
        self._publish_ready()
        while len(self._held) > max(2, min(_MOST_HELD, _MOST_HELD_BYTES // len(data))):
            del self._held[next(iter(self._held))]

    def _publish_ready(self) -> None:
        """A frame can be decided before or after this topic's message arrives."""
        while self._matched_ns and self._held and self._matched_ns[0] <= next(reversed(self._held)):
            if data := self._held.get(self._matched_ns.popleft()):
                self._output.publish(data)


class StreamDiagnostics:
    """/diagnostics: one status per stream, once a second."""

    def __init__(
        self, node: Node, counts: Callable[[str], Counter[str]], now_ns: Callable[[], int]
    ) -> None:
        self._monitor = HealthMonitor()
        self._counts, self._now_ns = counts, now_ns
        self._offsets_ns: Mapping[str, int] = {}
        self._max_gaps_ns: dict[str, int] = {}
        self._warned: set[str] = set()
        self._logger = node.get_logger()
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        node.create_timer(
            _DIAGNOSTICS_EVERY_S, self._publish, clock=Clock(clock_type=ClockType.STEADY_TIME)
        )

    def watch(self, rates_hz: Mapping[str, float], sync: SyncPlan) -> None:
        """A rate of zero is not known."""
        self._monitor.watch({name: hz or None for name, hz in rates_hz.items()}, sync.reference)
        self._offsets_ns = sync.offsets_ns

    def saw_message(self, stream: str, stamp_ns: int, receive_ns: int) -> None:
        self._monitor.add(stream, stamp_ns + self._offsets_ns.get(stream, 0), receive_ns)

    def saw_gaps(self, gaps_ns: Mapping[str, int]) -> None:
        for stream, gap_ns in gaps_ns.items():
            self._max_gaps_ns[stream] = max(self._max_gaps_ns.get(stream, 0), gap_ns)

    def _publish(self) -> None:
        now_ns = self._now_ns()
        if not now_ns:
            return
        statuses = []
        for stream, health in self._monitor.check(now_ns).items():
            gap_ns = self._max_gaps_ns.pop(stream, None)
            figures = health._asdict() | {"max_gap_ms": gap_ns and gap_ns / 1e6}
            values = {k: round(v, 6) for k, v in figures.items() if isinstance(v, int | float)}
            counts = self._counts(stream)
            values |= {key: counts[key] for key in _COUNTED}
            message = "; ".join(health.problems)
            statuses.append(
                Status(f"sync: {stream}", values, WARN if message else OK, message or "OK")
            )
            if message and stream not in self._warned:
                self._logger.warning(f"{stream}: {message}.{self._advice(stream, health)}")
            (self._warned.add if message else self._warned.discard)(stream)
        if statuses:
            self._publisher.publish(encode_statuses(now_ns, "", statuses))

    def _advice(self, stream: str, health: Health) -> str:
        if health.offset_s is None or abs(health.offset_s) * 1e9 <= SAME_CLOCK_NS:
            return ""
        offset_s = self._offsets_ns.get(stream, 0) / 1e9 - health.offset_s
        return f" Going by arrival times, offsets:={stream}={offset_s:.3f} would match it."
