"""Measures the usual pipeline: cv_bridge, the approximate synchroniser and `ros2 bag record`."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import yaml

from benchmarks.workloads import FRAME_HZ, workload_rig

_TRIAL_S = 4
# Longer than the topics' queues, which would otherwise hide a backlog.
_LEAST_FRAMES = 25
_DRAIN_S = 1.5
_EXIT_S = 10
_STEP = 1.1


class RateSearch:
    """Finds the highest frame rate at which the stock pipeline loses nothing. Each search starts
    where the last ended, so a repeat mostly takes two trials."""

    def __init__(
        self, scratch: Path, workload: str, environment: Mapping[str, str], first_try: float
    ) -> None:
        self._trial, self._rate = partial(_trial, scratch, workload, environment), first_try

    def highest_lossless(self) -> float:
        """Returns the highest lossless rate. It steps down until nothing is lost, or else up until
        messages are lost or the publisher cannot keep up."""
        reached = self._trial(self._rate)
        if reached:
            while reached * _STEP > self._rate and (higher := self._trial(self._rate * _STEP)):
                self._rate, reached = self._rate * _STEP, max(reached, higher)
        while not reached:
            if self._rate < 1:
                return self._rate  # an upper bound: a slower trial would take minutes
            self._rate /= _STEP
            reached = self._trial(self._rate)
        self._rate = min(self._rate, reached * _STEP)
        return reached


def _trial(scratch: Path, workload: str, environment: Mapping[str, str], rate: float) -> float:
    """Runs at one rate, and returns the rate reached, or 0 if any message was lost."""
    frames, bag = max(_LEAST_FRAMES, round(rate * _TRIAL_S)), scratch / "stock"
    sensors = workload_rig(workload, frames).sensors
    nodes = [sys.executable, "-m", "benchmarks.ros.stock_nodes"]
    commands = (
        ["ros2", "bag", "record", "-s", "mcap", "-o", str(bag), *(f"/{s.id}" for s in sensors)],
        [*nodes, "sync", workload],
        [*nodes, "publish", workload, str(frames), str(rate)],
    )
    _, synchroniser, publisher = processes = [
        subprocess.Popen(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        for command in commands
    ]
    try:
        assert publisher.stdout and synchroniser.stdout
        reached = float(publisher.stdout.readline())
        time.sleep(_DRAIN_S)
    finally:
        for process in processes:
            process.send_signal(signal.SIGINT)
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_S)
            process.kill()
    sets = int(synchroniser.stdout.read())
    metadata = yaml.safe_load((bag / "metadata.yaml").read_text())["rosbag2_bagfile_information"]
    shutil.rmtree(bag)
    sent = sum(round(frames * sensor.rate_hz / FRAME_HZ) for sensor in sensors)
    print(f"  stock {workload} at {rate:.1f}: {metadata['message_count']} of {sent} messages, "
          f"{sets} of {frames} sets, {reached:.1f} frames/s", file=sys.stderr)  # fmt: skip
    return reached if metadata["message_count"] == sent and sets >= frames else 0.0
