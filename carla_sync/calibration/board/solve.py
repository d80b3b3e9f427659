"""Solves for the transform with no initial guess: finds the board in each whole cloud, measures its
pose there, and fits the views that agree."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from carla_sync.alignment.camera_poses import corrected
from carla_sync.calibration.board.fit import BoardFit, Correspondence, disagreement, fit_transform
from carla_sync.calibration.board.patches import (
    MAX_BASELINE_M,
    Hypothesis,
    find_patches,
    hypotheses,
)
from carla_sync.calibration.board.plate import PlateNotFound, find_plane, fit_plate, measure_size
from carla_sync.calibration.checkerboard import BoardPose, Checkerboard, board_pose
from carla_sync.calibration.uncertainty import (
    HeldOut,
    Uncertainty,
    at_least,
    change_between,
    jackknife_covariance,
)
from carla_sync.calibration.views import MIN_VIEWS, BoardView, FrameLedger
from carla_sync.errors import BadInputError, CarlaSyncError, Option
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, inverse

SCALE_OPTIONS = Option("square"), Option("intrinsics")

_MAX_CORNER_ERROR_PX = 3.0
# In the units of `disagreement`.
_OUTLIER = 4.0
_OUTLIER_RATIO = 3.0
_FIX = (
    "hold the whole board still in both sensors' view, clear of other things, and check the "
    "size of a square and the intrinsics"
)


class _Detection(NamedTuple):
    number: int
    pose: BoardPose
    points_m: Array


class BoardSolution(NamedTuple):
    fit: BoardFit
    uncertainty: Uncertainty
    # The transform from the patches' centres and normals alone.
    closed_form: Array
    pairs: Sequence[Correspondence]
    # The plate's size as the LiDAR sees it, along the pattern's rows and columns.
    plate_size_m: Array
    # Each pair's centre error, under a transform fitted without it.
    held_out_m: Array


def solve(
    views: Sequence[BoardView],
    load_points: Callable[[BoardView], Array],
    camera: CameraModel,
    pattern: Checkerboard,
    plate_size_m: Array | None,
    ledger: FrameLedger,
) -> BoardSolution:
    detections = [s for view in views if (s := _detect(view, load_points, camera, pattern, ledger))]
    fix = "check those files, the count of corners and the intrinsics"
    ledger.require([d.number for d in detections], fix, Option("board"), Option("intrinsics"))
    best = _best_hypothesis(detections, pattern.size_m if plate_size_m is None else plate_size_m)
    detections, size_m = _laid_out(detections, best, pattern)
    # A given size is only as good as the LiDAR's beams are narrow.
    size_m, slack_m = (size_m, 0.2) if plate_size_m is None else (plate_size_m, 0.01)
    fit = BoardFit(best.camera_from_lidar, np.zeros(2), np.zeros((8, 8)))
    # The second search starts from a far better guess, and only it says what is left out.
    for attempt in (deepcopy(ledger), ledger):
        pairs, measured_m = _measure(detections, fit, size_m, slack_m, pattern, attempt)
        pairs, fit = _fit_agreeing(_one_way_up(pairs), attempt)
        by_number = {pair.number: pair.camera_from_board for pair in pairs}
        detections = [_with_axes(s, by_number.get(s.number)) for s in detections]
        size_m = measured_m if plate_size_m is None else plate_size_m
    held_out = HeldOut(
        pairs, lambda kept: fit_transform(kept, fit.camera_from_lidar), BoardFit.centre_error_m
    )
    spread = jackknife_covariance(
        [change_between(fit.camera_from_lidar, m.camera_from_lidar) for m in held_out.models]
    )
    return BoardSolution(
        fit,
        Uncertainty(at_least(fit.covariance[:6, :6], spread)),
        best.camera_from_lidar,
        pairs,
        measured_m,
        held_out.errors,
    )


def _detect(
    view: BoardView,
    load_points: Callable[[BoardView], Array],
    camera: CameraModel,
    pattern: Checkerboard,
    ledger: FrameLedger,
) -> _Detection | None:
    if view.image_size != (camera.width, camera.height):
        raise BadInputError(
            f"Image {view.name} is {view.image_size[0]}x{view.image_size[1]} and the intrinsics "
            f"are for {camera.width}x{camera.height}; give the intrinsics of this camera at this "
            "image size.",
            Option("intrinsics"),
        )
    pose = board_pose(camera, pattern, view.corners_px)
    if pose is None or pose.rms_px > _MAX_CORNER_ERROR_PX:
        ledger.leave_out([view.number], "its corners do not fit the intrinsics")
        return None
    try:
        points_m = load_points(view).astype(float)
    except BadInputError:
        ledger.leave_out([view.number], "the cloud cannot be read, or has no x, y and z")
        return None
    reach_m = np.linalg.norm(pose.camera_from_board[:3, 3]) + MAX_BASELINE_M
    return _Detection(view.number, pose, points_m[np.linalg.norm(points_m, axis=1) < reach_m])


def _best_hypothesis(detections: Sequence[_Detection], size_m: Array) -> Hypothesis:
    patches = [find_patches(detection.points_m, size_m) for detection in detections]
    poses = np.array([detection.pose.camera_from_board for detection in detections])
    found = hypotheses(poses, patches, size_m.min())
    if not found or len(found[0].patches) < MIN_VIEWS:
        raise CarlaSyncError(
            f"No flat patch of about {size_m[0]:.2f} x {size_m[1]:.2f} m moves with the board in "
            f"at least {MIN_VIEWS} of the {len(detections)} point clouds. A board on or near a "
            "wall has no outline in a cloud: hold it 20 cm or more clear, where four or more scan "
            "lines cross it. Otherwise check the size of a square and of the board.",
            Option("square"),
            Option("board_size"),
        )
    if any(other.is_as_good_as(found[0]) for other in found):
        raise CarlaSyncError(
            "The rotation about the boards' normal is undetermined, as they are parallel and in "
            "one line; add views to the left and right, tilted in different directions."
        )
    return found[0]


def _laid_out(
    detections: Sequence[_Detection], best: Hypothesis, pattern: Checkerboard
) -> tuple[list[_Detection], Array]:
    """Returns the detections and the plate's rough size along the pattern's axes. A square pattern
    does not say which axis is the plate's long one, so its axes are rotated to put x along the
    plate's long side."""
    detections, sizes_m = list(detections), []
    for i, patch in best.patches.items():
        pose = detections[i].pose.camera_from_board
        board_from_patch = inverse(pose) @ best.camera_from_lidar @ patch.lidar_from_patch
        is_crosswise = abs(board_from_patch[0, 0]) < abs(board_from_patch[1, 0])
        if is_crosswise and pattern.rows == pattern.columns:
            detections[i], is_crosswise = _with_axes(detections[i], pose @ _spin(np.pi / 2)), False
        sizes_m.append(patch.size_m[::-1] if is_crosswise else patch.size_m)
    return detections, np.maximum(np.median(sizes_m, axis=0), pattern.size_m)


def _spin(angle_rad: float) -> Array:
    return corrected(np.eye(4), np.array([0, 0, angle_rad, 0, 0, 0]))


def _with_axes(detection: _Detection, camera_from_board: Array | None) -> _Detection:
    """Returns the detection with `camera_from_board` as its pose, which is the same board with its
    axes rotated. The covariance is rotated to match."""
    if camera_from_board is None:
        return detection
    rotation = np.kron(
        np.eye(2), (inverse(camera_from_board) @ detection.pose.camera_from_board)[:3, :3]
    )
    covariance = rotation @ detection.pose.covariance @ rotation.T
    return detection._replace(pose=BoardPose(camera_from_board, covariance, detection.pose.rms_px))


def _measure(
    detections: Sequence[_Detection],
    guess: BoardFit,
    size_m: Array,
    size_deviation_m: float,
    pattern: Checkerboard,
    ledger: FrameLedger,
) -> tuple[list[Correspondence], Array]:
    """Measures the backing plate's pose in each point cloud, and its size. `guess` only says where
    in the cloud to look, and does not bias the poses."""
    board_from_plate = corrected(np.eye(4), np.array([0, 0, 0, *guess.plate_offset_m, 0]))
    planes, pairs = [], []
    for number, pose, points_m in detections:
        lidar_from_board = inverse(guess.camera_from_lidar) @ pose.camera_from_board
        try:
            plane = find_plane(points_m, lidar_from_board @ board_from_plate, size_m)
            planes.append((number, pose, plane))
        except PlateNotFound as reason:
            ledger.leave_out([number], str(reason))
    ledger.require([number for number, _, _ in planes], _FIX, *SCALE_OPTIONS)
    size_m = measure_size([plane for _, _, plane in planes], size_m, size_deviation_m)
    # Were the same part missing from every view, the plate would just seem small.
    size_m = np.maximum(size_m, 0.97 * pattern.size_m)
    for number, pose, plane in planes:
        try:
            plate = fit_plate(plane, size_m)
        except PlateNotFound as reason:
            ledger.leave_out([number], str(reason))
            continue
        covariance = pose.covariance + plate.covariance
        pairs.append(
            Correspondence(number, pose.camera_from_board, plate.lidar_from_plate, covariance)
        )
    ledger.require([pair.number for pair in pairs], _FIX, *SCALE_OPTIONS)
    return pairs, size_m


def _one_way_up(pairs: Sequence[Correspondence]) -> list[Correspondence]:
    """Flips boards by 180 degrees so that all are the same way up. A pattern looks the same upside
    down, but its offset on the plate does not. Boards are swung about an upright pose, so either
    their x or their y keeps pointing down."""
    half_turn, signs = _spin(np.pi), np.diag([-1, -1, 1] * 2)

    def flipped(pair: Correspondence) -> Correspondence:
        poses = pair.camera_from_board @ half_turn, pair.lidar_from_plate @ half_turn
        return Correspondence(pair.number, *poses, signs @ pair.covariance @ signs)

    choices = [
        [flipped(pair) if pair.camera_from_board[1, axis] < 0 else pair for pair in pairs]
        for axis in (0, 1)
    ]
    return min(choices, key=lambda way: np.median(disagreement(way, fit_transform(way))))


def _fit_agreeing(
    pairs: list[Correspondence], ledger: FrameLedger
) -> tuple[list[Correspondence], BoardFit]:
    while True:
        fit = fit_transform(pairs)
        worst = int(disagreement(pairs, fit).argmax())
        others = pairs[:worst] + pairs[worst + 1 :]
        if len(others) < MIN_VIEWS:
            return pairs, fit
        # A bad view drags the fit towards itself, so it is judged by the others' fit.
        scores = disagreement(pairs, fit_transform(others))
        if scores[worst] < max(_OUTLIER, _OUTLIER_RATIO * np.median(scores)):
            return pairs, fit
        ledger.leave_out([pairs[worst].number], "its image and cloud disagree with the other views")
        pairs = others
