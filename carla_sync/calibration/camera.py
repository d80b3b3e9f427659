"""`calibrate camera`: intrinsics from views of a checkerboard."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from carla_sync.calibration.board_pose import board_pose
from carla_sync.calibration.held_out import HeldOut
from carla_sync.calibration.lens_fit import LensFit, first_guess, fit_lens
from carla_sync.calibration.pattern import Pattern
from carla_sync.calibration.uncertainty import at_least, jackknife_covariance
from carla_sync.calibration.views import Ledger, View
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array

MODELS = {"pinhole": "plumb_bob", "fisheye": "equidistant"}
PARAMETERS = ("fx", "fy", "cx", "cy")

# More views cost time, and add little.
_MAX_VIEWS = 40
_FOLDS = 10
_MIN_COVERAGE = 0.5
_GOOD_RMS_PX = 1.0
_OUTLIER_RATIO = 4
# Both models fit a narrow lens, and more programs read the pinhole.
_FISHEYE_GAIN = 0.9
# Of the focal length.
_DEVIATION_LIMIT = 0.02
_MIN_TILT_DEG = 10


@dataclass(frozen=True, eq=False)
class CameraResult:
    fit: LensFit
    views: Sequence[View]
    # Of the fit's parameters.
    deviations: Array
    undetermined: Sequence[str]
    # For each view, under a lens fitted without it.
    held_out_px: Array
    # The share of the image inside the corners' outline.
    coverage: float

    @property
    def rms_px(self) -> float:
        return float(np.sqrt(np.mean(self.fit.rms_px**2)))

    @property
    def held_out_rms_px(self) -> float:
        return float(np.sqrt(np.mean(self.held_out_px**2)))


def calibrate_camera(
    views: Sequence[View], pattern: Pattern, kind: str | None, ledger: Ledger
) -> CameraResult:
    """`kind` is a key of MODELS, or None for the one that fits."""
    views = _most_varied(_of_one_size(views, ledger), pattern, ledger)
    ledger.require(len(views), "use images of one size, from one camera")
    corners_px = [view.corners_px for view in views]
    fits = [
        fit_lens(*first_guess(model, views[0].image_size, pattern, corners_px), pattern, corners_px)
        for model in ([MODELS[kind]] if kind else MODELS.values())
    ]
    fit = fits[int(np.median(fits[-1].rms_px) < _FISHEYE_GAIN * np.median(fits[0].rms_px))]

    def refit(kept: list[int]) -> LensFit:
        return fit_lens(fit.lens, fit.poses[kept], pattern, [views[i].corners_px for i in kept])

    while fit.rms_px.max() > max(_OUTLIER_RATIO * np.median(fit.rms_px), _GOOD_RMS_PX):
        worst = int(fit.rms_px.argmax())
        ledger.left_out[views[worst].name] = "its corners fit far worse than the other views'"
        kept = [i for i in range(len(views)) if i != worst]
        ledger.require(len(kept), "take more, sharper views of a flat board")
        fit, views = refit(kept), [views[i] for i in kept]
    held_out = HeldOut(
        range(len(views)), refit, lambda f, i: view_error_px(f.lens, pattern, views[i]), _FOLDS
    )
    spread = jackknife_covariance([model.parameters for model in held_out.models])
    deviations = np.sqrt(at_least(fit.covariance, spread).diagonal())
    # Distortion can mimic the missing perspective, and leave a small deviation on a wrong value.
    is_flat = _tilt_spread_deg(fit) < _MIN_TILT_DEG
    weak = (deviations[:4] > _DEVIATION_LIMIT * fit.lens.focal_px) | is_flat
    undetermined = [name for name, is_weak in zip(PARAMETERS, weak, strict=True) if is_weak]
    result = CameraResult(fit, views, deviations, undetermined, held_out.errors, _coverage(views))
    ledger.warnings += _warnings(result)
    return result


def view_error_px(lens: CameraModel, pattern: Pattern, view: View) -> float:
    """With only the board's pose fitted. Infinite where the lens model does not reach."""
    pose = board_pose(lens, pattern, view.corners_px)
    return pose.rms_px if pose else np.inf


def _of_one_size(views: Sequence[View], ledger: Ledger) -> list[View]:
    size = Counter(view.image_size for view in views).most_common(1)[0][0]
    reason = f"the image is not {size[0]}x{size[1]} like the others"
    ledger.left_out |= {view.name: reason for view in views if view.image_size != size}
    return [view for view in views if view.image_size == size]


def _most_varied(views: Sequence[View], pattern: Pattern, ledger: Ledger) -> list[View]:
    """Each next view is the one farthest from those already chosen."""
    corners_px, nearest = [view.corners_px for view in views], np.full(len(views), np.inf)
    for _ in range(min(_MAX_VIEWS, len(views))):
        nearest = np.minimum(nearest, pattern.movements(corners_px[nearest.argmax()], corners_px))
    reason = f"it adds least to the {_MAX_VIEWS} most varied views"
    ledger.left_out |= {views[i].name: reason for i in np.flatnonzero(nearest).tolist()}
    return [views[i] for i in np.flatnonzero(nearest == 0).tolist()]


def _coverage(views: Sequence[View]) -> float:
    hull = cv2.convexHull(np.vstack([view.corners_px for view in views]).astype(np.float32))
    return float(cv2.contourArea(hull) / np.prod(views[0].image_size))


def _tilt_spread_deg(fit: LensFit) -> float:
    normals = np.array([cv2.Rodrigues(pose[:3])[0][:, 2] for pose in fit.poses])
    return float(np.degrees(np.arccos(min((normals @ normals.T).min(), 1))))


def _warnings(result: CameraResult) -> list[str]:
    warnings, lens = [], result.fit.lens
    if result.undetermined:
        warnings.append(
            f"These views do not determine {', '.join(result.undetermined)}; add views with the "
            "board nearer, and tilted by 30 degrees in different directions."
        )
    if result.coverage < _MIN_COVERAGE:
        warnings.append(
            f"The views cover only {result.coverage:.0%} of the image, and distortion is a guess "
            "outside that; add views near the edges and corners."
        )
    elif np.isnan(lens.rays(np.array([[0, 0], [lens.width - 1, lens.height - 1]]))).any():
        warnings.append(
            "The lens model does not reach the image's corners; add views there if they show "
            "the scene."
        )
    if result.rms_px > _GOOD_RMS_PX:
        warnings.append(
            f"An error of {result.rms_px:.1f} px is large; use sharp images of a flat board, and "
            "leave out --model."
        )
    return warnings
