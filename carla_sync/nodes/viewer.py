"""The viewer node: gives rviz2 the same few topics for any rig, live or replayed."""

import math
import threading
import time
from functools import partial
from typing import Any

from cv_bridge import CvBridge
from message_filters import Subscriber
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from carla_sync.alignment.live import LiveCamera
from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, topics
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.discovery import LiveCatalogue
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.nodes.monitor import rig_on_tf

_DEPTH = 2
_DISCOVER_EVERY_S = 0.5
_PATIENCE_S = 5.0
_OVERLAY_SLOP_S = 0.05
_MARKER_RGB = {"person": (1.0, 0.3, 0.3)}
_VEHICLE_RGB = (0.2, 0.9, 0.4)


class ViewerNode(BaseNode):
    def __init__(self, stop: threading.Event) -> None:
        super().__init__("viewer", stop)
        self._bridge = CvBridge()
        self._rig = rig_on_tf(self)
        kinds = {"cloud": PointCloud2, "boxes": MarkerArray}
        self._out = {
            name: self.create_publisher(kinds.get(name, Image), f"viewer/{name}", _DEPTH)
            for name in topics.VIEWED
        }

    def run(self) -> None:
        live = LiveCatalogue(self, f"{self.resolve_topic_name('carla')}/")
        # A player's topics appear some time before their messages, and some never have one.
        deadline_s = math.inf
        while (live.refresh() or not live.is_sampled) and not self.stop.is_set():
            if live.sampled:
                deadline_s = min(deadline_s, time.monotonic() + _PATIENCE_S)
            if time.monotonic() > deadline_s:
                break
            self.spin_until(self.stop.is_set, _DISCOVER_EVERY_S)
        for topic, stream in live.streams.items():
            if stream.type == cdr.BOXES_3D and topic.endswith("/objects"):
                self.create_subscription(Detection3DArray, topic, self._show_boxes, _DEPTH)
        self._show([stream for stream in live.sensors() if stream.topic in live.sampled])
        self.spin_until(self.stop.is_set)

    def _show(self, streams: list[Stream]) -> None:
        """The first LiDAR, colour camera and label camera by name, preferring front ones."""
        shows = {
            (Role.LIDAR, cdr.POINT_CLOUD): self._out["cloud"].publish,
            (Role.COLOUR, cdr.IMAGE): self._out["image"].publish,
            (Role.LABELS, cdr.IMAGE): self._show_labels,
        }
        chosen: dict[Role, Subscriber] = {}
        shown: dict[Role, Stream] = {}
        for stream in sorted(streams, key=lambda s: ("front" not in s.topic.lower(), s.topic)):
            if show := shows.pop((stream.role, stream.type), None):
                kind = PointCloud2 if stream.role is Role.LIDAR else Image
                chosen[stream.role] = Subscriber(self, kind, stream.topic, qos_profile=_DEPTH)
                chosen[stream.role].registerCallback(show)
                shown[stream.role] = stream
        if {Role.LIDAR, Role.COLOUR} <= chosen.keys():
            camera = LiveCamera(self._rig, shown[Role.LIDAR], shown[Role.COLOUR], self.get_logger())
            info_topic = topics.camera_info_beside(camera.topic)
            self.create_subscription(CameraInfo, info_topic, camera.keep_info, 1, raw=True)
            pair = [chosen[Role.COLOUR], chosen[Role.LIDAR]]
            NearestTimeSynchronizer(pair, _DEPTH, _OVERLAY_SLOP_S).registerCallback(
                partial(self._show_overlay, camera)
            )

    def _show_labels(self, labels: Image) -> None:
        colours = as_bgr(self._bridge.imgmsg_to_cv2(labels), is_labels=True)
        self._show_image("labels", colours, labels.header)

    def _show_overlay(self, camera: LiveCamera, image: Image, cloud: PointCloud2) -> None:
        canvas = camera.overlay(serialize_message(cloud), serialize_message(image))
        if canvas is not None:
            self._show_image("overlay", canvas, image.header)

    def _show_image(self, name: str, pixels: Array, header: Any) -> None:
        message = self._bridge.cv2_to_imgmsg(pixels, "bgr8")
        message.header = header
        self._out[name].publish(message)

    def _show_boxes(self, objects: Detection3DArray) -> None:
        markers = [Marker(header=objects.header, action=Marker.DELETEALL)]
        for detection in objects.detections:
            name, box = detection.results[0].hypothesis.class_id, detection.bbox
            marker = Marker(header=objects.header, ns=name, id=int(detection.id), type=Marker.CUBE)
            marker.pose, marker.scale = box.center, box.size
            marker.color.r, marker.color.g, marker.color.b = _MARKER_RGB.get(name, _VEHICLE_RGB)
            marker.color.a = 0.45
            markers.append(marker)
        self._out["boxes"].publish(MarkerArray(markers=markers))
