"""Reads synchronised frames from a folder that was unpacked and perhaps edited, or made by hand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median_low

import numpy as np

from carla_sync.dataset.catalogue import (
    Role,
    Stream,
    find_stream,
    one_stream,
)
from carla_sync.dataset.formats.file_formats import (
    IMAGE_SUFFIXES,
    in_name_order,
)
from carla_sync.dataset.matching_options import DEFAULT_THRESHOLD_NS, Matching
from carla_sync.dataset.sources.folder_content import SUFFIXES, FolderContent
from carla_sync.dataset.sources.folder_timelines import FolderTimeline, choose_frames
from carla_sync.dataset.sources.folder_times import (
    POSES_FILE,
    STAMPS_FILE,
    nearest_in_time,
    paired_by_time,
    read_poses,
)
from carla_sync.dataset.sources.frames import AlignedFrame, AlignedFrames, Capture, Needs
from carla_sync.dataset.streams import each_sensor_once
from carla_sync.dataset.time_offsets import offsets_to_apply
from carla_sync.dataset.transforms.links import PoseTrack, StaticTransform
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.files.other_inputs import PLY_ADVICE, refuse_other_input
from carla_sync.files.output import require_finished
from carla_sync.files.text import counted
from carla_sync.messages.kinds import Kind

# The matching options that still mean something once the files are paired.
_OPTIONS = {"every", "start_ns", "end_ns", "offsets_ns", "time_offsets"}
_OPTIONS |= {"base_frame", "world_frame", "poses", "lidar_up", "camera_axes", "trust", "usage"}


def is_unpacked_folder(path: Path) -> bool:
    return any((path / kind.value).is_dir() for kind in SUFFIXES)


def loose_images(path: Path) -> dict[str, Path]:
    """Returns the files of a plain folder of images, by name. A bag's folder has none, even if it
    holds a picture."""
    files = sorted(path.glob("[!.]*")) if path.is_dir() else []
    if any(file.suffix in (".mcap", ".db3", ".zstd") for file in files):
        return {}
    return {file.name: file for file in files if file.suffix.lower() in IMAGE_SUFFIXES}


class FolderFrames(AlignedFrames):
    """Holds the aligned frames of a folder, in which files of the same name make a frame.

    A frame is left out if a required stream lacks its file, or if its rows were deleted from
    sync_timestamps.csv. A stream with no files is left out.
    """

    def __init__(
        self, folder: Path, needs: Needs | None = None, matching: Matching | None = None
    ) -> None:
        needs, matching = needs or {}, matching or Matching()
        super().__init__(matching.frame_choice)
        require_finished(folder)
        _refuse_bag_options(folder, matching)
        self.path = folder
        try:
            loose = None if is_unpacked_folder(folder) else _loose_camera(folder, needs)
            self._content = content = FolderContent(folder, loose)
        except OSError as error:
            raise BadInputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        self.summary, self.sidecar, found = content.summary, content.sidecar, content.streams
        self._files, self._stamps_ns, table = content.files, content.stamps_ns, content.table
        if matching.usage:
            found = each_sensor_once(found, matching.usage.cameras)
        first_ns = min((ns for own in (table or {}).values() for ns in own.values()), default=0)
        self._choose([self._with_baseline(stream, first_ns) for stream in found], needs)
        as_unpacked = self.streams
        self.notes = self._apply_offsets(matching)
        # By stream, the name of its file in each frame that has one.
        self._paired = {name: self._pairs(as_unpacked, name) for name in self.streams}
        complete = self._find_frames(table)
        self.warnings = [*self._unpaired(complete), *content.skipped_notes()]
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
            name: self._content.capture(self.streams[name], own[frame])
            for name, own in self._paired.items()
            if frame in own
        }
        return AlignedFrame(frame, captures)

    def __getstate__(self) -> dict[str, object]:
        """Pickles the list of frames without the caches, so that a copy has the same frames
        whatever is added to the folder or deleted from it."""
        return vars(self) | {"buffers": {}, "checked": {}}

    def capture(self, stream: str, number: int) -> Capture:
        return self._content.capture(self.streams[stream], self.timelines[stream].names[number])

    def captures(self, stream: str) -> Sequence[Capture]:
        own = self._paired[stream]
        return [
            self._content.capture(self.streams[stream], own[frame])
            for frame in self._names
            if frame in own
        ]

    def not_selected(self) -> dict[str, int]:
        return {
            str(s): len(self._files[s.name])
            for s in self._content.streams
            if s.name not in self.streams
        }

    @property
    def unread(self) -> str:
        places = sorted(
            {str(p.parent) for p in self._content.skipped if p.suffix.lower() == ".ply"}
        )
        return "".join(f" {place} holds PLY files. {PLY_ADVICE}." for place in places)

    @property
    def _sensors(self) -> Sequence[Stream]:
        return self._content.streams

    @property
    def static_transforms(self) -> Sequence[StaticTransform]:
        return self.summary.static_transforms if self.summary else []

    def _read_poses(self) -> Sequence[PoseTrack]:
        if not self.summary and (path := self.path / POSES_FILE).is_file():
            lidars = [stream.name for stream in self._content.streams if stream.kind is Kind.CLOUD]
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
                stored.is_remapped_tf,
            )
            for stored in (self.summary.poses if self.summary else [])
        ]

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
        """Applies the time offsets from the user and from extrinsics files, in place of the offsets
        that the folder was unpacked with. Returns notes on the files' offsets."""
        given = {
            find_stream(self._content.streams, n).name: ns for n, ns in matching.offsets_ns.items()
        }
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
            matching.time_offsets, self._content.streams, stamped, given, ahead_ns
        )
        self.streams = {
            name: replace(stream, offset_ns=(given | of_files).get(name, stream.offset_ns))
            for name, stream in self.streams.items()
        }
        self.chosen = {role: self.streams[stream.name] for role, stream in self.chosen.items()}
        return notes

    def _pairs(self, as_unpacked: Mapping[str, Stream], name: str) -> dict[str, str]:
        """Returns the name of one sensor's file for each file of the reference sensor. Files of the
        same name are paired, unless hand-written timestamps or a changed time offset make another
        file the nearest in time."""
        by_name, both = {own: own for own in self._files[name]}, (self.reference, name)
        if name == self.reference or not self._stamps_ns.keys() >= set(both):
            return by_name
        shifts_ns = [self.streams[n].offset_ns - as_unpacked[n].offset_ns for n in both]
        shift_ns = abs(shifts_ns[1] - shifts_ns[0])
        if not shift_ns and not self._content.typed >= set(both):
            return by_name
        reference_ns, own_ns = (
            {
                own: stamp_ns + self.streams[n].offset_ns
                for own, stamp_ns in self._stamps_ns[n].items()
                if own in self._files[n]
            }
            for n in both
        )
        pairs = paired_by_time(reference_ns, own_ns) if name in self._content.typed else by_name
        if not shift_ns:
            return pairs
        # The nearest message may never have been unpacked, so a frame takes the nearest that was.
        nearest = nearest_in_time(reference_ns, own_ns, shift_ns + DEFAULT_THRESHOLD_NS)
        return {frame: nearest.get(frame, own) for frame, own in pairs.items()}

    def _unpaired(self, frames: Sequence[str]) -> Iterator[Note]:
        """Yields a warning for each sensor with files that pair with no other sensor's, as a
        misspelt name would cause."""
        for name, stream in self.streams.items():
            paired = set(map(self._paired[name].get, frames))
            unpaired = [file for own, file in self._files[name].items() if own not in paired]
            if unpaired and stream.kind is not Kind.SAMPLE:
                is_timed = {name, self.reference} <= self._content.typed or stream.offset_ns
                shared = "name, or else by the nearest stamp" if is_timed else "name"
                yield Note(
                    "unpaired-files",
                    f"{name}: left out {counted(len(unpaired), 'file')} that could not be paired "
                    f"with the other sensors' files, starting with {unpaired[0].name}; the "
                    f"sensors' files are paired by {shared}.",
                )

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
                f"{self.path} has no frame ({counts or 'it has no'} files); give the files of one "
                "instant the same name in every sensor's folder, as in image/front/000000.png and "
                f"pointcloud/top/000000.pcd.{self.unread}"
            )
        if self.reference in self._content.typed:
            return [name for name in self._stamps_ns[self.reference] if name in names]
        return sorted(names, key=in_name_order)


def _refuse_bag_options(folder: Path, matching: Matching) -> None:
    usual = vars(Matching())
    given = [name for name, value in vars(matching).items() if value != usual[name]]
    if refused := [name for name in given if name not in _OPTIONS]:
        raise BadInputError(
            f"{folder} is already synchronised; leave out the options that apply only to a bag, "
            "or run the command on the original bag.",
            *map(Option, refused),
        )


def _loose_camera(folder: Path, needs: Needs) -> tuple[str, dict[str, Path]]:
    """Treats a plain folder of images as one camera, and returns the camera's name and files.
    Raises BadInputError if it has no images, or if the command `needs` anything other than one
    colour camera."""
    files = loose_images(folder)
    if files and needs.keys() == {Role.COLOUR}:
        return needs[Role.COLOUR] or folder.resolve().name, files
    refuse_other_input(folder, "an unpacked folder")
    if not files:
        raise BadInputError(
            f"{folder} has no image or pointcloud folder; make one with `carla-sync unpack`."
        )
    raise BadInputError(
        f"{folder} holds loose images; put them in {folder / 'image'}, and clouds of the same "
        f"names in {folder / 'pointcloud'}."
    )
