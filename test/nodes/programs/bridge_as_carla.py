"""The bridge node on the built-in simulator, which says that it is CARLA."""

from dataclasses import replace

from carla_sync.nodes.base import run_node
from carla_sync.nodes.bridge.node import BridgeNode
from carla_sync.runtime import stop_on_signals
from carla_sync.simulation.builtin.simulator import BuiltinSimulator


class Simulator(BuiltinSimulator):
    def start(self, *arguments):
        return replace(super().start(*arguments), simulator="carla")


class Bridge(BridgeNode):
    def run(self):
        self.simulator = Simulator()
        super().run()


run_node(Bridge, stop_on_signals())
