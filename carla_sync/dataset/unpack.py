"""Writes a bag's aligned frames into a folder.

One thread reads the bag in order, and the rest decode, compress and write. Only a few frames
are in memory at a time.
"""

import csv
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from carla_sync.dataset import road_map
from carla_sync.dataset.cameras.projection import why_no_poses
from carla_sync.dataset.catalogue import Role
from carla_sync.dataset.checks.checklist import run_checks
from carla_sync.dataset.checks.sensor import Sensor, Use
from carla_sync.dataset.formats.file_formats import Encoded, encode_points, image_file
from carla_sync.dataset.ground_truth import GroundTruth
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing, SweepTally
from carla_sync.dataset.sources import ground_truth
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.folder_summary import (
    FILE_NAME,
    FolderSummary,
    StoredPoses,
    StreamSummary,
)
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.files.output import write_new
from carla_sync.files.text import csv_cell
from carla_sync.geometry.transforms import Array
from carla_sync.messages.cdr import DecodeError, Payload
from carla_sync.messages.clouds import Cloud
from carla_sync.messages.images import DecodedImage
from carla_sync.messages.kinds import Kind
from carla_sync.recording import sync_table
from carla_sync.recording.sidecar import write_sidecar
from carla_sync.runtime import WORKERS, Progress
from carla_sync.sync.statistics import Gaps

COLUMNS = (*sync_table.COLUMNS, "reference_file", "file")
_PENDING_BYTES = 48 << 20
# A sweep reaches this far from its stamp, and de-skewing needs the poses there.
_SWEEP_NS = 100_000_000
_BAD_GROUND_TRUTH = "undecodable-truth"

# This maps each stream to the file that was written, or to a sample's values.
Written = dict[str, str | dict[str, float]]
# This maps each stream whose message did not decode to the reason.
Problems = dict[str, Note]


@dataclass(frozen=True)
class FileFormats:
    """Says whether `unpack` writes colour images as JPEG, and clouds as NumPy files."""

    jpeg: bool = False
    npy: bool = False


class _Deskewer:
    def __init__(self, frames: BagFrames, deskewing: Deskewing) -> None:
        self._frames = frames
        self._readers = {
            name: SweepReader(frames, stream, deskewing)
            for name, stream in frames.streams.items()
            if stream.role in (Role.LIDAR, Role.RADAR)
        }
        trees = [reader.tree for reader in self._readers.values()]
        if not any(tree.track for tree in trees):
            cause = next(map(why_no_poses, trees), "there is no point cloud")
            raise BadInputError(
                f"Nothing can be de-skewed, as {cause}; unpack without de-skewing.",
                Option("deskew"),
            )
        self._tallies: dict[str, SweepTally] = defaultdict(SweepTally)
        self._lock = threading.Lock()

    def apply(self, index: int, stream: str, points: Array) -> Array:
        """De-skews one frame's cloud, and keeps its points in order. It is thread-safe."""
        if stream not in self._readers:
            return points
        capture = replace(self._frames[index].captures[stream], load=lambda: points)
        sweep = self._readers[stream].load(capture)
        with self._lock:
            self._tallies[stream].add(sweep)
        return sweep.as_cloud().reshape(points.shape) if sweep.is_deskewed else points

    def notes(self) -> list[Note]:
        tested = [note for reader in self._readers.values() for note in reader.notes]
        return tested + [
            n for name, tally in self._tallies.items() for n in tally.timing_notes(name)
        ]


def unpack(
    frames: BagFrames,
    folder: Path,
    formats: FileFormats,
    deskewing: Deskewing,
    on_progress: Progress = lambda _: None,
) -> FolderSummary:
    """Writes the frames into an empty folder, and adds what it finds to the notes and warnings of
    `frames`."""
    deskewer = _Deskewer(frames, deskewing) if deskewing.enabled else None
    for stream in frames.streams.values():
        # Intrinsics that other jobs refuse are only noted, since the folder is where to fix them.
        found = run_checks(Sensor.of(frames, stream), Use.INTRINSICS)
        frames.notes += [finding.note for finding in found]
    _prepare(frames, folder)
    with ExitStack() as held:
        tables = _Tables(frames, folder, held)
        for index, outcome in enumerate(_write_frames(frames, folder, formats, deskewer)):
            tables.add(index, *outcome)
            on_progress((index + 1) / len(frames))
    if not tables.count:
        causes = " ".join(note.sentence for note in tables.problems.values())
        options = (option for note in tables.problems.values() for option in note.options)
        raise CarlaSyncError(f"No frame was written. {causes}", *options)
    frames.notes += deskewer.notes() if deskewer else []
    frames.warnings += tables.problems.values()
    summary = _summarise(frames, tables)
    write_new(folder / FILE_NAME, summary.json_text().encode())
    return summary


def _prepare(frames: BagFrames, folder: Path) -> None:
    for name, stream in frames.streams.items():
        place = folder / stream.kind.value / ("" if stream.kind is Kind.SAMPLE else name)
        place.mkdir(parents=True, exist_ok=True)
    for path, text in frames.calibration_files().items():
        write_new(folder / path, text.encode())
    if frames.sidecar:  # exports need its class table, its map and the vehicle's size
        write_sidecar(folder, frames.sidecar)
    try:
        if opendrive := road_map.opendrive_of(frames):
            write_new(folder / road_map.FILE_NAME, opendrive.encode())
    except BadInputError as error:
        frames.warnings.append(Note("no-map", f"The map is left out. {error.sentence}"))


def _write_frames(
    frames: BagFrames, folder: Path, formats: FileFormats, deskewer: _Deskewer | None
) -> Iterator[tuple[Written, Problems]]:
    pending: deque[tuple[Future[tuple[Written, Problems]], int]] = deque()
    truth = GroundTruth(frames)
    with ThreadPoolExecutor(WORKERS) as workers:
        for index in range(len(frames)):
            payloads = {
                name: frames.read(name, number) for name, number in frames.messages(index).items()
            }
            _write_ground_truth(truth, frames, index, folder)
            job = workers.submit(_write_frame, frames, payloads, folder, index, formats, deskewer)
            sizes = (len(p.data) for p in payloads.values() if isinstance(p, Payload))
            pending.append((job, sum(sizes)))
            while len(pending) > 2 * WORKERS or (
                len(pending) > 2 and sum(size for _, size in pending) > _PENDING_BYTES
            ):
                yield pending.popleft()[0].result()
        yield from (job.result() for job, _ in pending)


def _write_ground_truth(truth: GroundTruth, frames: BagFrames, index: int, folder: Path) -> None:
    frame = frames[index]
    try:
        if content := truth.frame_json(frame):
            write_new(folder / ground_truth.FOLDER / f"{frame.name}.json", content)
    except BadInputError as error:
        if all(note.code != _BAD_GROUND_TRUTH for note in frames.warnings):
            frames.warnings.append(Note(_BAD_GROUND_TRUTH, error.sentence))


def _write_frame(
    frames: BagFrames,
    payloads: dict[str, Payload | DecodeError],
    folder: Path,
    index: int,
    formats: FileFormats,
    deskewer: _Deskewer | None,
) -> tuple[Written, Problems]:
    """Decodes and writes one frame. If a required message does not decode, nothing is written."""
    written: Written = {}
    files: dict[str, Encoded] = {}
    problems = {}
    for name, payload in payloads.items():
        try:
            decoded = frames.decode(name, payload)
        except DecodeError as error:
            sentence = f"{frames.streams[name]} does not decode in frame {index}: {error}."
            problems[name] = Note("undecodable", sentence, error.options)
            continue
        if isinstance(decoded, DecodedImage):
            # JPEG would invent classes, ids or depths along every outline.
            as_jpeg = formats.jpeg and frames.streams[name].role is Role.COLOUR
            files[name] = image_file(decoded, as_jpeg=as_jpeg)
        elif isinstance(decoded, Cloud):
            points = deskewer.apply(index, name, decoded.points) if deskewer else decoded.points
            files[name] = encode_points(points, as_npy=formats.npy)
        else:
            written[name] = decoded
    if any(not frames.streams[name].optional for name in problems):
        return {}, problems
    for name, (suffix, pieces) in files.items():
        written[name] = relative = f"{frames.streams[name].kind.value}/{name}/{index:06d}{suffix}"
        with (folder / relative).open("xb") as file:
            file.writelines(pieces)
    return written, problems


class _Tables:
    """Writes the CSV files of an unpacked folder, and counts what goes into them."""

    def __init__(self, frames: BagFrames, folder: Path, held: ExitStack) -> None:
        self._frames, self._folder, self._held = frames, folder, held
        self._writers: dict[str, Callable[[Sequence[object]], object]] = {}
        self.count = 0
        self.gaps_ns: dict[str, list[int]] = {name: [] for name in frames.streams}
        # This keeps the first problem of each stream.
        self.problems: Problems = {}
        # The times at which the folder's readers will ask for a pose.
        self.times_ns: set[int] = set()

    def add(self, index: int, written: Written, problems: Problems) -> None:
        frames, messages = self._frames, self._frames.messages(index)
        frames.account(index, written, problems)
        for name, problem in problems.items():
            self.problems.setdefault(name, problem)
        if not written:
            return
        self.count += 1
        for name in written:
            line = frames.timelines[name]
            stream, stamp_ns = line.stream, line.stamps_ns[messages[name]]
            reach_ns = (-_SWEEP_NS, 0, _SWEEP_NS) if stream.kind is Kind.CLOUD else (0,)
            self.times_ns |= {stamp_ns, *(stamp_ns + stream.offset_ns + ns for ns in reach_ns)}
        reference, at = frames.timelines[frames.reference], messages[frames.reference]
        others = [name for name in messages if name in written and name != frames.reference]
        # With nothing matched to it, the reference is its own row, so that the frame is listed.
        for name in others or [frames.reference]:
            line, file = frames.timelines[name], written[name]
            stamp_ns = line.stamps_ns[messages[name]]
            gap_ns = abs(int(line.keys_ns[messages[name]] - reference.keys_ns[at]))
            if others:
                self.gaps_ns[name].append(gap_ns)
            if isinstance(file, dict):
                values, file = file, f"{Kind.SAMPLE.value}/{name}.csv"
                self._row(file, ("frame", "stamp_ns", *values), (index, stamp_ns, *values.values()))
            pair = index, reference.stamps_ns[at], csv_cell(line.stream.topic), stamp_ns
            files = written[frames.reference], file
            self._row(sync_table.FILE_NAME, COLUMNS, (*pair, f"{gap_ns / 1e6:.6f}", *files))

    def _row(self, name: str, columns: Sequence[str], values: Sequence[object]) -> None:
        if name not in self._writers:
            file = (self._folder / name).open("x", encoding="utf-8", newline="")
            writer = csv.writer(self._held.enter_context(file), lineterminator="\n")
            writer.writerow(columns)
            self._writers[name] = writer.writerow
        self._writers[name](values)


def _summarise(frames: BagFrames, tables: _Tables) -> FolderSummary:
    streams = {
        name: StreamSummary(
            **dict(line.ledger.account()),
            **vars(line.stream),
            time_source="receive" if line.choice.on_receive_time else "header",
            other_frame_ids=frames.other_frame_ids(name),
            sweep_shift_ns=line.sweep_shift_ns,
            gaps=Gaps.of(tables.gaps_ns[name]),
        )
        for name, line in frames.timelines.items()
    }
    poses = (track.around(np.array(sorted(tables.times_ns))) for track in frames.poses)
    sidecar = frames.sidecar
    return FolderSummary(
        bag=frames.bag.path.resolve().name,
        reference=frames.reference,
        threshold_ms=frames.threshold_ns / 1e6,
        frames=tables.count,
        streams=streams,
        not_selected=frames.not_selected(),
        warnings=[note.sentence for note in frames.warnings],
        notes=[note.sentence for note in frames.notes],
        labels=(sidecar and sidecar.labels) or None,
        static_transforms=list(frames.static_transforms),
        poses=[
            StoredPoses(
                **vars(p) | {"stamps_ns": p.stamps_ns.tolist(), "xyz_xyzw": p.xyz_xyzw.tolist()}
            )
            for p in poses
        ],
    )
