"""An MCAP file, with ROS 2 or ROS 1 messages."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mcap import records
from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from carla_sync.bags.mcap_scan import CHUNK_HEAD, DAMAGE, RECORD_HEAD, chunk_content, parse_record
from carla_sync.bags.reading.storage import (
    HEAD_BYTES,
    IN_PLACE,
    ChunkedFile,
    Connection,
    Found,
    Place,
)

MAGIC = MCAP0_MAGIC
_MESSAGE_HEAD = struct.Struct("<HIqq")
_LENGTH_BYTES = 8


class McapFile(ChunkedFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._schemas: dict[int, records.Schema] = {}
        self._damaged_chunks = self._orphans = self._sound_bytes = 0
        self._finished = False

    def scan(self) -> Iterator[Found]:
        try:
            yield from self._walk(self._file, IN_PLACE, len(MAGIC), self._size)
        except DAMAGE:
            self._finished = False
        sound_bytes = None if self._finished else self._sound_bytes
        self._note_losses(self._damaged_chunks, self._orphans, sound_bytes)

    def _walk(self, source: BinaryIO, chunk: int, at: int, end: int) -> Iterator[Found]:
        while at + RECORD_HEAD.size <= end:
            source.seek(at)
            opcode, length = RECORD_HEAD.unpack(source.read(RECORD_HEAD.size))
            start, body_at, at = at, at + RECORD_HEAD.size, at + RECORD_HEAD.size + length
            if opcode == 0:  # a power cut can leave zeros
                raise ValueError("not a record")
            if opcode == Opcode.CHUNK and chunk == IN_PLACE and end == self._size:
                yield from self._walk_chunk(start, at)
            if at > end:
                return
            if opcode == Opcode.MESSAGE:
                body = source.read(min(length, _MESSAGE_HEAD.size + HEAD_BYTES))
                channel_id, _, receive_ns, _ = _MESSAGE_HEAD.unpack_from(body)
                place = Place(chunk, body_at + _MESSAGE_HEAD.size, length - _MESSAGE_HEAD.size)
                if connection := self.connections.get(channel_id):
                    yield Found(connection, receive_ns, body[_MESSAGE_HEAD.size :], place)
                else:
                    self._orphans += 1
            elif opcode in (Opcode.SCHEMA, Opcode.CHANNEL):
                self._declare(parse_record(opcode, source.read(length)))
            if chunk == IN_PLACE:
                self._sound_bytes = at
            if opcode == Opcode.FOOTER:
                self._finished = True
                return

    def _walk_chunk(self, start: int, end: int) -> Iterator[Found]:
        head_at = start + RECORD_HEAD.size
        try:
            *_, crc, name_length = CHUNK_HEAD.unpack(self._read_at(head_at, CHUNK_HEAD.size))
            if name_length:
                content = self._content(start)
                yield from self._walk(io.BytesIO(content), start, 0, len(content))
                return
            if crc:
                self._decompress(start)
            # Nothing is compressed, so only the head of each message need be read.
            records_at = head_at + CHUNK_HEAD.size + _LENGTH_BYTES
            yield from self._walk(self._file, IN_PLACE, records_at, min(end, self._size))
        except DAMAGE:
            self._damaged_chunks += end <= self._size

    def _decompress(self, chunk: int) -> bytes:
        _, length = RECORD_HEAD.unpack(self._read_at(chunk, RECORD_HEAD.size))
        body = self._read_at(chunk + RECORD_HEAD.size, length)
        return chunk_content(body, len(body) == length)

    def _declare(self, record: object) -> None:
        if isinstance(record, records.Schema):
            self._schemas[record.id] = record
        elif isinstance(record, records.Channel):
            schema = self._schemas.get(record.schema_id)
            self.connections[record.id] = Connection(
                record.topic,
                schema.name if schema else "",
                record.message_encoding,
                schema.data.decode(errors="replace") if schema else "",
            )
