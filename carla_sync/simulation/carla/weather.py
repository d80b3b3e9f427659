"""Sets and reads the server's weather."""

import logging
import time
from typing import Any

from carla_sync.errors import BadInputError
from carla_sync.rig.weather import RANGES
from carla_sync.simulation.carla.connection import CarlaConnection
from carla_sync.simulation.protocol import Weather

log = logging.getLogger(__name__)

_ARRIVAL_S = 2.0
_POLL_S = 0.005


def parameters(connection: CarlaConnection, asked: Weather) -> Any:
    """Returns carla.WeatherParameters for a preset or for values. Values that are left out are
    those of ClearNoon, whatever the map's own are."""
    api = connection.api
    for name in [asked] if isinstance(asked, str) else asked:
        if not hasattr(api.WeatherParameters, name):
            raise BadInputError(
                f"CARLA {connection.server_version} has no {name}; change scenario.weather."
            )
    if isinstance(asked, str):
        return getattr(api.WeatherParameters, asked)
    weather = api.WeatherParameters()
    for name, value in (_values(api.WeatherParameters.ClearNoon) | asked).items():
        setattr(weather, name, value)
    return weather


def apply(world: Any, weather: Any) -> None:
    """Sets the weather and waits until it reads back. The server does not acknowledge
    `set_weather`, so a tick could otherwise overtake it."""
    if _is_enabled(world):
        world.set_weather(weather)
        deadline_s = time.monotonic() + _ARRIVAL_S
        while time.monotonic() < deadline_s:
            if in_force(world) == _values(weather):
                return
            time.sleep(_POLL_S)
    log.warning("The CARLA server did not apply the rig's weather; CARLA 0.10 has fixed daylight.")


def in_force(world: Any) -> dict[str, float] | None:
    """Returns the server's current weather values. Returns None where weather is disabled, since
    CARLA then gives zeros that are not what it draws."""
    return _values(world.get_weather()) if _is_enabled(world) else None


def _is_enabled(world: Any) -> bool:
    return not hasattr(world, "is_weather_enabled") or bool(world.is_weather_enabled())


def _values(weather: Any) -> dict[str, float]:
    return {name: round(getattr(weather, name), 4) for name in RANGES if hasattr(weather, name)}
