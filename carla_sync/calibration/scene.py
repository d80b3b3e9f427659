"""LiDAR to camera with no target: the alignment search's best mount and delay, as a calibration."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from carla_sync.alignment.camera_frames import JUDGED_FRAMES, CameraFrames
from carla_sync.alignment.camera_poses import AS_GIVEN, DELAY, corrected, exposure_of
from carla_sync.alignment.pairing import open_pairs
from carla_sync.alignment.score import SEARCH_DEG
from carla_sync.alignment.search import DELAY_LIMIT_S, LEAST_FRAMES, SearchResult
from carla_sync.alignment.verdict import Judgement, Verdict
from carla_sync.calibration.results import (
    CAMERA_FRAME,
    Baseline,
    BeforeAfter,
    TimedCalibration,
    cloud_picture,
    rounded,
    start_name,
    undetermined_notes,
)
from carla_sync.calibration.uncertainty import TransformPart, Uncertainty
from carla_sync.dataset.cameras.model import camera_model_of, needs_like_tf
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.catalogue import Role
from carla_sync.dataset.formats.extrinsics import read_start
from carla_sync.dataset.lidars.odometry import LidarTrajectory, follow_lidar, supply_poses
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.frames import AlignedFrames, spread
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.runtime import Progress

_OVERLAYS = 6


class SceneBaseline(Baseline):
    """Its error is the gap between depth edges and image edges, in pixels."""

    agreement: Annotated[float, rounded(2)]
    # As `overlay` gives them for the start.
    verdict: Verdict
    reason: str


class SceneCalibration(TimedCalibration):
    # If not, the fit may be chance, and has no deviations.
    is_clear: bool = Field(serialization_alias="stands_out")
    translation_refined: bool
    held_out_edge_gap_px: Annotated[float, rounded(3)]
    held_out_agreement: Annotated[float, rounded(2)]
    start: SceneBaseline
    # Those that were used, and how many the source has.
    frames: list[str]
    source_frames: int = Field(exclude=True)


def calibrate_scene(
    source: Path,
    *,
    camera: str | None = None,
    lidar: str | None = None,
    initial: Path | None = None,
    max_frames: int = JUDGED_FRAMES,
    matching: Matching | None = None,
    rectified: bool | None = None,
    deskewing: Deskewing | None = None,
    follow: Callable[[], Sequence[LidarTrajectory]] | None = None,
    on_progress: Progress = lambda _: None,
) -> SceneCalibration:
    """`follow` gives the LiDAR's odometry, for a caller that needs it more than once."""
    start = read_start(initial)
    with open_pairs(source, matching, {Role.LIDAR: lidar, Role.COLOUR: camera}) as frames:
        seeing, scanning = frames.chosen[Role.COLOUR], frames.chosen[Role.LIDAR]
        given = [replace(start, camera_frame=seeing.name)] if start else []
        options = ProjectionOptions([seeing.name], given, rectified, deskewing or Deskewing())
        follow = follow or partial(follow_lidar, frames, scanning, options.deskewing)
        odometry = supply_poses(frames, scanning, follow)
        paired = CameraFrames(frames, _projector(frames, options), seeing.name)
        if odometry:
            paired.keep_near(odometry.stamps_ns)
        judgement, judged = paired.judge(max_frames, on_progress)
        if not judged and paired.problem:
            raise paired.problem
        found, observations = _usable(judgement, str(seeing)), list(judged.values())

        kept = found.proven
        # What the search preferred, and could not prove, is doubt about the start that is kept.
        unproven = found.best.correction - kept.correction
        covariance = found.covariance + np.outer(unproven, unproven)
        uncertainty = Uncertainty(covariance[:6, :6], unknown=_unknown_parts(found))
        delay_deviation_s = math.sqrt(covariance[DELAY, DELAY])
        is_timed = found.is_clear and found.has_delay and delay_deviation_s <= DELAY_LIMIT_S
        offset_s = kept.correction[DELAY] + (seeing.offset_ns - scanning.offset_ns) / 1e9
        mount = corrected(observations[0].exposure.mount, kept.correction)
        gap_px = (kept if found.improved else found.best).gap_px(observations)
        return SceneCalibration(
            sensor_frame=seeing.frame_id or seeing.name,
            lidar_frame=scanning.frame_id or scanning.name,
            sensor_from_lidar=inverse(camera_model_of(seeing, rectified)[1]) @ mount,
            is_like_tf=needs_like_tf(seeing, rectified),
            uncertainty=uncertainty,
            time_offset_s=offset_s if is_timed else None,
            time_offset_deviation_s=delay_deviation_s if is_timed else None,
            rewritten_ns=seeing.rewritten_ns - scanning.rewritten_ns,
            is_clear=found.is_clear,
            translation_refined=found.has_shift,
            held_out_edge_gap_px=gap_px,
            held_out_agreement=found.best.held_out.sum() / len(judged),
            start=SceneBaseline(
                source=start_name(initial),
                error=found.retimed.gap_px(observations),
                error_after=gap_px,
                improved=found.improved,
                agreement=found.retimed.held_out.sum() / len(judged),
                verdict=judgement.verdict,
                reason=judgement.reason,
            ),
            frames=[frames[index].name for index in judged],
            source_frames=len(frames),
            warnings=[*frames.warnings, *_warnings(paired, found, uncertainty, is_timed)],
            overlays=[
                _before_and_after(paired, index, kept.correction)
                for index in spread(list(judged), _OVERLAYS)
            ],
        )


def _projector(frames: AlignedFrames, options: ProjectionOptions) -> Projector:
    try:
        projector = Projector(frames, options)
    except BadInputError as error:
        # Here a file of extrinsics is the start.
        named = (Option("initial") if o.name == "extrinsics" else o for o in error.options)
        raise BadInputError(error.sentence, *named) from None
    if projector.lidar.name != (lidar := frames.chosen[Role.LIDAR]).name:
        raise BadInputError(
            f"The frames follow {frames.reference}; match the bag to {lidar} instead.",
            Option("reference"),
        )
    return projector


def _usable(judgement: Judgement, camera: str) -> SearchResult:
    if judgement.search is None:
        fix = "Check the start, and record poles, cars or markings with more points a sweep."
        fix = "Correct the start." if judgement.is_off else fix
        raise CarlaSyncError(f"{camera}: {judgement.reason} {fix}", Option("initial"))
    if not judgement.search.beats_chance:
        raise CarlaSyncError(
            f"The LiDAR's edges meet those of {camera} no better than by chance; start within "
            f"{SEARCH_DEG:g} degrees, as `carla-sync overlay` shows, or give more frames."
        )
    return judgement.search


def _unknown_parts(found: SearchResult) -> list[TransformPart]:
    if not found.is_clear:
        return ["rotation", "translation"]
    return [] if found.can_shift else ["translation"]


def _warnings(
    paired: CameraFrames, found: SearchResult, uncertainty: Uncertainty, is_timed: bool
) -> Iterator[Note]:
    if problem := paired.problem:
        yield Note("frame-left-out", problem.sentence, problem.options)
    if not paired.projector.tree.track:
        sentence = (
            "The source has no poses, nor sweeps enough to follow the LiDAR, so the vehicle is "
            "taken to stand still in each frame."
        )
        yield Note("no-motion", sentence)
    if not found.is_clear:
        yield Note(
            "undetermined",
            "The best fit is not clear of chance, so the start is kept and is undetermined; start "
            f"within {SEARCH_DEG:g} degrees, or give more scenes.",
        )
        return
    yield from undetermined_notes(uncertainty, CAMERA_FRAME, "add varied, nearby scenes")
    if not found.can_shift:
        yield Note(
            "undetermined",
            f"The translation is undetermined and kept as given; it takes {LEAST_FRAMES} different "
            f"scenes, and these frames show {found.scenes}.",
        )
    if not is_timed:
        yield Note(
            "undetermined",
            "The time offset is undetermined; it takes a drive with turns or stops.",
        )


def _before_and_after(paired: CameraFrames, index: int, correction: Array) -> BeforeAfter:
    projector, frame = paired.projector, paired.frames[index]
    exposure, sweep = exposure_of(projector, frame, paired.camera), projector.sweep(frame)
    image = projector.image(frame, paired.camera)
    seen = (exposure.view(one).project(sweep) for one in (AS_GIVEN, correction))
    return BeforeAfter.of(frame.name, *(cloud_picture(image, points) for points in seen))
