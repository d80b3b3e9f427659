import numpy as np

from carla_sync.calibration.radar_mounts import fit_candidates
from carla_sync.calibration.radar_scans import Scan
from carla_sync.geometry.transforms import rigid


def test_targets_keep_their_places_when_the_poses_are_in_utm():
    targets_m = np.random.default_rng(0).uniform((20, -15, 0), (50, 15, 0), (30, 3))
    origin_m, twist, scans = np.array([5e5, 9.3e6, 0]), np.array([0, 0, 0, 10.0, 0, 0]), []
    for place_m in np.outer(range(10), (1, 0, 0)):
        xyz = targets_m - place_m
        rates_m_s = -10 * xyz[:, 0] / np.linalg.norm(xyz, axis=1)
        pose = rigid(np.eye(3), origin_m + place_m)
        scans.append(Scan(xyz.astype(np.float32), rates_m_s, pose, twist))
    found_m = fit_candidates(scans, np.eye(4), 0.3)[0].targets_m - origin_m[:2]
    np.testing.assert_allclose(found_m, np.tile(targets_m[:, :2], (10, 1)), atol=0.01)
