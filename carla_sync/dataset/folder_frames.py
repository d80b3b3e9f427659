"""Aligned frames from an unpacked folder, which its user may have edited or made by hand."""

import csv
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from carla_sync.dataset import folder_summary
from carla_sync.dataset.data_files import (
    CALIBRATION,
    CLOUD_SUFFIXES,
    IMAGE_SUFFIXES,
    load_image,
    load_points,
)
from carla_sync.dataset.frames import AlignedFrame, AlignedFrames, Capture, Stream
from carla_sync.dataset.intrinsics import read_intrinsics
from carla_sync.dataset.transform_buffer import Link, PoseTrack
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array
from carla_sync.messages.kinds import Kind
from carla_sync.recording import sync_table

# Clouds first, so that one is the reference of a folder made by hand.
_SUFFIXES = {Kind.CLOUD: CLOUD_SUFFIXES, Kind.IMAGE: IMAGE_SUFFIXES}

# By frame name, then by stream.
Stamps = dict[str, dict[str, int]]


def is_unpacked_folder(path: Path) -> bool:
    return any((path / kind.value).is_dir() for kind in _SUFFIXES)


class FolderFrames(AlignedFrames):
    """Files with one name make a frame. It drops out when a stream that is not optional lacks
    its file, or when its rows are gone from the table. A stream with no files drops out."""

    def __init__(self, folder: Path) -> None:
        if not is_unpacked_folder(folder):
            raise BadInputError(
                f"{folder} has no image or pointcloud folder; make one with `carla-sync unpack`."
            )
        self._folder = folder
        is_described = (folder / folder_summary.FILE_NAME).exists()
        self._described = folder_summary.read_summary(folder) if is_described else None
        # By stream, then by frame name.
        self._files: dict[str, dict[str, Path]] = {}
        self._samples: dict[str, dict[str, Array]] = {}
        try:
            self.streams = self._find_streams()
            has_table = is_described and (folder / sync_table.FILE_NAME).exists()
            self._stamps_ns = self._read_stamps() if has_table else None
        except OSError as error:
            raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        self._names = self._find_frames()
        self.reference = next(iter(self.streams))

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> AlignedFrame:
        frame = self._names[index]
        stamps_ns = self._stamps_ns[frame] if self._stamps_ns else {}
        captures = {
            name: Capture(stream, stamps_ns.get(name), file, self._loader(stream, frame, file))
            for name, stream in self.streams.items()
            if (file := self._files[name].get(frame))
        }
        return AlignedFrame(frame, captures)

    @property
    def static_transforms(self) -> Sequence[Link]:
        return self._described.static_transforms if self._described else []

    @property
    def poses(self) -> Sequence[PoseTrack]:
        return self._described.poses if self._described else []

    def warnings(self) -> list[str]:
        """On files that are in no frame, which a slip in a name also causes."""
        found, frames = [], set(self._names)
        for name, files in self._files.items():
            unpaired = [file for frame, file in files.items() if frame not in frames]
            if unpaired and self.streams[name].kind is not Kind.SAMPLE:
                found.append(
                    f"{name}: {len(unpaired):,} of its files are in no frame and are left out, "
                    f"starting with {unpaired[0].name}; a frame has one name in every stream."
                )
        return found

    def _loader(self, stream: Stream, frame: str, file: Path) -> Callable[[], Array]:
        if stream.kind is Kind.SAMPLE:
            return self._samples[stream.name][frame].copy
        if stream.kind is Kind.IMAGE:
            return partial(load_image, file, stream.encoding)
        return partial(load_points, file)

    def _find_streams(self) -> dict[str, Stream]:
        known = self._described.streams if self._described else {}
        streams = {}
        for kind, suffixes in _SUFFIXES.items():
            top = self._folder / kind.value
            # Files may also lie in the top folder itself, which then names the stream.
            for place in (top, *sorted(top.glob("[!.]*/"))):
                if files := _files_in(place, suffixes):
                    name = f"{place.name}_{kind.value}" if place.name in streams else place.name
                    streams[name], self._files[name] = known.get(name, Stream(name, kind)), files
        for name, stream in known.items():
            path = self._folder / Kind.SAMPLE.value / f"{name}.csv"
            if stream.kind is Kind.SAMPLE and path.exists():
                streams[name], self._samples[name] = stream, _read_samples(path)
                self._files[name] = dict.fromkeys(self._samples[name], path)
        cameras = [name for name, stream in streams.items() if stream.kind is Kind.IMAGE]
        calibrations = _files_in(self._folder / CALIBRATION, (".yaml", ".yml"))
        if not known and len(cameras) == len(calibrations) == 1:
            calibrations = dict.fromkeys(cameras, *calibrations.values())
        for name in calibrations.keys() & cameras:
            streams[name] = replace(streams[name], intrinsics=read_intrinsics(calibrations[name]))
        return {name: streams[name] for name in (*known, *streams) if name in streams}

    def _read_stamps(self) -> Stamps:
        path = self._folder / sync_table.FILE_NAME
        stamps_ns: Stamps = defaultdict(dict)
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = csv.DictReader(file)
            try:
                for row in rows:
                    frame = stamps_ns[f"{int(row['frame']):06d}"]
                    for prefix in ("reference_", ""):
                        stream = row[f"{prefix}file"].split("/")[1].removesuffix(".csv")
                        frame[stream] = int(row[f"{prefix}stamp_ns"])
            except (csv.Error, AttributeError, LookupError, TypeError, ValueError):
                raise BadInputError(
                    f"{path}, line {rows.line_num}: this is not a row that unpack wrote, and "
                    "spreadsheets round the stamps; restore the file, or delete it to pair by name."
                ) from None
        return dict(stamps_ns)

    def _find_frames(self) -> list[str]:
        required = [
            set(self._files[name])
            for i, (name, stream) in enumerate(self.streams.items())
            if i == 0 or not stream.optional
        ]
        names = set.intersection(*required) if required else set()
        if self._stamps_ns is not None:
            names &= self._stamps_ns.keys()
        if not names:
            counts = ", ".join(f"{name} has {len(files)}" for name, files in self._files.items())
            raise BadInputError(
                f"{self._folder} has no frame ({counts or 'it has no'} files); give each frame "
                "one name in every stream, as in image/front/000000.png and "
                "pointcloud/top/000000.pcd."
            )
        return sorted(names, key=lambda name: (len(name), name))


def _files_in(folder: Path, suffixes: Sequence[str]) -> dict[str, Path]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return {p.stem: p for p in paths if p.suffix.lower() in suffixes and p.name[0] != "."}


def _read_samples(path: Path) -> dict[str, Array]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = filter(None, csv.reader(file))
        layout = np.dtype([(name, float) for name in header[2:]])
        return {f"{int(row[0]):06d}": np.array(tuple(map(float, row[2:])), layout) for row in rows}
    except (csv.Error, ValueError) as error:
        raise BadInputError(f"Cannot read {path} ({error}); restore or delete it.") from None
