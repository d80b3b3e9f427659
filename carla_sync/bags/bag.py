"""A bag as topics with times, and any message on demand.

Opening makes one pass that notes each message's times and place. Payloads stay on disk.
"""

import os
import tempfile
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from carla_sync.bags.arrival import arrival_times, without_repeats
from carla_sync.bags.bag_files import BagFiles, NotABagError, OpenParts, list_parts, reading_error
from carla_sync.bags.decompression import expanded, is_compressed
from carla_sync.bags.storage import (
    HEAD_BYTES,
    Block,
    Location,
    Storage,
    StoredMessage,
    TopicMetadata,
)
from carla_sync.bags.window import CAMERA_LIDAR_KINDS, Window, blocks_for
from carla_sync.errors import CarlaSyncError
from carla_sync.messages.cdr import Payload
from carla_sync.messages.kinds import Kind, kind_of, peek_frame_id, ros2_name, stamp_reader
from carla_sync.sync.clocks import Times, Timing, is_unset

# Small messages lie between the images, and reading them later would decompress the whole bag
# again. So they are set aside during the first pass.
_SET_ASIDE = (Kind.SAMPLE, Kind.TRANSFORMS, Kind.INTRINSICS)
_ASIDE_IN_MEMORY_BYTES = 16 << 20
# Eleven days. A longer span comes from a stray time, such as a message logged at zero.
LONGEST_RUN_NS = 10**15


@dataclass(frozen=True)
class Topic:
    """The arrays have one entry for each message, in the order of arrival."""

    name: str
    type: str
    kind: Kind
    # None for a type that has no header.
    stamps_ns: Times | None
    receive_ns: Times
    # The receive times, made to run on where the recorder's own clock restarted.
    arrival_ns: Times
    # The headers' frames in order of appearance, and for each message the number of its own.
    frame_ids: tuple[str, ...] = ()
    frame_numbers: Times | None = None
    # Further messages, which lie too far from the bag's window to have been read.
    unread: int = 0

    def __len__(self) -> int:
        return len(self.receive_ns)

    @property
    def timing(self) -> Timing:
        return Timing(
            self.receive_ns if self.stamps_ns is None else self.stamps_ns, self.arrival_ns
        )


class _Index:
    def __init__(self, connection: TopicMetadata) -> None:
        self.connection = connection
        self.type = ros2_name(connection.type)
        self.encoding = connection.encoding
        self.kind = kind_of(self.type) if self.encoding in ("cdr", "ros1") else Kind.OTHER
        self.read_stamp = stamp_reader(self.type, self.encoding, connection.definition)
        self.is_set_aside = self.kind in _SET_ASIDE or connection.topic.endswith("/vehicle_status")
        self.has_frames = bool(self.read_stamp) and self.kind not in (Kind.TRANSFORMS, Kind.SAMPLE)
        self.stamps_ns, self.receive_ns, self.places = array("q"), array("q"), array("q")
        self.sent_ns = array("q")
        self.frame_ids: dict[str, int] = {}
        self.frame_numbers = array("q")
        # In a folder of several series: by its first file, where each starts, and what tells the
        # same message in two.
        self.series_starts: dict[str, int] = {}
        self.digests = array("q")
        # From arrival order to stored order.
        self.order: Times = np.empty(0, np.int64)


class Bag:
    """A ROS 1 bag, a rosbag2 folder, a bare storage file or a folder of them. Use it from one
    thread at a time. With a window, an indexed bag is read only around that and at its start."""

    def __init__(
        self,
        path: Path,
        on_progress: Callable[[float], None] = lambda _: None,
        window: Window | None = None,
    ) -> None:
        self.path = path
        self._aside = tempfile.SpooledTemporaryFile(_ASIDE_IN_MEMORY_BYTES)  # noqa: SIM115
        self._parts = OpenParts([])
        try:
            listing = list_parts(path)
            self._parts = OpenParts(listing.paths)
            self._load(listing, on_progress, window)
            if any(topic.unread and _starts_unstamped(topic) for topic in self.topics.values()):
                self._parts.close()
                self._load(listing, on_progress, None)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise reading_error(path, error) from None
            raise

    def __enter__(self) -> "Bag":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def release_files(self) -> None:
        """Frees their cached chunks too. The index stays, and a read opens them again."""
        self._parts.close()

    def close(self) -> None:
        self.release_files()
        with suppress(OSError):  # of a full disk, which has been reported
            self._aside.close()

    def of_kind(self, *kinds: Kind) -> list[Topic]:
        """Leaves out topics with no message."""
        return [topic for topic in self.topics.values() if topic.kind in kinds and len(topic)]

    def read(self, topic: str, number: int) -> Payload:
        index = self._indexes[topic]
        stored = int(index.order[number])
        data: bytes | memoryview
        try:
            if index.is_set_aside:
                data = self._read_aside(*index.places[2 * stored : 2 * stored + 2])
            else:
                part, *place = index.places[4 * stored : 4 * stored + 4]
                data = self._parts[part].read(Location(*place))
        except OSError as error:
            raise CarlaSyncError(reading_error(self.path, error).sentence) from None
        return Payload(index.type, index.encoding, expanded(data, index.encoding))

    def messages(self, topic: str) -> Iterator[Payload]:
        return (self.read(topic, number) for number in range(len(self.topics[topic])))

    def connection(self, topic: str) -> TopicMetadata:
        return self._indexes[topic].connection

    def sent_ns(self, topic: str) -> Times:
        """The publisher's times where the bag has them, and else the receive times."""
        index = self._indexes[topic]
        return np.asarray(index.sent_ns, np.int64)[index.order]

    def _read_aside(self, offset: int, length: int) -> bytes:
        if self._aside.name is not None:  # on disk, where forked processes share one position
            return os.pread(self._aside.fileno(), length, offset)
        self._aside.seek(offset)
        return self._aside.read(length)

    def _load(
        self, listing: BagFiles, on_progress: Callable[[float], None], window: Window | None
    ) -> None:
        # Sentences on what could not be read.
        self.losses = listing.losses()
        # Of MCAP files: attachments and other records that hold no messages.
        self.unread_records = 0
        self._indexes: dict[str, _Index] = {}
        self._stated: Counter[_Index] = Counter()
        self._has_series = len(set(map(listing.series_of, listing.paths))) > 1
        chosen = self._blocks_for(window, listing) if window else None
        first_files: dict[str, str] = {}
        for part, path in enumerate(listing.paths):
            if chosen is not None and not chosen[part]:
                continue
            try:
                storage = self._parts[part]
            except NotABagError:
                if len(listing.paths) == 1:
                    raise
                self.losses.append(f"{path.name} is empty or not a bag file")
                continue
            series = first_files.setdefault(listing.series_of(path), path.name)
            known: dict[TopicMetadata, _Index] = {}
            for count, found in enumerate(storage.scan(None if chosen is None else chosen[part])):
                if (index := known.get(found.connection)) is None:
                    index = known[found.connection] = self._index_for(found.connection)
                    index.series_starts.setdefault(series, len(index.receive_ns))
                self._note(index, found, part, storage)
                if count % 64 == 0:
                    on_progress((part + storage.share_before(found.place)) / len(listing.paths))
            for connection in storage.connections.values():
                self._index_for(connection)
            self.losses += [f"{path.name} {loss}" for loss in storage.losses]
            self.unread_records += storage.unread_records
        self._aside.flush()
        for connection in listing.connections:
            self._indexes.setdefault(connection.topic, _Index(connection))
        times = (np.asarray(index.receive_ns) for index in self._indexes.values())
        spans_ns = [int(t.max()) - int(t.min()) for t in times if len(t)]
        span_ns = min(max(spans_ns, default=0), LONGEST_RUN_NS)
        self.topics = {
            name: _topic(name, index, span_ns, self._stated[index])
            for name, index in sorted(self._indexes.items())
        }

    def _blocks_for(self, window: Window, listing: BagFiles) -> Sequence[Sequence[Block]] | None:
        """By file, or None if all must be read."""
        indexes = []
        for part, path in enumerate(listing.paths):
            try:
                # A file that is compressed whole would be expanded twice.
                found = None if path.suffix == ".zstd" else self._parts[part].index()
            except NotABagError:
                found = None
            if found is None:
                return None
            indexes.append(found)
        if (chosen := blocks_for(window, indexes)) is not None:
            for found in indexes:
                for number, connection in found.connections.items():
                    self._stated[self._index_for(connection)] += found.counts.get(number, 0)
        return chosen

    def _index_for(self, connection: TopicMetadata) -> _Index:
        new = _Index(connection)
        index = self._indexes.setdefault(connection.topic, new)
        if (index.type, index.encoding) == (new.type, new.encoding):
            return index
        return self._indexes.setdefault(f"{connection.topic} ({new.type})", new)

    def _note(self, index: _Index, found: StoredMessage, part: int, storage: Storage) -> None:
        stored: bytes | memoryview = found.head
        is_needed_whole = index.is_set_aside or is_compressed(stored, index.encoding)
        if is_needed_whole and len(stored) < found.place.length:
            stored = storage.read(found.place)
        data = expanded(stored, index.encoding)
        if self._has_series:
            index.digests.append(zlib.crc32(data[:HEAD_BYTES]) ^ found.place.length << 31)
        index.receive_ns.append(found.receive_ns)
        index.sent_ns.append(found.sent_ns)
        if index.read_stamp:
            index.stamps_ns.append(index.read_stamp(data))
        if index.has_frames:
            frame_id = peek_frame_id(data, index.type, index.encoding)
            index.frame_numbers.append(index.frame_ids.setdefault(frame_id, len(index.frame_ids)))
        if index.is_set_aside:
            index.places.extend((self._aside.tell(), self._aside.write(stored)))
        else:
            index.places.extend((part, *found.place))


def _starts_unstamped(topic: Topic) -> bool:
    """A window counts from the first stamped message, which may then not have been read."""
    if topic.kind not in CAMERA_LIDAR_KINDS or topic.stamps_ns is None or not len(topic):
        return False
    unset = is_unset(topic.stamps_ns)
    return bool(unset[0] and not unset.all())


def _topic(name: str, index: _Index, bag_span_ns: int, stated: int) -> Topic:
    receive_ns = np.asarray(index.receive_ns, np.int64)
    starts = index.series_starts
    arrival_ns = arrival_times(receive_ns, [*starts.values()], bag_span_ns)
    order = np.arange(len(receive_ns))
    if len(starts) > 1 and index.read_stamp:
        digests, is_sensor = np.asarray(index.digests, np.int64), index.kind in CAMERA_LIDAR_KINDS
        order = without_repeats(name, receive_ns, digests, starts, is_sensor=is_sensor)
    order = index.order = order[np.argsort(arrival_ns[order], kind="stable")]
    return Topic(
        name,
        index.type,
        index.kind,
        stamps_ns=np.asarray(index.stamps_ns, np.int64)[order] if index.read_stamp else None,
        receive_ns=receive_ns[order],
        arrival_ns=arrival_ns[order],
        frame_ids=tuple(index.frame_ids),
        frame_numbers=np.asarray(index.frame_numbers, np.int64)[order]
        if index.has_frames
        else None,
        unread=max(stated - len(receive_ns), 0),
    )
