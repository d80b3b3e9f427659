"""Opens a bag, lists its topics with their timestamps, and reads any message on demand.

Opening makes one pass that indexes each message's times and location. Payloads stay on disk.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from carla_sync.bags.arrival import Arrivals
from carla_sync.bags.bag_files import BagFiles, NotABagError, OpenParts, list_parts, reading_error
from carla_sync.bags.message_table import MessageTable, Source, TopicLayout
from carla_sync.bags.storage import Batch, Block, Storage, TopicMetadata
from carla_sync.bags.translation import Translator
from carla_sync.bags.window import CAMERA_LIDAR_KINDS, Window, blocks_for
from carla_sync.errors import CarlaSyncError, Note
from carla_sync.files.text import counted
from carla_sync.messages.cdr import Payload
from carla_sync.messages.kinds import Kind, ros2_name
from carla_sync.sync.clocks import Times, Timing, is_unset

# Messages are indexed once this many have been found, or while their chunks are still cached.
_BATCH_MESSAGES = 4096
_BATCH_BYTES = 16 << 20
# This is eleven days. A longer span comes from an outlier, such as a message logged at time zero.
LONGEST_RUN_NS = 10**15


@dataclass(frozen=True)
class Topic:
    """Describes one topic of a bag. Its arrays have one entry for each message, in order of
    arrival."""

    name: str
    type: str
    kind: Kind
    # None for a type that has no header.
    stamps_ns: Times | None
    receive_ns: Times
    # The receive times, shifted so that they keep increasing when the recorder's clock restarts.
    arrival_ns: Times
    # The distinct frame ids in order of appearance, and each message's index into them.
    frame_ids: tuple[str, ...] = ()
    frame_numbers: Times | None = None
    # The number of messages that were not read because they are far outside the time window.
    unread: int = 0
    # The number of messages that were left out because another file of the bag holds them too.
    repeats: int = 0
    # What the user must do before the messages can be decoded, as a clause.
    fix: str = ""

    def __len__(self) -> int:
        return len(self.receive_ns)

    @property
    def timing(self) -> Timing:
        return Timing(
            self.receive_ns if self.stamps_ns is None else self.stamps_ns, self.arrival_ns
        )


class Bag:
    """Reads a ROS 1 bag, a rosbag2 folder, a single storage file or a folder of such files. Use it
    from one thread at a time. With a `window`, an indexed bag is read only around that time window
    and at its start."""

    def __init__(
        self,
        path: Path,
        on_progress: Callable[[float], None] = lambda _: None,
        window: Window | None = None,
    ) -> None:
        self.path = path
        self._parts = OpenParts([])
        self._table = MessageTable(self._parts)
        try:
            listing = list_parts(path)
            self._parts = OpenParts(listing.paths)
            self._load(listing, on_progress, window)
            if any(topic.unread and _starts_unstamped(topic) for topic in self.topics.values()):
                self.close()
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
        """Closes the open files and frees their cached chunks. The index stays, and the next read
        opens them again."""
        self._parts.close()

    def close(self) -> None:
        self.release_files()
        self._table.close()

    def of_kind(self, *kinds: Kind) -> list[Topic]:
        """Returns the topics of these kinds that have at least one message."""
        return [topic for topic in self.topics.values() if topic.kind in kinds and len(topic)]

    def read(self, topic: str, number: int) -> Payload:
        """Returns a topic's serialised message with this index, counted in order of arrival."""
        layout = self._layouts[topic]
        try:
            data = self._table.read(self._rows[topic][number])
        except OSError as error:
            raise CarlaSyncError(reading_error(self.path, error).sentence) from None
        return Payload(layout.type, layout.connection.encoding, data)

    def messages(self, topic: str) -> Iterator[Payload]:
        return (self.read(topic, number) for number in range(len(self.topics[topic])))

    def connection(self, topic: str) -> TopicMetadata:
        """Returns a topic's type, encoding, message definition and QoS."""
        return self._layouts[topic].connection

    def sent_ns(self, topic: str) -> Times:
        """Returns the publisher's times where the bag has them, and else the receive times."""
        return np.asarray(self._table.sent_ns)[self._rows[topic]]

    def stored_order(self, topic: str) -> Times:
        """Returns the index of each of a topic's messages among all of the bag's messages, in the
        order in which the files store them."""
        return self._rows[topic]

    @property
    def repeat_notes(self) -> dict[str, Note]:
        """Returns a note for each topic that has messages stored in more than one file."""
        return {
            name: Note(
                "repeats",
                f"{name}: left out {counted(topic.repeats, 'message')} that another file also "
                "holds.",
            )
            for name, topic in self.topics.items()
            if topic.repeats
        }

    def _load(
        self, listing: BagFiles, on_progress: Callable[[float], None], window: Window | None
    ) -> None:
        # Each entry is a sentence about something that could not be read.
        self.losses = listing.losses()
        # The number of MCAP attachments and other records that hold no messages.
        self.unread_records = 0
        self._table, self._translator = MessageTable(self._parts), Translator()
        self._sources: dict[TopicMetadata, Source] = {}
        self._layouts: dict[str, TopicLayout] = {}
        self._stated: Counter[TopicLayout] = Counter()
        chosen = self._blocks_for(window, listing) if window else None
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
            for batch in _joined_batches(storage, None if chosen is None else chosen[part]):
                distinct = {
                    number: at for at, number in enumerate(dict.fromkeys(batch.connections))
                }
                which = np.fromiter(map(distinct.get, batch.connections), int, len(batch.heads))
                sources = [self._source_of(storage.connections[number]) for number in distinct]
                self._table.add(part, batch, sources, which)
                on_progress((part + storage.scanned_share()) / len(listing.paths))
            for connection in storage.connections.values():
                self._source_of(connection)
            self.losses += [f"{path.name} {loss}" for loss in storage.losses]
            self.unread_records += storage.unread_records
        stored_topics = {connection.topic for connection in self._sources}
        for listed in listing.connections:
            if listed.topic not in stored_topics:
                self._source_of(listed)
            elif listed.topic in self._layouts:
                self._layouts[listed.topic].merge(listed)
        self._parts.expect_concurrent_files(_count_concurrent_files(self._table))
        self._list_topics(listing)

    def _blocks_for(self, window: Window, listing: BagFiles) -> Sequence[Sequence[Block]] | None:
        """Returns the chunks or row ranges of each bag file that a time window needs, or None if
        everything must be read."""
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
        translated = [
            found._replace(
                connections={
                    number: self._translator.of(connection).connection
                    for number, connection in found.connections.items()
                }
            )
            for found in indexes
        ]
        if (chosen := blocks_for(window, translated)) is not None:
            for found in indexes:
                for number, connection in found.connections.items():
                    self._stated[self._source_of(connection).layout] += found.counts.get(number, 0)
        return chosen

    def _source_of(self, stored: TopicMetadata) -> Source:
        """Returns the `Source` that links a connection in a bag file to its topic, and creates it
        on first use. If a topic has a second message type, that becomes a separate topic with the
        type in its name."""
        if stored not in self._sources:
            translation = self._translator.of(stored)
            connection = translation.connection
            name, form = connection.topic, (ros2_name(connection.type), connection.encoding)
            if (first := self._layouts.get(name)) and (
                first.type,
                first.connection.encoding,
            ) != form:
                name = f"{name} ({form[0]})"
            if name not in self._layouts:
                self._layouts[name] = TopicLayout(len(self._layouts), translation)
            self._layouts[name].merge(connection)
            source = Source(len(self._sources), stored, translation, self._layouts[name])
            self._sources[stored] = source
            self._table.sources.append(source)
        return self._sources[stored]

    def _list_topics(self, listing: BagFiles) -> None:
        table, layouts = self._table, dict(sorted(self._layouts.items()))
        receive_ns, stamps_ns = np.asarray(table.receive_ns), np.asarray(table.stamps_ns)
        topic_numbers = np.array([s.layout.number for s in table.sources], int)[
            table.source_numbers
        ]
        ends = np.cumsum(np.bincount(topic_numbers, minlength=len(layouts)))
        grouped = np.split(np.argsort(topic_numbers, kind="stable"), ends)
        stored = {name: grouped[layout.number] for name, layout in layouts.items()}
        # A series is identified by the number of its first file.
        first_files: dict[str, int] = {}
        numbers = [
            first_files.setdefault(listing.series_of(p), n) for n, p in enumerate(listing.paths)
        ]
        series = np.array(numbers)[table.part_numbers]
        arrivals = {
            name: Arrivals(receive_ns[rows], stamps_ns[rows], series[rows])
            for name, rows in stored.items()
        }
        suspects = {name: own.possible_repeats() for name, own in arrivals.items()}
        # In stored order, each file is opened once and each chunk decompressed once.
        to_compare = sorted(
            row for name, own in suspects.items() for row in stored[name][own].tolist()
        )
        digests = {row: hashlib.sha256(table.read(row)).digest() for row in to_compare}
        times = (receive_ns[rows] for rows in stored.values() if len(rows))
        span_ns = min(max((int(t.max()) - int(t.min()) for t in times), default=0), LONGEST_RUN_NS)
        file_names, frame_ids = [path.name for path in listing.paths], table.frame_ids()
        frame_numbers = np.asarray(table.frame_numbers)
        self._rows: dict[str, Times] = {}
        self.topics: dict[str, Topic] = {}
        for name, layout in layouts.items():
            own = arrivals[name]
            is_repeat = own.repeats({n: digests[stored[name][n]] for n in suspects[name].tolist()})
            if layout.kind in CAMERA_LIDAR_KINDS:
                own.require_one_drive(name, is_repeat, file_names)
            arrival_ns = own.times_ns(span_ns)[~is_repeat]
            order = np.argsort(arrival_ns, kind="stable")
            rows = self._rows[name] = stored[name][~is_repeat][order]
            frames = (
                _topic_frame_ids(frame_numbers[rows], frame_ids)
                if layout.has_frames
                else ((), None)
            )
            self.topics[name] = Topic(
                name,
                layout.type,
                layout.kind,
                None if layout.stamp_at is None else stamps_ns[rows],
                receive_ns[rows],
                arrival_ns[order],
                frame_ids=frames[0],
                frame_numbers=frames[1],
                unread=max(self._stated[layout] - len(is_repeat), 0),
                repeats=int(is_repeat.sum()),
                fix=layout.fix,
            )


def _joined_batches(storage: Storage, blocks: Sequence[Block] | None) -> Iterator[Batch]:
    """Joins a file's batches into ones that are large enough to be worth NumPy's overhead."""
    gathered, size = Batch.of([]), 0
    for batch in storage.batches(blocks):
        for column, more in zip(gathered, batch, strict=True):
            column.extend(more)  # type: ignore[attr-defined]
        size += sum(batch.lengths)
        if len(gathered.heads) >= _BATCH_MESSAGES or size >= _BATCH_BYTES:
            yield gathered
            gathered, size = Batch.of([]), 0
    if gathered.heads:
        yield gathered


def _count_concurrent_files(table: MessageTable) -> int:
    """Returns the largest number of files that were being recorded at one time."""
    receive_ns = np.asarray(table.receive_ns)
    firsts = np.flatnonzero(np.diff(table.part_numbers, prepend=-1))
    starts_ns = np.sort(np.minimum.reduceat(receive_ns, firsts))
    ends_ns = np.sort(np.maximum.reduceat(receive_ns, firsts))
    return int((np.arange(len(firsts)) + 1 - np.searchsorted(ends_ns, starts_ns)).max(initial=1))


def _topic_frame_ids(numbers: Times, frame_ids: Sequence[str]) -> tuple[tuple[str, ...], Times]:
    """Returns one topic's distinct frame ids in order of appearance, and each message's index into
    them."""
    own: dict[str, int] = {}
    renumbered = np.zeros(len(frame_ids), np.int64)
    for number in dict.fromkeys(numbers.tolist()):
        renumbered[number] = own.setdefault(frame_ids[number], len(own))
    return tuple(own), renumbered[numbers]


def _starts_unstamped(topic: Topic) -> bool:
    """Says whether a camera or LiDAR topic starts with zero stamps and has real ones later. A time
    window counts from the first stamped message, which may then not have been read."""
    if topic.kind not in CAMERA_LIDAR_KINDS or topic.stamps_ns is None or not len(topic):
        return False
    unset = is_unset(topic.stamps_ns)
    return bool(unset[0] and not unset.all())
