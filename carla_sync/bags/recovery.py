"""Makes a recording whole again after a kill, a crash or a full disk.

Each step either changes nothing or replaces one file atomically with a verified one, and the
sidecar is written last. So recovery can itself be killed and run again.
"""

import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mcap import records

from carla_sync.bags import rosbag2_metadata, sidecar, sync_table
from carla_sync.bags.files import SCRATCH_PREFIX, Channel, Flusher, hold
from carla_sync.bags.mcap_scan import McapScan
from carla_sync.bags.mcap_writer import McapWriter
from carla_sync.bags.rosbag2_metadata import FileFacts, portable_qos, read_facts, total_counts
from carla_sync.bags.sidecar import Sidecar
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.messages import cdr, topics
from carla_sync.messages.status import decode_frame


@dataclass(frozen=True)
class Recovery:
    # None for a bag that another tool recorded.
    sidecar: Sidecar | None
    files: list[FileFacts]
    notes: list[str]


def recover(folder: Path) -> Recovery:
    if not folder.is_dir():
        raise BadInputError(f"{folder} is not a folder; give the folder of a recording.")
    try:
        with hold(folder):
            return _recover(folder)
    except KeyError as error:
        raise BadInputError(
            f"{folder / sidecar.FILE_NAME} lacks the key {error}; restore it."
        ) from None
    except BlockingIOError:
        raise BadInputError(f"{folder} is still being written; stop that process first.") from None
    except OSError as error:
        raise CarlaSyncError(
            f"Cannot recover {folder} ({error.strerror}); it needs write access and room for a "
            "copy of its last file. Nothing was removed."
        ) from None


def _recover(folder: Path) -> Recovery:
    described = sidecar.read_sidecar(folder) if (folder / sidecar.FILE_NAME).exists() else None
    paths = sorted(folder.glob("*.mcap"), key=_split_order)
    if not paths and described is None:
        raise BadInputError(f"{folder} holds no .mcap file; give the folder of an MCAP recording.")
    compress = described is None or described["compression"] == "zstd"
    channels = _listed_channels(described)
    streams = sync_table.plan_from_summary(described["sync"]).streams if described else []
    arrivals: list[tuple[str, int]] = []
    files: list[FileFacts] = []
    notes: list[str] = []
    unreadable: list[Path] = []
    incomplete = 0
    for path in paths:
        scan = McapScan(path)
        counts: Counter[str] = Counter()
        for channel, message in _messages(scan, channels):
            counts[channel.topic] += 1
            if channel.topic == topics.FRAMES and described:
                incomplete += not decode_frame(message.data).complete
            elif channel.topic in streams:
                arrivals.append((channel.topic, cdr.peek_stamp_ns(message.data)))
        facts = read_facts(path)
        if facts is not None and +facts.counts == counts:
            files.append(facts)
        elif counts:
            files.append(_rebuild(path, scan, channels, counts, compress, notes))
        else:
            unreadable.append(path)
    if not total_counts(files):
        raise CarlaSyncError(
            f"No file in {folder} starts as MCAP does and holds a complete message, so there is "
            "nothing to recover."
        )
    for path in unreadable:
        kept_name = path.replace(_aside(path)).name
        notes.append(f"{path.name} has no message that can be read, and is now {kept_name}.")
    kept = rosbag2_metadata.settings_to_keep(folder) if described is None else {}
    rosbag2_metadata.write_metadata(folder, list(channels.values()), files, kept)
    for scratch in folder.glob(f"{SCRATCH_PREFIX}*"):
        shutil.rmtree(scratch)
    is_stale = described is not None and not _agrees(described, files)
    if described is not None and (is_stale or not (folder / sync_table.FILE_NAME).exists()):
        sync = _rewrite_table(folder, described["sync"], arrivals)
        # Under `keep: frames`, only the frames' own messages remember the incomplete ones.
        sync["incomplete_frames"] = max(sync["incomplete_frames"], incomplete)
        if is_stale:
            described = _rewrite_sidecar(folder, described, files, sync)
    return Recovery(described, files, notes)


def _aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.damaged")


def _split_order(path: Path) -> tuple[int, str]:
    number = re.search(r"\d+$", path.stem)
    return int(number[0]) if number else 0, path.name


def _listed_channels(described: Sidecar | None) -> dict[str, Channel]:
    """A topic that had no message yet may be missing from the files."""
    return {
        topic: rosbag2_metadata.channel_for(topic, entry["type"], latched=topic == topics.TF_STATIC)
        for topic, entry in (described["topics"] if described else {}).items()
    }


def _messages(
    scan: McapScan, channels: dict[str, Channel]
) -> Iterator[tuple[Channel, records.Message]]:
    """Adds the topics that it meets to `channels`."""
    schemas: dict[int, records.Schema] = {}
    by_id: dict[int, Channel] = {}
    for record in scan:
        if isinstance(record, records.Schema):
            schemas[record.id] = record
        elif isinstance(record, records.Channel):
            schema = schemas.get(record.schema_id)
            if schema is None or record.message_encoding != "cdr":
                raise BadInputError(
                    f"Topic {record.topic} is not ROS 2 data, so this is no rosbag2."
                )
            qos = portable_qos(record.metadata.get("offered_qos_profiles", ""))
            found = Channel(record.topic, schema.name, qos, schema.data.decode(), schema.encoding)
            by_id[record.id] = channels[record.topic] = found
        elif isinstance(record, records.Message) and record.channel_id in by_id:
            yield by_id[record.channel_id], record


def _rebuild(
    path: Path,
    scan: McapScan,
    channels: dict[str, Channel],
    counts: Counter[str],
    compress: bool,
    notes: list[str],
) -> FileFacts:
    """Replaces the file with a copy that has an index."""
    size, draft = path.stat().st_size, path.with_name(f".{path.name}.draft")
    unread = size - scan.sound_bytes
    kept = _aside(path)
    draft.unlink(missing_ok=True)
    try:
        writer = McapWriter(draft, list(channels.values()), compress)
        with closing(Flusher(draft)), closing(writer):
            for channel, message in _messages(McapScan(path), channels):
                writer.write(channel.topic, message.log_time, message.data, message.publish_time)
        facts = read_facts(draft)
        reread = Counter(channel.topic for channel, _ in _messages(McapScan(draft), channels))
        if facts is None or not reread == +facts.counts == counts:
            raise CarlaSyncError(f"The copy of {path} did not read back whole; check the disk.")
        note = f"{path.name}: kept {counts.total():,} messages, to {facts.end_ns / 1e9:.3f} s"
        if scan.damaged:  # unlike a cut-off end, what follows damage may still hold data
            shutil.copyfile(path, kept)
            note += f"; {unread:,} bytes after damage were not read, and {kept.name} keeps them"
        elif not scan.finished:
            note += f"; the data ends at byte {scan.sound_bytes:,} of {size:,}"
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    notes.append(f"{note}.")
    facts.name = path.name
    return facts


def _agrees(described: Sidecar, files: list[FileFacts]) -> bool:
    written = Counter({topic: entry["written"] for topic, entry in described["topics"].items()})
    return described["status"] != "recording" and +written == total_counts(files)


def _rewrite_table(folder: Path, summary: Sidecar, arrivals: list[tuple[str, int]]) -> Sidecar:
    plan = sync_table.plan_from_summary(summary)
    synchroniser = plan.synchroniser()
    draft = folder / f".{sync_table.FILE_NAME}.draft"
    with closing(sync_table.SyncTable(draft, plan)) as table:
        for topic, stamp_ns in arrivals:
            for frame in synchroniser.add(topic, stamp_ns):
                table.add(frame)
        for frame in synchroniser.flush():
            table.add(frame)
    draft.replace(folder / sync_table.FILE_NAME)
    return table.summary()


def _rewrite_sidecar(
    folder: Path, described: Sidecar, files: list[FileFacts], sync: Sidecar
) -> Sidecar:
    counts = total_counts(files)
    recovered = described | {
        "status": "recovered",
        "recording_duration_sec": sidecar.duration_s(described, files),
        "topics": {
            topic: sidecar.account(
                entry["type"], entry["expected"], counts[topic], entry["left_out"], sidecar.CUT_OFF
            )
            for topic, entry in described["topics"].items()
        },
        "sync": sync,
    }
    sidecar.write_sidecar(folder, recovered)
    return recovered
