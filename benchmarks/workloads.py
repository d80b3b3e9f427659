"""Defines the two recording workloads, and a simulator that serves them from prepared raw
buffers."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from carla_sync.files.config import Document
from carla_sync.geometry.handedness import CarlaPose
from carla_sync.geometry.transforms import Array
from carla_sync.rig.attributes import SensorType
from carla_sync.rig.loading import parse_rig
from carla_sync.rig.model import Rig, Scenario
from carla_sync.simulation.builtin.simulator import BuiltinSimulator
from carla_sync.simulation.planning import sensor_requests
from carla_sync.simulation.protocol import (
    LIDAR_POINT,
    Control,
    RawImu,
    RawScan,
    SensorRequest,
    Tick,
    WorldInfo,
)

DATA = Path(os.environ.get("CARLA_SYNC_DATA", Path(__file__).parents[2] / "shared" / "data"))
FRAME_HZ = 10
TICK_HZ = 20
_CHANNELS = 50


def workload_rig(name: str, frames: int, compression: str = "none") -> Rig:
    """Returns a workload's rig. A has three 720p cameras and 100,000 points at 10 Hz. B has six
    1600x900 cameras at 10 Hz and 35,000 points at 20 Hz. Both have a 20 Hz IMU."""
    if name == "A":
        kinds = [SensorType.RGB, SensorType.SEMANTIC, SensorType.DEPTH]
        (width, height), turns_hz, points = (1280, 720), 10, 100_000
    else:
        kinds, (width, height), turns_hz, points = [SensorType.RGB] * 6, (1600, 900), 20, 35_000
    view = {"image_size_x": width, "image_size_y": height}
    beams = {
        "channels": _CHANNELS,
        "range": 250,
        "rotation_frequency": turns_hz,
        "points_per_second": points * turns_hz,
        "dropoff_general_rate": 0,
        "dropoff_zero_intensity": 0,
    }
    sensors = [
        *(
            {
                "id": f"camera{i}",
                "type": kind.value,
                "z": 2,
                "rate_hz": FRAME_HZ,
                "attributes": view,
            }
            for i, kind in enumerate(kinds)
        ),
        {"id": "lidar", "type": SensorType.LIDAR.value, "z": 2.5, "attributes": beams},
        {"id": "imu", "type": SensorType.IMU.value},
    ]
    content = {
        "scenario": {"duration": frames / FRAME_HZ},
        "recording": {"compression": compression, "boxes": "none"},
        "sensors": sensors,
    }
    return parse_rig(Document(Path(name), content))


def prepared_buffers(rig: Rig) -> dict[str, Any]:
    """Returns one tick's raw data by sensor id: real content, or rendered where that is absent."""
    requests = sensor_requests(rig)
    if not DATA.is_dir():
        simulator = BuiltinSimulator()
        simulator.start(rig.scenario, requests)
        tick = simulator.tick()
        return {sensor.id: tick.measure(sensor.id) for sensor in requests}
    return {sensor.id: _real_buffer(sensor, index) for index, sensor in enumerate(requests)}


def _real_buffer(sensor: SensorRequest, index: int) -> Any:
    given, selma = sensor.attributes, DATA / "carla" / "selma_town01"
    nuscenes = DATA / "frames" / "nuscenes_keyframe"
    if sensor.type is SensorType.IMU:
        return RawImu((0.1, 0.2, 9.81), (0.0, 0.0, 0.1))
    if sensor.type is SensorType.LIDAR:
        cloud = np.fromfile(next(nuscenes.glob("*.bin")), np.float32).reshape(-1, 5)
        count = given["points_per_second"] // TICK_HZ
        # Repeats are shifted, so that they compress no better than the rest.
        points = np.resize(cloud[:, :4], (count, 4)) + np.linspace(0, 0.01, count)[:, None]
        packed = points.astype(np.float32).view(LIDAR_POINT)[:, 0]
        return RawScan(packed, np.full(_CHANNELS, count // _CHANNELS), 0.0)
    if sensor.type is not SensorType.RGB:
        path = selma / (
            "DEPTHCAM_FRONT.png" if sensor.type is SensorType.DEPTH else "SEGCAM_FRONT.png"
        )
    elif given["image_size_x"] == 1280:
        path = DATA / "carla" / "leaderboard_frame1953" / "Camera_Center.jpg"
    else:
        path = sorted(nuscenes.glob("*.jpg"))[index]
    size = (given["image_size_x"], given["image_size_y"])
    pixels: Array = cv2.resize(cv2.imread(str(path)), size, interpolation=cv2.INTER_NEAREST)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2BGRA)


class PreparedSimulator(BuiltinSimulator):
    """Stands in for a simulator, and answers every tick at once from prepared buffers."""

    def __init__(self, rig: Rig) -> None:
        super().__init__()
        self._buffers = prepared_buffers(rig)
        self.first_tick_s = self.running_s = 0.0

    def start(self, scenario: Scenario, sensors: Sequence[SensorRequest]) -> WorldInfo:
        world = super().start(scenario, sensors)
        self._frame = world.start_frame
        return world

    def close(self) -> None:
        """Notes the end of the run, since the loop closes its simulator right after the last
        message."""
        self.running_s = time.time() - self.first_tick_s
        super().close()

    def tick(self) -> Tick:
        self.first_tick_s = self.first_tick_s or time.time()
        self._frame += 1
        return Tick(
            frame=self._frame,
            elapsed_s=self._frame / TICK_HZ,
            ego_pose=CarlaPose(x=self._frame / 2, yaw=self._frame / 10),
            ego_velocity_m_s=(10.0, 0.0, 0.0),
            ego_angular_deg_s=(0.0, 0.0, 2.0),
            control=Control(0.5, 0.0, 0.0, 1),
            actors=list,
            measure=self._buffers.__getitem__,
        )
