"""An MCAP file, with ROS 2 or ROS 1 messages."""

import io
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import lz4.frame
import zstandard
from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from carla_sync.bags.storage import (
    DAMAGE,
    HEAD_BYTES,
    IN_PLACE,
    ChunkedFile,
    Location,
    StoredMessage,
    TopicMetadata,
)

MAGIC = MCAP0_MAGIC
_RECORD_HEAD = struct.Struct("<BQ")
_CHUNK_HEAD = struct.Struct("<QQQII")
_MESSAGE_HEAD = struct.Struct("<HIqq")
_INDEX_HEAD = struct.Struct("<HI")
_NUMBER = struct.Struct("<Q")
_MAX_RECORD_BYTES = 2 << 30
_DATA_END_BYTES = 4
# The name that starts rosbag2's own copy of metadata.yaml.
_ROSBAG2_METADATA = b"\7\0\0\0rosbag2"


class McapFile(ChunkedFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._schemas: dict[int, records.Schema] = {}
        self._found = self._stated = 0
        self._is_in_summary = False
        # After `scan`: records that may hold data and were not read, such as attachments.
        self.unread_records = 0

    @property
    def is_damaged(self) -> bool:
        """After `scan`: whether data may have been passed over, as it is not at a cut-off end."""
        was_closed = self._read_at(max(self.size - len(MAGIC), 0), len(MAGIC)) == MAGIC
        return bool(
            self._has_bad_record
            or self._damaged_chunks
            or self._orphans
            or (was_closed and self.losses)
        )

    def scan(self) -> Iterator[StoredMessage]:
        for found in super().scan():
            self._found += 1
            yield found
        if self._found < self._stated and not self.losses:
            self.losses.append(f"is damaged: {self._found:,} of {self._stated:,} messages are left")

    def sent_ns(self, place: Location) -> int:
        """The publisher's time, which lies just before the payload."""
        before = Location(place.chunk, place.offset - _NUMBER.size, _NUMBER.size)
        return int(_NUMBER.unpack(self.read(before))[0])

    def _walk_file(self) -> Iterator[StoredMessage]:
        for opcode, at, length in _record_heads(self._file, len(MAGIC), self.size):
            is_whole = at + length <= self.size
            if not is_whole and not self._is_cut_off(opcode, at, length):
                raise ValueError("a damaged length")
            if opcode == Opcode.CHUNK:
                yield from self._chunk_messages(at, length)
            elif is_whole and (found := self._take(self._file, IN_PLACE, opcode, at, length)):
                yield found
            elif not is_whole and opcode != Opcode.MESSAGE_INDEX and not self._is_in_summary:
                # Nothing confirms such a record's length, so whole ones may lie behind it.
                self.unread_records += self.size - at >= HEAD_BYTES
            if is_whole:
                self.sound_bytes = at + length
                if opcode == Opcode.FOOTER:
                    self.is_finished = True
                    return

    def _is_cut_off(self, opcode: int, at: int, length: int) -> bool:
        """A damaged length also points past the end, but disagrees with its record's content."""
        head = self._read_at(at, HEAD_BYTES)
        if len(head) < HEAD_BYTES:
            return True
        if opcode == Opcode.CHUNK:
            stored_at = _CHUNK_HEAD.size + _CHUNK_HEAD.unpack_from(head)[-1]
            return length == stored_at + _NUMBER.size + _NUMBER.unpack_from(head, stored_at)[0]
        if opcode == Opcode.MESSAGE_INDEX:
            return length == _INDEX_HEAD.size + _INDEX_HEAD.unpack_from(head)[1]
        return True

    def _chunk_messages(self, at: int, length: int) -> list[StoredMessage]:
        """None of a damaged chunk's, since without a checksum nothing says where it went wrong."""
        start, end = at - _RECORD_HEAD.size, at + length
        head = self._read_at(at, _CHUNK_HEAD.size)
        if len(head) < _CHUNK_HEAD.size:
            return []
        *_, crc, name_length = _CHUNK_HEAD.unpack(head)
        source: BinaryIO
        try:
            if self._read_at(end - 1, 2) == bytes(2):
                raise ValueError("a power cut left zeros, which begin inside the chunk")
            if name_length:
                content = self._content(start)
                source, chunk, first, last = io.BytesIO(content), start, 0, len(content)
            else:  # nothing is compressed, so only the head of each message need be read
                if crc:
                    self._decompress(start)
                source, chunk = self._file, IN_PLACE
                first, last = at + _CHUNK_HEAD.size + _NUMBER.size, min(end, self.size)
            messages = []
            for opcode, inner_at, inner_length in _record_heads(source, first, last):
                if inner_at + inner_length > last:
                    if end <= self.size:
                        raise ValueError("a record overruns its chunk")
                elif found := self._take(source, chunk, opcode, inner_at, inner_length):
                    messages.append(found)
        except DAMAGE:
            self._damaged_chunks += 1
            return []
        return messages

    def _take(
        self, source: BinaryIO, chunk: int, opcode: int, at: int, length: int
    ) -> StoredMessage | None:
        source.seek(at)
        if opcode == Opcode.MESSAGE:
            body = source.read(min(length, _MESSAGE_HEAD.size + HEAD_BYTES))
            channel_id, _, receive_ns, _ = _MESSAGE_HEAD.unpack_from(body)
            place = Location(chunk, at + _MESSAGE_HEAD.size, length - _MESSAGE_HEAD.size)
            if connection := self.connections.get(channel_id):
                return StoredMessage(connection, receive_ns, body[_MESSAGE_HEAD.size :], place)
            self._orphans += 1
        elif opcode == Opcode.SCHEMA:
            schema = records.Schema.read(ReadDataStream(io.BytesIO(source.read(length))))
            self._schemas[schema.id] = schema
        elif opcode == Opcode.CHANNEL:
            self._declare(records.Channel.read(ReadDataStream(io.BytesIO(source.read(length)))))
        elif self._is_in_summary:
            if opcode == Opcode.STATISTICS:
                (self._stated,) = _NUMBER.unpack(source.read(_NUMBER.size))
        elif (opcode, length) == (Opcode.DATA_END, _DATA_END_BYTES):
            self._is_in_summary = True
        elif not _is_bookkeeping(source, opcode, at, length):
            self.unread_records += 1
        return None

    def _decompress(self, chunk: int) -> bytes:
        """A chunk's records, checked; of one that is cut off, what remains."""
        _, length = _RECORD_HEAD.unpack(self._read_at(chunk, _RECORD_HEAD.size))
        body = self._read_at(chunk + _RECORD_HEAD.size, length)
        _, _, size, crc, name_length = _CHUNK_HEAD.unpack_from(body)
        compression = body[_CHUNK_HEAD.size : _CHUNK_HEAD.size + name_length]
        stored = memoryview(body)[_CHUNK_HEAD.size + name_length + _NUMBER.size :]
        if size > _MAX_RECORD_BYTES:
            raise ValueError("chunk too large")
        if compression == b"zstd":
            data = zstandard.ZstdDecompressor().stream_reader(stored).read(size + 1)
        elif compression == b"lz4":
            data = lz4.frame.LZ4FrameDecompressor().decompress(stored, size)
        else:
            data = bytes(stored)
        if len(body) == length and (len(data) != size or (crc and crc != zlib.crc32(data))):
            raise ValueError("damaged chunk")
        return data

    def _declare(self, channel: records.Channel) -> None:
        schema = self._schemas.get(channel.schema_id)
        self.connections[channel.id] = TopicMetadata(
            channel.topic,
            schema.name if schema else "",
            channel.message_encoding,
            schema.data.decode(errors="replace") if schema else "",
            schema.encoding if schema else "",
            channel.metadata.get("offered_qos_profiles", ""),
            channel.metadata.get("topic_type_hash", ""),
        )


def _is_bookkeeping(source: BinaryIO, opcode: int, at: int, length: int) -> bool:
    """The opcode alone does not tell, as a chunk's may have been damaged into another."""
    if opcode == Opcode.MESSAGE_INDEX:
        _, entries_bytes = _INDEX_HEAD.unpack(source.read(_INDEX_HEAD.size))
        return bool(length == _INDEX_HEAD.size + entries_bytes)
    if opcode == Opcode.METADATA:
        return source.read(len(_ROSBAG2_METADATA)) == _ROSBAG2_METADATA
    return opcode == Opcode.HEADER and at == len(MAGIC) + _RECORD_HEAD.size


def _record_heads(source: BinaryIO, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each record's opcode, and its body's start and length. The last may run past `end`."""
    while at + _RECORD_HEAD.size <= end:
        source.seek(at)
        opcode, length = _RECORD_HEAD.unpack(source.read(_RECORD_HEAD.size))
        if opcode == 0 or length > _MAX_RECORD_BYTES:  # a power cut can leave zeros
            raise ValueError("not a record")
        yield opcode, at + _RECORD_HEAD.size, length
        at += _RECORD_HEAD.size + length
