"""The recorder node: stores a run's messages as they are, and accounts for each."""

from collections import Counter
from datetime import datetime
from functools import partial
from pathlib import Path

from rosidl_runtime_py.utilities import get_message

from carla_sync.bags.files import OpenStorage, require_new_folder
from carla_sync.bags.matched_recording import MatchedRecording
from carla_sync.bags.recording import Recording, recorded_topics
from carla_sync.bags.sidecar import Sidecar
from carla_sync.bags.summary import summarise
from carla_sync.errors import CarlaSyncError
from carla_sync.messages import cdr, topics
from carla_sync.messages.run import RunPlan, Topic
from carla_sync.nodes import link
from carla_sync.nodes.following import Follower
from carla_sync.nodes.live_recorder import LiveRecorder
from carla_sync.nodes.rosbag2_file import Rosbag2File, require_mcap_plugin
from carla_sync.nodes.shell import Shell


def run(shell: Shell, open_storage: OpenStorage = Rosbag2File) -> None:
    dated = f"recordings/{datetime.now():%Y-%m-%d_%H-%M-%S}"
    folder = Path(str(shell.parameter("output")) or dated).expanduser()
    require_new_folder(folder)
    require_mcap_plugin()
    record = _record_live if shell.parameter("live", False) else _record_run
    sidecar = record(shell, folder, open_storage)
    if sidecar is None:
        return
    shell.node.get_logger().info(summarise(folder, sidecar))
    if sidecar["status"] == "failed":
        raise CarlaSyncError(sidecar["reason"])


def _record_run(shell: Shell, folder: Path, open_storage: OpenStorage) -> Sidecar | None:
    follower = Follower(shell, "recorder")
    plan = follower.await_plan()
    if plan is None:
        return None
    return _RunRecorder(shell, follower, plan, Recording(folder, plan, open_storage)).record()


def _record_live(shell: Shell, folder: Path, open_storage: OpenStorage) -> Sidecar | None:
    duration_s = shell.number("duration")
    plan = link.Listener(shell.node, link.LIVE_PLAN, RunPlan).await_word(shell)
    if plan is None:
        return None
    recorder = LiveRecorder(shell, plan, MatchedRecording(folder, plan, open_storage))
    shell.node.get_logger().info(f"Recording into {folder}.")
    return recorder.record(duration_s)


class _RunRecorder:
    def __init__(
        self, shell: Shell, follower: Follower, plan: RunPlan, recording: Recording
    ) -> None:
        self._shell = shell
        self._follower = follower
        self._reference = plan.sync.reference
        self._recording = recording
        self._received: Counter[str] = Counter()
        self._failed = False
        for topic in recorded_topics(plan):
            shell.node.create_subscription(
                get_message(topic.type),
                link.wire_name(topic.name),
                partial(self._store, topic),
                link.data_qos(topic),
                raw=True,
            )
            follower.dealt_with(topic.name)

    def record(self) -> Sidecar:
        report = self._follower.follow(also_done=self._has_frames)
        if self._received[topics.FRAMES] < self._received[self._reference]:
            report = report.failed("The sync node is gone; see its output for the cause.")
        return self._recording.close(report)

    def _has_frames(self) -> bool:
        sync_is_gone = not self._shell.node.count_publishers(link.progress_topic("sync"))
        return sync_is_gone or self._received[topics.FRAMES] >= self._received[self._reference]

    def _store(self, topic: Topic, data: bytes) -> None:
        message = cdr.Message(topic.name, cdr.peek_stamp_ns(data, topic.type), data)
        self._received[topic.name] += 1
        try:
            if not self._failed:
                self._recording.add(message)
        except CarlaSyncError as error:
            self._failed = True
            self._follower.fail(str(error))
        self._follower.dealt_with(topic.name, message.stamp_ns)
