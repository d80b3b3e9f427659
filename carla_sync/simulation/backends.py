"""Creates a simulator from its name."""

import threading

from carla_sync.errors import BadInputError
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.carla.simulator import CarlaSimulator
from carla_sync.simulation.protocol import Simulator


def make_simulator(name: str, host: str, port: int, stop: threading.Event) -> Simulator:
    if name == "builtin":
        return BuiltinSimulator()
    if name == "carla":
        return CarlaSimulator(host, port, stop)
    raise BadInputError(f"There is no simulator {name!r}; use carla or builtin.")
