"""Implements `calibrate scene`, which calibrates a camera against a LiDAR with no target."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from carla_sync.alignment.camera_frames import JUDGED_FRAMES, CameraFrames
from carla_sync.alignment.camera_motion import unknown_motion_covariance
from carla_sync.alignment.camera_poses import (
    DELAY,
    ROTATION,
    TRANSLATION,
    angle_deg,
    corrected,
    exposure_of,
)
from carla_sync.alignment.covariance import one_scene_covariance, secondary_peak_covariance
from carla_sync.alignment.first_guess import FirstGuess, first_guess
from carla_sync.alignment.fitting import CorrectionFit
from carla_sync.alignment.pairing import open_pairs
from carla_sync.alignment.score import SEARCH_DEG, Observation
from carla_sync.alignment.search import (
    DELAY_LIMIT_S,
    LEAST_FRAMES,
    SearchResult,
    is_sure,
)
from carla_sync.alignment.verdict import EXTRINSICS, Judgement, Verdict, wrong_intrinsics
from carla_sync.alignment.wide_score import NEAR_THE_LIDAR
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
from carla_sync.calibration.uncertainty import Estimate, TransformPart, Uncertainty, change_between
from carla_sync.dataset.cameras.model import camera_model_of, needs_like_tf
from carla_sync.dataset.cameras.projection import ProjectionOptions, Projector
from carla_sync.dataset.catalogue import Role
from carla_sync.dataset.formats.extrinsics import Extrinsics, read_start
from carla_sync.dataset.lidars.odometry import LidarTrajectory, follow_lidar, supply_poses
from carla_sync.dataset.lidars.sweeps import Deskewing
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.frames import AlignedFrames, spread
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.runtime import Progress

_OVERLAYS = 6
_HOW_TO_HELP = (
    "Record a drive or more scenes with poles, cars and buildings, or give an initial transform "
    f"that is within {SEARCH_DEG:g} degrees; `carla-sync overlay` shows how well one fits."
)


class SceneBaseline(Baseline):
    """Describes the initial transform. Its error is the mean gap between depth edges and image
    edges, in pixels."""

    agreement: Annotated[float, rounded(2)]
    # These are what `overlay` says of the initial transform.
    verdict: Verdict
    reason: str


class SceneCalibration(TimedCalibration):
    # Whether the fit is significant. If not, it may be chance, and has no standard deviations.
    is_clear: bool = Field(serialization_alias="stands_out")
    # Whether the result comes from the search that needs no start.
    searched_all_orientations: bool
    translation_refined: bool
    held_out_edge_gap_px: Annotated[float, rounded(3)]
    held_out_agreement: Annotated[float, rounded(2)]
    # None if there was no transform to start from.
    start: SceneBaseline | None
    # The frames that were used, and how many the source has.
    frames: list[str]
    source_frames: int = Field(exclude=True)


class _Fit(NamedTuple):
    """Holds one refinement of the camera's transform, which began either at the initial transform
    or at a first guess from the search of all orientations."""

    paired: CameraFrames
    judgement: Judgement
    judged: dict[int, Observation]
    guess: FirstGuess | None

    @staticmethod
    def of(
        paired: CameraFrames, count: int, on_progress: Progress, guess: FirstGuess | None = None
    ) -> "_Fit":
        if guess and not guess.is_position_given:
            paired.position_deviation_m = NEAR_THE_LIDAR.deviation_m
        judgement, judged = paired.judge(count, on_progress)
        if not judged and paired.problem:
            raise paired.problem
        # Many scenes show that the vehicle moves, which without poses looks like a wrong mount.
        if (found := judgement.search) and found.can_fit_translation:
            unknown = unknown_motion_covariance([one.exposure for one in judged.values()])
            found = replace(found, covariance=found.covariance + unknown)
            judgement = replace(judgement, search=found)
        return _Fit(paired, judgement, judged, guess)

    @property
    def mount(self) -> Array:
        """Gives the transform that the refinement began from."""
        frame = self.paired.frames[next(iter(self.judged), self.paired.indices[0])]
        return exposure_of(self.paired.projector, frame, self.paired.camera).mount

    @property
    def is_position_free(self) -> bool:
        return bool(self.guess and not self.guess.is_position_given)

    @property
    def confirms_guess(self) -> bool:
        """Says whether the refinement fits too well for chance, given how many mounts were
        tried."""
        found = self.judgement.search
        if not self.guess or not found or not found.is_clear:
            return False
        peak = found.best.correction
        return is_sure([*self.judged.values()], peak, found.height, self.guess.tries_behind(peak))

    def has_tried(self, guess: FirstGuess) -> bool:
        """Says whether this refinement already covered the guess. Refining a rejected mount again
        would only raise the risk of accepting a chance fit."""
        is_near = angle_deg(change_between(self.mount, guess.mount)) < SEARCH_DEG
        return is_near and guess.is_position_given

    def kept(self, found: SearchResult) -> CorrectionFit:
        """Returns the part of the correction to apply. A change to a given transform must be
        proven, but a change to a first guess need not be."""
        if not self.guess:
            return found.proven
        is_translated = found.has_translation or self.is_position_free
        return found.best.only(ROTATION + TRANSLATION * is_translated + [DELAY] * found.has_delay)

    def covariance(self, found: SearchResult) -> Array:
        added, delay_s = np.zeros((7, 7)), found.best.correction[DELAY]
        # `rewrite` applies the offset, so one that `overlay` would not call a fault is not trusted.
        if abs(delay_s) > DELAY_LIMIT_S and not self.judgement.is_late:
            added[DELAY, DELAY] = delay_s**2
        if found.can_fit_translation:
            return found.covariance + added
        added += one_scene_covariance([*self.judged.values()], found.best.correction)
        if self.guess:
            added += secondary_peak_covariance(
                self.guess.nearby, found.height * self.guess.nearby_heights
            )
        return found.covariance + added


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
    """Refines the recorded or the initial transform. Where there is none, or no clear fit near it,
    all orientations are searched first. `follow` gives the LiDAR's odometry, for a caller that
    needs it more than once."""
    given = read_start(initial)
    with open_pairs(source, matching, {Role.LIDAR: lidar, Role.COLOUR: camera}) as frames:
        seeing, scanning = frames.chosen[Role.COLOUR], frames.chosen[Role.LIDAR]
        deskewing = deskewing or Deskewing()
        follow = follow or partial(follow_lidar, frames, scanning, deskewing)
        odometry = supply_poses(frames, scanning, follow)

        def paired_by(*files: Extrinsics) -> CameraFrames:
            named = [replace(file, camera_frame=seeing.name) for file in files]
            options = ProjectionOptions([seeing.name], named, rectified, deskewing)
            paired = CameraFrames(frames, _projector(frames, options), seeing.name)
            if odometry:
                paired.keep_near(odometry.stamps_ns)
            return paired

        def mounted_at(mount: Array) -> CameraFrames:
            return paired_by(Extrinsics(frame_from_lens @ mount, is_like_tf=True))

        frame_from_lens = inverse(camera_model_of(seeing, rectified)[1])
        try:
            started = paired_by(given) if given else paired_by()
        except BadInputError:
            if given:
                raise
            started = None  # a fault other than a missing transform is raised again below
        fit = start = _Fit.of(started, max_frames, on_progress) if started else None
        if not start or not start.judgement.is_clear:
            paired = started or mounted_at(np.eye(4))
            guess = first_guess(paired, start.judgement.undo(start.mount) if start else None)
            if guess and not (start and start.has_tried(guess)):
                refined = _Fit.of(mounted_at(guess.mount), max_frames, on_progress, guess)
                fit = refined if refined.confirms_guess else start
        if fit is None:
            raise paired.problem or CarlaSyncError(
                f"No transform links {seeing} to the LiDAR, and no orientation fits clearly better "
                f"than chance. {_HOW_TO_HELP}",
                Option("initial"),
            )
        found, observations = _usable(fit.judgement, str(seeing)), list(fit.judged.values())

        kept = fit.kept(found)
        # A change that the search preferred but could not prove adds to the uncertainty.
        unproven = found.best.correction - kept.correction
        covariance = fit.covariance(found) + np.outer(unproven, unproven)
        uncertainty = Uncertainty(covariance[:6, :6], unknown=_unknown_parts(found))
        delay_deviation_s = math.sqrt(covariance[DELAY, DELAY])
        is_timed = found.is_clear and found.has_delay and delay_deviation_s <= DELAY_LIMIT_S
        offset_s = kept.correction[DELAY] + (seeing.offset_ns - scanning.offset_ns) / 1e9
        mount = corrected(observations[0].exposure.mount, kept.correction)
        gap_px = (kept if found.improved else found.best).gap_px(observations)
        return SceneCalibration(
            sensor_frame=seeing.frame_id or seeing.name,
            lidar_frame=scanning.frame_id or scanning.name,
            sensor_from_lidar=frame_from_lens @ mount,
            fit=Estimate(
                frame_from_lens @ corrected(observations[0].exposure.mount, found.best.correction),
                fit.covariance(found),
                offset_s + unproven[DELAY],
            ),
            is_like_tf=needs_like_tf(seeing, rectified),
            uncertainty=uncertainty,
            time_offset_s=offset_s if is_timed else None,
            time_offset_deviation_s=delay_deviation_s if is_timed else None,
            rewritten_ns=seeing.rewritten_ns - scanning.rewritten_ns,
            is_clear=found.is_clear,
            searched_all_orientations=fit.guess is not None,
            translation_refined=found.has_translation or fit.is_position_free,
            held_out_edge_gap_px=gap_px,
            held_out_agreement=found.best.held_out.sum() / len(observations),
            start=start and _baseline(start, fit, start_name(initial), gap_px),
            frames=[frames[index].name for index in fit.judged],
            source_frames=len(frames),
            warnings=[*frames.warnings, *_warnings(fit, found, uncertainty, is_timed)],
            overlays=[
                _before_and_after((start or fit).paired, fit.paired, index, kept.correction)
                for index in spread(list(fit.judged), _OVERLAYS)
            ],
        )


def _baseline(start: _Fit, fit: _Fit, source: str, gap_px: float) -> SceneBaseline:
    judgement, observations = start.judgement, list(start.judged.values())
    found = judgement.search
    if fit.guess and not judgement.is_off:
        change = change_between(start.mount, fit.mount)
        reason = f"The mount is off by about {angle_deg(change):.0f} degrees"
        reason += (
            f" and {np.linalg.norm(change[TRANSLATION]):.2f} m." if fit.is_position_free else "."
        )
        judgement = Judgement(EXTRINSICS, reason)
    return SceneBaseline(
        source=source,
        error=found.retimed.gap_px(observations) if found else math.nan,
        error_after=gap_px,
        improved=bool(fit.guess or (found and found.improved)),
        agreement=found.retimed.held_out.sum() / len(observations) if found else 0,
        verdict=judgement.verdict,
        reason=judgement.reason,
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
            f"The topics are synchronised to {frames.reference}, but this calibration needs one "
            f"frame for each sweep; make {lidar} the reference topic.",
            Option("reference"),
        )
    return projector


def _usable(judgement: Judgement, camera: str) -> SearchResult:
    if judgement.search is None:
        fix = "Check the initial transform, and record poles, cars or markings in denser sweeps."
        fix = "Correct the initial transform." if judgement.is_off else fix
        raise CarlaSyncError(f"{camera}: {judgement.reason} {fix}", Option("initial"))
    if not judgement.search.beats_chance:
        raise CarlaSyncError(
            f"The LiDAR's edges line up with those of {camera} no better than by chance, near the "
            f"initial transform or in any other orientation. {_HOW_TO_HELP}"
        )
    return judgement.search


def _unknown_parts(found: SearchResult) -> list[TransformPart]:
    if not found.is_clear:
        return ["rotation", "translation"]
    return [] if found.can_fit_translation else ["translation"]


def _warnings(
    fit: _Fit, found: SearchResult, uncertainty: Uncertainty, is_timed: bool
) -> Iterator[Note]:
    if problem := fit.paired.problem:
        yield Note("frame-left-out", problem.sentence, problem.options)
    if not fit.paired.projector.tree.track:
        sentence = (
            "The source has no poses, and too few sweeps for LiDAR odometry, so any motion between "
            "a sweep and its image is unknown. If the vehicle moves, record its poses or at least "
            "three sweeps a second."
        )
        yield Note("no-motion", sentence)
    if not found.is_clear:
        yield Note(
            "undetermined",
            "The best fit could be chance, so the initial transform is kept, and its accuracy is "
            f"undetermined. {_HOW_TO_HELP}",
        )
        return
    if found.has_wrong_intrinsics:
        yield Note("wrong-intrinsics", wrong_intrinsics(found))
    yield from undetermined_notes(uncertainty, CAMERA_FRAME, "add varied, nearby scenes")
    if not found.can_fit_translation:
        origin = "only a rough estimate" if fit.is_position_free else "kept as given"
        yield Note(
            "undetermined",
            f"The translation is undetermined and {origin}; it takes {LEAST_FRAMES} different "
            f"scenes, and these frames show {found.scenes}.",
        )
    if not is_timed:
        yield Note(
            "undetermined",
            "The time offset is undetermined; it takes a drive with turns or stops.",
        )


def _before_and_after(
    start: CameraFrames, fit: CameraFrames, index: int, correction: Array
) -> BeforeAfter:
    frame = fit.frames[index]
    sweep, image = fit.projector.sweep(frame), fit.projector.image(frame, fit.camera)
    before, after = (exposure_of(one.projector, frame, one.camera) for one in (start, fit))
    views = before.view(), after.view(correction)
    return BeforeAfter.of(frame.name, *(cloud_picture(image, v.project(sweep)) for v in views))
