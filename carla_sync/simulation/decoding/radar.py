"""Radar."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from carla_sync.geometry.handedness import ros_azimuth
from carla_sync.geometry.transforms import Array
from carla_sync.messages import topics
from carla_sync.messages.cdr import Message
from carla_sync.messages.clouds import encode_cloud
from carla_sync.rig.model import Sensor
from carla_sync.simulation.decoding.returns import within_range
from carla_sync.simulation.decoding.step import Context, Output, SensorDecoder, Step


class RadarDecoder(SensorDecoder):
    def __init__(self, sensor: Sensor, _context: Context) -> None:
        super().__init__(sensor, [topics.sensor(sensor.id)])
        self._counts = Counter(rays_cast=0, points=0, invalid_points=0)

    def encode(self, step: Step, raw: Array) -> Iterator[Output]:
        attributes = self.sensor.attributes
        # The range bounds a ray's forward reach, so the edge of the cone is further away.
        forward_m = raw["depth"] * np.cos(raw["altitude"]) * np.cos(raw["azimuth"])
        kept = raw[within_range(abs(forward_m), attributes["range"]) & np.isfinite(raw["velocity"])]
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
        cloud = encode_cloud(step.stamp_ns, topics.sensor_frame(self.sensor.id), xyz, columns)
        yield Message(self.topics[0], step.stamp_ns, cloud)

    def figures(self) -> dict[str, Any]:
        return dict(self._counts)
