"""Simulator, synchroniser and recording in one process."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from carla_sync.bags.files import OpenStorage, require_new_folder
from carla_sync.bags.mcap_writer import McapWriter
from carla_sync.bags.recording import Recording
from carla_sync.bags.sidecar import Sidecar
from carla_sync.errors import CarlaSyncError
from carla_sync.messages import topics
from carla_sync.messages.cdr import Message
from carla_sync.messages.run import RunPlan, RunReport
from carla_sync.messages.status import encode_frame
from carla_sync.rig.model import Rig
from carla_sync.simulation import loop
from carla_sync.simulation.protocol import Simulator
from carla_sync.sync.synchroniser import Frame


def collect(
    rig: Rig,
    simulator: Simulator,
    folder: Path,
    *,
    stop: threading.Event | None = None,
    on_tick: Callable[[float], None] = lambda _elapsed_s: None,
    open_storage: OpenStorage = McapWriter,
) -> Sidecar:
    """Record a run and return its sidecar, whose `status` says how it ended.

    Raises CarlaSyncError if the run could not start.
    """
    require_new_folder(folder)
    sink = _DirectSink(folder, open_storage, on_tick)
    return sink.finish(loop.run(rig, simulator, sink, stop or threading.Event()))


class _DirectSink:
    def __init__(
        self, folder: Path, open_storage: OpenStorage, on_tick: Callable[[float], None]
    ) -> None:
        self._folder = folder
        self._open_storage = open_storage
        self._on_tick = on_tick

    def begin(self, plan: RunPlan) -> None:
        self._recording = Recording(self._folder, plan, self._open_storage)
        self._synchroniser = plan.sync.synchroniser()
        self._reference = plan.sync.reference
        self._streams = set(plan.sync.streams)

    def tick(self, _stamp_ns: int, elapsed_s: float, /) -> None:
        self._on_tick(elapsed_s)

    def send(self, message: Message) -> None:
        self._recording.add(message)
        if message.topic in self._streams:
            self._record(self._synchroniser.add(message.topic, message.stamp_ns))

    def finish(self, report: RunReport) -> Sidecar:
        with suppress(CarlaSyncError):  # the recording keeps its own failure for the sidecar
            self._record(self._synchroniser.flush())
        return self._recording.close(report)

    def _record(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            data = encode_frame(frame, self._reference)
            self._recording.add(Message(topics.FRAMES, frame.reference_stamp_ns, data))
