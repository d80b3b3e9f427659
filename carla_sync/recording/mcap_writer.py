"""Writes an MCAP file, with checksums over each chunk, over all its data and over its summary.

This writer compresses on several threads and does not copy an uncompressed message. The mcap
package's writer and rosbag2's each have one thread. It uses the package's records for all but the
chunks.
"""

import os
import struct
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

import zstandard
from isal import isal_zlib
from mcap import records
from mcap.data_stream import RecordBuilder
from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from carla_sync import __version__
from carla_sync.bags.storage import TopicMetadata

_MESSAGE_HEAD = struct.Struct("<BQHIQQ")
_CHUNK_HEAD = struct.Struct("<BQQQQI")
_CRC = struct.Struct("<I")
# On camera images, a small hash table takes two thirds of the time of zstd's fastest usual level,
# for files 3% larger. `ros2 bag play` checks only zstd's own checksum.
_ZSTD = zstandard.ZstdCompressionParameters.from_level(
    -3, hash_log=11, min_match=6, write_checksum=True, write_content_size=True
)
_CHUNK_BYTES = 512 << 10
_MAX_PENDING_BYTES = 48 << 20
# A kill loses the open chunk and those still pending, so together they span under a second.
_CHUNK_NS = 250_000_000
MAX_PENDING_NS = 600_000_000


@dataclass
class _Chunk:
    start_ns: int
    end_ns: int
    pieces: list[bytes] = field(default_factory=list)
    size: int = 0
    index: defaultdict[int, list[tuple[int, int]]] = field(
        default_factory=lambda: defaultdict(list)
    )


class _Packed(NamedTuple):
    pieces: list[bytes]
    content_crc: int
    stored_crc: int


class McapWriter:
    """Writes one MCAP file, compressing and writing its chunks on background threads."""

    storage: ClassVar[str] = "mcap_threaded"
    suffix: ClassVar[str] = ".mcap"
    can_compress: ClassVar[bool] = True

    def __init__(self, path: Path, channels: Sequence[TopicMetadata], compress: bool) -> None:
        self._file = path.open("xb")
        self._compression = "zstd" if compress else ""
        self._compressors = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
        self._writer = ThreadPoolExecutor(1)
        self._pending: deque[tuple[Future[None], int, int]] = deque()
        self._chunk: _Chunk | None = None
        self._chunk_indexes: list[records.ChunkIndex] = []
        self._counts: Counter[int] = Counter()
        self._schemas: dict[str, records.Schema] = {}
        self._channels: dict[str, records.Channel] = {}
        # The checksum of the current section so far, which is first the data and then the summary.
        self._crc = 0
        header = records.Header(profile="ros2", library=f"carla_sync {__version__}")
        self._append(MCAP0_MAGIC + _encode([header]))
        for channel in channels:
            self.add_channel(channel)

    def add_channel(self, channel: TopicMetadata) -> None:
        self._wait_for_pending()
        if channel.type not in self._schemas:
            self._schemas[channel.type] = records.Schema(
                id=len(self._schemas) + 1,
                name=channel.type,
                encoding=channel.definition_format,
                data=channel.definition.encode(),
            )
            self._append(_encode([self._schemas[channel.type]]))
        self._channels[channel.topic] = records.Channel(
            id=len(self._channels) + 1,
            topic=channel.topic,
            message_encoding="cdr",
            metadata={"offered_qos_profiles": channel.qos, "topic_type_hash": channel.type_hash},
            schema_id=self._schemas[channel.type].id,
        )
        self._append(_encode([self._channels[channel.topic]]))
        self._file.flush()

    @property
    def pending_bytes(self) -> int:
        sealed_bytes = sum(size for written, _, size in self._pending if not written.done())
        return sealed_bytes + (self._chunk.size if self._chunk else 0)

    def write(self, topic: str, log_time_ns: int, data: bytes, sent_ns: int | None = None) -> None:
        times_ns = log_time_ns, log_time_ns if sent_ns is None else sent_ns
        chunk = self._chunk = self._chunk or _Chunk(log_time_ns, log_time_ns)
        channel_id = self._channels[topic].id
        length = _MESSAGE_HEAD.size - 9 + len(data)
        head = _MESSAGE_HEAD.pack(Opcode.MESSAGE, length, channel_id, 0, *times_ns)
        chunk.pieces += (head, data)
        chunk.index[channel_id].append((log_time_ns, chunk.size))
        chunk.size += len(head) + len(data)
        chunk.start_ns, chunk.end_ns = (
            min(chunk.start_ns, log_time_ns),
            max(chunk.end_ns, log_time_ns),
        )
        self._counts[channel_id] += 1
        if chunk.size >= _CHUNK_BYTES or chunk.end_ns - chunk.start_ns >= _CHUNK_NS:
            self._seal()
        while self._pending and (
            self._pending[0][0].done()
            or log_time_ns - self._pending[0][1] > MAX_PENDING_NS
            or self.pending_bytes > _MAX_PENDING_BYTES
        ):
            self._pending[0][0].result()  # a failure stays at the head, so `close` sees it too
            self._pending.popleft()

    def flush(self) -> None:
        """Does nothing. Only the messages decide where a chunk ends, never the wall clock, so that
        the same run always gives the same file."""

    def close(self) -> None:
        with self._file, self._writer, self._compressors:
            self._seal()
            self._wait_for_pending()
            self._write_summary()

    def _wait_for_pending(self) -> None:
        for written, _, _ in self._pending:
            written.result()

    def _append(self, data: bytes) -> None:
        self._file.write(data)
        self._crc = isal_zlib.crc32(data, self._crc)

    def _seal(self) -> None:
        """Ends the open chunk, and queues it to be compressed and written."""
        chunk, self._chunk = self._chunk, None
        if chunk is None:
            return
        body: Callable[[], _Packed] = partial(_pack, chunk.pieces, bool(self._compression))
        if self._compression:  # a checksum alone is not worth a switch of thread
            body = self._compressors.submit(body).result
        earlier = self._pending[-1][0] if self._pending else None
        written = self._writer.submit(self._write_chunk, chunk, body, earlier)
        self._pending.append((written, chunk.start_ns, chunk.size))

    def _write_chunk(
        self, chunk: _Chunk, body: Callable[[], _Packed], earlier: Future[None] | None
    ) -> None:
        if earlier is not None:
            earlier.result()  # writing on after a failed chunk would leave a hole
        pieces, content_crc, stored_crc = body()
        stored = sum(map(len, pieces))
        name = self._compression.encode()
        rest = struct.pack(f"<I{len(name)}sQ", len(name), name, stored)
        length = _CHUNK_HEAD.size - 9 + len(rest) + stored
        times_ns = chunk.start_ns, chunk.end_ns
        start = self._file.tell()
        self._append(_CHUNK_HEAD.pack(Opcode.CHUNK, length, *times_ns, chunk.size, content_crc))
        self._append(rest)
        self._file.writelines(pieces)
        self._crc = isal_zlib.crc32_combine(self._crc, stored_crc, stored)
        index_offsets = {}
        for channel_id, entries in chunk.index.items():
            index_offsets[channel_id] = self._file.tell()
            self._append(_encode([records.MessageIndex(channel_id, entries)]))
        self._file.flush()
        self._chunk_indexes.append(
            records.ChunkIndex(
                message_start_time=chunk.start_ns,
                message_end_time=chunk.end_ns,
                chunk_start_offset=start,
                chunk_length=9 + length,
                message_index_offsets=index_offsets,
                message_index_length=self._file.tell() - start - 9 - length,
                compression=self._compression,
                compressed_size=stored,
                uncompressed_size=chunk.size,
            )
        )

    def _write_summary(self) -> None:
        chunks = self._chunk_indexes
        statistics = records.Statistics(
            message_count=sum(self._counts.values()),
            schema_count=len(self._schemas),
            channel_count=len(self._channels),
            attachment_count=0,
            metadata_count=0,
            chunk_count=len(chunks),
            message_start_time=min((chunk.message_start_time for chunk in chunks), default=0),
            message_end_time=max((chunk.message_end_time for chunk in chunks), default=0),
            channel_message_counts={c.id: self._counts[c.id] for c in self._channels.values()},
        )
        self._file.write(_encode([records.DataEnd(data_section_crc=self._crc)]))
        summary_start, self._crc = self._file.tell(), 0
        groups: dict[Opcode, Iterable[records.McapRecord]] = {
            Opcode.SCHEMA: self._schemas.values(),
            Opcode.CHANNEL: self._channels.values(),
            Opcode.STATISTICS: [statistics],
            Opcode.CHUNK_INDEX: chunks,
        }
        offsets = []
        for opcode, group in groups.items():
            if encoded := _encode(group):
                offsets.append(records.SummaryOffset(opcode, self._file.tell(), len(encoded)))
                self._append(encoded)
        footer = records.Footer(summary_start, self._file.tell(), summary_crc=0)
        self._append(_encode([*offsets, footer])[: -_CRC.size])
        self._file.write(_CRC.pack(self._crc) + MCAP0_MAGIC)


def _pack(pieces: list[bytes], compress: bool) -> _Packed:
    crc = 0
    for piece in pieces:
        crc = isal_zlib.crc32(piece, crc)
    if not compress:
        return _Packed(pieces, crc, crc)
    stored = zstandard.ZstdCompressor(compression_params=_ZSTD).compress(b"".join(pieces))
    return _Packed([stored], crc, isal_zlib.crc32(stored))


def _encode(group: Iterable[records.McapRecord]) -> bytes:
    builder = RecordBuilder()
    for record in group:
        record.write(builder)
    return bytes(builder.end())
