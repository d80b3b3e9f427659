"""The viewer node: gives rviz2 the same few topics for any rig, live or replayed."""

from functools import partial
from typing import Any

import numpy as np
from cv_bridge import CvBridge
from message_filters import Subscriber
from rclpy.time import Time
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from sensor_msgs_py import point_cloud2
from tf2_ros import Buffer, TransformException, TransformListener
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import Marker, MarkerArray

from carla_sync.alignment.drawing import draw_points
from carla_sync.dataset.images import as_bgr
from carla_sync.geometry.camera_model import CameraModel
from carla_sync.geometry.transforms import Array, from_quaternion, transform_points
from carla_sync.messages import cdr, topics
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.nodes.shell import Shell

_DEPTH = 2
_OVERLAY_SLOP_S = 0.05
_MARKER_RGB = {"person": (1.0, 0.3, 0.3)}
_VEHICLE_RGB = (0.2, 0.9, 0.4)


def run(shell: Shell) -> None:
    viewer = _Viewer(shell.node)
    shell.node.create_timer(0.5, viewer.discover)
    while not shell.stop.is_set():
        shell.spin_once(0.1)


class _Viewer:
    """Shows the first colour camera, label camera and LiDAR by name, preferring front ones."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self._bridge = CvBridge()
        self._transforms = Buffer()
        self._listener = TransformListener(self._transforms, node)
        self._out = {
            name: node.create_publisher(kind, f"/viewer/{name}", _DEPTH)
            for name, kind in (
                ("cloud", PointCloud2),
                ("image", Image),
                ("labels", Image),
                ("overlay", Image),
                ("boxes", MarkerArray),
            )
        }
        self._probes: dict[str, Any] = {}
        self._roles: dict[str, str] = {}
        self._chosen: dict[str, Subscriber] = {}
        self._info: CameraInfo | None = None
        node.create_subscription(Detection3DArray, topics.OBJECTS, self._show_boxes, _DEPTH)

    def discover(self) -> None:
        """A topic's role shows only in a message, so each is sampled once."""
        sampled_before = dict(self._roles)
        for topic, types in self._node.get_topic_names_and_types():
            kind = {cdr.IMAGE: Image, cdr.POINT_CLOUD: PointCloud2}.get(types[0])
            if kind and topic.startswith(f"{topics.EGO}/") and topic not in self._probes:
                classify = partial(self._classify, topic)
                self._probes[topic] = self._node.create_subscription(kind, topic, classify, 1)
        if not self._chosen and self._probes and sampled_before.keys() == self._probes.keys():
            self._choose()

    def _classify(self, topic: str, message: Any) -> None:
        if isinstance(message, Image):
            self._roles[topic] = {"bgr8": "image", "mono8": "labels"}.get(message.encoding, "")
        else:
            self._roles[topic] = "cloud" if any(f.name == "ring" for f in message.fields) else ""
        self._node.destroy_subscription(self._probes[topic])

    def _choose(self) -> None:
        shows = {"cloud": self._out["cloud"].publish, "image": self._out["image"].publish}
        shows["labels"] = self._show_labels
        for topic in sorted(self._roles, key=lambda name: ("front" not in name.lower(), name)):
            role = self._roles[topic]
            if role and role not in self._chosen:
                kind = PointCloud2 if role == "cloud" else Image
                self._chosen[role] = Subscriber(self._node, kind, topic, qos_profile=_DEPTH)
                self._chosen[role].registerCallback(shows[role])
        if {"cloud", "image"} <= self._chosen.keys():
            info_topic = topics.camera_info_beside(self._chosen["image"].topic)
            self._node.create_subscription(
                CameraInfo, info_topic, partial(setattr, self, "_info"), 1
            )
            pair = [self._chosen["image"], self._chosen["cloud"]]
            NearestTimeSynchronizer(pair, _DEPTH, _OVERLAY_SLOP_S).registerCallback(
                self._show_overlay
            )

    def _show_labels(self, labels: Image) -> None:
        colours = as_bgr(self._bridge.imgmsg_to_cv2(labels), is_labels=True)
        self._show_image("labels", colours, labels.header)

    def _show_overlay(self, image: Image, cloud: PointCloud2) -> None:
        if self._info is None or not self._info.k[0]:
            return
        try:
            link = self._transforms.lookup_transform_full(
                image.header.frame_id,
                Time.from_msg(image.header.stamp),
                cloud.header.frame_id,
                Time.from_msg(cloud.header.stamp),
                topics.MAP_FRAME,
            ).transform
        except TransformException:
            return  # the poses are still on their way, and the next frame is near
        turn, shift = link.rotation, link.translation
        optical_from_lidar = from_quaternion(
            [turn.x, turn.y, turn.z, turn.w], [shift.x, shift.y, shift.z]
        )
        fields = point_cloud2.read_points(cloud, ["x", "y", "z"])
        points = transform_points(
            optical_from_lidar, np.column_stack([fields[axis] for axis in "xyz"])
        )
        lens = CameraModel(image.width, image.height, np.reshape(self._info.k, (3, 3)))
        canvas = self._bridge.imgmsg_to_cv2(image, "bgr8").copy()
        draw_points(canvas, lens.in_view(points))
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
