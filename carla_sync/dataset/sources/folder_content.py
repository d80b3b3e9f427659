"""Lists what a folder holds: its sensors, and their files, stamps and intrinsics."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

from carla_sync.dataset.catalogue import (
    Role,
    Stream,
    cloud_role,
    image_role,
    role_by_kind,
    stream_of_type,
)
from carla_sync.dataset.formats.file_formats import (
    CLOUD_SUFFIXES,
    IMAGE_SUFFIXES,
    files_in,
    load_image,
    load_points,
)
from carla_sync.dataset.sources import folder_summary
from carla_sync.dataset.sources.folder_calibration import FolderCalibration
from carla_sync.dataset.sources.folder_times import (
    STAMPS_FILE,
    read_stamps,
)
from carla_sync.dataset.sources.frames import Capture
from carla_sync.errors import BadInputError, Note
from carla_sync.geometry.transforms import Array
from carla_sync.messages.kinds import Kind
from carla_sync.recording import sync_table
from carla_sync.recording.sidecar import find_sidecar

SUFFIXES = {Kind.CLOUD: CLOUD_SUFFIXES, Kind.IMAGE: IMAGE_SUFFIXES}
_STREAM_KEYS = {"topic", "type", "frame_id", "encoding", "offset_ns", "optional"}
_STREAM_KEYS |= {"looks_rectified", "baseline_in_frame_m", "origin", "made_from", "rewritten_ns"}


class FolderContent:
    """Lists a folder once, and reads its tables and calibration. Raises OSError."""

    def __init__(self, path: Path, loose: tuple[str, dict[str, Path]] | None = None) -> None:
        """Reads the folder. For a plain folder of images, `loose` is the camera's name and
        files."""
        self.path = path
        has_summary = not loose and (path / folder_summary.FILE_NAME).exists()
        self.summary = folder_summary.read_summary(path) if has_summary else None
        self.sidecar = find_sidecar(path) if has_summary else None
        # By stream, and then by the file's name.
        self.files: dict[str, dict[str, Path]] = dict([loose] if loose else [])
        self.stamps_ns: dict[str, dict[str, int]] = {}
        self._samples: dict[str, dict[str, Array]] = {}
        # The files that cannot be used.
        self.skipped: list[Path] = []
        found = [Stream(loose[0], Kind.IMAGE, role=Role.COLOUR)] if loose else self._find_streams()
        cameras = {s.name: self.files[s.name] for s in found if s.kind is Kind.IMAGE}
        self._calibration = FolderCalibration(path, cameras, is_by_hand=not self.summary)
        self.streams = [self._calibration.first(s) if s.name in cameras else s for s in found]
        self.skipped += self._calibration.skipped
        has_table = has_summary and (path / sync_table.FILE_NAME).exists()
        self.table = folder_summary.read_table(path / sync_table.FILE_NAME) if has_table else None
        # The streams whose stamps come from a timestamps.txt.
        self.typed = self.stamps_ns.keys() - (self.table or {}).keys()
        self.stamps_ns |= self.table or {}

    def capture(self, stream: Stream, name: str) -> Capture:
        file = self.files[stream.name][name]
        stamp_ns = self.stamps_ns.get(stream.name, {}).get(name)
        entry = self.summary.streams.get(stream.name) if self.summary else None
        if entry and name in entry.other_frame_ids:
            stream = replace(stream, frame_id=entry.other_frame_ids[name])
        stream = self._calibration.at(stream, file)
        return Capture(stream, stamp_ns, file, self._loader(stream, name, file))

    def skipped_notes(self) -> Iterator[Note]:
        for place, group in groupby(sorted(self.skipped), lambda path: path.parent):
            names = [path.name for path in group]
            more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
            yield Note(
                "skipped-files",
                f"In {place}, {', '.join(names[:3])}{more} cannot be used: each file needs a "
                "supported format and a unique name, and an intrinsics file must be named after "
                "its camera.",
            )

    def _loader(self, stream: Stream, frame: str, file: Path) -> Callable[[], Array]:
        if stream.kind is Kind.SAMPLE:
            return self._samples[stream.name][frame].copy
        if stream.kind is Kind.IMAGE:
            return partial(load_image, file, stream.encoding)
        return partial(load_points, file)

    def _find_streams(self) -> list[Stream]:
        known = self.summary.streams if self.summary else {}
        streams = {}
        for kind, suffixes in SUFFIXES.items():
            top = self.path / kind.value
            # Files may also lie in the top folder itself, which then names the stream.
            for place in (top, *sorted(top.glob("[!.]*/"))):
                files, others = files_in(place, suffixes)
                self.skipped += [path for path in others if not path.match("timestamps*.txt")]
                if files:
                    name = f"{place.name}_{kind.value}" if place.name in streams else place.name
                    self.files[name] = files
                    streams[name] = self._stream(name, kind)
                    if (place / STAMPS_FILE).is_file():
                        self.stamps_ns[name] = read_stamps(place / STAMPS_FILE, files)
        for name, entry in known.items():
            path = self.path / Kind.SAMPLE.value / f"{name}.csv"
            if entry.kind is Kind.SAMPLE and path.exists():
                self._samples[name] = folder_summary.read_samples(path)
                self.files[name] = dict.fromkeys(self._samples[name], path)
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
        first = next(iter(self.files[stream.name].values()))
        with suppress(BadInputError):  # raised again when a frame needs the file
            if stream.kind is Kind.CLOUD:
                return cloud_role(str(stream), load_points(first))
            return image_role(str(stream), stream.encoding, load_image(first, stream.encoding))
        return role_by_kind(stream.kind)
