"""The sensors of the smoke test."""

from pathlib import Path

from carla_sync.files.config import Document
from carla_sync.rig.loading import parse_rig
from carla_sync.rig.model import Rig

_DEPTH = {"type": "sensor.camera.depth", "attributes": {"image_size_x": 320, "image_size_y": 240}}
BEAMS = {"channels": 32, "range": 60, "points_per_second": 128_000, "dropoff_general_rate": 0}
RAYS_PER_RING = 400
# Turned and off-centre, so that a wrong sign on any axis shows.
_SENSORS = [
    {
        "id": "lidar",
        "type": "sensor.lidar.ray_cast",
        **{"y": 0.2, "z": 2.6, "yaw": -70, "pitch": 3, "roll": -2},
        "attributes": BEAMS,
    },
    {"id": "depth_front", **_DEPTH, "x": 0.3, "z": 2.5},
    {"id": "depth_right", **_DEPTH, "y": 0.5, "z": 2.5, "yaw": 75, "pitch": -8, "roll": 6},
    {"id": "rgb", **_DEPTH, "type": "sensor.camera.rgb", "x": 0.3, "z": 2.5},
    {"id": "imu", "type": "sensor.other.imu", "yaw": 40, "pitch": 25, "roll": -30},
    {"id": "gnss", "type": "sensor.other.gnss"},
]


def smoke_rig(duration: object = None) -> Rig:
    scenario = {"id": "smoke_test", "duration": 20, "traffic_density": 0.05, "walkers": 3}
    content = {"scenario": scenario, "sensors": _SENSORS}
    return parse_rig(Document(Path("The smoke test"), content), duration=duration)
