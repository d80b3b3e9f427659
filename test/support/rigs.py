"""Small rigs, written as users write them."""

from pathlib import Path

import yaml

from carla_sync.files.config import Document
from carla_sync.rig.loading import parse_rig

KINDS = {
    "rgb": "sensor.camera.rgb",
    "depth": "sensor.camera.depth",
    "semantic": "sensor.camera.semantic_segmentation",
    "instance": "sensor.camera.instance_segmentation",
    "lidar": "sensor.lidar.ray_cast",
    "semantic_lidar": "sensor.lidar.ray_cast_semantic",
    "radar": "sensor.other.radar",
    "imu": "sensor.other.imu",
    "gnss": "sensor.other.gnss",
}
EVENT_KINDS = {
    "collision": "sensor.other.collision",
    "lane_invasion": "sensor.other.lane_invasion",
    "dvs": "sensor.camera.dvs",
}
_VIEW = {"x": 1.5, "z": 1.6, "attributes": {"image_size_x": 160, "image_size_y": 90, "fov": 100}}
_RAYS = {"channels": 16, "range": 80, "points_per_second": 57600}
_EXACT = {"dropoff_general_rate": 0, "dropoff_zero_intensity": 0}
_USUAL = dict.fromkeys(("rgb", "depth", "semantic", "instance", "dvs"), _VIEW) | {
    "lidar": {"z": 2.4, "attributes": _RAYS | _EXACT},
    "semantic_lidar": {"z": 2.4, "attributes": _RAYS},
    "radar": {"x": 2.3, "z": 0.8},
}


def sensor(kind, attributes=None, **keys):
    """A small, noise-free sensor whose id is its kind."""
    usual = _USUAL.get(kind, {})
    merged = usual.get("attributes", {}) | (attributes or {})
    return {"id": kind, "type": (KINDS | EVENT_KINDS)[kind], **usual, **keys, "attributes": merged}


def rig_content(
    *sensors,
    sync=None,
    recording=None,
    labels=None,
    interface=None,
    pseudo_sensors=None,
    **scenario,
):
    sparse = {"interface": interface, "pseudo_sensors": pseudo_sensors}
    return {key: value for key, value in sparse.items() if value} | {
        "scenario": {"duration": 1} | scenario,
        "sync": sync,
        "recording": recording,
        "labels": labels,
        "sensors": list(sensors),
    }


def make_rig(*sensors, **sections):
    return parse_rig(Document(Path("rig.yaml"), rig_content(*sensors, **sections)))


def write_rig(path, *sensors, **sections):
    path.write_text(yaml.safe_dump(rig_content(*sensors, **sections)))
    return path
