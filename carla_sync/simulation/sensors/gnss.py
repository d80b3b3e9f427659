"""Models the GNSS receiver: it corrects a mirrored north, and adds bias and noise."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from carla_sync.simulation.protocol import EARTH_RADIUS_M, RawFix, WorldInfo
from carla_sync.simulation.sensors.base import IMPOSSIBLE, Decoded, LeftOut, SensorModel, Step


class Gnss(SensorModel):
    # Whether its own fixes show north to be mirrored. Until they can tell, the map decides.
    _seen_mirrored: bool | None = None

    @classmethod
    def from_client(cls, data: Any) -> RawFix:
        return RawFix(data.latitude, data.longitude, data.altitude)

    def encode(self, step: Step, raw: RawFix) -> Iterator[Decoded]:
        if not np.isfinite(raw).all():
            yield LeftOut(self.topic, IMPOSSIBLE)
            return
        origin, given = step.world.geo_origin, self.sensor.attributes
        stddev, bias = (
            np.array([given[f"noise_{axis}_{name}"] for axis in ("lat", "lon", "alt")])
            for name in ("stddev", "bias")
        )
        # Clear of the origin's parallel, the sensor itself shows which way its north runs.
        east_m, north_m = self.world_from_sensor(step)[:2, 3]
        if abs(north_m) > 1 + 0.1 * abs(east_m):
            self._seen_mirrored = bool((raw.latitude_deg - origin.latitude_deg) * north_m < 0)
        fix = _mirrored_north(raw, origin) if self._is_mirrored(step.world) else raw
        noisy = np.array(fix) + bias + stddev * self.noise.standard_normal(3)
        lat_m, lon_m = np.radians(stddev[:2]) * EARTH_RADIUS_M
        enu_m = np.array([lon_m * math.cos(math.radians(fix.latitude_deg)), lat_m, stddev[2]])
        yield self.message(step, (noisy, enu_m))

    def measured(self, world: WorldInfo, /) -> dict[str, Any]:
        return {
            "map_origin": world.geo_origin._asdict(),
            "north_corrected": self._is_mirrored(world),
        }

    def _is_mirrored(self, world: WorldInfo) -> bool:
        return world.gnss_mirrored if self._seen_mirrored is None else self._seen_mirrored


def _mirrored_north(fix: RawFix, origin: RawFix) -> RawFix:
    """Swaps north and south in a GNSS fix, by reflecting it across the great circle that runs east
    through the map's origin."""
    lat, lat0 = math.radians(fix.latitude_deg), math.radians(origin.latitude_deg)
    lon = math.radians(fix.longitude_deg - origin.longitude_deg)
    point = np.array([math.cos(lat) * math.cos(lon), math.cos(lat) * math.sin(lon), math.sin(lat)])
    north = np.array([-math.sin(lat0), 0, math.cos(lat0)])
    x, y, z = point - 2 * (point @ north) * north
    longitude_deg = origin.longitude_deg + math.degrees(math.atan2(y, x))
    return RawFix(math.degrees(math.asin(z)), longitude_deg, fix.altitude_m)
