"""The recorder node: stores a run's messages as they are, and accounts for each."""

from datetime import datetime
from functools import partial
from pathlib import Path

from rosidl_runtime_py.utilities import get_message

from carla_sync.errors import CarlaSyncError
from carla_sync.files.config import expand_home
from carla_sync.files.output import require_new_folder
from carla_sync.messages import cdr, topics
from carla_sync.nodes import link
from carla_sync.nodes.following import Follower
from carla_sync.nodes.live_recorder import LiveRecorder
from carla_sync.nodes.rosbag2_file import Rosbag2File, require_mcap_plugin
from carla_sync.nodes.shelf import Shelf
from carla_sync.nodes.shell import Shell
from carla_sync.recording.plan import PlannedTopic, RunPlan
from carla_sync.recording.sidecar import Sidecar
from carla_sync.recording.storage import OpenStorage
from carla_sync.recording.summary import summarise
from carla_sync.recording.writer import MatchedRecording, Recording, recorded_topics


def run(shell: Shell, open_storage: OpenStorage = Rosbag2File) -> None:
    dated = f"recordings/{datetime.now():%Y-%m-%d_%H-%M-%S}"
    folder = expand_home(str(shell.parameter("output")) or dated)
    require_new_folder(folder)
    require_mcap_plugin()
    record = _record_live if shell.parameter("live", False) else _record_run
    sidecar = record(shell, folder, open_storage)
    if sidecar is None:
        return
    shell.node.get_logger().info(summarise(folder, sidecar))
    if sidecar.status == "failed":
        raise CarlaSyncError(str(sidecar.reason))


def _record_run(shell: Shell, folder: Path, open_storage: OpenStorage) -> Sidecar | None:
    matched = link.Listener(shell.node, link.MATCHED, link.Matched)
    follower = Follower(shell, "recorder")
    start = follower.await_start()
    if start is None:
        return None
    recording = Recording(folder, start.plan, open_storage)
    return _RunRecorder(shell, follower, matched, start, recording).record()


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
        self,
        shell: Shell,
        follower: Follower,
        matched: link.Listener[link.Matched],
        start: link.Start,
        recording: Recording,
    ) -> None:
        self._follower = follower
        self._matched = matched
        self._recording = recording
        self._frames_received = 0
        self._failure: str | None = None
        shelf = Shelf.reach(start.shelf) if shell.parameter("local_memory", True) else None
        for topic in recorded_topics(start.plan):
            from_shelf = shelf if topic.is_bulky else None
            wire = link.stamps_of(topic) if from_shelf else topic
            shell.node.create_subscription(
                get_message(wire.type),
                link.wire_name(wire.name),
                partial(self._store, topic, wire.name, from_shelf),
                link.data_qos(wire),
                raw=True,
            )
            follower.dealt_with(wire.name)

    def record(self) -> Sidecar:
        report = self._follower.follow(
            also_done=lambda: self._has_frames() or not self._matched.announcer_is_present()
        )
        if self._failure:
            report = report.failed(self._failure)
        if not self._has_frames():
            report = report.failed("The sync node is gone; see its output for the cause.")
        return self._recording.close(report)

    def _has_frames(self) -> bool:
        matched = self._matched.heard
        return matched is not None and self._frames_received >= matched.frames

    def _store(self, topic: PlannedTopic, wire_name: str, shelf: Shelf | None, data: bytes) -> None:
        stamp_ns = cdr.peek_stamp_ns(data, topic.type)
        self._frames_received += topic.name == topics.FRAMES
        try:
            if shelf and cdr.peek_stamp_ns(data := shelf.take(topic.name)) != stamp_ns:
                raise CarlaSyncError(
                    f"A message of {topic.name} went missing; check the DDS settings."
                )
            if not self._failure:
                self._recording.add(cdr.Message(topic.name, stamp_ns, data))
        except CarlaSyncError as error:
            self._failure = self._failure or str(error)
            self._follower.fail(self._failure)
        self._follower.dealt_with(wire_name, stamp_ns)
