"""The recorder node, whose disk takes nothing until there is a file named go."""

import time
from pathlib import Path

from carla_sync.nodes.base import run_node
from carla_sync.nodes.recorder.node import RecorderNode
from carla_sync.nodes.recorder.storage import STORAGES
from carla_sync.runtime import stop_on_signals


class LateFile(STORAGES["mcap"]):
    def __init__(self, *arguments):
        print("stalled")
        while not Path("go").exists():
            time.sleep(0.05)
        super().__init__(*arguments)


STORAGES["mcap"] = LateFile
run_node(RecorderNode, stop_on_signals())
