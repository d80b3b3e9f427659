import os
import time
from pathlib import Path

import pytest

from support.recovered import recover
from support.rigs import sensor, write_rig
from support.ros import PROGRAMS, launch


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


@pytest.mark.parametrize("recorder", ["ours", "ros2 bag record"])
def test_a_bag_plays_on_the_other_distribution_with_tf_static_latched(start, tmp_path, recorder):
    other = "jazzy" if os.environ["ROS_DISTRO"] == "humble" else "humble"
    play = on(other, "ros2 bag play bag --loop")
    rig = write_rig(tmp_path / "rig.yaml", sensor("lidar"), sensor("rgb"), duration=3600)
    if recorder == "ours":
        start(*launch(rig=rig, duration=2, output="bag")).succeeds()
    else:
        stock = start("ros2", "bag", "record", "-s", "mcap", "-o", "bag", "/tf_static", "/tf")
        run = start(*launch(rig=rig, record="false"))
        stock.wait_for("Subscribed to topic '/tf_static'")
        time.sleep(1)
        for one in (run, stock):
            one.press_ctrl_c()
            one.wait()
        assert recover(tmp_path / "bag").exit_code == 0
    player = start(*play)
    topics = "/tf_static=tf2_msgs/msg/TFMessage /tf=tf2_msgs/msg/TFMessage"
    listener = start(*on(other, f"python3 {PROGRAMS / 'subscriber.py'} {topics}"))
    listener.wait_for("heard /tf\n")
    listener.wait_for("heard /tf_static")
    assert player.process.poll() is None
