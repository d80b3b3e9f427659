"""Where the client's callbacks leave data, and the tick loop picks it up by frame number."""

import threading
import time
from collections import defaultdict, deque
from typing import Any

from carla_sync.simulation.protocol import RunStopped

_STOP_CHECK_S = 0.1


class Inbox:
    """Each stream keeps its newest `limit` items, so a server that cannot be held back costs
    frames and not memory."""

    def __init__(self, limit: int, stop: threading.Event) -> None:
        self._queues: defaultdict[str, deque[tuple[int, Any]]] = defaultdict(
            lambda: deque(maxlen=limit)
        )
        self._first: dict[str, int] = {}
        self._latest: dict[str, tuple[int, ...]] = {}
        self._changed = threading.Condition()
        self._stop = stop

    def put(self, stream: str, frame: int, item: Any) -> None:
        with self._changed:
            self._queues[stream].append((frame, item))
            if frame > self.newest_frame(stream):
                self._latest[stream] = (*self.latest_frames(stream)[-1:], frame)
            self._first.setdefault(stream, frame)
            self._changed.notify_all()

    def first_frame(self, stream: str) -> int | None:
        return self._first.get(stream)

    def latest_frames(self, stream: str) -> tuple[int, ...]:
        """Up to two, the newest last."""
        return self._latest.get(stream, ())

    def newest_frame(self, stream: str) -> int:
        return max(self.latest_frames(stream), default=-1)

    def wait(self, stream: str, frame: int, timeout_s: float) -> bool:
        """Whether the stream reached this frame in time."""
        deadline_s = time.monotonic() + timeout_s
        with self._changed:
            while not self._stop.is_set():
                if self.newest_frame(stream) >= frame:
                    return True
                left_s = deadline_s - time.monotonic()
                if left_s <= 0:
                    return False
                self._changed.wait(min(left_s, _STOP_CHECK_S))
        raise RunStopped("it was stopped on request")

    def take(self, stream: str, frame: int) -> Any:
        """The item of this frame or None. Older items are dropped."""
        with self._changed:
            queue = self._queues[stream]
            while queue and queue[0][0] < frame:
                queue.popleft()
            return queue.popleft()[1] if queue and queue[0][0] == frame else None

    def take_next(self, stream: str) -> Any:
        """The oldest item. From a full queue it is the newest, since one long gap spoils fewer
        LiDAR sweeps than many short ones."""
        with self._changed:
            queue = self._queues[stream]
            return self.take(stream, queue[-1 if len(queue) == queue.maxlen else 0][0])
