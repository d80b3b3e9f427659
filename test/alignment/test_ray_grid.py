"""The short cuts that find a ray's neighbours, against comparing every ray with every other."""

import numpy as np
import pytest

from carla_sync.alignment.ray_grid import RayGrid, ray_steps_rad


def scan(seed, jitter, columns=60, rows=12):
    """Gives a full turn in ray steps, with some returns missing and some doubled."""
    random = np.random.default_rng(seed)
    grid = np.indices((columns, rows)).reshape(2, -1).T + random.uniform(0, 1, 2)
    grid = grid[random.uniform(size=len(grid)) > 0.1]
    grid = np.vstack([grid, grid[::20]])
    return grid + random.normal(0, jitter, grid.shape)


@pytest.mark.parametrize("jitter", [0.001, 0.05, 0.3])
@pytest.mark.parametrize("turn", [60, 59.6])
def test_neighbours_are_the_nearest_rays_also_across_the_seam(jitter, turn):
    grid = scan(1, jitter)
    grid[:, 0] %= turn
    rays = RayGrid(grid, turn)
    for axis, steps in ((0, 1), (0, -1), (1, 1), (1, -1), (0, 3)):
        apart = abs(grid[:, None] + steps * np.eye(2)[axis] - grid)
        distances = np.hypot((apart[..., 0] + turn / 2) % turn - turn / 2, apart[..., 1])
        expected = np.where(distances.min(axis=1) < 0.8, distances.argmin(axis=1), len(grid))
        assert np.array_equal(rays.neighbours(axis, steps), expected)


@pytest.mark.parametrize("steps_rad", [(0.003, 0.007), (0.008, 0.003), (0.0017, 0.035)])
def test_the_steps_are_found_however_unequal_they_are(steps_rad):
    angles = scan(2, 0.001, columns=200) * steps_rad
    assert ray_steps_rad(angles) == pytest.approx(steps_rad, rel=0.01)
