"""Indexes a bag in a table with each message's topic, times and location.

A bag can hold millions of small messages, so they are indexed thousands at a time with NumPy.
"""

import os
import tempfile
from array import array
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

import numpy as np

from carla_sync.bags.bag_files import OpenParts
from carla_sync.bags.decompression import ZSTD_MAGIC, expanded
from carla_sync.bags.storage import HEAD_BYTES, Batch, Location, TopicMetadata
from carla_sync.bags.translation import Translation
from carla_sync.messages import cdr
from carla_sync.messages.kinds import Kind, kind_of, ros2_name, stamp_offset
from carla_sync.sync.clocks import Times

# Small messages lie between the images, and reading them later would decompress the whole bag
# again. So they are set aside in a scratch file during the first pass.
_SET_ASIDE = (Kind.SAMPLE, Kind.TRANSFORMS, Kind.INTRINSICS)
_ASIDE_IN_MEMORY_BYTES = 16 << 20
_LONGEST_FRAME_ID = 512
_STAMP_BYTES = 8
_ZSTD_WORD = int.from_bytes(ZSTD_MAGIC, "little")


class TopicLayout:
    """Describes how the messages of one topic are indexed and read."""

    def __init__(self, number: int, translation: Translation) -> None:
        self.number = number
        self.connection = connection = translation.connection
        self.fix = translation.fix
        self.type = ros2_name(connection.type)
        is_ros = connection.encoding in ("cdr", "ros1")
        self.kind = kind_of(self.type) if is_ros else Kind.OTHER
        # Where the header's stamp starts in a message, or None for a type with no header.
        self.stamp_at = stamp_offset(self.type, connection.encoding, connection.definition)
        self.is_set_aside = self.kind in _SET_ASIDE or connection.topic.endswith("/vehicle_status")
        is_placed = self.kind not in (Kind.TRANSFORMS, Kind.SAMPLE)
        self.has_frames = self.stamp_at is not None and is_placed

    def merge(self, other: TopicMetadata) -> None:
        """Fills in the QoS, type hash and latching from another publisher of the topic, where the
        first one gave none."""
        own = self.connection
        self.connection = own._replace(
            qos=own.qos or other.qos,
            type_hash=own.type_hash or other.type_hash,
            is_latching=own.is_latching or other.is_latching,
        )


class Source(NamedTuple):
    """Links one connection in a bag file, such as an MCAP channel, to the topic under which its
    messages are listed."""

    number: int
    stored: TopicMetadata
    translation: Translation
    layout: TopicLayout

    def message(self, stored: bytes | memoryview) -> bytes | memoryview:
        """Returns a stored message's bytes, decompressed, and converted to ROS 2 if it is from
        Foxglove or the RealSense SDK."""
        data = expanded(stored, self.stored.encoding)
        return self.translation.convert(data) if self.translation.convert else data


class MessageTable:
    """Holds a row for each message of a bag, in the order in which the files store them."""

    def __init__(self, parts: OpenParts) -> None:
        self._parts = parts
        self.sources: list[Source] = []
        self.source_numbers, self.part_numbers = array("q"), array("q")
        self.receive_ns, self.sent_ns, self.stamps_ns = array("q"), array("q"), array("q")
        # A message's frame is its number among the distinct frames of the whole bag.
        self.frame_numbers = array("q")
        self._frame_ids: dict[bytes, int] = {}
        self._chunks, self._offsets, self._lengths = array("q"), array("q"), array("q")
        self._aside = tempfile.SpooledTemporaryFile(_ASIDE_IN_MEMORY_BYTES)  # noqa: SIM115
        self._aside_bytes = 0

    def close(self) -> None:
        with suppress(OSError):  # a full disk has already been reported
            self._aside.close()

    def frame_ids(self) -> list[str]:
        names = (name.rstrip(b"\0").decode(errors="replace") for name in self._frame_ids)
        return list(map(cdr.frame_name, names))

    def read(self, row: int) -> bytes | memoryview:
        source = self.sources[self.source_numbers[row]]
        place = Location(self._chunks[row], self._offsets[row], self._lengths[row])
        if not source.layout.is_set_aside:
            return source.message(self._parts[self.part_numbers[row]].read(place))
        if self._aside_bytes > _ASIDE_IN_MEMORY_BYTES:
            # Forked processes share a file's position, so it must not be used.
            return source.message(os.pread(self._aside.fileno(), place.length, place.offset))
        self._aside.seek(place.offset)
        return source.message(self._aside.read(place.length))

    def add(self, part: int, batch: Batch, sources: Sequence[Source], which: Times) -> None:
        """Indexes a batch of messages from one file. `which` gives each message's index in
        `sources`."""

        def each(values: Sequence[int]) -> Times:
            return np.array(values)[which]

        layouts = [source.layout for source in sources]
        is_aside = each([layout.is_set_aside for layout in layouts])
        offsets, lengths = _column(batch.offsets), _column(batch.lengths)
        stored, heads = list(batch.heads), _Heads(batch.heads)
        # For nearly all messages, the first bytes as they are stored are enough.
        is_packed = each([s.stored.encoding == "cdr" for s in sources]) & heads.is_zstd()
        is_packed |= each([source.translation.convert is not None for source in sources])
        plain = stored.copy()
        for at in np.flatnonzero(is_packed | (is_aside & (lengths > HEAD_BYTES))).tolist():
            data: bytes | memoryview = stored[at]
            if len(data) < batch.lengths[at]:
                place = Location(batch.chunks[at], batch.offsets[at], batch.lengths[at])
                data = self._parts[part].read(place)
            stored[at] = bytes(data) if is_aside[at] else b""
            plain[at] = bytes(sources[which[at]].message(data)[:HEAD_BYTES])
        if is_packed.any():
            heads = _Heads(plain)
        if is_aside.any():
            kept = list(compress(stored, is_aside.tolist()))
            lengths[is_aside] = sizes = _column(list(map(len, kept)))
            offsets[is_aside] = self._set_aside(b"".join(kept)) + np.cumsum(sizes) - sizes
        is_cdr = each([layout.connection.encoding == "cdr" for layout in layouts])
        stamp_at = each([HEAD_BYTES if t.stamp_at is None else t.stamp_at for t in layouts])
        has_frame = each([layout.has_frames for layout in layouts])
        frame_numbers = np.zeros(len(which), np.int64)
        frame_numbers[has_frame] = self._numbered(heads.frame_ids(stamp_at, is_cdr, has_frame))
        for column, values in (
            (self.source_numbers, each([source.number for source in sources])),
            (self.part_numbers, np.full(len(which), part, np.int64)),
            (self.stamps_ns, heads.stamps_ns(stamp_at, is_cdr)),
            (self.frame_numbers, frame_numbers),
            (self._offsets, offsets),
            (self._lengths, lengths),
        ):
            column.frombytes(values.tobytes())
        self.receive_ns.fromlist(batch.receive_ns)
        self.sent_ns.fromlist(batch.sent_ns)
        self._chunks.fromlist(batch.chunks)

    def _set_aside(self, data: bytes) -> int:
        """Appends data to the scratch file, and returns the offset at which it starts."""
        start = self._aside_bytes
        self._aside.seek(start)
        self._aside_bytes += self._aside.write(data)
        self._aside.flush()
        return start

    def _numbered(self, frame_ids: list[bytes]) -> Times:
        for name in dict.fromkeys(frame_ids):
            self._frame_ids.setdefault(name, len(self._frame_ids))
        return np.fromiter(map(self._frame_ids.__getitem__, frame_ids), np.int64, len(frame_ids))


def _column(values: list[int]) -> Times:
    return np.fromiter(values, np.int64, len(values))


class _Heads:
    """Holds the first bytes of many messages, so that all their headers can be parsed at once."""

    def __init__(self, heads: Sequence[bytes]) -> None:
        self._sizes = np.fromiter(map(len, heads), np.int64, len(heads))
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._data = b"".join([*heads, bytes(2 * HEAD_BYTES)])
        # The 32-bit word that starts at each byte.
        self._words: Times = np.ndarray(len(self._data) - 3, "<u4", self._data, strides=(1,))
        self._first_words = self._words[self._starts]

    def is_zstd(self) -> Times:
        return self._first_words == _ZSTD_WORD

    def stamps_ns(self, stamp_at: Times, is_cdr: Times) -> Times:
        """Returns each message's header stamp, or zero if the message is too short to hold one."""
        seconds, nanoseconds = self._word(stamp_at, is_cdr), self._word(stamp_at + 4, is_cdr)
        seconds = np.where(is_cdr, seconds.astype(np.int32), seconds)  # ROS 2's are signed
        stamps_ns = seconds.astype(np.int64) * 1_000_000_000 + nanoseconds
        return np.where(stamp_at + _STAMP_BYTES <= self._sizes, stamps_ns, 0)

    def frame_ids(self, stamp_at: Times, is_cdr: Times, wanted: Times) -> list[bytes]:
        """Returns the frame id of each wanted message. It follows the stamp, as a length and that
        many bytes."""
        lengths = np.minimum(self._word(stamp_at + _STAMP_BYTES, is_cdr), _LONGEST_FRAME_ID)
        firsts = self._starts + stamp_at + _STAMP_BYTES + 4
        ends = np.minimum(firsts + lengths, self._starts + self._sizes)
        spans, data = zip(firsts[wanted].tolist(), ends[wanted].tolist(), strict=True), self._data
        return [data[first:end] for first, end in spans]

    def _word(self, at: Times, is_cdr: Times) -> Times:
        words = self._words[self._starts + at]
        # The second byte of a CDR message says which byte order it has.
        is_big_endian = is_cdr & (self._first_words & 0x100 == 0)
        return np.where(is_big_endian, words.byteswap(), words)
