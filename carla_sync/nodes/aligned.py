"""The aligned streams under /sync, which cost nothing until someone subscribes."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rclpy.node import Node
from rclpy.serialization import deserialize_message
from rosidl_runtime_py.utilities import get_message
from sensor_msgs.msg import CompressedImage, Image

from carla_sync.messages import cdr, topics
from carla_sync.recording.plan import PlannedTopic

_DEPTH = 10
_MOST_HELD = 64
_MOST_HELD_BYTES = 64 << 20


class AlignedTopic:
    """Publishes one topic's matched messages. A colour image also goes out as JPEG."""

    def __init__(self, node: Node, topic: PlannedTopic) -> None:
        name = topics.aligned(topic.name)
        self._plain = node.create_publisher(get_message(topic.type), name, _DEPTH)
        self._jpeg = None
        if topic.type == cdr.IMAGE and topic.may_be_colour:
            self._jpeg = node.create_publisher(CompressedImage, f"{name}/compressed", _DEPTH)

    def is_wanted(self) -> bool:
        return any(out and out.get_subscription_count() for out in (self._plain, self._jpeg))

    def publish(self, data: bytes) -> None:
        if self._plain.get_subscription_count():
            self._plain.publish(data)
        if self._jpeg and self._jpeg.get_subscription_count():
            # This brings OpenCV, which most runs never need here.
            from cv_bridge import CvBridge, CvBridgeError

            image, bridge = deserialize_message(data, Image), CvBridge()
            with suppress(CvBridgeError):  # a depth image has no JPEG
                jpeg = bridge.cv2_to_compressed_imgmsg(bridge.imgmsg_to_cv2(image, "bgr8"), "jpeg")
                jpeg.header = image.header
                self._jpeg.publish(jpeg)


class Companion:
    """A topic that shares its stamps with a matched one, as an image does with its camera_info.
    It is only subscribed to while its aligned copy is wanted."""

    def __init__(
        self,
        output: AlignedTopic,
        subscribe: Callable[[Callable[[bytes], None]], Callable[[], Any]],
    ) -> None:
        self._output = output
        self._subscribe = subscribe
        self._unsubscribe: Callable[[], Any] | None = None
        self._matched_ns: deque[int] = deque(maxlen=_MOST_HELD)
        self._held: dict[int, bytes] = {}

    def follow_demand(self) -> None:
        wanted = self._output.is_wanted()
        if wanted and self._unsubscribe is None:
            self._unsubscribe = self._subscribe(self._receive)
        elif not wanted and self._unsubscribe is not None:
            self._unsubscribe()
            self._unsubscribe = None
            self._matched_ns.clear()
            self._held.clear()

    def matched(self, stamp_ns: int) -> None:
        if self._unsubscribe is not None:
            self._matched_ns.append(stamp_ns)
            self._publish_ready()

    def _receive(self, data: bytes) -> None:
        self._held[cdr.peek_stamp_ns(data)] = data
        self._publish_ready()
        while len(self._held) > max(2, min(_MOST_HELD, _MOST_HELD_BYTES // len(data))):
            del self._held[next(iter(self._held))]

    def _publish_ready(self) -> None:
        """A frame can be decided before or after this topic's message arrives."""
        while self._matched_ns and self._held and self._matched_ns[0] <= next(reversed(self._held)):
            if data := self._held.get(self._matched_ns.popleft()):
                self._output.publish(data)
