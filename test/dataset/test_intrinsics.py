import numpy as np
import pytest
import yaml

from carla_sync.dataset.intrinsics import read_intrinsics
from carla_sync.errors import BadInputError

K = [[30, 0, 15.5], [0, 30, 11.5], [0, 0, 1]]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"camera_matrix": np.transpose(K).tolist()}, "row by row"),
        ({"dist_coeffs": [-0.3, 0.1, 0, 0, 0]}, "dist_coeffs is not read"),
        ({"D": [-0.3, 0.1, 0, 0, 0]}, "D is not read"),
    ],
)
def test_intrinsics_that_would_be_misread_are_refused(tmp_path, entries, cause):
    info = {"image_width": 32, "image_height": 24, "camera_matrix": K, "distortion_model": "none"}
    (file := tmp_path / "camera.yaml").write_text(yaml.safe_dump(info))
    assert read_intrinsics(file).k.tolist() == K
    file.write_text(yaml.safe_dump(info | entries))
    with pytest.raises(BadInputError, match=cause):
        read_intrinsics(file)
