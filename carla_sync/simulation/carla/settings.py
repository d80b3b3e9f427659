"""Sets the server's time step, map and weather for a run, and restores its settings afterwards."""

import math
from typing import Any

import numpy as np

from carla_sync.errors import BadInputError, CarlaSyncError
from carla_sync.files.config import suggestion
from carla_sync.rig.model import Scenario
from carla_sync.simulation.carla import conversions, ownership, traffic_manager, weather
from carla_sync.simulation.carla.connection import CarlaConnection

_LOAD_TIMEOUT_S = 120.0
# A layered map lists its parked cars only once its layers have streamed in, on its first ticks.
_STREAMING_TICKS = 10
_SUBSTEP_S = 0.01
_MOST_SUBSTEPS = 16
# These come in tiles, as does any map that is wider than one.
_LARGE_MAPS = ("Town11", "Town12", "Town13")
_TILE_M = 2000.0


def take_over_world(connection: CarlaConnection, scenario: Scenario) -> Any:
    """Prepares and returns a world with the scenario's settings and no other client's actors. The
    time step is set first, as repeatable physics needs."""
    client = connection.client
    world = client.get_world()
    if scenario.map:
        name = _available_map(client, scenario.map, reload=scenario.reload)
        scenario = scenario.model_copy(update={"map": name})
    asked = None if scenario.weather is None else weather.parameters(connection, scenario.weather)
    in_the_way = ownership.actors_to_remove(connection, world, take_over=scenario.take_over)
    found_settings, found_weather = world.get_settings(), world.get_weather()
    # Loading a map makes the `world` above stale.
    connection.on_close(lambda: connection.client.get_world().apply_settings(found_settings))
    connection.on_close(lambda: connection.client.get_world().set_weather(found_weather))
    world.apply_settings(_with_step(world.get_settings(), scenario))
    if scenario.reload:
        world = _loaded_world(connection, scenario)
    else:
        connection.destroy(in_the_way)
        traffic_manager.pass_a_frame(connection, world, scenario)
    if asked is not None:
        weather.apply(world, asked)
    return world


def short_name(map_path: str) -> str:
    return map_path.rpartition("/")[2]


def map_names(client: Any) -> list[str]:
    return sorted({short_name(path) for path in client.get_available_maps()})


def is_large(town: Any) -> bool:
    places_m = [conversions.vector(place.location) for place in town.get_spawn_points()]
    is_wide = bool(places_m) and bool(np.ptp(places_m, axis=0).max() > _TILE_M)
    return is_wide or short_name(town.name) in _LARGE_MAPS


def _available_map(client: Any, name: str, *, reload: bool) -> str:
    """Returns the server's name for a map. CARLA 1.0 has Town05 only as Town05_Opt, and so on."""
    maps = map_names(client)
    if short_name(name) not in maps and f"{short_name(name)}_Opt" in maps:
        name = f"{short_name(name)}_Opt"
    if short_name(name) not in maps:
        raise BadInputError(f"The CARLA server has no map {name}; {suggestion(name, maps)}")
    if not reload and short_name(name) != (now := short_name(client.get_world().get_map().name)):
        raise BadInputError(
            f"The CARLA server has {now} loaded, not {name}; remove scenario.map, or set "
            "scenario.reload to true."
        )
    return name


def _loaded_world(connection: CarlaConnection, scenario: Scenario) -> Any:
    """Loads or reloads the map, and returns its world from a new client. Except in 0.9.16, the old
    client would keep steering walkers along the previous map's pavements."""
    old, new = connection.client, connection.api.Client(*connection.address)
    for client in (old, new):
        client.set_timeout(max(_LOAD_TIMEOUT_S, scenario.timeout_s))
    try:
        loaded = old.load_world(scenario.map, False) if scenario.map else old.reload_world(False)
        world = new.get_world()
        world.get_map()  # the first call fetches the map's files, which can take as long
    except RuntimeError as error:
        raise CarlaSyncError(
            f"The CARLA server failed while loading the map ({error}). One that was started with "
            "-quality-level=Low can crash there; restart it without that, or set scenario.reload "
            "to false."
        ) from None
    # The old client ticks these, while the new one's snapshots connect in the background.
    for _ in range(_STREAMING_TICKS):
        traffic_manager.pass_a_frame(connection, loaded, scenario)
    new.set_timeout(scenario.timeout_s)
    connection.client = new
    return world


def _with_step(settings: Any, scenario: Scenario) -> Any:
    fixed = scenario.timing == "fixed"
    settings.synchronous_mode = fixed
    settings.fixed_delta_seconds = 1 / scenario.tick_hz if fixed else None
    settings.no_rendering_mode = False
    if fixed:  # the substeps must cover a step, and CARLA only warns if they do not
        settings.substepping = True
        substeps = math.ceil(1 / scenario.tick_hz / _SUBSTEP_S)
        settings.max_substeps = min(max(substeps, 10), _MOST_SUBSTEPS)
        settings.max_substep_delta_time = max(_SUBSTEP_S, 1 / scenario.tick_hz / _MOST_SUBSTEPS)
    return settings
