from pathlib import Path

import pytest

from carla_sync.runtime import tune_for_large_buffers

# As the programs do, and before NumPy loads: its spinning threads crawl on a busy machine.
tune_for_large_buffers()


def pytest_configure(config):
    """`colcon test` names the package, and has none of the test extras. It checks the build."""
    if config.getoption("junitprefix") == "carla_sync":
        config.args = [str(Path(__file__).parent / "nodes" / "test_installation.py")]


@pytest.fixture(scope="session")
def street(tmp_path_factory):
    """Pulls away and enters a turn. The LiDAR faces left and is not de-skewed, and the cameras
    run at another rate, one of them tilted."""
    # Not at the top, since colcon's Python may lack what these import.
    from support.rigs import make_rig, sensor
    from support.worlds import record

    view = {"image_size_x": 320, "image_size_y": 180, "fov": 90}
    rig = make_rig(
        sensor("lidar", {"channels": 32, "points_per_second": 192000}, yaw=-90, sweep="raw"),
        sensor("rgb", view, rate_hz=12),
        sensor("rgb", view, id="tilted", yaw=-40, pitch=-8, roll=3, rate_hz=12),
        sensor("semantic"),
        sensor("radar", {"horizontal_fov": 90, "vertical_fov": 10}),
        duration=5,
        traffic_density=1,
        walkers=30,
    )
    return record(tmp_path_factory.mktemp("street") / "street", rig)
