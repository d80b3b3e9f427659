"""The correction of a camera's mount and time that scores best, and how far it can be trusted.

Every fit is made again without each eighth of the image. That gives its deviations, by the
jackknife, and its score on edges that it did not see.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from carla_sync.alignment.camera_poses import AS_GIVEN, DELAY, SHIFT, TURN, turn_deg
from carla_sync.alignment.score import (
    COARSE_DEG,
    GRID_STEP_DEG,
    SEARCH_DEG,
    STRIPS,
    TURN_GRID,
    Observation,
    Score,
    turns,
)
from carla_sync.geometry.transforms import Array

MAX_DELAY_S, PAN_TILT_DEG = 0.2, 8.0
# With fewer frames, a shift or a delay would only soak up the quirks of one scene.
LEAST_FRAMES = 5
# A delay with a larger deviation is undetermined.
DELAY_LIMIT_S = 0.01
# The best of thousands of wrong turns lies this many deviations above the rest.
_CHANCE_DEVIATIONS = 4.5
# A fit past the grid shows that the start was out of reach, so it must pass what only one in a
# thousand searches of 4,000 wrong turns does.
_PAST_GRID_DEVIATIONS = 5.0
_CONFIDENCE, _SHIFT_DEVIATIONS = 0.95, 4.0
_PEAKS, _PEAK_WIDTH_DEG, _GRID_FRAMES = 4, 0.9, 6
# How far the features move with a step of the climb, and how exactly they can be placed at best.
_STEPS_DEG, _FLOOR_DEG = (0.16, 0.08, 0.04, 0.02, 0.01, 0.005), 0.02
# What is assumed of a translation that is kept as given.
_GIVEN_M = 0.03
_RANGES = np.array([*[0.1] * 3, *[1.0] * 3, MAX_DELAY_S])

_FOLDS = 8
# By fold, the strips that it leaves out.
_HELD_OUT = np.arange(STRIPS) % _FOLDS == np.arange(_FOLDS)[:, None]
# The strips' weights: in the fit itself, then in each fold's.
_TRAINING = np.vstack([np.ones(STRIPS), ~_HELD_OUT])
_SURROUNDING_TURNS = turns(SEARCH_DEG, 2 * GRID_STEP_DEG)
_PANS_AND_TILTS = np.array(
    [turn for turn in turns(PAN_TILT_DEG, 0.5) if not turn[2] and turn_deg(turn) > SEARCH_DEG]
)
_DELAYS = np.outer(sorted(np.linspace(-1, 1, 81), key=abs), np.eye(7)[DELAY] * MAX_DELAY_S)


class CorrectionFit(NamedTuple):
    correction: Array
    # The correction that each fold found.
    by_fold: Array
    # Each strip's score under the correction that did not see it.
    held_out: Array
    covariance: Array
    # The error of the turn that all folds share, so that no test between them can show it.
    bias_deg: float = 0.0

    @property
    def delay_deviation_s(self) -> float:
        return math.sqrt(self.covariance[DELAY, DELAY])

    def gap_px(self, observations: Sequence[Observation]) -> float:
        """The mean of the depth edges, each under the correction that did not see it."""
        folds = list(zip(self.by_fold, _HELD_OUT, strict=True))
        gaps_px = np.concatenate([one.gaps_px(*fold) for one in observations for fold in folds])
        return float(gaps_px.mean()) if len(gaps_px) else math.nan


@dataclass(frozen=True, eq=False)
class SearchResult:
    best: CorrectionFit
    given: CorrectionFit
    # The given mount with the delay that suits it best, if the data determines a delay.
    retimed: CorrectionFit
    # With the translation free too, whether or not that helped. None with too few frames.
    shifted: CorrectionFit | None
    # Whether the best mount beats the given one. A wrong clock is no fault of the mount.
    improved: bool
    beats_chance: bool
    # Whether it holds on unseen edges, and is clear of the best that a wrong start would find. If
    # not, it may be any distance from the truth, and its deviations mean nothing.
    is_clear: bool

    @property
    def has_delay(self) -> bool:
        return self.retimed is not self.given

    @property
    def has_shift(self) -> bool:
        return self.best is self.shifted


def search(observations: Sequence[Observation]) -> SearchResult:
    """Small errors are the likelier, so large pans and tilts are tried only if none is clear."""
    near = _search(observations, TURN_GRID)
    if near.is_clear:
        return near
    far = _search(observations, _PANS_AND_TILTS)
    return far if far.is_clear and turn_deg(far.best.correction) > SEARCH_DEG else near


def best_mount(observations: Sequence[Observation], result: SearchResult) -> CorrectionFit:
    """The best that the mount can do with the time as given."""
    if not result.has_delay:
        return result.best
    on_time = np.append(result.best.correction[:DELAY], 0)
    return _fit(observations, [AS_GIVEN, on_time], TURN + SHIFT if result.has_shift else TURN)


def beats(scores: Array, others: Array) -> bool:
    """By a paired t-test over the strips that hold features."""
    gains = (scores - others)[scores != others]
    if len(gains) < 2:
        return False
    standard_error = gains.std(ddof=1) / math.sqrt(len(gains))
    return bool(gains.mean() > stdtrit(len(gains) - 1, _CONFIDENCE) * standard_error)


def _search(observations: Sequence[Observation], grid: Array) -> SearchResult:
    scores = Score(observations).at_centre()
    given = retimed = CorrectionFit(AS_GIVEN, np.zeros((_FOLDS, 7)), scores, np.zeros((7, 7)))
    is_many = len(observations) >= LEAST_FRAMES
    best, free = None, [*TURN, DELAY]
    if is_many and any(one.exposure.is_moving for one in observations):
        best = _fit(observations, _peaks(observations, grid, _delay(observations, grid)), free)
    if best and best.delay_deviation_s <= DELAY_LIMIT_S:
        delayed = np.eye(7)[DELAY] * best.correction
        retimed = _fit(observations, [AS_GIVEN, delayed], [DELAY])
    else:
        best, free = _fit(observations, _peaks(observations, grid, AS_GIVEN), TURN), TURN

    shifted = _fit(observations, [best.correction], sorted(free + SHIFT)) if is_many else None
    if shifted:
        best = _with_translation(observations, best, shifted)
    height, given_height = _heights(observations, best.correction, retimed.correction)
    is_high = height > _CHANCE_DEVIATIONS
    # A sparse frame can fail the paired test, and still show a peak that the given mount misses.
    was_lost = given_height < height / 2 and retimed.held_out.sum() < best.held_out.sum()
    is_better = beats(best.held_out, retimed.held_out) or bool(is_high and was_lost)
    on_grid = turn_deg(best.correction) <= SEARCH_DEG
    holds = beats(best.held_out, np.zeros(STRIPS))
    return SearchResult(
        best,
        given,
        retimed,
        shifted,
        improved=is_better and (best is shifted or turn_deg(best.correction) > best.bias_deg),
        beats_chance=is_high or (holds and on_grid),
        is_clear=holds and (is_high if on_grid else height > _PAST_GRID_DEVIATIONS),
    )


def _with_translation(
    observations: Sequence[Observation], kept: CorrectionFit, shifted: CorrectionFit
) -> CorrectionFit:
    """The better of the two. A translation that is kept is in doubt by the shift."""
    shift_m, spread = shifted.correction[SHIFT], shifted.covariance[3:6, 3:6]
    if (
        shift_m @ np.linalg.solve(spread, shift_m) > _SHIFT_DEVIATIONS**2
        and beats(shifted.held_out, kept.held_out)
        and _heights(observations, shifted.correction, AS_GIVEN)[0] > _CHANCE_DEVIATIONS
    ):
        return shifted
    covariance = kept.covariance.copy()
    covariance[3:6, 3:6] = spread + np.outer(shift_m, shift_m)
    return kept._replace(covariance=covariance)


def _grid_scores(observations: Sequence[Observation], grid: Array, centre: Array) -> Array:
    few = observations[:: math.ceil(len(observations) / _GRID_FRAMES)]
    if grid is TURN_GRID and not centre.any():
        return np.sum([one.grid_scores for one in few], axis=0)
    return Score(few, centre).under(grid, COARSE_DEG)


def _delay(observations: Sequence[Observation], grid: Array) -> Array:
    """The best of a row of delays, with the mount as given or with the grid's best turn."""
    turned = grid[_grid_scores(observations, grid, AS_GIVEN).sum(axis=1).argmax()]
    scores = [Score(observations, c).under(_DELAYS, COARSE_DEG).sum(1) for c in (AS_GIVEN, turned)]
    return _DELAYS[np.max(scores, axis=0).argmax()]


def _peaks(observations: Sequence[Observation], grid: Array, centre: Array) -> Array:
    """Where to climb from: the best places on the grid, and each fold's own best."""
    table = _grid_scores(observations, grid, centre)
    chosen: list[int] = []

    def is_new(index: int) -> bool:
        apart_rad = np.linalg.norm(grid[chosen] - grid[index], axis=1)
        return bool((apart_rad > math.radians(_PEAK_WIDTH_DEG)).all())

    while len(chosen) < _PEAKS:
        chosen.append(next(filter(is_new, np.argsort(-table.sum(axis=1), kind="stable"))))
    for index in (table @ _TRAINING.T).argmax(axis=0):
        if is_new(index):
            chosen.append(index)
    return centre + grid[chosen]


def _fit(
    observations: Sequence[Observation], guesses: Sequence[Array] | Array, free: list[int]
) -> CorrectionFit:
    """Each fold chooses among the peaks for itself, so that a rival widens the deviations."""
    peaks, peak_scores = np.array(guesses), np.empty((len(guesses), STRIPS))
    for peak, scores in zip(peaks, peak_scores, strict=True):
        changes, scores[:] = _climb(Score(observations, peak), free, _TRAINING[:1], _STEPS_DEG[:3])
        peak += changes[0]
    choices = (peak_scores @ _TRAINING.T).argmax(axis=0)
    around = {choice: Score(observations, peaks[choice]) for choice in set(choices)}
    ends, end_scores = peaks[choices], np.empty(_TRAINING.shape)
    for choice, score in around.items():
        of = choices == choice
        changes, end_scores[of] = _climb(score, free, _TRAINING[of], _STEPS_DEG[1:])
        ends[of] += changes
    jackknife = np.cov(ends[1:].T, bias=True) * (_FOLDS - 1)
    shared = _shared_covariance(_metric(around[choices[0]]), free)
    held_out = (end_scores[1:] * _HELD_OUT).sum(axis=0)
    bias_deg = math.degrees(math.sqrt(shared[:3, :3].trace()))
    return CorrectionFit(ends[0], ends[1:], held_out, jackknife + shared, bias_deg)


def _climb(
    score: Score, free: list[int], training: Array, steps_deg: Sequence[float]
) -> tuple[Array, Array]:
    """For each row of weights, the best change nearby and its scores. Steps go along the principal
    axes of the features' motion, and so follow the valleys where a turn, a shift and a delay
    nearly cancel."""
    scales = _RANGES[free]
    values, axes = np.linalg.eigh(_metric(score)[np.ix_(free, free)] * np.outer(scales, scales))
    steps = np.zeros((2 * len(free) + 1, 7))
    steps[1:, free] = np.vstack([(axes / np.sqrt(values)).T * scales * side for side in (1, -1)])
    changes = np.zeros((len(training), 7))
    for step_deg in steps_deg:
        rising = np.arange(len(training))
        for _ in range(10):
            tried = (changes[rising, None] + math.radians(step_deg) * steps).clip(-_RANGES, _RANGES)
            scores = score.under(tried.reshape(-1, 7)).reshape(len(rising), -1, STRIPS)
            best = (scores * training[rising, None]).sum(axis=2).argmax(axis=1)
            changes[rising] = tried[np.arange(len(rising)), best]
            if not len(rising := rising[best > 0]):
                break
    return changes, score.under(changes)


def _metric(score: Score) -> Array:
    """The ranges keep steps and deviations finite in a direction that moves nothing."""
    return score.metric + np.diag(math.radians(_FLOOR_DEG) / _RANGES) ** 2


def _shared_covariance(metric: Array, free: list[int]) -> Array:
    """What no fold shows: the limit of placing a feature, and the pull of a fixed translation."""
    own = np.linalg.inv(metric[np.ix_(free, free)])
    pull = own @ metric[np.ix_(free, [axis for axis in SHIFT if axis not in free])] * _GIVEN_M
    covariance = np.zeros((7, 7))
    covariance[np.ix_(free, free)] = own * math.radians(_FLOOR_DEG) ** 2 + pull @ pull.T
    return covariance


def _heights(observations: Sequence[Observation], peak: Array, other: Array) -> list[float]:
    """The scores of both corrections, in deviations above those of the turns around the peak."""
    scores = Score(observations, peak).under(_SURROUNDING_TURNS, COARSE_DEG).sum(axis=1)
    both = np.array([scores[0], Score(observations, other).at_centre(COARSE_DEG).sum()])
    return ((both - np.median(scores)) / (scores.std() or 1)).tolist()
