import cv2
import numpy as np
import pytest

from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.geometry.camera_model import CameraModel, Rectifier

K = np.array([[500.0, 0, 322], [0, 510, 236], [0, 0, 1]])
MODELS = {
    "plumb_bob": [-0.28, 0.07, 0.001, -0.0007, 0.01],
    "rational_polynomial": [0.5, -0.1, 0.001, 0.002, 0.02, 0.8, -0.05, 0.03],
    "equidistant": [-0.05, 0.02, -0.01, 0.002],
}
POINTS = np.random.default_rng(0).uniform((-9, -9, -9), (9, 9, 9), (20_000, 3))


def by_opencv(model, points):
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    return project(points[None], np.zeros(3), np.zeros(3), K, np.array(MODELS[model]))[0].reshape(
        -1, 2
    )


@pytest.mark.parametrize("model", MODELS)
def test_pixels_are_opencvs_and_rays_undo_them(model):
    lens = CameraModel(640, 480, K, model, np.array(MODELS[model]))
    pixels, depth_m, indices = lens.in_view(POINTS)
    assert len(indices) > 1000 and (depth_m == POINTS[indices, 2]).all() and depth_m.min() > 0
    assert abs(pixels - by_opencv(model, POINTS[indices])).max() < 1e-6
    assert abs(lens.rays(pixels) * depth_m[:, None] - POINTS[indices]).max() < 1e-3


def test_a_point_that_the_polynomial_folds_back_is_culled():
    # r (1 - 0.3 r²) peaks at r² = 1 / 0.9, and is back at 0.05 when r is 1.8.
    lens = CameraModel(640, 480, K, "plumb_bob", np.array([-0.3, 0, 0, 0]))
    points = np.array([[1.8, 0, 1], [0.1, 0, 1], [0.1, 0, -1], [np.nan, 0, 1], [0, 0, np.inf]])
    assert lens.project(points[:1])[0, 0] == pytest.approx(322 + 500 * 0.0504)
    assert lens.max_slope == pytest.approx(0.9**-0.5, abs=1e-3)
    assert lens.in_view(points).indices.tolist() == [1]


def test_a_rational_lens_ends_at_its_pole():
    lens = CameraModel(640, 480, K, "rational_polynomial", np.array([0, 0, 0, 0, 0, -0.25, 0, 0]))
    assert lens.max_slope == pytest.approx(2, abs=1e-2)


@pytest.mark.parametrize(
    ("model", "d", "cause"), [("omni", [], "omni"), ("equidistant", [0.1] * 5, "5 distortion")]
)
def test_an_unknown_model_is_refused(model, d, cause):
    with pytest.raises(ValueError, match=cause):
        CameraModel(640, 480, K, model, np.array(d))


@pytest.mark.parametrize("model", MODELS)
def test_a_rectified_spot_is_where_a_pinhole_puts_it(model):
    image = np.zeros((480, 640), np.uint8)
    ((u, v),) = by_opencv(model, np.array([[0.5, -0.3, 1]]))
    cv2.circle(image, (round(u), round(v)), 3, 255, -1)
    straight = Rectifier(CameraModel(640, 480, K, model, np.array(MODELS[model]))).rectify(
        as_bgr(image)
    )
    centre = np.argwhere(straight[..., 0] > 127).mean(axis=0)
    assert centre == pytest.approx((236 - 153, 322 + 250), abs=1)
