import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from carla_sync.geometry import handedness
from carla_sync.geometry.boxes import points_inside
from carla_sync.geometry.camera_model import Pinhole
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.geometry.transforms import inverse, quaternion_xyzw, rigid, transform_points


def test_carla_matrix_equals_a_value_from_the_official_client():
    expected = [(0.9254, -0.2146, -0.3123), (0.3368, 0.8435, 0.4184), (0.1736, -0.4924, 0.8529)]
    matrix = handedness.carla_matrix(CarlaPose(1, 2, 3, roll=30, pitch=10, yaw=20))
    np.testing.assert_allclose(matrix, rigid(expected, (1, 2, 3)), atol=1e-4)


@pytest.mark.parametrize(
    ("pose", "point", "expected"),
    [
        (CarlaPose(y=2), (0, 0, 0), (0, -2, 0)),
        (CarlaPose(yaw=90), (1, 0, 0), (0, -1, 0)),  # facing right
        (CarlaPose(pitch=90), (1, 0, 0), (0, 0, 1)),  # nose up
        (CarlaPose(roll=90), (0, -1, 0), (0, 0, -1)),  # right side down
    ],
)
def test_carla_mounts_in_ros_axes(pose, point, expected):
    moved = transform_points(handedness.ros_matrix(pose), np.array([point], float))
    np.testing.assert_allclose(moved[0], expected, atol=1e-12)


def test_a_right_handed_mount_survives_the_trip_through_carla():
    for values in np.random.default_rng(0).uniform(-80, 80, (50, 6)):
        expected = rigid(Rotation.from_euler("xyz", values[3:], True).as_matrix(), values[:3])
        pose = handedness.carla_pose_from_ros(*values)
        np.testing.assert_allclose(handedness.ros_matrix(pose), expected, atol=1e-9)


def test_quaternions_equal_scipy_also_at_half_turns():
    vectors = np.random.default_rng(1).normal(size=(500, 3)) * 2
    rotations = Rotation.from_rotvec([*vectors, *np.pi * np.eye(3), (0, 0, 0)])
    found = quaternion_xyzw(np.array([rigid(matrix, 0) for matrix in rotations.as_matrix()]))
    np.testing.assert_allclose(abs((found * rotations.as_quat()).sum(axis=1)), 1, atol=1e-12)


@pytest.mark.parametrize(
    ("width", "fov", "focal"), [(1616, 60, 1399.5), (800, 90, 400), (1280, 100, 537.02)]
)
def test_focal_length_and_centre(width, fov, focal):
    camera = Pinhole.from_fov(width, 600, fov)
    assert (camera.fx, camera.fy) == pytest.approx((focal, focal), abs=0.01)
    assert (camera.cx, camera.cy) == (width / 2 - 0.5, 299.5)


def test_points_inside_boxes_equal_brute_force():
    rng = np.random.default_rng(2)
    points, halves = rng.uniform(-10, 10, (5000, 3)), rng.uniform(1, 4, (20, 3))
    turns = Rotation.from_rotvec(rng.normal(size=(20, 3))).as_matrix()
    poses = np.array([rigid(turn, rng.uniform(-8, 8, 3)) for turn in turns])
    for pose, half, found in zip(poses, halves, points_inside(poses, halves, points), strict=True):
        np.testing.assert_allclose(inverse(pose) @ pose, np.eye(4), atol=1e-12)
        local = (points - pose[:3, 3]) @ pose[:3, :3]
        assert sorted(found) == list(np.flatnonzero((abs(local) <= half).all(axis=1)))
