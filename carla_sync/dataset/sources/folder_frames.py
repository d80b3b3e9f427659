"""Aligned frames from a folder: one that was unpacked and perhaps edited, or made by hand."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median_low

import numpy as np

from carla_sync.dataset.catalogue import (
    Role,
    Stream,
    cloud_role,
    find_stream,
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
from carla_sync.dataset.matching_options import DEFAULT_THRESHOLD_NS, Matching
from carla_sync.dataset.sources import folder_summary
from carla_sync.dataset.sources.folder_calibration import FolderCalibration
from carla_sync.dataset.sources.folder_timelines import FolderTimeline, choose_frames
from carla_sync.dataset.sources.folder_times import (
    POSES_FILE,
    STAMPS_FILE,
    nearest_in_time,
    paired_by_time,
    read_poses,
    read_stamps,
)
from carla_sync.dataset.sources.frames import AlignedFrame, AlignedFrames, Capture, Needs
from carla_sync.dataset.streams import each_sensor_once
from carla_sync.dataset.time_offsets import offsets_to_apply
from carla_sync.dataset.transforms.links import PoseTrack, StaticTransform
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.files.other_inputs import PLY_ADVICE, refuse_other_input
from carla_sync.files.output import require_finished
from carla_sync.geometry.transforms import Array
from carla_sync.messages.kinds import Kind
from carla_sync.recording import sync_table
from carla_sync.recording.sidecar import find_sidecar

_SUFFIXES = {Kind.CLOUD: CLOUD_SUFFIXES, Kind.IMAGE: IMAGE_SUFFIXES}
_STREAM_KEYS = {"topic", "type", "frame_id", "encoding", "offset_ns", "optional"}
_STREAM_KEYS |= {"looks_rectified", "baseline_in_frame_m", "origin", "made_from", "rewritten_ns"}

# The matching options that still mean something once the files are paired.
_OPTIONS = {"every", "start_ns", "end_ns", "offsets_ns", "time_offsets"}
_OPTIONS |= {"base_frame", "world_frame", "usage"}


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
        self, folder: Path, needs: Needs | None = None, matching: Matching | None = None
    ) -> None:
        needs, matching = needs or {}, matching or Matching()
        super().__init__(matching.frame_choice)
        require_finished(folder)
        _refuse_bag_options(folder, matching)
        self.path = folder
        has_summary = is_unpacked_folder(folder) and (folder / folder_summary.FILE_NAME).exists()
        self.summary = folder_summary.read_summary(folder) if has_summary else None
        self.sidecar = find_sidecar(folder) if has_summary else None
        # By stream, and then by the file's name.
        self._files: dict[str, dict[str, Path]] = {}
        self._samples: dict[str, dict[str, Array]] = {}
        self._stamps_ns: dict[str, dict[str, int]] = {}
        self._skipped: list[Path] = []
        try:
            found = self._find_streams() if is_unpacked_folder(folder) else self._loose(needs)
            cameras = {s.name: self._files[s.name] for s in found if s.kind is Kind.IMAGE}
            self._calibration = FolderCalibration(folder, cameras, is_by_hand=not self.summary)
            found = [self._calibration.first(s) if s.name in cameras else s for s in found]
            self._skipped += self._calibration.skipped
            has_table = has_summary and (folder / sync_table.FILE_NAME).exists()
            table = folder_summary.read_table(folder / sync_table.FILE_NAME) if has_table else None
        except OSError as error:
            raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        self._typed = self._stamps_ns.keys() - (table or {}).keys()
        self._stamps_ns |= table or {}
        self._found = found
        if matching.usage:
            found = each_sensor_once(found, matching.usage.cameras)
        first_ns = min((ns for own in (table or {}).values() for ns in own.values()), default=0)
        self._choose([self._with_baseline(stream, first_ns) for stream in found], needs)
        as_unpacked = self.streams
        self.notes = self._apply_offsets(matching)
        # By stream, the name of its file in each frame that has one.
        self._paired = {name: self._pairs(as_unpacked, name) for name in self.streams}
        complete = self._find_frames(table)
        self.warnings = [*self._unpaired(complete), *self._skipped_notes()]
        self.timelines: dict[str, FolderTimeline] = {
            name: FolderTimeline(
                stream,
                [self._paired[name].get(frame) for frame in complete],
                self._stamps_ns.get(name, {}),
                len(self._files[name].keys() - set(map(self._paired[name].get, complete))),
                is_reference=name == self.reference,
            )
            for name, stream in self.streams.items()
        }
        kept = choose_frames(list(self.timelines.values()), matching)
        self._names = [complete[index] for index in kept]
        self.matched = {name: line.numbers[kept] for name, line in self.timelines.items()}

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> AlignedFrame:
        frame = self._names[index]
        captures = {
            name: self._capture(name, own[frame])
            for name, own in self._paired.items()
            if frame in own
        }
        return AlignedFrame(frame, captures)

    def __getstate__(self) -> dict[str, object]:
        """A copy has the same frames, whatever is added to the folder or deleted from it."""
        return vars(self) | {"_buffers": {}, "checked": {}}

    def capture(self, stream: str, number: int) -> Capture:
        return self._capture(stream, self.timelines[stream].names[number])

    def captures(self, stream: str) -> Sequence[Capture]:
        own = self._paired[stream]
        return [self._capture(stream, own[frame]) for frame in self._names if frame in own]

    def not_selected(self) -> dict[str, int]:
        return {str(s): len(self._files[s.name]) for s in self._found if s.name not in self.streams}

    @property
    def unread(self) -> str:
        places = sorted({str(p.parent) for p in self._skipped if p.suffix.lower() == ".ply"})
        return "".join(f" {place} holds PLY files. {PLY_ADVICE}." for place in places)

    @property
    def _sensors(self) -> Sequence[Stream]:
        return self._found

    @property
    def static_transforms(self) -> Sequence[StaticTransform]:
        return self.summary.static_transforms if self.summary else []

    def _read_poses(self) -> Sequence[PoseTrack]:
        if not self.summary and (path := self.path / POSES_FILE).is_file():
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

    def _capture(self, stream_name: str, name: str) -> Capture:
        stream, file = self.streams[stream_name], self._files[stream_name][name]
        stamp_ns = self._stamps_ns.get(stream_name, {}).get(name)
        entry = self.summary.streams.get(stream_name) if self.summary else None
        if entry and name in entry.other_frame_ids:
            stream = replace(stream, frame_id=entry.other_frame_ids[name])
        stream = self._calibration.at(stream, file)
        return Capture(stream, stamp_ns, file, self._loader(stream, name, file))

    def _choose(self, found: list[Stream], needs: Needs) -> None:
        try:
            self.chosen = {
                role: replace(one_stream(found, role, name), optional=False)
                for role, name in needs.items()
            }
        except BadInputError as error:
            raise BadInputError(error.sentence + self.unread, *error.options) from None
        streams = list(self.chosen.values()) or found
        if self.chosen or not self.summary:  # nothing recorded says which is the reference
            streams.sort(key=lambda stream: stream.role is not Role.LIDAR)
        self.streams = {stream.name: stream for stream in streams}
        self.reference = streams[0].name if streams else ""

    def _apply_offsets(self, matching: Matching) -> list[Note]:
        """Gives the streams the user's offsets, in place of those that they were unpacked with."""
        given = {find_stream(self._found, n).name: ns for n, ns in matching.offsets_ns.items()}
        if stampless := sorted(given.keys() - self._stamps_ns.keys()):
            raise BadInputError(
                f"{stampless[0]} has no stamps to add an offset to; add a {STAMPS_FILE} to its "
                "folder, or leave the offset out."
            )

        def ahead_ns(one: Stream, other: Stream) -> int | None:
            own, others = (self._stamps_ns[stream.name] for stream in (one, other))
            gaps_ns = [own[name] - others[name] for name in own.keys() & others.keys()]
            return median_low(gaps_ns) if gaps_ns and self.summary else None

        stamped = [s for s in self.streams.values() if s.name in self._stamps_ns]
        of_files, notes = offsets_to_apply(
            matching.time_offsets, self._found, stamped, given, ahead_ns
        )
        self.streams = {
            name: replace(stream, offset_ns=(given | of_files).get(name, stream.offset_ns))
            for name, stream in self.streams.items()
        }
        self.chosen = {role: self.streams[stream.name] for role, stream in self.chosen.items()}
        return notes

    def _pairs(self, as_unpacked: Mapping[str, Stream], name: str) -> dict[str, str]:
        """Files pair by name, unless their stamps or a new offset show a better partner."""
        by_name, both = {own: own for own in self._files[name]}, (self.reference, name)
        if name == self.reference or not self._stamps_ns.keys() >= set(both):
            return by_name
        shifts_ns = [self.streams[n].offset_ns - as_unpacked[n].offset_ns for n in both]
        shift_ns = abs(shifts_ns[1] - shifts_ns[0])
        if not shift_ns and not self._typed >= set(both):
            return by_name
        reference_ns, own_ns = (
            {
                own: stamp_ns + self.streams[n].offset_ns
                for own, stamp_ns in self._stamps_ns[n].items()
                if own in self._files[n]
            }
            for n in both
        )
        pairs = paired_by_time(reference_ns, own_ns) if name in self._typed else by_name
        if not shift_ns:
            return pairs
        # The nearest message may never have been unpacked, so a frame takes the nearest that was.
        nearest = nearest_in_time(reference_ns, own_ns, shift_ns + DEFAULT_THRESHOLD_NS)
        return {frame: nearest.get(frame, own) for frame, own in pairs.items()}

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

    def _unpaired(self, frames: Sequence[str]) -> Iterator[Note]:
        """Files that are in no frame, which a slip in a name also causes."""
        for name, stream in self.streams.items():
            paired = set(map(self._paired[name].get, frames))
            unpaired = [file for own, file in self._files[name].items() if own not in paired]
            if unpaired and stream.kind is not Kind.SAMPLE:
                is_timed = {name, self.reference} <= self._typed or stream.offset_ns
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
        folder = self.path
        if not (files := loose_images(folder)) or needs.keys() != {Role.COLOUR}:
            refuse_other_input(folder, "an unpacked folder")
        if not files:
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
            top = self.path / kind.value
            # Files may also lie in the top folder itself, which then names the stream.
            for place in (top, *sorted(top.glob("[!.]*/"))):
                files, others = files_in(place, suffixes)
                self._skipped += [path for path in others if not path.match("timestamps*.txt")]
                if files:
                    name = f"{place.name}_{kind.value}" if place.name in streams else place.name
                    self._files[name] = files
                    streams[name] = self._stream(name, kind)
                    if (place / STAMPS_FILE).is_file():
                        self._stamps_ns[name] = read_stamps(place / STAMPS_FILE, files)
        for name, entry in known.items():
            path = self.path / Kind.SAMPLE.value / f"{name}.csv"
            if entry.kind is Kind.SAMPLE and path.exists():
                self._samples[name] = folder_summary.read_samples(path)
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

    def _find_frames(self, table: Mapping[str, Mapping[str, int]] | None) -> list[str]:
        required = [
            set(self._paired[name])
            for name, stream in self.streams.items()
            if name == self.reference or not stream.optional
        ]
        names = set.intersection(*required) if required else set()
        if table is not None:
            names &= {frame for own in table.values() for frame in own}
        if not names:
            counts = ", ".join(f"{name} has {len(files)}" for name, files in self._files.items())
            raise BadInputError(
                f"{self.path} has no frame ({counts or 'it has no'} files); give each frame "
                "one name in every stream, as in image/front/000000.png and "
                f"pointcloud/top/000000.pcd.{self.unread}"
            )
        if self.reference in self._typed:
            return [name for name in self._stamps_ns[self.reference] if name in names]
        return sorted(names, key=in_name_order)


def _refuse_bag_options(folder: Path, matching: Matching) -> None:
    usual = vars(Matching())
    given = [name for name, value in vars(matching).items() if value != usual[name]]
    if refused := [name for name in given if name not in _OPTIONS]:
        raise BadInputError(
            f"{folder} is already matched; leave out the options for matching, or give them with "
            "the bag.",
            *map(Option, refused),
        )
