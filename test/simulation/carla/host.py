"""Runs on the client's own Python. Imports everything once, then forks a child for each job.

Under emulation the imports take far longer than most jobs. Jobs come as lines of JSON on standard
input, and each is answered by two lines: the child's process id, then its exit code. The
arguments are a rig file and an OpenDRIVE file to warm up on.
"""

import gc
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from carla_sync.runtime import tune_for_large_buffers

tune_for_large_buffers()
gc.disable()  # until the warm-up is over, since little of what it makes is garbage

import carla  # noqa: E402
import cv2  # noqa: E402

from carla_sync.cli.main import main  # noqa: E402


def warm_up(rig_path, map_path):
    """Does once what each job would otherwise do first: it loads what the commands import late,
    compiles the messages' serialisers and fills the emulator's code cache."""
    from carla_sync.collect import collect
    from carla_sync.maps.opendrive import read_road_lines
    from carla_sync.recording.summary import summarise
    from carla_sync.rig.loading import load_rig
    from carla_sync.simulation.backends import BuiltinSimulator

    cv2.setNumThreads(0)  # threads do not survive a fork
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        summarise(folder, collect(load_rig(rig_path), BuiltinSimulator(), folder))
    read_road_lines(Path(map_path).read_text(), (0, 0), 2000)
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def next_job():
    """Returns only in a child, which then ends as any program does, destructors and all."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def run(job):
    signal.alarm(job["limit_s"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(job[name], os.O_WRONLY | os.O_CREAT), descriptor)
    exec(job["code"], {"carla": carla, "sys": sys})
    if job["arguments"]:
        main(job["arguments"], prog_name="carla-sync")


warm_up(*sys.argv[1:])
run(next_job())
