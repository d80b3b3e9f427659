"""The parts of the search that needs no start, on inputs whose answer is known exactly."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from carla_sync.alignment.camera_motion import hand_eye
from carla_sync.alignment.edge_features import EdgeFeatures
from carla_sync.alignment.first_guess import outlier_chance
from carla_sync.alignment.score import COARSE_DEG
from carla_sync.alignment.wide_score import WideFrame, WideScore, level_from_lidar
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import transform_points
from support.drives import OPTICAL_FROM_BODY


def steps(times_s, turn_deg):
    """A vehicle that goes along its x axis and weaves by this much in each step."""
    turns = np.outer(np.radians(turn_deg) * np.sin(times_s), (0, 0, 1))
    return np.stack([turns, np.tile((1.0, 0, 0), (len(times_s), 1))], axis=1)


def matched(seed, turn_deg, delay_s):
    """Gives the motion, and how far each of its rotations is from the true one."""
    rng, times_s = np.random.default_rng(seed), np.linspace(0, 15, 40)
    truth = Rotation.from_quat(rng.normal(size=4))
    camera = steps(times_s + delay_s, turn_deg) @ truth.as_matrix().T
    camera += rng.normal(size=camera.shape) * np.radians([[0.03], [1]])
    camera[::8] = rng.normal(size=camera[::8].shape)  # tracks on passing traffic
    by_delay = np.array([steps(times_s + d, turn_deg) for d in np.linspace(-0.2, 0.2, 41)])
    motion = hand_eye(camera, by_delay)
    return motion, np.degrees((Rotation.from_matrix(motion.likely) * truth.inv()).magnitude())


@pytest.mark.parametrize("seed", range(4))
def test_a_drive_with_turns_gives_the_rotation_and_the_delay(seed):
    motion, misses_deg = matched(seed, 2, 0.12)
    assert misses_deg.min() < 1 and misses_deg.max() < 4
    assert motion.delay_s == pytest.approx(0.12, abs=0.011)


def test_a_straight_drive_leaves_the_roll_open_and_claims_no_delay():
    motion, misses_deg = matched(0, 0, 0.12)
    assert misses_deg.min() < 1 and len(misses_deg) == 360
    assert motion.delay_s == 0


def test_chance_gives_an_outlier_as_often_as_is_stated():
    draws = -np.sort(-np.random.default_rng(0).exponential(3, (3000, 50)))
    chances = np.array([outlier_chance(row) for row in draws])
    assert np.mean(chances < 0.01) == pytest.approx(0.01, abs=0.005)
    assert np.mean(chances < 0.2) == pytest.approx(0.2, abs=0.02)
    assert outlier_chance([90, 10]) > 0.01 and outlier_chance([0, 0, 0]) == 1


def steps_in_brightness(picture, pixels):
    """A frame whose LiDAR says that the image gets brighter to the right at these pixels."""
    lens = CameraModel(600, 400, np.array([[500, 0, 299.5], [0, 500, 199.5], [0, 0, 1]]))
    rays = np.column_stack([(pixels - (299.5, 199.5)) / 500, np.ones(len(pixels))])
    ones = np.ones(len(pixels))
    right = np.outer(ones, (0, -0.02, 0))
    features = EdgeFeatures(20 * rays @ OPTICAL_FROM_BODY[:3, :3], right, ones, ones > 0)
    return WideFrame(features, np.eye(4), lens, np.dstack([picture.astype(np.uint8)] * 3))


def breadth(*frames):
    return WideScore(frames, OPTICAL_FROM_BODY, COARSE_DEG).breadth()


def test_the_breadth_of_chance_is_normal_and_a_repeated_scene_adds_nothing():
    rng = np.random.default_rng(0)
    picture = np.kron(rng.integers(256, size=(40, 60)), np.ones((10, 10)))
    frames = [steps_in_brightness(picture, rng.uniform(0, 400, (300, 2))) for _ in range(40)]
    found = [breadth(frame) for frame in frames]
    assert abs(np.mean(found)) < 0.5 and 0.7 < np.std(found) < 1.3
    assert breadth(*[frames[0]] * 3) == pytest.approx(found[0], abs=1e-3)


@pytest.mark.parametrize(("is_spread", "cells"), [(False, 4), (True, 100)])
def test_breadth_counts_the_places_that_agree_and_not_the_features(is_spread, cells):
    """The same 100 features lie on edges: close together along one line, or far apart."""
    row, column = np.divmod(np.arange(100), 10)
    x, y = (110 + 40 * column, 20 + 40 * row) if is_spread else (310 + 0 * row, 150 + row * 6)
    picture = np.zeros((400, 600))
    for u, v in zip(x, y, strict=True):
        picture[v - 5 : v + 5, u : u + 8] = 200
    found = breadth(steps_in_brightness(picture, np.column_stack([x - 0.5, y])))
    assert found == pytest.approx(np.sqrt(cells), rel=0.15)


@pytest.mark.parametrize("tilt_deg", [(0, 0, 0), (10, -30, 50), (175, 0, 0)])
def test_a_tilted_or_hanging_lidar_is_levelled_by_the_ground(tilt_deg):
    rng = np.random.default_rng(0)
    ground = rng.uniform((-15, -15, -1.8), (15, 15, -1.8), (1000, 3))
    wall = rng.uniform((16, -15, -1.8), (16, 15, 6), (2000, 3))
    seen = Rotation.from_euler("xyz", tilt_deg, degrees=True).apply(np.vstack([ground, wall]))
    heights_m = transform_points(level_from_lidar(seen), seen[:1000])[:, 2]
    assert heights_m == pytest.approx(-1.8, abs=0.2)
