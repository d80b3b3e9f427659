"""Runs an export in any format: reads each bag, accounts for its data, and writes export.json."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from pydantic import field_serializer

from carla_sync import __version__
from carla_sync.bags.bag_files import list_parts
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.ground_truth import GroundTruth
from carla_sync.dataset.lidars.odometry import LidarTrajectory, follow_lidar, supply_poses
from carla_sync.dataset.lidars.sweeps import Deskewing, SweepTally, time_ns_of
from carla_sync.dataset.matching_options import Matching, Usage
from carla_sync.dataset.road_map import road_map_of
from carla_sync.dataset.scales import Scales
from carla_sync.dataset.sources.folder_frames import is_unpacked_folder
from carla_sync.dataset.sources.frames import AlignedFrames
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.dataset.split import Overlap, Side, Split
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.files.output import new_folder, write_new
from carla_sync.files.text import counted
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.maps.vector_map import VectorMap
from carla_sync.messages.kinds import Kind
from carla_sync.results import Account, SparseResult
from carla_sync.runtime import Progress
from carla_sync.sync.synchroniser import NO_MATCH

FILE_NAME = "export.json"
FORMAT_VERSION = 1
# These are the sensors that each format uses besides the reference.
USAGES = {
    "nuscenes": Usage((Role.COLOUR, Role.LIDAR, Role.RADAR)),
    "kitti": Usage((Role.COLOUR,)),
    "coco": Usage((Role.COLOUR,), extras=(Role.DEPTH, Role.LABELS, Role.INSTANCES)),
    "yolo": Usage((Role.COLOUR,)),
    "bev": Usage(),
}


class BagSummary(SparseResult):
    """Records in export.json what was exported from one bag, and what was left out."""

    bag: str
    samples: int = 0
    # This is set only when whole bags are held out for validation.
    split: Side | None = None
    # KITTI's: the cameras' streams, and the name of the bag's first sample.
    image_2: str | None = None
    image_3: str | None = None
    first_name: str | None = None
    # nuScenes': the scene's name, the map file that holds its town, each channel's topic, where
    # its positions count from, and what was added to its times.
    scene: str | None = None
    location: str | None = None
    channels: dict[str, str] | None = None
    origin_m: list[float] | None = None
    time_shift_ns: int | None = None
    topics: dict[str, Account] = {}
    # By topic, its number of messages.
    not_selected: dict[str, int] = {}
    boxes: Account = Account.of(0, {})
    notes: list[str] = []
    warnings: list[str] = []

    @field_serializer("boxes")
    def _boxes_are_not_messages(self, boxes: Account) -> dict[str, Any]:
        return boxes.model_dump(by_alias=True, exclude={"total"})


class ExportSummary(SparseResult):
    """Holds the content of export.json. Keys that belong to other formats are left out."""

    # `export` fills in these two, and also `overlap`, `bags` and `warnings`.
    format_version: int | None = None
    exporter_version: str | None = None
    format: str
    version: str | None = None
    records: dict[str, int] | None = None
    splits: dict[str, int] | None = None
    overlap: Overlap | None = None
    grid: dict[str, int | float] | None = None
    map_classes: list[str] | None = None
    bags: list[BagSummary] = []
    warnings: list[str] = []


class BagExport:
    """Tracks the export of one bag, and what became of each of its messages and boxes."""

    def __init__(
        self, frames: AlignedFrames, split: Split, side: Side, scales: Scales, on_progress: Progress
    ) -> None:
        self.frames, self.side, self.scales = frames, side, scales
        self._split, self._on_progress = split, on_progress
        self.truth = GroundTruth(frames)
        self.summary = BagSummary(bag=frames.path.resolve().name)
        if split.overlap:
            self.summary.split = side
        self.sweeps: dict[str, SweepTally] = defaultdict(SweepTally)
        self.boxes_kept = 0
        self.boxes_left_out: Counter[str] = Counter()
        self.notes: list[Note] = []
        # Only the first problem is kept for each stream and reason.
        self.problems: dict[tuple[str, str], Note] = {}
        self._wanted: set[str] = set()

    @property
    def middle_ns(self) -> int:
        frames = self.frames
        return time_ns_of(frames[len(frames) // 2].captures[frames.reference]) or 0

    def require_lidar(self) -> None:
        if (reference := self.frames.streams[self.frames.reference]).kind is not Kind.CLOUD:
            raise BadInputError(
                f"The reference topic {reference} is not a point cloud; use a bag with a LiDAR, "
                f"and make that the reference.{self.frames.unread}",
                Option("reference"),
            )

    def goes_with_reference(self, sensor: Stream) -> bool:
        """Says whether a sensor and the reference are both on the vehicle or both fixed in the
        world, and adds a note if not. Training code assumes that a sample's sensors form one rigid
        rig."""
        reference = self.frames.streams[self.frames.reference]
        if self.frames.is_fixed(sensor) == self.frames.is_fixed(reference):
            return True
        sentence = (
            f"{sensor.name} is left out, since it is not on the same platform as "
            f"{reference.name}: one is fixed in the world, and the other is on the vehicle. "
            "Choose another reference to export it."
        )
        self.notes.append(Note("other-platform", sentence, (Option("reference"),)))
        return False

    def supply_poses(self, deskewing: Deskewing, *, in_one_world: bool = False) -> bool:
        """Estimates poses by LiDAR odometry if the bag has none, and says whether it did.

        Each stretch between gaps has its own world frame, so `in_one_world` keeps only the longest.
        """
        frames, lidar = self.frames, self.frames.streams[self.frames.reference]

        def follow() -> list[LidarTrajectory]:
            found = follow_lidar(frames, lidar, deskewing, is_whole=True)
            return sorted(found, key=lambda own: len(own.times_ns))[-1:] if in_one_world else found

        return lidar.role is Role.LIDAR and supply_poses(frames, lidar, follow) is not None

    def road_map(self, tree: TransformBuffer) -> VectorMap | None:
        """Returns the bag's map. A map that cannot be used is left out, with a warning."""
        try:
            return road_map_of(self.frames, tree)
        except BadInputError as error:
            self.problems["", "no-map"] = Note("no-map", f"The map is left out. {error.sentence}")
            return None

    def frame_sides(self) -> list[Side | None]:
        """Returns "train" or "val" for each frame, or None in the gap between the two."""
        sides, notes = self._split.frame_sides(self.frames, self.side)
        self.problems |= {("", note.code): note for note in notes}
        if gap := sides.count(None):
            self.note(
                "split-gap",
                f"Left {counted(gap, 'frame')} out of training, for being too close in time or "
                "position to the validation frames.",
            )
        return sides

    def gaps_ns(self, stream: str) -> Array:
        """Returns, for each synchronised frame, the time between the reference's message and this
        stream's, or infinity if the frame lacks this stream."""
        own, reference = (
            self.frames.timelines[name].keys_ns[self.frames.matched[name]]
            for name in (stream, self.frames.reference)
        )
        return np.where(self.frames.matched[stream] == NO_MATCH, np.inf, abs(own - reference))

    def is_nearest(self, stream: str) -> Array:
        """Returns a mask with one synchronised frame for each message of this stream: the frame
        that is nearest to it in time. A slow sensor's message can be in several frames, but must be
        exported only once. LiDARs that share a topic are judged separately."""
        frames = self.frames
        numbers, nearest_first = frames.matched[stream], self.gaps_ns(stream).argsort(kind="stable")
        references = (frames.capture(frames.reference, n) for n in frames.matched[frames.reference])
        own = np.unique([capture.frame_id for capture in references], return_inverse=True)[1]
        keys = np.column_stack([numbers, own])[nearest_first]
        chosen = nearest_first[np.unique(keys, axis=0, return_index=True)[1]]
        return np.isin(np.arange(len(numbers)), chosen) & (numbers != NO_MATCH)

    def frame_indices(self) -> Iterator[int]:
        for index in range(len(self.frames)):
            self._on_progress(index / len(self.frames))
            yield index

    def note(self, code: str, sentence: str) -> None:
        self.notes.append(Note(code, sentence))

    def keep(self, messages: Mapping[str, int]) -> None:
        """Counts messages as exported. `messages` maps each stream to a message's index."""
        self._wanted.update(messages)
        for stream, number in messages.items():
            self.frames.timelines[stream].ledger.keep(number)

    def leave_out(
        self, messages: Mapping[str, int], reason: str, problem: str = "", *options: Option
    ) -> None:
        """Counts messages as left out for a reason, and keeps any `problem` as a warning."""
        self._wanted.update(messages)
        for stream, number in messages.items():
            self.frames.timelines[stream].ledger.leave_out(number, reason)
        if problem:
            self.problems.setdefault((next(iter(messages)), reason), Note(reason, problem, options))

    @contextmanager
    def leaving_out_failures(self, messages: Mapping[str, int], subject: str) -> Iterator[None]:
        """Catches NoPose or BadInputError from the `with` block, and counts these messages as left
        out, so that the export can carry on."""
        try:
            yield
        except NoPose as error:
            self.leave_out(messages, "no_pose", f"{subject} has no pose, as {error}.")
        except BadInputError as error:
            self.leave_out(messages, "unusable", error.sentence, *error.options)

    def finish(self, worded: Callable[[Note], str]) -> BagSummary:
        frames, summary = self.frames, self.summary
        summary.topics = frames.accounts()
        for topic in (str(frames.streams[name]) for name in frames.streams.keys() - self._wanted):
            unwanted = {"not_in_this_format": summary.topics[topic].total}
            summary.topics[topic] = Account.of(0, unwanted)
        summary.not_selected = frames.not_selected()
        for topic in (stream.topic for stream in frames.unused):
            unwanted = {"not_in_this_format": summary.not_selected.pop(topic)}
            summary.topics[topic] = Account.of(0, unwanted)
        summary.boxes = Account.of(self.boxes_kept, self.boxes_left_out)
        sweeps = (note for name, tally in self.sweeps.items() for note in tally.notes(name))
        summary.notes = [worded(note) for note in (*frames.set_aside, *self.notes, *sweeps)]
        summary.warnings = [worded(n) for n in (*frames.warnings, *self.problems.values())]
        return summary


class Exporter(Protocol):
    """Writes a dataset in one format, a bag at a time."""

    def add(self, bag: BagExport) -> int:
        """Writes one bag, and returns how many samples it gave."""

    def finish(self) -> ExportSummary:
        """Writes the files that cover all the bags, and returns the summary."""


def export(
    split: Split,
    folder: Path,
    matching: Matching,
    make_exporter: Callable[[Path], Exporter],
    on_progress: Progress = lambda _: None,
    worded: Callable[[Note], str] = str,
) -> ExportSummary:
    """Exports the split's bags to a new or empty folder. `worded` turns a note into text."""
    bags = [path for path, _ in split.bags]
    with new_folder(folder, Option("start_ns"), Option("end_ns")) as draft:
        _check_paths(bags)
        exporter, done = make_exporter(draft), list[BagSummary]()
        scales = Scales(lambda: _readable(bags[len(done) + 1 :], matching))

        def show(share: float) -> None:
            on_progress((len(done) + share) / len(bags))

        for path, side in split.bags:
            try:
                with open_frames(path, matching) as frames:
                    started = BagExport(frames, split, side, scales, show)
                    done.append(_add(exporter, started).finish(worded))
            except CarlaSyncError as error:
                is_clear = len(bags) == 1 or str(path) in error.sentence
                raise error if is_clear else error.about(path) from None
        summary = exporter.finish()
        summary.format_version, summary.exporter_version = FORMAT_VERSION, __version__
        summary.bags, summary.warnings = done, [worded(note) for note in split.warnings]
        if split.overlap:
            summary.overlap = split.overlap
        write_new(draft / FILE_NAME, summary.json_text().encode())
    return summary


def exported_cameras(
    bag: BagExport, projector: Projector, projection: ProjectionOptions
) -> list[str]:
    """Returns the cameras that the user named, or else the colour and grey cameras that are, like
    the reference sensor, on the vehicle or fixed in the world."""
    if projection.cameras:
        return list(projector.cameras)
    colour = [stream for stream in projector.cameras.values() if stream.role is Role.COLOUR]
    if found := [stream.name for stream in colour if bag.goes_with_reference(stream)]:
        return found
    if not colour:
        sentence = "There is no colour or grey camera; name an image topic."
        raise BadInputError(sentence, Option("cameras"))
    places = "on the vehicle", "fixed in the world"
    cameras_are, reference_is = places[::-1] if bag.frames.is_fixed(colour[0]) else places
    raise BadInputError(
        f"The reference, {bag.frames.reference}, is {reference_is}, but every colour or grey "
        f"camera is {cameras_are}; choose a reference that is {cameras_are} too.",
        Option("reference"),
    )


def _check_paths(bags: Sequence[Path]) -> None:
    seen = set()
    for path in bags:
        if not is_unpacked_folder(path):
            list_parts(path)
        if path.resolve() in seen:
            raise BadInputError(f"{path} is given twice; name each bag once.")
        seen.add(path.resolve())


def _readable(bags: Sequence[Path], matching: Matching) -> Iterator[AlignedFrames]:
    for path in bags:
        # What is wrong with one is reported in its turn.
        with suppress(CarlaSyncError), open_frames(path, matching) as frames:
            yield frames


def _add(exporter: Exporter, bag: BagExport) -> BagExport:
    reference = bag.frames.streams[bag.frames.reference]
    bag.summary.samples = exporter.add(bag)
    bag.sweeps[reference.name].require_points(str(reference))
    if not bag.summary.samples:
        problems = bag.problems.values()
        raise CarlaSyncError(
            " ".join(
                ["No frame of the bag could be exported.", *(note.sentence for note in problems)]
            ),
            *(option for note in problems for option in note.options),
        )
    return bag
