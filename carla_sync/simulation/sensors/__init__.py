"""Has one module for each kind of sensor, and the table that lists them.

A new type needs a `SensorModel` and a row here, a row in `encoders`, its attributes in
`rig.attributes`, and its rendering in `builtin.sensors`.
"""

from collections.abc import Mapping

from carla_sync.rig.attributes import SensorType
from carla_sync.rig.model import Rig
from carla_sync.simulation.sensors import camera, dvs, events, gnss, imu, lidar, radar
from carla_sync.simulation.sensors.base import SensorModel

SENSOR_MODELS: Mapping[SensorType, type[SensorModel]] = {
    SensorType.RGB: camera.RgbCamera,
    SensorType.DEPTH: camera.DepthCamera,
    SensorType.SEMANTIC: camera.SemanticCamera,
    SensorType.INSTANCE: camera.InstanceCamera,
    SensorType.DVS: dvs.DvsCamera,
    SensorType.LIDAR: lidar.RayCastLidar,
    SensorType.SEMANTIC_LIDAR: lidar.SemanticLidar,
    SensorType.RADAR: radar.Radar,
    SensorType.IMU: imu.Imu,
    SensorType.GNSS: gnss.Gnss,
    SensorType.COLLISION: events.Collision,
    SensorType.LANE_INVASION: events.LaneInvasion,
}


def sensor_models(rig: Rig) -> list[SensorModel]:
    return [SENSOR_MODELS[sensor.type](sensor, rig) for sensor in rig.sensors]
