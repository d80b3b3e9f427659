"""One MCAP file of a recording, written by rosbag2_py."""

import errno
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import rosbag2_py
import yaml

from carla_sync.bags.storage import TopicMetadata
from carla_sync.errors import CarlaSyncError

# rosbag2 cannot be told to flush, so chunks are small enough to fill well within a second.
# An image or a cloud closes its chunk in any case.
_CHUNK_BYTES = 4096
_IS_HUMBLE = not hasattr(rosbag2_py, "to_rclcpp_qos_vector")


def require_mcap_plugin() -> None:
    if "mcap" not in rosbag2_py.get_registered_writers():
        raise CarlaSyncError(
            "rosbag2 cannot write MCAP; install ros-$ROS_DISTRO-rosbag2-storage-mcap."
        )


class Rosbag2Writer:
    """rosbag2 insists on a new folder of its own, and on a metadata.yaml that from Jazzy on Humble
    cannot read. So it gets a scratch folder, and its open file is moved into the recording."""

    # Without a cache, which would drop messages when full, `write` returns when they are stored.
    pending_bytes = _CHUNK_BYTES

    def __init__(self, path: Path, channels: Sequence[TopicMetadata], compress: bool) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix=".rosbag2_", dir=path.parent)
        scratch = Path(self._scratch.name).absolute()
        options = {
            "chunkSize": _CHUNK_BYTES,
            "compression": "Zstd" if compress else "None",
            "compressionLevel": "Fastest",
            "noChunkCRC": True,
        }
        (scratch / "mcap.yaml").write_text(yaml.safe_dump(options))
        storage = rosbag2_py.StorageOptions(
            uri=str(scratch / "bag"),
            storage_id="mcap",
            max_cache_size=0,
            storage_config_uri=str(scratch / "mcap.yaml"),
        )
        with _as_os_error():
            self._writer = rosbag2_py.SequentialWriter()
            self._writer.open(storage, rosbag2_py.ConverterOptions("cdr", "cdr"))
            for number, channel in enumerate(channels):
                self._writer.create_topic(_topic_metadata(number, channel))
        next((scratch / "bag").glob("*.mcap")).rename(path)

    def write(self, topic: str, log_time_ns: int, data: bytes) -> None:
        with _as_os_error():
            self._writer.write(topic, data, log_time_ns)

    def close(self) -> None:
        with self._scratch, _as_os_error():
            del self._writer  # early Humble has no close()


def _topic_metadata(number: int, channel: TopicMetadata) -> Any:
    if _IS_HUMBLE:
        return rosbag2_py.TopicMetadata(channel.topic, channel.type, "cdr", channel.qos)
    profiles = rosbag2_py.to_rclcpp_qos_vector(channel.qos, 8) if channel.qos else []
    return rosbag2_py.TopicMetadata(number, channel.topic, channel.type, "cdr", profiles)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise OSError(errno.EIO, str(error)) from None
