"""Other scan patterns, boards and rooms, with corners from OpenCV's projection."""

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from carla_sync.calibration.board.solve import solve
from carla_sync.calibration.checkerboard import Checkerboard
from carla_sync.calibration.views import BoardView, FrameLedger
from carla_sync.geometry.camera_model import CameraModel

K = np.array([[900.0, 0, 960], [0, 900, 600], [0, 0, 1]])
OPTICAL_FROM_BODY = Rotation.from_matrix([[0, -1, 0], [0, 0, -1], [1, 0, 0]])
ROTATION = Rotation.from_euler("xyz", [3, -4, 2], degrees=True) * OPTICAL_FROM_BODY
SHIFT_M = np.array([0.2, -0.3, -0.1])
FLOOR_M, WALL_M = -1.0, 7.0


def directions(azimuth_deg, elevation_deg):
    azimuth, elevation = (np.radians(angle).ravel() for angle in (azimuth_deg, elevation_deg))
    level = np.cos(elevation)
    return np.column_stack([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)])


def rings(count, half_fov_deg):
    elevations = np.linspace(-half_fov_deg, half_fov_deg, count)
    return lambda _rng: directions(*np.meshgrid(np.arange(-60, 60, 0.2), elevations))


def tilted_rings(rng):
    return Rotation.from_euler("xy", [25, 5], degrees=True).apply(rings(32, 30)(rng))


def scattered(rng):
    """Like a solid-state LiDAR that never repeats a ray."""
    return directions(*rng.uniform(-35, 35, (2, 30_000)))


def scan(rays, centre_m, turn, plate_m, rng):
    normal = turn.apply([0, 0, 1])
    to_board_m = (centre_m @ normal) / (rays @ normal)
    local_m = turn.inv().apply(rays * to_board_m[:, None] - centre_m)
    hits = (abs(local_m[:, :2]) < np.divide(plate_m, 2)).all(axis=1) & (to_board_m > 0)
    ranges_m = np.minimum(WALL_M / rays[:, 0], FLOOR_M / np.minimum(rays[:, 2], -1e-9))
    ranges_m = np.where(hits, np.minimum(to_board_m, ranges_m), ranges_m)
    return rays * (ranges_m + rng.normal(0, 0.015, len(rays)))[:, None]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rays", "pattern", "plate_m", "distance_m", "on_floor"),
    [
        pytest.param(scattered, Checkerboard(7, 5, 0.1), (0.9, 0.7), 3, False, id="no rings"),
        pytest.param(
            tilted_rings, Checkerboard(7, 5, 0.1), (0.9, 0.7), 3, False, id="tilted frame"
        ),
        pytest.param(
            rings(32, 20), Checkerboard(6, 6, 0.1), (1.0, 0.8), 3, False, id="square pattern"
        ),
        pytest.param(
            rings(32, 20), Checkerboard(5, 8, 0.08), (0.8, 1.1), 3, False, id="wide margin"
        ),
        pytest.param(
            rings(64, 22), Checkerboard(8, 6, 0.04), (0.42, 0.3), 1.3, False, id="A3 sheet"
        ),
        pytest.param(rings(16, 15), Checkerboard(7, 5, 0.1), (0.9, 0.7), 4.7, False, id="far"),
        pytest.param(
            rings(64, 25), Checkerboard(7, 5, 0.1), (0.9, 0.7), 3.2, True, id="on the floor"
        ),
    ],
)
def test_the_transform_is_found(rays, pattern, plate_m, distance_m, on_floor):
    rng, views, clouds = np.random.default_rng(0), [], {}
    for i in range(8):
        centre_m = distance_m * (np.array([1, 0, 0]) + rng.uniform(-1, 1, 3) * [0.2, 0.3, 0.1])
        angles_deg = [0 if on_floor else 40 * (-1) ** i, *rng.uniform(-28, 28, 2)]
        turn = Rotation.from_euler("xyz", angles_deg, degrees=True) * OPTICAL_FROM_BODY.inv()
        if on_floor:
            centre_m[2] = FLOOR_M - turn.apply([0, plate_m[1] / 2, 0])[2]
        pose = (ROTATION * turn).as_rotvec(), ROTATION.apply(centre_m) + SHIFT_M
        corners_px = cv2.projectPoints(pattern.corners_m, *pose, K, None)[0].reshape(-1, 2)
        # A detector may number the corners from any end.
        corners_px = rng.choice(
            pattern.orderings(corners_px + rng.normal(0, 0.1, corners_px.shape))
        )
        views.append(BoardView(i, str(i), corners_px, (1920, 1200)))
        clouds[str(i)] = scan(rays(rng), centre_m, turn, plate_m, rng)
    ledger = FrameLedger(list(clouds))
    result = solve(
        views, lambda view: clouds[view.name], CameraModel(1920, 1200, K), pattern, None, ledger
    )
    found = result.fit.camera_from_lidar
    turn_deg = np.degrees((Rotation.from_matrix(found[:3, :3]) * ROTATION.inv()).as_rotvec())
    shift_m = found[:3, 3] - SHIFT_M
    assert len(result.pairs) == 8
    assert np.linalg.norm(turn_deg) < 0.3
    assert np.linalg.norm(shift_m) < 0.02
    assert (abs(turn_deg) < 3 * result.uncertainty.rotation_deg).all()
    assert (abs(shift_m) < 3 * result.uncertainty.translation_m).all()
