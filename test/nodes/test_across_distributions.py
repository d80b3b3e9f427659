import os
import time
from pathlib import Path

import pytest

from support.recovered import recover
from support.ros import PROGRAMS
from support.storages import STORAGE_NAMES, store_short_run


def on(distro, script):
    """A shell that has only that distribution sourced."""
    if not Path(f"/opt/ros/{distro}/setup.bash").exists():
        pytest.skip(f"ROS 2 {distro} is not installed")
    kept = ("HOME", "ROS_DOMAIN_ID", "ROS_LOG_DIR", "ROS_AUTOMATIC_DISCOVERY_RANGE")
    environment = [f"{name}={os.environ[name]}" for name in kept]
    environment += ["PATH=/usr/bin:/bin", "ROS_LOCALHOST_ONLY=1", "PYTHONUNBUFFERED=1"]
    return [
        "env",
        "-i",
        *environment,
        "bash",
        "-c",
        f"source /opt/ros/{distro}/setup.bash; exec {script}",
    ]


def assert_plays(start, distro):
    """The folder `bag` plays, and a subscriber that starts late still gets /tf_static."""
    info = start(*on(distro, "ros2 bag info bag")).succeeds().output
    assert "Topic: /tf_static | Type: tf2_msgs/msg/TFMessage" in info
    player = start(*on(distro, "ros2 bag play bag --loop"))
    topics = "/tf_static=tf2_msgs/msg/TFMessage /tf=tf2_msgs/msg/TFMessage"
    listener = start(*on(distro, f"python3 {PROGRAMS / 'subscriber.py'} {topics}"))
    listener.wait_for("heard /tf\n")
    listener.wait_for("heard /tf_static")
    assert player.process.poll() is None


@pytest.mark.parametrize("distro", ["humble", "jazzy"])
@pytest.mark.parametrize("storage", STORAGE_NAMES)
def test_every_storage_plays_on_both_distributions(start, tmp_path, storage, distro):
    store_short_run(tmp_path / "bag", storage, split_ns=10**9)
    assert_plays(start, distro)


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_a_stock_bag_plays_on_the_other_distribution_after_recover(start, tmp_path, storage):
    other = "jazzy" if os.environ["ROS_DISTRO"] == "humble" else "humble"
    on(other, "")  # skips if it is not installed
    store_short_run(tmp_path / "source", "mcap")
    stock = start("ros2", "bag", "record", "-s", storage, "-o", "bag", "/tf_static", "/tf")
    player = start("ros2", "bag", "play", "source", "--loop")
    stock.wait_for("Subscribed to topic '/tf_static'")
    stock.wait_for("Subscribed to topic '/tf'")
    time.sleep(2)
    for one in (player, stock):
        one.press_ctrl_c()
        one.wait()
    assert recover(tmp_path / "bag").exit_code == 0
    assert_plays(start, other)
