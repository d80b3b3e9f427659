"""What the reader needs from one file of a bag, whatever its format."""

import os
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Holds any header, and the whole of most messages that are neither image nor cloud.
HEAD_BYTES = 1024
# The chunk of a message that lies in the file as it is.
IN_PLACE = 0
_CACHE_BYTES = 48 << 20


class Connection(NamedTuple):
    topic: str
    type: str
    # `cdr`, `ros1`, or one that is not decoded.
    encoding: str
    definition: str = ""


class Place(NamedTuple):
    chunk: int
    offset: int
    length: int


class Found(NamedTuple):
    connection: Connection
    receive_ns: int
    head: bytes
    place: Place


class Storage(ABC):
    def __init__(self) -> None:
        # These fill during `scan`. Each loss completes the sentence "The file ...".
        self.connections: dict[int, Connection] = {}
        self.losses: list[str] = []

    @abstractmethod
    def scan(self) -> Iterator[Found]:
        """Every complete message, in stored order. Indexes are not trusted, or needed."""

    @abstractmethod
    def read(self, place: Place) -> bytes | memoryview: ...

    @abstractmethod
    def share_before(self, place: Place) -> float:
        """How much of the file comes before a message, for a progress bar."""

    @abstractmethod
    def close(self) -> None: ...


class ChunkedFile(Storage):
    """A file of records, some of them inside compressed chunks. A chunk is known by where its
    record starts."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._file = path.open("rb")
        self._size = os.fstat(self._file.fileno()).st_size
        self._cache: OrderedDict[int, bytes] = OrderedDict()
        self._cached_bytes = 0

    @abstractmethod
    def _decompress(self, chunk: int) -> bytes: ...

    def read(self, place: Place) -> bytes | memoryview:
        if place.chunk == IN_PLACE:
            return self._read_at(place.offset, place.length)
        return memoryview(self._content(place.chunk))[place.offset : place.offset + place.length]

    def share_before(self, place: Place) -> float:
        return (place.chunk or place.offset) / self._size

    def close(self) -> None:
        self._file.close()

    def _read_at(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), max(min(length, self._size - offset), 0), offset)

    def _content(self, chunk: int) -> bytes:
        if chunk not in self._cache:
            self._cache[chunk] = self._decompress(chunk)
            self._cached_bytes += len(self._cache[chunk])
            while self._cached_bytes > _CACHE_BYTES and len(self._cache) > 1:
                self._cached_bytes -= len(self._cache.popitem(last=False)[1])
        self._cache.move_to_end(chunk)
        return self._cache[chunk]

    def _note_losses(self, damaged_chunks: int, orphans: int, sound_bytes: int | None) -> None:
        if damaged_chunks:
            self.losses.append(f"has {damaged_chunks:,} damaged chunks, which were skipped")
        if orphans:
            self.losses.append(f"has {orphans:,} messages whose topic record is lost")
        if sound_bytes is not None:
            self.losses.append(
                f"is cut off or was never closed: its records end at byte {sound_bytes:,} of "
                f"{self._size:,}"
            )
