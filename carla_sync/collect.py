"""Records a simulated run without ROS: the simulator, synchroniser and writer share one process."""

import threading
from collections.abc import Callable
from pathlib import Path

from carla_sync.files.output import require_new_folder
from carla_sync.messages.cdr import Message
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.recording.plan import RunPlan
from carla_sync.recording.sidecar import Sidecar
from carla_sync.recording.split_bag import OpenStorage
from carla_sync.recording.writer import Recording
from carla_sync.rig.model import Rig
from carla_sync.simulation import loop
from carla_sync.simulation.protocol import Simulator


def collect(
    rig: Rig,
    simulator: Simulator,
    folder: Path,
    *,
    stop: threading.Event | None = None,
    on_tick: Callable[[float], None] = lambda _elapsed_s: None,
    open_storage: OpenStorage = McapWriter,
) -> Sidecar:
    """Records a run and returns the contents of its metadata.json, whose `status` says how it
    ended.

    Raises CarlaSyncError if the run could not start.
    """
    require_new_folder(folder)
    sink = _DirectSink(folder, open_storage, on_tick)
    report = loop.run(rig, simulator, sink, stop or threading.Event())
    return sink.recording.close(report)


class _DirectSink:
    """Passes the tick loop's messages straight to a recording."""

    def __init__(
        self, folder: Path, open_storage: OpenStorage, on_tick: Callable[[float], None]
    ) -> None:
        self._folder = folder
        self._open_storage = open_storage
        self._on_tick = on_tick

    def begin(self, plan: RunPlan) -> None:
        self.recording = Recording(self._folder, plan, self._open_storage)

    def tick(self, _stamp_ns: int, elapsed_s: float, /) -> None:
        self._on_tick(elapsed_s)

    def send(self, message: Message) -> None:
        self.recording.add(message)
