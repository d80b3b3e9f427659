import pytest

from support.rigs import make_rig, sensor
from support.worlds import car, record, scene, straight, wall


@pytest.fixture(scope="package")
def approach(tmp_path_factory):
    """The vehicle drives at 5 m/s towards a wall at 30 m. One car stands at 20 m and 4 m to the
    left, and another is hidden behind the wall."""
    view = {"image_size_x": 320, "image_size_y": 180, "fov": 90}
    kinds = ("rgb", "semantic", "depth")
    rig = make_rig(
        *(sensor(kind, view) for kind in kinds), *map(sensor, ("lidar", "imu")), duration=0.4
    )
    bodies = car(7, straight(0, 20, -4)), car(8, straight(0, 36, 8)), wall(30)
    return record(tmp_path_factory.mktemp("approach") / "bag", rig, scene(*bodies, ego=straight(5)))
