"""The bridge node on prepared buffers. Arguments: workload, frames, compression, a file to fill
with the time of the first tick."""

import sys
from pathlib import Path

from benchmarks.workloads import PreparedSimulator, workload_rig
from carla_sync.nodes.bridge import publish_run
from carla_sync.nodes.runner import NodeRunner, run_node
from carla_sync.runtime import stop_on_signals, tune_for_large_buffers


def run(runner: NodeRunner) -> None:
    workload, frames, compression, clock_file = sys.argv[1:5]
    rig = workload_rig(workload, int(frames), compression)
    simulator = PreparedSimulator(rig)
    publish_run(runner, rig, simulator)
    Path(clock_file).write_text(repr(simulator.first_tick_s))


tune_for_large_buffers()
run_node("bridge", run, stop_on_signals())
