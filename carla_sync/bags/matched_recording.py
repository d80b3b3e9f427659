"""A recording that finds its own frames, with no sync node."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from carla_sync.bags.files import OpenStorage
from carla_sync.bags.recording import Recording
from carla_sync.bags.sidecar import Sidecar
from carla_sync.errors import CarlaSyncError
from carla_sync.messages import cdr, topics
from carla_sync.messages.cdr import Message
from carla_sync.messages.run import RunPlan, RunReport
from carla_sync.messages.status import encode_frame
from carla_sync.sync.synchroniser import Frame


class MatchedRecording:
    def __init__(self, folder: Path, plan: RunPlan, open_storage: OpenStorage) -> None:
        self._recording = Recording(folder, plan, open_storage)
        self._synchroniser = plan.sync.synchroniser()
        self._reference = plan.sync.reference
        self._streams = set(plan.sync.streams)

    def add(self, message: Message) -> None:
        """A message is logged at the time that it is given, and matched by its header's stamp."""
        self._recording.add(message)
        if message.topic in self._streams:
            stamp_ns = cdr.peek_stamp_ns(message.data)
            self._record(self._synchroniser.add(message.topic, stamp_ns, message.stamp_ns))

    def close(self, report: RunReport) -> Sidecar:
        with suppress(CarlaSyncError):  # the recording keeps its own failure for the sidecar
            self._record(self._synchroniser.flush())
        return self._recording.close(report)

    def _record(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            log_time_ns, data = (
                frame.payloads[self._reference],
                encode_frame(frame, self._reference),
            )
            self._recording.add(Message(topics.FRAMES, log_time_ns, data))
