"""Judges whether a camera agrees with the LiDAR and, if it does not, names the likelier cause.

A wrong time moves points in step with the vehicle's speed, and not at all when it stands. A wrong
mount moves them alike in every frame. A fault must pass both a tolerance and its own uncertainty.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, Literal

import numpy as np

from carla_sync.alignment.camera_poses import (
    AS_GIVEN,
    DELAY,
    ROTATION,
    TRANSLATION,
    angle_deg,
    corrected,
    distance_moved_m,
)
from carla_sync.alignment.covariance import unaided_delay_deviation_s
from carla_sync.alignment.fitting import MAX_DELAY_S
from carla_sync.alignment.score import SEARCH_DEG, Observation
from carla_sync.alignment.search import (
    LEAST_FRAMES,
    LEAST_ROTATION_DEG,
    SearchResult,
    beats,
    has_peak_within,
    search,
)
from carla_sync.geometry.transforms import Array

Verdict = Literal["aligned", "timing", "extrinsics", "undetermined"]
ALIGNED: Final = "aligned"
TIMING: Final = "timing"
EXTRINSICS: Final = "extrinsics"
UNDETERMINED: Final = "undetermined"

# Smaller corrections are within what edges can measure.
_LEAST_TRANSLATION_M, _LEAST_DELAY_S = 0.08, 0.008
_DEVIATIONS = 3.0
# Agreement means little unless an error of this size would have shown.
_SHOWN_DEG = 1.0
_LEAST_FEATURES = 50
_FEATURES_PER_FRAME = _LEAST_FEATURES // LEAST_FRAMES


@dataclass(frozen=True, eq=False)
class Judgement:
    """Holds a verdict on a camera's calibration, its reason, and the search that it rests on."""

    verdict: Verdict
    reason: str
    # None if there was nothing to search.
    search: SearchResult | None = None
    # Which faults would explain the overlay. With an undetermined verdict, either might.
    is_late: bool = False
    is_moved: bool = False
    # Mends the mount, if it is one of the usual mistakes.
    undo: Callable[[Array], Array] = lambda mount: mount

    @property
    def is_off(self) -> bool:
        return self.is_late or self.is_moved

    @property
    def is_clear(self) -> bool:
        return bool(self.search and self.search.is_clear)

    @property
    def correction(self) -> Array:
        return self.search.proven.correction if self.search else AS_GIVEN

    @property
    def camera_late_ms(self) -> float | None:
        return round(-1e3 * self.correction[DELAY], 1) if self.is_late else None


TOO_FEW_EDGES = Judgement(
    UNDETERMINED,
    "The data cannot tell, as the LiDAR sees almost no edges in the camera's view: it may be too "
    "sparse or short in range, the image small, or the scene bare.",
)


def has_edges(observation: Observation) -> bool:
    """Says whether a frame has enough edge features to be worth judging with others."""
    return len(observation.weight) >= _FEATURES_PER_FRAME


def judge(observations: Sequence[Observation]) -> Judgement:
    """Searches these frames for a correction, and says whether the calibration is at fault."""
    if sum(len(one.weight) for one in observations) < _LEAST_FEATURES:
        return TOO_FEW_EDGES
    found = search(observations)
    if not found.is_clear:
        reason = (
            "The data cannot tell: the LiDAR's edges line up with the image's no better than by "
            f"chance, with any rotation up to {SEARCH_DEG:g} degrees or delay up to "
            f"{MAX_DELAY_S * 1e3:g} ms. The LiDAR may be too sparse, the scene bare or dark, or "
            "the mount further off."
        )
        return Judgement(UNDETERMINED, reason, found)
    return _fault(observations, found) or _agreement(observations, found)


def is_aligned(observations: Sequence[Observation]) -> bool:
    """Says whether the verdict is `aligned`. It skips the full search for a mount that is far
    off."""
    is_near = bool(observations) and has_peak_within(observations, _SHOWN_DEG)
    return is_near and judge(observations).verdict == ALIGNED


def rules_out_faults(judgement: Judgement) -> bool:
    """Says whether the smallest rotation, translation and delay that count as faults all lie more
    than three standard deviations from the best fit, so that more frames would not find one."""
    found = judgement.search
    if judgement.verdict != ALIGNED or not (
        found and found.has_delay and found.can_fit_translation
    ):
        return False
    parts = ROTATION, TRANSLATION, [DELAY]
    sizes = np.array([np.linalg.norm(found.best.correction[part]) for part in parts])
    deviations = np.sqrt([np.linalg.norm(found.covariance[np.ix_(p, p)], 2) for p in parts])
    faults = np.radians(LEAST_ROTATION_DEG) + deviations[0], _LEAST_TRANSLATION_M, _LEAST_DELAY_S
    return bool((sizes + _DEVIATIONS * deviations < faults).all())


def unproven_delay_s(found: SearchResult | None) -> float:
    """Returns the time offset that fits best if it is large enough to be a fault, and otherwise 0.
    It has not been confirmed on held-out edges."""
    delay_s = float(found.best.correction[DELAY]) if found and found.has_delay else 0.0
    return delay_s if abs(delay_s) >= _LEAST_DELAY_S else 0.0


def _fault(observations: Sequence[Observation], found: SearchResult) -> Judgement | None:
    best, rotation = found.proven, found.best.correction[ROTATION]
    delay_s, mount = best.correction[DELAY], observations[0].exposure.mount
    translation_m = found.has_translation * distance_moved_m(
        mount, corrected(mount, best.correction)
    )
    least_s = max(_LEAST_DELAY_S, _DEVIATIONS * found.delay_deviation_s)
    is_late = bool(abs(delay_s) >= least_s) and beats(best.held_out, found.given.held_out)
    deviation_deg = found.rotation_deviation_deg(rotation)
    is_translated = translation_m >= _LEAST_TRANSLATION_M
    is_moved = is_translated or (found.improved and found.is_rotation_large)

    side = "late" if delay_s < 0 else "early"
    late = f"the camera's stamps are about {abs(delay_s) * 1e3:.0f} ms {side}"
    off_deg = f"{angle_deg(rotation):.1f} +/- {max(deviation_deg, 0.1):.1f}"
    moved = f"the mount is off by about {off_deg} degrees"
    moved += f" and {translation_m:.2f} m" if found.has_translation else ""
    verdict: Verdict = UNDETERMINED
    if is_late and is_moved:
        mended_by_time = (found.retimed.held_out - found.given.held_out).sum()
        mended_by_mount = (best.held_out - found.retimed.held_out).sum()
        verdict = TIMING if mended_by_time > mended_by_mount else EXTRINSICS
        reason = f"The timing and the mount are both wrong: {late}, and {moved}."
    elif is_late and unaided_delay_deviation_s(observations, best.correction) > abs(delay_s) / 2:
        reason = (
            f"The overlay is off, and the data cannot tell whether {late} or the mount is shifted "
            "along the road. Record a stop or a change of speed."
        )
    elif is_late:
        verdict, reason = TIMING, f"The error grows with speed: {late}."
    elif is_moved and is_translated and not any(one.exposure.velocity for one in observations):
        reason = (
            f"The overlay is off, and with no poses the data cannot tell whether {moved} or the "
            "vehicle moved between sweep and exposure."
        )
    elif is_moved:
        verdict, reason = EXTRINSICS, f"The error is the same in every frame: {moved}."
    else:
        return None
    reason += f" {wrong_intrinsics(found)}" if found.has_wrong_intrinsics else ""
    return Judgement(verdict, reason, found, is_late, is_moved)


def wrong_intrinsics(found: SearchResult) -> str:
    return (
        "The camera's focal length or distortion seems to be wrong, which moves the points by "
        f"about {found.lens_error_deg:.1f} degrees; `carla-sync calibrate camera` measures them."
    )


def _agreement(observations: Sequence[Observation], found: SearchResult) -> Judgement:
    if found.has_wrong_intrinsics:
        return Judgement(UNDETERMINED, wrong_intrinsics(found), found)
    rotation = found.best.correction[ROTATION]
    weakest = np.linalg.eigh(found.covariance[:3, :3])[1][:, -1]
    if _DEVIATIONS * found.rotation_deviation_deg(weakest) > _SHOWN_DEG:
        reason = (
            f"The data cannot tell: no error was found, but a rotation of {_SHOWN_DEG:g} degree "
            f"about the camera's {'xyz'[abs(weakest).argmax()]} axis could go unnoticed. More "
            "scenes would help."
        )
        return Judgement(UNDETERMINED, reason, found)
    if angle_deg(rotation) + _DEVIATIONS * found.rotation_deviation_deg(rotation) > _SHOWN_DEG:
        reason = (
            f"The data cannot tell: a rotation of {angle_deg(rotation):.1f} degrees fits best, but "
            "not clearly. More scenes would help."
        )
        return Judgement(UNDETERMINED, reason, found)
    translation_m = np.linalg.norm(found.best.correction[TRANSLATION])
    if translation_m >= _LEAST_TRANSLATION_M and found.rules_out_given(TRANSLATION):
        reason = (
            f"The data cannot tell: a translation of {translation_m:.2f} m fits best, but it takes "
            f"{LEAST_FRAMES} different scenes to show that."
        )
        return Judgement(UNDETERMINED, reason, found)
    said = ["No other time offset or transform fits the edges clearly better."]
    if not found.has_delay:
        said.append(f"Timing is untested, as {_why_no_delay(observations)}.")
    elif delay_s := unproven_delay_s(found):
        said.append(
            f"The stamps may be about {abs(delay_s) * 1e3:.0f} ms "
            f"{'late' if delay_s < 0 else 'early'}, but these frames do not prove it."
        )
    return Judgement(ALIGNED, " ".join(said), found)


def _why_no_delay(observations: Sequence[Observation]) -> str:
    if not any(one.exposure.velocity for one in observations):
        return "there are no poses"
    if not any(one.exposure.is_moving for one in observations):
        return "the vehicle stands still"
    if len(observations) < LEAST_FRAMES:
        return f"that needs at least {LEAST_FRAMES} frames"
    return "the vehicle moves too little"
