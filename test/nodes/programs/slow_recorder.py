"""The recorder node on a disk that takes 3 MB a second, and stalls whenever a file is opened."""

import time

from carla_sync.nodes.base import run_node
from carla_sync.nodes.recorder.node import RecorderNode
from carla_sync.nodes.recorder.storage import STORAGES
from carla_sync.runtime import stop_on_signals


class SlowFile(STORAGES["mcap"]):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        time.sleep(0.5)

    def write(self, topic, log_time_ns, data):
        time.sleep(len(data) / 3e6)
        super().write(topic, log_time_ns, data)


STORAGES["mcap"] = SlowFile
run_node(RecorderNode, stop_on_signals())
