"""The recorder node stores a simulated run or live topics, and accounts for every message."""

import threading
from datetime import datetime
from typing import Any

from rosbag2_interfaces.srv import IsPaused, Pause, Resume

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.config import expand_home
from carla_sync.files.output import require_new_folder
from carla_sync.messages.cdr import Message
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.flow_control import join_run, other_sensors
from carla_sync.nodes.parameters import declare_recording_parameters
from carla_sync.nodes.recorder.sources import LiveDrive, SimulatedRun, Source
from carla_sync.nodes.recorder.storage import STORAGES
from carla_sync.recording.live import LiveRecording
from carla_sync.recording.sidecar import Sidecar
from carla_sync.recording.summary import summarise
from carla_sync.recording.writer import Pauses


class RecorderNode(BaseNode):
    """Writes a bag, and synchronises the stored messages itself instead of relying on the sync
    node. So the bag's frames name only messages that it holds, and a drive is not lost if the sync
    node dies."""

    def __init__(self, stop: threading.Event) -> None:
        super().__init__("recorder", stop)
        dated = f"recordings/{datetime.now():%Y-%m-%d_%H-%M-%S}"
        self._folder = expand_home(self.declare("output", dated, "A new folder for the bag."))
        self._duration_s = self.declare("duration", 0.0, "Seconds to record. 0 is no limit.")
        storage = self.declare("storage", "mcap", "The bag's storage format.", choices=[*STORAGES])
        self._open_storage = STORAGES[storage]
        self._settings = declare_recording_parameters(self)
        self._pauses = Pauses()
        self.create_service(Pause, "~/pause", self._pause)
        self.create_service(Resume, "~/resume", self._resume)
        self.create_service(IsPaused, "~/is_paused", self._is_paused)

    def run(self) -> None:
        require_new_folder(self._folder)
        source = self._await_source()
        if source is None or not source.start():
            return
        sidecar = self._record(source)
        self.get_logger().info(summarise(self._folder, sidecar))
        if sidecar.status == "failed":
            raise CarlaSyncError(str(sidecar.reason))

    def _await_source(self) -> Source | None:
        settings, duration_s = self._settings, self._duration_s
        live = other_sensors(self, settings.request)
        # A duration of its own shows that a recorder which runs alone is meant for live topics.
        if not (live and duration_s) and (follower := join_run(self, "recorder", settings, live)):
            if duration_s not in (0, follower.plan.about.rig["scenario"]["duration"]):
                raise BadInputError(
                    "In a simulated run, carla_sync's bridge node decides duration; pass "
                    "duration:= to that node, and leave it out for the recorder."
                )
            return SimulatedRun(self, follower, settings.request, self._pauses)
        return LiveDrive(self, live, settings.storage, duration_s, self._pauses) if live else None

    def _record(self, source: Source) -> Sidecar:
        recording = LiveRecording(self._folder, source.plan, self._open_storage)
        self.get_logger().info(f"Recording into {self._folder}.")
        for arrival, log_time_ns, is_paused in source.messages(recording.log):
            try:
                source.add_new_topics(recording, arrival.system_ns)
                message = Message(arrival.topic, log_time_ns, arrival.data)
                recording.receive(message, arrival.stamp_ns, is_paused=is_paused)
            except CarlaSyncError as error:
                source.fail(str(error))
        return source.finish(recording)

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
