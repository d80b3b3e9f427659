"""Watches an MCAP file while rosbag2's cache thread writes it, and adds what rosbag2 leaves out.

rosbag2 does not say how much is still in its cache, ignores failed writes, and cannot be asked to
write a chunk before it is full. It can compute the checksums, but ten times more slowly than we do.
"""

import ctypes
import errno
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import zstandard
from isal.isal_zlib import crc32, crc32_combine
from mcap.opcode import Opcode
from mcap.writer import MCAP0_MAGIC

from carla_sync.bags.mcap_summary import RECORD_HEAD
from carla_sync.bags.storage import PARSE_ERRORS, TopicMetadata
from carla_sync.messages.cdr import Message
from carla_sync.recording.mcap_tail import TailWriter
from carla_sync.recording.mcap_writer import MAX_PENDING_NS

# rosbag2 must be told to end its chunks at this size.
CHUNK_BYTES = 128 << 10
_POLL_S = 0.01
_SAVE_TAIL_AFTER_S = 0.25
# How many polls a full chunk may take to appear, without and with a sign of a failed write.
_MAX_IDLE_POLLS, _MAX_IDLE_POLLS_AFTER_ERROR = 1500, 200
_CHUNK_HEAD = struct.Struct("<BQQQQII")
_MESSAGE_HEAD_BYTES = 22
_CRC = struct.Struct("<I")
_DATA_RECORDS = Opcode.HEADER, Opcode.METADATA, Opcode.CHUNK, Opcode.MESSAGE_INDEX, Opcode.DATA_END
_LIBC = ctypes.CDLL(None, use_errno=True)


class _Pending(NamedTuple):
    """Describes a message that was given to rosbag2 and is not in the file yet."""

    # A message that is large enough to end its chunk is kept without its data, because it is never
    # saved in a tail.
    message: Message
    size: int
    crc: int
    since_s: float
    # The latest log time so far. A message that comes late must not look like a long wait.
    newest_ns: int


class McapMonitor:
    """Watches the file that rosbag2 writes, in order to limit its cache, detect failed writes and
    add checksums. Call `expect` before each message goes to rosbag2, and `wait` after it."""

    def __init__(self, path: Path, channels: Mapping[str, TopicMetadata], cache_bytes: int) -> None:
        self._cache_bytes = cache_bytes
        self._file = path.open("r+b")
        self.tail = TailWriter(path, channels)
        self._decompressor = zstandard.ZstdDecompressor()
        # Where the next record starts, and the checksum of the file up to there.
        self._offset, self._data_crc = len(MCAP0_MAGIC), crc32(MCAP0_MAGIC)
        self._has_data_end = False
        self._flush_errno = 0
        self._changed = threading.Condition()
        # The messages that are not in the file yet, and those of them not in the tail either.
        self._pending: deque[_Pending] = deque()
        self._unsaved: deque[_Pending] = deque()
        self._pending_bytes = self._newest_ns = 0
        self._error: Exception | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def unwritten_bytes(self) -> int:
        """Returns how many bytes of messages were given to rosbag2 and have not reached the file
        yet."""
        unread_bytes = os.fstat(self._file.fileno()).st_size - self._offset
        return max(self._pending_bytes - unread_bytes, 0)

    def expect(self, topic: str, log_time_ns: int, data: bytes) -> None:
        """Registers a message that is about to be given to rosbag2."""
        message = Message(topic, log_time_ns, data if len(data) < CHUNK_BYTES else b"")
        self._newest_ns = max(self._newest_ns, log_time_ns)
        entry = _Pending(message, len(data), crc32(data), time.monotonic(), self._newest_ns)
        with self._changed:
            self._pending.append(entry)
            self._unsaved.append(entry)
            self._pending_bytes += entry.size

    def wait(self) -> None:
        """Blocks while rosbag2 has more than `cache_bytes` still to write, or while the messages
        that are only in memory span more than MAX_PENDING_NS. Raises OSError if a write has
        failed."""
        with self._changed:
            while not self._error and (
                self._pending_bytes > self._cache_bytes or self._unsaved_ns() > MAX_PENDING_NS
            ):
                self._changed.wait()
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def finish(self) -> None:
        """Adds the last checksums, after `stop` and after rosbag2 has closed the file."""
        with self._file:
            if self._error:
                raise self._error
            self._follow()
            if self._pending or not self._has_data_end:
                raise self._write_error()

    def _unsaved_ns(self) -> int:
        return self._unsaved[-1].newest_ns - self._unsaved[0].newest_ns if self._unsaved else 0

    def _run(self) -> None:
        idle_polls = 0
        try:
            while not self._stopping.wait(_POLL_S):
                # The end of each chunk would otherwise stay in the C library's buffer. This flushes
                # log files too, so an error is only a hint that our file has one.
                if _LIBC.fflush(None):
                    self._flush_errno = ctypes.get_errno()
                offset = self._offset
                self._follow()
                is_idle = offset == self._offset and self._pending_bytes >= CHUNK_BYTES
                idle_polls = idle_polls + 1 if is_idle else 0
                limit = _MAX_IDLE_POLLS_AFTER_ERROR if self._flush_errno else _MAX_IDLE_POLLS
                if idle_polls > limit:
                    raise self._write_error()
                self._save_tail_if_due()
                with self._changed:
                    self._changed.notify()
        except Exception as error:  # `wait` raises it, and would otherwise never return
            with self._changed:
                self._error = error
                self._changed.notify()

    def _save_tail_if_due(self) -> None:
        with self._changed:
            if not self._unsaved or self._pending_bytes >= CHUNK_BYTES:
                return
            age_s = max(time.monotonic() - self._unsaved[0].since_s, self._unsaved_ns() / 1e9)
            if age_s < _SAVE_TAIL_AFTER_S:
                return
            messages, newly_saved = [entry.message for entry in self._pending], len(self._unsaved)
        self.tail.save(self._offset, messages)
        with self._changed:
            for _ in range(newly_saved):
                self._unsaved.popleft()

    def _follow(self) -> None:
        """Reads the complete records that rosbag2 has written since the last call. Raises OSError
        if one does not parse, since that means that an earlier write failed and left bytes out."""
        size = os.fstat(self._file.fileno()).st_size
        while not self._has_data_end and self._offset + RECORD_HEAD.size <= size:
            self._file.seek(self._offset)
            head = self._file.read(RECORD_HEAD.size)
            opcode, length = RECORD_HEAD.unpack(head)
            if opcode not in _DATA_RECORDS:
                raise self._write_error()
            if (end := self._offset + RECORD_HEAD.size + length) > size:
                return
            if opcode == Opcode.CHUNK:
                self._add_chunk(head, end)
            elif opcode == Opcode.DATA_END:
                os.pwrite(self._file.fileno(), _CRC.pack(self._data_crc), end - _CRC.size)
                self._has_data_end = True
            else:
                self._data_crc = crc32(head + self._file.read(length), self._data_crc)
            self._offset = end

    def _add_chunk(self, head: bytes, end: int) -> None:
        with suppress(*PARSE_ERRORS, IndexError):
            head += self._file.read(_CHUNK_HEAD.size - len(head))
            *first_fields, size, _, name_bytes = _CHUNK_HEAD.unpack(head)
            name_and_length = self._file.read(min(name_bytes, len("zstd")) + 8)
            stored_bytes = end - self._file.tell()
            if name_bytes:
                stored = self._file.read(max(stored_bytes, 0))
                crc = self._content_crc(self._decompressor.stream_reader(stored), size)
                stored_crc = crc32(stored)
            else:
                crc = stored_crc = self._content_crc(self._file, size)
            head = _CHUNK_HEAD.pack(*first_fields, size, crc, name_bytes)
            os.pwrite(self._file.fileno(), head, self._offset)
            self._data_crc = crc32(head + name_and_length, self._data_crc)
            self._data_crc = crc32_combine(self._data_crc, stored_crc, stored_bytes)
            return
        raise self._write_error()

    def _content_crc(self, content: BinaryIO, size: int) -> int:
        """Returns the CRC of a chunk's content. A large message fills a chunk and so ends it. Its
        CRC was computed before it was written, so it need not be read back or decompressed."""
        crc = 0
        while size > 0:
            head = content.read(RECORD_HEAD.size)
            opcode, length = RECORD_HEAD.unpack(head)
            if (size := size - RECORD_HEAD.size - length) < 0:
                raise ValueError("a record overruns its chunk")
            if opcode != Opcode.MESSAGE:
                crc = crc32(head + content.read(length), crc)
                continue
            entry = self._take_pending()
            if length != _MESSAGE_HEAD_BYTES + entry.size:
                raise ValueError("a message in the file differs in size from the one written")
            crc = crc32(head + content.read(_MESSAGE_HEAD_BYTES), crc)
            crc = crc32_combine(crc, entry.crc, entry.size)
            if size:
                content.seek(entry.size, os.SEEK_CUR)
        return crc

    def _take_pending(self) -> _Pending:
        with self._changed:
            entry = self._pending.popleft()
            self._pending_bytes -= entry.size
            if len(self._unsaved) > len(self._pending):
                self._unsaved.popleft()
            return entry

    def _write_error(self) -> OSError:
        if self._flush_errno:
            return OSError(self._flush_errno, os.strerror(self._flush_errno))
        return OSError(errno.EIO, "part of what rosbag2 wrote is not in the file")
