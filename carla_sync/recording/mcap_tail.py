"""Saves and reads an MCAP file's tail, which is a copy of the chunk that rosbag2 is filling.

Small, slow topics can take minutes to fill a chunk, which rosbag2 keeps in memory. The copy is a
little MCAP file that is named for the offset at which that chunk will start.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from carla_sync.bags.mcap_file import McapFile
from carla_sync.bags.storage import IN_PLACE, Location, StoredMessage, TopicMetadata
from carla_sync.messages.cdr import Message
from carla_sync.recording.mcap_writer import McapWriter

SCRATCH_PREFIX = ".rosbag2_"
_IN_TAIL = -1


def scratch_folder(path: Path) -> Path:
    """Returns the folder for the temporary files that are needed while rosbag2 writes this file, or
    to recover it."""
    return path.with_name(SCRATCH_PREFIX + path.name)


class TailWriter:
    """Keeps a copy on disk of the messages that rosbag2 still has in memory."""

    def __init__(self, path: Path, channels: Mapping[str, TopicMetadata]) -> None:
        self._folder = scratch_folder(path)
        self._channels = channels
        self._latest: Path | None = None

    def save(self, offset: int, messages: Sequence[Message]) -> None:
        draft = self._folder / "draft"
        used = [self._channels[topic] for topic in {message.topic for message in messages}]
        with closing(McapWriter(draft, used, compress=False)) as writer:
            for message in messages:
                writer.write(*message)
        earlier, self._latest = self._latest, draft.replace(self._folder / f"{offset}.tail")
        if earlier and earlier != self._latest:
            earlier.unlink()

    def flush(self) -> None:
        """Syncs the newest tail file to the disk, unless another thread has just replaced that
        file."""
        if self._latest:
            with suppress(FileNotFoundError), self._latest.open("rb") as file:
                os.fsync(file.fileno())


class McapFileWithTail(McapFile):
    """Reads an MCAP file that was never closed, followed by the messages of its unwritten last
    chunk, which `TailWriter` saved in a separate file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        tails = {int(tail.stem): tail for tail in scratch_folder(path).glob("[0-9]*.tail")}
        self._tail_offset = max(tails, default=0)
        self._tail = McapFile(tails[self._tail_offset]) if tails and not self.summary else None

    def scan(self) -> Iterator[StoredMessage]:
        in_both = 0
        for found in super().scan():
            in_both += (found.place.chunk or found.place.offset) >= self._tail_offset
            yield found
        if self._tail:
            for found in islice(self._tail.scan(), in_both, None):
                yield found._replace(place=found.place._replace(chunk=_IN_TAIL))

    def read(self, place: Location) -> bytes | memoryview:
        if self._tail and place.chunk == _IN_TAIL:
            return self._tail.read(place._replace(chunk=IN_PLACE))
        return super().read(place)

    def close(self) -> None:
        super().close()
        if self._tail:
            self._tail.close()
