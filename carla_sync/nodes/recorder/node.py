"""The recorder node: stores a run or live topics as they are, and accounts for each message."""

import threading
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from rosbag2_interfaces.srv import IsPaused, Pause, Resume
from rosidl_runtime_py.utilities import get_message

from carla_sync.errors import CarlaSyncError
from carla_sync.files.config import expand_home
from carla_sync.files.output import require_new_folder
from carla_sync.messages import cdr, topics
from carla_sync.messages.cdr import Message
from carla_sync.messages.status import decode_frame
from carla_sync.nodes import flow_control
from carla_sync.nodes.base import BaseNode, relative
from carla_sync.nodes.recorder.storage import STORAGES
from carla_sync.nodes.recording_parameters import RecordingParameters, declare_parameters
from carla_sync.nodes.shared_memory import SharedMemoryRing
from carla_sync.recording.plan import PlannedTopic
from carla_sync.recording.sidecar import Sidecar, summarise
from carla_sync.recording.split_bag import OpenStorage
from carla_sync.recording.writer import Pauses, Recording, recorded_topics


class RecorderNode(BaseNode):
    def __init__(
        self, stop: threading.Event, open_storage: OpenStorage = STORAGES["mcap_threaded"]
    ) -> None:
        super().__init__("recorder", stop)
        self._open_storage = open_storage
        dated = f"recordings/{datetime.now():%Y-%m-%d_%H-%M-%S}"
        self._folder = expand_home(self.declare("output", dated, "A new folder."))
        self._duration_s = self.declare("duration", 0.0, "Seconds of live topics. 0 has no end.")
        self._may_share = self.declare(
            "local_memory", True, "Take the bridge's images and clouds from shared memory."
        )
        self._shared = declare_parameters(self)
        self._pauses = Pauses()
        self.create_service(Pause, "~/pause", self._pause)
        self.create_service(Resume, "~/resume", self._resume)
        self.create_service(IsPaused, "~/is_paused", self._is_paused)

    def run(self) -> None:
        require_new_folder(self._folder)
        if self._shared.is_live:
            # This brings OpenCV, which a simulated run never needs here.
            from carla_sync.nodes.live_recorder import LiveRecorder

            live = LiveRecorder(self, self._shared, self._pauses)
            sidecar = live.record(self._folder, self._duration_s, self._open_storage)
        else:
            run = _RunRecorder(self, self._shared, self._pauses)
            sidecar = run.record(self._folder, self._may_share, self._open_storage)
        if sidecar is None:
            return
        self.get_logger().info(summarise(self._folder, sidecar))
        if sidecar.status == "failed":
            raise CarlaSyncError(str(sidecar.reason))

    def _pause(self, _request: Any, response: Any) -> Any:
        self._pauses.wanted.set()
        self.get_logger().info("Paused.")
        return response

    def _resume(self, _request: Any, response: Any) -> Any:
        self._pauses.wanted.clear()
        self.get_logger().info("Resumed.")
        return response

    def _is_paused(self, _request: Any, response: Any) -> Any:
        response.paused = self._pauses.wanted.is_set()
        return response


class _RunRecorder:
    """Of a run that the bridge leads."""

    def __init__(self, node: BaseNode, parameters: RecordingParameters, pauses: Pauses) -> None:
        self._node, self._parameters, self._pauses = node, parameters, pauses
        self._sync_end = flow_control.LatchedSubscriber(node, flow_control.SyncEnd, "sync")
        self._follower = flow_control.Follower(node, "recorder")
        self._frames_received = 0
        self._failure: str | None = None
        self._newest_ns = 0

    def record(self, folder: Path, may_share: bool, open_storage: OpenStorage) -> Sidecar | None:
        """None if the node is stopped before the run starts."""
        if (start := self._follower.start.wait()) is None:
            return None
        self._parameters.require_agreement(start.plan)
        self._recording = Recording(folder, start.plan, open_storage)
        self._ring = SharedMemoryRing.attach(start.ring) if may_share else None
        self._topics = {topic.name: topic for topic in recorded_topics(start.plan)}
        self._follower.read_parcels(start.plan, self._take)
        for topic in self._topics.values():
            if topic.name == topics.FRAMES or (topic.is_bulky and not self._ring):
                self._subscribe(topic)
        report = self._follower.follow(
            also_done=lambda: self._has_frames() or not self._sync_end.has_publisher()
        )
        if self._failure:
            report = report.failed(self._failure)
        if not self._has_frames():
            report = report.failed("The sync node is gone; see its output for the cause.")
        if self._pauses.spans:
            report.about.pauses = self._pauses.spans
        return self._recording.close(report)

    def _subscribe(self, topic: PlannedTopic) -> None:
        self._node.create_subscription(
            get_message(topic.type),
            relative(topic.name),
            partial(self._receive, topic.name),
            flow_control.data_qos(topic),
            raw=True,
        )
        self._follower.acknowledge(topic.name)

    def _has_frames(self) -> bool:
        end = self._sync_end.latest
        return end is not None and self._frames_received >= end.frames

    def _receive(self, topic: str, data: bytes) -> None:
        self._frames_received += topic == topics.FRAMES
        stamp_ns = cdr.peek_stamp_ns(data)
        self._store(Message(topic, stamp_ns, data))
        self._follower.acknowledge(topic, stamp_ns)

    def _take(self, message: Message) -> None:
        if not self._topics[message.topic].is_bulky:
            self._store(message)
        elif self._ring:
            data = self._ring.take(message.topic)
            if cdr.peek_stamp_ns(data) != message.stamp_ns:
                self._fail(f"A message of {message.topic} went missing; check the DDS settings.")
            self._store(message._replace(data=data))

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._follower.fail(self._failure)

    def _store(self, message: Message) -> None:
        if self._failure:
            return
        topic = self._topics[message.topic]
        self._pauses.follow(self._pauses.wanted.is_set(), self._newest_ns)
        stamps_ns = {topic.name: message.stamp_ns}
        if self._pauses.spans and topic.name == topics.FRAMES:  # a frame names no skipped message
            stamps_ns |= decode_frame(message.data).stamps_ns
        times_ns = [self._topics[name].log_time_ns(ns) for name, ns in stamps_ns.items()]
        self._newest_ns = max(self._newest_ns, times_ns[0])
        if not topic.latched and any(map(self._pauses.covers, times_ns)):
            self._recording.skip(topic.name)
            return
        try:
            self._recording.add(message)
        except CarlaSyncError as error:
            self._fail(str(error))
