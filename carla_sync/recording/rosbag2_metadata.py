"""Writes rosbag2's metadata.yaml in version 8, the newest that both Humble and Jazzy read."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from carla_sync.bags.bag_files import read_metadata
from carla_sync.bags.mcap_summary import read_summary
from carla_sync.bags.sqlite_file import SqliteFile
from carla_sync.bags.storage import PARSE_ERRORS, TopicMetadata
from carla_sync.errors import BadInputError
from carla_sync.files.output import replace_text
from carla_sync.messages import cdr

FILE_NAME = "metadata.yaml"
SQLITE_SUFFIX = ".db3"
# Keys of `custom_data`, which holds only text.
REWRITTEN_BEAMS = "carla_sync_beam_offsets"
REWRITTEN_OFFSETS = "carla_sync_stamp_offsets_ns"
_UNSET = {"sec": 0, "nsec": 0}
# Keep the last message, reliable and transient local, as the numbers that rmw gives them.
_LATCHED = {
    **{"history": 1, "depth": 1, "reliability": 1, "durability": 1, "liveliness": 0},
    **dict.fromkeys(("deadline", "lifespan", "liveliness_lease_duration"), _UNSET),
    "avoid_ros_namespace_conventions": False,
}


@dataclass
class FileFacts:
    """Holds one bag file's time range and its number of messages on each topic."""

    name: str
    start_ns: int = 0
    end_ns: int = 0
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def span_ns(self) -> int:
        return self.end_ns - self.start_ns


def channel_for(topic: str, type_name: str, *, latched: bool = False) -> TopicMetadata:
    """Returns the metadata for storing a topic. A driver's custom type gets an empty definition,
    which the recorder node then looks up."""
    store, qos = cdr.typestore(), _latched_qos_text() if latched else ""
    definition = (
        store.generate_msgdef(type_name, ros_version=2)[0] if type_name in store.types else ""
    )
    return TopicMetadata(topic, type_name, "cdr", definition, "ros2msg", qos)


def portable(found: TopicMetadata) -> TopicMetadata:
    """Returns a topic's metadata with its QoS in the form that both distributions read. Jazzy
    writes policies as names, but Humble reads only numbers."""
    if not found.type or found.encoding != "cdr":
        raise BadInputError(
            f"Topic {found.topic!r} is not ROS 2 data, so this is not a rosbag2 bag."
        )
    try:
        return found._replace(qos=_qos_text(list(yaml.safe_load(found.qos) or ())))
    except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError):
        raise BadInputError(
            f"The QoS of topic {found.topic!r} is damaged, so it cannot be played; `carla-sync "
            "unpack` still reads the bag."
        ) from None


@cache
def _latched_qos_text() -> str:
    return _qos_text([_LATCHED])


def _qos_text(profiles: list[Any]) -> str:
    # This loads all of rosbags' storage back ends, which a command that only reads does not need.
    from rosbags.rosbag2.metadata import dump_qos_v8, parse_qos

    return str(dump_qos_v8(parse_qos(profiles)))


def read_facts(path: Path) -> FileFacts | None:
    """Returns a file's time range and counts from its own index, or None if that is absent or
    damaged."""
    if path.suffix == SQLITE_SUFFIX:
        return _read_sqlite_facts(path)
    with path.open("rb") as file:
        try:
            summary = read_summary(file)
        except PARSE_ERRORS:
            return None
    if summary is None or summary.statistics is None or (counts := summary.counts()) is None:
        return None
    statistics = summary.statistics
    facts = FileFacts(path.name, statistics.message_start_time, statistics.message_end_time)
    for channel_id, count in counts.items():
        facts.counts[summary.declared.connections[channel_id].topic] += count
    return facts


def _read_sqlite_facts(path: Path) -> FileFacts | None:
    with closing(SqliteFile(path, has_log=False)) as file:
        if (index := file.index()) is None:
            return None
    start_ns = min((block.start_ns for block in index.blocks), default=0)
    end_ns = max((block.end_ns for block in index.blocks), default=0)
    counts = {index.connections[number].topic: count for number, count in index.counts.items()}
    return FileFacts(path.name, start_ns, end_ns, Counter(counts))


def joined(files: Sequence[FileFacts]) -> FileFacts:
    """Returns the combined time range and message counts of several files."""
    filled = [file for file in files if file.counts.total()]
    return FileFacts(
        "",
        min((file.start_ns for file in filled), default=0),
        max((file.end_ns for file in filled), default=0),
        sum((file.counts for file in filled), Counter()),
    )


def settings_to_keep(folder: Path) -> dict[str, Any]:
    """Returns the settings in an existing metadata.yaml that cannot be rebuilt from the bag's
    files."""
    information = read_metadata(folder) or {}
    kept = {key: information[key] for key in ("custom_data", "ros_distro") if information.get(key)}
    compression = {key: information.get(key) for key in ("compression_format", "compression_mode")}
    return kept | compression if all(compression.values()) else kept


def rewritten_offsets_ns(bag: Path) -> dict[str, int]:
    """Returns the offset that `rewrite` added to each topic's stamps. `bag` is a bag's folder or
    one of its files."""
    with suppress(OSError, BadInputError, LookupError, AttributeError, TypeError, ValueError):
        folder = bag if bag.is_dir() else bag.parent
        text = (folder / FILE_NAME).read_text()
        if REWRITTEN_OFFSETS in text and (bag.name in (folder.name, FILE_NAME) or bag.name in text):
            stored = json.loads(settings_to_keep(folder)["custom_data"][REWRITTEN_OFFSETS])
            return {topic: int(offset_ns) for topic, offset_ns in stored.items()}
    return {}


def write_metadata(
    folder: Path,
    channels: Sequence[TopicMetadata],
    files: Sequence[FileFacts],
    settings: Mapping[str, Any] | None = None,
) -> None:
    whole = joined(files)
    information = {
        "version": 8,
        "storage_identifier": "sqlite3" if files[0].name.endswith(SQLITE_SUFFIX) else "mcap",
        **_extent(whole),
        "topics_with_message_count": [
            {
                "topic_metadata": {
                    "name": channel.topic,
                    "type": channel.type,
                    "serialization_format": "cdr",
                    "offered_qos_profiles": channel.qos,
                    "type_description_hash": channel.type_hash,
                },
                "message_count": whole.counts[channel.topic],
            }
            for channel in channels
        ],
        "compression_format": "",  # chunks are compressed inside the files
        "compression_mode": "",
        "relative_file_paths": [file.name for file in files],
        "files": [{"path": file.name, **_extent(file)} for file in files],
        "custom_data": None,
        "ros_distro": "carla_sync",
        **(settings or {}),
    }
    text = yaml.safe_dump({"rosbag2_bagfile_information": information}, sort_keys=False)
    replace_text(folder / FILE_NAME, text)


def _extent(facts: FileFacts) -> dict[str, Any]:
    return {
        "starting_time": {"nanoseconds_since_epoch": facts.start_ns},
        "duration": {"nanoseconds": facts.span_ns},
        "message_count": facts.counts.total(),
    }
