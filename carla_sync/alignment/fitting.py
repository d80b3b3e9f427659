"""Maximises the edge alignment score by hill climbing, and estimates the result's uncertainty.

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
from scipy.special import softmax

from carla_sync.alignment.camera_poses import DELAY, ROTATION, TRANSLATION
from carla_sync.alignment.score import COARSE_DEG, FINE_DEG, STRIPS, Observation, Score
from carla_sync.geometry.transforms import Array

MAX_DELAY_S = 0.2
# Corrections that lie further apart are on different peaks.
PEAK_WIDTH_DEG, PEAK_WIDTH_S = 0.6, 0.03
# The standard deviation that is assumed of the camera's clock.
_POOR_CLOCK_S = 0.1
# The prior has the heavy tails of Student's distribution, since some initial transforms are far
# off.
_PRIOR_FREEDOM = 8
_RANGES = np.array([*[0.1] * 3, *[1.0] * 3, MAX_DELAY_S])
# How far the features move with a step of the climb.
_STEPS_DEG = (0.16, 0.08, 0.04, 0.02, 0.01)
# Errors that all features share, so that no test between them can show: of the lens, and from beams
# that are wide and rings that are aimed a little off, as a share of the step between rays.
_FLOOR_RAD, _BIAS_PER_RAY_STEP = math.radians(0.025), 0.08
# Beams leave a LiDAR, and rays meet in a lens, about this far from the nominal origin.
_ORIGIN_M = 0.005
# The beams of common LiDARs diverge by about 3 milliradians.
_HALF_BEAM_RAD = 0.0015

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


class Fitter:
    """Fits the `free` parts of a correction by climbing the score under a prior."""

    def __init__(self, observations: Sequence[Observation], free: list[int], nat: float) -> None:
        """Prepares a fit. `nat` is the gain in score that makes a correction e times as likely."""
        self._observations, self._free, self._nat = observations, free, nat
        # The standard deviations that are assumed of the start. Its rotation may be anything.
        position_m = observations[0].exposure.position_deviation_m
        self._prior = np.array([*[np.inf] * 3, *[position_m] * 3, _POOR_CLOCK_S])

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
        order = np.argsort(-np.sum(scores, axis=1), kind="stable")
        return Peaks(np.array(ends)[order], np.array(scores)[order])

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

    def resampled(self, peak: Array, scenes: int = 1) -> tuple[Array, Array]:
        """Refits a correction on halves of the image's strips. Returns the mean of those fits,
        which is steadier than the peak of a jagged score, and the peak's covariance. Each
        half-sample also shifts the prior, so that what the data leaves open keeps the prior's
        uncertainty and passes it on to the rotation."""
        score, free = Score(self._observations, peak), np.ix_(self._free, self._free)
        assumed = np.pad(_SIGNS[:, [3, 5, 9, 14]] * self._prior[3:], ((0, 0), (3, 0)))
        starts = np.tile(peak, (len(_SIGNS), 1))
        ends = self._climb(score, starts, 1.0 + _SIGNS, _STEPS_DEG[:4], assumed=assumed)
        covariance = (ends - peak).T @ (ends - peak) / len(ends)
        information = score.metric / _FLOOR_RAD**2 + np.diag(self._prior**-2 + 1)
        floor = np.zeros((7, 7))
        floor[free] = np.linalg.inv(information[free])
        # A lens and a clock are wrong by the same angle and time at any range, so only a scene's
        # own depths can make that pass for a translation, and this averages out over the scenes.
        is_lasting = np.isin(np.arange(7), [*ROTATION, DELAY])
        covariance += np.where(np.outer(is_lasting, is_lasting), floor, floor / scenes)
        covariance[TRANSLATION, TRANSLATION] += _ORIGIN_M**2
        steps_rad = np.median([one.ray_steps_rad for one in self._observations], axis=0)
        covariance[(1, 0), (1, 0)] += (_BIAS_PER_RAY_STEP * steps_rad) ** 2
        return ends.mean(axis=0), covariance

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
        free, scales = self._free, _RANGES[self._free]
        # In a direction that moves nothing, the first step is as long as the prior is wide.
        widths = self._prior.clip(max=0.1)
        metric = score.metric + np.diag(math.radians(_STEPS_DEG[0]) / widths) ** 2
        values, axes = np.linalg.eigh(metric[np.ix_(free, free)] * np.outer(scales, scales))
        steps = np.zeros((2 * len(free) + 1, 7))
        steps[1:, free] = np.vstack([(axes / np.sqrt(values)).T * scales * s for s in (1, -1)])
        ends, assumed = starts.copy(), np.broadcast_to(assumed, starts.shape)
        for step_deg in steps_deg:
            rising = np.arange(len(ends))
            for _ in range(10):
                tried = ends[rising, None] + math.radians(step_deg) * steps
                tried[..., 3:] = tried[..., 3:].clip(-_RANGES[3:], _RANGES[3:])
                scores = score.under(tried.reshape(-1, 7) - score.centre, blur_deg)
                totals = (scores.reshape(len(rising), -1, STRIPS) * weights[rising, None]).sum(2)
                best = (totals - self.cost(tried - assumed[rising, None])).argmax(axis=1)
                ends[rising] = tried[np.arange(len(rising)), best]
                if not len(rising := rising[best > 0]):
                    break
        return ends


def secondary_peak_covariance(offsets: Array, heights: Array) -> Array:
    """Returns the covariance that the score's other local maxima add to a fit, from their offsets
    from the best one and their heights in standard deviations. Those within the best peak's own
    width do not count."""
    likelihoods = softmax(heights.clip(min=0) ** 2 / 2)
    is_secondary = np.linalg.norm(offsets[:, ROTATION], axis=1) > math.radians(PEAK_WIDTH_DEG)
    is_secondary |= abs(offsets[:, DELAY]) > PEAK_WIDTH_S
    return offsets.T * (likelihoods * is_secondary) @ offsets


def unproven_translation_covariance(observations: Sequence[Observation], peak: Array) -> Array:
    """Returns the covariance that the rotation gains if the fitted translation may be an artefact
    of the scene. It is sized so that the rotation which would take the translation's place lies two
    standard deviations away."""
    metric, deviations = Score(observations, peak).metric, np.zeros(7)
    moved = metric[np.ix_(ROTATION, TRANSLATION)] @ peak[TRANSLATION]
    deviations[ROTATION] = (
        np.linalg.lstsq(metric[np.ix_(ROTATION, ROTATION)], moved, rcond=None)[0] / 2
    )
    return np.outer(deviations, deviations)


def one_scene_covariance(observations: Sequence[Observation], peak: Array) -> Array:
    """Returns the covariance that the rotation gains when the translation is fitted to few scenes.

    Only the parallax between near and far edges tells a rotation from a translation. A wide beam
    moves all the edges of one object alike, which looks like parallax and which no resampling can
    show.
    """
    metric, prior_m = (
        Score(observations, peak).metric,
        observations[0].exposure.position_deviation_m,
    )
    coupling = np.linalg.lstsq(metric[:3, :3], metric[:3, 3:6], rcond=None)[0]
    parallax = metric[3:6, 3:6] - metric[3:6, :3] @ coupling
    translation = np.linalg.inv(parallax / _HALF_BEAM_RAD**2 + np.eye(3) / prior_m**2)
    return np.pad(coupling @ translation @ coupling.T, (0, 4))


def unaided_delay_deviation_s(observations: Sequence[Observation], peak: Array) -> float:
    """Returns the delay's standard deviation with no prior on the translation, which at a steady
    speed looks the same as a delay."""
    information = Score(observations, peak).metric / _FLOOR_RAD**2 + np.diag(_RANGES**-2)
    return math.sqrt(np.linalg.inv(information)[DELAY, DELAY])
