"""A built-in simulator with one faulty sensor."""

from dataclasses import replace

from carla_sync.simulation.builtin.simulator import BuiltinSimulator


class Faulty(BuiltinSimulator):
    def __init__(self, sensor_id, spoil):
        super().__init__()
        self._spoiled_id, self._spoil = sensor_id, spoil

    def tick(self):
        tick = super().tick()

        def measure(sensor_id):
            raw = tick.measure(sensor_id)
            return self._spoil(raw) if sensor_id == self._spoiled_id else raw

        return replace(tick, measure=measure)
