"""The server's step, map and weather: set for a run, and put back afterwards."""

import logging
import math
from typing import Any

from carla_sync.errors import BadInputError
from carla_sync.files.config import suggestion
from carla_sync.rig.model import Scenario
from carla_sync.rig.weather import RANGES
from carla_sync.simulation.carla import traffic_manager
from carla_sync.simulation.carla.connection import CarlaConnection

log = logging.getLogger(__name__)

_LOAD_TIMEOUT_S = 120.0
# A layered map lists its parked cars only once its layers have streamed in, on its first ticks.
_STREAMING_TICKS = 10
_SUBSTEP_S = 0.01
_MOST_SUBSTEPS = 16


def take_over_world(connection: CarlaConnection, scenario: Scenario) -> Any:
    """A freshly loaded world. The step is set first, as repeatable physics needs."""
    client = connection.client
    if scenario.map:
        maps = sorted({short_name(path) for path in client.get_available_maps()})
        if short_name(scenario.map) not in maps:
            hint = suggestion(scenario.map, maps)
            raise BadInputError(f"The CARLA server has no map {scenario.map}; {hint}")
    weather = None if scenario.weather is None else _weather(connection, scenario.weather)
    world = client.get_world()
    found_settings, found_weather = world.get_settings(), world.get_weather()
    # Loading a map makes the `world` above stale.
    connection.on_close(lambda: client.get_world().apply_settings(found_settings))
    connection.on_close(lambda: client.get_world().set_weather(found_weather))
    world.apply_settings(_with_step(world.get_settings(), scenario))
    client.set_timeout(max(_LOAD_TIMEOUT_S, scenario.timeout_s))
    world = client.load_world(scenario.map, False) if scenario.map else client.reload_world(False)
    world.get_map()  # the first call fetches the map's files, which can take as long
    client.set_timeout(scenario.timeout_s)
    for _ in range(_STREAMING_TICKS):
        traffic_manager.pass_a_frame(connection, world, scenario)
    if weather is not None:
        world.set_weather(weather)
    return world


def short_name(map_path: str) -> str:
    return map_path.rpartition("/")[2]


def weather_in_force(
    world: Any, connection: CarlaConnection, asked: str | dict[str, float] | None
) -> dict[str, float]:
    found = _weather_values(world.get_weather())
    if asked not in (None, "Default") and found != _weather_values(_weather(connection, asked)):
        log.warning("The CARLA server did not take the rig's weather; 0.10 has fixed daylight.")
    return found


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


def _weather(connection: CarlaConnection, asked: Any) -> Any:
    """Values that the rig leaves out are those of ClearNoon, whatever the map's own are."""
    api = connection.api
    for name in [asked] if isinstance(asked, str) else asked:
        if not hasattr(api.WeatherParameters, name):
            raise BadInputError(
                f"CARLA {connection.server_version} has no {name}; change scenario.weather."
            )
    if isinstance(asked, str):
        return getattr(api.WeatherParameters, asked)
    weather = api.WeatherParameters()
    for name, value in (_weather_values(api.WeatherParameters.ClearNoon) | asked).items():
        setattr(weather, name, value)
    return weather


def _weather_values(weather: Any) -> dict[str, float]:
    return {name: round(getattr(weather, name), 4) for name in RANGES if hasattr(weather, name)}
