"""Aligned frames: the one view of a bag or an unpacked folder that other commands work on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.transform_buffer import PoseTrack, StaticTransform
from carla_sync.errors import Note
from carla_sync.geometry.transforms import Array

# The sensors that a command works on: by role, the name that the user gave, if any.
Needs = Mapping[Role, str | None]


@dataclass(frozen=True)
class Capture:
    """One stream's part of a frame."""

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
    # The stem of its files, such as `000012`.
    name: str
    # By stream name, the reference first. An optional stream may be absent.
    captures: Mapping[str, Capture]


class AlignedFrames(ABC):
    """Frames in recorded order. Nothing is decoded until a capture is loaded."""

    reference: str
    streams: Mapping[str, Stream]
    # The stream for each role that was asked for.
    chosen: Mapping[Role, Stream]
    # On what was worked out from the data, and on what is lost or left out.
    notes: list[Note]
    warnings: list[Note]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> AlignedFrame: ...

    @property
    @abstractmethod
    def static_transforms(self) -> Sequence[StaticTransform]: ...

    @property
    @abstractmethod
    def poses(self) -> Sequence[PoseTrack]:
        """Odometry, and the moving links above the streams' frames."""

    def __iter__(self) -> Iterator[AlignedFrame]:
        return (self[index] for index in range(len(self)))

    def __enter__(self) -> "AlignedFrames":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:  # noqa: B027
        """Releases any open files."""
