import json
import os
import random
import signal
import time

import pytest

from carla_sync.rig.loading import load_rig
from support.processes import command, wait_for_data, with_small_disk
from support.recordings import Recorded
from support.recovered import assert_recovers_to_a_prefix, recover
from support.rigs import sensor, write_rig
from support.ros import launch
from support.worlds import record

SOAK = bool(os.environ.get("CARLA_SYNC_SOAK"))


@pytest.fixture
def rig(tmp_path):
    sensors = sensor("rgb"), sensor("lidar"), sensor("imu")
    return write_rig(
        tmp_path / "rig.yaml", *sensors, duration=3600, recording={"split_duration_s": 1}
    )


@pytest.fixture
def running(start, rig, tmp_path):
    run = start(*launch(rig=rig, output=tmp_path / "bag"))
    wait_for_data(tmp_path / "bag", run.process)
    return run


def assert_plays(start, bag, status):
    recorded = Recorded(bag)
    assert recorded.sidecar["status"] == status
    recorded.assert_accounted_for()
    # The player can hang if it ends within a millisecond of starting.
    start("ros2", "bag", "play", bag, "--rate", 1000, "--delay", 0.3).succeeds()
    return recorded


def twice(run):
    run.press_ctrl_c()
    time.sleep(0.05)
    run.press_ctrl_c()


@pytest.mark.parametrize(
    "ending",
    [
        lambda run: run.press_ctrl_c(),
        twice,
        lambda run: run.process.terminate(),
        lambda run: os.killpg(run.process.pid, signal.SIGTERM),
        lambda run: os.kill(run.pid_of("recorder"), signal.SIGTERM),
    ],
    ids=["ctrl-c", "two ctrl-c", "sigterm to launch", "sigterm to all", "sigterm to recorder"],
)
def test_a_request_to_stop_loses_nothing(start, running, tmp_path, ending):
    ending(running)
    running.wait()
    recorded = assert_plays(start, tmp_path / "bag", "interrupted")
    reasons = {why for entry in recorded.sidecar["topics"].values() for why in entry["left_out"]}
    assert reasons == {"run_ended_early"}


@pytest.mark.parametrize("node", ["bridge", "sync", "recorder"])
def test_a_node_that_dies_fails_the_launch(start, running, tmp_path, node):
    os.kill(running.pid_of(node), signal.SIGKILL)
    assert running.wait() != 0
    if node == "recorder":
        assert json.loads((tmp_path / "bag/metadata.json").read_text())["status"] == "recording"
        assert recover(tmp_path / "bag").exit_code == 0
    assert_plays(start, tmp_path / "bag", "recovered" if node == "recorder" else "failed")


def test_a_sync_node_that_dies_with_every_sweep_matched_still_fails_the_run(start, tmp_path):
    """The launch then stops the other nodes as Ctrl-C would, and no frame is missing."""
    seldom = sensor("lidar", {"rotation_frequency": 1, "points_per_second": 2000})
    rig = write_rig(tmp_path / "rig.yaml", seldom, sensor("rgb", rate_hz=20), duration=3600)
    run = start(*launch(rig=rig, output=tmp_path / "bag"))
    wait_for_data(tmp_path / "bag", run.process)
    os.kill(run.pid_of("bridge"), signal.SIGSTOP)
    time.sleep(1)
    os.kill(run.pid_of("sync"), signal.SIGKILL)
    run.wait_for("sending signal 'SIGINT' to process[bridge")
    os.kill(run.pid_of("bridge"), signal.SIGCONT)
    assert run.wait() != 0
    assert "sync node is gone" in assert_plays(start, tmp_path / "bag", "failed").sidecar["reason"]


def test_a_full_disk_fails_the_launch_and_leaves_a_whole_bag(start, rig, tmp_path):
    arguments = launch(rig=rig, output=tmp_path / "disk/bag")
    result = with_small_disk(tmp_path / "disk", "4m", arguments, keep=tmp_path / "kept")
    assert result.returncode != 0
    assert "No space left on device" in result.stdout
    assert "Traceback" not in result.stdout
    assert len(assert_plays(start, tmp_path / "kept/bag", "failed")["lidar"]) > 10


@pytest.mark.parametrize("seed", range(25 if SOAK else 2))
@pytest.mark.parametrize("way", ["launch", "collect"])
def test_a_kill_at_a_random_moment_recovers_with_no_hole(start, rig, tmp_path, way, seed):
    bag = tmp_path / "bag"
    direct = command("collect", rig, "--simulator", "builtin", "-o", bag)
    run = start(*(launch(rig=rig, output=bag) if way == "launch" else direct))
    wait_for_data(bag, run.process, size_bytes=100_000)
    time.sleep(random.Random(seed).uniform(0, 1))
    run.kill()
    duration = len(list(bag.glob("*.mcap"))) + 2
    assert_recovers_to_a_prefix(bag, record(tmp_path / "whole", load_rig(rig, duration=duration)))
    assert_plays(start, bag, "recovered")
