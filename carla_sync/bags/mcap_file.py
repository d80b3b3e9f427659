"""An MCAP file, with ROS 2 or ROS 1 messages."""

import io
import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from isal import isal_zlib
from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from carla_sync.bags.decompression import decompress
from carla_sync.bags.mcap_summary import (
    FOOTER,
    RECORD_HEAD,
    Declarations,
    Summary,
    crc_of,
    is_footer,
    read_summary,
)
from carla_sync.bags.storage import (
    DAMAGE,
    HEAD_BYTES,
    IN_PLACE,
    Block,
    ChunkedFile,
    FileIndex,
    Location,
    StoredMessage,
)

MAGIC = MCAP0_MAGIC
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
        self._has_bad_summary = False
        self.summary: Summary | None = None
        try:
            self.summary = read_summary(self._file)
        except DAMAGE:
            self._has_bad_summary = True
        # A summary that is known to be right outranks the records among the data.
        self._verified = self.summary if self.summary and self.summary.is_verified else None
        self._declared = Declarations(connections=self.connections)
        self._is_declared = self._verified is not None and self.index() is not None
        self._has_only_chunks = bool(self._verified and self._verified.chunks)
        # The data section's checksum, as far as it has been read.
        self._crc = self._summed_bytes = self._bytes_to_sum = 0
        self._is_in_summary = False
        # The ids of the channel records that `scan` has passed among the data.
        self.channels_passed: list[int] = []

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

    def index(self) -> FileIndex | None:
        if self.summary is None or (counts := self.summary.counts()) is None:
            return None
        chunks, declared = self.summary.chunks, self.summary.declared.connections
        indexed = {number for ids in {chunk.connections for chunk in chunks} for number in ids}
        if indexed != {number for number, count in counts.items() if count}:
            return None
        self._declared.schemas.update(self.summary.declared.schemas)
        self.connections.update(declared)
        return FileIndex(declared, counts, chunks)

    def scan(self, blocks: Sequence[Block] | None = None) -> Iterator[StoredMessage]:
        count = 0
        for found in super().scan(blocks):
            count += 1
            yield found
        if self._has_bad_summary:
            self.losses.append("has a damaged summary, so other tools may misread it")
        if blocks is not None or self.summary is None or self.losses:
            return
        stated = self.summary.statistics.message_count if self.summary.statistics else 0
        if count < stated:
            self.losses.append(f"is damaged: {count:,} of {stated:,} messages are left")
        elif self._crc != self.summary.data_crc:
            self.losses.append("fails its checksum: some bytes have changed since it was written")

    def _walk_file(self) -> Iterator[StoredMessage]:
        if self.summary and self.summary.data_crc:
            self._bytes_to_sum = self.summary.data_bytes
        # Where the chunks are known, a damaged record costs no more than its own stretch.
        chunks = self._verified.chunks if self._verified else []
        for first, end in pairwise([len(MAGIC), *(chunk.first for chunk in chunks), self.size]):
            yield from self._until_damage(self._walk(first, end))
            self._sum_up_to(end)

    def _walk_block(self, block: Block) -> Iterator[StoredMessage]:
        return self._walk(block.first, block.end)

    def _walk(self, first: int, end: int) -> Iterator[StoredMessage]:
        for opcode, at, length in _record_heads(self._file, first, end):
            is_whole = at + length <= end
            if not is_whole and (end < self.size or not self._is_cut_off(opcode, at, length)):
                raise ValueError("a damaged length")
            if opcode == Opcode.CHUNK:
                yield from self._chunk_messages(at, length)
            elif is_whole and opcode == Opcode.MESSAGE and not self._has_only_chunks:
                if found := self._message(self._file, IN_PLACE, at, length):
                    yield found
            elif is_whole:
                self._note(self._file, opcode, at, length)
            elif opcode != Opcode.MESSAGE_INDEX and not self._is_in_summary:
                # Nothing confirms such a record's length, so whole ones may lie behind it.
                self.unread_records += self.size - at >= HEAD_BYTES
            if is_whole:
                self.sound_bytes = at + length
                if opcode == Opcode.FOOTER:
                    self.is_finished = is_footer(self._read_at(at - RECORD_HEAD.size, FOOTER.size))
                    return

    def _sum_up_to(self, end: int) -> None:
        end = max(min(end, self._bytes_to_sum), self._summed_bytes)
        self._crc, self._summed_bytes = crc_of(self._file, self._summed_bytes, end, self._crc), end

    def _crc_in_place(self, first: int, end: int) -> int:
        """Also counts towards the data section's, which spares reading it twice."""
        crc = crc_of(self._file, first, end)
        if self._summed_bytes <= first <= end <= self._bytes_to_sum:
            self._sum_up_to(first)
            self._crc = isal_zlib.crc32_combine(self._crc, crc, end - first)
            self._summed_bytes = end
        return crc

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
        start, end = at - RECORD_HEAD.size, at + length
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
            else:
                source, chunk = self._file, IN_PLACE
                first, last = at + _CHUNK_HEAD.size + _NUMBER.size, min(end, self.size)
                if crc and end <= self.size and crc != self._crc_in_place(first, last):
                    raise ValueError("damaged chunk")
            messages = []
            for opcode, inner_at, inner_length in _record_heads(source, first, last):
                if inner_at + inner_length > last:
                    if end <= self.size:
                        raise ValueError("a record overruns its chunk")
                elif opcode != Opcode.MESSAGE:
                    self._note(source, opcode, inner_at, inner_length)
                elif found := self._message(source, chunk, inner_at, inner_length):
                    messages.append(found)
        except DAMAGE:
            self._damaged_chunks += 1
            return []
        return messages

    def _message(self, source: BinaryIO, chunk: int, at: int, length: int) -> StoredMessage | None:
        source.seek(at)
        body = source.read(min(length, _MESSAGE_HEAD.size + HEAD_BYTES))
        channel_id, _, receive_ns, sent_ns = _MESSAGE_HEAD.unpack_from(body)
        place = Location(chunk, at + _MESSAGE_HEAD.size, length - _MESSAGE_HEAD.size)
        if connection := self.connections.get(channel_id):
            return StoredMessage(connection, receive_ns, body[_MESSAGE_HEAD.size :], place, sent_ns)
        self._orphans += 1
        return None

    def _note(self, source: BinaryIO, opcode: int, at: int, length: int) -> None:
        """Any record but a chunk or a message."""
        source.seek(at)
        if opcode in (Opcode.SCHEMA, Opcode.CHANNEL):
            if not self._is_declared and not (self._is_in_summary and self._has_bad_summary):
                self._declared.add(opcode, source.read(length))
            if opcode == Opcode.CHANNEL and not self._is_in_summary:
                source.seek(at)
                self.channels_passed.append(int.from_bytes(source.read(2), "little"))
        elif (opcode, length) == (Opcode.DATA_END, _DATA_END_BYTES):
            self._is_in_summary = True
        elif not self._is_in_summary and not _is_bookkeeping(source, opcode, at, length):
            self.unread_records += 1

    def _decompress(self, chunk: int) -> bytes:
        """A chunk's records, checked; of one that is cut off, what remains."""
        _, length = RECORD_HEAD.unpack(self._read_at(chunk, RECORD_HEAD.size))
        body = self._read_at(chunk + RECORD_HEAD.size, length)
        _, _, size, crc, name_length = _CHUNK_HEAD.unpack_from(body)
        compression = body[_CHUNK_HEAD.size : _CHUNK_HEAD.size + name_length]
        stored = memoryview(body)[_CHUNK_HEAD.size + name_length + _NUMBER.size :]
        data = decompress(stored, compression, size)
        if len(body) == length and (len(data) != size or (crc and crc != isal_zlib.crc32(data))):
            raise ValueError("damaged chunk")
        return data


def _is_bookkeeping(source: BinaryIO, opcode: int, at: int, length: int) -> bool:
    """The opcode alone does not tell, as a chunk's may have been damaged into another."""
    if opcode == Opcode.MESSAGE_INDEX:
        _, entries_bytes = _INDEX_HEAD.unpack(source.read(_INDEX_HEAD.size))
        return bool(length == _INDEX_HEAD.size + entries_bytes)
    if opcode == Opcode.METADATA:
        return source.read(len(_ROSBAG2_METADATA)) == _ROSBAG2_METADATA
    return opcode == Opcode.HEADER and at == len(MAGIC) + RECORD_HEAD.size


def _record_heads(source: BinaryIO, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each record's opcode, and its body's start and length. The last may run past `end`."""
    while at + RECORD_HEAD.size <= end:
        source.seek(at)
        opcode, length = RECORD_HEAD.unpack(source.read(RECORD_HEAD.size))
        if opcode == 0 or length > _MAX_RECORD_BYTES:  # a power cut can leave zeros
            raise ValueError("not a record")
        yield opcode, at + RECORD_HEAD.size, length
        at += RECORD_HEAD.size + length
