"""The storages that the recorder node can write: two through rosbag2_py, and our own."""

import errno
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import rosbag2_py
import yaml

from carla_sync.bags.storage import TopicMetadata
from carla_sync.nodes.recorder.definitions import with_installed_definition
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.recording.split_bag import OpenStorage

_IS_HUMBLE = not hasattr(rosbag2_py, "to_rclcpp_qos_vector")


class Rosbag2Mcap:
    """Writes one MCAP file with rosbag2's plugin."""

    storage = "mcap"
    suffix = ".mcap"
    can_compress = True
    pending_bytes = 0

    def __init__(self, path: Path, channels: Sequence[TopicMetadata], compress: bool) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix=".rosbag2_", dir=path.parent)
        scratch = Path(self._scratch.name).absolute()
        options = rosbag2_py.StorageOptions(uri=str(scratch / "bag"), storage_id=self.storage)
        if self.can_compress:
            config = {
                "chunkSize": 4096,
                "compression": "Zstd" if compress else "None",
                "compressionLevel": "Fastest",
                "noChunkCRC": False,
                "enableDataCRC": True,
            }
            (scratch / "mcap.yaml").write_text(yaml.safe_dump(config))
            options.storage_config_uri = str(scratch / "mcap.yaml")
        with _as_os_error():
            self._writer = rosbag2_py.SequentialWriter()
            self._writer.open(options, rosbag2_py.ConverterOptions("cdr", "cdr"))
        next((scratch / "bag").glob(f"*{self.suffix}")).rename(path)
        for channel in channels:
            self.add_channel(channel)

    def add_channel(self, channel: TopicMetadata) -> None:
        names = channel.topic, channel.type, "cdr"
        if _IS_HUMBLE:
            topic = rosbag2_py.TopicMetadata(*names, channel.qos)
        else:
            profiles = rosbag2_py.to_rclcpp_qos_vector(channel.qos, 8) if channel.qos else []
            topic = rosbag2_py.TopicMetadata(0, *names, profiles)
        with _as_os_error():
            self._writer.create_topic(topic)

    def write(self, topic: str, log_time_ns: int, data: bytes) -> None:
        with _as_os_error():
            self._writer.write(topic, data, log_time_ns)

    def close(self) -> None:
        with self._scratch, _as_os_error():
            del self._writer  # early Humble has no close()


class Rosbag2Sqlite(Rosbag2Mcap):
    """Writes one SQLite file with rosbag2's plugin."""

    storage = "sqlite3"
    suffix = ".db3"
    can_compress = False


class ThreadedMcap(McapWriter):
    """Our own writer, with the definitions of the installed message types."""

    def add_channel(self, channel: TopicMetadata) -> None:
        super().add_channel(with_installed_definition(channel))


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
