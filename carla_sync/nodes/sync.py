"""The sync node: matches the streams and publishes frames, aligned streams and diagnostics."""

from collections.abc import Callable
from functools import partial

from diagnostic_msgs.msg import DiagnosticArray
from message_filters import Subscriber
from rosidl_runtime_py.utilities import get_message

from carla_sync.messages import cdr, topics
from carla_sync.messages.run import RunPlan, Topic
from carla_sync.messages.status import encode_frame
from carla_sync.nodes import link
from carla_sync.nodes.aligned import AlignedTopic, Companion
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.nodes.following import Follower
from carla_sync.nodes.shell import Shell
from carla_sync.rig.attributes import SensorType
from carla_sync.sync.synchroniser import Frame

_DEMAND_CHECK_S = 0.1
_RECORDER_TIMEOUT_S = 120.0


def run(shell: Shell) -> None:
    follower = Follower(shell, "sync")
    plan = follower.await_plan()
    if plan is None:
        return
    aligner = _Aligner(shell, follower, plan)
    follower.follow()
    aligner.filter.flush()
    # Only this process can resend its frames to the recorder.
    recorder = link.progress_topic("recorder")
    shell.spin_until(lambda: not shell.node.count_publishers(recorder), _RECORDER_TIMEOUT_S)


class _Aligner:
    def __init__(self, shell: Shell, follower: Follower, plan: RunPlan) -> None:
        self._node = node = shell.node
        self._follower = follower
        self._reference = plan.sync.reference
        self._frames = node.create_publisher(DiagnosticArray, topics.FRAMES, link.remembering(500))
        self._outputs: dict[str, AlignedTopic] = {}
        self._companions: dict[str, Companion] = {}
        by_name = {topic.name: topic for topic in plan.topics}
        colour = [s["topic"] for s in plan.about["sensors"].values() if s["type"] == SensorType.RGB]
        inputs = []
        for stream in plan.sync.streams:
            lead = by_name[stream]
            if (
                lead.type == cdr.IMAGE
            ):  # its camera_info has the same stamp at a fraction of the size
                output = AlignedTopic(node, stream, cdr.IMAGE, is_colour=stream in colour)
                self._companions[stream] = Companion(output, partial(self._subscribe_to, lead))
                lead = by_name[topics.camera_info_beside(stream)]
            self._outputs[stream] = AlignedTopic(node, lead.name, lead.type)
            inputs.append(self._subscribe(lead))
        self.filter = NearestTimeSynchronizer(
            inputs,
            plan.sync.limits.queue_size,
            plan.sync.threshold_ns / 1e9,
            optional=[plan.sync.streams.index(stream) for stream in plan.sync.optional],
            max_wait_s=plan.sync.limits.max_wait_ns / 1e9,
            names=plan.sync.streams,
        )
        self.filter.register_frame_callback(self._publish)
        node.create_timer(_DEMAND_CHECK_S, self._follow_demand)

    def _subscribe(self, topic: Topic) -> Subscriber:
        message_type, qos = get_message(topic.type), link.data_qos(topic)
        subscriber = Subscriber(self._node, message_type, topic.name, qos_profile=qos, raw=True)
        subscriber.registerCallback(
            lambda data: self._follower.dealt_with(topic.name, cdr.peek_stamp_ns(data))
        )
        self._follower.dealt_with(topic.name)
        return subscriber

    def _subscribe_to(self, topic: Topic, callback: Callable[[bytes], None]) -> Callable[[], None]:
        subscriber = self._subscribe(topic)
        subscriber.registerCallback(callback)

        def unsubscribe() -> None:
            self._node.destroy_subscription(subscriber.sub)
            self._follower.forget(topic.name)

        return unsubscribe

    def _follow_demand(self) -> None:
        for companion in self._companions.values():
            companion.follow_demand()

    def _publish(self, frame: Frame) -> None:
        self._frames.publish(encode_frame(frame, self._reference))
        if not frame.complete:
            return
        stamps_ns = {self._reference: frame.reference_stamp_ns, **frame.stamps_ns}
        for stream, data in frame.payloads.items():
            self._outputs[stream].publish(data)
            if stream in self._companions:
                self._companions[stream].matched(stamps_ns[stream])
