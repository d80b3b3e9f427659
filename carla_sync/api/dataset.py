"""Opens a bag, an unpacked folder or a campaign as one sequence of frames."""

import operator
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from carla_sync.api.frame import Frame
from carla_sync.api.source import Source
from carla_sync.dataset.cameras.projection import (
    ProjectionOptions,
)
from carla_sync.dataset.catalogue import Stream
from carla_sync.dataset.formats.extrinsics import read_extrinsics, read_time_offsets
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.matching_options import Matching, require_choice
from carla_sync.dataset.sources.folder_frames import FolderFrames
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.dataset.sources.losses import losses_of
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.dataset.split import (
    DEFAULT_SHARE,
    NO_VALIDATION,
    PATHS_OVERLAP,
    SIDES,
    FrameSides,
    Side,
    Split,
)
from carla_sync.errors import BadInputError

# At most this many of a campaign's runs keep their index and poses in memory.
_MOST_OPEN = 500

PathLike = str | os.PathLike[str]


class LossWarning(UserWarning):
    """Warns that the source lacks some of the data that was recorded or planned."""


def open_dataset(
    source: PathLike,
    *,
    split: Side | None = None,
    val_share: float = DEFAULT_SHARE,
    matching: Matching | None = None,
    extrinsics: PathLike | Sequence[PathLike] = (),
    deskewing: Deskewing | None = None,
    rectified: bool | None = None,
) -> "Dataset":
    """Opens a bag, an unpacked folder or a campaign as a sequence of time-aligned frames.

    `split` selects the training or validation frames. The other options mean the same as in
    `carla-sync export`.
    """
    require_choice("split", split, SIDES)
    files = [extrinsics] if isinstance(extrinsics, str | os.PathLike) else extrinsics
    given = [read_extrinsics(Path(file)) for file in files]
    matching = replace(matching or Matching(), time_offsets=read_time_offsets(map(Path, files)))
    options = ProjectionOptions((), given, rectified, deskewing or Deskewing())
    sides = Split([Path(source)], val_share)
    dataset = Dataset(sides, split, matching, options)
    for note in sides.warnings:
        if split and note.code == PATHS_OVERLAP:
            warnings.warn(note.sentence, stacklevel=2)
    for loss in dataset.losses:
        warnings.warn(loss, LossWarning, stacklevel=2)
    return dataset


class Dataset:
    """Gives access to frames by index, and reads their sensor data on demand. Use it from one
    thread at a time. A pickled or forked copy has the same frames, and reopens the files."""

    def __init__(
        self, split: Split, side: Side | None, matching: Matching | None, options: ProjectionOptions
    ) -> None:
        self._split, self._matching, self._options = split, matching, options
        # The open sources are ordered from the least recently used to the most.
        self._open: dict[Path, Source] = {}
        self._opened_by = os.getpid()
        # A folder's list of files, or a checksum of a bag's matched stamps, ensures that an index
        # still means the same frame when its source is reopened.
        self._folders: dict[Path, FolderFrames] = {}
        self._checksums: dict[Path, int] = {}
        # Each entry is a frame's source and its index within that source.
        self._index: list[tuple[Path, int]] = []
        # Splitting a single bag needs its poses, so this is filled in only on demand.
        self._sides: dict[Path, FrameSides] = {}
        self._bags = {path.absolute(): side for path, side in split.bags}
        self.losses = [
            note.sentence
            for note in split.warnings
            if note.code not in (NO_VALIDATION, PATHS_OVERLAP)
        ]
        try:
            self._find_frames(side)
        except BaseException:
            self.close()
            raise
        first = self._source(self._index[0][0])
        self.streams: Mapping[str, Stream] = first.frames.streams
        self.reference, self.cameras = first.frames.reference, first.cameras

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Frame:
        return Frame(self, *self._index[operator.index(index)])

    def __iter__(self) -> Iterator[Frame]:
        return (Frame(self, *place) for place in self._index)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_open": {}}

    def __enter__(self) -> "Dataset":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].frames.close()

    def _find_frames(self, wanted: Side | None) -> None:
        for path, side in self._bags.items():
            if len(self._bags) > 1 and wanted not in (None, side):
                continue
            frames = self._source(path).frames
            self.losses += [f"{path}: {loss}" for loss in losses_of(frames)]
            numbers = range(len(frames))
            self._index += [
                (path, i) for i in numbers if not wanted or self._side(path, i) == wanted
            ]
        if not self._index:
            notes = [*self._split.warnings, *(n for cut in self._sides.values() for n in cut.notes)]
            causes = [note.sentence for note in notes if note.code == NO_VALIDATION]
            raise BadInputError(" ".join(causes) or "The validation set is empty; raise val_share.")

    def _side(self, path: Path, index: int) -> Side | None:
        if path not in self._sides:
            self._sides[path] = self._split.frame_sides(self._source(path).frames, self._bags[path])
        return self._sides[path].sides[index]

    def _source(self, path: Path) -> Source:
        last = next(reversed(self._open), path)
        # Shuffled reads would fill a cache for every run, and SQLite must not be used after a fork.
        is_forked, self._opened_by = self._opened_by != os.getpid(), os.getpid()
        if (last != path or is_forked) and (before := self._open.get(last)):
            before.frames.release_files()
        source = self._open.pop(path, None)
        self._open[path] = source or Source(self._open_frames(path), self._options)
        if len(self._open) > _MOST_OPEN:
            self._open.pop(next(iter(self._open))).frames.close()
        return self._open[path]

    def _open_frames(self, path: Path) -> AlignedFrames:
        frames = self._folders[path] if path in self._folders else open_frames(path, self._matching)
        if isinstance(frames, FolderFrames):
            self._folders[path] = frames
            return frames
        checksum = 0
        for name, numbers in frames.matched.items():
            stamps_ns = np.append(frames.timelines[name].stamps_ns, 0)[numbers]
            checksum = zlib.crc32(stamps_ns.tobytes(), checksum)
        if self._checksums.setdefault(path, checksum) != checksum:
            frames.close()
            raise BadInputError(
                f"{path} has changed since the dataset was opened; open the dataset again."
            )
        return frames
