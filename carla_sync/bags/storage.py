"""What the reader needs from one file of a bag, whatever its format."""

import os
import struct
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from mcap.exceptions import McapError
from zstandard import ZstdError

# Holds any header, and the whole of most messages that are neither image nor cloud.
HEAD_BYTES = 1024
# The chunk of a message that lies in the file as it is.
IN_PLACE = 0
# What parsing bad bytes raises. lz4 uses RuntimeError.
DAMAGE = (struct.error, KeyError, ValueError, RuntimeError, McapError, ZstdError)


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


def message_encoding(stated: str, type_name: str, definition_format: str = "") -> str:
    """Some programs write ROS messages and leave the name of their serialisation empty."""
    if stated:
        return stated.lower()
    if definition_format == "ros1msg":
        return "ros1"
    return "cdr" if definition_format.startswith("ros2") or "/" in type_name else ""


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


class Batch(NamedTuple):
    """Consecutive messages of one file, as columns. A head is a message's first HEAD_BYTES."""

    connections: list[int]
    receive_ns: list[int]
    sent_ns: list[int]
    chunks: list[int]
    offsets: list[int]
    lengths: list[int]
    heads: list[bytes]

    @classmethod
    def of(cls, values: list[Any]) -> "Batch":
        """Takes one flat list with the seven values of each message, which is the quickest thing
        for a reader to build."""
        return cls(*(values[at :: len(cls._fields)] for at in range(len(cls._fields))))

    def where(self, is_kept: Sequence[bool]) -> "Batch":
        return Batch._make(list(compress(column, is_kept)) for column in self)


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
        # How much decompressed data it may keep for later reads.
        self.cache_bytes = 0
        # The ids of the MCAP channel records that `scan` has passed among the data.
        self.channels_passed: list[int] = []

    @abstractmethod
    def index(self) -> FileIndex | None:
        """None if it is absent, partial or damaged."""

    @abstractmethod
    def batches(self, blocks: Sequence[Block] | None = None) -> Iterator[Batch]:
        """Yields every complete message in stored order, for which no index is needed, or only
        those in some of the index's blocks."""

    def scan(self) -> Iterator[StoredMessage]:
        """Yields the same messages one at a time."""
        for batch in self.batches():
            for number, receive_ns, sent_ns, *place, head in zip(*batch, strict=True):
                connection = self.connections[number]
                yield StoredMessage(connection, receive_ns, head, Location(*place), sent_ns)

    @abstractmethod
    def read(self, place: Location) -> bytes | memoryview: ...

    @abstractmethod
    def scanned_share(self) -> float:
        """Returns how much of the file has been scanned, for a progress bar."""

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
        self._damaged_chunks = self._orphans = self._found = 0

    def batches(self, blocks: Sequence[Block] | None = None) -> Iterator[Batch]:
        if blocks is not None:
            self.is_finished = self.index() is not None
        self._found = 0
        for walk in [self._walk_file()] if blocks is None else map(self._walk_block, blocks):
            for batch in map(Batch.of, filter(None, self._until_damage(walk))):
                if not self.connections.keys() >= set(batch.connections):
                    is_known = [number in self.connections for number in batch.connections]
                    self._orphans += is_known.count(False)
                    batch = batch.where(is_known)
                self._found += len(batch.heads)
                yield batch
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

    def _until_damage(self, walk: Iterator[list[Any]]) -> Iterator[list[Any]]:
        try:
            yield from walk
        except DAMAGE:
            self._has_bad_record = True

    @abstractmethod
    def _walk_file(self) -> Iterator[list[Any]]:
        """Yields lists of the kind that `Batch.of` takes."""

    @abstractmethod
    def _walk_block(self, block: Block) -> Iterator[list[Any]]: ...

    @abstractmethod
    def _decompress(self, chunk: int) -> bytes: ...

    def read(self, place: Location) -> bytes | memoryview:
        if place.chunk == IN_PLACE:
            return self._read_at(place.offset, place.length)
        return memoryview(self._content(place.chunk))[place.offset : place.offset + place.length]

    def scanned_share(self) -> float:
        return self.sound_bytes / self.size

    def close(self) -> None:
        self._file.close()

    def _read_at(self, offset: int, length: int) -> bytes:
        offset = min(offset, self.size)
        return os.pread(self._file.fileno(), max(min(length, self.size - offset), 0), offset)

    def _bytes_at(self, chunk: int, offset: int, length: int) -> bytes:
        if chunk == IN_PLACE:
            return self._read_at(offset, length)
        return self._content(chunk)[offset : offset + length]

    def _content(self, chunk: int) -> bytes:
        if chunk not in self._cache:
            self._cache[chunk] = self._decompress(chunk)
            self._cached_bytes += len(self._cache[chunk])
            while self._cached_bytes > self.cache_bytes and len(self._cache) > 1:
                self._cached_bytes -= len(self._cache.popitem(last=False)[1])
        self._cache.move_to_end(chunk)
        return self._cache[chunk]
