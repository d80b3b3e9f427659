"""A bag as topics with times, and any message on demand.

Opening makes one pass that notes each message's times and place. Payloads stay on disk.
"""

import tempfile
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zstandard

from carla_sync.bags.bag_files import ZSTD_MAGIC, NotABagError, OpenParts, list_parts
from carla_sync.bags.storage import Location, Storage, StoredMessage, TopicMetadata
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.messages.cdr import Payload
from carla_sync.messages.kinds import Kind, kind_of, peek_frame_id, ros2_name, stamp_reader
from carla_sync.sync.clocks import SAME_CLOCK_NS, Times, Timing
from carla_sync.sync.jumps import run_numbers

# Small messages lie between the images, and reading them later would decompress the whole bag
# again. So they are set aside during the first pass.
_SET_ASIDE = (Kind.SAMPLE, Kind.TRANSFORMS, Kind.INTRINSICS)
_ASIDE_IN_MEMORY_BYTES = 16 << 20
# Eleven days. A longer span comes from a stray time, such as a message logged at zero.
_LONGEST_RUN_NS = 10**15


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

    def __len__(self) -> int:
        return len(self.receive_ns)

    @property
    def timing(self) -> Timing:
        return Timing(
            self.receive_ns if self.stamps_ns is None else self.stamps_ns, self.arrival_ns
        )


class _Index:
    def __init__(self, connection: TopicMetadata) -> None:
        self.type = ros2_name(connection.type)
        self.encoding = connection.encoding
        self.kind = kind_of(self.type) if self.encoding in ("cdr", "ros1") else Kind.OTHER
        self.read_stamp = stamp_reader(self.type, self.encoding, connection.definition)
        self.is_set_aside = self.kind in _SET_ASIDE or connection.topic.endswith("/vehicle_status")
        self.has_frames = bool(self.read_stamp) and self.kind not in (Kind.TRANSFORMS, Kind.SAMPLE)
        self.stamps_ns, self.receive_ns, self.places = array("q"), array("q"), array("q")
        self.frame_ids: dict[str, int] = {}
        self.frame_numbers = array("q")
        # From arrival order to stored order, where they differ.
        self.order: Times | None = None


class Bag:
    """A ROS 1 bag, a rosbag2 folder, or a bare storage file. Use it from one thread at a time."""

    def __init__(self, path: Path, on_progress: Callable[[float], None] = lambda _: None) -> None:
        self.path = path
        # Sentences on what could not be read.
        self.losses: list[str] = []
        self._indexes: dict[str, _Index] = {}
        self._aside = tempfile.SpooledTemporaryFile(_ASIDE_IN_MEMORY_BYTES)  # noqa: SIM115
        self._parts = OpenParts([])
        try:
            self._scan(on_progress)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise BadInputError(f"Cannot read {path}: {error.strerror}.") from None
            raise
        times = (np.asarray(index.receive_ns) for index in self._indexes.values())
        spans_ns = [int(t.max()) - int(t.min()) for t in times if len(t)]
        span_ns = min(max(spans_ns, default=0), _LONGEST_RUN_NS)
        self.topics = {
            name: _topic(name, index, span_ns) for name, index in sorted(self._indexes.items())
        }

    def __enter__(self) -> "Bag":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._parts.close()
        self._aside.close()

    def of_kind(self, *kinds: Kind) -> list[Topic]:
        """Leaves out topics with no message."""
        return [topic for topic in self.topics.values() if topic.kind in kinds and len(topic)]

    def read(self, topic: str, number: int) -> Payload:
        index = self._indexes[topic]
        stored = int(number if index.order is None else index.order[number])
        data: bytes | memoryview
        if not index.is_set_aside:
            part, *place = index.places[4 * stored : 4 * stored + 4]
            try:
                data = _expanded(self._parts[part].read(Location(*place)), index)
            except OSError as error:
                raise CarlaSyncError(
                    f"Cannot read {self.path} any more ({error.strerror}); check its disk."
                ) from None
        else:
            self._aside.seek(index.places[2 * stored])
            data = self._aside.read(index.places[2 * stored + 1])
        return Payload(index.type, index.encoding, data)

    def messages(self, topic: str) -> Iterator[Payload]:
        return (self.read(topic, number) for number in range(len(self.topics[topic])))

    def _scan(self, on_progress: Callable[[float], None]) -> None:
        listing = list_parts(self.path)
        self._parts = OpenParts(listing.paths)
        self.losses += [f"{name} is listed in metadata.yaml but absent" for name in listing.missing]
        for part, path in enumerate(listing.paths):
            try:
                storage = self._parts[part]
            except NotABagError:
                if len(listing.paths) == 1:
                    raise
                self.losses.append(f"{path.name} is empty or not a bag file")
                continue
            known: dict[TopicMetadata, _Index] = {}
            for count, found in enumerate(storage.scan()):
                if found.connection not in known:
                    known[found.connection] = self._index_for(found.connection)
                self._note(known[found.connection], found, part, storage)
                if count % 64 == 0:
                    on_progress((part + storage.share_before(found.place)) / len(listing.paths))
            for connection in storage.connections.values():
                self._index_for(connection)
            self.losses += [f"{path.name} {loss}" for loss in storage.losses]
        for connection in listing.connections:
            self._indexes.setdefault(connection.topic, _Index(connection))

    def _index_for(self, connection: TopicMetadata) -> _Index:
        new = _Index(connection)
        index = self._indexes.setdefault(connection.topic, new)
        if (index.type, index.encoding) == (new.type, new.encoding):
            return index
        return self._indexes.setdefault(f"{connection.topic} ({new.type})", new)

    def _note(self, index: _Index, found: StoredMessage, part: int, storage: Storage) -> None:
        data: bytes | memoryview = found.head
        if len(data) < found.place.length and (index.is_set_aside or data[:4] == ZSTD_MAGIC):
            data = storage.read(found.place)
        data = _expanded(data, index)
        index.receive_ns.append(found.receive_ns)
        if index.read_stamp:
            index.stamps_ns.append(index.read_stamp(data))
        if index.has_frames:
            frame_id = peek_frame_id(data, index.type, index.encoding)
            index.frame_numbers.append(index.frame_ids.setdefault(frame_id, len(index.frame_ids)))
        if index.is_set_aside:
            index.places.extend((self._aside.tell(), self._aside.write(data)))
        else:
            index.places.extend((part, *found.place))


def _expanded(data: bytes | memoryview, index: _Index) -> bytes | memoryview:
    """Undoes rosbag2's compression by message. No CDR message starts as a zstd frame does."""
    if index.encoding != "cdr" or data[:4] != ZSTD_MAGIC:
        return data
    try:
        return zstandard.ZstdDecompressor().decompressobj().decompress(data)
    except zstandard.ZstdError:
        return b""  # counted when it fails to decode


def _topic(name: str, index: _Index, bag_span_ns: int) -> Topic:
    receive_ns = arrival_ns = np.asarray(index.receive_ns, np.int64)
    stamps_ns = np.asarray(index.stamps_ns, np.int64) if index.read_stamp else None
    frame_numbers = np.asarray(index.frame_numbers, np.int64) if index.has_frames else None
    if (np.diff(receive_ns) < 0).any():
        arrival_ns = receive_ns + run_numbers(receive_ns) * (bag_span_ns + SAME_CLOCK_NS // 10)
        order = index.order = np.argsort(arrival_ns, kind="stable")
        receive_ns, arrival_ns = receive_ns[order], arrival_ns[order]
        stamps_ns = None if stamps_ns is None else stamps_ns[order]
        frame_numbers = None if frame_numbers is None else frame_numbers[order]
    times = stamps_ns, receive_ns, arrival_ns
    return Topic(name, index.type, index.kind, *times, tuple(index.frame_ids), frame_numbers)
