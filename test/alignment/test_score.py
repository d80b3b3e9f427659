"""The score and the gaps in pixels, on real frames and on a drawn one."""

import numpy as np
import pytest

from carla_sync.alignment.camera_poses import Exposure
from carla_sync.alignment.edge_features import Neighbour, find_viewpoint, gather_edge_features
from carla_sync.alignment.score import Observation, Score
from carla_sync.dataset.lidars.sweeps import Sweep
from carla_sync.dataset.transforms.buffer import TransformBuffer
from carla_sync.geometry.camera_model import CameraModel
from support import drives
from support.drives import OPTICAL_FROM_BODY, pose

AXES = [side * axis for axis in np.eye(3) for side in (-1, 1)]


def observed(xyz, image, k, mount):
    lens = CameraModel(*image.shape[1::-1], np.array(k))
    exposure = Exposure(lens, mount, TransformBuffer([], [], "lidar"), "lidar", None, None)
    sweep = Sweep(xyz, np.arange(len(xyz)), np.zeros(len(xyz), [("x", "f4")]), None)
    return Observation(exposure, sweep, image)


def assert_published_is_best(cloud, cameras):
    """Against turns of a degree about the cameras' axes, and about the LiDAR's."""
    scores, gaps_px = [], []
    for image, k, given in cameras:
        one = observed(cloud[:, :3], image, k, given)
        turns_deg = [np.zeros(3), *AXES, *(given[:3, :3] @ axis for axis in AXES)]
        tried = np.pad(np.radians(turns_deg), ((0, 0), (0, 4)))
        scores.append(Score([one]).under(tried).sum(axis=1))
        gaps_px.append([one.gaps_px(correction) for correction in tried])
    assert np.sum(scores, axis=0).argmax() == 0
    published, *turned = (np.concatenate(parts).mean() for parts in zip(*gaps_px, strict=True))
    assert published < min(*turned, 0.85 * np.mean(turned))


@pytest.mark.parametrize("name", ["object", "raw"])
def test_kittis_calibration_scores_better_than_any_turned_by_a_degree(name):
    image, cloud, p, rectified_from_lidar = drives.kitti_frame(name)
    baseline = pose(np.linalg.solve(p[:, :3], p[:, 3]))
    assert_published_is_best(cloud, [(image, p[:, :3], baseline @ rectified_from_lidar)])


def test_nuscenes_calibration_scores_better_than_any_turned_by_a_degree():
    info, cloud, images = drives.nuscenes_frame()
    cameras = info["images"].items()
    assert_published_is_best(
        cloud, [(images[name], c["cam2img"], np.array(c["lidar2cam"])) for name, c in cameras]
    )


@pytest.mark.parametrize("shift_px", [0, 3, -6, 20])
def test_the_gap_is_the_distance_to_the_drawn_edge_less_half_a_ray_step(shift_px):
    """A wall at 10 m fills the left half of the view, before one at 30 m."""
    azimuth, elevation = np.radians(np.mgrid[-39.9:40:0.2, -8:8:0.5].reshape(2, -1))
    rays = np.column_stack([np.ones(len(azimuth)), np.tan(azimuth), np.tan(elevation)])
    image = np.full((200, 400, 3), 60, np.uint8)
    image[:, 200 + shift_px :] = 180
    k = [[500, 0, 199.5], [0, 500, 99.5], [0, 0, 1]]
    xyz = rays * np.where(azimuth > 0, 10, 30)[:, None]
    gaps_px = observed(xyz, image, k, OPTICAL_FROM_BODY).gaps_px()
    expected_px = np.clip(abs(shift_px) - 500 * np.radians(0.1), 0, 500 * np.radians(1))
    assert len(gaps_px) == 32
    assert gaps_px == pytest.approx(expected_px, abs=0.7)


def scan(*plates):
    """Rays onto a wall at 30 m, a road 2 m down, and upright plates: distance, from y, to y."""
    azimuth, elevation = np.radians(np.mgrid[-39.9:40:0.2, -12:8:0.5].reshape(2, -1))
    rays = np.column_stack([np.ones(len(azimuth)), np.tan(azimuth), np.tan(elevation)])
    reach = np.minimum(30, 2 / np.maximum(-rays[:, 2], 1e-9))
    for x_m, right_m, left_m in plates:
        reach[(rays[:, 1] * x_m > right_m) & (rays[:, 1] * x_m < left_m) & (reach > x_m)] = x_m
    return rays * reach[:, None]


def test_the_viewpoint_is_the_origin_unless_the_cloud_was_moved():
    xyz, camera_m = scan((6, -3, -2), (9, 1, 2), (14, 4, 6)), np.array([0.4, 0.3, -0.3])
    assert not find_viewpoint(xyz, camera_m).any()
    roof_m = np.array([1.5, 0, 2])
    assert find_viewpoint(xyz + roof_m, camera_m + roof_m) == pytest.approx(roof_m, abs=0.35)


def test_what_moves_or_rides_along_gives_no_features():
    """The vehicle goes 1 m forward, past a post, with a bar on its own nose and behind a van."""

    def sweep(driven_m):
        xyz = scan((12 - driven_m, 3, 3.5), (16 - driven_m, -9, -8), (4, -0.9, -0.8), (20, 0, 2))
        return Sweep(xyz, np.arange(len(xyz)), np.zeros(len(xyz), [("x", "f4")]), None)

    def distances_m(*neighbours):
        lens = CameraModel(800, 400, np.array([[500, 0, 399.5], [0, 500, 199.5], [0, 0, 1]]))
        found = gather_edge_features(sweep(0), neighbours, lens, OPTICAL_FROM_BODY)
        return set(found.xyz[found.xyz[:, 2] > 0, 0].round())

    assert distances_m() == {4, 12, 16, 20}
    assert distances_m(Neighbour(sweep(1), pose((1, 0, 0)))) == {12, 16}
