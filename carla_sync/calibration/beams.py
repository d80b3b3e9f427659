"""Implements `calibrate beams`, which finds the elevation and range offsets of each LiDAR ring."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import mode
from typing import Annotated

import numpy as np
from pydantic import Field

from carla_sync.calibration.plane_adjustment import PlacedSweep, adjust
from carla_sync.calibration.plots import residual_plots
from carla_sync.calibration.results import Calibration, Rounded, rounded
from carla_sync.calibration.uncertainty import is_improvement
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.lidars.odometry import LidarTrajectory, follow_lidar, supply_poses
from carla_sync.dataset.lidars.rings import (
    are_cones,
    coordinates,
    elevations_rad,
    numbers_its_rings,
    ring_numbers,
)
from carla_sync.dataset.lidars.sweep_reader import SweepReader
from carla_sync.dataset.lidars.sweeps import Deskewing, time_ns_of
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.frames import AlignedFrames, Capture, spread
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.errors import BadInputError, CarlaSyncError, Note
from carla_sync.geometry.trajectories import NoPose
from carla_sync.geometry.transforms import Array
from carla_sync.results import Result
from carla_sync.runtime import Progress

_SWEEPS, _MOST_POINTS = 100, 600_000
# Up to this many neighbours in a ring become one point, if they span under this share of the range.
_MOST_AVERAGED, _WIDEST_SHARE = 4, 0.15
# Nearer returns are the vehicle itself.
_NEAREST_M, _FARTHEST_M = 1.5, 100.0

ByRing = Annotated[list[float], rounded(5)]


class BeamDeviations(Result):
    elevation_offset_deg: ByRing
    range_offset_m: ByRing


class UndeterminedRings(Result):
    elevation_offset_deg: list[int]
    range_offset_m: list[int]


class BeamCalibration(Calibration):
    HEADING = """\
# Each list has a value for each ring, from ring 0. The offsets are added to the elevation and the
# range of the ring's points, as by `carla-sync rewrite BAG -o NEW --beams <this file>`.
"""

    lidar: str
    lidar_frame: str
    elevation_offset_deg: ByRing
    range_offset_m: ByRing
    # Each ring's elevation as recorded. It is NaN for a ring with no points.
    elevation_deg: Annotated[list[float], rounded(3)]
    standard_deviations: BeamDeviations
    undetermined: UndeterminedRings
    # The root mean square distance of points from planes that the fit did not use.
    held_out_thickness_before_m: Rounded
    held_out_thickness_m: Rounded
    # Whether the offsets make those planes thinner. If they do not, all offsets are zero.
    improved: bool
    sweeps: int = Field(serialization_alias="sweeps_used")
    planes: int


def calibrate_beams(
    source: Path,
    *,
    lidar: str | None = None,
    matching: Matching | None = None,
    deskewing: Deskewing | None = None,
    on_progress: Progress = lambda _: None,
) -> BeamCalibration:
    """Finds the elevation and range offsets of each ring of a spinning LiDAR. Sweeps for which
    odometry finds no pose, such as those with no timestamps, are fitted one by one."""
    with open_frames(source, matching, {Role.LIDAR: lidar}) as frames:
        stream = frames.chosen[Role.LIDAR]
        sweeps, count = _sweeps_with_poses(frames, stream, deskewing or Deskewing())
        warnings = list(frames.warnings)
    on_progress(0.5)
    xyz, rings = np.vstack([s.xyz for s in sweeps]), np.concatenate([s.rings for s in sweeps])
    if not are_cones(xyz, rings):
        raise BadInputError(
            f"The rings of {stream} are not cones around the z axis of its frame; give the clouds "
            "of one spinning LiDAR, in its own frame."
        )
    elevation_rad = np.full(count, np.nan)
    elevation_rad[: rings.max() + 1] = elevations_rad(xyz, rings)
    if not (fit := adjust(sweeps, elevation_rad, lambda share: on_progress((1 + share) / 2))):
        raise CarlaSyncError(
            f"{stream} sees too few flat surfaces that three of its rings cross; record a drive "
            "among buildings."
        )
    improved = is_improvement(np.log(fit.before_m2), np.log(fit.after_m2))
    # A fit that is not kept still says how far off the beams may be.
    deviations = fit.deviations if improved else np.hypot(fit.deviations, fit.offsets)
    offsets, deviations = (
        row.reshape(2, -1) * [[np.degrees(1)], [1]]
        for row in (fit.offsets * improved + 0.0, deviations)
    )
    weak = [np.flatnonzero(row).tolist() for row in fit.is_undetermined.reshape(2, -1)]
    after = fit.residuals_after if improved else fit.residuals_before
    return BeamCalibration(
        lidar=str(stream),
        lidar_frame=stream.frame_id,
        elevation_offset_deg=offsets[0].tolist(),
        range_offset_m=offsets[1].tolist(),
        elevation_deg=np.degrees(elevation_rad).tolist(),
        standard_deviations=BeamDeviations(
            elevation_offset_deg=deviations[0].tolist(), range_offset_m=deviations[1].tolist()
        ),
        undetermined=UndeterminedRings(elevation_offset_deg=weak[0], range_offset_m=weak[1]),
        held_out_thickness_before_m=np.sqrt(fit.before_m2.mean()),
        held_out_thickness_m=np.sqrt(fit.after_m2.mean()),
        improved=improved,
        sweeps=len(sweeps),
        planes=fit.planes,
        warnings=[*warnings, *_undetermined_notes(*weak)],
        overlays=[
            residual_plots(
                "planes",
                ("ring", "mean distance behind the planes, cm"),
                np.arange(count),
                *(100 * _mean_by_ring(*points, count) for points in (fit.residuals_before, after)),
            )
        ],
    )


def _sweeps_with_poses(
    frames: AlignedFrames, lidar: Stream, deskewing: Deskewing
) -> tuple[list[PlacedSweep], int]:
    """Loads sweeps with their poses from LiDAR odometry, and returns them with the number of rings.
    Recorded poses are used only for de-skewing, as they may drift or jump."""
    trajectories = follow_lidar(frames, lidar, deskewing)
    supply_poses(frames, lidar, lambda: trajectories)
    reader = SweepReader(frames, lidar, deskewing)
    captures = [c for c in frames.captures(lidar.name) if c.frame_id == lidar.frame_id]
    placed = list(_captures_with_poses(captures, trajectories))
    placed = placed or [(capture, np.eye(4), n) for n, capture in enumerate(captures)]
    placed, rng = spread(placed, _SWEEPS), np.random.default_rng(0)
    worlds = np.unique([world for *_, world in placed], return_inverse=True)[1]
    sweeps, counts, problems, is_numbered = [], [], [], True
    for (capture, pose, _), world in zip(placed, worlds, strict=True):
        try:
            sweep = reader.load(capture)
        except BadInputError as error:
            problems.append(error)
            continue
        if sweep.sweep_from_cloud is not None or not len(sweep.xyz):
            continue
        cloud = capture.load()  # the sweep's copy is flattened
        if (rings := ring_numbers(cloud, sweep.indices)) is None:
            continue
        xyz, is_numbered = coordinates(cloud, sweep.indices), numbers_its_rings(cloud)
        groups = _neighbours(xyz, rings, most := _MOST_POINTS // len(placed))
        if len(groups := rng.permutation(groups)[:most]):
            mean_xyz, moves_m = (values[groups].mean(axis=1) for values in (xyz, sweep.xyz - xyz))
            sweeps.append(PlacedSweep(mean_xyz, moves_m, rings[groups[:, 0]], pose, world))
            counts.append(int(rings.max()) + 1)
    if problems and not sweeps:
        raise problems[0]
    frames.warnings += [Note("undecodable", error.sentence) for error in problems[:1]]
    if not sweeps:
        raise BadInputError(
            f"The clouds of {lidar} do not show which ring a point belongs to, or are empty or in "
            "a world frame; record the driver's own clouds, with their ring field."
        )
    if is_numbered:
        return sweeps, max(counts)
    # Where a ring has no points, counting gives the later ones wrong numbers.
    usual = mode(counts)
    return [sweep for sweep, count in zip(sweeps, counts, strict=True) if count == usual], usual


def _neighbours(xyz: Array, rings: Array, most: int) -> Array:
    """Groups neighbouring points of each ring, aiming at `most` groups, and returns their indices
    as rows. The mean of points on a plane lies on it too, with less noise than any one of them."""
    range_m = np.linalg.norm(xyz, axis=1)
    order = np.lexsort((np.arctan2(xyz[:, 1], xyz[:, 0]), rings))
    order = order[((range_m > _NEAREST_M) & (range_m < _FARTHEST_M))[order]]
    size = int(np.clip(round(len(order) / most), 1, _MOST_AVERAGED))
    groups = order[: len(order) // size * size].reshape(-1, size)
    first, last = groups[:, 0], groups[:, -1]
    is_close = np.linalg.norm(xyz[last] - xyz[first], axis=1) < _WIDEST_SHARE * range_m[first]
    return groups[is_close & (rings[first] == rings[last])]


def _captures_with_poses(
    captures: Sequence[Capture], trajectories: Sequence[LidarTrajectory]
) -> Iterator[tuple[Capture, Array, int]]:
    """Yields each sweep that odometry has a pose for, with that pose and its trajectory's index."""
    for world, trajectory in enumerate(trajectories):
        poses = trajectory.interpolated()
        # The first and the last sweep reach past the poses, and so cannot be de-skewed.
        first_ns, last_ns = trajectory.times_ns[[1, -2]]
        for capture in captures:
            if first_ns <= (time_ns := time_ns_of(capture) or 0) <= last_ns:
                with suppress(NoPose):
                    yield capture, poses.at(time_ns)[0], world


def _mean_by_ring(rings: Array, values: Array, count: int) -> Array:
    return np.bincount(rings, values, count) / np.bincount(rings, minlength=count).clip(1)


def _undetermined_notes(elevations: Sequence[int], ranges: Sequence[int]) -> Iterator[Note]:
    for rings, offset, fix in (
        (elevations, "elevation", "record a drive over slopes and past walls"),
        (ranges, "range", "record a drive past walls that these rings hit"),
    ):
        if rings:
            runs = np.split(np.array(rings), np.flatnonzero(np.diff(rings) > 1) + 1)
            spans = (f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
            named = f"ring{'s' * (len(rings) > 1)} {', '.join(spans)}"
            cause = f"The flat surfaces in view leave the {offset} offset of {named} undetermined"
            yield Note("undetermined", f"{cause}, so it may be little better than before; {fix}.")
