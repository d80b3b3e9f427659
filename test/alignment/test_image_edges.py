import numpy as np
import pytest

from carla_sync.alignment.edge_features import find_edge_features
from carla_sync.alignment.image_edges import ImageEdges, depth_edge_gaps_px
from carla_sync.dataset.cameras.projection import View
from carla_sync.geometry.camera_model import CameraModel
from support.drives import OPTICAL_FROM_BODY


@pytest.mark.parametrize("shift_px", [0, 5])
def test_searching_only_around_the_depth_edges_finds_what_the_whole_image_does(shift_px):
    """Two boards, which are far apart in the image, stand 10 m away before a wall at 30 m."""
    lens = CameraModel(900, 500, np.array([[600, 0, 449.5], [0, 600, 249.5], [0, 0, 1.0]]))
    boards = (slice(200, 300), slice(100, 160)), (slice(170, 250), slice(700, 800))
    depth_m, picture = np.full((500, 900), 30.0), np.full((500, 900, 3), 60, np.uint8)
    for board in boards:
        depth_m[board], picture[board] = 10, 200
    picture = np.roll(picture, shift_px, axis=1)
    u, v = np.mgrid[1:900:3, 140:360:6].reshape(2, -1)
    xyz = lens.rays(np.column_stack([u, v])) * depth_m[v, u, None] @ OPTICAL_FROM_BODY[:3, :3]
    features = find_edge_features(xyz, None, lens, OPTICAL_FROM_BODY)
    pixels, across_px = features.in_image(lens, OPTICAL_FROM_BODY)
    gaps_px = depth_edge_gaps_px(View(lens, OPTICAL_FROM_BODY, ""), xyz, picture)
    assert gaps_px == pytest.approx(ImageEdges(picture, lens).gaps_px(pixels, across_px))
    upright_px = gaps_px[abs(across_px).argmax(axis=1) == 0]
    # Half of the three pixels between two rays is forgiven.
    assert len(upright_px) > 40
    assert np.median(upright_px) == pytest.approx(max(shift_px - 1.5, 0), abs=1)
