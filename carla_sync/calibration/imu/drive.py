"""Reads a drive: the IMU's log, and the LiDAR's trajectory where it turns most."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from carla_sync.bags.bag import Bag
from carla_sync.calibration.imu.preintegration import ImuLog
from carla_sync.calibration.lidar_odometry import LidarTrajectory, estimate_trajectory, thinned_scan
from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.catalogue import Catalogue, Role, Stream, one_stream
from carla_sync.dataset.folder_frames import is_unpacked_folder
from carla_sync.dataset.frames import AlignedFrames, Capture, Needs
from carla_sync.dataset.selection import Matching
from carla_sync.dataset.source import open_frames
from carla_sync.dataset.sweeps import Deskewing, load_sweep
from carla_sync.dataset.transform_buffer import TransformBuffer
from carla_sync.errors import BadInputError, Note, Option
from carla_sync.geometry.transforms import Array
from carla_sync.messages import motion
from carla_sync.messages.cdr import DecodeError
from carla_sync.process import Progress

# Over a longer stretch, the drift of scan matching would tilt gravity.
_STRETCH_S, _LEAST_STRETCH_S, _MOST_STRETCHES = 10.0, 3.0, 6
_LEAST_SWEEPS = 10
_LONGEST_GAP_NS = 350_000_000
_READINGS = (*(f"gyro_{axis}_rad_s" for axis in "xyz"), *motion.ACCELERATION)


class Drive(NamedTuple):
    lidar: Stream
    imu: Stream
    sweeps: list[Capture]
    log: ImuLog
    # Already added to the log's stamps.
    rough_offset_ns: int
    # With no poses, as recorded ones often come from the very IMU that is in question.
    tree: TransformBuffer
    warnings: list[Note]


@contextmanager
def open_drive(
    path: Path, needs: Needs, matching: Matching, offset_ns: int | None
) -> Iterator[Drive]:
    """`offset_ns` is roughly what to add to the IMU's stamps. It also serves a folder."""
    if is_unpacked_folder(path):
        with open_frames(path, matching, needs) as frames:
            captures = [frame.captures[frames.chosen[Role.IMU].name] for frame in frames]
            readings = [(c.stamp_ns or 0, c.load()[list(_READINGS)].item()) for c in captures]
            sentence = (
                "A folder keeps one IMU reading for each frame; its bag gives a better result."
            )
            yield _drive(frames, readings, offset_ns, [Note("imu-from-folder", sentence)])
        return
    with Bag(path) as bag:
        imu = one_stream(Catalogue(bag).streams.values(), Role.IMU, needs[Role.IMU])
        # A sweep needs no reading near it, and a clock whose offset is given needs no check.
        offsets_ns = {**matching.offsets_ns, **({} if offset_ns is None else {imu.topic: 0})}
        matching = replace(
            matching, optional=[*matching.optional, imu.topic], offsets_ns=offsets_ns
        )
        in_bag, readings = BagFrames(bag, matching, needs), []
        stamps_ns = in_bag.timelines[imu.name].stamps_ns
        for stamp_ns, payload in zip(stamps_ns, bag.messages(imu.topic), strict=True):
            with suppress(DecodeError):
                values = cast("dict[str, float]", in_bag.decode(imu.name, payload))
                readings.append((stamp_ns, [values[name] for name in _READINGS]))
        yield _drive(in_bag, readings, offset_ns, [n for n in in_bag.notes if n.code == "imu-unit"])


def _drive(
    frames: AlignedFrames,
    readings: list[tuple[int, list[float]]],
    offset_ns: int | None,
    warnings: list[Note],
) -> Drive:
    lidar, imu = frames.chosen[Role.LIDAR], frames.chosen[Role.IMU]
    offset_ns = imu.offset_ns - lidar.offset_ns if offset_ns is None else offset_ns
    stamps_ns = np.array([stamp_ns for stamp_ns, _ in readings], np.int64)
    values = np.reshape([row for _, row in readings], (-1, 6))
    valid = np.isfinite(values).all(axis=1)
    times_ns, firsts = np.unique(stamps_ns[valid], return_index=True)
    if len(times_ns) < _LEAST_SWEEPS:
        raise BadInputError(
            f"{imu} has only {len(times_ns)} readings with distinct stamps; record a longer "
            "drive, and check its stamps with `carla-sync inspect`."
        )
    log = ImuLog(times_ns + offset_ns, *np.hsplit(values[valid][firsts], 2))
    sweeps = [frame.captures[lidar.name] for frame in frames if lidar.name in frame.captures]
    tree = TransformBuffer(frames.static_transforms, [], lidar.frame_id)
    return Drive(lidar, imu, sweeps, log, offset_ns, tree, frames.warnings + warnings)


def lidar_trajectories(
    drive: Drive, deskewing: Deskewing, on_progress: Progress
) -> list[LidarTrajectory]:
    stretches, trajectories = _stretches(drive), []
    for done, stretch in enumerate(stretches):
        sweeps = (load_sweep(drive.sweeps[i], drive.tree, deskewing) for i in stretch)
        times_ns = (drive.sweeps[i].stamp_ns or 0 for i in stretch)
        thinned = (
            thinned_scan(t, s.xyz, s.offsets_s) for t, s in zip(times_ns, sweeps, strict=True)
        )
        scans = list({scan.time_ns: scan for scan in thinned if scan}.values())
        if len(scans) >= max(_LEAST_SWEEPS, 0.8 * len(stretch)):
            trajectories.append(estimate_trajectory(sorted(scans, key=lambda scan: scan.time_ns)))
        on_progress((done + 1) / len(stretches))
    if not trajectories:
        raise BadInputError(
            f"The clouds of {drive.lidar} have too few points beyond 2 m to follow its "
            "motion; record full sweeps among buildings or trees."
        )
    return trajectories


def _stretches(drive: Drive) -> list[Array]:
    """Runs of sweeps with no gap in either sensor. Of a long drive, those that turn most."""
    stamps_ns = np.array([capture.stamp_ns or 0 for capture in drive.sweeps])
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
            f"{drive.lidar} and {drive.imu} share no {_LEAST_STRETCH_S:g} s without a "
            "gap; record a longer drive, or give an offset if `carla-sync inspect` finds them on "
            "different clocks.",
            Option("offsets_ns"),
        )

    def liveliness(stretch: Array) -> float:
        rates = drive.log.between(*stamps_ns[stretch[[0, -1]]]).gyro_rad_s
        return float(rates.std(axis=0).sum())

    chosen = sorted(found, key=liveliness, reverse=True)[:_MOST_STRETCHES]
    return sorted(chosen, key=lambda stretch: stretch[0])
