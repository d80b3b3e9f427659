"""Copies a bag's messages in the order of arrival, and applies the corrections to each."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from carla_sync.bags.bag import Bag, Topic
from carla_sync.dataset.catalogue import Catalogue, Role, find_stream, streams_named
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.files.output import new_folder
from carla_sync.files.text import counted
from carla_sync.messages import cdr, topics
from carla_sync.messages.kinds import Kind
from carla_sync.recording import rosbag2_metadata, sidecar
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.recording.recovery import rewrite_table
from carla_sync.recording.rosbag2_metadata import channel_for
from carla_sync.recording.split_bag import Flusher, file_name
from carla_sync.rewrite.beams import read_beam_offsets
from carla_sync.rewrite.channels import channel_of
from carla_sync.rewrite.extrinsics_files import stamp_offsets_ns
from carla_sync.rewrite.intrinsics import info_sources, read_new_intrinsics
from carla_sync.rewrite.mounts import LinkChanges, link_changes
from carla_sync.rewrite.stamps import shifted
from carla_sync.runtime import Progress
from carla_sync.sync import clocks
from carla_sync.sync.clocks import SAME_CLOCK_NS, Times


@dataclass(frozen=True)
class Corrections:
    """Lists the calibration files and time offsets to apply to a bag."""

    extrinsics: Sequence[Path] = ()
    intrinsics: Sequence[Path] = ()
    # By a topic or a sensor's name.
    offsets_ns: Mapping[str, int] = field(default_factory=dict)
    beams: Sequence[Path] = ()


@dataclass
class Rewritten:
    """Reports what a rewrite changed. Each counter holds numbers of messages by topic."""

    links: LinkChanges
    offsets_ns: dict[str, int]
    notes: list[Note]
    written: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)
    added: Counter[str] = field(default_factory=Counter)
    left_out: Counter[str] = field(default_factory=Counter)
    warnings: list[Note] = field(default_factory=list)


def rewrite(
    source: Path, folder: Path, corrections: Corrections, on_progress: Progress = lambda _: None
) -> Rewritten:
    """Copies a bag to a new rosbag2 folder with the corrections applied."""
    with new_folder(folder) as draft, Bag(source, lambda share: on_progress(share / 4)) as bag:
        copy = _Copy(Catalogue(bag), corrections)
        copy.write(draft, lambda share: on_progress((1 + 3 * share) / 4))
    return copy.result


class _Copy:
    def __init__(self, catalogue: Catalogue, corrections: Corrections) -> None:
        self._catalogue, self._bag = catalogue, catalogue.bag
        if not self._bag.of_kind(*Kind):
            raise BadInputError(f"{self._bag.path} has no messages to rewrite.")
        self._lenses = read_new_intrinsics(catalogue, corrections.intrinsics)
        self._links = link_changes(catalogue, corrections.extrinsics)
        given_ns = corrections.offsets_ns
        of_files_ns, notes = stamp_offsets_ns(self._links.mounts, catalogue, given_ns)
        self._offsets_ns = _by_topic(catalogue, {**of_files_ns, **given_ns})
        self._custom_data = rosbag2_metadata.settings_to_keep(self._bag.path).get("custom_data")
        if self._offsets_ns:  # so that no later job adds a file's offset a second time
            totals_ns = Counter(catalogue.rewritten_ns)
            totals_ns.update(self._offsets_ns)
            record = {rosbag2_metadata.REWRITTEN_OFFSETS: json.dumps(totals_ns)}
            self._custom_data = {**(self._custom_data or {}), **record}
        self._beams = read_beam_offsets(catalogue, corrections.beams)
        self._without_rings = Counter[str]()
        self._record_beams()
        self.result = Rewritten(self._links, self._offsets_ns, notes)
        # If a topic has two message types, our reader lists the second under another name. rosbag2
        # allows only one type for a topic.
        found = {name: self._bag.connection(name) for name in self._bag.topics}
        channels = {name: channel_of(c) for name, c in found.items() if c.topic == name}
        self._channels = {name: channel for name, channel in channels.items() if channel}
        present = {topic.name for topic in self._bag.of_kind(*Kind)}
        # By image topic, the camera_info topic that each of its images now gets a message on.
        self._new_infos = {
            lens.camera.topic: topic
            for (topic, _), lens in self._lenses.items()
            if topic not in present
        }
        statics = (t.name for t in self._bag.of_kind(Kind.TRANSFORMS) if "tf_static" in t.name)
        self._static_topic = min(statics, key=len, default=None)

    def _record_beams(self) -> None:
        """Stores each beam file's checksum in the copy, so that it is never applied twice."""
        key = rosbag2_metadata.REWRITTEN_BEAMS
        for topic, beams in self._beams.items():
            done, entry = str((self._custom_data or {}).get(key, "")), f"{topic}:{beams.checksum}"
            if entry in done.split():
                raise BadInputError(
                    f"The offsets in {beams.path} have already been added to {topic}; leave the "
                    "file out, or rewrite the original bag."
                )
            self._custom_data = {**(self._custom_data or {}), key: f"{done} {entry}".strip()}

    def write(self, draft: Path, on_progress: Progress) -> None:
        channels = {name: channel.metadata for name, channel in self._channels.items()}
        for topic in self._new_infos.values():
            channels[topic] = channel_for(topic, cdr.CAMERA_INFO)
        if self._links.added and not self._static_topic:
            channels[topics.TF_STATIC] = channel_for(topics.TF_STATIC, cdr.TF, latched=True)
        described, path = self._catalogue.sidecar, draft / file_name(0)
        compress = described is None or described.compression == "zstd"
        writer = McapWriter(path, list(channels.values()), compress)
        with closing(Flusher(path)), closing(writer):
            for topic, receive_ns, data, sent_ns in self._messages(on_progress):
                writer.write(topic, receive_ns % 2**64, data, sent_ns % 2**64)
                self.result.written[topic] += 1
        for topic, count in self._without_rings.items():
            if 2 * count > self.result.written[topic]:
                raise BadInputError(
                    f"Most clouds of {topic} have no rings that match those in "
                    f"{self._beams[topic].path}; give the file of this LiDAR, and clouds with a "
                    "ring field."
                )
        facts = rosbag2_metadata.read_facts(path)
        assert facts is not None
        kept = {"custom_data": self._custom_data}
        rosbag2_metadata.write_metadata(draft, list(channels.values()), [facts], kept)
        if described:
            self._write_sidecar(draft, described, {t: c.type for t, c in channels.items()})
        self.result.warnings = list(self._warnings())

    def _messages(self, on_progress: Progress) -> Iterator[tuple[str, int, bytes, int]]:
        """Yields each output message's topic, receive time, data and publish time."""
        filled = self._bag.of_kind(*Kind)
        shifts_ns = [self._log_shift_ns(topic) for topic in filled]
        sent_ns = [self._bag.sent_ns(topic.name) for topic in filled]
        order = self._in_order(filled)
        for count, (which, number) in enumerate(order):
            topic, shift_ns = filled[which], shifts_ns[which]
            times_ns = (
                int(topic.receive_ns[number]) + shift_ns,
                int(sent_ns[which][number]) + shift_ns,
            )
            made = []
            if not count and self._links.added and not self._static_topic:
                empty = cdr.serialise(cdr.make(cdr.TF, []))
                made.append((topics.TF_STATIC, self._links.applied_to(empty, with_added=True)))
            if (data := self._corrected(topic, number)) is None:
                self.result.left_out[topic.name] += 1
            elif info_topic := self._new_infos.get(topic.name):
                lens = self._lenses[info_topic, None]
                with suppress(*cdr.MALFORMED):
                    made.append(
                        (info_topic, lens.message(cdr.peek_stamp_ns(data), lens.camera.frame_id))
                    )
            self.result.added.update(name for name, _ in made)
            for name, content in made + ([] if data is None else [(topic.name, data)]):
                yield name, times_ns[0], content, times_ns[1]
            if count % 64 == 0:
                on_progress(count / len(order))

    def _in_order(self, merged: Sequence[Topic]) -> Times:
        """Returns the order in which to write the messages. Each row has a topic's index in
        `merged`, and the message's index in that topic. Messages of the same instant, such as a
        simulator's tick, keep their stored order."""
        if not merged:
            return np.empty((0, 2), np.int64)
        which = np.repeat(np.arange(len(merged)), [len(topic) for topic in merged])
        numbers = np.concatenate([np.arange(len(topic)) for topic in merged])
        stored = np.concatenate([self._bag.stored_order(topic.name) for topic in merged])
        times_ns = np.concatenate([t.arrival_ns + self._log_shift_ns(t) for t in merged])
        return np.column_stack([which, numbers])[np.lexsort([stored, times_ns])]

    def _corrected(self, topic: Topic, number: int) -> bytes | None:
        """Returns a corrected message, or None if it cannot be converted to ROS 2. A message that
        is too damaged to correct is returned unchanged."""
        if topic.name not in self._channels:
            return None
        try:
            data = before = bytes(
                self._channels[topic.name].convert(self._bag.read(topic.name, number).data)
            )
        except cdr.MALFORMED:
            return None
        if not data:  # it could not be decompressed or translated
            return None
        with suppress(*cdr.MALFORMED):
            if topic.kind is Kind.TRANSFORMS:
                is_first = topic.name == self._static_topic and not number
                data = self._links.applied_to(data, with_added=is_first and bool(self._links.added))
            elif topic.kind is Kind.INTRINSICS and topic.frame_numbers is not None:
                source = topic.name, topic.frame_ids[topic.frame_numbers[number]]
                if lens := self._lenses.get(source) or self._lenses.get((topic.name, None)):
                    data = lens.applied_to(data)
            elif beams := self._beams.get(topic.name):
                if (moved := beams.applied_to(data)) is None:
                    self._without_rings[topic.name] += 1
                data = moved or data
            if offset_ns := self._offsets_ns.get(topic.name):
                data = shifted(data, topic.type, offset_ns)
        self.result.changed[topic.name] += data is not before and data != before
        return data

    def _log_shift_ns(self, topic: Topic) -> int:
        """Returns the offset to add to a topic's receive times. If they equal its header stamps, as
        in a converted dataset, that is the stamps' own offset, and otherwise it is 0."""
        is_copied = np.array_equal(topic.receive_ns, topic.timing.stamps_ns)
        return self._offsets_ns.get(topic.name, 0) if is_copied else 0

    def _write_sidecar(self, draft: Path, old: sidecar.Sidecar, types: Mapping[str, str]) -> None:
        """Writes the copy's metadata.json, with new message counts and with the frames synchronised
        again."""
        accounts = {}
        for name, type_name in types.items():
            entry = old.topics.get(name) or sidecar.TopicAccount(type=type_name, total=0, kept=0)
            accounts[name] = entry.settled(
                self.result.written[name], entry.left_out, sidecar.CUT_OFF
            )
        names = [n for n in (old.sync.reference, *old.sync.streams) if n in self._bag.topics]
        streams = [self._bag.topics[name] for name in names]
        arrivals = [
            (
                names[which],
                int(streams[which].timing.stamps_ns[number])
                + self._offsets_ns.get(names[which], 0),
            )
            for which, number in self._in_order(streams)
        ]
        left_ns = {t: ns - self._offsets_ns.get(t, 0) for t, ns in old.sync.offsets_ns.items()}
        sync = rewrite_table(draft, old.sync.model_copy(update={"offsets_ns": left_ns}), arrivals)
        status = "recovered" if old.status == "recording" else old.status
        changes = {"status": status, "storage": McapWriter.storage, "topics": accounts}
        sidecar.write_sidecar(draft, old.model_copy(update={**changes, "sync": sync}))

    def _warnings(self) -> Iterator[Note]:
        yield from (Note("damaged", f"{loss}.") for loss in self._bag.losses)
        yield from self._bag.repeat_notes.values()
        if count := self._bag.unread_records:
            sentence = (
                f"The copy leaves out {counted(count, 'MCAP record')} other than messages, such "
                "as attachments."
            )
            yield Note("not-copied", sentence)
        for name, count in self.result.left_out.items():
            sentence = (
                f"{name}: left out {counted(count, 'message')} that cannot be converted to ROS 2."
            )
            yield Note("not-copied", sentence)
        for name, count in self._without_rings.items():
            sentence = (
                f"{name}: left {counted(count, 'cloud')} uncorrected, for lack of usable ring "
                "numbers."
            )
            yield Note("no-rings", sentence)
        for mount in self._links.mounts:
            yield from mount.notes


def _by_topic(catalogue: Catalogue, offsets_ns: Mapping[str, int]) -> dict[str, int]:
    """Returns the time offsets keyed by topic, given offsets keyed by the names that the user
    typed. A camera's offset also applies to its camera_info and boxes, if they share its clock."""
    known, given, alike = catalogue.bag.topics, {}, dict[str, int]()
    for name, offset_ns in offsets_ns.items():
        exact = [topic for topic in (name, f"/{name}") if topic in known]
        topic = exact[0] if exact else find_stream(catalogue.streams.values(), name).topic
        if known[topic].stamps_ns is None:
            raise BadInputError(f"{topic} has no header, so it has no stamps to add an offset to.")
        if topic in given:
            raise BadInputError(f"Two time offsets were given for {topic}; give one.")
        given[topic] = offset_ns
        if not exact:  # a sensor's name stands for each of its topics that it fits
            named = streams_named(catalogue.streams.values(), name)
            alike |= {stream.topic: offset_ns for stream in named if topic in stream.made_from}
    given = alike | given
    following: dict[str, int] = {}
    for camera in (s for s in catalogue.of_kind(Kind.IMAGE) if s.topic in given):
        boxes = [
            stream.topic
            for stream in catalogue.of_role(Role.BOXES_2D)
            if stream.topic.rpartition("/")[0] == camera.topic.rpartition("/")[0]
        ]
        for topic in [*(topic for topic, _ in info_sources(catalogue, camera)), *boxes]:
            if topic in given or not len(known.get(topic, ())):
                continue
            if (
                abs(clocks.offset_ns(known[topic].timing, known[camera.topic].timing))
                > SAME_CLOCK_NS
            ):
                continue
            if following.setdefault(topic, given[camera.topic]) != given[camera.topic]:
                raise BadInputError(
                    f"{topic} belongs to two cameras whose time offsets differ; give this topic an "
                    "offset of its own.",
                    Option("offsets_ns"),
                )
    return given | following
