"""Reads a drive: the IMU's log, and the LiDAR's trajectory where it turns most."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from carla_sync.bags.bag import Bag
from carla_sync.calibration.imu.preintegration import ImuLog
from carla_sync.dataset.catalogue import Catalogue, Role, Stream, one_stream
from carla_sync.dataset.lidars.odometry import (
    TOO_LITTLE_STRUCTURE,
    LidarTrajectory,
    estimate_trajectories,
)
from carla_sync.dataset.lidars.sweeps import Deskewing, load_sweep, time_ns_of
from carla_sync.dataset.matching import cancelling_offset_ns
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.bag_frames import BagFrames
from carla_sync.dataset.sources.folder_frames import is_unpacked_folder
from carla_sync.dataset.sources.frames import AlignedFrames, Capture, Needs
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.files.text import counted
from carla_sync.geometry.transforms import Array
from carla_sync.messages import motion
from carla_sync.runtime import Progress
from carla_sync.sync import clocks

# Over a longer stretch, the drift of scan matching would tilt gravity.
_STRETCH_S, _LEAST_STRETCH_S, _MOST_STRETCHES = 10.0, 3.0, 6
_LEAST_SWEEPS = 10
_LONGEST_GAP_NS = 350_000_000
_READINGS = [*(f"gyro_{axis}_rad_s" for axis in "xyz"), *motion.ACCELERATION]
_FROM_A_FOLDER = Note(
    "imu-from-folder",
    "An unpacked folder keeps only one IMU reading for each frame; calibrate from the original bag "
    "for a better result.",
)


class Drive(NamedTuple):
    """Holds what an IMU's calibration needs from a source: the sweeps, the readings and tf."""

    lidar: Stream
    imu: Stream
    sweeps: list[Capture]
    log: ImuLog
    # From the IMU's clock to the LiDAR's. The log has it already, and the fit's comes on top.
    rough_offset_ns: int
    # By topic, what receive times would add to the IMU's stamps, if they show another clock and
    # no offset was given. A late driver shows the same, so only the motion can decide.
    suggested_offsets_ns: dict[str, int]
    # This has only static transforms, as recorded poses often come from this very IMU.
    tree: TransformBuffer
    warnings: list[Note]


@contextmanager
def open_drive(
    path: Path, needs: Needs, matching: Matching, offset_ns: int | None
) -> Iterator[Drive]:
    """Opens a bag or folder as a Drive. `offset_ns` is roughly what to add to the IMU's stamps, in
    a folder as well as in a bag."""
    if offset_ns is not None:
        matching = replace(matching, time_offsets=())
    with _open(path, needs, matching) as frames:
        lidar, imu = frames.chosen[Role.LIDAR], frames.chosen[Role.IMU]
        warnings = frames.warnings + [note for note in frames.notes if note.code == "imu-unit"]
        suggested_ns = {}
        if isinstance(frames, BagFrames):
            if offset_ns is None and not (matching.offsets_ns or matching.time_offsets):
                suggested_ns = _offsets_by_receive_time(frames, imu, lidar)
            readings = (
                frames.capture(imu.name, n) for n in range(len(frames.bag.topics[imu.topic]))
            )
        else:
            readings = (frame.captures[imu.name] for frame in frames)
            warnings.append(_FROM_A_FOLDER)
        offset_ns = imu.offset_ns - lidar.offset_ns if offset_ns is None else offset_ns
        sweeps = [frame.captures[lidar.name] for frame in frames if lidar.name in frame.captures]
        tree = TransformBuffer(frames.static_transforms, [], lidar.frame_id)
        log = _log(imu, readings, offset_ns + lidar.offset_ns)
        yield Drive(lidar, imu, sweeps, log, offset_ns, suggested_ns, tree, warnings)


@contextmanager
def _open(path: Path, needs: Needs, matching: Matching) -> Iterator[AlignedFrames]:
    if is_unpacked_folder(path):
        yield open_frames(path, matching, needs)
        return
    with Bag(path) as bag:
        catalogue = Catalogue(bag)
        topic = one_stream(catalogue.streams.values(), Role.IMU, needs[Role.IMU]).topic
        # A sweep needs no reading near it, and the fit judges the IMU's clock.
        trusted = {} if matching.time_offsets else {topic: 0}
        optional, offsets_ns = [*matching.optional, topic], {**trusted, **matching.offsets_ns}
        matching = replace(matching, optional=optional, offsets_ns=offsets_ns)
        yield BagFrames(catalogue, matching, needs)


def _offsets_by_receive_time(frames: BagFrames, imu: Stream, lidar: Stream) -> dict[str, int]:
    timelines = (frames.timelines[stream.name] for stream in (imu, lidar))
    ahead_ns = clocks.offset_ns(*(line.timing(line.stamped) for line in timelines))
    is_apart = abs(ahead_ns) > clocks.SAME_CLOCK_NS
    return {imu.topic: cancelling_offset_ns(ahead_ns)} if is_apart else {}


def _log(imu: Stream, readings: Iterable[Capture], offset_ns: int) -> ImuLog:
    rows: dict[int, Array] = {}
    for capture in readings:
        with suppress(BadInputError):
            if np.isfinite(row := np.array(capture.load()[_READINGS].item())).all():
                rows.setdefault((capture.stamp_ns or 0) + offset_ns, row)
    if len(rows) < _LEAST_SWEEPS:
        raise BadInputError(
            f"{imu} has only {counted(len(rows), 'reading')} with distinct stamps; record a longer "
            "drive, and check its stamps with `carla-sync inspect`."
        )
    times_ns = sorted(rows)
    return ImuLog(np.array(times_ns), *np.hsplit(np.array([rows[t] for t in times_ns]), 2))


def lidar_trajectories(
    drive: Drive, deskewing: Deskewing, known: Sequence[LidarTrajectory], on_progress: Progress
) -> list[LidarTrajectory]:
    """Returns the LiDAR's trajectory over each usable stretch of the drive. It runs LiDAR odometry
    only where no trajectory in `known` covers the stretch."""
    stretches, trajectories = _stretches(drive), []
    for done, stretch in enumerate(stretches):
        sweeps = (load_sweep(drive.sweeps[i], drive.tree, deskewing) for i in stretch)
        least = max(_LEAST_SWEEPS, 0.8 * len(stretch))
        ends_ns = [time_ns_of(drive.sweeps[i]) or 0 for i in stretch[[0, -1]]]
        cuts = ((one, slice(*np.searchsorted(one.times_ns, ends_ns))) for one in known)
        covering = [
            LidarTrajectory(one.times_ns[cut], one.world_from_lidar[cut])
            for one, cut in cuts
            if cut.stop - cut.start >= least
        ]
        trajectories += covering or estimate_trajectories(sweeps, least)
        on_progress((done + 1) / len(stretches))
    if not trajectories:
        raise BadInputError(
            f"{drive.lidar} {TOO_LITTLE_STRUCTURE}, or has too few points beyond 2 m; record full "
            "sweeps among buildings or trees."
        )
    return trajectories


def _stretches(drive: Drive) -> list[Array]:
    """Splits the drive into stretches in which neither the LiDAR nor the IMU has a gap, and returns
    the sweep indices of each. For a long drive, it keeps the stretches in which the angular
    velocity varies most."""
    stamps_ns = np.array([time_ns_of(capture) or 0 for capture in drive.sweeps])
    imu_ns = drive.log.times_ns
    after = np.searchsorted(imu_ns, stamps_ns).clip(1, len(imu_ns) - 1)
    covered = np.maximum(abs(imu_ns[after] - stamps_ns), abs(stamps_ns - imu_ns[after - 1]))
    usable = np.flatnonzero(covered < _LONGEST_GAP_NS / 2)
    steps_ns = np.diff(stamps_ns[usable])
    found: list[Array] = []
    for run in np.split(usable, np.flatnonzero((steps_ns < 0) | (steps_ns > _LONGEST_GAP_NS)) + 1):
        if (
            len(run) >= _LEAST_SWEEPS
            and (span_s := np.ptp(stamps_ns[run]) / 1e9) >= _LEAST_STRETCH_S
        ):
            found += np.array_split(run, max(round(span_s / _STRETCH_S), 1))
    if not found:
        raise BadInputError(
            f"{drive.lidar} and {drive.imu} never both have data for {_LEAST_STRETCH_S:g} s "
            "without a gap; use a longer drive or a longer part of it, or give a time offset if "
            "`carla-sync inspect` finds them on different clocks.",
            Option("offsets_ns", drive.suggested_offsets_ns or None),
        )

    def turn_rate_spread(stretch: Array) -> float:
        rates = drive.log.between(*stamps_ns[stretch[[0, -1]]]).gyro_rad_s
        return float(rates.std(axis=0).sum())

    chosen = sorted(found, key=turn_rate_spread, reverse=True)[:_MOST_STRETCHES]
    return sorted(chosen, key=lambda stretch: stretch[0])
