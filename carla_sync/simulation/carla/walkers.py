"""Keeps AI walkers moving, and visible to LiDAR and radar."""

import math
from contextlib import suppress
from typing import Any

from carla_sync.simulation.carla.connection import CarlaConnection

_TICK_WAIT_S = 0.5
_LOOK_EVERY_S = 0.05
_STARTED_M = 0.2


def keep_walking(connection: CarlaConnection, world: Any) -> None:
    """Waits for ticks on a background thread, because the client moves walkers only inside `tick`
    and `wait_for_tick`."""
    connection.repeat(lambda: world.wait_for_tick(_TICK_WAIT_S), pause_s=0)


def keep_others_tangible(connection: CarlaConnection, world: Any) -> None:
    """Turns on the collisions of another client's AI walkers until the run ends, so that LiDAR and
    radar rays hit them. Starting a walker turns its collisions off, and we cannot see when that
    happens, so we keep turning them on until the walker has moved."""
    first_places: dict[int, tuple[float, float]] = {}
    started: dict[int, Any] = {}

    def turn_on() -> None:
        for controller in world.get_actors().filter("controller.ai.walker"):
            if (walker := controller.parent) is None or walker.id in started:
                continue
            location = walker.get_location()
            place = (location.x, location.y)
            with suppress(RuntimeError):  # it has just been removed
                walker.set_collisions(True)
                if math.dist(first_places.setdefault(walker.id, place), place) > _STARTED_M:
                    started[walker.id] = walker

    def turn_off() -> None:
        for walker in started.values():
            if walker.is_alive:
                walker.set_collisions(False)

    connection.on_close(turn_off)
    turn_on()
    connection.repeat(turn_on, pause_s=_LOOK_EVERY_S)
