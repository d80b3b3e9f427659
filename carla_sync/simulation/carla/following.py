"""Joining a world that another client runs."""

import threading
import time
from contextlib import suppress
from typing import Any

from carla_sync.errors import CarlaSyncError
from carla_sync.rig.model import Scenario
from carla_sync.simulation.protocol import RunStopped

_LOOK_AGAIN_S = 0.5


def find_vehicle(client: Any, scenario: Scenario, stop: threading.Event) -> Any:
    """The other client may not have started yet, and may load a map before it spawns anything."""
    deadline_s = time.monotonic() + scenario.timeout_s
    roles: dict[str, Any] | None = None
    while time.monotonic() < deadline_s:
        if stop.is_set():
            raise RunStopped("it was stopped on request")
        world = client.get_world()
        with suppress(RuntimeError):  # no tick yet, or the map has just changed
            world.wait_for_tick(_LOOK_AGAIN_S)
            vehicles = world.get_actors().filter("vehicle.*")
            roles = {vehicle.attributes.get("role_name", ""): vehicle for vehicle in vehicles}
            if scenario.role_name in roles:
                return roles[scenario.role_name]
    if roles is None:
        raise CarlaSyncError(
            f"Nothing ticked the CARLA world for {scenario.timeout_s:g} s; start the client that "
            "you want to follow, or set scenario.timing to fixed."
        )
    raise CarlaSyncError(
        f"No vehicle took the role name {scenario.role_name} within {scenario.timeout_s:g} s "
        f"(found: {', '.join(sorted(roles)) or 'none'}); set scenario.role_name."
    )
