"""Defines the interface to one file of a bag, and the code that MCAP and ROS 1 files share."""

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

from carla_sync.files.text import counted

# This many bytes hold any header, and the whole of most messages other than images and clouds.
HEAD_BYTES = 1024
# This chunk number marks a message that is stored uncompressed, at an offset in the file itself.
IN_PLACE = 0
# Uncompressed data is read in pieces that hold many small messages, but little of an image.
_PIECE_BYTES = 32 << 10
# Parsing damaged bytes raises one of these. lz4 uses RuntimeError.
PARSE_ERRORS = (struct.error, KeyError, ValueError, RuntimeError, McapError, ZstdError)


class TopicMetadata(NamedTuple):
    """Describes a stored topic: an MCAP channel, a ROS 1 connection, or a row of an SQLite file's
    topics table."""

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
    """Returns a topic's serialisation format, inferred from its type if it is not stated. Some
    programs write ROS messages and leave the name of their serialisation empty."""
    if stated:
        return stated.lower()
    if definition_format == "ros1msg":
        return "ros1"
    return "cdr" if definition_format.startswith("ros2") or "/" in type_name else ""


class Location(NamedTuple):
    """Says where a message's bytes are in a file. In SQLite, the offset is the row id."""

    chunk: int
    offset: int
    length: int


class StoredMessage(NamedTuple):
    """Describes one message that a scan found, with its first bytes and its location."""

    connection: TopicMetadata
    receive_ns: int
    head: bytes
    place: Location
    # The publisher's time, which only MCAP keeps.
    sent_ns: int


class Batch(NamedTuple):
    """Holds consecutive messages of one file as columns. A head is a message's first HEAD_BYTES
    bytes."""

    connections: list[int]
    receive_ns: list[int]
    sent_ns: list[int]
    chunks: list[int]
    offsets: list[int]
    lengths: list[int]
    heads: list[bytes]

    @classmethod
    def of(cls, values: list[Any]) -> "Batch":
        """Builds a batch from one flat list with the seven values of each message, which is the
        quickest form for a reader to produce."""
        return cls(*(values[at :: len(cls._fields)] for at in range(len(cls._fields))))

    def where(self, is_kept: Sequence[bool]) -> "Batch":
        return Batch._make(list(compress(column, is_kept)) for column in self)


class Block(NamedTuple):
    """Describes messages that are stored together, in a range of bytes or of SQLite rows."""

    first: int
    end: int
    start_ns: int
    end_ns: int
    connections: tuple[int, ...]


class FileIndex(NamedTuple):
    """Holds the topics, message counts and blocks that a finished file's own index lists."""

    connections: Mapping[int, TopicMetadata]
    counts: Mapping[int, int]
    blocks: Sequence[Block]


class Storage(ABC):
    """Reads one file of a bag. Each storage format has a subclass."""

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
        """Returns the file's own index, or None if it is absent, partial or damaged."""

    @abstractmethod
    def batches(self, blocks: Sequence[Block] | None = None) -> Iterator[Batch]:
        """Yields every complete message in stored order, which needs no index. With `blocks`, it
        yields only the messages in those."""

    def scan(self) -> Iterator[StoredMessage]:
        """Yields every complete message in stored order, one at a time."""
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
    """Reads a file of records, some of which are inside compressed chunks. A chunk is identified by
    the offset of its record."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = path.open("rb")
        self.size = os.fstat(self._file.fileno()).st_size
        self._cache: OrderedDict[int, bytes] = OrderedDict()
        self._cached_bytes = 0
        # These fill during `scan`: where the last whole record ends, and whether the file ends
        # as its format says it should.
        self.valid_bytes = 0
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
            self.losses.append(
                f"has {counted(self._damaged_chunks, 'damaged chunk')}, whose messages were skipped"
            )
        if self._orphans:
            self.losses.append(
                f"has {counted(self._orphans, 'message')} whose topic record is lost"
            )
        if not self.is_finished:
            self.losses.append(
                f"is cut off, damaged or was never closed: its records end at byte "
                f"{self.valid_bytes:,} of {self.size:,}"
            )

    def _until_damage(self, walk: Iterator[list[Any]]) -> Iterator[list[Any]]:
        try:
            yield from walk
        except PARSE_ERRORS:
            self._has_bad_record = True

    @abstractmethod
    def _walk_file(self) -> Iterator[list[Any]]:
        """Yields all the file's messages in batches. Each is a flat list with seven values for each
        message, as `Batch.of` takes."""

    @abstractmethod
    def _walk_block(self, block: Block) -> Iterator[list[Any]]: ...

    @abstractmethod
    def _decompress(self, chunk: int) -> bytes: ...

    def read(self, place: Location) -> bytes | memoryview:
        if place.chunk == IN_PLACE:
            return self._read_at(place.offset, place.length)
        return memoryview(self._content(place.chunk))[place.offset : place.offset + place.length]

    def scanned_share(self) -> float:
        return self.valid_bytes / self.size

    def close(self) -> None:
        self._file.close()

    def _read_at(self, offset: int, length: int) -> bytes:
        offset = min(offset, self.size)
        return os.pread(self._file.fileno(), max(min(length, self.size - offset), 0), offset)

    def _bytes_at(self, chunk: int, offset: int, length: int) -> bytes:
        if chunk == IN_PLACE:
            return self._read_at(offset, length)
        return self._content(chunk)[offset : offset + length]

    def _piece_at(self, chunk: int, first: int, end: int) -> tuple[bytes, int]:
        """Returns bytes that include the offset `first`, and the offset at which they start."""
        if chunk == IN_PLACE:
            return self._read_at(first, min(_PIECE_BYTES, end - first)), first
        return self._content(chunk), 0

    def _content(self, chunk: int) -> bytes:
        """Returns a chunk's decompressed bytes, from a cache of the most recently used chunks."""
        if chunk not in self._cache:
            self._cache[chunk] = self._decompress(chunk)
            self._cached_bytes += len(self._cache[chunk])
            while self._cached_bytes > self.cache_bytes and len(self._cache) > 1:
                self._cached_bytes -= len(self._cache.popitem(last=False)[1])
        self._cache.move_to_end(chunk)
        return self._cache[chunk]
