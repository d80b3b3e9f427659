"""Repairs a recording after a kill, a crash or a full disk.

Each step either changes nothing or replaces one file atomically with a verified one, and the
sidecar is written last. So recovery can itself be killed and run again.
"""

import filecmp
import shutil
from collections import Counter, defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import combinations, count
from pathlib import Path

from carla_sync.bags.bag_files import (
    absent_splits,
    list_parts,
    read_metadata,
    split_of,
    storage_files,
)
from carla_sync.bags.decompression import is_compressed
from carla_sync.bags.mcap_file import McapFile
from carla_sync.bags.sqlite_file import SqliteFile
from carla_sync.bags.storage import Storage, StoredMessage, TopicMetadata
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.other_inputs import refuse_other_input
from carla_sync.files.output import hold
from carla_sync.files.text import counted
from carla_sync.messages import cdr, topics
from carla_sync.messages.kinds import kind_of
from carla_sync.messages.status import decode_frame
from carla_sync.recording import rosbag2_metadata, sidecar, sync_table
from carla_sync.recording.live import PERIODIC_KINDS, ArrivalLog
from carla_sync.recording.mcap_tail import SCRATCH_PREFIX, McapFileWithTail
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.recording.plan import PlannedTopic, RunReport, SyncPlan
from carla_sync.recording.rosbag2_metadata import SQLITE_SUFFIX, FileFacts, joined, read_facts
from carla_sync.recording.sidecar import Sidecar, SyncSummary, TopicAccount
from carla_sync.recording.split_bag import Flusher, file_name, merge_sqlite_log


@dataclass(frozen=True)
class Recovery:
    """Holds the result of recovering a recording, with notes on what was repaired."""

    # None for a bag that another tool recorded.
    sidecar: Sidecar | None
    files: list[FileFacts]
    notes: list[str]


@dataclass
class _Content:
    """Collects the topics, stamps and settings in the files that have been read so far."""

    # Both are empty for a bag that another tool recorded.
    streams: list[str]
    channels: dict[str, TopicMetadata]
    # This is set for a live recording that was killed before it could count its lost messages.
    log: ArrivalLog | None
    arrivals: list[tuple[str, int]] = field(default_factory=list)
    incomplete_frames: int = 0
    # Settings for rosbag2's metadata.yaml, which a killed recorder has not written.
    settings: dict[str, str] = field(default_factory=dict)

    def read(self, file: Storage) -> Counter[str]:
        """Scans one file, and returns its number of messages on each topic."""
        found_on: Counter[TopicMetadata] = Counter()
        for found in file.scan():
            topic = found.connection.topic
            found_on[found.connection] += 1
            if is_compressed(found.head, found.connection.encoding):
                self.settings = {"compression_format": "zstd", "compression_mode": "MESSAGE"}
            with suppress(*cdr.MALFORMED):  # with no checksum, damage gets this far
                if topic == topics.FRAMES and self.streams:
                    frame = decode_frame(bytes(file.read(found.place)))
                    self.incomplete_frames += not frame.complete
                elif topic in self.streams:
                    self.arrivals.append((topic, cdr.peek_stamp_ns(found.head)))
            if self.log and topic != topics.FRAMES:
                self._log_arrival(self.log, file, found)
        counts: Counter[str] = Counter()
        for connection in dict.fromkeys([*file.connections.values(), *found_on]):
            self.channels[connection.topic] = rosbag2_metadata.portable(connection)
            counts[connection.topic] += found_on[connection]
        return +counts

    def _log_arrival(self, log: ArrivalLog, file: Storage, found: StoredMessage) -> None:
        # A channel's record lies where the recorder subscribed, whenever its first message came.
        for channel in (*map(file.connections.get, file.channels_passed), found.connection):
            if channel and channel.topic not in log.topics and channel.topic != topics.FRAMES:
                log.add_topic(PlannedTopic(name=channel.topic, type=channel.type), 0)
        file.channels_passed.clear()
        topic, type_name, stamp_ns = found.connection.topic, found.connection.type, None
        data = bytes(file.read(found.place))
        if topic in self.streams or kind_of(type_name) in PERIODIC_KINDS:
            with suppress(*cdr.MALFORMED):
                stamp_ns = cdr.peek_stamp_ns(data)
        if found.connection.qos and stamp_ns in log.topics[topic].stamps_ns[-1:]:
            stamp_ns = None  # each split repeats a latched message, also of a driver that is dead
        log.add_arrival(topic, found.receive_ns, stamp_ns)
        log.check(topic, data)


def recover(folder: Path) -> Recovery:
    """Repairs the recording in a folder, so that it can be played and read."""
    if not folder.is_dir():
        refuse_other_input(folder, "a recording")
        raise BadInputError(f"{folder} is not a folder; give the folder of a recording.")
    try:
        with hold(folder):
            return _recover(folder)
    except BlockingIOError:
        raise BadInputError(f"{folder} is still being written; stop that process first.") from None
    except OSError as error:
        raise CarlaSyncError(
            f"Cannot recover {folder} ({error.strerror}); it needs write access and room for "
            "two copies of a damaged file. Nothing was removed."
        ) from None


def _recover(folder: Path) -> Recovery:
    described = sidecar.read_sidecar(folder) if (folder / sidecar.FILE_NAME).exists() else None
    if not (paths := _data_files(folder, described)):  # an unpacked folder has a sidecar too
        refuse_other_input(folder, "a recording")
    if not paths and described is None:
        raise BadInputError(
            f"{folder} holds no .mcap or .db3 file; give the folder of a recording."
        )
    if paths:
        _require_one_whole_series(folder, paths, is_ours=described is not None)
    kept = rosbag2_metadata.settings_to_keep(folder) if described is None else {}
    compress = described is None or described.compression == "zstd"
    streams = SyncPlan.of(described.sync).streams if described else []
    is_uncounted = described and described.status == "recording" and not described.is_simulated
    content = _Content(streams, _listed_channels(described), ArrivalLog() if is_uncounted else None)
    files: list[FileFacts] = []
    notes: list[str] = []
    unreadable: list[Path] = []
    for path in paths:
        if path.suffix == SQLITE_SUFFIX:
            if facts := _recover_sqlite(path, content):
                files.append(facts)
            else:
                unreadable.append(path)
            continue
        with closing(McapFileWithTail(path)) as file:
            counts = content.read(file)
            facts = read_facts(path)
            if facts is not None and +facts.counts == counts and not file.is_damaged:
                files.append(facts)
            elif counts:
                # Unlike a cut-off end, damage may hide data that a better tool can save.
                may_hold_more = file.is_damaged or file.unread_records or facts is not None
                copy = _backup_path(path) if may_hold_more else None
                files.append(_rebuild(path, content.channels, counts, compress, copy))
                notes.append(_rebuild_note(files[-1], file, copy))
            else:
                unreadable.append(path)
    if not joined(files).counts:
        raise CarlaSyncError(
            f"No file in {folder} holds a complete message, so there is nothing to recover."
        )
    for path in unreadable:
        kept_name = path.replace(_backup_path(path)).name
        notes.append(
            f"{path.name} has no message that can be read, and was renamed to {kept_name}."
        )
    metadata = folder / rosbag2_metadata.FILE_NAME
    if described is None and metadata.exists() and read_metadata(folder) is None:
        kept_name = metadata.replace(_backup_path(metadata)).name
        notes.append(f"{metadata.name} was cut off or damaged, and was renamed to {kept_name}.")
    channels = list(content.channels.values())
    rosbag2_metadata.write_metadata(folder, channels, files, kept | content.settings)
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
        shutil.rmtree(scratch)
    is_stale = described is not None and not _agrees(described, files)
    if described is not None and (is_stale or not (folder / sync_table.FILE_NAME).exists()):
        sync = rewrite_table(folder, described.sync, content.arrivals)
        # Under `keep: frames`, only the frames' own messages remember the incomplete ones.
        sync.incomplete_frames = max(sync.incomplete_frames, content.incomplete_frames)
        if is_stale:
            described = _rewrite_sidecar(folder, described, content, joined(files), sync)
    return Recovery(described, files, notes)


def _data_files(folder: Path, described: Sidecar | None) -> list[Path]:
    paths = storage_files(folder)
    if any(path.suffix == ".zstd" for path in paths):
        raise BadInputError(
            f"{folder} has files that rosbag2 compressed whole; run `zstd -d --rm` on each "
            ".zstd file, and move metadata.yaml away."
        )
    mcap = [path for path in paths if path.suffix == ".mcap"]
    is_sqlite = described.storage == "sqlite3" if described else not mcap
    return [path for path in paths if path.suffix == SQLITE_SUFFIX] if is_sqlite else mcap


def _recover_sqlite(path: Path, content: _Content) -> FileFacts | None:
    """Merges an SQLite file's write-ahead log and returns its counts and times, or None if no
    message can be read. SQLite repairs an interrupted write itself."""
    merge_sqlite_log(path)
    with closing(SqliteFile(path, has_log=False)) as file:
        if content.read(file) and file.losses:
            raise CarlaSyncError(
                f"{path} {file.losses[0]}, and a damaged SQLite file cannot be repaired; "
                "`carla-sync rewrite` copies what can be read into a new bag."
            )
    return None if file.losses else read_facts(path)


def _require_one_whole_series(folder: Path, paths: list[Path], *, is_ours: bool) -> None:
    """Raises an error if a split file is missing, or if the folder has a file that is not part of
    this bag. The new metadata.yaml must not forget a file or include a copy."""
    listing = list_parts(folder)
    listed = listing.paths if listing.has_metadata else []
    shortest = min(set(listed) & set(paths) or paths, key=lambda path: (len(path.name), path))
    series, _ = split_of(file_name(0, shortest.suffix) if is_ours else shortest.name)
    # Since Lyrical, two recordings can have splits whose names differ only in the date.
    numbered = {split_of(path.name): path for path in sorted(paths, reverse=True)}
    own = [path for (name, _), path in sorted(numbered.items()) if name == series]
    others = sorted({*paths} - {*own, *listed})
    if strays := [*others, *(path for path in _copies(own) if path not in listed)]:
        raise BadInputError(
            f"{folder} also holds {strays[0].name}, which is not one of this bag's files; move it "
            "to another folder. Nothing was changed."
        )
    expected = listing.missing if listing.has_metadata else []
    if not set(own) <= set(listed):
        last = split_of(own[-1].name)[1]
        earlier = [file_name(number, shortest.suffix) for number in range(last)]
        expected += earlier if is_ours else absent_splits(own)
    accounted_for = {split_of(path.name.removesuffix(".damaged")) for path in folder.iterdir()}
    if absent := [name for name in dict.fromkeys(expected) if split_of(name) not in accounted_for]:
        raise BadInputError(
            f"{folder} lacks {', '.join(absent)}; put it back, or if it is gone for good, create "
            "an empty file of that name. Nothing was changed."
        )


def _copies(paths: list[Path]) -> list[Path]:
    """Returns the finished files that are exact copies of another. A long drive has thousands of
    files, so only those of equal size and end time are compared."""
    alike = defaultdict(list)
    for path in paths:
        if facts := read_facts(path):
            alike[path.stat().st_size, facts.end_ns].append(path)
    pairs = (pair for group in alike.values() for pair in combinations(group, 2))
    return [copy for original, copy in pairs if filecmp.cmp(original, copy, shallow=False)]


def _backup_path(path: Path) -> Path:
    """Returns an unused `.damaged` name under which to keep the original of a file."""
    places = (path.with_name(f"{path.name}.damaged{number or ''}") for number in count())
    return next(place for place in places if not place.exists())


def _listed_channels(described: Sidecar | None) -> dict[str, TopicMetadata]:
    """Returns the topics that the recording's metadata.json lists. A topic that had no message
    before the crash may be missing from the MCAP files."""
    return {
        topic: rosbag2_metadata.channel_for(topic, entry.type, latched=topic in topics.LATCHED)
        for topic, entry in (described.topics if described else {}).items()
    }


def _rebuild(
    path: Path,
    channels: dict[str, TopicMetadata],
    counts: Counter[str],
    compress: bool,
    copy: Path | None,
) -> FileFacts:
    """Replaces an unfinished or damaged MCAP file with a complete, indexed one that holds its
    readable messages. If `copy` is given, the original is saved there."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    try:
        writer = McapWriter(draft, list(channels.values()), compress)
        with closing(Flusher(draft)), closing(writer), closing(McapFileWithTail(path)) as file:
            for connection, receive_ns, _, place, sent_ns in file.scan():
                data = bytes(file.read(place))
                writer.write(connection.topic, receive_ns % 2**64, data, sent_ns % 2**64)
        facts = read_facts(draft)
        with closing(McapFile(draft)) as file:
            reread = Counter(found.connection.topic for found in file.scan())
        if facts is None or not reread == +facts.counts == counts:
            raise CarlaSyncError(
                f"The repaired copy of {path} did not read back whole; check the disk."
            )
        if copy:
            shutil.copyfile(path, copy)
            Flusher(copy).close()
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    facts.name = path.name
    return facts


def _rebuild_note(facts: FileFacts, original: McapFile, copy: Path | None) -> str:
    """Returns the sentence that tells the user what was kept of a rebuilt file."""
    note = (
        f"{facts.name}: kept {counted(facts.counts.total(), 'message')}, to "
        f"{facts.end_ns / 1e9:.3f} s"
    )
    if copy:
        unread = ["may hold more than was copied, such as attachments"]
        causes = original.losses + (unread if original.unread_records else [])
        damage = ", and ".join(causes) or "disagrees with its own summary"
        return f"{note}. The original is now {copy.name}. It {damage}."
    if original.is_finished:
        return f"{note}."
    return f"{note}; the data ends at byte {original.valid_bytes:,} of {original.size:,}."


def _agrees(described: Sidecar, files: list[FileFacts]) -> bool:
    """Says whether the recording's metadata.json was finished and its message counts match the
    files."""
    written = Counter({topic: entry.kept for topic, entry in described.topics.items()})
    return described.status != "recording" and +written == joined(files).counts


def rewrite_table(
    folder: Path, summary: SyncSummary, arrivals: list[tuple[str, int]]
) -> SyncSummary:
    """Writes sync_timestamps.csv again from each message's topic and stamp, and returns the new
    sync summary."""
    draft = folder / f".{sync_table.FILE_NAME}.draft"
    with closing(sync_table.SyncTable(draft, SyncPlan.of(summary))) as table:
        table.add_matches(arrivals)
    draft.replace(folder / sync_table.FILE_NAME)
    return table.summary()


def _rewrite_sidecar(
    folder: Path, described: Sidecar, content: _Content, found: FileFacts, sync: SyncSummary
) -> Sidecar:
    # A live topic that came just before a kill is in the bag, and not yet in the sidecar.
    entries = {t: TopicAccount(type=c.type, total=0, kept=0) for t, c in content.channels.items()}
    accounts = {
        topic: _recounted(entry, found.counts[topic])
        for topic, entry in (entries | described.topics).items()
    }
    if log := content.log:
        report = RunReport(status="interrupted")
        log.count_losses(report, sync.reference, log.elapsed_ns(log.newest_ns), {})
        described = described.model_copy(update={"gaps": report.about.gaps})
        for topic, entry in accounts.items():
            left_out = report.left_out.get(sync.reference if topic == topics.FRAMES else topic, {})
            entry = entry.model_copy(update=report.remarks.get(topic))
            accounts[topic] = entry.settled(entry.kept, left_out, sidecar.CUT_OFF)
    recovered = described.model_copy(
        update={
            "status": "recovered",
            "recording_duration_sec": described.duration_s(found.span_ns),
            "topics": accounts,
            "sync": sync,
        }
    )
    sidecar.write_sidecar(folder, recovered)
    return recovered


def _recounted(entry: TopicAccount, found: int) -> TopicAccount:
    """Returns a topic's counts updated to the `found` messages in the files. Messages that were
    counted as lost and are now found are not counted twice."""
    left_out, regained = Counter(entry.left_out), max(found - entry.kept, 0)
    for reason in (sidecar.NOT_STORED, sidecar.CUT_OFF):
        count = min(left_out[reason], regained)
        left_out[reason] -= count
        regained -= count
    return entry.settled(found, left_out, sidecar.CUT_OFF)
