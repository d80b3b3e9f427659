"""Reads a ROS 1 bag, even a truncated one. The rosbags library cannot, because it needs the index
at the end of the file."""

import re
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from carla_sync.bags.decompression import decompress
from carla_sync.bags.storage import (
    HEAD_BYTES,
    IN_PLACE,
    PARSE_ERRORS,
    Batch,
    Block,
    ChunkedFile,
    FileIndex,
    TopicMetadata,
)
from carla_sync.errors import BadInputError

MAGIC = b"#ROSBAG V2.0\n"
_MESSAGE, _BAG_HEADER, _CHUNK, _CHUNK_INFO, _CONNECTION = (bytes([op]) for op in (2, 3, 5, 6, 7))
_LENGTH = struct.Struct("<I")
_TIME = _COUNT = struct.Struct("<II")
_PLACE = struct.Struct("<Q")
_MAX_HEADER_BYTES = 1 << 20
# The whole head of a message's record: its three fields in any order, and the data's length.
_MESSAGE_HEAD = re.compile(
    rb"\x26\0\0\0(?:\x04\0\0\0op=(\x02)|\x09\0\0\0conn=(.{4})|\x0d\0\0\0time=(.{8})){3}(.{4})",
    re.DOTALL,
)
_MESSAGE_NUMBERS = struct.Struct("<IIII")

Fields = dict[bytes, bytes]


class Ros1File(ChunkedFile):
    """Scans and reads the messages of one ROS 1 bag file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        # The index lists every chunk, so the file is whole when none is left unlisted.
        self._unlisted_chunks = 0
        self._index_at = 0
        # The index's message count for each chunk, and its total for the chunks that a scan reads.
        self._counts: dict[int, int] = {}
        self._stated = 0

    def index(self) -> FileIndex | None:
        chunks, counts = [], Counter[int]()
        try:
            self._read_bag_header(self._record_head(IN_PLACE, len(MAGIC))[0])
            at = self._index_at or self.size
            while at < self.size:
                fields, data_at, length = self._record_head(IN_PLACE, at)
                at, data = data_at + length, self._read_at(data_at, length)
                if fields[b"op"] == _CONNECTION:
                    self._add_connection(fields, _fields(data))
                    continue
                held = dict(_COUNT.iter_unpack(data))
                counts.update(held)
                times_ns = _time_ns(fields[b"start_time"]), _time_ns(fields[b"end_time"])
                chunks.append((_PLACE.unpack(fields[b"chunk_pos"])[0], *times_ns, tuple(held)))
                self._counts[chunks[-1][0]] = sum(held.values())
        except PARSE_ERRORS:
            return None
        is_whole = at == self.size and 0 < len(chunks) == self._unlisted_chunks
        chunks.sort()
        if not is_whole or chunks[-1][0] >= at or not counts.keys() <= self.connections.keys():
            return None
        ends = [*(chunk[0] for chunk in chunks[1:]), self._index_at]
        blocks = [Block(c[0], end, *c[1:]) for c, end in zip(chunks, ends, strict=True)]
        return FileIndex(self.connections, counts, blocks)

    def batches(self, blocks: Sequence[Block] | None = None) -> Iterator[Batch]:
        """Yields the messages, and compares their number with the index. The format has no
        checksum, so some damage shows only as a wrong count."""
        self._stated = 0
        yield from super().batches(blocks)
        self._stated += sum(self._counts.get(block.first, 0) for block in blocks or ())
        if self._found < self._stated and not self.losses:
            self.losses.append(f"is damaged: {self._found:,} of {self._stated:,} messages are left")

    def _walk_block(self, block: Block) -> Iterator[list[Any]]:
        return self._walk(IN_PLACE, block.first, block.end)

    def _walk_file(self) -> Iterator[list[Any]]:
        yield from self._walk(IN_PLACE, len(MAGIC), self.size)
        self.is_finished = bool(self._index_at) and not self._unlisted_chunks

    def _walk(self, chunk: int, at: int, end: int) -> Iterator[list[Any]]:
        while at < end:
            fields, data_at, length = self._record_head(chunk, at)
            start, at, op = at, data_at + length, fields[b"op"]
            if op == _CHUNK and chunk == IN_PLACE:
                if fields[b"compression"] == b"none":
                    at = data_at  # its records follow as they are
                    continue
                yield from self._walk_chunk(start, is_whole=length > 0 and at <= end)
            if at > end:
                return
            if op == _MESSAGE:
                (number,), time_ns = _LENGTH.unpack(fields[b"conn"]), _time_ns(fields[b"time"])
                head = self._bytes_at(chunk, data_at, min(length, HEAD_BYTES))
                messages = [number, time_ns, time_ns, chunk, data_at, length, head]
                at = self._take_messages(messages, chunk, at, end)
                yield messages
            elif op == _CONNECTION:
                self._add_connection(fields, _fields(self._bytes_at(chunk, data_at, length)))
            elif op == _BAG_HEADER:
                self._read_bag_header(fields)
            elif op == _CHUNK_INFO:
                self._unlisted_chunks -= 1
                counts = _COUNT.iter_unpack(self._bytes_at(chunk, data_at, length))
                self._stated += sum(count for _, count in counts)
            if chunk == IN_PLACE:
                self.valid_bytes = at

    def _take_messages(self, messages: list[Any], chunk: int, first: int, end: int) -> int:
        """Parses a run of consecutive message records from the offset `first`, appends their fields
        to `messages`, and returns the offset after the last. This is several times as fast as the
        general record parser."""
        data, base = self._piece_at(chunk, first, end)
        at, stop = first - base, end - base
        heads_end = stop if len(data) >= stop else len(data) - HEAD_BYTES
        while (found := _MESSAGE_HEAD.match(data, at, heads_end)) and all(fields := found.groups()):
            number, seconds, nanoseconds, length = _MESSAGE_NUMBERS.unpack(b"".join(fields[1:]))
            if (body := found.end()) + length > stop:
                break
            at, time_ns = body + length, seconds * 1_000_000_000 + nanoseconds
            head = data[body : at if length < HEAD_BYTES else body + HEAD_BYTES]
            messages += number, time_ns, time_ns, chunk, base + body, length, head
        return base + at

    def _walk_chunk(self, start: int, *, is_whole: bool) -> Iterator[list[Any]]:
        try:
            yield from self._walk(start, 0, len(self._content(start)))
        except PARSE_ERRORS:
            self._damaged_chunks += is_whole

    def _decompress(self, chunk: int) -> bytes:
        fields, data_at, length = self._record_head(IN_PLACE, chunk)
        # A chunk's lengths are filled in when it is closed.
        stored = self._read_at(data_at, length or self.size)
        return decompress(
            stored, fields[b"compression"], _LENGTH.unpack(fields[b"size"])[0] or None
        )

    def _read_bag_header(self, fields: Fields) -> None:
        if fields.get(b"encryptor"):
            raise BadInputError(f"{self._path} is encrypted; run `rosbag decrypt` on it first.")
        (self._index_at,) = _PLACE.unpack(fields[b"index_pos"])
        (self._unlisted_chunks,) = _LENGTH.unpack(fields[b"chunk_count"])

    def _add_connection(self, fields: Fields, details: Fields) -> None:
        topic, type_name, definition = (
            text.decode(errors="replace")
            for text in (fields[b"topic"], details[b"type"], details[b"message_definition"])
        )
        (number,) = _LENGTH.unpack(fields[b"conn"])
        is_latching = details.get(b"latching", b"").lower() in (b"1", b"true")
        self.connections[number] = TopicMetadata(
            topic, type_name, "ros1", definition, is_latching=is_latching
        )

    def _record_head(self, chunk: int, at: int) -> tuple[Fields, int, int]:
        """Returns a record's header fields, where its data starts, and how long that is."""
        (size,) = _LENGTH.unpack(self._bytes_at(chunk, at, 4))
        if size > _MAX_HEADER_BYTES:
            raise ValueError("not a record")
        head = self._bytes_at(chunk, at + 4, size + 4)
        return _fields(head[:size]), at + size + 8, _LENGTH.unpack_from(head, size)[0]


def _time_ns(field: bytes) -> int:
    seconds, nanoseconds = _TIME.unpack(field)
    return int(seconds * 1_000_000_000 + nanoseconds)


def _fields(header: bytes) -> Fields:
    fields, at = {}, 0
    while at < len(header):
        end = at + 4 + _LENGTH.unpack_from(header, at)[0]
        name, _, value = header[at + 4 : end].partition(b"=")
        fields[name], at = value, end
    return fields
