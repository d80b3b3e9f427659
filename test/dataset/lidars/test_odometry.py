import numpy as np
import pytest

from carla_sync.dataset.lidars.odometry import estimate_trajectories, follow_lidar
from carla_sync.dataset.lidars.sweeps import Deskewing, Sweep
from carla_sync.dataset.sources.opening import open_frames
from support import drives, streets
from support.foreign_bags import write_bag

# Each is a normal, then its distance from the LiDAR.
ROAD, LEFT, RIGHT, ROOF = (0, 0, -1, 2), (0, 1, 0, 5), (0, -1, 0, 3), (0, 0, 1, 3)


def between(planes, seed=0, pipe_m=np.inf):
    """What 16 rings see of endless planes, and of an upright pipe around the LiDAR."""
    azimuth, elevation = np.meshgrid(np.radians(np.arange(360)), np.radians(np.arange(-24, 8, 2)))
    level = np.cos(elevation)
    rays = np.dstack([level * np.cos(azimuth), level * np.sin(azimuth), np.sin(elevation)])
    rays, planes = rays.reshape(-1, 3), np.array(planes)
    range_m = (planes[:, 3] / (rays @ planes[:, :3].T).clip(1e-9)).min(axis=1)
    range_m = np.minimum(range_m, pipe_m / level.ravel())
    range_m += np.random.default_rng(seed).normal(0, 0.02, len(rays))
    return (rays * range_m[:, None])[range_m < 80]


def sweeps(clouds):
    return [Sweep(xyz, None, None, streets.ns(n / 10)) for n, xyz in enumerate(clouds)]


def among_pillars(number):
    place = streets.straight(number / 10)
    return streets.sweep(lambda _: place, number / 10, noise_m=0.01)[0]


@pytest.mark.parametrize(
    ("planes", "pipe_m"),
    [
        ([ROAD], np.inf),
        ([ROAD, LEFT], np.inf),
        ([ROAD, LEFT, RIGHT], np.inf),
        ([ROAD, LEFT, RIGHT, ROOF], np.inf),
        ([ROAD], 15),
    ],
    ids=["a plain", "one wall", "a corridor", "a tunnel", "a round hall"],
)
def test_a_motion_that_the_scene_hides_is_not_taken_for_a_standstill(planes, pipe_m):
    assert not estimate_trajectories(sweeps(between(planes, n, pipe_m) for n in range(3)), 2)


def test_a_true_standstill_is_still_found():
    corner = [ROAD, LEFT, (1, 0, 0, 12)]
    (found,) = estimate_trajectories(sweeps(between(corner, n) for n in range(3)), 2)
    assert np.allclose(found.world_from_lidar, np.eye(4), atol=0.01)


def test_the_drive_is_followed_on_both_sides_of_a_tunnel():
    tunnel = [ROAD, LEFT, RIGHT, ROOF]
    clouds = [between(tunnel, n) if 3 <= n < 5 else among_pillars(n) for n in range(8)]
    before, after = estimate_trajectories(sweeps(clouds), 3)
    assert (before.times_ns[-1], after.times_ns[0]) == (streets.ns(0.2), streets.ns(0.5))
    for found in (before, after):
        assert np.allclose(found.world_from_lidar[-1, :3, 3], (1.8, 0, 0), atol=0.03)


def test_a_bag_of_a_plain_gets_a_warning_and_no_poses(tmp_path):
    clouds = [drives.lidar(streets.ns(n / 10), between([ROAD], n)) for n in range(12)]
    with open_frames(write_bag(tmp_path / "bag", clouds)) as frames:
        assert not follow_lidar(frames, frames.streams[frames.reference], Deskewing())
        assert [note.code for note in frames.warnings] == ["unknown-motion"]
