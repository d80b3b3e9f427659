"""Implements the recorder node's bag writers: two that use rosbag2_py, and our own."""

import errno
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import rosbag2_py
import yaml

from carla_sync.bags.storage import TopicMetadata
from carla_sync.errors import CarlaSyncError
from carla_sync.nodes.recorder.definitions import with_installed_definition
from carla_sync.recording.mcap_monitor import CHUNK_BYTES, McapMonitor
from carla_sync.recording.mcap_tail import scratch_folder
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.recording.split_bag import OpenStorage, merge_sqlite_log

_IS_HUMBLE = not hasattr(rosbag2_py, "to_rclcpp_qos_vector")
# rosbag2 drops messages when its cache is full, so we make it endless and hold back ourselves.
_ENDLESS_CACHE_BYTES = 1 << 60
# The key is whether we compress. Without compression, the backlog covers a disk's stalls as that of
# `ros2 bag record` does. A compressor that is the slowest stage keeps its backlog full, so a larger
# one would only cost memory.
_BACKLOG_BYTES = {False: 100 << 20, True: 48 << 20}


class _Rosbag2File:
    """Writes one file with rosbag2_py.

    rosbag2 insists on a new folder of its own, and Jazzy writes a metadata.yaml there that Humble
    cannot read. So it gets a scratch folder, and we move the open file into the recording.
    """

    storage: ClassVar[str]

    def __init__(self, path: Path, config: dict[str, Any], cache_bytes: int) -> None:
        if self.storage not in rosbag2_py.get_registered_writers():
            raise CarlaSyncError(
                f"rosbag2 has no {self.storage} plugin; run `rosdep install` for this package."
            )
        self._path, self._scratch = path, scratch_folder(path).absolute()
        self._scratch.mkdir()
        bag, config_path = self._scratch / "bag", self._scratch / "config.yaml"
        config_path.write_text(yaml.safe_dump(config))
        options = rosbag2_py.StorageOptions(
            uri=os.fsencode(bag),
            storage_id=self.storage,
            max_cache_size=cache_bytes,
            storage_config_uri=os.fsencode(config_path),
        )
        self._writer = rosbag2_py.SequentialWriter()
        with _as_os_error():
            self._writer.open(options, rosbag2_py.ConverterOptions("cdr", "cdr"))
        for file in list(bag.iterdir()):  # SQLite has two more files, for its log
            file.rename(path.with_suffix(file.suffix))

    def add_channel(self, channel: TopicMetadata) -> None:
        """Adds a topic to the file. rosbag2 looks up the definition of its type itself."""
        names = channel.topic, channel.type, "cdr"
        if _IS_HUMBLE:
            topic = rosbag2_py.TopicMetadata(*names, channel.qos)
        else:
            profiles = rosbag2_py.to_rclcpp_qos_vector(channel.qos, 8)
            topic = rosbag2_py.TopicMetadata(0, *names, profiles, channel.type_hash)
        with _as_os_error():
            self._writer.create_topic(topic)

    def _close_writer(self) -> None:
        writer = vars(self).pop("_writer")
        # Before 0.15.14 there is no close(), and releasing the writer closes the file.
        if hasattr(writer, "close"):
            with _as_os_error():
                writer.close()


class Rosbag2Mcap(_Rosbag2File):
    """Writes MCAP with rosbag2. Its cache thread compresses and writes, so neither holds up the
    subscriptions."""

    storage: ClassVar[str] = "mcap"
    suffix: ClassVar[str] = ".mcap"
    can_compress: ClassVar[bool] = True

    def __init__(self, path: Path, channels: Sequence[TopicMetadata], compress: bool) -> None:
        config = {
            "chunkSize": CHUNK_BYTES,
            "compression": "Zstd" if compress else "None",
            "compressionLevel": "Fastest",
            "noChunkCRC": True,  # the monitor fills these in
        }
        super().__init__(path, config, _ENDLESS_CACHE_BYTES)
        self._channels: dict[str, TopicMetadata] = {}
        for channel in channels:
            self.add_channel(channel)
        self._monitor = McapMonitor(path, self._channels, _BACKLOG_BYTES[compress])

    @property
    def pending_bytes(self) -> int:
        return self._monitor.unwritten_bytes

    def add_channel(self, channel: TopicMetadata) -> None:
        super().add_channel(channel)
        self._channels[channel.topic] = with_installed_definition(channel)

    def write(self, topic: str, log_time_ns: int, data: bytes) -> None:
        self._monitor.expect(topic, log_time_ns, data)
        self._writer.write(topic, data, log_time_ns)
        self._monitor.wait()

    def flush(self) -> None:
        self._monitor.tail.flush()

    def close(self) -> None:
        self._monitor.stop()
        self._close_writer()
        self._monitor.finish()
        shutil.rmtree(self._scratch)


class Rosbag2Sqlite(_Rosbag2File):
    """Commits each message to a write-ahead log, so that neither a kill nor a power cut corrupts
    the file. There is no cache, because an error on its thread would abort the process."""

    storage: ClassVar[str] = "sqlite3"
    suffix: ClassVar[str] = ".db3"
    can_compress: ClassVar[bool] = False

    def __init__(self, path: Path, channels: Sequence[TopicMetadata], _compress: bool) -> None:
        pragmas = ["journal_mode = WAL", "synchronous = NORMAL", "wal_autocheckpoint = 4096"]
        super().__init__(path, {"write": {"pragmas": pragmas}}, cache_bytes=0)
        self._written_bytes = 0
        for channel in channels:
            self.add_channel(channel)

    @property
    def pending_bytes(self) -> int:
        return max(self._written_bytes - self._path.stat().st_size, 0)

    def write(self, topic: str, log_time_ns: int, data: bytes) -> None:
        with _as_os_error():
            self._writer.write(topic, data, log_time_ns)
        self._written_bytes += len(data)

    def flush(self) -> None:
        with self._path.with_suffix(".db3-wal").open("rb") as log:
            os.fsync(log.fileno())

    def close(self) -> None:
        self._close_writer()
        merge_sqlite_log(self._path)
        shutil.rmtree(self._scratch)


class ThreadedMcap(McapWriter):
    """Writes MCAP with our own writer, and adds the definitions of installed types. It also writes
    out an unfinished chunk after some wall-clock time, since live topics can fall silent and leave
    it in memory."""

    def __init__(self, path: Path, channels: Sequence[TopicMetadata], compress: bool) -> None:
        self._lock = threading.RLock()
        self._chunk_at_last_flush: object = None
        super().__init__(path, channels, compress)

    @property
    def pending_bytes(self) -> int:
        with self._lock:
            return super().pending_bytes

    def add_channel(self, channel: TopicMetadata) -> None:
        with self._lock:
            super().add_channel(with_installed_definition(channel))

    def write(self, topic: str, log_time_ns: int, data: bytes, sent_ns: int | None = None) -> None:
        with self._lock:
            super().write(topic, log_time_ns, data, sent_ns)

    def flush(self) -> None:
        with self._lock:
            if self._chunk is self._chunk_at_last_flush:
                self._seal()
            self._chunk_at_last_flush = self._chunk


STORAGES: dict[str, OpenStorage] = {
    "mcap": Rosbag2Mcap,
    "sqlite3": Rosbag2Sqlite,
    "mcap_threaded": ThreadedMcap,
}


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise OSError(errno.EIO, str(error)) from None
