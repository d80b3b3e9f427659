"""These tests need real ROS 2 with this package built and sourced: see .ci/with-ros."""

import importlib.util
import itertools
import os
from pathlib import Path

import pytest

RMWS = [
    rmw
    for rmw in ("rmw_cyclonedds_cpp", "rmw_fastrtps_cpp")
    for prefix in os.environ.get("AMENT_PREFIX_PATH", "").split(":")
    if Path(prefix, "share", rmw).is_dir()
]
_domains = itertools.cycle(range(20, 100))


@pytest.fixture(autouse=True)
def ros_on_this_machine_only(monkeypatch, tmp_path):
    if importlib.util.find_spec("rclpy") is None:
        pytest.skip("ROS 2 is not installed")
    if os.environ["ROS_DISTRO"] == "humble":
        monkeypatch.setenv("ROS_LOCALHOST_ONLY", "1")
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    monkeypatch.setenv("ROS_DOMAIN_ID", str(next(_domains)))
    monkeypatch.setenv("ROS_LOG_DIR", str(tmp_path / "log"))


@pytest.fixture(params=RMWS or ["no DDS"])
def each_dds(request, monkeypatch, slow):
    monkeypatch.setenv("RMW_IMPLEMENTATION", request.param)


@pytest.fixture
def start(tmp_path, slow):
    """Starts ROS commands, and kills whatever is left of them afterwards."""
    from support.ros import Started

    started = []

    def start_one(*arguments):
        started.append(Started(arguments, tmp_path / f"output{len(started)}.txt", tmp_path))
        return started[-1]

    yield start_one
    for one in started:
        one.kill()
        print(one.output[-4000:])  # shown if the test has failed
