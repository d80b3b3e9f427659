import pytest

from carla_sync.api import BadInputError, Matching, open_dataset
from carla_sync.dataset.formats.extrinsics import read_extrinsics
from support.drives import OPTICAL_FROM_BODY, extrinsics_file
from support.foreign_bags import (
    LIDAR,
    MS,
    run,
)

LEFT = "/left/image_raw"


@pytest.mark.parametrize("name", ["left", "left_image_raw", LEFT])
def test_extrinsics_name_their_camera_by_frame_stream_or_topic(two_cameras, tmp_path, name):
    file = extrinsics_file(tmp_path / "e.yaml", OPTICAL_FROM_BODY, camera_frame=name)
    still = Matching(LIDAR, offsets_ns={LEFT: -20 * MS, "/right/image_raw": -20 * MS})
    with open_dataset(two_cameras, matching=still, extrinsics=file) as dataset:
        assert dataset[0].view(LEFT).camera_from_lidar == pytest.approx(OPTICAL_FROM_BODY)
        assert dataset[0].view("right_image_raw").camera_from_lidar[0, 3] == pytest.approx(-0.5)


@pytest.mark.parametrize("command", [["overlay"], ["export", "--format", "kitti"]])
@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ({"camera_frame": "right"}, "for right_image_raw, not for left_image_raw"),
        ({"lidar_frame": "rear"}, "for rear_points, not for lidar_points"),
    ],
)
def test_another_sensors_extrinsics_are_refused(two_cameras, tmp_path, command, names, cause):
    file = extrinsics_file(tmp_path / "e.yaml", OPTICAL_FROM_BODY, **names)
    options = "--reference", LIDAR, "--camera", LEFT, "--extrinsics", file
    assert cause in run(*command, two_cameras, "-o", tmp_path / "out", *options, code=2)
    assert not (tmp_path / "out").exists()


def test_like_tf_takes_any_of_yamls_booleans_and_nothing_else(tmp_path):
    def read(word):
        return read_extrinsics(extrinsics_file(tmp_path / "e", OPTICAL_FROM_BODY, like_tf=word))

    assert [read(word).is_like_tf for word in ("yes", "True", "no", None)] == [1, 1, 0, 0]
    with pytest.raises(BadInputError, match="'ture' is neither"):
        read("ture")
