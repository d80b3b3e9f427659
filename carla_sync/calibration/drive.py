"""Reads a drive for `calibrate imu`: the IMU's log, and the sweeps where it turns most."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from carla_sync.bags.bag import Bag
from carla_sync.calibration.motions import ImuLog
from carla_sync.calibration.scan_odometry import ScanPath, follow, thinned_scan
from carla_sync.calibration.sources import one_sensor
from carla_sync.dataset.bag_frames import BagFrames
from carla_sync.dataset.folder_frames import FolderFrames, is_unpacked_folder
from carla_sync.dataset.frames import Capture, Stream
from carla_sync.dataset.selection import Matching, lidars
from carla_sync.dataset.sweeps import Deskewing, load_sweep
from carla_sync.dataset.transform_buffer import Link, TransformBuffer
from carla_sync.errors import BadInputError
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, motion
from carla_sync.messages.cdr import DecodeError
from carla_sync.messages.kinds import Kind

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
    static_transforms: Sequence[Link]
    warnings: list[str]


@contextmanager
def open_drive(path: Path, lidar: str | None, imu: str | None) -> Iterator[Drive]:
    if is_unpacked_folder(path):
        yield _from_folder(path, lidar, imu)
    else:
        with Bag(path) as bag:
            yield _from_bag(bag, lidar, imu)


def scan_paths(drive: Drive, show: Callable[[float], None]) -> list[ScanPath]:
    """From the LiDAR alone: recorded poses often come from the very IMU that is in question."""
    no_poses = TransformBuffer([], [], drive.lidar.frame_id)
    stretches, paths = _stretches(drive), []
    for done, stretch in enumerate(stretches):
        sweeps = (load_sweep(drive.sweeps[i], no_poses, Deskewing()) for i in stretch)
        times_ns = (drive.sweeps[i].stamp_ns or 0 for i in stretch)
        thinned = (
            thinned_scan(t, s.xyz, s.offsets_s) for t, s in zip(times_ns, sweeps, strict=True)
        )
        scans = list({scan.time_ns: scan for scan in thinned if scan}.values())
        if len(scans) >= max(_LEAST_SWEEPS, 0.8 * len(stretch)):
            paths.append(follow(sorted(scans, key=lambda scan: scan.time_ns)))
        show((done + 1) / len(stretches))
    if not paths:
        raise BadInputError(
            f"The clouds of {drive.lidar.topic} have too few points beyond 2 m to follow its "
            "motion; record full sweeps among buildings or trees."
        )
    return paths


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
            f"{drive.lidar.topic} and {drive.imu.topic} share no {_LEAST_STRETCH_S:g} s without a "
            "gap; record a longer drive, or give --offset if `carla-sync inspect` finds them on "
            "different clocks."
        )

    def liveliness(stretch: Array) -> float:
        rates = drive.log.between(*stamps_ns[stretch[[0, -1]]]).gyro_rad_s
        return float(rates.std(axis=0).sum())

    chosen = sorted(found, key=liveliness, reverse=True)[:_MOST_STRETCHES]
    return sorted(chosen, key=lambda stretch: stretch[0])


def _from_bag(bag: Bag, lidar: str | None, imu: str | None) -> Drive:
    clouds = {t.name: t.name for t in lidars(bag, bag.of_kind(Kind.CLOUD))}
    imus = {t.name: t.name for t in bag.of_kind(Kind.SAMPLE) if t.type == cdr.IMU}
    lidar = one_sensor(bag.path, "lidar", clouds, lidar)
    imu = one_sensor(bag.path, "imu", imus, imu)
    frames = BagFrames(bag, Matching(reference=lidar, topics=[lidar]))
    stamps_ns, rows, frame_id = [], [], ""
    for stamp_ns, payload in zip(bag.topics[imu].timing.stamps_ns, bag.messages(imu), strict=True):
        with suppress(DecodeError):
            frame_id, values = motion.decode_sample(payload)
            stamps_ns.append(int(stamp_ns))
            rows.append([values[name] for name in _READINGS])
    log, warnings = _log(imu, stamps_ns, rows), [f"{loss}." for loss in bag.losses]
    if motion.reports_in_g(bag.read(imu, n) for n in range(min(500, len(bag.topics[imu])))):
        log = log._replace(accel_m_s2=log.accel_m_s2 * motion.GRAVITY_M_S2)
        warnings.append(f"{imu}: accelerations are in g, and were converted to m/s².")
    sweeps = [frame.captures[frames.reference] for frame in frames]
    stream = Stream(imu, Kind.SAMPLE, imu, cdr.IMU, frame_id)
    return Drive(sweeps[0].stream, stream, sweeps, log, frames.static_transforms, warnings)


def _from_folder(path: Path, lidar: str | None, imu: str | None) -> Drive:
    frames = FolderFrames(path)
    streams = frames.streams
    imus = {name: s.topic for name, s in streams.items() if s.type == cdr.IMU}
    clouds = {name: s.topic for name, s in streams.items() if s.kind is Kind.CLOUD}
    feeling = streams[one_sensor(path, "imu", imus, imu)]
    scanning = streams[one_sensor(path, "lidar", clouds, lidar)]
    sweeps, readings = (
        [frame.captures[stream.name] for frame in frames if stream.name in frame.captures]
        for stream in (scanning, feeling)
    )
    rows = [list(capture.load()[list(_READINGS)].item()) for capture in readings]
    log = _log(feeling.topic, [capture.stamp_ns or 0 for capture in readings], rows)
    warning = "A folder keeps one IMU reading for each frame; its bag gives a better result."
    return Drive(scanning, feeling, sweeps, log, frames.static_transforms, [warning])


def _log(topic: str, stamps_ns: list[int], rows: list[list[float]]) -> ImuLog:
    readings = np.reshape(rows, (-1, 6))
    valid = np.isfinite(readings).all(axis=1)
    times_ns, firsts = np.unique(np.array(stamps_ns, np.int64)[valid], return_index=True)
    if len(times_ns) < _LEAST_SWEEPS:
        raise BadInputError(
            f"{topic} has only {len(times_ns)} readings with distinct stamps; record a longer "
            "drive, and check its stamps with `carla-sync inspect`."
        )
    return ImuLog(times_ns, *np.hsplit(readings[valid][firsts], 2))
