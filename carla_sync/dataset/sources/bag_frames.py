"""Groups a bag's messages by timestamp into frames, each with one message from each sensor."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import numpy as np

from carla_sync.bags.bag import Bag
from carla_sync.dataset.catalogue import SENSOR_KINDS, Catalogue, Role, Stream, one_stream
from carla_sync.dataset.formats.file_formats import CALIBRATION
from carla_sync.dataset.lidars.partial_sweeps import PartialSweeps
from carla_sync.dataset.matching import INCOMPLETE_FRAME, UNDECODABLE, Matches, Timeline
from carla_sync.dataset.matching_options import Choice, Matching, select, threshold_ns
from carla_sync.dataset.sensors.grouping import set_aside_notes
from carla_sync.dataset.sources.frames import AlignedFrame, AlignedFrames, Capture, Needs
from carla_sync.dataset.time_offsets import offsets_in_bag
from carla_sync.dataset.transforms.bag_transforms import BagTransforms
from carla_sync.dataset.transforms.links import PoseTrack, StaticTransform
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.geometry.transforms import Array
from carla_sync.messages import motion
from carla_sync.messages.cdr import POINT_CLOUD, DecodeError, Payload
from carla_sync.messages.clouds import Cloud, decode_cloud, encode_points
from carla_sync.messages.images import DecodedImage, decode_image
from carla_sync.messages.kinds import Kind
from carla_sync.messages.point_times import (
    SHARE_OF_SWEEP,
    UnusablePointTimes,
    no_point_times,
    point_times,
)
from carla_sync.sync.synchroniser import NO_MATCH

# A camera with less than this share of the other cameras' images would cost them many frames.
_SLOW_SHARE = 0.8


class BagFrames(AlignedFrames):
    """Holds the synchronised frames of a bag, and reads their messages on demand."""

    def __init__(
        self, bag: Bag | Catalogue, matching: Matching, needs: Needs | None = None
    ) -> None:
        """Synchronises a bag's topics by timestamp. Pass the bag's `Catalogue` in its place to
        avoid working out again what each topic holds."""
        super().__init__(matching.frame_choice)
        self.catalogue = bag if isinstance(bag, Catalogue) else Catalogue(bag)
        self.bag = bag = self.catalogue.bag
        self.path, self.sidecar = bag.path, self.catalogue.sidecar
        known = self.catalogue.streams.values()
        try:
            needed = {role: one_stream(known, role, name) for role, name in (needs or {}).items()}
        except BadInputError as error:
            raise BadInputError(error.sentence + self.unread, *error.options) from None
        if needed:
            first = needed.get(Role.LIDAR) or next(iter(needed.values()))
            topics = [*(stream.topic for stream in needed.values()), *matching.topics]
            matching = replace(matching, reference=matching.reference or first.topic, topics=topics)
        self._matching, self._is_cut = matching, matching.window is not None
        self.threshold_ns = threshold_ns(self.catalogue, matching)
        self.unused: list[Stream]
        choices, self.unused, set_aside = select(self.catalogue, matching)
        self.set_aside = set_aside_notes(set_aside)
        self.transforms = BagTransforms(bag, choices[0].stream.topic, matching.poses)
        self.notes, self._in_g = [*bag.repeat_notes.values(), *self.set_aside], set[str]()
        self.warnings = [Note("damaged", f"{loss}.") for loss in bag.losses]
        self.warnings += self.catalogue.unread.values()
        self._sweep_shifts_ns: dict[str, int] = {}
        # By stream, for each LiDAR whose messages hold only a part of a sweep.
        self.partial_sweeps: dict[str, PartialSweeps] = {}
        self._matching_warnings: list[Note] = []
        self._match([self._examined(choice) for choice in self._with_time_offsets(choices)])
        self.reference = next(iter(self.streams))
        self.chosen = {role: self.streams[stream.name] for role, stream in needed.items()}

    def use_only(self, streams: Collection[str], *, each_alone: bool = False) -> None:
        choices = [line.choice for line in self.timelines.values()]
        if not any(choice.is_undecided for choice in choices):
            return
        counts = {name: len(line.topic) for name, line in self.timelines.items()}
        usual = min(counts[self.reference], max((counts[name] for name in streams), default=0))
        kept = []
        for choice in choices:
            stream = choice.stream
            if choice.is_undecided and stream.name not in streams:
                self.unused.append(stream)
                continue
            if choice.is_undecided and each_alone and counts[stream.name] < _SLOW_SHARE * usual:
                stream = replace(stream, optional=True)
            kept.append(choice._replace(stream=stream, is_undecided=False))
        self._match(kept)

    def _with_time_offsets(self, choices: Sequence[Choice]) -> Iterator[Choice]:
        files, given = self._matching.time_offsets, self._matching.offsets_ns
        found_ns, notes = offsets_in_bag(files, self.catalogue, [c.stream for c in choices], given)
        self.notes += notes
        for choice in choices:
            offset_ns = found_ns.get(choice.stream.name, choice.stream.offset_ns)
            yield choice._replace(stream=replace(choice.stream, offset_ns=offset_ns))

    def _match(self, choices: Sequence[Choice]) -> None:
        self.timelines: dict[str, Timeline] = {
            choice.stream.name: Timeline(
                choice,
                self.bag.topics[choice.stream.topic],
                self._sweep_shifts_ns[choice.stream.name],
                self._joined(choice.stream),
            )
            for choice in choices
        }
        self.streams = {name: line.stream for name, line in self.timelines.items()}
        matches = Matches(list(self.timelines.values()), self._matching, self.threshold_ns)
        self.matched = matches.messages
        others = [note for note in self.warnings if note not in self._matching_warnings]
        self.warnings, self._matching_warnings = others + matches.warnings, matches.warnings

    def __len__(self) -> int:
        return len(self.matched[self.reference])

    def __getitem__(self, index: int) -> AlignedFrame:
        index = range(len(self))[index]
        captures = {name: self.capture(name, n) for name, n in self.messages(index).items()}
        return AlignedFrame(f"{index:06d}", captures)

    @cached_property
    def static_transforms(self) -> Sequence[StaticTransform]:
        return self.transforms.static()

    def _read_poses(self) -> Sequence[PoseTrack]:
        topics = (self.bag.topics[stream.topic] for stream in self._sensors)
        frame_ids = [frame_id for topic in topics for frame_id in topic.frame_ids]
        frame_ids += [stream.frame_id for stream in self._sensors]
        frame_ids += filter(None, (self._choice.base, self._choice.world))
        return self.transforms.tracks(frame_ids, self.static_transforms)

    @property
    def _sensors(self) -> Sequence[Stream]:
        return self.catalogue.of_kind(*SENSOR_KINDS)

    @property
    def unread(self) -> str:
        others = (
            f"{s} holds {s.role.value} data, which is used only if you name it."
            for s in self.unused
            if s.is_camera and s.role is not Role.COLOUR
        )
        aside = (note.sentence for note in self.set_aside)
        return " ".join([self.catalogue.unread_sentences, *aside, *others]).rstrip()

    def release_files(self) -> None:
        self.bag.release_files()

    def close(self) -> None:
        self.bag.close()

    def indices_with(self, stream: str) -> list[int]:
        return [int(index) for index in np.flatnonzero(self.matched[stream] != NO_MATCH)]

    def account(self, index: int, used: Collection[str], undecodable: Collection[str]) -> None:
        """Records whether each message of a synchronised frame was used or left out."""
        for name, number in self.messages(index).items():
            ledger = self.timelines[name].ledger
            if name in used:
                ledger.keep([number])
            else:
                ledger.leave_out([number], UNDECODABLE if name in undecodable else INCOMPLETE_FRAME)

    def not_selected(self) -> dict[str, int]:
        selected = {stream.topic for stream in self.streams.values()}
        return {
            name: len(t) + t.unread for name, t in self.bag.topics.items() if name not in selected
        }

    def capture(self, stream: str, number: int) -> Capture:
        stamp_ns = int(self.timelines[stream].stamps_ns[number])
        own = self._stream_at(stream, number)
        return Capture(own, stamp_ns, None, partial(self._load, stream, number))

    def captures(self, stream: str) -> Sequence[Capture]:
        numbers, matched = range(len(self.timelines[stream].stamps_ns)), self.matched[stream]
        if self._is_cut:
            numbers = numbers[
                matched[matched != NO_MATCH].min(initial=len(numbers)) : matched.max() + 1
            ]
        return [self.capture(stream, number) for number in numbers]

    def read(self, stream: str, number: int) -> Payload | DecodeError:
        """Returns a message's bytes, to pass to `decode`, or the DecodeError if it cannot be read.
        Video is decoded here already, since its images must be decoded in order."""
        try:
            return self._read(self.streams[stream], number)
        except DecodeError as error:
            return error

    def _read(self, stream: Stream, number: int) -> Payload:
        read = partial(self.catalogue.read, stream.topic)
        if not (parts := self._joined(stream)):
            return read(number)
        topic = self.bag.topics[stream.topic]
        points = parts.join(topic, number, lambda part: decode_cloud(read(part)).points)
        stamp_ns = int(topic.timing.stamps_ns[parts.sweeps[number][-1]])
        return Payload(POINT_CLOUD, "cdr", encode_points(stamp_ns, stream.frame_id, points))

    def _joined(self, stream: Stream) -> PartialSweeps | None:
        parts = self.partial_sweeps.get(stream.name)
        return parts if parts and parts.sweeps else None

    def calibration_files(self) -> dict[str, str]:
        """Returns the intrinsics files of an unpacked folder, as text by path. Each camera has one,
        and one more for each frame at which its intrinsics change."""
        files = {}
        for name in (name for name, stream in self.streams.items() if stream.intrinsics):
            last = None
            for index, stream in self._streams_in_frames(name):
                if (info := stream.intrinsics) and info is not last:
                    path = f"{name}/{index:06d}" if last else name
                    fitting = info.of_rectified() if stream.is_rectified else info
                    files[f"{CALIBRATION}/{path}.yaml"], last = fitting.as_yaml(name), info
        return files

    def other_frame_ids(self, stream: str) -> dict[str, str]:
        """Finds the stream's messages whose `frame_id` is not that of its first message. Returns
        a dictionary from the name of each one's synchronised set, such as `000012`, to that id."""
        return {
            f"{index:06d}": own.frame_id
            for index, own in self._streams_in_frames(stream)
            if own.frame_id != self.streams[stream].frame_id
        }

    def _streams_in_frames(self, stream: str) -> Iterator[tuple[int, Stream]]:
        for index, number in enumerate(self.matched[stream].tolist()):
            if number != NO_MATCH:
                yield index, self._stream_at(stream, number)

    def _stream_at(self, name: str, number: int) -> Stream:
        stream = self.streams[name]
        topic, history = self.bag.topics[stream.topic], self.catalogue.cameras.get(stream.topic)
        if len(topic.frame_ids) > 1 and topic.frame_numbers is not None:
            frame_id = topic.frame_ids[topic.frame_numbers[number]]
            stream = replace(stream, frame_id=frame_id or stream.frame_id)
        if history and history.at(number) is not stream.intrinsics:
            stream = replace(stream, intrinsics=history.at(number))
        return stream

    def decode(
        self, stream: str, payload: Payload | DecodeError
    ) -> DecodedImage | Cloud | dict[str, float]:
        """Decodes what `read` returned, or raises DecodeError. Unlike `read`, it is thread-safe."""
        if isinstance(payload, DecodeError):
            raise payload
        choice = self.timelines[stream].choice
        if choice.stream.kind is Kind.IMAGE:
            return decode_image(payload, choice.encoding)
        if choice.stream.kind is Kind.CLOUD:
            return decode_cloud(payload)
        values = motion.decode_sample(payload)
        if stream in self._in_g:
            values |= {name: values[name] * motion.GRAVITY_M_S2 for name in motion.ACCELERATION}
        return values

    def _load(self, stream: str, number: int) -> Array:
        topic = self.streams[stream].topic
        try:
            decoded = self.decode(stream, self.read(stream, number))
            if isinstance(decoded, DecodedImage):
                return decoded.pixels()
        except DecodeError as error:
            raise BadInputError(
                f"Cannot decode message {number} of {topic}: {error}.", *error.options
            ) from None
        if isinstance(decoded, Cloud):
            return decoded.points
        return np.array(tuple(decoded.values()), [(name, float) for name in decoded])

    def _probes(self, stream: Stream, count: int) -> Iterator[Payload]:
        """Returns a topic's first `count` messages. They are cheap to read, since even a split bag
        has them in one file."""
        return islice(self.bag.messages(stream.topic), count)

    def _examined(self, choice: Choice) -> Choice:
        """Reads a topic's first messages to find its stereo baseline, IMU units, partial sweeps and
        point times, and adds notes on them. Returns the choice with the baseline filled in."""
        first_ns = int(self.bag.topics[choice.stream.topic].timing.stamps_ns[0])
        stream = self._with_baseline(choice.stream, first_ns)
        if stream.is_camera and stream.intrinsics is None:
            cause = stream.camera_info_conflict or "no calibrated camera_info"
            self._note("no-intrinsics", stream, f"{cause}, so no intrinsics")
        is_imu = stream.role is Role.IMU
        if is_imu and motion.reports_in_g(self._probes(stream, motion.MESSAGES_FOR_UNIT)):
            self._in_g.add(stream.name)
            self._note("imu-unit", stream, "accelerations are in g, and are converted to m/s²")
        if choice.on_receive_time:
            self._note("receive-time", stream, "its times are receive times, not capture times")
        if not self._matching.keep_partial_sweeps and (
            parts := self.catalogue.partial_sweeps(stream)
        ):
            self.partial_sweeps[stream.name] = parts
            self.notes.append(parts.note(stream.topic))
        # A cloud that no frame depends on need not have the point times that the option asks for.
        instant = None if stream.origin and stream.optional else self._matching.sweep_instant
        self._sweep_shifts_ns[stream.name] = self._sweep_shift_ns(stream, instant)
        return choice._replace(stream=stream)

    def _note(self, code: str, stream: Stream, clause: str) -> None:
        self.notes.append(Note(code, f"{stream}: {clause}."))

    def _sweep_shift_ns(self, stream: Stream, instant: str | None) -> int:
        """Returns the time from a LiDAR's header stamps to `instant`, which is the start, middle or
        end of its sweeps. It also adds a note that describes the per-point times."""
        if stream.role is not Role.LIDAR:
            return 0
        topic, parts = self.bag.topics[stream.topic], self._joined(stream)
        stamps_ns = (parts.joined_topic(topic) if parts else topic).timing.stamps_ns
        found, verdict = [], no_point_times(stream.topic, stream.frame_id)
        for number, stamp_ns in enumerate(map(int, stamps_ns[:5])):
            try:
                if times := point_times(decode_cloud(self._read(stream, number)).points, stamp_ns):
                    found.append((times.first_s, times.last_s))
                    verdict = times.describe()
            except UnusablePointTimes as error:
                verdict = f"its point times are unusable, as {error}"
            except DecodeError:
                continue
        if instant and not found:
            raise BadInputError(
                f"{stream}: {verdict}; leave out the sweep instant option, so that its header "
                "stamps are used.",
                Option("sweep_instant"),
            )
        if found or not self.catalogue.is_simulated:
            self._note("point-times", stream, verdict)
        if not instant:
            return 0
        first_s, last_s = np.median(found, axis=0)
        return round((first_s + (last_s - first_s) * SHARE_OF_SWEEP[instant]) * 1e6) * 1000
