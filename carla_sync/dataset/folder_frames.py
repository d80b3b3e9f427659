"""Aligned frames from a folder: one that was unpacked and perhaps edited, or made by hand."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from carla_sync.dataset import folder_summary
from carla_sync.dataset.catalogue import (
    Role,
    Stream,
    cloud_role,
    image_role,
    one_stream,
    role_by_kind,
    stream_of_type,
)
from carla_sync.dataset.file_formats import (
    CALIBRATION,
    CLOUD_SUFFIXES,
    IMAGE_SUFFIXES,
    load_image,
    load_points,
)
from carla_sync.dataset.frames import AlignedFrame, AlignedFrames, Capture, Needs
from carla_sync.dataset.intrinsics import read_intrinsics
from carla_sync.dataset.transform_buffer import PoseTrack, StaticTransform
from carla_sync.errors import BadInputError, Note
from carla_sync.files.output import require_finished
from carla_sync.geometry.transforms import Array
from carla_sync.messages.kinds import Kind
from carla_sync.recording import sync_table

_SUFFIXES = {Kind.CLOUD: CLOUD_SUFFIXES, Kind.IMAGE: IMAGE_SUFFIXES}
_STREAM_KEYS = {"topic", "type", "frame_id", "encoding", "offset_ns", "optional"}

# By frame name, then by stream.
Stamps = dict[str, dict[str, int]]


def is_unpacked_folder(path: Path) -> bool:
    return any((path / kind.value).is_dir() for kind in _SUFFIXES)


def loose_images(path: Path) -> dict[str, Path]:
    """By name, the files of a plain folder of images. A bag's folder may hold a picture too."""
    files = sorted(path.glob("[!.]*")) if path.is_dir() else []
    if any(file.suffix in (".mcap", ".db3", ".zstd") for file in files):
        return {}
    return {file.name: file for file in files if file.suffix.lower() in IMAGE_SUFFIXES}


class FolderFrames(AlignedFrames):
    """Files with one name make a frame. It drops out when a stream that is not optional lacks
    its file, or when its rows are gone from the table. A stream with no files drops out."""

    def __init__(self, folder: Path, needs: Needs | None = None) -> None:
        require_finished(folder)
        self._folder, needs = folder, needs or {}
        has_summary = is_unpacked_folder(folder) and (folder / folder_summary.FILE_NAME).exists()
        self.summary = folder_summary.read_summary(folder) if has_summary else None
        # By stream, then by frame name.
        self._files: dict[str, dict[str, Path]] = {}
        self._samples: dict[str, dict[str, Array]] = {}
        try:
            found = self._find_streams() if is_unpacked_folder(folder) else self._loose(needs)
            has_table = has_summary and (folder / sync_table.FILE_NAME).exists()
            self._stamps_ns = self._read_stamps() if has_table else None
        except OSError as error:
            raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        self.chosen = {
            role: replace(one_stream(found, role, name), optional=False)
            for role, name in needs.items()
        }
        streams = list(self.chosen.values()) or found
        if self.chosen or not self.summary:  # nothing recorded says which is the reference
            streams.sort(key=lambda stream: stream.role is not Role.LIDAR)
        self.streams = {stream.name: stream for stream in streams}
        self._names = self._find_frames()
        self.reference = streams[0].name
        self.notes, self.warnings = [], list(self._unpaired())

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
    def static_transforms(self) -> Sequence[StaticTransform]:
        return self.summary.static_transforms if self.summary else []

    @cached_property
    def poses(self) -> Sequence[PoseTrack]:
        return [
            PoseTrack(
                *(stored.parent, stored.child, stored.topic),
                np.array(stored.stamps_ns, np.int64),
                np.array(stored.xyz_xyzw).reshape(-1, 7),
            )
            for stored in (self.summary.poses if self.summary else [])
        ]

    def _unpaired(self) -> Iterator[Note]:
        """Files that are in no frame, which a slip in a name also causes."""
        frames = set(self._names)
        for name, stream in self.streams.items():
            unpaired = [file for frame, file in self._files[name].items() if frame not in frames]
            if unpaired and stream.kind is not Kind.SAMPLE:
                yield Note(
                    "unpaired-files",
                    f"{name}: {len(unpaired):,} of its files are in no frame and are left out, "
                    f"starting with {unpaired[0].name}; a frame has one name in every stream.",
                )

    def _loader(self, stream: Stream, frame: str, file: Path) -> Callable[[], Array]:
        if stream.kind is Kind.SAMPLE:
            return self._samples[stream.name][frame].copy
        if stream.kind is Kind.IMAGE:
            return partial(load_image, file, stream.encoding)
        return partial(load_points, file)

    def _loose(self, needs: Needs) -> list[Stream]:
        folder = self._folder
        if not (files := loose_images(folder)):
            raise BadInputError(
                f"{folder} has no image or pointcloud folder; make one with `carla-sync unpack`."
            )
        if needs.keys() != {Role.COLOUR}:
            raise BadInputError(
                f"{folder} holds loose images; put them in {folder / 'image'}, and clouds of the "
                f"same names in {folder / 'pointcloud'}."
            )
        name = needs[Role.COLOUR] or folder.resolve().name
        self._files[name] = files
        return [Stream(name, Kind.IMAGE, role=Role.COLOUR)]

    def _find_streams(self) -> list[Stream]:
        known = self.summary.streams if self.summary else {}
        streams = {}
        for kind, suffixes in _SUFFIXES.items():
            top = self._folder / kind.value
            # Files may also lie in the top folder itself, which then names the stream.
            for place in (top, *sorted(top.glob("[!.]*/"))):
                if files := _files_in(place, suffixes):
                    name = f"{place.name}_{kind.value}" if place.name in streams else place.name
                    self._files[name] = files
                    streams[name] = self._stream(name, kind)
        for name, entry in known.items():
            path = self._folder / Kind.SAMPLE.value / f"{name}.csv"
            if entry.kind is Kind.SAMPLE and path.exists():
                self._samples[name] = _read_samples(path)
                self._files[name] = dict.fromkeys(self._samples[name], path)
                streams[name] = self._stream(name, Kind.SAMPLE)
        cameras = [name for name, stream in streams.items() if stream.kind is Kind.IMAGE]
        calibrations = _files_in(self._folder / CALIBRATION, (".yaml", ".yml"))
        if not known and len(cameras) == len(calibrations) == 1:
            calibrations = dict.fromkeys(cameras, *calibrations.values())
        for name in calibrations.keys() & cameras:
            streams[name] = replace(streams[name], intrinsics=read_intrinsics(calibrations[name]))
        return [streams[name] for name in {**known, **streams} if name in streams]

    def _stream(self, name: str, kind: Kind) -> Stream:
        entry = self.summary.streams.get(name) if self.summary else None
        told = entry.model_dump(include=_STREAM_KEYS) if entry else {}
        stream = Stream(name, kind, **told)
        return replace(stream, role=(entry and entry.role) or self._role_of_files(stream))

    def _role_of_files(self, stream: Stream) -> Role:
        if stream.kind is Kind.SAMPLE:
            return stream_of_type(stream.topic, stream.type).role
        if stream.encoding == "mono8" and self.summary and self.summary.labels:
            return Role.LABELS  # the only grey images that a simulator makes
        first = next(iter(self._files[stream.name].values()))
        with suppress(BadInputError):  # raised again when a frame needs the file
            if stream.kind is Kind.CLOUD:
                return cloud_role(str(stream), load_points(first))
            return image_role(str(stream), stream.encoding, load_image(first, stream.encoding))
        return role_by_kind(stream.kind)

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
                    "spreadsheets round the stamps; restore it, or move it away to pair by name."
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
        raise BadInputError(f"Cannot read {path} ({error}); restore it or move it away.") from None
