"""Offers the synchroniser as a message_filters filter."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from message_filters import SimpleFilter

from carla_sync.messages import cdr
from carla_sync.sync.synchroniser import Limits, MatchedFrame, Synchroniser

# A serialised message starts with four bytes of encapsulation and then its stamp.
_STAMPED_BYTES = 12


class NearestTimeSynchronizer(SimpleFilter):
    """Takes the place of `ApproximateTimeSynchronizer`, and always picks the nearest messages.

    For each message of `fs[reference]`, callbacks get one message per input, in order: the one
    nearest in stamp, if it is within `slop` seconds. An input listed in `optional` gives None when
    it has no match, and one in `offsets_ns` has that added to its stamps for matching. Inputs may
    be deserialised messages or raw bytes. Call `flush` at the end.
    """

    def __init__(
        self,
        fs: Sequence[Any],
        queue_size: int,
        slop: float,
        allow_headerless: bool = False,
        *,
        reference: int = 0,
        optional: Collection[int] = (),
        offsets_ns: Mapping[int, int] | None = None,
        max_wait_s: float = 2.0,
        max_lag_ns: int | None = None,
        names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self._names = list(names or map(str, range(len(fs))))
        self._allow_headerless = allow_headerless
        self._frame_callbacks: list[Callable[[MatchedFrame], None]] = []
        self._lock = threading.RLock()
        self._is_closed = False
        self.synchroniser = Synchroniser(
            self._names,
            self._names[reference],
            round(slop * 1e9),
            optional=[self._names[index] for index in optional],
            offsets_ns={self._names[index]: ns for index, ns in (offsets_ns or {}).items()},
            limits=Limits(queue_size, round(max_wait_s * 1e9), max_lag_ns=max_lag_ns),
        )
        for source, name in zip(fs, self._names, strict=True):
            source.registerCallback(self.add, name)

    def register_frame_callback(self, callback: Callable[[MatchedFrame], None]) -> None:
        """Registers a callback for every synchronised set of messages, including sets that lack an
        input."""
        self._frame_callbacks.append(callback)

    def flush(self) -> None:
        with self._lock:
            self._signal(self.synchroniser.flush())

    def close(self) -> None:
        """Emits the sets that are still waiting, and ignores all later messages, since
        message_filters has no way to disconnect an input."""
        self.flush()
        self.synchroniser = Synchroniser(self._names, self._names[0], 0)  # frees the buffers
        self._is_closed = True

    def add(self, message: Any, name: str) -> None:
        """Adds a message to the synchroniser, as if it had come from the input filter called
        `name`."""
        if self._is_closed:
            return
        if isinstance(message, bytes):
            if len(message) < _STAMPED_BYTES:
                return
            stamp_ns, payload = cdr.peek_stamp_ns(message), message
        elif hasattr(message, "header"):
            stamp_ns, payload = cdr.stamp_ns_of(message.header), getattr(message, "data", b"")
        elif self._allow_headerless:
            stamp_ns, payload = time.time_ns(), b""
        else:
            kind = type(message).__name__
            raise ValueError(
                f"{kind} has no header; pass allow_headerless=True to use arrival time."
            )
        size_bytes = len(payload) if hasattr(payload, "__len__") else 0
        with self._lock:
            self._signal(self.synchroniser.add(name, stamp_ns, message, size_bytes))

    def _signal(self, frames: list[MatchedFrame]) -> None:
        for frame in frames:
            for callback in self._frame_callbacks:
                callback(frame)
            if frame.complete:
                self.signalMessage(*(frame.payloads.get(name) for name in self._names))
