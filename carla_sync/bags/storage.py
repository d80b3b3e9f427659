"""What the reader needs from one file of a bag, whatever its format."""

import os
import struct
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mcap.exceptions import McapError
from zstandard import ZstdError

# Holds any header, and the whole of most messages that are neither image nor cloud.
HEAD_BYTES = 1024
# The chunk of a message that lies in the file as it is.
IN_PLACE = 0
# What parsing bad bytes raises. lz4 uses RuntimeError.
DAMAGE = (struct.error, KeyError, ValueError, RuntimeError, McapError, ZstdError)
_CACHE_BYTES = 48 << 20


class TopicMetadata(NamedTuple):
    """An MCAP channel, a ROS 1 connection, or a row of an SQLite file's topics."""

    topic: str
    type: str
    # `cdr`, `ros1`, or one that is not decoded.
    encoding: str
    definition: str = ""
    # These are for `recover` and `rewrite`, which must write them back.
    definition_format: str = ""
    # rosbag2's YAML text, or empty for the default.
    qos: str = ""
    type_hash: str = ""
    # ROS 1 has this in place of a QoS.
    is_latching: bool = False


class Location(NamedTuple):
    chunk: int
    offset: int
    length: int


class StoredMessage(NamedTuple):
    connection: TopicMetadata
    receive_ns: int
    head: bytes
    place: Location
    # The publisher's time, which only MCAP keeps.
    sent_ns: int


class Block(NamedTuple):
    """Messages that are stored together: a range of bytes, or of an SQLite file's rows."""

    first: int
    end: int
    start_ns: int
    end_ns: int
    connections: tuple[int, ...]


class FileIndex(NamedTuple):
    """What a finished file says of itself."""

    connections: Mapping[int, TopicMetadata]
    counts: Mapping[int, int]
    blocks: Sequence[Block]


class Storage(ABC):
    def __init__(self) -> None:
        # These fill during `scan`. Each loss completes the sentence "The file ...".
        self.connections: dict[int, TopicMetadata] = {}
        self.losses: list[str] = []
        # Records that may hold data and were not read, such as attachments.
        self.unread_records = 0

    @abstractmethod
    def index(self) -> FileIndex | None:
        """None if it is absent, partial or damaged."""

    @abstractmethod
    def scan(self, blocks: Sequence[Block] | None = None) -> Iterator[StoredMessage]:
        """Every complete message in stored order, for which no index is needed; or those in
        some of the index's blocks."""

    @abstractmethod
    def read(self, place: Location) -> bytes | memoryview: ...

    @abstractmethod
    def share_before(self, place: Location) -> float:
        """How much of the file comes before a message, for a progress bar."""

    @abstractmethod
    def close(self) -> None: ...


class ChunkedFile(Storage):
    """A file of records, some of them inside compressed chunks. A chunk is known by where its
    record starts."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = path.open("rb")
        self.size = os.fstat(self._file.fileno()).st_size
        self._cache: OrderedDict[int, bytes] = OrderedDict()
        self._cached_bytes = 0
        # These fill during `scan`: where the last whole record ends, and whether the file ends
        # as its format says it should.
        self.sound_bytes = 0
        self.is_finished = False
        self._has_bad_record = False
        self._damaged_chunks = self._orphans = 0

    def scan(self, blocks: Sequence[Block] | None = None) -> Iterator[StoredMessage]:
        if blocks is None:
            yield from self._until_damage(self._walk_file())
        else:
            self.is_finished = self.index() is not None
            for block in blocks:
                yield from self._until_damage(self._walk_block(block))
        if self._has_bad_record and self.is_finished:
            self.losses.append("has a damaged record, and what follows it was read in part")
        if self._damaged_chunks:
            self.losses.append(f"has {self._damaged_chunks:,} damaged chunks, which were skipped")
        if self._orphans:
            self.losses.append(f"has {self._orphans:,} messages whose topic record is lost")
        if not self.is_finished:
            self.losses.append(
                f"is cut off, damaged or was never closed: its records end at byte "
                f"{self.sound_bytes:,} of {self.size:,}"
            )

    def _until_damage(self, walk: Iterator[StoredMessage]) -> Iterator[StoredMessage]:
        try:
            yield from walk
        except DAMAGE:
            self._has_bad_record = True

    @abstractmethod
    def _walk_file(self) -> Iterator[StoredMessage]: ...

    @abstractmethod
    def _walk_block(self, block: Block) -> Iterator[StoredMessage]: ...

    @abstractmethod
    def _decompress(self, chunk: int) -> bytes: ...

    def read(self, place: Location) -> bytes | memoryview:
        if place.chunk == IN_PLACE:
            return self._read_at(place.offset, place.length)
        return memoryview(self._content(place.chunk))[place.offset : place.offset + place.length]

    def share_before(self, place: Location) -> float:
        return (place.chunk or place.offset) / self.size

    def close(self) -> None:
        self._file.close()

    def _read_at(self, offset: int, length: int) -> bytes:
        offset = min(offset, self.size)
        return os.pread(self._file.fileno(), max(min(length, self.size - offset), 0), offset)

    def _content(self, chunk: int) -> bytes:
        if chunk not in self._cache:
            self._cache[chunk] = self._decompress(chunk)
            self._cached_bytes += len(self._cache[chunk])
            while self._cached_bytes > _CACHE_BYTES and len(self._cache) > 1:
                self._cached_bytes -= len(self._cache.popitem(last=False)[1])
        self._cache.move_to_end(chunk)
        return self._cache[chunk]
