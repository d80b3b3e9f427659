"""The sync node: matches the streams and publishes frames, aligned streams and diagnostics."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

from diagnostic_msgs.msg import DiagnosticArray
from message_filters import Subscriber
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.serialization import deserialize_message
from rosidl_runtime_py.utilities import get_message
from sensor_msgs.msg import CompressedImage, Image

from carla_sync.messages import cdr, topics
from carla_sync.messages.status import OK, WARN, Status, encode_frame, encode_statuses
from carla_sync.nodes import flow_control
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.nodes.runner import NodeRunner
from carla_sync.nodes.subscriptions import BridgedSource, LiveSource, MessageSource
from carla_sync.recording.plan import PlannedTopic, RunPlan
from carla_sync.sync.health import HealthMonitor
from carla_sync.sync.synchroniser import MatchedFrame, Synchroniser

_RECORDER_TIMEOUT_S = 120.0
_DEMAND_CHECK_S = 0.1
_DEPTH = 10
_MOST_HELD = 64
_MOST_HELD_BYTES = 64 << 20
_DIAGNOSTICS_EVERY_S = 1.0
_COUNTED = ("received", "unmatched", "late", "duplicate", "evicted", "jumps")


def run(runner: NodeRunner) -> None:
    if runner.parameter("live", False):
        _run_live(runner)
        return
    ending = flow_control.LatchedPublisher(runner, flow_control.SyncEnd, "sync")
    follower = flow_control.Follower(runner, "sync")
    start = follower.start.wait()
    if start is None:
        return
    matcher = FrameMatcher(runner.node, start.plan, BridgedSource(runner, follower))
    follower.follow()
    matcher.filter.flush()
    ending.publish(flow_control.SyncEnd(frames=matcher.frames_published))
    # Only this process can resend its frames to the recorder.
    recorder = flow_control.private_topic(flow_control.Acknowledgement, "recorder")
    runner.spin_until(lambda: not runner.node.count_publishers(recorder), _RECORDER_TIMEOUT_S)


def _run_live(runner: NodeRunner) -> None:
    # The catalogue brings OpenCV, which a simulated run never needs here.
    from carla_sync.nodes.discovery import LiveCatalogue, discover_plan

    live = LiveCatalogue(runner)
    plan = discover_plan(runner, live)
    if plan is None:
        return
    flow_control.LatchedPublisher(runner, RunPlan, "sync").publish(plan)
    source = LiveSource(runner, on_simulated_time=plan.on_simulated_time)
    matcher = FrameMatcher(runner.node, plan, source)
    live.warn_of_newcomers()
    while not runner.stop.is_set():
        runner.take_all(0.1)
    matcher.filter.flush()


class FrameMatcher:
    """The node's work, whoever publishes the streams."""

    def __init__(self, node: Node, plan: RunPlan, source: MessageSource) -> None:
        self._source = source
        self._reference = plan.sync.reference
        qos = flow_control.latched_qos(flow_control.SMALL_MESSAGE_HISTORY)
        self._frames = node.create_publisher(DiagnosticArray, topics.FRAMES, qos)
        self.frames_published = 0
        self._outputs: dict[str, SyncedTopic] = {}
        self._companions: dict[str, list[Companion]] = {}
        by_name = {topic.name: topic for topic in plan.topics}
        inputs = []
        for name in plan.sync.streams:
            stream, info = by_name[name], by_name.get(topics.camera_info_beside(name))
            lead = source.lead(stream)
            companions = [info] if info and stream.type in cdr.PICTURES else []
            if lead is stream:
                self._outputs[name] = SyncedTopic(node, stream)
            else:
                companions.append(stream)
            self._companions[name] = [Companion(node, topic, source) for topic in companions]
            inputs.append(source.subscribe(lead))
            inputs[-1].registerCallback(self._saw, name)
        self.filter = NearestTimeSynchronizer(
            inputs,
            plan.sync.limits.queue_size,
            plan.sync.threshold_ns / 1e9,
            optional=[plan.sync.streams.index(name) for name in plan.sync.optional],
            max_wait_s=plan.sync.limits.max_wait_ns / 1e9,
            max_lag_ns=plan.sync.limits.max_lag_ns,
            names=plan.sync.streams,
        )
        self._diagnostics = StreamDiagnostics(node, plan, self.filter.synchroniser, source.now_ns)
        self.filter.register_frame_callback(self._diagnostics.saw_frame)
        self.filter.register_frame_callback(self._publish)
        node.create_timer(_DEMAND_CHECK_S, self._follow_demand)

    def _saw(self, data: bytes, stream: str) -> None:
        stamp_ns = cdr.peek_stamp_ns(data)
        self._diagnostics.saw_message(stream, stamp_ns, self._source.receive_ns(stamp_ns))

    def _follow_demand(self) -> None:
        for companions in self._companions.values():
            for companion in companions:
                companion.follow_demand()

    def _publish(self, frame: MatchedFrame) -> None:
        self._frames.publish(encode_frame(frame, self._reference))
        self.frames_published += 1
        if not frame.complete:
            return
        stamps_ns = {self._reference: frame.reference_stamp_ns, **frame.stamps_ns}
        for stream, stamp_ns in stamps_ns.items():
            if stream in self._outputs:
                self._outputs[stream].publish(frame.payloads[stream])
            for companion in self._companions[stream]:
                companion.matched(stamp_ns)


class SyncedTopic:
    """Publishes one topic's matched messages under /sync, at no cost until someone subscribes.
    A colour image also goes out as JPEG."""

    def __init__(self, node: Node, topic: PlannedTopic) -> None:
        name = topics.aligned(topic.name)
        self._plain = node.create_publisher(get_message(topic.type), name, _DEPTH)
        self._jpeg = None
        if topic.type == cdr.IMAGE and topic.may_be_colour:
            self._jpeg = node.create_publisher(CompressedImage, f"{name}/compressed", _DEPTH)

    def is_wanted(self) -> bool:
        return any(out and out.get_subscription_count() for out in (self._plain, self._jpeg))

    def publish(self, data: bytes) -> None:
        if self._plain.get_subscription_count():
            self._plain.publish(data)
        if self._jpeg and self._jpeg.get_subscription_count():
            # This brings OpenCV, which most runs never need here.
            from cv_bridge import CvBridge, CvBridgeError

            image, bridge = deserialize_message(data, Image), CvBridge()
            with suppress(CvBridgeError):  # a depth image has no JPEG
                jpeg = bridge.cv2_to_compressed_imgmsg(bridge.imgmsg_to_cv2(image, "bgr8"), "jpeg")
                jpeg.header = image.header
                self._jpeg.publish(jpeg)


class Companion:
    """A topic that shares its stamps with a matched one, as an image does with its camera_info.
    It is only subscribed to while its aligned copy is wanted."""

    def __init__(self, node: Node, topic: PlannedTopic, source: MessageSource) -> None:
        self._topic, self._source = topic, source
        self._output = SyncedTopic(node, topic)
        self._subscriber: Subscriber | None = None
        self._matched_ns: deque[int] = deque(maxlen=_MOST_HELD)
        self._held: dict[int, bytes] = {}

    def follow_demand(self) -> None:
        wanted = self._output.is_wanted()
        if wanted and self._subscriber is None:
            self._subscriber = self._source.subscribe(self._topic)
            self._subscriber.registerCallback(self._receive)
        elif not wanted and self._subscriber is not None:
            self._source.unsubscribe(self._subscriber)
            self._subscriber = None
            self._matched_ns.clear()
            self._held.clear()

    def matched(self, stamp_ns: int) -> None:
        if self._subscriber is not None:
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
        self, node: Node, plan: RunPlan, synchroniser: Synchroniser, now_ns: Callable[[], int]
    ) -> None:
        rates_hz = {topic.name: topic.rate_hz or None for topic in plan.topics}
        of_streams = {name: rates_hz[name] for name in plan.sync.streams}
        self._monitor = HealthMonitor(of_streams, plan.sync.reference)
        self._synchroniser = synchroniser
        self._now_ns = now_ns
        self._max_gaps_ns: dict[str, int] = {}
        self._warned: set[str] = set()
        self._logger = node.get_logger()
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        node.create_timer(
            _DIAGNOSTICS_EVERY_S, self._publish, clock=Clock(clock_type=ClockType.STEADY_TIME)
        )

    def saw_message(self, stream: str, stamp_ns: int, receive_ns: int) -> None:
        self._monitor.add(stream, stamp_ns, receive_ns)

    def saw_frame(self, frame: MatchedFrame) -> None:
        for stream, stamp_ns in frame.stamps_ns.items():
            gap_ns = abs(stamp_ns - frame.reference_stamp_ns)
            self._max_gaps_ns[stream] = max(self._max_gaps_ns.get(stream, 0), gap_ns)

    def _publish(self) -> None:
        now_ns = self._now_ns()
        if not now_ns:
            return
        counts, statuses = self._synchroniser.counts(), []
        for stream, health in self._monitor.check(now_ns).items():
            gap_ns = self._max_gaps_ns.pop(stream, None)
            figures = health._asdict() | {"max_gap_ms": gap_ns and gap_ns / 1e6}
            values = {k: round(v, 6) for k, v in figures.items() if isinstance(v, int | float)}
            values |= {key: counts[stream][key] for key in _COUNTED}
            message = "; ".join(health.problems)
            statuses.append(
                Status(f"sync: {stream}", values, WARN if message else OK, message or "OK")
            )
            if message and stream not in self._warned:
                self._logger.warning(f"{stream}: {message}.")
            (self._warned.add if message else self._warned.discard)(stream)
        self._publisher.publish(encode_statuses(now_ns, "", statuses))
