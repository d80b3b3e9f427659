"""Computes average precision as the nuScenes and COCO benchmarks define it.

Both match detections to objects greedily, the most confident first. They differ in what counts as
near, in how they break ties, and in how they take the area under the precision-recall curve.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from carla_sync.geometry.transforms import Array

UNMATCHED = -1
_RECALLS = np.linspace(0, 1, 101)
# nuScenes counts only the part of the curve above this precision, and above this recall.
_NUSCENES_FLOOR = 0.1


@dataclass(frozen=True)
class Metric:
    """Defines how a benchmark matches detections to objects and computes average precision."""

    name: str
    thresholds: Sequence[float]
    # The index of the threshold that tells right from wrong in pictures.
    usual: int
    # Gives the indices of scores, the most confident first.
    rank: Callable[[Array], Array]
    # Takes D detections, N objects and T thresholds. Gives T x D x N costs of pairing them, which
    # are infinite where they are too far apart.
    costs: Callable[[Array, Array, Array], Array]
    # Takes the recall and the precision after each detection.
    area: Callable[[Array, Array], float]
    last_object_wins_ties: bool = False
    # This limits the detections of one class in one frame.
    most_detections: int | None = None

    def match(self, detections: Array, scores: Array, objects: Array) -> Array:
        """Matches one class's D detections in a frame to its objects, at each of T thresholds.
        Returns T x D object indices, with UNMATCHED for a false positive."""
        found = np.full((len(self.thresholds), len(detections)), UNMATCHED)
        order = np.arange(len(objects))[:: -1 if self.last_object_wins_ties else 1]
        costs = self.costs(detections, objects[order], np.reshape(self.thresholds, (-1, 1, 1)))
        ranked = self.rank(scores)
        for detection in ranked[np.isfinite(costs[:, ranked]).any(axis=(0, 2))]:
            is_found = np.isfinite(costs[:, detection]).any(axis=1)
            best = costs[is_found, detection].argmin(axis=1)
            found[is_found, detection] = order[best]
            costs[is_found, :, best] = np.inf
        return found

    def average_precisions(self, scores: Array, is_hit: Array, object_count: int) -> list[float]:
        """Returns one class's AP at each threshold, from T x D hits in frame order."""
        if not len(scores):
            return [0.0] * len(self.thresholds)
        hits = is_hit[:, self.rank(scores)].cumsum(axis=1)
        return [self.area(row / object_count, row / np.arange(1, len(row) + 1)) for row in hits]


def _centre_distances(detections: Array, objects: Array, thresholds_m: Array) -> Array:
    """Returns the horizontal distances between 4 x 4 box poses, or infinity if too far."""
    distances_m = np.linalg.norm(detections[:, None, :2, 3] - objects[:, :2, 3], axis=2)
    return np.where(distances_m < thresholds_m, distances_m, np.inf)


def _negative_ious(detections: Array, objects: Array, thresholds: Array) -> Array:
    """Returns minus the IoU of each pair of boxes, or infinity if it is below the threshold. Boxes
    are left, top, width and height."""
    corner, size = detections[:, None, :2], detections[:, None, 2:]
    far_corner = np.minimum(corner + size, objects[:, :2] + objects[:, 2:])
    shared = (far_corner - np.maximum(corner, objects[:, :2])).clip(min=0).prod(axis=2)
    union = size.prod(axis=2) + objects[:, 2:].prod(axis=1) - shared
    ious = np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)
    return np.where(ious >= thresholds, -ious, np.inf)


def _area_above_floor(recall: Array, precision: Array) -> float:
    sampled = np.interp(_RECALLS, recall, precision, right=0)[round(100 * _NUSCENES_FLOOR) + 1 :]
    return min(float((sampled - _NUSCENES_FLOOR).clip(min=0).mean() / (1 - _NUSCENES_FLOOR)), 1.0)


def _area_under_envelope(recall: Array, precision: Array) -> float:
    best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
    return float(np.append(best_from_here, 0)[np.searchsorted(recall, _RECALLS)].mean())


# Equal scores are common, so each benchmark's own order among them is kept.
NUSCENES = Metric(
    "nuscenes",
    thresholds=(0.5, 1.0, 2.0, 4.0),
    usual=2,
    rank=lambda scores: np.argsort(scores, kind="stable")[::-1],
    costs=_centre_distances,
    area=_area_above_floor,
)
COCO = Metric(
    "coco",
    thresholds=np.linspace(0.5, 0.95, 10).tolist(),
    usual=0,
    rank=lambda scores: np.argsort(-scores, kind="stable"),
    costs=_negative_ious,
    area=_area_under_envelope,
    last_object_wins_ties=True,
    most_detections=100,
)
