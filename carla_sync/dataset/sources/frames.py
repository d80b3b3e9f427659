"""Defines aligned frames, through which every command reads a bag or an unpacked folder. A frame
here is a set of messages with nearly the same timestamp, and a stream is one topic or its folder of
files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from carla_sync.dataset.cameras.rectification import baseline_in_frame_m
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.streams import is_fixed
from carla_sync.dataset.transforms.buffer import NO_POSES, FrameChoice, TransformBuffer
from carla_sync.dataset.transforms.links import PoseTrack, StaticTransform
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.geometry.transforms import Array
from carla_sync.messages.kinds import Kind
from carla_sync.recording.sidecar import EgoBox, Sidecar
from carla_sync.results import Account, Ledger
from carla_sync.sync.clocks import Times
from carla_sync.sync.synchroniser import NO_MATCH

if TYPE_CHECKING:
    from carla_sync.dataset.checks.sensor import Sensor

# The sensors that a command works on: by role, the name that the user gave, if any.
Needs = Mapping[Role, str | None]
Item = TypeVar("Item")


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """Returns up to `count` of the items, evenly spaced from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[place] for place in places]


@dataclass(frozen=True)
class Capture:
    """Holds one sensor message, which is decoded only when `load` is called."""

    # The stream has the frame id and the intrinsics of this particular message.
    stream: Stream
    # As recorded, without the offset. None in a folder made by hand.
    stamp_ns: int | None
    # None in a bag.
    file: Path | None
    # Decodes on each call, perhaps to a read-only array, and raises BadInputError if it cannot.
    # An image is H x W or H x W x C, with colour as BGR(A). A cloud is a structured array, H x W
    # if organised. A sample is a structured scalar with the columns of its CSV file.
    load: Callable[[], Array]

    @property
    def frame_id(self) -> str:
        return self.stream.frame_id


@dataclass(frozen=True)
class AlignedFrame:
    """Holds the messages of several sensors that were matched in time."""

    # The stem of its files, such as `000012`.
    name: str
    # By stream name, the reference first. An optional stream may be absent.
    captures: Mapping[str, Capture]


class StreamMessages(Protocol):
    """Holds the times of all of one topic's messages, including those that are in no synchronised
    frame."""

    stream: Stream
    stamps_ns: Times
    # The times that they are matched on, and the times that give their recorded order.
    keys_ns: Times
    arrival_ns: Times
    ledger: Ledger


class AlignedFrames(ABC):
    """Holds the synchronised frames of a bag or a folder in recorded order. Nothing is decoded
    until a capture is loaded."""

    path: Path
    # None unless the source is one of our recordings, or was unpacked from one.
    sidecar: Sidecar | None = None
    reference: str
    streams: Mapping[str, Stream]
    timelines: Mapping[str, StreamMessages]
    # By stream, the number of its message in each frame, or NO_MATCH.
    matched: Mapping[str, Times]
    # The stream for each role that was asked for.
    chosen: Mapping[Role, Stream]
    # Notes say what was worked out from the data, and warnings what is lost or left out.
    notes: list[Note]
    warnings: list[Note]
    # One for each image or cloud topic that is left out because it is no sensor of its own.
    set_aside: Sequence[Note] = ()
    # The sensors that the job has no use for, and that were therefore not matched.
    unused: Sequence[Stream] = ()
    # `inspect` reports what the checks find, so they refuse nothing.
    is_inspected = False

    def __init__(self, choice: FrameChoice) -> None:
        self._choice = choice
        # By the frame of a sensor. A check may replace one with a corrected one.
        self.buffers: dict[str, TransformBuffer] = {}
        # The topics of the poses that were worked out from the sensors, rather than recorded.
        self.derived_topics: set[str] = set()
        # What the checks have found and corrected, by stream and options.
        self.checked: dict[tuple[object, ...], Sensor] = {}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> AlignedFrame: ...

    @property
    @abstractmethod
    def static_transforms(self) -> Sequence[StaticTransform]: ...

    @cached_property
    def poses(self) -> Sequence[PoseTrack]:
        """Returns the recorded odometry, and the moving tf links between the world and the
        sensors."""
        return self._read_poses()

    def indices_with(self, stream: str) -> list[int]:
        """Lists the indices of the synchronised frames that have a message of this stream."""
        if not self.streams[stream].optional:
            return list(range(len(self)))
        return [index for index, frame in enumerate(self) if stream in frame.captures]

    def use_only(self, streams: Collection[str], *, each_alone: bool = False) -> None:  # noqa: B027
        """Synchronises a bag again with only these sensors, so that an unused sensor's missing
        messages cost no frames. With `each_alone`, a frame need not have all of them. A folder is
        already synchronised, and stays as it is."""

    def add_poses(self, track: PoseTrack) -> None:
        """Adds poses that were computed rather than recorded. Transform buffers and readers that
        were made earlier do not see them."""
        self.poses = [*self.poses, track]
        self.derived_topics.add(track.topic)
        self.buffers, self.checked = {}, {}

    @abstractmethod
    def _read_poses(self) -> Sequence[PoseTrack]: ...

    @property
    @abstractmethod
    def _sensors(self) -> Sequence[Stream]:
        """Lists all of the source's sensor streams, whether or not they are in the frames."""

    @property
    def all_streams(self) -> dict[str, Stream]:
        """Returns the synchronised streams and the main stream of every other sensor, by name."""
        return {s.name: s for s in self._sensors if not s.origin} | dict(self.streams)

    @property
    def ego_box(self) -> EgoBox | None:
        """Returns the bounding box of the vehicle that carries the reference sensor, if the sidecar
        has one."""
        return self.ego_box_of(self.streams[self.reference])

    def ego_box_of(self, sensor: Stream) -> EgoBox | None:
        return self.sidecar.ego_box if self.sidecar and not self.is_fixed(sensor) else None

    def is_fixed(self, sensor: Stream) -> bool:
        return is_fixed(sensor, self.sidecar)

    def messages(self, index: int) -> dict[str, int]:
        """Returns, for one synchronised frame, the index of its message within each stream."""
        return {n: int(at[index]) for n, at in self.matched.items() if at[index] != NO_MATCH}

    def accounts(self) -> dict[str, Account]:
        """Returns how many of each topic's messages were used, and how many were left out for each
        reason."""
        return {str(line.stream): line.ledger.account() for line in self.timelines.values()}

    def not_selected(self) -> dict[str, int]:
        """Counts the messages of each topic that was not selected for synchronising."""
        return {}

    def capture(self, stream: str, number: int) -> Capture:
        """Returns any message of a stream, whether or not it is in a frame."""
        return self.captures(stream)[number]

    @abstractmethod
    def captures(self, stream: str) -> Sequence[Capture]:
        """Lists a stream's messages within the chosen time window. For a bag, that includes the
        messages that are in no frame."""

    @property
    def unread(self) -> str:
        """Returns sentences on the sensor data that was not read, to append to an error about a
        missing sensor."""
        return ""

    def transform_buffer(self, frame_id: str) -> TransformBuffer:
        """Returns the cached transform buffer for the sensor that has this `frame_id`."""
        if frame_id not in self.buffers:
            others = [s.frame_id for s in self._sensors if s.kind is Kind.IMAGE]
            tree = TransformBuffer(
                self.static_transforms, self.poses, frame_id, others, self._choice
            )
            self.buffers[frame_id] = tree = self._with_chosen_poses(tree)
            fixed = [s for s in self._sensors if s.frame_id == frame_id and self.is_fixed(s)]
            if fixed and not self._choice.base:
                stamps_ns = np.concatenate([line.stamps_ns for line in self.timelines.values()])
                tree.fix_in_map(stamps_ns, is_optical=any(s.is_camera for s in fixed))
        return self.buffers[frame_id]

    def _with_chosen_poses(self, tree: TransformBuffer) -> TransformBuffer:
        if not (wanted := self._choice.poses):
            return tree
        allowed, others = {topic.strip("/") for topic in (wanted, *self.derived_topics)}, []
        while tree.driven and tree.driven.track.topic.strip("/") not in allowed:
            others.append(tree.driven.track.topic)
            tree = tree.replacing_poses()
        if not tree.driven and wanted != NO_POSES:
            choices = ", ".join(dict.fromkeys([*others, NO_POSES]))
            raise BadInputError(
                f"{wanted} has no poses of the vehicle; choose one of {choices}.", Option("poses")
            )
        return tree

    def _with_baseline(self, stream: Stream, time_ns: int) -> Stream:
        info = stream.intrinsics
        if not info or not info.baseline_m.any() or stream.baseline_in_frame_m is not None:
            return stream
        firsts = {
            s.frame_id for s in self._sensors if s.intrinsics and not s.intrinsics.p[:, 3].any()
        }
        tree = TransformBuffer(self.static_transforms, self.poses, stream.frame_id)
        held_m = baseline_in_frame_m(info, stream.topic, stream.frame_id, firsts, tree, time_ns)
        return replace(stream, baseline_in_frame_m=tuple(held_m.tolist()))

    def __iter__(self) -> Iterator[AlignedFrame]:
        return (self[index] for index in range(len(self)))

    def __enter__(self) -> "AlignedFrames":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def release_files(self) -> None:  # noqa: B027
        """Closes the files and frees their caches, until a read opens them again."""

    def close(self) -> None:  # noqa: B027
        """Closes the files for good."""
