"""`calibrate board`: LiDAR to camera from views of a checkerboard, with no starting guess."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from carla_sync.calibration.board_fit import BoardFit, Pair, disagreement, fit_pairs
from carla_sync.calibration.board_pose import BoardPose, board_pose
from carla_sync.calibration.held_out import HeldOut
from carla_sync.calibration.pairing import MAX_BASELINE_M, Pairing, pairings
from carla_sync.calibration.patches import find_patches
from carla_sync.calibration.pattern import Pattern
from carla_sync.calibration.plate import NotSeen, find_face, fit_plate, measure_size
from carla_sync.calibration.uncertainty import (
    Uncertainty,
    at_least,
    change_between,
    changed,
    jackknife_covariance,
)
from carla_sync.calibration.views import MIN_VIEWS, Ledger, View
from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, inverse

_MAX_CORNER_ERROR_PX = 3.0
# In the units of `disagreement`.
_OUTLIER = 4.0
_OUTLIER_RATIO = 3.0
_FIX = (
    "hold the whole board still in both sensors' view, clear of other things, and check --square "
    "and the intrinsics"
)


class _Sighting(NamedTuple):
    view: View
    pose: BoardPose
    points_m: Array


@dataclass(frozen=True, eq=False)
class BoardResult:
    fit: BoardFit
    uncertainty: Uncertainty
    # From the patches' centres and normals alone.
    closed_form: Array
    views: Sequence[View]
    pairs: Sequence[Pair]
    # As the LiDAR sees it, along the pattern's rows and columns.
    plate_size_m: Array
    # For each pair, under a transform fitted without it.
    held_out_m: Array


def calibrate_board(
    views: Sequence[View],
    load_points: Callable[[View], Array],
    lens: CameraModel,
    pattern: Pattern,
    plate_size_m: Array | None,
    ledger: Ledger,
) -> BoardResult:
    sightings = [s for view in views if (s := _sight(view, load_points, lens, pattern, ledger))]
    ledger.require(len(sightings), "check those files, --board and the intrinsics")
    pairing = _pair(sightings, pattern.size_m if plate_size_m is None else plate_size_m)
    sightings, size_m = _laid_out(sightings, pairing, pattern)
    # A given size is only as good as the LiDAR's beams are narrow.
    size_m, slack_m = (size_m, 0.2) if plate_size_m is None else (plate_size_m, 0.01)
    fit = BoardFit(pairing.camera_from_lidar, np.zeros(2), np.zeros((8, 8)))
    for _ in range(2):  # the second search starts from a far better guess
        attempt = Ledger(dict(ledger.left_out))
        pairs, measured_m = _measure(sightings, fit, size_m, slack_m, pattern, attempt)
        pairs, fit = _fit_agreeing(_one_way_up(pairs), attempt)
        by_name = {pair.name: pair.camera_from_board for pair in pairs}
        sightings = [_turned(s, by_name.get(s.view.name)) for s in sightings]
        size_m = measured_m if plate_size_m is None else plate_size_m
    ledger.left_out |= attempt.left_out
    held_out = HeldOut(
        pairs, lambda kept: fit_pairs(kept, fit.camera_from_lidar), BoardFit.centre_error_m
    )
    spread = jackknife_covariance(
        [change_between(fit.camera_from_lidar, m.camera_from_lidar) for m in held_out.models]
    )
    return BoardResult(
        fit,
        Uncertainty(at_least(fit.covariance[:6, :6], spread)),
        pairing.camera_from_lidar,
        [view for view in views if view.name in by_name],
        pairs,
        measured_m,
        held_out.errors,
    )


def _sight(
    view: View,
    load_points: Callable[[View], Array],
    lens: CameraModel,
    pattern: Pattern,
    ledger: Ledger,
) -> _Sighting | None:
    if view.image_size != (lens.width, lens.height):
        raise BadInputError(
            f"Image {view.name} is {view.image_size[0]}x{view.image_size[1]} and the intrinsics "
            f"are for {lens.width}x{lens.height}; give this camera's with --intrinsics."
        )
    pose = board_pose(lens, pattern, view.corners_px)
    if pose is None or pose.rms_px > _MAX_CORNER_ERROR_PX:
        ledger.left_out[view.name] = "its corners do not fit the intrinsics"
        return None
    try:
        points_m = load_points(view).astype(float)
    except BadInputError:
        ledger.left_out[view.name] = "the cloud cannot be read, or has no x, y and z"
        return None
    reach_m = np.linalg.norm(pose.camera_from_board[:3, 3]) + MAX_BASELINE_M
    return _Sighting(view, pose, points_m[np.linalg.norm(points_m, axis=1) < reach_m])


def _pair(sightings: Sequence[_Sighting], size_m: Array) -> Pairing:
    patches = [find_patches(sighting.points_m, size_m) for sighting in sightings]
    poses = np.array([sighting.pose.camera_from_board for sighting in sightings])
    found = pairings(poses, patches, size_m.min())
    if not found or len(found[0].patches) < MIN_VIEWS:
        raise CarlaSyncError(
            f"No flat patch of about {size_m[0]:.2f} x {size_m[1]:.2f} m moves with the board in "
            f"{MIN_VIEWS} of the {len(sightings)} clouds. A board on or near a wall has no outline "
            "in a cloud: hold it 20 cm or more clear, where four or more scan lines cross it. "
            "Otherwise check --square and --board-size."
        )
    if any(other.rivals(found[0]) for other in found):
        raise CarlaSyncError(
            "The rotation about the boards' normal is undetermined, as they are parallel and in "
            "one line; add views to the left and right, tilted in different directions."
        )
    return found[0]


def _laid_out(
    sightings: Sequence[_Sighting], pairing: Pairing, pattern: Pattern
) -> tuple[list[_Sighting], Array]:
    """The plate's rough size along the pattern's axes. A square pattern does not say which of
    its axes is the plate's long one, so it is turned to make that x."""
    sightings, sizes_m = list(sightings), []
    for i, patch in pairing.patches.items():
        pose = sightings[i].pose.camera_from_board
        board_from_patch = inverse(pose) @ pairing.camera_from_lidar @ patch.lidar_from_patch
        is_crosswise = abs(board_from_patch[0, 0]) < abs(board_from_patch[1, 0])
        if is_crosswise and pattern.rows == pattern.columns:
            sightings[i], is_crosswise = _turned(sightings[i], pose @ _spin(np.pi / 2)), False
        sizes_m.append(patch.size_m[::-1] if is_crosswise else patch.size_m)
    return sightings, np.maximum(np.median(sizes_m, axis=0), pattern.size_m)


def _spin(angle_rad: float) -> Array:
    return changed(np.eye(4), np.array([0, 0, angle_rad, 0, 0, 0]))


def _turned(sighting: _Sighting, camera_from_board: Array | None) -> _Sighting:
    """The same sighting, with the board's axes named another way."""
    if camera_from_board is None:
        return sighting
    turn = np.kron(
        np.eye(2), (inverse(camera_from_board) @ sighting.pose.camera_from_board)[:3, :3]
    )
    covariance = turn @ sighting.pose.covariance @ turn.T
    return sighting._replace(pose=BoardPose(camera_from_board, covariance, sighting.pose.rms_px))


def _measure(
    sightings: Sequence[_Sighting],
    guess: BoardFit,
    size_m: Array,
    size_deviation_m: float,
    pattern: Pattern,
    ledger: Ledger,
) -> tuple[list[Pair], Array]:
    """The guess only says where to look, so the plates' poses are the LiDAR's own."""
    board_from_plate = changed(np.eye(4), np.array([0, 0, 0, *guess.plate_offset_m, 0]))
    faces, pairs = [], []
    for view, pose, points_m in sightings:
        lidar_from_board = inverse(guess.camera_from_lidar) @ pose.camera_from_board
        try:
            face = find_face(points_m, lidar_from_board @ board_from_plate, size_m)
            faces.append((view, pose, face))
        except NotSeen as reason:
            ledger.left_out[view.name] = str(reason)
    ledger.require(len(faces), _FIX)
    size_m = measure_size([face for _, _, face in faces], size_m, size_deviation_m)
    # Were the same part missing from every view, the plate would just seem small.
    size_m = np.maximum(size_m, 0.97 * pattern.size_m)
    for view, pose, face in faces:
        try:
            plate = fit_plate(face, size_m)
        except NotSeen as reason:
            ledger.left_out[view.name] = str(reason)
            continue
        covariance = pose.covariance + plate.covariance
        pairs.append(Pair(view.name, pose.camera_from_board, plate.lidar_from_plate, covariance))
    ledger.require(len(pairs), _FIX)
    return pairs, size_m


def _one_way_up(pairs: Sequence[Pair]) -> list[Pair]:
    """A pattern looks the same upside down, but its offset on the plate does not. Boards are
    swung about an upright pose, so either their x or their y keeps pointing down."""
    half_turn, signs = _spin(np.pi), np.diag([-1, -1, 1] * 2)

    def flipped(pair: Pair) -> Pair:
        poses = pair.camera_from_board @ half_turn, pair.lidar_from_plate @ half_turn
        return Pair(pair.name, *poses, signs @ pair.covariance @ signs)

    choices = [
        [flipped(pair) if pair.camera_from_board[1, axis] < 0 else pair for pair in pairs]
        for axis in (0, 1)
    ]
    return min(choices, key=lambda way: np.median(disagreement(way, fit_pairs(way))))


def _fit_agreeing(pairs: list[Pair], ledger: Ledger) -> tuple[list[Pair], BoardFit]:
    while True:
        fit = fit_pairs(pairs)
        worst = int(disagreement(pairs, fit).argmax())
        others = pairs[:worst] + pairs[worst + 1 :]
        if len(others) < MIN_VIEWS:
            return pairs, fit
        # A bad view drags the fit towards itself, so it is judged by the others' fit.
        scores = disagreement(pairs, fit_pairs(others))
        if scores[worst] < max(_OUTLIER, _OUTLIER_RATIO * np.median(scores)):
            return pairs, fit
        ledger.left_out[pairs[worst].name] = "its image and cloud disagree with the other views"
        pairs = others
