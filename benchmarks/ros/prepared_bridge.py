"""Runs the bridge node on prepared buffers. Its arguments are the workload, the frames, the
compression, and a file to fill with the seconds from the first tick to the last message."""

import sys
from pathlib import Path

from benchmarks.workloads import PreparedSimulator, workload_rig
from carla_sync.nodes.base import run_node
from carla_sync.nodes.bridge.node import BridgeNode
from carla_sync.runtime import stop_on_signals, tune_for_large_buffers


class PreparedBridge(BridgeNode):
    def run(self) -> None:
        workload, frames, compression, clock_file = sys.argv[1:5]
        self.rig = workload_rig(workload, int(frames), compression)
        self.simulator = prepared = PreparedSimulator(self.rig)
        super().run()
        Path(clock_file).write_text(repr(prepared.running_s))


tune_for_large_buffers()
run_node(PreparedBridge, stop_on_signals())
