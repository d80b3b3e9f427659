"""LiDAR to camera with no target: the mount and delay under which cues and images agree best."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from carla_sync.alignment.agreement import (
    COARSE_DEG,
    FINE_DEG,
    NO_CHANGE,
    STRIPS,
    Agreement,
    Sighting,
    turns,
)
from carla_sync.alignment.corrections import DELAY, MAX_DELAY_S, SHIFT, TURN
from carla_sync.alignment.shots import Rates
from carla_sync.calibration import uncertainty
from carla_sync.calibration.held_out import compare
from carla_sync.calibration.uncertainty import Kind, Uncertainty, change_between, changed
from carla_sync.geometry.transforms import Array

REACH_DEG = 4.0
FOLDS = 8
# With fewer frames, a shift or a delay would only soak up the quirks of one scene.
LEAST_FRAMES = 5
_DELAY_LIMIT_S = 0.01
# The best of thousands of wrong turns lies this many deviations above the rest.
_CHANCE_DEVIATIONS = 4.5
# A fit past the rim shows that the start was out of reach, so it must pass what only one in a
# thousand searches of 4,000 wrong turns does.
_PAST_RIM_DEVIATIONS = 5.0
_GRID_STEP_DEG, _PEAKS, _PEAK_WIDTH_DEG, _COARSE_FRAMES = 0.4, 4, 0.9, 6
# How far the cues move with a step of the search, and how exactly they can be placed at best.
_STEPS_DEG, _FLOOR_DEG = (0.16, 0.08, 0.04, 0.02, 0.01, 0.005), 0.02
# What is assumed of a translation that is kept as given.
_GIVEN_M = 0.03
_RANGES = np.array([*[0.1] * 3, *[1.0] * 3, MAX_DELAY_S])


class Estimate(NamedTuple):
    camera_from_lidar: Array
    # Added to the camera's time.
    delay_s: float

    def after(self, change: Array) -> "Estimate":
        return Estimate(changed(self.camera_from_lidar, change), self.delay_s + float(change[6]))

    def since(self, start: "Estimate") -> Array:
        change = change_between(start.camera_from_lidar, self.camera_from_lidar)
        return np.append(change, self.delay_s - start.delay_s)


class Look(NamedTuple):
    sighting: Sighting
    # Camera from LiDAR through the vehicle's motion, if the estimate is right.
    pose: Callable[[Estimate], Array]
    rates: Rates | None


class _Fit(NamedTuple):
    estimate: Estimate
    # For each fold, the estimate made without the strips whose number leaves that remainder.
    without_fold: list[Estimate]
    # Each strip's score under the estimate that did not see it.
    held_out: Array
    covariance: Array


@dataclass(frozen=True, eq=False)
class SceneResult:
    # The start, unless it was improved on.
    estimate: Estimate
    # The given transform, with the delay that suits it best if one was fitted.
    start: Estimate
    without_fold: list[Estimate]
    uncertainty: Uncertainty
    # None if the delay is not determined.
    delay_deviation_s: float | None
    moved_translation: bool
    start_score: float
    held_out_score: float
    improved: bool
    beats_chance: bool
    # Whether it holds on unseen edges, and is clear of the best that a wrong start would find. If
    # not, it may be any distance from the truth, and has no deviations.
    stands_out: bool


def refine(looks: Sequence[Look], camera_from_lidar: Array) -> SceneResult:
    start = Estimate(camera_from_lidar, 0.0)
    is_many = len(looks) >= LEAST_FRAMES
    moves = is_many and any(look.rates and look.rates.is_moving for look in looks)
    fit = _fit(looks, _peaks(looks, start, with_delay=True), TURN + DELAY) if moves else None
    if fit and fit.covariance[6, 6] <= _DELAY_LIMIT_S**2:
        # A wrong clock is no fault of the transform.
        retimed = _fit(looks, [start, start._replace(delay_s=fit.estimate.delay_s)], DELAY)
        free, start, at_start = TURN + DELAY, retimed.estimate, retimed.held_out
    else:
        free, at_start = TURN, _Field(looks, start).under(NO_CHANGE)[0]
        fit = _fit(looks, _peaks(looks, start, with_delay=False), free)

    moved = False
    if is_many:
        fit, moved = _with_translation(looks, fit, free, start)
    peak_height, start_height = _heights(looks, fit.estimate, start)
    is_high = peak_height > _CHANCE_DEVIATIONS
    # A sparse frame can fail the paired test, and still show a peak that the start misses.
    was_lost = start_height < peak_height / 2 and at_start.sum() < fit.held_out.sum()
    improved = _beats(fit.held_out, at_start) or bool(is_high and was_lost)
    in_reach = math.degrees(np.linalg.norm(fit.estimate.since(start)[TURN])) <= REACH_DEG
    holds = _beats(fit.held_out, np.zeros(STRIPS))
    stands_out = holds and (is_high if in_reach else peak_height > _PAST_RIM_DEVIATIONS)

    covariance = fit.covariance
    if not improved:
        covariance = covariance + np.outer(*[fit.estimate.since(start)] * 2)
    knows_delay = stands_out and DELAY[0] in free and covariance[6, 6] <= _DELAY_LIMIT_S**2
    unknown: list[Kind] = [] if stands_out else ["rotation"]
    if not (stands_out and is_many):
        unknown.append("translation")
    return SceneResult(
        estimate=fit.estimate if improved else start,
        start=start,
        without_fold=fit.without_fold,
        uncertainty=Uncertainty(covariance[:6, :6], unknown=unknown),
        delay_deviation_s=math.sqrt(covariance[6, 6]) if knows_delay else None,
        moved_translation=moved and improved,
        start_score=float(at_start.sum()) / len(looks),
        held_out_score=float(fit.held_out.sum()) / len(looks),
        improved=improved,
        beats_chance=is_high or (holds and in_reach),
        stands_out=stands_out,
    )


def _with_translation(
    looks: Sequence[Look], fit: _Fit, free: list[int], start: Estimate
) -> tuple[_Fit, bool]:
    """The fit, and whether its translation moved. One that is kept is in doubt by the shift."""
    shifted = _fit(looks, [fit.estimate], sorted(free + SHIFT))
    shift_m, spread = shifted.estimate.since(start)[SHIFT], shifted.covariance[3:6, 3:6]
    if (
        shift_m @ np.linalg.solve(spread, shift_m) > 4**2
        and _beats(shifted.held_out, fit.held_out)
        and _heights(looks, shifted.estimate, start)[0] > _CHANCE_DEVIATIONS
    ):
        return shifted, True
    covariance = fit.covariance.copy()
    covariance[3:6, 3:6] = spread + np.outer(shift_m, shift_m)
    return fit._replace(covariance=covariance), False


class _Field:
    """All frames around one estimate."""

    def __init__(self, looks: Sequence[Look], centre: Estimate) -> None:
        self.centre = centre
        self._parts = [Agreement(one.sighting, one.pose(centre), one.rates) for one in looks]
        # The ranges keep steps finite in a direction that moves nothing.
        self.metric = np.mean([part.metric for part in self._parts], axis=0)
        self.metric += np.diag(math.radians(_FLOOR_DEG) / _RANGES) ** 2

    def under(self, changes: Array, blur_deg: float = FINE_DEG) -> Array:
        return np.sum([part.under(changes, blur_deg) for part in self._parts], axis=0)

    def climb(self, free: list[int], strips: Array, steps_deg: Sequence[float]) -> Array:
        """The best change nearby. It steps along the principal axes of the cues' motion, and so
        follows the valleys where a turn, a shift and a delay nearly cancel."""
        scales = _RANGES[free]
        values, axes = np.linalg.eigh(self.metric[np.ix_(free, free)] * np.outer(scales, scales))
        steps = np.zeros((2 * len(free) + 1, 7))
        steps[1:, free] = np.vstack([(axes / np.sqrt(values)).T * scales * s for s in (1, -1)])
        change = np.zeros(7)
        for step_deg in steps_deg:
            for _ in range(10):
                tried = np.clip(change + math.radians(step_deg) * steps, -_RANGES, _RANGES)
                if not (best := (self.under(tried) @ strips).argmax()):
                    break
                change = tried[best]
        return change


def _peaks(looks: Sequence[Look], start: Estimate, *, with_delay: bool) -> list[Estimate]:
    """Where to climb from: the best places on a grid of turns, and each fold's own best."""
    few, grid = looks[:: math.ceil(len(looks) / _COARSE_FRAMES)], turns(REACH_DEG, _GRID_STEP_DEG)
    table = _Field(few, start).under(grid, COARSE_DEG)
    if with_delay:
        delays = np.outer(sorted(np.linspace(-1, 1, 81), key=abs), np.eye(7)[6] * MAX_DELAY_S)
        turned = (start, start.after(grid[table.sum(axis=1).argmax()]))
        scores = np.array([_Field(looks, one).under(delays, COARSE_DEG).sum(1) for one in turned])
        start = start.after(delays[scores.max(axis=0).argmax()])
        table = _Field(few, start).under(grid, COARSE_DEG)
    chosen: list[int] = []

    def is_new(index: int) -> bool:
        apart_rad = np.linalg.norm(grid[chosen] - grid[index], axis=1)
        return bool((apart_rad > math.radians(_PEAK_WIDTH_DEG)).all())

    while len(chosen) < _PEAKS:
        chosen.append(next(filter(is_new, np.argsort(-table.sum(axis=1), kind="stable"))))
    for fold in range(FOLDS):
        if is_new(index := int((table @ _training(fold)).argmax())):
            chosen.append(index)
    return [start.after(change) for change in grid[chosen]]


def _fit(looks: Sequence[Look], guesses: Sequence[Estimate], free: list[int]) -> _Fit:
    everything, ends = np.ones(STRIPS), []
    for guess in guesses:
        field = _Field(looks, guess)
        change = field.climb(free, everything, _STEPS_DEG[:3])
        ends.append((guess.after(change), field.under(change[None])[0]))
    scores = np.array([score for _, score in ends])
    fields: dict[int, _Field] = {}

    def best(strips: Array) -> tuple[Estimate, Array, Array]:
        if (peak := int((scores @ strips).argmax())) not in fields:
            fields[peak] = _Field(looks, ends[peak][0])
        field = fields[peak]
        change = field.climb(free, strips, _STEPS_DEG[1:])
        return field.centre.after(change), field.under(change[None])[0], field.metric

    estimate, _, metric = best(everything)
    folds = [best(_training(fold)) for fold in range(FOLDS)]
    models = [model for model, *_ in folds]
    spread = uncertainty.jackknife_covariance([model.since(estimate) for model in models])
    held_out = np.array([folds[strip % FOLDS][1][strip] for strip in range(STRIPS)])
    return _Fit(estimate, models, held_out, spread + _shared_covariance(metric, free))


def _shared_covariance(metric: Array, free: list[int]) -> Array:
    """What no fold shows: the limit of placing a cue, and the pull of a translation held fixed."""
    own = np.linalg.inv(metric[np.ix_(free, free)])
    pull = own @ metric[np.ix_(free, [axis for axis in SHIFT if axis not in free])] * _GIVEN_M
    covariance = np.zeros((7, 7))
    covariance[np.ix_(free, free)] = own * math.radians(_FLOOR_DEG) ** 2 + pull @ pull.T
    return covariance


def _heights(looks: Sequence[Look], estimate: Estimate, start: Estimate) -> list[float]:
    """The scores of both, in deviations above those of the turns around the estimate."""
    grid = turns(REACH_DEG, 2 * _GRID_STEP_DEG)
    scores = _Field(looks, estimate).under(grid, COARSE_DEG).sum(axis=1)
    both = np.array([scores[0], _Field(looks, start).under(NO_CHANGE, COARSE_DEG).sum()])
    return ((both - np.median(scores)) / (scores.std() or 1)).tolist()


def _training(fold: int) -> Array:
    return (np.arange(STRIPS) % FOLDS != fold).astype(float)


def _beats(scores: Array, others: Array) -> bool:
    filled = scores != others
    return bool(filled.any()) and compare(-others[filled], -scores[filled]).improved
