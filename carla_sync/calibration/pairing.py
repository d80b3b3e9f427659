"""Which patch is the board: the ones that a single transform carries onto the camera's boards."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from carla_sync.calibration.patches import Patch
from carla_sync.calibration.uncertainty import change_between
from carla_sync.geometry.transforms import Array, inverse, rigid, transform_points

MAX_BASELINE_M = 5.0

_NORMAL_TOLERANCE_RAD = np.radians(12)
# A share of the board's short side.
_CENTRE_TOLERANCE = 0.3
_HINT_M = 0.05
_QUARTER_TURNS = [
    rigid(Rotation.from_rotvec([0, 0, q * np.pi / 2]).as_matrix(), 0) for q in range(4)
]


class Pairing(NamedTuple):
    camera_from_lidar: Array
    # By the index of the view.
    patches: dict[int, Patch]
    # The mean squared mismatch, in tolerances.
    cost: float

    def rivals(self, best: "Pairing") -> bool:
        """Whether this is another answer, and fits about as well."""
        turn = change_between(best.camera_from_lidar, self.camera_from_lidar)[:3]
        fits = len(self.patches) >= len(best.patches) and self.cost < 2 * best.cost + 0.02
        return fits and bool(np.linalg.norm(turn) > np.pi / 4)


def closed_form(
    camera_from_boards: Array, lidar_from_boards: Array, lever_m: float, hint: Array
) -> Array:
    """The transform that best aligns the boards' centres and normals (Kabsch). A normal counts
    like a point `lever_m` away. The rotation `hint` settles what they leave free."""
    centres_m, arms_m = [], []
    for poses in (camera_from_boards, lidar_from_boards):
        centres_m.append(poses[:, :3, 3].mean(axis=0))
        arms_m.append(np.vstack([poses[:, :3, 3] - centres_m[-1], lever_m * poses[:, :3, 2]]))
    u, _, vt = np.linalg.svd(arms_m[0].T @ arms_m[1] + _HINT_M**2 * hint)
    rotation = u @ np.diag([1, 1, np.linalg.det(u @ vt)]) @ vt
    return rigid(rotation, centres_m[0] - rotation @ centres_m[1])


def pairings(
    camera_from_boards: Array, patches: Sequence[Sequence[Patch]], short_side_m: float
) -> list[Pairing]:
    """The best supported first. Each patch, turned four ways, proposes a transform."""
    flat = [(view, patch) for view, found in enumerate(patches) for patch in found]
    if not flat:
        return []
    views = np.array([view for view, _ in flat])
    in_camera = camera_from_boards[views]
    in_lidar = np.array([patch.lidar_from_patch for _, patch in flat])
    tolerance_m = _CENTRE_TOLERANCE * short_side_m
    lever_m = tolerance_m / _NORMAL_TOLERANCE_RAD

    def matches(camera_from_lidar: Array, slack: float) -> tuple[Array, Array]:
        shift_m = transform_points(camera_from_lidar, in_lidar[:, :3, 3]) - in_camera[:, :3, 3]
        tilt = in_lidar[:, :3, 2] @ camera_from_lidar[:3, :3].T - in_camera[:, :3, 2]
        costs = ((shift_m / tolerance_m) ** 2 + (tilt / _NORMAL_TOLERANCE_RAD) ** 2).sum(axis=1)
        order = np.argsort(costs)
        order = order[costs[order] < slack**2]
        best = order[np.unique(views[order], return_index=True)[1]]
        return best, costs[best]

    found = []
    for seen, measured in zip(in_camera, in_lidar, strict=True):
        for turn in _QUARTER_TURNS:
            camera_from_lidar = seen @ turn @ inverse(measured)
            # One patch's outline fixes the turn about its normal only roughly.
            chosen, costs = matches(camera_from_lidar, slack=2)
            for _ in range(3):
                if len(chosen) >= 2:
                    poses, hint = (in_camera[chosen], in_lidar[chosen]), camera_from_lidar[:3, :3]
                    camera_from_lidar = closed_form(*poses, lever_m, hint)
                    chosen, costs = matches(camera_from_lidar, slack=1)
            if len(chosen) >= 2 and np.linalg.norm(camera_from_lidar[:3, 3]) < MAX_BASELINE_M:
                found.append(
                    Pairing(camera_from_lidar, dict(flat[i] for i in chosen), float(costs.mean()))
                )
    return sorted(found, key=lambda pairing: len(pairing.patches) * (pairing.cost - 1))
