"""Models the radar, and converts its polar detections to a point cloud."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from carla_sync.geometry.handedness import ros_azimuth
from carla_sync.geometry.transforms import Array
from carla_sync.rig.model import Rig, Sensor
from carla_sync.simulation.protocol import RADAR_RETURN, WorldInfo
from carla_sync.simulation.sensors.base import RANGE_SLACK, Decoded, Prediction, SensorModel, Step
from carla_sync.simulation.sensors.encoders import Points


class Radar(SensorModel):
    def __init__(self, sensor: Sensor, rig: Rig) -> None:
        super().__init__(sensor, rig)
        self._rays_per_tick = sensor.attributes["points_per_second"] / rig.scenario.tick_hz
        self._counts = Counter(rays_cast=0, points=0, invalid_points=0)

    def payload_bytes(self) -> int:
        return int(self._rays_per_tick * self.encoder.item_bytes)

    def predicted(self) -> Prediction:
        return Prediction(rays_per_tick=round(self._rays_per_tick))

    @classmethod
    def from_client(cls, data: Any) -> Array:
        return np.frombuffer(bytes(data.raw_data), RADAR_RETURN)

    def encode(self, step: Step, raw: Array) -> Iterator[Decoded]:
        attributes = self.sensor.attributes
        # The range bounds a ray's forward reach, so the edge of the cone is further away.
        forward_m = raw["depth"] * np.cos(raw["altitude"]) * np.cos(raw["azimuth"])
        in_range = abs(forward_m) <= attributes["range"] * RANGE_SLACK
        kept = raw[in_range & np.isfinite(raw["velocity"])]
        range_m, azimuth, elevation = kept["depth"], ros_azimuth(kept["azimuth"]), kept["altitude"]
        level_m = range_m * np.cos(elevation)
        xyz = np.column_stack(
            [level_m * np.cos(azimuth), level_m * np.sin(azimuth), range_m * np.sin(elevation)]
        )
        columns = {
            "velocity": kept["velocity"],
            "range": range_m,
            "azimuth": azimuth,
            "elevation": elevation,
        }
        self._counts.update(
            rays_cast=int(attributes["points_per_second"] * step.length_s),
            points=len(kept),
            invalid_points=len(raw) - len(kept),
        )
        yield self.message(step, Points(xyz, columns))

    def measured(self, _world: WorldInfo, /) -> dict[str, Any]:
        return dict(self._counts)
