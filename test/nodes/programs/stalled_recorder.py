"""The recorder node, whose disk takes nothing until there is a file named go."""

import time
from functools import partial
from pathlib import Path

from carla_sync.nodes.base import run_node
from carla_sync.nodes.recorder import RecorderNode
from carla_sync.recording.mcap_writer import McapWriter
from carla_sync.runtime import stop_on_signals


def open_late(*arguments):
    print("stalled")
    while not Path("go").exists():
        time.sleep(0.05)
    return McapWriter(*arguments)


run_node(partial(RecorderNode, open_storage=open_late), stop_on_signals())
