"""How large a sensor's messages can be."""

from carla_sync.rig.attributes import SensorType
from carla_sync.rig.model import Rig, Sensor

SMALL_MESSAGE_BYTES = 500
_BYTES_EACH = {
    SensorType.RGB: 3,
    SensorType.DEPTH: 4,
    SensorType.SEMANTIC: 1,
    SensorType.INSTANCE: 4,
    SensorType.LIDAR: 18,
    SensorType.SEMANTIC_LIDAR: 23,
    SensorType.RADAR: 28,
}


def message_bytes(rig: Rig, sensor: Sensor) -> int:
    """Uncompressed, and with every ray returning."""
    given = sensor.attributes
    if sensor.type.is_motion:
        return SMALL_MESSAGE_BYTES
    if sensor.type.is_camera:
        elements = given["image_size_x"] * given["image_size_y"]
    else:
        full_turns = sensor.sweep in ("compensated", "raw")
        per_second = given["rotation_frequency"] if full_turns else rig.scenario.tick_hz
        kept = 1 - given.get("dropoff_general_rate", 0)
        elements = given["points_per_second"] / per_second * kept
    each = _BYTES_EACH[sensor.type] + (4 if sensor.sweep == "raw" else 0)
    return SMALL_MESSAGE_BYTES + int(elements * each)
