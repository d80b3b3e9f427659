"""Estimates the errors of a fitted correction that refitting it on parts of the image cannot
show: those that all features share, and those from choosing the wrong peak of the score."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from carla_sync.alignment.camera_poses import DELAY, ROTATION, TRANSLATION
from carla_sync.alignment.fitting import PEAK_WIDTH_DEG, PEAK_WIDTH_S, RANGES, Refits
from carla_sync.alignment.score import Observation, Score
from carla_sync.geometry.transforms import Array

# Errors that all features share, so that no test between them can show: of the lens, and from beams
# that are wide and rings that are aimed a little off, as a share of the step between rays.
_FLOOR_RAD, _BIAS_PER_RAY_STEP = math.radians(0.025), 0.08
# Beams leave a LiDAR, and rays meet in a lens, about this far from the nominal origin.
_ORIGIN_M = 0.005
# The beams of common LiDARs diverge by about 3 milliradians.
_HALF_BEAM_RAD = 0.0015


def refit_covariance(observations: Sequence[Observation], refits: Refits, scenes: int) -> Array:
    """Returns the covariance of a correction from the spread of its refits, plus the errors that
    all features share.

    One scene's own depths can make a shared error pass for any mix of rotation and translation,
    and that averages out over the scenes. A clock's offset does not, nor do the tilt and the roll
    that come from badly aimed rings. The rotation about the LiDAR's own axis rests on its precise
    azimuths, so that has a lasting error only if the intrinsics are wrong.
    """
    free, shared = np.ix_(refits.free, refits.free), np.zeros((7, 7))
    information = Score(observations, refits.mean).metric / _FLOOR_RAD**2
    shared[free] = np.linalg.inv((information + np.diag(refits.prior**-2 + 1))[free])
    steps_rad = np.median([one.ray_steps_rad for one in observations], axis=0)
    shared[(1, 0), (1, 0)] += (_BIAS_PER_RAY_STEP * steps_rad) ** 2

    lasting = np.diag(np.isin(np.arange(7), [*ROTATION, DELAY]).astype(float))
    if not refits.lens_error_deg:
        # A cloud's z axis is the LiDAR's own, or the vehicle's if several were merged.
        up = observations[0].exposure.mount[:3, 2]
        lasting[:3, :3] -= np.outer(up, up)
    covariance = refits.spread + shared / scenes + lasting @ shared @ lasting * (1 - 1 / scenes)
    least = np.maximum(covariance[TRANSLATION, TRANSLATION], _ORIGIN_M**2)
    covariance[TRANSLATION, TRANSLATION] = least
    return covariance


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
    information = Score(observations, peak).metric / _FLOOR_RAD**2 + np.diag(RANGES[:7] ** -2)
    return math.sqrt(np.linalg.inv(information)[DELAY, DELAY])
