"""The sync node: matches the streams and publishes frames, aligned streams and diagnostics."""

from message_filters import Subscriber
from rosidl_runtime_py.utilities import get_message

from carla_sync.messages import cdr
from carla_sync.nodes import link, live
from carla_sync.nodes.aligner import Aligner
from carla_sync.nodes.discovery import discover_plan, warn_of_newcomers
from carla_sync.nodes.following import Follower
from carla_sync.nodes.shell import Shell
from carla_sync.recording.plan import PlannedTopic

_RECORDER_TIMEOUT_S = 120.0


def run(shell: Shell) -> None:
    if shell.parameter("live", False):
        _run_live(shell)
        return
    last_word = link.Announcer(shell.node, link.MATCHED)
    follower = Follower(shell, "sync")
    start = follower.await_start()
    if start is None:
        return
    aligner = Aligner(shell.node, start.plan, _Bridged(shell, follower))
    follower.follow()
    aligner.filter.flush()
    last_word.say(link.Matched(frames=aligner.frames_published))
    # Only this process can resend its frames to the recorder.
    shell.spin_until(lambda: not _recorder_is_present(shell), _RECORDER_TIMEOUT_S)


def _run_live(shell: Shell) -> None:
    plan = discover_plan(shell)
    if plan is None:
        return
    link.Announcer(shell.node, link.LIVE_PLAN).say(plan)
    aligner = Aligner(
        shell.node, plan, live.LiveSource(shell, on_simulated_time=plan.on_simulated_time)
    )
    warn_of_newcomers(shell)
    while not shell.stop.is_set():
        shell.take_all(0.1)
    aligner.filter.flush()


def _recorder_is_present(shell: Shell) -> bool:
    return bool(shell.node.count_publishers(link.progress_topic("recorder")))


class _Bridged:
    """Streams from our bridge, which waits for this node. Time is simulated time."""

    def __init__(self, shell: Shell, follower: Follower) -> None:
        self._node = shell.node
        self._follower = follower
        self._now_ns = 0

    def lead(self, stream: PlannedTopic) -> PlannedTopic:
        return link.stamps_of(stream) if stream.is_bulky else stream

    def subscribe(self, topic: PlannedTopic) -> Subscriber:
        message_type, qos = get_message(topic.type), link.data_qos(topic)
        subscriber = Subscriber(self._node, message_type, topic.name, qos_profile=qos, raw=True)
        subscriber.registerCallback(
            lambda data: self._follower.dealt_with(topic.name, cdr.peek_stamp_ns(data))
        )
        self._follower.dealt_with(topic.name)
        return subscriber

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._node.destroy_subscription(subscriber.sub)
        self._follower.forget(subscriber.topic)

    def receive_ns(self, stamp_ns: int) -> int:
        self._now_ns = max(self._now_ns, stamp_ns)
        return stamp_ns

    def now_ns(self) -> int:
        return self._now_ns
