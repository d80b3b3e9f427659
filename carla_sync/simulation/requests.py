"""The sensors that a simulator must run for a rig."""

from carla_sync.geometry.handedness import CarlaPose
from carla_sync.rig.attributes import TABLES, SensorType
from carla_sync.rig.model import Rig, Sensor
from carla_sync.simulation.protocol import SensorRequest


def sensor_requests(rig: Rig) -> list[SensorRequest]:
    requests = {sensor.id: _request(sensor) for sensor in rig.sensors}
    for sensor in rig.sensors:
        if helper := occlusion_camera(rig, sensor):
            requests[helper.id] = helper
    return list(requests.values())


def has_objects(rig: Rig) -> bool:
    return rig.recording.boxes != "none" and not all(s.type.is_motion for s in rig.sensors)


def occlusion_camera(rig: Rig, sensor: Sensor) -> SensorRequest | None:
    """The depth camera that tells what an RGB camera's boxes hide: the rig's own, if it has one
    with the same view, or else one that is not recorded."""
    if sensor.type is not SensorType.RGB or rig.recording.boxes != "all":
        return None
    view = {name: sensor.attributes[name] for name in TABLES[SensorType.DEPTH]}
    view["sensor_tick"] = 0.0  # two timers could slip on different ticks
    for other in rig.sensors:
        if (other.type, other.mount, other.attributes) == (SensorType.DEPTH, sensor.mount, view):
            return _request(other)
    return SensorRequest(f"{sensor.id}.depth", SensorType.DEPTH, sensor.mount, view)


def _request(sensor: Sensor) -> SensorRequest:
    table = TABLES[sensor.type]
    attributes = {
        name: type(value)(0) if table[name].ours else value
        for name, value in sensor.attributes.items()
    }
    # CARLA turns a gyroscope's reading the wrong way on a rotated mount, so we turn it ourselves.
    mount = CarlaPose(*sensor.mount[:3]) if sensor.type is SensorType.IMU else sensor.mount
    return SensorRequest(sensor.id, sensor.type, mount, attributes)
