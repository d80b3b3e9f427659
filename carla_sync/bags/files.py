"""What a storage file is to a recording, and the file operations that keep one safe."""

import fcntl
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from carla_sync.errors import BadInputError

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


def require_new_folder(folder: Path) -> None:
    try:
        is_taken = os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise BadInputError(f"Cannot use {folder}: {error.strerror}.") from None
    if is_taken:
        raise BadInputError(f"{folder} already exists and is never overwritten; choose a new path.")
    parent = nearest_existing(folder)
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise BadInputError(
            f"Cannot create {folder}: {parent} is not a folder that can be written."
        )


@contextmanager
def hold(path: Path) -> Iterator[None]:
    """Keeps a second writer out until the block or the process ends; it gets BlockingIOError.
    On NFS only a file that is open for writing is locked against other machines, not a folder."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(descriptor)


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def replace_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, even after a power cut."""
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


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
