"""The viewer node gives rviz2 the same few topics for any rig, live or replayed."""

import threading
from functools import partial
from typing import Any

from cv_bridge import CvBridge
from rclpy.serialization import serialize_message
from sensor_msgs.msg import Image, PointCloud2
from visualization_msgs.msg import MarkerArray

from carla_sync.alignment.live import LiveCamera
from carla_sync.dataset.cameras.image_display import as_bgr
from carla_sync.dataset.catalogue import Role, Stream
from carla_sync.dataset.live_selection import sensors_among
from carla_sync.geometry.transforms import Array
from carla_sync.messages import cdr, topics
from carla_sync.messages.boxes import decode_boxes_3d
from carla_sync.messages.markers import box_markers, encode_markers
from carla_sync.nodes.base import BaseNode
from carla_sync.nodes.filters import NearestTimeSynchronizer
from carla_sync.nodes.live_topics import LiveTopics
from carla_sync.nodes.monitor import rig_on_tf
from carla_sync.nodes.subscriptions import Subscriber
from carla_sync.recording.plan import LiveRequest

_DEPTH = 2
_QUIET_S = 0.5
_DISCOVERY_TIMEOUT_S = 5.0
_OVERLAY_SLOP_S = 0.05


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
        prefix = f"{self.resolve_topic_name('carla')}/"
        live = LiveTopics(self, LiveRequest(), considers=lambda topic: topic.startswith(prefix))
        selection = live.selection

        def has_seen(*, everything: bool) -> bool:
            live.take()
            is_complete = live.is_quiet(_QUIET_S) and not selection.unsampled()
            return self.stop.is_set() or (live.has_messages and (is_complete or not everything))

        # A player's topics appear some time before their messages, and some never have one.
        self.spin_until(
            partial(has_seen, everything=False), waiting_for=lambda: f"data in {prefix}"
        )
        self.spin_until(partial(has_seen, everything=True), _DISCOVERY_TIMEOUT_S)
        live.close()
        if markers := selection.streams.get(f"{prefix}markers"):
            self._subscribe(markers, raw=True).registerCallback(self._out["boxes"].publish)
        else:  # older recordings have no markers
            for topic, stream in selection.streams.items():
                if stream.type == cdr.BOXES_3D and topics.is_ground_truth(topic):
                    self._subscribe(stream, raw=True).registerCallback(self._show_boxes)
        self._show([s for s in sensors_among(selection.streams) if s.topic in selection.heard])
        self.spin_until(self.stop.is_set)

    def _subscribe(self, stream: Stream, *, raw: bool = False) -> Subscriber:
        """Subscribes with a short queue, so that a slow viewer drops messages instead of
        lagging."""
        return Subscriber(self.inbox, stream.topic, stream.type, raw=raw, depth=_DEPTH)

    def _show(self, streams: list[Stream]) -> None:
        """Republishes one LiDAR, one colour camera and one label camera. It prefers those with
        "front" in their names, and otherwise takes the first by name."""
        shows = {
            (Role.LIDAR, cdr.POINT_CLOUD): self._out["cloud"].publish,
            (Role.COLOUR, cdr.IMAGE): self._out["image"].publish,
            (Role.LABELS, cdr.IMAGE): self._show_labels,
        }
        chosen: dict[Role, Subscriber] = {}
        shown: dict[Role, Stream] = {}
        for stream in sorted(streams, key=lambda s: ("front" not in s.topic.lower(), s.topic)):
            if show := shows.pop((stream.role, stream.type), None):
                chosen[stream.role] = self._subscribe(stream)
                chosen[stream.role].registerCallback(show)
                shown[stream.role] = stream
        if {Role.LIDAR, Role.COLOUR} <= chosen.keys():
            camera = LiveCamera(self._rig, shown[Role.LIDAR], shown[Role.COLOUR], self.get_logger())
            info_topic = topics.camera_info_beside(camera.topic)
            Subscriber(self.inbox, info_topic, cdr.CAMERA_INFO).registerCallback(camera.keep_info)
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

    def _show_boxes(self, objects: bytes) -> None:
        boxes = decode_boxes_3d(cdr.Payload(cdr.BOXES_3D, "cdr", objects))
        stamp_ns = cdr.peek_stamp_ns(objects)
        self._out["boxes"].publish(encode_markers(stamp_ns, topics.MAP_FRAME, box_markers(boxes)))
