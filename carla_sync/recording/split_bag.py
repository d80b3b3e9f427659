"""Writes a rosbag2 folder as one file, or split into several by size or duration."""

import errno
import logging
import os
import shutil
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import ClassVar, Protocol

from carla_sync.bags.storage import TopicMetadata
from carla_sync.messages import cdr
from carla_sync.messages.cdr import Message
from carla_sync.recording.plan import StoragePlan
from carla_sync.recording.rosbag2_metadata import FileFacts, read_facts, write_metadata
from carla_sync.recording.sidecar import Compression

log = logging.getLogger(__name__)

# Enough to finish the file and the sidecar.
_RESERVE_BYTES = 1 << 20
_CHECK_EVERY_BYTES = 128 << 10
_INDEX_BYTES_PER_MESSAGE = 100
_JUMP_NS = 5_000_000_000
_FLUSH_EVERY_S = 0.1


class FileWriter(Protocol):
    """Writes one file of a bag. Any method raises OSError if a write has failed."""

    # The value of the `storage` argument that selects this writer.
    storage: ClassVar[str]
    suffix: ClassVar[str]
    can_compress: ClassVar[bool]

    def __init__(self, path: Path, channels: Sequence[TopicMetadata], compress: bool, /): ...

    @property
    def pending_bytes(self) -> int:
        """Returns the size of the messages that were accepted and are not in the file yet."""

    def add_channel(self, channel: TopicMetadata) -> None: ...

    def write(self, topic: str, log_time_ns: int, data: bytes) -> None: ...

    def flush(self) -> None:
        """Pushes out buffered data. Another thread calls it ten times a second, just before the
        file is synced."""

    def close(self) -> None: ...


OpenStorage = type[FileWriter]


def file_name(number: int, suffix: str = ".mcap") -> str:
    return f"data_{number}{suffix}"


def compression_used(plan: StoragePlan, open_storage: OpenStorage) -> Compression:
    return plan.compression if open_storage.can_compress else "none"


def merge_sqlite_log(path: Path) -> None:
    """Moves a write-ahead log into its database, which can then be read from a read-only disk.
    Damage is left for the reader to find."""
    with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as database:
        try:
            database.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.OperationalError as error:
            raise OSError(errno.EIO, str(error)) from None


class SplitBag:
    """Writes messages to a bag's files, and repeats the latched ones at the start of each new
    file."""

    def __init__(
        self,
        folder: Path,
        channels: Sequence[TopicMetadata],
        plan: StoragePlan,
        open_storage: OpenStorage,
    ) -> None:
        self._folder = folder
        self._channels = list(channels)
        self._plan = plan
        self._open_storage = open_storage
        self._latched = {channel.topic: channel.type for channel in channels if channel.qos}
        # The latched messages that a player starting at a later file still needs, oldest first.
        self._statics: dict[tuple[str, ...], Message] = {}
        self._newest_ns = 0
        self._first_ns: int | None = None
        self._unchecked_bytes = 0
        self.files: list[FileFacts] = []
        # Messages handed to storage, and of those the static ones repeated for a later file.
        self.written: Counter[str] = Counter()
        self.repeated: Counter[str] = Counter()
        if compression_used(plan, open_storage) != plan.compression:
            log.warning(
                "The %s storage cannot compress, so this bag is not compressed with %s.",
                open_storage.storage,
                plan.compression,
            )
        self._open()

    def add_channel(self, channel: TopicMetadata) -> None:
        self._storage.add_channel(channel)
        self._channels.append(channel)
        if channel.qos:
            self._latched[channel.topic] = channel.type

    def write(self, message: Message) -> None:
        """Stores a message, in a new file if a split is due. Raises OSError if a write has failed,
        or before writing if the disk is nearly full."""
        if self._flusher and self._flusher.error:
            raise self._flusher.error
        self._require_room(len(message.data))
        if message.stamp_ns < self._newest_ns - _JUMP_NS:  # a live /clock started again
            self._newest_ns = self._first_ns = message.stamp_ns
        # Files are split between two stamps, so that one frame's messages stay together.
        if message.stamp_ns > self._newest_ns and self._is_due_to_split(message.stamp_ns):
            self._finish_file()
            self._open()
            for static in self._statics.values():
                self._store(static._replace(stamp_ns=message.stamp_ns))
                self.repeated[static.topic] += 1
        self._store(message)
        if message.topic in self._latched:
            subject = _latch_key(message, self._latched[message.topic])
            self._statics.pop(subject, None)
            self._statics[subject] = message

    def close(self) -> None:
        self._finish_file()
        write_metadata(self._folder, self._channels, self.files)

    def _open(self) -> None:
        self._path = self._folder / file_name(len(self.files), self._open_storage.suffix)
        compress = compression_used(self._plan, self._open_storage) == "zstd"
        self._storage = self._open_storage(self._path, self._channels, compress)
        self._flusher: Flusher | None = Flusher(self._path, self._storage.flush)
        self._first_ns = None
        self._in_file = 0

    def _store(self, message: Message) -> None:
        self._storage.write(*message)
        self.written[message.topic] += 1
        self._in_file += 1
        self._newest_ns = max(self._newest_ns, message.stamp_ns)
        if self._first_ns is None:
            self._first_ns = message.stamp_ns

    def _is_due_to_split(self, stamp_ns: int) -> bool:
        if self._first_ns is None:
            return False
        split_ns, split_bytes = self._plan.split_ns, self._plan.split_bytes
        if split_ns and stamp_ns - self._first_ns >= split_ns:
            return True
        if split_bytes is None:
            return False
        return self._path.stat().st_size + self._storage.pending_bytes >= split_bytes

    def _require_room(self, size: int) -> None:
        self._unchecked_bytes += size
        if self._unchecked_bytes < _CHECK_EVERY_BYTES:
            return
        self._unchecked_bytes = 0
        needed = size + self._storage.pending_bytes + _INDEX_BYTES_PER_MESSAGE * self._in_file
        if shutil.disk_usage(self._folder).free < needed + _RESERVE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _finish_file(self) -> None:
        flusher, self._flusher = self._flusher, None
        if flusher is None:
            raise OSError(errno.EIO, f"{self._path.name} could not be finished")
        with closing(flusher):
            flusher.stop()
            self._storage.close()
        facts = read_facts(self._path)
        if facts is None or facts.counts.total() != self._in_file:
            raise OSError(errno.EIO, f"{self._path.name} does not hold all that was written to it")
        self.files.append(facts)


def _latch_key(message: Message, type_name: str) -> tuple[str, ...]:
    """Returns the key under which a latched message replaces an earlier one: its topic, plus the
    child frames for transforms."""
    if type_name == cdr.TF:
        with suppress(*cdr.MALFORMED):
            links = cdr.deserialise(message.data, cdr.TF).transforms
            return message.topic, *(link.child_frame_id for link in links)
    return (message.topic,)


class Flusher:
    """Syncs a growing file to the disk on a background thread, so that a power cut loses little and
    closing is quick."""

    def __init__(self, path: Path, flush_writer: Callable[[], None] = lambda: None) -> None:
        self._file = path.open("rb")
        self._flush_writer = flush_writer
        self._closing = threading.Event()
        self.error: OSError | None = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._closing.set()
        self._thread.join()

    def close(self) -> None:
        self.stop()
        with self._file:
            os.fsync(self._file.fileno())
        if self.error:
            raise self.error

    def _run(self) -> None:
        descriptor, earlier_bytes = self._file.fileno(), 0
        try:
            while not self._closing.wait(_FLUSH_EVERY_S):
                self._flush_writer()
                size = os.fstat(descriptor).st_size
                os.fsync(descriptor)
                # Reusing these pages is quicker than taking new ones, and spares others' caches.
                # The newest stay, because the writer may still read them.
                if earlier_bytes and hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(descriptor, 0, earlier_bytes, os.POSIX_FADV_DONTNEED)
                earlier_bytes = size
        except OSError as error:
            self.error = error
