"""What a storage file is to a recording, whoever writes it."""

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

# Of the folders in which rosbag2 opens a file before it is moved into the recording.
SCRATCH_PREFIX = ".rosbag2_"
_FLUSH_EVERY_S = 0.1


class Channel(NamedTuple):
    topic: str
    type: str
    # rosbag2's version 8 text, which Humble and Jazzy both read. Empty for the default.
    qos: str
    definition: str
    definition_format: str = "ros2msg"
    type_hash: str = ""


class StorageFile(Protocol):
    """One MCAP file. Both methods raise OSError if the data cannot be stored."""

    @property
    def pending_bytes(self) -> int:
        """Taken by `write` and not yet in the file."""

    def write(self, topic: str, log_time_ns: int, data: bytes) -> None: ...

    def close(self) -> None: ...


# From a path, the channels and whether to compress.
OpenStorage = Callable[[Path, Sequence[Channel], bool], StorageFile]


class Flusher:
    """Pushes a growing file to the disk, so that a power cut loses little and closing is quick."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._closing = threading.Event()
        self._error: OSError | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with self._file:
            os.fsync(self._file.fileno())
        if self._error:
            raise self._error

    def _run(self) -> None:
        try:
            while not self._closing.wait(_FLUSH_EVERY_S):
                os.fsync(self._file.fileno())
                # Reusing these pages is quicker than taking new ones, and spares others' caches.
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            self._error = error
