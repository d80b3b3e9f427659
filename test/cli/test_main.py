"""How the program ends when the machine, and not the input, is the trouble."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from carla_sync.bags.bag import Bag
from support.foreign_bags import CAMERA, LIDAR, T0, drive, messages, run, steady, write_bag
from support.processes import command, wait_until, with_small_disk

STALLED = """
import pathlib, sys, time
from carla_sync.cli.main import main
from carla_sync.dataset import unpack
unpack.unpack = lambda *_, **__: (pathlib.Path(sys.argv[1]).touch(), time.sleep(600))
main(sys.argv[2:])
"""


@pytest.fixture
def compressed_bag(tmp_path):
    return write_bag(tmp_path, drive({CAMERA: steady(10, 1), LIDAR: steady(10, 1)}), "mcap", "file")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_stopped_command_leaves_nothing_in_the_way(tmp_path, compressed_bag, number):
    scratch, started, out = tmp_path / "scratch", tmp_path / "started", tmp_path / "out"
    scratch.mkdir()
    arguments = [sys.executable, "-c", STALLED, started, "unpack", compressed_bag, "-o", out]
    with subprocess.Popen(
        arguments,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        wait_until(lambda: started.exists() or process.poll() is not None)
        assert out.exists()
        process.send_signal(number)
    if number == signal.SIGKILL:
        assert "is unfinished" in run("inspect", out, code=2)
    else:
        assert process.returncode == 128 + number and not out.exists()
    assert list(scratch.iterdir()) == []
    assert "10 frames" in run("unpack", compressed_bag, "-o", out)


@pytest.mark.parametrize("arguments", [["--help"], ["check", "nuscenes"]])
def test_a_full_standard_output_is_named(arguments):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command(*arguments), stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: Cannot write to standard output")
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr


@pytest.mark.parametrize("compression", ["file", None])
def test_a_full_tmpdir_is_blamed_and_not_the_bag_or_the_output(tmp_path, compression):
    built = messages()
    lens = built.camera_info(T0, np.eye(3), np.zeros(300_000))
    stored = [("/camera/camera_info", T0 + n, lens) for n in range(8)]
    bag = write_bag(tmp_path, [*stored, (CAMERA, T0, built.image(T0))], "mcap", compression)
    arguments = [f"TMPDIR={tmp_path / 'small'}", *command("unpack", bag, "-o", tmp_path / "out")]
    done = with_small_disk(tmp_path / "small", "1m", ["env", *arguments])
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "set TMPDIR" in done.stderr and str(tmp_path / "small") in done.stderr


@pytest.mark.parametrize(
    "allocate",
    [lambda: np.empty(2**60, np.uint8), lambda: cv2.resize(np.zeros((2, 2)), (2**28, 2**28))],
)
def test_running_out_of_memory_is_a_sentence(tmp_path, compressed_bag, monkeypatch, allocate):
    monkeypatch.setattr(Bag, "read", lambda *_: allocate())
    assert "The memory ran out" in run("unpack", compressed_bag, "-o", tmp_path / "out", code=1)
    assert not (tmp_path / "out").exists()


def test_a_topic_cannot_steer_the_terminal(tmp_path):
    topic = "/cam\x1b]0;title\x07\x1b[2J\x9b/image"
    unstamped = np.zeros(10, int), steady(10, 1)[1]
    bag = write_bag(tmp_path, drive({topic: unstamped, LIDAR: steady(10, 1)}))
    (bag / "drive.mcap").rename(bag / "\x1b[2J.mcap")
    (bag / "metadata.yaml").unlink()
    os.truncate(bag / "\x1b[2J.mcap", (bag / "\x1b[2J.mcap").stat().st_size - 9)
    for arguments in (
        ["inspect"],
        ["unpack", "-o", tmp_path / "refused"],
        ["unpack", "-o", tmp_path / "out", "--receive-time", "image"],
        ["export", "--format", "kitti", "-o", tmp_path / "kitti"],
        ["rewrite", "-o", tmp_path / "new", "--offset", "absent=1"],
        ["recover"],
    ):
        said = run(*arguments, bag, code=None)  # click would strip only some of these codes
        assert not {"\x1b", "\x07", "\x9b"} & set(said), arguments
