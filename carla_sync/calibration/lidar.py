"""Implements `calibrate lidar`, which calibrates one LiDAR against another from shared surfaces."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from pydantic import Field

from carla_sync.alignment.search import DELAY_LIMIT_S
from carla_sync.calibration import registration
from carla_sync.calibration.registration import CloudPair, Registration, Surfaces
from carla_sync.calibration.results import (
    Baseline,
    BeforeAfter,
    Rounded,
    TimedCalibration,
    recorded_transform,
    start_name,
    undetermined_notes,
)
from carla_sync.calibration.uncertainty import Uncertainty, change_between
from carla_sync.dataset.catalogue import Role, Stream, one_stream
from carla_sync.dataset.lidars.odometry import estimate_trajectories
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing, Sweep, load_sweep
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.folder_frames import is_unpacked_folder
from carla_sync.dataset.sources.frames import AlignedFrames, spread
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.runtime import Progress

_FRAMES = 8
# Nearer returns are mostly the vehicle itself, and farther ones are too sparse for a normal.
_NEAREST_M, _FARTHEST_M = 1.5, 60.0
_LEAST_POINTS = 300
# A wrong fit lays the road on the road, and little else on anything.
_LEAST_SHARE_ON_SURFACE = 0.1
_MOST_SWEEP_GAP_NS = 500_000_000
_PICTURE_PX, _PICTURE_M = 900, 50.0


class LidarCalibration(TimedCalibration):
    SENSOR = DEFAULT_FRAME = "reference"
    AXES = "the reference LiDAR's frame"
    IS_PARENT = True
    HEADING = """\
# reference_from_lidar takes a point in the LiDAR's frame to the reference LiDAR's frame, in metres.
# time_offset_s is added to the LiDAR's stamps to put them on the reference's clock. For tf:
#   ros2 run tf2_ros static_transform_publisher <the arguments below>
"""

    frames: int = Field(serialization_alias="frames_used")
    # The share of the LiDAR's points that lie on the reference's surfaces.
    share_on_reference_surfaces: Rounded
    # The initial transform, whose error is the share of points that lie on no surface.
    start: Baseline | None


def calibrate_lidar(
    source: Path,
    *,
    lidar: str,
    to: str,
    initial: Path | None = None,
    matching: Matching | None = None,
    deskewing: Deskewing | None = None,
    on_progress: Progress = lambda _: None,
) -> LidarCalibration:
    """Finds the transform and the time offset from `lidar` to the reference LiDAR `to`. With no
    `initial` file and no recorded transform, it searches all orientations."""
    start = LidarCalibration.read_start(initial)
    matching = matching or Matching()
    if not is_unpacked_folder(source):
        matching = replace(matching, reference=to, topics=[to, lidar, *matching.topics])
    with open_frames(source, matching) as frames:
        reference, other = (one_stream(frames.streams.values(), Role.LIDAR, n) for n in (to, lidar))
        if other.name == reference.name:
            raise BadInputError(
                f"The LiDAR to calibrate and the reference are both {other}; give two LiDARs.",
                Option("to"),
            )
        tree = frames.transform_buffer(reference.frame_id)
        pairs = _cloud_pairs(frames, reference, other, tree, deskewing or Deskewing())
        warnings = list(frames.warnings)
    on_progress(0.3)
    start = recorded_transform(tree, reference, other) if start is None else start
    before = Registration(np.eye(4) if start is None else start)
    reach_deg = 180 if start is None else registration.REACH_DEG
    fit, *alternatives = registration.search(pairs, before.reference_from_lidar, reach_deg)
    covariance = registration.covariance(pairs, fit)
    uncertainty = Uncertainty(covariance[:6, :6])
    share = float(registration.on_surface(pairs, fit).mean())
    if (
        share < _LEAST_SHARE_ON_SURFACE
        or not all(registration.beats(pairs, fit, alternative) for alternative in alternatives)
        or any(weak.kind == "rotation" for weak in uncertainty.undetermined)
    ):
        raise CarlaSyncError(
            f"No transform clearly aligns the clouds of {other} with those of {reference}; record "
            "where both see the same walls, poles and cars, and give an initial transform that is "
            f"within {registration.REACH_DEG:g} degrees and half a metre.",
            Option("initial"),
        )
    offset_deviation_s = float(np.sqrt(covariance[6, 6]))
    knows_offset = offset_deviation_s <= DELAY_LIMIT_S
    offset_s = fit.offset_s + (other.offset_ns - reference.offset_ns) / 1e9
    retimed = registration.retimed(pairs, before.reference_from_lidar)
    baseline = Baseline(
        source=start_name(initial),
        error=1 - registration.on_surface(pairs, retimed).mean(),
        improved=registration.beats(pairs, fit, retimed),
        error_after=1 - share,
    )
    fix = "record where both see walls in several directions, standing or at several speeds"
    result = LidarCalibration(
        sensor_frame=reference.frame_id,
        lidar_frame=other.frame_id,
        sensor_from_lidar=fit.reference_from_lidar,
        uncertainty=uncertainty,
        time_offset_s=offset_s if knows_offset else None,
        time_offset_deviation_s=offset_deviation_s if knows_offset else None,
        rewritten_ns=other.rewritten_ns - reference.rewritten_ns,
        frames=len(pairs),
        share_on_reference_surfaces=share,
        start=None if start is None else baseline,
    )
    if start is not None and not baseline.improved:
        result.keep(start)
        fit = retimed
    result.warnings = warnings + undetermined_notes(result.uncertainty, result.AXES, fix)
    if not knows_offset:
        sentence = "The time offset is undetermined; record a drive with changes of speed."
        result.warnings.append(Note("undetermined", sentence))
    result.overlays = [
        BeforeAfter.of("clouds", *(_picture(pairs[0], one) for one in (before, fit)))
    ]
    return result


def _cloud_pairs(
    frames: AlignedFrames,
    reference: Stream,
    lidar: Stream,
    tree: TransformBuffer,
    deskewing: Deskewing,
) -> list[CloudPair]:
    names = reference.name, lidar.name
    both = [[f.captures[n] for n in names] for f in frames if f.captures.keys() >= set(names)]
    pairs, reader = [], SweepReader(frames, reference, deskewing)
    for at in spread(range(len(both)), _FRAMES):
        ours, theirs = reader.load(both[at][0]), load_sweep(both[at][1], tree, deskewing)
        # De-skewing needs the very mount that is being calibrated, so the fit does it itself.
        measured_xyz = load_sweep(both[at][1], tree, Deskewing(enabled=False)).xyz
        neighbours = (reader.load(c) for c, _ in both[max(at - 1, 0) :][:3])
        twist = _twist(tree, reference, ours, neighbours)
        ours_xyz, delays_s = ours.xyz, np.zeros(len(measured_xyz))
        if ours.offsets_s is not None and not ours.is_deskewed:
            ours_xyz = registration.deskewed(ours_xyz, twist, ours.offsets_s)
        if ours.time_ns is not None and theirs.time_ns is not None:
            delays_s += (theirs.time_ns - ours.time_ns) / 1e9
        if theirs.offsets_s is not None:
            delays_s += theirs.offsets_s
        ours_kept, kept = _in_range(ours_xyz), _in_range(measured_xyz)
        if min(len(ours_kept), len(kept)) >= _LEAST_POINTS:
            seen = Surfaces(measured_xyz[kept], delays_s[kept])
            pairs.append(CloudPair(Surfaces(ours_xyz[ours_kept]), seen, twist))
    if not pairs:
        raise CarlaSyncError(
            f"No frame has {_LEAST_POINTS} points of both {reference} and {lidar}; check their "
            "drivers, and that a folder's clouds have the same file names."
        )
    return pairs


def _in_range(xyz: Array) -> Array:
    range_m = np.linalg.norm(xyz, axis=1)
    return np.flatnonzero((range_m > _NEAREST_M) & (range_m < _FARTHEST_M))


def _twist(
    tree: TransformBuffer, reference: Stream, sweep: Sweep, neighbours: Iterable[Sweep]
) -> Array:
    """Returns the reference LiDAR's angular and linear velocity, from the poses or else from the
    neighbouring sweeps. It is zero for clouds with no timestamps."""
    if (time_ns := sweep.time_ns) is None:
        return np.zeros(6)
    with suppress(NoPose):
        velocity_m_s, angular_rad_s = tree.rates(reference.frame_id, time_ns)
        return np.concatenate([angular_rad_s, velocity_m_s])
    near = (one for one in neighbours if abs((one.time_ns or 0) - time_ns) < _MOST_SWEEP_GAP_NS)
    if not (paths := estimate_trajectories(near, 2)):
        return np.zeros(6)
    path = paths[0]
    own = inverse(path.world_from_lidar[abs(path.times_ns - time_ns).argmin()])
    first, last = own @ path.world_from_lidar[[0, -1]]
    return change_between(first, last) / ((path.times_ns[-1] - path.times_ns[0]) / 1e9)


def _picture(pair: CloudPair, fit: Registration) -> Array:
    """Draws both clouds from above, with the reference's x axis pointing up. The reference's points
    are grey, and the other LiDAR's are orange."""
    canvas = np.zeros((_PICTURE_PX, _PICTURE_PX, 3), np.uint8)
    for xyz, bgr in (
        (pair.reference.xyz, (170, 170, 170)),
        (registration.placed(pair, fit), (0, 150, 255)),
    ):
        pixels = ((0.5 - xyz[:, :2] / _PICTURE_M) * _PICTURE_PX).astype(int)
        rows, columns = pixels[((pixels >= 0) & (pixels < _PICTURE_PX)).all(axis=1)].T
        canvas[rows, columns] = bgr
    return cv2.dilate(canvas, np.ones((2, 2), np.uint8))
