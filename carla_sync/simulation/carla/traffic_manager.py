"""Runs CARLA's traffic manager so that it cannot take the process down with it.

It runs on a native thread inside the client, and aborts the process, open bag and all, if one of
its calls times out. So while it runs its client has no timeout, and `Ticker` enforces one instead.
"""

import socket
from collections.abc import Sequence
from typing import Any

from carla_sync.errors import CarlaSyncError
from carla_sync.rig.model import Scenario
from carla_sync.simulation.carla.connection import CLEANUP_TIMEOUT_S, CarlaConnection
from carla_sync.simulation.carla.ticker import NEVER_S

# Any tick steps every traffic manager in the process, and one whose server died cannot be stopped.
_running_ports: set[int] = set()


def require_none_running() -> None:
    if _running_ports:
        raise CarlaSyncError(
            "This process still holds the traffic manager of another CARLA run; start each run in "
            "a process of its own."
        )


def start_autopilot(
    connection: CarlaConnection, vehicles: Sequence[Any], scenario: Scenario
) -> Any:
    """Starts a traffic manager on a free port, hands it these vehicles, and returns it."""
    # In fixed timing it works only inside `tick`. Otherwise it never rests, so it gets a client
    # of its own, and our calls keep their timeout.
    fixed = scenario.timing == "fixed"
    client = connection.client if fixed else connection.api.Client(*connection.address)
    client.set_timeout(scenario.timeout_s)
    # On the usual port 8000, two runs would share one traffic manager.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = int(probe.getsockname()[1])
    manager = client.get_trafficmanager(port)
    _running_ports.add(port)

    def shut_down() -> None:
        client.set_timeout(CLEANUP_TIMEOUT_S)
        manager.shut_down()
        _running_ports.remove(port)

    connection.on_close(shut_down)
    manager.set_synchronous_mode(fixed)
    manager.set_random_device_seed(scenario.seed)
    batch = [connection.api.command.SetAutopilot(one.id, True, port) for one in vehicles]
    client.apply_batch_sync(batch, False)
    for vehicle in vehicles:
        manager.update_vehicle_lights(vehicle, True)
    if not fixed:
        client.set_timeout(NEVER_S)
    return manager


def pass_a_frame(connection: CarlaConnection, world: Any, scenario: Scenario) -> None:
    """Ticks the world once, or waits for its next tick if we do not tick it."""
    if scenario.timing == "fixed":
        connection.ticker.tick(connection.client, world, scenario.timeout_s)
    else:
        world.wait_for_tick(scenario.timeout_s)
