"""Defines the content of alignment.json: the scores by frame, by camera and overall."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, PlainSerializer, SkipValidation

from carla_sync.alignment.camera_poses import ROTATION, corrected
from carla_sync.alignment.moving_objects import MovingObjects
from carla_sync.alignment.score import Observation
from carla_sync.alignment.search import SearchResult, best_mount
from carla_sync.alignment.verdict import ALIGNED, EXTRINSICS, TIMING, UNDETERMINED, Verdict
from carla_sync.errors import Note
from carla_sync.geometry.transforms import Array, inverse
from carla_sync.results import Account, Result, SparseResult

# What is not a number becomes None.
_Figure = Annotated[
    float | None, AfterValidator(lambda x: None if x is None or math.isnan(x) else round(x, 3))
]
_Notes = Annotated[
    SkipValidation[list[Note]], PlainSerializer(lambda notes: [note.sentence for note in notes])
]
_WRONG_ROTATIONS = np.radians(
    [(*rotation, 0, 0, 0, 0) for rotation in itertools.product((-2.5, 2.5), repeat=3)]
)


class FrameScore(Result):
    frame: str
    score_px: _Figure
    edges: int
    points: int
    image_after_sweep_ms: _Figure
    motion_compensated: bool
    speed_m_s: _Figure
    moving: bool | None


def score_px(frames: Iterable[FrameScore]) -> float | None:
    """Returns the mean gap in pixels between LiDAR edges and image edges over these frames, or None
    if they have no edges."""
    scored = [(frame.score_px or 0, frame.edges) for frame in frames if frame.edges]
    edges = sum(count for _, count in scored)
    return sum(px * count for px, count in scored) / edges if edges else None


class PartScore(Result):
    frames: int
    score_px: _Figure

    @staticmethod
    def of(frames: Sequence[FrameScore], *, moving: bool) -> "PartScore":
        part = [frame for frame in frames if frame.moving is moving]
        return PartScore(frames=len(part), score_px=score_px(part))


class Stability(Result):
    deviation_px: _Figure
    frame_to_frame_px: _Figure

    @staticmethod
    def of(frames: Sequence[FrameScore]) -> "Stability | None":
        scores_px = np.array([frame.score_px for frame in frames if frame.edges])
        if len(scores_px) < 2:
            return None
        change_px = abs(np.diff(scores_px)).mean()
        return Stability(deviation_px=scores_px.std(), frame_to_frame_px=change_px)


class HeldOutGaps(Result):
    """Holds the mean gap in pixels between LiDAR edges and image edges under the given calibration,
    the best time offset, the best mount, and rotations that are deliberately wrong."""

    as_given: _Figure
    best_time: _Figure
    best_mount: _Figure
    chance: _Figure

    @staticmethod
    def of(observations: Sequence[Observation], found: SearchResult) -> "HeldOutGaps":
        wrong = found.best.correction + _WRONG_ROTATIONS
        chance_px = np.concatenate(
            [one.gaps_px(rotation) for one in observations for rotation in wrong]
        )
        return HeldOutGaps(
            as_given=found.given.gap_px(observations),
            best_time=found.retimed.gap_px(observations),
            best_mount=best_mount(observations, found).gap_px(observations),
            chance=chance_px.mean() if len(chance_px) else None,
        )


def in_camera_frame(mount: Array, correction: Array) -> tuple[list[float], list[float]]:
    """Expresses a correction as a rotation in degrees and then a translation in metres, both
    applied to points in the camera's frame."""
    shift_m = (corrected(mount, correction) @ inverse(mount))[:3, 3]
    return np.degrees(correction[ROTATION]).round(2).tolist(), shift_m.round(3).tolist()


class CameraAlignment(SparseResult):
    topic: str
    # Whether its frames were scored and judged, and not only drawn.
    checked: bool = True
    verdict: Verdict
    reason: str
    # These five are written only where they apply.
    held_out_px: HeldOutGaps | None = None
    camera_late_ms: float | None = None
    suggested_offset_s: float | None = None
    turn_deg: list[float] | None = None
    shift_m: list[float] | None = None
    score_px: _Figure
    stability: Stability | None
    still: PartScore
    moving: PartScore
    reach_px: float
    moving_objects: MovingObjects | None
    left_out: dict[str, int]
    frames: list[FrameScore]

    @property
    def has_points(self) -> bool:
        return any(frame.points for frame in self.frames)


class AlignmentReport(Result):
    format_version: int = 1
    verdict: Verdict
    reason: str
    score_px: _Figure
    motion_compensated: bool
    lidar: str
    frames: int
    notes: _Notes
    warnings: _Notes
    # By topic. None for a folder.
    matching: dict[str, Account] | None
    cameras: dict[str, CameraAlignment]


def worst_camera(cameras: Mapping[str, CameraAlignment]) -> str:
    """Returns the name of the camera with the worst verdict. Of the two faults, timing and
    extrinsics, the one that more cameras have ranks first, then the other, then undetermined, then
    aligned."""
    verdicts: list[str] = [camera.verdict for camera in cameras.values()]
    faults = sorted((TIMING, EXTRINSICS), key=verdicts.count, reverse=True)
    order = [*faults, UNDETERMINED, ALIGNED]
    return min(cameras, key=lambda name: order.index(cameras[name].verdict))
