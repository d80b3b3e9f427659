"""Implements `calibrate camera`, which finds intrinsics from views of a checkerboard."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import cv2
import numpy as np
from pydantic import Field, SkipValidation
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from carla_sync.calibration.checkerboard import Checkerboard, are_parallel, as_grey, board_pose
from carla_sync.calibration.results import Baseline, BeforeAfter, Calibration, Rounded, rounded
from carla_sync.calibration.uncertainty import (
    HeldOut,
    at_least,
    change_between,
    covariance_of_fit,
    jackknife_covariance,
)
from carla_sync.calibration.views import BoardView, FrameLedger, LeftOutFrames, choose_views
from carla_sync.dataset.cameras.intrinsics import Intrinsics
from carla_sync.dataset.cameras.model import camera_model_of
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.matching_options import Matching
from carla_sync.dataset.sources.opening import open_frames
from carla_sync.errors import BadInputError, CarlaSyncError, Note, Option
from carla_sync.geometry.camera_model import COEFFICIENTS, CameraModel
from carla_sync.geometry.transforms import Array
from carla_sync.results import Result
from carla_sync.runtime import Progress

MODELS = {"pinhole": "plumb_bob", "fisheye": "equidistant"}
PARAMETERS = ("fx", "fy", "cx", "cy")
MODEL = "distortion_model"

# More views cost time, and add little.
_MAX_VIEWS = 40
_FOLDS = 10
_MIN_COVERAGE = 0.5
_GOOD_RMS_PX = 1.0
_OUTLIER_RATIO = 4
_CLEARLY_BETTER, _WIDEST_PINHOLE_RAD = 0.9, 1.0
# A parameter is undetermined if its standard deviation passes this share of the focal length.
_DEVIATION_LIMIT = 0.02
# Focal lengths to start from, in image diagonals: from a fisheye to a telephoto lens.
_FOCAL_STARTS = np.geomspace(0.2, 6, 9)
_STEP = 1e-6


class IntrinsicDeviations(Result):
    fx: Rounded
    fy: Rounded
    cx: Rounded
    cy: Rounded
    distortion_coefficients: Annotated[list[float], rounded(6)]


class ReprojectionError(Result):
    rms_px: Annotated[float, rounded(3)]
    # The error under intrinsics that were fitted without this view.
    held_out_rms_px: Annotated[float, rounded(3)]


class IntrinsicCalibration(LeftOutFrames, Calibration):
    """Holds a camera's calibrated intrinsics. It is written as a ROS camera_info file with more
    keys."""

    camera_name: str = Field(exclude=True)
    camera: SkipValidation[CameraModel] = Field(exclude=True)
    standard_deviations: IntrinsicDeviations
    undetermined: list[str]
    rms_px: Rounded
    held_out_rms_px: Rounded
    # The share of the image inside the corners' outline.
    coverage: Annotated[float, rounded(3)]
    # The recorded intrinsics, with errors in pixels. None if the source has no usable intrinsics.
    start: Baseline | None = None
    views: dict[str, ReprojectionError]

    def document(self) -> dict[str, Any]:
        camera = self.camera
        size, projection = (camera.width, camera.height), np.column_stack([camera.k, np.zeros(3)])
        info = Intrinsics(*size, camera.k, camera.model, camera.d, np.eye(3), projection)
        return info.document(self.camera_name) | super().document()


class IntrinsicsFit(NamedTuple):
    camera: CameraModel
    # N x 6: each board's rotation vector and position.
    poses: Array
    # One for each view.
    rms_px: Array
    # The covariance of fx, fy, cx, cy, and then the distortion coefficients.
    covariance: Array


def calibrate_intrinsics(
    source: Path,
    pattern: Checkerboard,
    *,
    camera: str | None = None,
    model: str | None = None,
    matching: Matching | None = None,
    rectified: bool | None = None,
    on_progress: Progress = lambda _: None,
) -> IntrinsicCalibration:
    """Finds a camera's intrinsics from its images of a checkerboard. `model` is a key of MODELS, or
    None to choose the one that fits."""
    with open_frames(source, matching, {Role.COLOUR: camera}) as frames:
        stream = frames.chosen[Role.COLOUR]
        seen = [frame for frame in frames if stream.name in frame.captures]
        views, ledger, _ = choose_views(
            seen, stream.name, pattern, on_progress, must_be_still=False
        )
        result = fit_intrinsics(views, pattern, model, ledger)
        views = [view for view in views if view.name in result.views]
        images = (seen[view.number].captures[stream.name].load() for view in views)
        result.overlays = list(_overlays(result.camera, pattern, views, images))
        result.camera_name, result.warnings = stream.name, frames.warnings + result.warnings
    result.start = _against_recorded(result, views, pattern, stream, rectified)
    return result


def fit_intrinsics(
    views: Sequence[BoardView], pattern: Checkerboard, model: str | None, ledger: FrameLedger
) -> IntrinsicCalibration:
    """Fits intrinsics to detected corners. The caller adds the pictures and the comparison with the
    recorded intrinsics."""
    views = _most_varied(_of_one_size(views, ledger), pattern, ledger)
    ledger.require([view.number for view in views], "use images of one size, from one camera")
    corners_px = [view.corners_px for view in views]
    fits = [
        _fit(*_first_guess(name, views[0].image_size, pattern, corners_px), pattern, corners_px)
        for name in ([MODELS[model]] if model else MODELS.values())
    ]
    fit, alternative = _choose_model(fits)

    def refit(kept: list[int]) -> IntrinsicsFit:
        return _fit(fit.camera, fit.poses[kept], pattern, [views[i].corners_px for i in kept])

    while fit.rms_px.max() > max(_OUTLIER_RATIO * np.median(fit.rms_px), _GOOD_RMS_PX):
        worst = int(fit.rms_px.argmax())
        ledger.leave_out([views[worst].number], "its corners fit far worse than the other views'")
        kept = [i for i in range(len(views)) if i != worst]
        ledger.require([views[i].number for i in kept], "take more, sharper views of a flat board")
        fit, views = refit(kept), [views[i] for i in kept]
    held_out = HeldOut(
        range(len(views)), refit, lambda f, i: _error_px(f.camera, pattern, views[i]), _FOLDS
    )
    spread = jackknife_covariance([_parameters(other.camera) for other in held_out.models])
    deviations = np.sqrt(at_least(fit.covariance, spread).diagonal())
    if alternative:
        deviations[:4] = np.hypot(
            deviations[:4], _parameters(alternative)[:4] - _parameters(fit.camera)[:4]
        )
    fx, fy, cx, cy, *others = deviations
    # Distortion can mimic the missing perspective, and leave a small uncertainty on a wrong value.
    normals = Rotation.from_rotvec(fit.poses[:, :3]).as_matrix()[:, :, 2]
    weak = (deviations[:4] > _DEVIATION_LIMIT * fit.camera.focal_px) | are_parallel(normals)
    hull = cv2.convexHull(np.vstack([view.corners_px for view in views]).astype(np.float32))
    undetermined = [name for name, is_weak in zip(PARAMETERS, weak, strict=True) if is_weak]
    if alternative and not _agree(fit.camera, alternative):
        undetermined.append(MODEL)
    result = IntrinsicCalibration(
        camera_name="",
        camera=fit.camera,
        standard_deviations=IntrinsicDeviations(
            fx=fx, fy=fy, cx=cx, cy=cy, distortion_coefficients=others
        ),
        undetermined=undetermined,
        rms_px=np.sqrt(np.mean(fit.rms_px**2)),
        held_out_rms_px=np.sqrt(np.mean(held_out.errors**2)),
        coverage=cv2.contourArea(hull) / math.prod(views[0].image_size),
        views={
            view.name: ReprojectionError(rms_px=fitted_px, held_out_rms_px=held_out_px)
            for view, fitted_px, held_out_px in zip(views, fit.rms_px, held_out.errors, strict=True)
        },
        left_out=ledger.beside(view.number for view in views),
    )
    result.warnings = list(_warnings(result))
    return result


def _choose_model(fits: Sequence[IntrinsicsFit]) -> tuple[IntrinsicsFit, CameraModel | None]:
    """Chooses between the pinhole and the fisheye fit. Also returns the other model, if the views
    do not rule it out."""
    errors_px = [np.median(fit.rms_px) for fit in fits]
    if len(fits) == 1 or min(errors_px) < _CLEARLY_BETTER * max(errors_px):
        return fits[int(np.argmin(errors_px))], None
    pinhole, fisheye = fits
    # Both fit the middle of any lens. More programs read the pinhole, but it cannot reach the rim
    # of a wide lens that is nearer to an ideal fisheye.
    lens = fisheye.camera
    is_wide = math.hypot(lens.width, lens.height) / 2 > _WIDEST_PINHOLE_RAD * lens.focal_px
    if is_wide and abs(lens.d[0]) < abs(pinhole.camera.d[0]):
        return fisheye, pinhole.camera
    return pinhole, lens


def _agree(camera: CameraModel, other: CameraModel) -> bool:
    """Says whether two models agree on where the rays through the middles of the image's sides
    land."""
    sides_px = np.array([(0, 0.5), (1, 0.5), (0.5, 0), (0.5, 1)]) * (camera.width, camera.height)
    apart_px = np.hypot(*(other.project(camera.rays(sides_px)) - sides_px).T)
    return bool((apart_px < _DEVIATION_LIMIT * camera.focal_px).all())


def _error_px(camera: CameraModel, pattern: Checkerboard, view: BoardView) -> float:
    """Returns a view's reprojection error with only the board's pose fitted. It is infinite where
    the camera model does not reach."""
    pose = board_pose(camera, pattern, view.corners_px)
    return pose.rms_px if pose else np.inf


def _against_recorded(
    result: IntrinsicCalibration,
    views: Sequence[BoardView],
    pattern: Checkerboard,
    stream: Stream,
    rectified: bool | None,
) -> Baseline | None:
    try:
        recorded = camera_model_of(stream, rectified)[0]
    except BadInputError:  # absent or unusable intrinsics are a reason to be calibrating
        return None
    errors_px = np.array(
        [(_error_px(recorded, pattern, v), result.views[v.name].held_out_rms_px) for v in views]
    )
    before_px, after_px = errors_px[np.isfinite(errors_px).all(axis=1)].T
    return Baseline.of("the recorded intrinsics", before_px, after_px) if len(before_px) else None


def _of_one_size(views: Sequence[BoardView], ledger: FrameLedger) -> list[BoardView]:
    size = Counter(view.image_size for view in views).most_common(1)[0][0]
    reason = f"the image is not {size[0]}x{size[1]} like the others"
    ledger.leave_out([view.number for view in views if view.image_size != size], reason)
    return [view for view in views if view.image_size == size]


def _most_varied(
    views: Sequence[BoardView], pattern: Checkerboard, ledger: FrameLedger
) -> list[BoardView]:
    """Keeps the most varied views, by choosing each next one farthest from those already chosen."""
    corners_px, nearest = [view.corners_px for view in views], np.full(len(views), np.inf)
    for _ in range(min(_MAX_VIEWS, len(views))):
        nearest = np.minimum(nearest, pattern.movements(corners_px[nearest.argmax()], corners_px))
    reason = f"only the {_MAX_VIEWS} most varied views are used"
    ledger.leave_out([views[i].number for i in np.flatnonzero(nearest).tolist()], reason)
    return [views[i] for i in np.flatnonzero(nearest == 0).tolist()]


def _first_guess(
    model: str, size: tuple[int, int], pattern: Checkerboard, corners_px: Sequence[Array]
) -> tuple[CameraModel, Array]:
    """Returns the undistorted, centred camera that fits best, and the poses that go with it."""

    def attempt(focal_px: float, views: Sequence[Array]) -> tuple[float, CameraModel, Array]:
        centre_px = (np.array(size) - 1) / 2
        zeros = np.zeros(COEFFICIENTS[model])
        camera = _model(model, size, np.array([focal_px, focal_px, *centre_px, *zeros]))
        found = [pose for view in views if (pose := board_pose(camera, pattern, view))]
        poses = np.array([change_between(np.eye(4), pose.camera_from_board) for pose in found])
        return sum(p.rms_px for p in found) if len(found) == len(views) else np.inf, camera, poses

    few = corners_px[:: max(len(corners_px) // 5, 1)]
    for focal_px in sorted(_FOCAL_STARTS * np.hypot(*size), key=lambda f: attempt(f, few)[0]):
        error_px, camera, poses = attempt(focal_px, corners_px)
        if error_px < np.inf:
            return camera, poses
    raise CarlaSyncError(
        "No camera model fits the board's corners; check that the board is flat and regular."
    )


def _fit(
    start: CameraModel, poses: Array, pattern: Checkerboard, corners_px: Sequence[Array]
) -> IntrinsicsFit:
    """Fits the intrinsics and the boards' poses by Levenberg-Marquardt.

    OpenCV's `fisheye.calibrate` gives no standard deviations, and it diverged on 5 of 8 simulated
    wide lenses, so both models use this solver. For a pinhole, it finds the same minimum as
    `calibrateCamera`.
    """
    seen_px, size = np.array(corners_px), (start.width, start.height)
    shared, views = len(_parameters(start)), len(poses)

    def misses_px(x: Array) -> Array:
        each = x[shared:].reshape(views, 6)
        rotated_m = pattern.corners_m @ Rotation.from_rotvec(each[:, :3]).as_matrix().swapaxes(1, 2)
        camera = _model(start.model, size, x[:shared])
        return (camera.project(rotated_m + each[:, None, 3:]) - seen_px).ravel()

    def slopes(x: Array) -> Array:
        """Returns the Jacobian by finite differences. A board's pose affects only its own view, so
        the poses of all views are perturbed at once."""
        here = misses_px(x)
        rows, matrix = np.arange(len(here)), np.zeros((len(here), len(x)))
        own = shared + 6 * (rows // seen_px[0].size)
        for columns in (*range(shared), *(own + axis for axis in range(6))):
            moved = x.copy()
            moved[np.unique(columns)] += _STEP
            matrix[rows, columns] = (misses_px(moved) - here) / _STEP
        return matrix

    x = np.append(_parameters(start), poses)
    fit = least_squares(misses_px, x, slopes, method="lm", x_scale="jac", ftol=1e-6, max_nfev=60)
    variance = (fit.fun @ fit.fun) / max(len(fit.fun) - len(x), 1)
    return IntrinsicsFit(
        _model(start.model, size, fit.x[:shared]),
        fit.x[shared:].reshape(views, 6),
        np.sqrt(2 * (fit.fun.reshape(views, -1) ** 2).mean(axis=1)),
        covariance_of_fit(fit.jac)[:shared, :shared] * variance,
    )


def _parameters(camera: CameraModel) -> Array:
    return np.append(camera.k[(0, 1, 0, 1), (0, 1, 2, 2)], camera.d)


def _model(model: str, size: tuple[int, int], parameters: Array) -> CameraModel:
    fx, fy, cx, cy = parameters[:4]
    # A trial step may overshoot zero.
    k = np.array([[abs(fx), 0, cx], [0, abs(fy), cy], [0, 0, 1]])
    return CameraModel(*size, k, model, parameters[4:])


def _warnings(result: IntrinsicCalibration) -> Iterator[Note]:
    camera = result.camera
    if MODEL in result.undetermined:
        yield Note(
            "undetermined",
            "A pinhole and a fisheye fit these views alike, and differ outside them; add views "
            "near the image's edges, or choose the camera model yourself.",
            (Option("model"),),
        )
    if weak := [name for name in result.undetermined if name != MODEL]:
        yield Note(
            "undetermined",
            f"These views do not determine {', '.join(weak)}; add views with the "
            "board nearer, and tilted by 30 degrees in different directions.",
        )
    if result.coverage < _MIN_COVERAGE:
        yield Note(
            "low-coverage",
            f"The views cover only {result.coverage:.0%} of the image, and distortion is a guess "
            "outside that; add views near the edges and corners.",
        )
    elif np.isnan(camera.rays(np.array([[0, 0], [camera.width - 1, camera.height - 1]]))).any():
        yield Note(
            "corners-not-modelled",
            "The fitted distortion model is not valid in the image's corners; add views with the "
            "board in the corners, unless they are outside the lens's image circle.",
        )
    if result.rms_px > _GOOD_RMS_PX:
        yield Note(
            "large-error",
            f"A reprojection error of {result.rms_px:.1f} px is large; use sharp images of a flat "
            "board, and leave the camera model to be chosen automatically.",
            (Option("model"),),
        )


def _overlays(
    camera: CameraModel, pattern: Checkerboard, views: Sequence[BoardView], images: Iterator[Array]
) -> Iterator[BeforeAfter]:
    """Yields two pictures of each view: the image with the detected corners drawn, and the
    undistorted image, in which the board's rows should be straight."""
    rows, columns = np.indices((camera.height, camera.width), np.float32)
    rays = np.dstack([columns, rows, np.ones_like(rows)]) @ np.linalg.inv(camera.k).T
    sources_px = camera.project(rays).astype(np.float32)
    sources_px[np.hypot(rays[..., 0], rays[..., 1]) > camera.max_slope] = -1
    for view, image in zip(views, images, strict=True):
        before = cv2.cvtColor(as_grey(image), cv2.COLOR_GRAY2BGR)
        corners_px = view.corners_px.astype(np.float32)[:, None]
        cv2.drawChessboardCorners(before, (pattern.columns, pattern.rows), corners_px, True)
        after = cv2.remap(before, sources_px[..., 0], sources_px[..., 1], cv2.INTER_LINEAR)
        yield BeforeAfter.of(view.name, before, after)
