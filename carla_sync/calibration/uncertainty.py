"""Says how far a fit can be trusted: its standard deviations, the directions that the data does not
determine, and its error on held-out data.

A change of `a_from_b` is six numbers in the axes of frame a: a rotation vector in radians, which
rotates frame b about its own origin, then a translation in metres. Covariances are in the same
terms.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np
from scipy import stats
from scipy.spatial.transform import Rotation

from carla_sync.alignment.camera_poses import corrected
from carla_sync.alignment.search import CONFIDENCE, SIGNIFICANT, is_significant_gain
from carla_sync.geometry.transforms import Array

# With a larger standard deviation, a figure is no better than a tape measure and a spirit level.
ROTATION_LIMIT_DEG = 1.0
_TRANSLATION_LIMIT_M = 0.03

TransformPart = Literal["rotation", "translation"]
Item = TypeVar("Item")
Model = TypeVar("Model")


class Direction(NamedTuple):
    """Names an axis of rotation or translation, with the standard deviation along it."""

    kind: TransformPart
    # A unit vector in frame a.
    axis: Array
    # Degrees or metres. Infinite if nothing is known.
    deviation: float


class Estimate(NamedTuple):
    """Holds a fitted transform and time offset with their covariance, even if the result then keeps
    the initial transform."""

    sensor_from_lidar: Array
    # This is 7 x 7, for a change of the transform and then of the time offset.
    covariance: Array
    offset_s: float = 0.0


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """Holds a transform's covariance, and says which directions it leaves undetermined."""

    covariance: Array
    translation_limit_m: float = _TRANSLATION_LIMIT_M
    # The parts that nothing is known of, whatever the covariance says.
    unknown: Collection[TransformPart] = ()

    @property
    def rotation_deg(self) -> Array:
        return np.sqrt(self._part("rotation").diagonal())

    @property
    def translation_m(self) -> Array:
        return np.sqrt(self._part("translation").diagonal())

    @property
    def undetermined(self) -> list[Direction]:
        """Returns the principal axes along which the standard deviation exceeds its limit."""
        rotations = self._weak("rotation", ROTATION_LIMIT_DEG)
        return rotations + self._weak("translation", self.translation_limit_m)

    def rules_out(self, change: Array) -> bool:
        """Says whether a change to the transform is significant: its rotation or its translation
        lies outside the 99% confidence region."""
        return any(
            change[of] @ np.linalg.solve(self.covariance[of, of], change[of]) > SIGNIFICANT**2
            for kind, of in (("rotation", slice(0, 3)), ("translation", slice(3, 6)))
            if kind not in self.unknown
        )

    def off_by(self, change: Array) -> "Uncertainty":
        """Returns the uncertainty of a transform that differs from the fit by this change."""
        return replace(self, covariance=self.covariance + np.outer(change, change))

    def where_determined(self, found: Array, start: Array) -> Array:
        """Moves a fitted transform back to the initial one along each undetermined direction, where
        noise alone would otherwise carry it far."""
        for kind, axis, _ in self.undetermined:
            step, part = np.zeros(6), slice(0, 3) if kind == "rotation" else slice(3, 6)
            step[part] = axis * (axis @ change_between(found, start)[part])
            found = corrected(found, step)
        return found

    def _part(self, kind: TransformPart) -> Array:
        """Returns the 3 x 3 covariance of the rotation in degrees², or of the translation in m²."""
        if kind in self.unknown:
            return np.diag([np.inf] * 3)
        if kind == "rotation":
            return self.covariance[:3, :3] * np.degrees(1) ** 2
        return self.covariance[3:6, 3:6]

    def _weak(self, kind: TransformPart, limit: float) -> list[Direction]:
        is_unknown = np.isinf((part := self._part(kind)).diagonal())
        variances, axes = np.linalg.eigh(np.where(np.isinf(part), 0, part))
        return [Direction(kind, axis, np.inf) for axis in np.eye(3)[is_unknown]] + [
            Direction(kind, axis * np.sign(axis[abs(axis).argmax()]), float(np.sqrt(variance)))
            for variance, axis in zip(variances[::-1], axes.T[::-1], strict=True)
            if variance > limit**2
        ]


def change_between(start: Array, end: Array) -> Array:
    """Returns the rotation vector and the translation that take one transform to another."""
    rotation = Rotation.from_matrix(end[:3, :3] @ start[:3, :3].T).as_rotvec()
    return np.concatenate([rotation, end[:3, 3] - start[:3, 3]])


def jacobian(residuals: Callable[[Array], Array], at: Array, step: float = 1e-6) -> Array:
    """Returns the Jacobian of a function by central differences."""
    steps = step * np.eye(len(at))
    return np.column_stack([residuals(at + s) - residuals(at - s) for s in steps]) / (2 * step)


def covariance_of_fit(whitened_jacobian: Array) -> Array:
    """Returns a least-squares fit's covariance, for residuals of unit variance. A direction with no
    information gets a huge variance, where a pseudo-inverse would give it none."""
    information = whitened_jacobian.T @ whitened_jacobian
    scale = np.sqrt(np.maximum(information.diagonal(), 1e-12))
    values, vectors = np.linalg.eigh(information / np.outer(scale, scale))
    return (vectors / np.maximum(values, 1e-14)) @ vectors.T / np.outer(scale, scale)


def jackknife_covariance(estimates: Sequence[Array]) -> Array:
    """Returns the covariance from estimates that each left out one part of the data. Unlike a fit's
    own covariance, it shows errors that the residuals of one part have in common."""
    spread = np.array(estimates) - np.mean(estimates, axis=0)
    return spread.T @ spread * (len(spread) - 1) / len(spread)


def robust_deviation(errors: Array) -> Array:
    """Gives the standard deviation of each column from its median size, which outliers hardly
    move."""
    return np.asarray(np.median(abs(errors), axis=0) / stats.norm.ppf(0.75))


def at_least(covariance: Array, other: Array) -> Array:
    """Returns `covariance`, widened in each direction in which `other` is wider."""
    values, vectors = np.linalg.eigh(other - covariance)
    return covariance + (vectors * np.maximum(values, 0)) @ vectors.T


class HeldOut(Generic[Model]):
    """Cross-validates a fit: fits once for each fold without that fold's items, and then measures
    each item's error under the fit that left it out."""

    def __init__(
        self,
        items: Sequence[Item],
        fit: Callable[[list[Item]], Model],
        error: Callable[[Model, Item], float],
        max_folds: int = 20,
    ) -> None:
        folds = min(max_folds, len(items))
        self.models = [
            fit([item for i, item in enumerate(items) if i % folds != fold])
            for fold in range(folds)
        ]
        # One for each item, in order.
        self.errors = np.array([error(self.models[i % folds], x) for i, x in enumerate(items)])


def is_improvement(before: Array, after: Array, confidence: float = CONFIDENCE) -> bool:
    """Says whether the errors of the same items have fallen significantly, by a paired t-test."""
    return is_significant_gain(before - after, confidence)
