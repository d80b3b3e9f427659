"""The bridge node: runs a rig on a simulator and publishes it."""

import cv2

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.nodes.publishing import PublishingSink
from carla_sync.nodes.shell import Shell
from carla_sync.rig.loading import load_rig, recorded_simulator
from carla_sync.rig.model import Rig
from carla_sync.simulation import loop
from carla_sync.simulation.backends import make_simulator
from carla_sync.simulation.planning import data_topic
from carla_sync.simulation.protocol import Simulator


def run(shell: Shell) -> None:
    source = str(shell.parameter("rig", "default"))
    overrides = {name: str(shell.parameter(name)) or None for name in ("duration", "seed")}
    rig = load_rig(source, **overrides)
    port = str(shell.parameter("port", 2000))
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise BadInputError(f"Bad port {port!r}; give a number from 1 to 65535.")
    name = shell.parameter("simulator") or recorded_simulator(source)
    host = str(shell.parameter("host", "localhost"))
    publish_run(shell, rig, make_simulator(name, host, int(port), shell.stop))


def publish_run(shell: Shell, rig: Rig, simulator: Simulator) -> None:
    sink = PublishingSink(
        shell, ["sync", "recorder"] if shell.parameter("record", True) else ["sync"]
    )
    cv2.setNumThreads(1)  # its workers spin, on cores that the recorder needs
    sink.await_followers()
    sink.require_unpublished(map(data_topic, rig.sensors))  # before the server is touched
    shell.node.get_logger().info(f"Running {rig.scenario.id} for {rig.scenario.duration:g} s.")
    report = loop.run(rig, simulator, sink, shell.stop)
    sink.finish(report)
    if report.status == "failed":
        raise CarlaSyncError(str(report.reason))
