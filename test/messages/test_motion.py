import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from carla_sync.geometry.transforms import rigid
from carla_sync.messages.motion import Placement


def test_a_placement_is_its_matrix_at_any_angle():
    half_turns = np.pi * np.array([*np.eye(3), (0.6, -0.8, 0)])
    for turn in [*np.random.default_rng(0).normal(0, 2, (100, 3)), *half_turns, np.zeros(3)]:
        rotation = Rotation.from_rotvec(turn)
        xyz, xyzw = Placement.of(rigid(rotation.as_matrix(), (1, -2, 3)))
        assert list(xyz) == [1, -2, 3]
        assert xyzw[3] >= 0
        assert np.linalg.norm(xyzw) == pytest.approx(1, abs=1e-14)
        assert (Rotation.from_quat(xyzw) * rotation.inv()).magnitude() < 1e-14
