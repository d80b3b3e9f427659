"""Appends to a file past the page cache, which costs three times the work of the write itself."""

import errno
import fcntl
import io
import os
from pathlib import Path
from typing import Any

import numpy as np

# Direct writes take whole blocks, from memory that is aligned to them.
_BLOCK_BYTES = 4096
_BUFFER_BYTES = 8 << 20
# Each direct write waits for the disk, which for less than this is not worth it.
_LEAST_DIRECT_BYTES = 256 << 10


class DirectFile(io.BufferedIOBase):
    """`flush` leaves nothing in this process. What cannot go directly, such as a last part of a
    block or anything on a file system that refuses, goes through the cache."""

    def __init__(self, path: Path) -> None:
        self._cached = path.open("r+b")
        memory = np.empty(_BUFFER_BYTES + _BLOCK_BYTES, np.uint8)
        self._buffer = memory[-memory.ctypes.data % _BLOCK_BYTES :][:_BUFFER_BYTES]
        # Where the buffer lies in the file.
        self._start = self._cached.seek(path.stat().st_size // _BLOCK_BYTES * _BLOCK_BYTES)
        self._filled = self._cached.readinto(self._buffer.data)

    def tell(self) -> int:
        return self._start + self._filled

    def write(self, data: Any, /) -> int:
        rest = np.frombuffer(data, np.uint8)
        while len(rest):
            room = _BUFFER_BYTES - self._filled
            part, rest = rest[:room], rest[room:]
            self._buffer[self._filled : self._filled + len(part)] = part
            self._filled += len(part)
            if self._filled == _BUFFER_BYTES:
                self.flush()
        return len(data)

    def flush(self) -> None:
        filled, tail = self._filled, self._filled % _BLOCK_BYTES
        whole = filled - tail
        written = 0
        if whole >= _LEAST_DIRECT_BYTES:
            # The last flush left part of this block in the cache, and a direct write over it would
            # first wait for that to reach the disk.
            self._write_cached(0, _BLOCK_BYTES)
            written = _BLOCK_BYTES + self._write_directly(_BLOCK_BYTES, whole)
        self._write_cached(written, filled)
        self._buffer[:tail] = self._buffer[whole:filled]
        self._start, self._filled = self._start + whole, tail

    def close(self) -> None:
        with self._cached:
            super().close()

    def _write_cached(self, first: int, end: int) -> None:
        self._cached.seek(self._start + first)
        self._cached.write(self._buffer[first:end].data)
        self._cached.flush()

    def _write_directly(self, first: int, end: int) -> int:
        """How many bytes it wrote."""
        descriptor = self._cached.fileno()
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT)
            return os.pwrite(descriptor, self._buffer[first:end].data, self._start + first)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return 0
        finally:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
