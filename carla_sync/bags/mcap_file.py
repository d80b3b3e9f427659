"""Reads an MCAP file of ROS 2 or ROS 1 messages, even if it is truncated or damaged."""

import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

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
    HEAD_BYTES,
    IN_PLACE,
    PARSE_ERRORS,
    Batch,
    Block,
    ChunkedFile,
    FileIndex,
)

MAGIC = MCAP0_MAGIC
_CHUNK_HEAD = struct.Struct("<QQQII")
# The opcode, the length, the channel, and the receive and publish times.
_MESSAGE_HEAD = struct.Struct("<BQH4xqq")
_INDEX_HEAD = struct.Struct("<HI")
_NUMBER = struct.Struct("<Q")
_MAX_RECORD_BYTES = 2 << 30
_DATA_END_BYTES = 4
# The name that starts rosbag2's own copy of metadata.yaml.
_ROSBAG2_METADATA = b"\7\0\0\0rosbag2"


class McapFile(ChunkedFile):
    """Scans and reads the messages of one MCAP file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._has_bad_summary = False
        self._declared = Declarations(connections=self.connections)
        self._is_declared = self._has_only_chunks = False
        # The data section's checksum, as far as it has been read.
        self._crc = self._summed_bytes = self._bytes_to_sum = 0
        self._is_in_summary = False

    @cached_property
    def summary(self) -> Summary | None:
        """Returns the file's summary, or None if it is absent or damaged. It is parsed on first
        use, so that opening the file to read one message is quick."""
        try:
            return read_summary(self._file)
        except PARSE_ERRORS:
            self._has_bad_summary = True
            return None

    @property
    def _verified(self) -> Summary | None:
        """Returns the summary if a checksum confirms it. It is then trusted over the records in the
        data section."""
        return self.summary if self.summary and self.summary.is_verified else None

    @property
    def is_damaged(self) -> bool:
        """Says whether `scan` may have skipped data. A file that is only truncated does not count
        as damaged."""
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

    def batches(self, blocks: Sequence[Block] | None = None) -> Iterator[Batch]:
        self._is_declared = self._verified is not None and self.index() is not None
        self._has_only_chunks = bool(self._verified and self._verified.chunks)
        yield from super().batches(blocks)
        if self._has_bad_summary:
            self.losses.append("has a damaged summary, so other tools may misread it")
        if blocks is not None or self.summary is None or self.losses:
            return
        stated = self.summary.statistics.message_count if self.summary.statistics else 0
        if self._found < stated:
            self.losses.append(f"is damaged: {self._found:,} of {stated:,} messages are left")
        elif self._crc != self.summary.data_crc:
            self.losses.append("fails its checksum: some bytes have changed since it was written")

    def _walk_file(self) -> Iterator[list[Any]]:
        if self.summary and self.summary.data_crc:
            self._bytes_to_sum = self.summary.data_bytes
        # When the chunks' offsets are known, a damaged record loses only the data up to the next
        # chunk.
        chunks = self._verified.chunks if self._verified else []
        for first, end in pairwise([len(MAGIC), *(chunk.first for chunk in chunks), self.size]):
            yield from self._until_damage(self._walk(first, end))
            self._sum_up_to(end)

    def _walk_block(self, block: Block) -> Iterator[list[Any]]:
        return self._walk(block.first, block.end)

    def _walk(self, next_at: int, end: int) -> Iterator[list[Any]]:
        while next_at + RECORD_HEAD.size <= end:
            start, at = next_at, next_at + RECORD_HEAD.size
            opcode, length = self._record_head(IN_PLACE, start)
            next_at = at + length
            is_whole = next_at <= end
            if not is_whole and (end < self.size or not self._is_cut_off(opcode, at, length)):
                raise ValueError("a damaged length")
            if opcode == Opcode.CHUNK:
                yield self._chunk_messages(at, length)
            elif is_whole and opcode == Opcode.MESSAGE and not self._has_only_chunks:
                messages: list[Any] = []
                next_at = self._take_messages(messages, IN_PLACE, start, end)
                yield messages
            elif is_whole:
                self._read_other_record(IN_PLACE, opcode, at, length)
            elif opcode != Opcode.MESSAGE_INDEX and not self._is_in_summary:
                # Nothing confirms such a record's length, so whole ones may lie behind it.
                self.unread_records += self.size - at >= HEAD_BYTES
            if is_whole:
                self.valid_bytes = next_at
                if opcode == Opcode.FOOTER:
                    self.is_finished = is_footer(self._read_at(start, FOOTER.size))
                    return

    def _sum_up_to(self, end: int) -> None:
        """Extends the data section's running checksum to the byte offset `end`."""
        end = max(min(end, self._bytes_to_sum), self._summed_bytes)
        self._crc, self._summed_bytes = crc_of(self._file, self._summed_bytes, end, self._crc), end

    def _crc_in_place(self, first: int, end: int) -> int:
        """Returns the CRC of a range of the file, and adds it to the data section's checksum so
        that the range is read only once."""
        crc = crc_of(self._file, first, end)
        if self._summed_bytes <= first <= end <= self._bytes_to_sum:
            self._sum_up_to(first)
            self._crc = isal_zlib.crc32_combine(self._crc, crc, end - first)
            self._summed_bytes = end
        return crc

    def _is_cut_off(self, opcode: int, at: int, length: int) -> bool:
        """Says whether a record that runs past the end of the file is truncated. A damaged length
        also points past the end, but disagrees with the record's content."""
        head = self._read_at(at, HEAD_BYTES)
        if len(head) < HEAD_BYTES:
            return True
        if opcode == Opcode.CHUNK:
            stored_at = _CHUNK_HEAD.size + _CHUNK_HEAD.unpack_from(head)[-1]
            return length == stored_at + _NUMBER.size + _NUMBER.unpack_from(head, stored_at)[0]
        if opcode == Opcode.MESSAGE_INDEX:
            return length == _INDEX_HEAD.size + _INDEX_HEAD.unpack_from(head)[1]
        return True

    def _chunk_messages(self, at: int, length: int) -> list[Any]:
        """Returns a chunk's messages in the form that `Batch.of` takes. A damaged chunk gives none,
        because nothing shows where the damage begins."""
        start, end = at - RECORD_HEAD.size, at + length
        head = self._read_at(at, _CHUNK_HEAD.size)
        if len(head) < _CHUNK_HEAD.size:
            return []
        *_, crc, name_length = _CHUNK_HEAD.unpack(head)
        messages: list[Any] = []
        try:
            if self._read_at(end - 1, 2) == bytes(2):
                raise ValueError("the chunk ends in zeros, as after a power cut")
            if name_length:
                chunk, first, last = start, 0, len(self._content(start))
            else:
                chunk, first = IN_PLACE, at + _CHUNK_HEAD.size + _NUMBER.size
                last = min(end, self.size)
                if crc and end <= self.size and crc != self._crc_in_place(first, last):
                    raise ValueError("damaged chunk")
            while first + RECORD_HEAD.size <= last:
                opcode, inner_length = self._record_head(chunk, first)
                if (inner_end := first + RECORD_HEAD.size + inner_length) > last:
                    if end <= self.size:
                        raise ValueError("a record overruns its chunk")
                elif opcode == Opcode.MESSAGE:
                    inner_end = self._take_messages(messages, chunk, first, last)
                else:
                    self._read_other_record(chunk, opcode, first + RECORD_HEAD.size, inner_length)
                first = inner_end
        except PARSE_ERRORS:
            self._damaged_chunks += 1
            return []
        return messages

    def _take_messages(self, messages: list[Any], chunk: int, first: int, end: int) -> int:
        """Parses a run of consecutive message records from the offset `first`, appends their fields
        to `messages`, and returns the offset after the last. Opening a bag spends most of its time
        in this loop."""
        data, base = self._piece_at(chunk, first, end)
        at, stop, size = first - base, end - base, _MESSAGE_HEAD.size
        last_at = stop - size if len(data) >= stop else len(data) - size - HEAD_BYTES
        unpack, message, overhead = (
            _MESSAGE_HEAD.unpack_from,
            int(Opcode.MESSAGE),
            size - RECORD_HEAD.size,
        )
        while at <= last_at:
            opcode, length, channel, receive_ns, sent_ns = unpack(data, at)
            body, length = at + size, length - overhead
            if opcode != message or length < 0 or body + length > stop:
                break
            at = body + length
            head = data[body : at if length < HEAD_BYTES else body + HEAD_BYTES]
            messages += channel, receive_ns, sent_ns, chunk, base + body, length, head
        if base + at == first:
            raise ValueError("a message is shorter than its own fields")
        return base + at

    def _record_head(self, chunk: int, at: int) -> tuple[int, int]:
        """Returns a record's opcode and the length of its body."""
        opcode, length = RECORD_HEAD.unpack(self._bytes_at(chunk, at, RECORD_HEAD.size))
        if opcode == 0 or length > _MAX_RECORD_BYTES:  # a power cut can leave zeros
            raise ValueError("not a record")
        return opcode, length

    def _read_other_record(self, chunk: int, opcode: int, at: int, length: int) -> None:
        """Handles any record that is neither a chunk nor a message."""
        if opcode in (Opcode.SCHEMA, Opcode.CHANNEL):
            body = self._bytes_at(chunk, at, length)
            if not self._is_declared and not (self._is_in_summary and self._has_bad_summary):
                self._declared.add(opcode, body)
            if opcode == Opcode.CHANNEL and not self._is_in_summary:
                self.channels_passed.append(int.from_bytes(body[:2], "little"))
        elif (opcode, length) == (Opcode.DATA_END, _DATA_END_BYTES):
            self._is_in_summary = True
        elif not self._is_in_summary:
            start = self._bytes_at(chunk, at, len(_ROSBAG2_METADATA))
            self.unread_records += not _is_bookkeeping(start, opcode, at, length)

    def _decompress(self, chunk: int) -> bytes:
        """Returns a chunk's decompressed records after checking their size and CRC. For a truncated
        chunk it returns what remains."""
        _, length = RECORD_HEAD.unpack(self._read_at(chunk, RECORD_HEAD.size))
        body = self._read_at(chunk + RECORD_HEAD.size, length)
        _, _, size, crc, name_length = _CHUNK_HEAD.unpack_from(body)
        compression = body[_CHUNK_HEAD.size : _CHUNK_HEAD.size + name_length]
        stored = memoryview(body)[_CHUNK_HEAD.size + name_length + _NUMBER.size :]
        data = decompress(stored, compression, size)
        if len(body) == length and (len(data) != size or (crc and crc != isal_zlib.crc32(data))):
            raise ValueError("damaged chunk")
        return data


def _is_bookkeeping(start: bytes, opcode: int, at: int, length: int) -> bool:
    """Says whether a record is a header, a message index or rosbag2's metadata, which hold no user
    data. The opcode alone is not enough, because damage may have changed a chunk's opcode."""
    if opcode == Opcode.MESSAGE_INDEX:
        _, entries_bytes = _INDEX_HEAD.unpack_from(start)
        return bool(length == _INDEX_HEAD.size + entries_bytes)
    if opcode == Opcode.METADATA:
        return start == _ROSBAG2_METADATA
    return opcode == Opcode.HEADER and at == len(MAGIC) + RECORD_HEAD.size
