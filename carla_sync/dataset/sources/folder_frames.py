"""Aligned frames from a folder: one that was unpacked and perhaps edited, or made by hand."""

import csv
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from carla_sync.dataset.catalogue import (
    Role,
    Stream,
    cloud_role,
    image_role,
    one_stream,
    role_by_kind,
    stream_of_type,
)
from carla_sync.dataset.formats.file_formats import (
    CLOUD_SUFFIXES,
    IMAGE_SUFFIXES,
    files_in,
    in_name_order,
    load_image,
    load_points,
)
from carla_sync.dataset.sources import folder_summary
from carla_sync.dataset.sources.folder_calibration import FolderCalibration
from carla_sync.dataset.sources.folder_times import (
    POSES_FILE,
    STAMPS_FILE,
    paired_by_time,
    read_poses,
    read_stamps,
)
from carla_sync.dataset.sources.frames import AlignedFrame, AlignedFrames, Capture, Needs
from carla_sync.dataset.transforms.buffer import FrameChoice
from carla_sync.dataset.transforms.links import PoseTrack, StaticTransform
from carla_sync.errors import BadInputError, Note
from carla_sync.files.output import require_finished
from carla_sync.geometry.transforms import Array
from carla_sync.messages.kinds import Kind
from carla_sync.recording import sync_table

_SUFFIXES = {Kind.CLOUD: CLOUD_SUFFIXES, Kind.IMAGE: IMAGE_SUFFIXES}
_STREAM_KEYS = {"topic", "type", "frame_id", "encoding", "offset_ns", "optional"}
_STREAM_KEYS |= {"looks_rectified", "baseline_in_frame_m", "origin", "made_from"}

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

    def __init__(
        self, folder: Path, needs: Needs | None = None, choice: FrameChoice | None = None
    ) -> None:
        super().__init__(choice or FrameChoice())
        require_finished(folder)
        self.folder, needs = folder, needs or {}
        has_summary = is_unpacked_folder(folder) and (folder / folder_summary.FILE_NAME).exists()
        self.summary = folder_summary.read_summary(folder) if has_summary else None
        # By stream, then by frame name.
        self._files: dict[str, dict[str, Path]] = {}
        self._samples: dict[str, dict[str, Array]] = {}
        self._skipped: list[Path] = []
        self._typed_stamps_ns: dict[str, dict[str, int]] = {}
        try:
            found = self._find_streams() if is_unpacked_folder(folder) else self._loose(needs)
            cameras = {s.name: self._files[s.name] for s in found if s.kind is Kind.IMAGE}
            self._calibration = FolderCalibration(folder, cameras, is_by_hand=not self.summary)
            found = [self._calibration.first(s) if s.name in cameras else s for s in found]
            self._skipped += self._calibration.skipped
            has_table = has_summary and (folder / sync_table.FILE_NAME).exists()
            self._stamps_ns = self._read_stamps() if has_table else None
        except OSError as error:
            raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        self._found = found
        first_ns = min(next(iter((self._stamps_ns or {}).values()), {}).values(), default=0)
        found = [self._with_baseline(stream, first_ns) for stream in found]
        self.chosen = {
            role: replace(one_stream(found, role, name), optional=False)
            for role, name in needs.items()
        }
        streams = list(self.chosen.values()) or found
        if self.chosen or not self.summary:  # nothing recorded says which is the reference
            streams.sort(key=lambda stream: stream.role is not Role.LIDAR)
        self.streams = {stream.name: stream for stream in streams}
        self.reference = streams[0].name if streams else ""
        self._all_files = {name: list(files.values()) for name, files in self._files.items()}
        self._pair_by_time()
        self._names = self._find_frames()
        self.notes, self.warnings = [], [*self._unpaired(), *self._skipped_notes()]

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> AlignedFrame:
        frame = self._names[index]
        captures = {
            name: self._capture(stream, frame, file)
            for name, stream in self.streams.items()
            if (file := self._files[name].get(frame))
        }
        return AlignedFrame(frame, captures)

    def captures(self, stream: str) -> Sequence[Capture]:
        files, own = self._files[stream], self.streams[stream]
        return [self._capture(own, frame, files[frame]) for frame in self._names if frame in files]

    @property
    def _sensors(self) -> Sequence[Stream]:
        return self._found

    @property
    def static_transforms(self) -> Sequence[StaticTransform]:
        return self.summary.static_transforms if self.summary else []

    def _read_poses(self) -> Sequence[PoseTrack]:
        if not self.summary and (path := self.folder / POSES_FILE).is_file():
            lidars = [stream.name for stream in self._found if stream.kind is Kind.CLOUD]
            if len(lidars) > 1:
                raise BadInputError(
                    f"{path} could be the poses of {' or '.join(lidars)}; keep one LiDAR in the "
                    "folder, or move the file away."
                )
            return [read_poses(path, "")]
        return [
            PoseTrack(
                *(stored.parent, stored.child, stored.topic),
                np.array(stored.stamps_ns, np.int64),
                np.array(stored.xyz_xyzw).reshape(-1, 7),
            )
            for stored in (self.summary.poses if self.summary else [])
        ]

    def _capture(self, stream: Stream, frame: str, file: Path) -> Capture:
        name = stream.name
        stamps_ns = self._stamps_ns[frame] if self._stamps_ns else {}
        stamp_ns = stamps_ns.get(name, self._typed_stamps_ns.get(name, {}).get(frame))
        entry = self.summary.streams.get(name) if self.summary else None
        if entry and frame in entry.other_frame_ids:
            stream = replace(stream, frame_id=entry.other_frame_ids[frame])
        stream = self._calibration.at(stream, file)
        return Capture(stream, stamp_ns, file, self._loader(stream, frame, file))

    def _pair_by_time(self) -> None:
        """Gives the reference's names to the files of each stream that has stamps."""
        if not (reference := self._typed_stamps_ns.get(self.reference)):
            return
        for name in self.streams.keys() & self._typed_stamps_ns.keys() - {self.reference}:
            own, files = self._typed_stamps_ns[name], self._files[name]
            renamed = paired_by_time(reference, own)
            self._files[name] = {frame: files[old] for frame, old in renamed.items()}
            self._typed_stamps_ns[name] = {frame: own[old] for frame, old in renamed.items()}

    def _skipped_notes(self) -> Iterator[Note]:
        for place, group in groupby(sorted(self._skipped), lambda path: path.parent):
            names = [path.name for path in group]
            more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
            yield Note(
                "skipped-files",
                f"In {place}, {', '.join(names[:3])}{more} cannot be used: a file must be of a "
                "format that is read, and the only one of its name, which for intrinsics is a "
                "camera's.",
            )

    def _unpaired(self) -> Iterator[Note]:
        """Files that are in no frame, which a slip in a name also causes."""
        for name, stream in self.streams.items():
            paired = set(map(self._files[name].get, self._names))
            unpaired = [file for file in self._all_files[name] if file not in paired]
            if unpaired and stream.kind is not Kind.SAMPLE:
                is_timed = {name, self.reference} <= self._typed_stamps_ns.keys()
                shared = "one name, or the nearest stamp," if is_timed else "one name"
                yield Note(
                    "unpaired-files",
                    f"{name}: {len(unpaired):,} of its files are in no frame and are left out, "
                    f"starting with {unpaired[0].name}; a frame has {shared} in every stream.",
                )

    def _loader(self, stream: Stream, frame: str, file: Path) -> Callable[[], Array]:
        if stream.kind is Kind.SAMPLE:
            return self._samples[stream.name][frame].copy
        if stream.kind is Kind.IMAGE:
            return partial(load_image, file, stream.encoding)
        return partial(load_points, file)

    def _loose(self, needs: Needs) -> list[Stream]:
        folder = self.folder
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
            top = self.folder / kind.value
            # Files may also lie in the top folder itself, which then names the stream.
            for place in (top, *sorted(top.glob("[!.]*/"))):
                files, others = files_in(place, suffixes)
                self._skipped += [path for path in others if not path.match("timestamps*.txt")]
                if files:
                    name = f"{place.name}_{kind.value}" if place.name in streams else place.name
                    self._files[name] = files
                    streams[name] = self._stream(name, kind)
                    if (place / STAMPS_FILE).is_file():
                        self._typed_stamps_ns[name] = read_stamps(place / STAMPS_FILE, files)
        for name, entry in known.items():
            path = self.folder / Kind.SAMPLE.value / f"{name}.csv"
            if entry.kind is Kind.SAMPLE and path.exists():
                self._samples[name] = _read_samples(path)
                self._files[name] = dict.fromkeys(self._samples[name], path)
                streams[name] = self._stream(name, Kind.SAMPLE)
        return [streams[name] for name in {**known, **streams} if name in streams]

    def _stream(self, name: str, kind: Kind) -> Stream:
        entry = self.summary.streams.get(name) if self.summary else None
        told = entry.model_dump(include=_STREAM_KEYS) if entry else {}
        stream = Stream(name, kind, **told, is_simulated=bool(self.summary and self.summary.labels))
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
        path = self.folder / sync_table.FILE_NAME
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
                f"{self.folder} has no frame ({counts or 'it has no'} files); give each frame "
                "one name in every stream, as in image/front/000000.png and "
                "pointcloud/top/000000.pcd."
            )
        return sorted(names, key=in_name_order)


def _read_samples(path: Path) -> dict[str, Array]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = filter(None, csv.reader(file))
        layout = np.dtype([(name, float) for name in header[2:]])
        return {f"{int(row[0]):06d}": np.array(tuple(map(float, row[2:])), layout) for row in rows}
    except (csv.Error, ValueError) as error:
        raise BadInputError(f"Cannot read {path} ({error}); restore it or move it away.") from None
