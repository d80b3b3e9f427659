"""How well a frame's cues agree with its image, under many small changes at once.

A change is seven numbers in the camera's axes: a turn of the LiDAR about its own origin in
radians, its shift in metres, and seconds added to the camera's time. Chance scores about zero.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from carla_sync.alignment.cues import LEVELS_PER_UNIT, ZERO_LEVEL, Cues, image_maps
from carla_sync.alignment.shots import Rates
from carla_sync.geometry.camera_model import NEAR_M, CameraModel
from carla_sync.geometry.transforms import Array, transform_points

STRIPS = 16
NO_CHANGE = np.zeros((1, 7))
# A wide blur lets a grid find the peak, and a narrow one places it.
COARSE_DEG, FINE_DEG = 0.2, 0.05
# An edge may lie anywhere between two rays.
_BLUR_PER_RAY_STEP = 0.3
_MOST_CUES = 6000
# remap takes fewer than 32,767 rows.
_SAMPLES_AT_ONCE = 32_000
_NUDGE = 1e-5


class Sighting:
    """One frame's cues and maps, which hold for any transform near the given one."""

    def __init__(
        self, cues: Cues, picture: Array, lens: CameraModel, pose: Array, blurs_deg: Sequence[float]
    ) -> None:
        """`pose` is camera from LiDAR."""
        cues = cues.strongest(_MOST_CUES)
        ends = (cues.xyz, cues.xyz + cues.across)
        pixels, ahead = (lens.project(transform_points(pose, xyz)) for xyz in ends)
        axis = abs(ahead - pixels).argmax(axis=1)
        across_px = (ahead - pixels)[np.arange(len(axis)), axis]
        steps_deg = np.degrees(2 * abs(across_px) / lens.focal_px)
        usual_deg = [np.median(steps_deg[axis == a]) if a in axis else 0 for a in (0, 1)]
        blurs = [np.hypot(blur, _BLUR_PER_RAY_STEP * np.diag(usual_deg)) for blur in blurs_deg]
        self.lens, self.xyz = lens, cues.xyz
        self.maps = dict(zip(blurs_deg, image_maps(picture, lens, blurs), strict=True))
        self.layer = axis + 2 * cues.is_signed
        self.weight = np.where(cues.is_signed, np.sign(across_px), 1) * cues.weight
        # Neighbours share their errors, so evidence is counted by upright strips of the image.
        self.strip = (pixels[:, 0] * STRIPS / lens.width).astype(int).clip(0, STRIPS - 1)


class Agreement:
    """A sighting around one transform, where pixels move in proportion to a change."""

    def __init__(self, sighting: Sighting, pose: Array, rates: Rates | None = None) -> None:
        lens, xyz = sighting.lens, transform_points(pose, sighting.xyz)
        xyz[:, 2] = np.maximum(xyz[:, 2], NEAR_M)
        velocity_m_s, angular_rad_s = rates or np.zeros((2, 3))
        moves = [
            *(np.cross(axis, xyz - pose[:3, 3]) for axis in np.eye(3)),
            *np.eye(3),
            -velocity_m_s - np.cross(angular_rad_s, xyz),
        ]
        pixels = lens.project(xyz)
        slopes = np.array([lens.project(xyz + _NUDGE * move) - pixels for move in moves]) / _NUDGE
        # 7 x 7: the weighted mean square by which a change moves the cues, in radians of view.
        share = abs(sighting.weight) / (abs(sighting.weight).sum() or 1)
        across = slopes[:, np.arange(len(xyz)), sighting.layer % 2] / lens.focal_px
        self.metric = across * share @ across.T
        self._maps, self._layers = sighting.maps, []
        by_strip = sighting.weight[:, None] * np.eye(STRIPS)[sighting.strip] / LEVELS_PER_UNIT
        scale = next(iter(self._maps.values())).scale
        terms = np.concatenate([slopes * scale, [(pixels + 0.5) * scale - 0.5]])
        for layer in np.unique(sighting.layer):
            of = sighting.layer == layer
            flat = terms[:, of].reshape(8, -1).astype(np.float32)
            self._layers.append((int(layer), flat, by_strip[of].astype(np.float32)))

    def under(self, changes: Array, blur_deg: float) -> Array:
        """K x STRIPS scores of K changes."""
        factors = np.column_stack([changes, np.ones(len(changes))]).astype(np.float32)
        scores = np.zeros((len(changes), STRIPS))
        for layer, terms, weights in self._layers:
            levels, batch = self._maps[blur_deg].layers[layer], _SAMPLES_AT_ONCE // len(weights)
            for first in range(0, len(changes), batch):
                places = (factors[first : first + batch] @ terms).reshape(-1, len(weights), 2)
                found = cv2.remap(levels, places, None, cv2.INTER_LINEAR, borderValue=ZERO_LEVEL)
                scores[first : first + batch] += (found - np.float32(ZERO_LEVEL)) @ weights
        return scores


def turns(reach_deg: float, step_deg: float) -> Array:
    """K changes that fill a ball, the smallest first."""
    count = int(reach_deg / step_deg)
    grid = step_deg * (np.indices([2 * count + 1] * 3).reshape(3, -1).T - count)
    size_deg = np.linalg.norm(grid, axis=1)
    kept = np.argsort(size_deg, kind="stable")[: (size_deg <= reach_deg).sum()]
    return np.pad(np.radians(grid[kept]), ((0, 0), (0, 4)))
