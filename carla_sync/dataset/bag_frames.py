"""Aligned frames, matched from a bag."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from carla_sync.bags.bag import Bag
from carla_sync.dataset.frames import AlignedFrame, AlignedFrames, Capture, Stream
from carla_sync.dataset.intrinsics import intrinsics_in_bag
from carla_sync.dataset.matching import Alignment, Fate, Track
from carla_sync.dataset.selection import Choice, Matching, select
from carla_sync.dataset.transform_buffer import Link, PoseTrack, pose_tracks, static_links
from carla_sync.errors import BadInputError
from carla_sync.files.text import file_names
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, motion
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.clouds import Cloud, decode_cloud, is_radar
from carla_sync.messages.images import Picture, decode_image
from carla_sync.messages.kinds import Kind
from carla_sync.messages.point_times import (
    NO_POINT_TIMES,
    SHARE_OF_SWEEP,
    UnusablePointTimes,
    point_times,
)
from carla_sync.messages.topics import EGO
from carla_sync.sync.synchroniser import NO_MATCH

_PROBES = 5


class BagFrames(AlignedFrames):
    def __init__(self, bag: Bag, matching: Matching) -> None:
        self.bag = bag
        # Sentences on what was worked out from the data.
        self.notes: list[str] = []
        selection = select(bag, matching)
        topics = [choice.topic.name for choice in selection.choices]
        short = [t.removeprefix(EGO).removesuffix("/image") if bag.sidecar else t for t in topics]
        self._in_g: set[str] = set()
        self.streams = {
            name: self._stream(name, choice)
            for name, choice in zip(file_names(short), selection.choices, strict=True)
        }
        self.reference = next(iter(self.streams))
        shifts_ns = {
            choice.topic.name: self._sweep_shift_ns(choice, matching.sweep_instant)
            for choice in selection.choices
            if choice.topic.kind is Kind.CLOUD
        }
        self.alignment = Alignment(selection, matching, shifts_ns)
        self.tracks: dict[str, Track] = dict(zip(self.streams, self.alignment.tracks, strict=True))

    def __len__(self) -> int:
        return len(self.alignment.messages[self.alignment.reference.name])

    def __getitem__(self, index: int) -> AlignedFrame:
        index = range(len(self))[index]
        captures = {name: self.capture(name, n) for name, n in self.messages(index).items()}
        return AlignedFrame(f"{index:06d}", captures)

    @cached_property
    def static_transforms(self) -> Sequence[Link]:
        return static_links(self.bag)

    @cached_property
    def poses(self) -> Sequence[PoseTrack]:
        frame_ids = [stream.frame_id for stream in self.streams.values()]
        return pose_tracks(self.bag, frame_ids, self.static_transforms)

    def close(self) -> None:
        self.bag.close()

    def messages(self, index: int) -> dict[str, int]:
        """By stream, the number of its message in a frame."""
        found = ((name, self.alignment.messages[t.name][index]) for name, t in self.tracks.items())
        return {name: int(number) for name, number in found if number != NO_MATCH}

    def account(self, index: int, used: Collection[str], undecodable: Collection[str]) -> None:
        """Records, by stream, what became of a frame's messages."""
        for name, number in self.messages(index).items():
            unused = Fate.UNDECODABLE if name in undecodable else Fate.INCOMPLETE_FRAME
            self.tracks[name].mark(np.array([number]), Fate.EXPORTED if name in used else unused)

    def capture(self, stream: str, number: int) -> Capture:
        """Any message of a stream, whether or not it is in a frame."""
        stamp_ns = int(self.tracks[stream].stamps_ns[number])
        return Capture(self.streams[stream], stamp_ns, None, partial(self._load, stream, number))

    def decode(self, stream: str, payload: Payload) -> Picture | Cloud | dict[str, float]:
        """Raises DecodeError. Unlike reading the bag, this is safe on any thread."""
        choice = self.tracks[stream].choice
        if choice.topic.kind is Kind.IMAGE:
            return decode_image(payload, choice.encoding)
        if choice.topic.kind is Kind.CLOUD:
            return decode_cloud(payload)
        values = motion.decode_sample(payload)[1]
        if choice.topic.name in self._in_g:
            values |= {name: values[name] * motion.GRAVITY_M_S2 for name in motion.ACCELERATION}
        return values

    def _load(self, stream: str, number: int) -> Array:
        topic = self.streams[stream].topic
        try:
            decoded = self.decode(stream, self.bag.read(topic, number))
            if isinstance(decoded, Picture):
                return decoded.pixels()
        except DecodeError as error:
            raise BadInputError(f"Cannot decode message {number} of {topic}: {error}.") from None
        if isinstance(decoded, Cloud):
            return decoded.points
        return np.array(tuple(decoded.values()), [(name, float) for name in decoded])

    def _probes(self, choice: Choice, count: int = _PROBES) -> Iterator[tuple[int, Payload]]:
        """Near the start, which a split bag has in one file."""
        for number in range(min(count, len(choice.topic))):
            yield number, self.bag.read(choice.topic.name, number)

    def _stream(self, name: str, choice: Choice) -> Stream:
        topic = choice.topic
        frame_id, encoding = self._first_decoded(choice)
        intrinsics = None
        if topic.kind is Kind.IMAGE:
            intrinsics = intrinsics_in_bag(self.bag, topic.name, frame_id)
            if intrinsics is None:
                self.notes.append(f"{topic.name}: no calibrated camera_info, so no intrinsics.")
        if topic.type == cdr.IMU and motion.reports_in_g(p for _, p in self._probes(choice, 500)):
            self._in_g.add(topic.name)
            self.notes.append(f"{topic.name}: accelerations are in g, and are converted to m/s².")
        if choice.on_receive_time:
            self.notes.append(f"{topic.name}: its times are receive times, not capture times.")
        about = topic.name, topic.type, frame_id, encoding, intrinsics
        return Stream(name, topic.kind, *about, choice.offset_ns or 0, choice.optional)

    def _first_decoded(self, choice: Choice) -> tuple[str, str]:
        """A topic's frame and image encoding. A topic that does not decode is refused early."""
        problem: DecodeError | None = None
        for _, payload in self._probes(choice):
            try:
                if choice.topic.kind is Kind.IMAGE:
                    return decode_image(payload, choice.encoding)[:2]
                decode = decode_cloud if choice.topic.kind is Kind.CLOUD else motion.decode_sample
                return decode(payload)[0], ""
            except DecodeError as error:
                problem = problem or error
        raise BadInputError(
            f"Cannot decode {choice.topic.name}: {problem}; or choose other topics with --topic."
        )

    def _sweep_shift_ns(self, choice: Choice, instant: str | None) -> int:
        topic, found, verdict = choice.topic, [], NO_POINT_TIMES
        for number, payload in self._probes(choice):
            with suppress(DecodeError):
                points = decode_cloud(payload).points
                if is_radar(topic.name, points):
                    return 0
                try:
                    if times := point_times(points, int(topic.timing.stamps_ns[number])):
                        found.append((times.first_s, times.last_s))
                        verdict = times.describe()
                except UnusablePointTimes as error:
                    verdict = f"its point times are unusable, as {error}"
        if instant and not found:
            raise BadInputError(f"{topic.name}: {verdict}; leave out --sweep-instant.")
        if found or not self.bag.is_simulated:
            self.notes.append(f"{topic.name}: {verdict}.")
        if not instant:
            return 0
        first_s, last_s = np.median(found, axis=0)
        return round((first_s + (last_s - first_s) * SHARE_OF_SWEEP[instant]) * 1e6) * 1000
