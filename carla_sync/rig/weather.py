"""Lists CARLA's weather presets and the range of each value, and checks a rig's weather."""

import math

from carla_sync.files.config import shown, suggestion
from carla_sync.rig import scalars
from carla_sync.rig.attributes import Attribute

PRESETS = (
    *(
        sky + hour
        for sky in ("Clear", "Cloudy", "Wet", "WetCloudy", "SoftRain", "HardRain")
        for hour in ("Noon", "Sunset", "Night")
    ),
    "MidRainyNoon",
    "MidRainSunset",
    "MidRainyNight",
    "DustStorm",
    "Default",
)

RANGES = {
    "cloudiness": (0, 100),
    "precipitation": (0, 100),
    "precipitation_deposits": (0, 100),
    "wind_intensity": (0, 100),
    "sun_azimuth_angle": (-360, 360),
    "sun_altitude_angle": (-90, 90),
    "fog_density": (0, 100),
    "fog_distance": (0, math.inf),
    "fog_falloff": (0, math.inf),
    "wetness": (0, 100),
    "scattering_intensity": (0, math.inf),
    "mie_scattering_scale": (0, math.inf),
    "rayleigh_scattering_scale": (0, math.inf),
    "dust_storm": (0, 100),
}


def parse_weather(given: object) -> str | dict[str, float]:
    if not isinstance(given, dict):
        if given not in PRESETS:
            hint = suggestion(str(given), PRESETS)
            raise ValueError(f"{shown(given)} is not a weather preset; {hint}")
        return str(given)
    weather = {}
    for name, text in given.items():
        if name not in RANGES:
            hint = suggestion(name, RANGES)
            raise ValueError(f"{shown(name)} is not a weather value; {hint}")
        try:
            weather[name] = float(Attribute(None, scalars.number, *RANGES[name]).parse(text))
        except ValueError as error:
            raise ValueError(f"for {name}, {error}") from None
    return weather
