"""Maximises the edge alignment score by hill climbing, and refits it on parts of the image.

The score is a matched filter: a correction that scores z standard deviations above chance has a
likelihood of exp(z² / 2). A peak is a local maximum of the score. The likelihood weighs the peaks
against each other, and the data against the prior. Frames that repeat each other raise the score
and its noise alike, so they add nothing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import hadamard

from carla_sync.alignment.camera_poses import TRANSLATION
from carla_sync.alignment.score import COARSE_DEG, FINE_DEG, LENS, STRIPS, Observation, Score
from carla_sync.geometry.transforms import Array

MAX_DELAY_S = 0.2
# Corrections that lie further apart are on different peaks.
PEAK_WIDTH_DEG, PEAK_WIDTH_S = 0.6, 0.03
# The standard deviations that are assumed of the camera's clock, and of its focal length.
_POOR_CLOCK_S, _POOR_LENS = 0.1, 0.01
# The prior has the heavy tails of Student's distribution, since some initial transforms are far
# off.
_PRIOR_FREEDOM = 8
RANGES = np.array([*[0.1] * 3, *[1.0] * 3, MAX_DELAY_S, 0.1, 0.1])
# How far the features move with a step of the climb.
_STEPS_DEG = (0.16, 0.08, 0.04, 0.02, 0.01)
# The intrinsics count as wrong if freeing them gains this much log-likelihood. Chance would do that
# once in 10,000 times on a smooth score, and does it about once in 50 on this jagged one.
_WRONG_LENS_NATS = math.log(10_000)
# How far from the best position other starts are tried. At 10 m, it exceeds a peak's width.
_BESIDE_M = 0.15
# The part of a correction that moves the camera along its own axis.
_FORWARD = TRANSLATION[2]

_FOLDS = 8
# By fold, the strips that it leaves out.
_HELD_OUT = np.arange(STRIPS) % _FOLDS == np.arange(_FOLDS)[:, None]
# The strips' weights: in the fit itself, then in each fold's.
_TRAINING = np.vstack([np.ones(STRIPS), ~_HELD_OUT])
# Balanced half-samples. A fit to half of the strips differs from the fit to all by as much as that
# does from the truth, which unlike the jackknife also holds on a jagged score.
_SIGNS = hadamard(STRIPS)[1:] * (-1) ** np.arange(STRIPS - 1)[:, None]


class CorrectionFit(NamedTuple):
    """Holds a fitted correction and its cross-validation over strips of the image."""

    correction: Array
    # The correction that each fold found.
    by_fold: Array
    # Each strip's score under the correction that was fitted without that strip.
    held_out: Array

    @staticmethod
    def fixed(observations: Sequence[Observation], correction: Array) -> "CorrectionFit":
        scores = Score(observations, correction).at_centre()
        return CorrectionFit(correction, np.tile(correction, (_FOLDS, 1)), scores)

    def only(self, parts: list[int]) -> "CorrectionFit":
        """Returns the fit with all but these parts set to zero. The held-out scores do not
        change."""
        is_kept = np.isin(np.arange(7), parts)
        return self._replace(correction=self.correction * is_kept, by_fold=self.by_fold * is_kept)

    def gap_px(self, observations: Sequence[Observation]) -> float:
        """Returns the cross-validated mean distance in pixels from depth edges to image edges. Each
        edge is projected with the correction that was fitted without its strip of the image."""
        folds = list(zip(self.by_fold, _HELD_OUT, strict=True))
        gaps_px = np.concatenate([one.gaps_px(*fold) for one in observations for fold in folds])
        return float(gaps_px.mean()) if len(gaps_px) else math.nan


class Peaks(NamedTuple):
    """Holds K local maxima of the score, the best first: their corrections, and their K x STRIPS
    scores for each strip of the image, minus the prior's penalty."""

    corrections: Array
    scores: Array

    @staticmethod
    def ranked(corrections: Array, scores: Array) -> "Peaks":
        order = np.argsort(-scores.sum(axis=1), kind="stable")
        return Peaks(corrections[order], scores[order])

    def disagreement(self) -> Array:
        """Lets each half of the image choose the maximum that scores best on it, and returns the
        covariance of those choices about the best maximum."""
        offsets = self.corrections[(self.scores @ (1 + _SIGNS.T)).argmax(axis=0)]
        offsets = offsets - self.corrections[0]
        return offsets.T @ offsets / len(offsets)


class Refits(NamedTuple):
    """Summarises the refits of one correction on halves of the image."""

    # The mean is steadier than the peak of a jagged score.
    mean: Array
    # Their covariance, with the change that freeing the intrinsics would make.
    spread: Array
    # The parts of the correction that were fitted, and the standard deviations assumed of all.
    free: list[int]
    prior: Array
    # How far wrong intrinsics move a typical feature. It is 0 unless they are shown to be wrong.
    lens_error_deg: float = 0.0
    # The two numbers of LENS, if the mean allows for them.
    lens_error: Array | None = None


class Fitter:
    """Fits the `free` parts of a correction by climbing the score under a prior."""

    def __init__(self, observations: Sequence[Observation], free: list[int], nat: float) -> None:
        """Prepares a fit. `nat` is the gain in score that makes a correction e times as likely."""
        self._observations, self._free, self._nat = observations, free, nat
        # The standard deviations that are assumed of the start. Its rotation may be anything.
        position_m = observations[0].exposure.position_deviation_m
        self._prior = np.array([*[np.inf] * 3, *[position_m] * 3, _POOR_CLOCK_S])
        if LENS[0] in free:
            self._prior = np.append(self._prior, [_POOR_LENS] * len(LENS))

    def cost(self, corrections: Array) -> Array:
        """Returns the penalty that the prior takes from each correction's score."""
        squares = np.square(corrections / self._prior).sum(axis=-1)
        return self._nat * _PRIOR_FREEDOM / 2 * np.log1p(squares / _PRIOR_FREEDOM)

    def peaks(self, guesses: Sequence[Array] | Array) -> Peaks:
        ends, scores, whole = [], [], _TRAINING[:1]
        for guess in guesses:
            score = Score(self._observations, guess)
            near = self._climb(score, guess[None], whole, _STEPS_DEG[:1], COARSE_DEG)
            (end,) = self._climb(score, near, whole, _STEPS_DEG[1:3])
            ends.append(end)
            scores.append(score.under((end - guess)[None])[0] - self.cost(end) / STRIPS)
        return Peaks.ranked(np.array(ends), np.array(scores))

    def with_peaks_beside(self, peaks: Peaks) -> Peaks:
        """Climbs also from four positions beside, above and below the best peak, each rotated so
        that it moves the features least. Lines along the road, such as rails and kerbs, can match
        their neighbours from there, and no change of the rotation alone would find that."""
        best, steps = peaks.corrections[0], np.zeros((4, 7))
        metric = Score(self._observations, best).metric
        steps[:, 3:5] = _BESIDE_M * np.vstack([np.eye(2), -np.eye(2)])
        steps[:, :3] = -np.linalg.lstsq(metric[:3, :3], metric[:3] @ steps.T, rcond=None)[0].T
        return Peaks.ranked(*map(np.concatenate, zip(peaks, self.peaks(best + steps), strict=True)))

    def fit(self, peaks: Peaks) -> CorrectionFit:
        """Refines the score's best local maximum and cross-validates it. Each fold chooses among
        the maxima for itself, so one that is high by chance fails on the held-out strips."""
        choices = (peaks.scores @ _TRAINING.T).argmax(axis=0)
        ends, scores = peaks.corrections[choices], np.empty(_TRAINING.shape)
        for choice in set(choices):
            of, score = choices == choice, Score(self._observations, peaks.corrections[choice])
            ends[of] = self._climb(score, ends[of], _TRAINING[of], _STEPS_DEG[2:])
            scores[of] = score.under(ends[of] - score.centre)
        return CorrectionFit(ends[0], ends[1:], (scores[1:] * _HELD_OUT).sum(axis=0))

    def refits(self, peak: Array) -> Refits:
        """Refits a correction on halves of the image's strips. Each half also shifts the prior, so
        that what the data leaves open keeps the prior's uncertainty and passes it on to the
        rotation."""
        signs = _SIGNS[:, [3, 5, 9, 14, 6, 11][: len(peak) - 3]]
        assumed = np.pad(signs * self._prior[3:], ((0, 0), (3, 0)))
        score = Score(self._observations, np.pad(peak[:7], (0, len(peak) - 7)))
        starts = np.tile(peak, (len(_SIGNS), 1))
        ends = self._climb(score, starts, 1.0 + _SIGNS, _STEPS_DEG[:4], assumed=assumed)
        changes, free = (ends - peak)[:, :7], [part for part in self._free if part not in LENS]
        return Refits(ends.mean(axis=0)[:7], changes.T @ changes / len(ends), free, self._prior[:7])

    def refits_with_lens(self, peak: Array) -> Refits:
        """Refits a correction, and allows for wrong intrinsics. A focal length that is 1% off would
        otherwise pass for some 20 cm of translation along the camera's axis. Only many scenes, with
        edges at many ranges, can tell the two apart."""
        fitter = Fitter(self._observations, self._free + LENS, self._nat)
        start = np.pad(peak, (0, len(LENS)))
        score = Score(self._observations, start)
        whole = np.ones((2, STRIPS))
        # A large error is out of reach of the fine score, and a small one is lost in the coarse.
        rough = fitter._climb(score, start[None], whole, _STEPS_DEG[:2], COARSE_DEG)
        ends = fitter._climb(score, np.vstack([start, rough]), whole, _STEPS_DEG[1:])
        tried = np.vstack([start, ends])
        totals = score.under(tried - start).sum(axis=1) - fitter.cost(tried)
        end = tried[totals.argmax()]
        refits, change, error_rad = self.refits(peak), end[:7] - peak, 0.0
        if totals.max() - totals[0] > _WRONG_LENS_NATS * self._nat:
            error_rad = math.sqrt(end[LENS] @ score.metric[np.ix_(LENS, LENS)] @ end[LENS])
        # A fit with more freedom is noisier, so it is used only if it differs by more than noise.
        if error_rad and change[_FORWARD] ** 2 > 4 * refits.spread[_FORWARD, _FORWARD]:
            refits = fitter.refits(end)._replace(lens_error=end[LENS])
            # Two numbers describe a wrong lens only roughly, so the fit without them stays within
            # two standard deviations.
            change /= 2
        spread = refits.spread + np.outer(change, change)
        return refits._replace(spread=spread, lens_error_deg=math.degrees(error_rad))

    def _climb(
        self,
        score: Score,
        starts: Array,
        weights: Array,
        steps_deg: Sequence[float],
        blur_deg: float = FINE_DEG,
        assumed: Array | float = 0.0,
    ) -> Array:
        """Hill-climbs from each starting correction, and returns where each climb ends. Each has
        its own row of `weights`, with a weight for each strip of the image. Steps go along the
        principal axes of the features' motion, and so follow the valleys where a rotation, a
        translation and a delay nearly cancel."""
        free, scales, size = self._free, RANGES[self._free], len(self._prior)
        # In a direction that moves nothing, the first step is as long as the prior is wide.
        widths = self._prior.clip(max=0.1)
        metric = score.metric + np.diag(math.radians(_STEPS_DEG[0]) / widths) ** 2
        values, axes = np.linalg.eigh(metric[np.ix_(free, free)] * np.outer(scales, scales))
        steps = np.zeros((2 * len(free) + 1, size))
        steps[1:, free] = np.vstack([(axes / np.sqrt(values)).T * scales * s for s in (1, -1)])
        ends, assumed = starts.copy(), np.broadcast_to(assumed, starts.shape)
        for step_deg in steps_deg:
            rising = np.arange(len(ends))
            for _ in range(10):
                tried = ends[rising, None] + math.radians(step_deg) * steps
                tried[..., 3:] = tried[..., 3:].clip(-RANGES[3:size], RANGES[3:size])
                scores = score.under(tried.reshape(-1, size) - score.centre, blur_deg)
                totals = (scores.reshape(len(rising), -1, STRIPS) * weights[rising, None]).sum(2)
                best = (totals - self.cost(tried - assumed[rising, None])).argmax(axis=1)
                ends[rising] = tried[np.arange(len(rising)), best]
                if not len(rising := rising[best > 0]):
                    break
        return ends
