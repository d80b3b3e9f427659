"""A built-in simulator with one faulty sensor."""

from dataclasses import replace

from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.builtin.street import build_street


class Faulty(BuiltinSimulator):
    """`spoil` gets that sensor's data once on every tick, and gives what it sends."""

    def __init__(self, sensor_id, spoil, build=build_street):
        super().__init__(build)
        self._spoiled_id, self._spoil = sensor_id, spoil

    def tick(self):
        tick = super().tick()
        spoiled = self._spoil(tick.measure(self._spoiled_id))
        return replace(
            tick, measure=lambda name: spoiled if name == self._spoiled_id else tick.measure(name)
        )
