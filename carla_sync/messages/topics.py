"""Defines the names of topics and frames."""

import re
from typing import NamedTuple

CLOCK = "/clock"
TF = "/tf"
TF_STATIC = "/tf_static"
FRAMES = "/sync/frames"
MAP = "/carla/map"
TRAFFIC_LIGHTS = "/carla/traffic_lights"
MARKERS = "/carla/markers"
STATIC_MARKERS = "/carla/markers/static"
# These are sent once, and repeated in each file of a split bag.
LATCHED = (TF_STATIC, MAP, STATIC_MARKERS)
# Only the ros_bridge interface has these.
STATUS = "/carla/status"
WORLD_INFO = "/carla/world_info"
CONTROL = "/carla/control"
WEATHER_CONTROL = "/carla/weather_control"
# What the viewer node publishes, under viewer/.
VIEWED = ("cloud", "image", "labels", "overlay", "boxes")

MAP_FRAME = "map"
EGO_FRAME = "ego_vehicle"


class Ego(NamedTuple):
    """Builds the topic and frame names of one simulated vehicle, whose name is also its frame.

    `Ego("map")` builds the names for sensors that are fixed in the world.
    """

    name: str = EGO_FRAME

    @property
    def prefix(self) -> str:
        return "/carla" if self.name == MAP_FRAME else f"/carla/{self.name}"

    @property
    def odometry(self) -> str:
        return self.topic("odometry")

    @property
    def vehicle_status(self) -> str:
        return self.topic("vehicle_status")

    @property
    def objects(self) -> str:
        return self.topic("objects")

    @property
    def drive_command(self) -> str:
        return self.topic("drive_command")

    def topic(self, name: str, /) -> str:
        return f"{self.prefix}/{name}"

    def image(self, sensor_id: str) -> str:
        return self.topic(f"{sensor_id}/image")

    def events(self, sensor_id: str) -> str:
        return self.topic(f"{sensor_id}/events")

    def camera_info(self, sensor_id: str) -> str:
        return self.topic(f"{sensor_id}/camera_info")

    def boxes(self, sensor_id: str) -> str:
        return self.topic(f"{sensor_id}/boxes")

    def sensor_frame(self, sensor_id: str) -> str:
        return sensor_id if self.name == MAP_FRAME else f"{self.name}/{sensor_id}"


EGO = Ego().prefix
ODOMETRY = Ego().odometry


def is_ground_truth(topic: str) -> bool:
    """Tells whether a simulated run publishes its 3D or 2D boxes under this name."""
    return bool(re.search(r"/carla/(([^/]+/)?objects|.+/boxes)$", topic))


def is_traffic_lights(topic: str) -> bool:
    """Says whether this is the traffic lights' topic, in any namespace."""
    return topic.endswith(TRAFFIC_LIGHTS)


def uncompressed(image_topic: str) -> str:
    """Returns an image topic's name without image_transport's compression suffix."""
    return image_topic.removesuffix("/compressed").removesuffix("/compressedDepth")


def camera_info_beside(image_topic: str) -> str:
    """Returns the name of the camera_info topic that belongs to an image topic."""
    return f"{uncompressed(image_topic).rpartition('/')[0]}/camera_info"


def aligned(topic: str, ego: str = EGO_FRAME) -> str:
    """Returns the name under /sync on which a topic's synchronised messages are republished."""
    return f"/sync{topic.removeprefix(Ego(ego).prefix)}"
