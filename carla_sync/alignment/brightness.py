"""Checks a fit by the mutual information of LiDAR intensity and image brightness.

The search never optimises this measure, so a fit whose edges line up by chance does no better here
than any other.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from scipy.special import entr

from carla_sync.alignment.score import CHANCE_SHIFTS_DEG, COARSE_DEG, Observation
from carla_sync.dataset.lidars.sweeps import INTENSITY_FIELDS
from carla_sync.geometry.transforms import Array, transform_points

_BINS, _MOST_POINTS = 8, 10_000
# A spread of fewer nats is only rounding, as where every point has one intensity.
_LEAST_SPREAD = 1e-6


def brightness_deviations(observations: Sequence[Observation], correction: Array) -> float:
    """Returns by how many standard deviations the mutual information of LiDAR intensity and image
    brightness exceeds its value when the points are deliberately misplaced."""
    shifts_deg = np.vstack([(0, 0), CHANCE_SHIFTS_DEG])
    nats = np.sum([_information(one, correction, shifts_deg) for one in observations], axis=0)
    return float((nats[0] - np.median(nats)) / max(nats.std(), _LEAST_SPREAD))


def _information(observation: Observation, correction: Array, shifts_deg: Array) -> Array:
    lens, pose, _ = observation.exposure.view(correction)
    seen = lens.in_view(transform_points(pose, observation.sweep.xyz))
    intensity = observation.sweep.field(*INTENSITY_FIELDS)
    if intensity is None or not len(seen.indices):
        return np.zeros(len(shifts_deg))
    kept = slice(None, None, math.ceil(len(seen.indices) / _MOST_POINTS))
    per_deg = lens.focal_px * math.radians(1)
    grey = cv2.cvtColor(observation.picture_bgr, cv2.COLOR_BGR2GRAY)
    grey = cv2.blur(grey, (int(COARSE_DEG * per_deg) | 1,) * 2)
    pixels = np.rint(seen.pixels[kept] + per_deg * shifts_deg[:, None]).astype(int)
    u, v = np.moveaxis(pixels.clip(0, (lens.width - 1, lens.height - 1)), 2, 0)
    # Drivers scale intensity as they like, so its bins are made equally full.
    levels = np.nan_to_num(intensity[seen.indices[kept]].astype(float), posinf=0, neginf=0)
    bins = np.searchsorted(np.quantile(levels, np.arange(1, _BINS) / _BINS), levels)
    pairs = _BINS * bins + grey[v, u] // (256 // _BINS)
    counts = np.array([np.bincount(row, minlength=_BINS**2) for row in pairs])
    joint = counts.reshape(-1, _BINS, _BINS) / pairs.shape[1]
    apart = sum(entr(joint.sum(axis)).sum(axis=1) for axis in (1, 2))
    return apart - entr(joint).sum(axis=(1, 2))
