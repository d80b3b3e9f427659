"""Reads an MCAP file from its start, with no index, up to the first damage."""

import io
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import lz4.frame
import zstandard
from mcap import records
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

Record = records.Header | records.Schema | records.Channel | records.Message

RECORD_HEAD = struct.Struct("<BQ")
CHUNK_HEAD = struct.Struct("<QQQII")
_MAX_CHUNK_BYTES = 2 << 30
# lz4 reports damage as a RuntimeError.
DAMAGE = (McapError, struct.error, ValueError, RuntimeError, zstandard.ZstdError)


class McapScan:
    """Yields every complete record, also those at the start of a chunk that was cut off."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # After iterating: where the last whole record ends, and whether the data ends there
        # properly or at damage. If neither, the file is cut off.
        self.sound_bytes = 0
        self.finished = False
        self.damaged = False

    def __iter__(self) -> Iterator[Record]:
        with self._path.open("rb") as file:
            if file.read(len(MCAP0_MAGIC)) != MCAP0_MAGIC:
                return
            whole = True
            try:
                for opcode, body, whole in _raw_records(file, os.fstat(file.fileno()).st_size):
                    if opcode == Opcode.CHUNK:
                        yield from _chunk_records(body, whole)
                    elif whole and (record := parse_record(opcode, body)):
                        yield record
                    if whole:
                        self.sound_bytes = file.tell()
                    if opcode == Opcode.DATA_END:
                        self.finished = True
                        return
            except DAMAGE:
                self.damaged = whole


def _raw_records(file: BinaryIO, size: int) -> Iterator[tuple[int, bytes, bool]]:
    while len(head := file.read(RECORD_HEAD.size)) == RECORD_HEAD.size:
        opcode, length = RECORD_HEAD.unpack(head)
        if opcode == 0 or length > _MAX_CHUNK_BYTES:  # a power cut can leave zeros
            raise ValueError("not a record")
        body = file.read(min(length, size - file.tell()))
        yield opcode, body, len(body) == length


def chunk_content(body: bytes, whole: bool) -> bytes:
    """A chunk's records, decompressed and checked; of one that is cut off, what remains."""
    _, _, size, crc, name_length = CHUNK_HEAD.unpack_from(body)
    compression = body[CHUNK_HEAD.size : CHUNK_HEAD.size + name_length]
    stored = memoryview(body)[CHUNK_HEAD.size + name_length + 8 :]
    if size > _MAX_CHUNK_BYTES:
        raise ValueError("chunk too large")
    if compression == b"zstd":
        data = zstandard.ZstdDecompressor().stream_reader(stored).read(size + 1)
    elif compression == b"lz4":
        data = lz4.frame.LZ4FrameDecompressor().decompress(stored, size)
    else:
        data = bytes(stored)
    if whole and (len(data) != size or (crc and crc != zlib.crc32(data))):
        raise ValueError("damaged chunk")
    return data


def _chunk_records(body: bytes, whole: bool) -> Iterator[Record]:
    data = chunk_content(body, whole)
    for opcode, inner, inner_whole in _raw_records(io.BytesIO(data), len(data)):
        if inner_whole and (record := parse_record(opcode, inner)):
            yield record


def parse_record(opcode: int, body: bytes) -> Record | None:
    stream = ReadDataStream(io.BytesIO(body))
    if opcode == Opcode.MESSAGE:
        return records.Message.read(stream, len(body))
    if opcode == Opcode.CHANNEL:
        return records.Channel.read(stream)
    if opcode == Opcode.SCHEMA:
        return records.Schema.read(stream)
    return records.Header.read(stream) if opcode == Opcode.HEADER else None
