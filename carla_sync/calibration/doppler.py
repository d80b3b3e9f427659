"""Fits a radar's yaw to the range rates of the targets that stand still.

A range rate is a Doppler velocity. A static target approaches at the radar's own velocity along the
ray. The vehicle's motion gives that velocity in the vehicle's axes, so the range rates show how the
radar is rotated against them.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls
from scipy.spatial.transform import Rotation

from carla_sync.calibration.uncertainty import jackknife_covariance, jacobian
from carla_sync.geometry.transforms import Array, rigid

# The radar's speed over the vehicle's. Wheel odometry is off by a few percent at most, while
# traffic that keeps pace gives 0, and traffic that comes the other way about 2.
LEAST_SCALE, MOST_SCALE = 0.8, 1.25
# If one target in ten stands still, this many random pairs hold two such with 99.99% probability.
_TRIALS = math.ceil(math.log(1e-4) / math.log(1 - 0.1**2))
_TRIAL_DETECTIONS = 2000
# The noise that a fit starts from, which is that of a cheap radar, and the least that it reaches.
_FIRST_NOISE_M_S, _FIRST_NOISE_RAD, _LEAST_NOISE_M_S = 0.1, math.radians(1.0), 0.005
# The range rates of moving targets are taken to be spread evenly over this width.
_MOVING_SPREAD_M_S = 20.0
_PITCH_PRIOR_RAD = math.radians(5.0)
_ITERATIONS, _PARTS = 12, 10


class Detections(NamedTuple):
    """Holds radar detections with the vehicle's motion at each, one row each, in time order."""

    # Unit vectors in the vehicle's axes, as the initial mount puts them.
    rays: Array
    range_rate_m_s: Array
    # The velocity of the radar's initial position, in the vehicle's axes.
    velocity_m_s: Array
    yaw_rate_rad_s: Array

    def where(self, chosen: Array | slice) -> "Detections":
        return Detections(*(column[chosen] for column in self))


class DopplerFit(NamedTuple):
    """Holds a fitted radar mount, the radar's noise, and the share of targets that are static."""

    # The yaw and the pitch in radians to add to the initial mount, the scale of the speed, and the
    # metres to add along x and y. All but the yaw are there only so that they do not bias it.
    values: Array
    # The noise variances of the range rate (in m/s) and of the azimuth (in radians).
    variances: Array
    static_share: float

    @property
    def yaw_rad(self) -> float:
        return float(self.values[0])

    @property
    def scale(self) -> float:
        return float(self.values[2])

    def mount(self, initial: Array, *, is_reversed: bool) -> Array:
        """Returns the fitted vehicle_from_radar. `is_reversed` rotates it by 180 degrees, for a
        radar whose range rates have the opposite sign. The range rates alone cannot tell these two
        cases apart."""
        rotation = Rotation.from_euler("z", self.yaw_rad + math.pi * is_reversed).as_matrix()
        return rigid(rotation @ initial[:3, :3], initial[:3, 3] + (*self.values[3:], 0))


def first_fit(detections: Detections, position_prior_m: float) -> DopplerFit:
    """Finds the yaw by RANSAC, with no need for an initial value, and then refines it."""
    rng = np.random.default_rng(0)
    some = detections.where(rng.permutation(len(detections.rays))[:_TRIAL_DETECTIONS])
    # With the plane as complex numbers, a range rate is linear in the scale times e^(i yaw).
    rays, velocity = (xyz[:, 0] + 1j * xyz[:, 1] for xyz in (some.rays, some.velocity_m_s))
    terms = -rays * velocity.conj()
    slopes = np.column_stack([terms.real, -terms.imag])
    pairs = rng.integers(len(slopes), size=(_TRIALS, 2))
    trials = (np.linalg.pinv(slopes[pairs]) @ some.range_rate_m_s[pairs, None])[..., 0]
    trials = trials[:, 0] + 1j * trials[:, 1]
    trials = np.append(trials[(abs(trials) > LEAST_SCALE) & (abs(trials) < MOST_SCALE)], 1)
    misses_m_s = abs((trials[:, None] * terms).real - some.range_rate_m_s)
    is_static = misses_m_s < 2 * np.hypot(_FIRST_NOISE_M_S, _FIRST_NOISE_RAD * abs(velocity))
    best = trials[is_static.sum(axis=1).argmax()]
    values = np.array([np.angle(best), 0, abs(best), 0, 0])
    fit = DopplerFit(values, np.square([_FIRST_NOISE_M_S, _FIRST_NOISE_RAD]), 0.5)
    return refined(detections, fit, position_prior_m)[0]


def refined(
    detections: Detections,
    fit: DopplerFit,
    position_prior_m: float,
    *,
    fixes_scale: bool = False,
    iterations: int = _ITERATIONS,
) -> tuple[DopplerFit, Array]:
    """Refines a fit by estimating in turn which targets are static, their noise, and the mount.
    Also returns the covariance that independent noise would leave."""
    values, variances, share = fit
    scale_prior = 1e-6 if fixes_scale else MOST_SCALE - 1
    prior = np.array([np.inf, _PITCH_PRIOR_RAD, scale_prior, *[position_prior_m] * 2]) ** -2.0
    for _ in range(iterations):
        weights = static_probability(detections, DopplerFit(values, variances, share))
        share = float(weights.mean().clip(1e-3, 1 - 1e-3))
        misses_m_s, terms = residuals(detections, values)
        rows = np.sqrt(weights) / (terms @ variances)
        variances = nnls(terms * rows[:, None], misses_m_s**2 * rows)[0]
        variances[0] = max(variances[0], _LEAST_NOISE_M_S**2)

        # Dividing by the noise inside the derivative makes this an orthogonal regression. An
        # ordinary one would be biased by the noise of the azimuths, by up to a degree.
        def whitened(at: Array, variances: Array = variances) -> Array:
            misses_m_s, terms = residuals(detections, at)
            return misses_m_s / np.sqrt(terms @ variances)

        slopes = jacobian(whitened, values)
        covariance = np.linalg.inv(slopes.T * weights @ slopes + np.diag(prior + 1e-9))
        pull = slopes.T @ (weights * whitened(values)) + prior * (values - (0, 0, 1, 0, 0))
        values = values - covariance @ pull
    return DopplerFit(values, variances, share), covariance


def covariance_of(detections: Detections, fit: DopplerFit, position_prior_m: float) -> Array:
    """Returns the fit's covariance, widened by a jackknife over tenths of the drive. The jackknife
    shows errors that neighbouring scans share, such as those of the poses."""
    parts = np.arange(len(detections.rays)) * _PARTS // len(detections.rays)
    others = [
        refined(detections.where(parts != part), fit, position_prior_m, iterations=2)[0].values
        for part in range(_PARTS)
    ]
    own = refined(detections, fit, position_prior_m, iterations=1)[1]
    return own + jackknife_covariance(others)


def residuals(detections: Detections, values: Array) -> tuple[Array, Array]:
    """Returns each detection's residual in m/s: its range rate minus a static target's. Also
    returns the N x 2 factors by which the variances of the range rate and of the azimuth add up to
    the residual's variance."""
    yaw_rad, pitch_rad, scale, x_m, y_m = values
    rays = detections.rays @ Rotation.from_euler("zy", (yaw_rad, pitch_rad)).as_matrix().T
    velocity = detections.velocity_m_s + np.outer(detections.yaw_rate_rad_s, (-y_m, x_m, 0))
    along_m_s = scale * np.einsum("ij,ij->i", rays, velocity)
    across_m_s = scale * (rays[:, 0] * velocity[:, 1] - rays[:, 1] * velocity[:, 0])
    terms = np.column_stack([np.ones(len(rays)), across_m_s**2])
    return detections.range_rate_m_s + along_m_s, terms


def static_probability(detections: Detections, fit: DopplerFit) -> Array:
    """Returns the probability that each detection is of a static target."""
    misses_m_s, terms = residuals(detections, fit.values)
    variance = terms @ fit.variances
    static = fit.static_share * np.exp(-(misses_m_s**2) / variance / 2)
    static /= np.sqrt(math.tau * variance)
    return static / (static + (1 - fit.static_share) / _MOVING_SPREAD_M_S)
