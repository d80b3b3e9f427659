"""The two tiers of tests, `colcon test`, and the recordings that several folders share."""

import gc
import os
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

from carla_sync.runtime import tune_for_large_buffers

# As the programs do, and before NumPy loads: its spinning threads crawl on a busy machine.
tune_for_large_buffers()

ROOT = Path(__file__).parents[1]
# These are in processor time, with that of the programs that a test runs.
QUICK_TEST_LIMIT_S = 3
QUICK_SETUP_LIMIT_S = 10
_IS_QUICK_BY_DEFAULT = pytest.StashKey[bool]()
_RESTARTED = "CARLA_SYNC_COLCON_TEST"


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Makes `colcon test` run the quick node tests. It uses the system's Python, which lacks what
    pip installed, so we start again on the Python of the built nodes, and off the network."""
    if config.getoption("junitprefix") != "carla_sync" or _RESTARTED in os.environ:
        return
    from ament_index_python import get_package_prefix

    node = Path(get_package_prefix("carla_sync"), "lib/carla_sync/sync_node")
    python = node.read_text().splitlines()[0].removeprefix("#!")
    # colcon's own options are in PYTEST_ADDOPTS, and so they reach the new process.
    command = [ROOT / ".ci/loopback-only", python, "-m", "pytest", "-m", "quick", "test/nodes"]
    # A user's CI may not allow network namespaces, which only ours insists on.
    os.execvpe("bash", ["bash", *command, *sys.argv[1:]], os.environ | {_RESTARTED: "1", "CI": ""})


def pytest_configure(config):
    """Gives the workers a folder for their shared drives. `.ci/run` gives its suites one."""
    if "CARLA_SYNC_TEST_DRIVES" not in os.environ:
        drives = tempfile.TemporaryDirectory(prefix="carla_sync_drives_")
        config.add_cleanup(drives.cleanup)
        os.environ["CARLA_SYNC_TEST_DRIVES"] = drives.name


@pytest.fixture(scope="session")
def slow():
    """A costly fixture asks for this one, which puts every test that uses it in the slow tier."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks every test as `quick` unless it is slow. The slow tier is `-m "not quick"`."""
    for item in items:
        if "slow" not in item.fixturenames and not item.get_closest_marker("slow"):
            item.stash[_IS_QUICK_BY_DEFAULT] = not item.get_closest_marker("quick")
            item.add_marker("quick")


@pytest.hookimpl(hookwrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the modules and the tests, which live to the end anyway, and
    lets it run less often, since a decoded recording is a great many small objects."""
    gc.disable()
    yield
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_setup(item):
    yield from _warn_if_costly(item, QUICK_SETUP_LIMIT_S, "Let its costly fixture ask for `slow`.")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item):
    yield from _warn_if_costly(item, QUICK_TEST_LIMIT_S, "Mark it with @pytest.mark.slow.")


def _warn_if_costly(item, limit_s, advice):
    """Names a costly test that nobody has given a tier. It does not fail, as machines differ."""
    began_s = sum(os.times()[:4])
    yield
    used_s = sum(os.times()[:4]) - began_s
    if used_s > limit_s and item.stash.get(_IS_QUICK_BY_DEFAULT, False):
        warnings.simplefilter("always", pytest.PytestWarning)  # Some tests make warnings errors.
        item.warn(pytest.PytestWarning(f"This quick test took {used_s:.0f} s. {advice}"))


@pytest.fixture(scope="session")
def street(tmp_path_factory):
    """Pulls away and enters a turn. The LiDAR faces left and is not de-skewed, and the cameras
    run at another rate, one of them tilted."""
    # Not at the top, since colcon's Python may lack what these import.
    from support.recordings import Recorded
    from support.rigs import make_rig, sensor
    from support.shared_drives import record_once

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
    return Recorded(record_once(tmp_path_factory.mktemp("street") / "street", rig))
