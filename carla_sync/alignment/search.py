"""Searches for the best correction of a camera's mount and time, and says how certain it is.

The translation is always fitted, since an error in it would otherwise pass for a rotation. It is
only believed when enough different scenes show it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, stdtrit

from carla_sync.alignment.brightness import brightness_deviations
from carla_sync.alignment.camera_poses import (
    AS_GIVEN,
    DELAY,
    ROTATION,
    TAPE_MEASURE_M,
    TRANSLATION,
    angle_deg,
)
from carla_sync.alignment.covariance import (
    refit_covariance,
    secondary_peak_covariance,
    unproven_translation_covariance,
)
from carla_sync.alignment.fitting import (
    MAX_DELAY_S,
    PEAK_WIDTH_DEG,
    PEAK_WIDTH_S,
    CorrectionFit,
    Fitter,
)
from carla_sync.alignment.score import (
    GRID_STEP_DEG,
    ROTATION_GRID,
    SEARCH_DEG,
    STRIPS,
    Observation,
    Score,
    count_scenes,
    rotation_grid,
)
from carla_sync.geometry.transforms import Array

PAN_TILT_DEG = 8.0
# It takes this many frames to fit a delay, and this many scenes to fit a translation. With fewer,
# either would only absorb one scene's quirks.
LEAST_FRAMES = 5
# Smaller rotations are within what edges can measure.
LEAST_ROTATION_DEG = 0.3
# A figure with a larger standard deviation is undetermined.
DELAY_LIMIT_S, ROTATION_LIMIT_DEG = 0.01, 1.0
# The best of thousands of wrong rotations lies this many standard deviations above the rest.
_CHANCE_DEVIATIONS = 4.5
# In a sparse frame one search in twenty passes that by chance. So a fit must also pass this, with
# what the surfaces' brightness adds.
_SURE_DEVIATIONS = 6.2
# A fit beyond the searched grid means that the initial transform was too far off for the search, so
# it must score this much higher to be believed.
_PAST_GRID_DEVIATIONS = 0.5
# Three numbers of unit variance pass this length once in a hundred times.
SIGNIFICANT = math.sqrt(chdtri(3, 0.01))
CONFIDENCE = 0.95
# Even the best calibrations are off by 0.05 degrees and 5 mm on each axis. A given transform is not
# replaced for an error of that size.
SOUND_COVARIANCE = np.diag(np.repeat([math.radians(0.05), 0.005], 3) ** 2)
_PEAKS, _GRID_FRAMES = 4, 6
# These are the usual periods of spinning LiDARs, clockwise and the other way.
_SPIN_PERIODS_S = (0.1, -0.1, 0.05, -0.05)
# The best of them must be twenty times as likely as none.
_SPIN_NATS = math.log(20)

_EVERYTHING = [*ROTATION, *TRANSLATION, DELAY]
_COARSE_GRID = rotation_grid(SEARCH_DEG, 2 * GRID_STEP_DEG)
# Roll moves features less than pan and tilt do, so a few values of it serve.
_FAR_GRID = np.array(
    [
        rotation + np.radians(roll_deg) * np.eye(7)[2]
        for rotation in rotation_grid(PAN_TILT_DEG, 0.5)
        if not rotation[2] and angle_deg(rotation) > SEARCH_DEG
        for roll_deg in (0, -2.5, 2.5, -5, 5)
    ]
)
_DELAYS = np.outer(sorted(np.linspace(-1, 1, 81), key=abs), np.eye(7)[DELAY] * MAX_DELAY_S)
_GRID_DELAYS = np.outer((-0.8, -0.4, 0.4, 0.8), np.eye(7)[DELAY] * MAX_DELAY_S)


@dataclass(frozen=True, eq=False)
class SearchResult:
    """Holds the best correction that a search found, and the evidence for it."""

    best: CorrectionFit
    given: CorrectionFit
    # The given mount with the delay that suits it best, if the data determines a delay.
    retimed: CorrectionFit
    # The best correction's covariance, from noise, secondary peaks and errors that all edges share.
    covariance: Array
    # How many of the frames differ from each other.
    scenes: int
    # By how many standard deviations the best correction lies above chance.
    height: float
    beats_chance: bool
    # Whether it holds on held-out edges, and beats both the secondary peaks and the best that
    # chance would find. If not, it may be any distance from the truth, and its covariance means
    # nothing.
    is_clear: bool
    # The score that makes a correction e times as likely.
    nat: float
    # How far wrong intrinsics move a typical feature. It is 0 unless they are shown to be wrong.
    lens_error_deg: float = 0.0

    @property
    def has_delay(self) -> bool:
        return self.retimed is not self.given

    @property
    def delay_deviation_s(self) -> float:
        return math.sqrt(self.covariance[DELAY, DELAY])

    @property
    def can_fit_translation(self) -> bool:
        """Says whether there are enough different scenes to determine a translation."""
        return self.scenes >= LEAST_FRAMES

    @property
    def has_wrong_intrinsics(self) -> bool:
        """Says whether the intrinsics are off by as much as a rotation that counts as a fault."""
        return self.lens_error_deg >= LEAST_ROTATION_DEG

    @property
    def has_translation(self) -> bool:
        return self.can_fit_translation and self.rules_out_given(TRANSLATION)

    @property
    def improved(self) -> bool:
        """Says whether the given mount is shown to be wrong. A wrong time offset alone does not
        count."""
        # With few scenes, a small rotation may be a quirk of theirs.
        is_believed = self.can_fit_translation or self.is_rotation_large
        return self.has_translation or (self.rules_out_given(ROTATION) and is_believed)

    @property
    def is_rotation_large(self) -> bool:
        """Says whether the best rotation exceeds the least that edges can measure, by at least one
        standard deviation."""
        rotation = self.best.correction[ROTATION]
        return angle_deg(rotation) >= LEAST_ROTATION_DEG + self.rotation_deviation_deg(rotation)

    @property
    def proven(self) -> CorrectionFit:
        """Returns the best correction with only the parts that are significant."""
        if not self.improved:
            return self.retimed if self.is_clear else self.given
        return self.best.only(
            ROTATION + TRANSLATION * self.has_translation + [DELAY] * self.has_delay
        )

    def rotation_deviation_deg(self, axis: Array) -> float:
        """Returns the standard deviation of the best rotation about one axis."""
        unit = axis / (np.linalg.norm(axis) or 1)
        return math.degrees(math.sqrt(unit @ self.covariance[:3, :3] @ unit))

    def rules_out_given(self, part: list[int]) -> bool:
        change = self.best.correction[part]
        covariance = self.covariance[:6, :6] + SOUND_COVARIANCE
        distance = change @ np.linalg.solve(covariance[np.ix_(part, part)], change)
        is_better = self.best.held_out.sum() > self.retimed.held_out.sum()
        return bool(self.is_clear and is_better and distance > SIGNIFICANT**2)


def search(observations: Sequence[Observation]) -> SearchResult:
    """Finds the correction that scores best. Small errors are the likelier, so large pans and tilts
    are tried only if no small one is significant on the edge score alone. A weak maximum nearby may
    come from one part of the scene that still fits although the mount is far off."""
    near = _search(observations, ROTATION_GRID)
    if near.is_clear and near.height > _SURE_DEVIATIONS:
        return near
    far = _search(observations, _FAR_GRID)
    is_better = far.is_clear and (far.height > near.height or not near.is_clear)
    return far if is_better and angle_deg(far.best.correction) > SEARCH_DEG else near


def has_peak_within(observations: Sequence[Observation], reach_deg: float) -> bool:
    """Says whether a coarse search finds one of its best rotations within `reach_deg` of the given
    mount."""
    starts = _separate_best(ROTATION_GRID, _grid_scores(observations, ROTATION_GRID, AS_GIVEN))
    return min(map(angle_deg, starts)) <= reach_deg + GRID_STEP_DEG


def best_mount(observations: Sequence[Observation], result: SearchResult) -> CorrectionFit:
    """Returns the best correction of the mount alone, with the time as given."""
    if not result.has_delay:
        return result.best
    fitter = Fitter(observations, ROTATION + TRANSLATION, result.nat)
    return fitter.fit(fitter.peaks([AS_GIVEN, result.best.only(ROTATION + TRANSLATION).correction]))


def spin_period_s(observations: Sequence[Observation], result: SearchResult) -> float | None:
    """Finds the spin period that best de-skews clouds with no point times. Returns None if they fit
    best as they are. Skew would otherwise pass for a sideways translation of the mount."""
    if any(o.has_point_times for o in observations):
        return None

    def scores(period_s: float) -> Array:
        fitter = Fitter([one.deskewed(period_s) for one in observations], _EVERYTHING, result.nat)
        return fitter.peaks([result.best.correction]).scores[0]

    by_period = {period_s: scores(period_s) for period_s in _SPIN_PERIODS_S}
    best_s = max(by_period, key=lambda period_s: by_period[period_s].sum())
    best, as_recorded = by_period[best_s], scores(0)
    is_likelier = best.sum() > as_recorded.sum() + _SPIN_NATS * result.nat
    return best_s if is_likelier and beats(best, as_recorded) else None


def beats(scores: Array, others: Array) -> bool:
    """Says whether one correction's scores, one for each strip of the image, are significantly
    higher than another's. Strips with equal scores, such as empty ones, do not count."""
    return is_significant_gain((scores - others)[scores != others])


def is_significant_gain(gains: Array, confidence: float = CONFIDENCE) -> bool:
    """Says whether the mean gain is above zero by a one-sided t-test, which needs two gains."""
    if len(gains) < 2:
        return False
    standard_error = gains.std(ddof=1) / math.sqrt(len(gains))
    return bool(gains.mean() > stdtrit(len(gains) - 1, confidence) * standard_error)


def _search(observations: Sequence[Observation], grid: Array) -> SearchResult:
    is_timed = len(observations) >= LEAST_FRAMES and any(o.exposure.is_moving for o in observations)
    few = observations[:: math.ceil(len(observations) / _GRID_FRAMES)]
    likeliest, *others = _timed_guesses(few, grid) if is_timed else [AS_GIVEN]
    centre = likeliest * np.eye(7)[DELAY]
    # A few frames may prefer a delay by chance, so the time as given always competes.
    others = [*others[:1], AS_GIVEN] if abs(centre[DELAY]) > PEAK_WIDTH_S else others[:1]
    table, scenes = _grid_scores(few, grid, centre), count_scenes(observations)
    # The slope of z² / 2 against the score. Chance grows with the root of the number of scenes.
    nat = table.var() / max(table.max(), 1e-9) * len(observations) / max(scenes, len(few))
    fitter = Fitter(observations, _EVERYTHING if is_timed else ROTATION + TRANSLATION, nat)
    peaks = fitter.peaks([*(centre + _separate_best(grid, table)), *others])
    is_varied, disagreement = scenes >= LEAST_FRAMES, np.zeros((7, 7))
    if is_varied and observations[0].exposure.position_deviation_m > TAPE_MEASURE_M:
        peaks = fitter.with_peaks_beside(peaks)
        disagreement = peaks.disagreement()
    best = fitter.fit(peaks)

    # Secondary peaks matter where scenes are few, and then more frames of them add nothing.
    seen, around = (observations, _COARSE_GRID) if is_varied else (few, ROTATION_GRID)
    scores = _grid_scores(seen, around, best.correction)
    heights = (scores - np.median(scores)) / (scores.std() or 1)
    totals = peaks.scores.sum(axis=1).clip(min=1e-9)
    height = heights[0] * totals[0] / (totals[0] + fitter.cost(best.correction))
    offsets = peaks.corrections - best.correction
    refits = (fitter.refits_with_lens if is_varied else fitter.refits)(best.correction)
    if refits.lens_error is not None:
        # Otherwise the given mount would be blamed for the lens, or a delay fitted to hide it.
        observations = [one.changed(lens_error=refits.lens_error) for one in observations]
        fitter = Fitter(observations, refits.free, nat)
        best = fitter.fit(fitter.peaks([refits.mean]))
    best = best._replace(correction=refits.mean)
    covariance = refit_covariance(observations, refits, scenes if is_varied else 1)
    covariance += disagreement + secondary_peak_covariance(around, heights)
    covariance += secondary_peak_covariance(offsets, height * totals / totals[0])
    if not is_varied:
        covariance += unproven_translation_covariance(observations, best.correction)

    given = retimed = CorrectionFit.fixed(observations, AS_GIVEN)
    if is_timed and covariance[DELAY, DELAY] <= DELAY_LIMIT_S**2:
        timer = Fitter(observations, [DELAY], nat)
        retimed = timer.fit(timer.peaks([AS_GIVEN, best.only([DELAY]).correction]))
    if is_timed and abs(best.correction[DELAY]) > DELAY_LIMIT_S:
        # The best of n times as many tries has a square that is 2 ln n higher by chance alone.
        height = math.sqrt(max(max(height, 0) ** 2 - 2 * math.log(len(_DELAYS)), 0))
    on_grid, is_high = angle_deg(best.correction) <= SEARCH_DEG, height > _CHANCE_DEVIATIONS
    holds = beats(best.held_out, np.zeros(STRIPS))
    is_alone = np.linalg.eigvalsh(covariance[:3, :3])[-1] <= math.radians(ROTATION_LIMIT_DEG) ** 2
    return SearchResult(
        best,
        given,
        retimed,
        covariance,
        scenes,
        height,
        beats_chance=bool(is_high or (holds and on_grid)),
        is_clear=bool(holds and is_alone and is_sure(few, best.correction, height)),
        nat=nat,
        lens_error_deg=refits.lens_error_deg,
    )


def is_sure(
    observations: Sequence[Observation], peak: Array, height: float, tries: float = 1
) -> bool:
    """Says whether the correction `peak` scores too well to be chance, given that it is the best of
    `tries` searches. `height` is its score in standard deviations above chance."""
    bar = math.sqrt(_SURE_DEVIATIONS**2 + 2 * math.log(tries))
    height -= _PAST_GRID_DEVIATIONS * (angle_deg(peak) > SEARCH_DEG)
    if _CHANCE_DEVIATIONS < height <= bar:
        height += brightness_deviations(observations, peak)
    return height > bar


def _grid_scores(observations: Sequence[Observation], grid: Array, centre: Array) -> Array:
    if grid is ROTATION_GRID and not centre.any():
        return np.sum([one.grid_scores for one in observations], axis=0)
    return Score(observations, centre).coarse_totals(grid)


def _timed_guesses(observations: Sequence[Observation], grid: Array) -> list[Array]:
    """Returns starting points for the search, the best first and no two at one delay: the given
    mount and the grid's best rotation, each at its best delay. A long delay hides that rotation, so
    under a mount that seems wrong the grid is tried at several delays."""

    def best_rotation(delay: Array) -> Array:
        return grid[_grid_scores(observations, grid, delay).argmax()]

    mounts = [AS_GIVEN, best_rotation(AS_GIVEN)]
    if grid is ROTATION_GRID and angle_deg(mounts[-1]) > PEAK_WIDTH_DEG:
        mounts += map(best_rotation, _GRID_DELAYS)
    rows = np.array([_grid_scores(observations, _DELAYS, mount) for mount in mounts])
    guesses: list[Array] = []
    for place in np.argsort(-rows.max(axis=1), kind="stable"):
        guess = mounts[place] + _DELAYS[rows[place].argmax()]
        if all(abs(guess - other)[DELAY] > PEAK_WIDTH_S for other in guesses):
            guesses.append(guess)
    return guesses


def _separate_best(grid: Array, scores: Array) -> Array:
    """Returns the best points of the grid to start hill climbing from, far enough apart to lead to
    different maxima."""
    chosen, is_open = [], np.ones(len(grid), bool)
    for _ in range(_PEAKS):
        chosen.append(grid[np.where(is_open, scores, -np.inf).argmax()])
        is_open &= np.linalg.norm(grid - chosen[-1], axis=1) > math.radians(1.5 * PEAK_WIDTH_DEG)
    return np.array(chosen)
