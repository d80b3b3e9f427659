"""Reads the summary at the end of an MCAP file: its topics, message counts and chunk offsets.

The mcap package checks no checksum here, and takes seconds over an hour's chunks.
"""

import io
import os
import struct
from dataclasses import dataclass, field
from functools import cache
from typing import BinaryIO

from isal import isal_zlib
from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from carla_sync.bags.storage import Block, TopicMetadata, message_encoding

RECORD_HEAD = struct.Struct("<BQ")
FOOTER = struct.Struct("<BQQQI8s")
_FOOTER_BODY_BYTES = 20
# The summary's checksum does not cover the last bytes, which are that checksum and the magic.
_UNCOVERED_BYTES = 12
_DATA_END = struct.Struct("<BQI")
_CHUNK_INDEX = struct.Struct("<qqQQI")
_BYTES_PER_INDEXED_CHANNEL = 10
_READ_BYTES = 1 << 20
_NO_SCHEMA = records.Schema(id=0, name="", encoding="", data=b"")


@dataclass
class Declarations:
    """Holds the schemas and channels that an MCAP file declares, by id."""

    schemas: dict[int, records.Schema] = field(default_factory=dict)
    connections: dict[int, TopicMetadata] = field(default_factory=dict)

    def add(self, opcode: int, body: bytes) -> None:
        """Parses the body of a schema or channel record, and stores it."""
        stream = ReadDataStream(io.BytesIO(body))
        if opcode == Opcode.SCHEMA:
            declared = records.Schema.read(stream)
            self.schemas[declared.id] = declared
            return
        channel = records.Channel.read(stream)
        schema = self.schemas.get(channel.schema_id) or _NO_SCHEMA
        # A protobuf schema is binary, and Latin-1 keeps every byte of it.
        text_encoding = "latin-1" if schema.encoding == "protobuf" else "utf-8"
        self.connections[channel.id] = TopicMetadata(
            channel.topic,
            schema.name,
            message_encoding(channel.message_encoding, schema.name, schema.encoding),
            schema.data.decode(text_encoding, errors="replace"),
            schema.encoding,
            channel.metadata.get("offered_qos_profiles", ""),
            channel.metadata.get("topic_type_hash", ""),
            is_latching=channel.metadata.get("latching", "").lower() in ("1", "true"),
        )


@dataclass
class Summary:
    """Holds the contents of an MCAP file's summary section."""

    # Whether it has a checksum, and so is known to be as it was written.
    is_verified: bool
    # Where the data section ends, and its checksum, which is zero if there is none.
    data_bytes: int
    data_crc: int
    declared: Declarations = field(default_factory=Declarations)
    statistics: records.Statistics | None = None
    chunks: list[Block] = field(default_factory=list)

    def counts(self) -> dict[int, int] | None:
        """Returns the number of messages on each channel, or None if the statistics are absent or
        incomplete."""
        if self.statistics is None:
            return None
        counts = self.statistics.channel_message_counts
        is_whole = sum(counts.values()) == self.statistics.message_count
        return counts if is_whole and counts.keys() <= self.declared.connections.keys() else None


def is_footer(ending: bytes) -> bool:
    return (
        len(ending) == FOOTER.size
        and ending.startswith(RECORD_HEAD.pack(Opcode.FOOTER, _FOOTER_BODY_BYTES))
        and ending.endswith(MCAP0_MAGIC)
    )


def read_summary(file: BinaryIO) -> Summary | None:
    """Returns the file's summary, or None if the file was never closed. Raises one of PARSE_ERRORS
    if the summary is damaged."""
    size = os.fstat(file.fileno()).st_size
    footer_at = max(size - FOOTER.size, 0)
    if not is_footer(ending := os.pread(file.fileno(), FOOTER.size, footer_at)):
        return None
    _, _, summary_at, offsets_at, crc, _ = FOOTER.unpack(ending)
    start = summary_at or offsets_at or footer_at
    if not _DATA_END.size <= start <= footer_at:
        raise ValueError("the summary lies outside the file")
    if crc and crc != crc_of(file, start, size - _UNCOVERED_BYTES):
        raise ValueError("the summary fails its checksum")
    data_bytes = start - _DATA_END.size
    opcode, length, data_crc = _DATA_END.unpack(os.pread(file.fileno(), _DATA_END.size, data_bytes))
    if (opcode, length) != (Opcode.DATA_END, _DATA_END.size - RECORD_HEAD.size):
        raise ValueError("the data does not end where the summary starts")
    summary = Summary(bool(crc), data_bytes, data_crc)
    _parse(os.pread(file.fileno(), footer_at - start, start), summary)
    return summary


def crc_of(file: BinaryIO, start: int, end: int, crc: int = 0) -> int:
    """Returns the CRC-32 of a byte range of a file, continuing from `crc`."""
    for at in range(start, end, _READ_BYTES):
        crc = isal_zlib.crc32(os.pread(file.fileno(), min(_READ_BYTES, end - at), at), crc)
    return crc


def _parse(data: bytes, summary: Summary) -> None:
    end, chunk_index, declarations = 0, int(Opcode.CHUNK_INDEX), []
    while end < len(data):
        opcode, length = RECORD_HEAD.unpack_from(data, end)
        at, end = end + RECORD_HEAD.size, end + RECORD_HEAD.size + length
        if opcode == chunk_index:
            start_ns, end_ns, first, chunk_bytes, ids_bytes = _CHUNK_INDEX.unpack_from(data, at)
            if ids_bytes > length or end > len(data) or first + chunk_bytes > summary.data_bytes:
                raise ValueError("a chunk's index is damaged")
            ids = _channel_ids(ids_bytes).unpack_from(data, at + _CHUNK_INDEX.size)
            summary.chunks.append(Block(first, first + chunk_bytes, start_ns, end_ns, ids))
        elif opcode in (Opcode.SCHEMA, Opcode.CHANNEL):
            declarations.append((opcode, data[at:end]))
        elif opcode == Opcode.STATISTICS:
            summary.statistics = records.Statistics.read(ReadDataStream(io.BytesIO(data[at:end])))
    summary.chunks.sort()
    # The groups may come in any order, and a channel needs its schema.
    for opcode, body in sorted(declarations, key=lambda declaration: declaration[0]):
        summary.declared.add(opcode, body)


@cache
def _channel_ids(size: int) -> struct.Struct:
    return struct.Struct("<" + "H8x" * (size // _BYTES_PER_INDEXED_CHANNEL))
